"""The pod that a controller would make in place of another, or beside it."""

from __future__ import annotations

from collections.abc import Collection

from moorage_server.manifests import read_object
from moorage_server.model.base import Json
from moorage_server.model.errors import InvalidInput
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate
from moorage_server.plugins import group_resources as groups


def pending_manifest(pod: Pod, *, placed: bool, without_volumes: Collection[str] = ()) -> Json:
    """Without identity or status. `placed` says that its node and group assignment are outcomes, not wishes."""
    document = pod.document()
    document.pop("status", None)
    metadata, spec = document["metadata"], document["spec"]
    for field in ("uid", "resourceVersion", "deletionTimestamp"):
        metadata.pop(field, None)
    if placed:
        spec.pop("nodeName", None)
        if annotation := pod.meta.annotations.get(groups.ANNOTATION):
            metadata["annotations"][groups.ANNOTATION] = groups.cleared(annotation)
    if without_volumes:
        spec["volumes"] = [volume for volume in spec["volumes"] if volume.get("name") not in without_volumes]
    return document


def pod_from(manifest: Json, name: str) -> Pod:
    """Raises Unjudgeable: a bound pod is accepted with faults that a pending one may not have."""
    try:
        pod = read_object({**manifest, "metadata": {**manifest["metadata"], "name": name}})
        assert isinstance(pod, Pod)
        if pod.meta.annotations:
            groups.pod_groups(pod)
    except InvalidInput as error:
        raise CannotEvaluate(f"it cannot be created again: {error}") from None
    return pod
