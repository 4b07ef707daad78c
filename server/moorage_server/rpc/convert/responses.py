"""Writes the server's results into the protobuf messages that several responses share.

A decision is the answer for one pod: its node and devices, or why it does not fit. A hold is the place that a
reservation keeps for one pod. Messages are filled in place, which saves copying them. `as_json` sends claim allocations
as JSON text instead of as protobuf Structs.
"""

from __future__ import annotations

from collections.abc import Iterable

import msgspec
from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from moorage.v1 import common_pb2, decision_pb2, hold_pb2, make_room_pb2, placement_pb2, preempt_pb2, scale_up_pb2
from moorage_server.manifests import Skipped
from moorage_server.manifests.compute_domains import is_compute_domain
from moorage_server.manifests.demand import is_workload
from moorage_server.model.base import KubeObject
from moorage_server.model.pods import Pod
from moorage_server.model.quantity import format_comparable
from moorage_server.model.reasons import Cause, CauseCode, Reason
from moorage_server.plugins import group_resources
from moorage_server.plugins.dra.index.claims import EXTENDED_ENTRY
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.placement import Decisions
from moorage_server.state import keys
from moorage_server.state.records import GangOutcome, Hold, Outcome, Phase, Reservation
from moorage_store import Position

CODES = {code: decision_pb2.ReasonCode.Value(f"REASON_CODE_{code.name}") for code in CauseCode}
_NOT_STORED = "its kind does not matter to placement"
_TEMPLATE_NEEDED = "Moorage reads the ResourceClaimTemplate that its controller creates, so include or apply that"
_POOL_AS_TEMPLATE = "only scale-up reads its kind, and only among the templates"
_NOT_USED_BY_DEMAND = "a demand does not use its kind; Apply stores what belongs to the cluster"
_NO_PODS = "it creates no pods, because its count is 0"
_KUSTOMIZE_GROUP = "kustomize.config.k8s.io/"
_NOT_BUILT = "the files beside it are read as they are; to apply it, give the output of `kubectl kustomize`"
_OUTCOMES = {outcome: decision_pb2.Outcome.Value(f"OUTCOME_{outcome.name}") for outcome in Outcome}
_PHASES = {phase: hold_pb2.HoldPhase.Value(f"HOLD_PHASE_{phase.name}") for phase in Phase}
_MAX_INT64 = 2**63 - 1


def history(position: Position) -> str:
    """A response's `history` field: the commit's random id. It lets a later call detect that the store lost commits."""
    return f"{position.identity}.{position.lineage}" if position.lineage else position.identity


def int64(amount: int) -> int:
    """Clamps an amount to protobuf's range. Pods that others have bound can overfill a node by any amount."""
    return max(-_MAX_INT64, min(amount, _MAX_INT64))


def fill_ref(message: common_pb2.ObjectRef, kind: str, key: str, uid: str = "") -> None:
    """`key` is "namespace/name", or just the name for a cluster-scoped object."""
    message.kind = kind
    message.namespace, _, message.name = key.rpartition("/")
    if uid:
        message.uid = uid


def add_skipped(
    target: RepeatedCompositeFieldContainer[common_pb2.Skipped], obj: KubeObject | Skipped, why: str
) -> None:
    message = target.add(reason=why)
    if isinstance(obj, Skipped):
        message.object.kind, message.object.namespace, message.object.name = obj.kind, obj.namespace, obj.name
        if obj.api_version.startswith(_KUSTOMIZE_GROUP):
            message.reason = _NOT_BUILT
    else:
        fill_ref(message.object, obj.kind, obj.meta.key, obj.meta.uid)


def why_not_stored(obj: Skipped) -> str:
    if obj.kind == "NodePool" and obj.api_version.startswith("karpenter.sh/"):
        return _POOL_AS_TEMPLATE
    return _TEMPLATE_NEEDED if is_compute_domain(obj) else _NOT_STORED


def fill_answer(
    response: placement_pb2.AllocateResponse
    | placement_pb2.ReserveResponse
    | preempt_pb2.PreemptResponse
    | make_room_pb2.MakeRoomResponse
    | scale_up_pb2.ScaleUpResponse,
    decided: Decisions,
    demand: Demand,
    as_json: bool,
) -> None:
    """Adds the decision for each pod, the result for each gang, and the request's objects that were not used."""
    add = response.decisions.add
    for decision in decided.decisions:
        fill_decision(add(), decision, as_json)
    for gang in decided.gangs:
        _fill_gang(response.gangs.add(), gang)
    add_unused(response.skipped, demand)


def _fill_gang(message: decision_pb2.GangOutcome, gang: GangOutcome) -> None:
    message.pod_group, message.name, message.message = gang.pod_group, gang.name, gang.message
    message.placed, message.needed, message.fitted = gang.placed, gang.needed, gang.fitted
    message.topology_key, message.domain, message.proven_best = gang.topology_key, gang.domain, gang.proven_best
    for level, count in gang.domains_used:
        message.domains_used.add(level=level, count=count)
    for fit in gang.closest:
        message.closest.add(domain=fit.domain, fitted=fit.fitted, lacking=fit.lacking)


def add_unused(target: RepeatedCompositeFieldContainer[common_pb2.Skipped], demand: Demand) -> None:
    """Names each object of a request that had no part in the answer."""
    for obj in demand.skipped:
        add_skipped(target, obj, _NO_PODS if isinstance(obj, Skipped) and is_workload(obj) else _NOT_USED_BY_DEMAND)
    for obj, why in demand.overridden:
        add_skipped(target, obj, why)


def fill_decision(message: decision_pb2.Decision, decision: Decision, as_json: bool) -> None:
    fill_ref(message.pod, Pod.kind, decision.key, decision.uid)
    message.outcome = _OUTCOMES[decision.outcome]
    message.node = decision.node
    if decision.gang:
        message.gang = decision.gang
    if (hold := decision.hold) is None:
        _fill_refusal(message, decision)
        return
    if hold.placeholder:
        message.placeholder = True
    if hold.planned:
        message.planned = True
    if hold.claims or hold.bindings:
        _fill_claims_and_volumes(message, hold, as_json)
    if hold.extra_resources:
        message.extra_node_allocatable_resources_json = hold.extra_resources.decode()
    if hold.groups:
        message.groups.annotation = hold.groups
        for container, sources in group_resources.assignments(hold.groups).items():
            message.groups.containers[container].allocate_from.update(sources)
    for candidate in decision.candidates:
        message.candidates.add(node=candidate.node, score=candidate.score, parts=dict(candidate.parts))
    _fill_search_statistics(message, decision)


def fill_hold(message: hold_pb2.Hold, hold: Hold, volumes_bound: bool = False) -> None:
    fill_ref(message.pod, Pod.kind, hold.pod.meta.key, hold.pod.meta.uid)
    message.node, message.reservation_id, message.phase = hold.node, hold.reservation, _PHASES[hold.phase]
    message.displaced, message.volumes_bound, message.placeholder = hold.displaced, volumes_bound, hold.placeholder
    message.planned = hold.planned
    if hold.replaces:
        fill_ref(message.replaces, Pod.kind, *hold.replaces)
    _fill_claims_and_volumes(message, hold, as_json=True)
    for victim in hold.victims:
        fill_ref(message.victims.add(), Pod.kind, victim.key, victim.uid)


def fill_reservation(message: hold_pb2.Reservation, reservation: Reservation, leased: bool) -> None:
    """`leased` says that some of its holds are unconfirmed. Only then does the reservation have an expiry time."""
    message.id, message.owner, message.request_id = reservation.id, reservation.owner, reservation.request_id
    message.ended = reservation.end_cause
    if leased and reservation.deadline:
        message.expire_time.FromMicroseconds(reservation.deadline)
    if gang := next((gang for gang in reservation.gangs if gang.placed), None):
        message.topology_key, message.domain = gang.topology_key, gang.domain


def add_reasons(
    target: RepeatedCompositeFieldContainer[decision_pb2.Reason], node_counts: Iterable[tuple[Cause, int]]
) -> None:
    """Adds each reason with the number of nodes that it ruled out, as in "3 Insufficient cpu"."""
    for cause, nodes in node_counts:
        target.add(code=CODES[cause.code], subject=cause.subject, message=cause.phrase, nodes=nodes)


def _fill_refusal(message: decision_pb2.Decision, decision: Decision) -> None:
    """Writes why a pod was not placed, including the near misses: the nodes that came closest to fitting."""
    message.message, message.reservation_id = decision.message, decision.reservation
    message.preemption_cannot_help = decision.preemption_cannot_help
    add_reasons(message.reasons, decision.funnel)
    for miss in decision.near_misses:
        failures = message.near_misses.add(node=miss.node).failures
        for reason in miss.reasons:
            fill_failure(failures.add(), reason)
    _fill_search_statistics(message, decision)


def fill_failure(message: decision_pb2.Failure, reason: Reason) -> None:
    """Writes why one node does not fit. For a device request, that includes how many devices each check left."""
    message.code, message.subject, message.message = CODES[reason.cause.code], reason.cause.subject, reason.detail
    if reason.wanted is not None:
        message.wanted = int64(reason.wanted)
    if reason.available is not None:
        message.available = int64(reason.available)
    if reason.wanted is not None and reason.available is not None and (short := reason.wanted - reason.available) > 0:
        message.shortfall = format_comparable(reason.cause.subject, reason.wanted, short)[1]
    message.holders.extend(reason.holders)
    for funnel in reason.funnels:
        request = message.requests.add(claim=funnel.claim, request=funnel.request, holders=funnel.holders)
        request.wanted = min(funnel.wanted, 2**32 - 1)
        for step, left in funnel.steps:
            request.steps.add(step=step, left=left)


def _fill_search_statistics(message: decision_pb2.Decision, decision: Decision) -> None:
    if (statistics := decision.search) is not None:
        search = message.search
        search.steps, search.backtracks, search.pruned = statistics.steps, statistics.backtracks, statistics.pruned


def _fill_claims_and_volumes(message: decision_pb2.Decision | hold_pb2.Hold, hold: Hold, as_json: bool) -> None:
    for held in hold.claims:
        claim = message.claims.add()
        claim.name, claim.pod_claim_name = held.told_name or held.key.rpartition("/")[2], held.entry
        if as_json:
            claim.allocation_json = held.allocation.text.decode()
        else:
            claim.allocation.update(msgspec.json.decode(held.allocation.text))
        if not held.reserves_devices:
            claim.already_allocated = True
        if held.entry == EXTENDED_ENTRY and held.copy is not None:
            claim.generated_claim_json = msgspec.json.encode(held.copy.document()).decode()
    for binding in hold.bindings:
        name = keys.split_object_key(binding.claim)[1]
        message.volumes.add(claim=name, volume=binding.volume, selected_node="" if binding.volume else binding.node)
