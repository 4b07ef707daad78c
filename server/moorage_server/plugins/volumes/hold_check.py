"""What observation may have taken from a hold's volumes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from moorage_server.model.base import object_key, same_uid
from moorage_server.model.storage import PersistentVolumeClaim
from moorage_server.plugins.volumes.in_tree import Attachment, inline_attachments, inline_disks
from moorage_server.plugins.volumes.index import User, VolumeIndex
from moorage_server.plugins.volumes.matching import (
    ailment,
    belongs_to_another,
    claim_keys,
    is_exclusive,
    is_owned_by,
    reach_of,
    reaches,
    reserved_for,
    selected_node,
)
from moorage_server.state.records import Hold, VolumeBinding


def conflicts(index: VolumeIndex, hold: Hold) -> Iterator[str]:
    pod = hold.pod
    bindings = {binding.claim: binding for binding in hold.bindings}
    ephemeral = {object_key(pod.meta.namespace, volume.claim) for volume in pod.volumes if volume.template}
    attachments = inline_attachments(pod)
    for key in claim_keys(pod):
        if (claim := index.claim(key)) is None:
            yield f"PersistentVolumeClaim {key} is gone"
            continue
        if key in ephemeral and not is_owned_by(claim, pod):
            yield f"PersistentVolumeClaim {key} was not created for this pod"
        if trouble := ailment(claim) or _binding_trouble(index, claim, bindings.get(key), hold.node):
            yield f"PersistentVolumeClaim {key} {trouble}"
        if is_exclusive(claim) and (rivals := _rivals(hold, index.claim_users(key))):
            yield f"ReadWriteOncePod claim {key} is used by pod {min(rivals)}"
        if attachment := index.attachment(claim):
            attachments.add(attachment)
    for disk, alone in inline_disks(pod).items():
        if rivals := _rivals(hold, (user for user in index.disk_rivals(disk, alone) if user.node == hold.node)):
            yield f"{disk[0]} disk {disk[-1]} is used by pod {min(rivals)} on node {hold.node}"
    yield from _limit_troubles(index, hold, attachments)


def _rivals(hold: Hold, users: Iterable[User]) -> set[str]:
    """A nominated hold shares with its victims by design."""
    expected = [(hold.pod.meta.key, hold.pod.meta.uid), *((victim.key, victim.uid) for victim in hold.victims)]
    return {user.pod for user in users if not any(user.pod == key and same_uid(user.uid, uid) for key, uid in expected)}


def _binding_trouble(
    index: VolumeIndex, claim: PersistentVolumeClaim, binding: VolumeBinding | None, node: str
) -> str | None:
    if claim.spec.volume:
        return _bound_trouble(index, claim, binding, node)
    if binding is None:
        return "is no longer bound"
    pinned = selected_node(claim)
    if pinned is not None and (binding.volume or pinned != binding.node):
        return f"is being provisioned for node {pinned}"
    if binding.volume and (trouble := _volume_trouble(index, claim, binding.volume, node)):
        return f"was to have volume {binding.volume}, which {trouble}"
    if (held := index.held_binding(claim)) is not None and held != binding:
        return f"is promised to volume {held.volume}" if held.volume else f"is pinned to node {held.node}"
    return None


def _bound_trouble(
    index: VolumeIndex, claim: PersistentVolumeClaim, binding: VolumeBinding | None, node: str
) -> str | None:
    name = claim.spec.volume
    if binding is not None and binding.volume not in ("", name):
        return f"is bound to volume {name}, not to {binding.volume}"
    if (volume := index.volumes.get(name)) is None:
        # A volume that was just provisioned may be observed after the claim that names it.
        provisioned = binding is not None and not binding.volume
        return None if provisioned else f"is bound to volume {name}, which is gone"
    if (binding is not None or claim.meta.key not in index.claims) and belongs_to_another(volume, claim):
        return f"names volume {name}, which is bound to claim {reserved_for(volume)}"
    if (state := index.table.find(node)) and not index.bound_volume_reaches(volume, state.existing):
        return f"is bound to volume {name}, which node {node} cannot reach"
    return None


def _volume_trouble(index: VolumeIndex, claim: PersistentVolumeClaim, name: str, node: str) -> str | None:
    if (volume := index.volumes.get(name)) is None:
        return "is gone"
    if volume.meta.deleting:
        return "is being deleted"
    if belongs_to_another(volume, claim):
        return f"is bound to claim {reserved_for(volume)}"
    if volume.claim is None and (others := index.other_takers(name, claim.meta.key)):
        return f"is bound to claim {others[0]}"
    if (state := index.table.find(node)) and not reaches(reach_of(volume.affinity), state.existing):
        return f"node {node} cannot reach"
    return None


def _limit_troubles(index: VolumeIndex, hold: Hold, attachments: set[Attachment]) -> Iterator[str]:
    limits, node, victims = index.limits, hold.node, {victim.key for victim in hold.victims}
    residents = state.pods.values() if (state := index.table.by_name.get(node)) else ()
    staying = {resident.pod.meta.key for resident in residents if resident.hold is None} - victims
    # A volume that a bound pod has on the node anyway costs the hold nothing.
    added = (attachment for attachment in attachments if staying.isdisjoint(limits.pods(node, attachment)))
    for driver in sorted({driver for driver, _ in added}):
        users = [limits.pods(node, (driver, handle)) for handle in limits.handles(node, driver)]
        count, limit = sum(not pods or not victims.issuperset(pods) for pods in users), limits.limit(node, driver)
        if limit is not None and count > limit:
            yield f"node {node} has {count} volumes of driver {driver}, over its limit of {limit}"
