"""Records the nodes on which each host port is in use, so that the NodePorts plugin need not scan every pod.

The cluster's state calls `add_pod` and `remove_pod` for each pod that is bound to a node or has a place reserved there.
A row is a node's position in the NumPy arrays that describe all nodes.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

from moorage_server.model.pods import HostPort, Pod
from moorage_server.plugins.node_ports.ports import ports_conflict
from moorage_server.state.columns import Mask
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeTable, PodInfo


class PortIndex(Index):
    tracks_pods = True

    def __init__(self, table: NodeTable) -> None:
        self._table = table
        self._rows: dict[int, dict[HostPort, Counter[int]]] = {}
        """By port number, then by full port (with protocol and address), the number of uses on each row."""

    def add_pod(self, pod_info: PodInfo, row: int) -> None:
        for port in pod_info.pod.ports:
            self._rows.setdefault(port.port, {}).setdefault(port, Counter())[row] += 1

    def remove_pod(self, pod_info: PodInfo, row: int) -> None:
        for port in pod_info.pod.ports:
            by_address = self._rows[port.port]
            rows = by_address[port]
            rows[row] -= 1
            if not rows[row]:
                del rows[row]
            if not rows:
                del by_address[port]
            if not by_address:
                del self._rows[port.port]

    def accepts_outline(self, outline: Pod) -> bool:
        return not outline.ports

    def rows_without_conflict(self, wanted: HostPort) -> Mask:
        mask = np.ones(self._table.size, np.bool_)
        for used, rows in self._rows.get(wanted.port, {}).items():
            if ports_conflict(wanted, used):
                mask[np.fromiter(rows, np.intp, len(rows))] = False
        return mask
