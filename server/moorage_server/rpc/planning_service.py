"""PlanningService."""

from __future__ import annotations

from moorage.v1 import drain_pb2, headroom_pb2, preempt_pb2
from moorage_server.placement.clusters import Clusters
from moorage_server.rpc.calls import Call, Role, needs


class PlanningService:
    def __init__(self, clusters: Clusters) -> None:
        self._clusters = clusters

    @needs(Role.READ)
    def drain(self, request: drain_pb2.DrainRequest, call: Call) -> drain_pb2.DrainResponse:
        raise NotImplementedError("Drain")

    @needs(Role.READ)
    def preempt(self, request: preempt_pb2.PreemptRequest, call: Call) -> preempt_pb2.PreemptResponse:
        raise NotImplementedError("Preempt")

    @needs(Role.READ)
    def headroom(self, request: headroom_pb2.HeadroomRequest, call: Call) -> headroom_pb2.HeadroomResponse:
        raise NotImplementedError("Headroom")
