"""Finds any solution, or proves that there is none. It is free to work in whatever order suits it."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Sequence
from functools import partial
from math import comb
from typing import TypeVar

from msgspec.structs import replace

from moorage_server.plugins.dra.search.bins import MAX_REMEMBERED, Automaton, TooIntricate
from moorage_server.plugins.dra.search.decisions import Decision, Variant, decide, open_decisions, pack_decisions
from moorage_server.plugins.dra.search.layout import Demand, Job, Layout, bits, lowest, merge_overlapping
from moorage_server.plugins.dra.search.matching import count_seats, match
from moorage_server.plugins.dra.search.narrowing import narrow
from moorage_server.plugins.dra.search.state import State
from moorage_server.plugins.dra.search.stocks import pack_demands, stocks_suffice
from moorage_server.plugins.dra.search.symmetry import twin_decisions, twin_demands, twin_units
from moorage_server.plugins.dra.search.ties import find_bridges, tie_masks

MAX_ANSWERS = 2048

T = TypeVar("T")

Witness = list[tuple[int, int, int]]
"""(request, option, units). A request may appear more than once."""
Search = Generator[tuple[State, Sequence[Job]], Witness | None, Witness | None]
"""Yields smaller problems and is sent their answers, so that depth costs no Python frames."""


class Oracle:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.meter = layout.meter
        self._automaton = Automaton(self.meter)
        self._answers: dict[Hashable, Witness | None] = {}
        self._intricate: dict[Hashable, int] = {}
        """For each use of packing, the size from which it is no longer tried."""

    def complete(self, state: State, jobs: Sequence[Job]) -> Witness | None:
        stack = [self._solve(state, jobs)]
        answer: Witness | None = None
        while stack:
            self.meter.check()
            try:
                stack.append(self._solve(*stack[-1].send(answer)))
                answer = None
            except StopIteration as stop:
                stack.pop()
                answer = stop.value
        return answer

    def _solve(self, state: State, jobs: Sequence[Job]) -> Search:
        narrowed = narrow(state, jobs)
        if narrowed is None:
            self.meter.pruned += 1
            return None
        witness: Witness = []
        for key, part in self._independent_parts(state, narrowed):
            if key in self._answers:
                answer = self._answers[key]
            else:
                answer = yield from self._solve_part(state, part)
                if len(self._answers) == MAX_ANSWERS:
                    self._answers.clear()
                self._answers[key] = answer
            if answer is None:
                return None
            witness += answer
        return witness

    def _independent_parts(self, state: State, jobs: list[Job]) -> list[tuple[Hashable, list[Job]]]:
        """Jobs that have no tie with the others, smallest first, each with a key of all that bears on them."""
        ties = tie_masks(self.layout, jobs)
        parts: list[tuple[Hashable, list[Job]]] = []
        for tied in merge_overlapping(ties):
            self.meter.check()
            part = [job for job, tie in zip(jobs, ties, strict=True) if tie & tied]
            values = [state.common.get(number) for job in part for demand in job for number in demand.matches]
            sizes = [state.sizes.get(job[0].claim) for job in part if len(job) > 1]
            parts.append(((*part, state.key(tied), *values, *sizes), part))
        return sorted(parts, key=lambda entry: len(entry[1]))

    def _solve_part(self, state: State, jobs: list[Job]) -> Search:
        """Try looser problems first. If one has no solution, nor has this; if it has, that is a good guess."""
        layout = self.layout
        demands = [layout.loosest(job) for job in jobs]
        seats = count_seats(state, demands)
        hints = _for_rivals(demands, lambda rivals: match(layout, rivals, seats))
        if hints is None:
            self.meter.pruned += 1
            return None
        decisions = open_decisions(state, jobs)
        if not all(decision.variants for decision in decisions):
            self.meter.pruned += 1
            return None
        costly = any(demand.mask & layout.costly for demand in demands)
        if not decisions:
            if not costly and not any(demand.distincts or demand.admin for demand in demands):
                return [(demand.request, demand.option, units) for demand, units in zip(demands, hints, strict=True)]
            if isinstance(outcome := _follow(state, demands, hints), list):
                return outcome
        if bridges := find_bridges(layout, jobs):
            # The parts are far easier apart, and whatever they leave over often does for the jobs that join them.
            witness = yield state, [job for at, job in enumerate(jobs) if at not in bridges]
            if witness is None:
                return None
            if (more := (yield _after(state, jobs, witness), [jobs[at] for at in sorted(bridges)])) is not None:
                return witness + more
        if costly:
            packed = _for_rivals(demands, partial(self._pack_stocks, state))
            if packed is None:
                self.meter.pruned += 1
                return None
            hints = packed if any(packed) else hints
        if decisions:
            return (yield from self._decide(state, jobs, decisions, seats))
        if isinstance(outcome := _follow(state, demands, hints), list):
            return outcome
        position = _tightest(demands, outcome)
        mask = demands[position].mask
        return (yield from self._try_unit(state, demands, position, lowest(hints[position] & mask or mask)))

    def _pack_stocks(self, state: State, demands: list[Demand]) -> list[int] | None:
        if not stocks_suffice(state, demands):
            return None
        size = sum(demand.count for demand in demands)
        unknown: list[int] | None = [0] * len(demands)
        return self._packed(pack_demands, size, partial(pack_demands, state, demands), unknown)

    def _packed(self, use: Hashable, size: int, packing: Callable[[Automaton], T], otherwise: T) -> T:
        if size >= self._intricate.get(use, size + 1):
            return otherwise
        if self._automaton.remembered >= MAX_REMEMBERED:
            self._automaton = Automaton(self.meter)
        try:
            return packing(self._automaton)
        except TooIntricate:
            self._intricate[use] = size // 2
            return otherwise

    def _decide(self, state: State, jobs: list[Job], decisions: list[Decision], seats: dict[int, int]) -> Search:
        plan: list[tuple[Decision, Variant]] | None = []
        if len(decisions) > 1 and not any(demand.admin for job in jobs for demand in job):
            packing = partial(pack_decisions, state, jobs, decisions, seats)
            plan = self._packed(pack_decisions, len(decisions), packing, plan)
        if plan is None:
            self.meter.pruned += 1
            return None
        if plan and (witness := (yield state, decide(state, jobs, plan))) is not None:
            return witness
        guesses = plan or [(decision, decision.variants[0]) for decision in decisions]
        decision, variant = min(guesses, key=lambda guess: len(guess[0].variants))
        if variant.value is not None:
            variant = variant._replace(picks=())
        self.meter.steps += 1
        if (witness := (yield state, decide(state, jobs, [(decision, variant)]))) is not None:
            return witness
        self.meter.backtracks += 1
        state, jobs = state.copy(), jobs.copy()
        for twin in twin_decisions(state, jobs, decisions, decision):
            if twin.match is not None and variant.value is not None:
                state.common[twin.match] = state.values(twin.match) & ~(1 << variant.value)
            else:
                job = jobs[twin.positions[0]]
                jobs[twin.positions[0]] = job[: variant.picks[0]] + job[variant.picks[0] + 1 :]
        return (yield state, jobs)

    def _try_unit(self, state: State, demands: list[Demand], position: int, unit: int) -> Search:
        """Either the demand takes the unit, or no demand like it takes any unit like it."""
        demand = demands[position]
        after = state.copy()
        after.take(demand, unit)
        rest: list[Job] = [(other,) for other in demands if other is not demand]
        if demand.count > 1:
            rest.insert(position, (replace(demand, count=demand.count - 1, mask=demand.mask & ~(1 << unit)),))
        if (witness := (yield after, rest)) is not None:
            return [(demand.request, demand.option, 1 << unit), *witness]
        self.meter.backtracks += 1
        mask = demand.mask & ~twin_units(state, demands, unit)
        layout = self.layout
        return (yield state, [(replace(d, mask=mask) if twin_demands(layout, d, demand) else d,) for d in demands])


def _for_rivals(demands: list[Demand], assign: Callable[[list[Demand]], list[int] | None]) -> list[int] | None:
    """Assign units to each set of demands that exclude one another. Without admin access, that is all of them."""
    claims = sorted({demand.claim for demand in demands if demand.admin})
    hints = [0] * len(demands)
    for claim in [*claims, -1]:
        rivals = [at for at, d in enumerate(demands) if d.claim == claim or (d.claim > claim and not d.admin)]
        if rivals and (claim >= 0 or not claims or claims[0] > min(demand.claim for demand in demands)):
            assigned = assign([demands[at] for at in rivals])
            if assigned is None:
                return None
            for at, units in zip(rivals, assigned, strict=True):
                hints[at] = units
    return hints


def _after(state: State, jobs: list[Job], witness: Witness) -> State:
    demands = {(demand.request, demand.option): demand for job in jobs for demand in job}
    state = state.copy()
    for request, option, units in witness:
        state.layout.meter.check()
        for unit in bits(units):
            state.take(demands[request, option], unit)
    return state


def _tightest(demands: list[Demand], short: int) -> int:
    """Of the demand left short and those under a distinct constraint with it, the one with the least choice."""
    distincts = set(demands[short].distincts)
    near = [at for at, demand in enumerate(demands) if at == short or not distincts.isdisjoint(demand.distincts)]
    return min(near, key=lambda at: comb(demands[at].mask.bit_count(), demands[at].count))


def _follow(state: State, demands: list[Demand], hints: list[int]) -> Witness | int:
    """Take the hinted units where allowed, then any others. On failure, the position of a demand left short."""
    state = state.copy()
    taken = [0] * len(demands)
    for at, demand in enumerate(demands):
        state.layout.meter.check()
        for unit in bits(hints[at] & demand.mask):
            if state.allowed(demand, 1 << unit):
                state.take(demand, unit)
                taken[at] |= 1 << unit
    for at, demand in enumerate(demands):
        while taken[at].bit_count() < demand.count:
            state.layout.meter.check()
            allowed = state.allowed(demand, demand.mask & ~taken[at])
            if not allowed:
                return at
            state.take(demand, lowest(allowed))
            taken[at] |= allowed & -allowed
    return [(demand.request, demand.option, units) for demand, units in zip(demands, taken, strict=True)]
