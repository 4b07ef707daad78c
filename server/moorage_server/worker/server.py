"""The Worker: a gRPC server for Moorage's three services, with health checks and reflection.

All durable state is in the store (Redis or SQLite), so any number of workers can share one. `moorage serve` runs a
Worker as a process, and commands that work without a server run one inside their own process.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from moorage.v1 import cluster_pb2, placement_pb2, planning_pb2
from moorage_server.commit.clusters import Clusters
from moorage_server.rpc.middleware.handlers import Middleware
from moorage_server.rpc.services.cluster import ClusterService
from moorage_server.rpc.services.placement import PlacementService
from moorage_server.rpc.services.planning import PlanningService
from moorage_server.worker import addresses, tls
from moorage_server.worker.health import StoreHealthServicer
from moorage_server.worker.options import CannotStart, WorkerOptions
from moorage_store import StoreError, open_store

__all__ = ["Worker", "WorkerOptions"]

_log = logging.getLogger(__name__)
_TASK_PERIOD_SECONDS = 1.0
_HEALTH_THREADS = 32
_FLUSH_SECONDS = 1.0
"""At shutdown, the time after the last call for its reply to be sent and for idle clients to disconnect."""
_REFLECTION_V1 = "grpc.reflection.v1.ServerReflection"


def services(clusters: Clusters) -> dict[ServiceDescriptor, object]:
    """Returns the servicer of each gRPC service."""
    return {
        cluster_pb2.DESCRIPTOR.services_by_name["ClusterService"]: ClusterService(clusters),
        placement_pb2.DESCRIPTOR.services_by_name["PlacementService"]: PlacementService(clusters),
        planning_pb2.DESCRIPTOR.services_by_name["PlanningService"]: PlanningService(clusters),
    }


class Worker:
    """A context manager that serves from entry, and shuts down gracefully on exit. Creating it raises CannotStart."""

    def __init__(self, options: WorkerOptions) -> None:
        self._options = options
        self.middleware = Middleware(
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
        self._server = grpc.server(ThreadPoolExecutor(_HEALTH_THREADS, "health"), options=_channel_arguments(options))
        served = services(self.clusters)
        for service, servicer in served.items():
            self._server.add_registered_method_handlers(
                service.full_name, self.middleware.handlers_for(service, servicer)
            )
        names = [service.full_name for service in served]
        self.health = StoreHealthServicer(self._store, names)
        health_pb2_grpc.add_HealthServicer_to_server(self.health, self._server)
        self._add_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME])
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
        self.health.enter_graceful_shutdown()
        self.middleware.refuse_new_calls()
        stopped = self._server.stop(self._options.grace_seconds)
        # Wait for the calls in progress, or for the grace period to end. Idle connections are not waited for here.
        while (self.middleware.requests.in_progress or self.middleware.streams.in_progress) and not stopped.wait(0.02):
            pass
        stopped.wait(_FLUSH_SECONDS)
        self._server.stop(None)
        self._stopped.set()
        self.middleware.close()
        for thread in self._task_threads:
            thread.join()
        self._store.close()

    def _bind(self, credentials: grpc.ServerCredentials | None) -> int:
        listen = self._options.listen
        try:
            if credentials is None:
                return self._server.add_insecure_port(listen)
            return self._server.add_secure_port(listen, credentials)
        except RuntimeError:
            self._store.close()
            raise CannotStart(f"cannot listen on {listen}; check that nothing else does") from None

    def _add_reflection(self, names: list[str]) -> None:
        """Serves reflection as v1alpha and v1. The library has only v1alpha, but the messages are the same."""
        servicer = reflection.ReflectionServicer(names)
        (method,) = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"].methods
        handler = self.middleware.reflection_handler(method, servicer.ServerReflectionInfo)
        self._server.add_generic_rpc_handlers(
            [
                grpc.method_handlers_generic_handler(name, {method.name: handler})
                for name in (reflection.SERVICE_NAME, _REFLECTION_V1)
            ]
        )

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
        ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
        # Keepalive pings free the slots of streams whose clients vanished without closing the connection.
        ("grpc.keepalive_time_ms", 120_000),
    ]
    if options.max_connection_seconds:
        # No grace period is set, so calls and streams in progress stay on the old connection until they end.
        arguments.append(("grpc.max_connection_age_ms", round(1000 * options.max_connection_seconds)))
    return arguments
