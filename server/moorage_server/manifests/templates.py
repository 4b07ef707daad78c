"""Builds the pod that a controller would create from its pod template, and reads DaemonSets."""

from __future__ import annotations

from moorage_server.manifests.fields import Fields, pack
from moorage_server.manifests.metadata import read_annotations, read_labels, read_meta
from moorage_server.manifests.names import SUBDOMAIN
from moorage_server.manifests.pods import read_pod
from moorage_server.model.base import Json, Meta
from moorage_server.model.policies import DaemonSet

_DAEMON_SET_TOLERATIONS = (
    ("not-ready", "NoExecute"),
    ("unreachable", "NoExecute"),
    ("disk-pressure", "NoSchedule"),
    ("memory-pressure", "NoSchedule"),
    ("pid-pressure", "NoSchedule"),
    ("unschedulable", "NoSchedule"),
)
"""The node.kubernetes.io/ taints, with their effects, that the DaemonSet controller makes its pods tolerate."""


def owner_reference(api_version: str, kind: str, owner: Meta) -> Json:
    """The entry of ownerReferences that a controller puts on the objects that it creates."""
    reference = {
        "apiVersion": api_version,
        "kind": kind,
        "name": owner.name,
        "controller": True,
        "blockOwnerDeletion": True,
    }
    return {**reference, "uid": owner.uid} if owner.uid else reference


def pod_manifest(template: Fields, api_version: str, kind: str, owner: Meta) -> Json:
    """The manifest of a pod made from the template. It has its owner's name, which the caller may replace."""
    template.allow_only({"metadata", "spec"})
    given = template.child("metadata")
    given.refuse_typos({"labels", "annotations"})
    metadata = {
        "name": owner.name,
        "namespace": owner.namespace,
        "labels": read_labels(given.child("labels")),
        "ownerReferences": [owner_reference(api_version, kind, owner)],
    }
    if annotations := read_annotations(given.child("annotations")):
        metadata["annotations"] = annotations
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template.child("spec").values}


def read_daemon_set(root: Fields, meta: Meta, packed: bytes) -> DaemonSet:
    template = root.child("spec").child("template")
    manifest = pod_manifest(template, "apps/v1", "DaemonSet", meta)
    spec = template.child("spec")
    for_host_network = [("network-unavailable", "NoSchedule")] if spec.boolean("hostNetwork") else []
    added = [
        {"key": f"node.kubernetes.io/{state}", "operator": "Exists", "effect": effect}
        for state, effect in (*_DAEMON_SET_TOLERATIONS, *for_host_network)
    ]
    own = spec.raw_list("tolerations")
    manifest["spec"] = {**spec.values, "tolerations": own + [each for each in added if each not in own]}
    pod = template.with_values(manifest)
    pod_meta = read_meta(pod.child("metadata"), SUBDOMAIN, namespaced=True)
    return DaemonSet(meta, packed, read_pod(pod, pod_meta, pack(manifest), accepted=True))
