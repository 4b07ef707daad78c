"""What a pod costs in quota: its requests, and the devices that its claims were allocated.

Amounts are in billionths of a unit. A hold is the room that Reserve keeps for a pod until it is bound.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import lru_cache

from moorage_server.model.claims import Allocation, ClaimSpec, DeviceClass, DeviceResult
from moorage_server.model.pods import Amounts, Pod
from moorage_server.model.quantity import NANO
from moorage_server.model.resources import PODS, without
from moorage_server.model.slices import Device
from moorage_server.plugins.base import Assignment, Context
from moorage_server.plugins.dra.extended_resources import IMPLICIT_PREFIX, backing_classes
from moorage_server.plugins.dra.index.claims import EXTENDED_ENTRY, ClaimIndex
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.pod_claims import resolve_claims
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import HeldClaim

Charge = tuple[tuple[str, str, int], ...]
"""Each part is the key of the ResourceClaim that it is for, or "", a resource and an amount."""


@lru_cache(maxsize=1024)
def charge_of_requests(requests: Amounts) -> Charge:
    amounts = ((PODS, 1), *requests)
    return tuple([("", name, amount * (NANO // 1000 if name == "cpu" else NANO)) for name, amount in amounts])


def charge_of_assignment(pod: Pod, assignment: Assignment, state: ClusterState) -> Charge:
    charge = charge_of_requests(without(pod.requests, assignment.by_claim))
    if not assignment.claims:
        return charge
    # The first part of a charge of requests is the pod itself, which is counted already.
    charge += charge_of_requests(assignment.device_requests)[1:]
    return charge + charge_of_held_claims(assignment.claims, state)


def charge_of_held_claims(claims: Iterable[HeldClaim], state: ClusterState) -> Charge:
    """An allocation that the cluster reports takes the place of the hold's."""
    observed, charge = state.index(ClaimIndex).observed, Charge()
    for held in {held.key: held for held in claims}.values():
        if claim := observed.get(held.key) or held.copy:
            allocation = claim.allocation if claim.allocation and claim is not held.copy else held.allocation
            charge += charge_of_claim(held.key, claim.spec, allocation, state)
    return charge


def charge_of_claim(key: str, spec: ClaimSpec, allocation: Allocation, state: ClusterState) -> Charge:
    classes = {each.name: each.device_class for request in spec.requests for each in request.alternatives}
    devices, amounts = state.index(DeviceIndex), Counter[str]()
    for result in allocation.results:
        if not result.admin and result.request in classes:
            amounts[_resource_of(classes[result.request], state)] += int(NANO * _part_of_device(result, devices))
    return tuple([(key, resource, amount) for resource, amount in sorted(amounts.items()) if amount])


def least_charge(pod: Pod, context: Context, whole_devices: bool) -> Charge:
    """A lower bound on a pending pod's charge. A resource that only some allocations would use has the amount zero.

    `whole_devices` says that the cluster has no partitions or shared devices. Raises as `resolve_claims` does.
    """
    state, per_device = context.state, NANO if whole_devices else 1
    backing = backing_classes(pod, state) if pod.extended else {}
    charge = charge_of_requests(without(pod.requests, frozenset(backing)))
    made = state.index(ClaimIndex).generated_for(Pod.kind, pod.meta, EXTENDED_ENTRY) if backing else None
    if made is not None and made.allocation is not None:
        # The queue may be charged for this claim already, as by the webhook's hold on its devices.
        charge += charge_of_claim(made.meta.key, made.spec, made.allocation, state)
    elif backing:
        backed = ((backing[name], count) for name, count in pod.requests if name in backing)
        charge += tuple([("", _resource_of(device_class, state), count * per_device) for device_class, count in backed])
    for claim in {each.key: each for each in resolve_claims(pod, context)}.values() if pod.claims else ():
        if claim.allocation is not None:
            charge += charge_of_claim(claim.key, claim.claim.spec, claim.allocation, state)
            continue
        amounts: dict[str, int] = {}
        for request in claim.claim.spec.requests:
            options = [(_resource_of(each.device_class, state), each.count or 1) for each in request.alternatives]
            if not request.alternatives[0].admin:
                is_certain = len({resource for resource, _ in options}) == 1
                least = min(count for _, count in options) * per_device if is_certain else 0
                amounts |= {resource: amounts.get(resource, 0) + least for resource, _ in options}
        charge += tuple([(claim.key, resource, amount) for resource, amount in sorted(amounts.items())])
    return charge


def _resource_of(class_name: str, state: ClusterState) -> str:
    device_class = state.objects(DeviceClass).get(class_name)
    return (device_class and device_class.extended_resource) or IMPLICIT_PREFIX + class_name


def _part_of_device(result: DeviceResult, devices: DeviceIndex) -> Fraction | int:
    """A device that is not published any more counts as a whole one."""
    if (device := devices.device(result)) is None:
        return 1
    part: Fraction | int = 1
    if device.consumes:
        totals = devices.counter_sets(result.driver, result.pool)
        part = sum(_part_of_counters(dict(used), dict(totals.get(name, ()))) for name, used in device.consumes)
    return part * _part_of_capacity(result, device) if result.consumed else part


def _part_of_counters(used: Mapping[str, int], totals: Mapping[str, int]) -> Fraction:
    """The largest part that a partition takes of any counter of a counter set, which stands for one whole device.

    Counters of one unit, such as a GPU's memory slices, only keep partitions from overlapping, so they count together.
    """
    slots = [name for name, total in totals.items() if total == NANO]
    parts = [Fraction(used.get(name, 0), total) for name, total in totals.items() if total not in (0, NANO)]
    if slots:
        parts.append(Fraction(sum(used.get(name, 0) for name in slots), NANO * len(slots)))
    return max(parts, default=Fraction(1))


def _part_of_capacity(result: DeviceResult, device: Device) -> Fraction:
    # A capacity's name may be written with or without the driver's domain.
    domain = f"{result.driver}/"
    totals = {name.removeprefix(domain): capacity.value.nanos for name, capacity in device.capacity}
    parts = (
        Fraction(amount, total) for name, amount in result.consumed if (total := totals.get(name.removeprefix(domain)))
    )
    return max(parts, default=Fraction(1))
