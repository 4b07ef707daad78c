"""Supports extended resources that are backed by DRA, such as a request for nvidia.com/gpu in a container's resources.

A DeviceClass provides the resource that it names in spec.extendedResourceName, and also
deviceclass.resource.kubernetes.io/<class name>. On a node that does not offer the resource through a device plugin,
kube-scheduler generates a ResourceClaim for it. This module builds the same claim.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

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

IMPLICIT_PREFIX = "deviceclass.resource.kubernetes.io/"


class _ContainerRequest(NamedTuple):
    """One request of the generated claim."""

    name: str
    container: int
    """The container's position in the pod, counting init containers first."""
    resource: str
    devices: int


def backing_classes(pod: Pod, state: ClusterState) -> dict[str, str]:
    """Maps each of the pod's extended resources that a DeviceClass provides to the name of that class."""
    if not state.features.on(Feature.EXTENDED_RESOURCE):
        return {}
    classes = state.objects(DeviceClass)
    backing = {}
    for resource in sorted({name for _, requests in pod.extended for name, _ in requests}):
        if resource.startswith(IMPLICIT_PREFIX) and resource.removeprefix(IMPLICIT_PREFIX) in classes:
            backing[resource] = resource.removeprefix(IMPLICIT_PREFIX)
        elif candidates := sorted(
            name for name, device_class in classes.items() if device_class.extended_resource == resource
        ):
            # The newest class wins. Among classes of the same age, the first by name does.
            backing[resource] = max(candidates, key=lambda name: classes[name].meta.created)
    return backing


def extended_claim(pod: Pod, name: str, classes: Mapping[str, DeviceClass]) -> ResourceClaim:
    """The claim that kube-scheduler would generate, with one request for each container and resource."""
    requests = [
        {"name": request.name, "exactly": _exact_request(classes[request.resource], request.devices)}
        for request in _requests(pod, classes.keys())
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
    """The pod's status.extendedResourceClaimStatus.requestMappings for the claim from `extended_claim`."""
    spec: Json = pod.document()["spec"]
    names = [container.get("name") for container in (*(spec.get("initContainers") or ()), *spec["containers"])]
    return [
        {"containerName": names[request.container], "resourceName": request.resource, "requestName": request.name}
        for request in _requests(pod, resources)
    ]


def _exact_request(device_class: DeviceClass, count: int) -> Json:
    request: Json = {"deviceClassName": device_class.meta.name, "count": count}
    if device_class.extended_capacity is not None:
        request["capacity"] = {"requests": {name: str(amount) for name, amount in device_class.extended_capacity}}
    return request


def _requests(pod: Pod, resources: Collection[str]) -> Iterator[_ContainerRequest]:
    """One request for each long-running container and resource, plus any extra devices that init containers need.

    An init container that is not a sidecar ends before the main containers start, so it can reuse their devices. Only
    the largest such container gets a request, and only for the devices that the other requests do not cover.
    """
    spec: Json = pod.document()["spec"]
    init_containers = spec.get("initContainers") or []
    positions = {
        container.get("name"): index for index, container in enumerate([*init_containers, *spec["containers"]])
    }
    short_lived = {container.get("name") for container in init_containers if container.get("restartPolicy") != "Always"}
    remaining = {resource: amount for resource, amount in pod.requests if resource in resources}
    init_requests: dict[str, list[_ContainerRequest]] = {}
    for container, amounts in pod.extended:
        position = positions.get(container, 0)
        for number, (resource, count) in enumerate(amounts):
            if resource not in resources:
                continue
            request = _ContainerRequest(f"container-{position}-request-{number}", position, resource, count)
            if container in short_lived:
                init_requests.setdefault(resource, []).append(request)
            else:
                remaining[resource] -= count
                yield request
    for resource, requests in init_requests.items():
        if remaining[resource] > 0:
            largest = max(requests, key=lambda request: (request.devices, request.name))
            yield largest._replace(devices=remaining[resource])
