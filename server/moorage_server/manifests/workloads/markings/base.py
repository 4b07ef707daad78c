"""The pods of one gang of a workload, while they are being marked."""

from __future__ import annotations

from dataclasses import dataclass

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.workloads.base import DraftPod, Role, Workload
from moorage_server.model.base import Json


@dataclass(frozen=True, slots=True)
class DraftGang:
    name: str
    workload: Workload
    members: list[tuple[Role, list[DraftPod]]]
    """Each role with its pods, in order of rank."""

    @property
    def pods(self) -> list[DraftPod]:
        return [pod for _, pods in self.members for pod in pods]

    @property
    def minimum(self) -> int:
        return self.workload.minimum or sum(role.count - role.spare for role, _ in self.members)

    @property
    def has_spare_pods(self) -> bool:
        return any(role.spare for role, _ in self.members)

    def has_marking(self, key: str) -> bool:
        """Whether a template has this label or annotation."""
        return any(key in pods[0].labels or key in pods[0].annotations for _, pods in self.members)

    def annotations_with(self, key: str) -> Fields:
        """The annotations of the workload, or else of the first template, that have this key. Otherwise empty ones."""
        places = [self.workload.annotations, *(role.annotations for role, _ in self.members)]
        return next((annotations for annotations in places if annotations.has(key)), Fields({}))

    def pod_group(self, api_version: str, spec: Json) -> Json:
        metadata = {"name": self.name, "namespace": self.workload.meta.namespace}
        return {"apiVersion": api_version, "kind": "PodGroup", "metadata": metadata, "spec": spec}
