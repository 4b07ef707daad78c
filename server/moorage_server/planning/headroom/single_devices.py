"""Counts the copies of a pod that asks for one device or one share, without allocating them.

Nodes with shared or partitioned GPUs are hardly ever in the same state, and each takes many copies, so placing those
one by one is what makes Headroom slow. Such a pod gets the first device that fits, and a device that did not fit never
will again. So one pass over a node's devices gives the same result.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from msgspec import structs

from moorage_server.plugins.dra.allocator.build_problem import NodeDevices
from moorage_server.plugins.dra.allocator.capacity import RequestedCapacity
from moorage_server.plugins.dra.allocator.pools import PoolSection
from moorage_server.plugins.dra.allocator.usage import SectionUsage, bits, capacity_consumed
from moorage_server.plugins.dra.allocator.views import CounterView, DeviceView, PoolView

_COPY = ("copy",)
"""Stands for the holders of a device that a copy takes."""


def takes_single_devices(devices: NodeDevices) -> bool:
    """Whether the functions below apply. A selector that fails is left to the allocator, which reports it."""
    first, *others = devices.demand.subrequests
    if others or first.alternative.count != 1 or first.constraints or first.alternative.admin:
        return False
    return not any(matching.failed for _, matching, _ in devices.matching(first))


def take_copies(devices: NodeDevices, sections: tuple[PoolSection, ...], most: int) -> tuple[int, NodeDevices]:
    """How many copies get a device, up to `most`, and the node's devices afterwards."""
    (subrequest,) = devices.demand.subrequests
    left, usages = most, []
    for position, matching, usage in devices.matching(subrequest):
        if candidates := usage.with_capacity_for(matching.tolerated & usage.available, subrequest.capacity):
            left, usage = _take(usage, candidates, subrequest.capacity, left, bool(sections[position].pool.overdrawn))
        usages.append(usage)
    return most - left, replace(devices, usages=tuple(usages))


def _take(
    usage: SectionUsage, candidates: int, requested: RequestedCapacity, wanted: int, overdrawn: bool
) -> tuple[int, SectionUsage]:
    """How many copies are still wanted after this section, and its usage then."""
    layout, counters, capacity_left = usage.layout, list(usage.counters_left), usage.capacity_left.copy()
    exclusive, shared = layout.all_devices & ~usage.free, usage.counters_consumed
    for index in bits(candidates):
        limits, bit = layout.limits[index], 1 << index
        # Only the first share of a device consumes its counters.
        consumes = () if shared & bit else limits.consumes
        if not wanted or any(amount > counters[counter] for counter, amount in consumes):
            continue
        for counter, amount in consumes:
            counters[counter] -= amount
        if not limits.shareable:
            exclusive, wanted = exclusive | bit, wanted - 1
            continue
        needs = list(zip(capacity_left[index], capacity_consumed(limits, requested) or (), strict=True))
        shares = min([wanted, *(left // need for left, need in needs if need)])
        capacity_left[index] = tuple([left - shares * need for left, need in needs])
        shared, wanted = shared | bit, wanted - shares
    consumed = tuple(
        (index, tuple(map(int.__sub__, layout.capacity_totals[index], capacity_left[index]))) for index in bits(shared)
    )
    return wanted, SectionUsage(layout, exclusive, shared, consumed, tuple(counters), overdrawn)


def view_after(view: PoolView, section: PoolSection, usage: SectionUsage) -> PoolView:
    """The pool as `leftovers` would see it if the section had this usage."""
    if usage is section.usage():
        return view
    counters = [
        each if (at := section.counters.get((each.counter_set, each.name))) is None else _left(each, usage, at)
        for each in view.counters
    ]
    return structs.replace(view, devices=tuple(_devices_after(view, section, usage)), counters=tuple(counters))


def _left(counter: CounterView, usage: SectionUsage, position: int) -> CounterView:
    return structs.replace(counter, left=usage.counters_left[position])


def _devices_after(view: PoolView, section: PoolSection, usage: SectionUsage) -> Iterator[DeviceView]:
    before, layout = section.usage(), usage.layout
    for each in view.devices:
        # What is left of a partition is read from the counters.
        index = None if each.device.consumes else section.index_of.get(each.device.name)
        if index is not None and usage.counters_consumed >> index & 1:
            amounts = zip(layout.limits[index].capacity, usage.capacity_left[index], strict=True)
            consumed = tuple([(name, capacity.value.nanos - left) for (name, capacity), left in amounts])
            each = structs.replace(each, holders=_COPY, consumed=consumed)
        elif index is not None and (before.free & ~usage.free) >> index & 1:
            each = structs.replace(each, holders=_COPY)
        yield each
