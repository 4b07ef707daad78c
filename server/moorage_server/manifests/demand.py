"""Reads a demand: the pods that a caller wants placed, together with objects that they need, such as claims.

A workload such as a Deployment, StatefulSet or Job is expanded into the pods that its controller would create.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from moorage_server.manifests.compute_domains import ComputeDomain, read_compute_domain
from moorage_server.manifests.fields import Fields
from moorage_server.manifests.metadata import read_labels, read_meta
from moorage_server.manifests.names import DNS_LABEL, SUBDOMAIN
from moorage_server.manifests.objects import Skipped, check_version, describe, pack_within_limits, read_object
from moorage_server.manifests.pods import read_pod
from moorage_server.manifests.scrub import scrub_metadata, scrub_pod, scrub_template
from moorage_server.manifests.storage import read_volume_claim
from moorage_server.manifests.templates import pod_manifest
from moorage_server.model.base import Json, KubeObject, Meta
from moorage_server.model.errors import InvalidInput
from moorage_server.model.pods import Pod

MAX_DEMAND_PODS = 10_000
MAX_VOLUME_CLAIMS = 50_000
MAX_EXPANDED_BYTES = 128 * 1024 * 1024


class _WorkloadKind(NamedTuple):
    api_version: str
    name_suffix: str
    """Added to the workload's name in its pods' names, so that a Job and a Deployment of one name do not collide."""


_WORKLOADS = {
    "Deployment": _WorkloadKind("apps/v1", "-deploy"),
    "ReplicaSet": _WorkloadKind("apps/v1", "-rs"),
    "StatefulSet": _WorkloadKind("apps/v1", ""),
    "ReplicationController": _WorkloadKind("v1", "-rc"),
    "Job": _WorkloadKind("batch/v1", "-job"),
    "CronJob": _WorkloadKind("batch/v1", "-cron"),
}
_WORKLOADS_BY_LOWER_CASE = {kind.lower(): kind for kind in _WORKLOADS}
_COUNT_FIELDS = frozenset({"replicas", "parallelism", "completions", "suspend", "ordinals", "volumeClaimTemplates"})
_JOB_INDEX = "batch.kubernetes.io/job-completion-index"
_MAX_NAME_PREFIX = 230
"""Leaves room for a suffix and a number within the 253 characters of a name."""


@dataclass(frozen=True, slots=True)
class _Workload:
    """A validated workload that has not been expanded into pods yet."""

    kind: str
    meta: Meta
    ordinals: range
    """The number in the name of each pod to create."""
    pod: Json
    """The manifest that each pod is copied from."""
    size: int
    """The stored size in bytes of one pod, with its volume claims."""
    indexed: bool
    """Whether it is a Job with completionMode Indexed."""
    volume_claims: dict[str, Json]
    """A StatefulSet's volumeClaimTemplates, as PersistentVolumeClaim manifests by template name."""


DemandObject = KubeObject | ComputeDomain | Skipped


def read_demand(documents: Iterable[Json]) -> list[DemandObject]:
    """Read the documents in order, replacing each workload with its pods. A pod's volume claims come before it."""
    parts: list[DemandObject | _Workload] = []
    generated: Counter[str] = Counter()
    pods = volume_claims = size = 0
    for document in documents:
        try:
            part = _read(document, generated)
            if type(part) is Pod:
                pods += 1
                _check_total(pods, MAX_DEMAND_PODS, "pods")
            elif type(part) is _Workload:
                pods += len(part.ordinals)
                volume_claims += len(part.ordinals) * len(part.volume_claims)
                size += len(part.ordinals) * part.size
                _check_total(pods, MAX_DEMAND_PODS, "pods")
                _check_total(volume_claims, MAX_VOLUME_CLAIMS, "volume claims")
                _check_total(size, MAX_EXPANDED_BYTES, "bytes")
        except InvalidInput as error:
            raise error.about(describe(document)) from None
        parts.append(part)
    # Workloads are expanded only after all totals are checked, so that an oversized demand is refused quickly.
    objects: list[DemandObject] = []
    for part in parts:
        if isinstance(part, _Workload):
            objects += map(read_object, _expand(part))
        else:
            objects.append(part)
    return objects


def is_workload(skipped: Skipped) -> bool:
    """Whether a skipped object is a workload, which `read_demand` skips only if it would create no pods."""
    return skipped.kind in _WORKLOADS and skipped.api_version == _WORKLOADS[skipped.kind].api_version


def _check_total(total: int, limit: int, noun: str) -> None:
    if total > limit:
        raise InvalidInput("", f"brings the demand to {total:,} {noun}", f"ask for at most {limit:,} at a time")


def _read(document: Json, generated: Counter[str]) -> DemandObject | _Workload:
    """Read one document. An unknown kind that has containers is refused, since skipping it would ignore its pods."""
    metadata = document.get("metadata") if type(document) is dict else None
    if type(metadata) is dict and "generateName" in metadata and not metadata.get("name"):
        document = _with_generated_name(document, generated)
    found = read_object(document)
    if type(found) is not Skipped:
        return found
    root = Fields(document)
    if kind := _WORKLOADS_BY_LOWER_CASE.get(found.kind.lower()):
        check_version(root, kind, (_WORKLOADS[kind].api_version,))
        if found.api_version == _WORKLOADS[kind].api_version:
            workload = _workload(root, kind)
            return workload if workload.ordinals else found
    if _has_containers(document):
        fix = f"give its pods instead, or one of {', '.join(_WORKLOADS)}"
        raise InvalidInput("kind", "makes pods in a way that Moorage does not know", fix)
    return read_compute_domain(root, found) or found


def _with_generated_name(document: Json, generated: Counter[str]) -> Json:
    """Give a name to an object that has only a generateName. `generated` counts the names made from each prefix.

    The name includes a hash of the content, so that different objects in separate demands do not get the same name.
    """
    metadata = Fields(document).child("metadata")
    if not metadata.text("generateName"):
        return document
    digest = _digest(scrub_pod({**document, "metadata": scrub_metadata(metadata.values)}))
    prefix = metadata.text("generateName")[:_MAX_NAME_PREFIX] + digest
    name = f"{prefix}-{generated[prefix]}"
    generated[prefix] += 1
    return {**document, "metadata": {**metadata.values, "name": name}}


def _digest(document: Json) -> str:
    pack_within_limits(document)  # Refuses a document that is too large, or is not plain data.
    return hashlib.sha256(Fields(document).json()).hexdigest()[:8]


def _has_containers(document: Json) -> bool:
    """Whether the document has a `containers` list at any depth."""
    pack_within_limits(document)  # Refuses a document that is too large to search.
    unvisited: list[object] = [document]
    while unvisited:
        value = unvisited.pop()
        if isinstance(value, dict):
            if isinstance(value.get("containers"), list):
                return True
            unvisited += value.values()
        elif isinstance(value, list):
            unvisited += value
    return False


def _workload(root: Fields, kind: str) -> _Workload:
    pack_within_limits(root.values)
    root.allow_only({"apiVersion", "kind", "metadata", "spec", "status"})
    given = scrub_metadata(root.child("metadata").values)
    metadata = root.child("metadata").with_values({**given, "namespace": given.get("namespace") or "default"})
    meta = read_meta(metadata, SUBDOMAIN, namespaced=True)
    outer = root.child("spec")
    spec = outer.child("jobTemplate").child("spec") if kind == "CronJob" else outer
    spec.refuse_typos(_COUNT_FIELDS | {"completionMode"})
    for each in (outer, spec):
        if _limits_placement(each.child("scheduling")):
            fix = "remove it, and give the pods a PodGroup or ask for them as a gang"
            each.refuse("scheduling", "is not something that Moorage can evaluate", fix)
    spec.require("template")
    template = spec.child("template")
    template = template.with_values(scrub_template(template.values))
    pod = pod_manifest(template, _WORKLOADS[kind].api_version, kind, meta)
    # Validate the template in place, so that an error names the path that the caller wrote.
    read_pod(template, meta, b"")
    pod["metadata"]["labels"] = {**pod["metadata"]["labels"], **_controller_labels(kind, meta.name, template.values)}

    if kind in ("Job", "CronJob"):
        parallelism = spec.integer("parallelism", default=1)
        count = min(parallelism, spec.integer("completions", default=parallelism))
        if spec.boolean("suspend") or outer.boolean("suspend"):
            count = 0
    else:
        count = spec.integer("replicas", default=1)
    start = spec.child("ordinals").integer("start", default=0) if kind == "StatefulSet" else 0
    volume_claims = _volume_claims(spec, meta) if kind == "StatefulSet" else {}
    indexed = spec.enum("completionMode", ("NonIndexed", "Indexed"), "NonIndexed") == "Indexed"
    size = len(pack_within_limits(pod)) + len(pack_within_limits(volume_claims))
    return _Workload(
        kind=kind,
        meta=meta,
        ordinals=range(start, start + count),
        pod=pod,
        size=size,
        indexed=indexed,
        volume_claims=volume_claims,
    )


def _limits_placement(scheduling: Fields) -> bool:
    """Whether a workload's spec.scheduling says more than that its pods are scheduled one by one."""
    given = {name: value for name, value in scheduling.values.items() if value}
    return given not in ({}, {"schedulingPolicy": {"basic": {}}})


def _controller_labels(kind: str, name: str, template: Json) -> dict[str, str]:
    """The labels that a controller adds to its pods. Affinity and spread rules use them, often in matchLabelKeys."""
    if kind == "Deployment":
        return {"pod-template-hash": _digest(template)}
    if kind == "StatefulSet":
        # 54 characters, a dash and the 8 of the digest make 63, the limit for a label value.
        return {"controller-revision-hash": f"{name[:54]}-{_digest(template)}"}
    if kind in ("Job", "CronJob"):
        return {"job-name": name, "batch.kubernetes.io/job-name": name}
    return {}


def _volume_claims(spec: Fields, owner: Meta) -> dict[str, Json]:
    """A manifest, still without a name, for each of a StatefulSet's volumeClaimTemplates."""
    selected = read_labels(spec.child("selector").child("matchLabels"))
    claims = {}
    for template in spec.children("volumeClaimTemplates"):
        meta = read_meta(template.child("metadata"), DNS_LABEL, namespaced=False)
        # This only validates the template.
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
    """Yield the manifests of the workload's pods, each after its volume claims."""
    prefix = workload.meta.name[:_MAX_NAME_PREFIX].rstrip(".") + _WORKLOADS[workload.kind].name_suffix
    for ordinal in workload.ordinals:
        name = f"{prefix}-{ordinal}"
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
