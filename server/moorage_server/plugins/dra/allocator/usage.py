"""Describes the devices of a pool section, and how much of them is in use, without their names or attributes.

A section is the part of one resource pool that a node can reach. Its SectionLayout says what limits the use of its
devices, and its SectionUsage says what allocated claims have left. A set of devices is a bitmask over their positions
in the section. Amounts are in nano-units. A share is one allocation of a device that has allowMultipleAllocations.

Nodes with the same hardware get the same objects, because these are interned. They are compared by identity, which
makes a node's state a cheap cache key. If an object drops out of the interning cache, an equal one is created later,
and the only cost is a repeated search.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, lru_cache

from moorage_server.model.selectors import Taint
from moorage_server.plugins.dra.allocator.capacity import Capacities, CapacityRules, RequestedCapacity

ConsumedCounters = tuple[tuple[int, int], ...]
"""A device's consumesCounters, as (index into `SectionLayout.counters`, amount)."""
ConsumedCapacity = tuple[tuple[int, tuple[int, ...]], ...]
"""For shared devices, sorted: (position of the device, what its shares have consumed of each of its capacities)."""


def bits(mask: int) -> Iterator[int]:
    """The positions of the set bits, lowest first."""
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


class PoolHealth(Enum):
    """Whether devices can be allocated from a pool."""

    USABLE = auto()
    INCOMPLETE = auto()
    """The number of its slices differs from resourceSliceCount, as happens while a driver updates the pool."""
    INVALID = auto()
    """Its slices contradict each other, for example by publishing one device name twice."""


@dataclass(slots=True, eq=False, init=False)
class DeviceLimits:
    """Everything that limits the use of one device, apart from selectors."""

    shareable: bool
    """allowMultipleAllocations: several requests may each have a share of the device."""
    capacity: Capacities
    capacity_totals: tuple[int, ...]
    """The value of each entry of `capacity`."""
    consumes: ConsumedCounters
    taints: tuple[Taint, ...]
    disabled: bool
    """True if the device consumes counters but the partitionable devices feature is off, so it cannot be allocated."""
    lacks_node_feature: bool
    """True if its slice sets skipNodeOperations and the section's nodes do not declare the feature for that."""
    rules: CapacityRules

    def __init__(
        self,
        shareable: bool,
        capacity: Capacities,
        consumes: ConsumedCounters,
        taints: tuple[Taint, ...],
        disabled: bool,
        lacks_node_feature: bool,
        rules: CapacityRules,
    ) -> None:
        self.shareable = shareable
        self.capacity = capacity
        self.capacity_totals = tuple(entry.value.nanos for _, entry in capacity)
        self.consumes = consumes
        self.taints = taints
        self.disabled = disabled
        self.lacks_node_feature = lacks_node_feature
        self.rules = rules

    def with_counters(self, consumes: ConsumedCounters) -> DeviceLimits:
        return intern_limits(
            self.shareable, self.capacity, consumes, self.taints, self.disabled, self.lacks_node_feature, self.rules
        )


intern_limits = lru_cache(maxsize=16384)(DeviceLimits)


@lru_cache(maxsize=16384)
def capacity_consumed(limits: DeviceLimits, requested: RequestedCapacity) -> tuple[int, ...] | None:
    """What a request consumes of each of a device's capacities. None if the device lacks one or forbids the amount."""
    amounts = limits.rules.consumption(limits.capacity, requested)
    return None if amounts is None else tuple(amount.nanos for amount in amounts)


class SectionLayout:
    """The devices and shared counters of a section, in the order in which Kubernetes tries the devices.

    It has no devices unless the pool is usable.
    """

    def __init__(
        self,
        driver: str,
        health: PoolHealth,
        has_binding_conditions: bool,
        limits: tuple[DeviceLimits, ...],
        counters: tuple[tuple[int, int], ...],
    ) -> None:
        self.driver = driver
        self.health = health
        self.has_binding_conditions = has_binding_conditions
        """Kubernetes tries such pools last."""
        self.limits = limits
        """One entry for each device."""
        self.counters = counters
        """For each shared counter, the number of its counter set and its total."""
        self.capacity_totals = [device.capacity_totals for device in limits]
        """For each device, the value of each of its capacities."""

        # These are bitmasks of devices.
        self.all_devices = (1 << len(limits)) - 1
        self.shareable = _bitmask(device.shareable for device in limits)
        self.counter_consumers = _bitmask(device.consumes for device in limits)
        self.lacking_node_feature = _bitmask(device.lacks_node_feature for device in limits)
        self.disabled = _bitmask(device.disabled for device in limits) | self.lacking_node_feature
        self.tainted = _bitmask(device.taints for device in limits)

        self._consumers: list[dict[int, int]] = [{} for _ in counters]
        """For each counter, maps an amount to the devices that consume that much of it."""
        for index, device in enumerate(limits):
            for counter, amount in device.consumes:
                by_amount = self._consumers[counter]
                by_amount[amount] = by_amount.get(amount, 0) | (1 << index)

    def consuming_more_than(self, counter: int, limit: int) -> int:
        """The devices that consume more than `limit` of a counter."""
        mask = 0
        for amount, devices in self._consumers[counter].items():
            if amount > limit:
                mask |= devices
        return mask

    def could_serve(self, index: int, requested: RequestedCapacity) -> bool:
        """Whether a device would have the capacity for a request if nobody used it."""
        needs = capacity_consumed(self.limits[index], requested)
        return needs is not None and not any(map(int.__gt__, needs, self.capacity_totals[index]))

    @cached_property
    def excluded_by(self) -> list[int]:
        """For each device, the devices that cannot be allocated with it, because the two would exceed a counter."""
        excluded = []
        for device in self.limits:
            mask = 0
            for counter, amount in device.consumes:
                _, total = self.counters[counter]
                mask |= self.consuming_more_than(counter, total - amount)
            excluded.append(mask)
        return excluded


intern_layout = lru_cache(maxsize=4096)(SectionLayout)


@dataclass(slots=True, eq=False, init=False)
class SectionUsage:
    """What allocated claims have left of a section's devices, capacities and shared counters."""

    layout: SectionLayout
    counters_left: tuple[int, ...]
    """What remains of each shared counter."""
    capacity_left: list[tuple[int, ...]]
    """For each device, what remains of each of its capacities."""
    counters_consumed: int
    """The shareable devices that already have a share. A further share does not consume their counters again."""
    free: int
    """The devices that no claim holds exclusively."""
    within_counters: int
    """The devices that can be allocated without exceeding a shared counter."""
    available: int
    """The devices that are both free and within the counters. A request must still check their capacity."""
    _capacity_left_by_name: dict[str, list[tuple[int, int]]]
    _packing_keys: dict[int, tuple[float, float, int]]

    def __init__(
        self,
        layout: SectionLayout,
        exclusive: int,
        shared: int,
        consumed: ConsumedCapacity,
        counters_left: tuple[int, ...],
        overdrawn: bool,
    ) -> None:
        """`exclusive` and `shared` are the devices that claims hold whole and in shares.

        `overdrawn` says that some counter of the pool is exceeded. No more counters can be consumed while that lasts.
        """
        self.layout = layout
        self.counters_left = counters_left
        self.counters_consumed = shared & layout.shareable
        # A device that was republished as not shareable is taken for as long as it has shares.
        self.free = layout.all_devices & ~(exclusive | (shared & ~layout.shareable))
        exceeding = layout.counter_consumers if overdrawn else 0
        for counter, amount in enumerate(counters_left):
            exceeding |= layout.consuming_more_than(counter, amount)
        # A device that already has a share needs no more of its counters, so it cannot exceed them.
        self.within_counters = layout.all_devices & ~((exceeding & ~self.counters_consumed) | layout.disabled)
        self.available = self.free & self.within_counters
        self.capacity_left = layout.capacity_totals.copy() if consumed else layout.capacity_totals
        for index, amounts in consumed:
            self.capacity_left[index] = tuple(map(int.__sub__, layout.capacity_totals[index], amounts))
        self._capacity_left_by_name = {}
        self._packing_keys = {}

    def with_capacity_for(self, mask: int, requested: RequestedCapacity) -> int:
        """The devices in `mask` that have enough capacity left for a request."""
        limits, capacity_left = self.layout.limits, self.capacity_left
        for index in bits(mask):
            needs = capacity_consumed(limits[index], requested)
            if needs is None or any(map(int.__gt__, needs, capacity_left[index])):
                mask ^= 1 << index
        return mask

    def by_capacity_left(self, capacity: str) -> list[tuple[int, int]]:
        """(amount left, position) for each available device that has the named capacity, largest amount first."""
        if (ranked := self._capacity_left_by_name.get(capacity)) is None:
            ranked = [
                (left, index)
                for index in bits(self.available)
                for (name, _), left in zip(self.layout.limits[index].capacity, self.capacity_left[index], strict=True)
                if name == capacity or (key := self.layout.limits[index].rules.key)(name) == key(capacity)
            ]
            ranked.sort(reverse=True)
            # A request can name any capacity, so caching empty results would let this table grow without limit.
            if ranked:
                self._capacity_left_by_name[capacity] = ranked
        return ranked

    def packing_key(self, index: int) -> tuple[float, float, int]:
        """A sort key for bin packing, where lower is better.

        It prefers the fullest device, then the device with the fullest counter sets, and then the device that makes
        the fewest others unavailable.
        """
        if (key := self._packing_keys.get(index)) is None:
            layout = self.layout
            spare_capacity = _mean_fraction(
                list(zip(self.capacity_left[index], layout.capacity_totals[index], strict=True))
            )
            # A device without counters sorts as if its counters were unused and it excluded no other device.
            key = (spare_capacity, 1.0, 0)
            if consumes := layout.limits[index].consumes:
                own_sets = {layout.counters[counter][0] for counter, _ in consumes}
                counters = zip(self.counters_left, layout.counters, strict=True)
                spare_counters = _mean_fraction(
                    [(left, total) for left, (counter_set, total) in counters if counter_set in own_sets]
                )
                excluded = layout.excluded_by[index] & self.available & ~(1 << index)
                key = (spare_capacity, spare_counters, excluded.bit_count())
            self._packing_keys[index] = key
        return key


intern_usage = lru_cache(maxsize=16384)(SectionUsage)


def _bitmask(flags: Iterable[object]) -> int:
    return sum(1 << index for index, flag in enumerate(flags) if flag)


def _mean_fraction(parts: list[tuple[int, int]]) -> float:
    fractions = [max(part, 0) / whole for part, whole in parts if whole > 0]
    return sum(fractions) / len(fractions) if fractions else 1.0
