"""Claims, volumes and classes, judged as kube-scheduler judges them."""

from __future__ import annotations

from collections.abc import Collection, Iterator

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
"""Each label of a volume that confines it, with the label to try on a node that lacks it."""
ZONE_SEPARATOR = "__"

_SELECTED_NODE = "volume.kubernetes.io/selected-node"
_DEFAULT_MARKS = ("storageclass.kubernetes.io/is-default-class", "storageclass.beta.kubernetes.io/is-default-class")

Reach = NodeSelector | None
"""The nodes that can use something. None: all."""


class Shape(Value, frozen=True):
    """What a claim asks of an available volume, besides its class and size."""

    access_modes: frozenset[str]
    mode: str
    attributes_class: str
    selector: LabelSelector | None

    @staticmethod
    def of(spec: VolumeClaimSpec) -> Shape:
        return Shape(spec.access_modes, spec.mode, spec.attributes_class, spec.selector)

    def suits(self, volume: PersistentVolume) -> bool:
        return (
            self.access_modes <= volume.access_modes
            and self.mode == volume.mode
            and self.attributes_class == volume.attributes_class
            and (self.selector is None or self.selector.matches(volume.meta.labels))
        )


def claim_keys(pod: Pod) -> list[str]:
    """The keys of the pod's volume claims, each once."""
    return list(dict.fromkeys(object_key(pod.meta.namespace, v.claim) for v in pod.volumes if v.claim))


def is_bound(claim: PersistentVolumeClaim) -> bool:
    """Naming a volume is not enough: the controller must have finished."""
    return bool(claim.spec.volume) and BIND_COMPLETED in claim.meta.annotations


def is_exclusive(claim: PersistentVolumeClaim) -> bool:
    return "ReadWriteOncePod" in claim.spec.access_modes


def selected_node(claim: PersistentVolumeClaim) -> str | None:
    return claim.meta.annotations.get(_SELECTED_NODE)


def ailment(claim: PersistentVolumeClaim) -> str | None:
    """Why no new pod may use the claim, as words that follow its name."""
    if claim.phase == "Lost":
        return f"has lost its volume {claim.spec.volume}".rstrip()
    return "is being deleted" if claim.meta.deleting else None


def is_owned_by(claim: PersistentVolumeClaim, pod: Pod) -> bool:
    return any(
        owner.controller and owner.kind == "Pod" and owner.name == pod.meta.name and same_uid(owner.uid, pod.meta.uid)
        for owner in claim.meta.owners
    )


def is_available(volume: PersistentVolume) -> bool:
    """A manifest without a status counts, since the controller would make it Available."""
    return volume.claim is None and volume.phase in ("Available", "") and not volume.meta.deleting


def reserved_for(volume: PersistentVolume) -> str:
    """The key of the claim that the volume's claimRef names, if any."""
    return object_key(volume.claim.namespace, volume.claim.name) if volume.claim else ""


def belongs_to_another(volume: PersistentVolume, claim: PersistentVolumeClaim) -> bool:
    if volume.claim is None:
        return False
    return reserved_for(volume) != claim.meta.key or not same_uid(volume.claim.uid, claim.meta.uid)


def suits_as_reserved(volume: PersistentVolume, claim: PersistentVolumeClaim) -> bool:
    """For a volume whose claimRef names the claim. Its phase, labels and access modes are not looked at."""
    return (
        volume.claim is not None
        and volume.claim.uid in ("", claim.meta.uid)
        and volume.size >= claim.spec.size
        and volume.mode == claim.spec.mode
        and volume.attributes_class == claim.spec.attributes_class
        and not volume.meta.deleting
    )


def default_class(classes: Collection[StorageClass]) -> StorageClass | None:
    """Of those marked as the default, the newest, and of equally new ones the first by name."""
    marked = [c for c in classes if any(c.meta.annotations.get(mark) == "true" for mark in _DEFAULT_MARKS)]
    return max(sorted(marked, key=lambda c: c.meta.name), key=lambda c: c.meta.created, default=None)


def can_provision(storage_class: StorageClass) -> bool:
    return storage_class.provisioner not in ("", "kubernetes.io/no-provisioner")


def reach_of(affinity: NodeSelector | None) -> Reach:
    """A volume's node affinity as it takes effect: Kubernetes matches it against labels alone, passing over fields."""
    if affinity is None or not any(term.fields for term in affinity.terms):
        return affinity
    if any(term.fields and not term.expressions for term in affinity.terms):
        return None
    return NodeSelector(tuple(NodeSelectorTerm(term.expressions) for term in affinity.terms))


def capacity_reach(capacity: CSIStorageCapacity) -> Reach:
    if capacity.topology is None:
        return NodeSelector(())
    return NodeSelector((NodeSelectorTerm(capacity.topology.expressions),)) if capacity.topology.expressions else None


def reaches(reach: Reach, node: Node) -> bool:
    return reach is None or selects(reach, node)


def largest_new_volume(capacity: CSIStorageCapacity, promised: int) -> int:
    """What can be provisioned once `promised` bytes are gone. Negative: nothing."""
    reported = capacity.capacity if capacity.largest_volume is None else capacity.largest_volume
    if reported is None:
        return -1
    return min(reported, capacity.capacity - promised) if promised and capacity.capacity is not None else reported


def zones_of(volume: PersistentVolume) -> Iterator[tuple[str, frozenset[str]]]:
    """Each zone or region label with the values that it lists. One with an empty value is passed over."""
    for key in ZONE_LABELS:
        if (text := volume.meta.labels.get(key)) is not None:
            values = frozenset(part.strip() for part in text.split(ZONE_SEPARATOR))
            if "" not in values:
                yield key, values


def in_zone(labels: Labels, key: str, values: frozenset[str]) -> bool:
    """A node with no zone or region label at all is in every zone."""
    return labels.get(key, labels.get(ZONE_LABELS[key])) in values or not any(name in labels for name in ZONE_LABELS)
