"""Makes the scheduler's writes to Kubernetes safe against the expiry of its lease.

Moorage keeps a reserved node and devices for a pod only until the reservation's lease expires. It learns of a write to
Kubernetes later, through its mirror (`moorage sync`). If the lease expired in between, Moorage could give the same
resources out again.

The lease here is a reservation's time limit, not a Lease object. The mirror is the process that copies the cluster's
objects into Moorage.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from moorage import Lease, MoorageError
from moorage_kube.api.client import Json, Kubernetes, KubernetesError

T = TypeVar("T")

_MAX_WRITE_SECONDS = 10.0
_MAX_WAIT_SECONDS = 600.0
_MAX_CONFLICTS = 32


class AttemptAborted(MoorageError):
    """This attempt to schedule cannot go on, usually because the cluster has changed. The pods are tried again."""


class LeasedWriter:
    """Ends every write at least `margin` seconds before the lease does, and gives the API server the same timeout.

    `margin` is the most that the mirror can lag while Moorage still accepts reservations.
    """

    def __init__(self, kube: Kubernetes, lease: Lease, margin: float, stop: threading.Event) -> None:
        self.kube, self.lease, self.margin = kube, lease, margin
        self.waiting = False
        """The binding is idle, so it does not count against the scheduler's limit on active bindings."""
        self.writes_settled_at = 0.0
        """After this time, on the monotonic clock, no unanswered write can still take effect."""
        self._stop = stop

    def write(self, method: str, path: str, body: Json) -> Json:
        """Sends one write. It first renews the lease if less than half a margin would be left for the write."""
        if self.lease.remaining < 1.5 * self.margin:
            self.lease.renew()
        seconds = min(self.lease.remaining - self.margin, _MAX_WRITE_SECONDS)
        if seconds <= 0:
            raise AttemptAborted("too little of the lease is left to write")
        deadline = time.monotonic() + seconds
        try:
            return self.kube.send(method, path, body, seconds)
        except KubernetesError as error:
            if error.may_have_applied:
                self.writes_settled_at = deadline
            raise

    def wait_for(self, what: str, poll: Callable[[], T | None]) -> T:
        """Polls until `poll` returns something true, and returns that. The lease renews itself meanwhile."""
        deadline, pause = time.monotonic() + _MAX_WAIT_SECONDS, 0.05
        while not (found := poll()):
            self.waiting = True
            if self.lease.lost:
                raise self.lease.lost
            if self._stop.wait(pause) or time.monotonic() > deadline:
                raise AttemptAborted(f"stopped waiting for {what}")
            pause = min(2 * pause, 1.0)
        self.waiting = False
        return found


def conditional_patch(obj: Json, metadata: Json | None = None, **parts: Json) -> Json:
    """A patch that fails with 409 if the object has changed since it was read."""
    return {"metadata": {"resourceVersion": obj["metadata"]["resourceVersion"], **(metadata or {})}, **parts}


def retry_on_conflict(step: Callable[[], T]) -> T:
    """Repeats a read-modify-write step while it fails with 409 Conflict, up to a limit."""
    for _ in range(_MAX_CONFLICTS):
        try:
            return step()
        except KubernetesError as error:
            if error.code != 409:
                raise
    return step()
