"""Works out a commit's queueing hint from its changes. A change that is not known to be harmless counts as OTHER.

A hold is the room that Reserve keeps for one pod, and a pod is placed if it has one or is bound. The commit of a lease
call may have a state with only one reservation in it, so whatever the state lacks must lead to more events, not fewer.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from moorage_server.model.base import KubeObject
from moorage_server.model.claims import ResourceClaim, ResourceClaimTemplate
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.policies import DaemonSet, PodDisruptionBudget, PodGroup
from moorage_server.model.queues import QUEUE_KINDS, KueueWorkload
from moorage_server.model.slices import ResourceSlice
from moorage_server.plugins import group_resources
from moorage_server.plugins.group_resources.index import GroupIndex
from moorage_server.plugins.nominated_pods.index import NominationIndex
from moorage_server.plugins.volumes.index import STORAGE_KINDS
from moorage_server.scheduler.demand import same_settings
from moorage_server.scheduler.eviction import placed_on
from moorage_server.scheduler.hints.claims import note_claim, note_held_claims
from moorage_server.scheduler.hints.hint import Event, Hint
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import PodInfo, pod_info_of
from moorage_server.state.records import (
    Change,
    HeldRoom,
    Hold,
    MirrorStatus,
    NewestVersion,
    Preemptors,
    Reservation,
    Tombstone,
)

_IRRELEVANT = frozenset(
    {Reservation, Preemptors, Tombstone, NewestVersion, MirrorStatus, DaemonSet, PodDisruptionBudget}
)


def hint_of(changes: Sequence[Change], state: ClusterState) -> Hint:
    """The changes must be in the state."""
    hint, minor = Hint(), state.features.minor
    leaving: dict[str, list[PodInfo]] = {}
    arriving: list[PodInfo] = []
    for _, old, new in changes:
        kind = type(old if new is None else new)
        if kind in _IRRELEVANT:
            continue
        _NOTE_BY_KIND.get(kind, _note_other)(old, new, state, hint)
        if old is not None and (before := pod_info_of(old, minor)):
            leaving.setdefault(before.pod.meta.key, []).append(before)
        if after := pod_info_of(new, minor):
            arriving.append(after)
    # A bound pod takes the place of its hold, which is another record, so they are matched by the pod's name.
    for after in arriving:
        if same_name := leaving.get(after.pod.meta.key):
            _note_replacement(same_name.pop(), after, state, hint)
        else:
            _note_arrival(after, state, hint)
    for gone in leaving.values():
        for before in gone:
            hint.add(Event.ROOM_FREED, before.node)
    return hint


def _note_arrival(placed: PodInfo, state: ClusterState, hint: Hint) -> None:
    hint.add(Event.POD_PLACED)
    if placed.pod.volumes:
        hint.add(Event.VOLUMES_CHANGED)
    _note_room_of(placed.pod, state, hint)
    # A pod with a hold keeps no room on its nominated node.
    if nominated := state.index(NominationIndex).pods.get(placed.pod.meta.key):
        hint.add(Event.ROOM_FREED, nominated.nominated_node)


def _note_replacement(before: PodInfo, after: PodInfo, state: ClusterState, hint: Hint) -> None:
    old, new = before.pod, after.pod
    requests = dict(after.requests)
    if (
        (before.node, old.ports, old.topology, old.volumes) != (after.node, new.ports, new.topology, new.volumes)
        or any(requests.get(resource, 0) < amount for resource, amount in before.requests)
        or _frees_group_resources(before, after, state)
        or (before.hold is not None and before.hold.displaced and after.hold is not None and not after.hold.displaced)
    ):
        hint.add(Event.ROOM_FREED, before.node)
        _note_arrival(after, state, hint)
    if (old.meta.labels, old.meta.deleting) != (new.meta.labels, new.meta.deleting):
        hint.add(Event.POD_RELABELLED)
    if (old.meta.annotations, old.group) != (new.meta.annotations, new.group):
        hint.add(Event.GANG_CHANGED)


def _frees_group_resources(before: PodInfo, after: PodInfo, state: ClusterState) -> bool:
    if before.hold is not None:
        return bool(before.hold.groups) and before.hold.groups != state.index(GroupIndex).annotation_of(after)
    return group_resources.pod_annotation(before.pod) != group_resources.pod_annotation(after.pod)


def _note_hold(old: Hold | None, new: Hold | None, state: ClusterState, hint: Hint) -> None:
    if (old and old.claims) or (new and new.claims):
        note_held_claims(old, new, state, hint)
    if old is None:
        return
    if new is None or (new.displaced and not old.displaced) or old.groups != new.groups:
        hint.add(Event.ROOM_FREED, old.node)
        return
    if (old.bindings, old.volume_claims) != (new.bindings, new.volume_claims):
        hint.add(Event.VOLUMES_CHANGED)
    # A victim's claims accept no new consumer while a hold waits for them.
    if old.victims != new.victims and any(victim.claims for victim in old.victims):
        hint.add(Event.OBJECT_AVAILABLE)


def _note_pod(old: Pod | None, new: Pod | None, state: ClusterState, hint: Hint) -> None:
    """What a pod does to others while it is pending, and what may let the pod itself fit."""
    was_pending, is_pending = _is_pending(old), _is_pending(new)
    if was_pending != is_pending and not (new and new.node and not new.finished):
        hint.add(Event.GANG_CHANGED)
    if old is None or not was_pending:
        return
    if new is not None and is_pending:
        _note_pending_update(old, new, hint)
    if new is None or not is_pending or (new.meta.uid, new.nominated_node) != (old.meta.uid, old.nominated_node):
        _note_room_of(old, state, hint)
    if old.nominated_node and not _keeps_room_on_nominated_node(old, new, state):
        hint.add(Event.ROOM_FREED, old.nominated_node)


def _note_room_of(pod: Pod, state: ClusterState, hint: Hint) -> None:
    """The room that is held for a workload is free once one of its pods stops waiting."""
    for room in state.index(NominationIndex).rooms.listing(pod.meta.key):
        _note_held_room(room, None, state, hint)


def _note_held_room(old: HeldRoom | None, new: HeldRoom | None, state: ClusterState, hint: Hint) -> None:
    if old is not None and old.deadline and not old.keeps_as(new):
        hint.add(Event.ROOM_FREED)
        hint.nodes.update(old.nodes)


def _is_pending(pod: Pod | None) -> bool:
    return pod is not None and not (pod.node or pod.finished or pod.meta.deleting)


def _note_pending_update(old: Pod, new: Pod, hint: Hint) -> None:
    if old.claims != new.claims:
        # The status names the claims that were generated, or says that one is not needed.
        hint.add(Event.OTHER if any(entry.generated == "" for entry in new.claims) else Event.OBJECT_AVAILABLE)
    if _without_status(old) != _without_status(new):
        hint.add(Event.OTHER, old.nominated_node)


def _without_status(pod: Pod) -> Pod:
    claims = tuple([replace(entry, generated=None) for entry in pod.claims])
    meta = replace(pod.meta, resource_version=None)
    return replace(
        pod, meta=meta, packed=b"", claims=claims, nominated_node="", extended_claim="", extended_by_claim=frozenset()
    )


def _keeps_room_on_nominated_node(old: Pod, new: Pod | None, state: ClusterState) -> bool:
    if new is None or (old.meta.uid, old.requests) != (new.meta.uid, new.requests):
        return False
    if _is_pending(new) and new.nominated_node == old.nominated_node:
        return True
    same_rules = (old.meta.labels, old.ports, old.topology) == (new.meta.labels, new.ports, new.topology)
    return same_rules and not new.meta.deleting and placed_on(state, new.meta.key, new.meta.uid) == old.nominated_node


def _note_node(old: Node | None, new: Node | None, state: ClusterState, hint: Hint) -> None:
    if new is None:
        hint.add(Event.OTHER)
    elif (
        old is None
        or not same_settings(replace(old, ready=new.ready), new)
        or old.meta.labels != new.meta.labels
        or group_resources.node_groups(old) != group_resources.node_groups(new)
    ):
        hint.add(Event.OTHER, new.meta.name)


def _note_slice(old: ResourceSlice | None, new: ResourceSlice | None, state: ClusterState, hint: Hint) -> None:
    if old is None or new is None or not same_settings(old, new):
        hint.add(Event.OTHER)
        hint.pools.update((each.driver, each.pool) for each in (old, new) if each)


def _note_storage(old: KubeObject | None, new: KubeObject | None, state: ClusterState, hint: Hint) -> None:
    hint.add(Event.VOLUMES_CHANGED)


def _note_queue(old: KubeObject | None, new: KubeObject | None, state: ClusterState, hint: Hint) -> None:
    if old is None or new is None or not same_settings(old, new):
        hint.add(Event.OTHER)


def _note_workload(old: KueueWorkload | None, new: KueueWorkload | None, state: ClusterState, hint: Hint) -> None:
    if state.settings.enforces_queues and (old and old.admission) != (new and new.admission):
        hint.add(Event.OTHER)


def _note_other(old: object, new: object, state: ClusterState, hint: Hint) -> None:
    # Every job brings objects of these kinds, and no pod that refers to one is placed without it.
    is_new_reference = old is None and isinstance(new, (PodGroup, ResourceClaimTemplate))
    hint.add(Event.OBJECT_AVAILABLE if is_new_reference else Event.OTHER)


_NOTE_BY_KIND: dict[type, Any] = {
    Hold: _note_hold,
    HeldRoom: _note_held_room,
    Pod: _note_pod,
    Node: _note_node,
    ResourceClaim: note_claim,
    ResourceSlice: _note_slice,
    **dict.fromkeys(STORAGE_KINDS, _note_storage),
    **dict.fromkeys(QUEUE_KINDS, _note_queue),
    KueueWorkload: _note_workload,
}
