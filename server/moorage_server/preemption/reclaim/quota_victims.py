"""Victims that free enough quota, chosen as Kueue does: taken in order until there is enough, and then given back in
reverse order where they can be spared. This is arithmetic on accounts, and looks at no node.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from moorage_server.model.queues import INITIAL_SHARE
from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.quota.accounts import Account
from moorage_server.preemption.reclaim.policy import Policy
from moorage_server.preemption.reclaim.running import RunningWorkload

_SortKey = Callable[[RunningWorkload], Any]


class QuotaVictimFinder:
    def __init__(
        self, policy: Policy, budget: SearchBudget, tolerates: Callable[[Sequence[RunningWorkload]], bool] | None
    ) -> None:
        """`tolerates` says whether a set of victims breaks no PodDisruptionBudget. With None, any may be broken."""
        self._policy, self._budget, self._tolerates = policy, budget, tolerates

    def find(self, given: Sequence[RunningWorkload] = ()) -> list[RunningWorkload] | None:
        """`given`, and the further victims that the quota needs. None if the policies allow no such set."""
        policy = self._policy
        if (in_kueues_order := self._first_allowed(given, lambda each: each.importance)) is None:
            return None
        if _pods(in_kueues_order) - _pods(given) > 1:
            # Within a priority Kueue takes the newest, even a large gang where one pod would do.
            missing = sum(policy.missing.values())
            smaller = self._first_allowed(
                given,
                lambda each: (
                    each.priority,
                    len(each.members),
                    abs(each.amount(policy.missing) - missing),
                    each.importance,
                ),
            )
            if smaller is not None and self._does_less_harm(smaller, in_kueues_order):
                return smaller
        return in_kueues_order

    def _does_less_harm(self, one: Sequence[RunningWorkload], other: Sequence[RunningWorkload]) -> bool:
        """Whether it has fewer pods, no higher priority, and takes no more of anything missing from any queue."""

        def takes_no_more(victim: RunningWorkload) -> bool:
            ours, theirs = ([each for each in victims if each.queue is victim.queue] for victims in (one, other))
            return any(victim.priority <= each.priority for each in theirs) and all(
                sum(each.amount((key,)) for each in ours) <= sum(each.amount((key,)) for each in theirs)
                for key in self._policy.missing
            )

        return _pods(one) < _pods(other) and all(map(takes_no_more, one))

    def _first_allowed(self, given: Sequence[RunningWorkload], order: _SortKey) -> list[RunningWorkload] | None:
        """Tries again without those that `chains` protects, since one of them can make a whole set forbidden."""
        usable = self._policy.for_quota.difference(given)
        victims = self._first_among(usable, given, order)
        if victims is None and (protected := {each for each in usable if each.is_safe_from_borrowers}):
            return self._first_among(usable - protected, given, order)
        return victims

    def _first_among(
        self, usable: set[RunningWorkload], given: Sequence[RunningWorkload], order: _SortKey
    ) -> list[RunningWorkload] | None:
        policy = self._policy
        own, others = (sorted(usable.intersection(each), key=order) for each in (policy.own, policy.others))
        policy.assume(())
        for candidates, may_borrow in list(self._attempts(own, others, order)):
            policy.assume(policy.for_quota.intersection(given))
            victims = self._take(candidates, may_borrow, given)
            if victims is not None and policy.is_enough(victims):
                return victims
        return None

    def _attempts(
        self, own: list[RunningWorkload], others: list[RunningWorkload], order: _SortKey
    ) -> Iterator[tuple[Iterator[RunningWorkload], bool]]:
        """Each sequence of candidates to try, with whether the pending workload may then borrow."""
        policy = self._policy
        if others and policy.strategies:
            yield self._by_share(own, others, order), True
        elif others:
            entitled = [each for each in others if policy.sides[each.queue].is_entitled]
            rest = [each for each in others if not policy.sides[each.queue].is_entitled]
            attempts = [
                (self._while_borrowed([*entitled, *filter(policy.may_borrow_over, rest)], own), True),
                (self._while_borrowed([*entitled, *rest], own), False),
            ]
            # Without borrowWithinCohort, Kueue takes from other queues before it borrows at its own queue's cost.
            is_reversed = not entitled and policy.preemption.borrow_within_cohort == "Never"
            yield from reversed(attempts) if is_reversed else attempts
        yield iter(own), True

    def _take(
        self, candidates: Iterator[RunningWorkload], may_borrow: bool, given: Sequence[RunningWorkload]
    ) -> list[RunningWorkload] | None:
        policy, taken = self._policy, list[RunningWorkload]()
        while not policy.has_quota() or (not may_borrow and policy.would_borrow()):
            self._budget.check()
            if (candidate := next(candidates, None)) is None:
                return None
            if self._tolerates is None or self._tolerates([*given, *taken, candidate]):
                policy.take(candidate)
                taken.append(candidate)
        # A victim that only keeps its queue from borrowing would be admitted again at once, so it is given back too.
        for allows_borrowing in dict.fromkeys((may_borrow, True)):
            for victim in taken[::-1]:
                policy.give_back(victim)
                if policy.has_quota() and (allows_borrowing or not policy.would_borrow()):
                    taken.remove(victim)
                else:
                    policy.take(victim)
        return [*given, *taken]

    def _while_borrowed(
        self, others: Sequence[RunningWorkload], own: Sequence[RunningWorkload]
    ) -> Iterator[RunningWorkload]:
        yield from filter(self._policy.is_borrowed, others)
        yield from own

    def _by_share(
        self, own: list[RunningWorkload], others: list[RunningWorkload], order: _SortKey
    ) -> Iterator[RunningWorkload]:
        """Fair sharing's candidates. Each comes from the queue with the highest share after those before it."""
        policy, waiting = self._policy, [*others, *own]
        for strategy in policy.strategies:
            lines: dict[Account, deque[RunningWorkload]] = {}
            for each in waiting:
                account = policy.sides[each.queue].theirs[0] if each.queue in policy.sides else policy.queue
                lines.setdefault(account, deque()).append(each)
            waiting = []
            while lines:
                self._budget.check()
                line = lines[account := self._highest_share(lines, order)]
                while line:
                    candidate = line.popleft()
                    if account is not policy.queue and not policy.is_borrowed(candidate):
                        continue
                    if account is policy.queue or not policy.would_borrow() or policy.is_fair(candidate, (strategy,)):
                        yield candidate
                        break
                    if strategy != INITIAL_SHARE:
                        waiting.append(candidate)
                if not line:
                    del lines[account]

    def _highest_share(self, lines: dict[Account, deque[RunningWorkload]], order: _SortKey) -> Account:
        """From the root down, the child with the highest share. Of equals, a cohort is first and its own queue last."""
        policy = self._policy
        in_order = sorted(lines, key=lambda queue: (queue is policy.queue, order(lines[queue][0])))
        paths, depth = [list(queue.path())[::-1] for queue in in_order], 0
        while len(paths) > 1:
            depth += 1
            ranks = [(policy.share(path[depth]), len(path) > depth + 1) for path in paths]
            highest = paths[ranks.index(max(ranks))][depth]
            paths = [path for path in paths if path[depth] is highest]
        return paths[0][-1]


def _pods(workloads: Sequence[RunningWorkload]) -> int:
    return sum(len(each.members) for each in workloads)
