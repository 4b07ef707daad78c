"""Places a gang with one minimum and at most one level: in the domain where the most members fit, then the tightest.

A domain is the nodes that share a value of the gang's topology label, such as a rack. The tightest has the least room
to spare, which keeps large domains free for large gangs. Each domain that the counting bound (an upper bound on how
many members fit) does not rule out gets greedy attempts and a short backtracking search. Only if none then takes enough
members are they searched in full.

A gang is a set of pods, its members, that must be placed together. An attempt places them one after another, without
backtracking.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from moorage_server.model.search_budget import OutOfTime
from moorage_server.plugins.gangs.groups import Level
from moorage_server.scheduler.cycle import nominated_node
from moorage_server.scheduler.gang.analysis import GangAnalysis
from moorage_server.scheduler.gang.attempts import CLOSEST_DOMAINS, GangAttempt, GangChoice, Shortfall, try_placing
from moorage_server.scheduler.gang.members import PreparedMember
from moorage_server.scheduler.gang.search import OPTIONAL_STEPS, GangPlan, GangSearch, StepLimit
from moorage_server.state.columns import Mask


@dataclass(slots=True, eq=False)
class _CandidateDomain:
    number: int
    """Its number in the level. Zero stands for all the nodes that are considered."""
    max_members: int
    """An upper bound on how many members fit. It is lowered as searches prove more."""
    rank: int = 0
    """Its place in the order of preference: those to which the most members are nominated, and then the tightest."""
    attempt: GangAttempt | None = None
    """The one that placed the most members in it."""
    exhausted: bool = False
    """Searching it again would find and prove nothing more."""


class DomainChooser:
    def __init__(
        self, analysis: GangAnalysis, considered: Mask, level: Level | None, needed: int, candidates: int
    ) -> None:
        """Without a level, the considered nodes are one domain. `needed` members must fit."""
        self._analysis, self._considered, self._level = analysis, considered, level
        self._needed, self._candidates = needed, candidates
        self._domains = [_CandidateDomain(0, len(analysis.members))]
        self._best: tuple[GangAttempt, _CandidateDomain] | None = None
        self._step_limit = StepLimit(OPTIONAL_STEPS + 2 * len(analysis.members))
        self._bounds_tightened = False

    def choose(self) -> GangChoice:
        """The best placement that is found in the time allowed. Raises MemberError. Leaves the state as it was."""
        timed_out = True
        with suppress(OutOfTime):
            self._explore()
            timed_out = False
        target = max(self._needed, self._fitted + 1)
        proven = all(domain.max_members < target for domain in self._domains)
        return GangChoice(self._best[0] if self._best else GangAttempt(), proven, timed_out, closest=self._closest())

    @property
    def _fitted(self) -> int:
        """How many members the best attempt so far placed."""
        return len(self._best[0].placed) if self._best else 0

    def _explore(self) -> None:
        if self._level:
            self._rank_domains(self._level)
        for domain in self._domains:
            self._try_domain(domain)
        for domain in self._domains:
            if self._fitted < self._needed:
                self._step_limit.steps = math.inf
                self._search(domain)
        if self._fitted < self._needed and self._analysis.context.describes_refusals:
            self._attempt_closest()

    def _rank_domains(self, level: Level) -> None:
        """Rank the domains, and order them for trying: the highest bound first, and then by rank."""
        rows = self._analysis.rows(self._considered)
        numbers, indexes = np.unique(level.ids[rows], return_inverse=True)
        bound = self._analysis.bound(rows, indexes)
        scarcest, overall = bound.gangs_that_fit()
        nodes = (nominated_node(member.pod, self._analysis.context.state) for member in self._analysis.members)
        nominated = Counter(level.ids.item(node.row) for node in nodes if node is not None)
        columns = (scarcest, overall, numbers, bound.max_members())
        ranked = sorted(zip(*(column.tolist() for column in columns), strict=False))
        if nominated:
            ranked.sort(key=lambda domain: -nominated[domain[2]])
        self._domains = [
            _CandidateDomain(number, int(max_members), rank) for rank, (_, _, number, max_members) in enumerate(ranked)
        ]
        self._domains.sort(key=lambda domain: -domain.max_members)

    def _tighten_bounds(self) -> None:
        """Lower the domains' bounds with the device solver. This is slow, so it waits until a greedy attempt fails."""
        if self._bounds_tightened:
            return
        self._bounds_tightened = True
        analysis, level = self._analysis, self._level
        analysis.tighten_limits()
        rows = analysis.rows(self._considered)
        max_members = analysis.bound(
            rows, level.ids[rows].astype(np.intp) if level else np.zeros_like(rows)
        ).max_members()
        for domain in self._domains:
            domain.max_members = min(domain.max_members, analysis.max_members, int(max_members[domain.number]))

    def _target(self, domain: _CandidateDomain) -> int:
        """How many members must fit in a domain for it to be the best so far."""
        if self._best is None or self._fitted < self._needed:
            return self._needed
        _, best_domain = self._best
        is_tighter = domain.rank < best_domain.rank
        return self._fitted if is_tighter else self._fitted + 1

    def _may_beat_best(self, domain: _CandidateDomain) -> bool:
        """Whether more work on the domain could improve the answer, and is still allowed."""
        return domain.max_members >= self._target(domain) and (
            self._fitted < self._needed or self._step_limit.steps > 0
        )

    def _try_domain(self, domain: _CandidateDomain) -> None:
        analysis = self._analysis
        if self._bounds_tightened and self._may_beat_best(domain):
            # A bound for this domain alone is tighter, since it counts a device that its nodes share only once.
            domain.max_members = min(
                domain.max_members, int(analysis.bound(analysis.rows(self._mask(domain))).max_members()[0])
            )
        if self._may_beat_best(domain):
            self._attempt(domain, analysis.members)
        if self._may_beat_best(domain):
            self._tighten_bounds()
        if self._may_beat_best(domain) and len(analysis.shapes) > 1:
            self._attempt(domain, [member for shape in analysis.hardest_first for member in shape.members])
        self._search(domain)

    def _search(self, domain: _CandidateDomain) -> None:
        while self._may_beat_best(domain) and self._step_limit.steps > 0 and not domain.exhausted:
            target = self._target(domain)
            search = GangSearch(self._analysis, self._analysis.rows(self._mask(domain)), target, self._step_limit)
            if (plan := search.find()) is not None:
                domain.exhausted = self._attempt(domain, self._analysis.members, plan) < target
                self._step_limit.steps = min(self._step_limit.steps, OPTIONAL_STEPS)
            elif search.proven:
                domain.max_members = target - 1
            else:
                # If steps remain, the search ended by itself without a proof, and would do so again.
                domain.exhausted = self._step_limit.steps > 0

    def _attempt_closest(self) -> None:
        """Make sure that the domains that came closest have had an attempt, so that the refusal can describe them."""
        if not any(domain.max_members for domain in self._domains):
            if self._best is None:
                self._attempt(_CandidateDomain(0, 0), self._analysis.members)
            return
        for domain in sorted(self._domains, key=lambda domain: (-domain.max_members, -domain.rank))[:CLOSEST_DOMAINS]:
            if domain.max_members and domain.attempt is None:
                self._attempt(domain, self._analysis.members)

    def _closest(self) -> list[Shortfall]:
        """The best attempt, and the next best in other domains."""
        if self._best is None:
            return []
        others = [
            (domain.attempt, domain) for domain in self._domains if domain.attempt and domain is not self._best[1]
        ]
        others.sort(key=lambda each: (-len(each[0].placed), each[1].rank))
        return [
            Shortfall(
                self._level.domains[domain.number] if self._level and domain.number else None,
                len(attempt.placed),
                next(iter(attempt.refused.values()), None),
                attempt.unused(self._mask(domain), self._analysis.context.state.nodes),
            )
            for attempt, domain in (self._best, *others[: CLOSEST_DOMAINS - 1])
        ]

    def _attempt(self, domain: _CandidateDomain, order: Sequence[PreparedMember], plan: GangPlan | None = None) -> int:
        """Place members greedily, keep the result if it is the best so far, and return how many fitted."""
        result = try_placing(self._analysis, order, self._mask(domain), self._candidates, plan)
        fitted = len(result.placed)
        if domain.attempt is None or fitted > len(domain.attempt.placed):
            domain.attempt = result
        if self._fitted >= self._needed:
            # Enough members fit already, so this attempt was optional work and counts toward the step limit.
            self._step_limit.steps -= fitted + 1
        if self._best is None or (fitted, -domain.rank) > (self._fitted, -self._best[1].rank):
            self._best = (result, domain)
        return fitted

    def _mask(self, domain: _CandidateDomain) -> Mask:
        if self._level is None or not domain.number:
            return self._considered
        mask: Mask = self._considered & (self._level.ids == domain.number)
        return mask
