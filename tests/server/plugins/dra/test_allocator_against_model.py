"""The allocator against brute force, on small random clusters with every feature mixed."""

import random
from collections import Counter

import pytest

from moorage_server.model.budget import Budget
from moorage_server.model.policy import Policy
from moorage_server.model.reasons import CannotEvaluate
from tests.support.device_books import Shelf, typed, written
from tests.support.device_model import NODES, BruteForce, Error, random_claim, random_cluster


def ours(shelf, claims, node, policy=Policy.SPREAD):
    try:
        allocations = shelf.allocate(*claims, node=node, policy=policy)
    except CannotEvaluate as error:
        # The model does not tell this error from a refusal.
        return None if " breaks " in str(error) else "error"
    return allocations and [(r.request, r.driver, r.pool, r.device) for each in allocations for r in each.results]


def brute(objects, claims, node, held):
    try:
        return BruteForce(objects, node, held).allocate(claims)
    except Error:
        return "error"


def check_cluster(seed, outcomes):
    rng = random.Random(seed)
    objects = random_cluster(rng)
    shelf, held = Shelf(*objects), []
    for step in range(6):
        manifests = [random_claim(rng, f"c{step}-{index}") for index in range(rng.choice([1, 1, 1, 2]))]
        claims = [typed(each) for each in manifests]
        demand, where = shelf.demand(*claims), f"seed {seed} step {step}"
        expected = {node: brute(objects, manifests, node, held) for node in NODES}
        for _ in ("by counting", "with what the searches learnt"):
            assert set(shelf.narrowed(*claims)) >= {node for node in NODES if expected[node]}, where
            assert {node: ours(shelf, claims, node) for node in NODES} == expected, where
        assert shelf.book.may_fail(demand) or "error" not in expected.values(), where
        outcomes.update(each if each in (None, "error") else "fits" for each in expected.values())
        node = rng.choice(NODES)
        if expected[node] is None:
            assert shelf.explain(*claims, node=node)[0].startswith("claim c"), where
        elif expected[node] != "error":
            allocations = shelf.allocate(*claims, node=node, policy=rng.choice(list(Policy)))
            for claim, allocation in zip(claims, allocations, strict=True):
                if len(claims) == 1:
                    assert shelf.book.validate(claim.spec, allocation, shelf.row(node), Budget()) == allocation, where
                shelf.book.charge(claim.meta.key, allocation)
                held.append(written(allocation))
            assert [shelf.book.conflict(claim.meta.key) for claim in claims] == [None] * len(claims), where


@pytest.mark.parametrize("batch", range(4))
def test_the_allocator_picks_what_brute_force_picks(batch):
    outcomes = Counter()
    for seed in range(batch * 50, batch * 50 + 50):
        check_cluster(seed, outcomes)
    assert min(outcomes[kind] for kind in ("fits", None, "error")) > 20
