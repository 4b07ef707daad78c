"""Requests that meet in one commit, or in two workers at once, at the moment when it matters."""

import pytest

from moorage_server.commit.clusters import Clusters
from moorage_server.commit.timer import Timer
from moorage_server.ingest import apply as observing
from moorage_server.plugins.dra.index.claims import ClaimIndex
from moorage_server.reservations import leases
from tests.server.commit.helpers import applying, read, reserving, write
from tests.support.objects import a_claim, a_class, a_node, a_pod, a_slice, allocated, gpus


@pytest.fixture
def cluster(store):
    cluster = Clusters(store).get("")
    write(cluster, applying(a_node("n"), a_class(), a_slice("n", gpus(1))))
    return cluster


def test_a_sync_spares_what_is_written_or_confirmed_in_the_commit_that_finishes_it(cluster):
    write(cluster, applying(a_pod("updated"), a_pod("missed")))
    reserved, began = cluster.write(reserving(a_pod("held")), Timer())

    def together(transaction):
        applying(a_pod("updated", nodeName="n"))(transaction)
        leases.confirm(transaction, reserved.reservation.id, ())
        return observing.prune(transaction, ["Pod"], observing.Listing(began.revision))

    assert write(cluster, together) == 1
    assert read(cluster, lambda state: state.nodes.find("n").requested["pods"]) == 2


@pytest.mark.parametrize("order", [1, -1])
def test_a_hold_lets_go_of_its_devices_when_two_workers_observe_its_pod_and_claim_at_once(store, cluster, order):
    rival = Clusters(store).get("")
    write(cluster, reserving(a_claim("c"), a_pod("a", claims=["c"])))
    ours, theirs = [a_pod("a", claims=["c"], nodeName="n"), a_claim("c", status=allocated("n", "gpu-0"))][::order]
    # A first attempt loses to any commit at all, and only the second relies on its guards.
    interruptions = [theirs, a_node("unrelated")]

    def interrupted(transaction):
        applying(ours)(transaction)
        if interruptions:
            write(rival, applying(interruptions.pop()))

    write(cluster, interrupted)
    write(cluster, applying(a_claim("c")))
    assert read(cluster, lambda state: dict(state.index(ClaimIndex).allocations)) == {}
