"""The standard gRPC health service. A server reports SERVING only while its store (Redis or SQLite) answers."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable
from typing import Any

from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from moorage_store import Store, StoreError

_log = logging.getLogger(__name__)


class StoreHealthServicer(health.HealthServicer):  # type: ignore[misc]
    def __init__(self, store: Store, services: Iterable[str]) -> None:
        super().__init__()
        self.store_up = False
        self.checked = threading.Event()
        """Set once the first check has finished."""
        self._store = store
        self._service_names = ("", *services)
        self._set_statuses()

    def Watch(self, request: Any, context: Any, send_response_callback: Any = None) -> Any:
        # The library keeps every name that was ever watched, and watching needs no token. Unknown names are mapped
        # to a single one, so that callers cannot fill the worker's memory.
        known = request if request.service in self._service_names else HealthCheckRequest(service="unknown")
        return super().Watch(known, context, send_response_callback)

    def _on_close_callback(self, send_response_callback: Any, service: str) -> Callable[[], None]:
        # gRPC runs this callback on its only polling thread. The library's callback takes a lock, which a sender may
        # hold while it waits for that same thread. That deadlock would stop every call, so use another thread.
        forget = super()._on_close_callback(send_response_callback, service)
        return threading.Thread(target=forget, daemon=True).start

    def check_store(self) -> None:
        """Pings the store, updates the status, and logs any change. The worker calls this every second."""
        was_up, is_first_check = self.store_up, not self.checked.is_set()
        try:
            self._store.ping()
            self.store_up = True
        except StoreError as error:
            self.store_up = False
            if was_up or is_first_check:
                _log.warning("the store is unavailable, so this worker is not serving: %s", error)
        if self.store_up != was_up:
            self._set_statuses()
            if self.store_up and not is_first_check:
                _log.info("the store is available")
        self.checked.set()

    def _set_statuses(self) -> None:
        for name in self._service_names:
            self.set(name, HealthCheckResponse.SERVING if self.store_up else HealthCheckResponse.NOT_SERVING)
