"""Looks up a pod's PersistentVolumeClaims, and sorts them into bound and unbound. It is the volume plugin's first step.

A claim comes from the cluster, from the request, or from the template of an ephemeral volume. A problem that rules out
every node, such as a missing claim, raises Unschedulable, and input that cannot be evaluated raises CannotEvaluate.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from moorage_server.manifests import read_object
from moorage_server.model.base import Value, object_key
from moorage_server.model.errors import InvalidInput
from moorage_server.model.pods import Pod, PodVolume
from moorage_server.model.reasons import CannotEvaluate, Cause, CauseCode, Unschedulable
from moorage_server.model.selectors import NodeSelector
from moorage_server.model.storage import PersistentVolume, PersistentVolumeClaim, StorageClass, VolumeClaimSpec
from moorage_server.plugins.base import Context
from moorage_server.plugins.volumes.in_tree import translation_error
from moorage_server.plugins.volumes.index import VolumeIndex
from moorage_server.plugins.volumes.matching import (
    BIND_COMPLETED,
    belongs_to_another,
    is_bound,
    is_owned_by,
    selected_node,
    why_unusable,
)
from moorage_server.plugins.volumes.shared_provisioning import expected_topology, is_multi_node
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import VolumeBinding


class BoundClaim(Value, frozen=True):
    claim: PersistentVolumeClaim
    volume: PersistentVolume
    ephemeral: bool


class UnboundClaim(Value, frozen=True):
    """An unbound claim whose StorageClass has volumeBindingMode WaitForFirstConsumer."""

    claim: PersistentVolumeClaim
    storage_class: StorageClass
    held_binding: VolumeBinding | None
    """The volume or node already chosen for the claim by the hold (the reserved place) of a pod that uses it."""
    selected_node: str | None
    """The node that its volume is being provisioned for."""
    volume: PersistentVolume | None
    """The only existing volume that it may bind, because a hold or the volume's claimRef says so."""
    shared: bool = False
    """Whether nodes other than `selected_node` may use the volume that a hold is going to provision for that node."""
    shared_topology: NodeSelector | None = None
    """If so, those nodes. None stands for all of them."""


@dataclass(slots=True)
class PodClaims:
    all: list[PersistentVolumeClaim] = field(default_factory=list)
    bound: list[BoundClaim] = field(default_factory=list)
    unbound: list[UnboundClaim] = field(default_factory=list)


def find_claims(pod: Pod, context: Context) -> PodClaims:
    index, found = context.state.index(VolumeIndex), PodClaims()
    for claim, ephemeral in _usable_claims(pod, context):
        found.all.append(claim)
        if is_bound(claim):
            found.bound.append(BoundClaim(claim, _bound_volume(claim, index), ephemeral))
        else:
            found.unbound.append(_unbound_claim(claim, context.state))
    return found


def _usable_claims(pod: Pod, context: Context) -> Iterator[tuple[PersistentVolumeClaim, bool]]:
    """Each of the pod's claims once, and whether it belongs to an ephemeral volume."""
    seen = set()
    # Ephemeral volumes go first, because another volume of the pod may name the claim that one of them makes.
    for volume in sorted(pod.volumes, key=lambda volume: volume.template is None):
        if problem := translation_error(volume.source, volume.disk):
            raise CannotEvaluate(f"spec.volumes[{volume.name}].{problem}")
        if volume.claim and volume.claim not in seen:
            seen.add(volume.claim)
            yield _usable_claim(pod, volume, context), volume.template is not None


def _usable_claim(pod: Pod, volume: PodVolume, context: Context) -> PersistentVolumeClaim:
    key = object_key(pod.meta.namespace, volume.claim)
    claim = context.state.index(VolumeIndex).claim(key)
    if isinstance(supplied := context.supplied.get((PersistentVolumeClaim.kind, key)), PersistentVolumeClaim):
        claim = claim or supplied
        if differing := _differing_field(supplied.spec, claim.spec):
            raise CannotEvaluate(
                f"PersistentVolumeClaim {key}: spec.{differing} differs from that of the cluster's claim; "
                "leave the claim out of the demand, or rename it"
            )
    if claim is None:
        if volume.template is None:
            raise _missing(PersistentVolumeClaim.kind, key, f"volume {volume.name}")
        return _ephemeral_claim(pod, volume)
    if problem := why_unusable(claim):
        raise _unavailable(claim, problem)
    if volume.template is not None and not is_owned_by(claim, pod):
        raise _unavailable(claim, f"was not created for this pod, so ephemeral volume {volume.name} cannot use it")
    return claim


def _differing_field(supplied: VolumeClaimSpec, stored: VolumeClaimSpec) -> str | None:
    """A field in which the request's claim differs from the cluster's claim of the same name, or None.

    Fields that Kubernetes fills in later may be left unset. The cluster's claim may be larger, since a StatefulSet's
    claims are expanded without a change to its template.
    """
    # An unset class matches any, because the default class is filled in later.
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
    # A claim that came with a request could name any volume, so it is checked against the volume's other claims.
    if key not in index.claims and (belongs_to_another(volume, claim) or index.other_claims_on(name, key)):
        raise _unavailable(claim, f"names volume {name}, which another claim has")
    if problem := translation_error(volume.source, volume.disk):
        raise CannotEvaluate(f"PersistentVolume {name}: spec.{problem}")
    return volume


def _unbound_claim(claim: PersistentVolumeClaim, state: ClusterState) -> UnboundClaim:
    index = state.index(VolumeIndex)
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
        node_name = None if held.volume else held.node
        volume = index.volumes.get(held.volume)
        if node_name and is_multi_node(claim) and (first := state.nodes.find(node_name)):
            topology = expected_topology(storage_class, first.existing, state)
            return UnboundClaim(claim, storage_class, held, node_name, None, shared=True, shared_topology=topology)
    else:
        node_name = selected_node(claim)
        volume = index.prebound_volume(claim) if node_name is None else None
    return UnboundClaim(claim, storage_class, held_binding=held, selected_node=node_name, volume=volume)


def _missing(kind: str, name: str, referrer: str) -> Unschedulable:
    return Unschedulable(
        Cause(CauseCode.MISSING_OBJECT, name, f"{kind} {name}, which {referrer} needs, does not exist")
    )


def _unavailable(claim: PersistentVolumeClaim, problem: str) -> Unschedulable:
    key = claim.meta.key
    return Unschedulable(Cause(CauseCode.VOLUME_UNAVAILABLE, key, f"PersistentVolumeClaim {key} {problem}"))
