"""The physical DRA devices of each node, as one NumPy table for the packing scores.

A unit is one physical device with all its partitions, and UnitCatalogue gives equal numbers to units in the same state.
The table has one row of those numbers for each node. It covers only pools that belong to a single node, and `refresh`
updates the rows that have changed in the DRA plugin's DeviceIndex. A section is the devices of one pool on a node.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from moorage_server.model.caching import BoundedCache
from moorage_server.model.claims import Alternative, ClaimSpec, DeviceRequest
from moorage_server.model.features import Features
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.plugins.dra.allocator.demand import build_demand
from moorage_server.plugins.dra.allocator.pools import PoolSection
from moorage_server.plugins.dra.allocator.usage import SectionUsage
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.packing.unit_catalogue import (
    UNIT_CAPACITY,
    PackingRequest,
    Table,
    UnitCatalogue,
    UnitLocation,
    identifier_of,
)
from moorage_server.state.columns import Ids, resized

MAX_UNITS = 128
"""For one node. Any further units are left out of the score."""
MAX_VALUES = 128
"""An attribute with more distinct values than this, such as a UUID, is not used to tell types of device apart."""
_MAX_IDENTIFIERS = 256
"""Once selectors have read more attribute and capacity names than this, their counts are dropped and start again."""
_CATALOGUE_BASE_LIMIT = 100_000
"""The catalogue is rebuilt when its size exceeds this plus an allowance for each cell of the table."""
_CATALOGUE_LIMIT_PER_CELL = 32


@dataclass(slots=True)
class _SectionUnits:
    """The units of one section, and their total free capacity, as of `usage`."""

    section: PoolSection
    locations: list[UnitLocation]
    usage: SectionUsage | None
    units: list[int]
    free: int


class UnitTable:
    """Valid until a DeviceClass or the cluster's feature gates change."""

    def __init__(self, device_index: DeviceIndex, features: Features) -> None:
        self.catalogue = UnitCatalogue(frozenset(), frozenset())
        self.grid: Table = np.zeros((0, 1), np.int32)
        """For each node, its unit numbers in Kubernetes' order of devices, padded with zeros."""
        self.row_classes: Ids = np.zeros(0, np.int32)
        """For each node, its equivalence class: a number that is equal for equal rows of the grid."""
        self.idle: Ids = np.zeros(0, np.int32)
        """For each node, the sum of `idle_score` over its drivers."""
        self._device_index, self._features = device_index, features
        self._cursor = -1
        """How far the DeviceIndex's log of changed rows has been read, or -1 before the first refresh."""
        self._sections: dict[int, tuple[PoolSection, ...]] = {}
        self._section_units: dict[int, list[_SectionUnits]] = {}
        self._class_ids: dict[tuple[int, ...], int] = {(): 0}
        self._values: dict[str, Counter[Hashable]] = {}
        """For each attribute or capacity that a request's selectors read, how many devices have each value."""
        self._requests: BoundedCache[Alternative | str, PackingRequest | None] = BoundedCache(1024)

    def refresh(self, needs: Sequence[Alternative | str] = ()) -> list[PackingRequest | None]:
        """Bring the table up to date, and compile each of these request alternatives or DeviceClass names.

        The result has None for one that cannot be evaluated. Both are done in one call because a selector that reads a
        new attribute renumbers the units. The requests, the catalogue and the grid are consistent until the next call.
        """
        if len(self._values) > _MAX_IDENTIFIERS:
            self._values.clear()
            self._requests.clear()
        pools = self._device_index.local_pools()
        changed: Iterable[int] | None = pools.log.since(self._cursor)
        self._cursor = pools.log.cursor
        changed = range(pools.size) if changed is None else changed
        for row in changed:
            self._replace_sections(row, pools.sections(row))
        requests = [self._request(need) for need in needs]

        distinguishing = frozenset([name for name, values in self._values.items() if 0 < len(values) <= MAX_VALUES])
        ignored = frozenset([name for name, values in self._values.items() if len(values) > MAX_VALUES])
        size_limit = _CATALOGUE_BASE_LIMIT + _CATALOGUE_LIMIT_PER_CELL * self.grid.size
        too_large = self.catalogue.size + len(self._class_ids) > size_limit
        if too_large or (distinguishing, ignored) != (self.catalogue.distinguishing, self.catalogue.ignored):
            self.catalogue, self._section_units, self._class_ids = UnitCatalogue(distinguishing, ignored), {}, {(): 0}
            changed = range(pools.size)
        self._grow(pools.size, 1)
        for row in changed:
            self._update_row(row)
        return requests

    def locations(self, row: int) -> list[tuple[PoolSection, UnitLocation]]:
        """The section and location of each unit in a node's row of the grid."""
        return [
            (entry.section, location) for entry in self._section_units.get(row, ()) for location in entry.locations
        ][:MAX_UNITS]

    def _request(self, need: Alternative | str) -> PackingRequest | None:
        try:
            return self._requests[need]
        except KeyError:
            return self._requests.remember(need, self._compile(need))

    def _compile(self, need: Alternative | str) -> PackingRequest | None:
        alternative = Alternative("", need) if isinstance(need, str) else need
        spec = ClaimSpec((DeviceRequest("", (alternative,)),))
        try:
            subrequest = build_demand((spec,), self._device_index.classes, self._features).subrequests[0]
        except (Unschedulable, CannotEvaluate):
            return None
        selectors = subrequest.class_selectors + subrequest.selectors
        for name in {name for selector in selectors for name in selector.reads or ()} - self._values.keys():
            self._values[name] = Counter(
                [value for sections in self._sections.values() for value in _values_of(name, sections)]
            )
        capacity = None if isinstance(need, str) else subrequest.capacity
        return PackingRequest(selectors, alternative.tolerations, capacity, alternative.count)

    def _replace_sections(self, row: int, sections: tuple[PoolSection, ...]) -> None:
        old = self._sections.get(row, ())
        if old is sections:
            return
        self._sections[row] = sections
        self._section_units.pop(row, None)
        for name, values in self._values.items():
            values.update(_values_of(name, sections))
            for value in _values_of(name, old):
                values[value] -= 1
                if not values[value]:
                    del values[value]

    def _update_row(self, row: int) -> None:
        catalogue = self.catalogue
        if (entries := self._section_units.get(row)) is None:
            sections = self._sections.get(row, ())
            entries = self._section_units[row] = [
                _SectionUnits(each, catalogue.locations(each), None, [], 0) for each in sections
            ]
        units: list[int] = []
        by_driver: dict[str, tuple[int, int]] = {}
        for entry in entries:
            if (usage := entry.section.usage()) is not entry.usage:
                entry.usage, entry.units = usage, [catalogue.unit(location, usage) for location in entry.locations]
                entry.free = sum([catalogue.free_by_unit[unit] for unit in entry.units])
            units += entry.units
            free, total = by_driver.get(usage.layout.driver, (0, 0))
            by_driver[usage.layout.driver] = (free + entry.free, total + UNIT_CAPACITY * len(entry.units))
        del units[MAX_UNITS:]
        self._grow(len(self.grid), len(units))
        self.grid[row] = units + [0] * (self.grid.shape[1] - len(units))
        self.row_classes[row] = self._class_ids.setdefault(tuple(units), len(self._class_ids))
        self.idle[row] = sum([idle_score(free, total) for free, total in by_driver.values()])

    def _grow(self, rows: int, width: int) -> None:
        height, old_width = self.grid.shape
        if rows > height or width > old_width:
            self.grid = np.pad(self.grid, ((0, rows - height), (0, max(width - old_width, 0))))
            self.row_classes, self.idle = resized(self.row_classes, rows), resized(self.idle, rows)


def idle_score(free: int, total: int) -> int:
    """How idle one kind of device is on a node: 0 if none is free, and otherwise from 1 to 2 times UNIT_CAPACITY."""
    return UNIT_CAPACITY + UNIT_CAPACITY * free // total if free > 0 else 0


def _values_of(identifier: str, sections: tuple[PoolSection, ...]) -> list[Hashable]:
    return [
        value
        for section in sections
        for device in section.devices
        for name, value in (*device.attributes, *device.capacity)
        if identifier_of(name) == identifier
    ]
