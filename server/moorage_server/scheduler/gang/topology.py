"""Which domain a gang goes to: the one where the most members fit, and of those the tightest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from moorage_server.model.budget import OutOfTime
from moorage_server.scheduler.gang.attempts import Attempt, attempt
from moorage_server.scheduler.gang.members import Member
from moorage_server.scheduler.gang.search import Allowance, Plan, Search
from moorage_server.scheduler.gang.survey import Survey
from moorage_server.state.columns import Mask

_QUICK_STEPS = 1000
"""What may be spent on a tighter domain or one more member, and before every domain has had a greedy try."""


@dataclass(slots=True, eq=False)
class Domain:
    name: str | None
    """None: all the nodes that are considered."""
    most: int
    """No more members fit than this. It falls as more is proven."""
    rank: int = 0
    """The tightest has the lowest."""
    tried: bool = False
    exhausted: bool = False
    """Searching it again would find and prove nothing more."""


@dataclass(slots=True)
class Choice:
    best: Attempt
    """The one with the most members. It may have too few."""
    domain: str | None
    proven: bool
    """No domain takes enough members or, if `best` has enough, more than that."""
    timed_out: bool


class Chooser:
    def __init__(self, survey: Survey, considered: Mask, key: str, needed: int, candidates: int) -> None:
        """Without a key, the considered nodes are one domain."""
        self._survey, self._considered, self._key = survey, considered, key
        self._needed, self._candidates = needed, candidates
        self._nodes = survey.context.state.nodes
        self._domains = [Domain(None, len(survey.members))]
        self._best: tuple[Attempt, Domain] | None = None
        self._allowance = Allowance(_QUICK_STEPS + 2 * len(survey.members))
        self._sharp = False

    def choose(self) -> Choice:
        """Raises MemberError. Leaves the state as it was."""
        timed_out = True
        with suppress(OutOfTime):
            self._explore()
            timed_out = False
        target = max(self._needed, self._fitted + 1)
        proven = all(domain.most < target for domain in self._domains)
        best, domain = self._best or (Attempt(), Domain(None, 0))
        return Choice(best, domain.name, proven, timed_out)

    @property
    def _fitted(self) -> int:
        return len(self._best[0].placed) if self._best else 0

    def _explore(self) -> None:
        if self._key:
            self._rank_domains()
        for domain in self._domains:
            self._try(domain)
        for domain in self._domains:
            if self._fitted < self._needed:
                self._allowance.steps = math.inf
                self._search(domain)
        if self._fitted < self._needed:
            self._find_nearest()

    def _rank_domains(self) -> None:
        rows, label = self._survey.rows(self._considered), self._nodes.label(self._key)
        values, numbers = np.unique(label.ids[rows], return_inverse=True)
        bound = self._survey.bound(rows, numbers)
        names = [label.values[value] for value in values.tolist()]
        scarcest, overall = bound.spare()
        ranked = sorted(zip(scarcest.tolist(), overall.tolist(), names, bound.most().tolist(), strict=False))
        self._domains = [Domain(name, int(most), rank) for rank, (_, _, name, most) in enumerate(ranked)]
        self._domains.sort(key=lambda domain: -domain.most)

    def _sharpen(self) -> None:
        """Worth its cost only once counting has promised more than a greedy try could place."""
        if self._sharp:
            return
        self._sharp = True
        survey, label = self._survey, self._nodes.label(self._key) if self._key else None
        survey.sharpen()
        rows = survey.rows(self._considered)
        most = survey.bound(rows, label.ids[rows].astype(np.intp) if label else np.zeros_like(rows)).most()
        for domain in self._domains:
            domain.most = min(domain.most, survey.most, int(most[label.id_of[domain.name] if label else 0]))

    def _target(self, domain: Domain) -> int:
        """How many members must fit in a domain for it to be the best so far."""
        if self._best is None or self._fitted < self._needed:
            return self._needed
        return self._fitted + (domain.rank >= self._best[1].rank)

    def _is_open(self, domain: Domain) -> bool:
        return domain.most >= self._target(domain) and (self._fitted < self._needed or self._allowance.steps > 0)

    def _try(self, domain: Domain) -> None:
        survey = self._survey
        if self._sharp and self._is_open(domain):
            # Only a domain's own bound counts once the devices that its nodes share.
            domain.most = min(domain.most, int(survey.bound(survey.rows(self._mask(domain))).most()[0]))
        if self._is_open(domain):
            self._attempt(domain, survey.members)
        if self._is_open(domain):
            self._sharpen()
        if self._is_open(domain) and len(survey.shapes) > 1:
            self._attempt(domain, [member for shape in survey.hardest_first for member in shape.members])
        self._search(domain)

    def _search(self, domain: Domain) -> None:
        while self._is_open(domain) and self._allowance.steps > 0 and not domain.exhausted:
            target = self._target(domain)
            search = Search(self._survey, self._survey.rows(self._mask(domain)), target, self._allowance)
            if (plan := search.find()) is not None:
                domain.exhausted = self._attempt(domain, self._survey.members, plan) < target
                self._allowance.steps = min(self._allowance.steps, _QUICK_STEPS)
            elif search.proven:
                domain.most = target - 1
            else:
                domain.exhausted = self._allowance.steps > 0

    def _find_nearest(self) -> None:
        """A refusal shows the domain that came closest."""
        if not any(domain.most for domain in self._domains):
            if self._best is None:
                self._attempt(Domain(None, 0), self._survey.members)
            return
        nearest = max(self._domains, key=lambda domain: (domain.most, domain.rank))
        if not nearest.tried:
            self._attempt(nearest, self._survey.members)

    def _attempt(self, domain: Domain, order: Sequence[Member], plan: Plan | None = None) -> int:
        domain.tried = True
        result = attempt(self._survey, order, self._mask(domain), self._candidates, plan)
        fitted = len(result.placed)
        if self._fitted >= self._needed:
            self._allowance.steps -= fitted + 1
        if self._best is None or (fitted, -domain.rank) > (self._fitted, -self._best[1].rank):
            self._best = (result, domain)
        return fitted

    def _mask(self, domain: Domain) -> Mask:
        if domain.name is None:
            return self._considered
        label = self._nodes.label(self._key)
        mask: Mask = self._considered & (label.ids == label.id_of[domain.name])
        return mask
