"""Small predicates on PersistentVolumeClaims, PersistentVolumes and StorageClasses, which follow kube-scheduler.

They read only their arguments. The volume plugin, its index and the capacity planners all use them.
"""

from __future__ import annotations

from collections.abc import Iterator

from moorage_server.model.base import Labels, Value, object_key, same_uid
from moorage_server.model.node_selection import selects
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.selectors import LabelSelector, NodeSelector, NodeSelectorTerm
from moorage_server.model.storage import (
    CSIStorageCapacity,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
    VolumeClaimSpec,
)

BIND_COMPLETED = "pv.kubernetes.io/bind-completed"
ZONE, REGION = "topology.kubernetes.io/zone", "topology.kubernetes.io/region"
BETA_ZONE, BETA_REGION = "failure-domain.beta.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/region"
ZONE_LABELS = {ZONE: ZONE, REGION: REGION, BETA_ZONE: ZONE, BETA_REGION: REGION}
"""The labels that confine a volume to zones or regions, each with the label to read on a node that lacks it."""
ZONE_SEPARATOR = "__"

_SELECTED_NODE = "volume.kubernetes.io/selected-node"

AccessibleTopology = NodeSelector | None
"""The nodes from which a volume or a storage capacity is accessible. None means all nodes."""


class ClaimRequirements(Value, frozen=True):
    """What a claim requires of an available volume, besides its storage class and size."""

    access_modes: frozenset[str]
    mode: str
    attributes_class: str
    selector: LabelSelector | None

    @staticmethod
    def of(spec: VolumeClaimSpec) -> ClaimRequirements:
        return ClaimRequirements(spec.access_modes, spec.mode, spec.attributes_class, spec.selector)

    def met_by(self, volume: PersistentVolume) -> bool:
        return (
            self.access_modes <= volume.access_modes
            and self.mode == volume.mode
            and self.attributes_class == volume.attributes_class
            and (self.selector is None or self.selector.matches(volume.meta.labels))
        )


def claim_keys(pod: Pod) -> list[str]:
    """The namespace/name of each PersistentVolumeClaim that the pod uses, without duplicates."""
    return list(dict.fromkeys(object_key(pod.meta.namespace, v.claim) for v in pod.volumes if v.claim))


def is_bound(claim: PersistentVolumeClaim) -> bool:
    """Setting spec.volumeName is not enough: the PersistentVolume controller must have completed the binding."""
    return bool(claim.spec.volume) and BIND_COMPLETED in claim.meta.annotations


def is_read_write_once_pod(claim: PersistentVolumeClaim) -> bool:
    return "ReadWriteOncePod" in claim.spec.access_modes


def selected_node(claim: PersistentVolumeClaim) -> str | None:
    """The node that a scheduler has chosen for the claim's volume to be provisioned for, if any."""
    return claim.meta.annotations.get(_SELECTED_NODE)


def why_unusable(claim: PersistentVolumeClaim) -> str | None:
    """Why no new pod may use the claim, as a phrase to follow the claim's name. None if it can be used."""
    if claim.phase == "Lost":
        return f"has lost its volume {claim.spec.volume}".rstrip()
    return "is being deleted" if claim.meta.deleting else None


def is_owned_by(claim: PersistentVolumeClaim, pod: Pod) -> bool:
    return any(
        owner.controller and owner.kind == "Pod" and owner.name == pod.meta.name and same_uid(owner.uid, pod.meta.uid)
        for owner in claim.meta.owners
    )


def is_available(volume: PersistentVolume) -> bool:
    """Whether any claim may bind the volume. One without a status counts, as the controller would make it Available."""
    return volume.claim is None and volume.phase in ("Available", "") and not volume.meta.deleting


def claim_ref_key(volume: PersistentVolume) -> str:
    """The namespace/name of the claim in the volume's claimRef, or an empty string."""
    return object_key(volume.claim.namespace, volume.claim.name) if volume.claim else ""


def belongs_to_another(volume: PersistentVolume, claim: PersistentVolumeClaim) -> bool:
    if volume.claim is None:
        return False
    return claim_ref_key(volume) != claim.meta.key or not same_uid(volume.claim.uid, claim.meta.uid)


def matches_prebound(volume: PersistentVolume, claim: PersistentVolumeClaim) -> bool:
    """Whether a claim can bind a volume whose claimRef names it. The phase, labels and access modes are ignored."""
    return (
        volume.claim is not None
        and volume.claim.uid in ("", claim.meta.uid)
        and volume.size >= claim.spec.size
        and volume.mode == claim.spec.mode
        and volume.attributes_class == claim.spec.attributes_class
        and not volume.meta.deleting
    )


def can_provision(storage_class: StorageClass) -> bool:
    return storage_class.provisioner not in ("", "kubernetes.io/no-provisioner")


def volume_topology(affinity: NodeSelector | None) -> AccessibleTopology:
    """A volume's node affinity without its matchFields, since Kubernetes matches it against node labels alone."""
    if affinity is None or not any(term.fields for term in affinity.terms):
        return affinity
    # A term with only matchFields then matches every node, and so does the whole selector.
    if any(term.fields and not term.expressions for term in affinity.terms):
        return None
    return NodeSelector(tuple(NodeSelectorTerm(term.expressions) for term in affinity.terms))


def capacity_topology(capacity: CSIStorageCapacity) -> AccessibleTopology:
    """The nodes that can use a CSIStorageCapacity: none if nodeTopology is unset, and all if it is empty."""
    if capacity.topology is None:
        return NodeSelector(())
    return NodeSelector((NodeSelectorTerm(capacity.topology.expressions),)) if capacity.topology.expressions else None


def is_accessible(topology: AccessibleTopology, node: Node) -> bool:
    return topology is None or selects(topology, node)


def largest_new_volume(capacity: CSIStorageCapacity, promised: int) -> int:
    """The size of the largest volume that can be provisioned, after subtracting the bytes promised to other claims.

    The result is negative if none can be.
    """
    reported = capacity.capacity if capacity.largest_volume is None else capacity.largest_volume
    if reported is None:
        return -1
    if promised and capacity.capacity is not None:
        return min(reported, capacity.capacity - promised)
    return reported


def zones_of(volume: PersistentVolume) -> Iterator[tuple[str, frozenset[str]]]:
    """Each zone or region label of the volume, with the values that it lists.

    A label with an empty value is ignored.
    """
    for key in ZONE_LABELS:
        if (text := volume.meta.labels.get(key)) is not None:
            values = frozenset(part.strip() for part in text.split(ZONE_SEPARATOR))
            if "" not in values:
                yield key, values


def in_zone(labels: Labels, key: str, values: frozenset[str]) -> bool:
    """Whether a node's labels satisfy one zone label of a volume. A node with no zone or region label always does."""
    value = labels.get(key, labels.get(ZONE_LABELS[key]))
    return value in values or not any(name in labels for name in ZONE_LABELS)
