"""The store's log as a stream of events."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from moorage.v1 import cluster_pb2
from moorage_server.manifests import KINDS
from moorage_server.model.base import object_key
from moorage_server.model.pods import Pod
from moorage_server.rpc.convert import responses
from moorage_server.state import codec, keys
from moorage_server.state.records import Hold, Reservation
from moorage_store import Entry, Position, Store

_POLL_SECONDS = 0.05
_PART_BYTES = 1 << 20


def watch(
    store: Store, cluster: str, after: Position, wanted: Callable[[], bool]
) -> Iterator[cluster_pb2.WatchResponse]:
    """Raises HistoryLost."""
    while wanted():
        for entry in store.changes(cluster, after).entries:
            yield from _parts(entry)
            after = entry.position
        time.sleep(_POLL_SECONDS)


def _parts(entry: Entry) -> Iterator[cluster_pb2.WatchResponse]:
    position, size = entry.position, 0
    part = cluster_pb2.WatchResponse(revision=position.revision, history=responses.history(position))
    for key, value in entry.writes.items():
        if (event := _event(key, value)) is None:
            continue
        if size > _PART_BYTES:
            part.partial = True
            yield part
            part, size = cluster_pb2.WatchResponse(revision=part.revision, history=part.history), 0
        part.events.append(event)
        size += event.ByteSize()
    yield part


def _event(key: str, value: bytes | None) -> cluster_pb2.Event | None:
    (kind, name), event = keys.split_key(key), cluster_pb2.Event()
    if kind in KINDS:
        responses.fill_ref(event.deleted if value is None else event.applied, kind, name)
    elif value is None and kind == keys.HOLD:
        namespace, pod, uid = keys.split_hold_id(name)
        responses.fill_ref(event.hold_ended, Pod.kind, object_key(namespace, pod), uid)
    elif isinstance(record := value and codec.decode(key, value), Hold):
        responses.fill_hold(event.hold, record)
    elif isinstance(record, Reservation):
        responses.fill_reservation(event.reservation, record, leased=True)
    else:
        return None
    return event
