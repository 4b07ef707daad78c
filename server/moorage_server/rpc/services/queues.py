"""QueueService: the queues and their waiting line, and the room that is held for the first in line."""

from __future__ import annotations

from collections.abc import Iterator

from moorage.v1 import queue_pb2 as pb
from moorage_server.commit.clusters import Clusters
from moorage_server.queues.hold_room import DEFAULT_HOLD, MAX_HOLD, hold_room
from moorage_server.rpc.convert import queues, requests, responses
from moorage_server.rpc.middleware.calls import AccessRole, ServerCall, needs
from moorage_server.rpc.middleware.namespace_limit import check_namespace
from moorage_server.scheduler.demand import Demand


class QueueService:
    def __init__(self, clusters: Clusters) -> None:
        self._clusters = clusters

    @needs(AccessRole.READ, namespaced=True)
    def list_queues(self, request: pb.ListQueuesRequest, call: ServerCall) -> Iterator[pb.ListQueuesResponse]:
        subject = "this list of queues" if request.namespace else "a list of queues without a namespace"
        check_namespace(call.caller, request.namespace, subject)
        # The pods come from the cluster, so this demand only carries the scoring policy.
        demand = Demand((), policy=requests.policy(request.policy, "policy"))
        listing, position = self._clusters.get(request.cluster).read(
            lambda transaction: queues.take_listing(transaction, request, demand), call.timer()
        )
        return queues.parts(listing, position)

    @needs(AccessRole.RESERVE)
    def hold_room(self, request: pb.HoldRoomRequest, call: ServerCall) -> pb.HoldRoomResponse:
        length = requests.ttl(request.max_hold, "max_hold", MAX_HOLD) if request.HasField("max_hold") else DEFAULT_HOLD
        rooms, position = self._clusters.get(request.cluster).write(
            lambda transaction: hold_room(transaction, request.scheduler_name, length), call.timer()
        )
        held = map(queues.held_room_message, rooms)
        return pb.HoldRoomResponse(revision=position.revision, history=responses.history(position), held=held)
