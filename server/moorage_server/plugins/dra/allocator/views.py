"""Read-only descriptions of a resource pool, for snapshots and planners: who holds each device, and what is left.

It also checks whether an existing allocation is still valid after its pool has changed.

A section is the part of a pool that one node can reach, and a reach is the nodeName, nodeSelector or allNodes field of
a slice or a device. A section's layout lists its devices' limits and the pool's health, and its usage says what claims
have left. A share is one allocation of a device that has allowMultipleAllocations.
"""

from __future__ import annotations

from itertools import chain
from operator import itemgetter

from moorage_server.model.base import Value
from moorage_server.model.claims import DeviceResult
from moorage_server.model.features import Feature
from moorage_server.model.quantity import Quantity
from moorage_server.model.selectors import Taint
from moorage_server.model.slices import Device, NodeAvailability
from moorage_server.plugins.dra.allocator.pools import SKIPPING_NODES, PoolSection, ResourcePool
from moorage_server.plugins.dra.allocator.usage import PoolHealth


class DeviceView(Value, frozen=True):
    device: Device
    reach: NodeAvailability
    taints: tuple[Taint, ...]
    """The device's own taints, and those that DeviceTaintRules add."""
    holders: tuple[str, ...]
    """The keys of the claims that hold the device or a share of it, sorted. Admin access is left out."""
    consumed: tuple[tuple[str, int], ...]
    """What shares have consumed of each capacity, in nano-units."""
    available: bool
    """Whether a request that selects the device and tolerates its taints could still get it, or a share of it."""


class CounterView(Value, frozen=True):
    counter_set: str
    name: str
    total: int
    left: int
    """In nano-units, like `total`. Negative if claims consume more than the total."""


class PoolView(Value, frozen=True):
    driver: str
    name: str
    generation: int
    node: str
    """The node's name if the whole pool has one nodeName. Otherwise empty."""
    health: PoolHealth
    problem: str
    """Why the pool is not usable. Empty if it is."""
    devices: tuple[DeviceView, ...]
    counters: tuple[CounterView, ...]


def view_of(pool: ResourcePool, can_skip: bool = True) -> PoolView:
    """Describe the pool's newest generation, including the devices that reach only some nodes.

    `can_skip` is false if the pool's one node cannot use devices with skipNodeOperations.
    """
    # A section for all the reaches covers the whole pool.
    skipping = [SKIPPING_NODES] if can_skip and pool.skips_node_operations else []
    section = pool.section(frozenset([*pool.by_reach, *skipping]))
    # Each entry starts with the device's position in the pool.
    listed = sorted(chain.from_iterable(pool.by_reach.values()), key=itemgetter(0))
    devices = []
    for _, device, reach in listed:
        holders = tuple(sorted({claim for claim, _ in pool.holders.get(device.name, ())}))
        consumed = tuple(sorted(pool.consumed(device.name).items())) if holders else ()
        devices.append(
            DeviceView(device, reach, pool.taints(device), holders, consumed, _is_available(section, device))
        )
    counters = [
        CounterView(*key, total=total, left=total - pool.counters_used.get(key, 0))
        for key, total in pool.counter_totals.items()
    ]
    return PoolView(
        driver=pool.driver,
        name=pool.name,
        generation=pool.generation,
        node=pool.node,
        health=section.layout.health,
        problem=section.problem,
        devices=tuple(devices),
        counters=tuple(counters),
    )


def _is_available(section: PoolSection, device: Device) -> bool:
    index, usage, features = section.index_of.get(device.name), section.usage(), section.pool.features
    if index is None or device.unsupported or device.unsupported_limits:
        return False
    # `available` is a bitmask, with one bit for each device of the section.
    if not usage.available & (1 << index):
        return False
    # Kubernetes skips a device with binding conditions unless both feature gates are on.
    if device.binding_conditions and not (
        features.on(Feature.BINDING_CONDITIONS) and features.on(Feature.DEVICE_STATUS)
    ):
        return False
    capacities = zip(usage.capacity_left[index], usage.layout.capacity_totals[index], strict=True)
    return all(left > 0 or total == 0 for left, total in capacities)


def why_result_conflicts(pool: ResourcePool, claim_key: str, result: DeviceResult) -> str | None:
    """Why a claim can no longer have one device that was allocated to it. None if it still can."""
    name = f"device {pool.label}/{result.device}"
    if not pool.slices:
        return f"{name} is gone with its pool"
    device = pool.devices.get(result.device)
    # In an incomplete pool, the device may be in a slice that has not arrived yet.
    if device is None and pool.health is not PoolHealth.INCOMPLETE:
        return f"{name} is gone from its pool"
    if result.admin:
        return None
    # Two claims may have one device only if both have shares, and the device still allows that.
    exclusive = pool.is_exclusive(result) or (device is not None and not device.shareable)
    held = pool.holders[result.device]
    if others := [claim for claim, other in held if claim != claim_key and (exclusive or pool.is_exclusive(other))]:
        return f"{name} is also allocated to claim {min(others)}"
    consumed = pool.consumed(result.device)
    rules = pool.capacity_rules
    own = {rules.key(key) for key, amount in result.consumed if amount}
    for key, capacity in rules.effective(device.capacity) if device is not None else ():
        if rules.key(key) in own and consumed[key] > capacity.value.nanos:
            taken = Quantity(consumed[key], capacity.value.format)
            return f"{name} has {capacity.value} of {key}, and its shares take {taken}"
    used = pool.counters_by_device.get(result.device, {})
    if exceeded := [key for key in pool.overdrawn if used.get(key)]:
        counter_set, counter = min(exceeded)
        return f"{name} draws on counter {counter} of counter set {counter_set}, which is overdrawn"
    return None
