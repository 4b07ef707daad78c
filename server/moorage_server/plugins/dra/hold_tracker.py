"""Updates the claims of holds when the cluster reports changes to ResourceClaims, ResourceSlices and pods.

A hold is Moorage's record of a pod that it has reserved on a node, with the devices chosen for each of its claims.
"Observed" means reported through Apply or Sync as existing in Kubernetes. An entry is a name in a pod's
spec.resourceClaims. For each batch of observed objects, the tracker writes changed holds in the same transaction:

- If Moorage made up a claim's name, it switches the hold to the claim that Kubernetes has since generated.
- It stops a hold from keeping devices once the pod is bound and the claim is observed as allocated, or once the claim
  is lost. A hold that loses a claim before its pod is bound is marked as displaced (no longer valid).
- It returns the holds whose devices may have disappeared or been taken, so that the caller checks them again.
"""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from moorage_server.model.base import KubeObject, object_key
from moorage_server.model.claims import Allocation, ResourceClaim
from moorage_server.model.pods import Pod
from moorage_server.model.policies import PodGroup
from moorage_server.model.slices import ResourceSlice
from moorage_server.plugins.base import HoldTracker
from moorage_server.plugins.dra.conflict_keys import claim_conflict_key
from moorage_server.plugins.dra.index.claims import EXTENDED_ENTRY, ClaimIndex, generated_owner
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.pod_claims import generated_name
from moorage_server.state import keys
from moorage_server.state.conflict_keys import pod_key
from moorage_server.state.records import HeldClaim, Hold, Phase
from moorage_server.state.transaction import Transaction


class ClaimTracker(HoldTracker):
    """Follows one batch. It is told of each changed object and pod, and then `finish` is called once."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._state = transaction.state
        self._claim_index = transaction.state.index(ClaimIndex)
        self._changed_pools: set[tuple[str, str]] = set()
        self._changed_claims: set[str] = set()
        self._deleted_claims: set[str] = set()
        self._deallocated_claims: set[str] = set()
        self._holds_to_check: set[str] = set()

    def before_change(self, old: KubeObject | None, new: KubeObject | None) -> None:
        changed = new or old
        if isinstance(changed, ResourceClaim):
            self._record_claim_change(changed, deleted=new is None)
        elif isinstance(changed, ResourceSlice):
            for version in (old, new):
                if isinstance(version, ResourceSlice):
                    self._changed_pools.add((version.driver, version.pool))

    def pod_observed(self, hold: Hold, pod: Pod, just_bound: bool) -> None:
        if just_bound:
            self._changed_claims.update(claim.key for claim in hold.claims)
        # The pod's status names the claims that Kubernetes generated for it.
        names = {entry.name: entry.generated for entry in pod.claims} | {EXTENDED_ENTRY: pod.extended_claim}
        self._rename_claims(
            hold, {entry: object_key(pod.meta.namespace, name) for entry, name in names.items() if name}
        )

    def finish(self) -> set[str]:
        """Update the holds whose claims changed. Returns the ids of the holds that the caller must check again."""
        claim_index = self._claim_index
        # Iterate over a copy, because renaming one of a hold's claims marks all its claims as changed.
        for key in list(self._changed_claims):
            if claim := claim_index.observed.get(key):
                self._match_generated_claim(claim)
        for key in self._changed_claims:
            for hold_id in list(claim_index.holders(key)):
                self._update_hold(self._state.holds.by_id[hold_id], key)
                # The hold's own devices count again. They were not checked while the observed allocation counted.
                if key in self._deallocated_claims:
                    self._holds_to_check.add(hold_id)
        for pool in self._changed_pools:
            for key in self._state.index(DeviceIndex).claims_in_pool(*pool):
                self._holds_to_check.update(claim_index.holders(key))
        return self._holds_to_check

    def _record_claim_change(self, claim: ResourceClaim, deleted: bool) -> None:
        key = claim.meta.key
        self._changed_claims.add(key)
        if (deleted or not claim.allocation) and self._is_observed_as_allocated(key):
            self._deallocated_claims.add(key)
        if deleted:
            self._deleted_claims.add(key)
        elif claim.allocation and not _same_devices(claim.allocation, self._claim_index.allocations.get(key)):
            self._changed_pools.update((result.driver, result.pool) for result in claim.allocation.results)

    def _match_generated_claim(self, claim: ResourceClaim) -> None:
        """Switch holds to a generated claim, whose owner and annotation say which pod or group it is for."""
        if (generated := generated_owner(claim)) is None:
            return
        owner, entry = generated
        state, namespace = self._state, claim.meta.namespace
        if owner.kind == PodGroup.kind:
            predicted_key = object_key(namespace, generated_name(owner.name, "", entry))
            holds = [state.holds.by_id[hold_id] for hold_id in self._claim_index.holders(predicted_key)]
        elif owner.kind == Pod.kind:
            holds = state.holds_of(object_key(namespace, owner.name), owner.uid)
        else:
            return
        for hold in holds:
            # Kubernetes can generate a second claim for one entry. That must not replace one that is allocated.
            if not any(held.entry == entry and self._is_observed_as_allocated(held.key) for held in hold.claims):
                self._rename_claims(hold, {entry: claim.meta.key})

    def _is_observed_as_allocated(self, key: str) -> bool:
        observed = self._claim_index.observed.get(key)
        return observed is not None and observed.allocation is not None

    def _rename_claims(self, hold: Hold, key_by_entry: Mapping[str, str]) -> None:
        """Give the hold's generated claims the keys that they have in the cluster."""
        claims = tuple(self._renamed(held, key_by_entry.get(held.entry)) for held in hold.claims)
        if claims != hold.claims:
            self._state.put(keys.hold_key(hold), replace(hold, claims=claims))
            self._changed_claims.update(held.key for held in claims)
            self._holds_to_check.add(hold.id)

    def _renamed(self, held: HeldClaim, key: str | None) -> HeldClaim:
        """The claim under its new key, or unchanged if it is not a generated claim or cannot safely be renamed."""
        if not held.generated or not key or key == held.key:
            return held
        # A claim has only one allocation. If another hold keeps different devices under this key, renaming would
        # free the devices of one of the two holds.
        others = self._claim_index.holders(key).values()
        if any(other.reserves_devices and not _same_devices(other.allocation, held.allocation) for other in others):
            return held
        _, old_name = keys.split_object_key(held.key)
        return replace(held, key=key, told_name=held.told_name or old_name)

    def _update_hold(self, hold: Hold, key: str) -> None:
        """Stop the hold from keeping a claim's devices if the claim is lost, or if the cluster has taken over."""
        # The outcome depends on both the pod and the claim, and another server process may be changing either.
        self._transaction.reads.update((pod_key(hold.pod.meta.key), claim_conflict_key(key)))
        held = next(claim for claim in hold.claims if claim.key == key)
        observed = self._claim_index.observed.get(key)
        allocation = observed.allocation if observed else None
        bound = hold.phase is Phase.BOUND
        why_lost = ""
        # A hold with its own copy of the claim outlasts a deletion, as long as it keeps the devices and its pod is not
        # bound.
        if key in self._deleted_claims and (held.copy is None or not held.reserves_devices or bound):
            why_lost = f"claim {key} was deleted"
        elif allocation is not None and not _same_devices(allocation, held.allocation):
            why_lost = f"claim {key} was allocated other devices"
        elif allocation is None and not held.reserves_devices:
            why_lost = f"claim {key} was deallocated"
        # Until its pod is bound, a hold keeps even devices that are observed, because the binding may be rolled back.
        if why_lost or (bound and allocation is not None):
            claims = tuple(
                replace(claim, reserves_devices=False) if claim.key == key else claim for claim in hold.claims
            )
            changed = replace(hold, claims=claims, displaced="" if bound else (hold.displaced or why_lost))
            if changed != hold:
                self._state.put(keys.hold_key(hold), changed)


def _same_devices(one: Allocation, other: Allocation | None) -> bool:
    def devices(allocation: Allocation) -> list[tuple[object, ...]]:
        return sorted((r.driver, r.pool, r.device, r.admin, r.consumed) for r in allocation.results)

    return other is not None and devices(one) == devices(other)
