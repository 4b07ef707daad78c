"""The allocator against brute force, on small random clusters with every feature mixed."""

import random
from collections import Counter

import pytest

from moorage_server.model.placement_policy import Policy
from moorage_server.model.reasons import CannotEvaluate
from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.dra.allocator.choice import AbortReason, choose
from tests.support.device_cluster import DeviceCluster, allocation_json, typed
from tests.support.device_model import NODES, AllocatorError, BruteForce, random_claim, random_cluster


def allocator_picks(cluster, claims, node, policy=Policy.SPREAD):
    try:
        allocations = cluster.allocate(*claims, node=node, policy=policy)
    except CannotEvaluate:
        aborted = choose(cluster.index.node_devices(cluster.demand(*claims), cluster.row(node)), None, SearchBudget())
        # The model treats a violated constraint in allocation mode All as a node that does not fit.
        return None if aborted.reason is AbortReason.CONSTRAINT_VIOLATED else "error"
    return allocations and [(r.request, r.driver, r.pool, r.device) for each in allocations for r in each.results]


def brute_force_picks(objects, claims, node, held, minor):
    try:
        return BruteForce(objects, node, held, minor).allocate(claims)
    except AllocatorError:
        return "error"


def check_cluster(seed, minor, outcomes):
    rng = random.Random(seed)
    objects = random_cluster(rng)
    cluster, held = DeviceCluster(*objects, minor=minor), []
    admin_share = 0.4 if minor >= 38 else 0.08
    for step in range(6):
        manifests = [random_claim(rng, f"c{step}-{index}", admin_share) for index in range(rng.choice([1, 1, 1, 2]))]
        claims = [typed(each) for each in manifests]
        demand, where = cluster.demand(*claims), f"seed {seed} step {step}"
        expected = {node: brute_force_picks(objects, manifests, node, held, minor) for node in NODES}
        for _ in ("by counting", "with what the searches learnt"):
            assert set(cluster.filtered_nodes(*claims)) >= {node for node in NODES if expected[node]}, where
            assert {node: allocator_picks(cluster, claims, node) for node in NODES} == expected, where
        assert cluster.index.may_abort(demand) or "error" not in expected.values(), where
        outcomes.update(each if each in (None, "error") else "fits" for each in expected.values())
        node = rng.choice(NODES)
        if expected[node] is None:
            assert cluster.explain(*claims, node=node)[0].startswith("claim c"), where
        elif expected[node] != "error":
            allocations = cluster.allocate(*claims, node=node, policy=rng.choice(list(Policy)))
            for claim, allocation in zip(claims, allocations, strict=True):
                if len(claims) == 1:
                    assert (
                        cluster.index.validate(claim.spec, allocation, cluster.row(node), SearchBudget()) == allocation
                    ), where
                cluster.index.add_allocation(claim.meta.key, allocation)
                held.append(allocation_json(allocation))
            assert [cluster.index.conflict(claim.meta.key) for claim in claims] == [None] * len(claims), where


@pytest.mark.parametrize(("batch", "minor"), [(0, 36), (1, 37), (2, 38), (3, 38)])
def test_the_allocator_picks_what_brute_force_picks(batch, minor):
    outcomes = Counter()
    for seed in range(batch * 50, batch * 50 + 50):
        check_cluster(seed, minor, outcomes)
    assert min(outcomes[kind] for kind in ("fits", None, "error")) > 10
