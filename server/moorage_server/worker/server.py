"""The Worker: a gRPC server for Moorage's three services, with health checks and reflection.

All durable state is in the store (Redis or SQLite), so any number of workers can share one. `moorage serve` runs a
Worker as a process, and commands that work without a server run one inside their own process.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import Self

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from grpc_reflection.v1alpha import reflection, reflection_pb2

from moorage.v1 import cluster_pb2, placement_pb2, planning_pb2, queue_pb2
from moorage_server.commit.clusters import Clusters
from moorage_server.rpc.middleware.handlers import Middleware
from moorage_server.rpc.services.cluster import ClusterService
from moorage_server.rpc.services.placement import PlacementService
from moorage_server.rpc.services.planning import PlanningService
from moorage_server.rpc.services.queues import QueueService
from moorage_server.rpc.transport.server import GrpcServer
from moorage_server.worker import addresses, tls
from moorage_server.worker.health import HEALTH_SERVICE, HealthService
from moorage_server.worker.options import CannotStart, WorkerOptions
from moorage_server.worker.queue_metrics import QueueMetrics
from moorage_store import StoreError, open_store

__all__ = ["Worker", "WorkerOptions"]

_log = logging.getLogger(__name__)
_TASK_PERIOD_SECONDS = 1.0
_MIN_UNREAD_CALLS = 256
_FLUSH_SECONDS = 1.0
"""At shutdown, the time after the last call for its reply to be sent and for idle clients to disconnect."""
_REFLECTION_V1 = "grpc.reflection.v1.ServerReflection"


def services(clusters: Clusters) -> dict[ServiceDescriptor, object]:
    """Returns the servicer of each gRPC service."""
    return {
        cluster_pb2.DESCRIPTOR.services_by_name["ClusterService"]: ClusterService(clusters),
        placement_pb2.DESCRIPTOR.services_by_name["PlacementService"]: PlacementService(clusters),
        planning_pb2.DESCRIPTOR.services_by_name["PlanningService"]: PlanningService(clusters),
        queue_pb2.DESCRIPTOR.services_by_name["QueueService"]: QueueService(clusters),
    }


class Worker:
    """A context manager that serves from entry, and shuts down gracefully on exit. Creating it raises CannotStart."""

    def __init__(self, options: WorkerOptions) -> None:
        self._options = options
        self._server = GrpcServer(_channel_arguments(options), max(options.max_requests, _MIN_UNREAD_CALLS))
        self.middleware = Middleware(
            self._server,
            access_file=options.access_file,
            search_seconds=options.search_seconds,
            max_requests=options.max_requests,
            max_streams=options.max_streams,
            max_message_bytes=options.max_message_mib << 20,
        )
        credentials = tls.credentials_for(options)
        if not options.shares_port:
            addresses.check_free(options.listen)
        try:
            self._store = open_store(options.store, options=options.store_options)
        except StoreError as error:
            raise CannotStart(str(error)) from None
        self.clusters = Clusters(self._store, slow_slots=max(1, options.max_requests // 4))
        self.queue_metrics = QueueMetrics()
        served = services(self.clusters)
        for service, servicer in served.items():
            self._server.add_service(service.full_name, self.middleware.handlers_for(service, servicer))
        names = [service.full_name for service in served]
        self.health = HealthService(self._server, self._store, names, options.store_options.socket_timeout)
        self._add_reflection([*names, HEALTH_SERVICE, reflection.SERVICE_NAME])
        self.address = addresses.with_port(options.listen, self._bind(credentials))
        self._stopped = threading.Event()
        tasks = [self.health.check_store, self._refresh_clusters]
        if self.middleware.access:
            tasks.append(self.middleware.access.reload)
        # Each task has its own thread, since any of them may wait a long time for the store or for a busy cluster.
        self._task_threads = [threading.Thread(target=self._repeat, args=(task,), daemon=True) for task in tasks]

    def __enter__(self) -> Self:
        for thread in self._task_threads:
            thread.start()
        # Wait for the first health check, so that the first caller sees SERVING. Start anyway if the store is silent.
        self.health.checked.wait(1)
        self._server.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.health.report_shutdown()
        self.middleware.refuse_new_calls()
        self._server.stop_accepting()
        # Wait for the calls in progress, or for the grace period to end. Idle connections are not waited for here.
        grace_end = time.monotonic() + self._options.grace_seconds
        while any(limit.in_progress for limit in self.middleware.limits) and time.monotonic() < grace_end:
            time.sleep(0.02)
        self._server.stopped.wait(min(_FLUSH_SECONDS, max(grace_end - time.monotonic(), 0)))
        self._server.close()
        self._stopped.set()
        self.middleware.threads.shutdown()
        for thread in self._task_threads:
            thread.join()
        self._store.close()

    def _bind(self, credentials: grpc.ServerCredentials | None) -> int:
        if port := self._server.bind(self._options.listen, credentials):
            return port
        self._store.close()
        raise CannotStart(f"cannot listen on {self._options.listen}; check that nothing else does")

    def _add_reflection(self, names: list[str]) -> None:
        """Serves reflection as v1alpha and v1. The library has only v1alpha, but the messages are the same."""
        servicer = reflection.ReflectionServicer(names)
        (method,) = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"].methods
        handler = self.middleware.reflection_handler(method, servicer.ServerReflectionInfo)
        for name in (reflection.SERVICE_NAME, _REFLECTION_V1):
            self._server.add_service(name, {method.name: handler})

    def _repeat(self, task: Callable[[], None]) -> None:
        while True:
            try:
                task()
            except Exception:
                _log.exception("a background task failed")
            if self._stopped.wait(_TASK_PERIOD_SECONDS):
                return

    def _refresh_clusters(self) -> None:
        """Brings each cluster in memory up to date with the store, and expires its overdue reservations."""
        for cluster in self.clusters.in_memory():
            if self._stopped.is_set() or not self.health.store_up:
                return
            try:
                cluster.refresh()
            except StoreError:
                # This cluster's callers get the error. Other clusters may still work, for example on another shard.
                continue
            except Exception:
                _log.exception("could not follow a cluster", extra={"fields": {"cluster": cluster.name}})


def _channel_arguments(options: WorkerOptions) -> list[tuple[str, int]]:
    arguments = [
        ("grpc.so_reuseport", int(options.shares_port)),
        ("grpc.max_receive_message_length", options.max_message_mib << 20),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
        # Keepalive pings free the slots of streams whose clients vanished without closing the connection.
        ("grpc.keepalive_time_ms", 120_000),
    ]
    if options.max_connection_seconds:
        # No grace period is set, so calls and streams in progress stay on the old connection until they end.
        arguments.append(("grpc.max_connection_age_ms", round(1000 * options.max_connection_seconds)))
    return arguments
