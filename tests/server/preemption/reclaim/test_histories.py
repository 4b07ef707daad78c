"""In random trees of queues, reclaim ends, keeps to the policies, and starts every workload that it evicts for."""

import random
from collections import Counter
from itertools import combinations, product

import pytest

from moorage_server.model.queues import FINAL_SHARE, INITIAL_SHARE
from tests.server.preemption.reclaim.history import History, Work
from tests.support.objects import a_node
from tests.support.queues import a_flavor, a_queue, joint_group, kueue

STRATEGIES = [(), (), (), (FINAL_SHARE,), (INITIAL_SHARE,), (FINAL_SHARE, INITIAL_SHARE)]


def random_queues(rng, flavors):
    def quotas(most):
        def one():
            nominal = rng.randint(0, most)
            return nominal, rng.choice([None, None, None, 4]), rng.choice([None, None, None, nominal // 2])

        return joint_group(**{name: {"cpu": one(), "memory": one()} for name in flavors})

    def weight():
        return {"fairSharing": {"weight": rng.choice([1, 1, 1, 2, 0])}}

    cohorts, objects = rng.choice([["root"], ["root", "left", "right"], ["left", "right"]]), []
    for name in sorted(set(cohorts) - {"root"}):
        objects.append(kueue("Cohort", name, parentName="root", resourceGroups=[quotas(3)], **weight()))
    names = [f"q{n}" for n in range(rng.randint(2, 4))]
    for name in names:
        preemption = {
            "withinClusterQueue": rng.choice(["Never", "LowerPriority", "LowerOrNewerEqualPriority"]),
            "reclaimWithinCohort": rng.choice(["Any", "Any", "LowerPriority"]),
            "borrowWithinCohort": rng.choice(
                [{}, {"policy": "LowerPriority"}, {"policy": "LowerPriority", "maxPriorityThreshold": 0}]
            ),
        }
        fungibility = {
            each: rng.choice(["MayStopSearch", "TryNextFlavor"]) for each in ("whenCanBorrow", "whenCanPreempt")
        }
        spec = {"cohortName": rng.choice(cohorts), "preemption": preemption, "flavorFungibility": fungibility}
        objects += a_queue(name, quotas(8), **spec, **weight())
    return names, objects


def assert_no_lender_waits(history, flavors):
    """No work is left that could start within its queue's nominalQuota by up to three allowed evictions."""
    jobs, tree = history.jobs(), history.tree
    sets = [victims for size in range(4) for victims in combinations(history.running, size)]
    for work, flavor in product(history.pending, flavors):
        if not tree.borrows(work.queue, {key for _, key in tree.quotas}, [*jobs, new := work.job(flavor)]):
            for victims in sets:
                gone = [each.job(each.nodes[0]) for each in victims]
                assert not (history.could_start(work, victims, flavor) and tree.allows(new, gone, jobs)), (work, gone)


def random_history(cluster, seed):
    rng = random.Random(seed)
    flavors = rng.choice(["a", "a", "ab"])
    names, objects = random_queues(rng, flavors)
    for name in flavors:
        objects.append(a_flavor(name))
        objects += [a_node(f"{name}-{n}", "6", "9", labels={"pool": name}) for n in range(rng.randint(1, 3))]
    history, most_memory = History(cluster, rng, objects, rng.choice(STRATEGIES)), rng.choice([0, 3])
    for number in range(12):
        sizes = {"pods": rng.choice([1, 1, 1, 2, 3]), "memory": rng.randint(0, most_memory)}
        queue = rng.choice(names[: 1 + number // 2])
        work = Work(f"w{number}", queue, rng.choice([1, 2, 2, 3, 4]), rng.randint(0, 2), created=number, **sizes)
        history.pending.append(work)
        history.schedule(work)
        if history.running and rng.random() < 0.1:
            history.finish(rng.choice(history.running))
        if rng.random() < 0.2:
            history.round()
    history.settle()
    assert_no_lender_waits(history, flavors)
    return history


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 44), marks=pytest.mark.slow)], ids=["few", "many"])
def test_reclaim_ends_and_every_preemptor_starts(cluster, seeds):
    reasons = sum((random_history(cluster, seed).reasons for seed in seeds), Counter())
    assert reasons.total() > len(seeds)
