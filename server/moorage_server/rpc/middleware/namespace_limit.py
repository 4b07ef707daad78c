"""The checks on a caller that the access file limits to some namespaces. Each raises AccessDenied.

The middleware denies such a caller every method that is not marked `namespaced`, and checks the objects that a request
names by reference. A servicer checks what only it can know: the manifests, and the pods of a reservation.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct

from moorage.v1.common_pb2 import ObjectRef
from moorage_server.model.errors import quote
from moorage_server.rpc.middleware.access import AccessDenied, Caller
from moorage_server.scheduler.demand import Demand
from moorage_server.state import keys
from moorage_server.state.transaction import Transaction

T = TypeVar("T")


def denial(caller: Caller, problem: str) -> AccessDenied:
    namespaces = ", ".join(sorted(caller.namespaces or ()))
    return AccessDenied(f"{problem}, and caller {quote(caller.name)} is limited to the namespaces {namespaces}")


def check_namespace(caller: Caller, namespace: str, subject: str) -> None:
    """An empty namespace stands for a cluster-scoped object, or for all namespaces."""
    if not caller.may_use(namespace):
        where = f"is in namespace {quote(namespace)}" if namespace else "is cluster-wide"
        raise denial(caller, f"{subject} {where}")


def check_references(caller: Caller, request: Message) -> None:
    """Checks every ObjectRef of a request, so that a field that is added later is covered too."""
    for message in messages_in(request):
        if isinstance(message, ObjectRef):
            check_namespace(caller, message.namespace or "default", f"{quote(message.name)}, which the request names,")


def check_demand(caller: Caller, demand: Demand) -> None:
    """Cluster-scoped objects are denied too. A DeviceClass or Namespace of the caller's own could evade a quota."""
    if caller.namespaces is not None:
        for obj in (*demand.pods, *demand.supplied.values(), *demand.assumed.values()):
            check_namespace(caller, obj.meta.namespace, f"{obj.kind} {obj.meta.key}")


def on_own_reservations(
    caller: Caller, operation: Callable[[Transaction], T], *reservation_ids: str
) -> Callable[[Transaction], T]:
    """The operation, denied if one of these reservations was made for any pod outside the caller's namespaces."""
    if caller.namespaces is None:
        return operation

    def run(transaction: Transaction) -> T:
        for reservation in filter(None, map(transaction.state.holds.reservations.get, reservation_ids)):
            if not all(caller.may_use(keys.split_hold_id(hold_id)[0]) for hold_id in reservation.holds):
                raise denial(caller, f"reservation {reservation.id} has pods of another namespace")
        return operation(transaction)

    return run


def messages_in(message: Message) -> Iterator[Message]:
    """The message and all those within it, except in maps and in Structs, which hold Kubernetes' own objects."""
    yield message
    for field, value in message.ListFields():
        if field.message_type not in (None, Struct.DESCRIPTOR) and not field.message_type.GetOptions().map_entry:
            for inner in [value] if isinstance(value, Message) else value:
                yield from messages_in(inner)
