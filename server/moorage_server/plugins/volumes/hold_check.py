"""Checks whether the volumes of a hold, which is the place reserved for one pod, are still valid.

The cluster can change after a hold is made: a claim is deleted, or another scheduler binds the chosen volume. What is
observed (reported as existing in Kubernetes) takes precedence, so `Volumes.check_hold` reports the first problem found
here, and the hold is displaced: it loses its place. A hold's `bindings` say, for each claim that was unbound, which
volume it chose or which node to provision for.

A user is a pod that uses a claim or a disk. An attachment is a pair of CSI driver and volume handle.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from moorage_server.model.base import object_key, same_uid
from moorage_server.model.storage import PersistentVolumeClaim
from moorage_server.plugins.volumes.in_tree import Attachment, describe_disk, inline_attachments, inline_disks
from moorage_server.plugins.volumes.index import VolumeIndex, VolumeUser
from moorage_server.plugins.volumes.matching import (
    belongs_to_another,
    claim_keys,
    claim_ref_key,
    is_accessible,
    is_owned_by,
    is_read_write_once_pod,
    selected_node,
    volume_topology,
    why_unusable,
)
from moorage_server.state.records import Hold, VolumeBinding


def volume_problems(index: VolumeIndex, hold: Hold) -> Iterator[str]:
    """Every reason why the hold's pod can no longer have its volumes on its node."""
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
        if problem := why_unusable(claim) or _binding_problem(index, claim, bindings.get(key), hold.node):
            yield f"PersistentVolumeClaim {key} {problem}"
        if is_read_write_once_pod(claim) and (others := _other_pods(hold, index.claim_users(key))):
            yield f"ReadWriteOncePod claim {key} is used by pod {min(others)}"
        if attachment := index.attachment(claim):
            attachments.add(attachment)
    for disk, exclusive in inline_disks(pod).items():
        on_node = (user for user in index.conflicting_disk_users(disk, exclusive) if user.node == hold.node)
        if others := _other_pods(hold, on_node):
            yield f"{describe_disk(disk)} is used by pod {min(others)} on node {hold.node}"
    yield from _limit_problems(index, hold, attachments)


def _other_pods(hold: Hold, users: Iterable[VolumeUser]) -> set[str]:
    """The users other than the hold's own pod and its victims, which it is going to preempt."""
    expected = [(hold.pod.meta.key, hold.pod.meta.uid), *((victim.key, victim.uid) for victim in hold.victims)]
    return {user.pod for user in users if not any(user.pod == key and same_uid(user.uid, uid) for key, uid in expected)}


def _binding_problem(
    index: VolumeIndex, claim: PersistentVolumeClaim, binding: VolumeBinding | None, node: str
) -> str | None:
    """How the claim's present state contradicts the hold's binding, as a phrase to follow the claim's name.

    `binding` is None if the claim was already bound when the hold was made.
    """
    if claim.spec.volume:
        return _bound_claim_problem(index, claim, binding, node)
    if binding is None:
        return "is no longer bound"
    selected = selected_node(claim)
    if selected is not None and (binding.volume or selected != binding.node):
        return f"is being provisioned for node {selected}"
    if binding.volume and (problem := _chosen_volume_problem(index, claim, binding.volume, node)):
        return f"was to have volume {binding.volume}, which {problem}"
    if (held := index.held_binding(claim)) is not None and held != binding:
        return f"is promised to volume {held.volume}" if held.volume else f"is pinned to node {held.node}"
    return None


def _bound_claim_problem(
    index: VolumeIndex, claim: PersistentVolumeClaim, binding: VolumeBinding | None, node: str
) -> str | None:
    name = claim.spec.volume
    if binding is not None and binding.volume not in ("", name):
        return f"is bound to volume {name}, not to {binding.volume}"
    if (volume := index.volumes.get(name)) is None:
        # A volume that was just provisioned may be observed after the claim that names it.
        provisioned = binding is not None and not binding.volume
        return None if provisioned else f"is bound to volume {name}, which is gone"
    # A claim that was already bound in the cluster when the hold was made is trusted. Any other is checked against the
    # volume's claimRef.
    if (binding is not None or claim.meta.key not in index.claims) and belongs_to_another(volume, claim):
        return f"names volume {name}, which is bound to claim {claim_ref_key(volume)}"
    if (node_state := index.table.find(node)) and not index.can_access_bound_volume(volume, node_state.existing):
        return f"is bound to volume {name}, which node {node} cannot reach"
    return None


def _chosen_volume_problem(index: VolumeIndex, claim: PersistentVolumeClaim, name: str, node: str) -> str | None:
    """Why the volume that the hold chose for a claim, which is still unbound, can no longer be used."""
    if (volume := index.volumes.get(name)) is None:
        return "is gone"
    if volume.meta.deleting:
        return "is being deleted"
    if belongs_to_another(volume, claim):
        return f"is bound to claim {claim_ref_key(volume)}"
    if volume.claim is None and (others := index.other_claims_on(name, claim.meta.key)):
        return f"is bound to claim {others[0]}"
    if (node_state := index.table.find(node)) and not is_accessible(
        volume_topology(volume.affinity), node_state.existing
    ):
        return f"node {node} cannot reach"
    return None


def _limit_problems(index: VolumeIndex, hold: Hold, attachments: set[Attachment]) -> Iterator[str]:
    """The attach limits that are exceeded on the hold's node, for the drivers to which the hold adds a volume."""
    limits, node = index.limits, hold.node
    victims = {victim.key for victim in hold.victims}
    node_state = index.table.by_name.get(node)
    pod_infos = node_state.pods.values() if node_state else ()
    staying = {pod_info.pod.meta.key for pod_info in pod_infos if pod_info.hold is None} - victims
    # The hold does not add a volume that a bound pod uses on the node anyway.
    added = (attachment for attachment in attachments if staying.isdisjoint(limits.pods(node, attachment)))
    for driver in sorted({driver for driver, _ in added}):
        users_by_volume = [limits.pods(node, (driver, handle)) for handle in limits.handles(node, driver)]
        # A volume that only the victims use will be detached when they are evicted.
        count = len([pods for pods in users_by_volume if not pods or not victims.issuperset(pods)])
        limit = limits.limit(node, driver)
        if limit is not None and count > limit:
            yield f"node {node} has {count} volumes of driver {driver}, over its limit of {limit}"
