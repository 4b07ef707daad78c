"""Converts the plain Python values that callers pass, such as "ml/trainer" or 30.0, into parts of protobuf requests.

The request builders in `_calls` and `_planning_calls` use these. A bad value raises InvalidArgument, which names the
argument (`field`), before anything is sent.
"""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta
from typing import Literal, Protocol, TypedDict, TypeVar

from google.protobuf.descriptor import EnumDescriptor
from google.protobuf.duration_pb2 import Duration

from moorage._batches import MAX_REQUEST_BYTES, request_size
from moorage._errors import InvalidArgument
from moorage._manifests import ManifestText, to_message
from moorage.v1.change_pb2 import CHANGE_KIND_TOLERATION, Change, ChangeKind
from moorage.v1.common_pb2 import ObjectRef, Position
from moorage.v1.decision_pb2 import Demand, DeviceChoice, DeviceName, Gang, NodeNames, Policy, Slices, TopologyRequest
from moorage.v1.make_room_pb2 import MakeRoomResponse

T = TypeVar("T")

Seconds = float | timedelta
PodName = str | ObjectRef
"""A string is "namespace/name", or just "name" for a pod in the namespace "default"."""


class HasPosition(Protocol):
    """A point in a cluster's sequence of commits: a Position message, or any response, since all have these fields.

    `revision` counts the commits. `history` is the commit's random id, since a rollback reuses revisions.
    """

    @property
    def revision(self) -> int: ...

    @property
    def history(self) -> str: ...


class GangKeywords(TypedDict, total=False):
    """The keyword arguments that say which pods are placed together, and within which levels of a topology."""

    gang: bool | Gang
    topology_key: str
    min_count: int
    join: str
    topology_name: str
    required_level: str
    preferred_level: str
    slice_size: int
    slice_level: str
    ignore_gang_markings: bool
    add_pending_members: bool


class DemandKeywords(GangKeywords, total=False):
    """The keyword arguments of every call that places pods. They become the fields of a Demand message."""

    nodes: str | Iterable[str] | None
    policy: Literal["spread", "pack", "least-fragmentation"] | Policy.ValueType | None
    devices: Iterable[DeviceChoice]
    allocation_as_json: bool
    excluded_nodes: str | Iterable[str]
    avoided_devices: Iterable[DeviceName]
    spread_replicas: bool
    what_if: str | Iterable[str | Change]
    defer_queued: bool


class ReserveKeywords(DemandKeywords, total=False):
    """The keyword arguments of `reserve` and `lease`."""

    ttl: Seconds | None
    owner: str
    request_id: str
    if_position: HasPosition | None
    replace: str
    victims: PodName | Iterable[PodName]
    plan: MakeRoomResponse | None


def demand(
    texts: list[ManifestText],
    *,
    nodes: str | Iterable[str] | None = None,
    policy: str | int | None = None,
    gang: bool | Gang = False,
    topology_key: str = "",
    min_count: int = 0,
    join: str = "",
    topology_name: str = "",
    required_level: str = "",
    preferred_level: str = "",
    slice_size: int = 0,
    slice_level: str = "",
    ignore_gang_markings: bool = False,
    add_pending_members: bool = False,
    devices: Iterable[DeviceChoice] = (),
    allocation_as_json: bool = False,
    excluded_nodes: str | Iterable[str] = (),
    avoided_devices: Iterable[DeviceName] = (),
    spread_replicas: bool = False,
    what_if: str | Iterable[str | Change] = (),
    defer_queued: bool = False,
) -> Demand:
    """Builds a Demand: the manifests of the pods to place, with the options for placing them."""
    if sum(map(request_size, texts)) > MAX_REQUEST_BYTES:
        raise InvalidArgument("manifests: a demand takes at most 64 MiB; ask for fewer pods at a time")
    gang_message = Gang(topology_key=topology_key, min_count=count("min_count", min_count), join_reservation_id=join)
    if topology_name or required_level or preferred_level:
        levels = TopologyRequest(name=topology_name, required_level=required_level, preferred_level=preferred_level)
        gang_message.topology.CopyFrom(levels)
    if slice_size or slice_level:
        size = count("slice_size", slice_size)
        gang_message.slices.append(Slices(size=size, topology=TopologyRequest(required_level=slice_level)))
    if isinstance(gang, Gang):
        if gang_message.ListFields():
            raise InvalidArgument("gang: a Gang message is given beside other gang arguments; set them in the message")
        gang_message = gang
    return Demand(
        manifests=map(to_message, texts),
        nodes=None if nodes is None else NodeNames(names=as_list(nodes)),
        policy=Policy.ValueType(0 if policy is None else enum_value(Policy.DESCRIPTOR, "policy", policy)),
        gang=gang_message if gang or gang_message.ListFields() else None,
        ignore_gang_markings=ignore_gang_markings,
        add_pending_members=add_pending_members,
        devices=devices,
        allocation_as_json=allocation_as_json,
        excluded_nodes=as_list(excluded_nodes),
        avoided_devices=avoided_devices,
        spread_replicas=spread_replicas,
        what_if=map(change, [what_if] if isinstance(what_if, str) else what_if),
        defer_queued=defer_queued,
    )


def change(given: str | Change) -> Change:
    """Parses "KIND:SUBJECT=VALUE", such as "request:memory=96Gi". A kind may have no subject, or no value."""
    if isinstance(given, Change):
        return given
    head, _, value = given.partition("=")
    name, _, subject = head.partition(":")
    kind = ChangeKind.ValueType(enum_value(ChangeKind.DESCRIPTOR, "what_if", name))
    if kind == CHANGE_KIND_TOLERATION:  # A taint has an "=" of its own.
        subject, value = given.partition(":")[2], ""
    return Change(kind=kind, subject=subject, value=value)


def as_list(given: T | Iterable[T]) -> list[T]:
    """Wraps a single value in a list. A string counts as a single value."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def non_empty_list(field: str, given: T | Iterable[T] | None) -> list[T]:
    """Like `as_list`, for a filter in which the API takes an empty list to mean "everything".

    Only None means everything here. An empty list is refused, because it usually comes from a search that found
    nothing, and sending it would, for example, release all of a reservation's pods.
    """
    values: list[T] = [] if given is None else as_list(given)
    if given is not None and not values:
        raise InvalidArgument(f"{field}: is empty; name at least one, or pass None for all")
    return values


def pod_ref(pod: PodName) -> ObjectRef:
    return pod if isinstance(pod, ObjectRef) else object_ref(f"Pod/{pod}")


def object_ref(given: str | ObjectRef) -> ObjectRef:
    if isinstance(given, ObjectRef):
        return given
    parts = given.split("/")
    if len(parts) not in (2, 3) or not all(parts):
        raise InvalidArgument(f"{given!r} does not name an object; write KIND/NAME or KIND/NAMESPACE/NAME")
    return ObjectRef(kind=parts[0], namespace=parts[1] if len(parts) == 3 else "", name=parts[-1])


def position(given: HasPosition | None) -> Position | None:
    return None if given is None else Position(revision=given.revision, history=given.history)


def duration(field: str, given: Seconds | None) -> Duration | None:
    if given is None:
        return None
    seconds = given.total_seconds() if isinstance(given, timedelta) else given
    # The limit is about 30 years. The comparison is negated so that NaN is refused too.
    if not abs(seconds) < 1e9:
        raise InvalidArgument(f"{field}: {seconds!r} is out of range; give a number of seconds")
    message = Duration()
    message.FromNanoseconds(round(seconds * 1e9))
    return message


def count(field: str, given: int) -> int:
    if not 0 <= given < 2**32:
        raise InvalidArgument(f"{field}: {given!r} is out of range; give a count of zero or more")
    return given


def enum_value(enum: EnumDescriptor, field: str, given: str | int) -> int:
    """The number of an enum value that is given as a number, or as a name from `enum_names`."""
    if isinstance(given, int):
        return given
    names = enum_names(enum)
    if given not in names:
        raise InvalidArgument(f"{field}: {given!r} is unknown; use one of {', '.join(names)}")
    return names[given]


def enum_names(enum: EnumDescriptor) -> dict[str, int]:
    """An enum's numbers by short name, such as "least-fragmentation" for POLICY_LEAST_FRAGMENTATION."""
    unspecified, *values = enum.values
    prefix = unspecified.name.removesuffix("UNSPECIFIED")
    return {value.name.removeprefix(prefix).lower().replace("_", "-"): value.number for value in values}
