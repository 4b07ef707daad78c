"""Starts the binding of a pod's volume claims. Kubernetes' controller or a provisioner completes it."""

from __future__ import annotations

from moorage.v1.decision_pb2 import VolumeBinding
from moorage_kube.api.client import Kubernetes
from moorage_kube.api.kinds import VOLUME_CLAIMS, VOLUMES
from moorage_kube.scheduler.writer import GiveUp, Writer, changing

_SELECTED_NODE = "volume.kubernetes.io/selected-node"


def start_binding(writer: Writer, namespace: str, decided: VolumeBinding) -> None:
    """This is never undone: a volume may have been provisioned, or bound, at once."""
    path = VOLUME_CLAIMS.path(namespace, decided.claim)
    claim = writer.kube.get(path)
    if not decided.volume:
        if claim["metadata"].get("annotations", {}).get(_SELECTED_NODE, decided.selected_node) != decided.selected_node:
            raise GiveUp(f"volume claim {namespace}/{decided.claim} is being provisioned for another node")
        writer.write("PATCH", path, changing(claim, {"annotations": {_SELECTED_NODE: decided.selected_node}}))
        return
    path = VOLUMES.path(name=decided.volume)
    volume, uid = writer.kube.get(path), claim["metadata"]["uid"]
    reference = {
        "apiVersion": "v1",
        "kind": VOLUME_CLAIMS.kind,
        "namespace": namespace,
        "name": decided.claim,
        "uid": uid,
    }
    taken = volume["spec"].get("claimRef", {})
    if any(taken.get(name, reference[name]) != reference[name] for name in ("namespace", "name", "uid")):
        raise GiveUp(f"volume {decided.volume} has been bound to another claim")
    metadata = {} if taken else {"annotations": {"pv.kubernetes.io/bound-by-controller": "yes"}}
    writer.write("PATCH", path, changing(volume, metadata, spec={"claimRef": reference}))


def is_bound(kube: Kubernetes, namespace: str, decided: VolumeBinding) -> bool:
    claim = kube.get(VOLUME_CLAIMS.path(namespace, decided.claim))
    annotations = claim["metadata"].get("annotations", {})
    if "pv.kubernetes.io/bind-completed" in annotations:
        return True
    # A provisioner that cannot serve the node says so by removing the annotation.
    if not decided.volume and annotations.get(_SELECTED_NODE) != decided.selected_node:
        raise GiveUp(f"no volume could be provisioned for claim {namespace}/{decided.claim} on {decided.selected_node}")
    return False
