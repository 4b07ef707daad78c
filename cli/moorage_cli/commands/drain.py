"""`moorage drain`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import click

from moorage._arguments import enum_names
from moorage._client import Client
from moorage.v1.drain_pb2 import Blocker, BlockerCode, DrainResponse, NodeDrain
from moorage.v1.verdict_pb2 import VERDICT_BLOCKED, VERDICT_POSSIBLE
from moorage_cli.commands.reserve import policy_option
from moorage_cli.connection import with_client_or_dump
from moorage_cli.options import COUNT, NAME, TEXT, output_option
from moorage_cli.output.decisions import device_names, show_refusals
from moorage_cli.output.screen import FAINT, STRONG, Cell, Screen, key_of, print_json, word_for
from moorage_cli.output.text import counted
from moorage_cli.output.verdicts import verdict_cell, verdict_exit

_WAIVABLE = [name for name in enum_names(BlockerCode.DESCRIPTOR) if name != "no-place"]
_MOST_BLOCKED = 20


@click.command()
@click.argument("nodes", nargs=-1, type=NAME, metavar="[NODE]...")
@click.option("-l", "--selector", "node_selector", type=TEXT, default="", help="Try only nodes with these labels.")
@click.option("--limit", type=COUNT, default=0, metavar="N", help="Stop once N nodes can go. Default: 100.")
@click.option("--waive", type=click.Choice(_WAIVABLE), multiple=True, help="Overlook this blocker. Repeatable.")
@policy_option
@click.option("--allocation-as-json", is_flag=True, help="In -o json, give each allocation as exact JSON text.")
@output_option
@with_client_or_dump
def drain(client: Client, nodes: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Say whether nodes can go together, and where their pods would move. Nothing is evicted.

    With no node named, list those that can go, least utilised first.
    """
    plan = client.drain(nodes or None, **options)
    if as_json:
        print_json(plan)
    elif nodes:
        _show_named(Screen(), plan)
    else:
        _show_listing(Screen(), plan)
    sys.exit(verdict_exit(plan.verdict))


def _show_named(screen: Screen, plan: DrainResponse) -> None:
    subject = plan.nodes[0].node if len(plan.nodes) == 1 else f"These {len(plan.nodes):,} nodes"
    together = " together" * (len(plan.nodes) > 1)
    if plan.verdict in (VERDICT_POSSIBLE, VERDICT_BLOCKED):
        screen.line((subject, STRONG), " ", verdict_cell(plan.verdict, "can go", "cannot go"), f"{together}.")
    else:
        screen.line((subject, STRONG), ": ", verdict_cell(plan.verdict, "", ""), ". No way was found, nor ruled out.")
    screen.line()
    _show_nodes(screen, plan.nodes, why=False)
    if blockers := [(node.node, each) for node in plan.nodes for each in node.blockers]:
        screen.line()
        rows = [[name, key_of(each.pod), _code(each), _brief(each)] for name, each in blockers]
        screen.table(["NODE", "POD", "BLOCKER", "WHY"], rows)
    if plan.moves:
        screen.line()
        moves = [(move.from_node, move.decision) for move in plan.moves]
        rows = [[key_of(each.pod), origin, each.node, device_names(each.claims, each.node)] for origin, each in moves]
        screen.table(["POD", "FROM", "TO", "DEVICES"], rows)
    show_refusals(screen, [each.refusal for _, each in blockers if each.HasField("refusal")])


def _show_listing(screen: Screen, plan: DrainResponse) -> None:
    going = [node for node in plan.nodes if node.verdict == VERDICT_POSSIBLE]
    kept = [node for node in plan.nodes if node.verdict != VERDICT_POSSIBLE]
    total = counted(len(plan.nodes) + plan.untried, "node")
    screen.line((f"{len(going):,} of {total} can go", STRONG), f", moving {counted(len(plan.moves), 'pod')}.")
    if plan.nodes:
        screen.line()
        _show_nodes(screen, going + kept[:_MOST_BLOCKED], why=True)
    if len(kept) > _MOST_BLOCKED:
        screen.line((f"And {len(kept) - _MOST_BLOCKED:,} more that stay: see -o json.", FAINT))
    if plan.untried:
        screen.line((f"Not tried: {counted(plan.untried, 'node')}. See --limit and --selector.", FAINT))
    if plan.moves:
        screen.line()
        screen.line(("To see where the pods would go, name the nodes, or use -o json.", FAINT))


def _show_nodes(screen: Screen, nodes: Sequence[NodeDrain], *, why: bool) -> None:
    rows: list[list[Cell]] = []
    for node in nodes:
        used = f"{screen.bar(node.utilisation, 10)} {node.utilisation:4.0%}"
        counts = [f"{node.moving_pods:,}", f"{node.staying_pods:,}"]
        reasons = (f"{key_of(each.pod)}: ".removeprefix(": ") + each.message for each in node.blockers if why)
        verdict = verdict_cell(node.verdict, "can go", "blocked")
        rows.append([node.node, verdict, used, node.busiest if node.utilisation else "", *counts, "".join(reasons)])
    screen.table(["NODE", "VERDICT", "USED", "OF", "MOVE", "STAY", "WHY"], rows)


def _code(blocker: Blocker) -> str:
    """As --waive takes it."""
    return word_for(BlockerCode.DESCRIPTOR, blocker.code).replace(" ", "-")


def _brief(blocker: Blocker) -> str:
    return "no node that remains can take it" if blocker.refusal.reasons else blocker.message
