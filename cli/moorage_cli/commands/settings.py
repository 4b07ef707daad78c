"""`moorage configure` and `moorage clusters`."""

from __future__ import annotations

import re

import click

from moorage._arguments import duration
from moorage._client import Client
from moorage._errors import NotFound
from moorage.v1.cluster_pb2 import DescribeResponse, MirrorSettings
from moorage_cli.connection import with_client, with_client_or_dump
from moorage_cli.object_names import KIND
from moorage_cli.options import DURATION, Parsed, output_option
from moorage_cli.output.screen import BAD, DOUBTFUL, Cell, Screen, print_json
from moorage_cli.output.text import span


def _parse_gates(text: str) -> dict[str, bool] | None:
    matches = [re.fullmatch(r"(\w+)=(true|false|on|off)", each.strip(), re.IGNORECASE) for each in text.split(",")]
    return {each[1]: each[2].lower() in ("true", "on") for each in matches if each} if all(matches) else None


@click.command()
@click.option(
    "--feature-gate",
    "gates",
    type=Parsed("name=true|false", _parse_gates, "NAME=true or NAME=false"),
    multiple=True,
    help="Switch a gate, by Kubernetes' name for it. Repeatable, or with commas.",
)
@click.option("--mirror/--no-mirror", default=None, help="Refuse Reserve until a mirror has synced, or is silent.")
@click.option("--mirror-kind", "kinds", type=KIND, multiple=True, help="A kind that must have synced. Repeatable.")
@click.option("--silence-limit", type=DURATION, help="How long the mirror may be silent.")
@output_option
@with_client
def configure(
    client: Client,
    gates: tuple[dict[str, bool], ...],
    mirror: bool | None,
    kinds: tuple[str, ...],
    silence_limit: float | None,
    as_json: bool,
) -> None:
    """Change the settings that are given, and show them all."""
    settings = None
    if mirror is not None or kinds or silence_limit is not None:
        now = _mirror_settings(client)
        settings = MirrorSettings(
            enabled=now.enabled if mirror is None else mirror,
            kinds=kinds or now.kinds,
            silence_limit=duration("--silence-limit", silence_limit)
            or (now.silence_limit if now.HasField("silence_limit") else None),
        )
    if gates or settings is not None:
        client.configure(feature_gates={name: on for each in gates for name, on in each.items()}, mirror=settings)
    described = client.describe()
    if as_json:
        print_json(described)
        return
    screen = Screen()
    switches: list[list[Cell]] = [
        [name, "on" if on else ("off", DOUBTFUL)] for name, on in sorted(described.feature_gates.items())
    ]
    screen.table(["FEATURE GATE", "STATE"], switches)
    screen.line()
    screen.table([], _mirror_rows(described))


def _mirror_settings(client: Client) -> MirrorSettings:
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
        ["Silence limit", span(mirror.silence_limit.ToMilliseconds() / 1000 or 60)],
        ["Last heard", heard],
        ["Lag", span(described.lag.ToMilliseconds() / 1000)],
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
