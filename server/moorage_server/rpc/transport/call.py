"""One gRPC call as the server sees it: its headers, and the operations that read and write its messages."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import cached_property
from queue import SimpleQueue
from typing import Any

import grpc._cython.cygrpc as cygrpc
from grpc import StatusCode

Metadata = Sequence[tuple[str, str | bytes]]


class CallEnded(Exception):
    """The client has cancelled the call, or its deadline has passed."""


class Call:
    """No method waits. Callbacks run on the thread that polls for every call's events, so they must not wait either."""

    def __init__(self, event: Any) -> None:
        self.arrived = time.perf_counter()
        self.metadata: Metadata = event.invocation_metadata
        self.status: StatusCode | None = None
        """What the server answered. None if it has not yet, or if the client left first."""
        self.on_end: Callable[[Call], None] | None = None
        self._deadline: float = event.call_details.deadline
        self._headers_sent = False
        # It is dropped as soon as the call ends, because the server cannot stop while one is referred to.
        self._core = event.call
        self._core.start_server_batch((cygrpc.ReceiveCloseOnServerOperation(0),), self._ended)

    def is_active(self) -> bool:
        return self._core is not None

    def time_remaining(self) -> float:
        return max(self._deadline - time.time(), 0)

    @cached_property
    def peer(self) -> str:
        """The address of the client's end of the connection."""
        return "" if (core := self._core) is None else str(core.peer().decode())

    @cached_property
    def peer_identities(self) -> Sequence[bytes]:
        """The names in the client's certificate."""
        return () if (core := self._core) is None else cygrpc.peer_identities(core) or ()

    def read(self, then: Callable[[bytes | None], None]) -> None:
        """Pass the next message to `then`, or None if there will be no more."""
        if (core := self._core) is None:
            then(None)
        else:
            operations = (cygrpc.ReceiveMessageOperation(0),)
            core.start_server_batch(operations, lambda event: then(event.batch_operations[0].message()))

    def write(self, message: bytes, then: Callable[[], None]) -> None:
        """Send a message. Send no other until `then` has been called, which a slow client delays."""
        if (core := self._core) is None:
            then()
        else:
            core.start_server_batch(self._sending(message), lambda _: then())

    def finish(
        self, status: StatusCode, details: str = "", message: bytes | None = None, trailers: Metadata = ()
    ) -> None:
        """End the call, with a last message if one is given. It does nothing if the call has ended already."""
        core, self._core = self._core, None
        if core is not None:
            self.status = status
            ending = cygrpc.SendStatusFromServerOperation(trailers or None, status.value[0], details.encode(), 0)
            core.start_server_batch([*self._sending(message), ending], _ignore)

    def _sending(self, message: bytes | None) -> list[Any]:
        operations = [] if self._headers_sent else [cygrpc.SendInitialMetadataOperation(None, 0)]
        self._headers_sent = True
        return operations if message is None else [*operations, cygrpc.SendMessageOperation(message, 0)]

    def _ended(self, _: object) -> None:
        self._core = None
        if self.on_end is not None:
            self.on_end(self)


class Stream:
    """Reads and writes a call's messages from a thread of its own, which may wait for them."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._received = SimpleQueue[bytes | None]()
        self._sent = SimpleQueue[None]()

    def receive(self) -> bytes | None:
        """The next message, or None after the last one or after `stop_receiving`. Raises CallEnded."""
        self._call.read(self._received.put)
        message = self._received.get()
        self._check_active()
        return message

    def stop_receiving(self) -> None:
        self._received.put(None)

    def send(self, message: bytes) -> None:
        """Raises CallEnded."""
        self._call.write(message, lambda: self._sent.put(None))
        self._sent.get()
        self._check_active()

    def _check_active(self) -> None:
        if not self._call.is_active():
            raise CallEnded


def _ignore(_: object) -> None:
    """The callback of an operation that nothing waits for."""
