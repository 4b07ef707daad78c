"""Topology domains, and the number of pods in each, as NumPy arrays for the affinity and spread plugins.

A domain is the set of nodes that have one value of a topology key, such as one zone. Domains are numbered, and each
node is a row of the arrays. `counts.take(domains.ids)` therefore turns a value per domain into a value per node.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from moorage_server.model.caching import BoundedCache
from moorage_server.plugins.pod_topology.spread_constraints import NodeInclusion
from moorage_server.state.columns import Mask
from moorage_server.state.node_masks import NodeMasks
from moorage_server.state.node_table import NodeTable

Counts = NDArray[np.int32]

_MAX_CACHED_DOMAIN_COUNTS = 8
"""For one PodCounts. It is small because each is updated whenever a counted pod is added or removed."""


class Domains:
    """The domains of one topology key, valid until a node changes.

    Domain 0 is not a real domain. It has the nodes that lack the label, and the rows that have no node.
    """

    __slots__ = ("count", "counted", "ids", "labelled", "name", "one_node_each", "present")

    def __init__(self, name: Hashable, ids: NDArray[np.intp], labelled: Mask, counted: Mask, size: int) -> None:
        self.name = name
        """Identifies these domains in caches."""
        self.ids = ids
        """The number of each row's domain."""
        self.labelled = labelled
        """The rows whose node has the topology key."""
        self.counted = counted
        """The labelled rows whose pods count. A spread constraint may leave some nodes out."""
        self.present: Mask = np.zeros(size, np.bool_)
        """For each domain, whether it has a counted row."""
        self.present[ids[counted]] = True
        self.count = int(np.count_nonzero(self.present))
        self.one_node_each = self.count == np.count_nonzero(counted) == np.count_nonzero(labelled)
        """Whether each domain is exactly one counted node, as with host names."""

    def sum_by_domain(self, rows: NDArray[np.intp], amounts: Counts) -> Counts:
        """For each domain, the sum of the amounts on those of these rows that are counted."""
        return np.bincount(self.ids[rows], amounts * self.counted[rows], len(self.present)).astype(np.int32)


def domains_of(key: str, table: NodeTable, masks: NodeMasks) -> Domains:
    """The domains of a topology key, with every node counted."""

    def build() -> Domains:
        column = table.label(key)
        labelled = column.ids != 0
        # NumPy indexes with intp, so it would otherwise convert the ids on every lookup.
        return Domains(key, column.ids.astype(np.intp), labelled, counted=labelled, size=len(column.values))

    return masks.cached(("domains", key), build)


def included_domains(key: str, inclusion: NodeInclusion, table: NodeTable, masks: NodeMasks) -> Domains:
    """The domains of a topology key, counting only the nodes that a spread constraint includes."""

    def build() -> Domains:
        counted = masks.chosen(inclusion.choice).copy()
        if inclusion.tolerations is not None:
            counted &= masks.tolerated(inclusion.tolerations)
        for required_key in inclusion.keys:
            counted &= domains_of(required_key, table, masks).labelled
        all_nodes = domains_of(key, table, masks)
        if np.array_equal(counted, all_nodes.counted):
            return all_nodes
        return Domains(
            (key, inclusion), all_nodes.ids, all_nodes.labelled, counted=counted, size=len(all_nodes.present)
        )

    return masks.cached(("domains", key, inclusion), build)


class DomainCounts:
    """The number of pods of one set in each domain. The arrays are shared, so callers must not write to them."""

    __slots__ = ("_rows_without_pods", "_views", "counts", "domains")

    def __init__(self, domains: Domains, counts: Counts) -> None:
        self.domains = domains
        self.counts = counts
        self._rows_without_pods: Mask | None = None
        self._views = domains.ids.data, domains.counted.data, counts.data
        """Single items are read and written several times faster through an array's memoryview."""

    def change(self, rows: Iterable[int], delta: int) -> None:
        domains, (ids, counted, counts) = self.domains, self._views
        for row in rows:
            # A row past the end means that the node table has grown, and then these counts are never read again.
            if row >= len(ids) or not counted[row]:
                continue
            before = counts[domain := ids[row]]
            counts[domain] = after = before + delta
            # The cached mask changes only when a domain gets its first pod or loses its last.
            if self._rows_without_pods is None or (before and after):
                continue
            if domains.one_node_each:
                self._rows_without_pods[row] = not after
            else:
                self._rows_without_pods = None

    def rows_without_pods(self) -> Mask:
        """The rows whose domain has none of the pods, and the rows that are in no domain."""
        if self._rows_without_pods is None:
            self._rows_without_pods = (self.counts == 0).take(self.domains.ids)
        return self._rows_without_pods


class PodCounts:
    """The number of pods of one set, such as those that match a selector, on each row. A row may have no node."""

    __slots__ = ("by_domain", "rows")

    def __init__(self) -> None:
        self.rows: dict[int, int] = {}
        self.by_domain: BoundedCache[Hashable, DomainCounts] = BoundedCache(_MAX_CACHED_DOMAIN_COUNTS)
        """The same counts summed by domain, for the recently used Domains, by their name."""

    def change(self, rows: Sequence[int], delta: int) -> None:
        """Add `delta` on each of the rows, as often as the row is listed."""
        counts = self.rows
        for row in rows:
            if count := counts.get(row, 0) + delta:
                counts[row] = count
            else:
                del counts[row]
        for domain_counts in self.by_domain.values():
            domain_counts.change(rows, delta)

    def as_arrays(self) -> tuple[NDArray[np.intp], Counts]:
        """The rows that have any of the pods, and how many each has."""
        size = len(self.rows)
        return np.fromiter(self.rows, np.intp, size), np.fromiter(self.rows.values(), np.int32, size)
