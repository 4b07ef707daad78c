"""Tracks which resource pools each node can reach, for the device index.

A node gets its devices from two locations. Its local pools name it in nodeName, and are filed under its row (its
position in the node table). Shared pools, which may reach several nodes, are filed under a shared pool group: a set of
nodes that match the same reaches. A reach is the nodeName, nodeSelector or allNodes field of a slice or a device. With
groups, allocating from a pool that thousands of nodes reach updates one entry instead of thousands.

Each location has a list of sections. A section is the part of one pool that the location's nodes can reach.
"""

from __future__ import annotations

from collections import Counter
from typing import Protocol

import numpy as np

from moorage_server.model.node_selection import selects
from moorage_server.model.nodes import Node
from moorage_server.model.slices import NodeAvailability
from moorage_server.plugins.dra.allocator.pools import SKIPPING_NODES, PoolSection, ResourcePool
from moorage_server.state.columns import ChangeLog, Ids, resized
from moorage_server.state.node_masks import NodeMasks
from moorage_server.state.node_table import NodeTable

_SLACK = 64
"""Added to the thresholds for rebuilding the groups, so that small clusters do not rebuild all the time."""


class PoolLocations(Protocol):
    """What LocalPools and SharedPoolGroups have in common. A location is a row in one, and a group in the other."""

    log: ChangeLog
    """The locations whose sections, or the usage of whose sections, changed."""

    @property
    def size(self) -> int: ...

    def sections(self, location: int) -> tuple[PoolSection, ...]:
        """In the order in which Kubernetes tries pools. It returns the same tuple object until the sections change."""
        ...


class LocalPools:
    """The pools that belong to a single node, by that node's row."""

    def __init__(self, table: NodeTable) -> None:
        self.log = ChangeLog()
        self.drivers: Counter[str] = Counter()
        """How many of these pools each driver has."""
        self._table = table
        self._cursor = table.changes.cursor
        self._sections: dict[str, tuple[PoolSection, ...]] = {}
        """By node name, since a node's slices may arrive before the node has a row."""
        self._skipping: set[ResourcePool] = set()
        """The pools whose section depends on the node's declared features."""

    @property
    def size(self) -> int:
        return self._table.size

    def sections(self, location: int) -> tuple[PoolSection, ...]:
        node_state = self._table.rows[location]
        return () if node_state is None or node_state.node is None else self._sections.get(node_state.name, ())

    def add(self, pool: ResourcePool) -> None:
        reaches = frozenset(pool.by_reach)
        if pool.skips_node_operations:
            self._skipping.add(pool)
            if self.can_skip(pool.node):
                reaches |= {SKIPPING_NODES}
        sections = (*self._sections.get(pool.node, ()), pool.section(reaches))
        self._sections[pool.node] = tuple(sorted(sections, key=lambda section: section.sort_key))
        self.drivers[pool.driver] += 1
        self.mark_changed(pool.node)

    def remove(self, pool: ResourcePool) -> None:
        if rest := tuple(section for section in self._sections.pop(pool.node) if section.pool is not pool):
            self._sections[pool.node] = rest
        self._skipping.discard(pool)
        self.drivers -= Counter([pool.driver])
        self.mark_changed(pool.node)

    def can_skip(self, node: str) -> bool:
        """Whether a node can use devices with skipNodeOperations."""
        node_state = self._table.find(node)
        return node_state is not None and _matches(node_state.existing, SKIPPING_NODES)

    def mark_changed(self, node: str) -> None:
        if (node_state := self._table.by_name.get(node)) is not None:
            self.log.note(node_state.row)

    def sync(self) -> None:
        """Copy the node table's changes into the log, since a row may have gained or lost its node."""
        changes = self._table.changes
        if self._cursor == changes.cursor:
            return
        rows = changes.since(self._cursor)
        if rows is None:
            self.log.note_all()
        else:
            for row in rows:
                self.log.note(row)
        self._cursor = changes.cursor
        if self._skipping:
            pools = self._skipping if rows is None else {each.pool for row in rows for each in self.sections(row)}
            for pool in pools & self._skipping:
                self.remove(pool)
                self.add(pool)


class SharedPoolGroups:
    """The pools that may reach several nodes, by group of nodes. Call `sync` before reading.

    Group 0 has the nodes that match no reach. Groups and reaches that are no longer used are kept until they outnumber
    the rest, and then everything is rebuilt.
    """

    def __init__(self, table: NodeTable, masks: NodeMasks) -> None:
        self.log = ChangeLog()
        self.drivers: Counter[str] = Counter()
        """How many of these pools each driver has."""
        self.pools: dict[NodeAvailability, set[ResourcePool]] = {}
        self.group_of_row: Ids = np.zeros(0, np.int32)
        self._table = table
        self._masks = masks
        self._cursor = -1
        self._pending: set[NodeAvailability] = set()
        """New reaches that have not been matched against the nodes yet."""
        self._groups_of: dict[NodeAvailability, list[int]] = {}
        """For each reach that `group_of_row` accounts for, the groups that match it."""
        self._reaches: list[frozenset[NodeAvailability]] = [frozenset()]
        """For each group, the reaches that its nodes match."""
        self._group_ids: dict[frozenset[NodeAvailability], int] = {frozenset(): 0}
        self._sections: dict[int, tuple[PoolSection, ...]] = {}

    @property
    def size(self) -> int:
        return len(self._reaches)

    def sections(self, location: int) -> tuple[PoolSection, ...]:
        if (cached := self._sections.get(location)) is not None:
            return cached
        reaches_by_pool: dict[ResourcePool, set[NodeAvailability]] = {}
        for reach in self._reaches[location]:
            for pool in self.pools.get(reach, ()):
                reaches_by_pool.setdefault(pool, set()).add(reach)
        sections = [
            pool.section(frozenset(reaches)) for pool, reaches in reaches_by_pool.items() if reaches != {SKIPPING_NODES}
        ]
        sections.sort(key=lambda section: section.sort_key)
        for section in sections:
            section.groups.add(location)
        self._sections[location] = tuple(sections)
        return self._sections[location]

    def add(self, pool: ResourcePool) -> None:
        self.drivers[pool.driver] += 1
        for reach in _reaches_of(pool):
            self.pools.setdefault(reach, set()).add(pool)
            if reach not in self._groups_of:
                self._pending.add(reach)
            self._invalidate(reach)

    def remove(self, pool: ResourcePool) -> None:
        self.drivers -= Counter([pool.driver])
        for reach in _reaches_of(pool):
            self.pools[reach].remove(pool)
            if not self.pools[reach]:
                del self.pools[reach]
                self._pending.discard(reach)
            self._invalidate(reach)

    def sync(self) -> None:
        """Bring `group_of_row` up to date with the nodes and the pools."""
        table = self._table
        if self._cursor == table.changes.cursor and not self._pending:
            return
        rows = table.changes.since(self._cursor)
        self._cursor = table.changes.cursor
        if rows is None or self._should_rebuild(len(rows)):
            self._rebuild()
            return
        self.group_of_row = resized(self.group_of_row, table.size)
        for row in rows:
            node_state = table.rows[row]
            node = node_state.node if node_state is not None else None
            matched = [reach for reach in self._groups_of if _matches(node, reach)] if node is not None else []
            self.group_of_row[row] = self._group_for(frozenset(matched))
        self._split_by_pending()

    def _should_rebuild(self, changed_rows: int) -> bool:
        """Whether so much has changed, or so much is unused, that starting again is better than updating."""
        return (
            # In turn: many nodes changed, most reaches are new, most reaches are unused, most groups are empty.
            changed_rows > self._table.size // 8 + _SLACK
            or len(self._pending) > len(self._groups_of)
            or len(self._groups_of) > 2 * len(self.pools) + _SLACK
            or self.size > 2 * self._table.size + _SLACK
        )

    def _invalidate(self, reach: NodeAvailability) -> None:
        for group in self._groups_of.get(reach, ()):
            self._sections.pop(group, None)
            self.log.note(group)

    def _group_for(self, reaches: frozenset[NodeAvailability]) -> int:
        """The group of the nodes that match exactly these reaches. It is created if necessary."""
        if (group := self._group_ids.get(reaches)) is None:
            group = self._group_ids[reaches] = len(self._reaches)
            self._reaches.append(reaches)
            for reach in reaches:
                self._groups_of[reach].append(group)
            self.log.note(group)
        return group

    def _split_by_pending(self) -> None:
        """For each new reach, move the nodes that match it to a group that has this reach as well as their others."""
        for reach in self._pending:
            self._groups_of[reach] = []
            rows = self._rows_matching(reach)
            old_groups, inverse = np.unique(self.group_of_row[rows], return_inverse=True)
            new_groups = [self._group_for(self._reaches[group] | {reach}) for group in old_groups.tolist()]
            self.group_of_row[rows] = np.array(new_groups, np.int32)[inverse]
        self._pending.clear()

    def _rows_matching(self, reach: NodeAvailability) -> np.typing.NDArray[np.intp]:
        if reach.node:
            node_state = self._table.find(reach.node)
            return np.array([node_state.row] if node_state else [], np.intp)
        if reach.selector is not None:
            return np.flatnonzero(self._masks.selector(reach.selector))
        if reach.feature:
            return np.flatnonzero(self._table.declaring(reach.feature))
        return np.flatnonzero(self._table.alive & reach.all_nodes)

    def _rebuild(self) -> None:
        self.group_of_row = np.zeros(self._table.size, np.int32)
        self._reset({})
        self._pending = set(self.pools)
        self._split_by_pending()
        # Adding the reaches one at a time leaves empty groups behind, so number the groups again without them.
        groups, inverse = np.unique(self.group_of_row, return_inverse=True)
        kept = [self._reaches[group] for group in groups.tolist()]
        self._reset({reach: [] for reach in self.pools})
        self.group_of_row = np.array([self._group_for(reaches) for reaches in kept], np.int32)[inverse]
        for pool in {pool for pools in self.pools.values() for pool in pools}:
            pool.sections.clear()  # They refer to the old group numbers.
        self.log.note_all()

    def _reset(self, groups_of: dict[NodeAvailability, list[int]]) -> None:
        self._groups_of = groups_of
        self._reaches = [frozenset()]
        self._group_ids = {frozenset(): 0}
        self._sections = {}


def _reaches_of(pool: ResourcePool) -> list[NodeAvailability]:
    return [*pool.by_reach, SKIPPING_NODES] if pool.skips_node_operations else list(pool.by_reach)


def _matches(node: Node, reach: NodeAvailability) -> bool:
    if reach.feature:
        return reach.feature in node.declared_features
    if reach.selector is not None:
        return selects(reach.selector, node)
    return reach.all_nodes or reach.node == node.meta.name
