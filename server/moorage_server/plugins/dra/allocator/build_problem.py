"""Works out which of a node's devices each request could use, and turns that into a Problem for the search.

A demand is the set of claims to allocate together. A section is the part of one resource pool that the node can reach.
The search knows nothing of Kubernetes: its devices (units), counters and attribute values are plain numbers.

A subrequest is one way to meet a request: its `exactly` field, or an entry of `firstAvailable`. Within a section, a set
of devices is a bitmask of their positions. A section's usage says what claims have left of it. Its projection is what
selectors and constraints can see of its devices, and a filter maps that to the devices that match one subrequest.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from moorage_server.plugins.dra.allocator.demand import DeviceDemand, SubRequest
from moorage_server.plugins.dra.allocator.projection import DeviceFilter, MatchingDevices, SectionProjection
from moorage_server.plugins.dra.allocator.usage import SectionUsage, bits, capacity_consumed
from moorage_server.plugins.dra.search import (
    AdminAccess,
    Constraint,
    Option,
    SearchDevice,
    SearchProblem,
    SearchRequest,
)

DeviceRef = tuple[int, int]
"""A device on a node, as (position of its section on the node, position of the device in that section)."""


@dataclass(slots=True, eq=False)
class NodeDevices:
    """One node's devices as a demand sees them. It has no device names, so equivalent nodes give the same answers."""

    demand: DeviceDemand
    filters: tuple[DeviceFilter, ...]
    """One for each subrequest of the demand."""
    projections: tuple[SectionProjection, ...]
    """One for each section, in the order in which Kubernetes tries pools."""
    usages: tuple[SectionUsage, ...]
    """One for each section, in the same order."""

    def matching(self, subrequest: SubRequest) -> Iterator[tuple[int, MatchingDevices, SectionUsage]]:
        """For each section: its position, the devices that match the subrequest, and what is in use."""
        device_filter = self.filters[subrequest.index]
        for section, projection in enumerate(self.projections):
            yield section, device_filter[projection], self.usages[section]

    def usable(self, subrequest: SubRequest) -> list[DeviceRef]:
        """The devices that the subrequest could take, considering each device on its own."""
        refs = []
        for section, matching, usage in self.matching(subrequest):
            # Admin access may use a device that another claim holds.
            available = within_counters(usage, subrequest) if subrequest.admin else usage.available
            if mask := matching.tolerated & available:
                refs += [(section, index) for index in bits(with_capacity(usage, mask, subrequest))]
        return refs

    def all_mode_devices(self, subrequest: SubRequest) -> list[DeviceRef]:
        """The devices that allocation mode All asks for.

        Those that are too small are left out. Up to Kubernetes 1.36, so are those that have too little capacity left.
        """
        refs = []
        for section, matching, usage in self.matching(subrequest):
            if self.demand.minor <= 36 or subrequest.admin is AdminAccess.INDEPENDENT:
                refs += [(section, index) for index in bits(with_capacity(usage, matching.selected, subrequest))]
            else:
                could_serve = usage.layout.could_serve
                refs += [
                    (section, index) for index in bits(matching.selected) if could_serve(index, subrequest.capacity)
                ]
        return refs

    def candidates(self, subrequest: SubRequest) -> list[DeviceRef]:
        """The devices to search among. In allocation mode All, there are none unless every one is usable."""
        usable = self.usable(subrequest)
        if subrequest.alternative.count is None and usable != self.all_mode_devices(subrequest):
            return []
        return usable

    def failing_devices(self, subrequest: SubRequest) -> list[DeviceRef]:
        """The devices on which a selector gives an error, and that Kubernetes' search would not skip as in use."""
        includes_held = subrequest.alternative.admin or subrequest.alternative.count is None
        return [
            (section, index)
            for section, matching, usage in self.matching(subrequest)
            for index in bits(matching.failed if includes_held else matching.failed & usage.free)
        ]

    def values(self, constraint: int, ref: DeviceRef) -> frozenset[int]:
        """Ids for a device's values of the attribute that a constraint compares. Empty if it lacks the attribute."""
        section, index = ref
        return self.projections[section].values[self.demand.constraints[constraint].attribute][index]

    def first_violation(self, constraint: int, refs: Sequence[DeviceRef]) -> DeviceRef | None:
        """The first of these devices that violates the constraint when it is added to those before it."""
        distinct = self.demand.constraints[constraint].distinct
        seen: frozenset[int] | None = None
        for ref in refs:
            values = self.values(constraint, ref)
            if not values:
                return ref
            if seen is None:
                seen = values
            elif distinct:
                if seen & values:
                    return ref
                seen |= values
            else:
                seen &= values
                if not seen:
                    return ref
        return None


def with_capacity(usage: SectionUsage, mask: int, subrequest: SubRequest) -> int:
    """The devices in `mask` that have the capacity for a subrequest."""
    if subrequest.admin is not AdminAccess.INDEPENDENT:
        return usage.with_capacity_for(mask, subrequest.capacity)
    devices = ((index, usage.layout.limits[index]) for index in bits(mask))
    return sum(1 << index for index, each in devices if each.rules.within_totals(each.capacity, subrequest.capacity))


def within_counters(usage: SectionUsage, subrequest: SubRequest) -> int:
    """The devices that the shared counters let a subrequest take."""
    if subrequest.admin is AdminAccess.INDEPENDENT:
        return usage.layout.all_devices & ~usage.layout.disabled
    return usage.within_counters


def build_problem(
    node_devices: NodeDevices, candidates: Sequence[Sequence[DeviceRef]], refs: list[DeviceRef]
) -> SearchProblem:
    """The search problem in which each subrequest has the given candidates, most preferred first.

    `refs` must include every candidate. Unit number i of the problem is the device `refs[i]`.
    """
    demand = node_devices.demand
    units, counters = _units_and_counters(node_devices, refs)
    unit_of = {ref: number for number, ref in enumerate(refs)}
    requests = []
    for request in demand.requests:
        options = [_option(node_devices, sub, candidates[sub.index], unit_of) for sub in request.subrequests]
        requests.append(SearchRequest(request.claim, tuple(options)))
    constraints = []
    for attribute, distinct in demand.constraints:
        values = [node_devices.projections[section].values[attribute][index] for section, index in refs]
        constraints.append(Constraint(distinct, tuple(values)))
    return SearchProblem(units, tuple(requests), counters, tuple(constraints))


def device_union(*groups: Sequence[DeviceRef]) -> list[DeviceRef]:
    """The devices that are in any of the lists, in Kubernetes' order."""
    return sorted({ref for group in groups for ref in group})


def _units_and_counters(
    node_devices: NodeDevices, refs: list[DeviceRef]
) -> tuple[tuple[SearchDevice, ...], tuple[int, ...]]:
    """Each section numbers its own counters from 0, so they are joined into one list with an offset per section."""
    counters: list[int] = []
    offsets: dict[int, int] = {}
    units = []
    for section, index in refs:
        usage = node_devices.usages[section]
        limits = usage.layout.limits[index]
        # A device that already has a share does not consume its counters again.
        already_consumed = usage.counters_consumed >> index & 1
        consumes = () if already_consumed else limits.consumes
        if consumes:
            if section not in offsets:
                offsets[section] = len(counters)
                counters += [max(left, 0) for left in usage.counters_left]
            consumes = tuple([(counter + offsets[section], amount) for counter, amount in consumes])
        units.append(SearchDevice(limits.shareable, usage.capacity_left[index] if limits.shareable else (), consumes))
    return tuple(units), tuple(counters)


def _option(
    node_devices: NodeDevices, subrequest: SubRequest, candidates: Sequence[DeviceRef], unit_of: dict[DeviceRef, int]
) -> Option:
    alternative = subrequest.alternative
    limits = [node_devices.usages[section].layout.limits[index] for section, index in candidates]
    needs: tuple[tuple[int, ...], ...] = ()
    if any(device.shareable for device in limits):
        needs = tuple(
            [(capacity_consumed(device, subrequest.capacity) or ()) if device.shareable else () for device in limits]
        )
    # A count of None means allocation mode All.
    count = len(candidates) if alternative.count is None else alternative.count
    units = tuple([unit_of[ref] for ref in candidates])
    return Option(count, units, needs, subrequest.constraints, subrequest.admin)
