"""The plain view of a tally: which nodes of each domain have the pods, and what the pods are called."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from moorage_server.model.pods import Pod
from moorage_server.state.node_table import NodeState, NodeTable

MOST_HOLDERS = 10


def nodes_by_domain(rows: Iterable[int], key: str, table: NodeTable) -> dict[str, list[NodeState]]:
    """The nodes on these rows, by their value of a label. Rows with no node, or no such label, are left out."""
    found: dict[str, list[NodeState]] = {}
    for state in map(table.at, rows):
        if state.node is not None and (value := state.node.meta.labels.get(key)) is not None:
            found.setdefault(value, []).append(state)
    return found


def name_holders(nodes: Iterable[NodeState], in_the_way: Callable[[Pod], bool]) -> tuple[str, ...]:
    """The sorted keys of up to ten pods. They come from the first nodes by name, so a large zone is not read whole."""
    keys: set[str] = set()
    for state in sorted(nodes, key=lambda state: state.name):
        keys.update(resident.pod.meta.key for resident in state.pods.values() if in_the_way(resident.pod))
        if len(keys) >= MOST_HOLDERS:
            break
    return tuple(sorted(keys)[:MOST_HOLDERS])
