"""Converts the request and the result of the MakeRoom RPC. A demand is a request's pods and placement options."""

from __future__ import annotations

from moorage.v1 import make_room_pb2
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.planning.make_room.goal import WholeNodes
from moorage_server.planning.make_room.plan import RoomPlan
from moorage_server.reservations.placeholders import for_caller
from moorage_server.rpc.convert import plans, requests, responses
from moorage_server.scheduler.demand import INVALID_ID_FIX, Demand, is_valid_id


def wanted(request: make_room_pb2.MakeRoomRequest) -> tuple[Demand, WholeNodes | None]:
    if not request.HasField("whole_nodes"):
        return requests.demand(request.demand), None
    demand, nodes = request.demand, request.whole_nodes
    if demand.manifests or demand.devices or demand.HasField("gang"):
        raise InvalidInput("whole_nodes", "it is given together with pods, devices or a gang", "ask for one of the two")
    if not nodes.count:
        raise InvalidInput("whole_nodes.count", "0 nodes are asked for", "ask for at least 1")
    if not is_valid_id(nodes.topology_key):
        raise InvalidInput("whole_nodes.topology_key", f"{quote(nodes.topology_key)} cannot be used", INVALID_ID_FIX)
    selector = requests.label_selector(nodes.node_selector, "whole_nodes.node_selector")
    return plans.headroom_demand(demand), WholeNodes(nodes.count, selector, nodes.topology_key)


def fill(response: make_room_pb2.MakeRoomResponse, plan: RoomPlan, demand: Demand, as_json: bool) -> None:
    response.verdict, response.message, response.no_budgets = (
        plans.VERDICTS[plan.verdict],
        plan.message,
        plan.no_budgets,
    )
    response.disturbed_gpus, response.disturbed_pods = plan.gpus, plan.pods
    response.gpus_lower_bound, response.proven_least = plan.gpus_lower_bound, plan.proven_least
    response.empty_nodes.extend(plan.empty_nodes)
    responses.fill_answer(response, for_caller(plan.decided, demand), demand, as_json)
    plans.add_broken_gangs(response.broken_gangs, plan.broken_gangs)
    plans.add_blockers(response.blockers, plan.blockers)
    for move in plan.moves:
        plans.fill_move(response.moves.add(), move, as_json)
