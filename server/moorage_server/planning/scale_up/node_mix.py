"""The cheapest mix of nodes that can be found: a linear program over ways to fill a node, rounded and improved."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from moorage_server.model.budget import Budget
from moorage_server.planning.scale_up.first_fit import first_fit
from moorage_server.planning.scale_up.linear_programs import Program
from moorage_server.planning.scale_up.local_search import improve
from moorage_server.planning.scale_up.problem import SLACK, Counts, Load, Problem, Reals, classes_of, fill, merged

_MOST_CLASSES = 128
_FIRST_ROUNDS = 16
_LATER_ROUNDS = 1
_FILLS_A_ROUND = 40
_ROUNDED_AT_ONCE = 0.2
"""The part of the fractional nodes that one step of rounding settles."""
_WORTH_ROUNDING = 0.999
_SEARCHED_NODES = 24
_SEARCHED_CLASSES = 16
"""Rounding costs most in small plans, and there a search is quick."""
_FREE = 1e-4
"""What a node without a price counts as, against the dearest, so that no more are used than needed."""
_UNPLACED = 4.0
"""What leaving a pod out counts as: more than any node."""


def cheapest_mix(problem: Problem, counts: Counts, budget: Budget) -> list[Load]:
    """Nodes for `counts` pods of each shape. It leaves pods out only if the limits force it, or no offer takes them."""
    shapes = ((counts > 0) & problem.allowed[problem.limits[problem.family] > 0].any(axis=0)).nonzero()[0]
    if not len(shapes):
        return []
    price = np.maximum(problem.price / (problem.price.max() or 1), _FREE)
    problem, counts = replace(problem.of_shapes(shapes), price=price), counts[shapes]
    classes = classes_of(problem, _MOST_CLASSES)
    totals = np.bincount(classes, counts).astype(np.int64)
    coarse = merged(problem, classes)
    master = _Master(coarse, totals, budget)
    start = improve(coarse, first_fit(coarse, totals, budget), budget)
    answers = [master.dive(start)]
    if len(start) <= _SEARCHED_NODES and len(totals) <= _SEARCHED_CLASSES:
        answers.append(master.search())
    plans = [improve(problem, _of_members(answer, classes, counts), budget) for answer in answers if answer]
    if len(totals) == len(counts):
        plans.append(_of_members(start, classes, counts))
    else:
        plans.append(improve(problem, first_fit(problem, counts, budget), budget))
    penalty = _penalties(problem)
    best = min(plans, key=lambda plan: problem.cost(plan) - sum(penalty[list(load.shapes)].sum() for load in plan))
    return [Load(load.offer, tuple(shapes[list(load.shapes)].tolist())) for load in best]


def _penalties(problem: Problem) -> Reals:
    return _UNPLACED * 16.0 ** np.minimum(np.unique(problem.rank, return_inverse=True)[1], 4)


def _of_members(loads: Sequence[Load], classes: Counts, counts: Counts) -> list[Load]:
    """Gives each place for a class to one of its pods, while any is left."""
    waiting: list[list[int]] = [[] for _ in range(classes.max() + 1)]
    for shape, (number, count) in enumerate(zip(classes.tolist(), counts.tolist(), strict=True)):
        waiting[number] += [shape] * count
    filled = (Load(offer, tuple([waiting[each].pop() for each in held if waiting[each]])) for offer, held in loads)
    return [load for load in filled if load.shapes]


class _Master:
    """How many nodes of each known load to buy. Its first variables stand for leaving a pod out."""

    def __init__(self, problem: Problem, counts: Counts, budget: Budget) -> None:
        self._problem, self._counts, self._budget = problem, counts, budget
        self._left, self._spare = counts.copy(), problem.limits.copy()
        self._random = np.random.default_rng(0)
        self._loads: list[Load] = []
        self._known: set[Load] = set()
        self._columns = np.zeros((0, len(counts) + len(problem.limits)))
        self._worth = self._guess = problem.worth()
        self._program = self._new_program()

    def dive(self, start: list[Load]) -> list[Load]:
        """Solves, buys the nodes that the answer is surest of, and solves again for the pods that are left.

        Gives nothing if `start` is large and the program cannot beat it, even with fractions of nodes.
        """
        self._add(start + self._single_shape_loads())
        bought: list[Load] = []
        amounts = self._generate(_FIRST_ROUNDS)
        whole = sum(len(load.shapes) for load in start) == self._counts.sum()
        cost = amounts @ self._problem.price[[load.offer for load in self._loads]]
        if whole and len(start) > _SEARCHED_NODES and cost > _WORTH_ROUNDING * self._problem.cost(start):
            return []
        while taken := self._round(amounts):
            bought += taken
            if not self._left.any():
                break
            self._program.bound_rows(*self._row_bounds(self._left, self._spare))
            too_full = (self._columns[:, : len(self._left)] > self._left).any(axis=1)
            self._program.forbid(np.flatnonzero(too_full) + len(self._left))
            used = (too_full & (amounts > SLACK)).nonzero()[0]
            self._add([self._trimmed(self._loads[index]) for index in used] + self._single_shape_loads())
            amounts = self._generate(_LATER_ROUNDS)
        return bought

    def search(self) -> list[Load]:
        """The best whole numbers of the loads that the dive came across."""
        program = self._new_program()
        program.add(self._problem.price[[load.offer for load in self._loads]], self._columns)
        amounts = program.solve_whole()[len(self._counts) :].tolist()
        return [load for load, amount in zip(self._loads, amounts, strict=True) for _ in range(amount)]

    def _new_program(self) -> Program:
        program = Program(*self._row_bounds(self._counts, self._problem.limits))
        program.add(_penalties(self._problem), np.eye(len(self._counts), self._columns.shape[1]))
        return program

    @staticmethod
    def _row_bounds(counts: Counts, limits: Reals) -> tuple[Reals, Reals]:
        return np.append(counts, np.full(len(limits), -np.inf)), np.append(np.full(len(counts), np.inf), limits)

    def _generate(self, rounds: int) -> Reals:
        """Adds loads that are worth more than their price at the program's duals. Gives the amount of each load."""
        problem, shapes, idle = self._problem, len(self._left), 0
        amounts, duals = self._program.solve()
        for _ in range(rounds):
            self._budget.next_search()
            if not len(offers := self._offers_to_fill()):
                break
            values, rent = duals[:shapes], -duals[shapes:]
            # Duals swing widely while few loads are known, so fills aim between them and their running mean.
            self._guess = (self._guess + values) / 2
            blend = self._random.random((len(offers), 1))
            aims = (blend * values + (1 - blend) * self._guess) * self._random.uniform(0.95, 1, (len(offers), shapes))
            loads = fill(
                problem, offers, aims + self._worth / 100, self._left, self._random.uniform(0.4, 1, len(offers))
            )
            gains = self._columns_of(loads)[:, :shapes] @ values - problem.price[offers] - rent[problem.family[offers]]
            if self._add([load for load, gain in zip(loads, gains.tolist(), strict=True) if gain > 1e-7]):
                amounts, duals = self._program.solve()
            elif (idle := idle + 1) == 2:
                break
        return amounts[shapes:]

    def _offers_to_fill(self) -> Counts:
        problem = self._problem
        offers = ((self._spare[problem.family] > 0) & problem.allowed[:, self._left > 0].any(axis=1)).nonzero()[0]
        return np.repeat(offers, max(_FILLS_A_ROUND // max(len(offers), 1), 1))

    def _single_shape_loads(self) -> list[Load]:
        """For each shape, the node that is cheapest for it alone, and the cheapest that no limit can take away."""
        problem, loads = self._problem, []
        most = np.minimum(np.floor((1 + SLACK) / np.maximum(problem.need.max(axis=0), SLACK)), self._left)
        shares = np.floor((1 + SLACK) / np.maximum(problem.share, SLACK))
        by_devices = problem.devices[:, None] // np.maximum(problem.takes, 1) * shares
        most = np.where(problem.takes > 0, np.minimum(most, by_devices), most)
        spare = self._spare[problem.family]
        for offers in (spare > 0, np.isinf(spare)):
            rates = offers[:, None] * most / problem.price[:, None]
            for shape, offer in enumerate(rates.argmax(axis=0).tolist()):
                if rates[offer, shape]:
                    loads.append(Load(offer, (shape,) * int(most[offer, shape])))
        return loads

    def _add(self, loads: list[Load]) -> bool:
        fresh = []
        for load in loads:
            if load.shapes and (key := Load(load.offer, tuple(sorted(load.shapes)))) not in self._known:
                self._known.add(key)
                fresh.append(load)
        if fresh:
            columns = self._columns_of(fresh)
            self._program.add(self._problem.price[[load.offer for load in fresh]], columns)
            self._loads += fresh
            self._columns = np.concatenate([self._columns, columns])
        return bool(fresh)

    def _columns_of(self, loads: list[Load]) -> Reals:
        height, shapes, family = self._columns.shape[1], len(self._counts), self._problem.family
        cells = [
            index * height + row
            for index, load in enumerate(loads)
            for row in (*load.shapes, shapes + family.item(load.offer))
        ]
        return np.bincount(cells, minlength=len(loads) * height).reshape(-1, height).astype(np.float64)

    def _round(self, amounts: Reals) -> list[Load]:
        """Buys the whole nodes of an answer or, if it has none, those that are nearest to whole."""
        used = sorted((amounts > 1e-6).nonzero()[0].tolist(), key=lambda index: -amounts[index])
        wanted = [index for index in used for _ in range(int(amounts[index] + 1e-6))]
        most = len(wanted) or max(int(amounts.sum() * _ROUNDED_AT_ONCE), 1)
        bought: list[Load] = []
        for index in wanted or used:
            load, column = self._loads[index], self._columns[index, : len(self._left)].astype(np.int64)
            family = self._problem.family[load.offer]
            if len(bought) < most and self._spare[family] > 0 and (column <= self._left).all():
                bought.append(load)
                self._left -= column
                self._spare[family] -= 1
        return bought

    def _trimmed(self, load: Load) -> Load:
        left, kept = self._left.tolist(), []
        for shape in load.shapes:
            left[shape] -= 1
            if left[shape] >= 0:
                kept.append(shape)
        return Load(load.offer, tuple(kept))
