"""The cluster's nodes as a table, so that NumPy can filter and score all of them at once.

Each node has a row number, and each property of the nodes is a column, an array indexed by row. Which row a node gets
depends on the order in which this server process saw the nodes, so no answer may depend on the order of rows. A hold
is the room that Reserve keeps for one pod until it is bound.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from hashlib import blake2b
from typing import Generic, TypeVar

import numpy as np

from moorage_server.model.base import Value
from moorage_server.model.caching import BoundedCache
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Amounts, Pod
from moorage_server.model.resources import PODS, without
from moorage_server.model.selectors import Taint
from moorage_server.state.columns import ChangeLog, Ids, Mask, resized
from moorage_server.state.outlines import OutlinedPod
from moorage_server.state.records import Hold, Phase, Record

T = TypeVar("T", bound=Hashable)


class PodInfo(Value, frozen=True):
    """A pod that takes room on a node, because it is bound there or Reserve holds room for it there."""

    pod: Pod
    node: str
    requests: Amounts
    """What it takes of the node's allocatable resources."""
    hold: Hold | None = None
    """None if Kubernetes has the pod as bound."""


def pod_info_of(record: Record | None, minor: int) -> PodInfo | None:
    """The pod that a record places on a node, counted as in Kubernetes 1.<minor>.

    None for a pending or finished pod, or a hold whose pod is bound.
    """
    if type(record) is Hold:
        if record.phase is not Phase.BOUND:
            return PodInfo(record.pod, record.node, record.requests, record)
    elif type(record) is Pod and record.node and not record.finished:
        return PodInfo(record, record.node, without(record.requests_in(minor), record.extended_by_claim))
    return None


def footprint(pod_info: PodInfo) -> tuple[object, ...]:
    """Everything about a placed pod that can affect another pod's placement. Its status, for example, cannot."""
    pod = pod_info.pod
    meta = pod.meta
    return (
        (pod_info.node, pod_info.requests, pod_info.hold.groups if pod_info.hold else None),
        (meta.labels, meta.annotations, meta.deleting, pod.ports, pod.topology, pod.volumes),
    )


class NodeState:
    """One row: a node and the pods on it. It exists while the node does, or while any pod names that node."""

    __slots__ = ("_decode", "_requested", "_summed", "decoded_pods", "name", "node", "row", "undecoded_pods")

    def __init__(self, name: str, row: int, decode: Callable[[str], None]) -> None:
        self.name = name
        self.row = row
        self.node: Node | None = None
        self.decoded_pods: dict[str, PodInfo] = {}
        self.undecoded_pods: list[OutlinedPod] = []
        """New ones are appended, and added to `requested` when that is next read."""
        self._decode = decode
        self._requested: dict[str, int] = {}
        self._summed = 0
        """How many of `undecoded_pods` are included in `_requested`."""

    @property
    def requested(self) -> dict[str, int]:
        """The sum of the pods' requests, by resource."""
        if self._summed < len(self.undecoded_pods):
            self._sum_undecoded()
        return self._requested

    @property
    def pods(self) -> Mapping[str, PodInfo]:
        """By record key, not by pod key: a pod may be held while an older one of its name is still bound."""
        while self.undecoded_pods:
            self._decode(self.undecoded_pods[0].key)
        return self.decoded_pods

    def holds(self) -> list[Hold]:
        """The holds that take room here. Unlike `pods`, it decodes no bound pod."""
        for pod in [pod for pod in self.undecoded_pods if pod.reservation is not None]:
            self._decode(pod.key)
        return [pod_info.hold for pod_info in self.decoded_pods.values() if pod_info.hold]

    def count(self, requests: Amounts, sign: int) -> None:
        """Add one pod to `requested` if `sign` is 1, or subtract it if it is -1. ResourceColumns must be told too."""
        requested = self.requested
        for resource, amount in ((PODS, 1), *requests):
            if total := requested.get(resource, 0) + sign * amount:
                requested[resource] = total
            else:
                del requested[resource]

    def remove_undecoded(self, pod: OutlinedPod) -> None:
        """Its requests stay in `requested`."""
        self._sum_undecoded()
        self.undecoded_pods.remove(pod)
        self._summed -= 1

    def _sum_undecoded(self) -> None:
        requested, new = self._requested, self.undecoded_pods[self._summed :]
        if new:
            requested[PODS] = requested.get(PODS, 0) + len(new)
        for pod in new:
            for resource, amount in pod.outline.requests:
                requested[resource] = requested.get(resource, 0) + amount
        self._summed += len(new)

    @property
    def existing(self) -> Node:
        """The node, for a caller that knows that it exists."""
        assert self.node is not None
        return self.node


class PropertyColumn(Generic[T]):
    """One property of the nodes, such as a label, as a column of small numbers: a row's value is `values[ids[row]]`.

    Id 0 stands for None, which is also the value of rows without a node.
    """

    __slots__ = ("_cursor", "_read", "id_of", "ids", "values")

    def __init__(self, read: Callable[[Node], T | None]) -> None:
        self._read = read
        self._cursor = -1
        self.ids: Ids = np.zeros(0, np.int32)
        self.values: list[T | None] = [None]
        """May also hold values that no node has any more."""
        self.id_of: dict[T | None, int] = {None: 0}

    def where(self, accepts: Callable[[T | None], bool]) -> Mask:
        """The rows whose value is accepted. `accepts` is called once for each distinct value."""
        accepted = np.fromiter(map(accepts, self.values), np.bool_, len(self.values))
        return accepted.take(self.ids)

    def refresh(self, table: NodeTable) -> None:
        """Update the rows that have changed since the last refresh."""
        if self._cursor == table.changes.cursor:
            return
        rows = table.changes.since(self._cursor)
        # Start again if the log does not reach back far enough, or if most of the values belong to no node any more.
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
    """Every column has `size` rows, some of which have no node. `size` only grows."""

    def __init__(self, decode: Callable[[str], None] = lambda _: None) -> None:
        """`decode` decodes the record with a key, which moves it among its node's `decoded_pods`."""
        self._decode = decode
        self.size = 0
        self.rows: list[NodeState | None] = []
        self.by_name: dict[str, NodeState] = {}
        self.count = 0
        """How many nodes exist."""
        self.alive: Mask = np.zeros(0, np.bool_)
        """True for the rows whose node exists."""
        self.name_hashes = np.zeros(0, np.uint64)
        """A hash of each name, to break ties the same way in every server process."""
        self.changes = ChangeLog()
        """The rows that are new, or whose node came, went, or changed its labels, taints, cordon or features."""
        self._free_rows: list[int] = []
        self._labels: BoundedCache[str, PropertyColumn[str]] = BoundedCache(256)
        self._taints: PropertyColumn[tuple[tuple[Taint, ...], bool]] = PropertyColumn(
            lambda n: (n.taints, n.unschedulable)
        )
        self._declared: PropertyColumn[frozenset[str]] = PropertyColumn(lambda n: n.declared_features)

    def at(self, row: int) -> NodeState:
        state = self.rows[row]
        assert state is not None
        return state

    def find(self, name: str) -> NodeState | None:
        """The row of the node with this name, if that node exists."""
        state = self.by_name.get(name)
        return state if state is not None and state.node is not None else None

    def label(self, key: str) -> PropertyColumn[str]:
        """Each node's value of a label."""
        column = self._labels.get(key) or self._labels.remember(key, PropertyColumn(lambda n: n.meta.labels.get(key)))
        column.refresh(self)
        return column

    def taints(self) -> PropertyColumn[tuple[tuple[Taint, ...], bool]]:
        """Each node's taints, and whether it is cordoned."""
        self._taints.refresh(self)
        return self._taints

    def declaring(self, feature: str) -> Mask:
        """A mask of the nodes that list a feature in status.declaredFeatures."""
        self._declared.refresh(self)
        return self._declared.where(lambda features: features is not None and feature in features)

    def named(self, names: list[str] | tuple[str, ...] | frozenset[str]) -> Mask:
        """A mask of the nodes with these names."""
        mask = np.zeros(self.size, np.bool_)
        mask[[state.row for name in names if (state := self.find(name))]] = True
        return mask

    def open_row(self, name: str) -> NodeState:
        """The row for this node name, which is assigned if there is none yet."""
        if (state := self.by_name.get(name)) is None:
            if not self._free_rows:
                self._grow()
            state = self.by_name[name] = NodeState(name, self._free_rows.pop(), self._decode)
            self.rows[state.row] = state
            self.name_hashes[state.row] = int.from_bytes(blake2b(name.encode(), digest_size=8).digest())
        return state

    def close_row_if_unused(self, state: NodeState) -> None:
        if state.node is None and not state.decoded_pods and not state.undecoded_pods:
            del self.by_name[state.name]
            self.rows[state.row] = None
            self._free_rows.append(state.row)

    def set_node(self, state: NodeState, node: Node | None) -> None:
        old, state.node = state.node, node
        self.alive[state.row] = node is not None
        if old is None and node is not None:
            self.count += 1
        elif old is not None and node is None:
            self.count -= 1
        if old is None or node is None or _cached_properties(old) != _cached_properties(node):
            self.changes.note(state.row)

    def _grow(self) -> None:
        # Empty rows slow every vector operation, so growth is modest.
        size = self.size + self.size // 16 + 16
        self._free_rows.extend(reversed(range(self.size, size)))
        self.rows.extend([None] * (size - self.size))
        self.alive, self.name_hashes = resized(self.alive, size), resized(self.name_hashes, size)
        for row in range(self.size, size):
            self.changes.note(row)
        self.size = size


def _cached_properties(node: Node) -> tuple[object, ...]:
    return node.meta.labels, node.taints, node.unschedulable, node.declared_features
