"""One worker: a gRPC server over a store."""

from __future__ import annotations

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from moorage.v1 import cluster_pb2, placement_pb2, planning_pb2
from moorage_server.placement.clusters import Clusters
from moorage_server.placement.timing import SEARCH_SECONDS
from moorage_server.rpc.calls import handlers_for
from moorage_server.rpc.cluster_service import ClusterService
from moorage_server.rpc.placement_service import PlacementService
from moorage_server.rpc.planning_service import PlanningService
from moorage_store import StoreError, StoreOptions, open_store

_log = logging.getLogger(__name__)
_TIDY_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    store: str = "sqlite:///moorage.db"
    listen: str = "127.0.0.1:50051"
    store_options: StoreOptions = field(default_factory=StoreOptions)
    search_seconds: float = SEARCH_SECONDS


class Worker:
    def __init__(self, options: WorkerOptions) -> None:
        self._store = open_store(options.store, options=options.store_options)
        self.clusters = Clusters(self._store)
        self._stopping = threading.Event()
        self._server = grpc.server(
            ThreadPoolExecutor(64),
            options=[
                ("grpc.so_reuseport", 0),
                ("grpc.max_receive_message_length", 65 << 20),
                ("grpc.keepalive_permit_without_calls", 1),
                ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
            ],
        )
        services = {
            cluster_pb2.DESCRIPTOR.services_by_name["ClusterService"]: ClusterService(self.clusters),
            placement_pb2.DESCRIPTOR.services_by_name["PlacementService"]: PlacementService(self.clusters),
            planning_pb2.DESCRIPTOR.services_by_name["PlanningService"]: PlanningService(self.clusters),
        }
        for service, servicer in services.items():
            handlers = handlers_for(service, servicer, options.search_seconds)
            self._server.add_registered_method_handlers(service.full_name, handlers)
        self._names = [service.full_name for service in services]
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        port = self._server.add_insecure_port(options.listen)
        host = options.listen.rpartition(":")[0]
        self.address = options.listen if options.listen.startswith("unix:") else f"{host}:{port}"
        self._tidier = threading.Thread(target=self._tidy, daemon=True)

    def __enter__(self) -> Self:
        self._report_health()
        self._server.start()
        self._tidier.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._health.enter_graceful_shutdown()
        self._server.stop(1).wait()
        self._tidier.join()
        self._store.close()

    def _report_health(self) -> None:
        status = health_pb2.HealthCheckResponse.SERVING
        try:
            self._store.ping()
        except StoreError:
            status = health_pb2.HealthCheckResponse.NOT_SERVING
        for name in ("", *self._names):
            self._health.set(name, status)

    def _tidy(self) -> None:
        while not self._stopping.wait(_TIDY_SECONDS):
            self._report_health()
            for cluster in self.clusters.in_memory():
                try:
                    cluster.tidy()
                except StoreError:
                    break
                except Exception:
                    _log.exception("could not follow a cluster")
