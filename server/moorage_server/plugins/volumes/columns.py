"""Per-node values for the volume checks, as NumPy arrays with one row for each node.

The arrays let a check, such as whether a node has room for another volume, run on all nodes at once. They are cached,
and only the rows that a change affects are computed again.

A topology is the node selector that says from which nodes a volume or a storage capacity is accessible.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable

import numpy as np
from numpy.typing import NDArray

from moorage_server.model.caching import BoundedCache
from moorage_server.model.nodes import Node
from moorage_server.plugins.volumes.matching import AccessibleTopology
from moorage_server.state.columns import Mask, resized
from moorage_server.state.node_masks import NodeMasks
from moorage_server.state.node_table import NodeTable

Numbers = NDArray[np.int64]

UNLIMITED = (1 << 63) - 1
"""The largest value that a column can hold."""
_MAX_INVALIDATIONS = 1024
"""After this many changes without a read, a column stops listing them and is computed again in full."""


def accessible_rows(topology: AccessibleTopology, table: NodeTable, masks: NodeMasks) -> Mask:
    """The nodes from which something with this topology is accessible."""
    return table.alive if topology is None else masks.selector(topology)


class _Column:
    __slots__ = ("cursor", "invalidated", "values")

    def __init__(self) -> None:
        self.values: Numbers = np.zeros(0, np.int64)
        self.cursor = -1
        """The position in the node table's log of changes at which the values were last computed."""
        self.invalidated: set[str | AccessibleTopology] | None = None
        """The node names and topologies whose rows are out of date. None means all rows."""


class NodeColumns:
    """A cache of columns, each of which has one number for every node and is brought up to date when it is read."""

    def __init__(self, table: NodeTable, masks: NodeMasks) -> None:
        self._table, self._masks = table, masks
        self._columns: BoundedCache[Hashable, _Column] = BoundedCache(64)

    def invalidate(self, where: str | AccessibleTopology) -> None:
        """In every column, mark as out of date the node of this name, or the nodes in this topology."""
        for column in self._columns.values():
            if column.invalidated is not None:
                column.invalidated.add(where)
                if len(column.invalidated) > _MAX_INVALIDATIONS:
                    column.invalidated = None

    def read(self, key: Hashable, value_of: Callable[[Node], int]) -> Numbers:
        """`value_of(node)` for every node, clamped between -1 and UNLIMITED, and cached under `key`.

        The array is shared, and is valid only until the next change. A row without a node may hold any value.
        """
        table = self._table
        column = self._columns.get(key) or self._columns.remember(key, _Column())
        if column.invalidated is None or column.invalidated or column.cursor != table.changes.cursor:
            column.values = resized(column.values, table.size)
            for row in self._stale_rows(column):
                if (node_state := table.rows[row]) is not None and node_state.node is not None:
                    column.values[row] = max(-1, min(value_of(node_state.node), UNLIMITED))
            column.cursor, column.invalidated = table.changes.cursor, set()
        return column.values

    def _stale_rows(self, column: _Column) -> Iterable[int]:
        rows = self._table.changes.since(column.cursor)
        if rows is None or column.invalidated is None:
            return range(self._table.size)
        for where in column.invalidated:
            if not isinstance(where, str):
                rows.update(np.flatnonzero(accessible_rows(where, self._table, self._masks)).tolist())
            elif node_state := self._table.find(where):
                rows.add(node_state.row)
        return rows
