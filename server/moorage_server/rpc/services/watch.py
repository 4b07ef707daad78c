"""The event stream of the Watch RPC, made by polling the store's log of commits.

Each commit becomes one response, or several if it is large. Its events tell of Kubernetes objects that were applied or
deleted, and of changes to reservations and their holds (the place that is kept for one pod).

A position is a commit in the store's log, given by its revision number and its random id, which the API calls history.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from moorage.v1 import cluster_pb2
from moorage_server.manifests import KINDS
from moorage_server.model.base import object_key
from moorage_server.model.pods import Pod
from moorage_server.rpc.convert import responses
from moorage_server.rpc.convert.message_size import PART_BYTES, SizeBudget
from moorage_server.state import codec, keys
from moorage_server.state.records import Hold, Reservation
from moorage_store import LogEntry, Position, Store

_POLL_SECONDS = 0.05
_QUIET_POLL_SECONDS = 0.5
"""Polling is most of what an idle worker and its store do, so it slows down when no event has come for a while."""
_SECONDS_UNTIL_QUIET = 5.0


def watch(
    store: Store, cluster: str, after: Position, should_continue: Callable[[], bool]
) -> Iterator[cluster_pb2.WatchResponse]:
    """Yields the commits after a position. Raises HistoryLost if the log no longer reaches back to it."""
    last_event_at = time.monotonic()
    while should_continue():
        for entry in store.changes(cluster, after).entries:
            for response in _responses_for(entry):
                if response.events:
                    last_event_at = time.monotonic()
                yield response
            after = entry.position
        time.sleep(_POLL_SECONDS if time.monotonic() - last_event_at < _SECONDS_UNTIL_QUIET else _QUIET_POLL_SECONDS)


def _responses_for(entry: LogEntry) -> Iterator[cluster_pb2.WatchResponse]:
    position, budget = entry.position, SizeBudget(PART_BYTES)
    part = cluster_pb2.WatchResponse(revision=position.revision, history=responses.history(position))
    for key, value in entry.writes.items():
        if (event := _event(key, value)) is None:
            continue
        if not budget.takes(event):
            part.partial = True
            yield part
            part = cluster_pb2.WatchResponse(revision=part.revision, history=part.history)
            budget.restart_with(event)
        part.events.append(event)
    yield part


def _event(key: str, value: bytes | None) -> cluster_pb2.Event | None:
    """The event for one written key. `value` is None if it was deleted. Returns None for what Watch does not report."""
    kind, name = keys.split_key(key)
    event = cluster_pb2.Event()
    if kind in KINDS:
        responses.fill_ref(event.deleted if value is None else event.applied, kind, name)
        return event
    if value is None and kind == keys.HOLD:
        namespace, pod, uid = keys.split_hold_id(name)
        responses.fill_ref(event.hold_ended, Pod.kind, object_key(namespace, pod), uid)
        return event
    record = codec.decode(key, value) if value else None
    if isinstance(record, Hold):
        responses.fill_hold(event.hold, record)
    elif isinstance(record, Reservation):
        responses.fill_reservation(event.reservation, record, leased=True)
    else:
        return None
    return event
