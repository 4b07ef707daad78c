"""Retries of Reserve: recognising a repeated request, and repeating its first answer.

The digest and the details are stored with the reservation, so a later release must compute and read them alike. Both
are therefore spelled out field by field, and neither depends on how a class or one of its fields is named.

A hold is the room that Reserve keeps for one pod, and a reservation is the set of holds that one Reserve call made. A
demand is the pods and options of the request. The digest is a hash of the request, and the details are the reasons,
search statistics and gangs of its decisions. `position` is a pod's index in the request.
"""

from __future__ import annotations

from collections.abc import Sequence
from hashlib import blake2b

import msgspec

from moorage_server.manifests.workloads.markings.digests import digested_bytes
from moorage_server.model.base import Json
from moorage_server.model.call_errors import PreconditionFailed
from moorage_server.model.claims import DeviceResult
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.placement_policy import Policy
from moorage_server.model.reasons import Cause, CauseCode, Reason, RequestFunnel
from moorage_server.model.statistics import Statistics
from moorage_server.reservations import leases
from moorage_server.scheduler.decision import Decision, NearMiss
from moorage_server.scheduler.demand import Demand, Gang, Subgroup, TopologyRequest
from moorage_server.scheduler.placement import Decisions
from moorage_server.state import keys, stored
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import Hold, Outcome, Phase, Reservation
from moorage_server.state.transaction import Transaction

_DETAILS = msgspec.json.Decoder(list[stored.StoredMemberDetails])
_MAX_DETAILS_BYTES = 256 << 10
"""Larger details are not kept, because every Renew writes them again."""
_POLICY_NAMES = {Policy.SPREAD: "SPREAD", Policy.PACK: "PACK", Policy.LEAST_FRAGMENTATION: "LEAST_FRAGMENTATION"}


def request_digest(demand: Demand, replaces: str, victims: Sequence[leases.PodRef], plan: Json | None = None) -> bytes:
    """A hash that tells a retry from a different request with the same request id.

    A new option may enter the hash only when it is set. Otherwise retries of stored requests would no longer match.
    """
    options: list[object] = [
        None if demand.nodes is None else sorted(demand.nodes),
        _POLICY_NAMES[demand.policy],
        None if demand.gang is None else _gang_for_digest(demand.gang),
        [(claim, [_device_for_digest(device) for device in demand.chosen[claim]]) for claim in sorted(demand.chosen)],
        replaces,
        [(key, uid) for key, uid in victims],
    ]
    if demand.ignore_gang_markings:
        options.append("ignore_gang_markings")
    if demand.add_pending_members:
        options.append("add_pending_members")
    if demand.excluded_nodes:
        options.append({"excluded_nodes": sorted(demand.excluded_nodes)})
    if demand.avoided_devices:
        options.append({"avoided_devices": sorted(demand.avoided_devices)})
    if demand.spread_replicas:
        options.append("spread_replicas")
    if plan is not None:
        options.append({"plan": plan})
    if demand.defer_queued:
        options.append("defer_queued")
    objects = [digested_bytes(obj) for obj in (*demand.pods, *demand.supplied.values())]
    return blake2b(b"".join(objects) + msgspec.json.encode(options), digest_size=16).digest()


def encode_details(decisions: Sequence[Decision]) -> bytes:
    """The typed reasons, search statistics and gangs of an answer's decisions, to be stored for its retries."""
    details: list[stored.StoredDetails] = []
    gangs_only, gang = [], ""
    for position, decision in enumerate(decisions):
        if decision.gang != gang:
            gang = decision.gang
            own = _store_details(position, decision)
            details.append(stored.StoredMemberDetails(position, own.funnel, own.near_misses, own.search, gang))
            gangs_only.append(stored.StoredMemberDetails(position, [], [], None, gang))
        elif decision.funnel or decision.search:
            details.append(_store_details(position, decision))
    encodings = (msgspec.json.encode(each) for each in (details, gangs_only) if each)
    return next((encoded for encoded in encodings if len(encoded) <= _MAX_DETAILS_BYTES), b"")


def encode_gangs(decisions: Sequence[Decision]) -> bytes:
    """The details for a reservation without a request id. It has no retries, but TakeOver needs its holds' gangs."""
    return encode_details(
        [Decision(each.key, each.uid, each.outcome, gang=each.gang) for each in decisions if each.hold]
    )


def first_answer(transaction: Transaction, first: Reservation, digest: bytes) -> Decisions:
    """The answer that the request got when it made this reservation.

    Every hold must still be valid: answering "placed" for one that has ended would give its devices out twice.
    """
    if digest != first.digest:
        problem = f"{quote(first.request_id)} was used for a different demand, by reservation {first.id}"
        raise InvalidInput("request_id", problem, "give each demand an id of its own, and retry it unchanged")
    transaction.reads.add(keys.reservation_key(first.id))
    holds = transaction.state.holds.of_reservation(first)
    if cause := _why_invalid(transaction.state, first, holds):
        raise PreconditionFailed(
            f"request {quote(first.request_id)} made reservation {first.id}, which no longer stands: {cause}; "
            "reserve again with a new request_id"
        )
    decisions = [Decision(hold.pod.meta.key, hold.pod.meta.uid, Outcome.PLACED, hold.node, hold) for hold in holds]
    for other in first.other_answers:
        decision = Decision(other.key, other.uid, other.outcome, other.node, None, other.message)
        decision.reservation, decision.preemption_cannot_help = other.reservation, other.preemption_cannot_help
        decisions.insert(other.position, decision)
    stored_details, gang = {each.position: each for each in _DETAILS.decode(first.details or b"[]")}, ""
    for position, decision in enumerate(decisions):
        if details := stored_details.get(position):
            _restore_details(details, decision)
            gang = gang if details.gang is None else details.gang
        decision.gang = gang
    return Decisions(decisions, list(first.gangs))


def gangs_by_hold(reservation: Reservation) -> dict[str, str]:
    """By hold id, the name of the gang that each pod was decided with. It is empty for a pod that was decided alone."""
    unheld = {other.position for other in reservation.other_answers}
    starts = {each.position: each.gang for each in _DETAILS.decode(reservation.details or b"[]")}
    names, gang = [], ""
    for position in range(len(reservation.holds) + len(unheld)):
        gang = gang if (name := starts.get(position)) is None else name
        if position not in unheld:
            names.append(gang)
    return dict(zip(reservation.holds, names, strict=True))


def _why_invalid(state: ClusterState, reservation: Reservation, holds: Sequence[Hold]) -> str | None:
    if reservation.end_cause:
        return reservation.end_cause
    if reservation.expired:
        return leases.EXPIRED
    if len(holds) < len(reservation.holds):
        return "some of its holds have ended"
    for hold in holds:
        meta = hold.pod.meta
        bound = state.observed_pod(meta.key, meta.uid) if hold.phase is Phase.BOUND else None
        if bound is not None and bound.node != hold.node:
            return f"{meta.key} was bound to {bound.node} instead"
        if hold.displaced:
            return f"the hold of {meta.key} is displaced: {hold.displaced}"
    return None


def _gang_for_digest(gang: Gang) -> Json:
    form: Json = {"topology_key": gang.topology_key, "min_count": gang.min_count, "join": gang.join}
    if gang.subgroups or gang.topology != TopologyRequest():
        form["tree"] = _tree_for_digest(gang)
    return form


def _tree_for_digest(group: Gang | Subgroup) -> list[object]:
    levels = group.topology
    subgroups = [(each.name, each.pods, each.min_count, _tree_for_digest(each)) for each in group.subgroups]
    return [levels.topology, levels.required_level, levels.preferred_level, group.min_subgroups, subgroups]


def _device_for_digest(device: DeviceResult) -> Json:
    return {
        "request": device.request,
        "driver": device.driver,
        "pool": device.pool,
        "device": device.device,
        "admin": device.admin,
        "share_id": device.share_id,
        "consumed": device.consumed,
        "binding_conditions": device.binding_conditions,
        "binding_failure_conditions": device.binding_failure_conditions,
        "counters": device.counters,
    }


def _store_details(position: int, decision: Decision) -> stored.StoredDetails:
    search = decision.search
    return stored.StoredDetails(
        position,
        [(_store_cause(cause), nodes) for cause, nodes in decision.funnel],
        [stored.StoredNearMiss(miss.node, tuple(map(_store_reason, miss.reasons))) for miss in decision.near_misses],
        None if search is None else stored.StoredStatistics(search.steps, search.backtracks, search.pruned),
    )


def _restore_details(details: stored.StoredDetails, decision: Decision) -> None:
    search = details.search
    decision.funnel = [(_restore_cause(cause), nodes) for cause, nodes in details.funnel]
    decision.near_misses = [
        NearMiss(miss.node, tuple(map(_restore_reason, miss.reasons))) for miss in details.near_misses
    ]
    decision.search = None if search is None else Statistics(search.steps, search.backtracks, search.pruned)


def _store_cause(cause: Cause) -> stored.StoredCause:
    return stored.StoredCause(cause.code.value, cause.subject, cause.phrase)


def _restore_cause(form: stored.StoredCause) -> Cause:
    return Cause(CauseCode(form.code), form.subject, form.phrase)


def _store_reason(reason: Reason) -> stored.StoredReason:
    funnels = tuple(
        stored.StoredRequestFunnel(f.claim, f.request, f.wanted, f.steps, f.holders) for f in reason.funnels
    )
    return stored.StoredReason(
        _store_cause(reason.cause), reason.detail, reason.wanted, reason.available, reason.holders, funnels
    )


def _restore_reason(form: stored.StoredReason) -> Reason:
    funnels = tuple(RequestFunnel(f.claim, f.request, f.wanted, f.steps, f.holders) for f in form.funnels)
    return Reason(_restore_cause(form.cause), form.detail, form.wanted, form.available, form.holders, funnels)
