"""Creates the ResourceClaim that backs a pod's extended resources, such as `example.com/gpu: 2`, with DRA.

Kubernetes leaves this to the scheduler. It must create the claim, and record in the pod's
status.extendedResourceClaimStatus which of the claim's requests serve each container. The binding cycle calls this with
the claim that Moorage generated.
"""

from __future__ import annotations

import json
from collections.abc import Iterator

from moorage.v1.decision_pb2 import ClaimAllocation
from moorage_kube.api.client import Json, KubernetesError
from moorage_kube.api.kinds import APIResource
from moorage_kube.api.pods import pod_path, status_patch
from moorage_kube.binding.writer import AttemptAborted, LeasedWriter

_DEVICE_CLASS_PREFIX = "deviceclass.resource.kubernetes.io/"


async def create(writer: LeasedWriter, claim_api: APIResource, pod: Json, decided: ClaimAllocation) -> None:
    """Creates the claim, and names it in the pod's status before it is allocated, so that a cleanup can find it."""
    namespace = pod["metadata"]["namespace"]
    if decided.generated_claim_json:
        try:
            await writer.write("POST", claim_api.path(namespace), json.loads(decided.generated_claim_json))
        except KubernetesError as error:
            # 409 means that the claim exists already, as after an earlier attempt. Its owner is checked below.
            if error.code != 409:
                raise
    claim = await writer.read(claim_api.path(namespace, decided.name))
    if pod["metadata"]["uid"] not in [owner["uid"] for owner in claim["metadata"].get("ownerReferences", ())]:
        raise AttemptAborted(f"claim {namespace}/{decided.name} exists, and is not the pod's")
    await set_pod_status(
        writer, pod, {"resourceClaimName": decided.name, "requestMappings": list(request_mappings(pod, claim))}
    )


async def set_pod_status(writer: LeasedWriter, pod: Json, status: Json | None) -> None:
    """Sets the pod's status.extendedResourceClaimStatus. None removes it."""
    await writer.write("PATCH", f"{pod_path(pod)}/status", status_patch(pod, extendedResourceClaimStatus=status))


def request_mappings(pod: Json, claim: Json) -> Iterator[Json]:
    """Yields the status's requestMappings. Request `container-I-request-J` is container I's Jth extended resource."""
    init_containers = pod["spec"].get("initContainers", [])
    containers = [*init_containers, *pod["spec"]["containers"]]
    # The positions of the init containers that are not sidecars.
    run_to_completion = {index for index, each in enumerate(init_containers) if each.get("restartPolicy") != "Always"}
    # For each resource, its requests in the claim, each with the position of the container that it was made for.
    requests: dict[str, list[tuple[int, Json]]] = {}
    for request in claim["spec"]["devices"]["requests"]:
        _, index, _, position = request["name"].split("-")
        resource = list(_extended_requests(containers[int(index)]))[int(position)]
        requests.setdefault(resource, []).append((int(index), request))
    for index, container in enumerate(containers):
        for resource, needed in _extended_requests(container).items():
            for_resource = requests.get(resource, [])
            usable = [request for owner, request in for_resource if owner == index]
            if index in run_to_completion:
                # This init container ends before later containers start, so it reuses their devices first.
                usable = [
                    request for owner, request in for_resource if owner > index and owner not in run_to_completion
                ]
                usable += [request for owner, request in for_resource if owner in run_to_completion]
            # Prefer a single request that is large enough: Kubernetes 1.34 allows a container only one per resource.
            large_enough = [request for request in usable if request["exactly"]["count"] >= needed]
            for request in large_enough[:1] or usable:
                if needed > 0:
                    yield {"containerName": container["name"], "resourceName": resource, "requestName": request["name"]}
                needed -= request["exactly"]["count"]


def _extended_requests(container: Json) -> dict[str, int]:
    """The container's nonzero requests for extended resources, sorted by name."""
    from kubernetes.utils.quantity import parse_quantity

    return {
        name: int(parse_quantity(amount))  # type: ignore[no-untyped-call]
        for name, amount in sorted(container.get("resources", {}).get("requests", {}).items())
        if amount != "0" and (name.startswith(_DEVICE_CLASS_PREFIX) or ("/" in name and "kubernetes.io/" not in name))
    }
