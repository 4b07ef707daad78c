"""Which pods the mix counts, and as what."""

import random

import pytest
from msgspec.structs import replace

from moorage_server.plugins.packing.index import PackingIndex
from moorage_server.state import keys
from moorage_server.state.records import Phase
from tests.server.plugins.packing.builders import (
    EXTENDED_GPU,
    LEAST_FRAGMENTATION,
    PackingCluster,
    claiming,
    extended_pod,
    gpu_node,
    gpu_share,
    plugin_node,
    whole_gpus,
)
from tests.support.objects import a_claim, a_pod, a_request, a_template

FROM_TEMPLATE = [{"name": "gpu", "resourceClaimTemplateName": "t"}]


def counts(cluster):
    """(devices, pods, their CPU) for each shape."""
    shapes = cluster.state.index(PackingIndex).data().mix().claimed.most_common(100)
    return sorted((shape.need.count, shape.pods, shape.cpu) for shape in shapes)


@pytest.mark.parametrize(
    ("fields", "counted"),
    [({}, 1), ({"nodeName": "a"}, 1), ({"nodeName": "a", "phase": "Succeeded"}, 0)],
    ids=["pending", "bound", "finished"],
)
def test_observed_pods_count_until_they_finish(fields, counted):
    cluster = PackingCluster(*gpu_node("a"), a_claim("c"), a_pod("p", claims=["c"], **fields))
    assert counts(cluster) == [(1, 1, 1000)] * counted


def test_a_pod_counts_once_from_pending_through_held_to_bound():
    cluster, job = PackingCluster(*gpu_node("a")), [a_claim("c"), a_pod("p", claims=["c"])]
    cluster.add_pending(job)
    seen = [counts(cluster)]
    hold = cluster.place(job).hold
    seen.append(counts(cluster))
    cluster.state.put(keys.hold_key(hold), None)
    seen.append(counts(cluster))
    cluster.put(a_pod("p", claims=["c"], nodeName="a"))
    cluster.state.put(keys.hold_key(hold), replace(hold, phase=Phase.BOUND))
    assert [*seen, counts(cluster)] == [[(1, 1, 1000)]] * 4


def test_a_pod_follows_its_claim_or_template_whichever_comes_first():
    cluster = PackingCluster(a_pod("p", claims=["c"]), a_pod("q", "2", resourceClaims=FROM_TEMPLATE))
    assert counts(cluster) == []
    cluster.put(a_claim("c", a_request(count=2)), a_template("t", a_request(count=3)))
    assert counts(cluster) == [(2, 1, 1000), (3, 1, 2000)]
    cluster.state.put("ResourceClaim/default/c", None)
    assert counts(cluster) == [(3, 1, 2000)]


def test_equal_requests_of_a_pod_add_up_and_admin_access_takes_nothing():
    cluster = PackingCluster()
    cluster.add_pending(
        claiming(a_request("x", 2), a_request("y"), a_request("z", adminAccess=True)), whole_gpus(3, cpu="4")
    )
    assert counts(cluster) == [(3, 2, 5000)]


def test_refusals_questions_and_undone_holds_do_not_count():
    cluster = PackingCluster(*gpu_node("a"))
    assert cluster.decide(whole_gpus(3), LEAST_FRAGMENTATION).hold is None
    cluster.decide(whole_gpus(), LEAST_FRAGMENTATION)
    with cluster.state.fork():
        cluster.place(whole_gpus(), LEAST_FRAGMENTATION)
        assert counts(cluster) == [(1, 1, 1000)]
    assert counts(cluster) == []


def test_plugin_requests_are_counted_by_resource_and_amount():
    cluster = PackingCluster(*plugin_node("a", 8))
    for count in (1, 2, 1):
        cluster.place(extended_pod(count))
    shapes = cluster.state.index(PackingIndex).data().mix().extended.most_common(10)
    assert {shape.need: shape.pods for shape in shapes} == {(EXTENDED_GPU, 1): 2, (EXTENDED_GPU, 2): 1}


def test_of_many_shapes_the_commonest_are_kept_and_every_replica_samples_the_rest_alike():
    cluster = PackingCluster()
    cluster.add_pending(*[gpu_share(amount) for amount in [*range(1, 300), 7, 7, 250]])
    samples = [
        [
            (shape.need.capacity[0][1].whole, shape.pods)
            for shape in each.state.index(PackingIndex).data().mix().claimed.most_common(10)
        ]
        for each in (cluster, cluster.reloaded(random.Random(1)))
    ]
    assert samples[0] == samples[1]
    assert len(samples[0]) == 10
    assert {(7, 3), (250, 2)} < set(samples[0])
