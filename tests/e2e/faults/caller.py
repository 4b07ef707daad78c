"""Makes one call on one worker, with no retry, and writes down how it ended."""

import json
import time

import grpc

from moorage.v1 import cluster_pb2, cluster_pb2_grpc, decision_pb2, hold_pb2, placement_pb2, placement_pb2_grpc
from moorage.v1 import snapshot_pb2 as snapshots
from moorage.v1.common_pb2 import Manifest, ObjectRef
from tests.e2e.faults import manifests
from tests.e2e.faults.history import Bound, Decision, Hold, Node, Position
from tests.support.objects import ZONE

_RECONNECT = [(f"grpc.{bound}_reconnect_backoff_ms", 100) for bound in ("initial", "max")]
_SECTIONS = [snapshots.SECTION_NODES, snapshots.SECTION_PODS, snapshots.SECTION_HOLDS]


def now():
    """The clock that Redis reads too, as it runs on this machine."""
    return time.time_ns() // 1000


class Caller:
    def __init__(self, address):
        self._channel = grpc.insecure_channel(address, _RECONNECT)
        self._placement = placement_pb2_grpc.PlacementServiceStub(self._channel)
        self._cluster = cluster_pb2_grpc.ClusterServiceStub(self._channel)

    def close(self):
        self._channel.close()

    def apply(self, objects, timeout):
        return self._cluster.Apply(cluster_pb2.ApplyRequest(manifests=_texts(objects)), timeout)

    def make(self, call, timeout=20):
        call.invoked, call.short_deadline = now(), timeout < 1
        try:
            response = getattr(self, "_" + call.kind.replace(" ", "_"))(call, timeout)
            call.status, call.position = "OK", Position(response.revision, response.history)
        except grpc.RpcError as error:
            call.status, call.details = error.code().name, error.details() or ""
        call.returned = now()
        return call

    def _reserve(self, call, timeout):
        demand = decision_pb2.Demand(manifests=_texts(map(manifests.pod, call.pods)), allocation_as_json=True)
        if call.gang:
            demand.gang.topology_key = ZONE
        request_id = call.subject if call.repeatable else ""
        request = placement_pb2.ReserveRequest(demand=demand, owner=call.subject, request_id=request_id)
        request.ttl.FromMicroseconds(call.ttl)
        response = self._placement.Reserve(request, timeout)
        call.reservation = response.reservation_id
        call.judged_at = Position(response.judged_at.revision, response.judged_at.history)
        call.decisions = tuple(
            Decision(each.pod.name, _word(decision_pb2.Outcome, each.outcome), each.node, _device(each))
            for each in response.decisions
        )
        return response

    def _confirm(self, call, timeout):
        request = placement_pb2.ConfirmRequest(reservation_id=call.subject, pods=_pods(call))
        return self._placement.Confirm(request, timeout)

    def _release(self, call, timeout):
        request = placement_pb2.ReleaseRequest(reservation_id=call.subject, pods=_pods(call))
        return self._placement.Release(request, timeout)

    def _renew(self, call, timeout):
        request = placement_pb2.RenewRequest(reservation_id=call.subject)
        request.ttl.FromMicroseconds(call.ttl)
        response = self._placement.Renew(request, timeout)
        call.count = response.expire_time.ToMicroseconds()
        return response

    def _apply_node(self, call, timeout):
        return self._apply(manifests.node(call.subject, call.cordoned), call, timeout)

    def _bind(self, call, timeout):
        return self._apply(manifests.pod(call.subject, nodeName=call.node), call, timeout)

    def _apply(self, manifest, call, timeout):
        response = self.apply([manifest], timeout)
        call.count = response.written
        return response

    def _delete_node(self, call, timeout):
        return self._delete("Node", call, timeout)

    def _delete_pod(self, call, timeout):
        return self._delete("Pod", call, timeout)

    def _delete(self, kind, call, timeout):
        request = cluster_pb2.DeleteRequest(objects=[ObjectRef(kind=kind, name=call.subject)])
        response = self._cluster.Delete(request, timeout)
        call.count = response.deleted
        return response

    def _snapshot(self, call, timeout):
        whole = snapshots.SnapshotResponse()
        for part in self._cluster.Snapshot(snapshots.SnapshotRequest(sections=_SECTIONS), timeout):
            whole.MergeFrom(part)
        bound = (snapshots.POD_STATUS_BOUND, snapshots.POD_STATUS_ORPHANED)
        call.facts = (
            *((node.name, Node(node.unschedulable)) for node in whole.nodes),
            *(
                (pod.name, Bound(pod.node))
                for pod in whole.pods
                if pod.status in bound and pod.name not in _held(whole)
            ),
            *((hold.pod.name, _hold(hold)) for hold in whole.holds),
        )
        call.requested = {node.name: node.requested["cpu"] for node in whole.nodes}
        return whole


def _held(snapshot):
    return [hold.pod.name for hold in snapshot.holds if hold.phase != hold_pb2.HOLD_PHASE_BOUND]


def _hold(hold):
    phase = _word(hold_pb2.HoldPhase, hold.phase).removeprefix("PHASE_")
    return Hold(hold.node, hold.reservation_id, _device(hold), phase, bool(hold.displaced))


def _texts(objects):
    return [Manifest(text=json.dumps(obj)) for obj in objects]


def _pods(call):
    return [ObjectRef(name=pod) for pod in call.pods]


def _word(enum, number):
    return enum.Name(number).partition("_")[2]


def _device(message):
    allocations = [json.loads(claim.allocation_json) for claim in message.claims]
    return "".join(result["device"] for allocation in allocations for result in allocation["devices"]["results"])
