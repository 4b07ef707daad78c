"""`moorage headroom`: how many more copies of a pod fit, and how many GPUs are stranded.

A GPU is stranded if it would still be free once no more copies fit, for example because its node has no CPU left.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import click

from moorage import Client
from moorage._manifests import ManifestText
from moorage.v1 import headroom_pb2 as pb
from moorage.v1.decision_pb2 import Reason, ReasonCode
from moorage_cli.commands.reserve import gang_options, nodes_option, policy_option
from moorage_cli.connection import with_client_or_dump
from moorage_cli.exits import Exit
from moorage_cli.options import COUNT, files_option, output_option
from moorage_cli.output.decisions import show_skipped
from moorage_cli.output.screen import BAD, BOLD, DIM, GOOD, Cell, Screen, enum_words, namespaced_name, print_json
from moorage_cli.output.text import format_devices, pluralize

_MAX_ROWS = 20
_CAUSE_LABELS = {
    pb.STRANDED_CAUSE_CPU: "no CPU beside it",
    pb.STRANDED_CAUSE_MEMORY: "no memory beside it",
    pb.STRANDED_CAUSE_OTHER_RESOURCE: "another resource ran out",
    pb.STRANDED_CAUSE_TOO_FEW: "too few together",
}


@click.command()
@files_option("-f", "--filename", "manifests", help="One pod, workload or gang, with its claims")
@nodes_option
@policy_option
@gang_options
@click.option("--limit", type=COUNT, default=0, metavar="N", help="Stop counting at N.")
@output_option
@with_client_or_dump
def headroom(client: Client, manifests: list[ManifestText], as_json: bool, **options: Any) -> None:
    """Count how many more copies of a pod or gang fit, and how many free GPUs they cannot use (stranded GPUs).

    Without -f, count for the cluster's own pending pods and pods that use GPUs.
    """
    answer = client.headroom(manifests or None, **options)
    if as_json:
        print_json(answer)
    else:
        screen = Screen()
        if manifests:
            _show_pod(screen, answer)
        else:
            _show_cluster_pods(screen, answer)
        _show_gpus(screen, answer)
        show_skipped(answer.skipped)
    # `bound` is not about binding. It says whether `count` is exact or, if not, why counting stopped early.
    if any(pod.bound in (pb.COUNT_BOUND_UNDECIDED, pb.COUNT_BOUND_ERROR) for pod in answer.pods):
        sys.exit(Exit.UNDECIDED)
    sys.exit(Exit.DOES_NOT_FIT if manifests and not answer.pods[0].count else Exit.DONE)


def _show_pod(screen: Screen, answer: pb.HeadroomResponse) -> None:
    pod = answer.pods[0]
    nodes = sorted((node for node in answer.nodes if node.count), key=lambda node: -node.count)
    count = (_format_count(pod), GOOD if pod.count else BAD)
    where = f", on {pluralize(len(nodes), 'node')}" if nodes else ""
    size = f" ({pluralize(pod.gang_size, 'pod')} each)" if pod.gang else ""
    screen.line("Room for ", count, " more of ", (pod.gang or namespaced_name(pod.pod), BOLD), f"{size}{where}.")
    screen.line(f"What stops the next: {pod.message}")
    if nodes:
        screen.line()
        rows = [[node.node, f"{node.count:,}", _format_limit(node.limit)] for node in nodes[:_MAX_ROWS]]
        screen.table(["NODE", "FITS", "RUNS OUT FIRST"], rows)
        _note_omitted_rows(screen, len(nodes))


def _show_cluster_pods(screen: Screen, answer: pb.HeadroomResponse) -> None:
    """Prints a row for each common shape (pods with the same requests and constraints), named after an example."""
    if not answer.pods:
        screen.line("No pod is pending, and none uses a GPU. Give one with -f.")
    rows = [
        [
            namespaced_name(pod.pod),
            f"{pod.pending:,}",
            f"{pod.running:,}",
            _format_count(pod),
            format_devices(pod.stranded_gpus),
            _format_limit(pod.limits[0]) if pod.bound == pb.COUNT_BOUND_EXACT and pod.limits else pod.message,
        ]
        for pod in answer.pods
    ]
    screen.table(["PODS LIKE", "PENDING", "RUNNING", "MORE FIT", "GPUS LEFT OVER", "RUNS OUT FIRST"], rows)
    if answer.omitted_pods:
        screen.line((f"Left out: {pluralize(answer.omitted_pods, 'pod')} of rarer shapes.", DIM))


def _show_gpus(screen: Screen, answer: pb.HeadroomResponse) -> None:
    if answer.gpus:
        screen.line()
        screen.table(
            ["GPUS", "TOTAL", "FREE", "STRANDED", "WHY"], [[totals.kind, *_gpu_cells(totals)] for totals in answer.gpus]
        )
    stranded = [(node.node, totals) for node in answer.nodes for totals in node.gpus if totals.stranded]
    if stranded:
        screen.line()
        worst = sorted(stranded, key=lambda pair: -pair[1].stranded)[:_MAX_ROWS]
        rows = [[name, totals.kind if len(answer.gpus) > 1 else "", *_gpu_cells(totals)] for name, totals in worst]
        screen.table(["NODE", "GPUS", "TOTAL", "FREE", "STRANDED", "WHY"], rows)
        _note_omitted_rows(screen, len(stranded))


def _note_omitted_rows(screen: Screen, rows: int) -> None:
    if rows > _MAX_ROWS:
        screen.line((f"And {rows - _MAX_ROWS:,} more: see -o json.", DIM))


def _gpu_cells(totals: pb.GpuRoom) -> Sequence[Cell]:
    """The cells under TOTAL, FREE, STRANDED and WHY."""
    causes = []
    for stranded in totals.causes:
        label = _CAUSE_LABELS.get(stranded.cause) or enum_words(pb.StrandedCause.DESCRIPTOR, stranded.cause)
        causes.append(f"{label} ({format_devices(stranded.amount)})")
    stranded_cell = (format_devices(totals.stranded), BAD if totals.stranded else "")
    return format_devices(totals.total), format_devices(totals.free), stranded_cell, ", ".join(causes)


def _format_count(pod: pb.PodHeadroom) -> str:
    return f"{pod.count:,}" if pod.bound == pb.COUNT_BOUND_EXACT else f"at least {pod.count:,}"


def _format_limit(reason: Reason) -> str:
    """What keeps one more pod from fitting, in a few words, such as "memory"."""
    if reason.code == ReasonCode.REASON_CODE_INSUFFICIENT_RESOURCE:
        return reason.subject
    return f"{enum_words(ReasonCode.DESCRIPTOR, reason.code)} {reason.subject}".strip() if reason.code else ""
