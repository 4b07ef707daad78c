"""The order in which Kueue's rules admit waiting workloads.

Each ClusterQueue puts its next workload forward, which is called its offer. Without fair sharing, the offer that
borrows least far up the tree of cohorts wins. With it, each cohort passes up the offer of the member whose share would
then be lowest. Priority and age break ties.

An admission changes shares only on its own path to the root, so each cohort keeps its members' offers in a heap, and
the winner is checked again in case others have taken the quota that it counted on.
"""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import count
from typing import Any

from moorage_server.plugins.quota.accounts import Account, QueueAccount
from moorage_server.plugins.quota.shares import share_of
from moorage_server.queues.needs import Fit, Need
from moorage_server.queues.workloads import Workload


def in_order(workloads: Iterable[Workload], fair_sharing: bool) -> Iterator[tuple[Workload, Fit]]:
    """The admissible workloads, which must be sorted by rank. Charge one that is admitted before taking the next."""
    lines: dict[QueueAccount, _QueueLine] = {}
    height_of = cache(_height)
    for workload in workloads:
        if need := workload.need:
            line = lines.get(need.queue) or lines.setdefault(need.queue, _QueueLine(need.queue, height_of))
            line.waiting.append((workload, need))
    offers = _Offers(fair_sharing)
    for line in lines.values():
        line.find_offer()
        offers.update(line)
    while winner := offers.best():
        before = winner.offer
        winner.find_offer()
        if winner.offer == before:
            yield from winner.up_to_offer
            winner.up_to_offer = []
            winner.find_offer()
        offers.update(winner)


class _QueueLine:
    """The workloads of one ClusterQueue that have not had their turn."""

    def __init__(self, queue: QueueAccount, height_of: Callable[[Account], int]) -> None:
        self.queue, self._height_of = queue, height_of
        self.waiting: deque[tuple[Workload, Need]] = deque()
        self.up_to_offer: list[tuple[Workload, Fit]] = []
        """The workload that it offers, after those before it that cannot get the quota."""
        self.offer: tuple[Workload, Fit, int] | None = None
        """That workload with its charge, and the height of the cohort that it borrows from."""
        self._skipped_needs: dict[Need, Fit] = {}
        """The needs that lack quota and could not reclaim it. Admissions only ever leave less."""

    def find_offer(self) -> None:
        """Find the offer for the accounts as they are now.

        A BestEffortFIFO queue is not ranked by a workload that it will skip, which would cost the next one its place.
        """
        if self.up_to_offer and (offered := self.up_to_offer.pop()[0]).need:
            self.waiting.appendleft((offered, offered.need))
        while self.waiting:
            workload, need = self.waiting.popleft()
            fit = self._skipped_needs.get(need) or need.fit()
            self.up_to_offer.append((workload, fit))
            if self.queue.spec.strict_fifo or not (fit.shortages and fit.borrows):
                break
            self._skipped_needs[need] = fit
        self.offer = None
        if self.up_to_offer:
            workload, fit = self.up_to_offer[-1]
            self.offer = workload, fit, self._height_of(_lender(self.queue, fit))


class _Offers:
    def __init__(self, fair_sharing: bool) -> None:
        self._fair_sharing = fair_sharing
        self._heaps: defaultdict[Account | None, list[tuple[Any, int, Account, _QueueLine]]] = defaultdict(list)
        """The offers of each cohort's members. None has those of the roots or, without fair sharing, of all queues."""
        self._latest: dict[Account, int] = {}
        """The number of each member's valid entry. Its older ones are dropped when they reach the top."""
        self._numbers = count()

    def best(self, cohort: Account | None = None) -> _QueueLine | None:
        heap = self._heaps[cohort]
        while heap and heap[0][1] != self._latest[heap[0][2]]:
            heapq.heappop(heap)
        return heap[0][3] if heap else None

    def update(self, changed: _QueueLine) -> None:
        for member in changed.queue.path() if self._fair_sharing else (changed.queue,):
            number = self._latest[member] = next(self._numbers)
            if (line := changed if member is changed.queue else self.best(member)) and line.offer:
                workload, fit, height = line.offer
                if self._fair_sharing:
                    cohort, rank = member.parent, (_fair_rank(member, line.queue, fit), workload.rank)
                else:
                    cohort, rank = None, (height, workload.rank)
                heapq.heappush(self._heaps[cohort], (rank, number, member, line))


def _fair_rank(member: Account, queue: QueueAccount, fit: Fit) -> object:
    """As in Kueue, a member that borrows only in other flavors than the workload's goes before those that borrow."""
    with queue.charged(fit.entries):
        return member.parent is not None and _borrows(member, fit), share_of(member)


def _lender(queue: QueueAccount, fit: Fit) -> Account:
    """The lowest account whose own quota is enough, which may be the queue itself. Else the root."""
    if not fit.borrows:
        return queue
    with queue.charged(fit.entries):
        return next((each for each in queue.path() if not _borrows(each, fit)), queue.root)


def _height(account: Account) -> int:
    """How many levels of the tree are below it. Zero for a ClusterQueue."""
    height, level = 0, account.children
    while level:
        height, level = height + 1, [child for each in level for child in each.children]
    return height


def _borrows(account: Account, fit: Fit) -> bool:
    return any(account.borrowed(key) for _, key, _ in fit.entries)
