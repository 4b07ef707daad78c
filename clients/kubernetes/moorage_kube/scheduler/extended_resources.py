"""The claim that provides a pod's extended resources, which its scheduler has to create."""

from __future__ import annotations

import json
from collections.abc import Iterator

from moorage.v1.decision_pb2 import ClaimAllocation
from moorage_kube.api.client import Json, KubernetesError
from moorage_kube.api.kinds import Resource
from moorage_kube.scheduler.claims import pod_path
from moorage_kube.scheduler.writer import GiveUp, Writer

_BY_CLASS = "deviceclass.resource.kubernetes.io/"


def create(writer: Writer, claims: Resource, pod: Json, decided: ClaimAllocation) -> None:
    """Names the claim in the pod's status before it is allocated, so that whoever cleans up can find it."""
    namespace = pod["metadata"]["namespace"]
    if decided.generated_claim_json:
        try:
            writer.write("POST", claims.path(namespace), json.loads(decided.generated_claim_json))
        except KubernetesError as error:
            if error.code != 409:
                raise
    claim = writer.kube.get(claims.path(namespace, decided.name))
    if pod["metadata"]["uid"] not in [owner["uid"] for owner in claim["metadata"].get("ownerReferences", ())]:
        raise GiveUp(f"claim {namespace}/{decided.name} exists, and is not the pod's")
    name_in_status(writer, pod, {"resourceClaimName": decided.name, "requestMappings": list(mappings(pod, claim))})


def name_in_status(writer: Writer, pod: Json, status: Json | None) -> None:
    patch = {"metadata": {"uid": pod["metadata"]["uid"]}, "status": {"extendedResourceClaimStatus": status}}
    writer.write("PATCH", f"{pod_path(pod)}/status", patch)


def mappings(pod: Json, claim: Json) -> Iterator[Json]:
    """Which requests each container gets. Request `container-I-request-J` is container I's Jth extended resource."""
    starting = pod["spec"].get("initContainers", [])
    containers = [*starting, *pod["spec"]["containers"]]
    brief = {index for index, each in enumerate(starting) if each.get("restartPolicy") != "Always"}
    requests: dict[str, list[tuple[int, Json]]] = {}
    for request in claim["spec"]["devices"]["requests"]:
        _, index, _, position = request["name"].split("-")
        resource = list(_wanted(containers[int(index)]))[int(position)]
        requests.setdefault(resource, []).append((int(index), request))
    for index, container in enumerate(containers):
        for resource, lacking in _wanted(container).items():
            made = requests.get(resource, [])
            usable = [request for owner, request in made if owner == index]
            if index in brief:
                # It ends before later containers start, so it borrows their devices first.
                usable = [request for owner, request in made if owner > index and owner not in brief]
                usable += [request for owner, request in made if owner in brief]
            # Kubernetes 1.34 lets a container have only one request for a resource.
            enough = [request for request in usable if request["exactly"]["count"] >= lacking]
            for request in enough[:1] or usable:
                if lacking > 0:
                    yield {"containerName": container["name"], "resourceName": resource, "requestName": request["name"]}
                lacking -= request["exactly"]["count"]


def _wanted(container: Json) -> dict[str, int]:
    from kubernetes.utils.quantity import parse_quantity

    return {
        name: int(parse_quantity(amount))  # type: ignore[no-untyped-call]
        for name, amount in sorted(container.get("resources", {}).get("requests", {}).items())
        if amount != "0" and (name.startswith(_BY_CLASS) or ("/" in name and "kubernetes.io/" not in name))
    }
