"""Finds the holds that no longer fit after a change in the cluster, and marks them as displaced.

A hold is the room that Reserve keeps for a pod. It can lose that room, for example when another scheduler binds a pod
to the same node. A displaced hold cannot be confirmed or renewed, so its owner learns that it must reserve again. A
nominated hold is one that waits for preemption victims to go. A hold is leased while it can still expire, and confirmed
once its owner has bound the pod. Changes inside `state.fork()` are undone at the end of the block.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from msgspec.structs import replace

from moorage_server.plugins.registry import PLUGINS
from moorage_server.scheduler.eviction import evict_victims, is_placed
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import Hold, Phase, Victim


def flag_displaced(state: ClusterState, hold_ids: Iterable[str]) -> None:
    """Check the holds with these ids, and mark enough of them that the others fit.

    The choice is greedy, so it may mark more than the fewest possible. Leased holds are displaced before confirmed
    ones, and recently written ones before older ones.
    """
    holds = [hold for hold_id in hold_ids if (hold := state.holds.by_id.get(hold_id)) and hold.phase is not Phase.BOUND]
    # LEASED sorts before CONFIRMED. A hold that is not committed yet has no version, and counts as the newest.
    holds.sort(key=lambda hold: (hold.phase, -state.versions.get(keys.hold_key(hold), 2**63), hold.id))
    nominated = [hold for _, hold in sorted(state.holds.nominated.items())] if holds else []
    # First, an ordinary hold must fit now: the victims are still there, and the nominated pods have not started.
    if nominated:
        with state.fork():
            _remove(state, nominated)
            displaced = _remove_failing(state, holds)
        _save_marked(state, displaced)
    # Second, every hold must fit once the victims are gone and the nominated pods have started.
    with state.fork():
        _remove(state, [hold for hold in nominated if hold.displaced])
        evict_victims(state, [hold for hold in nominated if not hold.displaced])
        displaced = _remove_failing(state, holds)
    _save_marked(state, displaced)


def why_holds_wait(state: ClusterState, holds: Iterable[Hold]) -> dict[str, str]:
    """For those of these holds that are nominated and cannot start now, why not, by id."""

    @cache
    def remaining(victims: tuple[Victim, ...]) -> str:
        return ", ".join([victim.key for victim in victims if is_placed(state, victim.key, victim.uid)][:10])

    causes, victims_gone = {}, []
    for hold in (hold for hold in holds if hold.victims):
        if hold.displaced:
            causes[hold.id] = f"it is displaced: {hold.displaced}"
        elif names := remaining(hold.victims):
            causes[hold.id] = f"its victims remain: {names}"
        else:
            victims_gone.append(hold)
    if not victims_gone:
        return causes
    with state.fork():
        # The other nominated holds have not started either, so they do not count.
        _remove(state, list(state.holds.nominated.values()))
        for hold in victims_gone:
            state.put(keys.hold_key(hold), hold)
            if cause := why_hold_fails(state, hold):
                causes[hold.id] = f"its room is not free yet: {cause}"
            _remove(state, [hold])
    return causes


def why_holds_fail_later(state: ClusterState, holds: Iterable[Hold]) -> str | None:
    """Why one of these holds, which are in the state, would not fit once all the nominated pods have started."""
    with state.fork():
        evict_victims(state, [hold for _, hold in sorted(state.holds.nominated.items()) if not hold.displaced])
        return next(filter(None, (why_hold_fails(state, hold) for hold in holds)), None)


def why_hold_fails(state: ClusterState, hold: Hold) -> str | None:
    """Why a hold that is in the state does not fit there. None if it does."""
    node = state.nodes.find(hold.node)
    if node is None:
        return f"node {hold.node} was deleted"
    for plugin in PLUGINS:
        if cause := plugin.check_hold(state, node, hold):
            return cause
    return None


def _remove_failing(state: ClusterState, to_check: list[Hold]) -> list[Hold]:
    """Remove from the state those of these holds that do not fit. Returns marked copies of the newly displaced ones."""
    current = (state.holds.by_id.get(hold.id) for hold in to_check)
    holds = [hold for hold in current if hold is not None and hold.phase is not Phase.BOUND]
    _remove(state, [hold for hold in holds if hold.displaced])
    if not (failing := [hold for hold in holds if not hold.displaced and why_hold_fails(state, hold)]):
        return []
    # A hold that is displaced already must not displace another. Finding them all means reading every decoded hold,
    # as no displaced one is left undecoded, so it is done only after some hold has failed.
    _remove(state, [hold for hold in state.holds.by_id.decoded.values() if hold.displaced])
    removed = []
    for hold in failing:
        if why_hold_fails(state, hold):
            removed.append(hold)
            _remove(state, [hold])
    # Removing a later hold may have made room for an earlier one, so try to put each back.
    displaced = []
    for hold in reversed(removed):
        state.put(keys.hold_key(hold), hold)
        if cause := why_hold_fails(state, hold):
            displaced.append(replace(hold, displaced=cause))
            _remove(state, [hold])
    return displaced


def _remove(state: ClusterState, holds: list[Hold]) -> None:
    for hold in holds:
        state.put(keys.hold_key(hold), None)


def _save_marked(state: ClusterState, displaced: list[Hold]) -> None:
    """Write the marked copies. Call it after the fork has ended, which put the unmarked holds back."""
    for hold in displaced:
        state.put(keys.hold_key(hold), hold)
