"""Builds the requests of QueueService. As with the builders in `_calls`, both clients turn them into methods."""

from __future__ import annotations

from moorage import _arguments as arguments
from moorage._arguments import Seconds
from moorage._calls import PreparedCall
from moorage.v1.decision_pb2 import Policy
from moorage.v1.queue_pb2 import HoldRoomRequest, HoldRoomResponse, ListQueuesRequest, ListQueuesResponse


def list_queues(
    *,
    scheduler_name: str = "",
    cluster_queue: str = "",
    namespace: str = "",
    limit: int | None = None,
    try_placement: bool = False,
    policy: str | Policy.ValueType | None = None,
) -> PreparedCall[ListQueuesResponse]:
    """The cohorts and queues with their quota and use, and up to `limit` waiting workloads in order of admission.

    With `try_placement`, it also tells the workloads that can start from those that lack room.
    """
    request = ListQueuesRequest(
        scheduler_name=scheduler_name,
        cluster_queue=cluster_queue,
        namespace=namespace,
        limit=None if limit is None else arguments.count("limit", limit),
        try_placement=try_placement,
        policy=Policy.ValueType(arguments.enum_value(Policy.DESCRIPTOR, "policy", policy or 0)),
    )
    return PreparedCall(request, ListQueuesResponse)


def hold_room(*, scheduler_name: str = "", max_hold: Seconds | None = None) -> PreparedCall[HoldRoomResponse]:
    """Holds room, as it frees up, for the first workload of each queue that has the quota and lacks room."""
    request = HoldRoomRequest(scheduler_name=scheduler_name, max_hold=arguments.duration("max_hold", max_hold))
    return PreparedCall(request, HoldRoomResponse)
