"""From the plain values that callers write to the parts of a request."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta
from typing import Literal, Protocol, TypedDict, TypeVar

from google.protobuf.descriptor import EnumDescriptor
from google.protobuf.duration_pb2 import Duration

from moorage._batches import LARGEST_MESSAGE, size_of
from moorage._errors import InvalidArgument
from moorage._manifests import Source, to_message
from moorage.v1.common_pb2 import ObjectRef, Position
from moorage.v1.decision_pb2 import Demand, DeviceChoice, Gang, NodeNames, Policy

T = TypeVar("T")

Seconds = float | timedelta
PodName = str | ObjectRef
"""As text: "namespace/name", or "name" in the namespace "default"."""


class Positioned(Protocol):
    """A Position, or any response."""

    @property
    def revision(self) -> int: ...

    @property
    def history(self) -> str: ...


class DemandOptions(TypedDict, total=False):
    nodes: str | Iterable[str] | None
    policy: Literal["spread", "pack", "least-fragmentation"] | Policy.ValueType | None
    gang: bool
    topology_key: str
    min_count: int
    join: str
    devices: Iterable[DeviceChoice]
    allocation_as_json: bool


class ReserveOptions(DemandOptions, total=False):
    ttl: Seconds | None
    owner: str
    request_id: str
    if_position: Positioned | None
    replace: str
    victims: PodName | Iterable[PodName]


def demand(
    texts: list[Source],
    *,
    nodes: str | Iterable[str] | None = None,
    policy: str | int | None = None,
    gang: bool = False,
    topology_key: str = "",
    min_count: int = 0,
    join: str = "",
    devices: Iterable[DeviceChoice] = (),
    allocation_as_json: bool = False,
) -> Demand:
    if sum(map(size_of, texts)) > LARGEST_MESSAGE:
        raise InvalidArgument("manifests: a demand takes at most 64 MiB; ask for fewer pods at a time")
    together = Gang(topology_key=topology_key, min_count=count("min_count", min_count), join_reservation_id=join)
    return Demand(
        manifests=map(to_message, texts),
        nodes=None if nodes is None else NodeNames(names=listed(nodes)),
        policy=Policy.ValueType(0 if policy is None else enum_value(Policy.DESCRIPTOR, "policy", policy)),
        gang=together if gang or topology_key or min_count or join else None,
        devices=devices,
        allocation_as_json=allocation_as_json,
    )


def listed(given: T | Iterable[T]) -> list[T]:
    """A lone string is one name, not a list of letters."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def some(field: str, given: T | Iterable[T] | None) -> list[T]:
    """For a field where the API takes no entries to mean all: a filter that matched nothing must not be widened."""
    chosen: list[T] = [] if given is None else listed(given)
    if given is not None and not chosen:
        raise InvalidArgument(f"{field}: is empty; name at least one, or pass None for all")
    return chosen


def pod_ref(pod: PodName) -> ObjectRef:
    return pod if isinstance(pod, ObjectRef) else object_ref(f"Pod/{pod}")


def object_ref(given: str | ObjectRef) -> ObjectRef:
    if isinstance(given, ObjectRef):
        return given
    parts = given.split("/")
    if len(parts) not in (2, 3) or not all(parts):
        raise InvalidArgument(f"{given!r} does not name an object; write KIND/NAME or KIND/NAMESPACE/NAME")
    return ObjectRef(kind=parts[0], namespace=parts[1] if len(parts) == 3 else "", name=parts[-1])


def position(given: Positioned | None) -> Position | None:
    return None if given is None else Position(revision=given.revision, history=given.history)


def duration(field: str, given: Seconds | None) -> Duration | None:
    if given is None:
        return None
    seconds = given.total_seconds() if isinstance(given, timedelta) else given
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
    """Takes a number, or a name without its prefix: "least-fragmentation" for POLICY_LEAST_FRAGMENTATION."""
    if isinstance(given, int):
        return given
    names = enum_names(enum)
    if given not in names:
        raise InvalidArgument(f"{field}: {given!r} is unknown; use one of {', '.join(names)}")
    return names[given]


def enum_names(enum: EnumDescriptor) -> dict[str, int]:
    unspecified, *values = enum.values
    prefix = unspecified.name.removesuffix("UNSPECIFIED")
    return {value.name.removeprefix(prefix).lower().replace("_", "-"): value.number for value in values}
