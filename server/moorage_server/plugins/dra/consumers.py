"""Reads and edits who owns a ResourceClaim and who uses it, as Kubernetes' resource claim controller does.

In this module a reservation is an entry of the claim's status.reservedFor. Eviction and the planners use these
functions to simulate pods that come and go. Claims are immutable, so a function that changes one returns a new one.
"""

from __future__ import annotations

from moorage_server.manifests import read_object
from moorage_server.model.base import Json, OwnerRef
from moorage_server.model.claims import Consumer, ResourceClaim
from moorage_server.model.errors import InvalidInput
from moorage_server.model.node_selection import selects
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod

MAX_CONSUMERS = 256
"""Kubernetes' limit on the length of status.reservedFor."""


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
    return any(_is_entry_for(consumer, claim, pod) for consumer in claim.reserved_for)


def fully_reserved(claim: ResourceClaim) -> bool:
    return len(claim.reserved_for) >= MAX_CONSUMERS


def available_on(claim: ResourceClaim, node: Node) -> bool:
    """Whether the claim is allocated, and the node can reach its devices."""
    allocation = claim.allocation
    return allocation is not None and (allocation.node_selector is None or selects(allocation.node_selector, node))


def add_reservation(claim: ResourceClaim, pod: Pod) -> ResourceClaim:
    """Add the pod to status.reservedFor. Raises InvalidInput where the API server would reject the result."""
    if reserved_for(claim, pod):
        return claim
    if refusal := _why_not_reservable(claim, pod):
        reason, fix = refusal
        problem = f"cannot be reserved for pod {pod.meta.key}: {reason}"
        raise InvalidInput("status.reservedFor", problem, fix, f"ResourceClaim {claim.meta.key}")
    document = claim.document()
    status = document["status"]
    status["reservedFor"] = [*(status.get("reservedFor") or ()), reserved_for_entry(pod.meta.name, pod.meta.uid)]
    return _read(document)


def clear_reservation(claim: ResourceClaim, pod: Pod) -> ResourceClaim:
    """Remove the pod from status.reservedFor. Unlike `release`, this always keeps the allocation."""
    kept = [index for index, consumer in enumerate(claim.reserved_for) if not _is_entry_for(consumer, claim, pod)]
    if len(kept) == len(claim.reserved_for):
        return claim
    document = claim.document()
    entries = document["status"].pop("reservedFor")
    if kept:
        document["status"]["reservedFor"] = [entries[index] for index in kept]
    return _read(document)


def deallocate(claim: ResourceClaim) -> ResourceClaim:
    """Remove the whole status, because Kubernetes allows reservations and device status only with an allocation."""
    if claim.allocation is None:
        return claim
    document = claim.document()
    del document["status"]
    return _read(document)


def release(claim: ResourceClaim, pod: Pod) -> ResourceClaim:
    """Remove the pod's reservation, and deallocate the claim if that was the last one."""
    if not reserved_for(claim, pod):
        return claim
    cleared = clear_reservation(claim, pod)
    return cleared if in_use(cleared) else deallocate(cleared)


def reserved_for_entry(pod_name: str, pod_uid: str) -> Json:
    """An entry of status.reservedFor."""
    return {"resource": "pods", "name": pod_name, **({"uid": pod_uid} if pod_uid else {})}


def _why_not_reservable(claim: ResourceClaim, pod: Pod) -> tuple[str, str] | None:
    """The reason and the fix, or None if the claim can be reserved for the pod."""
    if claim.meta.namespace != pod.meta.namespace:
        return "the pod is in another namespace", "use a claim in the pod's own"
    if claim.allocation is None:
        return "the claim is not allocated", "allocate it first"
    if fully_reserved(claim):
        return f"the claim already has {MAX_CONSUMERS} consumers", "use another claim"
    return None


def _is_entry_for(consumer: Consumer, claim: ResourceClaim, pod: Pod) -> bool:
    is_a_pod = consumer.resource == "pods" and not consumer.api_group
    return is_a_pod and claim.meta.namespace == pod.meta.namespace and _is_pod(consumer, pod)


def _is_pod(reference: OwnerRef | Consumer, pod: Pod) -> bool:
    """Compare by UID. Hand-written manifests often have no UID, and then the names are compared."""
    return reference.uid == pod.meta.uid if reference.uid and pod.meta.uid else reference.name == pod.meta.name


def _read(document: Json) -> ResourceClaim:
    claim = read_object(document)
    assert isinstance(claim, ResourceClaim)
    return claim
