"""A compact form of physical DRA devices, with which the packing policies estimate what a request would take.

- A unit is one physical device: a DRA device that consumes no counters, or all the partitions that share counter sets,
  such as the MIG devices of one GPU.
- A unit's pattern is its model together with which of its partitions are still available.
- A unit is stored as one row of numbers: its pattern, and then how much is left of each capacity of an unpartitioned
  device. Units in the same state share one number.
- An offer says how many devices a pattern can give to a request, and how much each of them takes.

There are few patterns, so offers are computed in Python and cached. The amounts left vary widely, so ClaimedDevices
compares them with NumPy. The input is the DRA plugin's sections (the devices of one pool that a node can use), in which
a set of devices is a bitmask, so `mask >> index & 1` tests for one device. A section's layout is its devices'
capacities and counters, and its usage is what is allocated of them. A share is one allocation of a device that allows
several.

Everything here is an estimate that is used only for ordering. The numbers given to patterns and units depend on the
order in which a server process saw them, so no score may depend on those numbers.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from moorage_server.model.caching import BoundedCache
from moorage_server.model.search_budget import SearchBudget
from moorage_server.model.selectors import Toleration
from moorage_server.model.slices import Device
from moorage_server.model.taints import untolerated
from moorage_server.plugins.dra.allocator.capacity import RequestedCapacity
from moorage_server.plugins.dra.allocator.pools import PoolSection
from moorage_server.plugins.dra.allocator.usage import (
    ConsumedCapacity,
    PoolHealth,
    SectionLayout,
    SectionUsage,
    bits,
    capacity_consumed,
    intern_layout,
)
from moorage_server.plugins.dra.cel import Selector, SelectorFailed

UNIT_CAPACITY = 1 << 16
"""Amounts are fractions of a unit, as integers up to this value, so that sums do not depend on their order."""
NUM_CAPACITIES = 3
"""How many capacities are tracked for a device. If it has more, several of them share one column."""

# The columns of an offer.
OFFER_COUNT = 0
"""How many devices the unit can give to the request."""
OFFER_SIZE = 1
"""How much of the unit one such device takes."""
OFFER_NEEDS = 2
"""The first of NUM_CAPACITIES columns: how much one such device takes of each capacity."""

# The columns of `UnitCatalogue.traits`.
TRAIT_FREE = 0
"""How much of the unit its allocated partitions leave free."""
TRAIT_UNUSED_SETS = 1
"""How many of its counter sets are entirely unused."""
TRAIT_PARTITIONED = 2
"""1 if it has counters, otherwise 0."""

Fractions = tuple[int, ...]
Table = NDArray[np.int32]

_FULL: Fractions = (UNIT_CAPACITY,) * NUM_CAPACITIES
_UNAVAILABLE: Fractions = (-1,) * NUM_CAPACITIES
_NOTHING: Fractions = (0,) * NUM_CAPACITIES
_NO_OFFER = (0, 0, *_NOTHING)


@dataclass(frozen=True, slots=True, eq=False)
class PackingRequest:
    """One alternative of a device request, including the selectors of its DeviceClass."""

    selectors: tuple[Selector, ...]
    tolerations: tuple[Toleration, ...]
    capacity: RequestedCapacity | None
    """None for a request that takes nothing, and only finds out which units belong to a class."""
    count: int | None
    """None for allocationMode All."""


@dataclass(frozen=True, slots=True, eq=False)
class UnitModel:
    """What a unit consists of, regardless of what is allocated."""

    layout: SectionLayout
    device_types: tuple[int, ...]
    """A number for each device, which is equal for devices that the selectors in use cannot tell apart."""


@dataclass(frozen=True, slots=True, eq=False)
class UnitPattern:
    """A model, and what is allocated of its partitions."""

    model: UnitModel
    usage: SectionUsage
    consumed: ConsumedCapacity


@dataclass(frozen=True, slots=True)
class UnitLocation:
    """The positions of one unit's devices and counters in its section."""

    devices: tuple[int, ...]
    counters: tuple[int, ...]
    model: UnitModel


class UnitCatalogue:
    """Numbers the units and patterns, and caches their offers. Unit 0 and pattern 0 are padding, and offer nothing.

    Its tables only grow, so UnitTable replaces it with a new one when it gets too large.
    """

    def __init__(self, distinguishing: frozenset[str], ignored: frozenset[str]) -> None:
        self.distinguishing = distinguishing
        """The attributes and capacities by which device types differ."""
        self.ignored = ignored
        """Attributes with too many values, such as a UUID. A selector that reads one is taken to match every device."""
        self.size = 0
        """A rough measure of the memory in use."""
        self.units: Table = np.zeros((1, 1 + NUM_CAPACITIES), np.int32)
        """By unit: its pattern, and then what is left of each capacity."""
        self.free_by_unit = [0]
        """Each unit's free capacity."""
        self.traits: Table = np.zeros((1, 3), np.int32)
        """By pattern: the TRAIT_ columns."""
        self._patterns: list[UnitPattern | None] = [None]
        self._examples: list[tuple[str, Device]] = []
        """By device type: a driver and one device, on which to evaluate selectors."""
        self._device_types: dict[Hashable, int] = {}
        self._models: dict[Hashable, UnitModel] = {}
        self._pattern_ids: dict[Hashable, int] = {}
        self._unit_ids: dict[Fractions, int] = {}
        self._selector_results: dict[tuple[Selector, int], bool] = {}
        self._selected: BoundedCache[tuple[UnitModel, PackingRequest], int] = BoundedCache(16384)
        self._offers: BoundedCache[tuple[int, PackingRequest], Fractions] = BoundedCache(65536)
        self._next_patterns: BoundedCache[tuple[int, PackingRequest], int] = BoundedCache(65536)
        self._offer_tables: BoundedCache[tuple[PackingRequest, ...], dict[int, Table]] = BoundedCache(4)

    def locations(self, section: PoolSection) -> list[UnitLocation]:
        """Split a section into its units."""
        locations = []
        for devices, counters, layout in _split_into_units(section.layout):
            device_types = tuple([self._device_type(layout.driver, section.devices[index]) for index in devices])
            if (model := self._models.get((layout, device_types))) is None:
                model = self._models[layout, device_types] = UnitModel(layout, device_types)
                self.size += len(devices)
            locations.append(UnitLocation(devices, counters, model))
        return locations

    def unit(self, location: UnitLocation, usage: SectionUsage) -> int:
        """The number of the unit at this location, given what is allocated in its section."""
        if location.counters:
            row = (self._pattern_of_partitions(location, usage), *_FULL)
        else:
            index = location.devices[0]
            fractions = _as_fractions(usage.capacity_left[index], usage.layout.capacity_totals[index], needs=False)
            # An unpartitioned device always has the same pattern. Its use shows in the capacity columns.
            pattern = self._pattern_id(location.model, available=1, counters_consumed=0, consumed=(), counters_left=())
            row = (pattern, *(fractions if usage.available >> index & 1 else _UNAVAILABLE))
        if (number := self._unit_ids.get(row)) is None:
            number = self._unit_ids[row] = len(self.free_by_unit)
            self.free_by_unit.append(max(min(self.traits.item(row[0], TRAIT_FREE), *row[1:]), 0))
            self.units = _with_row(self.units, number, row)
            self.size += 1
        return number

    def free(self, units: Table) -> Table:
        """The free capacity of each of these units, which are rows in the format of `self.units`."""
        least = np.minimum(np.minimum.reduce(units[:, 1:], axis=1), self.traits[units[:, 0], TRAIT_FREE])
        free: Table = np.maximum(least, 0)
        return free

    def offers(self, patterns: Sequence[int], requests: tuple[PackingRequest, ...], budget: SearchBudget) -> Table:
        """An array indexed by pattern, request and OFFER_ column. Raises OutOfTime."""
        if len(requests) == 1:
            return np.array([[self._offer(pattern, requests[0], budget)] for pattern in patterns], np.int32)
        if (known := self._offer_tables.get(requests)) is None:
            known = self._offer_tables.remember(requests, {})
        for pattern in patterns:
            if pattern not in known:
                offers = [self._offer(pattern, request, budget) for request in requests]
                known[pattern] = np.array(offers, np.int32).reshape(len(requests), len(_NO_OFFER))
        return np.array([known[pattern] for pattern in patterns], np.int32)

    def pattern_after(self, number: int, request: PackingRequest, budget: SearchBudget) -> int:
        """The pattern after giving the request the partition that packs tightest, or the same one if none fits."""
        if (known := self._next_patterns.get((number, request))) is not None:
            return known
        pattern, after = self._patterns[number], number
        if pattern is not None and pattern.model.layout.counters and request.capacity is not None:
            usage = pattern.usage
            if usable := usage.with_capacity_for(
                self._selected_devices(pattern.model, request, budget) & usage.available, request.capacity
            ):
                after = self._pattern_without(pattern, min(bits(usable), key=usage.packing_key), request.capacity)
        return self._next_patterns.remember((number, request), after)

    def _offer(self, number: int, request: PackingRequest, budget: SearchBudget) -> Fractions:
        key = (number, request)
        return self._offers.get(key) or self._offers.remember(key, self._compute_offer(number, request, budget))

    def _compute_offer(self, number: int, request: PackingRequest, budget: SearchBudget) -> Fractions:
        pattern = self._patterns[number]
        if pattern is None or not (selected := self._selected_devices(pattern.model, request, budget)):
            return _NO_OFFER
        if request.capacity is None:
            # Negative needs make even a unit that is in use count as a member of the class.
            return (1, 0, *_UNAVAILABLE)
        layout = pattern.model.layout
        large_enough = [index for index in bits(selected) if layout.could_serve(index, request.capacity)]
        if not large_enough:
            return _NO_OFFER
        if not layout.counters:
            needs = _needs(layout, 0, request.capacity)
            return (1, max(*needs, 1), *needs)
        size = min(
            _partition_size(layout, index) * max(_needs(layout, index, request.capacity)) // UNIT_CAPACITY
            for index in large_enough
        )
        count = 0
        # Take partitions one by one, until the request has enough or the pattern stops changing.
        while count < (request.count or 1) and (after := self.pattern_after(number, request, budget)) != number:
            count, number = count + 1, after
        return (count, max(size, 1), *_NOTHING)

    def _selected_devices(self, model: UnitModel, request: PackingRequest, budget: SearchBudget) -> int:
        """A bitmask of the model's devices that match the request's selectors, and whose taints it tolerates."""
        if (selected := self._selected.get((model, request))) is None:
            selected = 0
            for index, (limits, device_type) in enumerate(zip(model.layout.limits, model.device_types, strict=True)):
                passes = all(self._selector_matches(selector, device_type, budget) for selector in request.selectors)
                if passes and not untolerated(limits.taints, request.tolerations):
                    selected |= 1 << index
            self._selected.remember((model, request), selected)
        return selected

    def _selector_matches(self, selector: Selector, device_type: int, budget: SearchBudget) -> bool:
        if selector.reads is None or not self.ignored.isdisjoint(selector.reads):
            return True
        if (matches := self._selector_results.get((selector, device_type))) is None:
            budget.check()
            try:
                matches = selector.matches(*self._examples[device_type])
            except SelectorFailed:
                matches = False
            self._selector_results[selector, device_type] = matches
            self.size += 1
        return matches

    def _device_type(self, driver: str, device: Device) -> int:
        pairs = (*device.attributes, *device.capacity) if self.distinguishing else ()
        relevant = [(name, value) for name, value in pairs if identifier_of(name) in self.distinguishing]
        key = (driver, device.shareable, *relevant)
        if (device_type := self._device_types.get(key)) is None:
            device_type = self._device_types[key] = len(self._examples)
            self._examples.append((driver, device))
        return device_type

    def _pattern_of_partitions(self, location: UnitLocation, usage: SectionUsage) -> int:
        """The pattern of a partitioned unit: the section's usage, with devices numbered within the unit."""
        available = counters_consumed = 0
        consumed = []
        for index_in_unit, index in enumerate(location.devices):
            available |= (usage.available >> index & 1) << index_in_unit
            if usage.counters_consumed >> index & 1:
                counters_consumed |= 1 << index_in_unit
                consumed.append(
                    (
                        index_in_unit,
                        tuple(map(int.__sub__, usage.layout.capacity_totals[index], usage.capacity_left[index])),
                    )
                )
        counters_left = tuple([usage.counters_left[counter] for counter in location.counters])
        return self._pattern_id(location.model, available, counters_consumed, tuple(consumed), counters_left)

    def _pattern_without(self, pattern: UnitPattern, index: int, capacity: RequestedCapacity) -> int:
        """The pattern after allocating the partition at this index, or a share of it."""
        usage, limits = pattern.usage, pattern.model.layout.limits[index]
        available, counters_consumed, consumed, counters_left = (
            usage.available,
            usage.counters_consumed,
            dict(pattern.consumed),
            list(usage.counters_left),
        )
        # Only the first share of a partition consumes its counters.
        if not counters_consumed >> index & 1:
            for counter, amount in limits.consumes:
                counters_left[counter] -= amount
        if limits.shareable:
            needs = capacity_consumed(limits, capacity) or ()
            consumed[index] = tuple(map(int.__add__, needs, consumed[index])) if index in consumed else needs
            counters_consumed |= 1 << index
        else:
            available ^= 1 << index
        for counter, amount in enumerate(counters_left):
            # A partition stays available if it has already consumed its counters, or if enough of each is left.
            available &= counters_consumed | ~usage.layout.consuming_more_than(counter, amount)
        return self._pattern_id(
            pattern.model, available, counters_consumed, tuple(sorted(consumed.items())), tuple(counters_left)
        )

    def _pattern_id(
        self,
        model: UnitModel,
        available: int,
        counters_consumed: int,
        consumed: ConsumedCapacity,
        counters_left: tuple[int, ...],
    ) -> int:
        """The number of a pattern. The two bitmasks are the devices still available, and those already being shared."""
        key = (model, available, counters_consumed, consumed, counters_left)
        if (number := self._pattern_ids.get(key)) is None:
            usage = SectionUsage(
                model.layout, model.layout.all_devices & ~available, counters_consumed, consumed, counters_left, False
            )
            number = self._pattern_ids[key] = len(self._patterns)
            self._patterns.append(UnitPattern(model, usage, consumed))
            self.traits = _with_row(self.traits, number, _traits(usage))
            # A rough cost: a fixed overhead, and one for each device.
            self.size += 4 + len(model.device_types)
        return number


def identifier_of(name: str) -> str:
    """The name of a device attribute or capacity, without its domain."""
    return name.rpartition("/")[2]


@lru_cache(maxsize=4096)
def _split_into_units(layout: SectionLayout) -> list[tuple[tuple[int, ...], tuple[int, ...], SectionLayout]]:
    """For each unit of a section: the positions of its devices and of its counters, and a layout of just those."""
    devices_of_units: list[list[int]] = []
    # Devices that consume from a common counter set are one unit, so groups with overlapping sets are merged.
    devices_by_sets: dict[frozenset[int], list[int]] = {}
    for index, limits in enumerate(layout.limits):
        sets = _counter_sets(layout, [index])
        if not limits.consumes:
            devices_of_units.append([index])
            continue
        devices = [index]
        for other_sets in [each for each in devices_by_sets if not sets.isdisjoint(each)]:
            sets |= other_sets
            devices += devices_by_sets.pop(other_sets)
        devices_by_sets[sets] = devices
    devices_of_units += devices_by_sets.values()
    units = []
    for devices in sorted(map(sorted, devices_of_units)):
        sets = _counter_sets(layout, devices)
        counters = [counter for counter, (counter_set, _) in enumerate(layout.counters) if counter_set in sets]
        units.append((tuple(devices), tuple(counters), _sublayout(layout, devices, counters)))
    return units


def _counter_sets(layout: SectionLayout, devices: list[int]) -> frozenset[int]:
    """The counter sets from which these devices consume."""
    counters = [layout.counters[counter] for index in devices for counter, _ in layout.limits[index].consumes]
    return frozenset([counter_set for counter_set, _total in counters])


def _sublayout(layout: SectionLayout, devices: list[int], counters: list[int]) -> SectionLayout:
    """A layout of only these devices and counters. They are numbered from 0, so that equal units get one layout."""
    numbers = {counter: number for number, counter in enumerate(counters)}
    set_numbers: dict[int, int] = {}
    totals = []
    for counter in counters:
        counter_set, total = layout.counters[counter]
        totals.append((set_numbers.setdefault(counter_set, len(set_numbers)), total))
    all_limits = []
    for index in devices:
        limits = layout.limits[index]
        consumes = tuple([(numbers[counter], amount) for counter, amount in limits.consumes])
        all_limits.append(limits.with_counters(consumes))
    return intern_layout(layout.driver, PoolHealth.USABLE, False, tuple(all_limits), tuple(totals))


def _traits(usage: SectionUsage) -> tuple[int, int, int]:
    """A pattern's row of `UnitCatalogue.traits`."""
    layout = usage.layout
    if not layout.counters:
        return UNIT_CAPACITY, 0, 0
    free = sum(
        _fraction(counters_left, total)
        for counters_left, (_, total) in zip(usage.counters_left, layout.counters, strict=True)
    )
    # Free counters count only if some partition can still consume them. What is left of each shared partition is then
    # added.
    free = free // len(layout.counters) if usage.available & ~usage.counters_consumed else 0
    for index in bits(usage.counters_consumed & usage.available):
        free += (
            _partition_size(layout, index)
            * min(_as_fractions(usage.capacity_left[index], layout.capacity_totals[index], needs=False))
            // UNIT_CAPACITY
        )
    used_sets = {
        counter_set
        for counters_left, (counter_set, total) in zip(usage.counters_left, layout.counters, strict=True)
        if counters_left < total
    }
    return min(free, UNIT_CAPACITY), len({counter_set for counter_set, _ in layout.counters} - used_sets), 1


def _partition_size(layout: SectionLayout, index: int) -> int:
    """How much of its unit a partition is: the mean fraction that it consumes of the unit's counters."""
    consumed = sum(_fraction(amount, layout.counters[counter][1]) for counter, amount in layout.limits[index].consumes)
    return consumed // len(layout.counters)


def _needs(layout: SectionLayout, index: int, capacity: RequestedCapacity) -> Fractions:
    """What the request takes of each capacity of a device. A device that cannot be shared is taken whole."""
    limits = layout.limits[index]
    if not limits.shareable:
        return (UNIT_CAPACITY, *_NOTHING[1:])
    return _as_fractions(capacity_consumed(limits, capacity) or (), limits.capacity_totals, needs=True)


def _as_fractions(amounts: Sequence[int], totals: Sequence[int], *, needs: bool) -> Fractions:
    """Amounts of a device's capacities as fractions of their totals.

    Where capacities share a column, the largest fraction counts if these are needs, and otherwise the smallest.
    """
    fractions, tightest = (list(_NOTHING), max) if needs else (list(_FULL), min)
    for index, (amount, total) in enumerate(zip(amounts, totals, strict=True)):
        if total > 0:
            fractions[index % NUM_CAPACITIES] = tightest(fractions[index % NUM_CAPACITIES], _fraction(amount, total))
    return tuple(fractions)


def _fraction(amount: int, total: int) -> int:
    """`amount / total`, on a scale from 0 to UNIT_CAPACITY."""
    return min(max(amount, 0), total) * UNIT_CAPACITY // total if total > 0 else 0


def _with_row(table: Table, number: int, row: Sequence[int]) -> Table:
    """Set a row of the table, after doubling the table if it is too short."""
    if number >= len(table):
        table = np.concatenate((table, np.zeros_like(table)))
    table[number] = row
    return table
