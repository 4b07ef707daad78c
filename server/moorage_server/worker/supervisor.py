"""Several worker processes on one port. Each is a fresh interpreter, since gRPC does not survive a fork."""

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
from moorage_server.worker import serve as serving
from moorage_server.worker.logs import LogOptions
from moorage_server.worker.options import CannotStart, WorkerOptions
from moorage_store import BadStoreUrl
from moorage_store.urls import MEMORY, SqliteUrl, parse_url

if TYPE_CHECKING:
    from prometheus_client import Metric

_log = logging.getLogger(__name__)
_STEADY_SECONDS = 10.0
"""A process that dies sooner than this is replaced after a pause, which doubles each time."""
_LONGEST_PAUSE = 10.0
_SECONDS_TO_EXIT = 5.0


@dataclass(frozen=True)
class Orders:
    """Sent over the link, so that no password shows in a command line."""

    worker: WorkerOptions
    logs: LogOptions
    measures: bool
    warns: bool


class _Child:
    def __init__(self, orders: Orders, pause: float = 0.0) -> None:
        self.orders, self.pause = orders, pause
        self.started_at = time.monotonic()
        self.replace_at: float | None = None
        """Set once it has died."""
        self.measured: list[Metric] | None = None
        """None unless it is serving."""
        self.problem = ""
        self.link, theirs = Pipe()
        self.link.send(orders)
        with theirs:
            # -P: a folder named like a library, where the worker was started, must not stand in for it.
            command = [sys.executable, "-P", "-m", "moorage_server.worker.child", str(theirs.fileno())]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])

    def hear(self) -> None:
        try:
            message = self.link.recv()
        except (EOFError, OSError):
            self._bury()
            return
        if isinstance(message, str):
            self.problem = message
        else:
            self.measured = message

    def _bury(self) -> None:
        self.link.close()
        self.wait(_SECONDS_TO_EXIT)
        now, self.measured = time.monotonic(), None
        self.problem = self.problem or f"a worker process ended with code {self.process.returncode}"
        self.pause = 0 if now - self.started_at > _STEADY_SECONDS else min(2 * self.pause or 0.1, _LONGEST_PAUSE)
        self.replace_at = now + self.pause

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        self.process.kill()
        self.process.wait()


class Supervisor:
    def __init__(self, options: WorkerOptions, logs: LogOptions, metrics_address: str, count: int) -> None:
        """Raises CannotStart."""
        _check_shareable(options)
        # Sharing would let these workers join, unnoticed, those of another supervisor.
        listen = addresses.with_port(options.listen, addresses.check_free(options.listen))
        self._options = replace(options, listen=listen, shares_port=True)
        self._orders = [Orders(self._options, logs, bool(metrics_address), warns=not each) for each in range(count)]
        self._metrics_address = metrics_address
        self._children: list[_Child] = []
        self._restarts = 0

    def serve(self) -> None:
        """Until a signal comes. Raises CannotStart."""
        signals = serving.Signals()
        with serving.metrics_at(self._metrics_address, self._collect) as exposed_at:
            try:
                self._children.extend(map(_Child, self._orders))
                if self._await_start(signals):
                    serving.announce(self._options, self._options.listen, exposed_at, len(self._children))
                while not signals.stop:
                    self._replace_the_dead()
                    self._listen()
                _log.info("shutting down")
            finally:
                self._stop_all()
        _log.info("stopped")

    def _await_start(self, signals: serving.Signals) -> bool:
        while not signals.stop and any(child.measured is None for child in self._children):
            if problem := next((child.problem for child in self._children if child.problem), ""):
                raise CannotStart(problem)
            self._listen()
        return not signals.stop

    def _listen(self) -> None:
        living = [child for child in self._children if child.replace_at is None]
        speaking = wait([child.link for child in living], 0.1)
        for child in living:
            if child.link in speaking:
                child.hear()

    def _replace_the_dead(self) -> None:
        for index, child in enumerate(self._children):
            if child.replace_at is not None and child.replace_at <= time.monotonic():
                _log.error("%s; starting another", child.problem, extra={"fields": {"process": index}})
                self._restarts += 1
                try:
                    self._children[index] = _Child(child.orders, child.pause)
                except OSError as error:
                    child.problem, child.replace_at = str(error), time.monotonic() + _LONGEST_PAUSE

    def _stop_all(self) -> None:
        for child in self._children:
            child.process.terminate()
        deadline = time.monotonic() + self._options.grace_seconds + _SECONDS_TO_EXIT
        while time.monotonic() < deadline and any(child.replace_at is None for child in self._children):
            self._listen()
        for child in self._children:
            child.wait(0)

    def _collect(self) -> list[Metric]:
        from moorage_server.worker import metrics

        measured = {index: found for index, child in enumerate(self._children) if (found := child.measured) is not None}
        return metrics.merged(measured) + metrics.of_supervisor(len(measured), self._restarts)


def _check_shareable(options: WorkerOptions) -> None:
    try:
        in_memory = parse_url(options.store) == SqliteUrl(MEMORY)
    except BadStoreUrl as error:
        raise CannotStart(str(error)) from None
    if in_memory:
        raise CannotStart("several workers cannot share a store in memory; give --store a SQLite file or Redis")
    if options.listen.startswith(addresses.UNIX):
        raise CannotStart("several workers cannot share a Unix socket; give --listen as HOST:PORT")
