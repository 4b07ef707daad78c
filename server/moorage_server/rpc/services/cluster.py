"""ClusterService: the RPCs that put Kubernetes objects and settings into Moorage, and read them back.

`cluster.read` and `cluster.write` run a function on this server's up-to-date copy of the named cluster. They return its
result and a position: a commit in the store's log, which every response reports as `revision` (its number) and
`history` (its random id). A write with `frees` is accepted even by a full store, and one with `creates` makes the
cluster if it does not exist. A mirror is the process (`moorage sync`) that copies a live cluster in through Sync,
Apply, Delete and Heartbeat.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence

import msgspec

from moorage.v1 import cluster_pb2 as pb
from moorage.v1 import snapshot_pb2
from moorage.v1.common_pb2 import Manifest
from moorage_server.commit.clusters import DEFAULT, Clusters
from moorage_server.ingest.apply import Applied, ReportedObject, apply, delete
from moorage_server.ingest.sync import Sync
from moorage_server.manifests import KINDS, NAMESPACED, Skipped, same_content
from moorage_server.model.base import KubeObject, object_key
from moorage_server.model.errors import InvalidInput
from moorage_server.model.features import Feature
from moorage_server.reservations import settings
from moorage_server.rpc.cluster_view import take_snapshot
from moorage_server.rpc.convert import requests, responses
from moorage_server.rpc.convert.message_size import PAGE_BYTES, PART_BYTES, SizeBudget, truncate
from moorage_server.rpc.convert.snapshots import SnapshotWriter, parse_query
from moorage_server.rpc.middleware.calls import AccessRole, ServerCall, needs
from moorage_server.rpc.middleware.namespace_limit import check_namespace
from moorage_server.rpc.services.watch import watch
from moorage_server.state import keys
from moorage_server.state.records import MirrorStatus, Settings, Unreadable
from moorage_server.state.transaction import Transaction
from moorage_server.state.unreadable import effect
from moorage_store import Position

_MAX_LAG_MICROSECONDS = 2**53
_MAX_SKIPPED = 5000
_MAX_UNREADABLE = 1000
_NAMESPACED_SECTIONS = {snapshot_pb2.SECTION_PODS, snapshot_pb2.SECTION_CLAIMS, snapshot_pb2.SECTION_HOLDS}
_REPLACED = "a later copy in the same request is different, and replaced it"


class ClusterService:
    def __init__(self, clusters: Clusters) -> None:
        self._clusters = clusters

    @needs(AccessRole.ADMIN)
    def apply(self, request: pb.ApplyRequest, call: ServerCall) -> pb.ApplyResponse:
        cluster, timer = self._clusters.get(request.cluster), call.timer()
        objects, skipped = requests.reported_objects(request.manifests, request.fence_unreadable)
        applied, position = cluster.write(lambda transaction: apply(transaction, objects), timer, creates=True)
        response = pb.ApplyResponse(unchanged=applied.unchanged)
        _fill_applied(response, objects, applied, skipped, position)
        return response

    @needs(AccessRole.ADMIN)
    def delete(self, request: pb.DeleteRequest, call: ServerCall) -> pb.DeleteResponse:
        refs, cluster = requests.object_refs(request.objects), self._clusters.get(request.cluster)
        deleted, position = cluster.write(lambda transaction: delete(transaction, refs), call.timer(), frees=True)
        return pb.DeleteResponse(revision=position.revision, history=responses.history(position), deleted=deleted)

    @needs(AccessRole.READ, namespaced=True)
    def snapshot(
        self, request: snapshot_pb2.SnapshotRequest, call: ServerCall
    ) -> Iterator[snapshot_pb2.SnapshotResponse]:
        query, cluster = parse_query(request), self._clusters.get(request.cluster)
        check_namespace(call.caller, request.namespace, "the snapshot")
        if not query.sections <= _NAMESPACED_SECTIONS:
            check_namespace(call.caller, "", "a snapshot with other sections than pods, claims and holds")
        snapshot, position = cluster.read(
            lambda transaction: take_snapshot(transaction.state, query.filter, transaction.budget), call.timer()
        )
        return SnapshotWriter(snapshot, query).parts(position)

    @needs(AccessRole.ADMIN)
    def sync(self, steps: Iterator[pb.SyncRequest], call: ServerCall) -> Iterator[pb.SyncResponse]:
        """Replaces all objects of some kinds. After `begin` come pages, and `finish` deletes what they left out."""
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
            response, timer = pb.SyncResponse(), call.timer()
            objects, skipped = requests.reported_objects(step.page.manifests, first.begin.fence_unreadable)
            applied, position = sync.apply_page(objects, timer)
            _fill_applied(response, objects, applied, skipped, position)
            yield response

    @needs(AccessRole.READ, namespaced=True)
    def list_objects(self, request: pb.ListObjectsRequest, call: ServerCall) -> pb.ListObjectsResponse:
        kind, size = (
            requests.kind(request.kind, "kind"),
            requests.page_size(request.page_size, default=500, maximum=5000),
        )
        selector = requests.label_selector(request.label_selector, "label_selector")
        namespace = request.namespace
        if kind not in NAMESPACED:
            namespace = ""
        elif request.name and not namespace:
            namespace = "default"
        check_namespace(call.caller, namespace, f"this list of {kind} objects")

        def candidates(transaction: Transaction) -> list[KubeObject]:
            stored = transaction.state.objects(KINDS[kind])
            if not request.name:
                return list(stored.values())
            found = stored.get(object_key(namespace, request.name))
            return [found] if found else []

        objects, position = self._clusters.get(request.cluster).read(candidates, call.timer())
        after = keys.split_object_key(request.page_token)
        matching = (
            obj
            for obj in objects
            if _sort_key(obj) > after
            and namespace in ("", obj.meta.namespace)
            and (selector is None or selector.matches(obj.meta.labels))
        )
        response = pb.ListObjectsResponse(revision=position.revision, history=responses.history(position))
        budget, last_key = SizeBudget(PAGE_BYTES), ""
        for obj in heapq.nsmallest(size + 1, matching, key=_sort_key):
            manifest = Manifest(text=msgspec.json.encode(obj.document()).decode())
            if len(response.manifests) == size or not budget.takes(manifest):
                response.next_page_token = last_key
                break
            response.manifests.append(manifest)
            last_key = obj.meta.key
        return response

    @needs(AccessRole.READ)
    def watch(self, request: pb.WatchRequest, call: ServerCall) -> Iterator[pb.WatchResponse]:
        cluster = self._clusters.get(request.cluster)
        _, position = cluster.read(lambda _: None, call.timer())
        if request.HasField("after"):
            position = requests.position(request.after)
        else:
            yield pb.WatchResponse(revision=position.revision, history=responses.history(position))

        def should_continue() -> bool:
            # Using the cluster keeps it in memory, so that its reservations still expire and the watcher hears of it.
            self._clusters.get(request.cluster)
            return call.should_continue()

        yield from watch(self._clusters.store, cluster.name, position, should_continue)

    @needs(AccessRole.ADMIN)
    def configure(self, request: pb.ConfigureRequest, call: ServerCall) -> pb.ConfigureResponse:
        gates = requests.feature_gates(request.feature_gates)
        mirror = requests.mirror(request.mirror) if request.HasField("mirror") else None
        minor = (
            requests.kubernetes_minor(request.kubernetes_version) if request.HasField("kubernetes_version") else None
        )
        fair = requests.fair_sharing(request.fair_sharing) if request.HasField("fair_sharing") else None
        cluster = self._clusters.get(request.cluster)
        _, position = cluster.write(
            lambda transaction: settings.configure(transaction, gates, mirror, minor, fair), call.timer(), creates=True
        )
        return pb.ConfigureResponse(revision=position.revision, history=responses.history(position))

    @needs(AccessRole.READ)
    def describe(self, request: pb.DescribeRequest, call: ServerCall) -> pb.DescribeResponse:
        def read_status(transaction: Transaction) -> tuple[Settings, MirrorStatus, str, int, dict[str, Unreadable]]:
            state = transaction.state
            not_ready = settings.why_not_ready(state, transaction.now)
            return state.settings, state.mirror, not_ready, state.features.minor, dict(state.unreadable)

        cluster = self._clusters.get(request.cluster)
        (configured, status, not_ready, minor, unreadable), position = cluster.read(read_status, call.timer())
        response = pb.DescribeResponse(revision=position.revision, history=responses.history(position))
        response.feature_gates.update({feature.value: configured.features.on(feature) for feature in Feature})
        response.kubernetes_version = f"1.{minor}"
        response.unreadable.extend(_unreadable(unreadable[key]) for key in heapq.nsmallest(_MAX_UNREADABLE, unreadable))
        truncate(response.unreadable, PART_BYTES)
        response.unreadable_count = len(unreadable)
        response.synced_kinds.extend(sorted(status.synced_kinds))
        response.not_ready, response.mirror.enabled = not_ready, configured.mirrored
        response.fair_sharing.enabled = bool(configured.fair_sharing)
        response.fair_sharing.preemption_strategies.extend(configured.fair_sharing)
        if configured.mirrored:
            response.mirror.enforce_queues = configured.mirror_enforces_queues
            response.mirror.kinds.extend(configured.mirrored_kinds)
            response.mirror.silence_limit.FromMicroseconds(configured.silence_limit)
        if status.heard_at:
            response.heard_time.FromMicroseconds(status.heard_at)
            response.lag.FromMicroseconds(status.lag)
        return response

    @needs(AccessRole.ADMIN)
    def heartbeat(self, request: pb.HeartbeatRequest, call: ServerCall) -> pb.HeartbeatResponse:
        """Records that the mirror is alive, and how far it lags behind the live cluster."""
        lag = max(0, min(request.lag.ToMicroseconds(), _MAX_LAG_MICROSECONDS))
        cluster = self._clusters.get(request.cluster)
        _, position = cluster.write(
            lambda transaction: settings.record_mirror_heartbeat(transaction, lag=lag), call.timer(), frees=True
        )
        return pb.HeartbeatResponse(revision=position.revision, history=responses.history(position))

    @needs(AccessRole.READ, namespaced=True)
    def list_clusters(self, request: pb.ListClustersRequest, call: ServerCall) -> pb.ListClustersResponse:
        names = sorted({DEFAULT, *self._clusters.store.clusters()})
        return pb.ListClustersResponse(clusters=[name for name in names if call.caller.has_role(AccessRole.READ, name)])


def _sort_key(obj: KubeObject) -> tuple[str, str]:
    return obj.meta.namespace, obj.meta.name


def _fill_applied(
    response: pb.ApplyResponse | pb.SyncResponse,
    objects: Sequence[ReportedObject],
    applied: Applied,
    skipped: Sequence[Skipped],
    position: Position,
) -> None:
    response.revision, response.history = position.revision, responses.history(position)
    response.written = applied.written
    unused = [*applied.ignored, *((obj, _REPLACED) for obj in _replaced_copies(objects, applied))]
    for obj, why in unused[:_MAX_SKIPPED]:
        responses.fill_ref(response.skipped.add(reason=why).object, obj.kind, obj.meta.key, obj.meta.uid)
    for other in skipped[: _MAX_SKIPPED - len(response.skipped)]:
        responses.add_skipped(response.skipped, other, responses.why_not_stored(other))
    response.unreadable.extend(map(_unreadable, applied.unreadable[:_MAX_UNREADABLE]))
    truncate(response.skipped, PAGE_BYTES)
    truncate(response.unreadable, PART_BYTES)


def _replaced_copies(objects: Sequence[ReportedObject], applied: Applied) -> list[ReportedObject]:
    """The objects that were accepted, and then overwritten by a different copy in the same request."""
    if len(objects) == len(applied.accepted) + len(applied.ignored):
        return []
    ignored = {id(obj) for obj, _ in applied.ignored}
    accepted = [obj for obj in objects if id(obj) not in ignored]
    last = {(obj.kind, obj.meta.key): obj for obj in accepted}
    return [obj for obj in accepted if not _same_copy(obj, last[obj.kind, obj.meta.key])]


def _same_copy(one: ReportedObject, other: ReportedObject) -> bool:
    if isinstance(one, KubeObject) and isinstance(other, KubeObject):
        return same_content(one, other)
    return one == other


def _unreadable(record: Unreadable) -> pb.UnreadableObject:
    message = pb.UnreadableObject(problem=record.problem, effect=effect(record))
    responses.fill_ref(message.object, record.kind, record.key, record.uid)
    return message
