"""A pool as people see it: who holds what, and whether that still stands."""

from __future__ import annotations

from moorage_server.model.base import Value
from moorage_server.model.claims import DeviceResult
from moorage_server.model.features import Feature
from moorage_server.model.quantity import Quantity
from moorage_server.model.selectors import Taint
from moorage_server.model.slices import Device, Reach
from moorage_server.plugins.dra.allocator.pools import Pool
from moorage_server.plugins.dra.allocator.stock import Health


class DeviceView(Value, frozen=True):
    device: Device
    reach: Reach
    taints: tuple[Taint, ...]
    """Its own, and those that rules add."""
    holders: tuple[str, ...]
    """The keys of the claims that hold it or a share of it, sorted. Admin access holds nothing."""
    consumed: tuple[tuple[str, int], ...]
    """What shares have taken of each capacity, in nano-units."""
    available: bool
    """Whether a request that selects it and tolerates its taints could still have it, or some share of it."""


class CounterView(Value, frozen=True):
    counter_set: str
    name: str
    total: int
    left: int
    """In nano-units. Negative if it is overdrawn."""


class PoolView(Value, frozen=True):
    driver: str
    name: str
    generation: int
    node: str
    """Empty unless the pool reaches one node alone, by name."""
    health: Health
    problem: str
    devices: tuple[DeviceView, ...]
    counters: tuple[CounterView, ...]


def view_of(pool: Pool) -> PoolView:
    """The whole of the pool's newest generation."""
    section = pool.section(frozenset(pool.by_reach))
    usage = section.usage()
    binding = pool.features.on(Feature.BINDING_CONDITIONS) and pool.features.on(Feature.DEVICE_STATUS)
    devices = []
    for _, device, reach in sorted((entry for each in pool.by_reach.values() for entry in each), key=lambda e: e[0]):
        index = section.index.get(device.name)
        available = (
            index is not None
            and bool(usage.open >> index & 1)
            and all(
                left > 0 or not whole for left, whole in zip(usage.rooms[index], usage.frame.rooms[index], strict=True)
            )
            and not device.unsupported
            and (binding or not device.binding_conditions)
        )
        holders = tuple(sorted({claim for claim, _ in pool.holders.get(device.name, ())}))
        consumed = tuple(sorted(pool.consumed(device.name).items())) if holders else ()
        devices.append(DeviceView(device, reach, pool.taints(device), holders, consumed, available))
    counters = tuple(CounterView(*key, total, total - pool.drawn.get(key, 0)) for key, total in pool.totals.items())
    health = section.frame.health
    return PoolView(
        pool.driver, pool.name, pool.generation, pool.node, health, section.problem, tuple(devices), counters
    )


def conflict_of(pool: Pool, claim_key: str, result: DeviceResult) -> str | None:
    """Why one result of a charged claim no longer stands."""
    name = f"device {pool.label}/{result.device}"
    if not pool.slices:
        return f"{name} is gone with its pool"
    device = pool.devices.get(result.device)
    if device is None and pool.health is not Health.INCOMPLETE:
        return f"{name} is gone from its pool"
    if result.admin:
        return None
    whole = pool.is_exclusive(result) or (device is not None and not device.shareable)
    held = pool.holders[result.device]
    if rivals := [claim for claim, other in held if claim != claim_key and (whole or pool.is_exclusive(other))]:
        return f"{name} is also allocated to claim {min(rivals)}"
    consumed = pool.consumed(result.device)
    for key, capacity in device.capacity if device is not None else ():
        if dict(result.consumed).get(key) and consumed[key] > capacity.value.nanos:
            taken = Quantity(consumed[key], capacity.value.format)
            return f"{name} has {capacity.value} of {key}, and its shares take {taken}"
    drawn = pool.drawn_by.get(result.device, {})
    if overdrawn := [key for key in pool.overdrawn if drawn.get(key)]:
        counter_set, counter = min(overdrawn)
        return f"{name} draws on counter {counter} of counter set {counter_set}, which is overdrawn"
    return None
