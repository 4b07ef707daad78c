"""Runs several worker processes on one port, for `moorage serve --workers N`, and restarts those that die.

A worker is a Moorage server process. The kernel spreads connections over them. Each is a fresh interpreter that runs
`worker.child`, since gRPC does not survive a fork. The supervisor answers no gRPC calls, but serves the children's
metrics.
"""

from __future__ import annotations

import logging
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Pipe, wait
from typing import TYPE_CHECKING

from moorage_server.worker import addresses
from moorage_server.worker.logs import LogOptions
from moorage_server.worker.options import CannotStart, WorkerOptions
from moorage_server.worker.serve import StopSignals, log_listening, optional_metrics_server
from moorage_store import BadStoreUrl
from moorage_store.urls import MEMORY, SqliteUrl, parse_url

if TYPE_CHECKING:
    from prometheus_client import Metric

_log = logging.getLogger(__name__)
_STABLE_SECONDS = 10.0
"""A process that dies sooner than this after it started is restarted with exponential backoff."""
_INITIAL_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 10.0
_SECONDS_TO_EXIT = 5.0


@dataclass(frozen=True)
class ChildOptions:
    """A child's settings. They are sent over a pipe, so that no password shows in a command line."""

    worker: WorkerOptions
    logs: LogOptions
    sends_metrics: bool
    logs_store_warnings: bool
    """True for one child only, so that each warning about the shared store is logged once."""


class _Child:
    """One worker process, as the supervisor sees it. Creating it starts the process."""

    def __init__(self, options: ChildOptions, backoff: float = 0.0) -> None:
        self.options, self.backoff = options, backoff
        self.started_at = time.monotonic()
        self.restart_at: float | None = None
        """When to start a replacement. None while the process runs."""
        self.metrics: list[Metric] | None = None
        """The metrics that it sent last. None unless it is serving."""
        self.problem = ""
        """Why it could not start, or why it ended."""
        self.pipe, child_end = Pipe()
        self.pipe.send(options)
        with child_end:
            # -P keeps the working directory off sys.path, so that a folder there cannot shadow a library.
            command = [sys.executable, "-P", "-m", "moorage_server.worker.child", str(child_end.fileno())]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[child_end.fileno()])

    def receive(self) -> None:
        """Reads one message: the reason that the child cannot start, or its metrics. A closed pipe means it exited."""
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            self._handle_exit()
            return
        if isinstance(message, str):
            self.problem = message
        else:
            self.metrics = message

    def _handle_exit(self) -> None:
        self.pipe.close()
        self.wait_or_kill(_SECONDS_TO_EXIT)
        now, self.metrics = time.monotonic(), None
        self.problem = self.problem or f"a worker process ended with code {self.process.returncode}"
        if now - self.started_at > _STABLE_SECONDS:
            self.backoff = 0
        else:
            self.backoff = min(max(2 * self.backoff, _INITIAL_BACKOFF_SECONDS), _MAX_BACKOFF_SECONDS)
        self.restart_at = now + self.backoff

    def wait_or_kill(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        self.process.kill()
        self.process.wait()


class Supervisor:
    def __init__(self, options: WorkerOptions, logs: LogOptions, metrics_address: str, count: int) -> None:
        """Raises CannotStart."""
        _check_shareable(options)
        # Check the port first. The children bind it as shared, which succeeds even if other workers are on it.
        listen = addresses.with_port(options.listen, addresses.check_free(options.listen))
        self._options = replace(options, listen=listen, shares_port=True)
        self._child_options = [
            ChildOptions(self._options, logs, sends_metrics=bool(metrics_address), logs_store_warnings=index == 0)
            for index in range(count)
        ]
        self._metrics_address = metrics_address
        self._children: list[_Child] = []
        self._restarts = 0

    def serve(self) -> None:
        """Runs the children until SIGTERM or SIGINT. Raises CannotStart if one of them fails before all are serving."""
        signals = StopSignals()
        with optional_metrics_server(self._metrics_address, self._collect) as metrics_address:
            try:
                self._children.extend(map(_Child, self._child_options))
                if self._await_start(signals):
                    log_listening(self._options, self._options.listen, metrics_address, len(self._children))
                while not signals.stop:
                    self._restart_exited()
                    self._receive_messages()
                _log.info("shutting down")
            finally:
                self._stop_all()
        _log.info("stopped")

    def _await_start(self, signals: StopSignals) -> bool:
        """Waits until every child is serving. Returns False if a signal came first."""
        while not signals.stop and any(child.metrics is None for child in self._children):
            if problem := next((child.problem for child in self._children if child.problem), ""):
                raise CannotStart(problem)
            self._receive_messages()
        return not signals.stop

    def _receive_messages(self) -> None:
        running = [child for child in self._children if child.restart_at is None]
        readable = wait([child.pipe for child in running], 0.1)
        for child in running:
            if child.pipe in readable:
                child.receive()

    def _restart_exited(self) -> None:
        for index, child in enumerate(self._children):
            if child.restart_at is not None and child.restart_at <= time.monotonic():
                _log.error("%s; starting another", child.problem, extra={"fields": {"process": index}})
                self._restarts += 1
                try:
                    self._children[index] = _Child(child.options, child.backoff)
                except OSError as error:
                    child.problem, child.restart_at = str(error), time.monotonic() + _MAX_BACKOFF_SECONDS

    def _stop_all(self) -> None:
        for child in self._children:
            child.process.terminate()
        deadline = time.monotonic() + self._options.grace_seconds + _SECONDS_TO_EXIT
        while time.monotonic() < deadline and any(child.restart_at is None for child in self._children):
            self._receive_messages()
        for child in self._children:
            child.wait_or_kill(0)

    def _collect(self) -> list[Metric]:
        from moorage_server.worker import metrics

        by_process = {}
        for index, child in enumerate(self._children):
            # Read the attribute once: this runs on the HTTP server's thread, and the child may die meanwhile.
            if (latest := child.metrics) is not None:
                by_process[index] = latest
        return metrics.label_by_process(by_process) + metrics.supervisor_metrics(len(by_process), self._restarts)


def _check_shareable(options: WorkerOptions) -> None:
    try:
        in_memory = parse_url(options.store) == SqliteUrl(MEMORY)
    except BadStoreUrl as error:
        raise CannotStart(str(error)) from None
    if in_memory:
        raise CannotStart("several workers cannot share a store in memory; give --store a SQLite file or Redis")
    if options.listen.startswith(addresses.UNIX):
        raise CannotStart("several workers cannot share a Unix socket; give --listen as HOST:PORT")
