"""Runs one Worker, Moorage's gRPC server, as the whole of a process, until SIGTERM or SIGINT.

`moorage serve` calls `serve_alone`. With `--workers N`, the supervisor and its children use the other functions.
Modules that load gRPC or NumPy are imported late, after `new_worker` has set their environment variables.
"""

from __future__ import annotations

import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING

from moorage_server.model.memory import no_garbage_collection
from moorage_server.worker import addresses
from moorage_server.worker.garbage_collection import GarbageCollector
from moorage_server.worker.options import WorkerOptions
from moorage_store import StoreError, redact

if TYPE_CHECKING:
    from prometheus_client import Metric

    from moorage_server.worker.server import Worker

_log = logging.getLogger(__name__)
_SIGNAL_POLL_SECONDS = 0.1
_POLLS_PER_ROUND = 5
_ROUNDS_PER_GC_CHECK = 10


class StopSignals:
    """Sets `stop` when SIGTERM or SIGINT arrives.

    It is a flag to poll and not an Event, because a signal handler that takes a lock can deadlock with the code that it
    interrupted.
    """

    def __init__(self) -> None:
        self.stop = False
        signal.signal(signal.SIGTERM, self._handle)
        signal.signal(signal.SIGINT, self._handle)

    def _handle(self, number: int, _: object) -> None:
        self.stop = True
        if number == signal.SIGINT:
            # A second Ctrl-C does not wait for calls to drain.
            signal.signal(signal.SIGINT, signal.SIG_DFL)


def serve_alone(options: WorkerOptions, metrics_listen: str) -> None:
    """Serves in this process, without a supervisor, until a signal arrives. Raises CannotStart."""
    signals, worker = StopSignals(), new_worker(options)

    def collect() -> list[Metric]:
        from moorage_server.worker import metrics

        return metrics.label_by_process({0: metrics.collect(worker)})

    with optional_metrics_server(metrics_listen, collect) as metrics_address, worker:
        log_listening(options, worker.address, metrics_address, processes=1)
        run_until_stopped(worker, signals, logs_store_warnings=True)
        _log.info("shutting down")
    _log.info("stopped")


def new_worker(options: WorkerOptions) -> Worker:
    """Tunes the process for serving, then creates its Worker. Raises CannotStart."""
    # NumPy would start a thread for each core, though nothing here multiplies matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A worker never forks, and gRPC's fork support costs a few percent of each call.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    # A short call gives up the GIL several times. Each time, it may wait this long for a slow search to yield the GIL.
    sys.setswitchinterval(0.001)
    with no_garbage_collection():
        from moorage_server.worker.server import Worker

        return Worker(options)


def run_until_stopped(
    worker: Worker, signals: StopSignals, logs_store_warnings: bool, report: Callable[[], None] = lambda: None
) -> None:
    """The main thread's loop while other threads serve. It calls `report` twice a second, until a signal arrives."""
    collector, warned = GarbageCollector(), False
    for round_number in count():
        report()
        if not worker.health.store_up:
            # Warn again after an outage, since another Redis server may have taken over.
            warned = False
        elif logs_store_warnings and not warned:
            warned = _log_store_warnings(worker)
        if round_number % _ROUNDS_PER_GC_CHECK == 0:
            clusters = worker.clusters.in_memory()
            collector.collect_if_due(sum(len(cluster.queue.replica.state.records) for cluster in clusters))
        for _ in range(_POLLS_PER_ROUND):
            if signals.stop:
                return
            time.sleep(_SIGNAL_POLL_SECONDS)


@contextmanager
def optional_metrics_server(address: str, collect: Callable[[], list[Metric]]) -> Iterator[str | None]:
    """Serves /metrics and yields the bound address. If `address` is empty, it only yields None."""
    if not address:
        yield None
        return
    from moorage_server.worker import metrics

    with metrics.metrics_server(address, collect) as metrics_address:
        yield metrics_address


def log_listening(options: WorkerOptions, address: str, metrics_address: str | None, processes: int) -> None:
    """Logs the start-up line, and warns if other machines can connect without TLS or without credentials."""
    fields = {"address": address, "store": redact(options.store), "metrics": metrics_address, "processes": processes}
    _log.info("listening", extra={"fields": fields})
    if addresses.is_local(address):
        return
    if not options.tls_cert:
        _log.warning("listening beyond loopback without TLS, so calls and tokens can be read; see --tls-cert")
    if not (options.access_file or options.tls_client_ca):
        _log.warning("listening beyond loopback without tokens, so anyone may change any cluster; see --access-file")


def _log_store_warnings(worker: Worker) -> bool:
    """Logs the store's unsafe settings, such as a Redis that does not persist. False if the store did not answer."""
    try:
        warnings = worker.clusters.store.warnings()
    except StoreError:
        return False
    for warning in warnings:
        _log.warning("%s", warning)
    return True
