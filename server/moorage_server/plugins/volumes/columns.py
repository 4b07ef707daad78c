"""The containers that the volume indexes are made of."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from moorage_server.model.caching import BoundedCache
from moorage_server.model.nodes import Node
from moorage_server.model.selectors import Expression
from moorage_server.plugins.volumes.matching import ZONE_LABELS, Reach
from moorage_server.state.columns import Mask, resized
from moorage_server.state.node_masks import NodeMasks
from moorage_server.state.node_table import NodeTable

K = TypeVar("K", bound=Hashable)
V = TypeVar("V", bound=Hashable)
T = TypeVar("T")
Numbers = NDArray[np.int64]

UNLIMITED = (1 << 63) - 1
_MOST_TOUCHES = 1024


class Tally(dict[K, dict[V, int]]):
    """Counts references from keys to values. What falls to zero leaves no trace."""

    __slots__ = ()

    def count(self, key: K, value: V, step: int) -> None:
        values = self.setdefault(key, {})
        if total := values.get(value, 0) + step:
            values[value] = total
        else:
            values.pop(value, None)
            if not values:
                del self[key]


def reach_mask(reach: Reach, table: NodeTable, masks: NodeMasks) -> Mask:
    return table.alive if reach is None else masks.selector(reach)


class _Column:
    __slots__ = ("cursor", "touched", "values")

    def __init__(self) -> None:
        self.values: Numbers = np.zeros(0, np.int64)
        self.cursor = -1
        self.touched: set[str | Reach] | None = None
        """None: every row is out of date."""


class Columns:
    """Numbers for each node, worked out when read, and then only for the rows that a change has touched."""

    def __init__(self, table: NodeTable, masks: NodeMasks) -> None:
        self._table, self._masks = table, masks
        self._columns: BoundedCache[Hashable, _Column] = BoundedCache(64)

    def touch(self, where: str | Reach) -> None:
        """Note a change on the node of this name, or on those within this reach."""
        for column in self._columns.values():
            if column.touched is not None:
                column.touched.add(where)
                if len(column.touched) > _MOST_TOUCHES:
                    column.touched = None

    def read(self, key: Hashable, value_of: Callable[[Node], int]) -> Numbers:
        """The column is shared, and good until the next change. Rows without a node may hold anything."""
        table = self._table
        column = self._columns.get(key) or self._columns.remember(key, _Column())
        if column.touched is None or column.touched or column.cursor != table.changes.cursor:
            column.values = resized(column.values, table.size)
            for row in self._stale_rows(column):
                if (state := table.rows[row]) is not None and state.node is not None:
                    column.values[row] = max(-1, min(value_of(state.node), UNLIMITED))
            column.cursor, column.touched = table.changes.cursor, set()
        return column.values

    def _stale_rows(self, column: _Column) -> Iterable[int]:
        rows = self._table.changes.since(column.cursor)
        if rows is None or column.touched is None:
            return range(self._table.size)
        for where in column.touched:
            if not isinstance(where, str):
                rows.update(np.flatnonzero(reach_mask(where, self._table, self._masks)).tolist())
            elif state := self._table.find(where):
                rows.add(state.row)
        return rows


class Shelf(Generic[T]):
    """Things grouped by their reach, and filed under a label that it requires, so a node finds its few groups."""

    def __init__(self, table: NodeTable, masks: NodeMasks) -> None:
        self.groups: dict[Reach, dict[str, T]] = {}
        self.columns = Columns(table, masks)
        self._by_label: dict[str, Tally[str, Reach]] = {}
        self._unfiled: set[Reach] = set()

    def add(self, reach: Reach, name: str, thing: T) -> None:
        if reach not in self.groups:
            self.groups[reach] = {}
            self._file(reach, 1)
        self.groups[reach][name] = thing
        self.columns.touch(reach)

    def remove(self, reach: Reach, name: str) -> None:
        group = self.groups[reach]
        del group[name]
        if not group:
            del self.groups[reach]
            self._file(reach, -1)
        self.columns.touch(reach)

    def near(self, node: Node) -> set[Reach]:
        """Every group that reaches the node, and perhaps some that do not."""
        found, labels = set(self._unfiled), node.meta.labels
        for key, by_value in self._by_label.items():
            if key in labels:
                found.update(by_value.get(labels[key], ()))
        return found

    def _file(self, reach: Reach, step: int) -> None:
        for anchor in _anchors(reach):
            if anchor is None:
                (self._unfiled.add if step > 0 else self._unfiled.discard)(reach)
                continue
            by_value = self._by_label.setdefault(anchor.key, Tally())
            for value in anchor.values:
                by_value.count(value, reach, step)
            if not by_value:
                del self._by_label[anchor.key]


def _anchors(reach: Reach) -> Iterator[Expression | None]:
    """For each term, the In expression that probably admits the fewest nodes. None if it has none."""
    if reach is None:
        yield None
        return
    for term in reach.terms:
        listing = [expression for expression in term.expressions if expression.operator == "In"]
        yield min(listing, key=_breadth, default=None)


def _breadth(expression: Expression) -> tuple[bool, bool, int]:
    key = expression.key
    return not key.endswith(("hostname", "node", "nodename")), key in ZONE_LABELS, len(expression.values)
