"""Taking pods out of a fork, as if they had been evicted and Kubernetes had cleaned up after them."""

from __future__ import annotations

from collections.abc import Iterable

from moorage_server.model.base import object_key
from moorage_server.model.claims import ResourceClaim
from moorage_server.model.pods import Pod
from moorage_server.model.storage import PersistentVolumeClaim
from moorage_server.plugins.dra import consumers
from moorage_server.plugins.dra.index.claims import ClaimIndex
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import Hold, Phase, Victim


def placed_on(state: ClusterState, key: str, uid: str) -> str:
    """The node on which a pod is bound or held, or nothing."""
    pod = state.observed_pod(key, uid)
    if pod is not None and pod.node and not pod.finished:
        return pod.node
    hold = state.holds.of_pod(key, uid)
    return hold.node if hold is not None and hold.phase is not Phase.BOUND else ""


def is_placed(state: ClusterState, key: str, uid: str) -> bool:
    return bool(placed_on(state, key, uid))


def observed_claims(state: ClusterState, pod: Pod) -> list[ResourceClaim]:
    """The observed claims that a pod refers to."""
    found = [state.index(ClaimIndex).observed.get(object_key(pod.meta.namespace, pod.extended_claim))]
    for entry in pod.claims:
        name = entry.claim or entry.generated
        named = state.index(ClaimIndex).observed.get(object_key(pod.meta.namespace, name)) if name else None
        found.append(named or state.index(ClaimIndex).generated_for(Pod.kind, pod.meta, entry.name))
    return list({claim.meta.key: claim for claim in found if claim is not None}.values())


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
    """Evict those that are placed, to the same effect in any order. `kept` is as for `evict`."""
    placed = [(key, uid) for key, uid in dict.fromkeys(pods) if is_placed(state, key, uid)]
    # A claim is deallocated when its last observed pod goes, so the holds on it must be gone by then.
    placed.sort(key=lambda ref: state.observed_pod(*ref) is not None)
    return tuple([evict(state, key, uid, kept) for key, uid in placed])


def evict(state: ClusterState, key: str, uid: str, kept: frozenset[str] = frozenset()) -> Victim:
    """Remove a pod and its hold, and deallocate each claim that it was the last to use. Only for forks.

    The claims in `kept`, from `named_claims`, keep what they have. A claim cannot have two allocations, so a pod that
    shares one with its victim could not hold another while the victim stays.
    """
    if hold := state.holds.of_pod(key, uid):
        state.put(keys.hold_key(hold), _remnant(state, hold, kept) if kept else None)
    pod = state.observed_pod(key, uid)
    if pod is None:
        return Victim(key, hold.pod.meta.uid if hold else uid)
    state.put(keys.key_of(pod), None)
    freed = []
    for claim in observed_claims(state, pod):
        record, book = keys.key_of(claim), state.index(ClaimIndex)
        if record in kept or book.holders(claim.meta.key) or claim.meta.key in book.named_by:
            left = consumers.clear_reservation(claim, pod)
        else:
            left = consumers.release(claim, pod) if consumers.in_use(claim) else consumers.deallocate(claim)
        if claim.allocation is not None and left.allocation is None:
            freed.append(claim.meta.key)
        state.put(record, left)
    return Victim(key, pod.meta.uid, tuple(freed))


def evict_victims(state: ClusterState, nominated: list[Hold]) -> None:
    """A victim's claims may outlast it for a while."""
    victims = dict.fromkeys(victim for hold in nominated for victim in hold.victims)
    evict_all(state, [(victim.key, victim.uid) for victim in victims], named_claims(hold.pod for hold in nominated))
    for key in {key for victim in victims for key in victim.claims}:
        if (claim := state.index(ClaimIndex).observed.get(key)) is not None and key not in state.index(
            ClaimIndex
        ).named_by:
            state.put(keys.key_of(claim), consumers.deallocate(claim))


def _remnant(state: ClusterState, hold: Hold, kept: frozenset[str]) -> Hold | None:
    """A hold that takes no room, and only keeps those claims."""
    # It counts as a consumer, so it leaves a claim to any other hold that keeps it.
    claims = tuple(
        each
        for each in hold.claims
        if each.keeps
        and keys.observed_key(ResourceClaim.kind, each.key) in kept
        and sum(held.keeps for held in state.index(ClaimIndex).holders(each.key).values()) == 1
    )
    bound = tuple(each for each in hold.bindings if keys.observed_key(PersistentVolumeClaim.kind, each.claim) in kept)
    if not claims and not bound:
        return None
    copies = tuple(each for each in hold.volume_claims if keys.key_of(each) in kept)
    return Hold(hold.pod, hold.node, hold.reservation, Phase.BOUND, claims, copies, bound)
