"""Prints the pods that a plan evicts or moves, with what an operator weighs: their GPUs, owner and age."""

from __future__ import annotations

import time
from collections.abc import Sequence

from moorage.v1.drain_pb2 import Move
from moorage.v1.preempt_pb2 import Victim
from moorage_cli.output.decisions import device_names
from moorage_cli.output.screen import Screen, namespaced_name
from moorage_cli.output.text import format_age, pluralize

HEADINGS = ("GPUS", "OWNER", "AGE")


def show_moves(screen: Screen, moves: Sequence[Move]) -> None:
    rows = [
        [
            namespaced_name(move.decision.pod),
            *cells(move),
            move.from_node,
            move.decision.node,
            device_names(move.decision.claims, move.decision.node),
        ]
        for move in moves
    ]
    screen.table(["POD", *HEADINGS, "FROM", "TO", "DEVICES"], rows)


def cells(pod: Move | Victim) -> list[str]:
    """The cells under `HEADINGS`. The owner is written as kubectl and `moorage why` take it."""
    return [
        _format_gpus(pod.gpus) if pod.gpus else "",
        f"{pod.owner.kind.lower()}/{pod.owner.name}" if pod.owner.name else "",
        format_age(time.time() - pod.start_time.seconds) if pod.HasField("start_time") else "",
    ]


def total(pods: Sequence[Move] | Sequence[Victim], noun: str = "pod") -> str:
    """Such as "3 pods (2.5 GPUs)", or "3 pods" if they use none."""
    used = sum(pod.gpus for pod in pods)
    return pluralize(len(pods), noun) + ("" if _format_gpus(used) == "0" else f" ({gpus(used)})")


def gpus(amount: float) -> str:
    """Such as "1 GPU" or "2.5 GPUs"."""
    text = _format_gpus(amount)
    return f"{text} GPU{'' if text == '1' else 's'}"


def _format_gpus(gpus: float) -> str:
    return f"{gpus:,.2f}".rstrip("0").rstrip(".")
