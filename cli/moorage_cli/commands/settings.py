"""`moorage configure`, for a cluster's feature gates, fair sharing and mirror settings, and `moorage clusters`.

A mirror (`moorage sync`) copies a live Kubernetes cluster into Moorage. With the mirror setting on, the server
refuses to reserve while that copy is incomplete or stale. It is stale once the mirror has sent no heartbeat, or has
lagged, for longer than the silence limit.
"""

from __future__ import annotations

import re

import click

from moorage import Client, NotFound
from moorage._arguments import duration
from moorage.v1.cluster_pb2 import DescribeResponse, FairSharing, MirrorSettings
from moorage_cli.connection import with_client, with_client_or_dump
from moorage_cli.object_names import KIND
from moorage_cli.options import DURATION, ParsedType, output_option
from moorage_cli.output.decisions import show_unreadable
from moorage_cli.output.screen import BAD, WARNING, Cell, Screen, print_json
from moorage_cli.output.text import format_duration

_DEFAULT_SILENCE_SECONDS = 60
"""The limit that the server applies when none is set."""


def _parse_gates(text: str) -> dict[str, bool] | None:
    gates = {}
    for part in text.split(","):
        match = re.fullmatch(r"(\w+)=(true|false|on|off)", part.strip(), re.IGNORECASE)
        if not match:
            return None
        gates[match[1]] = match[2].lower() in ("true", "on")
    return gates


@click.command()
@click.option(
    "--feature-gate",
    "gates",
    type=ParsedType("name=true|false", _parse_gates, "NAME=true or NAME=false"),
    multiple=True,
    help="Turn a Kubernetes feature gate on or off. Repeatable, or with commas.",
)
@click.option("--mirror/--no-mirror", default=None, help="Refuse Reserve unless a mirror is up to date.")
@click.option("--mirror-kind", "kinds", type=KIND, multiple=True, help="A kind that must have synced. Repeatable.")
@click.option("--silence-limit", type=DURATION, help="How long the mirror may go without a heartbeat.")
@click.option(
    "--kubernetes-version", metavar="1.N", help="Answer as this release does. With '': as the newest kubelet's release."
)
@click.option(
    "--fair-sharing/--no-fair-sharing", default=None, help="Admit and preempt by the queues' weighted shares."
)
@click.option(
    "--preemption-strategy",
    "strategies",
    type=click.Choice(["LessThanOrEqualToFinalShare", "LessThanInitialShare"]),
    multiple=True,
    help="Turn fair sharing on with this strategy. Repeatable. The default is both.",
)
@output_option
@with_client
def configure(
    client: Client,
    gates: tuple[dict[str, bool], ...],
    mirror: bool | None,
    kinds: tuple[str, ...],
    silence_limit: float | None,
    kubernetes_version: str | None,
    fair_sharing: bool | None,
    strategies: tuple[str, ...],
    as_json: bool,
) -> None:
    """Change the settings that are given, and show them all."""
    settings = None
    if mirror is not None or kinds or silence_limit is not None:
        # Configure replaces the mirror settings as a whole, so those that were not given are copied.
        current = _current_mirror_settings(client)
        current_limit = current.silence_limit if current.HasField("silence_limit") else None
        settings = MirrorSettings(
            enabled=current.enabled if mirror is None else mirror,
            kinds=kinds or current.kinds,
            silence_limit=duration("--silence-limit", silence_limit) or current_limit,
            enforce_queues=current.enforce_queues,
        )
    fair = None
    if fair_sharing is not None or strategies:
        fair = FairSharing(enabled=fair_sharing is not False, preemption_strategies=strategies)
    if gates or settings is not None or kubernetes_version is not None or fair is not None:
        feature_gates = {name: on for parsed in gates for name, on in parsed.items()}
        client.configure(
            feature_gates=feature_gates, mirror=settings, kubernetes_version=kubernetes_version, fair_sharing=fair
        )
    described = client.describe()
    if as_json:
        print_json(described)
        return
    screen = Screen()
    switches: list[list[Cell]] = [
        [name, "on" if on else ("off", WARNING)] for name, on in sorted(described.feature_gates.items())
    ]
    screen.table(["FEATURE GATE", "STATE"], switches)
    screen.line()
    rows: list[list[Cell]] = [["Kubernetes", described.kubernetes_version]]
    if described.fair_sharing.enabled:
        rows.append(["Fair sharing", ", ".join(described.fair_sharing.preemption_strategies)])
    screen.table([], [*rows, *_mirror_rows(described)])
    show_unreadable(described)


def _current_mirror_settings(client: Client) -> MirrorSettings:
    try:
        return client.describe().mirror
    except NotFound:
        return MirrorSettings()


def _mirror_rows(described: DescribeResponse) -> list[list[Cell]]:
    mirror = described.mirror
    if not mirror.enabled:
        return [["Mirror", "off"]]
    heard = (
        f"{described.heard_time.ToDatetime():%Y-%m-%d %H:%M:%S} UTC" if described.HasField("heard_time") else "never"
    )
    return [
        ["Mirror", "on"],
        ["Kinds", ", ".join(mirror.kinds) or "all"],
        ["Synced", ", ".join(described.synced_kinds) or "none"],
        ["Silence limit", format_duration(mirror.silence_limit.ToMilliseconds() / 1000 or _DEFAULT_SILENCE_SECONDS)],
        ["Queues", "enforced" if mirror.enforce_queues else "not enforced"],
        ["Last heard", heard],
        ["Lag", format_duration(described.lag.ToMilliseconds() / 1000)],
        ["Reserve", (f"refused: {described.not_ready}", BAD) if described.not_ready else "served"],
    ]


@click.command()
@output_option
@with_client_or_dump
def clusters(client: Client, as_json: bool) -> None:
    """List the clusters that you may read."""
    answer = client.list_clusters()
    if as_json:
        print_json(answer)
    else:
        Screen().table([], [[name] for name in answer.clusters])
