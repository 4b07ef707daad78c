"""The standard gRPC health service. A server reports SERVING only while its store (Redis or SQLite) answers.

Its calls are answered on the thread that polls gRPC, so they need no token, slot or thread.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from functools import partial

from google.protobuf.message import DecodeError
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from moorage_server.rpc.transport.call import Call
from moorage_server.rpc.transport.server import GrpcServer
from moorage_store import Store, StoreError

HEALTH_SERVICE = "grpc.health.v1.Health"

_log = logging.getLogger(__name__)
_MAX_REQUEST_BYTES = 4096
_SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = (
    bytes(HealthCheckResponse(status=name).SerializeToString())
    for name in ("SERVING", "NOT_SERVING", "SERVICE_UNKNOWN")
)


class HealthService:
    def __init__(self, server: GrpcServer, store: Store, services: Iterable[str], store_timeout: float) -> None:
        self.store_up = False
        self.checked = threading.Event()
        """Set once the first check has finished."""
        self._server = server
        self._store = store
        self._store_timeout = store_timeout
        self._service_names = {"", *services}
        self._shutting_down = False
        self._pinger = futures.ThreadPoolExecutor(1, "ping")
        self._lock = threading.Lock()
        self._idle_watches: set[Call] = set()
        """The Watch calls that have been sent the current status."""
        handlers = {"Check": partial(self._read, self._check), "Watch": partial(self._read, self._watch)}
        server.add_service(HEALTH_SERVICE, handlers)

    def check_store(self) -> None:
        """Pings the store, updates the status, and logs any change. The worker calls this every second."""
        # With its retries, a ping of a hung store fails only after several time-outs. The status cannot wait for that.
        ping = self._pinger.submit(self._store.ping)
        if not futures.wait([ping], self._store_timeout).done:
            self._set_store_problem(f"it has not answered for {self._store_timeout:g} s")
        try:
            ping.result()
        except StoreError as error:
            self._set_store_problem(str(error))
        else:
            self._set_store_problem(None)

    def report_shutdown(self) -> None:
        self._shutting_down = True
        self._update_watches()

    def _set_store_problem(self, problem: str | None) -> None:
        was_up, is_first_check = self.store_up, not self.checked.is_set()
        self.store_up = problem is None
        if problem is not None and (was_up or is_first_check):
            _log.warning("the store is unavailable, so this worker is not serving: %s", problem)
        if self.store_up != was_up:
            self._update_watches()
            if self.store_up and not is_first_check:
                _log.info("the store is available")
        self.checked.set()

    def _status(self) -> bytes:
        return _SERVING if self.store_up and not self._shutting_down else _NOT_SERVING

    def _read(self, answer: Callable[[Call, bool], None], call: Call) -> None:
        """Reads the request, and tells `answer` whether it names a service of this worker."""

        def parse(message: bytes | None) -> None:
            try:
                if message is None or len(message) > _MAX_REQUEST_BYTES:
                    raise DecodeError
                service = HealthCheckRequest.FromString(message).service
            except DecodeError:
                call.finish(StatusCode.INVALID_ARGUMENT, "send one HealthCheckRequest")
            else:
                answer(call, service in self._service_names)

        self._server.read_request(call, parse)

    def _check(self, call: Call, known: bool) -> None:
        if known:
            call.finish(StatusCode.OK, message=self._status())
        else:
            call.finish(StatusCode.NOT_FOUND, "this worker has no such service")

    def _watch(self, call: Call, known: bool) -> None:
        if known:
            call.on_end = self._forget
            self._send_status(call, None)
        else:
            call.write(_SERVICE_UNKNOWN, lambda: None)

    def _update_watches(self) -> None:
        with self._lock:
            watches, self._idle_watches = self._idle_watches, set()
        for call in watches:
            self._send_status(call, None)

    def _send_status(self, call: Call, sent: bytes | None) -> None:
        """Sends the status unless it is `sent`. It looks again afterwards, since the status may change meanwhile."""
        with self._lock:
            if not call.is_active():
                return
            if (status := self._status()) == sent:
                self._idle_watches.add(call)
                return
        call.write(status, partial(self._send_status, call, status))

    def _forget(self, call: Call) -> None:
        with self._lock:
            self._idle_watches.discard(call)
