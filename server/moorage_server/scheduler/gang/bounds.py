"""How many members could fit at most, by counting alone, in every domain at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from moorage_server.plugins.base import Context
from moorage_server.plugins.pod_topology.domains import Counts
from moorage_server.scheduler.gang.members import Shape
from moorage_server.scheduler.gang.relations import Kind, Tie
from moorage_server.scheduler.gang.supplies import Amounts, Rows, Supply

Sums = NDArray[np.float64]

_THRESHOLDS = 8
_PLENTY = 1 << 24
_ROUNDING = 1 + 1e-9
"""Sums are floats, and must never err toward "too little"."""


class _Cells:
    """A tie's parts of the rows: one for each domain and value of its key."""

    def __init__(self, tie: Tie, rows: Rows, domain: Rows, context: Context) -> None:
        self.tie = tie
        values = context.state.nodes.label(tie.key).ids[rows] if tie.key else np.arange(1, len(rows) + 1)
        width = int(values.max(initial=0)) + 1
        pairs, self.of = np.unique(domain * width + values, return_inverse=True)
        self.domain, self.value = np.divmod(pairs, width)
        self.taken = np.zeros(len(pairs), np.float64)

    def sum(self, amounts: Amounts | Counts) -> Sums:
        return np.bincount(self.of, amounts, len(self.taken)).astype(np.float64)


class Bound:
    """Positions are indexes into `rows`. A search notes its placements here, and takes them back."""

    def __init__(
        self,
        shapes: Sequence[Shape],
        supplies: Sequence[Supply],
        ties: Sequence[Tie],
        rows: Rows,
        domain: Rows,
        context: Context,
    ) -> None:
        """`domain` numbers each row's domain, from 0."""
        self._shapes, self._supplies, self._domain, self._budget = shapes, supplies, domain, context.budget
        self._size = int(domain.max(initial=0)) + 1
        self.free = [supply.free[rows] for supply in supplies]
        self.limits = [shape.allowed[rows] * np.int32(_PLENTY) for shape in shapes]
        """For each shape, how many more members each row may take, whatever is free."""
        self.left = [len(shape.members) for shape in shapes]
        self.totals: list[int | None] = [None] * len(supplies)
        """For a single domain: what it has of each supply, where that is less than the sum over its rows."""
        self._cells = [_Cells(tie, rows, domain, context) for tie in ties if tie.shapes]
        self._cells_of: list[list[_Cells]] = [[] for _ in shapes]
        for cells in self._cells:
            for shape in cells.tie.shapes:
                self._cells_of[shape.index].append(cells)

    def note(self, shape: Shape, at: int, step: int) -> None:
        """A member arrives at a position, or with a step of -1 leaves it."""
        index = shape.index
        self.left[index] -= step
        self.limits[index][at] -= step
        for number, supply in enumerate(self._supplies):
            self.free[number][at] -= step * supply.needs[index]
            if (total := self.totals[number]) is not None:
                self.totals[number] = total - step * supply.needs[index]
        for cells in self._cells_of[index]:
            cells.taken[cells.of[at]] += step

    def room(self, shape: Shape) -> Counts:
        """How many more members of a shape each row could take, were there no end of them."""
        self._budget.check()
        room = self.limits[shape.index].astype(np.int64)
        for supply, free in zip(self._supplies, self.free, strict=True):
            if need := supply.needs[shape.index]:
                np.minimum(room, free // need, out=room)
        for cells in self._cells_of[shape.index]:
            if cells.tie.kind is Kind.TOGETHER and cells.taken.any():
                room *= cells.taken[cells.of] > 0
            elif cells.tie.kind is Kind.APART:
                np.minimum(room, np.where(cells.value > 0, 1 - cells.taken, _PLENTY).astype(int)[cells.of], out=room)
        return room.astype(np.int32)

    def most(self) -> Sums:
        """For each domain, how many more members could fit."""
        rooms = {shape: self.room(shape) for shape in self._shapes if self.left[shape.index]}
        fits = {shape: np.minimum(self._sum(room), self.left[shape.index]) for shape, room in rooms.items()}
        excess = nothing = np.zeros(self._size, np.float64)
        for shapes, limit in self._limits(rooms, fits):
            excess = np.maximum(excess, sum((fits[shape] for shape in shapes), nothing) - limit)
        return sum(fits.values(), nothing) - excess

    def promising(self, shape: Shape, losses: int) -> Rows:
        """The positions worth trying for a shape, tightest first, if no more than `losses` members may be left out."""
        open_ = self.room(shape) > 0
        for cells in self._cells_of[shape.index]:
            if cells.tie.kind is Kind.TOGETHER:
                left = {each: self.left[each.index] for each in cells.tie.shapes}
                fits = np.add.reduce([np.minimum(cells.sum(self.room(each)), count) for each, count in left.items()])
                open_ &= fits[cells.of] >= sum(left.values()) - losses
        positions = open_.nonzero()[0]
        needs = ((free, supply.needs[shape.index]) for supply, free in zip(self._supplies, self.free, strict=True))
        spare = np.minimum.reduce([free[positions] / float(need) for free, need in needs if need])
        return positions[np.argsort(spare, kind="stable")]

    def spare(self) -> tuple[Sums, Sums]:
        """For each domain, how many such gangs it could hold: by its scarcest supply, and summed over all."""
        rooms = {shape: self.room(shape) for shape in self._shapes}
        ratios = [self._sum(room) / len(shape.members) for shape, room in rooms.items()]
        overall = np.zeros(self._size, np.float64)
        for supply, free in zip(self._supplies, self.free, strict=True):
            takers = [shape for shape in self._shapes if supply.needs[shape.index]]
            needed = sum(supply.needs[shape.index] * len(shape.members) for shape in takers)
            ratios.append(self._sum(free * _anywhere(rooms, takers)) / float(needed))
            overall += ratios[-1] * supply.telling
        return np.minimum.reduce(ratios), overall

    def _limits(self, rooms: dict[Shape, Counts], fits: dict[Shape, Sums]) -> Iterator[tuple[list[Shape], Sums]]:
        """Sets of shapes, each with how many members can fit between them."""
        for supply, free, total in zip(self._supplies, self.free, self.totals, strict=True):
            takers = [shape for shape in rooms if supply.needs[shape.index]]
            if len(takers) > 1 or (takers and total is not None):
                yield from self._by_supply(supply, free, total, takers, rooms, fits)
        for cells in self._cells:
            self._budget.check()
            if shapes := [shape for shape in cells.tie.shapes if shape in rooms]:
                each = [np.minimum(cells.sum(rooms[shape]), self.left[shape.index]) for shape in shapes]
                yield shapes, self._by_tie(cells, np.add.reduce(each))

    def _by_supply(
        self,
        supply: Supply,
        free: Amounts,
        total: int | None,
        takers: list[Shape],
        rooms: dict[Shape, Counts],
        fits: dict[Shape, Sums],
    ) -> Iterator[tuple[list[Shape], Sums]]:
        """Of the members that need at least some amount: each takes one such slot, and the smallest go first."""
        needs = supply.needs
        takers.sort(key=lambda shape: needs[shape.index])
        sizes = sorted({needs[shape.index] for shape in takers})
        for least in sizes[:: -(-len(sizes) // _THRESHOLDS)]:
            self._budget.check()
            large = [shape for shape in takers if needs[shape.index] >= least]
            within = free * _anywhere(rooms, large)
            left = np.minimum(self._sum(within), np.inf if total is None else float(total)) * _ROUNDING
            count = np.zeros(self._size, np.float64)
            for shape in large:
                taken = np.clip(left // float(needs[shape.index]), 0, fits[shape])
                left -= taken * float(needs[shape.index])
                count += taken
            yield large, np.minimum(count, self._sum(within // least))

    def _by_tie(self, cells: _Cells, room: Sums) -> Sums:
        if cells.tie.kind is Kind.TOGETHER:
            best = np.zeros(self._size, np.float64)
            np.maximum.at(best, cells.domain, room)
            return best
        ceiling = np.where(cells.value > 0, 1.0, np.inf) if cells.tie.skew is None else self._level(cells, room)
        return np.bincount(cells.domain, np.clip(ceiling - cells.taken, 0, room), self._size).astype(np.float64)

    def _level(self, cells: _Cells, room: Sums) -> Sums:
        """How many members each cell may have under a spread constraint, given how full the emptiest can get."""
        skew = cells.tie.skew
        assert skew is not None
        existing, floor = skew.existing[cells.value], np.zeros(self._size, np.float64)
        if skew.floored:
            present = skew.domains.present[cells.value]
            # A domain of the gang that has n of the label's values cannot raise all of the n + 1 emptiest.
            emptiest = np.append(np.sort(skew.existing[skew.domains.present]), np.inf)
            floor = emptiest[np.bincount(cells.domain[present], minlength=self._size)]
            np.minimum.at(floor, cells.domain[present], (existing + cells.taken + room)[present])
            floor += skew.others
        level: Sums = floor[cells.domain] + skew.allowed - existing
        return level

    def _sum(self, amounts: Amounts | Counts) -> Sums:
        return np.bincount(self._domain, amounts, self._size).astype(np.float64)


def _anywhere(rooms: dict[Shape, Counts], shapes: Sequence[Shape]) -> NDArray[np.bool_]:
    usable = rooms[shapes[0]] > 0
    for shape in shapes[1:]:
        usable |= rooms[shape] > 0
    return usable
