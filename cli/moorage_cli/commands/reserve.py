"""`moorage allocate` and `moorage reserve`."""

from __future__ import annotations

import re
import sys
from typing import Any

import click

from moorage._arguments import enum_names
from moorage._client import Client
from moorage._manifests import Source
from moorage.v1.decision_pb2 import ChosenDevice, DeviceChoice, Policy
from moorage_cli.connection import with_client, with_client_or_dump
from moorage_cli.options import (
    COUNT,
    DURATION,
    NAME,
    POD,
    POSITION,
    TEXT,
    Parsed,
    combined,
    files_option,
    output_option,
    parse_pod,
)
from moorage_cli.output.decisions import Answer, exit_code, show_answer
from moorage_cli.output.screen import STRONG, Screen, expiry, print_json

_DEVICE_FORM = "POD:CLAIM:REQUEST=DRIVER/POOL/DEVICE"


def _parse_device(text: str) -> DeviceChoice | None:
    """A pool's name may hold slashes."""
    match = re.fullmatch(r"([^:]+):([^:]+):([^:=]+)=([^/]+)/(.+)/([^/]+)", text)
    if not match or not (pod := parse_pod(match[1])):
        return None
    pod.namespace = pod.namespace or "default"
    device = ChosenDevice(request=match[3], driver=match[4], pool=match[5], device=match[6])
    return DeviceChoice(pod=pod, claim=match[2], devices=[device])


def _by_claim(_context: click.Context, _option: click.Parameter, given: tuple[DeviceChoice, ...]) -> list[DeviceChoice]:
    choices: dict[tuple[str, str, str], DeviceChoice] = {}
    for each in given:
        choices.setdefault((each.pod.namespace, each.pod.name, each.claim), DeviceChoice()).MergeFrom(each)
    return list(choices.values())


def _node_names(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> list[str] | None:
    """`--node ""` is a filter that matched nothing, and must not mean every node."""
    return [name.strip() for names in given for name in names.split(",") if name.strip()] if given else None


policy_option = click.option(
    "--policy",
    type=click.Choice(list(enum_names(Policy.DESCRIPTOR))),
    help="How to choose among the places that fit. Default: spread.",
)
nodes_option = click.option(
    "--node",
    "nodes",
    type=TEXT,
    multiple=True,
    callback=_node_names,
    metavar="NAME",
    help="Consider only these nodes. Repeatable, or with commas.",
)
demand_options = combined(
    files_option("-f", "--filename", "manifests", help="Pods or workloads, with their claims", required=True),
    nodes_option,
    policy_option,
    click.option("--gang", is_flag=True, help="All the pods or none. The next three options imply it."),
    click.option("--topology-key", type=TEXT, default="", metavar="LABEL", help="Keep the gang in one value of this."),
    click.option("--min-count", type=COUNT, default=0, metavar="N", help="Place all that fit, if at least N do."),
    click.option("--join", type=TEXT, default="", metavar="ID", help="Place in the domain of this reservation's gang."),
    click.option(
        "--device",
        "devices",
        type=Parsed("choice", _parse_device, _DEVICE_FORM),
        multiple=True,
        callback=_by_claim,
        help=f"Use this device: {_DEVICE_FORM}. Repeatable.",
    ),
    click.option("--allocation-as-json", is_flag=True, help="In -o json, give each allocation as exact JSON text."),
)
"""Gives a command `manifests`, and the keywords that the client takes for a demand."""


@click.command()
@demand_options
@click.option("--candidates", type=COUNT, default=0, metavar="N", help="List each pod's N best nodes, with scores.")
@output_option
@with_client_or_dump
def allocate(client: Client, manifests: list[Source], as_json: bool, **options: Any) -> None:
    """Say where pods would go, and change nothing. Each pod sees the ones before it as placed."""
    answer = client.allocate(manifests, **options)
    _show(answer, as_json)
    sys.exit(exit_code(answer))


@click.command()
@demand_options
@click.option("--ttl", type=DURATION, help="How long the lease lasts. Default: 5m.")
@click.option("--owner", type=TEXT, default="", help="Who asks. Reservations can be listed by it.")
@click.option("--request-id", type=TEXT, default="", metavar="ID", help="Repeating it gives the first answer again.")
@click.option("--if-position", type=POSITION, help="Only if nothing was committed after this position.")
@click.option("--replace", type=NAME, metavar="ID", help="End this reservation in the same commit, and use its room.")
@click.option("--victim", "victims", type=POD, multiple=True, help="Decide as if this pod were gone. Repeatable.")
@output_option
@with_client
def reserve(client: Client, manifests: list[Source], as_json: bool, **options: Any) -> None:
    """Place pods and hold their room under a lease. Confirm it once they are bound, or release it."""
    answer = client.reserve(manifests, **options)
    _show(answer, as_json)
    if answer.reservation_id and not as_json:
        screen = Screen()
        screen.line()
        screen.line("Reserved as ", (answer.reservation_id, STRONG), f" until {expiry(answer.expire_time)}.")
    sys.exit(exit_code(answer))


def _show(answer: Answer, as_json: bool) -> None:
    if as_json:
        print_json(answer)
    else:
        show_answer(Screen(), answer)
