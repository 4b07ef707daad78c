"""NumPy columns that summarise the devices at every location, so that a filter can test all nodes at once.

A location is either one node, for its local pools, or a group of nodes, for the pools that they share. It has a list of
sections, each of which is the part of one pool that it can reach. A column follows a log of changes, and recomputes
only the locations that changed.

A section's projection is what selectors and constraints can see of its devices, and its usage is what claims have left
of them. A cursor marks how much of the log has been read, and -1 means none of it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable

import numpy as np

from moorage_server.plugins.dra.allocator.pools import PoolSection
from moorage_server.plugins.dra.allocator.projection import DeviceFilter, SectionProjection
from moorage_server.plugins.dra.allocator.usage import SectionUsage
from moorage_server.plugins.dra.index.locations import PoolLocations
from moorage_server.state.columns import Ids, resized

ProjectSections = Callable[[tuple[PoolSection, ...]], tuple[SectionProjection, ...]]

_MIN_CHANGES_TO_RECOMPUTE = 32
_LARGEST_FLOAT = 10**300
_STATE_OVERHEAD = 8
"""How many devices a state counts as in `StateColumn.size`, besides those that it describes."""


class LocationState:
    """A location's devices and their usage, without names. There is one projection and one usage for each section.

    Locations with the same hardware and the same usage share one object, which is compared by identity.
    """

    __slots__ = ("id", "projections", "usages")

    def __init__(
        self, state_id: int, projections: tuple[SectionProjection, ...], usages: tuple[SectionUsage, ...]
    ) -> None:
        self.id = state_id
        self.projections = projections
        self.usages = usages


NO_DEVICES = LocationState(0, (), ())


class StateColumn:
    """The state of each location, which is `states[ids[location]]`.

    `states` only grows. The owner replaces the whole column when `size` gets too large.
    """

    def __init__(self, locations: PoolLocations) -> None:
        self.locations = locations
        self.ids: Ids = np.zeros(0, np.int32)
        self.states = [NO_DEVICES]
        self.size = 0
        """Roughly how many devices its states describe."""
        self.cursor = -1
        """How far the column has read the locations' change log."""
        self._interned: dict[Hashable, LocationState] = {((), ()): NO_DEVICES}
        self._projected: dict[int, tuple[tuple[PoolSection, ...], tuple[SectionProjection, ...]]] = {}
        """Each location's sections and their projections. A change in usage alone does not need new projections."""

    def at(self, location: int) -> LocationState:
        return self.states[self.ids.item(location)]

    def forget_projections(self) -> None:
        self.cursor = -1
        self._projected.clear()

    def refresh(self, project: ProjectSections) -> None:
        """Update the locations that changed since the last call."""
        locations = self.locations
        changed: Iterable[int] | None = locations.log.since(self.cursor)
        if changed is None:
            self.ids = np.zeros(locations.size, np.int32)
            changed = range(locations.size)
        elif len(self.ids) != locations.size:
            self.ids = resized(self.ids, locations.size)
        for location in changed:
            sections = locations.sections(location)
            projected_sections, projections = self._projected.get(location, (None, ()))
            if projected_sections is not sections:
                projections = project(sections)
                self._projected[location] = (sections, projections)
            key = (projections, tuple([section.usage() for section in sections]))
            if (state := self._interned.get(key)) is None:
                state = self._interned[key] = LocationState(len(self.states), *key)
                self.states.append(state)
                self.size += _STATE_OVERHEAD + sum([len(section.devices) for section in sections])
            self.ids[location] = state.id
        self.cursor = locations.log.cursor


class CapacityColumn:
    """For each location, the largest amount of one capacity that `count` matching, available devices all have left.

    A request for `count` devices can fit only where this value is at least the amount that it asks for, so one column
    serves requests for any amount. The value is -1 where there are too few devices. If `capacity` is None, it is 0
    where there are enough.
    """

    __slots__ = ("_by_state", "_capacity", "_column", "_count", "_cursor", "_filter", "_values")

    def __init__(self, column: StateColumn, device_filter: DeviceFilter, count: int, capacity: str | None) -> None:
        self._column = column
        self._filter = device_filter
        self._count = count
        self._capacity = capacity
        self._cursor = -1
        self._by_state: dict[int, float] = {}
        self._values = np.zeros(0, np.float64)

    def values(self) -> np.typing.NDArray[np.float64]:
        """The value for each location. The StateColumn must have been refreshed."""
        column = self._column
        if self._cursor == column.cursor:
            return self._values
        changed = column.locations.log.since(self._cursor)
        # Once about a quarter of the locations have changed, recompute the whole column at once.
        max_changes = _MIN_CHANGES_TO_RECOMPUTE + len(column.ids) // 4
        if changed is None or len(changed) > max_changes or len(self._values) != len(column.ids):
            ids, inverse = np.unique(column.ids, return_inverse=True)
            self._values = np.array([self._value(state_id) for state_id in ids.tolist()], np.float64)[inverse]
        else:
            for location in changed:
                self._values[location] = self._value(column.ids.item(location))
        self._cursor = column.cursor
        return self._values

    def _value(self, state_id: int) -> float:
        if (value := self._by_state.get(state_id)) is None:
            value = self._by_state[state_id] = self._measure(self._column.states[state_id])
        return value

    def _measure(self, state: LocationState) -> float:
        device_filter, count = self._filter, self._count
        if self._capacity is None:
            for projection, usage in zip(state.projections, state.usages, strict=True):
                count -= (device_filter[projection].tolerated & usage.available).bit_count()
                if count <= 0:
                    return 0.0
            return -1.0
        amounts: list[int] = []
        for projection, usage in zip(state.projections, state.usages, strict=True):
            if mask := device_filter[projection].tolerated:
                amounts += [left for left, index in usage.by_capacity_left(self._capacity) if mask >> index & 1]
        # The `count` devices with the most left all have at least this much.
        return as_float(sorted(amounts)[-count]) if len(amounts) >= count else -1.0


def as_float(amount: int) -> float:
    """Convert an amount for comparison with a CapacityColumn.

    Rounding preserves order, so the comparison never rules out a node that the exact amounts would allow.
    """
    return float(min(max(amount, -1), _LARGEST_FLOAT))
