"""The state of calls that take several messages. It does no I/O, so both clients drive the same logic."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from moorage import _calls as calls
from moorage._arguments import Positioned
from moorage._batches import batches, size_of
from moorage._connection import Attempts, translate
from moorage._errors import MoorageError, Unavailable
from moorage._manifests import Manifests, sources
from moorage.v1.cluster_pb2 import ApplyResponse, SyncResponse, WatchResponse

Progress = Callable[[int, int], object]
"""Takes the bytes that are done, and the bytes in all."""

# A worker that stops cancels its streams, and a proxy resets them.
_WATCH_CUT = frozenset(
    {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.ABORTED, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL}
)
_STEADY_SECONDS = 10.0


class Load:
    """An Apply, in as many requests as it needs."""

    def __init__(self, manifests: Manifests, progress: Progress | None) -> None:
        self.total = ApplyResponse()
        self._batches = batches(sources(manifests))
        self._sizes = [sum(map(size_of, batch)) for batch in self._batches]
        self._done = 0
        self._progress = progress

    def calls(self) -> Iterator[calls.Call[ApplyResponse]]:
        self._report()
        return map(calls.apply, self._batches)

    def add(self, response: ApplyResponse) -> None:
        self.total.revision, self.total.history = response.revision, response.history
        self.total.written += response.written
        self.total.unchanged += response.unchanged
        self.total.skipped.extend(response.skipped)
        self._done += 1
        self._report()

    @contextmanager
    def telling_how_far(self) -> Iterator[None]:
        try:
            yield
        except MoorageError as error:
            if self._done:
                error.args = (f"{error} (the first {self._done} of {len(self._batches)} requests were applied)",)
            raise

    def _report(self) -> None:
        if self._progress:
            self._progress(sum(self._sizes[: self._done]), sum(self._sizes))


def add_sync_step(total: SyncResponse, step: SyncResponse | None) -> None:
    if step is None:
        raise Unavailable("the sync was broken off; begin it again")
    total.revision, total.history = step.revision, step.history
    total.written += step.written
    total.deleted += step.deleted
    total.skipped.extend(step.skipped)


class WatchCursor:
    """Joins the parts of each commit, and knows where to resume, so that no commit is missed, halved or repeated."""

    def __init__(self, after: Positioned | None, attempts: Callable[[calls.Call[Any]], Attempts[Any]]) -> None:
        self._call = calls.watch(after)
        self._new_attempts = attempts
        self._attempts = attempts(self._call)
        self._commit = WatchResponse()
        self._opened = 0.0
        self._progressed = False

    def open(self) -> Any:
        self._commit, self._opened, self._progressed = WatchResponse(), time.monotonic(), False
        return self._attempts.start()

    def take(self, part: WatchResponse) -> WatchResponse | None:
        """The commit, once it is whole."""
        self._commit.MergeFrom(part)
        if part.partial:
            return None
        commit, self._commit = self._commit, WatchResponse()
        commit.partial = False
        self._call.request.after.revision, self._call.request.after.history = commit.revision, commit.history
        self._progressed = True
        return commit

    def pause_after(self, error: grpc.RpcError | None) -> float:
        """The seconds to wait before resuming. Only failures in a row use up the retries."""
        if self._progressed or time.monotonic() - self._opened > _STEADY_SECONDS:
            self._attempts = self._new_attempts(self._call)
        pause = self._attempts.next_pause() if error is None or error.code() in _WATCH_CUT else None
        if pause is None:
            raise (translate(error, self._call) if error else Unavailable("the worker ended the watch")) from error
        return pause
