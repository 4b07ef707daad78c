"""Gets objects into Moorage, which refuses a whole request if it refuses one object."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from moorage import Client, InvalidArgument, PermissionDenied
from moorage.v1.cluster_pb2 import ApplyResponse
from moorage.v1.common_pb2 import Skipped
from moorage_kube.api.client import Json, Kubernetes, KubernetesError
from moorage_kube.api.kinds import KINDS, discover, key_of

_RESTRICTING = frozenset({"Namespace", "DeviceTaintRule", "VolumeAttachment", "CSINode", "CSIDriver"})


@dataclass(frozen=True)
class Refusal:
    """An object that Moorage did not store."""

    obj: Json
    reason: str

    @property
    def critical(self) -> bool:
        """Whether the object takes or forbids something, so that without it Moorage could give out too much."""
        kind, status = self.obj["kind"], self.obj.get("status", {})
        if kind == "Pod":
            return "nodeName" in self.obj["spec"] and status.get("phase") not in ("Succeeded", "Failed")
        return kind in _RESTRICTING or "allocation" in status or status.get("phase") == "Bound"


def as_list(objects: Sequence[Json]) -> bytes:
    return msgspec.json.encode({"apiVersion": "v1", "kind": "List", "items": objects})


def apply_all(client: Client, objects: Sequence[Json], note: Callable[[ApplyResponse], object]) -> Iterator[Refusal]:
    """Applies all that can be applied of some objects of one kind, halving a request to find those that cannot."""
    try:
        response = client.apply(as_list(objects))
    except InvalidArgument as error:
        if len(objects) == 1:
            yield Refusal(objects[0], str(error))
        else:
            yield from apply_all(client, objects[: len(objects) // 2], note)
            yield from apply_all(client, objects[len(objects) // 2 :], note)
    else:
        note(response)
        yield from skipped_among(objects, response.skipped)


def skipped_among(objects: Sequence[Json], skipped: Sequence[Skipped]) -> list[Refusal]:
    reasons = {f"{each.object.namespace}/{each.object.name}".removeprefix("/"): each.reason for each in skipped}
    return [Refusal(obj, f"{obj['kind']} {key}: {reasons[key]}") for obj in objects if (key := key_of(obj)) in reasons]


def copy_cluster(kube: Kubernetes, client: Client) -> list[Refusal]:
    """Lists a live cluster once, into an empty one."""
    refusals: list[Refusal] = []
    forbidden = []
    for kind in KINDS:
        resource = discover(kube, kind)
        try:
            for _, objects in resource.pages(kube) if resource else ():
                refusals += apply_all(client, objects, lambda _: None)
        except KubernetesError as error:
            if error.code != 403:
                raise
            forbidden.append(kind)
    if forbidden:
        raise PermissionDenied(
            f"Kubernetes does not let you list {', '.join(forbidden)} across the cluster, and an answer without them "
            "could be wrong; ask for the ClusterRole moorage-sync, or use --server with a mirrored worker"
        )
    return refusals
