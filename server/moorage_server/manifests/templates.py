"""The pods that a controller would make from its template."""

from __future__ import annotations

from moorage_server.manifests.fields import Fields, pack
from moorage_server.manifests.metadata import read_annotations, read_labels, read_meta
from moorage_server.manifests.names import SUBDOMAIN
from moorage_server.manifests.pods import read_pod
from moorage_server.model.base import Json, Meta
from moorage_server.model.policies import DaemonSet

_DAEMON_TOLERATES = (
    ("not-ready", "NoExecute"),
    ("unreachable", "NoExecute"),
    ("disk-pressure", "NoSchedule"),
    ("memory-pressure", "NoSchedule"),
    ("pid-pressure", "NoSchedule"),
    ("unschedulable", "NoSchedule"),
)


def owner_reference(api_version: str, kind: str, owner: Meta) -> Json:
    reference = {
        "apiVersion": api_version,
        "kind": kind,
        "name": owner.name,
        "controller": True,
        "blockOwnerDeletion": True,
    }
    return {**reference, "uid": owner.uid} if owner.uid else reference


def pod_manifest(template: Fields, api_version: str, kind: str, owner: Meta) -> Json:
    """A pod of the template, named after its owner."""
    template.only({"metadata", "spec"})
    given = template.child("metadata")
    given.not_misspelt({"labels", "annotations"})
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
    on_host = [("network-unavailable", "NoSchedule")] if spec.flag("hostNetwork") else []
    added = [
        {"key": f"node.kubernetes.io/{state}", "operator": "Exists", "effect": effect}
        for state, effect in (*_DAEMON_TOLERATES, *on_host)
    ]
    own = spec.items("tolerations")
    manifest["spec"] = {**spec.values, "tolerations": own + [each for each in added if each not in own]}
    pod = template.having(manifest)
    return DaemonSet(meta, packed, read_pod(pod, read_meta(pod.child("metadata"), SUBDOMAIN, True), pack(manifest)))
