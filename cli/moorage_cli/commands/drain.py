"""`moorage drain`: a simulation of draining nodes. It prints where their pods would move, or what blocks the drain."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import click

from moorage import Client
from moorage._arguments import enum_names
from moorage.v1.drain_pb2 import Blocker, BlockerCode, DrainResponse, NodeDrain
from moorage.v1.verdict_pb2 import VERDICT_BLOCKED, VERDICT_POSSIBLE
from moorage_cli.answer_exit_codes import exit_code_for_verdict
from moorage_cli.commands.reserve import policy_option
from moorage_cli.connection import with_client_or_dump
from moorage_cli.options import COUNT, NAME, TEXT, output_option
from moorage_cli.output import disturbed_pods
from moorage_cli.output.decisions import show_refusals, verdict_cell
from moorage_cli.output.gangs import show_broken_gangs
from moorage_cli.output.screen import BOLD, DIM, Cell, Screen, enum_words, namespaced_name, print_json
from moorage_cli.output.text import pluralize

# A blocker is what keeps a node from being drained. A pod that has nowhere else to go cannot be ignored.
_WAIVABLE = [name for name in enum_names(BlockerCode.DESCRIPTOR) if name != "no-place"]
_MAX_BLOCKED_ROWS = 20


@click.command()
@click.argument("nodes", nargs=-1, type=NAME, metavar="[NODE]...")
@click.option("-l", "--selector", "node_selector", type=TEXT, default="", help="Try only nodes with these labels.")
@click.option("--limit", type=COUNT, default=0, metavar="N", help="Stop after N drainable nodes. Default: 100.")
@click.option("--waive", type=click.Choice(_WAIVABLE), multiple=True, help="Ignore this blocker. Repeatable.")
@policy_option
@click.option("--allocation-as-json", is_flag=True, help="In -o json, give each allocation as exact JSON text.")
@output_option
@with_client_or_dump
def drain(client: Client, nodes: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Say whether the nodes can all be drained, and where their pods would move. Nothing is evicted.

    Without a NODE, list the nodes that can be drained, least utilised first.
    """
    plan = client.drain(nodes or None, **options)
    if as_json:
        print_json(plan)
    else:
        screen = Screen()
        (_show_named_nodes if nodes else _show_drainable_nodes)(screen, plan)
        show_broken_gangs(screen, plan.broken_gangs)
        if plan.no_budgets:
            screen.line()
            screen.line("No PodDisruptionBudget was found, so none was checked. A dump must list poddisruptionbudgets.")
    sys.exit(exit_code_for_verdict(plan.verdict))


def _show_named_nodes(screen: Screen, plan: DrainResponse) -> None:
    subject = plan.nodes[0].node if len(plan.nodes) == 1 else f"These {len(plan.nodes):,} nodes"
    verdict = verdict_cell(plan.verdict, possible="can go", blocked="cannot go")
    if plan.verdict in (VERDICT_POSSIBLE, VERDICT_BLOCKED):
        screen.line((subject, BOLD), " ", verdict, " together." if len(plan.nodes) > 1 else ".")
    else:
        screen.line((subject, BOLD), ": ", verdict, ". No way was found, nor ruled out.")
    screen.line()
    _show_nodes(screen, plan.nodes, with_reasons=False)
    blockers = [(node.node, blocker) for node in plan.nodes for blocker in node.blockers]
    if blockers:
        screen.line()
        rows = [
            [node, namespaced_name(blocker.pod), _blocker_name(blocker), _short_message(blocker)]
            for node, blocker in blockers
        ]
        screen.table(["NODE", "POD", "BLOCKER", "WHY"], rows)
    if plan.moves:
        screen.line()
        disturbed_pods.show_moves(screen, plan.moves)
    show_refusals(screen, [blocker.refusal for _, blocker in blockers if blocker.HasField("refusal")])


def _show_drainable_nodes(screen: Screen, plan: DrainResponse) -> None:
    drainable = [node for node in plan.nodes if node.verdict == VERDICT_POSSIBLE]
    blocked = [node for node in plan.nodes if node.verdict != VERDICT_POSSIBLE]
    total = pluralize(len(plan.nodes) + plan.untried, "node")
    screen.line((f"{len(drainable):,} of {total} can go", BOLD), f", moving {disturbed_pods.total(plan.moves)}.")
    if plan.nodes:
        screen.line()
        _show_nodes(screen, drainable + blocked[:_MAX_BLOCKED_ROWS], with_reasons=True)
    if len(blocked) > _MAX_BLOCKED_ROWS:
        screen.line((f"And {len(blocked) - _MAX_BLOCKED_ROWS:,} more that stay: see -o json.", DIM))
    if plan.untried:
        screen.line((f"Not tried: {pluralize(plan.untried, 'node')}. See --limit and --selector.", DIM))
    if plan.moves:
        screen.line()
        screen.line(("To see where the pods would go, name the nodes, or use -o json.", DIM))


def _show_nodes(screen: Screen, nodes: Sequence[NodeDrain], *, with_reasons: bool) -> None:
    rows: list[list[Cell]] = [
        [
            node.node,
            verdict_cell(node.verdict, possible="can go", blocked="blocked"),
            f"{screen.bar(node.utilisation, 10)} {node.utilisation:4.0%}",
            node.busiest if node.utilisation else "",
            f"{node.moving_pods:,}",
            f"{node.staying_pods:,}",
            "".join(map(_pod_and_message, node.blockers)) if with_reasons else "",
        ]
        for node in nodes
    ]
    screen.table(["NODE", "VERDICT", "USED", "OF", "MOVE", "STAY", "WHY"], rows)


def _pod_and_message(blocker: Blocker) -> str:
    pod = namespaced_name(blocker.pod)
    return f"{pod}: {blocker.message}" if pod else blocker.message


def _blocker_name(blocker: Blocker) -> str:
    """The blocker's code, spelled as --waive takes it."""
    return enum_words(BlockerCode.DESCRIPTOR, blocker.code).replace(" ", "-")


def _short_message(blocker: Blocker) -> str:
    """A pod that fits nowhere else gets a short line, since its full explanation is printed below the tables."""
    return "no node that remains can take it" if blocker.refusal.reasons else blocker.message
