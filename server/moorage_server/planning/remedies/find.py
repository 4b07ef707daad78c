"""The FindRemedies call: runs the search for each kind of remedy in turn, within one limit on their time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from moorage_server.model.search_budget import OutOfTime
from moorage_server.model.verdict import Verdict
from moorage_server.planning.remedies.plans import OUT_OF_TIME, find_moves, find_nodes, find_victims
from moorage_server.planning.remedies.quota import QuotaNeeds, has_queues
from moorage_server.planning.remedies.remedy import Remedies, Remedy, RemedyKind, Search, Steps
from moorage_server.planning.remedies.request import request_remedies
from moorage_server.planning.remedies.time_limit import TimeLimit
from moorage_server.planning.remedies.trials import Trials
from moorage_server.reservations.reserve import context_for
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.eviction import evict_all
from moorage_server.scheduler.placement import with_pending_members
from moorage_server.state.transaction import Transaction

DEFAULT_SECONDS = 5.0

_Results = Iterator[Remedy | Search]
_Planner = Callable[[Trials], Remedy | Search]


def find_remedies(
    transaction: Transaction, demand: Demand, seconds: float, namespaces: Collection[str] | None
) -> Remedies:
    """As in Allocate, a pod that is placed already is treated as if it were not. The caller must undo that.

    A caller that is limited to `namespaces` gets only what its own calls of Allocate and Preempt would show it.
    """
    limit = TimeLimit(transaction.budget, seconds)
    was_placed = bool(evict_all(transaction.state, [(pod.meta.key, pod.meta.uid) for pod in demand.pods]))
    demand = with_pending_members(demand, context_for(transaction, demand))
    finder = _Finder(Trials(replace(transaction, budget=limit), demand), limit, was_placed, namespaces)
    with suppress(OutOfTime):
        finder.find()
    return finder.found


class _Finder:
    def __init__(self, trials: Trials, limit: TimeLimit, was_placed: bool, namespaces: Collection[str] | None) -> None:
        self._trials, self._limit, self._was_placed, self._namespaces = trials, limit, was_placed, namespaces
        self.found = Remedies(Verdict.UNDECIDED)
        self._quota: QuotaNeeds | None = None
        self._is_refused_by_queue = False

    def find(self) -> None:
        trials, found = self._trials, self.found
        with trials.fork():
            found.verdict, _ = trials.place()
        if found.verdict is not Verdict.BLOCKED:
            return
        found.has_queue = has_queues(trials)
        if found.has_queue:
            self._quota = QuotaNeeds(trials)
            self._run(RemedyKind.QUOTA, partial(self._raise_quota, self._quota), 1 / 2)
        else:
            found.lacks_room = True
        self._run(RemedyKind.REQUEST, self._change_request, 1 / 3)
        self._run_planner(RemedyKind.MOVES, find_moves, 1 / 2)
        self._run_planner(RemedyKind.VICTIMS, partial(find_victims, namespaces=self._namespaces), 2 / 3)
        self._run_planner(RemedyKind.NODES, find_nodes, 1)

    def _run_planner(self, kind: RemedyKind, planner: _Planner, fraction: float) -> None:
        if self._namespaces is not None and kind is not RemedyKind.VICTIMS:
            obstacle = "the caller is limited to some namespaces"
        elif self._was_placed:
            obstacle = "some of its pods are placed already"
        else:
            self._run(kind, partial(self._plan, kind, planner), fraction)
            return
        self.found.searches.append(Search(kind, Verdict.BLOCKED, obstacle, tried=False))

    def _run(self, kind: RemedyKind, search: Callable[[], _Results], fraction: float) -> None:
        """Runs one search for this part of the time that is left. What it has found by then is kept."""
        found = self.found
        if not self._limit.start(fraction):
            found.searches.append(Search(kind, Verdict.UNDECIDED, "no time was left", tried=False))
            return
        try:
            for result in search():
                if isinstance(result, Remedy):
                    found.remedies.append(result)
                else:
                    found.searches.append(result)
        except OutOfTime:
            found.searches.append(Search(kind, Verdict.UNDECIDED, OUT_OF_TIME))

    def _raise_quota(self, quota: QuotaNeeds) -> _Results:
        found, undecided = self.found, self._trials.undecided
        found.lacks_quota, found.lacks_room, self._is_refused_by_queue = quota.lacks()
        if self._is_refused_by_queue:
            yield Search(RemedyKind.QUOTA, Verdict.BLOCKED, "its queue would refuse it with any amount of quota")
        elif not found.lacks_room:
            yield from quota.remedies()
            yield from self._why_no_more(RemedyKind.QUOTA, undecided, "no raise in one flavor lets it fit")

    def _change_request(self) -> _Results:
        trials, undecided = self._trials, self._trials.undecided
        yield from request_remedies(trials)
        # Quota may also come to lack only once a change lets the pods into another flavor.
        if self._quota and self.found.lacks_room and not self._has(RemedyKind.REQUEST):
            with trials.assuming(self._quota.unlimited):
                changes = list(request_remedies(trials))
            for change in changes:
                with trials.assuming(change.steps):
                    raised = next(QuotaNeeds(trials).remedies(), None)
                if raised:
                    self.found.lacks_quota = True
                    is_least = change.proven_least and raised.proven_least
                    yield Remedy(RemedyKind.REQUEST, {**change.steps, **raised.steps}, is_least)
        yield from self._why_no_more(RemedyKind.REQUEST, undecided, "no smaller request or looser rule lets it fit")

    def _why_no_more(self, kind: RemedyKind, undecided_before: int, why_none: str) -> _Results:
        if self._trials.undecided > undecided_before:
            yield Search(kind, Verdict.UNDECIDED, "it is not known whether the pods fit after some of the changes")
        elif not self._has(kind):
            yield Search(kind, Verdict.BLOCKED, why_none)

    def _has(self, kind: RemedyKind) -> bool:
        return any(remedy.kind is kind for remedy in self.found.remedies)

    def _plan(self, kind: RemedyKind, planner: _Planner) -> _Results:
        """The planner's remedy, with more quota if it needs that too."""
        failures = []
        for raised in self._raises(kind):
            try:
                with self._trials.assuming(raised):
                    result = planner(self._trials)
            except OutOfTime:
                result = Search(kind, Verdict.UNDECIDED, OUT_OF_TIME)
            result.steps = raised
            if isinstance(result, Remedy):
                self.found.lacks_quota |= bool(raised)
                yield result
                return
            failures.append(result)
        untried = Search(kind, Verdict.BLOCKED, "it would still lack quota", tried=False)
        yield max(failures, key=lambda each: each.verdict is Verdict.UNDECIDED, default=untried)

    def _raises(self, kind: RemedyKind) -> list[Steps]:
        """The quota to raise for each try of a planner."""
        if self._is_refused_by_queue:
            return []
        if self._quota is None:
            return [{}]
        raises = self._quota.raises_for_plans()
        # Evictions can free quota too.
        if kind is RemedyKind.VICTIMS and {} not in raises:
            raises.insert(0, {})
        # If there is room, a raise is a remedy by itself.
        return [each for each in raises if self.found.lacks_room or not each]
