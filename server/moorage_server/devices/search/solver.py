"""Depth-first search in Kubernetes' order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import combinations

from moorage_server.devices.search.problem import (
    MAX_DEVICES_PER_CLAIM,
    Choice,
    Problem,
    Request,
    Result,
    SearchTimedOut,
    Statistics,
)
from moorage_server.model.budget import Budget, OutOfTime


def solve(problem: Problem, budget: Budget) -> Result:
    """The first solution in Kubernetes' order. Raises SearchTimedOut when the budget is spent."""
    chosen: list[Choice] = []
    stack: list[Iterator[Choice]] = []
    steps = 0
    while len(chosen) < len(problem.requests):
        if len(stack) == len(chosen):
            stack.append(_choices(problem.requests[len(chosen)]))
        choice = next(stack[-1], None)
        if choice is None:
            stack.pop()
            if not chosen:
                return Result(None, Statistics(steps))
            chosen.pop()
            continue
        steps += 1
        try:
            budget.check()
        except OutOfTime:
            raise SearchTimedOut(Statistics(steps)) from None
        if _allowed(problem, [*chosen, choice]):
            chosen.append(choice)
    return Result(tuple(chosen), Statistics(steps))


def _choices(request: Request) -> Iterator[Choice]:
    for index, option in enumerate(request.options):
        if 0 < option.count <= MAX_DEVICES_PER_CLAIM:
            for units in combinations(option.candidates, option.count):
                yield Choice(index, units)


def _allowed(problem: Problem, chosen: list[Choice]) -> bool:
    holders: dict[int, set[int]] = {}
    sizes: Counter[int] = Counter()
    used: Counter[tuple[int, int]] = Counter()
    counters = list(problem.counters)
    seen: dict[int, frozenset[int]] = {}
    for request, choice in zip(problem.requests, chosen, strict=False):
        option = request.options[choice.option]
        sizes[request.claim] += option.count
        for index in choice.units:
            unit = problem.units[index]
            claims = holders.setdefault(index, set())
            if unit.shareable:
                for kind, need in enumerate(option.needs[option.candidates.index(index)] if option.needs else ()):
                    used[index, kind] += need
                    if used[index, kind] > unit.room[kind]:
                        return False
            elif request.claim in claims if option.admin else claims:
                return False
            for counter, amount in () if unit.shareable and claims else unit.draws:
                counters[counter] -= amount
                if counters[counter] < 0:
                    return False
            claims.add(request.claim)
            for number in option.constraints:
                constraint = problem.constraints[number]
                values = constraint.values[index]
                if constraint.distinct:
                    before = seen.get(number, frozenset())
                    if not values or values & before:
                        return False
                    seen[number] = before | values
                else:
                    seen[number] = seen.get(number, values) & values
                    if not seen[number]:
                        return False
    return max(sizes.values()) <= MAX_DEVICES_PER_CLAIM
