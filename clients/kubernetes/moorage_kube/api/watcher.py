"""Keeps a watch on one Kubernetes resource open in a background task."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from moorage_kube.api.client import Json, Kubernetes, KubernetesError
from moorage_kube.api.kinds import APIResource

Event = tuple[str, Json]
"""The type of a change (ADDED, MODIFIED or DELETED), and the object."""

_RETRY_SECONDS = 0.5
# 404: the API is not served any more. 410: the resourceVersion is too old.
_RELIST_CODES = (404, 410)


class Watcher:
    """Calls `deliver` with every change after resourceVersion `version`, in order, reconnecting as needed.

    A watch with no events looks the same as a hung connection. So each watch request lasts only `seconds`. When the API
    server ends one on time, every change that it knew of until then has arrived, and `synced_until` advances.
    """

    def __init__(
        self,
        kube: Kubernetes,
        resource: APIResource,
        version: str,
        seconds: int,
        deliver: Callable[[Event], Awaitable[object]],
        **query: object,
    ) -> None:
        self.synced_until = 0.0
        """Every change before this moment, on the monotonic clock, has been delivered."""
        self.problem = ""
        """Why the last watch failed, if it did."""
        self.forbidden = False
        """Kubernetes has refused this caller the watch."""
        self.lost_contact = False
        """A request got no answer, or a server error. The API server may have restarted with another etcd."""
        self._kube, self._resource, self._version = kube, resource, version
        self._seconds, self._deliver, self._query = seconds, deliver, query
        self.task = asyncio.create_task(self._run())

    @property
    def expired(self) -> bool:
        """The watch has ended and cannot be resumed. The owner must list again and create a new Watcher."""
        return self.task.done()

    def close(self) -> None:
        self.task.cancel()

    async def _run(self) -> None:
        while True:
            try:
                await self._watch()
            except KubernetesError as error:
                if error.code in _RELIST_CODES:
                    return
                # Being asked to wait loses nothing, and shows as lag.
                self.problem = "" if error.code == 429 else str(error)
                self.forbidden |= error.code == 403
                self.lost_contact |= error.code == 0 or error.code >= 500
                await asyncio.sleep(error.retry_after or _RETRY_SECONDS)

    async def _watch(self) -> None:
        expected_end = time.monotonic() + self._seconds
        watch = self._kube.watch(self._resource.path(), self._version, self._seconds, **self._query)
        async with aclosing(watch):
            async for events in watch:
                for event in events:
                    await self._handle(event["type"], event["object"])
        overrun = time.monotonic() - expected_end
        # Only a watch that ended on time is known to be complete. One that ended early was cut off. One that ended
        # much later had a backlog, and may have left events unsent.
        if 0 <= overrun < self._seconds:
            self.synced_until, self.problem = expected_end, ""
        elif overrun < 0:
            await asyncio.sleep(_RETRY_SECONDS)

    async def _handle(self, change: str, obj: Json) -> None:
        if change == "ERROR":
            retry_after = obj.get("details", {}).get("retryAfterSeconds", 0)
            raise KubernetesError(obj.get("code", 0), obj.get("message", ""), retry_after)
        if change != "BOOKMARK":
            await self._deliver((change, self._resource.manifest(obj)))
        self._version, self.problem = obj["metadata"]["resourceVersion"], ""
