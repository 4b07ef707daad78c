"""Lets pods take over the placeholders that were held for them.

A hold is the room that Reserve keeps for one pod. A placeholder is a hold for a member of a gang that did not exist
when the gang was placed, because its controller creates it only afterwards.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from functools import partial

from msgspec.structs import replace

from moorage_server.model.pods import Pod
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.index import MemberIndex
from moorage_server.plugins.gangs.markings.registry import has_same_constraints, is_marked, slot_of
from moorage_server.scheduler.avoided_devices import place_avoiding
from moorage_server.scheduler.cycle import place
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.eviction import is_placed
from moorage_server.scheduler.held_room import every_room, has_held_room
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask
from moorage_server.state.records import Hold


def placeholders_for(
    pods: Iterable[Pod], state: ClusterState, considered: Mask | None = None
) -> list[tuple[Pod, Hold]]:
    """Each pending pod that has a placeholder, with that hold. One that it can use comes before one that it cannot."""
    if not (by_slot := state.index(MemberIndex).placeholders):
        return []

    def order(hold: Hold) -> tuple[bool, str]:
        return not _usable_nodes(hold, state, considered).any(), hold.id

    free: dict[object, list[Hold]] = {}
    pairs = []
    for pod in pods:
        slot = slot_of(pod) if is_marked(pod) and not pod.gates else None
        if slot in by_slot and not is_placed(state, pod.meta.key, pod.meta.uid):
            if slot not in free:
                free[slot] = sorted(by_slot[slot].values(), key=order, reverse=True)
            if free[slot]:
                pairs.append((pod, free[slot].pop()))
    return pairs


def take_over(
    pairs: Iterable[tuple[Pod, Hold]], context: Context, considered: Mask | None, candidates: int, *, only_remove: bool
) -> dict[str, Decision]:
    """Remove the placeholders, and place each pod where its own was.

    A pod that does not fit there, or has markings that its placeholder lacked, gets no decision yet.
    """
    decisions = {}
    if context.defer_queued or has_held_room(context.state):
        # The gang had its turn when its placeholders were made.
        context = dataclasses.replace(context, defer_queued=False, usable_rooms=every_room(context.state))
    for pod, hold in pairs:
        context.budget.next_search()
        context.state.put(keys.hold_key(hold), None)
        # A placeholder that waits for victims has no room to hand over yet.
        if not only_remove and not hold.victims and has_same_constraints(pod, hold.pod):
            usable = _usable_nodes(hold, context.state, considered)
            decision = place_avoiding(context, partial(place, pod, context, usable, candidates), lambda each: [each])
            if decision.hold is not None:
                decisions[decision.key] = decision
    return decisions


def remove_displaced(placeholders: Iterable[Pod], state: ClusterState) -> list[Hold]:
    """Remove the holds that these new placeholders replace. They no longer fit, or the gang would have counted them."""
    holds = [hold for pod in placeholders for hold in state.holds.named(pod.meta.key) if hold.placeholder]
    for hold in holds:
        state.put(keys.hold_key(hold), None)
    return holds


def mark_placeholders(decisions: Iterable[Decision], state: ClusterState) -> Iterator[Decision]:
    """Mark the holds of these decisions as placeholders. A refusal is dropped, as no caller asked about its pod."""
    for decision in decisions:
        if decision.hold is not None:
            decision.hold = replace(decision.hold, placeholder=True)
            state.put(keys.hold_key(decision.hold), decision.hold)
            yield decision


def _usable_nodes(hold: Hold, state: ClusterState, considered: Mask | None) -> Mask:
    nodes = state.nodes.named([] if hold.displaced else [hold.node])
    return nodes if considered is None else nodes & considered
