"""The messages of QueueService. `take_listing` runs on the cluster's state, and `parts` once that is free again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import ceil, inf

from moorage.v1 import queue_pb2 as pb
from moorage_server.model.pods import Pod
from moorage_server.model.quantity import NANO
from moorage_server.model.queues import ClusterQueue
from moorage_server.plugins.nominated_pods.index import NominationIndex
from moorage_server.plugins.quota.admission import why_inactive
from moorage_server.plugins.quota.index import QuotaIndex
from moorage_server.queues.line import may_preempt, waiting_line
from moorage_server.queues.tree import QueueRow, rows_of
from moorage_server.queues.workloads import WaitReason, Workload, waiting_workloads
from moorage_server.reservations.reserve import context_for
from moorage_server.rpc.convert import responses
from moorage_server.rpc.convert.message_size import PART_BYTES, SizeBudget
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.time_limits import longest_limit
from moorage_server.state.records import HeldRoom
from moorage_server.state.transaction import Transaction
from moorage_store import Position

_REASONS = {reason: pb.WaitReason.Value(f"WAIT_REASON_{reason.name}") for reason in WaitReason}
_MAX_INT64 = 2**63 - 1
_MAX_LISTED_PODS = 10_000
"""With the longest names, this many are about 3.6 MB."""


@dataclass(slots=True)
class Listing:
    now: int
    fair_sharing: bool
    enforced: bool = False
    queues: list[QueueRow] = field(default_factory=list)
    inactive: dict[str, str] = field(default_factory=dict)
    """Why each ClusterQueue that admits nothing does not, by name. Those that cannot be read have no row."""
    line: list[tuple[Workload, HeldRoom | None]] = field(default_factory=list)


def take_listing(transaction: Transaction, request: pb.ListQueuesRequest, demand: Demand) -> Listing:
    state, context = transaction.state, context_for(transaction, demand)
    listing = Listing(transaction.now, bool(state.settings.fair_sharing))
    if (ledger := state.index(QuotaIndex).ledger()) is None:
        return listing
    names = {*ledger.queues, *(each.key for each in state.unreadable.values() if each.kind == ClusterQueue.kind)}
    if request.namespace:
        names &= {local.cluster_queue for local in ledger.local_queues.get(request.namespace, {}).values()}
    if request.cluster_queue:
        names &= {request.cluster_queue}
    workloads = waiting_workloads(ledger, context, request.scheduler_name)
    listing.enforced, listing.queues = True, rows_of(names, ledger, workloads)
    listing.inactive = {name: why for name in sorted(names) if (why := why_inactive(name, ledger, state))}
    if limit := request.limit if request.HasField("limit") else len(workloads):
        rooms = state.index(NominationIndex).rooms
        shown = [
            each
            for each in waiting_line(workloads, ledger, context, try_placement=request.try_placement)
            if request.namespace in ("", each.namespace) and request.cluster_queue in ("", each.cluster_queue)
        ]
        listing.line = [(each, rooms.held().get(each.pods[0].meta.key)) for each in shown[:limit]]
    return listing


def parts(listing: Listing, position: Position) -> Iterator[pb.ListQueuesResponse]:
    part = pb.ListQueuesResponse(revision=position.revision, history=responses.history(position))
    part.enforced, part.fair_sharing = listing.enforced, listing.fair_sharing
    part.time.FromMicroseconds(listing.now)
    budget = SizeBudget(PART_BYTES)
    for name, item in _items(listing):
        if not budget.takes(item):
            yield part
            part = pb.ListQueuesResponse()
            budget.restart_with(item)
        getattr(part, name).append(item)
    yield part


def held_room_message(room: HeldRoom) -> pb.HeldRoom:
    message = pb.HeldRoom(workload=room.workload, cluster_queue=room.queue, nodes=sorted(room.nodes))
    message.expire_time.FromMicroseconds(room.deadline)
    if room.expected_start:
        message.expected_start.FromMicroseconds(room.expected_start)
    return message


def _items(listing: Listing) -> Iterator[tuple[str, pb.Queue | pb.WaitingWorkload]]:
    inactive = dict(listing.inactive)
    for message in map(_queue_message, listing.queues):
        if not message.is_cohort:
            message.inactive_because = inactive.pop(message.name, "")
        yield "queues", message
    yield from (("queues", pb.Queue(name=name, inactive_because=why)) for name, why in inactive.items())
    yield from (("workloads", _workload_message(*each)) for each in listing.line)


def _queue_message(row: QueueRow) -> pb.Queue:
    spec, share = row.spec, row.share.value
    message = pb.Queue(name=row.name, is_cohort=True, parent=spec.parent if spec else "", pending_workloads=row.pending)
    message.share = ceil(share) if share < _MAX_INT64 else _MAX_INT64
    message.weight = spec.weight / NANO if spec else 1
    if isinstance(spec, ClusterQueue):
        message.is_cohort, message.strict_fifo = False, spec.strict_fifo
        message.stop_policy = "" if spec.stop_policy == "None" else spec.stop_policy
    for flavor, resource, quota, used, free, limits in row.resources:
        use = message.resources.add(flavor=flavor, resource=resource, quota=quota / NANO, used=used / NANO)
        use.borrowed, use.free = max(used - quota, 0) / NANO, free / NANO
        if limits and limits.borrowing_limit is not None:
            use.borrowing_limit = limits.borrowing_limit / NANO
        if limits and limits.lending_limit is not None:
            use.lending_limit = limits.lending_limit / NANO
    return message


def _workload_message(workload: Workload, room: HeldRoom | None) -> pb.WaitingWorkload:
    message = pb.WaitingWorkload(
        name=workload.name,
        namespace=workload.namespace,
        local_queue=workload.local_queue,
        cluster_queue=workload.cluster_queue,
        priority=workload.priority,
        reason=_REASONS[workload.reason],
        message=workload.message,
        borrows=workload.borrows,
        held_room=held_room_message(room) if room else None,
    )
    for pod in workload.pods[:_MAX_LISTED_PODS]:
        meta = pod.meta
        message.pods.add(kind=Pod.kind, namespace=meta.namespace, name=meta.name, uid=meta.uid)
    if workload.created < inf:
        message.create_time.seconds = int(workload.created)
    if need := workload.need:
        message.strict_fifo, message.may_preempt = need.queue.spec.strict_fifo, may_preempt(need.queue)
    if (limit := longest_limit(workload.members)) < inf:
        message.time_limit.FromMicroseconds(int(limit))
    return message
