"""Columns over sites that follow changes: each site's state, and a bound on what it can give."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np

from moorage_server.plugins.dra.allocator.pools import Section
from moorage_server.plugins.dra.allocator.projection import DeviceFilter, Inventory
from moorage_server.plugins.dra.allocator.stock import Usage
from moorage_server.plugins.dra.index.sites import Sites
from moorage_server.state.columns import Ids, resized

Stocktaker = Callable[[tuple[Section, ...]], tuple[Inventory, ...]]

_FEW = 32
_LARGEST_FLOAT = 10**300


class SiteState:
    """The devices of a site and their usage, without names. Interned, and compared by identity."""

    __slots__ = ("id", "inventories", "usages")

    def __init__(self, number: int, inventories: tuple[Inventory, ...], usages: tuple[Usage, ...]) -> None:
        self.id = number
        self.inventories = inventories
        self.usages = usages


NOTHING = SiteState(0, (), ())


class StateColumn:
    """`states[ids[site]]`. Its table only grows: the owner drops it when heavy."""

    def __init__(self, sites: Sites) -> None:
        self.sites = sites
        self.ids: Ids = np.zeros(0, np.int32)
        self.states = [NOTHING]
        self.weight = 0
        """How many devices its states describe."""
        self.cursor = -1
        self._known: dict[Hashable, SiteState] = {((), ()): NOTHING}
        self._taken: dict[int, tuple[tuple[Section, ...], tuple[Inventory, ...]]] = {}

    def at(self, site: int) -> SiteState:
        return self.states[self.ids.item(site)]

    def forget_inventories(self) -> None:
        self.cursor = -1
        self._taken.clear()

    def refresh(self, take_stock: Stocktaker) -> None:
        sites = self.sites
        changed = sites.log.since(self.cursor)
        if changed is None or len(self.ids) != sites.size:
            self.ids = np.zeros(sites.size, np.int32) if changed is None else resized(self.ids, sites.size)
        for site in range(sites.size) if changed is None else changed:
            sections = sites.sections(site)
            taken = self._taken.get(site)
            if taken is None or taken[0] is not sections:
                taken = self._taken[site] = (sections, take_stock(sections))
            key = (taken[1], tuple([section.usage() for section in sections]))
            if (state := self._known.get(key)) is None:
                state = self._known[key] = SiteState(len(self.states), *key)
                self.states.append(state)
                self.weight += 8 + sum([len(section.devices) for section in sections])
            self.ids[site] = state.id
        self.cursor = sites.log.cursor


class Tally:
    """For each site, how much of one capacity the roomiest `count` devices that pass a sieve all have left.

    It is -1 where there are not that many, and 0 if no capacity is named. Requests for any amount share one tally.
    """

    __slots__ = ("_capacity", "_column", "_count", "_cursor", "_known", "_sieve", "_values")

    def __init__(self, column: StateColumn, sieve: DeviceFilter, count: int, capacity: str | None) -> None:
        self._column = column
        self._sieve = sieve
        self._count = count
        self._capacity = capacity
        self._cursor = -1
        self._known: dict[int, float] = {}
        self._values = np.zeros(0, np.float64)

    def values(self) -> np.typing.NDArray[np.float64]:
        """The column must be up to date."""
        column = self._column
        if self._cursor == column.cursor:
            return self._values
        changed = column.sites.log.since(self._cursor)
        if changed is None or len(changed) > _FEW + len(column.ids) // 4 or len(self._values) != len(column.ids):
            ids, inverse = np.unique(column.ids, return_inverse=True)
            self._values = np.array([self._value(number) for number in ids.tolist()], np.float64)[inverse]
        else:
            for site in changed:
                self._values[site] = self._value(column.ids.item(site))
        self._cursor = column.cursor
        return self._values

    def _value(self, number: int) -> float:
        if (value := self._known.get(number)) is None:
            value = self._known[number] = self._measure(self._column.states[number])
        return value

    def _measure(self, state: SiteState) -> float:
        sieve, count = self._sieve, self._count
        if self._capacity is None:
            for inventory, usage in zip(state.inventories, state.usages, strict=True):
                count -= (sieve[inventory].tolerated & usage.open).bit_count()
                if count <= 0:
                    return 0.0
            return -1.0
        rooms: list[int] = []
        for inventory, usage in zip(state.inventories, state.usages, strict=True):
            if mask := sieve[inventory].tolerated:
                rooms += [room for room, index in usage.ranked(self._capacity) if mask >> index & 1]
        return as_float(sorted(rooms)[-count]) if len(rooms) >= count else -1.0


def as_float(amount: int) -> float:
    """Rounding keeps order, so comparing these never rules out what exact amounts would allow."""
    return float(min(max(amount, -1), _LARGEST_FLOAT))
