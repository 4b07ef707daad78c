"""Computes how much of each resource pool is in use, from 0 to 1, for snapshots and for choosing nodes to drain.

A pool's utilisation is the mean over its physical units, so that a GPU counts once however many partitions it
publishes. There are two kinds of unit:

- A counter set, which stands for a partitionable device. Its utilisation is that of its fullest counter.
- A device that consumes no counters. Its utilisation is 0 or 1, or that of its fullest capacity if it is shared.

A share is one allocation of a device that has allowMultipleAllocations.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from moorage_server.model.base import Value
from moorage_server.model.claims import DeviceResult
from moorage_server.model.slices import Device, ResourceSlice

PoolKey = tuple[str, str]


class PoolUtilisation(Value, frozen=True):
    driver: str
    pool: str
    utilisation: float
    complete: bool
    """False if slices are missing. The figure then covers only those that are there."""

    @property
    def name(self) -> str:
        return f"{self.driver}/{self.pool}"


def newest_by_pool(slices: Iterable[ResourceSlice]) -> dict[PoolKey, list[ResourceSlice]]:
    """The slices of each pool's highest generation, by driver and pool name."""
    pools: dict[PoolKey, list[ResourceSlice]] = {}
    for resource_slice in slices:
        newest = pools.setdefault((resource_slice.driver, resource_slice.pool), [])
        if newest and resource_slice.generation > newest[0].generation:
            newest.clear()
        if not newest or resource_slice.generation == newest[0].generation:
            newest.append(resource_slice)
    return pools


def node_utilisation(slices: Iterable[ResourceSlice], results: Iterable[DeviceResult]) -> list[PoolUtilisation]:
    """The utilisation of each pool in a node's slices, sorted by driver and pool name."""
    by_pool: dict[PoolKey, list[DeviceResult]] = defaultdict(list)
    for result in results:
        by_pool[result.driver, result.pool].append(result)
    pools = []
    for (driver, name), newest in sorted(newest_by_pool(slices).items()):
        complete = all(resource_slice.slice_count == len(newest) for resource_slice in newest)
        pools.append(PoolUtilisation(driver, name, pool_utilisation(newest, by_pool[driver, name]), complete))
    return pools


def most_utilised(pools: Iterable[PoolUtilisation]) -> PoolUtilisation | None:
    """The pool with the highest utilisation. The first one wins a tie."""
    return max(pools, key=lambda pool: pool.utilisation, default=None)


def pool_utilisation(slices: Sequence[ResourceSlice], results: Iterable[DeviceResult]) -> float:
    """`slices` must be one pool's newest generation. Results for other pools or with admin access are ignored."""
    devices = {
        (resource_slice.driver, resource_slice.pool, device.name): device
        for resource_slice in slices
        for device in resource_slice.devices
    }
    uses: dict[tuple[str, str, str], list[DeviceResult]] = defaultdict(list)
    for result in results:
        if not result.admin:
            uses[result.driver, result.pool, result.device].append(result)

    units: list[float] = []
    counters_used: Counter[tuple[str, str]] = Counter()
    for key, device in devices.items():
        if not device.consumes:
            units.append(_device_utilisation(device, uses[key]) if key in uses else 0.0)
        elif key in uses:
            for counter_set, counter, amount in _counters_consumed(device, uses[key]):
                counters_used[counter_set, counter] += amount

    totals = {name: counters for resource_slice in slices for name, counters in resource_slice.counter_sets}
    for name in sorted({name for device in devices.values() for name, _ in device.consumes}):
        parts = [(counters_used[name, counter], total) for counter, total in totals.get(name, ())]
        units.append(_highest_fraction(parts, default=0.0))
    return sum(units) / len(units) if units else 0.0


def _counters_consumed(device: Device, uses: list[DeviceResult]) -> Iterable[tuple[str, str, int]]:
    """(counter set, counter, amount) for a device in use. It counts once, however many shares it has.

    The amounts recorded at allocation take precedence, because the slice may have changed since.
    """
    published = ((name, counter, amount) for name, counters in device.consumes for counter, amount in counters)
    return next((use.counters for use in uses if use.counters), published)


def _device_utilisation(device: Device, uses: list[DeviceResult]) -> float:
    # A result that is not a share takes the whole device.
    if not all(use.share_id or use.consumed for use in uses):
        return 1.0
    # A capacity's name may be written with or without the driver's domain.
    own_domain = f"{uses[0].driver}/"
    consumed: Counter[str] = Counter()
    for use in uses:
        for name, amount in use.consumed:
            consumed[name.removeprefix(own_domain)] += amount
    parts = [(consumed[name.removeprefix(own_domain)], capacity.value.nanos) for name, capacity in device.capacity]
    # A shared device without capacities counts as fully used as soon as it has one share.
    return _highest_fraction(parts, default=1.0)


def _highest_fraction(parts: Iterable[tuple[int, int]], default: float) -> float:
    return max((min(used, total) / total for used, total in parts if total > 0), default=default)
