"""`moorage serve`."""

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
from moorage_cli.output.text import safe
from moorage_server.worker.options import CannotStart, WorkerOptions, read_file
from moorage_store import StoreOptions, redact

_WORKER, _STORE = WorkerOptions(), StoreOptions()
_FILE = click.Path(dir_okay=False, path_type=Path)
_COUNT = click.IntRange(1, 10_000)
_LONGEST_DURATION = 24 * 24 * 3600
"""gRPC counts milliseconds in 31 bits."""


class _Refusal(click.ClickException):
    """One line, with no usage around it and no password in it."""

    exit_code = Exit.BAD_INPUT

    def __init__(self, message: str) -> None:
        super().__init__(safe(re.sub(r"[\w+]+://\S+", lambda url: redact(url[0]), message)))


class _Serve(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            raise _Refusal(error.format_message()) from None


def _option(flag: str, *name: str, **settings: Any) -> Decorator:
    variable = "MOORAGE_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *name, envvar=variable, show_envvar=True, show_default=True, **settings)


def _duration(flag: str, name: str, default: float, text: str, *, zero: bool = False) -> Decorator:
    def check(_context: click.Context, _option: click.Parameter, seconds: float) -> float:
        if not (0.001 <= seconds <= _LONGEST_DURATION or (zero and not seconds)):
            raise click.BadParameter(f"{seconds:g}s is out of range; give {'0, or ' * zero}1ms to 576h")
        return seconds

    return _option(flag, name, type=DURATION, default=f"{default:g}s", callback=check, help=text)


@click.command(cls=_Serve)
@_option("--store", default=_WORKER.store, metavar="URL", help="sqlite:///FILE, redis://HOST:PORT or memory.")
@_option("--listen", default=_WORKER.listen, metavar="ADDRESS", help="HOST:PORT or unix:/path.")
@_option("--workers", type=click.IntRange(1, 256), default=1, help="How many processes share the port.")
@_option("--tls-cert", type=_FILE, help="Serve TLS with this certificate chain.")
@_option("--tls-key", type=_FILE, help="Its key.")
@_option("--tls-client-ca", type=_FILE, help="Demand a client certificate from one of these authorities.")
@_option("--access-file", type=_FILE, help="The callers and their roles. Without it, anyone may do anything.")
@_duration("--search-time", "search_seconds", _WORKER.search_seconds, "How long the search for one pod may run.")
@_option(
    "--max-message-mib", type=click.IntRange(1, 2047), default=_WORKER.max_message_mib, help="The largest request."
)
@_option("--max-requests", type=_COUNT, default=_WORKER.max_requests, help="Requests at once, in each process.")
@_option("--max-streams", type=_COUNT, default=_WORKER.max_streams, help="Watch and Sync streams, in each process.")
@_duration(
    "--max-connection-age",
    "max_connection_seconds",
    _WORKER.max_connection_seconds,
    "Ask clients to reconnect after this long, so that new workers get calls. 0: never.",
    zero=True,
)
@_duration("--grace-period", "grace_seconds", _WORKER.grace_seconds, "How long calls may drain at shutdown.", zero=True)
@_option("--metrics-listen", default="", metavar="HOST:PORT", help="Serve Prometheus metrics here.")
@_option(
    "--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info", help="Debug logs calls."
)
@_option("--log-format", type=click.Choice(["json", "text"]), help="Unset: text on a terminal, and JSON elsewhere.")
@_option("--store-password-file", type=_FILE, help="Holds Redis's password. Without it: $MOORAGE_STORE_PASSWORD.")
@_option("--sentinel-password-file", type=_FILE, help="The Sentinels'. Without it: $MOORAGE_SENTINEL_PASSWORD.")
@_option(
    "--store-wait-replicas",
    "wait_replicas",
    type=click.IntRange(0, 1000),
    default=_STORE.wait_replicas,
    help="Answer a commit only once this many Redis replicas have it.",
)
@_option("--store-wait-fsync", "wait_fsync", is_flag=True, help="Answer a commit only once it is on Redis's disks.")
@_duration("--store-wait-timeout", "wait_timeout", _STORE.wait_timeout, "How long to wait for either.")
@_duration("--store-connect-timeout", "connect_timeout", _STORE.connect_timeout, "For each attempt to reach Redis.")
@_duration("--store-timeout", "socket_timeout", _STORE.socket_timeout, "For a reply from Redis, or a SQLite lock.")
@_duration("--store-retry-time", "retry_seconds", _STORE.retry_seconds, "How long into an outage to retry.", zero=True)
@_duration("--store-history-age", "log_seconds", _STORE.log_seconds, "How long the log keeps a commit.")
@_option(
    "--store-history-mib",
    type=click.IntRange(1, 2**20),
    default=_STORE.log_bytes >> 20,
    help="How much of the log each cluster keeps.",
)
def serve(workers: int, metrics_listen: str, log_level: str, log_format: str | None, **given: Any) -> None:
    """Run a worker until SIGTERM or Ctrl-C.

    A worker owns no state, so any number may share one store.
    """
    from moorage_server.worker import logs
    from moorage_server.worker import serve as serving

    log_options = logs.LogOptions(log_level, log_format or ("text" if sys.stderr.isatty() else "json"))
    logs.configure(log_options)
    # gRPC's own notes, such as one for each failed handshake, are not in the log's format.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        options = _worker_options(**given)
        if workers == 1:
            serving.serve_alone(options, metrics_listen)
        else:
            from moorage_server.worker.supervisor import Supervisor

            Supervisor(options, log_options, metrics_listen, workers).serve()
    except CannotStart as error:
        raise _Refusal(str(error)) from None


def _worker_options(
    store_password_file: Path | None, sentinel_password_file: Path | None, store_history_mib: int, **given: Any
) -> WorkerOptions:
    store_options = StoreOptions(
        password=_password(store_password_file, "MOORAGE_STORE_PASSWORD"),
        sentinel_password=_password(sentinel_password_file, "MOORAGE_SENTINEL_PASSWORD"),
        log_bytes=store_history_mib << 20,
        **{each.name: given.pop(each.name) for each in fields(StoreOptions) if each.name in given},
    )
    return WorkerOptions(store_options=store_options, **given)


def _password(file: Path | None, variable: str) -> str | None:
    """No flag takes one, since every user of a machine can read a command line."""
    if file is None:
        return os.environ.get(variable) or None
    if password := read_file(file, "the password file").decode("utf-8-sig", errors="replace").rstrip("\r\n"):
        return password
    raise CannotStart(f"the password file {str(file)!r} is empty")
