"""Finds the Workload under which a running Kueue has admitted a pod.

A Workload names its owners, which are a Job or the pods themselves. The pods of other controllers, such as a JobSet,
are linked to their Workload by their labels or annotations. Anyone can write those, or an owner reference, so a link
that the pod makes is good only for as many pods as the Workload was admitted with.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from moorage_server.model.base import same_uid
from moorage_server.model.pods import Pod
from moorage_server.model.queues import KueueWorkload, WorkloadAdmission

Link = tuple[str, str, str]
"""The namespace, kind and name of a Workload, or of one of its owners."""

_NAMING_KEYS = (
    ("kueue.x-k8s.io/workload", KueueWorkload.kind),
    ("kueue.x-k8s.io/prebuilt-workload-name", KueueWorkload.kind),
    ("kueue.x-k8s.io/pod-group-name", KueueWorkload.kind),
    ("jobset.sigs.k8s.io/jobset-name", "JobSet"),
)
_DIRECT_OWNERS = (Pod.kind, "Job")


class Admitted(NamedTuple):
    workload: str
    """The Workload's namespace/name."""
    admission: WorkloadAdmission
    names_pod: bool
    """The pod itself owns the Workload, so no count limits the link."""


class AdmittedWorkloads:
    def __init__(self, workloads: Iterable[KueueWorkload]) -> None:
        self._by_link: dict[Link, dict[str, WorkloadAdmission]] = {}
        self.namespaces: set[str] = set()
        """Those that have, or have had, an admitted Workload. In the others, no pod need be decoded to find one."""
        for workload in workloads:
            self.put(None, workload)

    def put(self, old: KueueWorkload | None, new: KueueWorkload | None) -> list[Link]:
        """Follow a change, and return the links that it concerns."""
        before, after = list(_links_to(old)), list(_links_to(new))
        for link in set(before):
            assert old is not None
            del self._by_link[link][old.meta.key]
            if not self._by_link[link]:
                del self._by_link[link]
        if new is not None and new.admission is not None:
            self.namespaces.add(new.meta.namespace)
            for link in after:
                self._by_link.setdefault(link, {})[new.meta.key] = new.admission
        return before + after

    def find(self, pod: Pod) -> Admitted | None:
        if pod.meta.namespace not in self.namespaces:
            return None
        for link, uid in links_from(pod):
            for key, admission in sorted(self._by_link.get(link, {}).items()):
                owners = (each for each in admission.owners if (each.kind, each.name) == link[1:])
                if uid is None or any(same_uid(each.uid, uid) for each in owners):
                    return Admitted(key, admission, link[1] == Pod.kind and link[2] == pod.meta.name)
        return None


def links_from(pod: Pod) -> Iterator[tuple[Link, str | None]]:
    """Each way in which a pod may belong to a Workload, with the UID that an owner must have. A label has None."""
    meta = pod.meta
    yield (meta.namespace, Pod.kind, meta.name), meta.uid
    for owner in meta.owners:
        yield (meta.namespace, owner.kind, owner.name), owner.uid
    for key, kind in _NAMING_KEYS:
        if name := meta.annotations.get(key) or meta.labels.get(key):
            yield (meta.namespace, kind, name), None


def _links_to(workload: KueueWorkload | None) -> Iterator[Link]:
    if workload is None or workload.admission is None:
        return
    meta = workload.meta
    yield from ((meta.namespace, owner.kind, owner.name) for owner in meta.owners)
    if not meta.owners or any(owner.kind not in _DIRECT_OWNERS for owner in meta.owners):
        yield meta.namespace, workload.kind, meta.name
