"""PlanningService: what-if questions about a cluster. None of these RPCs changes anything.

- ScaleUp: which nodes to add so that pending pods fit.
- Drain: whether the pods of some nodes fit elsewhere, or which nodes could be removed.
- Preempt: which pods to evict so that the given pods fit.
- MakeRoom: which pods to move so that the given pods fit, or some nodes are empty.
- Headroom: how many more copies of a pod fit.
- FindRemedies: what would make the given pods fit.

A demand is the pods that a request is about, together with its placement options.
"""

from __future__ import annotations

from moorage.v1 import drain_pb2, headroom_pb2, make_room_pb2, preempt_pb2, remedies_pb2, scale_up_pb2
from moorage_server.commit.clusters import Clusters
from moorage_server.model.call_errors import NotFoundError
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.planning.drain.plan import DEFAULT_LIMIT, DrainPlan, drain_named, find_removable, nodes_matching
from moorage_server.planning.headroom.plan import headroom
from moorage_server.planning.make_room.plan import RoomPlan, make_room
from moorage_server.planning.remedies.find import find_remedies
from moorage_server.preemption.preempt import PreemptPlan, preempt
from moorage_server.reservations.reserve import context_for
from moorage_server.rpc.convert import make_room as room_messages
from moorage_server.rpc.convert import plans, remedies, requests, responses
from moorage_server.rpc.convert.scale_up import scale_up
from moorage_server.rpc.middleware.calls import AccessRole, ServerCall, needs
from moorage_server.rpc.middleware.namespace_limit import check_demand, denial, on_own_reservations
from moorage_server.scheduler.assumed_objects import assuming
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.pod_gpus import GpuCounter
from moorage_server.state.transaction import Transaction


class PlanningService:
    def __init__(self, clusters: Clusters) -> None:
        self._clusters = clusters

    @needs(AccessRole.READ)
    def scale_up(self, request: scale_up_pb2.ScaleUpRequest, call: ServerCall) -> scale_up_pb2.ScaleUpResponse:
        return scale_up(self._clusters, request, call)

    @needs(AccessRole.READ)
    def drain(self, request: drain_pb2.DrainRequest, call: ServerCall) -> drain_pb2.DrainResponse:
        timer, waived, names = call.timer(), plans.waivers(request.waive), frozenset(request.nodes)
        selector = requests.label_selector(request.node_selector, "node_selector")
        # The pods to move come from the cluster, so this demand only carries the scoring policy.
        demand = Demand((), policy=requests.policy(request.policy, "policy"))
        if names and (selector or request.limit):
            raise InvalidInput("nodes", "node_selector and limit are for finding nodes", "name nodes, or give those")
        if request.together and not names and (request.limit or not request.node_selector.strip()):
            raise InvalidInput("together", "it is about all the nodes of a selector", "give a selector, and no limit")
        empty_nodes = plans.empty_nodes(request.empty_nodes)

        def plan(transaction: Transaction) -> DrainPlan:
            context, now = context_for(transaction, demand), transaction.now
            if not (names or request.together):
                return find_removable(selector, request.limit or DEFAULT_LIMIT, waived, empty_nodes, context, now)
            if chosen := names or nodes_matching(selector, context.state):
                return drain_named(chosen, waived, empty_nodes, context, now)
            raise NotFoundError(f"no node matches {quote(request.node_selector)}; check the selector's labels")

        planned, position = self._clusters.get(request.cluster).read(plan, timer)
        response = drain_pb2.DrainResponse(revision=position.revision, history=responses.history(position))
        plans.fill_drain(response, planned, request.allocation_as_json)
        return response

    @needs(AccessRole.READ, namespaced=True)
    def preempt(self, request: preempt_pb2.PreemptRequest, call: ServerCall) -> preempt_pb2.PreemptResponse:
        timer, demand = call.timer(), requests.demand(request.demand)
        check_demand(call.caller, demand)

        def plan(transaction: Transaction) -> tuple[PreemptPlan, list[float]]:
            # The victims are put back, since their claims say which GPUs they use.
            with transaction.state.fork():
                found = preempt(demand, request.keep_budgets, context_for(transaction, demand))
            counter = GpuCounter(transaction.state)
            return found, [counter.of(victim.candidate.pod_info) for victim in found.victims]

        operation = on_own_reservations(call.caller, assuming(demand, plan), request.demand.gang.join_reservation_id)
        (planned, gpus), position = self._clusters.get(request.cluster).read(operation, timer)
        response = preempt_pb2.PreemptResponse(revision=position.revision, history=responses.history(position))
        plans.fill_preempt(response, planned, gpus, demand, request.demand.allocation_as_json)
        if not all(call.caller.may_use(victim.pod.namespace) for victim in response.victims):
            raise denial(call.caller, "the plan would evict pods of another namespace")
        return response

    @needs(AccessRole.READ)
    def make_room(self, request: make_room_pb2.MakeRoomRequest, call: ServerCall) -> make_room_pb2.MakeRoomResponse:
        timer, waived, (demand, whole_nodes) = call.timer(), plans.waivers(request.waive), room_messages.wanted(request)

        def plan(transaction: Transaction) -> RoomPlan:
            return make_room(demand, whole_nodes, waived, context_for(transaction, demand), transaction.now)

        planned, position = self._clusters.get(request.cluster).read(assuming(demand, plan), timer)
        response = make_room_pb2.MakeRoomResponse(revision=position.revision, history=responses.history(position))
        room_messages.fill(response, planned, demand, request.demand.allocation_as_json)
        return response

    @needs(AccessRole.READ)
    def headroom(self, request: headroom_pb2.HeadroomRequest, call: ServerCall) -> headroom_pb2.HeadroomResponse:
        timer, demand = call.timer(), plans.headroom_demand(request.demand)
        found, position = self._clusters.get(request.cluster).read(
            assuming(demand, lambda transaction: headroom(demand, request.limit, context_for(transaction, demand))),
            timer,
        )
        response = headroom_pb2.HeadroomResponse(revision=position.revision, history=responses.history(position))
        plans.fill_headroom(response, found)
        responses.add_unused(response.skipped, demand)
        return response

    @needs(AccessRole.READ, namespaced=True)
    def find_remedies(
        self, request: remedies_pb2.FindRemediesRequest, call: ServerCall
    ) -> remedies_pb2.FindRemediesResponse:
        timer, demand, seconds = call.timer(), requests.demand(request.demand), remedies.seconds(request)
        check_demand(call.caller, demand)
        find = assuming(demand, lambda transaction: find_remedies(transaction, demand, seconds, call.caller.namespaces))
        operation = on_own_reservations(call.caller, find, request.demand.gang.join_reservation_id)
        found, position = self._clusters.get(request.cluster).read(operation, timer)
        response = remedies_pb2.FindRemediesResponse(revision=position.revision, history=responses.history(position))
        remedies.fill_remedies(response, found)
        return response
