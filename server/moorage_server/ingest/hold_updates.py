"""What an observed change does to holds: it takes over from them, ends them, or displaces them."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from moorage_server.model.base import KubeObject, object_key, same_uid
from moorage_server.model.claims import Allocation, ResourceClaim
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.policies import PodGroup
from moorage_server.model.slices import ResourceSlice
from moorage_server.model.storage import PersistentVolumeClaim
from moorage_server.plugins.dra.index.claims import EXTENDED_ENTRY, made_for
from moorage_server.plugins.dra.pod_claims import generated_name
from moorage_server.reservations.displacement import flag_displaced
from moorage_server.reservations.leases import end_holds
from moorage_server.state import keys
from moorage_server.state.cluster_state import STORAGE_KINDS, resident_of
from moorage_server.state.conflict_keys import claim_guard, footprint, pod_guard
from moorage_server.state.records import HeldClaim, Hold, Phase
from moorage_server.state.transaction import Transaction

POD_DELETED = "its pod was deleted"
POD_FINISHED = "its pod finished"


class Reconciler:
    """Objects may come in any order, so whatever depends on several of them waits for `finish`."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._state = transaction.state
        self._nodes: set[str] = set()
        self._pools: set[tuple[str, str]] = set()
        self._claims: set[str] = set()
        self._deleted_claims: set[str] = set()
        self._deallocated: set[str] = set()
        self._suspects: set[str] = set()

    def observe(self, old: KubeObject | None, new: KubeObject | None, *, spare_holds: bool = False) -> None:
        """Write a change. `spare_holds` keeps a deleted pod's hold unless the pod had taken over from it."""
        either = new or old
        assert either is not None
        state = self._state
        if isinstance(either, ResourceClaim):
            self._note_claim(either, deleted=new is None)
        state.put(keys.key_of(either), new)
        if isinstance(either, Pod):
            self._pod(old if isinstance(old, Pod) else None, new if isinstance(new, Pod) else None, spare_holds)
        elif isinstance(either, Node):
            self._node(either, deleted=new is None)
        elif isinstance(either, ResourceSlice):
            self._pools.update((piece.driver, piece.pool) for piece in (old, new) if isinstance(piece, ResourceSlice))
        elif isinstance(new, PersistentVolumeClaim):
            self._drop_copies(new.meta.key)
        if isinstance(either, (Node, *STORAGE_KINDS)) or (isinstance(either, Pod) and either.volumes):
            for key in state.volumes.holds_affected_by(old, new):
                self._suspects.update(hold.id for hold in state.holds.named(key))

    def finish(self) -> None:
        state = self._state
        if not state.holds.by_id:
            return
        # Matching one of a pod's claims adds its others.
        for key in list(self._claims):
            if claim := state.claims.observed.get(key):
                self._match_generated(claim)
        for key in self._claims:
            for hold_id in list(state.claims.holders(key)):
                self._follow_claim(state.holds.by_id[hold_id], key)
                # Its devices were not checked while the observed allocation counted instead.
                if key in self._deallocated:
                    self._suspects.add(hold_id)
        for name in self._nodes & state.nodes.by_name.keys():
            self._suspects.update(pod.hold.id for pod in state.nodes.by_name[name].pods.values() if pod.hold)
        for pool in self._pools:
            for key in state.devices.claims_in_pool(*pool):
                self._suspects.update(state.claims.holders(key))
        flag_displaced(state, self._suspects)

    def _pod(self, old: Pod | None, new: Pod | None, spare_holds: bool) -> None:
        either = new or old
        assert either is not None
        before = resident_of(old)
        for hold in self._state.holds.named(either.meta.key):
            if not same_uid(hold.pod.meta.uid, either.meta.uid):
                # The pod that took over had no UID, and has turned out to be another.
                if hold.phase is Phase.BOUND:
                    end_holds(self._transaction, [hold], POD_DELETED)
            elif new is not None and new.finished:
                end_holds(self._transaction, [hold], POD_FINISHED)
            elif new is not None and new.node:
                self._take_over(hold, new)
            elif hold.phase is Phase.BOUND or (new is None and not spare_holds):
                end_holds(self._transaction, [hold], POD_DELETED)
            elif new is not None:
                self._name_claims(hold, new)
        after = resident_of(new)
        if after and not (before and footprint(before) == footprint(after)):
            self._nodes.add(after.node)

    def _take_over(self, hold: Hold, pod: Pod) -> None:
        if hold.phase is not Phase.BOUND:
            hold = replace(hold, phase=Phase.BOUND, displaced="", victims=())
            self._state.put(keys.hold_key(hold), hold)
            self._claims.update(claim.key for claim in hold.claims)
        self._name_claims(hold, pod)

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
            holds = [state.holds.by_id[hold_id] for hold_id in state.claims.holders(ours)]
        else:
            holds = state.holds_of(object_key(namespace, owner.name), owner.uid) if owner.kind == Pod.kind else []
        for hold in holds:
            self._rename(hold, lambda held: claim.meta.key if held.entry == entry and not self._seen(held) else "")

    def _seen(self, held: HeldClaim) -> bool:
        """Whether it is matched to a claim that is observed as allocated, which a duplicate must not replace."""
        observed = self._state.claims.observed.get(held.key)
        return observed is not None and observed.allocation is not None

    def _kept_otherwise(self, key: str, held: HeldClaim) -> bool:
        """A claim has one allocation, so moving another onto it would free devices that are promised."""
        others = self._state.claims.holders(key).values()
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

    def _drop_copies(self, key: str) -> None:
        """Once a volume claim is observed, a hold's copy must not stand in for it again after it is deleted."""
        state = self._state
        for hold in [hold for pod in state.volumes.users(key) for hold in state.holds.named(pod)]:
            copies = tuple(copy for copy in hold.volume_claims if copy.meta.key != key)
            if len(copies) < len(hold.volume_claims):
                state.put(keys.hold_key(hold), replace(hold, volume_claims=copies))

    def _node(self, node: Node, deleted: bool) -> None:
        name = node.meta.name
        self._nodes.add(name)
        # Flagged at once, because a node of the same name may come in the same commit.
        if deleted and (row := self._state.nodes.by_name.get(name)):
            for hold in [pod.hold for pod in row.pods.values() if pod.hold and not pod.hold.displaced]:
                self._state.put(keys.hold_key(hold), replace(hold, displaced=f"node {name} was deleted"))

    def _note_claim(self, claim: ResourceClaim, deleted: bool) -> None:
        key = claim.meta.key
        self._claims.add(key)
        if (deleted or not claim.allocation) and (old := self._state.claims.observed.get(key)) and old.allocation:
            self._deallocated.add(key)
        if deleted:
            self._deleted_claims.add(key)
        elif claim.allocation and not _same_devices(claim.allocation, self._state.claims.allocations.get(key)):
            self._pools.update((result.driver, result.pool) for result in claim.allocation.results)

    def _follow_claim(self, hold: Hold, key: str) -> None:
        # The outcome depends on both the pod and the claim, and another worker may be observing the other one.
        self._transaction.reads.update((pod_guard(hold.pod.meta.key), claim_guard(key)))
        held = next(claim for claim in hold.claims if claim.key == key)
        observed = self._state.claims.observed.get(key)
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
