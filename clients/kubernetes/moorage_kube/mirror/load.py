"""Sends objects from a live cluster to Moorage in bulk, for `moorage sync` and for commands run with `--live`.

Moorage is asked to fence off the objects that it cannot read: it records them, and gives out nothing that they may
affect. It rejects a whole Apply request only if it cannot do that, as when the server is from an earlier release.
`apply_all` then stores the other objects and reports that one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from moorage import Client, InvalidArgument, PermissionDenied
from moorage.v1.cluster_pb2 import ApplyResponse
from moorage.v1.common_pb2 import Skipped
from moorage_kube.api.client import Json, Kubernetes, KubernetesError
from moorage_kube.api.kinds import KINDS, discover, key_of
from moorage_kube.api.version import kubernetes_version

# Objects of these kinds can forbid a placement, so an answer without one of them could be wrong.
_RESTRICTING_KINDS = frozenset({"Namespace", "DeviceTaintRule", "VolumeAttachment", "CSINode", "CSIDriver"})


@dataclass(frozen=True)
class RejectedObject:
    """An object that Moorage did not store."""

    obj: Json
    reason: str

    @property
    def critical(self) -> bool:
        """Whether the object uses resources or forbids something, so that without it Moorage could overcommit."""
        kind, status = self.obj["kind"], self.obj.get("status", {})
        if kind == "Pod":
            return "nodeName" in self.obj["spec"] and status.get("phase") not in ("Succeeded", "Failed")
        # An allocated ResourceClaim uses devices, and a bound PersistentVolume or claim uses a volume.
        return kind in _RESTRICTING_KINDS or "allocation" in status or status.get("phase") == "Bound"


def as_list(objects: Sequence[Json]) -> bytes:
    return msgspec.json.encode({"apiVersion": "v1", "kind": "List", "items": objects})


def apply_all(
    client: Client, objects: Sequence[Json], on_response: Callable[[ApplyResponse], object]
) -> Iterator[RejectedObject]:
    """Applies objects of one kind, and yields those that Moorage rejects. It finds them by bisecting the request."""
    try:
        response = client.apply(as_list(objects), fence_unreadable=True)
    except InvalidArgument as error:
        if len(objects) == 1:
            yield RejectedObject(objects[0], str(error))
        else:
            yield from apply_all(client, objects[: len(objects) // 2], on_response)
            yield from apply_all(client, objects[len(objects) // 2 :], on_response)
    else:
        on_response(response)
        yield from skipped_among(objects, response.skipped)


def skipped_among(objects: Sequence[Json], skipped: Sequence[Skipped]) -> list[RejectedObject]:
    """The objects that a successful response lists as skipped, such as those older than the stored version."""
    reasons = {f"{each.object.namespace}/{each.object.name}".removeprefix("/"): each.reason for each in skipped}
    return [
        RejectedObject(obj, f"{obj['kind']} {key}: {reasons[key]}")
        for obj in objects
        if (key := key_of(obj)) in reasons
    ]


def copy_cluster(kube: Kubernetes, client: Client) -> list[RejectedObject]:
    """Copies a live cluster once into an empty Moorage cluster. Returns the objects that were not stored."""
    rejected: list[RejectedObject] = []
    forbidden = []
    client.configure(kubernetes_version=kubernetes_version(kube))
    for kind in KINDS:
        resource = discover(kube, kind)
        if resource is None:
            continue
        try:
            for _, objects in resource.pages(kube):
                rejected += apply_all(client, objects, lambda _: None)
        except KubernetesError as error:
            if error.code != 403:
                raise
            forbidden.append(kind)
    if forbidden:
        raise PermissionDenied(
            f"Kubernetes does not let you list {', '.join(forbidden)} across the cluster, and an answer without them "
            "could be wrong; ask for the ClusterRole moorage-sync, or use --server with a mirrored worker"
        )
    return rejected
