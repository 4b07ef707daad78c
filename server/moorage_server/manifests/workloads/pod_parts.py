"""Parts that several controllers add to their pods: hashes, volume claims, containers and exclusive placement."""

from __future__ import annotations

import hashlib

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.metadata import read_meta
from moorage_server.manifests.names import DNS_LABEL
from moorage_server.manifests.objects import pack_within_limits
from moorage_server.manifests.resources import read_resource_list
from moorage_server.manifests.storage import read_volume_claim
from moorage_server.manifests.workloads.base import DraftPod
from moorage_server.model.base import Json, Labels, Meta
from moorage_server.model.errors import quote

MAX_NAME_PREFIX = 230
"""Leaves room for a suffix and a number within the 253 characters of a name."""

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def short_digest(document: Json) -> str:
    pack_within_limits(document)  # Refuses a document that is too large, or is not plain data.
    return hashlib.sha256(Fields(document).json()).hexdigest()[:8]


def unique_key(scope: str, name: str) -> str:
    """The label value by which JobSet and LeaderWorkerSet tell their groups of pods apart."""
    return hashlib.sha1(f"{scope}/{name}".encode(), usedforsecurity=False).hexdigest()


def read_claim_templates(templates: list[Fields], owner: Meta, labels: Labels) -> dict[str, Json]:
    """A PersistentVolumeClaim manifest, still without a name, for each template, by the template's name."""
    claims = {}
    for template in templates:
        meta = read_meta(template.child("metadata"), DNS_LABEL, namespaced=False)
        # This only validates the template.
        read_volume_claim(template, meta, b"")
        metadata = {"namespace": owner.namespace, "labels": {**meta.labels, **labels}, "annotations": meta.annotations}
        claims[meta.name] = volume_claim(metadata, template.values["spec"])
    return claims


def volume_claim(metadata: Json, spec: Json) -> Json:
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}


def named(manifest: Json, name: str) -> Json:
    return {**manifest, "metadata": {**manifest["metadata"], "name": name}}


def claim_volume(volume: str, claim: str) -> Json:
    return {"name": volume, "persistentVolumeClaim": {"claimName": claim}}


def container(name: str, cpu: str, memory: str) -> Json:
    """A container that a controller adds, with its requests."""
    return {"name": name, "resources": {"requests": {"cpu": cpu, "memory": memory}}}


def read_container_resources(resources: Fields) -> Json:
    """Validate the resources that a workload gives for a container outside its pod template."""
    resources.allow_only({"requests", "limits", "claims"})
    for key in ("requests", "limits"):
        read_resource_list(resources.child(key))
    return resources.values


def keep_domain_exclusive(pod: DraftPod, label: str, topology_key: str, *, all_namespaces: bool) -> None:
    """Require the pod to share a domain with the pods that have its value of `label`, and none with another value.

    Controllers give these terms to a group's leader, and pin the followers to its domain once it has a node. No node is
    known before the workload is placed, so every pod gets the terms, which comes to the same.
    """
    values = [pod.labels[label]]
    expressions = {
        "podAffinity": [{"key": label, "operator": "In", "values": values}],
        "podAntiAffinity": [
            {"key": label, "operator": "Exists"},
            {"key": label, "operator": "NotIn", "values": values},
        ],
    }
    given = Fields(pod.spec).child("affinity")
    affinity = dict(given.values)
    for key, match in expressions.items():
        term: Json = {"labelSelector": {"matchExpressions": match}, "topologyKey": topology_key}
        if all_namespaces:
            term["namespaceSelector"] = {}
        affinity[key] = {**given.child(key).values, _REQUIRED: [*given.child(key).raw_list(_REQUIRED), term]}
    pod.spec = {**pod.spec, "affinity": affinity}


def count_in(texts: Fields, key: str, low: int = 1) -> int | None:
    """The whole number in a label or annotation, or None if that is absent."""
    if not texts.has(key):
        return None
    text = texts.text(key)
    if not (text.isascii() and text.isdigit() and len(text) <= 9 and int(text) >= low):
        texts.refuse(key, f"{quote(text)} is not a count", f"write a whole number from {low}")
    return int(text)
