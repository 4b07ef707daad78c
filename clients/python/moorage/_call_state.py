"""Keeps track of calls that take several messages: an Apply sent in batches, a list in pages, a Sync and a Watch.

Nothing here waits for the network, so the blocking and the asyncio client can share it.

Apply creates or replaces objects, Sync replaces all objects of some kinds, and Watch streams commits. A commit is one
atomic change to the stored cluster, identified by its `revision` number and its random id, `history`.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic

import grpc

from moorage import _calls as calls
from moorage._arguments import HasPosition
from moorage._batches import request_size, split_into_batches
from moorage._calls import ItemT
from moorage._errors import MoorageError, Unavailable
from moorage._manifests import Manifests, read_manifests
from moorage._retries import CallAttempts, to_moorage_error
from moorage.v1.cluster_pb2 import ApplyResponse, SyncResponse, WatchResponse
from moorage.v1.hold_pb2 import Reservation

ProgressCallback = Callable[[int, int], object]
"""Called with the number of bytes applied so far, and the total."""

# A Watch resumes after these. A server that shuts down causes CANCELLED, and a proxy's reset causes INTERNAL.
_WATCH_INTERRUPTED_CODES = frozenset(
    {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.ABORTED, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL}
)
_STABLE_STREAM_SECONDS = 10.0
"""A stream that stayed open for this long was working, even if no commit came."""


class BatchedApply:
    """An Apply that is sent in as many requests as it needs. `total` sums up their responses."""

    def __init__(self, manifests: Manifests, progress: ProgressCallback | None, fence_unreadable: bool) -> None:
        self.total = ApplyResponse()
        self._batches = split_into_batches(read_manifests(manifests))
        self._sizes = [sum(map(request_size, batch)) for batch in self._batches]
        self._batches_done = 0
        self._progress = progress
        self._fence_unreadable = fence_unreadable

    def calls(self) -> Iterator[calls.PreparedCall[ApplyResponse]]:
        self._report_progress()
        return (calls.apply(batch, self._fence_unreadable) for batch in self._batches)

    def add(self, response: ApplyResponse) -> None:
        self.total.revision, self.total.history = response.revision, response.history
        self.total.written += response.written
        self.total.unchanged += response.unchanged
        self.total.skipped.extend(response.skipped)
        self.total.unreadable.extend(response.unreadable)
        self._batches_done += 1
        self._report_progress()

    @contextmanager
    def noting_partial_success(self) -> Iterator[None]:
        """Adds to an error's message how many requests had succeeded, since those are not rolled back."""
        try:
            yield
        except MoorageError as error:
            if self._batches_done:
                error.args = (
                    f"{error} (the first {self._batches_done} of {len(self._batches)} requests were applied)",
                )
            raise

    def _report_progress(self) -> None:
        if self._progress:
            self._progress(sum(self._sizes[: self._batches_done]), sum(self._sizes))


class PageCursor(Generic[ItemT]):
    """The progress of a list that comes in pages. It joins the parts of a reservation that is larger than a page."""

    def __init__(self, paged: calls.PagedCall[ItemT]) -> None:
        self.call = paged.call
        """The request for the next page."""
        self.done = False
        self._field = paged.field
        self._may_continue: Reservation | None = None

    def add(self, page: Any) -> list[ItemT]:
        """Returns the items that are complete."""
        items = list(getattr(page, self._field))
        if (last := self._may_continue) is not None:
            if items and items[0].id == last.id:
                last.holds.extend(items.pop(0).holds)
            items.insert(0, last)
        self.call.request.page_token, self.done = page.next_page_token, not page.next_page_token
        self._may_continue = items.pop() if items and isinstance(items[-1], Reservation) and not self.done else None
        return items


def add_sync_response(total: SyncResponse, response: SyncResponse | None) -> None:
    """Adds the response to one message of a Sync to `total`. None means that the stream ended without one."""
    if response is None:
        raise Unavailable("the sync was broken off; begin it again")
    total.revision, total.history = response.revision, response.history
    total.written += response.written
    total.deleted += response.deleted
    total.skipped.extend(response.skipped)
    total.unreadable.extend(response.unreadable)


class WatchCursor:
    """The progress of a Watch, which streams a cluster's commits.

    The server may send a large commit in several parts. The cursor joins them, and remembers the last complete
    commit, so that a new stream can resume after it without missing or repeating anything.
    """

    def __init__(self, after: HasPosition | None, attempts: Callable[[calls.PreparedCall[Any]], CallAttempts]) -> None:
        self._call = calls.watch(after)
        self._new_attempts = attempts
        self._attempts = attempts(self._call)
        self._commit = WatchResponse()
        self._opened_at = 0.0
        self._received_commit = False

    def open(self) -> Any:
        """Opens a stream after the last complete commit. Drops any parts of an incomplete one."""
        self._commit, self._opened_at, self._received_commit = WatchResponse(), time.monotonic(), False
        return self._attempts.start()

    def add_part(self, part: WatchResponse) -> WatchResponse | None:
        """Adds a message from the stream. Returns the whole commit if this was its last part."""
        self._commit.MergeFrom(part)
        if part.partial:
            return None
        commit, self._commit = self._commit, WatchResponse()
        commit.partial = False
        self._call.request.after.revision, self._call.request.after.history = commit.revision, commit.history
        self._received_commit = True
        return commit

    def retry_delay(self, error: grpc.RpcError | None) -> float:
        """The seconds to wait before reopening a stream that ended, with `error` or without. Raises to give up."""
        # Only failures in a row use up the retries.
        if self._received_commit or time.monotonic() - self._opened_at > _STABLE_STREAM_SECONDS:
            self._attempts = self._new_attempts(self._call)
        if error is None or error.code() in _WATCH_INTERRUPTED_CODES:
            delay = self._attempts.next_delay()
            if delay is not None:
                return delay
        if error is None:
            raise Unavailable("the worker ended the watch")
        raise to_moorage_error(error, self._call) from error
