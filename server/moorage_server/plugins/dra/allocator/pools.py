"""Resource pools: the devices and shared counters that a pool's ResourceSlices publish, and which claims hold them.

DeviceIndex keeps one ResourcePool for each driver and pool name. The devices of a pool need not all reach the same
nodes, so the allocator works on a PoolSection: the part of a pool that one node can reach. A reach is the nodeName,
nodeSelector or allNodes field of a slice or a device.

A device's holders are the claims to which it is allocated. A share is one allocation of a device that has
allowMultipleAllocations. A section's layout and usage describe its devices, and what is left of them, without names.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from operator import itemgetter

from moorage_server.model.claims import DeviceResult
from moorage_server.model.features import Feature, Features
from moorage_server.model.selectors import Taint
from moorage_server.model.slices import OPTIONAL_NODE_OPERATIONS, Device, NodeAvailability, ResourceSlice
from moorage_server.plugins.dra.allocator import unsupported
from moorage_server.plugins.dra.allocator.capacity import CapacityRules
from moorage_server.plugins.dra.allocator.taint_rules import TaintRules
from moorage_server.plugins.dra.allocator.usage import (
    DeviceLimits,
    PoolHealth,
    SectionLayout,
    SectionUsage,
    intern_layout,
    intern_limits,
    intern_usage,
)

CounterKey = tuple[str, str]
"""The name of a counter set, and the name of one of its counters."""
Listing = list[tuple[int, Device, NodeAvailability]]
"""Devices, as (position in the pool, device, the nodes that it reaches)."""
SKIPPING_NODES = NodeAvailability(feature=OPTIONAL_NODE_OPERATIONS)
"""The nodes that can use devices with skipNodeOperations. It is matched like a reach, but has no devices of its own."""

_MAX_INTERNED_DEVICES = 256


class ResourcePool:
    """One pool of one driver. It exists for as long as a slice or an allocated claim names it.

    After a change to `slices`, the feature gates or the taint rules, call `rebuild` before reading anything else.
    """

    def __init__(self, driver: str, name: str, taint_rules: TaintRules) -> None:
        self.driver = driver
        self.name = name
        self.slices: dict[str, ResourceSlice] = {}
        """The slices of every generation, by name."""
        self.claims: set[str] = set()
        """The keys of the allocated claims that name this pool, including those with admin access."""
        self.holders: dict[str, list[tuple[str, DeviceResult]]] = {}
        """(claim key, result) by device name, even if the device is not published. Admin access is left out."""
        self.features = Features()
        self.capacity_rules = CapacityRules(driver, self.features.minor)
        self.skips_node_operations = False
        """Whether some device needs its node to be one of SKIPPING_NODES."""
        self.takes_node_resources = False
        """Whether some device has nodeAllocatableResources."""
        self.generation = 0
        self.health = PoolHealth.USABLE
        self.problem = ""
        """Why the pool is not usable. Empty if it is."""
        self.devices: dict[str, Device] = {}
        """By name, the devices of the newest generation and of any older one that a node may still use."""
        self.counter_totals: dict[CounterKey, int] = {}
        self.counters_used: dict[CounterKey, int] = {}
        self.counters_by_device: dict[str, dict[CounterKey, int]] = {}
        """What each held device consumes of the shared counters."""
        self.overdrawn: set[CounterKey] = set()
        """The counters whose use exceeds their total."""
        self.by_reach: dict[NodeAvailability, Listing] = {}
        self.node = ""
        """The node's name if the whole pool has one nodeName. Otherwise empty."""
        self.sections: dict[frozenset[NodeAvailability], PoolSection] = {}
        """The sections built so far, by the reaches that a node matches."""
        self.hidden: set[str] = set()
        """The devices that `DeviceIndex.hiding` keeps from being allocated."""
        self._taint_rules = taint_rules
        self._all_generations: list[ResourceSlice] = []
        """All slices if some node may still use an older generation, otherwise empty. See `_older_listing`."""

    @property
    def label(self) -> str:
        return f"{self.driver}/{self.name}"

    @property
    def shared(self) -> bool:
        """Whether the pool may reach several nodes."""
        return bool(self.by_reach) and not self.node

    def rebuild(self, features: Features) -> None:
        """Work out the pool's devices, counters and health from its slices."""
        self.features = features
        self.generation = max([resource_slice.generation for resource_slice in self.slices.values()], default=0)
        self.capacity_rules = CapacityRules(self.driver, features.minor)
        slices = [resource_slice for _, resource_slice in sorted(self.slices.items())]
        if unsupported.needs_marking(slices, self.holders) or self._taint_rules.any_unsupported(self.name):
            of_rules = partial(self._taint_rules.unsupported, self.driver, self.name, features=features)
            slices = unsupported.marked(slices, self.holders, of_rules)
        newest = [resource_slice for resource_slice in slices if resource_slice.generation == self.generation]
        visible = newest
        if not features.on(Feature.PARTITIONABLE_DEVICES):
            visible = [
                resource_slice
                for resource_slice in newest
                if resource_slice.available_on is not None and not resource_slice.counter_sets
            ]
        error = self._read_slices(visible)
        self.health, self.problem = PoolHealth.USABLE, ""
        if counts := [
            resource_slice.slice_count for resource_slice in newest if resource_slice.slice_count != len(newest)
        ]:
            self.health = PoolHealth.INCOMPLETE
            self.problem = f"pool {self.label} is incomplete: it has {len(newest)} of {counts[0]} slices"
        elif error:
            self.health, self.problem = PoolHealth.INVALID, f"pool {self.label} is invalid: {error}"
        # A usable pool reaches only the nodes that its devices reach. An unusable or empty pool reaches the nodes
        # that any of its slices selects, even a slice that has only counters.
        if self.problem or not self.by_reach:
            for resource_slice in visible:
                if resource_slice.available_on is not None:
                    self.by_reach.setdefault(resource_slice.available_on, [])
        self._keep_older_generations(slices, newest)
        self.skips_node_operations = any(each.devices and each.devices[0].skip_node_operations for each in slices)
        self.takes_node_resources = any(device.node_resources for device in self.devices.values())
        self.node = next(iter(self.by_reach)).node if len(self.by_reach) == 1 else ""
        self.sections, self.counters_used, self.counters_by_device, self.overdrawn = {}, {}, {}, set()
        for name in self.holders:
            self._update_counters(name)

    def section(self, reaches: frozenset[NodeAvailability]) -> PoolSection:
        """The part of the pool that a node sees if it matches exactly these reaches, which may have SKIPPING_NODES."""
        if (section := self.sections.get(reaches)) is None:
            listed = [entry for reach in reaches for entry in self.by_reach.get(reach, ())]
            if len(reaches) > 1:
                listed.sort(key=itemgetter(0))
            older = self._older_listing(reaches)
            can_skip = SKIPPING_NODES in reaches
            if older is None:
                section = PoolSection(self, listed, can_skip, self.health, self.problem)
            else:
                section = PoolSection(self, older, can_skip)
            self.sections[reaches] = section
        return section

    def taints(self, device: Device) -> tuple[Taint, ...]:
        """The device's own taints, and those that DeviceTaintRules add."""
        if self.features.disabled and not self.features.on(Feature.DEVICE_TAINTS):
            return ()
        return device.taints + self._taint_rules.added(self.driver, self.name, device, self.features)

    def is_exclusive(self, result: DeviceResult) -> bool:
        """Whether an allocation result holds its whole device, as opposed to a share of it."""
        return not result.share_id or not self.features.on(Feature.CONSUMABLE_CAPACITY)

    def consumed(self, name: str) -> dict[str, int]:
        """What the shares of a device have consumed of each of its capacities, by their names in the slice."""
        amounts: dict[str, int] = {}
        rules, device = self.capacity_rules, self.devices.get(name)
        published = {rules.key(each): each for each, _ in rules.effective(device.capacity)} if device else {}
        for _, result in self.holders.get(name, ()):
            for written, amount in result.consumed:
                capacity = published.get(rules.key(written), written)
                amounts[capacity] = amounts.get(capacity, 0) + max(amount, 0)
        return amounts

    def update_usage(self, name: str) -> list[PoolSection]:
        """Call this after a device's holders change. Returns the sections whose usage changed."""
        was_exceeded = bool(self.overdrawn)
        counters = self._update_counters(name) if self.counter_totals else []
        changed = []
        for section in self.sections.values():
            # A section that lacks the device can still be affected, through the shared counters.
            if name in section.index_of:
                section.update_usage(name)
            elif was_exceeded == bool(self.overdrawn) and section.counters.keys().isdisjoint(counters):
                continue
            section.forget_usage()
            changed.append(section)
        return changed

    def _read_slices(self, slices: list[ResourceSlice]) -> str:
        """Collect the devices and counters. Returns the first error that makes the whole pool invalid, or ""."""
        self.devices, self.counter_totals, self.by_reach = {}, {}, {}
        errors, sets, position = [], set(), 0
        for resource_slice in slices:
            for set_name, counters in resource_slice.counter_sets:
                if set_name in sets:
                    errors.append(f"counter set {set_name} is published twice")
                sets.add(set_name)
                if self.features.minor >= 38 and any(total < 0 for _, total in counters):
                    errors.append(f"counter set {set_name} has a negative counter")
                self.counter_totals.update({(set_name, counter): total for counter, total in counters})
        partitionable = self.features.on(Feature.PARTITIONABLE_DEVICES)
        for resource_slice in slices:
            for device in resource_slice.devices:
                # In a pool without counters, a repeated name is an error only on nodes that reach both devices.
                # PoolSection checks for that.
                if device.name not in self.devices:
                    self.devices[device.name] = device
                elif sets:
                    errors.append(f"device {device.name} is published twice")
                if device.consumes and partitionable and (error := self._counter_error(device, sets)):
                    errors.append(error)
                if (reach := resource_slice.available_on or device.available_on) is not None:
                    self.by_reach.setdefault(reach, []).append((position, device, reach))
                    position += 1
        return errors[0] if errors else ""

    def _keep_older_generations(self, slices: list[ResourceSlice], newest: list[ResourceSlice]) -> None:
        """Remember the older slices if one of them has a reach that the newest generation does not have."""
        self._all_generations = []
        if len(newest) == len(self.slices):
            return
        if any(resource_slice.counter_sets or resource_slice.available_on is None for resource_slice in slices):
            return
        current = {resource_slice.available_on for resource_slice in newest}
        if all(resource_slice.available_on in current for resource_slice in slices):
            return
        self._all_generations = slices
        for resource_slice in slices:
            assert resource_slice.available_on is not None
            self.by_reach.setdefault(resource_slice.available_on, [])
            for device in resource_slice.devices:
                self.devices.setdefault(device.name, device)

    def _older_listing(self, reaches: frozenset[NodeAvailability]) -> Listing | None:
        """The devices for a node that sees only an older generation. None if the newest generation applies to it.

        As in Kubernetes, a node that sees all slices of an older generation, and nothing newer, still uses that
        generation.
        """
        visible = [resource_slice for resource_slice in self._all_generations if resource_slice.available_on in reaches]
        generation = max([resource_slice.generation for resource_slice in visible], default=self.generation)
        if generation == self.generation:
            return None
        visible = [resource_slice for resource_slice in visible if resource_slice.generation == generation]
        devices = [
            (device, resource_slice.available_on)
            for resource_slice in visible
            for device in resource_slice.devices
            if resource_slice.available_on is not None
        ]
        # The older generation offers no devices if it is incomplete, or if its devices need counters.
        if any(resource_slice.slice_count != len(visible) for resource_slice in visible) or any(
            device.consumes for device, _ in devices
        ):
            return []
        return [(position, device, reach) for position, (device, reach) in enumerate(devices)]

    def _counter_error(self, device: Device, sets: set[str]) -> str:
        """An error if the device consumes a counter that the pool lacks or, from 1.38, a negative amount."""
        for set_name, counters in device.consumes:
            if set_name not in sets:
                return f"device {device.name} consumes counter set {set_name}, which is not published"
            for counter, amount in counters:
                if amount < 0 and self.features.minor >= 38:
                    return f"device {device.name} consumes a negative amount of counter {counter}"
                if (set_name, counter) not in self.counter_totals:
                    return f"device {device.name} consumes counter {counter}, which counter set {set_name} lacks"
        return ""

    def _update_counters(self, name: str) -> list[CounterKey]:
        """Recompute what one device consumes of the shared counters. Returns the counters that may have changed.

        A held device counts once, however many shares it has. Its slice may have changed since it was allocated, so it
        counts at the larger of what the slice says and what any holder recorded. Each holder's consumedCounters are
        added to that.
        """
        before = self.counters_by_device.pop(name, {})
        after: dict[CounterKey, int] = {}
        if holders := self.holders.get(name):
            if (device := self.devices.get(name)) is not None:
                for counter_set, counters in device.consumes:
                    for counter, amount in counters:
                        after[counter_set, counter] = max(amount, 0)
            for _, result in holders:
                for counter_set, counter, amount in result.counters or ():
                    if amount > after.get((counter_set, counter), 0):
                        after[counter_set, counter] = amount
            for _, result in holders:
                for counter_set, counter, amount in result.consumed_counters:
                    after[counter_set, counter] = after.get((counter_set, counter), 0) + amount
            self.counters_by_device[name] = after
        touched = [key for key in before | after if key in self.counter_totals]
        for key in touched:
            used = self.counters_used[key] = self.counters_used.get(key, 0) + after.get(key, 0) - before.get(key, 0)
            if used > max(self.counter_totals[key], 0):
                self.overdrawn.add(key)
            else:
                self.overdrawn.discard(key)
        return touched


@dataclass(slots=True, eq=False, init=False)
class PoolSection:
    """The devices of one pool that a node can reach. Nodes that match the same reaches share the object."""

    pool: ResourcePool
    problem: str
    """Why the pool is not usable on these nodes. If this is set, the section has no devices."""
    devices: list[Device]
    """In the order in which Kubernetes tries them. Bitmasks and device indexes refer to positions in this list."""
    reaches: list[NodeAvailability]
    """One for each device."""
    index_of: dict[str, int]
    """The position of each device, by name."""
    counters: dict[CounterKey, int]
    """Numbers the counters of the counter sets that these devices use."""
    layout: SectionLayout
    """The same devices and counters, without names."""
    sort_key: tuple[bool, str, str]
    """Sorts a node's sections into the order in which Kubernetes tries pools."""
    groups: set[int]
    """The shared pool groups (sets of nodes) that use this section, and must be told when its usage changes."""
    _exclusive: int
    _shared: int
    _consumed: dict[int, tuple[int, ...]]
    _usage: SectionUsage | None

    def __init__(
        self,
        pool: ResourcePool,
        listed: Listing,
        can_skip: bool,
        health: PoolHealth = PoolHealth.USABLE,
        problem: str = "",
    ) -> None:
        """`can_skip` says whether the nodes are among SKIPPING_NODES."""
        self.pool = pool
        self.problem = problem
        self.index_of = {device.name: index for index, (_, device, _) in enumerate(listed)}
        if not self.problem and len(self.index_of) < len(listed):
            names = [device.name for _, device, _ in listed]
            name = next(name for index, name in enumerate(names) if self.index_of[name] != index)
            health, self.problem = PoolHealth.INVALID, f"pool {pool.label} is invalid: device {name} is published twice"
        if self.problem:
            listed, self.index_of = [], {}
        self.devices = [device for _, device, _ in listed]
        self.reaches = [reach for _, _, reach in listed]
        self.groups = set()

        set_numbers: dict[str, int] = {}
        if pool.counter_totals:
            for device in self.devices:
                for counter_set, _ in device.consumes:
                    set_numbers.setdefault(counter_set, len(set_numbers))
        self.counters = {}
        totals: list[tuple[int, int]] = []
        for (counter_set, counter), total in pool.counter_totals.items():
            if counter_set in set_numbers:
                self.counters[counter_set, counter] = len(totals)
                totals.append((set_numbers[counter_set], total))
        has_binding_conditions = any(device.binding_conditions for device in self.devices)
        limits = self._device_limits(can_skip)
        self.layout = intern_layout(pool.driver, health, has_binding_conditions, limits, tuple(totals))
        self.sort_key = (has_binding_conditions, pool.driver, pool.name)

        self._exclusive = self._shared = 0
        self._consumed = {}
        self._usage = None
        for name in pool.holders.keys() & self.index_of.keys():
            self.update_usage(name)

    def label(self, index: int) -> str:
        """A device's full name: driver/pool/device."""
        return f"{self.pool.label}/{self.devices[index].name}"

    def usage(self) -> SectionUsage:
        """What claims have left of the section. The same object is returned until `forget_usage` is called."""
        if self._usage is None:
            totals, used = self.pool.counter_totals, self.pool.counters_used
            left = tuple([totals[key] - used.get(key, 0) for key in self.counters]) if self.counters else ()
            consumed = tuple(sorted(self._consumed.items())) if self._consumed else ()
            # The usage of a large section seldom repeats, so interning it would only cost memory.
            build = SectionUsage if len(self.devices) > _MAX_INTERNED_DEVICES else intern_usage
            self._usage = build(self.layout, self._exclusive, self._shared, consumed, left, bool(self.pool.overdrawn))
        return self._usage

    def forget_usage(self) -> None:
        self._usage = None

    def update_usage(self, name: str) -> None:
        """Reread one device's holders from the pool."""
        index = self.index_of[name]
        bit = 1 << index
        self._exclusive &= ~bit
        self._shared &= ~bit
        self._consumed.pop(index, None)
        for _, result in self.pool.holders.get(name, ()):
            if self.pool.is_exclusive(result):
                self._exclusive |= bit
            else:
                self._shared |= bit
        # Capacity is tracked only if the device has shares and still allows multiple allocations.
        if self._shared & self.layout.shareable & bit:
            amounts = self.pool.consumed(name)
            self._consumed[index] = tuple([amounts.get(key, 0) for key, _ in self.layout.limits[index].capacity])

    def _device_limits(self, can_skip: bool) -> tuple[DeviceLimits, ...]:
        """The limits of each device, ignoring the fields whose feature gate is off."""
        pool, rules = self.pool, self.pool.capacity_rules
        consumable = pool.features.on(Feature.CONSUMABLE_CAPACITY)
        partitionable = pool.features.on(Feature.PARTITIONABLE_DEVICES)
        limits: list[DeviceLimits] = []
        previous: object = None
        for device in self.devices:
            taints, hidden = pool.taints(device), device.name in pool.hidden
            # Most devices are like the one before them.
            fields = (device.consumes, device.shareable, device.capacity, device.skip_node_operations, taints, hidden)
            if fields == previous:
                limits.append(limits[-1])
                continue
            previous = fields
            consumes = [
                (self.counters[counter_set, counter], amount)
                for counter_set, counters in (device.consumes if partitionable else ())
                for counter, amount in counters
                if amount > 0
            ]
            shareable, capacity = (
                (bool(device.shareable), rules.effective(device.capacity)) if consumable else (False, ())
            )
            disabled = (not partitionable and bool(device.consumes)) or hidden
            lacks_feature = not can_skip and bool(device.skip_node_operations)
            limits.append(intern_limits(shareable, capacity, tuple(consumes), taints, disabled, lacks_feature, rules))
        return tuple(limits)
