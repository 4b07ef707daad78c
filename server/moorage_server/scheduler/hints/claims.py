"""The part of a commit's queueing hint that comes from ResourceClaims, and from the claims of holds.

A hold is the room that Reserve keeps for one pod. A claim's devices pass from its hold to its own status when the pod
is bound, which frees nothing. So an old record's allocation is compared with the one that counts after the commit.
"""

from __future__ import annotations

from moorage_server.model.base import object_key
from moorage_server.model.claims import Allocation, ResourceClaim, ResourceClaimTemplate
from moorage_server.model.pods import Pod
from moorage_server.plugins.dra.index.claims import ClaimIndex, generated_owner
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.scheduler.eviction import is_placed
from moorage_server.scheduler.hints.hint import Event, Hint
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import Hold


def note_held_claims(old: Hold | None, new: Hold | None, state: ClusterState, hint: Hint) -> None:
    before, after = old.claims if old else (), new.claims if new else ()
    if before == after:
        return
    # A generated claim changes its key when the one that Kubernetes made is observed.
    renamed = {held.entry: held.key for held in after if held.told_name}
    for held in before:
        if held.reserves_devices:
            _note_if_freed(held.allocation, renamed.get(held.entry, held.key), state, hint)
    keys_before, keys_after = ({held.key for held in claims if not held.generated} for claims in (before, after))
    if keys_before - keys_after:
        hint.add(Event.ROOM_FREED)
    for held in after:
        if held.copy is not None and old is None and not (held.generated and new and not new.pod.group):
            hint.add(Event.OBJECT_AVAILABLE)
    # Another pod of a shared claim could have had these devices too, but may have been offered costlier ones.
    if keys_after - keys_before and state.index(DeviceIndex).takes_node_resources:
        hint.add(Event.ROOM_FREED)


def note_claim(old: ResourceClaim | None, new: ResourceClaim | None, state: ClusterState, hint: Hint) -> None:
    if old is not None and old.allocation is not None:
        _note_if_freed(old.allocation, old.meta.key, state, hint)
    if new is None:
        # The pod that it was generated for gets one from its template instead.
        hint.add(Event.ROOM_FREED)
        return
    if old is None:
        hint.add(Event.OTHER if _differs_from_template(new, state) else Event.OBJECT_AVAILABLE)
    elif _settings(old) != _settings(new):
        hint.add(Event.OTHER)
    elif old.reserved_for and old.reserved_for != new.reserved_for:
        hint.add(Event.OBJECT_AVAILABLE)
    if new.allocation is not None and (old is None or old.allocation != new.allocation):
        _note_allocation(new, new.allocation, state, hint)


def _settings(claim: ResourceClaim) -> tuple[object, ...]:
    return claim.meta.uid, claim.meta.deleting, claim.spec, claim.unsupported_status, generated_owner(claim)


def _note_allocation(claim: ResourceClaim, allocation: Allocation, state: ClusterState, hint: Hint) -> None:
    """Another scheduler may give a claim devices that Moorage would not, and a pod with that claim then needs none."""
    held = state.index(ClaimIndex).holders(claim.meta.key).values()
    if held and all(_is_same(each.allocation, allocation) for each in held):
        return
    owner = _owning_pod(claim, state)
    if owner is None or not is_placed(state, owner.meta.key, owner.meta.uid):
        hint.add(Event.CLAIM_ALLOCATED)
    for each in held:
        _note_if_freed(each.allocation, claim.meta.key, state, hint)


def _note_if_freed(allocation: Allocation, key: str, state: ClusterState, hint: Hint) -> None:
    current = state.index(ClaimIndex).allocations.get(key)
    if current is None or not _is_same(allocation, current):
        hint.add(Event.ROOM_FREED)
        hint.pools.update((result.driver, result.pool) for result in allocation.results)


def _is_same(one: Allocation, other: Allocation) -> bool:
    def effect(allocation: Allocation) -> tuple[object, ...]:
        results = sorted(
            (r.driver, r.pool, r.device, r.admin, r.consumed, r.consumed_counters, r.unsupported)
            for r in allocation.results
        )
        return results, allocation.node_selector, allocation.unsupported

    return one is other or effect(one) == effect(other)


def _owning_pod(claim: ResourceClaim, state: ClusterState) -> Pod | None:
    """The pod that Kubernetes generated the claim for, if the cluster has it."""
    if (generated := generated_owner(claim)) is None or generated[0].kind != Pod.kind:
        return None
    owner, _ = generated
    return state.observed_pod(object_key(claim.meta.namespace, owner.name), owner.uid)


def _differs_from_template(claim: ResourceClaim, state: ClusterState) -> bool:
    """Whether a generated claim asks for something else than the template from which its pod was judged so far."""
    pod, generated = _owning_pod(claim, state), generated_owner(claim)
    if pod is None or generated is None or pod.node:
        return False
    names = (object_key(pod.meta.namespace, entry.template) for entry in pod.claims if entry.name == generated[1])
    templates = filter(None, map(state.objects(ResourceClaimTemplate).get, names))
    return any(template.spec != claim.spec for template in templates)
