"""Taking pods out of a fork, as if they had been evicted and Kubernetes had cleaned up after them."""

from __future__ import annotations

from moorage_server.cluster import keys
from moorage_server.cluster.records import Phase, Victim
from moorage_server.cluster.state import ClusterState
from moorage_server.devices import consumers
from moorage_server.model.base import object_key
from moorage_server.model.claims import ResourceClaim
from moorage_server.model.pods import Pod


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
    found = [state.claims.observed.get(object_key(pod.meta.namespace, pod.extended_claim))]
    for entry in pod.claims:
        name = entry.claim or entry.generated
        named = state.claims.observed.get(object_key(pod.meta.namespace, name)) if name else None
        found.append(named or state.claims.generated_for(Pod.kind, pod.meta, entry.name))
    return list({claim.meta.key: claim for claim in found if claim is not None}.values())


def evict(state: ClusterState, key: str, uid: str) -> Victim:
    """Remove a pod and its hold, and deallocate each claim that it was the last to use. Only for forks."""
    if hold := state.holds.of_pod(key, uid):
        state.put(keys.hold_key(hold), None)
    pod = state.observed_pod(key, uid)
    if pod is None:
        return Victim(key, hold.pod.meta.uid if hold else uid)
    state.put(keys.key_of(pod), None)
    freed = []
    for claim in observed_claims(state, pod):
        left = consumers.clear_reservation(claim, pod)
        relied_on = consumers.in_use(left) or state.claims.holders(claim.meta.key)
        if left.allocation is not None and not relied_on:
            left = consumers.deallocate(left)
            freed.append(claim.meta.key)
        state.put(keys.key_of(claim), left)
    return Victim(key, pod.meta.uid, tuple(freed))
