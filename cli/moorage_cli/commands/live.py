"""`moorage sync` and `moorage schedule`, the two long-running commands that connect Moorage to a live cluster.

`sync` runs the mirror, which keeps Moorage's copy of the cluster's objects up to date. `schedule` runs a Kubernetes
scheduler that asks Moorage where each pod goes. Both are implemented in `moorage_kube`.
"""

from __future__ import annotations

import logging
import re
import signal
import threading
from pathlib import Path

import click

from moorage import Client
from moorage_cli.commands.reserve import policy_option
from moorage_cli.connection import kubernetes_options, with_client
from moorage_cli.options import DURATION, ParsedType
from moorage_cli.output.text import escape_unprintable
from moorage_kube.api.client import Kubernetes
from moorage_kube.mirror.mirror import ClusterMirror
from moorage_kube.scheduler.scheduler import Scheduler

_MIN_SILENCE_SECONDS, _MAX_SILENCE_SECONDS = 3, 3600
_SCHEDULER_NAME = ParsedType(
    "name",
    lambda text: text if re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,61}[a-z0-9])?", text) else None,
    "up to 63 lower-case letters, digits, dots and hyphens",
)


@click.command()
@kubernetes_options
@click.option(
    "--silence-limit",
    type=DURATION,
    default="15s",
    show_default=True,
    help="Reserve is refused once the mirror has been silent, or behind, for this long.",
)
@with_client
def sync(client: Client, kubeconfig: Path | None, context: str | None, silence_limit: float) -> None:
    """Mirror a live Kubernetes cluster into Moorage, until SIGTERM or Ctrl-C. It only reads from Kubernetes."""
    if not _MIN_SILENCE_SECONDS <= silence_limit <= _MAX_SILENCE_SECONDS:
        raise click.BadParameter(f"{silence_limit:g}s is out of range; give 3s to 1h", param_hint="--silence-limit")
    kube = Kubernetes(kubeconfig, context)
    ClusterMirror(kube, client, silence_limit, _run_as_service()).run()


@click.command()
@kubernetes_options
@click.option(
    "--scheduler-name",
    type=_SCHEDULER_NAME,
    default="moorage",
    show_default=True,
    help="Schedule the pods that have this spec.schedulerName.",
)
@policy_option
@with_client
def schedule(
    client: Client, kubeconfig: Path | None, context: str | None, scheduler_name: str, policy: str | None
) -> None:
    """Schedule a live cluster's pods, until SIGTERM or Ctrl-C. It needs `moorage sync`. Several copies may run."""
    kube = Kubernetes(kubeconfig, context)
    Scheduler(kube, client, scheduler_name, policy, _run_as_service()).run()


class _EscapingFormatter(logging.Formatter):
    """Escapes control characters, so that an object's name cannot fake a log line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_unprintable(super().formatMessage(record))


def _run_as_service() -> threading.Event:
    """Sends the log to standard error, and returns an event that SIGINT or SIGTERM sets."""
    handler, log = logging.StreamHandler(), logging.getLogger("moorage")
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        # The handler may interrupt code that holds the event's lock, so setting the event there could deadlock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    return stop
