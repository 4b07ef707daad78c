"""Simulates evictions: takes pods out of the state, as if Kubernetes had deleted them and freed their claims.

Preemption and the planners use this inside a fork, a block whose changes are undone afterwards. A pod is placed if it
is bound to a node, or if it has a hold, the room that Reserve keeps for it. A nominated hold waits for its victims to
be evicted. An observed object is one that Apply or Sync has reported as existing in Kubernetes.
"""

from __future__ import annotations

from collections.abc import Iterable

from moorage_server.model.base import object_key
from moorage_server.model.claims import ResourceClaim
from moorage_server.model.pods import Pod
from moorage_server.model.storage import PersistentVolumeClaim
from moorage_server.plugins.dra import consumers
from moorage_server.plugins.dra.index.claims import ClaimIndex
from moorage_server.plugins.dra.pod_claims import observed_claims
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import Hold, Phase, Victim


def placed_on(state: ClusterState, key: str, uid: str) -> str:
    """The name of the node on which a pod is bound or held. Empty if there is none."""
    pod = state.observed_pod(key, uid)
    if pod is not None and pod.node and not pod.finished:
        return pod.node
    hold = state.holds.of_pod(key, uid)
    return hold.node if hold is not None and hold.phase is not Phase.BOUND else ""


def is_placed(state: ClusterState, key: str, uid: str) -> bool:
    return bool(placed_on(state, key, uid))


def named_claims(pods: Iterable[Pod]) -> frozenset[str]:
    """The record keys of the device and volume claims that these pods name, which other pods may use too."""
    return frozenset(
        keys.observed_key(kind, object_key(pod.meta.namespace, use.claim))
        for pod in pods
        for kind, uses in ((ResourceClaim.kind, pod.claims), (PersistentVolumeClaim.kind, pod.volumes))
        for use in uses
        if use.claim
    )


def evict_all(
    state: ClusterState, pods: Iterable[tuple[str, str]], kept: frozenset[str] = frozenset()
) -> tuple[Victim, ...]:
    """Evict those of these pods, given by key and UID, that are placed. Their order makes no difference."""
    placed = [(key, uid) for key, uid in dict.fromkeys(pods) if is_placed(state, key, uid)]
    # A claim is deallocated when its last observed pod goes, so the holds on it must be gone by then.
    placed.sort(key=lambda ref: state.observed_pod(*ref) is not None)
    return tuple([evict(state, key, uid, kept) for key, uid in placed])


def evict(state: ClusterState, key: str, uid: str, kept: frozenset[str] = frozenset()) -> Victim:
    """Remove a pod and its hold, and deallocate each claim that it was the last to use.

    The claims in `kept`, which come from `named_claims` of the preempting pods, keep their allocations. A claim has
    only one allocation, so a pod that shares a claim with its victim cannot get other devices while the victim is
    there.
    """
    if hold := state.holds.of_pod(key, uid):
        state.put(keys.hold_key(hold), _claims_only_hold(state, hold, kept) if kept else None)
    pod = state.observed_pod(key, uid)
    if pod is None:
        return Victim(key, hold.pod.meta.uid if hold else uid)
    state.put(keys.key_of(pod), None)
    claims, freed = state.index(ClaimIndex), []
    for claim in observed_claims(state, pod):
        record_key = keys.key_of(claim)
        # The claim stays allocated if a preempting pod, a hold or another bound pod needs it.
        if record_key in kept or claims.holders(claim.meta.key) or claim.meta.key in claims.bound_references:
            updated = consumers.clear_reservation(claim, pod)
        elif consumers.in_use(claim):
            updated = consumers.release(claim, pod)
        else:
            updated = consumers.deallocate(claim)
        if claim.allocation is not None and updated.allocation is None:
            freed.append(claim.meta.key)
        state.put(record_key, updated)
    return Victim(key, pod.meta.uid, tuple(freed))


def evict_victims(state: ClusterState, nominated: list[Hold]) -> None:
    """Evict the victims that these holds wait for, and free the claims that must go with them."""
    victims = dict.fromkeys(victim for hold in nominated for victim in hold.victims)
    evict_all(state, [(victim.key, victim.uid) for victim in victims], named_claims(hold.pod for hold in nominated))
    claims = state.index(ClaimIndex)
    # A victim that is gone already may have left a claim that Kubernetes has not deallocated yet.
    for key in {key for victim in victims for key in victim.claims}:
        claim = claims.observed.get(key)
        if claim is not None and key not in claims.bound_references:
            state.put(keys.key_of(claim), consumers.deallocate(claim))


def _claims_only_hold(state: ClusterState, hold: Hold, kept: frozenset[str]) -> Hold | None:
    """A copy of the hold that takes no room on its node, and has only the claims in `kept`. None if it has none."""
    # This hold would count as one more consumer, so it drops a claim that another hold keeps anyway.
    claims = tuple(
        each
        for each in hold.claims
        if each.reserves_devices
        and keys.observed_key(ResourceClaim.kind, each.key) in kept
        and sum(held.reserves_devices for held in state.index(ClaimIndex).holders(each.key).values()) == 1
    )
    bound = tuple(each for each in hold.bindings if keys.observed_key(PersistentVolumeClaim.kind, each.claim) in kept)
    if not claims and not bound:
        return None
    copies = tuple(each for each in hold.volume_claims if keys.key_of(each) in kept)
    return Hold(hold.pod, hold.node, hold.reservation, Phase.BOUND, claims=claims, volume_claims=copies, bindings=bound)
