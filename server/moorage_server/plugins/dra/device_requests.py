"""Works out what the nodeAllocatableResources of a pod's devices add to its requests, as kube-scheduler 1.38 does.

A device may take CPU, memory, ephemeral storage or huge pages from its node. A `mapping` says that the device is itself
such a resource. An `overhead` is what using the device costs, for the pod and for each container that refers to it.
Amounts here are in thousandths, unless they are of type Amounts.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import msgspec

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.resources import (
    ContainerRequests,
    amounts,
    container_resources,
    in_units,
    peak_requests,
    pod_level_requests,
)
from moorage_server.model.base import Json, Value
from moorage_server.model.claims import DeviceResult
from moorage_server.model.pods import Amounts, Pod
from moorage_server.model.quantity import NANO, Quantity, format_amount
from moorage_server.model.reasons import CannotEvaluate
from moorage_server.model.slices import Device, NodeResourceUse
from moorage_server.plugins.dra.extended_resources import request_mappings
from moorage_server.plugins.dra.index.claims import EXTENDED_ENTRY


class DeviceUse(Value, frozen=True):
    """A pod's use of one device that has nodeAllocatableResources."""

    entries: frozenset[str]
    """The names that the device's claim has in the pod's spec.resourceClaims."""
    result: DeviceResult
    device: Device


class DeviceRequests(Value, frozen=True):
    added: Amounts
    """What the pod takes from its node besides its own requests. Pod-level requests already cover their resources."""
    status: bytes
    """The pod's status.extraNodeAllocatableResources, as JSON."""
    uncovered: str = ""
    """A field of spec.resources that is too small for the containers and devices together, if there is one."""


def device_requests(pod: Pod, uses: Sequence[DeviceUse], by_claim: frozenset[str]) -> DeviceRequests:
    """`by_claim` has the extended resources that a generated claim provides. Raises CannotEvaluate."""
    root = Fields(pod.document())
    root.ignored_errors = []
    spec = root.child("spec")
    init = spec.children("initContainers")
    fields = {each.text("name"): each for each in (*init, *spec.children("containers"))}
    containers = [
        ContainerRequests(
            name,
            container_resources(each.child("resources"))[0],
            init=each in init,
            sidecar=each.text("restartPolicy") == "Always",
        )
        for name, each in fields.items()
    ]
    total: Counter[str] = Counter()
    requests: defaultdict[str, Counter[str]] = defaultdict(Counter)
    limits: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for use in uses:
        users = _containers_using(pod, spec.values, use, by_claim)
        for resource, taken in use.device.node_resources:
            once, for_each = _taken_once(use, resource, taken), Quantity(taken.per_container).millis
            total[resource] += once
            for name in users:
                requests[name][resource] += for_each
                limits[name][resource] += once + for_each
    total.update(
        peak_requests(
            ContainerRequests(each.name, tuple(requests[each.name].items()), each.init, each.sidecar)
            for each in containers
        )
    )
    entries = [_status_entry("", total, total)]
    entries += [_status_entry(name, +requests[name], limits[name]) for name in fields if limits[name]]
    status = msgspec.json.encode(entries)
    if not spec.has("resources"):
        return DeviceRequests(amounts(total.items()), status)
    pod_level = dict(pod_level_requests(spec.child("resources"), containers, compare=False))
    own = peak_requests(containers)
    uncovered = [
        f"requests.{name}" for name in total if own.get(name, 0) + total[name] > pod_level.get(name, float("inf"))
    ]
    pod_limits = spec.child("resources").child("limits")
    for container in spec.children("containers"):
        own_limits = container.child("resources").child("limits")
        uncovered += [
            f"limits.{name}"
            for name, added in limits[container.text("name")].items()
            if own_limits.has(name)
            and pod_limits.has(name)
            and own_limits.quantity(name).millis + added > pod_limits.quantity(name).millis
        ]
    added = amounts((name, amount) for name, amount in total.items() if name not in pod_level)
    return DeviceRequests(added, status, f"spec.resources.{min(uncovered)}" if uncovered else "")


def _status_entry(container: str, requests: Mapping[str, int], limits: Mapping[str, int]) -> Json:
    """The entry without a container is for the whole pod."""
    entry: Json = {"containerName": container} if container else {}
    for key, listed in (("requests", requests), ("limits", limits)):
        if listed:
            entry[key] = {name: format_amount(name, in_units(name, amount)) for name, amount in sorted(listed.items())}
    return entry


def _taken_once(use: DeviceUse, resource: str, taken: NodeResourceUse) -> int:
    """The mapping and the perPod overhead."""
    nanos, result = taken.per_device, use.result
    if taken.capacity_key:
        if not result.consumed:
            raise CannotEvaluate(
                f"device {result.driver}/{result.pool}/{result.device} has a capacityKey in "
                f"nodeAllocatableResources.{resource}, but its allocation has no consumedCapacity"
            )
        domain, consumed = f"{result.driver}/", dict(result.consumed)
        bare = taken.capacity_key.removeprefix(domain)
        nanos += -(-max(consumed.get(domain + bare, consumed.get(bare, 0)), 0) * taken.capacity_multiplier // NANO)
    return Quantity(nanos).millis


def _containers_using(pod: Pod, spec: Json, use: DeviceUse, by_claim: frozenset[str]) -> set[str]:
    if EXTENDED_ENTRY in use.entries:
        init_names = {container.get("name") for container in spec.get("initContainers") or ()}
        # Kubernetes lets an init container reuse other containers' devices, and `request_mappings` does not list that.
        if any(taken.per_container for _, taken in use.device.node_resources) and any(
            name in init_names and not by_claim.isdisjoint(dict(asked)) for name, asked in pod.extended
        ):
            raise CannotEvaluate(
                "Moorage cannot evaluate overhead.perContainer in the nodeAllocatableResources of a device "
                "that an init container asks for as an extended resource"
            )
        mappings = request_mappings(pod, by_claim)
        return {each["containerName"] for each in mappings if each["requestName"] == use.result.request}
    request = use.result.request.partition("/")[0]
    return {
        container.get("name")
        for container in (*(spec.get("initContainers") or ()), *spec["containers"])
        for claim in (container.get("resources") or {}).get("claims") or ()
        if claim.get("name") in use.entries and claim.get("request") in (None, "", request)
    }
