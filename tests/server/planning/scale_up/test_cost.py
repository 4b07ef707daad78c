"""The plan's cost and its lower bound, beside the exact optimum."""

import math
import random
import statistics
from functools import cache

import pytest

from tests.server.planning.scale_up.plans import gpu_pod, node_counts, node_template, placements, some_pods
from tests.support.objects import a_device, a_pod, a_request


def shares_fit(shares, rooms):
    if not shares:
        return True
    return any(
        shares_fit(shares[1:], [*rooms[:index], room - shares[0], *rooms[index + 1 :]])
        for index, room in enumerate(rooms)
        if room >= shares[0] and room not in rooms[:index]
    )


def optimum(pods, machines, limit):
    """Tries every way to split the pods among nodes. At most `limit` nodes may be of the first machine."""

    @cache
    def prices(subset):
        held = [pod for index, pod in enumerate(pods) if subset >> index & 1]
        cpu, memory, shares = sum(p[0] for p in held), sum(p[1] for p in held), sorted(-p[2] for p in held if p[2])
        fits = (c >= cpu and m >= memory and shares_fit([-s for s in shares], [100] * g) for c, m, g, _ in machines)
        first, *others = (machine[3] if fit else math.inf for machine, fit in zip(machines, fits, strict=True))
        return first, min(others)

    @cache
    def least(left, allowed):
        best, subset = math.inf if left else 0, left
        while subset:
            if subset & left & -left:
                first, other = prices(subset)
                if other < best:
                    best = min(best, other + least(left ^ subset, allowed))
                if allowed and first < best:
                    best = min(best, first + least(left ^ subset, allowed - 1))
            subset = (subset - 1) & left
        return best

    return least(2 ** len(pods) - 1, limit)


def a_case(rng):
    sizes = [(rng.choice([4, 8, 16]), rng.choice([8, 16, 32, 64]), rng.choice([0, 0, 1, 2])) for _ in range(4)]
    machines = [(c, m, g, round((c + m / 4 + 10 * g) * rng.uniform(0.7, 1.3), 2)) for c, m, g in [*sizes, (16, 32, 4)]]
    kinds = [
        (rng.randint(1, 7), rng.randint(1, 20), rng.choice([0, 0, 25, 40, 70, 100])) for _ in range(rng.randint(3, 9))
    ]
    return rng.choices(kinds, k=rng.randint(6, 10)), machines, rng.choice([1, math.inf])


def plan_for(client, pods, machines, limit):
    templates, demand = [], []
    for index, (cpu, memory, gpus, price) in enumerate(machines):
        devices = [a_device(f"gpu-{i}", {"share": "100"}, {"allowMultipleAllocations": True}) for i in range(gpus)]
        max_count = limit if index == 0 and limit < math.inf else None
        templates.append(
            node_template(f"t{index}", str(cpu), f"{memory}Gi", devices=devices, price=price, max_count=max_count)
        )
    for index, (cpu, memory, share) in enumerate(pods):
        size, request = (str(cpu), f"{memory}Gi"), a_request(capacity={"requests": {"share": str(share)}})
        demand += gpu_pod(f"p{index}", 1, *size, request=request) if share else [a_pod(f"p{index}", *size)]
    return client.scale_up(demand, templates=templates)


def test_cost_averages_within_five_percent_of_the_optimum_and_the_bound_is_never_above_it(client):
    ratios, bounds = [], []
    for seed in range(40):
        case = a_case(random.Random(seed))
        plan, best = plan_for(client, *case), optimum(*case)
        assert len(placements(plan)) == len(case[0]), seed
        assert plan.lower_bound - 1e-6 <= best <= plan.cost + 1e-6, seed
        ratios.append(plan.cost / best)
        bounds.append(plan.lower_bound / best)
    print(f"cost: mean {statistics.mean(ratios):.4f}, worst {max(ratios):.4f}; bound: {statistics.mean(bounds):.4f}")
    assert statistics.mean(ratios) <= 1.05
    assert statistics.mean(bounds) >= 0.7


MIXES = {
    "large nodes where they are cheaper by the core": (9, {"large": 1, "small": 1}, 8, None),
    "a small node for a small need": (2, {"small": 1}, 2, None),
    "more expensive nodes once the limit is reached": (16, {"large": 1, "small": 4}, 14, 1),
}


@pytest.mark.parametrize(("pods", "expected", "cost", "max_count"), MIXES.values(), ids=MIXES.keys())
def test_the_cheapest_mix(client, pods, expected, cost, max_count):
    templates = [node_template("small", "2", price=2), node_template("large", "8", price=6, max_count=max_count)]
    plan = client.scale_up(some_pods(pods), templates=templates)
    assert (node_counts(plan), plan.cost) == (expected, cost)


def test_the_bound_knows_that_pods_of_over_half_a_node_cannot_share_one(client):
    plan = client.scale_up(some_pods(5, "5"), templates=node_template("t", "8", price=1))
    assert plan.cost == plan.lower_bound == 5


def test_without_prices_no_gpu_is_bought_for_pods_that_need_none(client):
    plan = client.scale_up(some_pods(12), templates=[node_template("gpu", "16", devices=4), node_template("cpu", "8")])
    assert node_counts(plan) == {"cpu": 2}
    assert not plan.HasField("cost")
    assert not plan.HasField("lower_bound")


def test_scarce_nodes_go_to_the_pods_of_highest_priority(client):
    pods = [*some_pods(4, "2", "low", priority=1), a_pod("high", "8", priority=9)]
    assert placements(client.scale_up(pods, templates=node_template("t", "8", max_count=1))) == {"high": "t-1"}


def test_pods_that_all_differ_are_still_packed_tightly(client):
    rng = random.Random(1)
    pods = [a_pod(f"p{index}", f"{rng.randint(100, 3000)}m", f"{rng.randint(100, 9000)}Mi") for index in range(300)]
    plan = client.scale_up(
        pods, templates=[node_template("a", "16", "32Gi", price=5), node_template("b", "8", "64Gi", price=4)]
    )
    assert len(placements(plan)) == 300
    assert plan.cost <= 1.1 * plan.lower_bound
