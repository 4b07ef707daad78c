"""Which nodes have each host port in use."""

from __future__ import annotations

from collections import Counter

import numpy as np

from moorage_server.model.pods import HostPort
from moorage_server.plugins.node_ports.ports import clash
from moorage_server.state.columns import Mask
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeTable, PodInfo


class PortIndex(Index):
    tracks_pods = True

    def __init__(self, table: NodeTable) -> None:
        self._table = table
        self._rows: dict[int, dict[HostPort, Counter[int]]] = {}

    def add_pod(self, pod_info: PodInfo, row: int) -> None:
        for port in pod_info.pod.ports:
            self._rows.setdefault(port.port, {}).setdefault(port, Counter())[row] += 1

    def remove_pod(self, pod_info: PodInfo, row: int) -> None:
        for port in pod_info.pod.ports:
            variants = self._rows[port.port]
            rows = variants[port]
            rows[row] -= 1
            if not rows[row]:
                del rows[row]
            if not rows:
                del variants[port]
            if not variants:
                del self._rows[port.port]

    def free(self, wanted: HostPort) -> Mask:
        mask = np.ones(self._table.size, np.bool_)
        for used, rows in self._rows.get(wanted.port, {}).items():
            if clash(wanted, used):
                mask[np.fromiter(rows, np.intp, len(rows))] = False
        return mask
