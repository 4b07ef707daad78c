"""`moorage drain`: a simulation of draining nodes. It prints where their pods would move, or what blocks the drain."""

from __future__ import annotations

import sys
from typing import Any

import click

from moorage import Client
from moorage._arguments import enum_names
from moorage.v1.drain_pb2 import BlockerCode, EmptyNodes
from moorage_cli.answer_exit_codes import exit_code_for_verdict
from moorage_cli.commands.reserve import policy_option
from moorage_cli.connection import with_client_or_dump
from moorage_cli.options import COUNT, NAME, TEXT, output_option
from moorage_cli.output.drain import show_drainable_nodes, show_named_nodes
from moorage_cli.output.screen import Screen, print_json

# A blocker is what keeps a node from being drained. A pod that has nowhere else to go cannot be ignored.
_WAIVABLE = [name for name in enum_names(BlockerCode.DESCRIPTOR) if name != "no-place"]
waive_option = click.option(
    "--waive", type=click.Choice(_WAIVABLE), multiple=True, help="Ignore this blocker. Repeatable."
)


@click.command()
@click.argument("nodes", nargs=-1, type=NAME, metavar="[NODE]...")
@click.option("-l", "--selector", "node_selector", type=TEXT, default="", help="Try only nodes with these labels.")
@click.option("--together", is_flag=True, help="Ask whether all the nodes of --selector can go, as if they were named.")
@click.option(
    "--empty-nodes",
    type=click.Choice(list(enum_names(EmptyNodes.DESCRIPTOR))),
    help="When pods may move to an empty node. Default: if-needed for nodes that are named, and else never.",
)
@click.option("--limit", type=COUNT, default=0, metavar="N", help="Stop after N drainable nodes. Default: 100.")
@waive_option
@policy_option
@click.option("--allocation-as-json", is_flag=True, help="In -o json, give each allocation as exact JSON text.")
@output_option
@with_client_or_dump
def drain(client: Client, nodes: tuple[str, ...], empty_nodes: str | None, as_json: bool, **options: Any) -> None:
    """Say whether the nodes can all be drained, and where their pods would move. Nothing is evicted.

    Without a NODE, list the nodes that can be drained, least utilised first.

    \b
      moorage drain gpu-17
      moorage drain -l example.com/rack=r7 --together
      moorage drain -l pool=gpu
    """
    if options["together"] and not (nodes or options["node_selector"]):
        raise click.UsageError("--together needs --selector, such as -l example.com/rack=r7.")
    # `kubectl get nodes -o name` prints this prefix, and `kubectl drain` takes it.
    nodes = tuple(name.removeprefix("node/") for name in nodes)
    are_named = bool(nodes or options["together"])
    plan = client.drain(nodes or None, empty_nodes=empty_nodes or ("if-needed" if are_named else "never"), **options)
    if as_json:
        print_json(plan)
    else:
        (show_named_nodes if are_named else show_drainable_nodes)(Screen(), plan)
    sys.exit(exit_code_for_verdict(plan.verdict))
