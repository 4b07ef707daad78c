"""A process that exists to be one worker."""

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

from moorage_server.worker import addresses
from moorage_server.worker.garbage_collection import Sweeper
from moorage_server.worker.options import WorkerOptions
from moorage_store import StoreError, redact

if TYPE_CHECKING:
    from prometheus_client import Metric

    from moorage_server.worker.server import Worker

_log = logging.getLogger(__name__)
_TICK_SECONDS = 0.1
_TICKS_A_ROUND = 5
_ROUNDS_A_SWEEP = 10


class Signals:
    """Notes SIGTERM and SIGINT. A handler may take no lock, since it can interrupt the lock's holder."""

    def __init__(self) -> None:
        self.stop = False
        signal.signal(signal.SIGTERM, self._note)
        signal.signal(signal.SIGINT, self._note)

    def _note(self, number: int, _: object) -> None:
        self.stop = True
        if number == signal.SIGINT:
            # A second Ctrl-C does not wait for calls to drain.
            signal.signal(signal.SIGINT, signal.SIG_DFL)


def serve_alone(options: WorkerOptions, metrics_address: str) -> None:
    """Until a signal comes. Raises CannotStart."""
    signals, worker = Signals(), new_worker(options)

    def collect() -> list[Metric]:
        from moorage_server.worker import metrics

        return metrics.merged({0: metrics.measure(worker)})

    with metrics_at(metrics_address, collect) as exposed_at, worker:
        announce(options, worker.address, exposed_at, processes=1)
        attend(worker, signals, warns=True)
        _log.info("shutting down")
    _log.info("stopped")


def new_worker(options: WorkerOptions) -> Worker:
    # NumPy would start a thread for each core, though nothing here multiplies matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A worker never forks, and gRPC's readiness for that costs a few percent of each call.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    # A quick call changes threads a dozen times, and each time waits this long for a slow search to let go.
    sys.setswitchinterval(0.001)
    from moorage_server.worker.server import Worker

    return Worker(options)


def attend(worker: Worker, signals: Signals, warns: bool, report: Callable[[], None] = lambda: None) -> None:
    """The main thread's work while the worker serves."""
    sweeper, warned = Sweeper(), False
    for rounds in count():
        report()
        # Again after an outage, since another server may have taken over.
        warned = warns and worker.health.store_up and (warned or _warn_about_store(worker))
        if rounds % _ROUNDS_A_SWEEP == 0:
            sweeper.sweep_if_due(sum(len(each.quick.replica.state.records) for each in worker.clusters.in_memory()))
        for _ in range(_TICKS_A_ROUND):
            if signals.stop:
                return
            time.sleep(_TICK_SECONDS)


@contextmanager
def metrics_at(address: str, collect: Callable[[], list[Metric]]) -> Iterator[str | None]:
    if not address:
        yield None
        return
    from moorage_server.worker import metrics

    with metrics.exposed(address, collect) as exposed_at:
        yield exposed_at


def announce(options: WorkerOptions, address: str, metrics_address: str | None, processes: int) -> None:
    fields = {"address": address, "store": redact(options.store), "metrics": metrics_address, "processes": processes}
    _log.info("listening", extra={"fields": fields})
    if addresses.is_local(address):
        return
    if not options.tls_cert:
        _log.warning("listening beyond loopback without TLS, so calls and tokens can be read; see --tls-cert")
    if not (options.access_file or options.tls_client_ca):
        _log.warning("listening beyond loopback without tokens, so anyone may change any cluster; see --access-file")


def _warn_about_store(worker: Worker) -> bool:
    try:
        warnings = worker.clusters.store.warnings()
    except StoreError:
        return False
    for warning in warnings:
        _log.warning("%s", warning)
    return True
