"""What an unbound claim can get on each node: available PersistentVolumes, and capacity to provision new ones.

VolumeIndex keeps this up to date, and VolumeBinder reads it. Capacity is promised when a hold (the place reserved for a
pod) plans to provision a volume that does not exist yet, so that its CSIStorageCapacity does not reflect it. A topology
is the node selector that says where something is accessible, and a mask has one row for each node.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from heapq import nlargest
from itertools import islice
from typing import TypeVar

import numpy as np

from moorage_server.model.nodes import Node
from moorage_server.model.storage import CSIStorageCapacity, PersistentVolume
from moorage_server.plugins.volumes.columns import UNLIMITED, Numbers, accessible_rows
from moorage_server.plugins.volumes.matching import (
    AccessibleTopology,
    ClaimRequirements,
    capacity_topology,
    is_accessible,
    largest_new_volume,
    volume_topology,
)
from moorage_server.plugins.volumes.ref_counts import RefCounts
from moorage_server.plugins.volumes.topology_groups import TopologyGroups
from moorage_server.state.columns import Mask
from moorage_server.state.node_masks import NodeMasks
from moorage_server.state.node_table import NodeTable

T = TypeVar("T")

_MAX_GROUPS_WITHOUT_CACHE = 32
"""Up to this many distinct topologies, as with zonal volumes, `rows_with_volumes` adds up one mask for each.

That is cheaper than a cached per-node column, because each change would invalidate a large part of the column.
"""


class VolumeSupply:
    def __init__(self, table: NodeTable, masks: NodeMasks) -> None:
        self._table, self._masks = table, masks
        self._available: dict[str, PersistentVolume] = {}
        self._volumes: dict[str, TopologyGroups[PersistentVolume]] = {}
        """The available volumes, by storage class."""
        self._capacities: dict[str, TopologyGroups[CSIStorageCapacity]] = {}
        self._promised: RefCounts[str, str] = RefCounts()
        """The promised bytes, by storage class and node."""

    def set_available(self, name: str, volume: PersistentVolume | None) -> None:
        """Record the volume of this name as available to claims or, if `volume` is None, as not available."""
        if self._available.get(name) is volume:
            return
        if old := self._available.pop(name, None):
            _remove(self._volumes, old.storage_class, volume_topology(old.affinity), name)
        if volume:
            self._available[name] = volume
            self._groups_of(self._volumes, volume.storage_class).add(volume_topology(volume.affinity), name, volume)

    def put_capacity(self, old: CSIStorageCapacity | None, new: CSIStorageCapacity | None) -> None:
        if old:
            _remove(self._capacities, old.storage_class, capacity_topology(old), old.meta.key)
        if new:
            self._groups_of(self._capacities, new.storage_class).add(capacity_topology(new), new.meta.key, new)

    def promise(self, storage_class: str, node: str, size: int) -> None:
        """Add to the bytes promised on a node. A negative size gives them back."""
        self._promised.count(storage_class, node, size)
        if by_topology := self._capacities.get(storage_class):
            by_topology.columns.invalidate(node)

    def volumes_on(
        self, storage_class: str, node: Node
    ) -> Iterator[tuple[AccessibleTopology, dict[str, PersistentVolume]]]:
        """The available volumes that the node can access, grouped by topology."""
        return _accessible_groups(self._volumes.get(storage_class), node)

    def capacities_on(self, storage_class: str, node: Node) -> list[CSIStorageCapacity]:
        groups = _accessible_groups(self._capacities.get(storage_class), node)
        return sorted((capacity for _, group in groups for capacity in group.values()), key=lambda c: c.meta.key)

    def rows_with_volumes(self, storage_class: str, requirements: ClaimRequirements, count: int, size: int) -> Mask:
        """The nodes that can access `count` suitable available volumes of at least this size."""
        if (by_topology := self._volumes.get(storage_class)) is None:
            return np.zeros(self._table.size, np.bool_)
        if len(by_topology.groups) > _MAX_GROUPS_WITHOUT_CACHE:
            # A node has enough if its `count`th largest suitable volume is large enough.
            return by_topology.columns.read(
                (requirements, count), _nth_largest(by_topology, requirements, count)
            ) >= min(size, UNLIMITED)
        found = np.zeros(self._table.size, np.int64)
        for topology, group in by_topology.groups.items():
            suitable = (volume for volume in group.values() if volume.size >= size and requirements.met_by(volume))
            found[accessible_rows(topology, self._table, self._masks)] += len(list(islice(suitable, count)))
        return found >= count

    def volume_counts(self, storage_class: str) -> Numbers:
        """How many available volumes of the class each node can access. Valid only until the next change."""
        if (by_topology := self._volumes.get(storage_class)) is None:
            return np.zeros(self._table.size, np.int64)
        return by_topology.columns.read(
            "count", lambda node: sum(len(group) for _, group in _accessible_groups(by_topology, node))
        )

    def rows_with_capacity(self, storage_class: str, size: int) -> Mask:
        """The nodes that may have the capacity for a new volume.

        This subtracts only what is promised on the node itself, so it can pass a node whose capacity is promised on
        other nodes that share it. `VolumeBinder.match` makes the exact check.
        """
        if (by_topology := self._capacities.get(storage_class)) is None:
            return np.zeros(self._table.size, np.bool_)
        promised = self._promised.get(storage_class, {})

        def largest(node: Node) -> int:
            promised_here = promised.get(node.meta.name, 0)
            sizes = (
                largest_new_volume(c, promised_here)
                for _, group in _accessible_groups(by_topology, node)
                for c in group.values()
            )
            return max(sizes, default=-1)

        return by_topology.columns.read("largest", largest) >= min(size, UNLIMITED)

    def promised(self, capacity: CSIStorageCapacity) -> int:
        """The bytes promised on all the nodes that share this capacity."""
        if not (promised := self._promised.get(capacity.storage_class)):
            return 0
        return sum(promised.get(self._table.at(row).name, 0) for row in self.rows_of(capacity))

    def rows_of(self, capacity: CSIStorageCapacity) -> list[int]:
        return np.flatnonzero(accessible_rows(capacity_topology(capacity), self._table, self._masks)).tolist()

    def _groups_of(self, by_class: dict[str, TopologyGroups[T]], storage_class: str) -> TopologyGroups[T]:
        if storage_class not in by_class:
            by_class[storage_class] = TopologyGroups(self._table, self._masks)
        return by_class[storage_class]


def _remove(
    by_class: dict[str, TopologyGroups[T]], storage_class: str, topology: AccessibleTopology, name: str
) -> None:
    by_class[storage_class].remove(topology, name)
    if not by_class[storage_class].groups:
        del by_class[storage_class]


def _accessible_groups(
    by_topology: TopologyGroups[T] | None, node: Node
) -> Iterator[tuple[AccessibleTopology, dict[str, T]]]:
    if by_topology is not None:
        for topology in by_topology.candidates_for(node):
            if is_accessible(topology, node):
                yield topology, by_topology.groups[topology]


def _nth_largest(
    by_topology: TopologyGroups[PersistentVolume], requirements: ClaimRequirements, count: int
) -> Callable[[Node], int]:
    """A function that gives the size of a node's `count`th largest suitable volume, or -1 if it has too few."""
    # A zone may have many volumes and many nodes, so each group's largest sizes are found only once.
    largest: dict[AccessibleTopology, list[int]] = {}

    def size_on(node: Node) -> int:
        sizes: list[int] = []
        for topology in by_topology.candidates_for(node):
            if topology not in largest:
                largest[topology] = nlargest(
                    count, [v.size for v in by_topology.groups[topology].values() if requirements.met_by(v)]
                )
            if largest[topology] and is_accessible(topology, node):
                sizes += largest[topology]
        return sorted(sizes)[-count] if len(sizes) >= count else -1

    return size_on
