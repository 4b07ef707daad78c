"""How much of each resource is free on each node, as one array for each resource, indexed by the node's row.

Such a NumPy array is called a column, and a row is a node's index in it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage_server.model.caching import BoundedCache
from moorage_server.model.pods import Amounts
from moorage_server.model.resources import PODS
from moorage_server.state.columns import Mask, Scores, resized
from moorage_server.state.node_table import NodeState, NodeTable

_CPU_AND_MEMORY_WEIGHT = 49.5
"""The share of an emptiness score of 100 that CPU and memory each give.

Free pod slots give the remaining point, so that pods which request nothing still spread.
"""
_SCORED = ("cpu", "memory", PODS)
_MIN_ROWS_AT_ONCE = 24
"""For fewer rows, a loop is faster than NumPy."""


class ResourceColumns:
    """A changed row is marked as stale, and is recomputed from the node's exact sums when a column is next read.

    Many pods that arrive or leave together, as in other workers' commits, change the columns at once instead.
    """

    def __init__(self, table: NodeTable) -> None:
        self._table = table
        self._stale: set[int] = set()
        self._free: BoundedCache[str, NDArray[np.int64]] = BoundedCache(64)
        self._min_free: dict[str, int] = {}
        """By resource, a lower bound on what every node has free. It never rises, so it may be lower than need be."""
        self._offers: BoundedCache[str, Mask] = BoundedCache(64)
        self._emptiness: Scores = np.zeros(0, np.float32)
        self._per_cpu: Scores = np.zeros(0, np.float32)
        """The points of emptiness that one unit of CPU costs on each node. `_per_byte` is the same for memory."""
        self._per_byte: Scores = np.zeros(0, np.float32)
        self._allocatable = [np.zeros(0, np.float64) for _ in _SCORED]
        """A column for each of the scored resources, with 1 in place of 0."""
        self._changed_nodes: set[int] = set()

    def node_changed(self, row: int) -> None:
        self._changed_nodes.add(row)
        self._stale.add(row)
        for resource, column in self._offers.items():
            self._offers[resource] = column = resized(column, self._table.size)
            column[row] = _offers(self._table.rows[row], resource)

    def count(self, state: NodeState, requests: Amounts, sign: int) -> None:
        """Add a pod's requests to its node's sums if `sign` is 1, or subtract them if it is -1."""
        state.count(requests, sign)
        self._stale.add(state.row)

    def follow(self, rows: Sequence[int], requests: Sequence[Amounts], sign: int) -> None:
        """Pods have arrived (`sign` is 1) or left (-1), as their nodes' sums show. For many, it does not read those."""
        if len(rows) < _MIN_ROWS_AT_ONCE or not self._can_update_in_bulk():
            self._stale.update(rows)
            return
        kinds: dict[Amounts, int] = {}
        kind_of_pod = np.array([kinds.setdefault(each, len(kinds)) for each in requests])
        # The sums are exact however large they get, but the columns have 64 bits.
        if any(amount * len(rows) >= 2**62 for each in kinds for _, amount in each):
            self._stale.update(rows)
            return
        at, amounts = np.array(rows), [dict(each) for each in kinds]
        # The rows without a node have nothing free, and no score.
        has_node = self._table.alive[at]
        at, kind_of_pod = at[has_node], kind_of_pod[has_node]
        for resource, column in self._free.items():
            wanted = np.array([each.get(resource, 0) + (resource == PODS) for each in amounts], np.int64)[kind_of_pod]
            if sign > 0:
                np.subtract.at(column, at, wanted)
                column[at] = left = np.maximum(column[at], 0)
                self._min_free[resource] = min(self._min_free[resource], int(left.min(initial=2**63 - 1)))
            else:
                # A zero does not say by how much the node was overcommitted.
                self._stale.update(at[(column[at] == 0) & (wanted > 0)].tolist())
                np.add.at(column, at, wanted)
        cpu, memory, pods = (column[at] for column in self._allocatable)
        free_cpu, free_memory, free_pods = (self._free[resource][at] for resource in _SCORED)
        self._emptiness[at] = _emptiness(cpu, memory, pods, free_cpu, free_memory, free_pods)

    def free(self, resource: str) -> NDArray[np.int64]:
        """The free amount on each node, never below zero. Callers must not write to the array."""
        if self._stale:
            self._refresh()
        column = self._free.get(resource)
        if column is None:
            amounts = (_free_on(state, resource) for state in self._table.rows)
            column = self._free.remember(resource, np.fromiter(amounts, np.int64, self._table.size))
            self._min_free = {name: self._min_free.get(name, 0) for name in self._free}
            self._min_free[resource] = int(column[self._table.alive].min(initial=2**63 - 1))
        return column

    def fits_everywhere(self, resource: str, amount: int) -> bool:
        """True only if every node has this much free, which saves comparing them one by one."""
        self.free(resource)
        return amount <= self._min_free[resource]

    def offers(self, resource: str) -> Mask:
        """The nodes that have any of a resource, free or not. Callers must not write to it."""
        column = self._offers.get(resource)
        if column is None:
            column = np.fromiter((_offers(state, resource) for state in self._table.rows), np.bool_)
        return self._offers.remember(resource, resized(column, self._table.size))

    def emptiness(self, cpu: int, memory: int) -> Scores:
        """How empty each node would be with such a pod on it, from 0 to 100, like kube-scheduler's LeastAllocated."""
        if self._stale:
            self._refresh()
        scores: Scores = self._emptiness - self._per_cpu * float(cpu)
        scores -= self._per_byte * float(memory)
        return scores

    def _refresh(self) -> None:
        size = self._table.size
        if len(self._emptiness) != size:
            self._emptiness = resized(self._emptiness, size)
            self._per_cpu, self._per_byte = resized(self._per_cpu, size), resized(self._per_byte, size)
            self._allocatable = [resized(column, size) for column in self._allocatable]
            self._free.update({resource: resized(column, size) for resource, column in self._free.items()})
        for row in self._changed_nodes:
            self._refresh_allocatable(row)
        if len(self._stale) < _MIN_ROWS_AT_ONCE:
            for row in self._stale:
                self._refresh_row(row)
        else:
            self._refresh_rows(list(self._stale))
        self._changed_nodes.clear()
        self._stale.clear()

    def _can_update_in_bulk(self) -> bool:
        """False while the columns that `follow` needs are still to be built, extended or given a changed node."""
        is_current = not self._changed_nodes and len(self._emptiness) == self._table.size
        return is_current and all(resource in self._free for resource in _SCORED)

    def _refresh_allocatable(self, row: int) -> None:
        state = self._table.rows[row]
        if state is not None and state.node is not None:
            cpu, memory, _ = amounts = [state.node.allocatable.get(resource) or 1 for resource in _SCORED]
            self._per_cpu[row], self._per_byte[row] = _CPU_AND_MEMORY_WEIGHT / cpu, _CPU_AND_MEMORY_WEIGHT / memory
            for column, amount in zip(self._allocatable, amounts, strict=True):
                column[row] = amount

    def _refresh_rows(self, rows: list[int]) -> None:
        """The same as `_refresh_row` for each, as after a load or when many pods have left."""
        for column in self._free.values():
            column[rows] = 0
        states = [state for row in rows if (state := self._table.rows[row]) and state.node is not None]
        at = np.array([state.row for state in states], np.intp)
        sums = [(state.existing.allocatable, state.requested) for state in states]
        free = {}
        for resource in {*self._free, *_SCORED}:
            left = [has.get(resource, 0) - used.get(resource, 0) for has, used in sums]
            free[resource] = np.array([amount if amount > 0 else 0 for amount in left], np.int64)
            if resource in self._free:
                self._free[resource][at] = free[resource]
                self._min_free[resource] = min([self._min_free[resource], *left])
        cpu, memory, pods = (column[at] for column in self._allocatable)
        self._emptiness[at] = _emptiness(cpu, memory, pods, *(free[resource] for resource in _SCORED))

    def _refresh_row(self, row: int) -> None:
        state = self._table.rows[row]
        if state is None or state.node is None:
            for column in self._free.values():
                column[row] = 0
            return
        allocatable, requested, min_free = state.node.allocatable, state.requested, self._min_free
        for resource, column in self._free.items():
            free = allocatable.get(resource, 0) - requested.get(resource, 0)
            column[row] = free if free > 0 else 0
            if free < min_free[resource]:
                min_free[resource] = free
        cpu, memory, pods = allocatable.get("cpu", 0), allocatable.get("memory", 0), allocatable.get(PODS, 0)
        self._emptiness[row] = _emptiness(
            cpu or 1,
            memory or 1,
            pods or 1,
            max(cpu - requested.get("cpu", 0), 0),
            max(memory - requested.get("memory", 0), 0),
            max(pods - requested.get(PODS, 0), 0),
        )


def _emptiness(cpu: Any, memory: Any, pods: Any, free_cpu: Any, free_memory: Any, free_pods: Any) -> Any:
    """The arguments are all numbers or all arrays. Both ways must give the same, or workers would score differently."""
    return _CPU_AND_MEMORY_WEIGHT / cpu * free_cpu + _CPU_AND_MEMORY_WEIGHT / memory * free_memory + free_pods / pods


def _free_on(state: NodeState | None, resource: str) -> int:
    if state is None or state.node is None:
        return 0
    return max(state.node.allocatable.get(resource, 0) - state.requested.get(resource, 0), 0)


def _offers(state: NodeState | None, resource: str) -> bool:
    return state is not None and state.node is not None and state.node.allocatable.get(resource, 0) > 0
