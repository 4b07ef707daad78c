"""Topology domains as columns, and counts of pods by row and by domain."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from moorage_server.model.caching import BoundedCache
from moorage_server.plugins.pod_topology.spread_constraints import Inclusion
from moorage_server.state.columns import Mask
from moorage_server.state.node_masks import NodeMasks
from moorage_server.state.node_table import NodeTable

Counts = NDArray[np.int32]

_VIEWS_OF_A_TALLY = 8
"""Each one is updated whenever a pod that it counts comes or goes."""


class Domains:
    """The nodes grouped by one label, as of one state of the nodes. Domain 0 stands for no label or no node."""

    __slots__ = ("count", "counted", "ids", "labelled", "name", "present", "solitary")

    def __init__(self, name: Hashable, ids: NDArray[np.intp], labelled: Mask, counted: Mask, size: int) -> None:
        self.name = name
        self.ids = ids
        """Each row's domain."""
        self.labelled = labelled
        self.counted = counted
        """The rows whose pods add to their domain. All of them are labelled."""
        self.present: Mask = np.zeros(size, np.bool_)
        """The domains with a counted row."""
        self.present[ids[counted]] = True
        self.count = int(np.count_nonzero(self.present))
        self.solitary = self.count == np.count_nonzero(counted) == np.count_nonzero(labelled)
        """Each domain is one counted node, as with host names."""

    def total(self, rows: NDArray[np.intp], amounts: Counts) -> Counts:
        """Amounts on rows, summed by domain."""
        return np.bincount(self.ids[rows], amounts * self.counted[rows], len(self.present)).astype(np.int32)


def domains_of(key: str, table: NodeTable, masks: NodeMasks) -> Domains:
    """The domains of a topology key, with every node counted."""

    def build() -> Domains:
        column = table.label(key)
        labelled = column.ids != 0
        # NumPy would otherwise widen the ids on every lookup.
        return Domains(key, column.ids.astype(np.intp), labelled, labelled, len(column.values))

    return masks.remember(("domains", key), build)


def included_domains(key: str, inclusion: Inclusion, table: NodeTable, masks: NodeMasks) -> Domains:
    """The domains of a topology key, with only some nodes counted."""

    def build() -> Domains:
        counted = masks.chosen(inclusion.choice).copy()
        if inclusion.tolerations is not None:
            counted &= masks.tolerated(inclusion.tolerations)
        for needed in inclusion.keys:
            counted &= domains_of(needed, table, masks).labelled
        whole = domains_of(key, table, masks)
        if np.array_equal(counted, whole.counted):
            return whole
        return Domains((key, inclusion), whole.ids, whole.labelled, counted, len(whole.present))

    return masks.remember(("domains", key, inclusion), build)


class DomainCounts:
    """How many of some pods are in each domain. The arrays are shared: callers must not write to them."""

    __slots__ = ("_vacant", "counts", "domains")

    def __init__(self, domains: Domains, counts: Counts) -> None:
        self.domains = domains
        self.counts = counts
        self._vacant: Mask | None = None

    def change(self, row: int, step: int) -> None:
        domains = self.domains
        # Domains from before the table grew are never asked about again.
        if row >= len(domains.ids) or not domains.counted[row]:
            return
        domain = domains.ids.item(row)
        before = self.counts.item(domain)
        self.counts[domain] = after = before + step
        if self._vacant is None or (before and after):
            return
        if domains.solitary:
            self._vacant[row] = not after
        else:
            self._vacant = None

    def vacant(self) -> Mask:
        """The rows that are in no domain, or in one with none of the pods."""
        if self._vacant is None:
            self._vacant = (self.counts == 0).take(self.domains.ids)
        return self._vacant


class Tally:
    """How many of some pods are on each row, including rows that have no node."""

    __slots__ = ("rows", "views")

    def __init__(self) -> None:
        self.rows: dict[int, int] = {}
        self.views: BoundedCache[Hashable, DomainCounts] = BoundedCache(_VIEWS_OF_A_TALLY)
        """The same by domain, for the domains that were asked about lately."""

    def change(self, row: int, step: int) -> None:
        if count := self.rows.get(row, 0) + step:
            self.rows[row] = count
        else:
            del self.rows[row]
        for view in self.views.values():
            view.change(row, step)

    def columns(self) -> tuple[NDArray[np.intp], Counts]:
        """The rows that have any of the pods, and how many each has."""
        size = len(self.rows)
        return np.fromiter(self.rows, np.intp, size), np.fromiter(self.rows.values(), np.int32, size)
