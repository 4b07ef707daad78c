"""The standard health service, following the store."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable
from typing import Any

from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from moorage_store import Store, StoreError

_log = logging.getLogger(__name__)


class Health(health.HealthServicer):  # type: ignore[misc]
    def __init__(self, store: Store, services: Iterable[str]) -> None:
        super().__init__()
        self.store_up = False
        self.checked = threading.Event()
        self._store = store
        self._names = ("", *services)
        self._report()

    def Watch(self, request: Any, context: Any, send_response_callback: Any = None) -> Any:
        # The library remembers each name that was ever watched, and watching needs no token.
        known = request if request.service in self._names else HealthCheckRequest(service="unknown")
        return super().Watch(known, context, send_response_callback)

    def _on_close_callback(self, send_response_callback: Any, service: str) -> Callable[[], None]:
        # gRPC runs this on its one polling thread. The library's version waits there for a lock that a sender holds
        # while it waits for that same thread, which would stop every call for good.
        forget = super()._on_close_callback(send_response_callback, service)
        return threading.Thread(target=forget, daemon=True).start

    def follow_store(self) -> None:
        was_up, first = self.store_up, not self.checked.is_set()
        try:
            self._store.ping()
            self.store_up = True
        except StoreError as error:
            self.store_up = False
            if was_up or first:
                _log.warning("the store is unavailable, so this worker is not serving: %s", error)
        if self.store_up != was_up:
            self._report()
            if self.store_up and not first:
                _log.info("the store is available")
        self.checked.set()

    def _report(self) -> None:
        for name in self._names:
            self.set(name, HealthCheckResponse.SERVING if self.store_up else HealthCheckResponse.NOT_SERVING)
