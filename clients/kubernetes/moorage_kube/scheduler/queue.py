"""The scheduling queue: which pending pods are tried next. It makes no calls.

A pod is in one of these places, or in none while it is being bound:

- active: it is new, has changed, or has finished its backoff.
- unschedulable: it was refused, and nothing has changed since that could help.
- the next round of retries: something has changed that could help.
- the current round. A round is finished before the next begins, so that the pods at its end get their turn.
- backoff: its last attempt failed.
- in flight: Moorage is being asked about it.
- awaiting its turn: it is in the waiting line of Kueue's queues. Such a pod comes here instead of being active or in a
  round, and the next pass over the line says whether it is tried.

New pods do not wait for a round. Instead, a node that has gained room is kept from every pod that comes after one of a
round's pods in the queue's order. So freed room goes to the highest priority that fits, and then to the oldest.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
import time
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from moorage.v1.decision_pb2 import REASON_CODE_QUOTA, ReasonCode
from moorage_kube.api.client import Json

Codes = frozenset[ReasonCode.ValueType]
"""The reasons for a refusal."""
ANY_CHANGE = Codes()
"""To Recheck, no reasons stand for any."""
ONLY_QUOTA = Codes({REASON_CODE_QUOTA})

BATCH_SIZE = 128
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.5, 10.0
LONG_BACKOFF_SECONDS = 120.0
"""The limit for a pod that Moorage cannot decide. Its attempts are costly, and likely to end in the same way."""
_MAX_PAUSE_SECONDS = 10.0

_by_order = attrgetter("order")


@dataclass(eq=False)
class QueuedPod:
    pod: Json
    order: tuple[int, str, int]
    """The lowest goes first: by priority, then by age."""
    first_seen: float = field(default_factory=time.monotonic)
    place: set[QueuedPod] | None = None
    backoff: float = _INITIAL_BACKOFF_SECONDS
    changed: bool = False
    """Its spec or metadata changed during an attempt, so that the attempt's refusal does not count."""
    has_failed: bool = False
    """Its last attempt ended in an error. It is tried alone, so that it does not delay a whole batch again."""
    claims_checked: bool = False
    """It is known that no earlier attempt has left its claims allocated."""


@dataclass
class _Round:
    pods: set[QueuedPod] = field(default_factory=set)
    freed_nodes: set[str] = field(default_factory=set)
    """The nodes that have gained room since these pods were refused."""
    seconds_spent: float = 0.0


@dataclass
class Batch:
    pods: list[QueuedPod]
    kept_nodes: frozenset[str]
    """The nodes that these pods may not use, because pods ahead of them have not been tried there yet."""
    is_retry: bool
    in_turn: bool = False
    """The pods are in the waiting line, and it is their turn."""


class SchedulingQueue:
    """`has_work` is set whenever `next_batch` may have something new."""

    def __init__(self) -> None:
        self.has_work = asyncio.Event()
        self.by_uid: dict[str, QueuedPod] = {}
        self.unschedulable: dict[Codes, set[QueuedPod]] = {}
        self._active: set[QueuedPod] = set()
        self._backoff: set[QueuedPod] = set()
        self.in_flight: set[QueuedPod] = set()
        self._round, self._next_round = _Round(), _Round()
        self._next_round_at = 0.0
        self._arrivals = itertools.count()
        self._last_was_retry = False
        self.in_line: set[QueuedPod] = set()
        """The pods that Moorage last said wait in a queue, wherever they are now."""
        self.line_changed = False
        """Another pass over the waiting line is needed."""
        self._awaiting_turn: set[QueuedPod] = set()
        self._kept_for_line: set[str] = set()
        """The nodes that have gained room during this pass, if that may help a workload which has had its turn."""

    def counts(self) -> dict[str, int]:
        """How many pods are in each state. The rest are being bound, by this copy or another."""
        counts = {
            "active": sum(map(len, (self._active, self.in_flight, self._round.pods, self._next_round.pods))),
            "backoff": len(self._backoff),
            "unschedulable": sum(len(pods) for codes, pods in self.unschedulable.items() if codes != ONLY_QUOTA),
            "queued": len(self._awaiting_turn) + len(self.unschedulable.get(ONLY_QUOTA, ())),
        }
        return counts | {"binding": len(self.by_uid) - sum(counts.values())}

    @property
    def has_retries(self) -> bool:
        return bool(self._round.pods or self._next_round.pods)

    @property
    def has_batch(self) -> bool:
        return bool(self._active or self._round.pods)

    def put(self, pod: Json) -> None:
        """Adds or updates a pending pod. A change to its status alone, which this scheduler writes, wakes nothing."""
        metadata = pod["metadata"]
        if (queued := self.by_uid.get(metadata["uid"])) is None:
            order = -pod["spec"].get("priority", 0), metadata["creationTimestamp"], next(self._arrivals)
            queued = self.by_uid[metadata["uid"]] = QueuedPod(pod, order)
            self.activate(queued)
            return
        before, queued.pod = queued.pod, pod
        if _placement_inputs(before) != _placement_inputs(pod):
            queued.changed = True
            if queued.place is not None and queued.place is not self.in_flight:
                self.activate(queued)

    def remove(self, uid: str) -> None:
        if queued := self.by_uid.pop(uid, None):
            self.in_line.discard(queued)
            self.move(queued, None)

    def move(self, queued: QueuedPod, place: set[QueuedPod] | None) -> None:
        """A pod that is not pending any more goes nowhere."""
        if queued.place is not None:
            queued.place.discard(queued)
        queued.place = place if self.by_uid.get(queued.pod["metadata"]["uid"]) is queued else None
        if queued.place is not None:
            queued.place.add(queued)

    def activate(self, queued: QueuedPod) -> None:
        self.line_changed |= queued in self.in_line
        self.move(queued, self._awaiting_turn if queued in self.in_line else self._active)
        self.has_work.set()

    def back_off(self, queued: QueuedPod, limit: float = _MAX_BACKOFF_SECONDS) -> None:
        def end_backoff() -> None:
            if queued.place is self._backoff:
                self.activate(queued)

        self.move(queued, self._backoff)
        asyncio.get_running_loop().call_later(min(queued.backoff, limit), end_backoff)
        queued.backoff = min(2 * queued.backoff, limit)

    def put_first(self, pods: Sequence[QueuedPod], nodes: Iterable[str]) -> None:
        """Retries the pods ahead of all others of their priority, and keeps these nodes for them until then."""
        for queued in pods:
            queued.order = queued.order[0], "", queued.order[2]
        self.wake(pods, nodes)

    def park(self, queued: QueuedPod, codes: Codes) -> None:
        """Keeps a refused pod until `wake` is called for its reasons."""
        queued.has_failed = False
        if queued.changed:
            self.activate(queued)
        else:
            self.move(queued, self.unschedulable.setdefault(codes, set()))

    def wake(self, pods: Iterable[QueuedPod], freed_nodes: Iterable[str]) -> None:
        """Puts the pods in the next round, and keeps these nodes for all the pods that wait for a retry."""
        in_line = self.in_line.intersection(pods := list(pods))
        for queued in pods:
            self.move(queued, self._awaiting_turn if queued in in_line else self._next_round.pods)
        if in_line or self._kept_for_line:
            self.line_changed = True
            self._kept_for_line.update(freed_nodes)
        for each in (self._round, self._next_round):
            if each.pods:
                each.freed_nodes.update(freed_nodes)
        self.has_work.set()

    def kept_from(self, pods: Iterable[QueuedPod]) -> list[frozenset[str]]:
        """For each of the pods, the nodes that are kept for those ahead of it."""
        rounds = [each for each in (self._round, self._next_round) if each.pods and each.freed_nodes]
        limits = sorted(((min(map(_by_order, each.pods)), each.freed_nodes) for each in rounds), key=lambda x: x[0])
        unions = list(itertools.accumulate((nodes for _, nodes in limits), frozenset.union, initial=frozenset[str]()))
        kept = [(queued, unions[sum(first < queued.order for first, _ in limits)]) for queued in pods]
        return [nodes | self._kept_for_line if queued in self.in_line else nodes for queued, nodes in kept]

    def next_batch(self) -> Batch | None:
        """Takes pods to try in one call, in order. New pods and retries take turns, unless a new one has priority."""
        self._start_round_if_due()
        new, retries = (heapq.nsmallest(BATCH_SIZE, pods, key=_by_order) for pods in (self._active, self._round.pods))
        if new:
            # No node is kept for a new pod, so a retry of lower priority would take the room that it needs.
            retries = [] if self._last_was_retry else [each for each in retries if each.order[0] <= new[0].order[0]]
        is_retry = bool(retries)
        if not (first := retries or new):
            return None
        place = first[0].place
        for queued in first:
            self.move(queued, self.in_flight)
        kept = self.kept_from(first)
        size = 1
        while size < len(first) and kept[size] == kept[0] and not (first[0].has_failed or first[size].has_failed):
            size += 1
        for queued in first[size:]:
            self.move(queued, place)
        for queued in first[:size]:
            queued.changed = False
        self._last_was_retry = is_retry
        return Batch(first[:size], kept[0], is_retry)

    def join_line(self, queued: QueuedPod) -> None:
        """A pod that the last pass did not list starts no other. Its arrival in Moorage's copy of the cluster will."""
        if queued.pod["metadata"]["uid"] in self.by_uid:
            self.line_changed |= queued not in self.in_line
            self.in_line.add(queued)
            self.move(queued, self._awaiting_turn)
            self.has_work.set()

    def start_pass(self, listed_uids: Container[str]) -> None:
        """A pod that is not listed gets an ordinary attempt. It may be held, admitted by Kueue, or not mirrored yet."""
        self._kept_for_line.clear()
        for queued in self.in_line:
            is_waiting = queued.place is self._awaiting_turn or self._is_parked(queued)
            if is_waiting and queued.pod["metadata"]["uid"] not in listed_uids:
                self.move(queued, self._active)

    def is_ready(self, queued: QueuedPod) -> bool:
        """Whether the pod may be tried, if it is its turn."""
        return queued.place is self._awaiting_turn or queued.place is self._active

    def keep_in_line(self, queued: QueuedPod) -> bool:
        """It is not the pod's turn, so an earlier refusal no longer counts. False if the pod is busy or backing off."""
        if not (self.is_ready(queued) or self._is_parked(queued)):
            return False
        self.in_line.add(queued)
        self.move(queued, self._awaiting_turn)
        return True

    def take_in_turn(self, pods: Iterable[QueuedPod]) -> Batch | None:
        """A batch of those that are still ready."""
        if not (ready := list(filter(self.is_ready, pods))):
            return None
        self.in_line.update(ready)
        for queued in ready:
            self.move(queued, self.in_flight)
            queued.changed = False
        return Batch(ready, self.kept_from([min(ready, key=_by_order)])[0], is_retry=False, in_turn=True)

    def _is_parked(self, queued: QueuedPod) -> bool:
        return any(queued.place is pods for pods in self.unschedulable.values())

    def note_retry_time(self, seconds: float) -> None:
        """After a round comes a pause as long as the round, so that retries take at most half of Moorage's time."""
        self._round.seconds_spent += seconds
        self._next_round_at = time.monotonic() + min(self._round.seconds_spent, _MAX_PAUSE_SECONDS)

    def seconds_until_next_round(self) -> float | None:
        return max(0.0, self._next_round_at - time.monotonic()) if self._next_round.pods else None

    def _start_round_if_due(self) -> None:
        if not self._next_round.pods:
            self._next_round.freed_nodes.clear()
        elif not self._round.pods and time.monotonic() >= self._next_round_at:
            self._round, self._next_round = self._next_round, _Round()


def _placement_inputs(pod: Json) -> object:
    return pod["spec"], pod["metadata"].get("labels"), pod["metadata"].get("annotations")
