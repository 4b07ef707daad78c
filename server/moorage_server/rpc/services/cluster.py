"""ClusterService."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator

import msgspec

from moorage.v1 import cluster_pb2 as pb
from moorage.v1 import common_pb2, snapshot_pb2
from moorage_server.commit.clusters import DEFAULT, Cluster, Clusters
from moorage_server.ingest import apply as observing
from moorage_server.ingest.sync import Sync
from moorage_server.manifests import KINDS, NAMESPACED
from moorage_server.model.base import KubeObject, object_key
from moorage_server.model.errors import InvalidInput
from moorage_server.model.features import Feature
from moorage_server.reservations import settings
from moorage_server.rpc.cluster_view import take_snapshot
from moorage_server.rpc.convert import requests, responses
from moorage_server.rpc.convert.snapshots import SnapshotWriter, query_of
from moorage_server.rpc.middleware.calls import Call, Role, needs
from moorage_server.rpc.services.watch import watch
from moorage_server.state import keys
from moorage_server.state.transaction import Transaction

_PAGE_BYTES = 2 << 20
_MOST_SKIPPED = 5000
"""Listed in one response, which must stay under the 4 MiB that a stock client accepts."""


class ClusterService:
    def __init__(self, clusters: Clusters) -> None:
        self._clusters = clusters

    @needs(Role.ADMIN)
    def apply(self, request: pb.ApplyRequest, call: Call) -> pb.ApplyResponse:
        response = pb.ApplyResponse()
        _, response.unchanged = _apply(self._clusters.get(request.cluster), request.manifests, call, response)
        return response

    @needs(Role.ADMIN)
    def delete(self, request: pb.DeleteRequest, call: Call) -> pb.DeleteResponse:
        refs, cluster = requests.object_refs(request.objects), self._clusters.get(request.cluster)
        deleted, position = cluster.write(lambda txn: observing.delete(txn, refs), call.timer(), frees=True)
        return pb.DeleteResponse(revision=position.revision, history=responses.history(position), deleted=deleted)

    @needs(Role.READ)
    def snapshot(self, request: snapshot_pb2.SnapshotRequest, call: Call) -> Iterator[snapshot_pb2.SnapshotResponse]:
        query, cluster = query_of(request), self._clusters.get(request.cluster)
        snapshot, position = cluster.read(lambda txn: take_snapshot(txn.state, query.wanted, txn.budget), call.timer())
        return SnapshotWriter(snapshot, query).parts(position)

    @needs(Role.ADMIN)
    def sync(self, steps: Iterator[pb.SyncRequest], call: Call) -> Iterator[pb.SyncResponse]:
        first = next(steps, pb.SyncRequest())
        kinds = {requests.kind(name, "begin.kinds") for name in first.begin.kinds}
        if not kinds:
            raise InvalidInput("begin.kinds", "the first step names no kind", "start with begin, and name the kinds")
        cluster = self._clusters.get(first.begin.cluster)
        sync = Sync(cluster, kinds, call.timer())
        yield pb.SyncResponse(revision=sync.began.revision, history=responses.history(sync.began))
        for step in steps:
            if step.HasField("finish"):
                deleted, position = sync.finish(call.timer)
                yield pb.SyncResponse(revision=position.revision, history=responses.history(position), deleted=deleted)
                return
            if not step.HasField("page"):
                raise InvalidInput("step", "only pages and finish may follow begin", "start another Sync instead")
            response = pb.SyncResponse()
            objects, _ = _apply(cluster, step.page.manifests, call, response)
            sync.note_page(map(keys.key_of, objects))
            yield response

    @needs(Role.READ)
    def list_objects(self, request: pb.ListObjectsRequest, call: Call) -> pb.ListObjectsResponse:
        kind, size = requests.kind(request.kind, "kind"), requests.page_size(request.page_size, 500, 5000)
        selector = requests.label_selector(request.label_selector, "label_selector")
        namespace = (request.namespace or (DEFAULT if request.name else "")) if kind in NAMESPACED else ""

        def candidates(transaction: Transaction) -> list[KubeObject]:
            stored = transaction.state.objects(KINDS[kind])
            if not request.name:
                return list(stored.values())
            return [found] if (found := stored.get(object_key(namespace, request.name))) else []

        objects, position = self._clusters.get(request.cluster).read(candidates, call.timer())
        after = keys.split_object_key(request.page_token)
        matching = (
            obj
            for obj in objects
            if _order(obj) > after
            and namespace in ("", obj.meta.namespace)
            and (selector is None or selector.matches(obj.meta.labels))
        )
        response = pb.ListObjectsResponse(revision=position.revision, history=responses.history(position))
        written, last = 0, ""
        for obj in heapq.nsmallest(size + 1, matching, key=_order):
            if len(response.manifests) == size or written > _PAGE_BYTES:
                response.next_page_token = last
                break
            text = msgspec.json.encode(obj.document()).decode()
            response.manifests.add(text=text)
            written, last = written + len(text), obj.meta.key
        return response

    @needs(Role.READ)
    def watch(self, request: pb.WatchRequest, call: Call) -> Iterator[pb.WatchResponse]:
        cluster = self._clusters.get(request.cluster)
        _, position = cluster.read(lambda _: None, call.timer())
        if request.HasField("after"):
            position = requests.position(request.after)
        else:
            yield pb.WatchResponse(revision=position.revision, history=responses.history(position))

        def wanted() -> bool:
            # Keeps the replica in memory, so that this worker goes on expiring the leases that are being watched.
            self._clusters.get(request.cluster)
            return call.wanted()

        yield from watch(self._clusters.store, cluster.name, position, wanted)

    @needs(Role.ADMIN)
    def configure(self, request: pb.ConfigureRequest, call: Call) -> pb.ConfigureResponse:
        gates = requests.feature_gates(request.feature_gates)
        mirror = requests.mirror(request.mirror) if request.HasField("mirror") else None
        cluster = self._clusters.get(request.cluster)
        _, position = cluster.write(lambda txn: settings.configure(txn, gates, mirror), call.timer(), creates=True)
        return pb.ConfigureResponse(revision=position.revision, history=responses.history(position))

    @needs(Role.READ)
    def describe(self, request: pb.DescribeRequest, call: Call) -> pb.DescribeResponse:
        (configured, status, not_ready), position = self._clusters.get(request.cluster).read(
            lambda txn: (txn.state.settings, txn.state.mirror, settings.why_not_ready(txn.state, txn.now)), call.timer()
        )
        response = pb.DescribeResponse(revision=position.revision, history=responses.history(position))
        response.feature_gates.update({feature.value: configured.features.on(feature) for feature in Feature})
        response.synced_kinds.extend(sorted(status.synced_kinds))
        response.not_ready, response.mirror.enabled = not_ready, configured.mirrored
        if configured.mirrored:
            response.mirror.kinds.extend(configured.mirrored_kinds)
            response.mirror.silence_limit.FromMicroseconds(configured.silence_limit)
        if status.heard_at:
            response.heard_time.FromMicroseconds(status.heard_at)
            response.lag.FromMicroseconds(status.lag)
        return response

    @needs(Role.ADMIN)
    def heartbeat(self, request: pb.HeartbeatRequest, call: Call) -> pb.HeartbeatResponse:
        lag, cluster = max(0, min(request.lag.ToMicroseconds(), 2**53)), self._clusters.get(request.cluster)
        _, position = cluster.write(lambda txn: settings.hear_from_mirror(txn, lag=lag), call.timer(), frees=True)
        return pb.HeartbeatResponse(revision=position.revision, history=responses.history(position))

    @needs(Role.READ)
    def list_clusters(self, request: pb.ListClustersRequest, call: Call) -> pb.ListClustersResponse:
        names = sorted({DEFAULT, *self._clusters.store.clusters()})
        return pb.ListClustersResponse(clusters=[name for name in names if call.caller.may(Role.READ, name)])


def _order(obj: KubeObject) -> tuple[str, str]:
    return obj.meta.namespace, obj.meta.name


def _apply(
    cluster: Cluster, manifests: Iterable[common_pb2.Manifest], call: Call, response: pb.ApplyResponse | pb.SyncResponse
) -> tuple[list[KubeObject], int]:
    """The objects, and how many of them were unchanged."""
    timer = call.timer()
    objects, skipped = requests.observed_objects(manifests)
    applied, position = cluster.write(lambda txn: observing.apply(txn, objects), timer, creates=True)
    response.revision, response.history = position.revision, responses.history(position)
    response.written = applied.written
    for obj, why in applied.ignored[:_MOST_SKIPPED]:
        responses.add_skipped(response.skipped, obj, why)
    for other in skipped[: _MOST_SKIPPED - len(response.skipped)]:
        responses.add_skipped(response.skipped, other, responses.NOT_STORED)
    return objects, applied.unchanged
