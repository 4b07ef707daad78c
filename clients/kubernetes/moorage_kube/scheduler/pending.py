"""Watches the pods that name this scheduler, and groups the pending ones into the units that are placed together.

A unit is a single pod or a gang, whose pods are placed all or none. A pod joins a gang through a PodGroup or through
the label `moorage/gang`.
"""

from __future__ import annotations

import re
import threading
from dataclasses import dataclass, field

from moorage import InvalidArgument
from moorage_kube.api.client import Json, Kubernetes
from moorage_kube.api.kinds import PODS
from moorage_kube.api.watcher import Event, Watcher

GANG_LABEL = "moorage/gang"
SIZE_ANNOTATION = "moorage/gang-size"
TOPOLOGY_ANNOTATION = "moorage/gang-topology"

_WATCH_SECONDS = 30


@dataclass
class SchedulingUnit:
    """One pod, or the pods of a gang."""

    key: str
    """Its kind and name, as in "pod ns/a", "gang ns/a" or "PodGroup ns/a"."""
    pending: list[Json] = field(default_factory=list)
    bound: list[Json] = field(default_factory=list)
    """The members of the gang that already have a node."""

    @property
    def priority(self) -> int:
        return max(int(pod["spec"].get("priority", 0)) for pod in self.pending)

    @property
    def created(self) -> str:
        return min(str(pod["metadata"]["creationTimestamp"]) for pod in self.pending)

    def gang(self) -> tuple[int, str] | None:
        """The size and topology key of a gang that is declared by label, from its pods' annotations.

        Returns None for a single pod, and for a PodGroup, whose settings Moorage reads itself.
        """
        if _unit_kind(self.pending[0]) != "gang":
            return None
        annotations = [pod["metadata"].get("annotations", {}) for pod in self.pending]
        declared = {(each.get(SIZE_ANNOTATION, ""), each.get(TOPOLOGY_ANNOTATION, "")) for each in annotations}
        if len(declared) > 1:
            raise InvalidArgument(f"the pods of {self.key} differ in {SIZE_ANNOTATION} or {TOPOLOGY_ANNOTATION}")
        size, topology_key = declared.pop()
        if not re.fullmatch(r"[1-9][0-9]{0,5}", size):
            problem = f"{size[:40]!r} is not a number of pods" if size else "is missing"
            raise InvalidArgument(f'{self.key}: the annotation {SIZE_ANNOTATION} {problem}; write one such as "8"')
        return int(size), topology_key


class PodCache:
    """This scheduler's pods, kept current by a watch. `changed` is set on every event, to wake the main loop."""

    def __init__(self, kube: Kubernetes, scheduler_name: str) -> None:
        self.changed = threading.Event()
        self._kube = kube
        self._selector = f"spec.schedulerName={scheduler_name},status.phase!=Succeeded,status.phase!=Failed"
        self._by_uid: dict[str, Json] = {}
        self._watcher: Watcher | None = None

    @property
    def problem(self) -> str:
        return f"cannot watch pods: {self._watcher.problem}" if self._watcher and self._watcher.problem else ""

    def units(self) -> list[SchedulingUnit]:
        """Returns the units that have a pending pod, and clears `changed`. Lists the pods first if no watch is open."""
        # After an outage, etcd may have been restored, which a watch does not report.
        if self._watcher is None or self._watcher.expired or self._watcher.lost_contact:
            self._list_and_watch()
        self.changed.clear()
        units: dict[str, SchedulingUnit] = {}
        for pod in self._by_uid.copy().values():
            key = _unit_key(pod)
            unit = units.setdefault(key, SchedulingUnit(key))
            if "nodeName" in pod["spec"]:
                unit.bound.append(pod)
            else:
                unit.pending.append(pod)
        return [unit for unit in units.values() if unit.pending]

    def close(self) -> None:
        if self._watcher:
            self._watcher.close()

    def _list_and_watch(self) -> None:
        pages = list(PODS.pages(self._kube, fieldSelector=self._selector))
        self.close()
        self._by_uid = {pod["metadata"]["uid"]: pod for _, pods in pages for pod in pods if _is_relevant(pod)}
        version, _ = pages[0]
        self._watcher = Watcher(self._kube, PODS, version, _WATCH_SECONDS, self._on_event, fieldSelector=self._selector)

    def _on_event(self, event: Event) -> None:
        change, pod = event
        if change != "DELETED" and _is_relevant(pod):
            self._by_uid[pod["metadata"]["uid"]] = pod
        else:
            self._by_uid.pop(pod["metadata"]["uid"], None)
        self.changed.set()


def _is_relevant(pod: Json) -> bool:
    """Whether the pod is ready to be scheduled, or is a bound member of a gang."""
    if "deletionTimestamp" in pod["metadata"] or pod["spec"].get("schedulingGates"):
        return False
    return "nodeName" not in pod["spec"] or _unit_kind(pod) != "pod"


def _unit_kind(pod: Json) -> str:
    kind, _ = _unit_of(pod)
    return kind


def _unit_key(pod: Json) -> str:
    kind, name = _unit_of(pod)
    return f"{kind} {pod['metadata']['namespace']}/{name}"


def _unit_of(pod: Json) -> tuple[str, str]:
    """The kind and name of the pod's unit. A PodGroup takes precedence over the gang label."""
    if group := pod["spec"].get("schedulingGroup", {}).get("podGroupName"):
        return "PodGroup", group
    if gang := pod["metadata"].get("labels", {}).get(GANG_LABEL):
        return "gang", gang
    return "pod", pod["metadata"]["name"]
