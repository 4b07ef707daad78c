"""Keeps Moorage's objects of one kind equal to the live cluster's, like a client-go Reflector.

It lists the kind into Moorage with the Sync RPC, which replaces all stored objects of the kind. Then it watches, and
forwards changes with Apply and Delete. The main loop of `moorage sync` calls `relist` and `forward`.

Every response is noted with the `auditor`, which detects writes that Moorage's store later loses. An object that
Moorage cannot read is fenced off there, and only logged here. One that Moorage rejects altogether is left out and kept
in `rejected`, so that it does not block the others.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress

from prometheus_client import Counter

from moorage import AsyncClient, InvalidArgument
from moorage.v1.cluster_pb2 import ApplyResponse, UnreadableObject
from moorage.v1.common_pb2 import ObjectRef
from moorage_kube.api.client import Json, Kubernetes
from moorage_kube.api.kinds import OPTIONAL_KINDS, APIResource, discover, key_of
from moorage_kube.api.watcher import Event, Watcher
from moorage_kube.mirror.history import WriteAuditor
from moorage_kube.mirror.load import RejectedObject, apply_all, as_list, skipped_among, why_not_listable

_BATCH_SIZE = 500
_MAX_QUEUED_EVENTS = 20_000
# If an update to one of these is rejected, its earlier version may stay in Moorage. Their specs barely change, and
# an update that uses resources is `RejectedObject.critical`, which stops Moorage from making reservations.
_IMMUTABLE_SPEC_KINDS = ("Pod", "ResourceClaim")

_CHANGES = Counter("moorage_mirror_changes", "Changed or deleted objects that were sent to Moorage.")
_log = logging.getLogger("moorage.sync")


class Reflector:
    """Only the watch has a task of its own. The caller's task makes all writes to Moorage, so they stay in order."""

    def __init__(
        self,
        kube: Kubernetes,
        client: AsyncClient,
        auditor: WriteAuditor,
        kind: str,
        watch_seconds: int,
        changed: asyncio.Event,
    ) -> None:
        self.kind = kind
        self.resource: APIResource | None = None
        """None if the cluster does not serve the kind, or it is left out."""
        self.left_out_because = ""
        """Why a kind that only some pods need cannot be mirrored, although the cluster serves it."""
        self.watcher: Watcher | None = None
        self.listed = False
        self.synced_until = 0.0
        """Moorage has every change from before this time, on the monotonic clock."""
        self.rejected: dict[str, RejectedObject] = {}
        """The objects that Moorage would not store, by namespace and name."""
        self._kube, self._client, self._auditor, self._watch_seconds = kube, client, auditor, watch_seconds
        self._changed = changed
        """Set while there are changes to forward."""
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._batch: dict[tuple[str, str], Event] = {}
        self._logged_problems: dict[str, str] = {}
        """By UID, why an object could not be read, so that each of its updates does not log that again."""

    @property
    def needs_list(self) -> bool:
        if self.watcher and (self.watcher.expired or (self.watcher.forbidden and self.kind in OPTIONAL_KINDS)):
            return True
        return not self.listed

    async def relist(self) -> None:
        """Replaces all of Moorage's objects of the kind with a fresh list, and starts a new watch."""
        self.close()
        self.resource, self.left_out_because = await self._discover()
        self.rejected, started = {}, time.monotonic()
        try:
            version = await self._sync()
        except InvalidArgument:
            # One invalid object fails the whole Sync. Find the invalid ones with Apply, and sync again without them.
            async for _, objects in self._pages():
                await self._apply(objects)
            version = await self._sync()
        self._events, self._batch = asyncio.Queue(_MAX_QUEUED_EVENTS), {}
        if self.resource:
            self.watcher = Watcher(self._kube, self.resource, version, self._watch_seconds, self._on_event)
        self.listed, self.synced_until = True, started

    async def forward(self) -> bool:
        """Sends a batch of changes, and says whether more are waiting. A batch that fails is sent again next time."""
        if self.watcher is None:
            return False
        # Read this before the queue, so that every change up to that time is already in the queue.
        synced_until = self.watcher.synced_until
        with suppress(asyncio.QueueEmpty):
            while len(self._batch) < _BATCH_SIZE:
                change, obj = self._events.get_nowait()
                self._batch[key_of(obj), obj["metadata"]["uid"]] = change, obj
        drained, events = len(self._batch) < _BATCH_SIZE, self._batch.values()
        # Only each object's last state is sent. Deletions go first, since a new object may have reused a name.
        await self._delete([obj for change, obj in events if change == "DELETED"])
        await self._apply([obj for change, obj in events if change != "DELETED"])
        self._batch = {}
        if drained:
            self.synced_until = max(self.synced_until, synced_until)
        _CHANGES.inc(len(events))
        return not drained

    async def recheck(self) -> None:
        """Checks whether a kind that is not followed has come or gone, and retries the objects that were rejected."""
        if self.resource is None:
            resource, problem = await self._discover()
            if resource or bool(problem) != bool(self.left_out_because):
                self.listed = False
        await self._apply([each.obj for each in self.rejected.values()])

    def close(self) -> None:
        if self.watcher:
            self.watcher.close()
        self.watcher, self.listed = None, False

    async def _on_event(self, event: Event) -> None:
        await self._events.put(event)
        self._changed.set()

    async def _discover(self) -> tuple[APIResource | None, str]:
        """The values for `resource` and `left_out_because`."""
        resource = await discover(self._kube, self.kind)
        if resource is None or self.kind not in OPTIONAL_KINDS:
            return resource, ""
        problem = await why_not_listable(self._kube, resource)
        if not problem and not await resource.may_watch(self._kube):
            problem = f"Kubernetes does not allow it to watch {resource.plural}"
        return None if problem else resource, problem

    async def _sync(self) -> str:
        """Lists the kind into Moorage. Returns the list's resourceVersion."""
        listed_at = ""
        async with self._client.sync(self.kind, fence_unreadable=True) as sync:
            self._auditor.note(sync.total)
            await self._auditor.audit()
            async for version, objects in self._pages():
                listed_at, skipped_before = version, len(sync.total.skipped)
                await sync.add(as_list(objects))
                skipped = skipped_among(objects, sync.total.skipped[skipped_before:])
                if skipped and not (await self._client.describe()).kubernetes_version:
                    # A server that reports no version is from an earlier release, whose Sync keeps a higher
                    # resourceVersion even after a restore. Sending the objects without one forces the write.
                    await self._apply([_without_resource_version(each.obj) for each in skipped])
        self._auditor.skip_to(sync.total)
        self._log_unreadable(sync.total.unreadable)
        return listed_at

    async def _pages(self) -> AsyncIterator[tuple[str, list[Json]]]:
        """Lists the kind, without the rejected objects that are unchanged. Those that changed get another try."""
        previous, self.rejected = self.rejected, {}
        if self.resource is None:
            return
        async for version, objects in self.resource.pages(self._kube):
            for obj in objects:
                if (known := previous.get(key_of(obj))) and known.obj == obj:
                    self.rejected[key_of(obj)] = known
            yield version, [obj for obj in objects if key_of(obj) not in self.rejected]

    async def _delete(self, objects: list[Json]) -> None:
        names = [{name: obj["metadata"].get(name) for name in ("namespace", "name", "uid")} for obj in objects]
        if names:
            self._auditor.note(await self._client.delete([ObjectRef(kind=self.kind, **each) for each in names]))
        for obj in objects:
            self.rejected.pop(key_of(obj), None)
            self._logged_problems.pop(obj["metadata"]["uid"], None)

    async def _apply(self, objects: list[Json]) -> None:
        """Applies the objects, and updates `rejected`. A newly rejected object can make the kind need a new list."""
        if not objects:
            return
        refused = {key_of(each.obj): each for each in await apply_all(self._client, objects, self._note_applied)}
        for key in map(key_of, objects):
            before, now = self.rejected.pop(key, None), refused.get(key)
            if now is None:
                continue
            self.rejected[key] = now
            if before is None or before.reason != now.reason:
                _log.warning("not mirrored: %s", now.reason)
            # Moorage may still have an earlier version, so list again to remove it. Delete cannot be used, because
            # Moorage ignores all later updates for a UID that was deleted.
            if before is None and self.kind not in _IMMUTABLE_SPEC_KINDS:
                self.listed = False

    def _note_applied(self, response: ApplyResponse) -> None:
        self._auditor.note(response)
        self._log_unreadable(response.unreadable)

    def _log_unreadable(self, objects: Iterable[UnreadableObject]) -> None:
        for each in objects:
            if self._logged_problems.get(each.object.uid) != each.problem:
                self._logged_problems[each.object.uid] = each.problem
                key = f"{each.object.namespace}/{each.object.name}".removeprefix("/")
                _log.warning("cannot read %s %s, so %s: %s", self.kind, key, each.effect, each.problem)


def _without_resource_version(obj: Json) -> Json:
    return {**obj, "metadata": {name: value for name, value in obj["metadata"].items() if name != "resourceVersion"}}
