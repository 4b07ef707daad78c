"""In-tree volume types, which predate CSI, such as awsElasticBlockStore and gcePersistentDisk.

The volume plugin asks two things here: which inline disks two pods on one node cannot share, and what CSI migration
makes of a disk (its driver, its volume handle and its topology). Throughout, `source` is the name of the volume's
source field, and `disk: bytes` is that field's value as JSON.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from moorage_server.model.base import Json, Labels, Value
from moorage_server.model.errors import quote
from moorage_server.model.pods import Pod
from moorage_server.model.selectors import Expression, NodeSelector, NodeSelectorTerm
from moorage_server.model.storage import CSINode, PersistentVolume
from moorage_server.plugins.volumes.matching import (
    BETA_REGION,
    BETA_ZONE,
    REGION,
    ZONE,
    ZONE_SEPARATOR,
    AccessibleTopology,
    volume_topology,
)

Attachment = tuple[str, str]
"""A volume as it counts against a node's attach limit: its CSI driver and its volume handle."""

Disk = tuple[str, ...]
"""Identifies an inline disk: its source, then any other distinguishing values, and last the disk's name."""


class InTreePlugin(Value, frozen=True):
    """An in-tree volume plugin, and the CSI driver that replaces it."""

    name: str
    driver: str
    id_field: str
    """The field of the volume source that identifies the disk."""
    zone_label: str = ""
    """The driver's own zone label, if migration rewrites a volume's zones to use it."""


IN_TREE_PLUGINS = {
    "awsElasticBlockStore": InTreePlugin(
        "kubernetes.io/aws-ebs", "ebs.csi.aws.com", "volumeID", "topology.ebs.csi.aws.com/zone"
    ),
    "azureDisk": InTreePlugin("kubernetes.io/azure-disk", "disk.csi.azure.com", "diskURI"),
    "cinder": InTreePlugin(
        "kubernetes.io/cinder", "cinder.csi.openstack.org", "volumeID", "topology.cinder.csi.openstack.org/zone"
    ),
    "gcePersistentDisk": InTreePlugin(
        "kubernetes.io/gce-pd", "pd.csi.storage.gke.io", "pdName", "topology.gke.io/zone"
    ),
    "portworxVolume": InTreePlugin("kubernetes.io/portworx-volume", "pxd.portworx.com", "volumeID"),
}
"""By source. kube-scheduler counts no other in-tree plugin against an attach limit."""

_DRIVERS = {plugin.name: plugin.driver for plugin in IN_TREE_PLUGINS.values()}
_PROVISIONERS_WITHOUT_LIMIT = (
    "kubernetes.io/azure-file",
    "kubernetes.io/vsphere-volume",
    "kubernetes.io/no-provisioner",
)
_MIGRATED_PLUGINS = "storage.alpha.kubernetes.io/migrated-plugins"
# An EBS volume written as a URL, such as aws://us-east-1a/vol-123. The group is the volume's ID.
_AWS_URL = re.compile(r"aws://[^/]*/+(vol-[^/]*)/*")


def driver_of(provisioner: str) -> str:
    """The CSI driver whose attach limit this provisioner's volumes count against, or an empty string if none."""
    return "" if provisioner in _PROVISIONERS_WITHOUT_LIMIT else _DRIVERS.get(provisioner, provisioner)


def translation_error(source: str, disk: bytes) -> str | None:
    """Why a disk cannot be translated for its CSI driver, starting with the field at fault.

    None if there is no error.
    """
    if (plugin := IN_TREE_PLUGINS.get(source)) is None:
        return None
    fields = _fields(disk)
    name = fields.get(plugin.id_field)
    if not isinstance(name, str) or not name:
        return f"{source}.{plugin.id_field}: {quote(name)} does not name a disk"
    if source == "awsElasticBlockStore" and name.startswith("aws://") and not _AWS_URL.fullmatch(name):
        return f"{source}.volumeID: {quote(name)} is not an EBS volume; write aws://ZONE/vol-ID or vol-ID"
    kind = fields.get("kind") or "Managed"
    if source == "azureDisk" and str(kind).lower() != "managed":
        return f"{source}.kind: {quote(kind)} has no CSI driver; use a Managed disk"
    return None


def disk_attachment(source: str, disk: bytes, labels: Labels) -> Attachment | None:
    """The driver and handle that CSI migration gives an in-tree disk. None if it counts against no limit."""
    if (plugin := IN_TREE_PLUGINS.get(source)) is None or translation_error(source, disk):
        return None
    handle = _fields(disk)[plugin.id_field]
    if source == "gcePersistentDisk":
        handle = f"projects/UNSPECIFIED/{_gce_location(labels)}/disks/{handle}"
    elif source == "awsElasticBlockStore" and (url := _AWS_URL.fullmatch(handle)):
        handle = url[1]
    return plugin.driver, handle


def attachment_of(volume: PersistentVolume) -> Attachment | None:
    if volume.driver and volume.handle:
        return volume.driver, volume.handle
    return disk_attachment(volume.source, volume.disk, volume.meta.labels)


def inline_attachments(pod: Pod) -> set[Attachment]:
    """The attachments of the disks that are written in the pod's spec, without a claim."""
    return {found for v in pod.volumes if v.source and (found := disk_attachment(v.source, v.disk, {}))}


def inline_disks(pod: Pod) -> dict[Disk, bool]:
    """The pod's inline disks that can conflict with another pod's, and whether it needs each one exclusively.

    Two pods on one node conflict over a disk if either of them needs it exclusively.
    """
    disks: dict[Disk, bool] = {}
    for volume in pod.volumes:
        if volume.source:
            fields = _fields(volume.disk)
            # As in kube-scheduler, two pods cannot share an EBS disk even if both only read it.
            exclusive = volume.source == "awsElasticBlockStore" or not fields.get("readOnly")
            for disk in _disk_identities(volume.source, fields):
                disks[disk] = exclusive or disks.get(disk, False)
    return disks


def disk_name(disk: Disk) -> str:
    return disk[-1]


def describe_disk(disk: Disk) -> str:
    """For example, "gcePersistentDisk disk data-1"."""
    source, *_, name = disk
    return f"{source} disk {name}"


def has_migrated(csi_node: CSINode | None, source: str) -> bool:
    """Whether the CSINode's annotation says that its node uses the CSI driver for this in-tree source."""
    listed = csi_node.meta.annotations.get(_MIGRATED_PLUGINS, "") if csi_node else ""
    return IN_TREE_PLUGINS[source].name in listed.split(",")


def migrated_topology(volume: PersistentVolume) -> AccessibleTopology:
    """A bound volume's topology for nodes that have migrated its plugin, where the CSI driver's zone label applies."""
    plugin = IN_TREE_PLUGINS.get(volume.source)
    if plugin is None or not plugin.zone_label:
        return volume_topology(volume.affinity)
    terms = volume.affinity.terms if volume.affinity else ()
    keys = {expression.key for term in terms for expression in term.expressions}
    zone = _zone_label_in(keys) or _zone_label_in(volume.meta.labels) or ZONE
    renamed = {BETA_REGION: REGION} if zone == BETA_ZONE else {}
    listed = {part.strip() for part in volume.meta.labels.get(zone, "").split(ZONE_SEPARATOR)} - {""}
    if any(expression.key == zone and expression.values for term in terms for expression in term.expressions):
        renamed[zone] = plugin.zone_label
    elif listed:
        # Only the volume's label names its zones, so they are added to every term of the affinity.
        added = Expression(plugin.zone_label, "In", tuple(sorted(listed)))
        terms = tuple(replace(t, expressions=(*t.expressions, added)) for t in terms or (NodeSelectorTerm(),))
    elif volume.affinity is None:
        return None
    return volume_topology(NodeSelector(tuple(_rename_keys(term, renamed) for term in terms)))


def _zone_label_in(keys: Collection[str]) -> str | None:
    return next((key for key in (ZONE, BETA_ZONE) if key in keys), None)


def _rename_keys(term: NodeSelectorTerm, renamed: dict[str, str]) -> NodeSelectorTerm:
    return replace(term, expressions=tuple(replace(e, key=renamed.get(e.key, e.key)) for e in term.expressions))


def _gce_location(labels: Labels) -> str:
    zones = (labels.get(BETA_ZONE) or labels.get(ZONE) or "UNSPECIFIED").split(ZONE_SEPARATOR)
    return f"zones/{zones[0]}" if len(zones) == 1 else f"regions/{zones[0].rpartition('-')[0]}"


def _disk_identities(source: str, fields: Json) -> Iterator[Disk]:
    match source:
        case "gcePersistentDisk" | "awsElasticBlockStore":
            yield source, str(fields.get(IN_TREE_PLUGINS[source].id_field))
        case "iscsi":
            yield source, str(fields.get("iqn"))
        case "rbd" if isinstance(monitors := fields.get("monitors"), list):
            # Two volumes are in the same Ceph cluster if they have any monitor in common.
            for monitor in monitors:
                yield source, str(monitor), f"{fields.get('pool') or 'rbd'}/{fields.get('image')}"


@lru_cache(maxsize=4096)
def _fields(disk: bytes) -> Json:
    fields = msgspec.json.decode(disk or b"{}")
    return fields if isinstance(fields, dict) else {}
