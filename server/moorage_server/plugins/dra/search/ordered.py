"""Fixes options and units one by one in Kubernetes' order, each the first with which the rest can still be met."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from moorage_server.plugins.dra.search.layout import Demand, Job, Layout, bits, union
from moorage_server.plugins.dra.search.meter import Meter
from moorage_server.plugins.dra.search.oracle import Oracle, Witness
from moorage_server.plugins.dra.search.problem import MAX_DEVICES_PER_CLAIM, Choice, Problem
from moorage_server.plugins.dra.search.state import State

MIN_TO_MEND = 8
"""With fewer requests left, solving them all again costs no more than mending."""

Solution = dict[int, tuple[int, int]]
"""For each request not yet met, an option and the units that it still takes."""


class _Point(NamedTuple):
    """A place in Kubernetes' search. The next move is an option if there is no demand, and otherwise a unit."""

    state: State
    request: int
    demand: Demand | None
    choices: tuple[Choice, ...]


def first_solution(problem: Problem, meter: Meter) -> tuple[Choice, ...] | None:
    return _Walk(problem, Layout(problem, meter)).run()


def _gather(witness: Witness) -> Solution:
    solution: Solution = {}
    for request, option, units in witness:
        solution[request] = option, units | solution.get(request, (0, 0))[1]
    return solution


class _Walk:
    def __init__(self, problem: Problem, layout: Layout) -> None:
        self.requests = problem.requests
        self.layout = layout
        self.oracle = Oracle(layout)
        self.jobs = [layout.essential(job) for job in layout.jobs]
        self.spoken_for: dict[tuple[int, int], int] = defaultdict(int)
        """(units passed over, needs): the units taken instead.

        A later demand that accepts one of those cannot have the units passed over either, or the two could trade.
        """

    def run(self) -> tuple[Choice, ...] | None:
        point = _Point(State(self.layout), 0, None, ())
        solution = self._complete(point)
        if solution is None:
            return None
        stride = 2
        while point.request < len(self.requests):
            first = next(self._moves(point))
            if first == self._move_of(point, solution):
                point = self._advance(point, first)
            elif stride == 1 and (mended := self._mend(point, solution, first)) is not None:
                solution, stride = mended, 2
            elif stride == 1:
                solution = self._earliest(point, solution)
                move = self._move_of(point, solution)
                point, stride = self._advance(self._pass_over(point, move), move), 2 if move == first else 1
            else:
                # First fit is right for long stretches, and one question can confirm a whole stretch.
                ahead = self._first_fit(point, stride)
                if ahead is not None and (found := self._complete(ahead)) is not None:
                    point, solution, stride = ahead, found, stride * 2
                else:
                    stride //= 2
        return point.choices

    def _first_fit(self, point: _Point, moves: int) -> _Point | None:
        for _ in range(moves):
            if point.request == len(self.requests):
                break
            move = next(self._moves(point), None)
            if move is None:
                return None
            point = self._advance(point, move)
        return point

    def _earliest(self, point: _Point, solution: Solution) -> Solution:
        """A solution with the earliest possible next move. Ask of all earlier moves, of the first, then by halves."""
        earlier = list(takewhile(self._move_of(point, solution).__ne__, self._moves(point)))
        sizes = iter([len(earlier), 1])
        while earlier:
            group = earlier[: next(sizes, (len(earlier) + 1) // 2)]
            if point.demand and point.demand.count > 1 and any(self.layout.shareable >> unit & 1 for unit in group):
                group = group[:1]  # Split in two, the demand could take two shares of one unit.
            found = self._complete_with(point, group)
            if found is None:
                del earlier[: len(group)]
            else:
                solution = found
                del earlier[earlier.index(self._move_of(point, solution)) :]
        return solution

    def _mend(self, point: _Point, solution: Solution, move: int) -> Solution | None:
        """A solution that takes the unit, and changes only the requests that are in its way. None proves nothing."""
        layout, demand = self.layout, point.demand
        if demand is None or len(self.jobs) - point.request < MIN_TO_MEND:
            return None
        near = layout.reach(1 << move)
        for number in demand.matches:
            near |= layout.attributes[number].cover(layout.attributes[number].values[move])
        later = [(self._option(r, solution[r][0]), solution[r][1]) for r in range(point.request + 1, len(self.jobs))]
        moved = {demand.claim, *(other.claim for other, units in later if units & near)}
        state, jobs, kept = point.state.copy(), [], {}
        for other, units in later:
            if units & near or (other.claim in moved and (other.matches or other.distincts)):
                jobs.append(self.jobs[other.request])
                continue
            layout.meter.check()
            kept[other.request] = other.option, units
            for unit in bits(units):
                state.take(other, unit)
        if len(jobs) > len(kept) or not state.allowed(demand, 1 << move):
            return None
        state.take(demand, move)
        if demand.count > 1:
            jobs.append((replace(demand, count=demand.count - 1, mask=demand.mask & ~(1 << move)),))
        witness = self.oracle.complete(state, jobs)
        return None if witness is None else kept | _gather([(demand.request, demand.option, 1 << move), *witness])

    def _complete_with(self, point: _Point, moves: list[int]) -> Solution | None:
        """A solution that makes one of the moves."""
        demand = point.demand
        if demand is None:
            job = tuple(option for option in self.layout.jobs[point.request] if option.option in moves)
            return self._ask(point, [self.layout.essential(job)])
        if len(moves) == 1:
            found = self._complete(self._advance(point, moves[0]))
            if found is not None:
                found[point.request] = demand.option, found.get(point.request, (0, 0))[1] | 1 << moves[0]
            return found
        one = replace(demand, count=1, mask=union(1 << unit for unit in moves))
        return self._ask(point, [(one,), (replace(demand, count=demand.count - 1),)] if demand.count > 1 else [(one,)])

    def _complete(self, point: _Point) -> Solution | None:
        return self._ask(point, [(point.demand,)] if point.demand else self.jobs[point.request : point.request + 1])

    def _ask(self, point: _Point, current: Sequence[Job]) -> Solution | None:
        witness = self.oracle.complete(point.state, [*current, *self.jobs[point.request + 1 :]])
        return None if witness is None else _gather(witness)

    def _option(self, request: int, option: int) -> Demand:
        return next(demand for demand in self.layout.jobs[request] if demand.option == option)

    def _candidates(self, demand: Demand) -> tuple[int, ...]:
        return self.requests[demand.request].options[demand.option].candidates

    def _moves(self, point: _Point) -> Iterator[int]:
        state, demand = point.state, point.demand
        if demand is not None:
            allowed = state.allowed(demand, demand.mask)
            return (unit for unit in self._candidates(demand) if allowed >> unit & 1)
        return (
            option.option
            for option in self.layout.jobs[point.request]
            if state.sizes.get(option.claim, 0) + option.count <= MAX_DEVICES_PER_CLAIM
            and state.allowed(option, option.mask).bit_count() >= option.count
        )

    def _move_of(self, point: _Point, solution: Solution) -> int:
        option, units = solution[point.request]
        if point.demand is None:
            return option
        units &= point.demand.mask
        return next(unit for unit in self._candidates(point.demand) if units >> unit & 1)

    def _pass_over(self, point: _Point, move: int) -> _Point:
        """Strike out the candidates before `move`, which no solution has."""
        demand = point.demand
        if demand is None:
            return point
        passed = union(1 << unit for unit in takewhile(move.__ne__, self._moves(point)))
        if passed and self._can_trade(demand):
            self.spoken_for[passed, demand.needs] |= 1 << move
        return point._replace(demand=replace(demand, mask=demand.mask & ~passed))

    def _can_trade(self, demand: Demand) -> bool:
        """Whether any unit that it accepts would do in place of any other."""
        if self.layout.has_admin or demand.matches or demand.distincts:
            return False
        return demand.count == 1 or not demand.mask & self.layout.shareable

    def _begin(self, request: int, option: int) -> Demand:
        demand = self._option(request, option)
        if not self._can_trade(demand):
            return demand
        known = self.spoken_for.items()
        passed = union(units for (units, needs), instead in known if needs == demand.needs and instead & demand.mask)
        return replace(demand, mask=demand.mask & ~passed)

    def _advance(self, point: _Point, move: int) -> _Point:
        self.layout.meter.check()
        state, request, demand, choices = point
        if demand is None:
            return _Point(state, request, self._begin(request, move), (*choices, Choice(move, ())))
        state = state.copy()
        state.take(demand, move)
        choices = (*choices[:-1], Choice(demand.option, (*choices[-1].units, move)))
        if demand.count == 1:
            return _Point(state, request + 1, None, choices)
        return _Point(state, request, replace(demand, count=demand.count - 1, mask=demand.mask & ~(1 << move)), choices)
