"""How much of each pool of devices is in use, from 0 to 1.

A pool is the mean of its physical units. A counter set is one unit, used as far as its fullest counter. A device that
draws on no counters is another, used wholly or, if it is shared, as far as its fullest capacity.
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
    for each in slices:
        newest = pools.setdefault((each.driver, each.pool), [])
        if newest and each.generation > newest[0].generation:
            newest.clear()
        if not newest or each.generation == newest[0].generation:
            newest.append(each)
    return pools


def node_utilisation(slices: Iterable[ResourceSlice], results: Iterable[DeviceResult]) -> list[PoolUtilisation]:
    """Each pool among a node's slices, by driver and name."""
    by_pool: dict[PoolKey, list[DeviceResult]] = defaultdict(list)
    for result in results:
        by_pool[result.driver, result.pool].append(result)
    return [
        PoolUtilisation(*key, pool_utilisation(pool, by_pool[key]), all(len(pool) == each.slice_count for each in pool))
        for key, pool in sorted(newest_by_pool(slices).items())
    ]


def highest(pools: Iterable[PoolUtilisation]) -> PoolUtilisation | None:
    """The first of equals."""
    return max(pools, key=lambda pool: pool.utilisation, default=None)


def pool_utilisation(slices: Sequence[ResourceSlice], results: Iterable[DeviceResult]) -> float:
    """`slices` are one pool's newest generation. Results for other devices and for admin access are ignored."""
    devices = {(each.driver, each.pool, device.name): device for each in slices for device in each.devices}
    uses: dict[tuple[str, str, str], list[DeviceResult]] = defaultdict(list)
    for result in results:
        if not result.admin:
            uses[result.driver, result.pool, result.device].append(result)

    units: list[float] = []
    drawn: Counter[tuple[str, str]] = Counter()
    for key, device in devices.items():
        if not device.consumes:
            units.append(_device_use(device, uses[key]) if key in uses else 0.0)
        elif key in uses:
            for counter_set, counter, amount in _draws(device, uses[key]):
                drawn[counter_set, counter] += amount

    totals = {name: counters for each in slices for name, counters in each.counter_sets}
    for name in sorted({name for device in devices.values() for name, _ in device.consumes}):
        units.append(_fullest(((drawn[name, counter], total) for counter, total in totals.get(name, ())), 0.0))
    return sum(units) / len(units) if units else 0.0


def _draws(device: Device, uses: list[DeviceResult]) -> Iterable[tuple[str, str, int]]:
    """Once, however many shares there are. What was drawn at the time counts, even if the slice has changed since."""
    published = ((name, counter, amount) for name, counters in device.consumes for counter, amount in counters)
    return next((use.counters for use in uses if use.counters), published)


def _device_use(device: Device, uses: list[DeviceResult]) -> float:
    if not all(use.share_id or use.consumed for use in uses):
        return 1.0
    own_domain = f"{uses[0].driver}/"
    consumed: Counter[str] = Counter()
    for use in uses:
        for name, amount in use.consumed:
            consumed[name.removeprefix(own_domain)] += amount
    # With no capacity to measure by, any share makes the device busy.
    return _fullest(
        ((consumed[name.removeprefix(own_domain)], each.value.nanos) for name, each in device.capacity), 1.0
    )


def _fullest(parts: Iterable[tuple[int, int]], default: float) -> float:
    return max((min(used, total) / total for used, total in parts if total > 0), default=default)
