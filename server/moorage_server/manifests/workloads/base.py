"""What every controller's module fills in: a workload's templates, and how many pods each one makes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.metadata import read_annotations, read_labels, read_meta
from moorage_server.manifests.names import LABEL_VALUE, SUBDOMAIN
from moorage_server.manifests.objects import pack_within_limits
from moorage_server.manifests.pods import read_pod
from moorage_server.manifests.scrub import scrub_metadata, scrub_template
from moorage_server.manifests.templates import pod_manifest
from moorage_server.manifests.workloads.totals import DemandTotals
from moorage_server.model.base import Json, Meta


@dataclass(slots=True)
class DraftPod:
    """The parts of a pod that differ between the pods of one template."""

    name: str
    labels: dict[str, str]
    annotations: dict[str, str]
    spec: Json
    """It is shared with other pods, so replace it and never change it in place."""


@dataclass(slots=True)
class Role:
    """One pod template of a workload, such as its workers', and the pods that it makes."""

    name: str
    template: Fields
    """The template as it was written, so that an error can name its path."""
    pod: Json
    """The manifest that each pod is copied from."""
    count: int = 0
    spare: int = 0
    """How many of these pods the workload can start without."""
    finish: Callable[[DraftPod, int, int], None] | None = None
    """Gives a pod its name and its own labels, from the number of its gang and its index among this role's pods."""
    volume_claims: dict[str, Json] = field(default_factory=dict)
    """A manifest, still without a name, for each PersistentVolumeClaim that every pod gets to itself, by volume."""
    pods_per_job: int = 0
    """In a JobSet, the size of one Job."""

    @property
    def spec(self) -> Fields:
        return Fields(self.pod["spec"])

    @property
    def annotations(self) -> Fields:
        return self.template.child("metadata").child("annotations")

    def add_labels(self, labels: dict[str, str]) -> None:
        self.pod["metadata"]["labels"] = {**self.pod["metadata"]["labels"], **labels}

    def add_to_spec(self, key: str, *entries: Json) -> None:
        """Append to one of the spec's lists, such as its containers."""
        if entries:
            self.pod["spec"] = {**self.pod["spec"], key: [*self.spec.raw_list(key), *entries]}


@dataclass(slots=True)
class Workload:
    """A validated workload that has not been expanded into pods yet."""

    root: Fields
    meta: Meta
    totals: DemandTotals
    roles: list[Role] = field(default_factory=list)
    gangs: int = 1
    """How many times the roles are repeated. Only a LeaderWorkerSet has several gangs."""
    minimum: int | None = None
    """How many pods of a gang must fit, of whichever roles. None means all but the roles' spare pods."""
    objects: list[Json] = field(default_factory=list)
    """Other objects that the controller creates, such as volume claims that all the pods share."""
    kubernetes_group: Json | None = None
    """The spec of the Kubernetes PodGroup that the controller creates."""
    volcano_group: Json | None = None
    """The spec of the Volcano PodGroup that the controller creates."""

    @property
    def kind(self) -> str:
        return self.root.text("kind")

    @property
    def is_built_in(self) -> bool:
        """Only Kubernetes' own API groups lack a dot."""
        return "." not in self.root.text("apiVersion")

    @property
    def spec(self) -> Fields:
        return self.root.child("spec")

    @property
    def labels(self) -> Fields:
        return self.root.child("metadata").child("labels").with_values(dict(self.meta.labels))

    @property
    def annotations(self) -> Fields:
        return self.root.child("metadata").child("annotations").with_values(dict(self.meta.annotations))

    @property
    def size(self) -> int:
        """The number of pods in one gang."""
        return sum(role.count for role in self.roles)

    def inherit(self, metadata: Fields) -> None:
        """Take on the labels and annotations of the object, such as a Job, through which the pods are created."""
        self.meta = replace(
            self.meta,
            labels={**self.meta.labels, **read_labels(metadata.child("labels"))},
            annotations={**self.meta.annotations, **read_annotations(metadata.child("annotations"))},
        )

    def name_for_labels(self) -> str:
        """The workload's name, which is refused if it is too long for the label that its pods get."""
        return self.root.child("metadata").check_format("name", self.meta.name, LABEL_VALUE)

    def read_role(self, name: str, parent: Fields, key: str = "template") -> Role:
        """Validate the pod template `key` of `parent`. The role has no pods until it is given to `add`."""
        parent.require(key)
        template = parent.child(key)
        template = template.with_values(scrub_template(template.values))
        pod = pod_manifest(template, self.root.text("apiVersion"), self.kind, self.meta)
        # Validate the template in place, so that an error names the path that the caller wrote.
        read_pod(template, self.meta, b"")
        return Role(name, template, pod)

    def add(self, role: Role, count: int, finish: Callable[[DraftPod, int, int], None]) -> None:
        """Give each gang `count` pods of the role, if the demand has room for them."""
        role.count, role.finish = count, finish
        pods = count * self.gangs
        size = len(pack_within_limits(role.pod)) + len(pack_within_limits(role.volume_claims))
        # A template without pods counts once, since reading it took as long.
        self.totals.add(pods, pods * len(role.volume_claims), max(pods, 1) * size, templates=1)
        self.roles.append(role)

    def read_minimum(self, parent: Fields, key: str) -> None:
        """Take the gang's minimum from a field, after all roles are added. Zero means that it is not set."""
        self.minimum = parent.integer(key, default=0) or None
        if self.minimum and self.minimum > self.size:
            parent.refuse(key, f"{self.minimum} is more than the {self.size} pods", "lower it, or add replicas")


def new_workload(document: Json, totals: DemandTotals) -> Workload:
    """A workload with validated metadata, and no roles yet."""
    pack_within_limits(document)
    root = Fields(document)
    root.allow_only({"apiVersion", "kind", "metadata", "spec", "status"})
    given = scrub_metadata(root.child("metadata").values)
    metadata = root.child("metadata").with_values({**given, "namespace": given.get("namespace") or "default"})
    return Workload(root, read_meta(metadata, SUBDOMAIN, namespaced=True), totals)
