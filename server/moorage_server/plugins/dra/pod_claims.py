"""Resolves the entries of a pod's spec.resourceClaims to ResourceClaims, and checks that the pod may use them.

An entry names either a claim or a template. The claim may be observed (reported by the cluster), part of a hold
(Moorage's record of a pod that it has reserved on a node), or supplied with the request. If Kubernetes has not
generated a template's claim yet, it is generated here. This is the first step of the DynamicResources plugin.
"""

from __future__ import annotations

from collections.abc import Iterable
from hashlib import blake2b

from moorage_server.manifests import claim_from_template
from moorage_server.model.base import Value, object_key
from moorage_server.model.claims import Allocation, DeviceClass, ResourceClaim, ResourceClaimTemplate
from moorage_server.model.features import Feature
from moorage_server.model.pods import Pod, PodClaim
from moorage_server.model.policies import Namespace, PodGroup
from moorage_server.model.reasons import CannotEvaluate, Cause, CauseCode, Unschedulable, missing_object
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra import consumers
from moorage_server.plugins.dra.conflict_keys import claim_conflict_key
from moorage_server.plugins.dra.extended_resources import extended_claim
from moorage_server.plugins.dra.index.claims import EXTENDED_ENTRY, ClaimIndex
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import HeldClaim

ADMIN_LABEL = "resource.kubernetes.io/admin-access"
_MAX_NAME_PREFIX = 57


class ResolvedClaim(Value, frozen=True):
    """A claim that a pod needs."""

    entry: str
    """The name of its entry in the pod's spec.resourceClaims."""
    key: str
    """The claim's namespace/name."""
    claim: ResourceClaim
    observed: bool
    """Whether the claim exists in the cluster."""
    allocation: Allocation | None
    """The allocation that it already has, in the cluster or through a hold."""
    generated: bool = False
    """Whether it stands in for a claim that Kubernetes has yet to generate, or that has not been observed yet."""

    def to_held_claim(self, allocation: Allocation) -> HeldClaim:
        """What a hold records about the claim. The hold keeps the devices unless the cluster has allocated them."""
        return HeldClaim(
            entry=self.entry,
            key=self.key,
            allocation=allocation,
            reserves_devices=not self.observed or self.claim.allocation is None,
            copy=None if self.observed else self.claim,
            generated=self.generated,
        )


def generated_name(owner: str, uid: str, entry: str) -> str:
    """A name like the one that Kubernetes would generate, with a hash in place of its random suffix."""
    prefix = f"{owner}-{entry or 'extended-resources'}"[:_MAX_NAME_PREFIX].rstrip("-.")
    return f"{prefix}-{blake2b(f'{owner}/{uid}/{entry}'.encode(), digest_size=5).hexdigest()}"


def observed_claims(state: ClusterState, pod: Pod) -> list[ResourceClaim]:
    """The cluster's ResourceClaims that a pod refers to."""
    claims, namespace = state.index(ClaimIndex), pod.meta.namespace
    found = [claims.observed.get(object_key(namespace, pod.extended_claim))]
    for entry in pod.claims:
        name = entry.claim or entry.generated
        named = claims.observed.get(object_key(namespace, name)) if name else None
        found.append(named or claims.generated_for(Pod.kind, pod.meta, entry.name))
    return list({claim.meta.key: claim for claim in found if claim is not None}.values())


def resolve_claims(pod: Pod, context: Context) -> list[ResolvedClaim]:
    """The pod's claims, in order. Raises Unschedulable if one is missing or cannot be used, and CannotEvaluate."""
    resolved = []
    for entry in pod.claims:
        if entry.claim:
            resolved.append(_resolve_named(pod, entry.name, entry.claim, context))
        elif entry.generated != "":  # An empty name in the pod's status means that no claim is needed.
            resolved.append(_resolve_template(pod, entry, context))
    return resolved


def resolve_extended_claim(pod: Pod, classes: dict[str, str], context: Context) -> ResolvedClaim:
    """The claim for the pod's extended resources. `classes` maps each resource to the DeviceClass that provides it."""
    claim_index = context.state.index(ClaimIndex)
    observed = claim_index.generated_for(Pod.kind, pod.meta, EXTENDED_ENTRY)
    name = observed.meta.name if observed else generated_name(pod.meta.name, pod.meta.uid, EXTENDED_ENTRY)
    key = object_key(pod.meta.namespace, name)
    by_name = context.state.objects(DeviceClass)
    claim = claim_index.find(key) or extended_claim(pod, name, {each: by_name[classes[each]] for each in classes})
    return _resolve(pod, EXTENDED_ENTRY, key, claim, context, generated=observed is None)


def surplus_consumers(uses: Iterable[tuple[Pod, ResolvedClaim]], context: Context) -> int:
    """A lower bound on how many of these pods must be left out so that no claim has too many consumers."""
    reserved: dict[str, set[tuple[str, str]]] = {}
    new: dict[str, set[str]] = {}
    for pod, resolved in uses:
        if resolved.key not in reserved:
            reserved[resolved.key] = _consumers(resolved.key, resolved.claim, context)
        if _is_new_consumer(pod, resolved.claim, reserved[resolved.key]):
            new.setdefault(resolved.key, set()).add(pod.meta.key)
    room = {key: max(consumers.MAX_CONSUMERS - len(reserved[key]), 0) for key in new}
    return max([0, *(len(pods) - room[key] for key, pods in new.items())])


def is_full_for(pod: Pod, key: str, context: Context) -> bool:
    """Whether adding the pod would take the claim over Kubernetes' limit on consumers."""
    claim = context.state.index(ClaimIndex).find(key)
    if claim is None:
        return False
    reserved = _consumers(key, claim, context)
    return len(reserved) >= consumers.MAX_CONSUMERS and _is_new_consumer(pod, claim, reserved)


def has_other_consumers(pod: Pod, resolved: ResolvedClaim, context: Context) -> bool:
    """Whether another pod holds the claim, or its status.reservedFor lists others and neither the pod nor its group."""
    own = {("pods", pod.meta.name), ("podgroups", pod.group)}
    reserved = {(consumer.resource, consumer.name) for consumer in resolved.claim.reserved_for}
    held_by_others = _consumers(resolved.key, resolved.claim, context) - reserved - own
    return bool(held_by_others) or (bool(reserved) and own.isdisjoint(reserved))


def _resolve_named(pod: Pod, entry: str, name: str, context: Context) -> ResolvedClaim:
    key = object_key(pod.meta.namespace, name)
    stored = context.state.index(ClaimIndex).find(key)
    supplied = context.supplied.get((ResourceClaim.kind, key))
    assert supplied is None or isinstance(supplied, ResourceClaim)
    if stored and supplied and stored.spec != supplied.spec:
        raise CannotEvaluate(_spec_mismatch(ResourceClaim.kind, key))
    if (claim := stored or supplied) is None:
        raise Unschedulable(missing_object(ResourceClaim.kind, key))
    return _resolve(pod, entry, key, claim, context)


def _resolve_template(pod: Pod, entry: PodClaim, context: Context) -> ResolvedClaim:
    claims, namespace = context.state.index(ClaimIndex), pod.meta.namespace
    owner = _group_that_owns(pod, entry, context) or pod
    observed = claims.generated_for(owner.kind, owner.meta, entry.name)
    # A group's UID is left out, so that its members agree on the name whether or not they were given it.
    predicted = generated_name(owner.meta.name, pod.meta.uid if owner is pod else "", entry.name)
    name = entry.generated or (observed.meta.name if observed else predicted)
    key = object_key(namespace, name)
    claim = claims.find(key) or context.supplied.get((ResourceClaim.kind, key))
    if not isinstance(claim, ResourceClaim):
        template = context.find(ResourceClaimTemplate, object_key(namespace, entry.template))
        supplied = context.supplied.get((template.kind, template.meta.key))
        if isinstance(supplied, ResourceClaimTemplate) and supplied.spec != template.spec:
            raise CannotEvaluate(_spec_mismatch(template.kind, template.meta.key))
        claim = claim_from_template(template, owner, entry.name, name)
    return _resolve(pod, entry.name, key, claim, context, generated=key not in claims.observed)


def _group_that_owns(pod: Pod, entry: PodClaim, context: Context) -> PodGroup | None:
    """The pod's PodGroup, if it has the same entry. All pods of the group then share one generated claim."""
    if not pod.group:
        return None
    group = context.find(PodGroup, object_key(pod.meta.namespace, pod.group))
    if not any((shared.name, shared.template) == (entry.name, entry.template) for shared in group.claims):
        return None
    if not context.state.features.on(Feature.WORKLOAD_CLAIMS):
        raise CannotEvaluate(f"PodGroup {group.meta.key} owns claim {entry.name}, but {Feature.WORKLOAD_CLAIMS} is off")
    return group


def _resolve(
    pod: Pod, entry: str, key: str, claim: ResourceClaim, context: Context, generated: bool = False
) -> ResolvedClaim:
    """Check that the pod may use the claim, and look up the claim's allocation."""
    claim_index = context.state.index(ClaimIndex)
    observed, allocation = key in claim_index.observed, claim_index.allocations.get(key)
    if claim.meta.deleting:
        raise Unschedulable(Cause(CauseCode.CLAIM_UNAVAILABLE, key, f"ResourceClaim {key} is being deleted"))
    if claim.unsupported_status:
        raise CannotEvaluate(_unsupported(f"ResourceClaim {key}", claim.unsupported_status))
    if allocation is not None:
        _check_supported(key, allocation, context)
        context.reads.add(claim_conflict_key(key))
        _check_consumers(pod, key, claim, context)
        _check_not_nominated(key, context)
        if not (observed and claim.allocation):
            _check_still_held(key, context)
    elif not observed and any(
        alternative.admin for request in claim.spec.requests for alternative in request.alternatives
    ):
        _check_admin_access(claim, context)
    return ResolvedClaim(entry, key, claim, observed, allocation, generated)


def _check_supported(key: str, allocation: Allocation, context: Context) -> None:
    """An unknown field of an allocation, or of one of its devices, may limit which pods and nodes can use it."""
    if allocation.unsupported:
        raise CannotEvaluate(_unsupported(f"ResourceClaim {key}", allocation.unsupported))
    for result in allocation.results:
        if (device := context.state.index(DeviceIndex).device(result)) is not None and device.unsupported:
            subject = f"device {result.driver}/{result.pool}/{result.device} of ResourceClaim {key}"
            raise CannotEvaluate(_unsupported(subject, device.unsupported))


def _unsupported(subject: str, paths: tuple[str, ...]) -> str:
    return f"{subject} sets {', '.join(paths)}, which Moorage cannot evaluate"


def _consumers(key: str, claim: ResourceClaim, context: Context) -> set[tuple[str, str]]:
    """(resource, name) for each entry of status.reservedFor, and for each held pod that uses the claim."""
    reserved = {(consumer.resource, consumer.name) for consumer in claim.reserved_for}
    reserved.update(
        # The second part of a hold's id is its pod's name.
        ("pods", keys.split_hold_id(hold_id)[1])
        for hold_id in context.state.index(ClaimIndex).holders(key)
    )
    return reserved


def _is_new_consumer(pod: Pod, claim: ResourceClaim, reserved: set[tuple[str, str]]) -> bool:
    """False if the pod is already a consumer, or if it uses the claim through its PodGroup, which counts once."""
    through_group = bool(pod.group) and (
        ("podgroups", pod.group) in reserved or any(owner.kind == PodGroup.kind for owner in claim.meta.owners)
    )
    return ("pods", pod.meta.name) not in reserved and not through_group


def _check_consumers(pod: Pod, key: str, claim: ResourceClaim, context: Context) -> None:
    reserved = _consumers(key, claim, context)
    if len(reserved) >= consumers.MAX_CONSUMERS and _is_new_consumer(pod, claim, reserved):
        phrase = f"ResourceClaim {key} has {len(reserved)} consumers, the most that Kubernetes allows"
        raise Unschedulable(Cause(CauseCode.CLAIM_UNAVAILABLE, key, phrase))


def _check_not_nominated(key: str, context: Context) -> None:
    """Refuse a claim of a preemption victim if its devices have been given to the nominated pod.

    A new consumer would keep the claim allocated after the victim has gone, and the nominated pod would never get them.
    """
    state = context.state
    waiting = [
        hold.pod.meta.key
        for hold in state.holds.nominated.values()
        if not hold.displaced and any(key in victim.claims for victim in hold.victims)
    ]
    if waiting and state.index(DeviceIndex).conflict(key):
        phrase = f"the devices of ResourceClaim {key} are promised to {min(waiting)}, which is nominated"
        raise Unschedulable(Cause(CauseCode.CLAIM_UNAVAILABLE, key, phrase))


def _check_still_held(key: str, context: Context) -> None:
    """Refuse a claim whose held devices have since disappeared or been taken.

    The hold still records that allocation, so a new consumer of the claim would be given the same lost devices.
    """
    if cause := context.state.index(DeviceIndex).conflict(key):
        phrase = f"ResourceClaim {key} is held with devices that it cannot have: {cause}"
        raise Unschedulable(Cause(CauseCode.CLAIM_UNAVAILABLE, key, phrase))


def _check_admin_access(claim: ResourceClaim, context: Context) -> None:
    """The API server checks the namespace's label when a claim is created, but it has not seen this claim yet."""
    name = claim.meta.namespace
    namespace = context.state.objects(Namespace).get(name) or context.supplied.get((Namespace.kind, name))
    if context.state.features.on(Feature.ADMIN_ACCESS) and (
        namespace is None or namespace.meta.labels.get(ADMIN_LABEL) != "true"
    ):
        raise CannotEvaluate(
            f"ResourceClaim {claim.meta.key} asks for adminAccess, "
            f'which needs Namespace {name} to have the label {ADMIN_LABEL}: "true"'
        )


def _spec_mismatch(kind: str, key: str) -> str:
    return f"the demand's {kind} {key} has another spec than the cluster's; leave it out, or give it another name"
