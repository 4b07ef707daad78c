"""Makes the pending pod that a controller would create to replace an existing pod, or as one more replica of it.

Drain places such replacements, and Headroom places such copies.
"""

from __future__ import annotations

from collections.abc import Collection

from moorage_server.manifests import read_object
from moorage_server.model.base import Json
from moorage_server.model.errors import InvalidInput
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate
from moorage_server.plugins import group_resources


def pending_manifest(pod: Pod, *, placed: bool, without_volumes: Collection[str] = ()) -> Json:
    """The pod's manifest without its UID, status and ephemeral containers, and without the named volumes.

    `placed` says that the pod was scheduled. Its nodeName and its assigned group resources are then results of
    scheduling and not constraints, so they are removed too.
    """
    document = pod.document()
    document.pop("status", None)
    metadata, spec = document["metadata"], document["spec"]
    for field in ("uid", "resourceVersion", "deletionTimestamp"):
        metadata.pop(field, None)
    spec.pop("ephemeralContainers", None)
    if placed:
        spec.pop("nodeName", None)
        if annotation := pod.meta.annotations.get(group_resources.ANNOTATION):
            metadata["annotations"][group_resources.ANNOTATION] = group_resources.without_assignment(annotation)
    if without_volumes:
        spec["volumes"] = [volume for volume in spec["volumes"] if volume.get("name") not in without_volumes]
    return document


def pod_from(manifest: Json, name: str) -> Pod:
    """Read the manifest as a pod of this name.

    Raises CannotEvaluate if it is invalid, which can happen because bound pods are validated less strictly.
    """
    try:
        pod = read_object({**manifest, "metadata": {**manifest["metadata"], "name": name}})
        assert isinstance(pod, Pod)
        if pod.meta.annotations:
            group_resources.pod_groups(pod)
    except InvalidInput as error:
        raise CannotEvaluate(f"it cannot be created again: {error}") from None
    return pod
