"""Disks from before CSI: which of them clash on a node, and which CSI driver now serves each."""

from __future__ import annotations

import re
from collections.abc import Iterator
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
    Reach,
    reach_of,
)

Attachment = tuple[str, str]
"""What takes one place under a limit: a driver, and its handle for the volume."""

Disk = tuple[str, ...]
"""The name of an inline source, then whatever tells its disks apart, with the disk's own name last."""


class Plugin(Value, frozen=True):
    name: str
    driver: str
    id_field: str
    zone_label: str = ""
    """The driver's own label, if a volume's zones are rewritten to it."""


PLUGINS = {
    "awsElasticBlockStore": Plugin(
        "kubernetes.io/aws-ebs", "ebs.csi.aws.com", "volumeID", "topology.ebs.csi.aws.com/zone"
    ),
    "azureDisk": Plugin("kubernetes.io/azure-disk", "disk.csi.azure.com", "diskURI"),
    "cinder": Plugin(
        "kubernetes.io/cinder", "cinder.csi.openstack.org", "volumeID", "topology.cinder.csi.openstack.org/zone"
    ),
    "gcePersistentDisk": Plugin("kubernetes.io/gce-pd", "pd.csi.storage.gke.io", "pdName", "topology.gke.io/zone"),
    "portworxVolume": Plugin("kubernetes.io/portworx-volume", "pxd.portworx.com", "volumeID"),
}
"""By the name of the source's field. kube-scheduler counts no other in-tree plugin against a limit."""

_DRIVERS = {plugin.name: plugin.driver for plugin in PLUGINS.values()}
_UNCOUNTED = ("kubernetes.io/azure-file", "kubernetes.io/vsphere-volume", "kubernetes.io/no-provisioner")
_MIGRATED_PLUGINS = "storage.alpha.kubernetes.io/migrated-plugins"
_AWS_URL = re.compile(r"aws://[^/]*/+(vol-[^/]*)/*")


def driver_of(provisioner: str) -> str:
    """The driver whose limit a class's volumes count against. Empty: none."""
    return "" if provisioner in _UNCOUNTED else _DRIVERS.get(provisioner, provisioner)


def untranslatable(source: str, disk: bytes) -> str | None:
    """The field that keeps a disk from being handed to its CSI driver, and what is wrong with it."""
    if (plugin := PLUGINS.get(source)) is None:
        return None
    fields = _fields(disk)
    name = fields.get(plugin.id_field)
    if not isinstance(name, str) or not name:
        return f"{source}.{plugin.id_field}: {quote(name)} does not name a disk"
    if source == "awsElasticBlockStore" and name.startswith("aws://") and not _AWS_URL.fullmatch(name):
        return f"{source}.volumeID: {quote(name)} is not an EBS volume; write aws://ZONE/vol-ID or vol-ID"
    if source == "azureDisk" and str(kind := fields.get("kind") or "Managed").lower() != "managed":
        return f"{source}.kind: {quote(kind)} has no CSI driver; use a Managed disk"
    return None


def disk_attachment(source: str, disk: bytes, labels: Labels) -> Attachment | None:
    if (plugin := PLUGINS.get(source)) is None or untranslatable(source, disk):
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
    return {found for v in pod.volumes if v.source and (found := disk_attachment(v.source, v.disk, {}))}


def inline_disks(pod: Pod) -> dict[Disk, bool]:
    """The disks that can clash, each with whether the pod needs it to itself. Two uses clash if either does."""
    disks: dict[Disk, bool] = {}
    for volume in pod.volumes:
        if volume.source:
            fields = _fields(volume.disk)
            alone = volume.source == "awsElasticBlockStore" or not fields.get("readOnly")
            for disk in _identities(volume.source, fields):
                disks[disk] = alone or disks.get(disk, False)
    return disks


def has_migrated(csi_node: CSINode | None, source: str) -> bool:
    listed = csi_node.meta.annotations.get(_MIGRATED_PLUGINS, "") if csi_node else ""
    return PLUGINS[source].name in listed.split(",")


def migrated_reach(volume: PersistentVolume) -> Reach:
    """A bound volume's reach on the nodes that have migrated its plugin, where zones go by the driver's label."""
    plugin = PLUGINS.get(volume.source)
    if plugin is None or not plugin.zone_label:
        return reach_of(volume.affinity)
    terms = volume.affinity.terms if volume.affinity else ()
    keys = {expression.key for term in terms for expression in term.expressions}
    zone = next((key for known in (keys, volume.meta.labels) for key in (ZONE, BETA_ZONE) if key in known), ZONE)
    renamed = {BETA_REGION: REGION} if zone == BETA_ZONE else {}
    listed = {part.strip() for part in volume.meta.labels.get(zone, "").split(ZONE_SEPARATOR)} - {""}
    if any(expression.key == zone and expression.values for term in terms for expression in term.expressions):
        renamed[zone] = plugin.zone_label
    elif listed:
        added = Expression(plugin.zone_label, "In", tuple(sorted(listed)))
        terms = tuple(replace(t, expressions=(*t.expressions, added)) for t in terms or (NodeSelectorTerm(),))
    elif volume.affinity is None:
        return None
    return reach_of(NodeSelector(tuple(_with_keys(term, renamed) for term in terms)))


def _with_keys(term: NodeSelectorTerm, renamed: dict[str, str]) -> NodeSelectorTerm:
    return replace(term, expressions=tuple(replace(e, key=renamed.get(e.key, e.key)) for e in term.expressions))


def _gce_location(labels: Labels) -> str:
    zones = (labels.get(BETA_ZONE) or labels.get(ZONE) or "UNSPECIFIED").split(ZONE_SEPARATOR)
    return f"zones/{zones[0]}" if len(zones) == 1 else f"regions/{zones[0].rpartition('-')[0]}"


def _identities(source: str, fields: Json) -> Iterator[Disk]:
    match source:
        case "gcePersistentDisk" | "awsElasticBlockStore":
            yield source, str(fields.get(PLUGINS[source].id_field))
        case "iscsi":
            yield source, str(fields.get("iqn"))
        case "rbd" if isinstance(monitors := fields.get("monitors"), list):
            # One monitor in common makes it the same Ceph cluster.
            for monitor in monitors:
                yield source, str(monitor), f"{fields.get('pool') or 'rbd'}/{fields.get('image')}"


@lru_cache(maxsize=4096)
def _fields(disk: bytes) -> Json:
    fields = msgspec.json.decode(disk or b"{}")
    return fields if isinstance(fields, dict) else {}
