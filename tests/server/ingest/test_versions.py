"""Which of two versions of an object wins. Calls take turns between two workers."""

import json
import random
from contextlib import closing

import pytest

from moorage.v1.common_pb2 import ObjectRef
from moorage_server.ingest.apply import apply
from moorage_server.manifests import read_object
from moorage_server.plugins.registry import empty_state
from moorage_server.state.transaction import Transaction
from moorage_server.state.write_set import write_set_of
from moorage_store import ORIGIN
from tests.support.answers import free, phases
from tests.support.objects import a_node, a_pod


def at(version, obj):
    return {**obj, "metadata": {**obj["metadata"], "resourceVersion": str(version)}}


def node(version, cpu, name="n", uid="u"):
    return at(version, a_node(name, str(cpu), uid=uid))


def cpus(api):
    return {each.name: each.free["cpu"] // 1000 for each in api.snapshot(sections="nodes").nodes}


def sync(api, kinds, *objects):
    with api.sync(kinds) as session:
        session.add(list(objects))
    return session.total


def test_an_older_event_loses_to_a_newer_one_that_changed_nothing(api):
    api.apply(node(10, 4))
    assert api.apply(node(12, 4)).unchanged == 1
    (skipped,) = api.apply(node(11, 64)).skipped
    assert "11, is older than the stored one, 12" in skipped.reason
    assert cpus(api) == {"n": 4}
    api.apply(node(13, 2))
    assert cpus(api) == {"n": 2}


def test_an_unchanged_object_reaches_no_watcher_and_a_repeated_one_makes_no_commit(api):
    first = api.apply(node(1, 4))
    second = api.apply(node(2, 4))
    with closing(api.watch(first)) as commits:
        assert not next(commits).events
    assert not api.recheck(first).may_fit
    assert api.apply(node(2, 4)).revision == sync(api, "Node", node(2, 4)).revision == second.revision


def test_an_unchanged_object_conflicts_only_with_other_reports_of_it():
    state = empty_state()

    def conflict_keys(obj):
        transaction = Transaction(state, 0, ORIGIN, "commit")
        with state.fork() as fork:
            apply(transaction, [read_object(obj)])
            written = write_set_of(fork.changes(), state)
            fork.keep()
        return written.checked | written.announced | transaction.reads

    assert {"Node/n", "Version/Node/n"} <= conflict_keys(node(1, 4))
    assert conflict_keys(node(2, 4)) == {"Version/Node/n"}


@pytest.mark.parametrize(("cpu", "uid"), [(64, "u"), (4, "u"), (4, "other")])
def test_a_sync_replaces_higher_versions_and_later_events_count_from_its_own(api, cpu, uid):
    api.apply(node(900, 64))
    api.apply(node(901, 64))
    assert not sync(api, "Node", node(5, cpu, uid=uid)).skipped
    assert [json.loads(each.text)["metadata"]["resourceVersion"] for each in api.list_objects("Node")] == ["5"]
    assert api.apply(node(4, 1, uid=uid)).skipped
    api.apply(node(6, 2, uid=uid))
    assert cpus(api) == {"n": 2}


def test_a_sync_brings_back_a_deleted_object_and_unbinds_a_pod(api):
    api.apply([node(1, 8), at(900, a_pod("deleted", nodeName="n", uid="d"))])
    api.confirm(api.reserve(a_pod("unbound", "2", uid="b")).reservation_id)
    api.apply(at(901, a_pod("unbound", "2", nodeName="n", uid="b")))
    api.delete("Pod/deleted")
    sync(api, "Pod", at(5, a_pod("deleted", nodeName="n", uid="d")), at(6, a_pod("unbound", "2", uid="b")))
    assert (free(api, "n"), phases(api)) == (7000, {})
    assert not api.apply(at(7, a_pod("deleted", nodeName="n", uid="d", phase="Failed"))).skipped
    assert free(api, "n") == 8000


def test_what_was_written_since_a_sync_began_wins_by_version(api):
    names = ["changed", "unchanged", "deleted", "deleted-twice", "overtaken", "unlisted"]
    api.apply([node(10, 1, name) for name in names])
    api.delete("Node/deleted-twice")
    with api.sync("Node") as session:
        api.apply([node(20, 2, "changed"), node(20, 1, "unchanged"), node(12, 2, "overtaken"), node(20, 1, "unlisted")])
        api.delete(["Node/deleted", ObjectRef(kind="Node", name="deleted-twice", uid="u")])
        session.add([node(15, 3, name) for name in names[:-1]])
    assert cpus(api) == {"changed": 2, "unchanged": 1, "overtaken": 3, "unlisted": 1}


def test_an_object_that_a_sync_lists_twice_wins_by_version(api):
    api.apply(node(10, 1))
    with api.sync("Node") as session:
        session.add([node(10, 1), node(9, 2)])
        session.add(node(8, 3))
    assert cpus(api) == {"n": 1}


def test_a_late_event_does_not_bring_back_what_a_sync_deleted_but_a_newer_one_does(api):
    api.apply(node(10, 1))
    sync(api, "Node")
    assert api.apply(node(10, 1)).skipped
    assert not api.apply(node(11, 1)).skipped


def test_events_in_any_order_leave_the_newest_version(api):
    chance = random.Random(3)
    events = [(version, f"n{chance.randrange(8)}", chance.randrange(1, 3)) for version in range(1, 90)]
    chance.shuffle(events)
    for start in range(0, len(events), 3):
        api.apply([node(version, cpu, name) for version, name, cpu in events[start : start + 3]])
        assert cpus(api) == {name: cpu for _, name, cpu in sorted(events[: start + 3])}
