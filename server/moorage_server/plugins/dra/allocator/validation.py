"""Checks an allocation whose devices the caller chose, instead of leaving the choice to Moorage.

The devices must pass every test that the allocator would apply. Each is checked on its own first, which gives precise
messages. A search over only those devices then checks that they fit together. A section is the part of one resource
pool that the node can reach.

A demand is the set of claims to allocate together on one node. A subrequest is one way to meet a request: its `exactly`
field, or an entry of `firstAvailable`. A share is one allocation of a device that has allowMultipleAllocations.
"""

from __future__ import annotations

from collections.abc import Sequence

from moorage_server.model.claims import Allocation, DeviceResult
from moorage_server.model.search_budget import SearchBudget
from moorage_server.model.slices import OPTIONAL_NODE_OPERATIONS
from moorage_server.plugins.dra.allocator.build_problem import (
    DeviceRef,
    NodeDevices,
    build_problem,
    device_union,
    with_capacity,
    within_counters,
)
from moorage_server.plugins.dra.allocator.choice import ChosenDevices, check_all_mode, constraint_name
from moorage_server.plugins.dra.allocator.demand import ResolvedRequest, SubRequest, too_many
from moorage_server.plugins.dra.allocator.pools import PoolSection
from moorage_server.plugins.dra.allocator.projection import why_failed
from moorage_server.plugins.dra.allocator.results import write_allocations
from moorage_server.plugins.dra.allocator.usage import capacity_consumed
from moorage_server.plugins.dra.search import MAX_DEVICES_PER_CLAIM, AdminAccess, solve


class _InvalidChoice(Exception):
    """Carries the message that `validate` returns."""


def validate(
    node_devices: NodeDevices,
    sections: Sequence[PoolSection],
    allocation: Allocation,
    node: str,
    seed: str,
    budget: SearchBudget,
) -> Allocation | str:
    """Returns the allocation as the allocator would have written it, or a message that says what is wrong.

    The demand in `node_devices` must have exactly one claim.
    """
    demand = node_devices.demand
    # For each subrequest, the devices that the caller gave it.
    picks: list[list[DeviceRef]] = [[] for _ in demand.subrequests]
    share_ids: dict[tuple[int, DeviceRef], str] = {}
    if len(allocation.results) > MAX_DEVICES_PER_CLAIM:
        return f"the allocation {too_many(len(allocation.results))}"
    if (aborted := check_all_mode(node_devices)) is not None:
        return aborted.describe(demand, sections)
    try:
        for result in allocation.results:
            subrequest, ref = _locate(node_devices, sections, result, node)
            section_index, index = ref
            section = sections[section_index]
            if ref in picks[subrequest.index]:
                raise _InvalidChoice(f"request {result.request} names device {section.label(index)} twice")
            _check_device(node_devices, section, subrequest, ref)
            _check_result(section, index, subrequest, result)
            ids_given = {share_id for (_, other), share_id in share_ids.items() if other == ref}
            _check_share_id(section, index, result, ids_given)
            picks[subrequest.index].append(ref)
            share_ids[subrequest.index, ref] = result.share_id
        ranks = tuple(_chosen_subrequest(node_devices, request, picks) for request in demand.requests)
        _check_constraints(node_devices, picks)
    except _InvalidChoice as error:
        return str(error)
    solved = solve(build_problem(node_devices, picks, device_union(*picks)), budget)
    if solved.choices is None:
        return "the devices cannot be had together: one is given twice, or they exceed a capacity or a shared counter"
    subrequests = [request.subrequests[rank] for request, rank in zip(demand.requests, ranks, strict=True)]
    chosen = ChosenDevices(ranks, tuple(tuple(picks[sub.index]) for sub in subrequests), solved.statistics)
    (completed,) = write_allocations(demand, chosen, sections, node, seed, share_ids)
    return completed


def _locate(
    node_devices: NodeDevices, sections: Sequence[PoolSection], result: DeviceResult, node: str
) -> tuple[SubRequest, DeviceRef]:
    """Find the subrequest and the device that a result names."""
    subrequest = next(
        (subrequest for subrequest in node_devices.demand.subrequests if subrequest.alternative.name == result.request),
        None,
    )
    if subrequest is None:
        names = ", ".join(subrequest.alternative.name for subrequest in node_devices.demand.subrequests)
        raise _InvalidChoice(f"the claim has no request {result.request}; it has {names or 'none'}")
    for number, section in enumerate(sections):
        if (section.pool.driver, section.pool.name) == (result.driver, result.pool):
            if section.problem:
                raise _InvalidChoice(section.problem)
            if result.device in section.index_of:
                return subrequest, (number, section.index_of[result.device])
    raise _InvalidChoice(f"node {node} reaches no device {result.driver}/{result.pool}/{result.device}")


def _check_device(node_devices: NodeDevices, section: PoolSection, subrequest: SubRequest, ref: DeviceRef) -> None:
    """Check that the subrequest could take this device if it took no other."""
    section_index, index = ref
    alternative = subrequest.alternative
    matching = node_devices.filters[subrequest.index][node_devices.projections[section_index]]
    usage = node_devices.usages[section_index]
    if matching.failed >> index & 1:
        raise _InvalidChoice(why_failed(subrequest, section, index))
    holders = sorted({claim for claim, _ in section.pool.holders.get(section.devices[index].name, ())})
    # Each test is a bitmask of the devices that pass it, and the message for a device that does not.
    tests = (
        (matching.of_class, f"is not of class {alternative.device_class}"),
        (matching.selected, "does not match the selectors"),
        (usage.layout.all_devices if alternative.admin else usage.free, f"is held by claim {', '.join(holders)}"),
        (matching.tolerated, "has a taint that is not tolerated"),
        (with_capacity(usage, 1 << index, subrequest), "lacks the capacity"),
        (~usage.layout.lacking_node_feature, f"needs the node to declare the feature {OPTIONAL_NODE_OPERATIONS}"),
        (within_counters(usage, subrequest), "needs more of a shared counter than is left"),
    )
    for passing, problem in tests:
        if not passing >> index & 1:
            raise _InvalidChoice(f"request {alternative.name}: device {section.label(index)} {problem}")


def _check_result(section: PoolSection, index: int, subrequest: SubRequest, result: DeviceResult) -> None:
    """Check that the result's optional fields agree with the request and the device."""
    limits = section.layout.limits[index]
    about = f"request {result.request}: device {section.label(index)}"
    if result.admin and not subrequest.alternative.admin:
        raise _InvalidChoice(f"{about} is given with admin access, which the request does not ask for")
    if not limits.shareable and (result.share_id or result.consumed):
        raise _InvalidChoice(f"{about} is given as a share, but does not allow multiple allocations")
    if subrequest.admin is AdminAccess.INDEPENDENT:
        if result.share_id or result.consumed:
            raise _InvalidChoice(f"{about} is given as a share, but admin access takes none")
        return
    names = [limits.rules.key(name) for name, _ in limits.capacity]
    needs = dict(zip(names, capacity_consumed(limits, subrequest.capacity) or (), strict=True))
    if result.consumed and {limits.rules.key(name): amount for name, amount in result.consumed} != needs:
        raise _InvalidChoice(f"{about} has a consumedCapacity that differs from what the request takes")


def _check_share_id(section: PoolSection, index: int, result: DeviceResult, ids_given: set[str]) -> None:
    """A share ID must differ from those of other claims, and from those of this allocation's earlier results."""
    ids_held = {held.share_id for _, held in section.pool.holders.get(result.device, ())}
    if result.share_id and result.share_id in ids_given | ids_held:
        about = f"request {result.request}: device {section.label(index)}"
        raise _InvalidChoice(f"{about} already has a share with the ID {result.share_id}")


def _chosen_subrequest(node_devices: NodeDevices, request: ResolvedRequest, picks: list[list[DeviceRef]]) -> int:
    """Which of the request's subrequests was given devices. It must be exactly one, with the right count."""
    used = [rank for rank, subrequest in enumerate(request.subrequests) if picks[subrequest.index]]
    if len(used) != 1:
        raise _InvalidChoice(
            f"request {request.name} is given {'devices for several alternatives' if used else 'no devices'}"
        )
    subrequest = request.subrequests[used[0]]
    wanted, given = (
        subrequest.alternative.count or len(node_devices.all_mode_devices(subrequest)),
        len(picks[subrequest.index]),
    )
    if given != wanted:
        raise _InvalidChoice(
            f"request {subrequest.alternative.name} wants {wanted} of the devices here and is given {given}"
        )
    return used[0]


def _check_constraints(node_devices: NodeDevices, picks: list[list[DeviceRef]]) -> None:
    demand = node_devices.demand
    for number in range(len(demand.constraints)):
        constrained = [
            ref
            for subrequest in demand.subrequests
            if number in subrequest.constraints
            for ref in picks[subrequest.index]
        ]
        if node_devices.first_violation(number, constrained) is not None:
            raise _InvalidChoice(f"the devices do not meet {constraint_name(demand, number)}")
