"""`moorage sync` and `moorage schedule`, the two long-running commands that connect Moorage to a live cluster.

`sync` runs the mirror, which keeps Moorage's copy of the cluster's objects up to date. `schedule` runs a Kubernetes
scheduler that asks Moorage where each pod goes. Both are implemented in `moorage_kube`.
"""

from __future__ import annotations

import asyncio
import logging
import re
import signal
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from moorage import AsyncClient
from moorage_cli.commands.reserve import policy_option
from moorage_cli.connection import kubernetes_options, require_kubernetes_extra, with_async_client
from moorage_cli.options import DURATION, LISTEN_ADDRESS, ParsedType
from moorage_cli.output.text import escape_unprintable

_MIN_SILENCE_SECONDS, _MAX_SILENCE_SECONDS = 3, 3600
_MAX_HOLD_SECONDS = 7 * 24 * 3600
SCHEDULER_NAME = ParsedType(
    "name",
    lambda text: text if re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,61}[a-z0-9])?", text) else None,
    "up to 63 lower-case letters, digits, dots and hyphens",
)

metrics_option = click.option(
    "--metrics-listen",
    type=LISTEN_ADDRESS,
    metavar="HOST:PORT",
    help="Serve /metrics for Prometheus, /livez and /readyz here.",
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
@click.option("--enforce-queues", is_flag=True, help="Enforce the quota and the order of Kueue's queues.")
@metrics_option
@with_async_client
async def sync(
    client: AsyncClient,
    kubeconfig: Path | None,
    context: str | None,
    silence_limit: float,
    enforce_queues: bool,
    metrics_listen: tuple[str, int] | None,
) -> None:
    """Mirror a live Kubernetes cluster into Moorage, until SIGTERM or Ctrl-C. It only reads from Kubernetes."""
    if not _MIN_SILENCE_SECONDS <= silence_limit <= _MAX_SILENCE_SECONDS:
        raise click.BadParameter(f"{silence_limit:g}s is out of range; give 3s to 1h", param_hint="--silence-limit")
    require_kubernetes_extra()
    from moorage_kube.api.client import Kubernetes
    from moorage_kube.mirror.mirror import ClusterMirror

    async with Kubernetes(kubeconfig, context) as kube:
        mirror = ClusterMirror(kube, client, silence_limit, enforce_queues)
        await run_as_service(mirror.run, lambda: mirror.problem, metrics_listen)


@click.command()
@kubernetes_options
@click.option(
    "--scheduler-name",
    type=SCHEDULER_NAME,
    default="moorage",
    show_default=True,
    help="Schedule the pods that have this spec.schedulerName.",
)
@policy_option
@click.option(
    "--preempt",
    is_flag=True,
    help="Evict pods for those of higher priority or as their queues allow, and gangs that stay half bound.",
)
@click.option(
    "--gang-start-timeout",
    type=DURATION,
    default="2m",
    show_default=True,
    help="With --preempt: evict a gang that is still below its minimum this long after part of it was bound.",
)
@click.option(
    "--max-hold",
    type=DURATION,
    default="4h",
    show_default=True,
    help="Hold room for the first workload of a queue for at most this long.",
)
@metrics_option
@with_async_client
async def schedule(
    client: AsyncClient,
    kubeconfig: Path | None,
    context: str | None,
    scheduler_name: str,
    policy: str | None,
    preempt: bool,
    gang_start_timeout: float,
    max_hold: float,
    metrics_listen: tuple[str, int] | None,
) -> None:
    """Schedule a live cluster's pods, until SIGTERM or Ctrl-C. It needs `moorage sync`. Several copies may run."""
    source = click.get_current_context().get_parameter_source("gang_start_timeout")
    if source != ParameterSource.DEFAULT and not preempt:
        raise click.UsageError("--gang-start-timeout evicts pods, so it needs --preempt")
    if not 1 <= max_hold <= _MAX_HOLD_SECONDS:
        raise click.BadParameter(f"{max_hold:g}s is out of range; give 1s to 168h", param_hint="--max-hold")
    require_kubernetes_extra()
    from moorage_kube.api.client import Kubernetes
    from moorage_kube.scheduler.attempts import SchedulerOptions
    from moorage_kube.scheduler.scheduler import Scheduler

    options = SchedulerOptions(scheduler_name, policy, preempt, gang_start_timeout, max_hold)
    async with Kubernetes(kubeconfig, context) as kube:
        scheduler = Scheduler(kube, client, options)
        await run_as_service(scheduler.run, lambda: scheduler.problem, metrics_listen)


class _EscapingFormatter(logging.Formatter):
    """Escapes control characters, so that an object's name cannot fake a log line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_unprintable(super().formatMessage(record))


async def run_as_service(
    run: Callable[[], Coroutine[Any, Any, None]], problem: Callable[[], str], metrics_listen: tuple[str, int] | None
) -> None:
    """Logs to standard error, serves health and metrics, and runs until SIGINT or SIGTERM cancels it."""
    from moorage_kube.monitoring import serve_monitoring

    handler, log = logging.StreamHandler(), logging.getLogger("moorage")
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    async with AsyncExitStack() as stack:
        if metrics_listen:
            await stack.enter_async_context(serve_monitoring(metrics_listen, problem))
        task = asyncio.create_task(run())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task
