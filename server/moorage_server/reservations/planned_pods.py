"""Finds the pods that a held plan's placeholders are for.

A hold is the room that Reserve keeps for one pod. A held plan has a placeholder hold for each pod that it makes room
for, under that pod's name, and one for the replacement of each pod that it moves. The moved pod is the predecessor.
"""

from __future__ import annotations

from collections.abc import Iterable

from moorage_server.model.base import same_uid
from moorage_server.model.call_errors import PreconditionFailed
from moorage_server.model.pods import Pod
from moorage_server.model.queues import QUEUE_LABEL
from moorage_server.scheduler.eviction import is_placed
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import Hold

_HASH_LABELS = frozenset({"pod-template-hash", "controller-revision-hash"})
"""The pods that Moorage makes from a workload have other values for these than its controller gives them."""


def places_for(pods: Iterable[Pod], state: ClusterState) -> dict[str, Hold]:
    """By pod key, the placeholder that each of these pods may take over, if it has one."""
    places: dict[str, Hold] = {}
    free: dict[str, list[Hold]] = {}
    for hold in state.holds.planned.values():
        free.setdefault(hold.pod.meta.namespace, []).append(hold)
    others = []
    for pod in (pod for pod in pods if pod.meta.namespace in free and not pod.gates):
        if own := own_placeholder(state, pod):
            places[pod.meta.key] = own
        elif not is_placed(state, pod.meta.key, pod.meta.uid):
            others.append(pod)
    taken = {hold.id for hold in places.values()}
    for pod in others:
        matching = [hold for hold in free[pod.meta.namespace] if hold.id not in taken and _stands_for(hold, pod, state)]
        if best := min(matching, key=lambda hold: _rank(hold, pod, state), default=None):
            places[pod.meta.key] = best
            taken.add(best.id)
    return places


def own_placeholder(state: ClusterState, pod: Pod) -> Hold | None:
    """The placeholder that has the pod's own name, because the plan makes room for it."""
    hold = state.holds.of_pod(pod.meta.key, pod.meta.uid)
    return hold if hold is not None and hold.keeps_planned_place and not hold.replaces else None


def refuse_second_plan(pods: Iterable[Pod], state: ClusterState) -> None:
    """Their placeholders would make these pods look placed, although the first plan's moves may never be made."""
    for pod in pods:
        if hold := own_placeholder(state, pod):
            raise PreconditionFailed(
                f"reservation {hold.reservation} holds a plan for {pod.meta.key} already; carry it out, or release it"
            )


def predecessor_runs(hold: Hold, state: ClusterState) -> bool:
    """Whether the hold is a destination whose pod is not known to be evicted yet."""
    pod = state.observed_pod(*hold.replaces) if hold.replaces else None
    return pod is not None and not (pod.meta.deleting or pod.finished)


def takes_the_same(pod: Pod, other: Pod) -> bool:
    """Whether two pods ask the same of a node and of their queue."""

    def needs(each: Pod) -> object:
        claims = [(entry.name, entry.claim, entry.template) for entry in each.claims]
        return each.requests, claims, each.ports, each.node, each.meta.labels.get(QUEUE_LABEL)

    return needs(pod) == needs(other)


def _stands_for(hold: Hold, pod: Pod, state: ClusterState) -> bool:
    labels, held = pod.meta.labels, hold.pod
    if hold.replaces is None:
        # A pod without a UID came from a workload's manifest, and its controller gives the real pod another name.
        wanted = {key: value for key, value in held.meta.labels.items() if key not in _HASH_LABELS}
        is_unnamed = not held.meta.uid and state.observed_pod(held.meta.key, "") is None
        return is_unnamed and bool(wanted) and wanted.items() <= labels.items() and takes_the_same(pod, held)
    (key, uid), own, theirs = hold.replaces, pod.meta.controller, held.meta.controller
    if pod.meta.uid == uid or (own and (own.kind, own.name)) != (theirs and (theirs.kind, theirs.name)):
        return False
    # A mirror reports pods in order, so an eviction is known before its replacement is. Until the mirror has reported
    # this pod, it may be either the replacement or a further replica.
    is_unreported = state.settings.mirrored and state.observed_pod(pod.meta.key, pod.meta.uid) is None
    if predecessor_runs(hold, state) and not is_unreported:
        return False
    if pod.meta.key == key:
        return True
    if own is None or theirs is None or own.kind == "StatefulSet" or not same_uid(own.uid, theirs.uid):
        return False
    # A running pod may have gained labels. One with another value, such as an index, marks another pod.
    same_labels = all(held.meta.labels.get(name, value) == value for name, value in labels.items())
    return same_labels and takes_the_same(pod, held)


def _rank(hold: Hold, pod: Pod, state: ClusterState) -> tuple[bool, bool, int, str]:
    has_same_name = hold.replaces is not None and hold.replaces[0] == pod.meta.key
    position = state.holds.reservations[hold.reservation].holds.index(hold.id)
    return not has_same_name, predecessor_runs(hold, state), position, hold.id
