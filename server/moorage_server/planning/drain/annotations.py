"""The annotations with which the Cluster Autoscaler and Karpenter protect a pod or a node from being drained.

Each function yields an annotation's name and a message for every protection that is in force. Values are matched as
exactly as those programs match them, so "True" protects nothing. `now` is in microseconds since the epoch.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import datetime

from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod

AUTOSCALER = "cluster-autoscaler.kubernetes.io/"
SAFE_TO_EVICT = AUTOSCALER + "safe-to-evict"
_DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"
# Before its version 1, Karpenter also had these two names for do-not-disrupt.
_DO_NOT_EVICT = "karpenter.sh/do-not-evict"
_DO_NOT_CONSOLIDATE = "karpenter.sh/do-not-consolidate"

# Go's syntax for a duration, such as 1h30m. "ms" must come before "m", and Go takes both Unicode letters mu.
_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = re.compile(rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS)})")
_DURATION = re.compile(rf"\+?(?:{_DURATION_PART.pattern})+")
_MAX_SECONDS = 2**63 / 1e9


def node_protections(node: Node) -> Iterator[tuple[str, str]]:
    for name in (AUTOSCALER + "scale-down-disabled", _DO_NOT_DISRUPT, _DO_NOT_CONSOLIDATE):
        if node.meta.annotations.get(name) == "true":
            yield name, f"the node is annotated {name}: true"


def autoscaler_protections(pod: Pod) -> Iterator[tuple[str, str]]:
    """The Cluster Autoscaler does not look for these on DaemonSet and static pods."""
    value = pod.meta.annotations.get(SAFE_TO_EVICT)
    if value == "false":
        yield SAFE_TO_EVICT, f"it is annotated {SAFE_TO_EVICT}: false"
    elif value == "on-completion":
        yield SAFE_TO_EVICT, f"it is annotated {SAFE_TO_EVICT}: on-completion, and has not finished"


def karpenter_protections(pod: Pod, now: int) -> Iterator[tuple[str, str]]:
    """Karpenter looks for these on every pod that is not terminating."""
    annotations = pod.meta.annotations
    for name in (_DO_NOT_DISRUPT, _DO_NOT_EVICT):
        if annotations.get(name) == "true":
            yield name, f"it is annotated {name}: true"
    if (value := annotations.get(_DO_NOT_DISRUPT)) and (seconds := _duration_seconds(value)):
        annotated = f"it is annotated {_DO_NOT_DISRUPT}: {value}"
        if (started := _start_time(pod)) is None:
            yield _DO_NOT_DISRUPT, f"{annotated}, and has no start time"
        elif now / 1e6 - started.timestamp() < seconds:
            yield _DO_NOT_DISRUPT, f"{annotated}, and started only at {pod.start_time}"


def _duration_seconds(text: str) -> float:
    """Zero unless Go reads the text as a positive duration. Karpenter ignores any other value, such as "1d"."""
    if not _DURATION.fullmatch(text):
        return 0
    seconds: float = sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))
    return seconds if seconds < _MAX_SECONDS else 0


def _start_time(pod: Pod) -> datetime | None:
    try:
        started = datetime.fromisoformat(pod.start_time)
    except ValueError:
        return None
    return started if started.tzinfo else None
