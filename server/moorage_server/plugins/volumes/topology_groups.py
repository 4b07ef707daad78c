"""Finds the PersistentVolumes or CSIStorageCapacity objects that a node can access, without testing them all.

Objects with the same topology (the node selector that says where they are accessible) form a group. Each group is
indexed under a label that its selector requires, such as a host name, so a node's labels lead to its few groups.
VolumeSupply keeps one TopologyGroups of volumes and one of capacities for each storage class.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Generic, TypeVar

from moorage_server.model.nodes import Node
from moorage_server.model.selectors import Expression
from moorage_server.plugins.volumes.columns import NodeColumns
from moorage_server.plugins.volumes.matching import ZONE_LABELS, AccessibleTopology
from moorage_server.plugins.volumes.ref_counts import RefCounts
from moorage_server.state.node_masks import NodeMasks
from moorage_server.state.node_table import NodeTable

T = TypeVar("T")


class TopologyGroups(Generic[T]):
    """Objects grouped by topology, with an index from node labels to the groups that may include such a node."""

    def __init__(self, table: NodeTable, masks: NodeMasks) -> None:
        self.groups: dict[AccessibleTopology, dict[str, T]] = {}
        """The objects by topology, and then by name."""
        self.columns = NodeColumns(table, masks)
        """Per-node numbers that the caller derives from the objects. A change invalidates the nodes that it affects."""
        self._by_label: dict[str, RefCounts[str, AccessibleTopology]] = {}
        """By label key and value, the topologies that are indexed under that label."""
        self._unindexed: set[AccessibleTopology] = set()
        """The topologies that may match a node whatever its labels are, so that every node has to try them."""

    def add(self, topology: AccessibleTopology, name: str, item: T) -> None:
        if topology not in self.groups:
            self.groups[topology] = {}
            self._update_label_index(topology, 1)
        self.groups[topology][name] = item
        self.columns.invalidate(topology)

    def remove(self, topology: AccessibleTopology, name: str) -> None:
        group = self.groups[topology]
        del group[name]
        if not group:
            del self.groups[topology]
            self._update_label_index(topology, -1)
        self.columns.invalidate(topology)

    def candidates_for(self, node: Node) -> set[AccessibleTopology]:
        """Every topology that includes the node, and perhaps some that do not. The caller must test each one."""
        found, labels = set(self._unindexed), node.meta.labels
        for key, by_value in self._by_label.items():
            if key in labels:
                found.update(by_value.get(labels[key], ()))
        return found

    def _update_label_index(self, topology: AccessibleTopology, delta: int) -> None:
        for expression in _narrowest_expressions(topology):
            if expression is None:
                if delta > 0:
                    self._unindexed.add(topology)
                else:
                    self._unindexed.discard(topology)
                continue
            by_value = self._by_label.setdefault(expression.key, RefCounts())
            for value in expression.values:
                by_value.count(value, topology, delta)
            if not by_value:
                del self._by_label[expression.key]


def _narrowest_expressions(topology: AccessibleTopology) -> Iterator[Expression | None]:
    """For each selector term, the In expression that probably matches the fewest nodes, or None if it has none."""
    if topology is None:
        yield None
        return
    for term in topology.terms:
        in_expressions = [expression for expression in term.expressions if expression.operator == "In"]
        yield min(in_expressions, key=_breadth, default=None)


def _breadth(expression: Expression) -> tuple[bool, bool, int]:
    """A sort key: labels that name a node come first, zones and regions last, and fewer values before more."""
    names_a_node = expression.key.endswith(("hostname", "node", "nodename"))
    return not names_a_node, expression.key in ZONE_LABELS, len(expression.values)
