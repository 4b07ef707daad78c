"""Keeps one kind in Moorage equal to the cluster's."""

from __future__ import annotations

import logging
import queue
import time
from collections.abc import Iterator
from contextlib import suppress

from moorage import Client, InvalidArgument
from moorage.v1.common_pb2 import ObjectRef
from moorage_kube.api.client import Json, Kubernetes
from moorage_kube.api.kinds import Resource, discover, key_of
from moorage_kube.api.watcher import Event, Feed
from moorage_kube.mirror.history import History
from moorage_kube.mirror.load import Refusal, apply_all, as_list, skipped_among

_BATCH = 500
_BACKLOG = 20_000
# An earlier version of these does no harm that `Refusal.critical` would miss.
_FIXED_SPECS = ("Pod", "ResourceClaim")

_log = logging.getLogger("moorage.sync")


class Follower:
    """Only its feed has a thread. All that reaches Moorage is sent by the caller's, and so stays in order."""

    def __init__(self, kube: Kubernetes, client: Client, history: History, kind: str, watch_seconds: int) -> None:
        self.kind = kind
        self.resource: Resource | None = None
        self.feed: Feed | None = None
        self.listed = False
        self.complete_at = 0.0
        """Moorage has every change from before this moment."""
        self.refusals: dict[str, Refusal] = {}
        self._kube, self._client, self._history, self._watch_seconds = kube, client, history, watch_seconds
        self._events: queue.Queue[Event] = queue.Queue()
        self._batch: dict[tuple[str, str], Event] = {}

    @property
    def needs_list(self) -> bool:
        return not self.listed or (self.feed is not None and self.feed.expired)

    def relist(self) -> None:
        """Replaces all that Moorage has of the kind, and starts to watch."""
        self.close()
        self.resource, self.refusals, started = discover(self._kube, self.kind), {}, time.monotonic()
        try:
            version = self._sync()
        except InvalidArgument:
            # A refused page ends a Sync. Find the objects at fault, and leave them out of the next.
            for _, objects in self._pages():
                self._apply(objects)
            version = self._sync()
        self._events, self._batch = queue.Queue(_BACKLOG), {}
        if self.resource:
            self.feed = Feed(self._kube, self.resource, version, self._watch_seconds, self._events.put)
        self.listed, self.complete_at = True, started

    def forward(self) -> bool:
        """Sends a batch of changes, and says whether there was one. A batch that fails is sent again next time."""
        if self.feed is None:
            return False
        complete_at = self.feed.complete_at
        with suppress(queue.Empty):
            while len(self._batch) < _BATCH:
                change, obj = self._events.get_nowait()
                self._batch[key_of(obj), obj["metadata"]["uid"]] = change, obj
        drained, events = len(self._batch) < _BATCH, self._batch.values()
        # Each object's last state is enough. Deletions go first, since a name may have passed to a new object.
        self._delete([obj for change, obj in events if change == "DELETED"])
        self._apply([obj for change, obj in events if change != "DELETED"])
        self._batch = {}
        if drained:
            self.complete_at = max(self.complete_at, complete_at)
        return bool(events)

    def look_again(self) -> None:
        """The cluster may have gained the API, and Moorage may have learnt to read what it refused."""
        if self.resource is None and discover(self._kube, self.kind):
            self.listed = False
        self._apply([each.obj for each in self.refusals.values()])

    def close(self) -> None:
        if self.feed:
            self.feed.close()
        # Frees the feed's thread, if it is waiting for room.
        with suppress(queue.Empty):
            self._events.get_nowait()
        self.feed, self.listed = None, False

    def _sync(self) -> str:
        """Returns the list's resourceVersion."""
        listed_at = ""
        with self._client.sync(self.kind) as sync:
            self._history.note(sync.total)
            self._history.audit()
            for version, objects in self._pages():
                listed_at, known = version, len(sync.total.skipped)
                sync.add(as_list(objects))
                # A list is the truth, even where Moorage has a higher version: the cluster was restored or replaced.
                self._apply([_unversioned(each.obj) for each in skipped_among(objects, sync.total.skipped[known:])])
        self._history.skip_to(sync.total)
        return listed_at

    def _pages(self) -> Iterator[tuple[str, list[Json]]]:
        """Without what is known to be refused. What has changed since, or gone, is judged anew."""
        refused, self.refusals = self.refusals, {}
        for version, objects in self.resource.pages(self._kube) if self.resource else ():
            for obj in objects if refused else ():
                if (known := refused.get(key_of(obj))) and known.obj == obj:
                    self.refusals[key_of(obj)] = known
            yield version, [obj for obj in objects if key_of(obj) not in self.refusals]

    def _delete(self, objects: list[Json]) -> None:
        names = [{name: obj["metadata"].get(name) for name in ("namespace", "name", "uid")} for obj in objects]
        if names:
            self._history.note(self._client.delete([ObjectRef(kind=self.kind, **each) for each in names]))
        for obj in objects:
            self.refusals.pop(key_of(obj), None)

    def _apply(self, objects: list[Json]) -> None:
        if not objects:
            return
        refused = {key_of(each.obj): each for each in apply_all(self._client, objects, self._history.note)}
        for key in map(key_of, objects):
            before, now = self.refusals.pop(key, None), refused.get(key)
            if now is None:
                continue
            self.refusals[key] = now
            if before is None or before.reason != now.reason:
                _log.warning("not mirrored: %s", now.reason)
            # Moorage may still have an earlier version. Delete would bar the object's UID, but a Sync does not.
            if before is None and self.kind not in _FIXED_SPECS:
                self.listed = False


def _unversioned(obj: Json) -> Json:
    return {**obj, "metadata": {name: value for name, value in obj["metadata"].items() if name != "resourceVersion"}}
