"""The order in which Kueue's rules admit waiting workloads.

Each ClusterQueue offers its next workload. Without fair sharing, the offer that borrows least far up the tree of
cohorts wins. With it, each cohort passes up the offer of the member whose share would then be lowest. Priority and age
break ties. An admission changes shares only on its own path to the root, so each cohort keeps its members' offers in a
heap, and the winner is checked again in case others have taken the quota that it counted on.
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
    lanes: dict[QueueAccount, _Lane] = {}
    height_of = cache(_height)
    for workload in workloads:
        if need := workload.need:
            lane = lanes.get(need.queue) or lanes.setdefault(need.queue, _Lane(need.queue, height_of))
            lane.waiting.append((workload, need))
    offers = _Offers(fair_sharing)
    for lane in lanes.values():
        lane.advance()
        offers.update(lane)
    while winner := offers.best():
        before = winner.offer
        winner.advance()
        if winner.offer == before:
            turn, winner.turn = winner.turn, []
            yield from turn
            winner.advance()
        offers.update(winner)


class _Lane:
    """The workloads of one ClusterQueue that have not had their turn."""

    def __init__(self, queue: QueueAccount, height_of: Callable[[Account], int]) -> None:
        self.queue, self._height_of = queue, height_of
        self.waiting: deque[tuple[Workload, Need]] = deque()
        self.turn: list[tuple[Workload, Fit]] = []
        """The workload that it offers, after those before it that cannot get the quota."""
        self.offer: tuple[Workload, Fit, int] | None = None
        """That workload with its charge, and the height of the cohort that it borrows from."""
        self._hopeless: dict[Need, Fit] = {}
        """The needs that lack quota and could not reclaim it. Admissions only ever leave less."""

    def advance(self) -> None:
        """Find the offer for the accounts as they are now.

        A BestEffortFIFO queue is not ranked by a workload that it will skip, which would cost the next one its place.
        """
        if self.turn and (offered := self.turn.pop()[0]).need:
            self.waiting.appendleft((offered, offered.need))
        while self.waiting:
            workload, need = self.waiting.popleft()
            fit = self._hopeless.get(need) or need.fit()
            self.turn.append((workload, fit))
            if self.queue.spec.strict_fifo or not (fit.shortages and fit.borrows):
                break
            self._hopeless[need] = fit
        self.offer = (*self.turn[-1], self._height_of(_lender(self.queue, self.turn[-1][1]))) if self.turn else None


class _Offers:
    def __init__(self, fair_sharing: bool) -> None:
        self._fair_sharing = fair_sharing
        self._heaps: defaultdict[Account | None, list[tuple[Any, int, Account, _Lane]]] = defaultdict(list)
        """The offers of each cohort's members. None has those of the roots or, without fair sharing, of all queues."""
        self._latest: dict[Account, int] = {}
        """The number of each member's valid entry. Its older ones are dropped when they reach the top."""
        self._numbers = count()

    def best(self, cohort: Account | None = None) -> _Lane | None:
        heap = self._heaps[cohort]
        while heap and heap[0][1] != self._latest[heap[0][2]]:
            heapq.heappop(heap)
        return heap[0][3] if heap else None

    def update(self, changed: _Lane) -> None:
        for member in changed.queue.path() if self._fair_sharing else (changed.queue,):
            number = self._latest[member] = next(self._numbers)
            if (lane := changed if member is changed.queue else self.best(member)) and lane.offer:
                workload, fit, height = lane.offer
                if self._fair_sharing:
                    cohort, rank = member.parent, (_fair_rank(member, lane.queue, fit), workload.rank)
                else:
                    cohort, rank = None, (height, workload.rank)
                heapq.heappush(self._heaps[cohort], (rank, number, member, lane))


def _fair_rank(member: Account, queue: QueueAccount, fit: Fit) -> object:
    """As in Kueue, a member that borrows only in other flavors than the workload's goes before those that borrow."""
    with queue.charged(fit.entries):
        return member.parent is not None and _is_over(member, fit), share_of(member)


def _lender(queue: QueueAccount, fit: Fit) -> Account:
    """The lowest account whose own quota is enough, which may be the queue itself. Else the root."""
    if not fit.borrows:
        return queue
    with queue.charged(fit.entries):
        return next((each for each in queue.path() if not _is_over(each, fit)), queue.root)


def _height(account: Account) -> int:
    height, level = 0, account.children
    while level:
        height, level = height + 1, [child for each in level for child in each.children]
    return height


def _is_over(account: Account, fit: Fit) -> bool:
    return any(account.used.get(key, 0) > account.total.get(key, 0) for _, key, _ in fit.entries)
