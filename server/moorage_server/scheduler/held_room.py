"""Says which held room a pod or gang must leave alone, and keeps that room's quota from it.

Held room is kept for the first workload in a queue's line, as the pods that are there end. The nominated pods plugin
keeps its nodes' resources, for every room that is not in `Context.usable_rooms`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from math import inf
from typing import NamedTuple, TypeVar

from moorage_server.model.pods import Pod
from moorage_server.model.policies import DaemonSet
from moorage_server.model.reasons import CannotEvaluate, CauseCode, Unschedulable
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.nominated_pods.index import NominationIndex
from moorage_server.plugins.nominated_pods.rooms import first_in_line
from moorage_server.plugins.quota.accounts import Entry, QueueAccount
from moorage_server.plugins.quota.admission import request_of
from moorage_server.plugins.quota.index import QuotaIndex
from moorage_server.plugins.quota.ledger import entries_of
from moorage_server.plugins.quota.priority import priority_of
from moorage_server.scheduler.cycle import admitted
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.time_limits import longest_limit
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import HeldRoom

T = TypeVar("T")


class KeptQuota(NamedTuple):
    room: HeldRoom
    queue: QueueAccount
    entries: list[Entry]


def has_held_room(state: ClusterState) -> bool:
    return bool(state.index(NominationIndex).rooms.records)


def every_room(state: ClusterState) -> frozenset[str]:
    return frozenset(state.index(NominationIndex).rooms.records)


def usable_rooms(pods: Sequence[Pod], gang: Group | None, context: Context) -> frozenset[str]:
    """The names of the held rooms that these pods, taken together, may use.

    They may if their own room comes first, their priority is higher, or they end before the room is needed (backfill).
    """
    index = context.state.index(NominationIndex).rooms
    if not pods or not (rooms := index.held().values()):
        return frozenset()
    if all(any(owner.kind == DaemonSet.kind for owner in pod.meta.owners) for pod in pods):
        # They can run nowhere else, and the room was found with the node's daemons in place.
        return every_room(context.state)
    priority = min(priority_of(pod, context.state, gang.priority if gang else None) for pod in pods)
    end = inf if context.now is None else context.now + longest_limit(pods)
    own = index.of_pods(pods)
    queue, borrows = _queue_of(pods, context) if any(room.borrows for room in rooms) else (None, True)
    return frozenset(
        room.name
        for room in rooms
        if (own is not None and own.deadline and own.rank <= room.rank)
        or priority > room.priority
        or end <= room.expected_start
        # What a borrower waits for must not keep another queue from its own quota.
        or (room.borrows and queue is not None and queue.name != room.queue and not borrows)
    )


def kept_quota(pods: Sequence[Pod], usable: frozenset[str], context: Context) -> list[KeptQuota]:
    """What the rooms that are not `usable` keep from these pods, beginning with those of their own queue."""
    rooms = [room for room in context.state.index(NominationIndex).rooms.held().values() if room.name not in usable]
    if not rooms or (ledger := context.state.index(QuotaIndex).ledger()) is None:
        return []
    own, borrows = _queue_of(pods, context)
    kept = [
        KeptQuota(room, queue, [("", (flavor, resource), amount) for flavor, resource, amount in room.quota])
        for room in rooms
        if own and (queue := ledger.queues.get(room.queue)) and (queue is own or (borrows and queue.root is own.root))
    ]
    return sorted(kept, key=lambda each: each.queue is not own)


def place_outside_held_room(
    pods: Sequence[Pod],
    gang: Group | None,
    context: Context,
    place: Callable[[], T],
    decisions_of: Callable[[T], Iterable[Decision]],
) -> T:
    """Call `place` so that it takes neither the room nor the quota that is held for workloads ahead in line."""
    if not context.state.index(NominationIndex).rooms.held():
        return place()
    usable = usable_rooms(pods, gang, context)
    kept_quotas = kept_quota(pods, usable, context)
    with ExitStack() as undo:
        undo.callback(setattr, context, "usable_rooms", context.usable_rooms)
        context.usable_rooms = usable
        for kept in kept_quotas:
            undo.enter_context(kept.queue.charged(kept.entries))
        result = place()
    if kept_quotas:
        note = f"That counts the quota kept for {first_in_line(kept_quotas[0].room)}."
        for decision in decisions_of(result):
            if any(cause.code is CauseCode.QUOTA for cause, _ in decision.funnel):
                decision.message = f"{decision.message.removesuffix('.')}. {note}"
    return result


def _queue_of(pods: Sequence[Pod], context: Context) -> tuple[QueueAccount | None, bool]:
    """The pods' one ClusterQueue, if they have one, and whether they borrow in whichever flavor they all take."""
    context = replace(context, defer_queued=False)
    try:
        requests = [request for pod in pods if (request := request_of(admitted(pod, context), context))]
    except (Unschedulable, CannotEvaluate):
        return None, True
    if not requests:
        return None, True
    queue = requests[0].queue
    if any(request.queue is not queue for request in requests):
        return queue, True
    for group in {group for request in requests for group in request.flavors}:
        users = [request for request in requests if group in request.flavors]
        charge = tuple([part for request in users for part in request.charge])
        options: Iterable[list[Entry]] = (entries_of(charge, queue, {group: name}) for name in users[0].flavors[group])
        if all(map(queue.would_borrow, options)):
            return queue, True
    return queue, False
