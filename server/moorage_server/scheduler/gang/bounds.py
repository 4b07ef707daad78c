"""An upper bound on how many members of a gang fit in each topology domain, found by counting alone.

The bound may be too high but is never too low, so a domain or a branch of the search that it rules out is safely
skipped. It starts from how many members of each shape (a set of interchangeable members) each node has room for. It
then subtracts the largest excess over any limit that shapes share: a resource, or a relation such as anti-affinity. A
row is a node's index in the NumPy arrays. A topology domain is the nodes that share a value of the gang's topology
label. A relation says that some members must be together, apart or spread.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from moorage_server.plugins.base import Context
from moorage_server.plugins.pod_topology.domains import Counts
from moorage_server.scheduler.gang.members import MemberShape
from moorage_server.scheduler.gang.relations import Relation, RelationKind
from moorage_server.scheduler.gang.resources import Amounts, CountedResource, Rows
from moorage_server.state.columns import Ids, Mask

Sums = NDArray[np.float64]

_MAX_SIZE_THRESHOLDS = 8
"""How many request sizes `_resource_limits` tries for one resource."""
_UNLIMITED = 1 << 24
_ROUNDING = 1 + 1e-9
"""Sums are floats. They are scaled up by this, so that rounding never makes the bound too low."""


class _RelationCells:
    """Divides the nodes into cells for one relation: a cell for each pair of gang domain and value of its label."""

    def __init__(self, relation: Relation, rows: Rows, domain: Rows) -> None:
        self.relation = relation
        values = np.arange(1, len(rows) + 1) if relation.domains is None else relation.domains[rows]
        width = int(values.max(initial=0)) + 1
        # Each pair of domain and value is packed into one integer, so that `unique` can number the pairs.
        pairs, self.cell_of_row = np.unique(domain * width + values, return_inverse=True)
        self.domain, self.value = np.divmod(pairs, width)
        self.taken = np.zeros(len(pairs), np.float64)
        """How many of the relation's members the search has put in each cell."""

    def sum(self, amounts: Amounts | Counts) -> Sums:
        return np.bincount(self.cell_of_row, amounts, len(self.taken)).astype(np.float64)


class _Repulsion:
    """The domains of one label that are closed to each shape, because a member that it must stay away from is there."""

    def __init__(self, domains: Ids, rows: Rows) -> None:
        self._domains = domains[rows]
        self.opposed: defaultdict[MemberShape, set[MemberShape]] = defaultdict(set)
        self._present: defaultdict[MemberShape, Counter[int]] = defaultdict(Counter)
        """For each shape, how many members that it must stay away from are in each domain."""

    def record_placement(self, shape: MemberShape, position: int, step: int) -> None:
        # Anti-affinity does not apply to the nodes that lack its label.
        if domain := self._domains.item(position):
            for other in self.opposed[shape]:
                self._present[other][domain] += step

    def barred(self, shape: MemberShape) -> Mask:
        return np.isin(self._domains, list(+self._present[shape]))


def _repulsions(relations: Sequence[Relation], rows: Rows) -> list[_Repulsion]:
    by_label: dict[int, _Repulsion] = {}
    for relation in relations:
        if relation.kind is RelationKind.AWAY and relation.domains is not None:
            if (label := id(relation.domains)) not in by_label:
                by_label[label] = _Repulsion(relation.domains, rows)
            for one, other in product(relation.shapes, relation.repelled):
                by_label[label].opposed[one].add(other)
                by_label[label].opposed[other].add(one)
    return list(by_label.values())


class CountingBound:
    """The bound over some nodes. The search records its placements here, and removes them when it backtracks.

    A position is an index into `rows`.
    """

    def __init__(
        self,
        shapes: Sequence[MemberShape],
        resources: Sequence[CountedResource],
        relations: Sequence[Relation],
        rows: Rows,
        domain: Rows,
        context: Context,
    ) -> None:
        """`domain` gives the number of each row's topology domain, from 0."""
        self._shapes, self._resources, self._domain, self._budget = shapes, resources, domain, context.budget
        self._domain_count = int(domain.max(initial=0)) + 1
        self.free = [resource.free[rows] for resource in resources]
        """For each resource, what is free at each position."""
        self.limits = [np.where(shape.allowed[rows], np.int32(_UNLIMITED), np.int32(0)) for shape in shapes]
        """For each shape, how many more members each position may take, regardless of what is free."""
        self.left = [len(shape.members) for shape in shapes]
        """For each shape, how many members are not placed yet."""
        self.totals: list[int | None] = [None] * len(resources)
        """For each resource, what a single domain has in total, if shared devices make that less than its nodes' sum.
        """
        self._cells = [
            _RelationCells(relation, rows, domain)
            for relation in relations
            if relation.shapes and relation.kind is not RelationKind.AWAY
        ]
        self._cells_of: list[list[_RelationCells]] = [[] for _ in shapes]
        for cells in self._cells:
            for shape in cells.relation.shapes:
                self._cells_of[shape.index].append(cells)
        self._repulsions = _repulsions(relations, rows)

    def record_placement(self, shape: MemberShape, position: int, step: int) -> None:
        """Count `step` members as placed at a position or, if it is negative, as removed from it."""
        index = shape.index
        self.left[index] -= step
        self.limits[index][position] -= step
        for number, resource in enumerate(self._resources):
            self.free[number][position] -= step * resource.needs[index]
            if (total := self.totals[number]) is not None:
                self.totals[number] = total - step * resource.needs[index]
        for cells in self._cells_of[index]:
            cells.taken[cells.cell_of_row[position]] += step
        for repulsion in self._repulsions:
            repulsion.record_placement(shape, position, step)

    def room(self, shape: MemberShape) -> Counts:
        """How many more members of a shape each position could take, if the gang had any number of them."""
        self._budget.check()
        room = self.limits[shape.index].astype(np.int64)
        for resource, free in zip(self._resources, self.free, strict=True):
            if need := resource.needs[shape.index]:
                np.minimum(room, free // need, out=room)
        for cells in self._cells_of[shape.index]:
            if cells.relation.kind is RelationKind.TOGETHER and cells.taken.any():
                room[cells.taken[cells.cell_of_row] == 0] = 0
            elif cells.relation.kind is RelationKind.APART:
                # A value of 0 stands for nodes without the label, to which anti-affinity does not apply.
                cell_room = np.where(cells.value > 0, 1 - cells.taken, _UNLIMITED).astype(int)
                np.minimum(room, cell_room[cells.cell_of_row], out=room)
        for repulsion in self._repulsions:
            room[repulsion.barred(shape)] = 0
        # An overcommitted node has less than nothing free.
        return np.maximum(room, 0).astype(np.int32)

    def max_members(self) -> Sums:
        """For each domain, at most how many more members fit."""
        rooms = {shape: self.room(shape) for shape in self._shapes if self.left[shape.index]}
        fits = {shape: np.minimum(self._sum_by_domain(room), self.left[shape.index]) for shape, room in rooms.items()}
        excess = zeros = np.zeros(self._domain_count, np.float64)
        for shapes, limit in self._joint_limits(rooms, fits):
            excess = np.maximum(excess, sum((fits[shape] for shape in shapes), zeros) - limit)
        return sum(fits.values(), zeros) - excess

    def promising_positions(self, shape: MemberShape, max_left_out: int) -> Rows:
        """The positions worth trying for a shape, tightest first, if at most `max_left_out` members may go unplaced."""
        eligible = self.room(shape) > 0
        for cells in self._cells_of[shape.index]:
            if cells.relation.kind is RelationKind.TOGETHER:
                left = {each: self.left[each.index] for each in cells.relation.shapes}
                fits = np.add.reduce([np.minimum(cells.sum(self.room(each)), count) for each, count in left.items()])
                eligible &= fits[cells.cell_of_row] >= sum(left.values()) - max_left_out
        positions = eligible.nonzero()[0]
        needs = ((free, resource.needs[shape.index]) for resource, free in zip(self._resources, self.free, strict=True))
        # How many such members the scarcest resource at each position has room for.
        spare = np.minimum.reduce([free[positions] / float(need) for free, need in needs if need])
        return positions[np.argsort(spare, kind="stable")]

    def gangs_that_fit(self) -> tuple[Sums, Sums]:
        """For each domain, how many such gangs it has room for: by its scarcest resource, and summed over resources.

        Both measure how tightly the gang would fit. Lower is tighter.
        """
        rooms = {shape: self.room(shape) for shape in self._shapes}
        ratios = [self._sum_by_domain(room) / len(shape.members) for shape, room in rooms.items()]
        overall = np.zeros(self._domain_count, np.float64)
        for resource, free in zip(self._resources, self.free, strict=True):
            requesting = [shape for shape in self._shapes if resource.needs[shape.index]]
            needed = sum(resource.needs[shape.index] * len(shape.members) for shape in requesting)
            ratios.append(self._sum_by_domain(free * _rows_with_room(rooms, requesting)) / float(needed))
            if resource.shows_tightness:
                overall += ratios[-1]
        return np.minimum.reduce(ratios), overall

    def _joint_limits(
        self, rooms: dict[MemberShape, Counts], fits: dict[MemberShape, Sums]
    ) -> Iterator[tuple[list[MemberShape], Sums]]:
        """Sets of shapes, each with at most how many of their members fit in total in each domain."""
        for resource, free, total in zip(self._resources, self.free, self.totals, strict=True):
            requesting = [shape for shape in rooms if resource.needs[shape.index]]
            if len(requesting) > 1 or (requesting and total is not None):
                yield from self._resource_limits(resource, free, total, requesting, rooms, fits)
        for cells in self._cells:
            self._budget.check()
            if shapes := [shape for shape in cells.relation.shapes if shape in rooms]:
                each = {shape: np.minimum(cells.sum(rooms[shape]), self.left[shape.index]) for shape in shapes}
                if cells.relation.kind is RelationKind.EXCLUSIVE:
                    yield shapes, self._exclusive_limit(cells, each)
                else:
                    yield shapes, self._relation_limit(cells, np.add.reduce(list(each.values())))

    def _resource_limits(
        self,
        resource: CountedResource,
        free: Amounts,
        total: int | None,
        requesting: list[MemberShape],
        rooms: dict[MemberShape, Counts],
        fits: dict[MemberShape, Sums],
    ) -> Iterator[tuple[list[MemberShape], Sums]]:
        """For each of several sizes, a limit on the members that request at least that much of one resource.

        Two limits apply. A node takes at most `free // size` of them, and a domain takes no more than fit in its total
        when the smallest go first.
        """
        needs = resource.needs
        requesting.sort(key=lambda shape: needs[shape.index])
        sizes = sorted({needs[shape.index] for shape in requesting})
        for size in sizes[:: math.ceil(len(sizes) / _MAX_SIZE_THRESHOLDS)]:
            self._budget.check()
            large = [shape for shape in requesting if needs[shape.index] >= size]
            within = free * _rows_with_room(rooms, large)
            left = np.minimum(self._sum_by_domain(within), np.inf if total is None else float(total)) * _ROUNDING
            count = np.zeros(self._domain_count, np.float64)
            for shape in large:
                taken = np.clip(left // float(needs[shape.index]), 0, fits[shape])
                left -= taken * float(needs[shape.index])
                count += taken
            yield large, np.minimum(count, self._sum_by_domain(within // size))

    def _relation_limit(self, cells: _RelationCells, room: Sums) -> Sums:
        """For each domain, how many more members the relation allows, given the room in each cell."""
        if cells.relation.kind is RelationKind.TOGETHER:
            best = np.zeros(self._domain_count, np.float64)
            np.maximum.at(best, cells.domain, room)
            return best
        ceiling = (
            np.where(cells.value > 0, 1.0, np.inf) if cells.relation.skew is None else self._spread_ceiling(cells, room)
        )
        return np.bincount(cells.domain, np.clip(ceiling - cells.taken, 0, room), self._domain_count).astype(np.float64)

    def _exclusive_limit(self, cells: _RelationCells, rooms: dict[MemberShape, Sums]) -> Sums:
        """The same where a cell takes the members of only one side. Nodes without the label take those of all."""
        sides = ([rooms[shape] for shape in side if shape in rooms] for side in cells.relation.sides)
        by_side = np.array([np.add.reduce(side) for side in sides if side])
        room = np.where(cells.value > 0, by_side.max(axis=0), by_side.sum(axis=0))
        if cells.relation.one_domain_each:
            # Only as many cells as there are sides can be used, so each domain keeps its roomiest.
            order = np.lexsort((-room, cells.domain))
            rank = np.arange(len(order)) - np.searchsorted(cells.domain[order], cells.domain[order])
            room[order[rank >= len(by_side)]] = 0
        return np.bincount(cells.domain, room, self._domain_count).astype(np.float64)

    def _spread_ceiling(self, cells: _RelationCells, room: Sums) -> Sums:
        """How many members each cell may have under a spread constraint, given how full the emptiest cell can get."""
        skew = cells.relation.skew
        assert skew is not None
        existing, floor = skew.existing[cells.value], np.zeros(self._domain_count, np.float64)
        if skew.has_min_domains:
            present = skew.domains.present[cells.value]
            # Skew is measured from the label value with the fewest pods. A gang domain that covers n values cannot
            # add pods to all of the n + 1 emptiest, so the minimum stays at or below the count of the last of those.
            emptiest = np.append(np.sort(skew.existing[skew.domains.present]), np.inf)
            floor = emptiest[np.bincount(cells.domain[present], minlength=self._domain_count)]
            np.minimum.at(floor, cells.domain[present], (existing + cells.taken + room)[present])
            floor += skew.unconstrained
        level: Sums = floor[cells.domain] + skew.max_skew - existing
        return level

    def _sum_by_domain(self, amounts: Amounts | Counts) -> Sums:
        return np.bincount(self._domain, amounts, self._domain_count).astype(np.float64)


def _rows_with_room(rooms: dict[MemberShape, Counts], shapes: Sequence[MemberShape]) -> NDArray[np.bool_]:
    usable = rooms[shapes[0]] > 0
    for shape in shapes[1:]:
        usable |= rooms[shape] > 0
    return usable
