"""A Problem as bit sets and tables. A mask is a set of units, or of attribute values, as the bits of an integer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

from moorage_server.model.base import Value
from moorage_server.plugins.dra.search.meter import Meter
from moorage_server.plugins.dra.search.problem import MAX_DEVICES_PER_CLAIM, Option, Problem

MAX_MASKS = 4096
MAX_NARROW = 12
MAX_BLOCK = 40
"""The most units whose counters are packed together. A GPU has about half as many partitions."""


def bits(mask: int) -> list[int]:
    found = []
    while mask:
        low = mask & -mask
        found.append(low.bit_length() - 1)
        mask ^= low
    return found


def lowest(mask: int) -> int:
    return (mask & -mask).bit_length() - 1


def union(masks: Iterable[int]) -> int:
    total = 0
    for mask in masks:
        total |= mask
    return total


def merge_overlapping(masks: Iterable[int]) -> list[int]:
    """The connected components of the masks."""
    merged: list[int] = []
    covered = 0
    for mask in dict.fromkeys(masks):
        if mask & covered:
            mask |= union(other for other in merged if other & mask)
            merged = [other for other in merged if not other & mask]
        covered |= mask
        merged.append(mask)
    return merged


class Demand(Value, frozen=True):
    """What is still wanted of an option: `count` units out of `mask`."""

    request: int
    option: int
    count: int
    mask: int
    needs: int
    """Index into Layout.needs."""
    matches: tuple[int, ...]
    distincts: tuple[int, ...]
    claim: int
    """Numbered in the order of the requests."""
    admin: bool


Job = tuple[Demand, ...]
"""The alternatives of a request. One must be met."""


class Attribute:
    """The values that a constraint compares. Constraints on equal values share one."""

    def __init__(self, values: Sequence[frozenset[int]]) -> None:
        numbers = {value: number for number, value in enumerate(sorted(frozenset().union(*values)))}
        self.values = [union(1 << numbers[value] for value in own) for own in values]
        self.all_values = (1 << len(numbers)) - 1
        self.holders = [0] * len(numbers)
        """For each value, the units that have it."""
        for unit, own in enumerate(values):
            for value in own:
                self.holders[numbers[value]] |= 1 << unit
        self.present = union(self.holders)
        self.has_lists = any(len(own) > 1 for own in values)

    def cover(self, values: int) -> int:
        """The units that have any of the values."""
        return self.present if values == self.all_values else union(self.holders[value] for value in bits(values))

    @cached_property
    def cliques(self) -> list[int]:
        """Disjoint sets of units, such that those in one set share a value."""
        found = []
        rest = self.present
        while rest:
            largest = [max(self.holders, key=lambda units: (units & rest).bit_count())] if self.has_lists else None
            for units in largest or self.holders:
                found.append(units & rest)
                rest &= ~units
        return found


class Layout:
    """What does not change during a search. Counters and the capacities of shareable units are all "stocks"."""

    def __init__(self, problem: Problem, meter: Meter) -> None:
        self.meter = meter
        self.size = len(problem.units)
        self.draws = [unit.draws for unit in problem.units]
        self.shareable = union(1 << number for number, unit in enumerate(problem.units) if unit.shareable)
        self.drawers: list[list[tuple[int, int]]] = [[] for _ in problem.counters]
        """For each counter, (unit, amount)."""
        for number, draws in enumerate(self.draws):
            for counter, amount in draws:
                self.drawers[counter].append((number, amount))
        self.drawer_masks = [union(1 << unit for unit, _ in drawers) for drawers in self.drawers]
        self.costly = self.shareable | union(self.drawer_masks)
        """The units that use stocks."""
        self.stocks = list(problem.counters)
        self.largest_draws = [max((amount for _, amount in drawers), default=0) for drawers in self.drawers]
        self.kinds = self.largest_draws.copy()
        """A guess at which stocks measure the same thing. A wrong guess only weakens a bound."""
        self.rooms: list[range] = []
        for unit in problem.units:
            room = unit.room if unit.shareable else ()
            self.rooms.append(range(len(self.stocks), len(self.stocks) + len(room)))
            self.stocks += room
            self.kinds += [-1 - position for position in range(len(room))]
        self.linked = merge_overlapping(mask for mask in self.drawer_masks if mask)
        self.needs: list[dict[int, tuple[int, ...]]] = [{}]
        self._need_numbers: dict[tuple[tuple[int, tuple[int, ...]], ...], int] = {(): 0}
        self._stocks_of: dict[int, list[int]] = {}
        self._read_constraints(problem)
        self._read_requests(problem)

    def _read_constraints(self, problem: Problem) -> None:
        known: dict[tuple[frozenset[int], ...], Attribute] = {}
        self.attributes: list[Attribute] = []
        for constraint in problem.constraints:
            self.meter.check()
            if constraint.values not in known:
                known[constraint.values] = Attribute(constraint.values)
            self.attributes.append(known[constraint.values])

    def _read_requests(self, problem: Problem) -> None:
        claims: dict[int, int] = {}
        known: dict[tuple[object, ...], tuple[int, int]] = {}
        self.jobs: list[Job] = []
        for index, request in enumerate(problem.requests):
            self.meter.check()
            claim = claims.setdefault(request.claim, len(claims))
            job = []
            for number, option in enumerate(request.options):
                key = (option.candidates, option.needs)
                if key not in known:
                    known[key] = union(1 << unit for unit in option.candidates), self._read_needs(option)
                matches = tuple(c for c in option.constraints if not problem.constraints[c].distinct)
                distincts = tuple(c for c in option.constraints if problem.constraints[c].distinct)
                if 0 < option.count <= MAX_DEVICES_PER_CLAIM:
                    job.append(
                        Demand(index, number, option.count, *known[key], matches, distincts, claim, option.admin)
                    )
            self.jobs.append(tuple(job))
        self.has_admin = any(demand.admin for job in self.jobs for demand in job)
        most = [0] * len(claims)
        for own in filter(None, self.jobs):
            most[own[0].claim] += max(demand.count for demand in own)
        self.large_claims = {claim for claim, size in enumerate(most) if size > MAX_DEVICES_PER_CLAIM}
        """Those that some choice of options would take past the limit."""

    def _read_needs(self, option: Option) -> int:
        pairs = zip(option.candidates, option.needs, strict=False)
        return self._number_needs({unit: need for unit, need in pairs if need and self.shareable >> unit & 1})

    def _number_needs(self, needs: dict[int, tuple[int, ...]]) -> int:
        number = self._need_numbers.setdefault(tuple(sorted(needs.items())), len(self.needs))
        if number == len(self.needs):
            self.needs.append(needs)
        return number

    def share(self, needs: int, unit: int) -> Iterable[tuple[int, int]]:
        """(stock, amount) for one share of the unit."""
        return zip(self.rooms[unit], self.needs[needs].get(unit, ()), strict=False)

    def reach(self, mask: int) -> int:
        """The units, and all that compete with them for counters."""
        return mask | union(units for units in self.linked if units & mask) if mask & self.costly else mask

    def stocks_of(self, mask: int) -> list[int]:
        """The stocks that the units use."""
        if not mask & self.costly:
            return []
        mask &= self.costly
        if mask not in self._stocks_of:
            if len(self._stocks_of) == MAX_MASKS:
                self._stocks_of.clear()
            counters = [counter for counter, units in enumerate(self.drawer_masks) if units & mask]
            self._stocks_of[mask] = counters + [stock for u in bits(mask & self.shareable) for stock in self.rooms[u]]
        return self._stocks_of[mask]

    def loosest(self, job: Job) -> Demand:
        """A demand that is met whenever one of the alternatives is."""
        first = job[0]
        if len(job) == 1:
            return first
        mask = union(demand.mask for demand in job)
        needs = first.needs
        if any(demand.needs != needs for demand in job):
            least = {}
            for unit in bits(mask & self.shareable):
                shares = [self.needs[demand.needs].get(unit, ()) for demand in job if demand.mask >> unit & 1]
                least[unit] = tuple(map(min, zip(*shares, strict=False)))
            needs = self._number_needs(least)
        return Demand(
            first.request,
            first.option,
            min(demand.count for demand in job),
            mask,
            needs,
            tuple(c for c in first.matches if all(c in demand.matches for demand in job)),
            tuple(c for c in first.distincts if all(c in demand.distincts for demand in job)),
            first.claim,
            any(demand.admin for demand in job),
        )

    def essential(self, job: Job) -> Job:
        """Without the alternatives that can be met only where another can."""
        kept: list[Demand] = []
        for demand in job:
            if not any(self._easier(other, demand) for other in kept):
                kept = [*(other for other in kept if not self._easier(demand, other)), demand]
        return tuple(kept)

    def _easier(self, one: Demand, other: Demand) -> bool:
        if one.count > other.count or other.mask & ~one.mask or one.admin != other.admin:
            return False
        if not {*one.matches, *one.distincts} <= {*other.matches, *other.distincts}:
            return False
        for unit in bits(other.mask & self.shareable):
            theirs = dict(self.share(other.needs, unit))
            if any(stock not in theirs or amount > theirs[stock] for stock, amount in self.share(one.needs, unit)):
                return False
        return True

    @cached_property
    def blocks(self) -> list[int]:
        """Small, disjoint sets of units that share counters: typically a GPU's partitions, or one shareable unit."""
        blocks = [1 << unit for unit in bits(self.costly)]
        for mask in sorted(dict.fromkeys(filter(None, self.drawer_masks)), key=int.bit_count):
            self.meter.check()
            merged = union(block for block in blocks if block & mask)
            if merged.bit_count() <= MAX_BLOCK:
                blocks = [*(block for block in blocks if not block & mask), merged]
        return sorted(blocks)

    @cached_property
    def wide_counters(self) -> list[int]:
        """Those that span blocks, or have too many drawers to rely on their arrangements being listed."""
        block_of = {unit: block for block in self.blocks for unit in bits(block)}
        return [
            counter
            for counter, mask in enumerate(self.drawer_masks)
            if mask and (mask.bit_count() > MAX_NARROW or mask & ~block_of[lowest(mask)])
        ]
