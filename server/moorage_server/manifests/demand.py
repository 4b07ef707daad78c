"""Reads the objects of a demand, in which a workload stands for its pods."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.metadata import read_labels, read_meta
from moorage_server.manifests.names import DNS_LABEL, SUBDOMAIN
from moorage_server.manifests.objects import Skipped, check_version, checked_pack, describe, read_object
from moorage_server.manifests.pods import read_pod
from moorage_server.manifests.scrub import scrub_metadata, scrub_pod, scrub_template
from moorage_server.manifests.storage import read_volume_claim
from moorage_server.manifests.templates import pod_manifest
from moorage_server.model.base import Json, KubeObject, Meta
from moorage_server.model.errors import InvalidInput
from moorage_server.model.pods import Pod

MOST_PODS = 10_000
MOST_VOLUME_CLAIMS = 50_000
LARGEST_EXPANSION = 128 * 1024 * 1024

# Each kind's version, and the word in its pods' names that keeps them apart from those of another kind's namesake.
_WORKLOADS = {
    "Deployment": ("apps/v1", "-deploy"),
    "ReplicaSet": ("apps/v1", "-rs"),
    "StatefulSet": ("apps/v1", ""),
    "ReplicationController": ("v1", "-rc"),
    "Job": ("batch/v1", "-job"),
    "CronJob": ("batch/v1", "-cron"),
}
_BY_LOWER_CASE = {kind.lower(): kind for kind in _WORKLOADS}
_COUNT_FIELDS = frozenset({"replicas", "parallelism", "completions", "suspend", "ordinals", "volumeClaimTemplates"})
_JOB_INDEX = "batch.kubernetes.io/job-completion-index"
_LONGEST_PREFIX = 230


@dataclass(frozen=True, slots=True)
class _Workload:
    kind: str
    meta: Meta
    ordinals: range
    pod: Json
    size: int
    """The bytes that each replica takes."""
    indexed: bool
    volume_claims: dict[str, Json]


def read_demand(documents: Iterable[Json]) -> list[KubeObject | Skipped]:
    """Reads each document, in order. A workload gives its pods, each after the volume claims made for it."""
    parts: list[KubeObject | Skipped | _Workload] = []
    generated: Counter[str] = Counter()
    pods = volume_claims = size = 0
    for document in documents:
        try:
            part = _read(document, generated)
            if type(part) is Pod:
                pods += 1
            elif type(part) is _Workload:
                pods += len(part.ordinals)
                volume_claims += len(part.ordinals) * len(part.volume_claims)
                size += len(part.ordinals) * part.size
            if pods > MOST_PODS or volume_claims or size:
                _check_total(pods, MOST_PODS, "pods")
                _check_total(volume_claims, MOST_VOLUME_CLAIMS, "volume claims")
                _check_total(size, LARGEST_EXPANSION, "bytes")
        except InvalidInput as error:
            raise error.about(describe(document)) from None
        parts.append(part)
    objects: list[KubeObject | Skipped] = []
    for part in parts:
        if isinstance(part, _Workload):
            objects += map(read_object, _expand(part))
        else:
            objects.append(part)
    return objects


def _check_total(total: int, limit: int, noun: str) -> None:
    if total > limit:
        raise InvalidInput("", f"brings the demand to {total:,} {noun}", f"ask for at most {limit:,} at a time")


def _read(document: Json, generated: Counter[str]) -> KubeObject | Skipped | _Workload:
    metadata = document.get("metadata") if type(document) is dict else None
    if type(metadata) is dict and "generateName" in metadata and not metadata.get("name"):
        document = _named(document, generated)
    found = read_object(document)
    if type(found) is not Skipped:
        return found
    root = Fields(document)
    if kind := _BY_LOWER_CASE.get(found.kind.lower()):
        check_version(root, kind, _WORKLOADS[kind][:1])
        if found.api_version == _WORKLOADS[kind][0]:
            return _workload(root, kind)
    if _holds_containers(document):
        fix = f"give its pods instead, or one of {', '.join(_WORKLOADS)}"
        raise InvalidInput("kind", "makes pods in a way that Moorage does not know", fix)
    return found


def _named(document: Json, generated: Counter[str]) -> Json:
    """The name depends on the content, so that unlike objects in separate demands do not pass for each other."""
    metadata = Fields(document).child("metadata")
    if not metadata.text("generateName"):
        return document
    digest = _digest(scrub_pod({**document, "metadata": scrub_metadata(metadata.values)}))
    stem = metadata.text("generateName")[:_LONGEST_PREFIX] + digest
    name = f"{stem}-{generated[stem]}"
    generated[stem] += 1
    return {**document, "metadata": {**metadata.values, "name": name}}


def _digest(document: Json) -> str:
    checked_pack(document)
    return hashlib.sha256(Fields(document).json()).hexdigest()[:8]


def _holds_containers(document: Json) -> bool:
    checked_pack(document)
    waiting: list[object] = [document]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            if isinstance(value.get("containers"), list):
                return True
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value
    return False


def _workload(root: Fields, kind: str) -> _Workload:
    checked_pack(root.values)
    root.only({"apiVersion", "kind", "metadata", "spec", "status"})
    given = scrub_metadata(root.child("metadata").values)
    metadata = root.child("metadata").having({**given, "namespace": given.get("namespace") or "default"})
    meta = read_meta(metadata, SUBDOMAIN, True)
    outer = root.child("spec")
    spec = outer.child("jobTemplate").child("spec") if kind == "CronJob" else outer
    spec.not_misspelt(_COUNT_FIELDS | {"completionMode"})
    spec.require("template")
    template = spec.child("template")
    template = template.having(scrub_template(template.values))
    pod = pod_manifest(template, _WORKLOADS[kind][0], kind, meta)
    # Read once where it stands, so that an error has the path that the caller wrote.
    read_pod(template, meta, b"")
    pod["metadata"]["labels"] = {**pod["metadata"]["labels"], **_controller_labels(kind, meta.name, template.values)}

    if kind in ("Job", "CronJob"):
        parallelism = spec.integer("parallelism", default=1)
        count = min(parallelism, spec.integer("completions", default=parallelism))
        count = 0 if spec.flag("suspend") or outer.flag("suspend") else count
    else:
        count = spec.integer("replicas", default=1)
    start = spec.child("ordinals").integer("start", default=0) if kind == "StatefulSet" else 0
    volume_claims = _volume_claims(spec, meta) if kind == "StatefulSet" else {}
    indexed = spec.choice("completionMode", ("NonIndexed", "Indexed"), "NonIndexed") == "Indexed"
    size = len(checked_pack(pod)) + len(checked_pack(volume_claims))
    return _Workload(kind, meta, range(start, start + count), pod, size, indexed, volume_claims)


def _controller_labels(kind: str, name: str, template: Json) -> dict[str, str]:
    """Affinity and spread rules select on these, most often through matchLabelKeys."""
    if kind == "Deployment":
        return {"pod-template-hash": _digest(template)}
    if kind == "StatefulSet":
        return {"controller-revision-hash": f"{name[:54]}-{_digest(template)}"}
    if kind in ("Job", "CronJob"):
        return {"job-name": name, "batch.kubernetes.io/job-name": name}
    return {}


def _volume_claims(spec: Fields, owner: Meta) -> dict[str, Json]:
    selected = read_labels(spec.child("selector").child("matchLabels"))
    claims = {}
    for template in spec.children("volumeClaimTemplates"):
        meta = read_meta(template.child("metadata"), DNS_LABEL, False)
        read_volume_claim(template, meta, b"")
        metadata = {
            "namespace": owner.namespace,
            "labels": {**meta.labels, **selected},
            "annotations": meta.annotations,
        }
        claims[meta.name] = {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": metadata,
            "spec": template.values["spec"],
        }
    return claims


def _expand(workload: _Workload) -> Iterator[Json]:
    stem = workload.meta.name[:_LONGEST_PREFIX].rstrip(".") + _WORKLOADS[workload.kind][1]
    for ordinal in workload.ordinals:
        name = f"{stem}-{ordinal}"
        metadata = {**workload.pod["metadata"], "name": name}
        spec = workload.pod["spec"]
        if workload.indexed:
            for field in ("labels", "annotations"):
                metadata[field] = {**metadata.get(field, {}), _JOB_INDEX: str(ordinal)}
        if workload.kind == "StatefulSet":
            own = {"statefulset.kubernetes.io/pod-name": name, "apps.kubernetes.io/pod-index": str(ordinal)}
            metadata["labels"] = metadata["labels"] | own
        if workload.volume_claims:
            volumes = []
            for volume, claim in workload.volume_claims.items():
                yield {**claim, "metadata": {**claim["metadata"], "name": f"{volume}-{name}"}}
                volumes.append({"name": volume, "persistentVolumeClaim": {"claimName": f"{volume}-{name}"}})
            others = [each for each in spec.get("volumes") or () if str(each.get("name")) not in workload.volume_claims]
            spec = {**spec, "volumes": volumes + others}
        yield {**workload.pod, "metadata": metadata, "spec": spec}
