"""How many volumes each driver has on each node, against the limits of the CSINodes."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from moorage_server.model.base import Value
from moorage_server.model.storage import CSINode
from moorage_server.plugins.volumes.columns import UNLIMITED, Columns, Tally
from moorage_server.plugins.volumes.in_tree import Attachment, has_migrated
from moorage_server.state.columns import Mask
from moorage_server.state.node_masks import NodeMasks
from moorage_server.state.node_table import NodeTable


class Excess(Value, frozen=True):
    driver: str
    added: int
    count: int
    limit: int


class VolumeLimits:
    """Keyed by node name, because a CSINode or an attachment may come before its node."""

    def __init__(self, table: NodeTable, masks: NodeMasks) -> None:
        self._table = table
        self._csi_nodes: dict[str, CSINode] = {}
        self._pods: Tally[tuple[str, Attachment], str] = Tally()
        self._nodes: Tally[Attachment, str] = Tally()
        """Where pods use each volume."""
        self._present: dict[str, Tally[str, str]] = {}
        """The handles on each node by driver, whether a pod or a VolumeAttachment put them there."""
        self._columns = Columns(table, masks)

    def set_csi_node(self, name: str, csi_node: CSINode | None) -> None:
        if csi_node is None:
            self._csi_nodes.pop(name, None)
        else:
            self._csi_nodes[name] = csi_node
        self._columns.touch(name)

    def count_use(self, node: str, attachment: Attachment, pod: str, step: int) -> None:
        self._pods.count((node, attachment), pod, step)
        self._nodes.count(attachment, node, step)
        self.count_presence(node, attachment, step)

    def count_presence(self, node: str, attachment: Attachment, step: int) -> None:
        present = self._present.setdefault(node, Tally())
        present.count(*attachment, step)
        if not present:
            del self._present[node]
        self._columns.touch(node)

    def limit(self, node: str, driver: str) -> int | None:
        csi_node = self._csi_nodes.get(node)
        return csi_node.limits.get(driver) if csi_node else None

    def handles(self, node: str, driver: str) -> Collection[str]:
        present = self._present.get(node)
        return present.get(driver, ()) if present else ()

    def pods(self, node: str, attachment: Attachment) -> Collection[str]:
        return self._pods.get((node, attachment), ())

    def holders(self, node: str, driver: str) -> tuple[str, ...]:
        return tuple(sorted({pod for name in self.handles(node, driver) for pod in self.pods(node, (driver, name))}))

    def attached(self, node: str) -> dict[str, tuple[int, int | None]]:
        csi_node = self._csi_nodes.get(node)
        drivers = {*self._present.get(node, ()), *(csi_node.limits if csi_node else ())}
        return {driver: (len(self.handles(node, driver)), self.limit(node, driver)) for driver in sorted(drivers)}

    def has_driver(self, node: str, driver: str) -> bool:
        return node in self._csi_nodes and driver in self._csi_nodes[node].limits

    def has_migrated(self, node: str, source: str) -> bool:
        return has_migrated(self._csi_nodes.get(node), source)

    def excesses(self, node: str, wanted: Collection[Attachment]) -> Iterator[Excess]:
        """As in kube-scheduler, only a pod's use makes a volume free to add: a VolumeAttachment alone does not."""
        drivers = [attachment[0] for attachment in wanted if (node, attachment) not in self._pods]
        for driver in sorted(set(drivers)):
            added, count, limit = drivers.count(driver), len(self.handles(node, driver)), self.limit(node, driver)
            if limit is not None and count + added > limit:
                yield Excess(driver, added, count, limit)

    def with_room(self, driver: str, handles: Collection[str]) -> Mask:
        """The vector form of `excesses`, for one driver."""
        room = self._columns.read(("room", driver), lambda node: self._room(node.meta.name, driver))
        fits: Mask = room >= len(handles)
        shared = [nodes for handle in handles if (nodes := self._nodes.get((driver, handle)))]
        if shared and not fits[self._table.alive].all():
            added = np.full(self._table.size, len(handles))
            for nodes in shared:
                added[[self._table.by_name[name].row for name in nodes]] -= 1
            fits = (added == 0) | (room >= added)
        return fits

    def with_driver(self, driver: str) -> Mask:
        return self._columns.read(("driver", driver), lambda node: self.has_driver(node.meta.name, driver)) > 0

    def migrated(self, source: str) -> Mask:
        return self._columns.read(("migrated", source), lambda node: self.has_migrated(node.meta.name, source)) > 0

    def _room(self, node: str, driver: str) -> int:
        limit = self.limit(node, driver)
        return UNLIMITED if limit is None else limit - len(self.handles(node, driver))
