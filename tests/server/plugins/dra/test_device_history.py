"""A book's answers do not depend on how it got to its state."""

import random

import pytest

from moorage_server.model.budget import Budget
from moorage_server.model.features import Feature, Features
from moorage_server.model.policy import Policy
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.plugins.dra.index import devices as device_book
from moorage_server.plugins.dra.index.devices import Found
from tests.support.device_books import Shelf, typed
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
        self.rng, self.shelf, self.charges, self.off = rng, Shelf(*random_cluster(rng)), {}, []
        self.claims = [typed(random_claim(rng, f"c{index}")) for index in range(4)]

    def change(self, step):
        rng, shelf = self.rng, self.shelf
        match rng.choices(
            ["pool", "node", "rule", "class", "delete", "take", "refund", "gate"], [4, 3, 1, 1, 2, 8, 2, 1]
        ):
            case ["pool"]:
                slices, generation = random_pool(rng, *rng.choice(POOLS)), rng.choice([1, 1, 2])
                for each in slices:
                    each["spec"]["pool"]["generation"] = generation
                shelf.apply(*slices)
            case ["node"]:
                shelf.apply(random_node(rng, rng.choice([*NODES, "n4", "n5"])))
            case ["rule"]:
                shelf.apply(random_rule(rng, rng.choice("ab")))
            case ["class"]:
                shelf.apply(*classes(), a_class(driver=rng.choice([DRIVER, OTHER])))
            case ["delete"]:
                shelf.delete(rng.choice(list(shelf.objects.values())))
            case ["take"] if shelf.table.by_name:
                self._take(f"held-{step}")
            case ["refund"] if self.charges:
                del self.charges[key := rng.choice(list(self.charges))]
                shelf.book.refund(key)
            case ["gate"]:
                self.off = [] if self.off else rng.sample(list(Feature), 2)
                shelf.book.set_features(Features(frozenset(self.off)))

    def fresh(self):
        objects, charges = list(self.shelf.objects.values()), list(self.charges.items())
        shelf = Shelf(off=self.off)
        for each in self.rng.sample(objects + charges, len(objects + charges)):
            shelf.book.charge(*each) if isinstance(each, tuple) else shelf.apply(each)
        return shelf

    def _take(self, key):
        node = self.rng.choice(list(self.shelf.table.by_name))
        verdict = verdict_on(self.shelf, self.rng.choice(self.claims), node, Policy.PACK)
        if verdict[0] == "fits":
            self.charges[key] = verdict[2][0]
            self.shelf.book.charge(key, self.charges[key])


def verdict_on(shelf, claim, node, policy):
    try:
        found = shelf.search(claim, node=node, policy=policy)
    except (CannotEvaluate, Unschedulable) as error:
        return "error", None, str(error)
    demand, row = shelf.demand(claim), shelf.row(node)
    if isinstance(found, Found):
        return "fits", found.ranks, shelf.book.allocations(demand, row, found, "seed"), found.statistics
    return (
        "refused",
        shelf.book.refusal(demand, row, Policy.SPREAD, Budget()),
        found,
        shelf.book.explain(demand, row, ["c"], Budget()),
    )


def answers(shelf, claims, charges, policy):
    book, nodes = shelf.book, sorted(shelf.table.by_name)
    seen = [book.shared_pools(), [book.view(*pool) for pool in POOLS], [book.claims_in_pool(*pool) for pool in POOLS]]
    seen += [(book.pools_at(shelf.row(node)), book.slices_on(node)) for node in nodes]
    seen += [book.conflict(key) for key in charges]
    for claim in claims:
        try:
            demand = shelf.demand(claim)
        except (CannotEvaluate, Unschedulable) as error:
            seen.append(str(error))
            continue
        kept, kinds, by_kind = shelf.narrowed(claim), book.kinds(demand).copy(), {}
        for node in nodes:
            verdict = verdict_on(shelf, claim, node, policy)
            assert node in kept or verdict[0] == "refused"
            assert by_kind.setdefault(kinds[shelf.row(node)], verdict[:2]) == verdict[:2]
            assert book.may_fail(demand) or verdict[0] != "error"
            seen.append(verdict)
        seen.append(book.may_fail(demand))
    return seen


def check_history(seed):
    rng = random.Random(seed)
    history = History(rng)
    for step in range(40):
        history.change(step)
        if rng.random() < 0.3:
            question = (history.claims, history.charges, rng.choice(list(Policy)))
            assert answers(history.shelf, *question) == answers(history.fresh(), *question), f"seed {seed} step {step}"


@pytest.mark.parametrize("seed", range(24))
def test_a_book_that_followed_changes_answers_as_a_fresh_one(seed):
    check_history(seed)


def test_dropping_heavy_tables_changes_no_answer(monkeypatch):
    monkeypatch.setattr(device_book, "_SPARE_WEIGHT", -(10**9))
    check_history(100)
