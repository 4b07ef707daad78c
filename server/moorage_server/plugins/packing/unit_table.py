"""The units of each node's own pools, as a grid that follows changes."""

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
from moorage_server.plugins.dra.allocator.pools import Section
from moorage_server.plugins.dra.allocator.stock import Usage
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.packing.unit_catalogue import WHOLE, Catalogue, Part, Table, Wish
from moorage_server.state.columns import Ids, resized

MOST_UNITS = 128
"""Of one node. Later ones are not scored."""
MOST_VALUES = 128
"""An attribute with more, such as a UUID, names devices and does not describe them."""
_MOST_IDENTIFIERS = 256
_SPARE_WEIGHT = 100_000


@dataclass(slots=True)
class _Shelf:
    """One section, as it was last read."""

    section: Section
    parts: list[Part]
    usage: Usage | None
    units: list[int]
    free: int


class UnitTable:
    def __init__(self, book: DeviceIndex, features: Features) -> None:
        """Good until a device class or the features change."""
        self.catalogue = Catalogue(frozenset(), frozenset())
        self.grid: Table = np.zeros((0, 1), np.int32)
        """Each row's units in Kubernetes' order, padded with zeros."""
        self.layouts: Ids = np.zeros(0, np.int32)
        """Equal for equal rows of the grid."""
        self.idle: Ids = np.zeros(0, np.int32)
        """The sum of `idleness` over each row's drivers."""
        self._book, self._features = book, features
        self._cursor = -1
        self._sections: dict[int, tuple[Section, ...]] = {}
        self._shelves: dict[int, list[_Shelf]] = {}
        self._layout_ids: dict[tuple[int, ...], int] = {(): 0}
        self._values: dict[str, Counter[Hashable]] = {}
        """For each identifier that a wish has read, how many devices have each value."""
        self._wishes: BoundedCache[Alternative | str, Wish | None] = BoundedCache(1024)

    def refresh(self, needs: Sequence[Alternative | str] = ()) -> list[Wish | None]:
        """Catch up, and give a wish for each alternative or class name: None if it cannot be evaluated.

        The wishes, the catalogue and the grid are good together until the next call.
        """
        if len(self._values) > _MOST_IDENTIFIERS:
            self._values.clear()
            self._wishes.clear()
        sites = self._book.own_sites()
        changed: Iterable[int] | None = sites.log.since(self._cursor)
        self._cursor = sites.log.cursor
        changed = range(sites.size) if changed is None else changed
        for row in changed:
            self._replace_sections(row, sites.sections(row))
        wishes = [self._wish(need) for need in needs]

        telling = frozenset([name for name, values in self._values.items() if 0 < len(values) <= MOST_VALUES])
        ignored = frozenset([name for name, values in self._values.items() if len(values) > MOST_VALUES])
        heavy = self.catalogue.weight + len(self._layout_ids) > _SPARE_WEIGHT + 32 * self.grid.size
        if heavy or (telling, ignored) != (self.catalogue.telling, self.catalogue.ignored):
            self.catalogue, self._shelves, self._layout_ids = Catalogue(telling, ignored), {}, {(): 0}
            changed = range(sites.size)
        self._grow(sites.size, 1)
        for row in changed:
            self._lay_out(row)
        return wishes

    def parts(self, row: int) -> list[tuple[Section, Part]]:
        """Where each unit of a row of the grid lies."""
        return [(shelf.section, part) for shelf in self._shelves.get(row, ()) for part in shelf.parts][:MOST_UNITS]

    def _wish(self, need: Alternative | str) -> Wish | None:
        try:
            return self._wishes[need]
        except KeyError:
            return self._wishes.remember(need, self._compile(need))

    def _compile(self, need: Alternative | str) -> Wish | None:
        alternative = Alternative("", need) if isinstance(need, str) else need
        spec = ClaimSpec((DeviceRequest("", (alternative,)),))
        try:
            want = build_demand((spec,), self._book.classes, self._features).subrequests[0]
        except (Unschedulable, CannotEvaluate):
            return None
        selectors = want.class_selectors + want.selectors
        for name in {name for selector in selectors for name in selector.reads or ()} - self._values.keys():
            self._values[name] = Counter(
                [value for sections in self._sections.values() for value in _values_of(name, sections)]
            )
        capacity = None if isinstance(need, str) else want.capacity
        return Wish(selectors, alternative.tolerations, capacity, alternative.count)

    def _replace_sections(self, row: int, sections: tuple[Section, ...]) -> None:
        old = self._sections.get(row, ())
        if old is sections:
            return
        self._sections[row] = sections
        self._shelves.pop(row, None)
        for name, values in self._values.items():
            values.update(_values_of(name, sections))
            for value in _values_of(name, old):
                values[value] -= 1
                if not values[value]:
                    del values[value]

    def _lay_out(self, row: int) -> None:
        catalogue = self.catalogue
        if (shelves := self._shelves.get(row)) is None:
            sections = self._sections.get(row, ())
            shelves = self._shelves[row] = [_Shelf(each, catalogue.parts(each), None, [], 0) for each in sections]
        units: list[int] = []
        by_driver: dict[str, tuple[int, int]] = {}
        for shelf in shelves:
            if (usage := shelf.section.usage()) is not shelf.usage:
                shelf.usage, shelf.units = usage, [catalogue.unit(part, usage) for part in shelf.parts]
                shelf.free = sum([catalogue.left[unit] for unit in shelf.units])
            units += shelf.units
            free, total = by_driver.get(usage.frame.driver, (0, 0))
            by_driver[usage.frame.driver] = (free + shelf.free, total + WHOLE * len(shelf.units))
        del units[MOST_UNITS:]
        self._grow(len(self.grid), len(units))
        self.grid[row] = units + [0] * (self.grid.shape[1] - len(units))
        self.layouts[row] = self._layout_ids.setdefault(tuple(units), len(self._layout_ids))
        self.idle[row] = sum([idleness(free, total) for free, total in by_driver.values()])

    def _grow(self, rows: int, width: int) -> None:
        height, present = self.grid.shape
        if rows > height or width > present:
            self.grid = np.pad(self.grid, ((0, rows - height), (0, max(width - present, 0))))
            self.layouts, self.idle = resized(self.layouts, rows), resized(self.idle, rows)


def idleness(free: int, total: int) -> int:
    """For one kind of device on a node: nothing if all are used, else from one WHOLE to two."""
    return WHOLE + WHOLE * free // total if free > 0 else 0


def _values_of(identifier: str, sections: tuple[Section, ...]) -> list[Hashable]:
    return [
        value
        for section in sections
        for device in section.devices
        for name, value in (*device.attributes, *device.capacity)
        if name.rpartition("/")[2] == identifier
    ]
