"""Matches tolerations against taints, for nodes and for devices."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from moorage_server.model.label_names import parse_int64
from moorage_server.model.selectors import Taint, Toleration

UNSCHEDULABLE = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")
"""What a pod must tolerate to go on a cordoned node."""


def tolerates(toleration: Toleration, taint: Taint) -> bool:
    if toleration.effect not in ("", taint.effect) or toleration.key not in ("", taint.key):
        return False
    match toleration.operator:
        case "" | "Equal":
            return toleration.value == taint.value
        case "Exists":
            return True
        case "Lt":
            return _is_less(taint.value, toleration.value)
        case "Gt":
            return _is_less(toleration.value, taint.value)
    return False


def untolerated(
    taints: Iterable[Taint], tolerations: Sequence[Toleration], effects: Collection[str] = ("NoSchedule", "NoExecute")
) -> list[Taint]:
    """The taints with one of these effects that no toleration covers, in their own order."""
    return [
        taint
        for taint in taints
        if taint.effect in effects and not any(tolerates(toleration, taint) for toleration in tolerations)
    ]


def merge(taints: Iterable[Taint], more: Iterable[Taint]) -> tuple[Taint, ...]:
    """Combine two lists of taints. Of those with the same key and effect, only the first is kept."""
    merged: dict[tuple[str, str], Taint] = {}
    for taint in (*taints, *more):
        merged.setdefault((taint.key, taint.effect), taint)
    return tuple(merged.values())


def describe(taint: Taint) -> str:
    """The taint as kubectl writes it, such as "dedicated=gpu:NoSchedule"."""
    return f"{taint.key}={taint.value}:{taint.effect}" if taint.value else f"{taint.key}:{taint.effect}"


def _is_less(one: str, other: str) -> bool:
    """Unlike a node selector, a toleration compares only plain integers: no plus sign and no leading zero."""
    left, right = parse_int64(one), parse_int64(other)
    return left is not None and right is not None and (str(left), str(right)) == (one, other) and left < right
