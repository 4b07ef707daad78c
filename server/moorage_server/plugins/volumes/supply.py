"""What an unbound claim can get: the available volumes, and the capacity to provision from, by class and node."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from heapq import nlargest
from itertools import islice
from typing import TypeVar

import numpy as np

from moorage_server.model.nodes import Node
from moorage_server.model.storage import CSIStorageCapacity, PersistentVolume
from moorage_server.plugins.volumes.columns import UNLIMITED, Shelf, Tally, reach_mask
from moorage_server.plugins.volumes.matching import Reach, Shape, capacity_reach, largest_new_volume, reach_of, reaches
from moorage_server.state.columns import Mask
from moorage_server.state.node_masks import NodeMasks
from moorage_server.state.node_table import NodeTable

T = TypeVar("T")

_FEW_GROUPS = 32
"""Up to here, as with zonal volumes, adding up masks is cheaper than keeping a column that each change half spoils."""


class VolumeSupply:
    def __init__(self, table: NodeTable, masks: NodeMasks) -> None:
        self._table, self._masks = table, masks
        self._free: dict[str, PersistentVolume] = {}
        self._volumes: dict[str, Shelf[PersistentVolume]] = {}
        self._capacities: dict[str, Shelf[CSIStorageCapacity]] = {}
        self._promised: Tally[str, str] = Tally()
        """By class and node, the bytes that holds are to have provisioned."""

    def set_free(self, name: str, volume: PersistentVolume | None) -> None:
        """Offer this volume, or with None stop offering the one of that name."""
        if self._free.get(name) is volume:
            return
        if old := self._free.pop(name, None):
            _unshelve(self._volumes, old.storage_class, reach_of(old.affinity), name)
        if volume:
            self._free[name] = volume
            self._shelf(self._volumes, volume.storage_class).add(reach_of(volume.affinity), name, volume)

    def put_capacity(self, old: CSIStorageCapacity | None, new: CSIStorageCapacity | None) -> None:
        if old:
            _unshelve(self._capacities, old.storage_class, capacity_reach(old), old.meta.key)
        if new:
            self._shelf(self._capacities, new.storage_class).add(capacity_reach(new), new.meta.key, new)

    def promise(self, storage_class: str, node: str, size: int) -> None:
        self._promised.count(storage_class, node, size)
        if shelf := self._capacities.get(storage_class):
            shelf.columns.touch(node)

    def volumes_near(self, storage_class: str, node: Node) -> Iterator[tuple[Reach, dict[str, PersistentVolume]]]:
        """The free volumes that reach the node, in groups of equal reach."""
        return _reaching(self._volumes.get(storage_class), node)

    def capacities_near(self, storage_class: str, node: Node) -> list[CSIStorageCapacity]:
        groups = _reaching(self._capacities.get(storage_class), node)
        return sorted((capacity for _, group in groups for capacity in group.values()), key=lambda c: c.meta.key)

    def with_volumes(self, storage_class: str, shape: Shape, count: int, size: int) -> Mask:
        """The nodes that `count` free volumes of this shape reach, each of at least this size."""
        if (shelf := self._volumes.get(storage_class)) is None:
            return np.zeros(self._table.size, np.bool_)
        if len(shelf.groups) > _FEW_GROUPS:
            return shelf.columns.read((shape, count), _nth_largest(shelf, shape, count)) >= min(size, UNLIMITED)
        found = np.zeros(self._table.size, np.int64)
        for reach, group in shelf.groups.items():
            suitable = (volume for volume in group.values() if volume.size >= size and shape.suits(volume))
            found[reach_mask(reach, self._table, self._masks)] += len(list(islice(suitable, count)))
        return found >= count

    def with_capacity(self, storage_class: str, size: int) -> Mask:
        """The nodes that may have room for a new volume. Of what is promised, only each node's own part counts."""
        if (shelf := self._capacities.get(storage_class)) is None:
            return np.zeros(self._table.size, np.bool_)
        promised = self._promised.get(storage_class, {})

        def largest(node: Node) -> int:
            own = promised.get(node.meta.name, 0)
            sizes = (largest_new_volume(c, own) for _, group in _reaching(shelf, node) for c in group.values())
            return max(sizes, default=-1)

        return shelf.columns.read("largest", largest) >= min(size, UNLIMITED)

    def promised(self, capacity: CSIStorageCapacity) -> int:
        """The bytes that holds are to have provisioned on the nodes that it reaches."""
        if not (promised := self._promised.get(capacity.storage_class)):
            return 0
        return sum(promised.get(self._table.at(row).name, 0) for row in self.rows_of(capacity))

    def rows_of(self, capacity: CSIStorageCapacity) -> list[int]:
        return np.flatnonzero(reach_mask(capacity_reach(capacity), self._table, self._masks)).tolist()

    def _shelf(self, shelves: dict[str, Shelf[T]], storage_class: str) -> Shelf[T]:
        if storage_class not in shelves:
            shelves[storage_class] = Shelf(self._table, self._masks)
        return shelves[storage_class]


def _unshelve(shelves: dict[str, Shelf[T]], storage_class: str, reach: Reach, name: str) -> None:
    shelves[storage_class].remove(reach, name)
    if not shelves[storage_class].groups:
        del shelves[storage_class]


def _reaching(shelf: Shelf[T] | None, node: Node) -> Iterator[tuple[Reach, dict[str, T]]]:
    if shelf is not None:
        for reach in shelf.near(node):
            if reaches(reach, node):
                yield reach, shelf.groups[reach]


def _nth_largest(shelf: Shelf[PersistentVolume], shape: Shape, count: int) -> Callable[[Node], int]:
    # A zone's group may be large, and is near every node of the zone.
    largest: dict[Reach, list[int]] = {}

    def on(node: Node) -> int:
        sizes: list[int] = []
        for reach in shelf.near(node):
            if reach not in largest:
                largest[reach] = nlargest(count, [v.size for v in shelf.groups[reach].values() if shape.suits(v)])
            if largest[reach] and reaches(reach, node):
                sizes += largest[reach]
        return sorted(sizes)[-count] if len(sizes) >= count else -1

    return on
