"""Helpers for explanations, which name the holders: the pods that stand in the way of a refused pod.

A row is a node's index in the NodeTable.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from moorage_server.model.pods import Pod
from moorage_server.state.node_table import NodeState, NodeTable

MAX_HOLDERS = 10


def nodes_by_domain(rows: Iterable[int], key: str, table: NodeTable) -> dict[str, list[NodeState]]:
    """The nodes in these rows, grouped by their value of a topology label. Nodes without the label are left out."""
    found: dict[str, list[NodeState]] = {}
    for node_state in map(table.at, rows):
        if node_state.node is not None and (value := node_state.node.meta.labels.get(key)) is not None:
            found.setdefault(value, []).append(node_state)
    return found


def name_holders(nodes: Iterable[NodeState], in_the_way: Callable[[Pod], bool]) -> tuple[str, ...]:
    """The sorted keys of up to ten pods on these nodes for which `in_the_way` is true.

    They come from the first nodes by name, so that a large zone need not be read whole.
    """
    keys: set[str] = set()
    for node_state in sorted(nodes, key=lambda node_state: node_state.name):
        keys.update(pod_info.pod.meta.key for pod_info in node_state.pods.values() if in_the_way(pod_info.pod))
        if len(keys) >= MAX_HOLDERS:
            break
    return tuple(sorted(keys)[:MAX_HOLDERS])
