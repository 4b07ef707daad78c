"""Tells the scheduler which group resources (KubeDevice's hierarchical devices) each node offers and uses.

Usage is worked out on demand from the annotations of the pods on a node. That includes pods with a *hold*, which is
room that Moorage has reserved for a pod that is not yet bound. A *row* is a node's index in the NumPy arrays.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.plugins import group_resources
from moorage_server.state.columns import Ids, resized
from moorage_server.state.holds import HoldIndex
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeState, NodeTable, PodInfo
from moorage_server.state.outlines import OutlinedPod
from moorage_server.state.records import Hold

GroupState = tuple[group_resources.NodeGroups, group_resources.GroupUsage]
"""What a node offers, and what its pods use of that."""


class GroupIndex(Index):
    record_types = (Hold, Node)
    tracks_pods = True

    def __init__(self, table: NodeTable, holds: HoldIndex) -> None:
        self._table = table
        self._holds = holds
        self._stale_rows: set[int] = set()
        self._classes: Ids = np.zeros(0, np.int32)
        self._class_ids: dict[GroupState | None, int] = {None: 0}

    def put(self, old: Any, new: Any) -> None:
        record = new or old
        if isinstance(record, Node):
            self._stale_rows.add(self._table.by_name[record.meta.name].row)
        elif record.groups and (node_state := self._table.by_name.get(record.node)):
            self._stale_rows.add(node_state.row)

    def add_pod(self, pod_info: PodInfo, row: int) -> None:
        self._stale_rows.add(row)

    def remove_pod(self, pod_info: PodInfo, row: int) -> None:
        self._stale_rows.add(row)

    def accepts_outline(self, outline: Pod) -> bool:
        return True

    def count_outlines(self, pods: Sequence[OutlinedPod], rows: Sequence[int], step: int) -> None:
        self._stale_rows.update(rows)

    def group_state(self, node_state: NodeState | None) -> GroupState | None:
        """What the node offers and uses, or None if it has no group resources."""
        offered = (
            group_resources.node_groups(node_state.node)
            if node_state is not None and node_state.node is not None
            else None
        )
        if node_state is None or offered is None:
            return None
        used: group_resources.GroupUsage = ()
        for pod_info in node_state.pods.values():
            if annotation := self.annotation_of(pod_info):
                used = group_resources.add_usage(used, group_resources.pod_usage(offered, annotation))
        return offered, used

    def annotation_of(self, pod_info: PodInfo) -> str:
        """The annotation that says which group resources a pod uses.

        A held pod uses the one in its hold. A bound pod uses its own, unless that has no assignment yet and the pod
        still has a hold on the same node.
        """
        if pod_info.hold:
            return pod_info.hold.groups
        own = group_resources.pod_annotation(pod_info.pod)
        hold = self._holds.of_pod(pod_info.pod.meta.key, pod_info.pod.meta.uid)
        if hold and hold.groups and hold.node == pod_info.node and not group_resources.assignments(own):
            return hold.groups
        return own

    def equivalence_classes(self) -> Ids:
        """A number for each row, equal for nodes that offer and use the same. It is 0 if they offer nothing."""
        table = self._table
        if len(self._class_ids) > 2 * table.size + 1:
            # Most of the numbers are for states that no node has any more, so start again.
            self._class_ids = {None: 0}
            self._stale_rows.update(range(table.size))
        self._classes = resized(self._classes, table.size)
        for row in self._stale_rows:
            self._classes[row] = self._class_ids.setdefault(self.group_state(table.rows[row]), len(self._class_ids))
        self._stale_rows.clear()
        return self._classes
