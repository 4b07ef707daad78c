"""Which pools reach which nodes.

A node's devices come from two sites: its row, which has the pools that are its alone, and its zone, which has the
rest. Nodes that meet the same reaches share a zone, so a change to a pool that they all reach is one change.
"""

from __future__ import annotations

from collections import Counter
from typing import Protocol

import numpy as np

from moorage_server.model.node_selection import selects
from moorage_server.model.nodes import Node
from moorage_server.model.slices import Reach
from moorage_server.plugins.dra.allocator.pools import Pool, Section
from moorage_server.state.columns import ChangeLog, Ids, resized
from moorage_server.state.node_masks import NodeMasks
from moorage_server.state.node_table import NodeTable

_FEW = 64


class Sites(Protocol):
    log: ChangeLog
    """The sites whose sections, or the usage of those, changed."""

    @property
    def size(self) -> int: ...

    def sections(self, site: int) -> tuple[Section, ...]:
        """In Kubernetes' order. The same tuple for as long as the sections are the same."""
        ...


class RowSites:
    def __init__(self, table: NodeTable) -> None:
        self.log = ChangeLog()
        self.drivers: Counter[str] = Counter()
        self._table = table
        self._cursor = table.changes.cursor
        self._sections: dict[str, tuple[Section, ...]] = {}

    @property
    def size(self) -> int:
        return self._table.size

    def sections(self, site: int) -> tuple[Section, ...]:
        state = self._table.rows[site]
        return () if state is None or state.node is None else self._sections.get(state.name, ())

    def add(self, pool: Pool) -> None:
        sections = (*self._sections.get(pool.node, ()), pool.section(frozenset(pool.by_reach)))
        self._sections[pool.node] = tuple(sorted(sections, key=lambda section: section.order))
        self.drivers[pool.driver] += 1
        self.note(pool.node)

    def remove(self, pool: Pool) -> None:
        if rest := tuple(section for section in self._sections.pop(pool.node) if section.pool is not pool):
            self._sections[pool.node] = rest
        self.drivers -= Counter([pool.driver])
        self.note(pool.node)

    def note(self, node: str) -> None:
        if (state := self._table.by_name.get(node)) is not None:
            self.log.note(state.row)

    def sync(self) -> None:
        changes = self._table.changes
        if self._cursor == changes.cursor:
            return
        rows = changes.since(self._cursor)
        if rows is None:
            self.log.note_all()
        for row in rows or ():
            self.log.note(row)
        self._cursor = changes.cursor


class ZoneSites:
    """Zone 0 meets no reach. Zones and reaches that fall out of use stay until they outnumber the rest."""

    def __init__(self, table: NodeTable, masks: NodeMasks) -> None:
        self.log = ChangeLog()
        self.drivers: Counter[str] = Counter()
        self.pools: dict[Reach, set[Pool]] = {}
        self.of_row: Ids = np.zeros(0, np.int32)
        self._table = table
        self._masks = masks
        self._cursor = -1
        self._pending: set[Reach] = set()
        self._zones_of: dict[Reach, list[int]] = {}
        """The reaches that `of_row` accounts for."""
        self._members: list[frozenset[Reach]] = [frozenset()]
        self._ids: dict[frozenset[Reach], int] = {frozenset(): 0}
        self._sections: dict[int, tuple[Section, ...]] = {}

    @property
    def size(self) -> int:
        return len(self._members)

    def sections(self, site: int) -> tuple[Section, ...]:
        if (known := self._sections.get(site)) is not None:
            return known
        met: dict[Pool, set[Reach]] = {}
        for reach in self._members[site]:
            for pool in self.pools.get(reach, ()):
                met.setdefault(pool, set()).add(reach)
        sections = sorted((pool.section(frozenset(own)) for pool, own in met.items()), key=lambda each: each.order)
        for section in sections:
            section.zones.add(site)
        self._sections[site] = tuple(sections)
        return self._sections[site]

    def add(self, pool: Pool) -> None:
        self.drivers[pool.driver] += 1
        for reach in pool.by_reach:
            self.pools.setdefault(reach, set()).add(pool)
            if reach not in self._zones_of:
                self._pending.add(reach)
            self._forget(reach)

    def remove(self, pool: Pool) -> None:
        self.drivers -= Counter([pool.driver])
        for reach in pool.by_reach:
            self.pools[reach].remove(pool)
            if not self.pools[reach]:
                del self.pools[reach]
                self._pending.discard(reach)
            self._forget(reach)

    def sync(self) -> None:
        table = self._table
        if self._cursor == table.changes.cursor and not self._pending:
            return
        rows = table.changes.since(self._cursor)
        self._cursor = table.changes.cursor
        wasteful = len(self._zones_of) > 2 * len(self.pools) + _FEW or self.size > 2 * table.size + _FEW
        if rows is None or len(rows) > _FEW + table.size // 8 or len(self._pending) > len(self._zones_of) or wasteful:
            self._rebuild()
            return
        self.of_row = resized(self.of_row, table.size)
        for row in rows:
            node = state.node if (state := table.rows[row]) is not None else None
            met = [reach for reach in self._zones_of if _meets(node, reach)] if node is not None else []
            self.of_row[row] = self._zone(frozenset(met))
        self._track_pending()

    def _forget(self, reach: Reach) -> None:
        for zone in self._zones_of.get(reach, ()):
            self._sections.pop(zone, None)
            self.log.note(zone)

    def _zone(self, members: frozenset[Reach]) -> int:
        if (zone := self._ids.get(members)) is None:
            zone = self._ids[members] = len(self._members)
            self._members.append(members)
            for reach in members:
                self._zones_of[reach].append(zone)
            self.log.note(zone)
        return zone

    def _track_pending(self) -> None:
        for reach in self._pending:
            self._zones_of[reach] = []
            if reach.node:
                rows = np.array([state.row] if (state := self._table.find(reach.node)) else [], np.intp)
            elif reach.selector is not None:
                rows = np.flatnonzero(self._masks.selector(reach.selector))
            else:
                rows = np.flatnonzero(self._table.alive & reach.all_nodes)
            zones, inverse = np.unique(self.of_row[rows], return_inverse=True)
            widened = [self._zone(self._members[zone] | {reach}) for zone in zones.tolist()]
            self.of_row[rows] = np.array(widened, np.int32)[inverse]
        self._pending.clear()

    def _rebuild(self) -> None:
        self.of_row = np.zeros(self._table.size, np.int32)
        self._restart({})
        self._pending = set(self.pools)
        self._track_pending()
        # Adding the reaches one by one leaves zones that no row ended in.
        zones, inverse = np.unique(self.of_row, return_inverse=True)
        kept = [self._members[zone] for zone in zones.tolist()]
        self._restart({reach: [] for reach in self.pools})
        self.of_row = np.array([self._zone(members) for members in kept], np.int32)[inverse]
        for pool in {pool for pools in self.pools.values() for pool in pools}:
            pool.sections.clear()
        self.log.note_all()

    def _restart(self, zones_of: dict[Reach, list[int]]) -> None:
        self._zones_of, self._members, self._ids, self._sections = zones_of, [frozenset()], {frozenset(): 0}, {}


def _meets(node: Node, reach: Reach) -> bool:
    if reach.selector is not None:
        return selects(reach.selector, node)
    return reach.all_nodes or reach.node == node.meta.name
