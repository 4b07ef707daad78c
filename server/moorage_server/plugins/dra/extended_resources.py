"""Extended resources that a device class provides on nodes which do not offer them through a device plugin."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from moorage_server.manifests import read_object
from moorage_server.manifests.templates import owner_reference
from moorage_server.model.base import Json
from moorage_server.model.claims import DeviceClass, ResourceClaim
from moorage_server.model.errors import InvalidInput
from moorage_server.model.features import Feature
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate
from moorage_server.plugins.dra.index.claims import EXTENDED_ANNOTATION
from moorage_server.state.cluster_state import ClusterState

_IMPLICIT = "deviceclass.resource.kubernetes.io/"


def backing_classes(pod: Pod, state: ClusterState) -> dict[str, str]:
    """The name of the class behind each of the pod's extended resources that has one."""
    if not state.settings.features.on(Feature.EXTENDED_RESOURCE):
        return {}
    classes = state.objects(DeviceClass)
    backing = {}
    for resource in sorted({name for _, requests in pod.extended for name, _ in requests}):
        if resource.startswith(_IMPLICIT) and resource.removeprefix(_IMPLICIT) in classes:
            backing[resource] = resource.removeprefix(_IMPLICIT)
        elif rivals := sorted(name for name, each in classes.items() if each.extended_resource == resource):
            # The newest class wins, then the first by name.
            backing[resource] = max(rivals, key=lambda name: classes[name].meta.created)
    return backing


def extended_claim(pod: Pod, name: str, classes: Mapping[str, str]) -> ResourceClaim:
    """The claim that kube-scheduler would make for these resources: a request for each container and resource."""
    requests = [
        {"name": request, "exactly": {"deviceClassName": classes[resource], "count": count}}
        for request, resource, count in _requests(pod, classes.keys())
    ]
    metadata = {
        "name": name,
        "namespace": pod.meta.namespace,
        "annotations": {EXTENDED_ANNOTATION: "true"},
        "ownerReferences": [owner_reference("v1", Pod.kind, pod.meta)],
    }
    document = {"apiVersion": "resource.k8s.io/v1", "kind": ResourceClaim.kind, "metadata": metadata}
    try:
        claim = read_object({**document, "spec": {"devices": {"requests": requests}}})
    except InvalidInput as error:
        raise CannotEvaluate(f"its extended resources cannot be written as a claim: {error.problem}") from None
    assert isinstance(claim, ResourceClaim)
    return claim


def request_mappings(pod: Pod, resources: Collection[str]) -> list[Json]:
    """What a pod's status says of the claim that `extended_claim` makes."""
    spec: Json = pod.document()["spec"]
    names = [container.get("name") for container in (*(spec.get("initContainers") or ()), *spec["containers"])]
    return [
        {"containerName": names[int(request.split("-")[1])], "resourceName": resource, "requestName": request}
        for request, resource, _ in _requests(pod, resources)
    ]


def _requests(pod: Pod, resources: Collection[str]) -> Iterator[tuple[str, str, int]]:
    """An init container that ends before the others start reuses their devices, and asks only for what it lacks."""
    spec: Json = pod.document()["spec"]
    starting = spec.get("initContainers") or []
    order = {container.get("name"): index for index, container in enumerate([*starting, *spec["containers"]])}
    brief = {container.get("name") for container in starting if container.get("restartPolicy") != "Always"}
    lacking = {resource: amount for resource, amount in pod.requests if resource in resources}
    largest: dict[str, tuple[int, str]] = {}
    for container, requests in pod.extended:
        for position, (resource, count) in enumerate(requests):
            if resource not in resources:
                continue
            request = f"container-{order.get(container, 0)}-request-{position}"
            if container in brief:
                largest[resource] = max(largest.get(resource, (0, "")), (count, request))
            else:
                lacking[resource] -= count
                yield request, resource, count
    for resource, (_, request) in largest.items():
        if lacking[resource] > 0:
            yield request, resource, lacking[resource]
