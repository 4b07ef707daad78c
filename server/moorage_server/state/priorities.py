"""Counts the placed pods by priority, so that the lowest one is known without reading any pod."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from moorage_server.model.pods import Pod
from moorage_server.state.index import Index
from moorage_server.state.node_table import PodInfo
from moorage_server.state.outlines import OutlinedPod


class PriorityIndex(Index):
    tracks_pods = True

    def __init__(self) -> None:
        self._counts: Counter[int | None] = Counter()

    def in_use(self) -> list[int | None]:
        """The priorities of the bound and held pods. None stands for the pods that have no spec.priority."""
        self._counts = +self._counts
        return list(self._counts)

    def add_pod(self, pod_info: PodInfo, row: int) -> None:
        self._counts[pod_info.pod.priority] += 1

    def remove_pod(self, pod_info: PodInfo, row: int) -> None:
        self._counts[pod_info.pod.priority] -= 1

    def accepts_outline(self, outline: Pod) -> bool:
        return True

    def count_outlines(self, pods: Sequence[OutlinedPod], rows: Sequence[int], step: int) -> None:
        for priority, count in Counter([pod.outline.priority for pod in pods]).items():
            self._counts[priority] += step * count
