"""Writes a decision's devices to a pod's ResourceClaims, and takes them back."""

from __future__ import annotations

import json
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from moorage.v1.decision_pb2 import ClaimAllocation
from moorage_kube.api.client import Json, Kubernetes
from moorage_kube.api.kinds import PODS, Resource, key_of
from moorage_kube.scheduler.writer import GiveUp, Writer, changing, retrying

FINALIZER = "resource.kubernetes.io/delete-protection"
RESERVATION_ANNOTATION = "moorage/reservation"


def pod_path(pod: Json) -> str:
    return PODS.path(pod["metadata"]["namespace"], pod["metadata"]["name"])


def claim_names(pod: Json) -> dict[str, str | None]:
    """By the pod's name for each claim, which is empty for extended resources. A claim not made yet is missing."""
    status = pod.get("status", {})
    entries = pod["spec"].get("resourceClaims", ())
    names = {each["name"]: each["resourceClaimName"] for each in entries if "resourceClaimName" in each}
    names |= {each["name"]: each.get("resourceClaimName") for each in status.get("resourceClaimStatuses", ())}
    if extended := status.get("extendedResourceClaimStatus"):
        names[""] = extended["resourceClaimName"]
    return names


def made_name(writer: Writer, pod: Json, entry: str) -> str:
    """Kubernetes' controller makes claims from templates, under names of its own."""
    return claim_names(pod).get(entry) or writer.wait_for(
        f"claim {entry} to be made", lambda: claim_names(writer.kube.get(pod_path(pod))).get(entry)
    )


def allocate(writer: Writer, path: str, pod: Json, decided: ClaimAllocation) -> Json:
    """Allocates the claim, unless it has these devices already, and reserves it for the pod. Returns the claim."""
    allocation = json.loads(decided.allocation_json)
    if any(result.get("bindingConditions") for result in _results(allocation)):
        allocation["allocationTimestamp"] = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"

    def attempt() -> Json:
        claim = writer.kube.get(path)
        consumer, status = _consumer(claim, pod), claim.get("status", {})
        if "deletionTimestamp" in claim["metadata"]:
            raise GiveUp(f"claim {key_of(claim)} is being deleted")
        if "allocation" in status and _devices(status["allocation"]) != _devices(allocation):
            raise GiveUp(f"claim {key_of(claim)} has been allocated other devices")
        if "allocation" not in status and decided.already_allocated:
            raise GiveUp(f"claim {key_of(claim)} has been deallocated")
        # Always a change, so that a `release` which read the claim before this lease began cannot go through.
        metadata: Json = {"annotations": {RESERVATION_ANNOTATION: writer.lease.reservation_id}}
        change: Json = {"reservedFor": [consumer]}
        if "allocation" not in status:
            metadata["finalizers"], change["allocation"] = [FINALIZER], allocation
        claim = writer.write("PATCH", path, changing(claim, metadata))
        return writer.write("PATCH", f"{path}/status", changing(claim, status=change))

    return retrying(attempt)


def devices_ready(claim: Json) -> bool:
    """Whether the drivers have met every binding condition. Raises GiveUp if one reports a failure."""
    status, ready = claim.get("status", {}), True
    if "allocation" not in status:
        raise GiveUp(f"claim {key_of(claim)} has been deallocated")
    for result in _results(status["allocation"]):
        reports = [each for each in status.get("devices", ()) if _share(each) == _share(result)]
        true = {each["type"] for report in reports for each in report.get("conditions", ()) if each["status"] == "True"}
        if failed := true.intersection(result.get("bindingFailureConditions", ())):
            raise GiveUp(f"device {result['device']} of claim {key_of(claim)} reports {min(failed)}")
        ready = ready and true.issuperset(result.get("bindingConditions", ()))
    return ready


def release(kube: Kubernetes, claims: Resource, pod: Json, held_by_another: Callable[[], bool]) -> bool:
    """Takes a pending pod off its claims, and deallocates those that nobody else uses. True if none stays allocated.

    This needs no lease. Whoever means to bind the pod first holds it, and then changes its claims. So the claim is read
    before the holds are, and those before the pod, and the write fails if the claim has changed since.
    """

    def attempt(entry: str, path: str) -> bool:
        claim = kube.find(path)
        if claim is None:
            return True
        if held_by_another() or "nodeName" in _same_pod(kube, pod).get("spec", {}):
            return False
        status, finalizers = claim.get("status", {}), claim["metadata"].get("finalizers", ())
        consumers = status.get("reservedFor", [])
        others = [each for each in consumers if each["uid"] != pod["metadata"]["uid"]]
        if others != consumers:
            # Without the finalizer, the allocation was not a scheduler's.
            change: Json = {"reservedFor": [{"uid": pod["metadata"]["uid"], "$patch": "delete"}]}
            if not others and FINALIZER in finalizers:
                change = {"reservedFor": None, "allocation": None, "devices": None}
            claim = kube.send("PATCH", f"{path}/status", changing(claim, status=change))
        if "allocation" in claim.get("status", {}):
            return False
        if FINALIZER in finalizers:
            claim = kube.send("PATCH", path, changing(claim, {"$deleteFromPrimitiveList/finalizers": [FINALIZER]}))
        if not entry:
            kube.send("DELETE", path, {"preconditions": {"resourceVersion": claim["metadata"]["resourceVersion"]}})
        return True

    namespace, names = pod["metadata"]["namespace"], claim_names(_same_pod(kube, pod) or pod)
    paths = {entry: claims.path(namespace, name) for entry, name in names.items() if name}
    freed = [retrying(partial(attempt, entry, path)) for entry, path in paths.items()]
    return all(freed)


def _same_pod(kube: Kubernetes, pod: Json) -> Json:
    """The pod as it is now. Empty if it is gone."""
    found = kube.find(pod_path(pod))
    return found if found and found["metadata"]["uid"] == pod["metadata"]["uid"] else {}


def _consumer(claim: Json, pod: Json) -> Json:
    """A claim that was made for a PodGroup is reserved for the group, however many pods that has."""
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


def _devices(allocation: Json) -> list[tuple[str, ...]]:
    return sorted((each["request"], each["driver"], each["pool"], each["device"]) for each in _results(allocation))


def _share(device: Json) -> tuple[str | None, ...]:
    return device["driver"], device["pool"], device["device"], device.get("shareID")
