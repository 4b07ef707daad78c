"""Builds the request of each placement and cluster RPC. The functions here send nothing.

`Client` and `AsyncClient` turn most of them into methods with the same name, parameters and docstring, so each call
is defined once for both. To add a unary RPC, write its builder here, name it in both clients, and add a new
service's module to `_ROUTES`. The client fills in `cluster`. The RPC must be safe to repeat, because failed calls
are retried.

A demand is the pods to place, with the options for placing them. A reservation keeps nodes and devices for pods until
its lease (a time limit) expires. A position identifies a commit (one atomic change to the stored cluster) by its
`revision` number and its random id, which the API calls `history`. Every response about a cluster has both fields, so
it can be passed as a position.
"""

from __future__ import annotations

import inspect
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, Unpack

from google.protobuf.message import Message

from moorage import _arguments as arguments
from moorage._arguments import DemandKeywords, HasPosition, PodName, ReserveKeywords, Seconds
from moorage._manifests import Manifests, ManifestText, read_manifests, to_message
from moorage.v1 import cluster_pb2 as cluster
from moorage.v1 import placement_pb2 as placement
from moorage.v1 import planning_pb2 as planning
from moorage.v1 import queue_pb2 as queue
from moorage.v1.common_pb2 import Manifest, ObjectRef
from moorage.v1.decision_pb2 import ReasonCode
from moorage.v1.hold_pb2 import Reservation
from moorage.v1.snapshot_pb2 import Section, SnapshotRequest, SnapshotResponse

ResponseT = TypeVar("ResponseT", bound=Message)
ItemT = TypeVar("ItemT", bound=Message)
MethodT = TypeVar("MethodT", bound=Callable[..., object])


@dataclass(frozen=True)
class PreparedCall(Generic[ResponseT]):
    """A request that is ready to send, with the type of its response."""

    request: Any
    response: type[ResponseT]
    texts: Sequence[ManifestText] = ()
    """The request's manifests with their file names, so that an error can name the file."""
    needs_no_server: bool = False
    """The request is about no pod, so its answer is the empty response."""

    @property
    def route(self) -> tuple[str, str]:
        """The RPC's path, and the name of the gRPC channel method that calls it, such as "unary_stream"."""
        return _ROUTES[self.request.DESCRIPTOR.name]


@dataclass(frozen=True)
class PagedCall(Generic[ItemT]):
    """A call whose response is one page of a list. `field` names the response's repeated field of `item`s."""

    call: PreparedCall[Any]
    field: str
    item: type[ItemT]


_STREAMING_WORDS = {False: "unary", True: "stream"}
# Every RPC has a request type of its own, so that type's name identifies the RPC.
_ROUTES = {
    method.input_type.name: (
        f"/{service.full_name}/{method.name}",
        f"{_STREAMING_WORDS[method.client_streaming]}_{_STREAMING_WORDS[method.server_streaming]}",
    )
    for module in (cluster, placement, planning, queue)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


def allocate(
    manifests: Manifests, *, candidates: int = 0, **options: Unpack[DemandKeywords]
) -> PreparedCall[placement.AllocateResponse]:
    """Says where the pods would go, and changes nothing. "It does not fit" is an answer, not an error.

    `candidates` asks for up to that many of the nodes on which each pod fits, best first, with their scores.
    """
    texts = read_manifests(manifests)
    request = placement.AllocateRequest(
        demand=arguments.demand(texts, **options), candidates=arguments.count("candidates", candidates)
    )
    return PreparedCall(request, placement.AllocateResponse, texts, needs_no_server=not texts)


def reserve(manifests: Manifests, **options: Unpack[ReserveKeywords]) -> PreparedCall[placement.ReserveResponse]:
    """Places the pods and holds what they need, until the reservation is confirmed, is released or expires.

    The `request_id` makes retries safe: repeating it returns the first answer. Without one, a random id is sent.
    With `if_position`, it fails if anything was committed after that position. `replace` names a reservation to end in
    the same commit. `victims` are pods to treat as gone, which the caller must evict. `plan` is the answer of
    `make_room` for the same pods, or for whole nodes and no manifests, and is held whole or not at all.
    """
    remaining: dict[str, Any] = dict(options)
    texts = read_manifests(manifests)
    victims: list[PodName] = arguments.as_list(remaining.pop("victims", ()))
    plan = remaining.pop("plan", None)
    request = placement.ReserveRequest(
        request_id=remaining.pop("request_id", "") or uuid.uuid4().hex,
        ttl=arguments.duration("ttl", remaining.pop("ttl", None)),
        owner=remaining.pop("owner", ""),
        if_position=arguments.position(remaining.pop("if_position", None)),
        replace_reservation_id=remaining.pop("replace", ""),
        victims=map(arguments.pod_ref, victims),
        plan=plan and placement.Plan(moves=plan.moves, decisions=plan.decisions, empty_nodes=plan.empty_nodes),
        demand=arguments.demand(texts, **remaining),
    )
    # The server refuses to replace a reservation with nothing, which must not look like a success.
    needs_no_server = not texts and not request.replace_reservation_id and plan is None
    return PreparedCall(request, placement.ReserveResponse, texts, needs_no_server)


def confirm(
    reservation_id: str, pods: PodName | Iterable[PodName] | None = None
) -> PreparedCall[placement.ConfirmResponse]:
    """Tells Moorage that the given pods, or all of the reservation's, are bound. They stay reserved with no expiry."""
    return PreparedCall(
        placement.ConfirmRequest(reservation_id=reservation_id, pods=_pod_refs(pods)), placement.ConfirmResponse
    )


def release(
    reservation_id: str, pods: PodName | Iterable[PodName] | None = None
) -> PreparedCall[placement.ReleaseResponse]:
    """Frees what the reservation holds for the given pods, or for all of its pods."""
    return PreparedCall(
        placement.ReleaseRequest(reservation_id=reservation_id, pods=_pod_refs(pods)), placement.ReleaseResponse
    )


def _pod_refs(pods: PodName | Iterable[PodName] | None) -> list[ObjectRef]:
    listed: list[PodName] = arguments.non_empty_list("pods", pods)
    return [arguments.pod_ref(pod) for pod in listed]


def renew(reservation_id: str, *, ttl: Seconds | None = None) -> PreparedCall[placement.RenewResponse]:
    """Extends the reservation's lease, so that it expires `ttl` from now."""
    request = placement.RenewRequest(reservation_id=reservation_id, ttl=arguments.duration("ttl", ttl))
    return PreparedCall(request, placement.RenewResponse)


def take_over(
    reservation_id: str, *, owner: str = "", ttl: Seconds | None = None
) -> PreparedCall[placement.TakeOverResponse]:
    """Moves the leased holds of a scheduler that has stopped to a new reservation, with the same nodes and devices."""
    request = placement.TakeOverRequest(reservation_id=reservation_id, owner=owner, ttl=arguments.duration("ttl", ttl))
    return PreparedCall(request, placement.TakeOverResponse)


def recheck(
    refused_at: HasPosition, codes: Iterable[ReasonCode.ValueType] = ()
) -> PreparedCall[placement.RecheckResponse]:
    """Checks cheaply whether pods that did not fit may fit by now. `refused_at` is the response that refused them.

    `codes` are the codes of that refusal's reasons.
    """
    if isinstance(refused_at, placement.ReserveResponse):
        # The pods were evaluated at this position, which can be earlier than the Reserve's own commit.
        refused_at = refused_at.judged_at
    request = placement.RecheckRequest(refused_at=arguments.position(refused_at), codes=codes)
    return PreparedCall(request, placement.RecheckResponse)


def list_reservations(
    *,
    owner: str = "",
    node: str = "",
    pod: PodName | None = None,
    reservation_id: str = "",
    page_size: int = 0,
    only_hold_of_pod: bool = False,
) -> PagedCall[Reservation]:
    """The active reservations, fetched a page at a time. `only_hold_of_pod` leaves out the holds of other pods."""
    request = placement.ListReservationsRequest(
        owner=owner,
        node=node,
        pod=None if pod is None else arguments.pod_ref(pod),
        reservation_id=reservation_id,
        page_size=arguments.count("page_size", page_size),
        only_hold_of_pod=only_hold_of_pod,
    )
    return PagedCall(PreparedCall(request, placement.ListReservationsResponse), "reservations", Reservation)


def apply(batch: list[ManifestText], fence_unreadable: bool) -> PreparedCall[cluster.ApplyResponse]:
    request = cluster.ApplyRequest(manifests=map(to_message, batch), fence_unreadable=fence_unreadable)
    return PreparedCall(request, cluster.ApplyResponse, batch)


def delete(objects: str | ObjectRef | Iterable[str | ObjectRef]) -> PreparedCall[cluster.DeleteResponse]:
    """Deletes objects, each an ObjectRef, "Kind/name" or "Kind/namespace/name". Missing objects are ignored."""
    named: list[str | ObjectRef] = arguments.as_list(objects)
    return PreparedCall(cluster.DeleteRequest(objects=map(arguments.object_ref, named)), cluster.DeleteResponse)


def snapshot(
    *,
    nodes: str | Iterable[str] | None = None,
    node_selector: str = "",
    namespace: str = "",
    pod_selector: str = "",
    sections: str | Iterable[str | Section.ValueType] | None = None,
    scheduler_name: str = "",
    gpu_kinds: str | Iterable[str] | None = None,
) -> PreparedCall[SnapshotResponse]:
    """The cluster as of one revision, in one message. `sections` are names such as "nodes" and "devices"."""
    listed: list[str | Section.ValueType] = arguments.non_empty_list("sections", sections)
    request = SnapshotRequest(
        nodes=arguments.non_empty_list("nodes", nodes),
        node_selector=node_selector,
        namespace=namespace,
        pod_selector=pod_selector,
        sections=[
            Section.ValueType(arguments.enum_value(Section.DESCRIPTOR, "sections", section)) for section in listed
        ],
        scheduler_name=scheduler_name,
        gpu_kinds=arguments.non_empty_list("gpu_kinds", gpu_kinds),
    )
    return PreparedCall(request, SnapshotResponse)


def list_objects(
    kind: str, *, namespace: str = "", name: str = "", label_selector: str = "", page_size: int = 0
) -> PagedCall[Manifest]:
    """The stored Kubernetes objects of a kind, fetched a page at a time. Each has its JSON in `text`."""
    request = cluster.ListObjectsRequest(
        kind=kind,
        namespace=namespace,
        name=name,
        label_selector=label_selector,
        page_size=arguments.count("page_size", page_size),
    )
    return PagedCall(PreparedCall(request, cluster.ListObjectsResponse), "manifests", Manifest)


def sync_begin(
    cluster_name: str, kinds: str | Iterable[str], fence_unreadable: bool
) -> PreparedCall[cluster.SyncResponse]:
    begin = cluster.SyncBegin(cluster=cluster_name, kinds=arguments.as_list(kinds), fence_unreadable=fence_unreadable)
    return PreparedCall(cluster.SyncRequest(begin=begin), cluster.SyncResponse)


def sync_page(batch: list[ManifestText]) -> PreparedCall[cluster.SyncResponse]:
    page = cluster.SyncPage(manifests=map(to_message, batch))
    return PreparedCall(cluster.SyncRequest(page=page), cluster.SyncResponse, batch)


def sync_finish() -> PreparedCall[cluster.SyncResponse]:
    return PreparedCall(cluster.SyncRequest(finish=cluster.SyncFinish()), cluster.SyncResponse)


def watch(after: HasPosition | None) -> PreparedCall[cluster.WatchResponse]:
    return PreparedCall(cluster.WatchRequest(after=arguments.position(after)), cluster.WatchResponse)


def configure(
    *,
    feature_gates: Mapping[str, bool] | None = None,
    mirror: cluster.MirrorSettings | None = None,
    kubernetes_version: str | None = None,
    fair_sharing: cluster.FairSharing | None = None,
) -> PreparedCall[cluster.ConfigureResponse]:
    """Changes the settings that are given, and leaves the others.

    `kubernetes_version`, such as "1.36", is the release whose answers to give. If empty, the newest kubelet decides.
    """
    request = cluster.ConfigureRequest(
        feature_gates=feature_gates, mirror=mirror, kubernetes_version=kubernetes_version, fair_sharing=fair_sharing
    )
    return PreparedCall(request, cluster.ConfigureResponse)


def describe() -> PreparedCall[cluster.DescribeResponse]:
    """The cluster's settings, its unreadable objects, and the status of the mirror that copies a live cluster in."""
    return PreparedCall(cluster.DescribeRequest(), cluster.DescribeResponse)


def heartbeat(*, lag: Seconds | None = None) -> PreparedCall[cluster.HeartbeatResponse]:
    """Reports that the mirror of a live cluster is running, and how far it lags behind the API server."""
    return PreparedCall(cluster.HeartbeatRequest(lag=arguments.duration("lag", lag)), cluster.HeartbeatResponse)


def list_clusters() -> PreparedCall[cluster.ListClustersResponse]:
    """The clusters that the caller may read."""
    return PreparedCall(cluster.ListClustersRequest(), cluster.ListClustersResponse)


def copy_signature_and_doc(build: Callable[..., object], method: MethodT) -> MethodT:
    """Gives a client's method the name, docstring and parameters of its builder, so that `help` shows them."""
    self_parameter = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__name__ = method.__qualname__ = build.__name__
    method.__doc__ = build.__doc__
    vars(method)["__signature__"] = inspect.Signature([self_parameter, *inspect.signature(build).parameters.values()])
    return method
