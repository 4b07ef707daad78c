"""Pods. The parts that pods of one workload share are hashable, so caches can key on them."""

from __future__ import annotations

from moorage_server.model.base import KubeObject, Value
from moorage_server.model.selectors import LabelSelector, NodeSelector, NodeSelectorTerm, Toleration
from moorage_server.model.storage import VolumeClaimSpec

Amounts = tuple[tuple[str, int], ...]
"""Sorted by resource name, without zeros. CPU in thousandths, everything else in whole units."""


class NodeChoice(Value, frozen=True):
    """What a pod asks of a node's labels and taints."""

    selector: tuple[tuple[str, str], ...] = ()
    required: NodeSelector | None = None
    preferred: tuple[tuple[int, NodeSelectorTerm], ...] = ()
    """Each term with its weight."""
    tolerations: tuple[Toleration, ...] = ()


class HostPort(Value, frozen=True):
    port: int
    protocol: str = "TCP"
    address: str = "0.0.0.0"


class AffinityTerm(Value, frozen=True):
    topology_key: str
    selector: LabelSelector | None
    """None selects no pod. The pod's matchLabelKeys and mismatchLabelKeys are already merged in."""
    namespaces: frozenset[str]
    """The pod's own namespace, if the term has neither a list nor a namespace selector."""
    namespace_selector: LabelSelector | None = None
    weight: int = 0


class SpreadConstraint(Value, frozen=True):
    topology_key: str
    max_skew: int
    required: bool
    """DoNotSchedule, as against ScheduleAnyway."""
    selector: LabelSelector | None
    """None selects no pod. The pod's matchLabelKeys are already merged in."""
    min_domains: int = 1
    honour_affinity: bool = True
    honour_taints: bool = False


class Topology(Value, frozen=True):
    """The rules that read other pods."""

    affinity: tuple[AffinityTerm, ...] = ()
    anti_affinity: tuple[AffinityTerm, ...] = ()
    preferred_affinity: tuple[AffinityTerm, ...] = ()
    preferred_anti_affinity: tuple[AffinityTerm, ...] = ()
    spread: tuple[SpreadConstraint, ...] = ()


class PodVolume(Value, frozen=True):
    """A volume that matters to placement. Config maps, secrets, empty dirs and the like are left out."""

    name: str
    claim: str = ""
    """The PersistentVolumeClaim's name; for an ephemeral volume, "<pod>-<volume>"."""
    template: VolumeClaimSpec | None = None
    """Set for an ephemeral volume."""
    source: str = ""
    """For an in-tree disk written inline: the field's name, such as gcePersistentDisk or iscsi."""
    disk: bytes = b""
    """That field's value, as JSON."""


class PodClaim(Value, frozen=True):
    """An entry of spec.resourceClaims."""

    name: str
    claim: str = ""
    template: str = ""
    generated: str | None = None
    """For a template, the claim that the pod's status names. None: not made yet. Empty: none is needed."""


class Pod(KubeObject, frozen=True):
    kind = "Pod"

    requests: Amounts
    """What the pod takes from its node, counting init containers, sidecars, pod-level resources and overhead."""
    choice: NodeChoice
    node: str = ""
    phase: str = "Pending"
    ports: tuple[HostPort, ...] = ()
    topology: Topology | None = None
    volumes: tuple[PodVolume, ...] = ()
    claims: tuple[PodClaim, ...] = ()
    extended: tuple[tuple[str, Amounts], ...] = ()
    """Each container that requests extended resources, with those requests. Init containers come first."""
    extended_claim: str = ""
    """The claim that status.extendedResourceClaimStatus names."""
    extended_by_claim: frozenset[str] = frozenset()
    """The resources which that claim provides, so the node's allocatable does not."""
    priority: int | None = None
    """None until the API server, or `admit`, has resolved the priority class."""
    priority_class: str = ""
    preempts: bool = True
    runtime_class: str = ""
    scheduler: str = "default-scheduler"
    gates: tuple[str, ...] = ()
    group: str = ""
    """The PodGroup that it belongs to."""
    unsupported: tuple[str, ...] = ()
    """The paths of fields that may constrain placement and that Moorage cannot evaluate."""

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")
