"""Devices that claims allocate: which ones a pod would take on each node, and what that leaves.

Nodes whose units are alike share a layout, and all layouts are worked on at once. The estimate leaves out a claim's
constraints and the pools that several nodes share. The search has the last word.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from moorage_server.model.claims import Alternative
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.allocator.demand import DeviceDemand
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.packing.fragmentation import Floats, Outlook, Rows, Supply, Whole, distinct, representatives
from moorage_server.plugins.packing.index import PackingIndex
from moorage_server.plugins.packing.pod_mix import Shape
from moorage_server.plugins.packing.unit_catalogue import (
    NEEDS,
    PARTITIONED,
    PIECES,
    ROOMS,
    SIZE,
    UNTOUCHED,
    WHOLE,
    Table,
    Wish,
)
from moorage_server.state.columns import Mask

_NEVER = np.iinfo(np.int64).max
_FREE_BITS = WHOLE.bit_length()
_LOSS_BITS = 44


class ClaimedDevices:
    """`demand` is None for a pod that claims nothing. Without `shapes`, the fullest device is the best."""

    def __init__(
        self, demand: DeviceDemand | None, shapes: Sequence[Shape[Alternative]], rows: Rows, context: Context
    ) -> None:
        self._demand, self._context, self._rows = demand, context, rows
        self._table = context.state.index(PackingIndex).data().units()
        requests = self._compile(shapes)
        self._catalogue = self._table.catalogue

        chosen, self._layout_of = representatives(self._table.layouts, rows)
        ids, self._before = distinct(self._table.grid.take(chosen, axis=0))
        self._after = self._before.copy()
        self._units: Table = self._catalogue.units.take(ids, axis=0)
        self._free, self._pieces, self._sizes = self._measure(self._units)

        self._served = np.ones(len(chosen), np.bool_)
        self._costs: list[Whole] = []
        """For each alternative in turn, by layout and unit: the lower, the better to take from."""
        for alternatives in requests:
            self._serve(alternatives)

    def served(self) -> Mask:
        """The rows whose own devices seem to meet the demand."""
        return self._served.take(self._layout_of)

    def broken(self, *, shares: bool) -> Whole:
        """How many untouched devices each row would be left with a part of, by partitions and perhaps by shares."""
        traits = self._catalogue.traits.take(self._units[:, 0], axis=0)
        untouched = traits[:, UNTOUCHED]
        if shares:
            untouched = untouched + ((self._free == WHOLE) & (traits[:, PARTITIONED] == 0))
        lost = (untouched.take(self._before) - untouched.take(self._after)) * (self._free.take(self._after) > 0)
        return _row_sums(lost).take(self._layout_of)

    def fullness(self) -> Floats:
        """From 0 to 1: the mean of how full the devices taken would be, and how full all those of their classes."""
        free = self._free.take(self._after)
        of_class = self._pieces[:, len(self._shapes) :].any(axis=1).take(self._after)
        fullness: Floats = 1 - (_mean(free, self._after != self._before) + _mean(free, of_class)) / (2 * WHOLE)
        return fullness.take(self._layout_of)

    def outlook(self, kept: Mask) -> Outlook:
        """For those of the rows that are kept."""
        layouts, state_of = distinct(self._layout_of[kept])
        usable = (self._pieces > 0) * self._free[:, None]
        before = self._supply(self._before.take(layouts, axis=0), usable)
        after = self._supply(self._after.take(layouts, axis=0), usable) if self._costs else before
        smallest = self._sizes.min(axis=0, where=self._sizes > 0, initial=WHOLE) * self._sizes.any(axis=0)
        sizes = [size * (shape.need.count or 1) for shape, size in zip(self._shapes, smallest.tolist(), strict=False)]
        families = [self._classes.index(shape.need.device_class) for shape in self._shapes]
        return Outlook(self._shapes, sizes, families, state_of, before, after)

    def preferred(self, row: int) -> tuple[int, ...]:
        """The order in which the search should try a row's devices, to take those that were reckoned with."""
        assert self._demand is not None
        position = self._rows.searchsorted(row)
        if position == len(self._rows) or self._rows[position] != row:
            return ()
        layout = self._layout_of[position]
        starts, start = {}, 0
        for section in self._context.state.index(DeviceIndex).sections(self._demand, row):
            starts[section], start = start, start + len(section.devices)
        parts, order = self._table.parts(row), dict[int, None]()
        for costs in self._costs:
            ranked = sorted((cost, place) for place, cost in enumerate(costs[layout].tolist()) if cost != _NEVER)
            order.update(dict.fromkeys(place for _, place in ranked))
        return tuple(
            starts[section] + index
            for section, part in map(parts.__getitem__, order)
            for index in (sorted(part.devices, key=section.usage().packing_key) if part.counters else part.devices)
        )

    def _compile(self, shapes: Sequence[Shape[Alternative]]) -> list[list[Wish]]:
        """Set the shapes and the classes that can be evaluated, and give the wishes of each of the pod's requests."""
        asks = self._demand.requests if self._demand else ()
        own = [[want.alternative for want in ask.subrequests if not want.alternative.admin] for ask in asks]
        needs = [shape.need for shape in shapes]
        classes = sorted({need.device_class for need in needs or [each for request in own for each in request]})
        wishes = iter(self._table.refresh([*needs, *classes, *[each for request in own for each in request]]))
        known = [(shape, wish) for shape, wish in zip(shapes, wishes, strict=False) if wish is not None]
        families = {name: wish for name, wish in zip(classes, wishes, strict=False) if wish is not None}
        self._shapes, self._classes = [shape for shape, _ in known], list(families)
        self._wishes = (*[wish for _, wish in known], *families.values())
        self._weights = np.array([shape.pods for shape in self._shapes] + [0] * len(families), np.int64)
        requests = [[wish for _, wish in zip(each, wishes, strict=False) if wish is not None] for each in own]
        return [request for request in requests if request]

    def _measure(self, units: Table) -> tuple[Table, Table, Table]:
        """Each unit's free capacity, the devices that it can give each wish, and the wishes' sizes by pattern."""
        patterns, pattern_of = distinct(units[:, 0])
        offers = self._catalogue.offers(patterns.tolist(), self._wishes, self._context.budget)
        return self._catalogue.free(units), _pieces(offers, pattern_of, units), offers[:, :, SIZE]

    def _serve(self, alternatives: list[Wish]) -> None:
        waiting = self._served.copy()
        for wish in alternatives:
            waiting &= ~self._take(wish, waiting)
        # A request that only a shared pool can meet is the same to every node.
        if not ((waiting == self._served).all() and self._context.state.index(DeviceIndex).has_shared_pools):
            self._served &= ~waiting

    def _take(self, wish: Wish, waiting: Mask) -> Mask:
        """Give the wish its devices in the waiting layouts that have enough, and say which those are."""
        pieces, needs = self._offer(wish)
        able: Mask = waiting & (_row_sums(pieces.take(self._after)) >= (wish.count or 1))
        if not able.any():
            return able
        count = wish.count or self._after.shape[1]
        # A partitioned unit may give several devices, and each changes what the next one costs.
        partitioned = self._catalogue.traits[self._units[pieces > 0, 0], PARTITIONED].any()
        turns, at_once = (count, 1) if partitioned and wish.count else (1, count)
        layouts = able.nonzero()[0]
        for turn in range(turns):
            grid = self._after.take(layouts, axis=0)
            if turn:
                pieces, needs = self._offer(wish)
            cost, successor = self._successors(wish, grid, pieces, needs)
            costs = cost.take(grid)
            spots = (layouts[:, None], costs.argsort(axis=1, kind="stable")[:, :at_once])
            self._after[spots] = successor.take(self._after[spots])
            if not turn:
                self._costs.append(np.full(self._after.shape, _NEVER))
                self._costs[-1][layouts] = costs
        return able

    def _offer(self, wish: Wish) -> tuple[Table, Table]:
        """For each unit, how many devices it can give the wish, and what one needs of its rooms."""
        patterns, pattern_of = distinct(self._units[:, 0])
        offers = self._catalogue.offers(patterns.tolist(), (wish,), self._context.budget)
        return _pieces(offers, pattern_of, self._units)[:, 0], offers[pattern_of, 0, NEEDS:]

    def _successors(self, wish: Wish, grid: Rows, pieces: Table, needs: Table) -> tuple[Whole, Rows]:
        """Add the units that those of a grid become by giving a device. For each old unit, the cost and the new one."""
        catalogue, budget, known = self._catalogue, self._context.budget, len(self._units)
        present = np.zeros(known, np.bool_)
        present[grid] = True
        givers = (present & (pieces > 0)).nonzero()[0]
        cost, successor = np.full(known, _NEVER), np.arange(known)
        if not len(givers):
            return cost, successor
        old = self._units.take(givers, axis=0)
        new = old.copy()
        new[:, 1:] -= needs.take(givers, axis=0)
        if catalogue.traits[old[:, 0], PARTITIONED].any():
            new[:, 0] = [catalogue.after(pattern, wish, budget) for pattern in old[:, 0].tolist()]
        free, offered, _ = self._measure(new)
        lost = self._worth(self._free.take(givers), self._pieces.take(givers, axis=0)) - self._worth(free, offered)
        breaks = (catalogue.traits[old[:, 0], UNTOUCHED] > catalogue.traits[new[:, 0], UNTOUCHED]).astype(np.int64)
        cost[givers] = ((breaks << _LOSS_BITS) + lost << _FREE_BITS) + self._free.take(givers)
        successor[givers] = np.arange(known, known + len(givers))
        self._units = np.concatenate((self._units, new))
        self._free, self._pieces = np.concatenate((self._free, free)), np.concatenate((self._pieces, offered))
        return cost, successor

    def _worth(self, free: Table, pieces: Table) -> Whole:
        worth: Whole = ((pieces > 0) @ self._weights) * free
        return worth

    def _supply(self, grid: Rows, usable: Table) -> Supply:
        sums = usable.take(grid.T, axis=0).sum(axis=0, dtype=np.int32)
        if several := [column for column, shape in enumerate(self._shapes) if (shape.need.count or 1) > 1]:
            pieces = self._pieces.take(several, axis=1).take(grid.T, axis=0).sum(axis=0)
            sums[:, several] *= pieces >= [self._shapes[column].need.count for column in several]
        return Supply(np.ascontiguousarray(sums[:, : len(self._shapes)]), sums[:, len(self._shapes) :])


def _pieces(offers: Table, pattern_of: Rows, units: Table) -> Table:
    """By unit and wish: how many devices it can give, now that its rooms count too."""
    pieces = offers[:, :, PIECES].take(pattern_of, axis=0)
    for room in range(ROOMS):
        needs = offers[:, :, NEEDS + room]
        if not room or needs.max(initial=0) > 0:
            pieces *= units[:, 1 + room, None] >= needs.take(pattern_of, axis=0)
    return pieces


def _mean(values: Table, counted: Mask) -> Floats:
    mean: Floats = _row_sums(values * counted) / np.maximum(_row_sums(counted.astype(np.int32)), 1)
    return mean


def _row_sums(values: Whole) -> Whole:
    """Several times faster than `sum` on short rows."""
    sums: Whole = np.einsum("ij->i", values)
    return sums
