"""What pods and claims take of volumes, and of the places that nodes have for attaching them."""

from __future__ import annotations

from collections.abc import Sequence

from moorage_server.admin.contents import Contents
from moorage_server.admin.ledger import Ledger, Standing, Taker
from moorage_server.admin.placed_pods import Tenant
from moorage_server.model.nodes import Node
from moorage_server.model.storage import CSINode, PersistentVolume, PersistentVolumeClaim, StorageClass
from moorage_server.plugins.volumes.in_tree import Attachment, attachment_of, driver_of, inline_disks
from moorage_server.plugins.volumes.matching import claim_keys, is_exclusive, reserved_for
from moorage_server.state.records import VolumeBinding


def count_volumes(contents: Contents, tenants: Sequence[Tenant], ledger: Ledger) -> None:
    for name, volume in contents.objects(PersistentVolume).items():
        if owner := reserved_for(volume):
            ledger.take(f"volume {name}", Taker(f"volume claim {owner}", Standing.OBSERVED), use=owner)
    for key, claim in contents.objects(PersistentVolumeClaim).items():
        if claim.spec.volume:
            ledger.take(f"volume {claim.spec.volume}", Taker(f"volume claim {key}", Standing.OBSERVED), use=key)
    for tenant in tenants:
        if tenant.pod.volumes:
            _count_tenant(contents, tenant, ledger)


def _count_tenant(contents: Contents, tenant: Tenant, ledger: Ledger) -> None:
    taker, hold, node = tenant.taker, tenant.hold, tenant.node
    copies = {claim.meta.key: claim for claim in hold.volume_claims} if hold else {}
    bindings = {binding.claim: binding for binding in hold.bindings} if hold else {}
    csi_node = contents.objects(CSINode).get(node)
    for key in claim_keys(tenant.pod):
        if (claim := contents.objects(PersistentVolumeClaim).get(key) or copies.get(key)) is None:
            continue
        if is_exclusive(claim) and node in contents.objects(Node):
            ledger.take(f"ReadWriteOncePod claim {key}", taker)
        if binding := None if claim.spec.volume else bindings.get(key):
            ledger.take(f"the binding of volume claim {key}", taker, use=binding.volume or ("new", binding.node))
            if binding.volume:
                ledger.take(f"volume {binding.volume}", taker, use=key)
        driver, handle = _attachment(contents, claim, binding) or ("", "")
        if csi_node and (limit := csi_node.limits.get(driver)) is not None:
            ledger.take(f"volumes of driver {driver} on node {node}", taker, limit=limit, use=handle)
    for disk, alone in inline_disks(tenant.pod).items():
        ledger.take(f"disk {' '.join(disk)} on node {node}", taker, use=None if alone else "its readers")


def _attachment(contents: Contents, claim: PersistentVolumeClaim, binding: VolumeBinding | None) -> Attachment | None:
    if volume := contents.objects(PersistentVolume).get(binding.volume if binding else claim.spec.volume):
        return attachment_of(volume)
    storage_class = contents.objects(StorageClass).get(claim.spec.storage_class or "")
    return (driver_of(storage_class.provisioner), f"new for {claim.meta.key}") if storage_class else None
