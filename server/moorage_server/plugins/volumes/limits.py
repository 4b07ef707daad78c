"""Attach limits: how many volumes of each CSI driver a node has, and how many its CSINode allows.

VolumeIndex keeps the counts up to date, and the volume plugin reads them. An `Attachment` is a pair of driver and
volume handle. A `delta` is positive to add a use and negative to remove it. A mask has one row for each node.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from moorage_server.model.base import Value
from moorage_server.model.storage import CSINode
from moorage_server.plugins.volumes.columns import UNLIMITED, NodeColumns
from moorage_server.plugins.volumes.in_tree import Attachment, has_migrated
from moorage_server.plugins.volumes.ref_counts import RefCounts
from moorage_server.state.columns import Mask
from moorage_server.state.node_masks import NodeMasks
from moorage_server.state.node_table import NodeTable


class ExceededLimit(Value, frozen=True):
    """A pod would add `added` volumes of a driver to the `count` that a node has, which goes over its `limit`."""

    driver: str
    added: int
    count: int
    limit: int


class VolumeLimits:
    """Nodes are identified by name, because a CSINode or a VolumeAttachment may be observed before its Node."""

    def __init__(self, table: NodeTable, masks: NodeMasks) -> None:
        self._table = table
        self._csi_nodes: dict[str, CSINode] = {}
        self._pods: RefCounts[tuple[str, Attachment], str] = RefCounts()
        """By node and volume, the pods that use it there."""
        self._nodes: RefCounts[Attachment, str] = RefCounts()
        """By volume, the nodes on which pods use it."""
        self._attached: dict[str, RefCounts[str, str]] = {}
        """By node and driver, the volume handles that a pod uses or a VolumeAttachment reports."""
        self._columns = NodeColumns(table, masks)

    def set_csi_node(self, name: str, csi_node: CSINode | None) -> None:
        if csi_node is None:
            self._csi_nodes.pop(name, None)
        else:
            self._csi_nodes[name] = csi_node
        self._columns.invalidate(name)

    def count_use(self, node: str, attachment: Attachment, pod: str, delta: int) -> None:
        """A pod starts or stops using a volume on a node."""
        self._pods.count((node, attachment), pod, delta)
        self._nodes.count(attachment, node, delta)
        self.count_attached(node, attachment, delta)

    def count_attached(self, node: str, attachment: Attachment, delta: int) -> None:
        """Count a volume against the node's limit, without recording a pod that uses it."""
        attached = self._attached.setdefault(node, RefCounts())
        attached.count(*attachment, delta)
        if not attached:
            del self._attached[node]
        self._columns.invalidate(node)

    def limit(self, node: str, driver: str) -> int | None:
        csi_node = self._csi_nodes.get(node)
        return csi_node.limits.get(driver) if csi_node else None

    def handles(self, node: str, driver: str) -> Collection[str]:
        attached = self._attached.get(node)
        return attached.get(driver, ()) if attached else ()

    def pods(self, node: str, attachment: Attachment) -> Collection[str]:
        return self._pods.get((node, attachment), ())

    def holders(self, node: str, driver: str) -> tuple[str, ...]:
        """The pods that use the driver's volumes on the node."""
        return tuple(sorted({pod for name in self.handles(node, driver) for pod in self.pods(node, (driver, name))}))

    def attached(self, node: str) -> dict[str, tuple[int, int | None]]:
        """For each driver on the node, its number of volumes and its limit."""
        csi_node = self._csi_nodes.get(node)
        drivers = {*self._attached.get(node, ()), *(csi_node.limits if csi_node else ())}
        return {driver: (len(self.handles(node, driver)), self.limit(node, driver)) for driver in sorted(drivers)}

    def has_driver(self, node: str, driver: str) -> bool:
        return node in self._csi_nodes and driver in self._csi_nodes[node].limits

    def has_migrated(self, node: str, source: str) -> bool:
        return has_migrated(self._csi_nodes.get(node), source)

    def exceeded_limits(self, node: str, wanted: Collection[Attachment]) -> Iterator[ExceededLimit]:
        """The limits that the node would exceed with these volumes.

        As in kube-scheduler, a volume needs no new slot if a pod on the node already uses it. A VolumeAttachment alone
        is not enough for that.
        """
        drivers = [driver for driver, handle in wanted if (node, (driver, handle)) not in self._pods]
        for driver in sorted(set(drivers)):
            added, count, limit = drivers.count(driver), len(self.handles(node, driver)), self.limit(node, driver)
            if limit is not None and count + added > limit:
                yield ExceededLimit(driver, added, count, limit)

    def rows_with_room(self, driver: str, handles: Collection[str]) -> Mask:
        """The nodes that can take these volumes of one driver. It is `exceeded_limits` for all nodes at once."""
        free_slots = self._columns.read(("room", driver), lambda node: self._free_slots(node.meta.name, driver))
        fits: Mask = free_slots >= len(handles)
        # A volume that a pod already uses on a node needs no new slot there.
        shared = [nodes for handle in handles if (nodes := self._nodes.get((driver, handle)))]
        if shared and not fits[self._table.alive].all():
            added = np.full(self._table.size, len(handles))
            for nodes in shared:
                added[[self._table.by_name[name].row for name in nodes]] -= 1
            fits = (added == 0) | (free_slots >= added)
        return fits

    def rows_with_driver(self, driver: str) -> Mask:
        return self._columns.read(("driver", driver), lambda node: self.has_driver(node.meta.name, driver)) > 0

    def migrated_rows(self, source: str) -> Mask:
        """The nodes that use the CSI driver for this in-tree volume source."""
        return self._columns.read(("migrated", source), lambda node: self.has_migrated(node.meta.name, source)) > 0

    def _free_slots(self, node: str, driver: str) -> int:
        limit = self.limit(node, driver)
        return UNLIMITED if limit is None else limit - len(self.handles(node, driver))
