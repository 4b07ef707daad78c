"""Lists what a pod depends on, so that it can be refused if one of those objects cannot be read.

A record key names an object by kind, namespace and name, such as `ResourceClaim/default/gpu`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TypeVar

from moorage_server.model.base import KubeObject, object_key
from moorage_server.model.claims import ClaimSpec, DeviceClass, DeviceResult, ResourceClaim, ResourceClaimTemplate
from moorage_server.model.pods import Pod
from moorage_server.model.policies import Namespace, PodGroup, PriorityClass, RuntimeClass
from moorage_server.model.storage import CSIDriver, PersistentVolume, PersistentVolumeClaim, StorageClass
from moorage_server.plugins.base import Context
from moorage_server.state.keys import extended_resource_key, observed_key

K = TypeVar("K", bound=KubeObject)

ANY_DRIVER = ""
_IMPLICIT_RESOURCE_PREFIX = "deviceclass.resource.kubernetes.io/"
# A selector that compares the driver, alone or before `&&`. Without `||` and `?`, no other driver can match it.
_DRIVER_SELECTOR = re.compile(r"""\s*device\.driver\s*==\s*(["'])([-.\w]+)\1\s*(?:&&[^|?]*)?""")


def referenced_keys(pod: Pod, context: Context) -> Iterator[str]:
    """The record keys of the objects that placing the pod reads, whether or not they exist."""
    namespace = pod.meta.namespace
    yield observed_key(Namespace.kind, namespace)
    if pod.group:
        yield observed_key(PodGroup.kind, object_key(namespace, pod.group))
    # The API server has already applied the classes of a pod that it created.
    if not pod.meta.created:
        yield observed_key(PriorityClass.kind, pod.priority_class)
        yield observed_key(RuntimeClass.kind, pod.runtime_class)
    for entry in pod.claims:
        if name := entry.claim or entry.generated:
            yield observed_key(ResourceClaim.kind, object_key(namespace, name))
        elif entry.generated is None:
            yield observed_key(ResourceClaimTemplate.kind, object_key(namespace, entry.template))
    yield from _generated_claim_keys(pod, context)
    yield from (observed_key(DeviceClass.kind, name) for name in _device_classes(pod, context) if name)
    yield from map(extended_resource_key, _extended_resources(pod))
    yield from _volume_keys(pod, context)


def device_drivers(pod: Pod, context: Context) -> set[str]:
    """The drivers from which the pod may be allocated new devices. It has ANY_DRIVER if that cannot be narrowed."""
    drivers = set()
    for name in _device_classes(pod, context):
        device_class = _find(DeviceClass, name, context)
        matches = filter(None, map(_DRIVER_SELECTOR.fullmatch, device_class.selectors if device_class else ()))
        drivers.add(next((match[2] for match in matches), ANY_DRIVER))
    return drivers


def allocated_devices(pod: Pod, context: Context) -> Iterator[DeviceResult]:
    """The devices that the pod's claims are allocated already."""
    for name in filter(None, (*(entry.claim or entry.generated for entry in pod.claims), pod.extended_claim)):
        claim = _find(ResourceClaim, object_key(pod.meta.namespace, name), context)
        if claim and claim.allocation:
            yield from claim.allocation.results


def volume_claim_keys(pod: Pod) -> set[str]:
    """The record keys of the pod's PersistentVolumeClaims."""
    names = (volume.claim for volume in pod.volumes if volume.claim)
    return {observed_key(PersistentVolumeClaim.kind, object_key(pod.meta.namespace, name)) for name in names}


def _device_classes(pod: Pod, context: Context) -> Iterator[str]:
    """The classes of the pod's unallocated claims and extended resources. An unknown class has an empty name."""
    for spec in _unallocated_specs(pod, context):
        if spec is None:
            yield ""
        else:
            yield from (each.device_class for request in spec.requests for each in request.alternatives)
    for resource in _extended_resources(pod):
        if resource.startswith(_IMPLICIT_RESOURCE_PREFIX):
            yield resource.removeprefix(_IMPLICIT_RESOURCE_PREFIX)
        classes = (*context.state.objects(DeviceClass).values(), *context.supplied.values())
        yield from (c.meta.name for c in classes if isinstance(c, DeviceClass) and c.extended_resource == resource)


def _unallocated_specs(pod: Pod, context: Context) -> Iterator[ClaimSpec | None]:
    """None stands for a claim that is not found here, such as one that only an earlier reservation knows."""
    for entry in pod.claims:
        if entry.generated == "":
            continue
        name = entry.claim or entry.generated
        if name and (claim := _find(ResourceClaim, object_key(pod.meta.namespace, name), context)):
            # An allocation that came with the request is only the caller's choice of devices.
            if claim.allocation is None or claim.meta.key not in context.state.objects(ResourceClaim):
                yield claim.spec
        else:
            template = _find(ResourceClaimTemplate, object_key(pod.meta.namespace, entry.template), context)
            yield template.spec if template else None


def _generated_claim_keys(pod: Pod, context: Context) -> Iterator[str]:
    """The unreadable claims that were generated for the pod or its group, which its status may not name yet."""
    owners = {(Pod.kind, pod.meta.name), (PodGroup.kind, pod.group)}
    if pod.claims or pod.extended:
        for key in context.state.unreadable:
            claim = context.state.records.get(key)
            if not isinstance(claim, ResourceClaim) or claim.meta.namespace != pod.meta.namespace:
                continue
            if any((owner.kind, owner.name) in owners for owner in claim.meta.owners):
                yield key


def _extended_resources(pod: Pod) -> set[str]:
    return {name for _, requests in pod.extended for name, _ in requests}


def _volume_keys(pod: Pod, context: Context) -> Iterator[str]:
    for volume in pod.volumes:
        if not volume.claim:
            continue
        key = object_key(pod.meta.namespace, volume.claim)
        yield observed_key(PersistentVolumeClaim.kind, key)
        claim = _find(PersistentVolumeClaim, key, context)
        if (spec := claim.spec if claim else volume.template) is None:
            continue
        if spec.volume:
            yield observed_key(PersistentVolume.kind, spec.volume)
            if bound := _find(PersistentVolume, spec.volume, context):
                yield observed_key(CSIDriver.kind, bound.driver)
            continue
        yield from _prebound_volume_keys(key, context)
        if spec.storage_class is None:
            # Whichever class is the default, its driver is among these.
            yield observed_key(StorageClass.kind, "")
            classes = list(context.state.objects(StorageClass).values())
        else:
            yield observed_key(StorageClass.kind, spec.storage_class)
            classes = list(filter(None, [_find(StorageClass, spec.storage_class, context)]))
        yield from (observed_key(CSIDriver.kind, each.provisioner) for each in classes)


def _prebound_volume_keys(claim_key: str, context: Context) -> Iterator[str]:
    """The unreadable volumes whose claimRef names an unbound claim."""
    for key in context.state.unreadable:
        volume = context.state.records.get(key)
        reference = volume.claim if isinstance(volume, PersistentVolume) else None
        if reference and object_key(reference.namespace, reference.name) == claim_key:
            yield key


def _find(kind: type[K], key: str, context: Context) -> K | None:
    found = context.state.objects(kind).get(key) or context.supplied.get((kind.kind, key))
    return found if isinstance(found, kind) else None
