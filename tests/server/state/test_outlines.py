"""A pod or hold that is left undecoded counts exactly as the decoded one does, and is decoded only when it is read."""

import random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from moorage_server.manifests import read_object
from moorage_server.manifests.stored.pod_outlines import read_outline
from moorage_server.model.pods import Pod
from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.packing.index import PackingIndex
from moorage_server.plugins.registry import empty_state
from moorage_server.state import codec, keys, outlines
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.index import Index
from moorage_server.state.node_table import pod_info_of
from moorage_server.state.outlines import OutlinedPod, RecordReader
from moorage_server.state.records import Hold, Phase, Victim
from tests.support.objects import a_pod
from tests.support.pod_variants import pod_variants


def key_of(record):
    return keys.hold_key(record) if isinstance(record, Hold) else keys.key_of(record)


def load(state, records):
    record_keys = list(map(key_of, records))
    read = state.reader.read_page(record_keys, map(codec.encode, records))
    state.put_stored(dict(zip(record_keys, read, strict=True)))
    return state


def bound_pods(count):
    return [read_object(a_pod(f"p{number}", nodeName=f"n{number % 2}")) for number in range(count)]


def undecoded(state):
    return {pod.key for pod in state.undecoded}


def outlined_fields(pod):
    """What an outline has, as an object that lacks a pod's other attributes."""
    meta = SimpleNamespace(namespace=pod.meta.namespace, labels=pod.meta.labels, deleting=pod.meta.deleting)
    meta.annotations = dict.fromkeys(pod.meta.annotations, "any")
    names = ("ports", "topology", "volumes", "group", "workload_ref", "priority", "extended")
    claims = [SimpleNamespace(name=claim.name, template=claim.template) for claim in pod.claims]
    return SimpleNamespace(meta=meta, claims=claims, **{name: getattr(pod, name) for name in names})


@pytest.mark.parametrize("seed", range(3))
def test_an_outline_has_what_the_whole_pod_has(seed):
    rng, reader, outlined = random.Random(seed), RecordReader(lambda _: True), 0
    for document in pod_variants(rng, 1000):
        pod = read_object(document)
        record = rng.choice([pod, Hold(pod, "held", "r", rng.choice(list(Phase)))])
        read = reader.read(key_of(record), codec.encode(record))
        if not isinstance(read, OutlinedPod):
            assert read == record
            continue
        outlined += 1
        assert (read.decode(), outlined_fields(read.outline)) == (record, outlined_fields(pod))
        for minor in (34, 37, 38):
            placed = pod_info_of(record, minor)
            assert (read.node, read.outline.requests) == (placed.node, placed.requests)
    assert outlined > 500


def test_the_indexes_read_only_what_an_outline_has(monkeypatch):
    """Any other field would silently have its default, so this gives them outlines on which reading one fails."""

    def strict_outline(fields):
        pod = read_outline(fields)
        of_reader = {
            name: getattr(pod, name) for name in ("requests", "finished", "older_requests", "extended_by_claim")
        }
        return SimpleNamespace(**vars(outlined_fields(pod)), **of_reader)

    monkeypatch.setattr(outlines, "read_outline", strict_outline)
    state = empty_state()
    state.index(PackingIndex).data().mix()
    pods = list(map(read_object, pod_variants(random.Random(1), 200)))
    records = [*pods, *(Hold(pod, "held", "r") for pod in pods)]
    load(state, records)
    # The reader decodes a record if anything fails, so it must have left as many undecoded as it does otherwise.
    monkeypatch.undo()
    assert undecoded(state) == undecoded(load(empty_state(), records))
    assert len(undecoded(state)) > 200


@pytest.mark.parametrize(
    "unusual", [{"victims": (Victim("default/v", ""),)}, {"displaced": "why"}, {"device_requests": (("cpu", 1),)}]
)
def test_an_unusual_hold_is_decoded_at_once(unusual):
    hold = Hold(read_object(a_pod("p")), "n", "r", **unusual)
    assert empty_state().reader.read(key_of(hold), codec.encode(hold)) == hold


def test_the_running_pods_of_a_workload_share_an_outline():
    state, pods = empty_state(), []
    for number in range(3):
        token, time = f"token-{number}", f"2026-01-01T00:00:0{number}Z"
        document = a_pod(f"p{number}", nodeName=f"n{number}", volumes=[{"name": token, "projected": {}}])
        document["metadata"] |= {"creationTimestamp": time, "annotations": {"address": f"10.0.0.{number}"}}
        container = document["spec"]["containers"][0]
        container["volumeMounts"] = [{"name": token, "mountPath": "/token"}]
        running = {"name": "main", "state": {"running": {"startedAt": time}}, "resources": container["resources"]}
        running["allocatedResources"] = container["resources"]["requests"]
        document["status"] = {"phase": "Running", "startTime": time, "containerStatuses": [running]}
        pods.append(read_object(document))
    first, second, third = (pod.outline for pod in load(state, pods).undecoded)
    assert first is second is third


def test_only_what_is_read_is_decoded():
    pods = bound_pods(200)
    hold = Hold(read_object(a_pod("held")), "n0", "r")
    state = load(empty_state(), [*pods, hold])
    assert (len(state.records), "default/p7" in state.objects(Pod), state.holds.count_in("r")) == (201, True, 1)
    assert (state.nodes.by_name["n1"].requested["cpu"], len(undecoded(state))) == (100_000, 201)
    assert (state.objects(Pod)["default/p130"], state.nodes.by_name["n0"].holds()) == (pods[130], [hold])
    assert len(undecoded(state)) == 199
    assert {each.pod.meta.name for each in state.nodes.by_name["n1"].pods.values()} == {
        f"p{n}" for n in range(1, 200, 2)
    }
    assert len(undecoded(state)) == 99


def test_a_confirmed_hold_stays_undecoded_and_is_read_as_confirmed():
    leased = Hold(read_object(a_pod("held")), "n0", "r")
    state = load(load(empty_state(), [leased]), [confirmed := replace(leased, phase=Phase.CONFIRMED)])
    node = state.nodes.by_name["n0"]
    assert (len(undecoded(state)), node.requested["cpu"], state.holds.count_in("r")) == (1, 1000, 1)
    assert node.holds() == [confirmed]


def test_an_index_that_knows_nothing_of_outlines_is_given_every_pod():
    seen = []

    class Unaware(Index):
        tracks_pods = True

        def add_pod(self, pod_info, row):
            seen.append(pod_info.pod)

    load(ClusterState(lambda _: [Unaware()]), pods := bound_pods(3))
    assert seen == pods


def test_decoding_everything_can_be_stopped_and_taken_up_again():
    class Impatient(SearchBudget):
        def next_search(self):
            raise TimeoutError

    state = load(empty_state(), pods := bound_pods(300))
    with pytest.raises(TimeoutError):
        state.undecoded.decode_all(Impatient())
    assert 0 < len(undecoded(state)) < 300
    assert list(state.objects(Pod).values()) == pods


@pytest.mark.parametrize("value", [b"\x92\x01\xc1", b"\x92\x02\x80", b""])
@pytest.mark.parametrize("key", ["Pod/default/p", "Hold/default/p/"])
def test_an_unreadable_record_is_reported(key, value):
    with pytest.raises(codec.UnreadableRecord, match=key):
        empty_state().reader.read(key, value)
