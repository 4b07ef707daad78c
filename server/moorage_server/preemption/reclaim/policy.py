"""Which sets of victims a ClusterQueue's preemption policies allow, and for what reasons.

Kueue judges each victim as it takes it, and may then give others back. Here a set is judged by the state that it
leaves, so that no victim has the right to take the same quota straight back.

An account is the quota and use of a ClusterQueue or cohort. A side is the part of the tree of cohorts that has one of
two queues and not the other, so the two sides' top accounts are children of the queues' lowest common cohort.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple

from moorage_server.model.queues import INITIAL_SHARE
from moorage_server.plugins.quota.accounts import Account, Entry, FlavorResource, QueueAccount
from moorage_server.plugins.quota.shares import Share, share_of
from moorage_server.preemption.reclaim.chains import SAFE_FROM_EQUALS
from moorage_server.preemption.reclaim.pending import PendingWorkload
from moorage_server.preemption.reclaim.running import RunningWorkload, RunningWorkloads


class EvictionReason(StrEnum):
    """Kueue's reasons for a preemption, and one for a pod that goes anyway."""

    IN_CLUSTER_QUEUE = "InClusterQueue"
    RECLAMATION = "InCohortReclamation"
    FAIR_SHARING = "InCohortFairSharing"
    WHILE_BORROWING = "InCohortReclaimWhileBorrowing"
    ALREADY_EVICTING = "AlreadyEvicting"


class Sides(NamedTuple):
    theirs: Sequence[Account]
    """The other queue's account, and those above it on its side."""
    ours: Account
    """The top account of the pending workload's side."""
    is_entitled: bool
    """With the pending workload, some account on its side is within its own quota before any eviction."""


class Policy:
    """The policies for one charge of a pending workload.

    It works on copies of the accounts, in which that workload is charged, and the victims that were given to `take` or
    `assume` are not. Make it while no trial placement has changed the state.
    """

    def __init__(
        self, pending: PendingWorkload, entries: Sequence[Entry], running: RunningWorkloads, strategies: Sequence[str]
    ) -> None:
        self.pending, self.entries, self.strategies = pending, entries, strategies
        self.preemption = pending.queue.spec.preemption
        self._copies: dict[Account, Account] = {}
        self._shares: dict[Account, Share] = {}
        self._gone: set[RunningWorkload] = set()
        self.queue = pending.queue.copy(self._copies)
        self.queue.charge([*entries, *(entry for each in pending.kept for entry in each.entries)], 1)
        self.wanted = frozenset([key for _, key, _ in entries])
        self.missing = {key: -free for key in sorted(self.wanted) if (free := self.queue.free(key)) < 0}
        """The quota that victims must free."""
        self.sides: dict[QueueAccount | None, Sides] = {}
        """For each other queue of the tree that borrows, if reclaimWithinCohort is not Never."""
        if self.preemption.reclaim_within_cohort != "Never":
            for name in sorted({name for name, _ in pending.queue.root.borrowers} - {self.queue.name}):
                self._add_sides(pending.ledger.queues[name])
        own = [] if self.preemption.within_cluster_queue == "Never" else running.of(pending.queue)
        self.own = [each for each in own if self.outranks(each)]
        """The workloads of its own queue that it may evict."""
        others = [each for queue in self.sides if queue and self._may_take_from(queue) for each in running.of(queue)]
        self.with_long_chains = [each for each in (*own, *others) if each.is_safe_from_borrowers]
        """The workloads that `chains` may protect. Only messages use this."""
        self.others = [each for each in others if self.outranks(each)]
        """The workloads of other queues that their priority does not protect."""
        self._short_keys = frozenset(self.missing)
        self._useful: dict[tuple[QueueAccount | None, frozenset[FlavorResource]], bool] = {}
        self.for_quota = {each for each in (*self.own, *self.others) if self._frees_quota(each)}
        """Those that may be evicted for the missing quota. The rest may go only to make room on nodes."""

    def outranks(self, workload: RunningWorkload) -> bool:
        """Whether withinClusterQueue or reclaimWithinCohort covers a workload of its priority and age."""
        pending, policies = self.pending, self.preemption
        policy = policies.within_cluster_queue if workload.queue is pending.queue else policies.reclaim_within_cohort
        if workload.chain_length >= SAFE_FROM_EQUALS and workload.priority >= pending.priority:
            return False
        if policy == "LowerOrNewerEqualPriority" and workload.priority == pending.priority:
            return workload.created > pending.created
        return policy == "Any" or (policy != "Never" and workload.priority < pending.priority)

    def may_borrow_over(self, workload: RunningWorkload) -> bool:
        """Whether borrowWithinCohort covers a workload of its priority."""
        threshold = self.preemption.max_priority_threshold
        below = workload.priority < self.pending.priority and (threshold is None or workload.priority <= threshold)
        return below and self.preemption.borrow_within_cohort != "Never"

    def assume(self, victims: Iterable[RunningWorkload]) -> None:
        """Set the accounts as if exactly these were gone."""
        gone = set(victims)
        for workload in self._gone - gone:
            self.give_back(workload)
        for workload in gone - self._gone:
            self.take(workload)

    def take(self, workload: RunningWorkload) -> None:
        """Count it as evicted, until `give_back`."""
        self._gone.add(workload)
        self._charge(workload.queue, workload.entries, -1)

    def give_back(self, workload: RunningWorkload) -> None:
        self._gone.remove(workload)
        self._charge(workload.queue, workload.entries, 1)

    def has_quota(self) -> bool:
        return all(self.queue.free(key) >= 0 for key in self.missing)

    def would_borrow(self) -> bool:
        return _borrows(self.queue, self.wanted)

    def share(self, account: Account) -> Share:
        if account not in self._shares:
            self._shares[account] = share_of(account)
        return self._shares[account]

    def is_borrowed(self, workload: RunningWorkload) -> bool:
        """Whether every account on the side of another queue's workload borrows what the workload is evicted for."""
        keys = workload.keys
        if workload in self.for_quota:
            keys &= self._short_keys
        elif not self.queue.is_borrowing():
            # It may be in the way without using what its queue borrows, as a pod with no GPU can be.
            keys |= self.wanted
        return all(_borrows(account, keys) for account in self.sides[workload.queue].theirs)

    def reason_for(self, workload: RunningWorkload) -> EvictionReason | None:
        """Why a workload that it outranks could be evicted, or None. Whether that one borrows is not checked."""
        if workload.is_safe_from_borrowers and self.would_borrow():
            return None
        if workload.queue is self.pending.queue:
            return EvictionReason.IN_CLUSTER_QUEUE
        if self.strategies:
            return EvictionReason.FAIR_SHARING if self.would_borrow() else EvictionReason.RECLAMATION
        if self.sides[workload.queue].is_entitled:
            return EvictionReason.RECLAMATION
        if self.may_borrow_over(workload):
            return EvictionReason.WHILE_BORROWING
        return None if self.would_borrow() else EvictionReason.RECLAMATION

    def is_fair(self, workload: RunningWorkload, strategies: Collection[str]) -> bool:
        """Whether one of these strategies allows the eviction of a workload that is not assumed to be gone."""
        sides = self.sides[workload.queue]
        own, theirs = self.share(sides.ours), sides.theirs[-1]
        # Kueue's final share may equal both, which lets two queues evict each other's workloads in turn.
        if own >= self.share(theirs):
            return False
        if INITIAL_SHARE in strategies:
            return True
        self._charge(workload.queue, workload.minimum_entries, -1)
        is_fair = own <= self.share(theirs)
        self._charge(workload.queue, workload.minimum_entries, 1)
        return is_fair

    def reasons(self, victims: Collection[RunningWorkload]) -> dict[RunningWorkload, EvictionReason] | None:
        """The reason for each victim that has a queue, or None if the policies do not allow them together."""
        self.assume(victims)
        found = {each: reason for each in victims if each.queue and (reason := self.reason_for(each))}
        if any(each.queue and each not in found for each in victims):
            return None
        reclaimed, would_borrow = [], self.would_borrow()
        for workload, reason in found.items():
            if reason is EvictionReason.IN_CLUSTER_QUEUE:
                continue
            if reason is EvictionReason.RECLAMATION or not would_borrow:
                reclaimed.append(workload)
            elif not self._could_be_last(workload):
                return None
        return found if self._can_be_ordered(reclaimed) else None

    def is_enough(self, victims: Collection[RunningWorkload]) -> bool:
        """Whether these victims free the quota, and are allowed together."""
        self.assume(self.for_quota.intersection(victims))
        return self.has_quota() and self.reasons(victims) is not None

    def _could_be_last(self, victim: RunningWorkload) -> bool:
        """A borrower may take only what would be borrowed, at a higher share, even if the other victims stayed away."""
        self._charge(victim.queue, victim.minimum_entries, 1)
        is_allowed = self.is_borrowed(victim) and (not self.strategies or self.is_fair(victim, self.strategies))
        self._charge(victim.queue, victim.minimum_entries, -1)
        return is_allowed

    def _can_be_ordered(self, victims: list[RunningWorkload]) -> bool:
        """Whether they can be evicted in an order in which each is borrowed at its turn. It is found from its end."""
        while victims:
            earlier = []
            for victim in victims:
                self.give_back(victim)
                if not self.is_borrowed(victim):
                    self.take(victim)
                    earlier.append(victim)
            if len(earlier) == len(victims):
                return False
            victims = earlier
        return True

    def _add_sides(self, queue: QueueAccount) -> None:
        ours, theirs = list(self.queue.path()), list(queue.copy(self._copies).path())
        while ours[-1] is theirs[-1]:
            del ours[-1], theirs[-1]
        self.sides[queue] = Sides(theirs, ours[-1], not all(_borrows(account, self.wanted) for account in ours))

    def _may_take_from(self, queue: QueueAccount) -> bool:
        """False if the accounts alone rule out all its workloads, which then need not be read."""
        sides = self.sides[queue]
        if self.own or not self.would_borrow():
            return True
        if self.strategies:
            return sides.ours is not self.queue or self.share(sides.ours) < self.share(sides.theirs[-1])
        return sides.is_entitled or self.preemption.borrow_within_cohort != "Never"

    def _frees_quota(self, workload: RunningWorkload) -> bool:
        if (alike := (workload.queue, workload.keys)) not in self._useful:
            keys, sides = workload.keys & self._short_keys, self.sides.get(workload.queue)
            self._useful[alike] = all(_borrows(each, keys) for each in sides.theirs) if sides else bool(keys)
        return self._useful[alike]

    def _charge(self, queue: QueueAccount | None, entries: Sequence[Entry], step: int) -> None:
        if queue is not None:
            copy = queue.copy(self._copies)
            copy.charge(entries, step)
            for account in copy.path() if self._shares else ():
                self._shares.pop(account, None)


def _borrows(account: Account, keys: Iterable[FlavorResource]) -> bool:
    return any(account.used.get(key, 0) > account.total.get(key, 0) for key in keys)
