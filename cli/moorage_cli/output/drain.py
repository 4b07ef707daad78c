"""Prints a drain plan. A blocker is what keeps a node from being drained."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import click

from moorage.v1.drain_pb2 import BLOCKER_CODE_NO_PLACE, Blocker, BlockerCode, DrainResponse, NodeDrain
from moorage.v1.verdict_pb2 import VERDICT_BLOCKED, VERDICT_POSSIBLE
from moorage_cli.output import disturbed_pods
from moorage_cli.output.decisions import show_refusals, verdict_cell
from moorage_cli.output.gangs import show_broken_gangs
from moorage_cli.output.screen import BOLD, DIM, Cell, Screen, enum_words, namespaced_name
from moorage_cli.output.text import pluralize, short_list

_MAX_BLOCKED_ROWS = 10


def no_budgets_note() -> str:
    is_dump = click.get_current_context().params["cluster_file"]
    advice = " A dump must list poddisruptionbudgets." if is_dump else ""
    return f"No PodDisruptionBudget was found, so none was checked.{advice}"


def show_named_nodes(screen: Screen, plan: DrainResponse) -> None:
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
        lead = "It moves" if plan.verdict == VERDICT_POSSIBLE else "There is room for"
        screen.line(f"{lead} {disturbed_pods.total(plan.moves)}:")
        disturbed_pods.show_moves(screen, plan.moves)
    show_refusals(screen, [blocker.refusal for _, blocker in blockers if blocker.HasField("refusal")])
    _show_consequences(screen, plan)


def show_drainable_nodes(screen: Screen, plan: DrainResponse) -> None:
    drainable = [node for node in plan.nodes if node.verdict == VERDICT_POSSIBLE]
    blocked = [node for node in plan.nodes if node.verdict != VERDICT_POSSIBLE]
    total = pluralize(len(plan.nodes) + plan.untried, "node")
    screen.line((f"{len(drainable):,} of {total} can go", BOLD), f", moving {disturbed_pods.total(plan.moves)}.")
    if empty := sum(not node.moving_pods for node in drainable):
        screen.line(f"Of those, {empty:,} {'is' if empty == 1 else 'are'} empty already.")
    if plan.nodes:
        screen.line()
        _show_nodes(screen, drainable + blocked[:_MAX_BLOCKED_ROWS], with_reasons=True)
    if len(blocked) > _MAX_BLOCKED_ROWS:
        screen.line((f"And {len(blocked) - _MAX_BLOCKED_ROWS:,} more that stay: see -o json.", DIM))
        screen.line()
        _show_blocker_totals(screen, [blocker for node in blocked for blocker in node.blockers])
    if plan.untried:
        screen.line((f"Not tried: {pluralize(plan.untried, 'node')}. See --limit and --selector.", DIM))
    if plan.moves:
        screen.line()
        screen.line(("To see where the pods would go, name the nodes, or use -o json.", DIM))
    _show_consequences(screen, plan)


def _show_blocker_totals(screen: Screen, blockers: Sequence[Blocker]) -> None:
    rows = []
    for name, count in Counter(map(_blocker_name, blockers)).most_common():
        subjects = Counter(each.subject for each in blockers if _blocker_name(each) == name and name != "no-place")
        rows.append([name, f"{count:,}", short_list([subject for subject, _ in subjects.most_common() if subject], 3)])
    screen.table(["BLOCKER", "NODES", "AT FAULT"], rows)


def _show_consequences(screen: Screen, plan: DrainResponse) -> None:
    """What else the plan does, and which options would change it."""
    show_broken_gangs(screen, plan.broken_gangs)
    blockers, notes = [blocker for node in plan.nodes for blocker in node.blockers], []
    if filled := plan.filled_nodes:
        notes.append(f"The moves fill {pluralize(len(filled), 'empty node')}: {short_list(filled)}.")
    if any(each.code == BLOCKER_CODE_NO_PLACE and each.subject for each in blockers):
        notes.append("To let pods move to empty nodes, add --empty-nodes if-needed.")
    notes += _how_to_waive(blockers)
    if plan.no_budgets:
        notes.append(no_budgets_note())
    for note in notes and ["", *notes]:
        screen.line(note)


def show_blocked_pods(screen: Screen, blockers: Sequence[Blocker]) -> None:
    rows = [[each.pod_node, namespaced_name(each.pod), _blocker_name(each), each.message] for each in blockers]
    screen.table(["NODE", "POD", "BLOCKER", "WHY IT STAYS"], rows)
    for note in _how_to_waive(blockers):
        screen.line()
        screen.line(note)


def _how_to_waive(blockers: Sequence[Blocker]) -> list[str]:
    """One line, or none if no blocker can be waived."""
    waivable = sorted({_blocker_name(each) for each in blockers if each.code != BLOCKER_CODE_NO_PLACE})
    return [f"To overlook blockers, add {' '.join(f'--waive {name}' for name in waivable)}."] if waivable else []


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
