"""The indexes that only the packing policies read. They are built on first use, and catch up when they are read."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage_server.manifests.resources import is_extended
from moorage_server.model.caching import BoundedCache
from moorage_server.model.claims import DeviceClass, ResourceClaim, ResourceClaimTemplate
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.group_resources import NodeGroups, Used
from moorage_server.plugins.group_resources.index import GroupIndex
from moorage_server.plugins.group_resources.values import Scorer
from moorage_server.plugins.packing.pod_mix import PodMix
from moorage_server.plugins.packing.unit_catalogue import WHOLE
from moorage_server.plugins.packing.unit_table import UnitTable, idleness
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Ids, resized
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeState
from moorage_server.state.records import Hold, Record, Settings

_SPARE_CHANGES = 4096


class PackingIndex(Index):
    """Builds the packing data on first use, so that it costs nothing under the default policy."""

    record_types = (DeviceClass, Hold, Node, Pod, ResourceClaim, ResourceClaimTemplate, Settings)

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._data: PackingData | None = None

    def put(self, old: Any, new: Any) -> None:
        if self._data is not None and not self._data.note(old, new):
            self._data = None

    def data(self) -> PackingData:
        if self._data is None:
            self._data = PackingData(self._state)
        return self._data


class PackingData:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._mix: PodMix | None = None
        self._units: UnitTable | None = None
        self._stale = set(state.nodes.by_name)
        self._unread = 0
        self._idle: Ids = np.zeros(0, np.int32)
        self._offered: BoundedCache[str, NDArray[np.float64]] = BoundedCache(64)

    def note(self, old: Record | None, new: Record | None) -> bool:
        """False: so much has changed unread that the book is no longer worth keeping."""
        for record in (old, new):
            if isinstance(record, Hold | Pod):
                self._stale.add(record.node)
            elif isinstance(record, Node):
                self._stale.add(record.meta.name)
            elif isinstance(record, DeviceClass | Settings):
                self._units = None
            if record is not None and self._mix is not None:
                self._mix.note(record)
        limit = _SPARE_CHANGES + 2 * len(self._state.records)
        if self._mix is not None and len(self._mix.stale) > limit:
            self._mix = None
        self._unread += 1
        return max(self._unread, len(self._stale)) <= limit

    def mix(self) -> PodMix:
        self._unread = 0
        if self._mix is None:
            self._mix = PodMix(self._state)
        self._mix.refresh()
        return self._mix

    def units(self) -> UnitTable:
        """The caller refreshes it."""
        self._unread = 0
        if self._units is None:
            self._units = UnitTable(self._state.index(DeviceIndex), self._state.settings.features)
        return self._units

    def idle(self) -> Ids:
        """The sum of `idleness` over each node's drivers, extended resources and group resources."""
        units = self.units()
        units.refresh()
        self._refresh()
        return self._idle + units.idle

    def offered(self, resource: str) -> NDArray[np.float64]:
        """Each node's allocatable amount. Callers must not write to it."""
        self._refresh()
        if (column := self._offered.get(resource)) is None:
            amounts = (_allocatable(state, resource) for state in self._state.nodes.rows)
            column = self._offered.remember(resource, np.fromiter(amounts, np.float64))
        return column

    def _refresh(self) -> None:
        nodes, self._unread = self._state.nodes, 0
        if len(self._idle) != nodes.size:
            self._idle = resized(self._idle, nodes.size)
            self._offered.clear()
        for state in filter(None, map(nodes.find, self._stale)):
            self._idle[state.row] = self._idleness(state)
            for resource, column in self._offered.items():
                column[state.row] = _allocatable(state, resource)
        self._stale.clear()

    def _idleness(self, state: NodeState) -> int:
        idle = 0
        for resource, total in state.existing.allocatable.items():
            if total > 0 and is_extended(resource):
                idle += idleness(total - state.requested.get(resource, 0), total)
        if (found := self._state.index(GroupIndex).on(state)) is not None:
            idle += idleness(free_in_groups(*found), free_in_groups(found[0], ()))
        return min(idle, 2**30)


def free_in_groups(offered: NodeGroups, used: Used) -> int:
    """Each group with leaves that are used up is a unit, and is as free as its fullest leaf."""
    taken, rooms = dict(used), dict[str, int]()
    for resource in offered.resources:
        if resource.scorer is Scorer.LEFTOVER and resource.allocatable > 0:
            left = max(resource.allocatable - resource.set_aside - taken.get(resource.name, 0), 0)
            group = resource.name.rpartition("/")[0]
            rooms[group] = min(rooms.get(group, WHOLE), WHOLE * left // resource.allocatable)
    return sum(rooms.values())


def _allocatable(state: NodeState | None, resource: str) -> int:
    return state.node.allocatable.get(resource, 0) if state is not None and state.node is not None else 0
