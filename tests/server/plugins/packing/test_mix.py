"""Which pods the mix counts, and as what."""

import random

import pytest
from msgspec.structs import replace

from moorage_server.plugins.packing.index import PackingIndex
from moorage_server.state import keys
from moorage_server.state.records import Phase
from tests.server.plugins.packing.yard import LEAST, PLUGIN, Yard, claiming, gpu_node, plugin, plugin_node, share, whole
from tests.support.objects import a_claim, a_pod, a_request, a_template

FROM_TEMPLATE = [{"name": "gpu", "resourceClaimTemplateName": "t"}]


def counts(yard):
    """(devices, pods, their CPU) for each shape."""
    shapes = yard.state.index(PackingIndex).data().mix().claimed.commonest(100)
    return sorted((shape.need.count, shape.pods, shape.cpu) for shape in shapes)


@pytest.mark.parametrize(
    ("fields", "counted"),
    [({}, 1), ({"nodeName": "a"}, 1), ({"nodeName": "a", "phase": "Succeeded"}, 0)],
    ids=["pending", "bound", "finished"],
)
def test_observed_pods_count_until_they_finish(fields, counted):
    yard = Yard(*gpu_node("a"), a_claim("c"), a_pod("p", claims=["c"], **fields))
    assert counts(yard) == [(1, 1, 1000)] * counted


def test_a_pod_counts_once_from_pending_through_held_to_bound():
    yard, job = Yard(*gpu_node("a")), [a_claim("c"), a_pod("p", claims=["c"])]
    yard.expect(job)
    seen = [counts(yard)]
    hold = yard.place(job).hold
    seen.append(counts(yard))
    yard.state.put(keys.hold_key(hold), None)
    seen.append(counts(yard))
    yard.put(a_pod("p", claims=["c"], nodeName="a"))
    yard.state.put(keys.hold_key(hold), replace(hold, phase=Phase.BOUND))
    assert [*seen, counts(yard)] == [[(1, 1, 1000)]] * 4


def test_a_pod_follows_its_claim_or_template_whichever_comes_first():
    yard = Yard(a_pod("p", claims=["c"]), a_pod("q", "2", resourceClaims=FROM_TEMPLATE))
    assert counts(yard) == []
    yard.put(a_claim("c", a_request(count=2)), a_template("t", a_request(count=3)))
    assert counts(yard) == [(2, 1, 1000), (3, 1, 2000)]
    yard.state.put("ResourceClaim/default/c", None)
    assert counts(yard) == [(3, 1, 2000)]


def test_like_requests_of_a_pod_add_up_and_admin_access_takes_nothing():
    yard = Yard()
    yard.expect(claiming(a_request("x", 2), a_request("y"), a_request("z", adminAccess=True)), whole(3, cpu="4"))
    assert counts(yard) == [(3, 2, 5000)]


def test_refusals_questions_and_undone_holds_teach_nothing():
    yard = Yard(*gpu_node("a"))
    assert yard.decide(whole(3), LEAST).hold is None
    yard.decide(whole(), LEAST)
    with yard.state.fork():
        yard.place(whole(), LEAST)
        assert counts(yard) == [(1, 1, 1000)]
    assert counts(yard) == []


def test_plugin_requests_are_counted_by_resource_and_amount():
    yard = Yard(*plugin_node("a", 8))
    for count in (1, 2, 1):
        yard.place(plugin(count))
    shapes = yard.state.index(PackingIndex).data().mix().extended.commonest(10)
    assert {shape.need: shape.pods for shape in shapes} == {(PLUGIN, 1): 2, (PLUGIN, 2): 1}


def test_of_many_shapes_the_commonest_are_kept_and_every_replica_samples_the_rest_alike():
    yard = Yard()
    yard.expect(*[share(amount) for amount in [*range(1, 300), 7, 7, 250]])
    samples = [
        [
            (shape.need.capacity[0][1].whole, shape.pods)
            for shape in each.state.index(PackingIndex).data().mix().claimed.commonest(10)
        ]
        for each in (yard, yard.reloaded(random.Random(1)))
    ]
    assert samples[0] == samples[1]
    assert len(samples[0]) == 10
    assert {(7, 3), (250, 2)} < set(samples[0])
