"""`moorage allocate` (a dry run) and `moorage reserve`, and the options for placing pods that other commands share.

A demand is the API's name for the pods to place together with those options. A reservation keeps nodes and devices for
pods until its lease (a time limit) expires. A position identifies one commit, an atomic change to the stored cluster.
"""

from __future__ import annotations

import re
import sys
from typing import Any

import click

from moorage import Client
from moorage._arguments import enum_names
from moorage._manifests import ManifestText
from moorage.v1.decision_pb2 import ChosenDevice, DeviceChoice, Policy
from moorage_cli.answer_exit_codes import exit_code_for_decisions
from moorage_cli.connection import with_client, with_client_or_dump
from moorage_cli.options import (
    COUNT,
    DURATION,
    NAME,
    POD,
    POSITION,
    TEXT,
    Decorator,
    ParsedType,
    combine_options,
    files_option,
    output_option,
    parse_pod,
    split_commas,
)
from moorage_cli.output.decisions import Answer, show_answer
from moorage_cli.output.screen import BOLD, Screen, format_expiry, print_json

_DEVICE_FORM = "POD:CLAIM:REQUEST=DRIVER/POOL/DEVICE"


def _parse_device(text: str) -> DeviceChoice | None:
    """Parses one --device, such as "ml/trainer:gpus:gpu=gpu.example.com/node-1/gpu-0". A pool may contain slashes."""
    match = re.fullmatch(r"([^:]+):([^:]+):([^:=]+)=([^/]+)/(.+)/([^/]+)", text)
    if not match or not (pod := parse_pod(match[1])):
        return None
    pod.namespace = pod.namespace or "default"
    device = ChosenDevice(request=match[3], driver=match[4], pool=match[5], device=match[6])
    return DeviceChoice(pod=pod, claim=match[2], devices=[device])


def _merge_by_claim(
    _context: click.Context, _option: click.Parameter, given: tuple[DeviceChoice, ...]
) -> list[DeviceChoice]:
    """Each --device names one device, and the API takes all of a claim's devices in one message."""
    choices: dict[tuple[str, str, str], DeviceChoice] = {}
    for choice in given:
        choices.setdefault((choice.pod.namespace, choice.pod.name, choice.claim), DeviceChoice()).MergeFrom(choice)
    return list(choices.values())


def _parse_node_names(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> list[str] | None:
    """None means every node. `--node ""` means no node, since it usually comes from a search that found nothing."""
    if not given:
        return None
    return [name for name in split_commas(given) if name]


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
    callback=_parse_node_names,
    metavar="NAME",
    help="Consider only these nodes. Repeatable, or with commas.",
)
markings_option = click.option(
    "--ignore-gang-markings", is_flag=True, help="Disregard the labels and annotations that make gangs of pods."
)
what_if_option = click.option(
    "--what-if",
    type=TEXT,
    multiple=True,
    metavar="CHANGE",
    help="Assume a change that `moorage why` suggests, such as pods=3 or request:memory=96Gi. Repeatable.",
)


def _label_option(name: str, help: str) -> Decorator:
    return click.option(name, type=TEXT, default="", metavar="LABEL", help=help)


gang_options = combine_options(
    markings_option,
    click.option("--gang", is_flag=True, help="Place all the pods or none. The next seven options imply it."),
    click.option("--min-count", type=COUNT, default=0, metavar="N", help="Place all that fit, if at least N do."),
    _label_option("--topology-key", "Keep the gang on nodes with one value of this label."),
    _label_option("--required-level", "Keep the gang in one domain of this level of a topology."),
    _label_option("--preferred-level", "Use as few domains of this level as possible."),
    click.option(
        "--topology", "topology_name", type=TEXT, default="", metavar="NAME", help="The Topology that has those levels."
    ),
    click.option("--slice-size", type=COUNT, default=0, metavar="N", help="Divide the pods into slices of N."),
    _label_option("--slice-level", "Keep each slice in one domain of this level."),
)
placement_options = combine_options(
    nodes_option,
    policy_option,
    gang_options,
    click.option("--join", type=TEXT, default="", metavar="ID", help="Place in the domain of this reservation's gang."),
    click.option(
        "--device",
        "devices",
        type=ParsedType("choice", _parse_device, _DEVICE_FORM),
        multiple=True,
        callback=_merge_by_claim,
        help=f"Use this device: {_DEVICE_FORM}. Repeatable.",
    ),
    click.option("--allocation-as-json", is_flag=True, help="In -o json, give each allocation as exact JSON text."),
)
demand_options = combine_options(
    files_option("-f", "--filename", "manifests", help="Pods or workloads, with their claims", required=True),
    placement_options,
)
"""Passes a command `manifests`, and the keyword arguments that `Client.allocate` takes."""


@click.command()
@demand_options
@click.option("--candidates", type=COUNT, default=0, metavar="N", help="List each pod's N best nodes, with scores.")
@output_option
@with_client_or_dump
def allocate(client: Client, manifests: list[ManifestText], as_json: bool, **options: Any) -> None:
    """Say where pods would go, and change nothing. Each pod is placed as if the ones before it were bound."""
    answer = client.allocate(manifests, **options)
    _show(answer, as_json)
    sys.exit(exit_code_for_decisions(answer))


@click.command()
@demand_options
@click.option("--ttl", type=DURATION, help="How long the lease lasts. Default: 5m.")
@click.option("--owner", type=TEXT, default="", help="A name by which reservations can be listed.")
@click.option("--request-id", type=TEXT, default="", metavar="ID", help="A retry with this ID gets the first answer.")
@click.option("--if-position", type=POSITION, help="Only if nothing was committed after this position.")
@click.option(
    "--replace", type=NAME, metavar="ID", help="End this reservation in the same commit, and reuse what it held."
)
@click.option("--victim", "victims", type=POD, multiple=True, help="Decide as if this pod were gone. Repeatable.")
@output_option
@with_client
def reserve(client: Client, manifests: list[ManifestText], as_json: bool, **options: Any) -> None:
    """Place pods and reserve what they need, under a lease. Confirm it once they are bound, or release it."""
    answer = client.reserve(manifests, **options)
    _show(answer, as_json)
    if answer.reservation_id and not as_json:
        screen = Screen()
        screen.line()
        screen.line("Reserved as ", (answer.reservation_id, BOLD), f" until {format_expiry(answer.expire_time)}.")
    sys.exit(exit_code_for_decisions(answer))


def _show(answer: Answer, as_json: bool) -> None:
    if as_json:
        print_json(answer)
    else:
        show_answer(Screen(), answer)
