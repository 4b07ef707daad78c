"""Chooses the devices for a demand (the claims to allocate together) on one node.

The outcome is the chosen devices, no fit, or an error of the kind that makes Kubernetes' allocator give up. It refers
to devices by position and never by name, so DeviceIndex can reuse it for every node that is in the same state. A
section is the part of one resource pool that the node can reach.

A subrequest is one way to meet a request: its `exactly` field, or an entry of `firstAvailable`. Its count is None for
allocation mode All. A unit is a device's number in the SearchProblem.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum, auto
from itertools import accumulate
from typing import Any

from moorage_server.model.base import Value
from moorage_server.model.search_budget import SearchBudget
from moorage_server.model.statistics import Statistics
from moorage_server.plugins.dra.allocator.build_problem import DeviceRef, NodeDevices, build_problem, device_union
from moorage_server.plugins.dra.allocator.demand import DeviceDemand, too_many
from moorage_server.plugins.dra.allocator.pools import PoolSection
from moorage_server.plugins.dra.allocator.projection import why_failed
from moorage_server.plugins.dra.allocator.selector_errors import first_selector_failure
from moorage_server.plugins.dra.allocator.usage import PoolHealth, bits
from moorage_server.plugins.dra.search import MAX_DEVICES_PER_CLAIM, solve

DeviceOrder = Callable[[DeviceRef], Any]
"""A sort key that says which devices to try first. Ties keep Kubernetes' order."""


class ChosenDevices(Value, frozen=True):
    ranks: tuple[int, ...]
    """For each request, which of its subrequests was chosen."""
    devices: tuple[tuple[DeviceRef, ...], ...]
    """For each request, the devices that it gets."""
    statistics: Statistics


class NoFit(Value, frozen=True):
    """No set of the node's devices meets the demand."""

    statistics: Statistics


class AbortReason(Enum):
    SELECTOR_FAILED = auto()
    """A device cannot be evaluated."""
    POOL_UNUSABLE = auto()
    """A request has allocation mode All, and a pool is incomplete or invalid."""
    TOO_MANY_DEVICES = auto()
    """A request has allocation mode All, and its claim would exceed the limit on devices."""
    CONSTRAINT_VIOLATED = auto()
    """A request has allocation mode All, and its devices violate a constraint."""


class SearchAborted(Value, frozen=True):
    """An outcome that Kubernetes reports as an error, as opposed to a node that does not fit."""

    reason: AbortReason
    subrequest: int
    """An index into `DeviceDemand.subrequests`."""
    device: DeviceRef = (0, 0)
    device_count: int = 0
    constraint: int = 0

    def describe(self, demand: DeviceDemand, sections: Sequence[PoolSection]) -> str:
        """The error message, with the names that the devices have in one particular node's sections."""
        subrequest = demand.subrequests[self.subrequest]
        section, index = self.device
        asks_for_all = f"request {subrequest.alternative.name} asks for all devices"
        match self.reason:
            case AbortReason.SELECTOR_FAILED:
                return why_failed(subrequest, sections[section], index)
            case AbortReason.POOL_UNUSABLE:
                return f"{asks_for_all}, but {sections[section].problem}"
            case AbortReason.TOO_MANY_DEVICES:
                return f"{asks_for_all}, so its claim {too_many(self.device_count)}"
            case AbortReason.CONSTRAINT_VIOLATED:
                device = sections[section].label(index)
                return f"{asks_for_all}, but device {device} breaks {constraint_name(demand, self.constraint)}"


Outcome = ChosenDevices | NoFit | SearchAborted


def constraint_name(demand: DeviceDemand, number: int) -> str:
    attribute, distinct = demand.constraints[number]
    return f"{'distinctAttribute' if distinct else 'matchAttribute'} {demand.attributes_read.by_constraints[attribute]}"


def packing_order(node_devices: NodeDevices) -> DeviceOrder:
    """Try the fullest devices first, which leaves empty ones for larger requests."""

    def key(ref: DeviceRef) -> tuple[float, float, int]:
        section, index = ref
        return node_devices.usages[section].packing_key(index)

    return key


def preferred_order(node_devices: NodeDevices, prefer: Sequence[int]) -> DeviceOrder:
    """Try the devices in `prefer` first. Its positions count through all of the node's sections in turn."""
    starts = [0, *accumulate(len(usage.layout.limits) for usage in node_devices.usages)]
    ranks = {position: rank for rank, position in enumerate(prefer)}

    def key(ref: DeviceRef) -> int:
        section, index = ref
        return ranks.get(starts[section] + index, len(prefer))

    return key


def choose(node_devices: NodeDevices, order: DeviceOrder | None, budget: SearchBudget) -> Outcome:
    """Find the first solution, trying devices in Kubernetes' order unless `order` is given.

    Whether the search aborts does not depend on `order`.
    """
    demand = node_devices.demand
    if len(demand.subrequests) == 1 and (outcome := _choose_without_search(node_devices, order)) is not None:
        return outcome
    if (aborted := check_all_mode(node_devices)) is not None:
        # From Kubernetes 1.38, an unusable pool rules out only its own nodes.
        return NoFit(Statistics()) if aborted.reason is AbortReason.POOL_UNUSABLE and demand.minor >= 38 else aborted
    candidates = [node_devices.candidates(subrequest) for subrequest in demand.subrequests]
    selectors_can_fail = any(device_filter.can_fail for device_filter in node_devices.filters)
    if selectors_can_fail and (aborted := _check_selector_errors(node_devices, candidates, budget)):
        return aborted
    refs = device_union(*candidates)
    ordered = candidates if order is None else [sorted(group, key=order) for group in candidates]
    result = solve(build_problem(node_devices, ordered, refs), budget)
    if result.choices is None:
        return _check_all_mode_constraints(node_devices, candidates) or NoFit(result.statistics)
    ranks = tuple([choice.option for choice in result.choices])
    picks = tuple([tuple([refs[unit] for unit in choice.devices]) for choice in result.choices])
    return ChosenDevices(ranks, picks, result.statistics)


def check_all_mode(node_devices: NodeDevices) -> SearchAborted | None:
    """Find the errors that requests with allocation mode All cause.

    Kubernetes lists the devices for such requests before it searches, so it reports these errors even if another
    subrequest would fit.
    """
    # Both are by claim: the fewest devices that it can get, and its last subrequest with mode All.
    sizes: Counter[int] = Counter()
    all_mode_subrequests: dict[int, int] = {}
    for request in node_devices.demand.requests:
        counts = []
        for subrequest in request.subrequests:
            if subrequest.alternative.count is not None:
                counts.append(subrequest.alternative.count)
                continue
            for section, matching, usage in node_devices.matching(subrequest):
                if usage.layout.health is not PoolHealth.USABLE:
                    return SearchAborted(AbortReason.POOL_UNUSABLE, subrequest.index, (section, 0))
                if matching.failed:
                    first_failed = next(bits(matching.failed))
                    return SearchAborted(AbortReason.SELECTOR_FAILED, subrequest.index, (section, first_failed))
            counts.append(len(node_devices.all_mode_devices(subrequest)))
            all_mode_subrequests[request.claim] = subrequest.index
        sizes[request.claim] += min(counts, default=0)
    for claim, subrequest_index in all_mode_subrequests.items():
        if sizes[claim] > MAX_DEVICES_PER_CLAIM:
            return SearchAborted(AbortReason.TOO_MANY_DEVICES, subrequest_index, device_count=sizes[claim])
    return None


def _choose_without_search(node_devices: NodeDevices, order: DeviceOrder | None) -> Outcome | None:
    """A shortcut for a demand with one subrequest: take the first usable devices.

    Returns None if that could be wrong, for example because constraints or shared counters link the devices.
    """
    subrequest, device_filter = node_devices.demand.subrequests[0], node_devices.filters[0]
    count = subrequest.alternative.count
    if not count or subrequest.constraints or subrequest.alternative.admin:
        return None
    refs: list[DeviceRef] = []
    for section, usage in enumerate(node_devices.usages):
        matching = device_filter[node_devices.projections[section]]
        mask = matching.tolerated & usage.available
        # Leave selector errors, and several devices that may compete for a counter, to the full search.
        if matching.failed or (count > 1 and mask & usage.layout.counter_consumers):
            return None
        if order is not None:
            refs += [(section, index) for index in bits(usage.with_capacity_for(mask, subrequest.capacity))]
            continue
        for index in bits(mask):
            if usage.with_capacity_for(1 << index, subrequest.capacity):
                refs.append((section, index))
                if len(refs) == count:
                    return ChosenDevices((0,), (tuple(refs),), Statistics(count))
    if order is None or len(refs) < count:
        return NoFit(Statistics(pruned=1))
    return ChosenDevices((0,), (tuple(sorted(refs, key=order)[:count]),), Statistics(count))


def _check_selector_errors(
    node_devices: NodeDevices, candidates: list[list[DeviceRef]], budget: SearchBudget
) -> SearchAborted | None:
    """Abort if Kubernetes' search would come to a device on which a selector fails before it found a solution."""
    demand = node_devices.demand
    failing = [node_devices.failing_devices(subrequest) for subrequest in demand.subrequests]
    if not any(failing):
        return None
    refs = device_union(*candidates, *failing)
    unit_of = {ref: number for number, ref in enumerate(refs)}
    failing_units = [[unit_of[ref] for ref in devices] for devices in failing]
    by_request = [[failing_units[sub.index] for sub in request.subrequests] for request in demand.requests]
    failure = first_selector_failure(build_problem(node_devices, candidates, refs), by_request, budget)
    if failure is None:
        return None
    subrequest = demand.requests[failure.request].subrequests[failure.option]
    return SearchAborted(AbortReason.SELECTOR_FAILED, subrequest.index, refs[failure.unit])


def _check_all_mode_constraints(node_devices: NodeDevices, candidates: list[list[DeviceRef]]) -> SearchAborted | None:
    """Kubernetes reports an error if the devices of a request with allocation mode All violate a constraint."""
    for subrequest in node_devices.demand.subrequests:
        if subrequest.alternative.count is not None:
            continue
        for constraint in subrequest.constraints:
            if (ref := node_devices.first_violation(constraint, candidates[subrequest.index])) is not None:
                return SearchAborted(AbortReason.CONSTRAINT_VIOLATED, subrequest.index, ref, constraint=constraint)
    return None
