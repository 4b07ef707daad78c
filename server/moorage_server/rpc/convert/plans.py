"""Drain, Preempt and Headroom, between protobuf and the planning layer."""

from __future__ import annotations

from collections.abc import Iterable

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from moorage.v1 import decision_pb2, drain_pb2, headroom_pb2, preempt_pb2, verdict_pb2
from moorage_server.model.errors import InvalidInput
from moorage_server.model.pods import Pod
from moorage_server.model.verdict import Verdict
from moorage_server.planning.drain.eviction_rules import Block
from moorage_server.planning.drain.plan import DrainPlan, NodeDrain
from moorage_server.planning.headroom.fill import Bound
from moorage_server.planning.headroom.leftovers import Why
from moorage_server.planning.headroom.plan import Headroom, Rooms
from moorage_server.preemption.preempt import PreemptPlan
from moorage_server.rpc.convert import requests, responses
from moorage_server.scheduler.demand import Demand

_VERDICTS = {each: verdict_pb2.Verdict.Value(f"VERDICT_{each.name}") for each in Verdict}
_BLOCKS = {each: drain_pb2.BlockerCode.Value(f"BLOCKER_CODE_{each.name}") for each in Block}
_BOUNDS = {each: headroom_pb2.CountBound.Value(f"COUNT_BOUND_{each.name}") for each in Bound}
_WHYS = {each: headroom_pb2.StrandedCause.Value(f"STRANDED_CAUSE_{each.name}") for each in Why}
_WAIVABLE = {number: each for each, number in _BLOCKS.items() if each is not Block.NO_PLACE}
_DIGITS = 6


def waivers(codes: Iterable[drain_pb2.BlockerCode.ValueType]) -> frozenset[Block]:
    for code in codes:
        if code not in _WAIVABLE:
            names = ", ".join(map(drain_pb2.BlockerCode.Name, _WAIVABLE))
            name = drain_pb2.BlockerCode.Name(code) if code in _BLOCKS.values() else code
            raise InvalidInput("waive", f"{name} cannot be waived", f"use {names}")
    return frozenset(_WAIVABLE[code] for code in codes)


def demand_or_mix(message: decision_pb2.Demand) -> Demand:
    if message.manifests or message.devices or message.HasField("gang"):
        return requests.demand(message)
    nodes = frozenset(message.nodes.names) if message.HasField("nodes") else None
    return Demand((), nodes=nodes, policy=requests.policy(message.policy, "demand.policy"))


def fill_drain(response: drain_pb2.DrainResponse, plan: DrainPlan, as_json: bool) -> None:
    response.verdict, response.untried = _VERDICTS[plan.verdict], plan.untried
    for node in plan.nodes:
        _fill_node(response.nodes.add(), node)
    for origin, decision in plan.moves:
        responses.fill_decision(response.moves.add(from_node=origin).decision, decision, as_json)
    for claim in plan.moved_claims():
        message, results = response.claims.add(), claim.allocation.results if claim.allocation else ()
        responses.fill_ref(message.claim, claim.kind, claim.meta.key)
        message.devices.extend(f"{each.driver}/{each.pool}/{each.device}" for each in results)
        for consumer in claim.reserved_for:
            message.reserved_for.add(kind=Pod.kind, namespace=claim.meta.namespace, name=consumer.name)


def fill_preempt(response: preempt_pb2.PreemptResponse, plan: PreemptPlan, demand: Demand, as_json: bool) -> None:
    response.verdict, response.message, response.least_harm = _VERDICTS[plan.verdict], plan.message, plan.least_harm
    responses.fill_answer(response, plan.decided, demand, as_json)
    for victim in plan.victims:
        resident = victim.prey.resident
        message = response.victims.add(
            node=resident.node,
            priority=victim.prey.priority,
            broken_budgets=victim.broken_budgets,
            freed_claims=victim.freed_claims,
            reservation_id=resident.hold.reservation if resident.hold else "",
        )
        responses.fill_ref(message.pod, Pod.kind, *victim.prey.ref)


def fill_headroom(response: headroom_pb2.HeadroomResponse, found: Headroom) -> None:
    response.complete, response.omitted_pods = all(pod.bound is Bound.EXACT for pod in found.pods), found.omitted
    for pod in found.pods:
        shape = pod.shape
        message = response.pods.add(count=pod.count, bound=_BOUNDS[pod.bound], message=pod.message)
        message.pending, message.running, message.stranded_gpus = (
            shape.pending,
            shape.running,
            round(pod.stranded, _DIGITS),
        )
        responses.fill_ref(message.pod, Pod.kind, shape.pod.meta.key, shape.pod.meta.uid)
        responses.add_reasons(message.limits, pod.limits)
    for node in found.nodes:
        entry = response.nodes.add(node=node.name, count=node.count)
        if (cause := node.limit) is not None:
            limit = entry.limit
            limit.code, limit.subject, limit.message, limit.nodes = (
                responses.CODES[cause.code],
                cause.subject,
                cause.phrase,
                1,
            )
        _add_rooms(entry.gpus, node.gpus)
    _add_rooms(response.gpus, found.gpus)


def _fill_node(message: drain_pb2.NodeDrain, node: NodeDrain) -> None:
    message.node, message.verdict = node.name, _VERDICTS[node.verdict]
    message.utilisation, message.busiest = round(node.utilisation, _DIGITS), node.busiest
    message.moving_pods, message.staying_pods = len(node.moving), node.staying
    for blocker in node.blockers:
        entry = message.blockers.add(code=_BLOCKS[blocker.code], subject=blocker.subject, message=blocker.message)
        if blocker.pod is not None:
            responses.fill_ref(entry.pod, Pod.kind, blocker.pod.meta.key, blocker.pod.meta.uid)
        if blocker.refusal is not None:
            responses.fill_decision(entry.refusal, blocker.refusal, as_json=False)


def _add_rooms(target: RepeatedCompositeFieldContainer[headroom_pb2.GpuRoom], rooms: Rooms) -> None:
    for kind, room in sorted(rooms.items()):
        message = target.add(kind=kind, total=room.total, free=round(room.free, _DIGITS))
        message.stranded = round(room.stranded, _DIGITS)
        for why, amount in sorted(room.causes.items(), key=lambda part: (-part[1], part[0].value)):
            message.causes.add(cause=_WHYS[why], amount=round(amount, _DIGITS))
