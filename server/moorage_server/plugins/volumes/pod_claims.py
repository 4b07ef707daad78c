"""Finds a pod's volume claims, and refuses the pod for whatever is wrong with them on every node."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from moorage_server.manifests import read_object
from moorage_server.model.base import Value, object_key
from moorage_server.model.errors import InvalidInput
from moorage_server.model.pods import Pod, PodVolume
from moorage_server.model.reasons import CannotEvaluate, Cause, Code, Unschedulable
from moorage_server.model.storage import PersistentVolume, PersistentVolumeClaim, StorageClass, VolumeClaimSpec
from moorage_server.plugins.base import Context
from moorage_server.plugins.volumes.in_tree import untranslatable
from moorage_server.plugins.volumes.index import VolumeIndex
from moorage_server.plugins.volumes.matching import (
    BIND_COMPLETED,
    ailment,
    belongs_to_another,
    is_bound,
    is_owned_by,
    selected_node,
)
from moorage_server.state.records import VolumeBinding


class Bound(Value, frozen=True):
    claim: PersistentVolumeClaim
    volume: PersistentVolume
    ephemeral: bool


class Waiting(Value, frozen=True):
    """An unbound claim whose class waits for the first consumer."""

    claim: PersistentVolumeClaim
    storage_class: StorageClass
    held: VolumeBinding | None
    pinned: str | None
    """The node that it is being provisioned for."""
    volume: PersistentVolume | None
    """The only existing volume that it may have, because a hold or the volume's claimRef says so."""


@dataclass(slots=True)
class PodClaims:
    every: list[PersistentVolumeClaim] = field(default_factory=list)
    bound: list[Bound] = field(default_factory=list)
    waiting: list[Waiting] = field(default_factory=list)


def find_claims(pod: Pod, context: Context) -> PodClaims:
    index, found = context.state.index(VolumeIndex), PodClaims()
    for claim, ephemeral in _claims(pod, context):
        found.every.append(claim)
        if is_bound(claim):
            found.bound.append(Bound(claim, _bound_volume(claim, index), ephemeral))
        else:
            found.waiting.append(_waiting(claim, index))
    return found


def _claims(pod: Pod, context: Context) -> Iterator[tuple[PersistentVolumeClaim, bool]]:
    seen = set()
    # Ephemeral volumes go first, because another volume of the pod may name the claim that one of them makes.
    for volume in sorted(pod.volumes, key=lambda volume: volume.template is None):
        if problem := untranslatable(volume.source, volume.disk):
            raise CannotEvaluate(f"spec.volumes[{volume.name}].{problem}")
        if volume.claim and volume.claim not in seen:
            seen.add(volume.claim)
            yield _usable_claim(pod, volume, context), volume.template is not None


def _usable_claim(pod: Pod, volume: PodVolume, context: Context) -> PersistentVolumeClaim:
    key = object_key(pod.meta.namespace, volume.claim)
    claim = context.state.index(VolumeIndex).claim(key)
    if isinstance(supplied := context.supplied.get((PersistentVolumeClaim.kind, key)), PersistentVolumeClaim):
        claim = claim or supplied
        if differing := _difference(supplied.spec, claim.spec):
            raise CannotEvaluate(
                f"PersistentVolumeClaim {key}: spec.{differing} differs from that of the cluster's claim; "
                "leave the claim out of the demand, or rename it"
            )
    if claim is None:
        if volume.template is None:
            raise _missing(PersistentVolumeClaim.kind, key, f"volume {volume.name}")
        return _ephemeral_claim(pod, volume)
    if trouble := ailment(claim):
        raise _unavailable(claim, trouble)
    if volume.template is not None and not is_owned_by(claim, pod):
        raise _unavailable(claim, f"was not created for this pod, so ephemeral volume {volume.name} cannot use it")
    return claim


def _difference(supplied: VolumeClaimSpec, stored: VolumeClaimSpec) -> str | None:
    """A field that differs. Those that Kubernetes fills in later count only where both sides set them.

    A stored claim may be larger, since a StatefulSet's claims are expanded without a change to its template.
    """
    classes = {supplied.storage_class, stored.storage_class} - {None}
    differs = {
        "accessModes": supplied.access_modes != stored.access_modes,
        "resources.requests.storage": supplied.size > stored.size,
        "selector": supplied.selector != stored.selector,
        "storageClassName": len(classes) > 1,
        "volumeAttributesClassName": supplied.attributes_class != stored.attributes_class,
        "volumeMode": supplied.mode != stored.mode,
        "volumeName": supplied.volume not in ("", stored.volume),
    }
    return next((name for name, different in differs.items() if different), None)


def _ephemeral_claim(pod: Pod, volume: PodVolume) -> PersistentVolumeClaim:
    """The claim that the controller will create once the pod exists."""
    entry = next(entry for entry in pod.document()["spec"]["volumes"] if entry.get("name") == volume.name)
    template = entry["ephemeral"]["volumeClaimTemplate"]
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.meta.name, "uid": pod.meta.uid, "controller": True}
    metadata = {
        key: value for key, value in (template.get("metadata") or {}).items() if key in ("labels", "annotations")
    }
    metadata |= {"name": volume.claim, "namespace": pod.meta.namespace, "ownerReferences": [owner]}
    manifest = {"apiVersion": "v1", "kind": PersistentVolumeClaim.kind, "metadata": metadata, "spec": template["spec"]}
    try:
        claim = read_object(manifest)
    except InvalidInput as error:
        raise CannotEvaluate(f"spec.volumes[{volume.name}].ephemeral makes an invalid claim: {error}") from error
    assert isinstance(claim, PersistentVolumeClaim)
    return claim


def _bound_volume(claim: PersistentVolumeClaim, index: VolumeIndex) -> PersistentVolume:
    key, name = claim.meta.key, claim.spec.volume
    if (volume := index.volumes.get(name)) is None:
        raise _missing(PersistentVolume.kind, name, f"PersistentVolumeClaim {key}")
    # Only an observed claim is believed when it says that a volume is its own.
    if key not in index.claims and (belongs_to_another(volume, claim) or index.other_takers(name, key)):
        raise _unavailable(claim, f"names volume {name}, which another claim has")
    if problem := untranslatable(volume.source, volume.disk):
        raise CannotEvaluate(f"PersistentVolume {name}: spec.{problem}")
    return volume


def _waiting(claim: PersistentVolumeClaim, index: VolumeIndex) -> Waiting:
    if claim.spec.volume:
        raise _unavailable(
            claim, f"names volume {claim.spec.volume} but is not bound yet: it lacks the annotation {BIND_COMPLETED}"
        )
    if not (name := index.class_name(claim)):
        raise _unavailable(claim, "is unbound and has no storage class, so it must be bound first")
    if (storage_class := index.classes.get(name)) is None:
        raise _missing(StorageClass.kind, name, f"PersistentVolumeClaim {claim.meta.key}")
    if not storage_class.waits_for_consumer:
        raise _unavailable(claim, f"is unbound and its class {name} binds immediately, so it must be bound first")
    if (held := index.held_binding(claim)) is not None:
        return Waiting(claim, storage_class, held, None if held.volume else held.node, index.volumes.get(held.volume))
    pinned = selected_node(claim)
    return Waiting(claim, storage_class, None, pinned, index.reserved_volume(claim) if pinned is None else None)


def _missing(kind: str, name: str, referrer: str) -> Unschedulable:
    return Unschedulable(Cause(Code.MISSING_OBJECT, name, f"{kind} {name}, which {referrer} needs, does not exist"))


def _unavailable(claim: PersistentVolumeClaim, trouble: str) -> Unschedulable:
    key = claim.meta.key
    return Unschedulable(Cause(Code.VOLUME_UNAVAILABLE, key, f"PersistentVolumeClaim {key} {trouble}"))
