"""HoldRoom: decides which waiting workloads have room held for them, and for how long.

A workload is a gang or a lone pod. Room that is held for it is kept from other pods as it frees up, so that small pods
cannot keep a large workload waiting for ever. A scheduler has at most one such room in each ClusterQueue.

Held room only ever makes Reserve refuse more, and a workload starts through an ordinary Reserve. So a wrong estimate,
or a pod that overruns its time limit, can delay a start, but can never give anything out twice.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from msgspec.structs import replace

from moorage_server.model.call_errors import PreconditionFailed
from moorage_server.model.pods import Pod
from moorage_server.model.search_budget import OutOfTime
from moorage_server.model.verdict import Verdict
from moorage_server.plugins.base import Context
from moorage_server.plugins.nominated_pods.index import NominationIndex
from moorage_server.plugins.quota.index import QuotaIndex
from moorage_server.plugins.quota.ledger import Ledger
from moorage_server.queues.line import MAX_TRIES, try_to_place, waiting_line
from moorage_server.queues.needs import Need
from moorage_server.queues.soonest import Place, PlaceFinder
from moorage_server.queues.workloads import WaitReason, Workload, waiting_workloads
from moorage_server.reservations.leases import SECOND
from moorage_server.reservations.reserve import context_for
from moorage_server.reservations.settings import why_not_ready
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.time_limits import end_of
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.conflict_keys import CONFIGURATION, node_key
from moorage_server.state.records import HeldRoom, WaitingPod
from moorage_server.state.transaction import Transaction

DEFAULT_HOLD, MAX_HOLD = 4 * 3600 * SECOND, 7 * 24 * 3600 * SECOND
_MAX_ROOMS = 64
_REVIEW_INTERVAL = 300 * SECOND
"""How long the result of a search stands, unless what the workload waits for changes."""
_MAX_TRIES_PER_QUEUE = 8


def hold_room(transaction: Transaction, scheduler_name: str = "", max_hold: int = DEFAULT_HOLD) -> list[HeldRoom]:
    """Bring the held room up to date, and return all of it."""
    state = transaction.state
    if cause := why_not_ready(state, transaction.now):
        raise PreconditionFailed(f"the cluster is mirrored, and {cause}; until then it may look emptier than it is")
    # New held room writes this key, so of two workers that hold room at once, one decides again.
    transaction.reads.add(CONFIGURATION)
    rooms = state.index(NominationIndex).rooms
    # What the trials read is not relied on, so it must not make the commit conflict.
    context = context_for(transaction, Demand(()))
    context.reads, context.steps, context.describes_refusals = set(), None, False
    ledger = state.index(QuotaIndex).ledger()
    workloads = waiting_workloads(ledger, context, scheduler_name) if ledger else []
    for room in _abandoned(workloads, scheduler_name, state):
        _end(room, state)
    if ledger:
        with state.fork() as trials:
            _RoomSearch(transaction, context, ledger, max_hold).hold_for_line(workloads)
            changed = [(key, new) for key, old, new in trials.changes() if isinstance(old or new, HeldRoom)]
        for key, record in changed:
            state.put(key, record)
    return sorted(rooms.held().values(), key=lambda room: (room.queue, room.name))


def _abandoned(workloads: Sequence[Workload], scheduler_name: str, state: ClusterState) -> list[HeldRoom]:
    """The rooms whose workloads have started, are gone, or have left the line, as when their queues were deleted."""
    rooms, pods = state.index(NominationIndex).rooms, state.objects(Pod)
    in_line = {room.name for workload in workloads if (room := rooms.of_pods(workload.pods))}

    def is_wanted(name: str) -> bool:
        return name in rooms.held() and (name in in_line or scheduler_name not in ("", pods[name].scheduler))

    return [room for name, room in rooms.records.items() if room.deadline and not is_wanted(name)]


def _end(room: HeldRoom, state: ClusterState) -> None:
    """Also forgets the searches that found no place, as they may have failed because of this room."""
    failed = [each for each in state.index(NominationIndex).rooms.records.values() if not each.nodes]
    for each in (room, *failed):
        state.put(keys.held_room_key(each), None)


class _RoomSearch:
    """The workloads that can start now are left placed in the state, so that room is held around them."""

    def __init__(self, transaction: Transaction, context: Context, ledger: Ledger, max_hold: int) -> None:
        self._transaction, self._context, self._ledger, self._max_hold = transaction, context, ledger, max_hold
        self._state, self._now = transaction.state, transaction.now
        self._rooms = transaction.state.index(NominationIndex).rooms
        self._finder = PlaceFinder(context, ledger, self._now)
        self._by_pod: dict[str, Workload] = {}
        self._tries = MAX_TRIES

    def hold_for_line(self, workloads: Sequence[Workload]) -> None:
        self._by_pod = {pod.meta.key: workload for workload in workloads for pod in workload.pods}
        by_queue: dict[str, list[Workload]] = {}
        for workload in waiting_line(workloads, self._ledger, self._context):
            by_queue.setdefault(workload.cluster_queue, []).append(workload)
        for waiting in by_queue.values():
            self._hold_for_first(waiting)

    def _hold_for_first(self, waiting: list[Workload]) -> None:
        """Give a queue's room to the first of its workloads that can use it, and take it from any other."""
        tries_to_keep = max(self._tries - _MAX_TRIES_PER_QUEUE, 0)
        # No further workload gets room once one has it, or once the head of a StrictFIFO queue cannot start.
        is_closed = False
        # The priorities of those ahead that can start now. New room of the same priority would keep them out.
        can_start: set[int] = set()
        for workload in waiting:
            record = self._rooms.of_pods(workload.pods)
            # A record without a deadline holds nothing. It says that its time is up, or that no place was found.
            room = record if record and record.deadline else None
            if is_closed or workload.need is None:
                if room:
                    _end(room, self._state)
                continue
            if room and self._is_up_to_date(room, workload):
                is_closed = True
            elif room or (record is None and self._tries > tries_to_keep and self._may_hold(workload, workload.need)):
                self._tries -= 1
                if try_to_place(workload, self._context)[0] is Verdict.POSSIBLE:
                    can_start.add(workload.priority)
                    continue
                if room or workload.priority not in can_start:
                    is_closed = self._search(workload, room)
            is_closed |= workload.need.queue.spec.strict_fifo

    def _may_hold(self, workload: Workload, need: Need) -> bool:
        """A nominated pod has room kept already. A queue's own quota counts as free while others borrow it."""
        if len(self._rooms.held()) >= _MAX_ROOMS or any(pod.nominated_node for pod in workload.pods):
            return False
        if workload.reason is WaitReason.LACKS_QUOTA and workload.borrows:
            return False
        self._ledger.settle()
        fit = need.fit()
        return not (fit.shortages and fit.borrows)

    def _is_up_to_date(self, room: HeldRoom, workload: Workload) -> bool:
        """A search costs many placements, so it is repeated only when a quick look shows that it may come out anew."""
        was, is_now = (room.queue, room.priority), (workload.cluster_queue, workload.priority)
        if was != is_now or len(room.pods) != len(workload.members) or self._now >= room.searched_at + _REVIEW_INTERVAL:
            return False
        if not all(map(self._state.nodes.find, room.nodes)):
            return False
        # If the last pod in its way has ended early, the start is sooner, and less may backfill.
        if (room.expected_start or inf) not in self._pod_end_times(room):
            return False
        seen = self._with_counts(room, workload)
        return seen.free_nodes <= room.free_nodes and seen.staying_pods <= room.staying_pods

    def _with_counts(self, room: HeldRoom, workload: Workload) -> HeldRoom:
        """The room, which must be in the state, with the counts that `_is_up_to_date` compares, taken now."""
        staying = sum(end > room.expected_start for end in self._pod_end_times(room))
        return replace(room, searched_at=self._now, free_nodes=self._finder.free_nodes(workload), staying_pods=staying)

    def _pod_end_times(self, room: HeldRoom) -> list[float]:
        nodes = filter(None, map(self._state.nodes.find, room.nodes))
        return [end_of(each.pod, self._now) for node in nodes for each in node.pods.values()]

    def _search(self, workload: Workload, old: HeldRoom | None) -> bool:
        """Hold the room in which the workload can start soonest. False if there is none."""
        try:
            if self._try_holding(workload, old, displace=False) or self._try_holding(workload, old, displace=True):
                return True
        except OutOfTime:
            if old is not None:
                self._state.put(keys.held_room_key(old), self._with_counts(old, workload))
                return True
        self._put(workload, old, Place({}, {}, 0), deadline=0, forget_at=self._now + _REVIEW_INTERVAL)
        return False

    def _try_holding(self, workload: Workload, old: HeldRoom | None, *, displace: bool) -> bool:
        """With `displace`, later workloads of other queues give up their room, or a very large one would never fit."""
        behind = [
            room
            for room in self._rooms.held().values()
            if (owner := self._by_pod.get(room.name)) and owner.rank > workload.rank
        ]
        in_own_queue = [room for room in behind if room.queue == workload.cluster_queue]
        if displace and behind == in_own_queue:
            return False
        with self._state.fork() as fork:
            for room in behind if displace else in_own_queue:
                _end(room, self._state)
            if (place := self._finder.soonest(workload, old.nodes if old else frozenset())) is None:
                return False
            deadline = old.deadline if old else self._now + self._max_hold
            self._put(workload, old, place, deadline, old.forget_at if old else deadline + self._max_hold)
            self._transaction.reads.update(map(node_key, place.nodes.values()))
            fork.keep()
        return True

    def _put(self, workload: Workload, old: HeldRoom | None, place: Place, deadline: int, forget_at: int) -> None:
        if old is not None:
            self._state.put(keys.held_room_key(old), None)
        # The other members do not exist yet, so the record has a copy of each, unless it holds nothing.
        existing = {pod.meta.key for pod in workload.pods}
        pods = [
            WaitingPod(key, pod.meta.uid, place.nodes.get(key, ""), None if key in existing else pod)
            for pod in workload.members
            if (key := pod.meta.key) in existing or place.nodes
        ]
        room = HeldRoom(
            workload.pods[0].meta.key,
            workload.name,
            workload.cluster_queue,
            workload.priority,
            tuple(pods),
            quota=tuple([(*key, amount) for key, amount in sorted(place.quota.items())]),
            borrows=place.borrows,
            expected_start=place.start,
            searched_at=self._now,
            deadline=deadline,
            forget_at=forget_at,
            turn=old.turn if old else 1 + max((each.turn for each in self._rooms.records.values()), default=0),
        )
        self._state.put(keys.held_room_key(room), room)
        if place.nodes:
            self._state.put(keys.held_room_key(room), self._with_counts(room, workload))
