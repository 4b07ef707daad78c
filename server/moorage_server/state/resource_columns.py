"""How much of each resource is free on each node, as one array for each resource, indexed by the node's row.

Such a NumPy array is called a column, and a row is a node's index in it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from moorage_server.model.caching import BoundedCache
from moorage_server.model.resources import PODS
from moorage_server.state.columns import Mask, Scores, resized
from moorage_server.state.node_table import NodeState, NodeTable

_CPU_AND_MEMORY_WEIGHT = 49.5
"""The share of an emptiness score of 100 that CPU and memory each give.

Free pod slots give the remaining point, so that pods which request nothing still spread.
"""
_MIN_ROWS_AT_ONCE = 24


class ResourceColumns:
    """A changed row is marked as stale, and is recomputed from the node's exact sums when a column is next read."""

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

    def node_changed(self, row: int) -> None:
        self._stale.add(row)
        for resource, column in self._offers.items():
            self._offers[resource] = column = resized(column, self._table.size)
            column[row] = _offers(self._table.rows[row], resource)

    def count(self, state: NodeState, requests: Iterable[tuple[str, int]], sign: int, pods: int = 1) -> None:
        """Add the requests of that many pods to their node's sums if `sign` is 1, or subtract them if it is -1."""
        requested = state.requested
        for resource, amount in ((PODS, pods), *requests):
            if total := requested.get(resource, 0) + sign * amount:
                requested[resource] = total
            else:
                del requested[resource]
        self._stale.add(state.row)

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
            self._free.update({resource: resized(column, size) for resource, column in self._free.items()})
        if len(self._stale) < _MIN_ROWS_AT_ONCE:
            for row in self._stale:
                self._refresh_row(row)
        else:
            self._refresh_rows(np.fromiter(self._stale, np.intp, len(self._stale)))
        self._stale.clear()

    def _refresh_rows(self, rows: NDArray[np.intp]) -> None:
        """Gives exactly what `_refresh_row` gives for each row, and is faster for many, as after others' commits."""
        for column in self._free.values():
            column[rows] = 0
        rows = rows[self._table.alive[rows]]
        states = cast("list[Any]", self._table.rows)
        sums = [((state := states[row]).node.allocatable, state.requested) for row in rows.tolist()]
        free = {}
        for resource in {*self._free, "cpu", "memory", PODS}:
            amounts = [left if (left := has.get(resource, 0) - used.get(resource, 0)) > 0 else 0 for has, used in sums]
            free[resource] = np.array(amounts, np.int64)
        for resource, column in self._free.items():
            column[rows] = free[resource]
            self._min_free[resource] = int(free[resource].min(initial=self._min_free[resource]))
        cpu, memory, pods = (
            np.array([has.get(resource) or 1 for has, _ in sums], np.float64) for resource in ("cpu", "memory", PODS)
        )
        self._per_cpu[rows] = per_cpu = _CPU_AND_MEMORY_WEIGHT / cpu
        self._per_byte[rows] = per_byte = _CPU_AND_MEMORY_WEIGHT / memory
        self._emptiness[rows] = per_cpu * free["cpu"] + per_byte * free["memory"] + free[PODS] / pods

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
        self._per_cpu[row] = per_cpu = _CPU_AND_MEMORY_WEIGHT / (cpu or 1)
        self._per_byte[row] = per_byte = _CPU_AND_MEMORY_WEIGHT / (memory or 1)
        self._emptiness[row] = (
            per_cpu * max(cpu - requested.get("cpu", 0), 0)
            + per_byte * max(memory - requested.get("memory", 0), 0)
            + max(pods - requested.get(PODS, 0), 0) / (pods or 1)
        )


def _free_on(state: NodeState | None, resource: str) -> int:
    if state is None or state.node is None:
        return 0
    return max(state.node.allocatable.get(resource, 0) - state.requested.get(resource, 0), 0)


def _offers(state: NodeState | None, resource: str) -> bool:
    return state is not None and state.node is not None and state.node.allocatable.get(resource, 0) > 0
