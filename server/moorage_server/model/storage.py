"""Volumes, their claims, and what drivers say about them."""

from __future__ import annotations

from collections.abc import Mapping

from moorage_server.model.base import KubeObject, Value
from moorage_server.model.selectors import LabelSelector, NodeSelector


class VolumeClaimSpec(Value, frozen=True):
    access_modes: frozenset[str]
    size: int
    """In bytes."""
    storage_class: str | None = None
    """None: unset, so the default class applies. The beta annotation wins over the field."""
    volume: str = ""
    mode: str = "Filesystem"
    selector: LabelSelector | None = None
    attributes_class: str = ""


class PersistentVolumeClaim(KubeObject, frozen=True):
    kind = "PersistentVolumeClaim"

    spec: VolumeClaimSpec
    phase: str = "Pending"


class VolumeClaimRef(Value, frozen=True):
    namespace: str
    name: str
    uid: str = ""


class PersistentVolume(KubeObject, frozen=True):
    kind = "PersistentVolume"

    access_modes: frozenset[str]
    size: int
    storage_class: str = ""
    mode: str = "Filesystem"
    attributes_class: str = ""
    claim: VolumeClaimRef | None = None
    affinity: NodeSelector | None = None
    phase: str = ""
    """Empty if the manifest has no status."""
    source: str = ""
    """The name of the field that says where the volume lives, such as csi, local or awsElasticBlockStore."""
    disk: bytes = b""
    """That field's value, as JSON."""
    driver: str = ""
    """For a CSI volume."""
    handle: str = ""


class StorageClass(KubeObject, frozen=True):
    kind = "StorageClass"

    provisioner: str
    waits_for_consumer: bool = False
    allowed_topologies: NodeSelector | None = None
    """Each topology term as a term of In expressions. None: anywhere."""


class CSINode(KubeObject, frozen=True):
    kind = "CSINode"

    limits: Mapping[str, int | None]
    """How many volumes each installed driver can attach. None: no limit."""


class CSIDriver(KubeObject, frozen=True):
    kind = "CSIDriver"

    tracks_capacity: bool = False
    required_on_node: bool = False
    """spec.preventPodSchedulingIfMissing."""


class CSIStorageCapacity(KubeObject, frozen=True):
    kind = "CSIStorageCapacity"

    storage_class: str
    topology: LabelSelector | None = None
    capacity: int | None = None
    largest_volume: int | None = None


class VolumeAttachment(KubeObject, frozen=True):
    kind = "VolumeAttachment"

    driver: str
    node: str
    volume: str = ""
