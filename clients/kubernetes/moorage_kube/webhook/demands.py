"""Builds what Moorage is asked about another scheduler's choice: the pod, its nodes, and the devices of its claims."""

from __future__ import annotations

from collections.abc import Mapping

from moorage.v1.common_pb2 import ObjectRef
from moorage.v1.decision_pb2 import ChosenDevice, DeviceChoice
from moorage_kube.api.client import Json
from moorage_kube.binding.claims import devices_of

STAND_IN_ENTRY = "devices"
"""The stand-in pod's name for its claim."""

# The other scheduler runs its own gangs, and sends their pods one at a time.
_GANG_FIELDS = ("schedulingGroup", "workloadRef")
_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_OWNER_FIELDS = ("apiVersion", "kind", "name", "uid")


def ref_of(pod: Json) -> ObjectRef:
    metadata = pod["metadata"]
    return ObjectRef(namespace=metadata["namespace"], name=metadata["name"], uid=metadata["uid"])


def stand_in_for(claim: ObjectRef, consumer: Json | None) -> Json:
    """A pod that needs only this claim. Moorage reserves devices only for pods, and not every claim is a pod's.

    It is in the queue of the pod that the claim is for, and has the owners by which Kueue may have admitted that pod.
    """
    metadata: Json = {"namespace": claim.namespace, "name": f"claim-{claim.uid}", "uid": claim.uid}
    if own := consumer and consumer["metadata"]:
        metadata["labels"] = {key: value for key, value in own.get("labels", {}).items() if key == _QUEUE_LABEL}
        owners = [{"apiVersion": "v1", "kind": "Pod", **own}, *own.get("ownerReferences", ())]
        metadata["ownerReferences"] = [{field: each[field] for field in _OWNER_FIELDS} for each in owners]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata,
        "spec": {
            "containers": [{"name": "none"}],
            "tolerations": [{"operator": "Exists"}],
            "resourceClaims": [{"name": STAND_IN_ENTRY, "resourceClaimName": claim.name}],
        },
    }


def node_of(allocation: Json) -> str:
    """The one node that can reach the devices. Empty if several can, since the write does not say which was chosen."""
    match allocation.get("nodeSelector"):
        case {"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]}:
            return str(node)
    return ""


def lone_pod(pod: Json, node_selector: Json | None) -> Json:
    """A copy of the pod that is in no gang, and that also requires the nodes of an allocation's `node_selector`."""
    spec = {name: value for name, value in pod["spec"].items() if name not in _GANG_FIELDS}
    if node_selector:
        affinity, key = spec.get("affinity", {}), "requiredDuringSchedulingIgnoredDuringExecution"
        node_affinity = affinity.get("nodeAffinity", {})
        terms = node_selector["nodeSelectorTerms"]
        if key in node_affinity:
            # An empty term matches no node.
            terms = [_both(own, term) for own in node_affinity[key]["nodeSelectorTerms"] if own for term in terms]
        spec["affinity"] = {**affinity, "nodeAffinity": {**node_affinity, key: {"nodeSelectorTerms": terms}}}
    return {**pod, "spec": spec}


def device_choices(pod: Json, allocations: Mapping[str, Json]) -> list[DeviceChoice]:
    """`allocations` is by the pod's name for each claim."""
    return [
        DeviceChoice(
            pod=ref_of(pod),
            claim=entry,
            devices=[
                ChosenDevice(request=request, driver=driver, pool=pool, device=device)
                for request, driver, pool, device in devices_of(allocation)
            ],
        )
        for entry, allocation in allocations.items()
    ]


def _both(one: Json, other: Json) -> Json:
    return {name: [*one.get(name, ()), *other.get(name, ())] for name in sorted(one.keys() | other.keys())}
