"""Writes the devices that Moorage chose into a pod's ResourceClaims, and takes them back if binding fails.

This is what kube-scheduler's DRA plugin does in PreBind and Unreserve. Several scheduler replicas may run at once.
Moorage reserves a pod for only one of them at a time, under a lease (a time limit, not a Lease object). Every write
of a status is conditional on the claim's resourceVersion.
"""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial

from moorage.v1.decision_pb2 import ClaimAllocation, DeviceName
from moorage_kube.api.client import Json, Kubernetes
from moorage_kube.api.kinds import APIResource, key_of
from moorage_kube.api.pods import pod_path
from moorage_kube.binding.writer import AttemptAborted, LeasedWriter, conditional_patch, retry_on_conflict

FINALIZER = "resource.kubernetes.io/delete-protection"
RESERVATION_ANNOTATION = "moorage/reservation"
EXTENDED_ENTRY = ""
"""An entry is a name in a pod's spec.resourceClaims. The claim for extended resources has none, so it uses this."""


class DeviceFailed(AttemptAborted):
    """A driver has reported one of a device's binding failure conditions."""

    def __init__(self, message: str, device: DeviceName) -> None:
        super().__init__(message)
        self.device = device


def claim_names(pod: Json) -> dict[str, str | None]:
    """Maps the pod's own name for each claim to the ResourceClaim's name. A claim not created yet is missing."""
    status = pod.get("status", {})
    entries = pod["spec"].get("resourceClaims", ())
    names = {each["name"]: each["resourceClaimName"] for each in entries if "resourceClaimName" in each}
    names |= {each["name"]: each.get("resourceClaimName") for each in status.get("resourceClaimStatuses", ())}
    if extended := status.get("extendedResourceClaimStatus"):
        names[EXTENDED_ENTRY] = extended["resourceClaimName"]
    return names


async def generated_name(writer: LeasedWriter, pod: Json, entry: str) -> str:
    """The name of the ResourceClaim for one of the pod's entries. Waits for one to be created from its template."""

    async def created_name() -> str | None:
        return claim_names(await writer.read(pod_path(pod))).get(entry)

    return claim_names(pod).get(entry) or await writer.wait_for(f"claim {entry} to be created", created_name)


async def allocate(writer: LeasedWriter, path: str, pod: Json, decided: ClaimAllocation) -> Json:
    """Allocates the claim, unless it has these devices already, and reserves it for the pod. Returns the claim."""
    allocation = stamped(json.loads(decided.allocation_json))
    # The annotation changes the claim's resourceVersion. That makes a `release` fail if it read the claim before this
    # lease began.
    metadata: Json = {"annotations": {RESERVATION_ANNOTATION: writer.reservation.id}}
    if not decided.already_allocated:
        metadata["finalizers"] = [FINALIZER]

    async def attempt() -> Json:
        # The answer to this patch is the current claim, which saves reading it.
        claim = await writer.write("PATCH", path, {"metadata": metadata})
        status = claim.get("status", {})
        if "deletionTimestamp" in claim["metadata"]:
            raise AttemptAborted(f"claim {key_of(claim)} is being deleted")
        if "allocation" in status and devices_of(status["allocation"]) != devices_of(allocation):
            raise AttemptAborted(f"claim {key_of(claim)} has been allocated other devices")
        if "allocation" not in status and decided.already_allocated:
            raise AttemptAborted(f"claim {key_of(claim)} has been deallocated")
        change: Json = {"reservedFor": [_consumer(claim, pod)]}
        if "allocation" not in status:
            change["allocation"] = allocation
        return await writer.write("PATCH", f"{path}/status", conditional_patch(claim, status=change))

    return await retry_on_conflict(attempt)


def stamped(allocation: Json) -> Json:
    """Adds the time from which schedulers count the wait for binding conditions, if a device has any."""
    if any(result.get("bindingConditions") for result in _results(allocation)):
        return {**allocation, "allocationTimestamp": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"}
    return allocation


def devices_ready(claim: Json) -> bool:
    """Whether the drivers have met every binding condition. Raises DeviceFailed if one reports a failure."""
    status, ready = claim.get("status", {}), True
    if "allocation" not in status:
        raise AttemptAborted(f"claim {key_of(claim)} has been deallocated")
    for result in _results(status["allocation"]):
        reports = [each for each in status.get("devices", ()) if _device_id(each) == _device_id(result)]
        true_conditions = {
            each["type"] for report in reports for each in report.get("conditions", ()) if each["status"] == "True"
        }
        if failed := true_conditions.intersection(result.get("bindingFailureConditions", ())):
            device = DeviceName(driver=result["driver"], pool=result["pool"], device=result["device"])
            raise DeviceFailed(f"device {result['device']} of claim {key_of(claim)} reports {min(failed)}", device)
        ready = ready and true_conditions.issuperset(result.get("bindingConditions", ()))
    return ready


async def release(
    kube: Kubernetes, claim_api: APIResource, pod: Json, held_by_another: Callable[[], Awaitable[bool]]
) -> bool:
    """Removes a pending pod from its claims, and deallocates those left unused. Returns True if none stays allocated.

    This is safe without a lease, because of the order of its reads. Another scheduler replica that binds the pod first
    reserves it in Moorage, then changes its claims, then binds it. This reads the claim, then asks `held_by_another`
    whether Moorage has such a reservation, then reads the pod. So either it sees the other replica and stops, or its
    write fails because the claim has changed.
    """

    async def attempt(entry: str, path: str) -> bool:
        claim = await kube.find(path)
        if claim is None:
            return True
        status, finalizers = claim.get("status", {}), claim["metadata"].get("finalizers", ())
        if "allocation" not in status and FINALIZER not in finalizers and entry != EXTENDED_ENTRY:
            return True
        if await held_by_another() or "nodeName" in (await _current_pod(kube, pod)).get("spec", {}):
            return False
        consumers = status.get("reservedFor", [])
        others = [each for each in consumers if each["uid"] != pod["metadata"]["uid"]]
        if others != consumers:
            change: Json = {"reservedFor": [{"uid": pod["metadata"]["uid"], "$patch": "delete"}]}
            # Deallocate only if the finalizer is there. Without it, the allocation was not made by a scheduler.
            if not others and FINALIZER in finalizers:
                change = {"reservedFor": None, "allocation": None, "devices": None}
            claim = await kube.send("PATCH", f"{path}/status", conditional_patch(claim, status=change))
        if "allocation" in claim.get("status", {}):
            return False
        if FINALIZER in finalizers:
            claim = await kube.send(
                "PATCH", path, conditional_patch(claim, {"$deleteFromPrimitiveList/finalizers": [FINALIZER]})
            )
        if entry == EXTENDED_ENTRY:
            await kube.send(
                "DELETE", path, {"preconditions": {"resourceVersion": claim["metadata"]["resourceVersion"]}}
            )
        return True

    namespace, names = pod["metadata"]["namespace"], claim_names(await _current_pod(kube, pod) or pod)
    paths = {entry: claim_api.path(namespace, name) for entry, name in names.items() if name}
    freed = [await retry_on_conflict(partial(attempt, entry, path)) for entry, path in paths.items()]
    return all(freed)


async def _current_pod(kube: Kubernetes, pod: Json) -> Json:
    """Reads the pod again. Returns {} if it was deleted, even if a new pod has its name."""
    found = await kube.find(pod_path(pod))
    return found if found and found["metadata"]["uid"] == pod["metadata"]["uid"] else {}


def _consumer(claim: Json, pod: Json) -> Json:
    """The entry for the claim's status.reservedFor. A claim that a PodGroup owns is reserved for the whole group."""
    for owner in claim["metadata"].get("ownerReferences", ()):
        if owner.get("controller") and owner["kind"] == "PodGroup":
            return {
                "apiGroup": "scheduling.k8s.io",
                "resource": "podgroups",
                "name": owner["name"],
                "uid": owner["uid"],
            }
    return {"resource": "pods", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]}


def _results(allocation: Json) -> list[Json]:
    return list(allocation.get("devices", {}).get("results", ()))


def devices_of(allocation: Json) -> list[tuple[str, ...]]:
    """The request, driver, pool and name of each device, in an order that lets two allocations be compared."""
    return sorted((each["request"], each["driver"], each["pool"], each["device"]) for each in _results(allocation))


def _device_id(device: Json) -> tuple[str | None, ...]:
    return device["driver"], device["pool"], device["device"], device.get("shareID")
