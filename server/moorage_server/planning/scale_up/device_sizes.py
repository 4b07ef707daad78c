"""Expresses DRA device requests as sizes for scale-up's bin packing model, for one empty node.

A `DeviceDemand` is all the device requests of a pod. Its size is the least that it can use, whichever devices and
`firstAvailable` subrequests it gets, so the model never rules out pods that would fit. Sizes are fractions of what the
node has, in two kinds of dimension: a set of devices to which some requests are limited, and a shared counter.

A *dimension* is something that pods use up. A *shareable* device allows multiple allocations, and a *share* is the
fraction of it that one pod takes. A *section* is the devices of one pool that the node can reach.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from moorage_server.plugins.dra.allocator.build_problem import DeviceRef, NodeDevices
from moorage_server.plugins.dra.allocator.demand import DeviceDemand, ResolvedRequest, SubRequest
from moorage_server.plugins.dra.allocator.usage import DeviceLimits, capacity_consumed

_MAX_DIMENSIONS = 8
"""Of each of the two kinds. Leaving dimensions out only makes the model more optimistic."""
_MAX_SHARED_DEVICES = 32
"""On a node with more shareable devices than this, the model does not track them one by one."""
_WHOLE_DEVICE = ""
"""The name of the only capacity when no shareable device on the node has a real one."""


@dataclass(slots=True)
class DeviceSizes:
    """The sizes of some demands on one node."""

    need: dict[DeviceDemand, list[float]]
    """The fraction of each dimension that a demand uses."""
    shares: dict[DeviceDemand, tuple[int, float]]
    """For a demand that is a single request for shareable devices: how many devices, and what fraction of each."""
    shared_devices: int
    """How many devices the demands in `shares` can use."""
    shares_add_up: bool
    """Whether those devices have a single capacity, so that one fraction describes a share exactly."""


@dataclass(slots=True)
class _MinimumUse:
    """The least that one request uses, whichever subrequest and devices it gets."""

    candidates: frozenset[DeviceRef]
    """The devices that it could get."""
    capacities: dict[str, float]
    """By capacity name, measured in devices: half of the memory of each of three devices is 1.5."""
    counters: dict[Hashable, float]
    """By shared counter, as a fraction of what is left of it."""


def device_sizes(demands: Mapping[DeviceDemand, NodeDevices]) -> DeviceSizes:
    """`demands` gives the same node's devices as each demand sees them. Each demand must fit the node on its own."""
    limits = _limits_by_device(next(iter(demands.values()))) if demands else {}
    shareable = [device for device in set(limits.values()) if device.shareable]
    capacity_names = sorted({name for device in shareable for name, _ in device.capacity}) or [_WHOLE_DEVICE]
    uses = {
        demand: [_minimum_use(devices, request, limits, capacity_names) for request in demand.requests]
        for demand, devices in demands.items()
    }
    need = _need_by_dimension(uses, capacity_names)

    shares: dict[DeviceDemand, tuple[int, float]] = {}
    shared_devices: set[DeviceRef] = set()
    for demand in demands:
        if len(demand.subrequests) != 1:
            continue
        count, use = demand.subrequests[0].alternative.count, uses[demand][0]
        if count and use.candidates and all(limits[device].shareable for device in use.candidates):
            shares[demand] = count, max(use.capacities.values()) / count
            shared_devices |= use.candidates
    if len(shared_devices) > _MAX_SHARED_DEVICES:
        return DeviceSizes(need, shares={}, shared_devices=0, shares_add_up=True)
    return DeviceSizes(need, shares, len(shared_devices), shares_add_up=len(capacity_names) == 1 or not shares)


def _limits_by_device(devices: NodeDevices) -> dict[DeviceRef, DeviceLimits]:
    """Each device's capacities and counter consumption, which are the same for every demand."""
    return {
        (section, index): limits
        for section, usage in enumerate(devices.usages)
        for index, limits in enumerate(usage.layout.limits)
    }


def _need_by_dimension(
    uses: Mapping[DeviceDemand, Sequence[_MinimumUse]], capacity_names: list[str]
) -> dict[DeviceDemand, list[float]]:
    all_uses = [use for own in uses.values() for use in own if use.candidates]
    # The requests that can only use a certain set of devices must all fit into that set.
    common_sets = [devices for devices, _ in Counter(use.candidates for use in all_uses).most_common(_MAX_DIMENSIONS)]
    device_sets = dict.fromkeys([frozenset().union(*common_sets), *common_sets])
    capacities = [(devices, name) for devices in device_sets if devices for name in capacity_names]
    counters = list(dict.fromkeys(counter for use in all_uses for counter in use.counters))
    need: dict[DeviceDemand, list[float]] = {demand: [] for demand in uses}
    for demand, own in uses.items():
        for devices, name in capacities[:_MAX_DIMENSIONS]:
            need[demand].append(sum(use.capacities[name] for use in own if use.candidates <= devices) / len(devices))
        for counter in counters[:_MAX_DIMENSIONS]:
            need[demand].append(sum(use.counters.get(counter, 0) for use in own))
    return need


def _minimum_use(
    devices: NodeDevices, request: ResolvedRequest, limits: Mapping[DeviceRef, DeviceLimits], capacity_names: list[str]
) -> _MinimumUse:
    all_candidates: set[DeviceRef] = set()
    # Each list has one entry for every pair of a subrequest and a kind of device that it could get.
    capacity_options: list[dict[str, float]] = []
    counter_options: list[dict[Hashable, float]] = []
    for subrequest in request.subrequests:
        if subrequest.alternative.admin:
            # Admin access uses nothing up.
            return _MinimumUse(frozenset(), dict.fromkeys(capacity_names, 0), {})
        candidates = devices.candidates(subrequest)
        all_candidates.update(candidates)
        kinds = {(section, limits[section, index]) for section, index in candidates}
        count = subrequest.alternative.count
        if not count:  # The allocation mode is All.
            count = 1 if any(device.shareable for _, device in kinds) else len(candidates)
        for section, device in kinds:
            capacity_options.append(_capacity_use(device, subrequest, count, capacity_names))
            counter_options.append(_counter_use(devices, section, device, count))
    capacities = {name: min((option[name] for option in capacity_options), default=0) for name in capacity_names}
    counters = {}
    for counter in sorted({counter for option in counter_options for counter in option}, key=str):
        if fraction := min(option.get(counter, 0) for option in counter_options):
            counters[counter] = fraction
    return _MinimumUse(frozenset(all_candidates), capacities, counters)


def _capacity_use(
    device: DeviceLimits, subrequest: SubRequest, count: int, capacity_names: list[str]
) -> dict[str, float]:
    """What `count` devices of one kind give the subrequest of each capacity, measured in devices."""
    if not device.shareable:
        return dict.fromkeys(capacity_names, count)
    use = dict.fromkeys(capacity_names, 0.0)
    amounts = capacity_consumed(device, subrequest.capacity) or ()
    for (name, _), amount, total in zip(device.capacity, amounts, device.capacity_totals, strict=True):
        if total > 0:
            use[name] = count * amount / total
    return use


def _counter_use(devices: NodeDevices, section: int, device: DeviceLimits, count: int) -> dict[Hashable, float]:
    """The fraction of each shared counter that `count` devices of one kind consume.

    A pool usually has one counter set for each physical device, and any of them may serve. So the sets are added up by
    position: the first counters of all sets count as one counter, the second counters as another, and so on.
    """
    if device.shareable or not device.consumes:
        return {}
    usage = devices.usages[section]
    counters_in_set: Counter[int] = Counter()
    positions: list[int] = []
    totals: Counter[int] = Counter()
    for (counter_set, _), left in zip(usage.layout.counters, usage.counters_left, strict=True):
        position = counters_in_set[counter_set]
        counters_in_set[counter_set] += 1
        positions.append(position)
        totals[position] += max(left, 0)
    consumed: Counter[int] = Counter()
    for counter, amount in device.consumes:
        consumed[positions[counter]] += count * amount
    return {(section, position): amount / totals[position] for position, amount in consumed.items() if totals[position]}
