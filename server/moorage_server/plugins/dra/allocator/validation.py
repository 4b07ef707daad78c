"""Checks devices that a caller chose itself."""

from __future__ import annotations

from collections.abc import Sequence

from moorage_server.model.budget import Budget
from moorage_server.model.claims import Allocation, DeviceResult
from moorage_server.plugins.dra.allocator.build_problem import DeviceRef, NodeDevices, build_problem, spots_in
from moorage_server.plugins.dra.allocator.choice import Chosen, constraint_name, fault_of_mode_all
from moorage_server.plugins.dra.allocator.demand import ResolvedRequest, SubRequest, too_many
from moorage_server.plugins.dra.allocator.pools import Section
from moorage_server.plugins.dra.allocator.projection import why_failed
from moorage_server.plugins.dra.allocator.results import write_allocations
from moorage_server.plugins.dra.allocator.stock import needs_of
from moorage_server.plugins.dra.search import MAX_DEVICES_PER_CLAIM, solve


class _Wrong(Exception):
    pass


def validate(
    scene: NodeDevices, sections: Sequence[Section], allocation: Allocation, node: str, seed: str, budget: Budget
) -> Allocation | str:
    """The allocation for a demand of one claim, completed as the allocator would have written it, or what is wrong."""
    demand = scene.demand
    picks: list[list[DeviceRef]] = [[] for _ in demand.subrequests]
    share_ids: dict[tuple[int, DeviceRef], str] = {}
    if len(allocation.results) > MAX_DEVICES_PER_CLAIM:
        return f"the allocation {too_many(len(allocation.results))}"
    if (fault := fault_of_mode_all(scene)) is not None:
        return fault.describe(demand, sections)
    try:
        for result in allocation.results:
            want, spot = _locate(scene, sections, result, node)
            if spot in picks[want.index]:
                raise _Wrong(f"request {result.request} names device {sections[spot[0]].label(spot[1])} twice")
            _check_device(scene, sections[spot[0]], want, spot)
            _check_result(scene, sections[spot[0]], want, spot, result, share_ids)
            picks[want.index].append(spot)
            share_ids[want.index, spot] = result.share_id
        ranks = tuple(_rank(scene, ask, picks) for ask in demand.requests)
        _check_constraints(scene, picks)
    except _Wrong as wrong:
        return str(wrong)
    solved = solve(build_problem(scene, picks, spots_in(*picks)), budget)
    if solved.choices is None:
        return "the devices cannot be had together: one is given twice, or they exceed a capacity or a shared counter"
    spots = tuple(tuple(picks[ask.subrequests[rank].index]) for ask, rank in zip(demand.requests, ranks, strict=True))
    return write_allocations(demand, Chosen(ranks, spots, solved.statistics), sections, node, seed, share_ids)[0]


def _locate(
    scene: NodeDevices, sections: Sequence[Section], result: DeviceResult, node: str
) -> tuple[SubRequest, DeviceRef]:
    want = next((want for want in scene.demand.subrequests if want.alternative.name == result.request), None)
    if want is None:
        names = ", ".join(want.alternative.name for want in scene.demand.subrequests)
        raise _Wrong(f"the claim has no request {result.request}; it has {names or 'none'}")
    for number, section in enumerate(sections):
        if (section.pool.driver, section.pool.name) == (result.driver, result.pool):
            if section.problem:
                raise _Wrong(section.problem)
            if result.device in section.index:
                return want, (number, section.index[result.device])
    raise _Wrong(f"node {node} reaches no device {result.driver}/{result.pool}/{result.device}")


def _check_device(scene: NodeDevices, section: Section, want: SubRequest, spot: DeviceRef) -> None:
    index, alternative = spot[1], want.alternative
    sifted, usage = scene.sieves[want.index][scene.inventories[spot[0]]], scene.usages[spot[0]]
    if sifted.failed >> index & 1:
        raise _Wrong(why_failed(want, section, index))
    holders = sorted({claim for claim, _ in section.pool.holders.get(section.devices[index].name, ())})
    tests = (
        (sifted.of_class, f"is not of class {alternative.device_class}"),
        (sifted.selected, "does not match the selectors"),
        (usage.frame.everything if alternative.admin else usage.free, f"is held by claim {', '.join(holders)}"),
        (sifted.tolerated, "has a taint that is not tolerated"),
        (usage.with_room(1 << index, want.capacity), "lacks the capacity"),
        (usage.affordable, "needs more of a shared counter than is left"),
    )
    for passing, flaw in tests:
        if not passing >> index & 1:
            raise _Wrong(f"request {alternative.name}: device {section.label(index)} {flaw}")


def _check_result(
    scene: NodeDevices,
    section: Section,
    want: SubRequest,
    spot: DeviceRef,
    result: DeviceResult,
    earlier: dict[tuple[int, DeviceRef], str],
) -> None:
    """What the caller filled in beyond the device must agree with what the claim is given."""
    form = scene.usages[spot[0]].frame.forms[spot[1]]
    about = f"request {result.request}: device {section.label(spot[1])}"
    if result.admin and not want.alternative.admin:
        raise _Wrong(f"{about} is given with admin access, which the request does not ask for")
    if not form.shareable and (result.share_id or result.consumed):
        raise _Wrong(f"{about} is given as a share, but does not allow multiple allocations")
    needs = zip([name for name, _ in form.capacity], needs_of(form, want.capacity) or (), strict=True)
    if result.consumed and dict(result.consumed) != dict(needs):
        raise _Wrong(f"{about} has a consumedCapacity that differs from what the request takes")
    used = {share_id for (_, other), share_id in earlier.items() if other == spot}
    used.update(held.share_id for _, held in section.pool.holders.get(result.device, ()))
    if result.share_id and result.share_id in used:
        raise _Wrong(f"{about} already has a share with the ID {result.share_id}")


def _rank(scene: NodeDevices, ask: ResolvedRequest, picks: list[list[DeviceRef]]) -> int:
    used = [rank for rank, want in enumerate(ask.subrequests) if picks[want.index]]
    if len(used) != 1:
        raise _Wrong(f"request {ask.name} is given {'devices for several alternatives' if used else 'no devices'}")
    want = ask.subrequests[used[0]]
    wanted, given = want.alternative.count or len(scene.members(want)), len(picks[want.index])
    if given != wanted:
        raise _Wrong(f"request {want.alternative.name} wants {wanted} of the devices here and is given {given}")
    return used[0]


def _check_constraints(scene: NodeDevices, picks: list[list[DeviceRef]]) -> None:
    demand = scene.demand
    for number in range(len(demand.constraints)):
        bound = [spot for want in demand.subrequests if number in want.constraints for spot in picks[want.index]]
        if scene.first_breach(number, bound) is not None:
            raise _Wrong(f"the devices do not meet {constraint_name(demand, number)}")
