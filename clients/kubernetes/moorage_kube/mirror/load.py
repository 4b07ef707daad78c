"""Sends objects from a live cluster to Moorage in bulk, for `moorage sync` and for commands run with `--live`.

Moorage is asked to fence off the objects that it cannot read: it records them, and gives out nothing that they may
affect. It rejects a whole Apply request only if it cannot do that, as when the server is from an earlier release.
`apply_all` then stores the other objects and reports that one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from moorage import AsyncClient, InvalidArgument, PermissionDenied
from moorage.v1.cluster_pb2 import ApplyResponse, MirrorSettings
from moorage.v1.common_pb2 import Skipped
from moorage_kube.api.client import Json, Kubernetes, KubernetesError
from moorage_kube.api.kinds import KINDS, OPTIONAL_KINDS, APIResource, discover, key_of
from moorage_kube.api.version import kubernetes_version

# Objects of these kinds can forbid a placement, so an answer without one of them could be wrong.
_RESTRICTING_KINDS = frozenset({"Namespace", "DeviceTaintRule", "VolumeAttachment", "CSINode", "CSIDriver"})
# 403: the caller lacks permission. 500: a custom resource's conversion webhook is down.
_CODES_FOR_ONE_KIND = (403, 500)
_LONGEST_SILENCE_SECONDS = 3600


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


async def apply_all(
    client: AsyncClient, objects: Sequence[Json], on_response: Callable[[ApplyResponse], object]
) -> list[RejectedObject]:
    """Applies objects of one kind, and returns those that Moorage rejects. It finds them by bisecting the request."""
    try:
        response = await client.apply(as_list(objects), fence_unreadable=True)
    except InvalidArgument as error:
        if len(objects) == 1:
            return [RejectedObject(objects[0], str(error))]
        halves = objects[: len(objects) // 2], objects[len(objects) // 2 :]
        return [rejected for half in halves for rejected in await apply_all(client, half, on_response)]
    on_response(response)
    return skipped_among(objects, response.skipped)


def skipped_among(objects: Sequence[Json], skipped: Sequence[Skipped]) -> list[RejectedObject]:
    """The objects that a successful response lists as skipped, such as those older than the stored version."""
    reasons = {f"{each.object.namespace}/{each.object.name}".removeprefix("/"): each.reason for each in skipped}
    return [
        RejectedObject(obj, f"{obj['kind']} {key}: {reasons[key]}")
        for obj in objects
        if (key := key_of(obj)) in reasons
    ]


async def why_not_listable(kube: Kubernetes, resource: APIResource) -> str:
    """Why a kind that the cluster serves cannot be listed, or "" if it can. Raises if the whole API is failing."""
    try:
        await kube.get(resource.path(), limit=1)
    except KubernetesError as error:
        if error.code not in _CODES_FOR_ONE_KIND:
            raise
        return str(error)
    return ""


async def copy_cluster(kube: Kubernetes, client: AsyncClient, enforce_queues: bool = False) -> list[RejectedObject]:
    """Copies a live cluster once into an empty Moorage cluster. Returns the objects that were not stored."""
    rejected: list[RejectedObject] = []
    forbidden = []
    await client.configure(kubernetes_version=await kubernetes_version(kube))
    served = {kind: await discover(kube, kind) for kind in KINDS}
    kinds = [
        kind
        for kind, each in served.items()
        if not (each and kind in OPTIONAL_KINDS and await why_not_listable(kube, each))
    ]
    # A mirror leaves the queues to the Kueue that runs in the cluster, unless it is told otherwise.
    if len(kinds) < len(KINDS) or served["LocalQueue.kueue.x-k8s.io"]:
        await _act_as_mirror_of(client, kinds, enforce_queues)
    for kind in kinds:
        if (resource := served[kind]) is None:
            continue
        try:
            async for _, objects in resource.pages(kube):
                rejected += await apply_all(client, objects, lambda _: None)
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


async def _act_as_mirror_of(client: AsyncClient, kinds: Sequence[str], enforce_queues: bool) -> None:
    """Tells an empty cluster which kinds it will get, so that it refuses the pods that need the others."""
    settings = MirrorSettings(enabled=True, kinds=kinds, enforce_queues=enforce_queues)
    settings.silence_limit.FromSeconds(_LONGEST_SILENCE_SECONDS)
    await client.configure(mirror=settings)
    async with client.sync(kinds):
        pass
