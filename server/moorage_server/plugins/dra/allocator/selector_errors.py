"""Whether Kubernetes would meet a failing selector.

Its allocator runs a selector on a device only when its search gets there, so a device that a selector fails on is
harmless as long as a solution comes first. This follows that search, without pruning, for a limited number of steps.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from moorage_server.model.base import Value
from moorage_server.model.budget import Budget
from moorage_server.plugins.dra.search import MAX_DEVICES_PER_CLAIM, Option, Problem

MOST_STEPS = 5000


class SelectorFailure(Value, frozen=True):
    request: int
    option: int
    unit: int


class _Partial(Value, frozen=True):
    counters: tuple[int, ...]
    owners: Mapping[int, frozenset[int]]
    """The claims that have chosen each unit."""
    rooms: Mapping[int, tuple[int, ...]]
    seen: Mapping[int, frozenset[int]]
    """For each constraint, the values that are used up (distinct) or still common (match)."""
    request: int = 0
    option: int | None = None
    """None until the request has its first device."""
    chosen: int = 0
    after: int = -1
    claim_size: int = 0


def first_trap(problem: Problem, traps: Sequence[Sequence[Sequence[int]]], budget: Budget) -> SelectorFailure | None:
    """`traps` lists the failing units of each request's options. Units must be numbered in Kubernetes' order."""
    stack = [_moves(problem, traps, _Partial(problem.counters, {}, {}, {}))]
    for _ in range(MOST_STEPS):
        budget.check()
        move = next(stack[-1], None)
        if isinstance(move, SelectorFailure):
            return move
        if move is None:
            stack.pop()
            if not stack:
                break
        elif move.request == len(problem.requests):
            break
        else:
            stack.append(_moves(problem, traps, move))
    return None


def _moves(
    problem: Problem, traps: Sequence[Sequence[Sequence[int]]], state: _Partial
) -> Iterator[_Partial | SelectorFailure]:
    request = problem.requests[state.request]
    for number, option in enumerate(request.options):
        if state.option not in (None, number) or state.claim_size + option.count > MAX_DEVICES_PER_CLAIM:
            continue
        needs = dict(zip(option.candidates, option.needs or [()] * len(option.candidates), strict=True))
        for unit in sorted({*needs, *traps[state.request][number]}):
            owners = () if problem.units[unit].shareable else state.owners.get(unit, ())
            if unit <= state.after or (request.claim in owners if option.admin else owners):
                continue
            if unit not in needs:
                yield SelectorFailure(state.request, number, unit)
            elif (taken := _take(problem, state, option, unit, needs[unit])) is not None:
                yield _advance(problem, replace(taken, option=number, chosen=state.chosen + 1, after=unit), option)


def _take(problem: Problem, state: _Partial, option: Option, index: int, needs: tuple[int, ...]) -> _Partial | None:
    unit = problem.units[index]
    room = tuple(map(int.__sub__, state.rooms.get(index, unit.room), needs))
    counters = list(state.counters)
    for counter, amount in () if unit.shareable and index in state.owners else unit.draws:
        counters[counter] -= amount
    if min((0, *room, *counters)) < 0:
        return None
    seen = dict(state.seen)
    for number in option.constraints:
        constraint = problem.constraints[number]
        values = constraint.values[index]
        if not constraint.distinct:
            values = seen[number] = seen.get(number, values) & values
        elif values.isdisjoint(used := seen.get(number, frozenset())):
            seen[number] = used | values
        else:
            return None
        if not values:
            return None
    owners = {**state.owners, index: state.owners.get(index, frozenset()) | {problem.requests[state.request].claim}}
    return replace(state, counters=tuple(counters), owners=owners, rooms={**state.rooms, index: room}, seen=seen)


def _advance(problem: Problem, state: _Partial, option: Option) -> _Partial:
    if state.chosen < option.count:
        return state
    done, *later = problem.requests[state.request : state.request + 2]
    size = state.claim_size + option.count if later and later[0].claim == done.claim else 0
    return replace(state, request=state.request + 1, option=None, chosen=0, after=-1, claim_size=size)
