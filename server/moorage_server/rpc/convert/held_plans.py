"""Parses a Reserve request that has a plan. Bad input raises InvalidInput."""

from __future__ import annotations

import msgspec
from google.protobuf import json_format

from moorage.v1 import decision_pb2, drain_pb2, placement_pb2
from moorage_server.manifests import MAX_REQUEST_OBJECTS
from moorage_server.model.claims import DeviceResult
from moorage_server.model.errors import InvalidInput
from moorage_server.planning.held_plan import HeldPlan, PlannedMove
from moorage_server.rpc.convert import requests
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.fixed_places import Place

_COPY_IT = "copy the plan from MakeRoom's response"


class _Result(msgspec.Struct):
    request: str
    driver: str
    pool: str
    device: str


class _Devices(msgspec.Struct):
    results: tuple[_Result, ...] = ()


class _Allocation(msgspec.Struct):
    devices: _Devices = msgspec.field(default_factory=_Devices)


def demand_and_plan(request: placement_pb2.ReserveRequest) -> tuple[Demand, HeldPlan]:
    plan = request.plan
    if request.victims:
        raise InvalidInput("victims", "a request with a plan has no victims", "leave them out")
    if plan.empty_nodes and request.demand.manifests:
        raise InvalidInput("plan.empty_nodes", "the demand has pods too", "hold either pods or whole nodes")
    for field in ("moves", "decisions", "empty_nodes"):
        if len(getattr(plan, field)) > MAX_REQUEST_OBJECTS:
            raise InvalidInput(f"plan.{field}", f"there are more than {MAX_REQUEST_OBJECTS:,}", "make a smaller plan")
    demand = Demand([]) if plan.empty_nodes else requests.demand(request.demand)
    moves: dict[str, PlannedMove] = {}
    for index, message in enumerate(plan.moves):
        move = _move(message, f"plan.moves[{index}]")
        if moves.setdefault(move.key, move) is not move:
            raise InvalidInput(f"plan.moves[{index}].pod", f"{move.key} moves twice", _COPY_IT)
    places = {}
    for index, decision in enumerate(plan.decisions):
        if decision.outcome == decision_pb2.OUTCOME_PLACED and not decision.placeholder:
            key, _ = requests.pod_ref(decision.pod, f"plan.decisions[{index}].pod")
            places[key] = _place(decision, f"plan.decisions[{index}]")
    nodes = sorted({requests.printable(name, "plan.empty_nodes") for name in plan.empty_nodes})
    return demand, HeldPlan(list(moves.values()), places, nodes)


def _move(message: drain_pb2.Move, field: str) -> PlannedMove:
    key, uid = requests.pod_ref(message.pod, f"{field}.pod")
    if not uid:
        problem = f"{key} has no UID, so it could not be told from its replacement"
        raise InvalidInput(f"{field}.pod.uid", problem, "give the pod a metadata.uid, as Kubernetes does")
    from_node = requests.printable(message.from_node, f"{field}.from_node")
    return PlannedMove(key, uid, from_node, _place(message.decision, f"{field}.decision"), message.decision.gang)


def _place(decision: decision_pb2.Decision, field: str) -> Place:
    if not decision.node:
        raise InvalidInput(f"{field}.node", "it is empty", _COPY_IT)
    devices = {
        claim.pod_claim_name: _devices(claim, f"{field}.claims[{index}]")
        for index, claim in enumerate(decision.claims)
        if not claim.already_allocated
    }
    return Place(requests.printable(decision.node, f"{field}.node"), devices)


def _devices(claim: decision_pb2.ClaimAllocation, field: str) -> tuple[DeviceResult, ...]:
    try:
        text = claim.allocation_json or json_format.MessageToJson(claim.allocation)
        results = msgspec.json.decode(text, type=_Allocation).devices.results
    except (ValueError, RecursionError, json_format.Error, msgspec.DecodeError) as error:
        raise InvalidInput(field, f"it has no valid allocation: {error}", _COPY_IT) from None
    return tuple([DeviceResult(each.request, each.driver, each.pool, each.device) for each in results])
