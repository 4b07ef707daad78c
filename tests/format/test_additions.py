"""The record types and fields that format 1 gained after its first release must keep their form and meaning."""

import base64
import json

import msgpack
import pytest
from msgspec.structs import fields

import moorage
from moorage_server.manifests import KINDS
from moorage_server.state import codec, stored
from tests.format import additions, fixture
from tests.format.additions import FOLLOWERS, RETRIED, at
from tests.support.answers import fits, free, outcomes
from tests.support.markings import RACK
from tests.support.objects import HOSTNAME, a_node, a_pod
from tests.support.workers import running_worker

FORMS = {
    "Hold": stored.StoredHold,
    "Reservation": stored.StoredReservation,
    "Tombstone": stored.StoredTombstone,
    "Version": stored.StoredVersion,
    "Unreadable": stored.StoredUnreadable,
    "Settings": stored.StoredSettings,
    "gang details": stored.StoredGangDetails,
}
"""An export leaves out the mirror's status, which the stores of format 1 have."""


def records_in(export):
    lines = map(json.loads, export.read_text().splitlines())
    return [(line["key"], base64.b64decode(line["value"])) for line in lines if line["type"] == "record"]


@pytest.fixture
def client(run, new_url):
    run("import", "--store", new_url, additions.EXPORT)
    run("check", "--store", new_url)
    with running_worker(new_url) as worker, moorage.Client(worker.address) as client:
        yield client


def test_every_record_survives_being_written_again():
    for key, value in records_in(additions.EXPORT):
        assert msgpack.unpackb(codec.encode(codec.decode(key, value))) == msgpack.unpackb(value), key


def test_the_fixtures_have_every_type_of_record_and_every_field():
    found = {}
    for key, value in records_in(fixture.EXPORT) + records_in(additions.EXPORT):
        body = msgpack.unpackb(value)[1]
        found.setdefault(key.partition("/")[0], set()).update(body)
        found.setdefault("gang details", set()).update(*body.get("gang_details", ()))
    assert found.keys() >= KINDS.keys()
    assert [(name, each.name) for name in FORMS for each in fields(FORMS[name]) if each.name not in found[name]] == []


def test_gangs_and_refusals_are_repeated_on_a_retry(client):
    client = client.using(cluster="gangs")
    leader, refusals = (client.reserve(demand, owner=owner, request_id=owner) for owner, demand in RETRIED.items())
    (placed,), (refused,) = leader.gangs, refusals.gangs
    assert (placed.domain, placed.proven_best, [each.count for each in placed.domains_used]) == ("b", True, [1])
    assert (refused.name, [(each.domain, each.fitted) for each in refused.closest]) == ("gang default/job", [("a", 2)])
    assert outcomes(refusals) == ["PLACED", "UNSCHEDULABLE", "ALREADY_PLACED", *["UNSCHEDULABLE"] * 4]
    assert [each.gang for each in refusals.decisions] == [""] * 3 + [refused.name] * 4
    _, huge, first, *_ = refusals.decisions
    (earlier,) = client.list_reservations(owner="first")
    assert (huge.preemption_cannot_help, first.reservation_id) == (True, earlier.id)


def test_followers_take_over_the_stored_placeholders(client):
    client = client.using(cluster="gangs")
    held = [hold.node for hold in client.snapshot(sections="holds").holds if hold.placeholder]
    assert len(held) == 2
    assert not fits(client, a_pod("other", nodeSelector={RACK: "b"}))
    assert sorted(client.reserve(follower).decisions[0].node for follower in FOLLOWERS) == sorted(held)


def test_what_a_held_device_takes_of_its_node_is_kept(client):
    assert free(client.using(cluster="devices"), "n") == 5000


def test_versions_and_unreadable_objects_are_remembered(client):
    client = client.using(cluster="mirror")
    late = client.apply([at(11, a_node("same", "64", uid="u")), at(20, a_node("pruned", uid="u"))])
    assert (late.written, len(late.skipped)) == (0, 2)
    assert len(client.describe().unreadable) == 3
    assert [fits(client, a_pod("p", nodeSelector={HOSTNAME: name})) for name in ("same", "fenced")] == [True, False]
