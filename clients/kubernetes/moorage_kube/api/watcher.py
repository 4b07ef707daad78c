"""Keeps a watch on one Kubernetes resource open on a background thread, for `moorage sync` and `schedule`."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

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
        deliver: Callable[[Event], object],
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
        self.expired = False
        """The watch has ended and cannot be resumed. The owner must list again and create a new Watcher."""
        self._kube, self._resource, self._version = kube, resource, version
        self._seconds, self._deliver, self._query = seconds, deliver, query
        self._closed = threading.Event()
        threading.Thread(target=self._run, name=f"moorage-watch-{resource.plural}", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        try:
            while not self._closed.is_set():
                try:
                    self._watch()
                except KubernetesError as error:
                    if error.code in _RELIST_CODES:
                        return
                    self.problem = str(error)
                    self.forbidden |= error.code == 403
                    self.lost_contact |= error.code == 0 or error.code >= 500
                    self._closed.wait(_RETRY_SECONDS)
        finally:
            self.expired = True

    def _watch(self) -> None:
        expected_end = time.monotonic() + self._seconds
        for change, obj in self._kube.watch(self._resource.path(), self._version, self._seconds, **self._query):
            if self._closed.is_set():
                return
            self._version, self.problem = obj["metadata"]["resourceVersion"], ""
            if change != "BOOKMARK":
                self._deliver((change, self._resource.manifest(obj)))
        overrun = time.monotonic() - expected_end
        # Only a watch that ended on time is known to be complete. One that ended early was cut off. One that ended
        # much later had a backlog, and may have left events unsent.
        if 0 <= overrun < self._seconds:
            self.synced_until, self.problem = expected_end, ""
        elif overrun < 0:
            self._closed.wait(_RETRY_SECONDS)
