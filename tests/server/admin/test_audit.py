"""`moorage check`, on the stored fixture with wrong records written directly to the store."""

import json

import pytest
from msgspec.structs import replace

from moorage_server.manifests import read_object
from moorage_server.state import codec, keys
from moorage_server.state.records import Hold, Reservation
from tests.format import fixture
from tests.support import volumes
from tests.support.commits import put, values
from tests.support.objects import a_claim, a_node, a_pod, allocated

NOTES_OF_THE_FIXTURE = {
    ("displaced", "Hold/default/displaced/"),
    ("nominated", "Hold/default/nominee/"),
    ("nominated", "cpu on node n2"),
    ("observed-overfill", "cpu on node n4"),
}
POOL = "gpu.example.com/n1"


class RecordWriter:
    """Writes records to the store without any of a worker's checks."""

    def __init__(self, store):
        self._store = store
        records = [codec.decode(*item) for item in values(store, "default").items()]
        self.holds = {each.pod.meta.name: each for each in records if isinstance(each, Hold)}
        self.reservations = {each.owner: each for each in records if isinstance(each, Reservation)}

    def raw(self, key, value):
        put(self._store, "default", self._store.load("default").position, {key: value})

    def write(self, record, **changes):
        record = replace(record, **changes)
        key = keys.hold_key(record) if isinstance(record, Hold) else keys.reservation_key(record.id)
        self.raw(key, codec.encode(record))

    def observe(self, *manifests):
        for obj in map(read_object, manifests):
            self.raw(keys.key_of(obj), codec.encode(obj))

    def duplicate_hold(self, name, device=None, **changes):
        """Add a hold for another pod, which takes the same resources through claims of its own."""
        hold = self.holds[name]
        document = json.loads(json.dumps(hold.pod.document()).replace('"data"', '"data-2"'))
        document["metadata"]["name"] = "duplicate"
        claims = tuple(replace(claim, key="default/duplicate") for claim in hold.claims)
        if device:
            text = claims[0].allocation.text.replace(claims[0].allocation.results[0].device.encode(), device)
            claims = (replace(claims[0], allocation=replace(claims[0].allocation, text=text)),)
        bindings = tuple(replace(binding, claim="default/data-2") for binding in hold.bindings)
        duplicate = replace(
            hold, pod=read_object(document), claims=claims, bindings=bindings, reservation="duplicate", **changes
        )
        self.write(duplicate)
        self.write(Reservation("duplicate", (duplicate.id,), "history", deadline=1))


def twice(*subjects):
    return {("promised-twice", subject) for subject in subjects}


def inconsistent(subject):
    return {("inconsistent", subject)}


def exclusive_claim(writer):
    writer.observe(volumes.a_volume_claim("data", access=volumes.READ_WRITE_ONCE_POD))
    mount = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    writer.observe(a_pod("other", nodeName="n1", volumes=mount))


CORRUPTIONS = {
    "room": (lambda writer: writer.duplicate_hold("member-0"), twice("cpu on node n3")),
    "room that a bound pod took": (lambda writer: writer.observe(a_pod("p", nodeName="n3")), twice("cpu on node n3")),
    "a node that shrank": (lambda writer: writer.observe(a_node("n3", "1")), twice("cpu on node n3")),
    "a victim's room": (
        lambda writer: writer.duplicate_hold("nominee"),
        twice("cpu on node n2") | {("nominated", "Hold/default/duplicate/")},
    ),
    "port": (lambda writer: writer.duplicate_hold("leased"), twice("port 0.0.0.0:8080/TCP on node n1")),
    "device": (lambda writer: writer.duplicate_hold("confirmed"), twice(f"device {POOL}/gpu-1")),
    "a device that a claim was seen with": (
        lambda writer: writer.observe(a_claim("other", status=allocated("n1", "gpu-1"))),
        twice(f"device {POOL}/gpu-1"),
    ),
    "share": (lambda writer: writer.duplicate_hold("share"), twice(f"lanes of device {POOL}/nic")),
    "counter": (lambda writer: writer.duplicate_hold("part", b"part-1"), twice(f"counter card/memory of pool {POOL}")),
    "group resource": (lambda writer: writer.duplicate_hold("carded"), twice("resource/group/gpu/0/cards on node n1")),
    "volume": (
        lambda writer: (writer.observe(volumes.a_volume_claim("data-2")), writer.duplicate_hold("local")),
        twice("volume disk"),
    ),
    "ReadWriteOncePod": (exclusive_claim, twice("ReadWriteOncePod claim default/data")),
    "volume limit": (
        lambda writer: writer.observe(volumes.a_csi_node("n1", 0)),
        twice(f"volumes of driver {volumes.CSI_DRIVER} on node n1"),
    ),
    "two observed claims on one device": (
        lambda writer: writer.observe(a_claim("other", status=allocated("n1", "gpu-0"))),
        {("observed-overfill", f"device {POOL}/gpu-0")},
    ),
    "a displaced hold on taken room": (
        lambda writer: writer.duplicate_hold("member-0", displaced="its room was taken"),
        {("displaced", "cpu on node n3"), ("displaced", "Hold/default/duplicate/")},
    ),
    "a hold without its reservation": (
        lambda writer: writer.raw(keys.reservation_key(writer.reservations["share"].id), None),
        inconsistent("Hold/default/share/"),
    ),
    "a hold that is not listed": (
        lambda writer: writer.write(writer.reservations["share"], holds=()),
        inconsistent("Hold/default/share/"),
    ),
    "a lease that never ends": (
        lambda writer: writer.write(writer.reservations["share"], deadline=0),
        inconsistent("Hold/default/share/"),
    ),
    "a reservation without holds": (
        lambda writer: writer.write(Reservation("empty", (), "history")),
        inconsistent("Reservation/empty"),
    ),
    "one request, two reservations": (
        lambda writer: writer.write(writer.reservations["released"], id="z"),
        twice("Reservation/z"),
    ),
    "a hold on no node": (
        lambda writer: writer.write(writer.holds["kept"], node="gone"),
        inconsistent("Hold/default/kept/"),
    ),
    "a pod both bound and held": (
        lambda writer: writer.observe(a_pod("kept", nodeName="n1")),
        inconsistent("Hold/default/kept/"),
    ),
    "a bound hold without its pod": (
        lambda writer: writer.raw("Pod/default/bound", None),
        inconsistent("Hold/default/bound/bound-uid"),
    ),
    "a lost allocation": (
        lambda writer: writer.observe(a_claim("observed")),
        inconsistent("Hold/default/joiner/"),
    ),
    "a damaged record": (lambda writer: writer.raw("Node/n9", b"\x92\x01\xc1"), {("unreadable", "Node/n9")}),
    "a record under another's key": (
        lambda writer: writer.raw("Node/n9", codec.encode(read_object(a_node("n8")))),
        {("unreadable", "Node/n9")},
    ),
}


def findings(report, *lists):
    return {(each["kind"], each["subject"]) for name in lists for each in report[name]}


def test_a_healthy_store_has_notes_and_no_faults(url, run):
    default, mirrored = json.loads(run("check", "--store", url, "-o", "json").stdout)["clusters"]
    assert (default["cluster"], default["faults"], findings(default, "notes")) == ("default", [], NOTES_OF_THE_FIXTURE)
    assert mirrored["faults"] == []
    assert "4 taken of 2, by pod default/intruder, the hold of default/displaced" in run("check", "--store", url).stdout


@pytest.mark.parametrize(("corrupt", "expected"), CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_what_is_wrong_is_found_and_nothing_else(url, store, run, corrupt, expected):
    corrupt(RecordWriter(store))
    is_fault = any(kind in ("promised-twice", "inconsistent", "unreadable") for kind, _ in expected)
    result = run("check", "--store", url, "--cluster", "default", "-o", "json", code=int(is_fault))
    (report,) = json.loads(result.stdout)["clusters"]
    assert findings(report, "faults", "notes") - NOTES_OF_THE_FIXTURE == expected


def test_a_damaged_record_is_reported_without_the_advice_to_run_check(url, store, run):
    RecordWriter(store).raw("Node/n9", b"\x92\x01\xc1")
    output = run("check", "--store", url, "-o", "json", code=1).stdout
    assert "is damaged" in output
    assert "moorage check" not in output


def test_a_cluster_that_redis_lost_part_of_is_a_fault(redis, run):
    fixture.fill_redis(redis)
    redis.call("HDEL", "moorage:{=default}:records", "Node/n1")
    assert "Redis has lost part of cluster 'default'" in run("check", "--store", redis.url, code=1).stdout


def test_an_unreachable_store_is_told_apart_and_its_password_is_not_shown(redis, run):
    redis.kill()
    assert "s3cret" not in run("check", "--store", f"redis://:s3cret@{redis.address}", code=5).output


def test_escape_codes_in_a_key_do_not_reach_the_terminal(url, store, run):
    RecordWriter(store).raw("Node/\x1b[2J", b"")
    assert "\x1b" not in run("check", "--store", url, code=1).stdout
