"""`moorage serve`, which runs the gRPC server.

One server process is called a worker, and keeps its state in a store: Redis or SQLite. This module only turns flags
and environment variables into the options of `moorage_server.worker`.
"""

from __future__ import annotations

import os
import re
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from moorage_cli.exits import Exit
from moorage_cli.options import DURATION, Decorator
from moorage_cli.output.text import escape_unprintable
from moorage_server.worker.options import CannotStart, WorkerOptions, read_file
from moorage_store import StoreOptions, redact

_WORKER_DEFAULTS, _STORE_DEFAULTS = WorkerOptions(), StoreOptions()
_FILE = click.Path(dir_okay=False, path_type=Path)
_COUNT = click.IntRange(1, 10_000)
_MAX_DURATION_SECONDS = 24 * 24 * 3600
"""24 days, because gRPC stores durations as milliseconds in 31 bits."""


class _ServeError(click.ClickException):
    """A start-up error. It prints as one line, without click's usage text, and with passwords removed from URLs."""

    exit_code = Exit.BAD_INPUT

    def __init__(self, message: str) -> None:
        super().__init__(escape_unprintable(re.sub(r"[\w+]+://\S+", lambda url: redact(url[0]), message)))


class _ServeCommand(click.Command):
    """Reports a usage error as a `_ServeError`, since click's message may quote a store URL with its password."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            raise _ServeError(error.format_message()) from None


def _option(flag: str, *name: str, **settings: Any) -> Decorator:
    """An option that can also be set in the environment: --tls-cert as $MOORAGE_TLS_CERT."""
    variable = "MOORAGE_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *name, envvar=variable, show_envvar=True, show_default=True, **settings)


def _duration_option(flag: str, name: str, default: float, text: str, *, allow_zero: bool = False) -> Decorator:
    def check(_context: click.Context, _option: click.Parameter, seconds: float) -> float:
        if not (0.001 <= seconds <= _MAX_DURATION_SECONDS or (allow_zero and not seconds)):
            allowed = "0, or 1ms to 576h" if allow_zero else "1ms to 576h"
            raise click.BadParameter(f"{seconds:g}s is out of range; give {allowed}")
        return seconds

    return _option(flag, name, type=DURATION, default=f"{default:g}s", callback=check, help=text)


@click.command(cls=_ServeCommand)
@_option("--store", default=_WORKER_DEFAULTS.store, metavar="URL", help="sqlite:///FILE, redis://HOST:PORT or memory.")
@_option("--listen", default=_WORKER_DEFAULTS.listen, metavar="ADDRESS", help="HOST:PORT or unix:/path.")
@_option("--workers", type=click.IntRange(1, 256), default=1, help="How many processes share the port.")
@_option("--tls-cert", type=_FILE, help="Serve TLS with this certificate chain.")
@_option("--tls-key", type=_FILE, help="The key of that certificate.")
@_option("--tls-client-ca", type=_FILE, help="Require a client certificate from one of these authorities.")
@_option("--access-file", type=_FILE, help="The callers and their roles. Without it, anyone may do anything.")
@_duration_option(
    "--search-time", "search_seconds", _WORKER_DEFAULTS.search_seconds, "How long the search for one pod may run."
)
@_option(
    "--max-message-mib",
    type=click.IntRange(1, 2047),
    default=_WORKER_DEFAULTS.max_message_mib,
    help="The largest request.",
)
@_option(
    "--max-requests", type=_COUNT, default=_WORKER_DEFAULTS.max_requests, help="Requests at once, in each process."
)
@_option(
    "--max-streams", type=_COUNT, default=_WORKER_DEFAULTS.max_streams, help="Watch and Sync streams, in each process."
)
@_duration_option(
    "--max-connection-age",
    "max_connection_seconds",
    _WORKER_DEFAULTS.max_connection_seconds,
    "Ask clients to reconnect after this long, so that new workers get calls. 0: never.",
    allow_zero=True,
)
@_duration_option(
    "--grace-period",
    "grace_seconds",
    _WORKER_DEFAULTS.grace_seconds,
    "How long calls may drain at shutdown.",
    allow_zero=True,
)
@_option("--metrics-listen", default="", metavar="HOST:PORT", help="Serve Prometheus metrics here.")
@_option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"]),
    default="info",
    help="At debug, every call is logged.",
)
@_option("--log-format", type=click.Choice(["json", "text"]), help="Unset: text on a terminal, and JSON elsewhere.")
@_option("--store-password-file", type=_FILE, help="A file with Redis's password. Without it: $MOORAGE_STORE_PASSWORD.")
@_option(
    "--sentinel-password-file",
    type=_FILE,
    help="A file with the Sentinels' password. Without it: $MOORAGE_SENTINEL_PASSWORD.",
)
@_option(
    "--store-wait-replicas",
    "wait_replicas",
    type=click.IntRange(0, 1000),
    default=_STORE_DEFAULTS.wait_replicas,
    help="Answer a commit only once this many Redis replicas have it.",
)
@_option("--store-wait-fsync", "wait_fsync", is_flag=True, help="Answer a commit only once it is on Redis's disks.")
@_duration_option(
    "--store-wait-timeout", "wait_timeout", _STORE_DEFAULTS.wait_timeout, "How long to wait for replicas or disks."
)
@_duration_option(
    "--store-connect-timeout",
    "connect_timeout",
    _STORE_DEFAULTS.connect_timeout,
    "The timeout for connecting to Redis.",
)
@_duration_option(
    "--store-timeout",
    "socket_timeout",
    _STORE_DEFAULTS.socket_timeout,
    "The timeout for a Redis reply or a SQLite lock.",
)
@_duration_option(
    "--store-retry-time",
    "retry_seconds",
    _STORE_DEFAULTS.retry_seconds,
    "How long to retry while the store is down.",
    allow_zero=True,
)
@_duration_option(
    "--store-history-age", "log_seconds", _STORE_DEFAULTS.log_seconds, "How long the store's commit log keeps a commit."
)
@_option(
    "--store-history-mib",
    type=click.IntRange(1, 2**20),
    default=_STORE_DEFAULTS.log_bytes >> 20,
    help="How much of the commit log each cluster keeps.",
)
def serve(workers: int, metrics_listen: str, log_level: str, log_format: str | None, **values: Any) -> None:
    """Run a worker (a server process) until SIGTERM or Ctrl-C.

    A worker keeps all its state in the store, so any number of them may share one.
    """
    from moorage_server.worker import logs
    from moorage_server.worker import serve as serving

    log_options = logs.LogOptions(log_level, log_format or ("text" if sys.stderr.isatty() else "json"))
    logs.configure(log_options)
    # gRPC's own log lines, such as one for each failed TLS handshake, would not follow --log-format.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        options = _worker_options(**values)
        if workers == 1:
            serving.serve_alone(options, metrics_listen)
        else:
            from moorage_server.worker.supervisor import Supervisor

            Supervisor(options, log_options, metrics_listen, workers).serve()
    except CannotStart as error:
        raise _ServeError(str(error)) from None


def _worker_options(
    store_password_file: Path | None, sentinel_password_file: Path | None, store_history_mib: int, **values: Any
) -> WorkerOptions:
    """Sorts the options' values into the fields of WorkerOptions and StoreOptions that have the same names."""
    store_options = StoreOptions(
        password=_read_password(store_password_file, "MOORAGE_STORE_PASSWORD"),
        sentinel_password=_read_password(sentinel_password_file, "MOORAGE_SENTINEL_PASSWORD"),
        log_bytes=store_history_mib << 20,
        **{field.name: values.pop(field.name) for field in fields(StoreOptions) if field.name in values},
    )
    return WorkerOptions(store_options=store_options, **values)


def _read_password(file: Path | None, variable: str) -> str | None:
    """A password from a file or the environment. No flag takes one, since any local user can read a command line."""
    if file is None:
        return os.environ.get(variable) or None
    if password := read_file(file, "the password file").decode("utf-8-sig", errors="replace").rstrip("\r\n"):
        return password
    raise CannotStart(f"the password file {str(file)!r} is empty")
