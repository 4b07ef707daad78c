"""Sync, and clusters that are marked as mirrored."""

import time

import pytest

from moorage import FailedPrecondition
from moorage.v1.cluster_pb2 import MirrorSettings
from tests.support.answers import fits, free, outcomes, phases
from tests.support.objects import a_node, a_pod


def pods(api):
    return [pod.name for pod in api.snapshot().pods]


@pytest.fixture(autouse=True)
def _two_pods(api):
    api.apply([a_node("n", cpu="8"), a_pod("stays", nodeName="n"), a_pod("missed", "2", nodeName="n")])


def test_a_sync_heals_a_missed_delete_and_touches_no_other_kind(api):
    with api.sync("Pod") as sync:
        sync.add(a_pod("stays", nodeName="n"))
        assert pods(api) == ["missed", "stays"]
    assert (pods(api), free(api, "n"), sync.total.deleted) == (["stays"], 7000, 1)


def test_an_abandoned_sync_deletes_nothing(api):
    with pytest.raises(ZeroDivisionError), api.sync("Pod"):
        raise ZeroDivisionError
    assert pods(api) == ["missed", "stays"]


def test_a_sync_spares_leases_and_whatever_came_after_it_began(api):
    api.apply([a_pod("leased"), a_pod("listed")])
    api.reserve(a_pod("leased"))
    api.confirm(api.reserve([a_pod("confirmed"), a_pod("listed")]).reservation_id)
    late = api.reserve(a_pod("confirmed-late")).reservation_id
    with api.sync("Pod") as sync:
        sync.add(a_pod("listed"))
        api.apply(a_pod("newcomer", nodeName="n"))
        api.confirm(late)
    assert pods(api) == ["confirmed-late", "leased", "listed", "newcomer"]
    assert phases(api) == {"confirmed-late": "CONFIRMED", "leased": "LEASED", "listed": "CONFIRMED"}


def test_a_mirrored_cluster_refuses_reserve_until_every_kind_has_synced(api):
    api.configure(mirror=MirrorSettings(enabled=True, kinds=["Node", "Pod"]))
    with api.sync("Node") as sync:
        sync.add(a_node("n"))
    with pytest.raises(FailedPrecondition, match="has not synced Pod yet"):
        api.reserve(a_pod("a"))
    assert fits(api, a_pod("a"))
    with api.sync("Pod"):
        pass
    assert outcomes(api.reserve(a_pod("a"))) == ["PLACED"]


def test_a_mirrored_cluster_refuses_reserve_while_its_mirror_is_silent(api):
    api.configure(mirror=MirrorSettings(enabled=True, kinds=["Namespace"], silence_limit={"seconds": 1}))
    with api.sync("Namespace"):
        pass
    time.sleep(1.05)
    with pytest.raises(FailedPrecondition, match="has been silent"):
        api.reserve(a_pod("a"))
    assert "silent" in api.describe().not_ready
    api.heartbeat(lag=1)
    assert outcomes(api.reserve(a_pod("a"))) == ["PLACED"]
    assert api.describe().lag.seconds == 1


def test_a_mirror_that_is_too_far_behind_is_not_trusted_even_when_it_finishes_a_sync(api):
    api.configure(mirror=MirrorSettings(enabled=True, kinds=["Namespace"]))
    api.heartbeat(lag=61)
    with api.sync("Namespace"):
        pass
    with pytest.raises(FailedPrecondition, match=r"61\.0 s behind"):
        api.reserve(a_pod("a"))
    api.heartbeat(lag=60)
    assert not api.describe().not_ready
