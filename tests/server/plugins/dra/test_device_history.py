"""The device index's answers do not depend on the order of the changes that led to its state."""

import random

import pytest

from moorage_server.model.features import Feature, Features
from moorage_server.model.placement_policy import Policy
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.dra.index import devices as device_index
from moorage_server.plugins.dra.index.devices import DevicesFound
from tests.support.device_cluster import DeviceCluster, typed
from tests.support.device_model import (
    NODES,
    OTHER,
    classes,
    random_claim,
    random_cluster,
    random_node,
    random_pool,
    random_rule,
)
from tests.support.objects import DRIVER, a_class

POOLS = [(driver, pool) for driver in (DRIVER, OTHER) for pool in "pqr"]


class History:
    def __init__(self, rng):
        self.rng, self.cluster, self.allocations, self.off = rng, DeviceCluster(*random_cluster(rng)), {}, []
        self.claims = [typed(random_claim(rng, f"c{index}")) for index in range(4)]

    def change(self, step):
        rng, cluster = self.rng, self.cluster
        match rng.choices(
            ["pool", "node", "rule", "class", "delete", "take", "release", "gate"], [4, 3, 1, 1, 2, 8, 2, 1]
        ):
            case ["pool"]:
                slices, generation = random_pool(rng, *rng.choice(POOLS)), rng.choice([1, 1, 2])
                for each in slices:
                    each["spec"]["pool"]["generation"] = generation
                cluster.apply(*slices)
            case ["node"]:
                cluster.apply(random_node(rng, rng.choice([*NODES, "n4", "n5"])))
            case ["rule"]:
                cluster.apply(random_rule(rng, rng.choice("ab")))
            case ["class"]:
                cluster.apply(*classes(), a_class(driver=rng.choice([DRIVER, OTHER])))
            case ["delete"]:
                cluster.delete(rng.choice(list(cluster.objects.values())))
            case ["take"] if cluster.table.by_name:
                self._take(f"held-{step}")
            case ["release"] if self.allocations:
                del self.allocations[key := rng.choice(list(self.allocations))]
                cluster.index.remove_allocation(key)
            case ["gate"]:
                self.off = [] if self.off else rng.sample(list(Feature), 2)
                cluster.index.set_features(Features(frozenset(self.off)))

    def fresh(self):
        objects, allocations = list(self.cluster.objects.values()), list(self.allocations.items())
        cluster = DeviceCluster(off=self.off)
        for each in self.rng.sample(objects + allocations, len(objects + allocations)):
            cluster.index.add_allocation(*each) if isinstance(each, tuple) else cluster.apply(each)
        return cluster

    def _take(self, key):
        node = self.rng.choice(list(self.cluster.table.by_name))
        verdict = verdict_on(self.cluster, self.rng.choice(self.claims), node, Policy.PACK)
        if verdict[0] == "fits":
            self.allocations[key] = verdict[2][0]
            self.cluster.index.add_allocation(key, self.allocations[key])


def verdict_on(cluster, claim, node, policy):
    try:
        found = cluster.search(claim, node=node, policy=policy)
    except (CannotEvaluate, Unschedulable) as error:
        return "error", None, str(error)
    demand, row = cluster.demand(claim), cluster.row(node)
    if isinstance(found, DevicesFound):
        return "fits", found.ranks, cluster.index.allocations(demand, row, found, "seed"), found.statistics
    return (
        "refused",
        cluster.index.refusal(demand, row, Policy.SPREAD, SearchBudget()),
        found,
        cluster.index.explain(demand, row, ["c"], SearchBudget()),
    )


def answers(cluster: DeviceCluster, claims, allocations, policy):
    index, nodes = cluster.index, sorted(cluster.table.by_name)
    seen = [
        index.shared_pools(),
        [index.view(*pool) for pool in POOLS],
        [index.claims_in_pool(*pool) for pool in POOLS],
    ]
    seen += [(index.pools_at(cluster.row(node)), index.slices_on(node)) for node in nodes]
    seen += [index.conflict(key) for key in allocations]
    for claim in claims:
        try:
            demand = cluster.demand(claim)
        except (CannotEvaluate, Unschedulable) as error:
            seen.append(str(error))
            continue
        kept, classes_by_row, by_class = cluster.filtered_nodes(claim), index.equivalence_classes(demand).copy(), {}
        for node in nodes:
            verdict = verdict_on(cluster, claim, node, policy)
            assert node in kept or verdict[0] == "refused"
            assert by_class.setdefault(classes_by_row[cluster.row(node)], verdict[:2]) == verdict[:2]
            assert index.may_abort(demand) or verdict[0] != "error"
            seen.append(verdict)
        seen.append(index.may_abort(demand))
    return seen


def check_history(seed):
    rng = random.Random(seed)
    history = History(rng)
    for step in range(40):
        history.change(step)
        if rng.random() < 0.3:
            question = (history.claims, history.allocations, rng.choice(list(Policy)))
            assert answers(history.cluster, *question) == answers(history.fresh(), *question), (
                f"seed {seed} step {step}"
            )


@pytest.mark.parametrize("seed", range(24))
def test_an_index_that_followed_changes_answers_as_a_fresh_one(seed):
    check_history(seed)


def test_replacing_oversized_views_changes_no_answer(monkeypatch):
    monkeypatch.setattr(device_index, "_VIEW_SIZE_ALLOWANCE", -(10**9))
    check_history(100)
