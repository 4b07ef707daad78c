"""Puts a number of equal pods on the fewest domains of a topology, widest level first, and then on the tightest.

The domains form a tree. Dynamic programming finds, for each domain and each number of pods, the cheapest way for the
domain to hold them. Domains that a quick bound rules out are never looked into. A position is an index into the arrays
that the caller gives, which have a value for each node.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moorage_server.model.search_budget import SearchBudget

Numbers = NDArray[np.integer]
Taken = list[tuple[int, int]]
"""Positions, each with the number of pods that it gets."""
_Table = tuple[Numbers, Callable[[int], Taken]]
"""For one domain: the least cost of holding at least each number of pods, and a function that says where they go."""


@dataclass(frozen=True, slots=True)
class Tier:
    """One way to divide the nodes into domains."""

    ids: Numbers
    """The domain of each position. Ties go to the lowest."""
    multiple: int = 1
    """The pods in each domain must be a multiple of this."""
    used: frozenset[int] = frozenset()
    """The domains that cost nothing, since the gang is in them already."""


class DomainTree:
    """All pods go to one domain of the first tier. Those of the other tiers, widest first, are to be few."""

    def __init__(self, room: Numbers, tiers: Sequence[Tier], budget: SearchBudget) -> None:
        budget.check()
        positions = room.nonzero()[0]
        self._positions = positions = positions[np.lexsort([tier.ids[positions] for tier in reversed(tiers)])]
        self._room, self._tiers, self._budget = room[positions].astype(np.int64), tiers, budget
        self._starts: list[Numbers] = []
        """For each tier, where each domain starts among the sorted positions."""
        self._unused: list[NDArray[np.bool_]] = []
        is_start = np.arange(len(positions)) == 0
        for tier in tiers:
            ids = tier.ids[positions]
            is_start[1:] |= ids[1:] != ids[:-1]
            self._starts.append(starts := is_start.nonzero()[0])
            self._unused.append(~np.isin(ids[starts], list(tier.used)) if tier.used else np.ones(len(starts), bool))
        self._children: list[list[int]] = []
        """For each tier, where each domain's children start in the next. The last tier's children are nodes."""
        self._capacities: list[Numbers] = []
        capacity = self._room
        below: Numbers = np.arange(len(positions))
        for tier, starts in zip(reversed(tiers), reversed(self._starts), strict=True):
            first = np.searchsorted(below, starts)
            self._children.insert(0, [*first.tolist(), len(below)])
            capacity, below = np.add.reduceat(capacity, first) // tier.multiple * tier.multiple, starts
            self._capacities.insert(0, capacity)

    def capacities(self) -> dict[int, int]:
        """How many pods each domain of the first tier can hold, by its id."""
        ids = self._tiers[0].ids[self._positions[self._starts[0]]]
        return dict(zip(ids.tolist(), self._capacities[0].tolist(), strict=True))

    def place(self, count: int) -> Taken:
        """The best places for `count` pods. They must fit, and be a multiple of what each tier asks."""
        if not count:
            return []
        top = 0
        if not any(tier.used for tier in self._tiers):
            top = max(depth for depth, capacity in enumerate(self._capacities) if capacity.max() >= count)
        # A domain weighs more than any number of narrower ones.
        limits = [min(len(starts), count) + 1 for starts in self._starts]
        weights = [math.prod(limits[depth + 1 :]) for depth in range(len(limits))]
        # Less than any domain weighs the room in the domains that are used, which makes the tightest win a tie.
        unit = int(self._room.sum()) * len(limits) + 1
        solver = _Solver(self, count, [weight * unit for weight in weights])
        capacities = self._capacities[top]
        candidates = (capacities >= count).nonzero()[0]
        needed = [self._least_domains(top, depth, count)[candidates] for depth in range(1, len(limits))]
        best: tuple[tuple[int, int], Callable[[int], Taken]] | None = None
        for index in np.lexsort([capacities[candidates], *reversed(needed)]).tolist():
            domain = candidates.item(index)
            bound = sum(int(each[index]) * weight for each, weight in zip(needed, weights[1:], strict=True))
            if best is not None and (bound, capacities.item(domain)) >= best[0]:
                break
            costs, share_out = solver.table(top, domain)
            # The solver leaves out the domains down to `top`, which are one at each tier.
            key = (int(costs[count]) // unit + sum(weights[1 : top + 1]), capacities.item(domain))
            if best is None or key < best[0]:
                best = key, share_out
        assert best is not None
        return best[1](count)

    def _least_domains(self, top: int, depth: int, count: int) -> Numbers:
        """For each domain of one tier, at least how many unused domains of another tier the pods take in it."""
        if depth <= top:
            return np.ones(len(self._starts[top]), np.int64)
        owner = np.searchsorted(self._starts[top], self._starts[depth], "right") - 1
        order = np.lexsort((-self._capacities[depth], self._unused[depth], owner))
        capacities = self._capacities[depth][order]
        before = np.cumsum(capacities) - capacities
        before -= before[np.searchsorted(owner, owner)]
        return np.bincount(owner[(before < count) & self._unused[depth][order]], minlength=len(self._starts[top]))

    def children(self, depth: int, domain: int) -> list[tuple[int, int, bool]]:
        """The index and capacity of each child that has room, and whether it is unused."""
        self._budget.check()
        first, last = self._children[depth][domain : domain + 2]
        if depth + 1 == len(self._tiers):
            return [(index, room, True) for index, room in enumerate(self._room[first:last].tolist(), first)]
        capacities, unused = self._capacities[depth + 1][first:last], self._unused[depth + 1][first:last]
        return [each for each in zip(range(first, last), capacities.tolist(), unused.tolist(), strict=True) if each[1]]

    def multiple(self, depth: int) -> int:
        return self._tiers[depth].multiple

    def position(self, index: int) -> int:
        return int(self._positions[index])


class _Solver:
    """The dynamic programming for one number of pods."""

    def __init__(self, tree: DomainTree, count: int, weights: list[int]) -> None:
        self._tree, self._count, self._weights = tree, count, weights
        self._last = len(weights) - 1
        # Python's integers take over in a topology so deep that the weights overflow NumPy's.
        self._dtype = np.int64 if weights[0] < 2**60 else object

    def table(self, depth: int, domain: int) -> _Table:
        """The costs are those of the domains within this one."""
        if depth < self._last - 1:
            costs, share_out = self._combine(depth, domain)
        else:
            costs, share_out = self._roomiest_first(depth, domain)
        multiple = self._tree.multiple(depth)
        if multiple > 1:
            # Holding one pod more than a multiple means holding the whole next multiple.
            costs = costs[-(-np.arange((len(costs) - 1) // multiple * multiple + 1) // multiple) * multiple]
        return costs, share_out

    def _combine(self, depth: int, domain: int) -> _Table:
        """Adds one child after another to the table, trying each amount after which the child's cost rises."""
        history: list[tuple[Numbers, list[tuple[int, int]], Callable[[int], Taken]]] = []
        costs = np.zeros(1, self._dtype)
        for child, capacity, unused in self._tree.children(depth, domain):
            within, share_out = self.table(depth + 1, child)
            own = self._weights[depth + 1] + capacity if unused else 0
            amounts = [*(within[1:-1] != within[2:]).nonzero()[0] + 1, len(within) - 1]
            options = [(int(amount), int(within[amount]) + own) for amount in amounts]
            history.append((costs, options, share_out))
            combined = np.full(min(len(costs) + len(within) - 2, self._count) + 1, 2 * self._weights[0], self._dtype)
            combined[: len(costs)] = costs
            padded = np.concatenate([np.zeros(len(within) - 1, self._dtype), costs])
            for amount, cost in options:
                shifted = padded[len(within) - 1 - amount :][: len(combined)]
                np.minimum(combined[: len(shifted)], shifted + cost, out=combined[: len(shifted)])
            costs = combined

        def retrace(count: int) -> Taken:
            taken: Taken = []
            for before, options, share_out in reversed(history):
                totals = [
                    (before[max(count - amount, 0)] + cost, amount)
                    for amount, cost in [(0, 0), *options]
                    if count - amount < len(before)
                ]
                if amount := min(min(totals)[1], count):
                    taken += share_out(amount)
                    count -= amount
            return taken

        return costs, retrace

    def _roomiest_first(self, depth: int, domain: int) -> _Table:
        """Where nothing narrower counts, the fewest children are the roomiest, and the last may be the tightest."""
        children = sorted(self._tree.children(depth, domain), key=lambda child: (child[2], -child[1]))
        weight = self._weights[depth + 1] if depth < self._last else 0
        costs, cost = [0], 0
        for _, capacity, unused in children:
            cost += weight * unused
            costs += [cost] * min(capacity, self._count + 1 - len(costs))

        def share_out(count: int) -> Taken:
            taken: Taken = []
            for index, (child, capacity, unused) in enumerate(children):
                if capacity >= count:
                    enough = (each for each in children[index:] if each[1] >= count and each[2] == unused)
                    return taken + fill(min(enough, key=lambda each: each[1])[0], count)
                taken += fill(child, capacity)
                count -= capacity
            raise AssertionError("the domain has room for the pods")

        def fill(child: int, count: int) -> Taken:
            if depth == self._last:
                return [(self._tree.position(child), count)]
            return self._roomiest_first(depth + 1, child)[1](count)

        return np.array(costs, self._dtype), share_out
