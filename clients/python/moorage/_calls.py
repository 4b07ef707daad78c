"""Builds every request, once for both clients.

To add a unary RPC, write its builder here, and name it in `Client` and in `AsyncClient`. A new service's module
also goes in `_ROUTES`. The client fills in `cluster`. The call must be safe to repeat, since it is retried.
"""

from __future__ import annotations

import inspect
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, Unpack

from google.protobuf.message import Message

from moorage import _arguments as arguments
from moorage._arguments import DemandOptions, PodName, Positioned, ReserveOptions, Seconds
from moorage._manifests import Manifests, Source, sources, to_message
from moorage.v1 import cluster_pb2 as cluster
from moorage.v1 import placement_pb2 as placement
from moorage.v1 import planning_pb2 as planning
from moorage.v1.common_pb2 import Manifest, ObjectRef
from moorage.v1.decision_pb2 import ReasonCode
from moorage.v1.hold_pb2 import Reservation
from moorage.v1.snapshot_pb2 import Section, SnapshotRequest, SnapshotResponse

ResponseT = TypeVar("ResponseT", bound=Message)
ItemT = TypeVar("ItemT", bound=Message)
MethodT = TypeVar("MethodT", bound=Callable[..., object])


@dataclass(frozen=True)
class Call(Generic[ResponseT]):
    request: Any
    response: type[ResponseT]
    sources: Sequence[Source] = ()
    """Where each of the request's manifests came from."""

    @property
    def route(self) -> tuple[str, str]:
        """The method's path, and the name of the channel's factory for it."""
        return _ROUTES[self.request.DESCRIPTOR.name]


@dataclass(frozen=True)
class Listing(Generic[ItemT]):
    """A call whose responses are pages."""

    call: Call[Any]
    field: str
    item: type[ItemT]


_SHAPES = {False: "unary", True: "stream"}
_ROUTES = {
    method.input_type.name: (
        f"/{service.full_name}/{method.name}",
        f"{_SHAPES[method.client_streaming]}_{_SHAPES[method.server_streaming]}",
    )
    for module in (cluster, placement, planning)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


def allocate(
    manifests: Manifests, *, candidates: int = 0, **options: Unpack[DemandOptions]
) -> Call[placement.AllocateResponse]:
    """Says where the pods would go, and changes nothing. "It does not fit" is an answer, not an error."""
    texts = sources(manifests)
    request = placement.AllocateRequest(
        demand=arguments.demand(texts, **options), candidates=arguments.count("candidates", candidates)
    )
    return Call(request, placement.AllocateResponse, texts)


def reserve(manifests: Manifests, **options: Unpack[ReserveOptions]) -> Call[placement.ReserveResponse]:
    """Places the pods and holds what they need, under a lease. Without a `request_id`, a random one is sent."""
    rest: dict[str, Any] = dict(options)
    texts = sources(manifests)
    victims: list[PodName] = arguments.listed(rest.pop("victims", ()))
    request = placement.ReserveRequest(
        request_id=rest.pop("request_id", "") or uuid.uuid4().hex,
        ttl=arguments.duration("ttl", rest.pop("ttl", None)),
        owner=rest.pop("owner", ""),
        if_position=arguments.position(rest.pop("if_position", None)),
        replace_reservation_id=rest.pop("replace", ""),
        victims=map(arguments.pod_ref, victims),
        demand=arguments.demand(texts, **rest),
    )
    return Call(request, placement.ReserveResponse, texts)


def confirm(reservation_id: str, pods: PodName | Iterable[PodName] | None = None) -> Call[placement.ConfirmResponse]:
    """Says that the pods, or all of the reservation's, are bound. Their holds no longer expire."""
    return Call(placement.ConfirmRequest(reservation_id=reservation_id, pods=_pods(pods)), placement.ConfirmResponse)


def release(reservation_id: str, pods: PodName | Iterable[PodName] | None = None) -> Call[placement.ReleaseResponse]:
    """Ends the holds of the pods, or all of the reservation's."""
    return Call(placement.ReleaseRequest(reservation_id=reservation_id, pods=_pods(pods)), placement.ReleaseResponse)


def _pods(pods: PodName | Iterable[PodName] | None) -> list[ObjectRef]:
    chosen: list[PodName] = arguments.some("pods", pods)
    return [arguments.pod_ref(pod) for pod in chosen]


def renew(reservation_id: str, *, ttl: Seconds | None = None) -> Call[placement.RenewResponse]:
    """Starts the lease again."""
    request = placement.RenewRequest(reservation_id=reservation_id, ttl=arguments.duration("ttl", ttl))
    return Call(request, placement.RenewResponse)


def recheck(refused_at: Positioned, codes: Iterable[ReasonCode.ValueType] = ()) -> Call[placement.RecheckResponse]:
    """Says cheaply whether the pods of a refusal may fit by now. Takes the response that refused them."""
    if isinstance(refused_at, placement.ReserveResponse):
        refused_at = refused_at.judged_at
    request = placement.RecheckRequest(refused_at=arguments.position(refused_at), codes=codes)
    return Call(request, placement.RecheckResponse)


def list_reservations(
    *, owner: str = "", node: str = "", pod: PodName | None = None, reservation_id: str = "", page_size: int = 0
) -> Listing[Reservation]:
    """The reservations that stand, fetched a page at a time."""
    request = placement.ListReservationsRequest(
        owner=owner,
        node=node,
        pod=None if pod is None else arguments.pod_ref(pod),
        reservation_id=reservation_id,
        page_size=arguments.count("page_size", page_size),
    )
    return Listing(Call(request, placement.ListReservationsResponse), "reservations", Reservation)


def apply(batch: list[Source]) -> Call[cluster.ApplyResponse]:
    return Call(cluster.ApplyRequest(manifests=map(to_message, batch)), cluster.ApplyResponse, batch)


def delete(objects: str | ObjectRef | Iterable[str | ObjectRef]) -> Call[cluster.DeleteResponse]:
    """Deletes objects, each an ObjectRef, "Kind/name" or "Kind/namespace/name". What is absent is no error."""
    named: list[str | ObjectRef] = arguments.listed(objects)
    return Call(cluster.DeleteRequest(objects=map(arguments.object_ref, named)), cluster.DeleteResponse)


def snapshot(
    *,
    nodes: str | Iterable[str] | None = None,
    node_selector: str = "",
    namespace: str = "",
    pod_selector: str = "",
    sections: str | Iterable[str | Section.ValueType] | None = None,
    scheduler_name: str = "",
) -> Call[SnapshotResponse]:
    """The cluster as of one revision, in one message. `sections` are names such as "nodes" and "devices"."""
    chosen: list[str | Section.ValueType] = arguments.some("sections", sections)
    request = SnapshotRequest(
        nodes=arguments.some("nodes", nodes),
        node_selector=node_selector,
        namespace=namespace,
        pod_selector=pod_selector,
        sections=[Section.ValueType(arguments.enum_value(Section.DESCRIPTOR, "sections", each)) for each in chosen],
        scheduler_name=scheduler_name,
    )
    return Call(request, SnapshotResponse)


def list_objects(
    kind: str, *, namespace: str = "", name: str = "", label_selector: str = "", page_size: int = 0
) -> Listing[Manifest]:
    """The observed objects of a kind, fetched a page at a time. Each has its JSON in `text`."""
    request = cluster.ListObjectsRequest(
        kind=kind,
        namespace=namespace,
        name=name,
        label_selector=label_selector,
        page_size=arguments.count("page_size", page_size),
    )
    return Listing(Call(request, cluster.ListObjectsResponse), "manifests", Manifest)


def sync_begin(cluster_name: str, kinds: str | Iterable[str]) -> Call[cluster.SyncResponse]:
    begin = cluster.SyncBegin(cluster=cluster_name, kinds=arguments.listed(kinds))
    return Call(cluster.SyncRequest(begin=begin), cluster.SyncResponse)


def sync_page(batch: list[Source]) -> Call[cluster.SyncResponse]:
    page = cluster.SyncPage(manifests=map(to_message, batch))
    return Call(cluster.SyncRequest(page=page), cluster.SyncResponse, batch)


def sync_finish() -> Call[cluster.SyncResponse]:
    return Call(cluster.SyncRequest(finish=cluster.SyncFinish()), cluster.SyncResponse)


def watch(after: Positioned | None) -> Call[cluster.WatchResponse]:
    return Call(cluster.WatchRequest(after=arguments.position(after)), cluster.WatchResponse)


def configure(
    *, feature_gates: Mapping[str, bool] | None = None, mirror: cluster.MirrorSettings | None = None
) -> Call[cluster.ConfigureResponse]:
    """Changes the settings that are given, and leaves the others."""
    return Call(cluster.ConfigureRequest(feature_gates=feature_gates, mirror=mirror), cluster.ConfigureResponse)


def describe() -> Call[cluster.DescribeResponse]:
    """The cluster's settings, and how its mirror is doing."""
    return Call(cluster.DescribeRequest(), cluster.DescribeResponse)


def heartbeat(*, lag: Seconds | None = None) -> Call[cluster.HeartbeatResponse]:
    """A mirror says that it is alive, and how far behind its source it is."""
    return Call(cluster.HeartbeatRequest(lag=arguments.duration("lag", lag)), cluster.HeartbeatResponse)


def list_clusters() -> Call[cluster.ListClustersResponse]:
    """The clusters that the caller may read."""
    return Call(cluster.ListClustersRequest(), cluster.ListClustersResponse)


def documented_as(build: Callable[..., object], method: MethodT) -> MethodT:
    """Lets `help` show a client's method with its builder's name, text and parameters."""
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__name__ = method.__qualname__ = build.__name__
    method.__doc__ = build.__doc__
    vars(method)["__signature__"] = inspect.Signature([own, *inspect.signature(build).parameters.values()])
    return method
