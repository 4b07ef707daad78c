"""Keeps the claims of holds in step with the ResourceClaims and pods that are observed."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from moorage_server.model.base import KubeObject, object_key
from moorage_server.model.claims import Allocation, ResourceClaim
from moorage_server.model.pods import Pod
from moorage_server.model.policies import PodGroup
from moorage_server.model.slices import ResourceSlice
from moorage_server.plugins.base import HoldTracker
from moorage_server.plugins.dra.conflict_keys import claim_conflict_key
from moorage_server.plugins.dra.index.claims import EXTENDED_ENTRY, ClaimIndex, made_for
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.pod_claims import generated_name
from moorage_server.state import keys
from moorage_server.state.conflict_keys import pod_key
from moorage_server.state.records import HeldClaim, Hold, Phase
from moorage_server.state.transaction import Transaction


class ClaimTracker(HoldTracker):
    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._state = transaction.state
        self._pools: set[tuple[str, str]] = set()
        self._claims: set[str] = set()
        self._deleted_claims: set[str] = set()
        self._deallocated: set[str] = set()
        self._suspects: set[str] = set()

    def before_change(self, old: KubeObject | None, new: KubeObject | None) -> None:
        changed = new or old
        if isinstance(changed, ResourceClaim):
            self._note_claim(changed, deleted=new is None)
        elif isinstance(changed, ResourceSlice):
            self._pools.update((each.driver, each.pool) for each in (old, new) if isinstance(each, ResourceSlice))

    def pod_observed(self, hold: Hold, pod: Pod, just_bound: bool) -> None:
        if just_bound:
            self._claims.update(claim.key for claim in hold.claims)
        self._name_claims(hold, pod)

    def finish(self) -> set[str]:
        state = self._state
        # Matching one of a pod's claims adds its others.
        for key in list(self._claims):
            if claim := state.index(ClaimIndex).observed.get(key):
                self._match_generated(claim)
        for key in self._claims:
            for hold_id in list(state.index(ClaimIndex).holders(key)):
                self._follow_claim(state.holds.by_id[hold_id], key)
                # Its devices were not checked while the observed allocation counted instead.
                if key in self._deallocated:
                    self._suspects.add(hold_id)
        for pool in self._pools:
            for key in state.index(DeviceIndex).claims_in_pool(*pool):
                self._suspects.update(state.index(ClaimIndex).holders(key))
        return self._suspects

    def _note_claim(self, claim: ResourceClaim, deleted: bool) -> None:
        key = claim.meta.key
        self._claims.add(key)
        if (
            (deleted or not claim.allocation)
            and (old := self._state.index(ClaimIndex).observed.get(key))
            and old.allocation
        ):
            self._deallocated.add(key)
        if deleted:
            self._deleted_claims.add(key)
        elif claim.allocation and not _same_devices(
            claim.allocation, self._state.index(ClaimIndex).allocations.get(key)
        ):
            self._pools.update((result.driver, result.pool) for result in claim.allocation.results)

    def _name_claims(self, hold: Hold, pod: Pod) -> None:
        """A pod's status names the claims that were made for it."""
        names = {entry.name: entry.generated for entry in pod.claims} | {EXTENDED_ENTRY: pod.extended_claim}
        self._rename(hold, lambda held: object_key(pod.meta.namespace, name) if (name := names.get(held.entry)) else "")

    def _match_generated(self, claim: ResourceClaim) -> None:
        """A claim's owner and annotation say which pod or group it was made for."""
        if (made := made_for(claim)) is None:
            return
        (owner, entry), state, namespace = made, self._state, claim.meta.namespace
        if owner.kind == PodGroup.kind:
            ours = object_key(namespace, generated_name(owner.name, "", entry))
            holds = [state.holds.by_id[hold_id] for hold_id in state.index(ClaimIndex).holders(ours)]
        else:
            holds = state.holds_of(object_key(namespace, owner.name), owner.uid) if owner.kind == Pod.kind else []
        for hold in holds:
            self._rename(hold, lambda held: claim.meta.key if held.entry == entry and not self._seen(held) else "")

    def _seen(self, held: HeldClaim) -> bool:
        """Whether it is matched to a claim that is observed as allocated, which a duplicate must not replace."""
        observed = self._state.index(ClaimIndex).observed.get(held.key)
        return observed is not None and observed.allocation is not None

    def _kept_otherwise(self, key: str, held: HeldClaim) -> bool:
        """A claim has one allocation, so moving another onto it would free devices that are promised."""
        others = self._state.index(ClaimIndex).holders(key).values()
        return any(other.keeps and not _same_devices(other.allocation, held.allocation) for other in others)

    def _rename(self, hold: Hold, observed_key: Callable[[HeldClaim], str]) -> None:
        claims = tuple(
            replace(held, key=key, told_name=held.told_name or keys.split_object_key(held.key)[1])
            if held.generated
            and (key := observed_key(held))
            and key != held.key
            and not self._kept_otherwise(key, held)
            else held
            for held in hold.claims
        )
        if claims != hold.claims:
            self._state.put(keys.hold_key(hold), replace(hold, claims=claims))
            self._claims.update(held.key for held in claims)
            self._suspects.add(hold.id)

    def _follow_claim(self, hold: Hold, key: str) -> None:
        # The outcome depends on both the pod and the claim, and another worker may be observing the other one.
        self._transaction.reads.update((pod_key(hold.pod.meta.key), claim_conflict_key(key)))
        held = next(claim for claim in hold.claims if claim.key == key)
        observed = self._state.index(ClaimIndex).observed.get(key)
        allocation = observed.allocation if observed else None
        lost = ""
        if key in self._deleted_claims and (held.copy is None or not held.keeps or hold.phase is Phase.BOUND):
            lost = f"claim {key} was deleted"
        elif allocation is not None and not _same_devices(allocation, held.allocation):
            lost = f"claim {key} was allocated other devices"
        elif allocation is None and not held.keeps:
            lost = f"claim {key} was deallocated"
        bound = hold.phase is Phase.BOUND
        # Until its pod is bound a hold keeps its devices, even once they are observed: the binding may be rolled back.
        if lost or (bound and allocation is not None):
            claims = tuple(replace(claim, keeps=False) if claim.key == key else claim for claim in hold.claims)
            changed = replace(hold, claims=claims, displaced="" if bound else hold.displaced or lost)
            if changed != hold:
                self._state.put(keys.hold_key(hold), changed)


def _same_devices(one: Allocation, other: Allocation | None) -> bool:
    def devices(allocation: Allocation) -> list[tuple[object, ...]]:
        return sorted((r.driver, r.pool, r.device, r.admin, r.consumed) for r in allocation.results)

    return other is not None and devices(one) == devices(other)
