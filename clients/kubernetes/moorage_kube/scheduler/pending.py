"""The pods that name this scheduler, in the units and the order in which they are placed."""

from __future__ import annotations

import re
import threading
from dataclasses import dataclass, field

from moorage import InvalidArgument
from moorage_kube.api.client import Json, Kubernetes
from moorage_kube.api.kinds import PODS, key_of
from moorage_kube.api.watcher import Event, Feed

GANG_LABEL = "moorage/gang"
SIZE_ANNOTATION = "moorage/gang-size"
TOPOLOGY_ANNOTATION = "moorage/gang-topology"

_WATCH_SECONDS = 30


@dataclass
class Unit:
    """One pod, or the pods of a gang."""

    key: str
    pending: list[Json] = field(default_factory=list)
    bound: list[Json] = field(default_factory=list)

    @property
    def priority(self) -> int:
        return max(int(pod["spec"].get("priority", 0)) for pod in self.pending)

    @property
    def created(self) -> str:
        return min(str(pod["metadata"]["creationTimestamp"]) for pod in self.pending)

    def gang(self) -> tuple[int, str] | None:
        """The size and topology key of a gang that is declared by label. Moorage itself reads a PodGroup's."""
        if not self.key.startswith("gang "):
            return None
        annotations = [pod["metadata"].get("annotations", {}) for pod in self.pending]
        terms = {(each.get(SIZE_ANNOTATION, ""), each.get(TOPOLOGY_ANNOTATION, "")) for each in annotations}
        if len(terms) > 1:
            raise InvalidArgument(f"the pods of {self.key} differ in {SIZE_ANNOTATION} or {TOPOLOGY_ANNOTATION}")
        size, topology_key = terms.pop()
        if not re.fullmatch(r"[1-9][0-9]{0,5}", size):
            problem = f"{size[:40]!r} is not a number of pods" if size else "is missing"
            raise InvalidArgument(f'{self.key}: the annotation {SIZE_ANNOTATION} {problem}; write one such as "8"')
        return int(size), topology_key


class Pods:
    def __init__(self, kube: Kubernetes, scheduler_name: str) -> None:
        self.changed = threading.Event()
        self._kube = kube
        self._selector = f"spec.schedulerName={scheduler_name},status.phase!=Succeeded,status.phase!=Failed"
        self._by_uid: dict[str, Json] = {}
        self._feed: Feed | None = None

    @property
    def problem(self) -> str:
        return f"cannot watch pods: {self._feed.problem}" if self._feed and self._feed.problem else ""

    def units(self) -> list[Unit]:
        """Those with a pod that waits for a node."""
        if self._feed is None or self._feed.expired:
            self._list()
        self.changed.clear()
        units: dict[str, Unit] = {}
        for pod in self._by_uid.copy().values():
            unit = units.setdefault(key := _unit_key(pod), Unit(key))
            (unit.bound if "nodeName" in pod["spec"] else unit.pending).append(pod)
        return [unit for unit in units.values() if unit.pending]

    def close(self) -> None:
        if self._feed:
            self._feed.close()

    def _list(self) -> None:
        pages = list(PODS.pages(self._kube, fieldSelector=self._selector))
        self._by_uid = {pod["metadata"]["uid"]: pod for _, pods in pages for pod in pods if _matters(pod)}
        self._feed = Feed(self._kube, PODS, pages[0][0], _WATCH_SECONDS, self._note, fieldSelector=self._selector)

    def _note(self, event: Event) -> None:
        change, pod = event
        if change != "DELETED" and _matters(pod):
            self._by_uid[pod["metadata"]["uid"]] = pod
        else:
            self._by_uid.pop(pod["metadata"]["uid"], None)
        self.changed.set()


def _matters(pod: Json) -> bool:
    if "deletionTimestamp" in pod["metadata"] or pod["spec"].get("schedulingGates"):
        return False
    return "nodeName" not in pod["spec"] or not _unit_key(pod).startswith("pod ")


def _unit_key(pod: Json) -> str:
    metadata = pod["metadata"]
    if group := pod["spec"].get("schedulingGroup", {}).get("podGroupName"):
        return f"PodGroup {metadata['namespace']}/{group}"
    if gang := metadata.get("labels", {}).get(GANG_LABEL):
        return f"gang {metadata['namespace']}/{gang}"
    return f"pod {key_of(pod)}"
