"""A plan's placements, noted on its nodes. A later plan tries them first: so tight a fit might not be found twice."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from moorage_server.model.nodes import Node
from moorage_server.scheduler.decision import Decision
from moorage_server.state.cluster_state import ClusterState

PODS_ANNOTATION = "moorage/planned-pods"
_MOST_A_NODE = 256
"""Keeps the annotation well within Kubernetes' limit."""
_ENTRY = re.compile(r"(?:^|,)([0-9]{1,9}):([^,@]+)(?:@([^,]+))?")
"""The pod's turn, its key and, unless it is the annotated one, its node."""


def promises(placed: Sequence[Decision], new_nodes: Sequence[str]) -> dict[str, str]:
    """Each new node's annotation. The pods that go on existing nodes are shared out among them."""
    entries: dict[str, list[str]] = {name: [] for name in new_nodes}
    for turn, each in enumerate(placed if new_nodes else ()):
        if each.node in entries:
            entries[each.node].append(f"{turn}:{each.key}")
        else:
            entries[new_nodes[turn % len(new_nodes)]].append(f"{turn}:{each.key}@{each.node}")
    return {name: ",".join(sorted(own, key=lambda text: "@" in text)[:_MOST_A_NODE]) for name, own in entries.items()}


def promised_places(state: ClusterState, pods: Collection[str], considered: Collection[str] | None) -> dict[str, str]:
    """The node that each of these pods was meant for, in the order of their turns."""
    found = sorted(
        (int(turn), key, other or name)
        for name, node in state.objects(Node).items()
        if (text := node.meta.annotations.get(PODS_ANNOTATION))
        for turn, key, other in _ENTRY.findall(text)
    )
    return {key: node for _, key, node in found if key in pods and (considered is None or node in considered)}
