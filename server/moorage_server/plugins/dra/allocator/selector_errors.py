"""Decides whether Kubernetes would report an error for a selector that fails on some of a node's devices.

Kubernetes' allocator runs a selector on a device only when its depth-first search gets to that device, so the error
does not matter if a solution comes first. Moorage's own search skips hopeless branches and cannot tell. This module
therefore repeats Kubernetes' search without any pruning. If that takes too many steps, it reports no error.

In a SearchProblem, a unit is a device and an option is a subrequest.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from moorage_server.model.base import Value
from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.dra.search import MAX_DEVICES_PER_CLAIM, AdminAccess, Option, SearchProblem

_MAX_STEPS = 5000


class SelectorFailure(Value, frozen=True):
    """Where the search met the error, as indexes into the SearchProblem."""

    request: int
    option: int
    unit: int


class _PartialAllocation(Value, frozen=True):
    """One node of the search tree: the devices chosen so far, and where to continue."""

    counters: tuple[int, ...]
    """What is left of each shared counter."""
    owners: Mapping[int, frozenset[int]]
    """The claims that have chosen each unit."""
    capacity_left: Mapping[int, tuple[int, ...]]
    """For the units that have been chosen."""
    constraint_values: Mapping[int, frozenset[int]]
    """For each constraint, the values that are used up (distinctAttribute) or still common (matchAttribute)."""
    monitored: frozenset[tuple[int, int]] = frozenset()
    """Each (claim, unit) that was chosen with independent admin access. Those are not in `owners`."""
    request: int = 0
    """The request that is being allocated."""
    option: int | None = None
    """None until the request has its first device."""
    chosen: int = 0
    """How many devices the request has so far."""
    last_unit: int = -1
    """The request's latest device. Only later units are tried, so each combination comes up once."""
    claim_size: int = 0
    """How many devices the earlier requests of the same claim have."""


def first_selector_failure(
    problem: SearchProblem, failing: Sequence[Sequence[Sequence[int]]], budget: SearchBudget
) -> SelectorFailure | None:
    """The error that the search meets before any solution, if there is one.

    `failing[request][option]` lists the units on which that option's selectors fail. Units must be numbered in the
    order in which Kubernetes tries devices.
    """
    stack = [_next_steps(problem, failing, _PartialAllocation(problem.counters, {}, {}, {}))]
    for _ in range(_MAX_STEPS):
        budget.check()
        step = next(stack[-1], None)
        if isinstance(step, SelectorFailure):
            return step
        if step is None:
            stack.pop()
            if not stack:
                break
        elif step.request == len(problem.requests):
            break
        else:
            stack.append(_next_steps(problem, failing, step))
    return None


def _next_steps(
    problem: SearchProblem, failing: Sequence[Sequence[Sequence[int]]], state: _PartialAllocation
) -> Iterator[_PartialAllocation | SelectorFailure]:
    """Each way to choose one more device, in Kubernetes' order."""
    request = problem.requests[state.request]
    for number, option in enumerate(request.options):
        if state.option not in (None, number) or state.claim_size + option.count > MAX_DEVICES_PER_CLAIM:
            continue
        needs = dict(zip(option.candidates, option.needs or [()] * len(option.candidates), strict=True))
        for unit in sorted({*needs, *failing[state.request][number]}):
            owners = () if problem.devices[unit].shareable else state.owners.get(unit, ())
            # Admin access may take a device that another claim has chosen, but not one that its own claim has.
            in_use = request.claim in owners if option.admin else bool(owners)
            in_use |= (request.claim, unit) in state.monitored and not problem.devices[unit].shareable
            if unit <= state.last_unit or in_use:
                continue
            # `needs` has every candidate, so this is a unit on which a selector fails.
            if unit not in needs:
                yield SelectorFailure(state.request, number, unit)
            elif (taken := _take(problem, state, option, unit, needs[unit])) is not None:
                yield _advance(problem, replace(taken, option=number, chosen=state.chosen + 1, last_unit=unit), option)


def _take(
    problem: SearchProblem, state: _PartialAllocation, option: Option, index: int, needs: tuple[int, ...]
) -> _PartialAllocation | None:
    """Add one device. Returns None if that exceeds a capacity or a counter, or violates a constraint."""
    constraint_values = dict(state.constraint_values)
    for number in option.constraints:
        constraint = problem.constraints[number]
        values = constraint.values[index]
        if constraint.distinct:
            used = constraint_values.get(number, frozenset())
            if not values or values & used:
                return None
            constraint_values[number] = used | values
        else:
            common = constraint_values.get(number, values) & values
            if not common:
                return None
            constraint_values[number] = common
    claim, unit = problem.requests[state.request].claim, problem.devices[index]
    if option.admin is AdminAccess.INDEPENDENT:
        return replace(state, monitored=state.monitored | {(claim, index)}, constraint_values=constraint_values)
    capacity_left = tuple(map(int.__sub__, state.capacity_left.get(index, unit.capacity), needs))
    counters = list(state.counters)
    already_consumed = unit.shareable and index in state.owners
    if not already_consumed:
        for counter, amount in unit.consumes_counters:
            counters[counter] -= amount
    if any(left < 0 for left in (*capacity_left, *counters)):
        return None
    return replace(
        state,
        counters=tuple(counters),
        owners={**state.owners, index: state.owners.get(index, frozenset()) | {claim}},
        capacity_left={**state.capacity_left, index: capacity_left},
        constraint_values=constraint_values,
    )


def _advance(problem: SearchProblem, state: _PartialAllocation, option: Option) -> _PartialAllocation:
    """Move on to the next request if the current one has all its devices."""
    if state.chosen < option.count:
        return state
    done, *later = problem.requests[state.request : state.request + 2]
    # The count of devices starts again at 0 if the next request belongs to another claim.
    size = state.claim_size + option.count if later and later[0].claim == done.claim else 0
    return replace(state, request=state.request + 1, option=None, chosen=0, last_unit=-1, claim_size=size)
