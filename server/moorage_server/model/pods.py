"""A Pod, reduced to the fields that scheduling uses.

The parts that the pods of one workload have in common are hashable, so they can be cache keys.
"""

from __future__ import annotations

from moorage_server.model.base import KubeObject, Value
from moorage_server.model.selectors import LabelSelector, NodeSelector, NodeSelectorTerm, Toleration
from moorage_server.model.storage import VolumeClaimSpec

Amounts = tuple[tuple[str, int], ...]
"""(resource, amount) pairs, sorted by name and without zeros. CPU is in millicores, the rest in whole units."""


class NodeConstraints(Value, frozen=True):
    """What a pod requires of the Node object: its nodeSelector, node affinity, tolerations and declared features."""

    selector: tuple[tuple[str, str], ...] = ()
    """spec.nodeSelector, as sorted (key, value) pairs."""
    required: NodeSelector | None = None
    """The required node affinity."""
    preferred: tuple[tuple[int, NodeSelectorTerm], ...] = ()
    """The preferred node affinity, as (weight, term) pairs."""
    tolerations: tuple[Toleration, ...] = ()
    features: tuple[str, ...] = ()
    """The features that a node must list in status.declaredFeatures to run the pod, sorted."""


class HostPort(Value, frozen=True):
    port: int
    protocol: str = "TCP"
    address: str = "0.0.0.0"


class AffinityTerm(Value, frozen=True):
    """A term of pod affinity or anti-affinity."""

    topology_key: str
    selector: LabelSelector | None
    """None selects no pod. The pod's matchLabelKeys and mismatchLabelKeys are already merged in."""
    namespaces: frozenset[str]
    """The listed namespaces. If the term has neither a list nor a namespace selector, the pod's own namespace."""
    namespace_selector: LabelSelector | None = None
    weight: int = 0
    """Zero for a required term."""


class SpreadConstraint(Value, frozen=True):
    """An entry of spec.topologySpreadConstraints."""

    topology_key: str
    max_skew: int
    required: bool
    """True for DoNotSchedule, False for ScheduleAnyway."""
    selector: LabelSelector | None
    """None selects no pod. The pod's matchLabelKeys are already merged in."""
    min_domains: int = 1
    honour_affinity: bool = True
    """Whether nodeAffinityPolicy is Honor."""
    honour_taints: bool = False
    """Whether nodeTaintsPolicy is Honor."""


class PodTopologyRules(Value, frozen=True):
    """A pod's rules that depend on where other pods are: pod affinity, anti-affinity and topology spread."""

    affinity: tuple[AffinityTerm, ...] = ()
    anti_affinity: tuple[AffinityTerm, ...] = ()
    preferred_affinity: tuple[AffinityTerm, ...] = ()
    preferred_anti_affinity: tuple[AffinityTerm, ...] = ()
    spread: tuple[SpreadConstraint, ...] = ()


class PodVolume(Value, frozen=True):
    """A volume that affects placement. ConfigMap, Secret, emptyDir and similar volumes are left out."""

    name: str
    claim: str = ""
    """The PersistentVolumeClaim's name; for an ephemeral volume, "<pod>-<volume>"."""
    template: VolumeClaimSpec | None = None
    """For a generic ephemeral volume, the spec of its volumeClaimTemplate."""
    source: str = ""
    """For an in-tree disk that is written in the pod itself, the field's name, such as gcePersistentDisk or iscsi."""
    disk: bytes = b""
    """The value of the `source` field, as JSON."""


class PodClaim(Value, frozen=True):
    """An entry of spec.resourceClaims."""

    name: str
    claim: str = ""
    """resourceClaimName."""
    template: str = ""
    """resourceClaimTemplateName."""
    generated: str | None = None
    """The claim that was generated from the template, according to status.resourceClaimStatuses.

    None if it has not been generated yet. Empty if the status says that no claim is needed.
    """


class Pod(KubeObject, frozen=True):
    kind = "Pod"

    requests: Amounts
    """What the pod takes from its node, counting init containers, sidecars, pod-level resources and overhead."""
    node_constraints: NodeConstraints
    node: str = ""
    """spec.nodeName."""
    phase: str = "Pending"
    ports: tuple[HostPort, ...] = ()
    topology: PodTopologyRules | None = None
    """None if the pod has no such rules."""
    volumes: tuple[PodVolume, ...] = ()
    claims: tuple[PodClaim, ...] = ()
    extended: tuple[tuple[str, Amounts], ...] = ()
    """(container name, its requests for extended resources), for the containers that have any.

    Init containers come first.
    """
    extended_claim: str = ""
    """The claim that status.extendedResourceClaimStatus names."""
    extended_by_claim: frozenset[str] = frozenset()
    """The extended resources that `extended_claim` provides. They do not count against the node's allocatable."""
    priority: int | None = None
    """None until the API server, or `manifests.admit`, has resolved the priority class."""
    priority_class: str = ""
    preempts: bool = True
    """False if preemptionPolicy is Never."""
    runtime_class: str = ""
    scheduler: str = "default-scheduler"
    gates: tuple[str, ...] = ()
    """The names of spec.schedulingGates."""
    group: str = ""
    """The name of the PodGroup that the pod belongs to, if any."""
    unsupported: tuple[str, ...] = ()
    """The paths of fields that may constrain placement and that Moorage cannot evaluate."""
    nominated_node: str = ""
    """For a pending pod, status.nominatedNodeName: the node on which it waits for its preemption victims to go."""
    older_requests: tuple[tuple[int, Amounts], ...] = ()
    """For a bound pod that older releases count differently: the last minor release of each way to count, oldest first,
    with its result.
    """
    start_time: str = ""
    """status.startTime, in RFC 3339. Empty until a kubelet has accepted the pod."""
    workload_ref: tuple[str, ...] = ()
    """From spec.workloadRef: the Workload's name, that of its pod group, and the replica key if there is one."""

    def requests_in(self, minor: int) -> Amounts:
        """The pod's requests as Kubernetes 1.<minor> counts them."""
        for last_minor, requests in self.older_requests:
            if minor <= last_minor:
                return requests
        return self.requests

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")
