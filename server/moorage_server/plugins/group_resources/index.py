"""What each node offers and uses of group resources, worked out when it is asked for."""

from __future__ import annotations

from typing import Any

import numpy as np

from moorage_server.model.nodes import Node
from moorage_server.plugins import group_resources as groups
from moorage_server.state.columns import Ids, resized
from moorage_server.state.holds import HoldIndex
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeState, NodeTable, PodInfo
from moorage_server.state.records import Hold

GroupState = tuple[groups.NodeGroups, groups.Used]


class GroupIndex(Index):
    record_types = (Hold, Node)
    tracks_pods = True

    def __init__(self, table: NodeTable, holds: HoldIndex) -> None:
        self._table = table
        self._holds = holds
        self._stale: set[int] = set()
        self._kinds: Ids = np.zeros(0, np.int32)
        self._ids: dict[GroupState | None, int] = {None: 0}

    def put(self, old: Any, new: Any) -> None:
        record = new or old
        if isinstance(record, Node):
            self._stale.add(self._table.by_name[record.meta.name].row)
        elif record.groups and (node_state := self._table.by_name.get(record.node)):
            self._stale.add(node_state.row)

    def add_pod(self, pod_info: PodInfo, row: int) -> None:
        self._stale.add(row)

    def remove_pod(self, pod_info: PodInfo, row: int) -> None:
        self._stale.add(row)

    def on(self, state: NodeState | None) -> GroupState | None:
        """None if the node has no group resources."""
        offered = groups.node_groups(state.node) if state is not None and state.node is not None else None
        if state is None or offered is None:
            return None
        used: groups.Used = ()
        for resident in state.pods.values():
            if annotation := self.annotation_of(resident):
                used = groups.take(used, groups.charge(offered, annotation))
        return offered, used

    def annotation_of(self, resident: PodInfo) -> str:
        """A bound pod is charged by its own annotation or, until that has an assignment, by its hold's."""
        if resident.hold:
            return resident.hold.groups
        meta, own = resident.pod.meta, groups.pod_annotation(resident.pod)
        hold = self._holds.of_pod(meta.key, meta.uid)
        return (
            hold.groups if hold and hold.groups and hold.node == resident.node and not groups.assignments(own) else own
        )

    def kinds(self) -> Ids:
        """Equal for nodes that offer and use the same. Zero for those without group resources."""
        table = self._table
        if len(self._ids) > 2 * table.size + 1:
            self._ids = {None: 0}
            self._stale.update(range(table.size))
        self._kinds = resized(self._kinds, table.size)
        for row in self._stale:
            self._kinds[row] = self._ids.setdefault(self.on(table.rows[row]), len(self._ids))
        self._stale.clear()
        return self._kinds
