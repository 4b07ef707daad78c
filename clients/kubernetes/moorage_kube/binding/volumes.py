"""Starts to bind a pod's PersistentVolumeClaims as Moorage decided, like kube-scheduler's VolumeBinding plugin.

Kubernetes' PersistentVolume controller or a provisioner completes the binding, and `is_bound` polls for that.
"""

from __future__ import annotations

from moorage.v1.decision_pb2 import VolumeBinding
from moorage_kube.api.kinds import VOLUME_CLAIMS, VOLUMES
from moorage_kube.binding.writer import AttemptAborted, LeasedWriter, conditional_patch

_SELECTED_NODE = "volume.kubernetes.io/selected-node"


async def start_binding(writer: LeasedWriter, namespace: str, decided: VolumeBinding) -> None:
    """Points the chosen volume at the claim or, if none was chosen, asks for one to be provisioned on the node.

    This is never undone, because the volume may be provisioned or bound immediately.
    """
    path = VOLUME_CLAIMS.path(namespace, decided.claim)
    claim = await writer.read(path)
    if not decided.volume:
        if claim["metadata"].get("annotations", {}).get(_SELECTED_NODE, decided.selected_node) != decided.selected_node:
            raise AttemptAborted(f"volume claim {namespace}/{decided.claim} is being provisioned for another node")
        await writer.write(
            "PATCH", path, conditional_patch(claim, {"annotations": {_SELECTED_NODE: decided.selected_node}})
        )
        return
    path = VOLUMES.path(name=decided.volume)
    volume, uid = await writer.read(path), claim["metadata"]["uid"]
    reference = {
        "apiVersion": "v1",
        "kind": VOLUME_CLAIMS.kind,
        "namespace": namespace,
        "name": decided.claim,
        "uid": uid,
    }
    claim_ref = volume["spec"].get("claimRef", {})
    # Only the fields that are set must match. A volume that an administrator bound in advance may have no UID.
    if any(claim_ref.get(name, reference[name]) != reference[name] for name in ("namespace", "name", "uid")):
        raise AttemptAborted(f"volume {decided.volume} has been bound to another claim")
    metadata = {} if claim_ref else {"annotations": {"pv.kubernetes.io/bound-by-controller": "yes"}}
    await writer.write("PATCH", path, conditional_patch(volume, metadata, spec={"claimRef": reference}))


async def is_bound(writer: LeasedWriter, namespace: str, decided: VolumeBinding) -> bool:
    """Whether the binding is complete. Raises AttemptAborted if provisioning has failed."""
    claim = await writer.read(VOLUME_CLAIMS.path(namespace, decided.claim))
    annotations = claim["metadata"].get("annotations", {})
    if "pv.kubernetes.io/bind-completed" in annotations:
        return True
    # A provisioner that cannot serve the node says so by removing the annotation.
    if not decided.volume and annotations.get(_SELECTED_NODE) != decided.selected_node:
        raise AttemptAborted(
            f"no volume could be provisioned for claim {namespace}/{decided.claim} on {decided.selected_node}"
        )
    return False
