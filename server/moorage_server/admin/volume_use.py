"""Counts, for `moorage check`, the use of PersistentVolumes, of exclusive claims and disks, and of attach limits.

A claim's binding is either observed in the cluster, or so far only in a *hold*: Moorage's record of what it has
reserved for a pod.

Each use is added to `UsageTotals`, which reports whatever exceeds its limit, by default 1. The *user* is the pod, hold
or claim that such a report names. Uses with the same `shared_as` value count once.
"""

from __future__ import annotations

from collections.abc import Sequence

from moorage_server.admin.cluster_records import ClusterRecords
from moorage_server.admin.placed_pods import PodOnNode
from moorage_server.admin.usage import ResourceUser, UsageTotals, UserStatus
from moorage_server.model.nodes import Node
from moorage_server.model.storage import CSINode, PersistentVolume, PersistentVolumeClaim, StorageClass
from moorage_server.plugins.volumes.in_tree import Attachment, attachment_of, driver_of, inline_disks
from moorage_server.plugins.volumes.matching import claim_keys, claim_ref_key, is_read_write_once_pod
from moorage_server.state.records import VolumeBinding


def count_volume_use(records: ClusterRecords, pods: Sequence[PodOnNode], usage: UsageTotals) -> None:
    # A volume belongs to one claim. Either of the two objects may be the one that names the other.
    for name, volume in records.objects(PersistentVolume).items():
        if key := claim_ref_key(volume):
            usage.add(f"volume {name}", _observed_claim(key), shared_as=key)
    for key, claim in records.objects(PersistentVolumeClaim).items():
        if claim.spec.volume:
            usage.add(f"volume {claim.spec.volume}", _observed_claim(key), shared_as=key)
    for placed in pods:
        if placed.pod.volumes:
            _count_pod(records, placed, usage)


def _observed_claim(key: str) -> ResourceUser:
    return ResourceUser(f"volume claim {key}", UserStatus.OBSERVED)


def _count_pod(records: ClusterRecords, placed: PodOnNode, usage: UsageTotals) -> None:
    user, hold, node = placed.user, placed.hold, placed.node
    held_claims = {claim.meta.key: claim for claim in hold.volume_claims} if hold else {}
    held_bindings = {binding.claim: binding for binding in hold.bindings} if hold else {}
    csi_node = records.objects(CSINode).get(node)
    for key in claim_keys(placed.pod):
        claim = records.objects(PersistentVolumeClaim).get(key) or held_claims.get(key)
        if claim is None:
            continue
        if is_read_write_once_pod(claim) and node in records.objects(Node):
            usage.add(f"ReadWriteOncePod claim {key}", user)
        binding = None if claim.spec.volume else held_bindings.get(key)
        if binding:
            # All the holds that share an unbound claim must choose the same volume, or the same node to provision for.
            usage.add(f"the binding of volume claim {key}", user, shared_as=binding.volume or ("new", binding.node))
            if binding.volume:
                usage.add(f"volume {binding.volume}", user, shared_as=key)
        driver, handle = _attachment(records, claim, binding) or ("", "")
        if csi_node and (limit := csi_node.limits.get(driver)) is not None:
            usage.add(f"volumes of driver {driver} on node {node}", user, limit=limit, shared_as=handle)
    for disk, exclusive in inline_disks(placed.pod).items():
        usage.add(f"disk {' '.join(disk)} on node {node}", user, shared_as=None if exclusive else "its readers")


def _attachment(
    records: ClusterRecords, claim: PersistentVolumeClaim, binding: VolumeBinding | None
) -> Attachment | None:
    """The CSI driver and the volume handle that a claim needs attached. A volume yet to be provisioned counts too."""
    if volume := records.objects(PersistentVolume).get(binding.volume if binding else claim.spec.volume):
        return attachment_of(volume)
    storage_class = records.objects(StorageClass).get(claim.spec.storage_class or "")
    return (driver_of(storage_class.provisioner), f"new for {claim.meta.key}") if storage_class else None
