"""Reads a demand: the pods that a caller wants placed, together with objects that they need, such as claims.

A workload such as a Deployment, Job or JobSet is expanded into the pods that its controller would create.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from moorage_server.manifests.compute_domains import ComputeDomain, read_compute_domain
from moorage_server.manifests.fields import Fields
from moorage_server.manifests.objects import Skipped, describe, pack_within_limits, read_object
from moorage_server.manifests.scrub import scrub_metadata, scrub_pod
from moorage_server.manifests.workloads import train_job
from moorage_server.manifests.workloads.base import Workload, new_workload
from moorage_server.manifests.workloads.expansion import expand
from moorage_server.manifests.workloads.kinds import WORKLOAD_KINDS, refuse_misspelt_workload
from moorage_server.manifests.workloads.pod_parts import MAX_NAME_PREFIX, short_digest
from moorage_server.manifests.workloads.totals import DemandTotals
from moorage_server.model.base import Json, KubeObject
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.pods import Pod

DemandObject = KubeObject | ComputeDomain | Skipped


def read_demand(documents: Iterable[Json]) -> list[DemandObject]:
    """Read the documents in order, replacing each workload with its pods. A pod's volume claims come before it."""
    parts: list[DemandObject | Workload] = []
    generated: Counter[str] = Counter()
    totals = DemandTotals()
    runtimes: dict[train_job.RuntimeKey, Json] = {}
    for document in documents:
        try:
            part = _read(document, generated, totals)
            key = _runtime_key(part)
            if key and runtimes.setdefault(key, document).get("spec") != document.get("spec"):
                raise InvalidInput("spec", "the demand has it twice, with different specs", "keep one")
        except InvalidInput as error:
            raise error.about(describe(document)) from None
        parts.append(part)
    used_runtimes = _read_train_jobs(parts, runtimes)
    # Workloads are expanded only after all totals are checked, so that an oversized demand is refused quickly.
    objects: list[DemandObject] = []
    for part in parts:
        if isinstance(part, Workload):
            objects += _objects_of(part)
        elif _runtime_key(part) not in used_runtimes:
            objects.append(part)
    return objects


def is_workload(skipped: Skipped) -> bool:
    """Whether a skipped object is a workload, which `read_demand` skips only if it would create no pods."""
    return (skipped.api_version, skipped.kind) in WORKLOAD_KINDS


def _read(document: Json, generated: Counter[str], totals: DemandTotals) -> DemandObject | Workload:
    """Read one document. An unknown kind that has containers is refused, since skipping it would ignore its pods."""
    metadata = document.get("metadata") if type(document) is dict else None
    if type(metadata) is dict and "generateName" in metadata and not metadata.get("name"):
        document = _with_generated_name(document, generated)
    identity = (str(document.get("apiVersion")), str(document.get("kind"))) if type(document) is dict else ("", "")
    if kind := WORKLOAD_KINDS.get(identity):
        workload = new_workload(document, totals)
        if kind.read:
            kind.read(workload)
        return workload
    found = read_object(document)
    if type(found) is Pod:
        totals.add(pods=1)
    if type(found) is not Skipped:
        return found
    root = Fields(document)
    refuse_misspelt_workload(root)
    if _has_containers(document) and not _runtime_key(found):
        problem = f"makes pods in a way that Moorage does not know (its apiVersion is {quote(found.api_version)})"
        known = ", ".join(dict.fromkeys(name for _, name in WORKLOAD_KINDS))
        raise InvalidInput("kind", problem, f"give its pods instead, or one of {known}")
    return read_compute_domain(root, found) or found


def _runtime_key(part: DemandObject | Workload) -> train_job.RuntimeKey | None:
    """None unless the object is a TrainJob's runtime."""
    if type(part) is Skipped and part.api_version == train_job.API_VERSION and part.kind in train_job.RUNTIME_KINDS:
        return train_job.runtime_key(part.kind, part.namespace, part.name)
    return None


def _read_train_jobs(
    parts: list[DemandObject | Workload], runtimes: dict[train_job.RuntimeKey, Json]
) -> set[train_job.RuntimeKey]:
    """Fill in the TrainJobs, whose runtimes may come after them. Returns the runtimes that they use."""
    used = set()
    for part in parts:
        if isinstance(part, Workload) and part.kind == "TrainJob":
            with _errors_about(part):
                key = train_job.find_runtime(part, runtimes)
                train_job.read_train_job(part, runtimes[key])
            used.add(key)
    return used


def _objects_of(workload: Workload) -> list[DemandObject]:
    if not workload.size * workload.gangs:
        root, metadata = workload.root, workload.root.child("metadata")
        return [Skipped(root.text("apiVersion"), workload.kind, metadata.text("namespace"), workload.meta.name)]
    with _errors_about(workload):
        return [read_object(manifest) for manifest in expand(workload)]


@contextmanager
def _errors_about(workload: Workload) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise error.about(describe(workload.root.values)) from None


def _with_generated_name(document: Json, generated: Counter[str]) -> Json:
    """Give a name to an object that has only a generateName. `generated` counts the names made from each prefix.

    The name includes a hash of the content, so that different objects in separate demands do not get the same name.
    """
    metadata = Fields(document).child("metadata")
    if not metadata.text("generateName"):
        return document
    digest = short_digest(scrub_pod({**document, "metadata": scrub_metadata(metadata.values)}))
    prefix = metadata.text("generateName")[:MAX_NAME_PREFIX] + digest
    name = f"{prefix}-{generated[prefix]}"
    generated[prefix] += 1
    return {**document, "metadata": {**metadata.values, "name": name}}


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
