"""From the entries of a pod's spec.resourceClaims to the claims that they stand for."""

from __future__ import annotations

from collections.abc import Iterable
from hashlib import blake2b

from moorage_server.manifests import claim_from_template
from moorage_server.model.base import Value, object_key
from moorage_server.model.claims import Allocation, ResourceClaim, ResourceClaimTemplate
from moorage_server.model.features import Feature
from moorage_server.model.pods import Pod, PodClaim
from moorage_server.model.policies import Namespace, PodGroup
from moorage_server.model.reasons import CannotEvaluate, Cause, Code, Unschedulable, missing_object
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra import consumers
from moorage_server.plugins.dra.conflict_keys import claim_conflict_key
from moorage_server.plugins.dra.extended_resources import extended_claim
from moorage_server.plugins.dra.index.claims import EXTENDED_ENTRY, ClaimIndex
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.state import keys
from moorage_server.state.records import HeldClaim

ADMIN_LABEL = "resource.kubernetes.io/admin-access"
_LONGEST_STEM = 57


class WantedClaim(Value, frozen=True):
    entry: str
    key: str
    claim: ResourceClaim
    observed: bool
    allocation: Allocation | None
    """What it has already, observed or held."""
    generated: bool = False

    def held(self, allocation: Allocation) -> HeldClaim:
        keeps = not self.observed or self.claim.allocation is None
        return HeldClaim(self.entry, self.key, allocation, keeps, None if self.observed else self.claim, self.generated)


def generated_name(owner: str, uid: str, entry: str) -> str:
    """Shaped like the name that Kubernetes would generate, with a hash for its random part."""
    stem = f"{owner}-{entry or 'extended-resources'}"[:_LONGEST_STEM].rstrip("-.")
    return f"{stem}-{blake2b(f'{owner}/{uid}/{entry}'.encode(), digest_size=5).hexdigest()}"


def wanted_claims(pod: Pod, context: Context) -> list[WantedClaim]:
    """In the pod's order. Raises Unplaceable if one is missing or cannot be used, and Unjudgeable."""
    wanted = []
    for entry in pod.claims:
        if entry.claim:
            wanted.append(_named(pod, entry.name, entry.claim, context))
        elif entry.generated != "":
            wanted.append(_from_template(pod, entry, context))
    return wanted


def wanted_for_extended(pod: Pod, classes: dict[str, str], context: Context) -> WantedClaim:
    observed = context.state.index(ClaimIndex).generated_for(Pod.kind, pod.meta, EXTENDED_ENTRY)
    name = observed.meta.name if observed else generated_name(pod.meta.name, pod.meta.uid, EXTENDED_ENTRY)
    key = object_key(pod.meta.namespace, name)
    claim = context.state.index(ClaimIndex).find(key) or extended_claim(pod, name, classes)
    return _usable(pod, EXTENDED_ENTRY, key, claim, context, generated=observed is None)


def surplus_consumers(uses: Iterable[tuple[Pod, WantedClaim]], context: Context) -> int:
    """At least this many of these pods must be left out, or a claim would have too many consumers."""
    reserved: dict[str, set[tuple[str, str]]] = {}
    new: dict[str, set[str]] = {}
    for pod, wanted in uses:
        if wanted.key not in reserved:
            reserved[wanted.key] = _consumers(wanted.key, wanted.claim, context)
        if _is_new_consumer(pod, wanted.claim, reserved[wanted.key]):
            new.setdefault(wanted.key, set()).add(pod.meta.key)
    room = {key: max(consumers.MOST_CONSUMERS - len(reserved[key]), 0) for key in new}
    return max([0, *(len(pods) - room[key] for key, pods in new.items())])


def is_full_for(pod: Pod, key: str, context: Context) -> bool:
    """Whether the claim has as many consumers as it may, and the pod would be one more."""
    claim = context.state.index(ClaimIndex).find(key)
    if claim is None:
        return False
    reserved = _consumers(key, claim, context)
    return len(reserved) >= consumers.MOST_CONSUMERS and _is_new_consumer(pod, claim, reserved)


def _named(pod: Pod, entry: str, name: str, context: Context) -> WantedClaim:
    key = object_key(pod.meta.namespace, name)
    stored = context.state.index(ClaimIndex).find(key)
    supplied = context.supplied.get((ResourceClaim.kind, key))
    assert supplied is None or isinstance(supplied, ResourceClaim)
    if stored and supplied and stored.spec != supplied.spec:
        raise CannotEvaluate(_differs(ResourceClaim.kind, key))
    if (claim := stored or supplied) is None:
        raise Unschedulable(missing_object(ResourceClaim.kind, key))
    return _usable(pod, entry, key, claim, context)


def _from_template(pod: Pod, entry: PodClaim, context: Context) -> WantedClaim:
    claims, namespace = context.state.index(ClaimIndex), pod.meta.namespace
    owner = _group_that_owns(pod, entry, context) or pod
    observed = claims.generated_for(owner.kind, owner.meta, entry.name)
    # A group's UID is left out, so that its members agree on the name whether or not they were given it.
    ours = generated_name(owner.meta.name, pod.meta.uid if owner is pod else "", entry.name)
    name = entry.generated or (observed.meta.name if observed else ours)
    key = object_key(namespace, name)
    claim = claims.find(key) or context.supplied.get((ResourceClaim.kind, key))
    if not isinstance(claim, ResourceClaim):
        template = context.find(ResourceClaimTemplate, object_key(namespace, entry.template))
        supplied = context.supplied.get((template.kind, template.meta.key))
        if isinstance(supplied, ResourceClaimTemplate) and supplied.spec != template.spec:
            raise CannotEvaluate(_differs(template.kind, template.meta.key))
        claim = claim_from_template(template, owner, entry.name, name)
    return _usable(pod, entry.name, key, claim, context, generated=key not in claims.observed)


def _group_that_owns(pod: Pod, entry: PodClaim, context: Context) -> PodGroup | None:
    if not pod.group:
        return None
    group = context.find(PodGroup, object_key(pod.meta.namespace, pod.group))
    if not any((each.name, each.template) == (entry.name, entry.template) for each in group.claims):
        return None
    if not context.state.settings.features.on(Feature.WORKLOAD_CLAIMS):
        raise CannotEvaluate(f"PodGroup {group.meta.key} owns claim {entry.name}, but {Feature.WORKLOAD_CLAIMS} is off")
    return group


def _usable(
    pod: Pod, entry: str, key: str, claim: ResourceClaim, context: Context, generated: bool = False
) -> WantedClaim:
    book = context.state.index(ClaimIndex)
    observed, allocation = key in book.observed, book.allocations.get(key)
    if claim.meta.deleting:
        raise Unschedulable(Cause(Code.CLAIM_UNAVAILABLE, key, f"ResourceClaim {key} is being deleted"))
    if allocation is not None:
        context.reads.add(claim_conflict_key(key))
        _check_consumers(pod, key, claim, context)
        _check_not_promised(key, context)
        if not (observed and claim.allocation):
            _check_still_held(key, context)
    elif not observed and any(option.admin for request in claim.spec.requests for option in request.alternatives):
        _check_admin_access(claim, context)
    return WantedClaim(entry, key, claim, observed, allocation, generated)


def _consumers(key: str, claim: ResourceClaim, context: Context) -> set[tuple[str, str]]:
    reserved = {(consumer.resource, consumer.name) for consumer in claim.reserved_for}
    reserved.update(
        ("pods", keys.split_hold_id(hold_id)[1]) for hold_id in context.state.index(ClaimIndex).holders(key)
    )
    return reserved


def _is_new_consumer(pod: Pod, claim: ResourceClaim, reserved: set[tuple[str, str]]) -> bool:
    through_group = bool(pod.group) and (
        ("podgroups", pod.group) in reserved or any(owner.kind == PodGroup.kind for owner in claim.meta.owners)
    )
    return ("pods", pod.meta.name) not in reserved and not through_group


def _check_consumers(pod: Pod, key: str, claim: ResourceClaim, context: Context) -> None:
    reserved = _consumers(key, claim, context)
    if len(reserved) >= consumers.MOST_CONSUMERS and _is_new_consumer(pod, claim, reserved):
        phrase = f"ResourceClaim {key} has {len(reserved)} consumers, the most that Kubernetes allows"
        raise Unschedulable(Cause(Code.CLAIM_UNAVAILABLE, key, phrase))


def _check_not_promised(key: str, context: Context) -> None:
    """A new user would keep the devices of a victim's claim from the hold that waits for them."""
    state = context.state
    waiting = [
        hold.pod.meta.key
        for hold in state.holds.nominated.values()
        if not hold.displaced and any(key in victim.claims for victim in hold.victims)
    ]
    if waiting and state.index(DeviceIndex).conflict(key):
        phrase = f"the devices of ResourceClaim {key} are promised to {min(waiting)}, which is nominated"
        raise Unschedulable(Cause(Code.CLAIM_UNAVAILABLE, key, phrase))


def _check_still_held(key: str, context: Context) -> None:
    """A displaced hold keeps its allocation, and a new user of the claim would be given the same lost devices."""
    if cause := context.state.index(DeviceIndex).conflict(key):
        phrase = f"ResourceClaim {key} is held with devices that it cannot have: {cause}"
        raise Unschedulable(Cause(Code.CLAIM_UNAVAILABLE, key, phrase))


def _check_admin_access(claim: ResourceClaim, context: Context) -> None:
    """The API server checks this when a claim is created, so a claim that it has not seen is checked here."""
    name = claim.meta.namespace
    namespace = context.state.objects(Namespace).get(name) or context.supplied.get((Namespace.kind, name))
    if context.state.settings.features.on(Feature.ADMIN_ACCESS) and (
        namespace is None or namespace.meta.labels.get(ADMIN_LABEL) != "true"
    ):
        raise CannotEvaluate(
            f"ResourceClaim {claim.meta.key} asks for adminAccess, "
            f'which needs Namespace {name} to have the label {ADMIN_LABEL}: "true"'
        )


def _differs(kind: str, key: str) -> str:
    return f"the demand's {kind} {key} has another spec than the cluster's; leave it out, or give it another name"
