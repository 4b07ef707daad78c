"""Who owns and who uses a ResourceClaim. Functions that change a claim return a new one."""

from __future__ import annotations

from moorage_server.manifests import read_object
from moorage_server.model.base import Json, OwnerRef
from moorage_server.model.claims import Consumer, ResourceClaim
from moorage_server.model.errors import InvalidInput
from moorage_server.model.node_selection import selects
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod

MOST_CONSUMERS = 256


def owner(claim: ResourceClaim) -> OwnerRef | None:
    """The pod that controls the claim. A claim that pods share has none."""
    pods = (ref for ref in claim.meta.owners if ref.controller and (ref.api_version, ref.kind) == ("v1", "Pod"))
    return next(pods, None)


def owned_by(claim: ResourceClaim, pod: Pod) -> bool:
    ref = owner(claim)
    return ref is not None and claim.meta.namespace == pod.meta.namespace and _is_pod(ref, pod)


def in_use(claim: ResourceClaim) -> bool:
    return bool(claim.reserved_for)


def reserved_for(claim: ResourceClaim, pod: Pod) -> bool:
    return any(_reserves(consumer, claim, pod) for consumer in claim.reserved_for)


def fully_reserved(claim: ResourceClaim) -> bool:
    return len(claim.reserved_for) >= MOST_CONSUMERS


def available_on(claim: ResourceClaim, node: Node) -> bool:
    allocation = claim.allocation
    return allocation is not None and (allocation.node_selector is None or selects(allocation.node_selector, node))


def add_reservation(claim: ResourceClaim, pod: Pod) -> ResourceClaim:
    """Raises InvalidInput where the API server would refuse the result."""
    if reserved_for(claim, pod):
        return claim
    if obstacle := _obstacle(claim, pod):
        problem = f"cannot be reserved for pod {pod.meta.key}: {obstacle[0]}"
        raise InvalidInput("status.reservedFor", problem, obstacle[1], f"ResourceClaim {claim.meta.key}")
    document = claim.document()
    status = document["status"]
    status["reservedFor"] = [*(status.get("reservedFor") or ()), reservation(pod.meta.name, pod.meta.uid)]
    return _read(document)


def clear_reservation(claim: ResourceClaim, pod: Pod) -> ResourceClaim:
    """Keeps the allocation. See `release`."""
    kept = [index for index, consumer in enumerate(claim.reserved_for) if not _reserves(consumer, claim, pod)]
    if len(kept) == len(claim.reserved_for):
        return claim
    document = claim.document()
    entries = document["status"].pop("reservedFor")
    if kept:
        document["status"]["reservedFor"] = [entries[index] for index in kept]
    return _read(document)


def deallocate(claim: ResourceClaim) -> ResourceClaim:
    """Also drops the reservations and the devices' status, which Kubernetes allows only beside an allocation."""
    if claim.allocation is None:
        return claim
    document = claim.document()
    del document["status"]
    return _read(document)


def release(claim: ResourceClaim, pod: Pod) -> ResourceClaim:
    """Clears the pod's reservation, and deallocates the claim if that was the last."""
    cleared = clear_reservation(claim, pod)
    return claim if cleared is claim else cleared if in_use(cleared) else deallocate(cleared)


def reservation(pod_name: str, pod_uid: str) -> Json:
    """An entry of status.reservedFor."""
    return {"resource": "pods", "name": pod_name, **({"uid": pod_uid} if pod_uid else {})}


def _obstacle(claim: ResourceClaim, pod: Pod) -> tuple[str, str] | None:
    if claim.meta.namespace != pod.meta.namespace:
        return "the pod is in another namespace", "use a claim in the pod's own"
    if claim.allocation is None:
        return "the claim is not allocated", "allocate it first"
    if fully_reserved(claim):
        return f"the claim already has {MOST_CONSUMERS} consumers", "use another claim"
    return None


def _reserves(consumer: Consumer, claim: ResourceClaim, pod: Pod) -> bool:
    is_a_pod = consumer.resource == "pods" and not consumer.api_group
    return is_a_pod and claim.meta.namespace == pod.meta.namespace and _is_pod(consumer, pod)


def _is_pod(reference: OwnerRef | Consumer, pod: Pod) -> bool:
    """The UID decides. Hand-written manifests often have none, and then the name does."""
    return reference.uid == pod.meta.uid if reference.uid and pod.meta.uid else reference.name == pod.meta.name


def _read(document: Json) -> ResourceClaim:
    claim = read_object(document)
    assert isinstance(claim, ResourceClaim)
    return claim
