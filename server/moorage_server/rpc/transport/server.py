"""Accepts gRPC calls, and runs the callbacks for their events.

One thread polls the completion queue. When the server has nothing else to do, it also serves a short call itself, which
saves waking another. A second thread stands by, and takes over the polling if that call turns out to be slow.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import grpc
import grpc._cython.cygrpc as cygrpc

from moorage_server.rpc.transport.call import Call

Handler = Callable[[Call], None]
"""Takes a new call, on the polling thread. It must not wait."""

_log = logging.getLogger(__name__)
_TAKE_OVER_SECONDS = 0.01
"""The polling is taken over from a call that is found to have run for this long."""
_LOOK_SECONDS = 0.04
"""How often the second thread looks while calls arrive. Each look, and each waking, takes the GIL from the first."""
_TOO_MANY_UNREAD = "this worker has too many calls that have not sent their request; nothing was done, so try again"


class GrpcServer:
    def __init__(self, channel_arguments: Sequence[tuple[str, int]], max_unread_calls: int) -> None:
        self.stopped = threading.Event()
        self._queue = cygrpc.CompletionQueue()
        self._core = cygrpc.Server(tuple(channel_arguments), False)
        self._core.register_completion_queue(self._queue)
        self._handlers: dict[str, Handler] = {}
        self._accepting = True
        self._accepting_lock = threading.Lock()
        self._max_unread_calls = max_unread_calls
        self._unread: dict[Call, None] = {}
        """The calls whose first message has not arrived, oldest first."""
        self._newest: Call | None = None
        """The call that arrived last."""
        self._polling = threading.Lock()
        """Held by the thread that polls, except while it serves a call."""
        self._next_work: Callable[[], None] | None = None
        """What `run_here` was given, until the callback has returned."""
        self._working = False
        """Whether a function that `run_here` was given is running."""
        self._work_began_at = 0.0
        self._work_began = threading.Event()
        """Wakes the thread that stands by, so that it need not look again and again at an idle server."""
        self._threads = [
            threading.Thread(target=self._take_turns, args=(polls,), name="grpc", daemon=True)
            for polls in (True, False)
        ]

    def add_service(self, service: str, handlers: Mapping[str, Handler]) -> None:
        """Serve these methods, by name. Call it before `start`."""
        for method, handler in handlers.items():
            self._handlers[f"/{service}/{method}"] = handler
            # gRPC queues the new calls of each registered method separately, so a flood of one delays no other.
            self._core.register_method(f"/{service}/{method}")

    def bind(self, address: str, credentials: grpc.ServerCredentials | None) -> int:
        """Returns the port, or 0 if it cannot listen there."""
        core_credentials = credentials and credentials._credentials  # type: ignore[attr-defined]
        return int(self._core.add_http2_port(address.encode(), core_credentials))

    def start(self) -> None:
        self._core.start()
        for path in (*self._handlers, ""):
            self._expect_call(path)
        self._polling.acquire()
        for thread in self._threads:
            thread.start()

    def stop_accepting(self) -> None:
        """Close the ports. `stopped` is set once the calls in progress have ended and their clients have left."""
        with self._accepting_lock:
            self._accepting = False
            self._core.shutdown(self._queue, lambda _: self.stopped.set())

    def close(self) -> None:
        """Cancel the remaining calls, after `stop_accepting`."""
        self._core.cancel_all_calls()
        self.stopped.wait()
        self._work_began.set()
        for thread in self._threads:
            thread.join()
        self._core.destroy()
        # The handlers refer to this server, so without this only a full garbage collection would free it.
        self._handlers.clear()

    def read_request(self, call: Call, then: Callable[[bytes | None], None]) -> None:
        """For a handler: pass the call's first message to `then`, or None if the call ends without one.

        No thread waits for it. gRPC buffers a message until all of it has come, so only so many calls may be unread.
        """
        if len(self._unread) >= self._max_unread_calls:
            self._refuse_unread_calls()
        self._unread[call] = None
        call.read(partial(self._request_arrived, call, then))

    def run_here(self, call: Call, work: Callable[[], None]) -> bool:
        """For a callback: run `work` on this thread once the callback returns. False if a newer call is waiting."""
        if call is not self._newest or self._working:
            return False
        self._next_work = work
        return True

    def _expect_call(self, path: str) -> None:
        """Ask gRPC for the next call of a method. The empty path stands for all methods that have no handler."""
        with self._accepting_lock:
            if not self._accepting:
                return
            if path:
                self._core.request_registered_call(self._queue, self._queue, path, partial(self._call_arrived, path))
            else:
                self._core.request_call(self._queue, self._queue, partial(self._call_arrived, path))

    def _call_arrived(self, path: str, event: Any) -> None:
        self._expect_call(path)
        if not event.success:
            return
        self._newest = call = Call(event)
        if path:
            self._handlers[path](call)
        else:
            call.finish(grpc.StatusCode.UNIMPLEMENTED, "this worker has no such method; a later release may have it")

    def _request_arrived(self, call: Call, then: Callable[[bytes | None], None], message: bytes | None) -> None:
        self._unread.pop(call, None)
        then(message if call.is_active() else None)

    def _refuse_unread_calls(self) -> None:
        """Make room at the cost of the connection that has the most unread calls, which loses the older half."""
        ((peer, count),) = Counter(call.peer for call in self._unread).most_common(1)
        for call in [call for call in self._unread if call.peer == peer][: (count + 1) // 2]:
            del self._unread[call]
            call.finish(grpc.StatusCode.RESOURCE_EXHAUSTED, _TOO_MANY_UNREAD)

    def _take_turns(self, polls: bool) -> None:
        while polls or self._stand_by():
            self._poll()
            polls = False

    def _stand_by(self) -> bool:
        """Wait until nobody polls and no new work has begun for a while, then take over. False once it has stopped."""
        while not self.stopped.is_set():
            self._work_began.wait()
            self._work_began.clear()
            time.sleep(_LOOK_SECONDS)
            if time.monotonic() - self._work_began_at > _TAKE_OVER_SECONDS and self._polling.acquire(blocking=False):
                return True
        return False

    def _poll(self) -> None:
        """Returns when the server has stopped, or the other thread has taken over."""
        while not self.stopped.is_set():
            _logging_errors(self._handle_next_event)
            if (work := self._next_work) is not None:
                self._next_work, self._working, self._work_began_at = None, True, time.monotonic()
                self._polling.release()
                if not self._work_began.is_set():
                    self._work_began.set()
                _logging_errors(work)
                self._working = False
                if not self._polling.acquire(blocking=False):
                    return

    def _handle_next_event(self) -> None:
        event = self._queue.poll()
        event.tag(event)


def _logging_errors(function: Callable[[], None]) -> None:
    """Nothing may end the polling thread, which every call needs, not even a panic in a Rust extension."""
    try:
        function()
    except BaseException:
        _log.exception("handling a call's event failed unexpectedly")
