"""Converts the requests and results of the Drain, Preempt and Headroom RPCs, for PlanningService.

Drain plans how to empty nodes, Preempt chooses pods to evict, and Headroom counts how many more copies of a pod fit.
Each `fill_*` function writes a plan into a response in place. `as_json` sends claim allocations as JSON text instead of
as protobuf Structs.

A demand is a request's pods and placement options. A blocker is a reason why a node cannot be drained. In Headroom, a
shape is a kind of pod that is counted, and a stranded GPU is one that is free but that those pods cannot use.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from moorage.v1 import decision_pb2, drain_pb2, headroom_pb2, preempt_pb2, verdict_pb2
from moorage_server.model.errors import InvalidInput
from moorage_server.model.pod_workloads import workload_of
from moorage_server.model.pods import Pod
from moorage_server.model.verdict import Verdict
from moorage_server.planning.drain.destinations import EmptyNodes
from moorage_server.planning.drain.eviction_rules import Blocker, BlockerCode
from moorage_server.planning.drain.moves import Move
from moorage_server.planning.drain.node_drain import NodeDrain
from moorage_server.planning.drain.plan import DrainPlan
from moorage_server.planning.headroom.fill import CountBound
from moorage_server.planning.headroom.leftovers import StrandedCause
from moorage_server.planning.headroom.plan import GpuRoomByKind, Headroom
from moorage_server.preemption.preempt import PreemptPlan
from moorage_server.preemption.running_gangs import BrokenGang
from moorage_server.reservations.placeholders import for_caller
from moorage_server.rpc.convert import requests, responses
from moorage_server.scheduler.demand import Demand

VERDICTS = {each: verdict_pb2.Verdict.Value(f"VERDICT_{each.name}") for each in Verdict}
_BLOCKER_CODES = {each: drain_pb2.BlockerCode.Value(f"BLOCKER_CODE_{each.name}") for each in BlockerCode}
_COUNT_BOUNDS = {each: headroom_pb2.CountBound.Value(f"COUNT_BOUND_{each.name}") for each in CountBound}
_STRANDED_CAUSES = {each: headroom_pb2.StrandedCause.Value(f"STRANDED_CAUSE_{each.name}") for each in StrandedCause}
_WAIVABLE = {number: each for each, number in _BLOCKER_CODES.items() if each is not BlockerCode.NO_PLACE}
_EMPTY_NODES = {drain_pb2.EmptyNodes.Value(f"EMPTY_NODES_{each.name}"): each for each in EmptyNodes}
_DECIMAL_PLACES = 6


def waivers(codes: Iterable[drain_pb2.BlockerCode.ValueType]) -> frozenset[BlockerCode]:
    """Parses the reasons against eviction that a Drain request says to ignore."""
    for code in codes:
        if code not in _WAIVABLE:
            names = ", ".join(map(drain_pb2.BlockerCode.Name, _WAIVABLE))
            name = drain_pb2.BlockerCode.Name(code) if code in _BLOCKER_CODES.values() else code
            raise InvalidInput("waive", f"{name} cannot be waived", f"use {names}")
    return frozenset(_WAIVABLE[code] for code in codes)


def empty_nodes(number: drain_pb2.EmptyNodes.ValueType) -> EmptyNodes:
    if number and number not in _EMPTY_NODES:
        names = ", ".join(map(drain_pb2.EmptyNodes.Name, _EMPTY_NODES))
        raise InvalidInput("empty_nodes", f"{number} is not known", f"use {names}")
    return _EMPTY_NODES.get(number, EmptyNodes.IF_NEEDED)


def headroom_demand(message: decision_pb2.Demand) -> Demand:
    """Parses the pods to count. With none, the demand is empty, and Headroom counts the cluster's common pods."""
    if message.manifests or message.devices or message.what_if or message.HasField("gang"):
        return requests.demand(message)
    nodes = frozenset(message.nodes.names) if message.HasField("nodes") else None
    return Demand(
        (),
        nodes=nodes,
        policy=requests.policy(message.policy, "demand.policy"),
        excluded_nodes=frozenset(message.excluded_nodes),
    )


def fill_drain(response: drain_pb2.DrainResponse, plan: DrainPlan, as_json: bool) -> None:
    response.verdict, response.untried, response.no_budgets = VERDICTS[plan.verdict], plan.untried, plan.no_budgets
    add_broken_gangs(response.broken_gangs, plan.broken_gangs)
    response.filled_nodes.extend(plan.filled_nodes)
    for node in plan.nodes:
        _fill_node(response.nodes.add(), node)
    for move in plan.moves:
        fill_move(response.moves.add(), move, as_json)
    for claim in plan.moved_claims():
        message, results = response.claims.add(), claim.allocation.results if claim.allocation else ()
        responses.fill_ref(message.claim, claim.kind, claim.meta.key)
        message.devices.extend(f"{each.driver}/{each.pool}/{each.device}" for each in results)
        for consumer in claim.reserved_for:
            message.reserved_for.add(kind=Pod.kind, namespace=claim.meta.namespace, name=consumer.name)


def fill_move(message: drain_pb2.Move, move: Move, as_json: bool) -> None:
    message.from_node = move.origin.node
    responses.fill_decision(message.decision, move.decision, as_json)
    _fill_disturbed_pod(message, move.origin.pod, move.gpus)


def fill_preempt(
    response: preempt_pb2.PreemptResponse, plan: PreemptPlan, gpus: Sequence[float], demand: Demand, as_json: bool
) -> None:
    """`gpus` has an entry for each victim."""
    response.verdict, response.message, response.least_harm = VERDICTS[plan.verdict], plan.message, plan.least_harm
    responses.fill_answer(response, for_caller(plan.decided, demand), demand, as_json)
    add_broken_gangs(response.broken_gangs, plan.broken_gangs)
    for victim, its_gpus in zip(plan.victims, gpus, strict=True):
        pod_info = victim.candidate.pod_info
        message = response.victims.add(
            node=pod_info.node,
            priority=victim.candidate.priority,
            gang=victim.gang,
            cluster_queue=victim.cluster_queue,
            reason=victim.reason,
            broken_budgets=victim.broken_budgets,
            freed_claims=victim.freed_claims,
            reservation_id=pod_info.hold.reservation if pod_info.hold else "",
        )
        _fill_disturbed_pod(message, pod_info.pod, its_gpus)


def fill_headroom(response: headroom_pb2.HeadroomResponse, found: Headroom) -> None:
    response.complete, response.omitted_pods = all(pod.bound is CountBound.EXACT for pod in found.pods), found.omitted
    for pod in found.pods:
        shape = pod.shape
        message = response.pods.add(count=pod.count, bound=_COUNT_BOUNDS[pod.bound], message=pod.message)
        message.pending, message.running = shape.pending, shape.running
        message.gang, message.gang_size = pod.gang, pod.gang_size
        message.stranded_gpus = round(pod.stranded, _DECIMAL_PLACES)
        responses.fill_ref(message.pod, Pod.kind, shape.pod.meta.key, shape.pod.meta.uid)
        responses.add_reasons(message.limits, pod.limits)
    for node in found.nodes:
        entry = response.nodes.add(node=node.name, count=node.count)
        if (cause := node.limit) is not None:
            entry.limit.code, entry.limit.subject = responses.CODES[cause.code], cause.subject
            entry.limit.message, entry.limit.nodes = cause.phrase, 1
        _add_gpu_totals(entry.gpus, node.gpus)
    _add_gpu_totals(response.gpus, found.gpus)
    if use := found.pending:
        response.pending.pods, response.pending.bound = use.pods, _COUNT_BOUNDS[use.bound]
        response.pending.taken.update({kind: round(each, _DECIMAL_PLACES) for kind, each in use.taken.items() if each})


def add_broken_gangs(
    target: RepeatedCompositeFieldContainer[decision_pb2.BrokenGang], gangs: Iterable[BrokenGang]
) -> None:
    for gang in gangs:
        target.add(name=gang.name, pod_group=gang.pod_group, members=gang.members, evicted=gang.evicted)


def _fill_disturbed_pod(message: drain_pb2.Move | preempt_pb2.Victim, pod: Pod, gpus: float) -> None:
    responses.fill_ref(message.pod, Pod.kind, pod.meta.key, pod.meta.uid)
    message.gpus = round(gpus, _DECIMAL_PLACES)
    kind, name = workload_of(pod.meta)
    if name:
        message.owner.kind, message.owner.namespace, message.owner.name = kind, pod.meta.namespace, name
    # Neither field is validated when a pod is stored.
    with suppress(ValueError, OverflowError):
        message.start_time.FromDatetime(datetime.fromisoformat(pod.start_time or pod.meta.created))


def _fill_node(message: drain_pb2.NodeDrain, node: NodeDrain) -> None:
    message.node, message.verdict = node.name, VERDICTS[node.verdict]
    message.utilisation, message.busiest = round(node.utilisation, _DECIMAL_PLACES), node.busiest
    message.moving_pods, message.staying_pods = len(node.moving), len(node.staying)
    add_blockers(message.blockers, node.blockers)


def add_blockers(target: RepeatedCompositeFieldContainer[drain_pb2.Blocker], blockers: Iterable[Blocker]) -> None:
    for blocker in blockers:
        entry = target.add(code=_BLOCKER_CODES[blocker.code], subject=blocker.subject, message=blocker.message)
        if blocker.pod is not None:
            responses.fill_ref(entry.pod, Pod.kind, blocker.pod.meta.key, blocker.pod.meta.uid)
            entry.pod_node = blocker.pod.node
        if blocker.refusal is not None:
            responses.fill_decision(entry.refusal, blocker.refusal, as_json=False)


def _add_gpu_totals(target: RepeatedCompositeFieldContainer[headroom_pb2.GpuRoom], by_kind: GpuRoomByKind) -> None:
    """Adds the total, free and stranded GPUs of each kind. A stranded GPU is free, but the pods cannot use it."""
    for kind, gpus in sorted(by_kind.items()):
        message = target.add(kind=kind, total=gpus.total, free=round(gpus.free, _DECIMAL_PLACES))
        message.stranded = round(gpus.stranded, _DECIMAL_PLACES)
        # Largest amount first.
        for cause, amount in sorted(gpus.causes.items(), key=lambda part: (-part[1], part[0].value)):
            message.causes.add(cause=_STRANDED_CAUSES[cause], amount=round(amount, _DECIMAL_PLACES))
