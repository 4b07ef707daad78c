"""The data about a cluster that only the packing policies (PACK and LEAST_FRAGMENTATION) read.

It is built on first use. A change to the cluster only marks parts of it as stale, and those are computed again when
they are next read. If nothing reads it for a long run of changes, it is dropped. Arrays have one row for each node.

A record is anything stored for the cluster, such as a Kubernetes object or a hold (the place reserved for a pod). A
unit is one physical DRA device with all its partitions, and UNIT_CAPACITY stands for all of one device.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage_server.manifests.resources import is_extended
from moorage_server.model.caching import BoundedCache
from moorage_server.model.claims import DeviceClass, ResourceClaim, ResourceClaimTemplate
from moorage_server.model.features import Features
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.group_resources import GroupUsage, NodeGroups
from moorage_server.plugins.group_resources.index import GroupIndex
from moorage_server.plugins.group_resources.values import Scorer
from moorage_server.plugins.packing.pod_mix import PodMix
from moorage_server.plugins.packing.unit_catalogue import UNIT_CAPACITY
from moorage_server.plugins.packing.unit_table import UnitTable, idle_score
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Ids, resized
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeState
from moorage_server.state.outlines import OutlinedPod
from moorage_server.state.records import Hold, Record

_BASE_UNREAD_LIMIT = 4096
"""The data is dropped after this many changes without a read, plus two for each record in the cluster."""


class PackingIndex(Index):
    """Builds the packing data on first use, so that it costs nothing under the default policy."""

    record_types = (DeviceClass, Hold, Node, Pod, ResourceClaim, ResourceClaimTemplate)

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._data: PackingData | None = None

    def put(self, old: Any, new: Any) -> None:
        if self._data is not None and not self._data.record_change(old, new):
            self._data = None

    def accepts_outline(self, outline: Pod) -> bool:
        return True

    def count_outlines(self, pods: Sequence[OutlinedPod], rows: Sequence[int], step: int) -> None:
        if self._data is not None and not self._data.record_outlines(pods):
            self._data = None

    def set_features(self, features: Features) -> None:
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
        self._stale_nodes = set(state.nodes.by_name)
        self._unread_changes = 0
        self._idle: Ids = np.zeros(0, np.int32)
        """By row, the part of `idle` that is due to extended resources and group resources."""
        self._allocatable_columns: BoundedCache[str, NDArray[np.float64]] = BoundedCache(64)

    def record_change(self, old: Record | None, new: Record | None) -> bool:
        """Mark what the change affects. Returns False if so much is unread that this object should be dropped."""
        for record in (old, new):
            if isinstance(record, Hold | Pod):
                self._stale_nodes.add(record.node)
            elif isinstance(record, Node):
                self._stale_nodes.add(record.meta.name)
            elif isinstance(record, DeviceClass):
                self._units = None
            if record is not None and self._mix is not None:
                self._mix.record_change(record)
        return self._count_unread(1)

    def record_outlines(self, pods: Sequence[OutlinedPod]) -> bool:
        """The same as `record_change`, for pods and holds that are not decoded."""
        for pod in pods:
            self._stale_nodes.add(pod.node)
            if self._mix is not None:
                self._mix.record_outline(pod)
        return self._count_unread(len(pods))

    def _count_unread(self, changes: int) -> bool:
        limit = _BASE_UNREAD_LIMIT + 2 * len(self._state.records)
        if self._mix is not None and len(self._mix.stale) > limit:
            self._mix = None
        self._unread_changes += changes
        return max(self._unread_changes, len(self._stale_nodes)) <= limit

    def mix(self) -> PodMix:
        """The cluster's pods, counted by what they request of devices."""
        self._unread_changes = 0
        if self._mix is None:
            self._mix = PodMix(self._state)
        self._mix.refresh()
        return self._mix

    def units(self) -> UnitTable:
        """The table of each node's physical DRA devices. The caller must refresh it."""
        self._unread_changes = 0
        if self._units is None:
            self._units = UnitTable(self._state.index(DeviceIndex), self._state.features)
        return self._units

    def idle(self) -> Ids:
        """For each node, how idle its devices are: `idle_score` summed over drivers, extended and group resources."""
        units = self.units()
        units.refresh()
        self._refresh()
        return self._idle + units.idle

    def allocatable(self, resource: str) -> NDArray[np.float64]:
        """Each node's allocatable amount. Callers must not write to it."""
        self._refresh()
        if (column := self._allocatable_columns.get(resource)) is None:
            amounts = (_allocatable(node_state, resource) for node_state in self._state.nodes.rows)
            column = self._allocatable_columns.remember(resource, np.fromiter(amounts, np.float64))
        return column

    def _refresh(self) -> None:
        nodes, self._unread_changes = self._state.nodes, 0
        if len(self._idle) != nodes.size:
            self._idle = resized(self._idle, nodes.size)
            self._allocatable_columns.clear()
        for node_state in filter(None, map(nodes.find, self._stale_nodes)):
            self._idle[node_state.row] = self._idle_score(node_state)
            for resource, column in self._allocatable_columns.items():
                column[node_state.row] = _allocatable(node_state, resource)
        self._stale_nodes.clear()

    def _idle_score(self, node_state: NodeState) -> int:
        idle = 0
        for resource, total in node_state.existing.allocatable.items():
            if total > 0 and is_extended(resource):
                idle += idle_score(total - node_state.requested.get(resource, 0), total)
        if (group_state := self._state.index(GroupIndex).group_state(node_state)) is not None:
            offered, used = group_state
            idle += idle_score(free_group_capacity(offered, used), free_group_capacity(offered, ()))
        return min(idle, 2**30)  # The column is int32, and `idle` adds the DRA devices' score to it.


def free_group_capacity(offered: NodeGroups, used: GroupUsage) -> int:
    """The free capacity of a node's KubeDevice group resources, where an unused device counts as UNIT_CAPACITY.

    Each group that directly contains consumable resources is one device. Its free fraction is that of its fullest
    resource.
    """
    taken, free_by_group = dict(used), dict[str, int]()
    for resource in offered.resources:
        if resource.scorer is Scorer.LEFTOVER and resource.allocatable > 0:
            left = max(resource.allocatable - resource.used_externally - taken.get(resource.name, 0), 0)
            group = resource.name.rpartition("/")[0]
            free_by_group[group] = min(
                free_by_group.get(group, UNIT_CAPACITY), UNIT_CAPACITY * left // resource.allocatable
            )
    return sum(free_by_group.values())


def _allocatable(node_state: NodeState | None, resource: str) -> int:
    return node_state.node.allocatable.get(resource, 0) if node_state is not None and node_state.node is not None else 0
