"""`moorage headroom`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import click

from moorage._client import Client
from moorage._manifests import Source
from moorage.v1 import headroom_pb2 as pb
from moorage.v1.decision_pb2 import Reason, ReasonCode
from moorage_cli.commands.reserve import nodes_option, policy_option
from moorage_cli.connection import with_client_or_dump
from moorage_cli.exits import Exit
from moorage_cli.options import COUNT, files_option, output_option
from moorage_cli.output.screen import BAD, FAINT, GOOD, STRONG, Cell, Screen, key_of, print_json, word_for
from moorage_cli.output.text import counted

_MOST_ROWS = 20
_CAUSES = {
    pb.STRANDED_CAUSE_CPU: "no CPU beside it",
    pb.STRANDED_CAUSE_MEMORY: "no memory beside it",
    pb.STRANDED_CAUSE_OTHER_RESOURCE: "another resource ran out",
    pb.STRANDED_CAUSE_TOO_FEW: "too few together",
}


@click.command()
@files_option("-f", "--filename", "manifests", help="One pod or workload, with its claims")
@nodes_option
@policy_option
@click.option("--limit", type=COUNT, default=0, metavar="N", help="Stop counting at N.")
@output_option
@with_client_or_dump
def headroom(client: Client, manifests: list[Source], as_json: bool, **options: Any) -> None:
    """Count how many more of a pod fit, and how much GPU is free but stranded.

    Without -f, do so for the cluster's own pending pods and pods that use GPUs.
    """
    found = client.headroom(manifests or None, **options)
    if as_json:
        print_json(found)
    else:
        screen = Screen()
        (_show_pod if manifests else _show_mix)(screen, found)
        _show_gpus(screen, found)
    if any(pod.bound in (pb.COUNT_BOUND_UNDECIDED, pb.COUNT_BOUND_ERROR) for pod in found.pods):
        sys.exit(Exit.UNDECIDED)
    sys.exit(Exit.DOES_NOT_FIT if manifests and not found.pods[0].count else Exit.DONE)


def _show_pod(screen: Screen, found: pb.HeadroomResponse) -> None:
    pod, taking = found.pods[0], sorted((node for node in found.nodes if node.count), key=lambda node: -node.count)
    count = (_count(pod), GOOD if pod.count else BAD)
    where = f", on {counted(len(taking), 'node')}" if taking else ""
    screen.line("Room for ", count, " more of ", (key_of(pod.pod), STRONG), f"{where}.")
    screen.line(f"What stops the next: {pod.message}")
    if taking:
        screen.line()
        rows = [[node.node, f"{node.count:,}", _limit(node.limit)] for node in taking[:_MOST_ROWS]]
        screen.table(["NODE", "FITS", "RUNS OUT FIRST"], rows)
        _show_rest(screen, len(taking))


def _show_mix(screen: Screen, found: pb.HeadroomResponse) -> None:
    if not found.pods:
        screen.line("No pod is pending, and none uses a GPU. Give one with -f.")
    rows = [
        [
            *(key_of(pod.pod), f"{pod.pending:,}", f"{pod.running:,}", _count(pod), _devices(pod.stranded_gpus)),
            _limit(pod.limits[0]) if pod.bound == pb.COUNT_BOUND_EXACT and pod.limits else pod.message,
        ]
        for pod in found.pods
    ]
    screen.table(["PODS LIKE", "PENDING", "RUNNING", "MORE FIT", "GPUS LEFT OVER", "RUNS OUT FIRST"], rows)
    if found.omitted_pods:
        screen.line((f"Left out: {counted(found.omitted_pods, 'pod')} of rarer shapes.", FAINT))


def _show_gpus(screen: Screen, found: pb.HeadroomResponse) -> None:
    if found.gpus:
        screen.line()
        screen.table(["GPUS", "TOTAL", "FREE", "STRANDED", "WHY"], [[each.kind, *_room(each)] for each in found.gpus])
    stranded = [(node.node, room) for node in found.nodes for room in node.gpus if room.stranded]
    if stranded:
        screen.line()
        worst = sorted(stranded, key=lambda pair: -pair[1].stranded)[:_MOST_ROWS]
        rows = [[name, room.kind if len(found.gpus) > 1 else "", *_room(room)] for name, room in worst]
        screen.table(["NODE", "GPUS", "TOTAL", "FREE", "STRANDED", "WHY"], rows)
        _show_rest(screen, len(stranded))


def _show_rest(screen: Screen, rows: int) -> None:
    if rows > _MOST_ROWS:
        screen.line((f"And {rows - _MOST_ROWS:,} more: see -o json.", FAINT))


def _room(room: pb.GpuRoom) -> Sequence[Cell]:
    names = (_CAUSES.get(each.cause) or word_for(pb.StrandedCause.DESCRIPTOR, each.cause) for each in room.causes)
    why = ", ".join(f"{name} ({_devices(each.amount)})" for name, each in zip(names, room.causes, strict=True))
    return _devices(room.total), _devices(room.free), (_devices(room.stranded), BAD if room.stranded else ""), why


def _count(pod: pb.PodHeadroom) -> str:
    return f"{'at least ' * (pod.bound != pb.COUNT_BOUND_EXACT)}{pod.count:,}"


def _devices(amount: float) -> str:
    return f"{amount:,.2f}".rstrip("0").rstrip(".")


def _limit(reason: Reason) -> str:
    if reason.code == ReasonCode.REASON_CODE_INSUFFICIENT_RESOURCE:
        return reason.subject
    return f"{word_for(ReasonCode.DESCRIPTOR, reason.code)} {reason.subject}".strip() if reason.code else ""
