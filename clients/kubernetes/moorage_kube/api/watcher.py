"""One watch, kept up by a thread of its own."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from moorage_kube.api.client import Json, Kubernetes, KubernetesError
from moorage_kube.api.kinds import Resource

Event = tuple[str, Json]

_PAUSE = 0.5
# The version is too old, or the API is no longer served.
_LIST_AGAIN = (404, 410)


class Feed:
    """Passes on every change after a list, in order, across lost connections, until it expires or is closed.

    A silent watch looks just like a hung one. So each lasts only `seconds`: when the API server ends one on time, all
    that it knew of until then has arrived.
    """

    def __init__(
        self,
        kube: Kubernetes,
        resource: Resource,
        version: str,
        seconds: int,
        deliver: Callable[[Event], object],
        **query: object,
    ) -> None:
        self.complete_at = 0.0
        """Every change before this moment, on the monotonic clock, has been delivered."""
        self.problem = ""
        """Why the last watch failed, if it did."""
        self.expired = False
        """The changes can no longer be had. List again."""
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
                    if error.code in _LIST_AGAIN:
                        return
                    self.problem = str(error)
                    self._closed.wait(_PAUSE)
        finally:
            self.expired = True

    def _watch(self) -> None:
        due = time.monotonic() + self._seconds
        for change, obj in self._kube.watch(self._resource.path(), self._version, self._seconds, **self._query):
            if self._closed.is_set():
                return
            self._version, self.problem = obj["metadata"]["resourceVersion"], ""
            if change != "BOOKMARK":
                self._deliver((change, self._resource.manifest(obj)))
        late = time.monotonic() - due
        # Early, it was cut off. Much later, it was backed up, and may have ended with events unsent.
        if 0 <= late < self._seconds:
            self.complete_at, self.problem = due, ""
        elif late < 0:
            self._closed.wait(_PAUSE)
