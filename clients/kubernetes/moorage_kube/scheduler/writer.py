"""Writes to Kubernetes that rely on a lease, and so must not outlive it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from moorage import Lease, MoorageError
from moorage_kube.api.client import Json, Kubernetes, KubernetesError

T = TypeVar("T")

_LONGEST_WRITE = 10.0
_LONGEST_WAIT = 600.0


class GiveUp(MoorageError):
    """The cluster is no longer as the decision assumed."""


class Writer:
    """A write must reach the mirror before its hold can expire, or Moorage would give the same place out again.

    While Reserve is served, the mirror is at most `margin` seconds out of date. So every write ends that long before
    the lease does, and the API server is told so too.
    """

    def __init__(self, kube: Kubernetes, lease: Lease, margin: float, stop: threading.Event) -> None:
        self.kube, self.lease, self.margin = kube, lease, margin
        self.waiting = False
        self.quiet_at = 0.0
        """From this moment on, no write that went unanswered can still land."""
        self._stop = stop

    def write(self, method: str, path: str, body: Json) -> Json:
        if self.lease.remaining < 1.5 * self.margin:
            self.lease.renew()
        seconds = min(self.lease.remaining - self.margin, _LONGEST_WRITE)
        if seconds <= 0:
            raise GiveUp("too little of the lease is left to write")
        deadline = time.monotonic() + seconds
        try:
            return self.kube.send(method, path, body, seconds)
        except KubernetesError as error:
            if error.in_doubt:
                self.quiet_at = deadline
            raise

    def wait_for(self, what: str, look: Callable[[], T | None]) -> T:
        """The first true thing that `look` returns. The lease renews itself meanwhile."""
        deadline, pause = time.monotonic() + _LONGEST_WAIT, 0.05
        while not (found := look()):
            self.waiting = True
            if self.lease.lost:
                raise self.lease.lost
            if self._stop.wait(pause) or time.monotonic() > deadline:
                raise GiveUp(f"stopped waiting for {what}")
            pause = min(2 * pause, 1.0)
        self.waiting = False
        return found


def changing(obj: Json, metadata: Json | None = None, **parts: Json) -> Json:
    """A patch that fails with 409 if the object has changed since it was read."""
    return {"metadata": {"resourceVersion": obj["metadata"]["resourceVersion"], **(metadata or {})}, **parts}


def retrying(step: Callable[[], T]) -> T:
    """Repeats a step that reads and then writes, for as long as others keep changing the object in between."""
    for _ in range(32):
        try:
            return step()
        except KubernetesError as error:
            if error.code != 409:
                raise
    return step()
