"""Nodes as rows of columns.

Which row a node has depends on a replica's past, so no answer may depend on the order of rows.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from hashlib import blake2b
from typing import Generic, TypeVar

import numpy as np

from moorage_server.model.base import Value
from moorage_server.model.caching import BoundedCache
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Amounts, Pod
from moorage_server.model.resources import without
from moorage_server.model.selectors import Taint
from moorage_server.state.columns import ChangeLog, Ids, Mask, resized
from moorage_server.state.records import Hold, Phase, Record

T = TypeVar("T", bound=Hashable)


class PodInfo(Value, frozen=True):
    """A pod that takes room on a node, because it is bound there or held there."""

    pod: Pod
    node: str
    requests: Amounts
    """What it takes of the node's allocatable."""
    hold: Hold | None = None
    """None if the pod is observed as bound."""


def pod_info_of(record: Record | None) -> PodInfo | None:
    """What a record puts on a node, if anything."""
    if type(record) is Hold:
        if record.phase is not Phase.BOUND:
            return PodInfo(record.pod, record.node, without(record.pod.requests, record.by_claim), record)
    elif type(record) is Pod and record.node and not record.finished:
        return PodInfo(record, record.node, without(record.requests, record.extended_by_claim))
    return None


def footprint(pod_info: PodInfo) -> tuple[object, ...]:
    """What other decisions can see of a placed pod. A change of status alone conflicts with nothing."""
    pod = pod_info.pod
    meta = pod.meta
    return (
        (pod_info.node, pod_info.requests, pod_info.hold.groups if pod_info.hold else None),
        (meta.labels, meta.annotations, meta.deleting, pod.ports, pod.topology, pod.volumes),
    )


class NodeState:
    """One row. It exists while the node does, or while any pod is on a node of that name."""

    __slots__ = ("name", "node", "pods", "requested", "row")

    def __init__(self, name: str, row: int) -> None:
        self.name = name
        self.row = row
        self.node: Node | None = None
        self.pods: dict[str, PodInfo] = {}
        """By record key, not by pod key: a pod may be held while an older one of its name is still bound."""
        self.requested: dict[str, int] = {}

    @property
    def existing(self) -> Node:
        """The node of a row that is alive."""
        assert self.node is not None
        return self.node


class Category(Generic[T]):
    """One property of the nodes, as small numbers: `values[ids[row]]`. Id 0 is None, which empty rows have too."""

    __slots__ = ("_cursor", "_read", "id_of", "ids", "values")

    def __init__(self, read: Callable[[Node], T | None]) -> None:
        self._read = read
        self._cursor = -1
        self.ids: Ids = np.zeros(0, np.int32)
        self.values: list[T | None] = [None]
        """May also hold values that no node has any more."""
        self.id_of: dict[T | None, int] = {None: 0}

    def where(self, accepts: Callable[[T | None], bool]) -> Mask:
        """The rows whose value is accepted. Each distinct value is asked about once."""
        verdicts = np.fromiter(map(accepts, self.values), np.bool_, len(self.values))
        return verdicts.take(self.ids)

    def refresh(self, table: NodeTable) -> None:
        if self._cursor == table.changes.cursor:
            return
        rows = table.changes.since(self._cursor)
        if rows is None or len(self.values) > 2 * table.size:
            rows = set(range(table.size))
            self.values, self.id_of = [None], {None: 0}
        self.ids = resized(self.ids, table.size)
        for row in rows:
            state = table.rows[row]
            value = self._read(state.node) if state is not None and state.node is not None else None
            if (number := self.id_of.get(value)) is None:
                number = self.id_of[value] = len(self.values)
                self.values.append(value)
            self.ids[row] = number
        self._cursor = table.changes.cursor


class NodeTable:
    """Every column has `size` rows. `size` only grows, and `changes` moves whenever it does."""

    def __init__(self) -> None:
        self.size = 0
        self.rows: list[NodeState | None] = []
        self.by_name: dict[str, NodeState] = {}
        self.count = 0
        """How many nodes exist."""
        self.alive: Mask = np.zeros(0, np.bool_)
        self.salt = np.zeros(0, np.uint64)
        """A hash of each name, to break ties the same way in every replica."""
        self.changes = ChangeLog()
        """Rows whose node came, went, or changed its labels, taints or cordon. A cache may key on its cursor."""
        self._spare: list[int] = []
        self._labels: BoundedCache[str, Category[str]] = BoundedCache(256)
        self._taints: Category[tuple[tuple[Taint, ...], bool]] = Category(lambda n: (n.taints, n.unschedulable))

    def at(self, row: int) -> NodeState:
        state = self.rows[row]
        assert state is not None
        return state

    def find(self, name: str) -> NodeState | None:
        """The row of a node that exists."""
        state = self.by_name.get(name)
        return state if state is not None and state.node is not None else None

    def label(self, key: str) -> Category[str]:
        column = self._labels.get(key) or self._labels.remember(key, Category(lambda n: n.meta.labels.get(key)))
        column.refresh(self)
        return column

    def taints(self) -> Category[tuple[tuple[Taint, ...], bool]]:
        """Each node's taints, and whether it is cordoned."""
        self._taints.refresh(self)
        return self._taints

    def named(self, names: list[str] | tuple[str, ...] | frozenset[str]) -> Mask:
        mask = np.zeros(self.size, np.bool_)
        mask[[state.row for name in names if (state := self.find(name))]] = True
        return mask

    def open_row(self, name: str) -> NodeState:
        if (state := self.by_name.get(name)) is None:
            if not self._spare:
                self._grow()
            state = self.by_name[name] = NodeState(name, self._spare.pop())
            self.rows[state.row] = state
            self.salt[state.row] = int.from_bytes(blake2b(name.encode(), digest_size=8).digest())
        return state

    def close_row_if_unused(self, state: NodeState) -> None:
        if state.node is None and not state.pods:
            del self.by_name[state.name]
            self.rows[state.row] = None
            self._spare.append(state.row)

    def set_node(self, state: NodeState, node: Node | None) -> None:
        old, state.node = state.node, node
        self.alive[state.row] = node is not None
        self.count += (node is not None) - (old is not None)
        if old is None or node is None or _placement_traits(old) != _placement_traits(node):
            self.changes.note(state.row)

    def _grow(self) -> None:
        # Empty rows slow every vector operation, so growth is modest.
        size = self.size + self.size // 16 + 16
        self._spare.extend(reversed(range(self.size, size)))
        self.rows.extend([None] * (size - self.size))
        self.alive, self.salt = resized(self.alive, size), resized(self.salt, size)
        for row in range(self.size, size):
            self.changes.note(row)
        self.size = size


def _placement_traits(node: Node) -> tuple[object, ...]:
    return node.meta.labels, node.taints, node.unschedulable
