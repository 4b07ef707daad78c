"""Whether a hold still has what it relied on, now that something else has been observed."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from moorage_server.plugins.registry import PLUGINS
from moorage_server.scheduler.eviction import evict_victims
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import Hold, Phase


def flag_displaced(state: ClusterState, suspects: Iterable[str]) -> None:
    """Flag as few of these holds as let the others stand: leased before confirmed, and the newest first."""
    holds = [hold for hold_id in suspects if (hold := state.holds.by_id.get(hold_id)) and hold.phase is not Phase.BOUND]
    holds.sort(key=lambda hold: (hold.phase, -state.versions.get(keys.hold_key(hold), 2**63), hold.id))
    nominated = [hold for _, hold in sorted(state.holds.nominated.items())] if holds else []
    # A hold without victims must fit now, beside other holds' victims. Every hold must fit once they are gone.
    if nominated:
        with state.fork():
            _remove(state, nominated)
            displaced = _displace(state, holds)
        _flag(state, displaced)
    with state.fork():
        _remove(state, [hold for hold in nominated if hold.displaced])
        evict_victims(state, [hold for hold in nominated if not hold.displaced])
        displaced = _displace(state, holds)
    _flag(state, displaced)


def why_nominated_hold_fails(state: ClusterState, hold: Hold) -> str | None:
    """Why a nominated hold cannot start now. Others that are still nominated have not started, and do not count."""
    with state.fork():
        _remove(state, [other for other in state.holds.nominated.values() if other.id != hold.id])
        return why_hold_fails(state, hold)


def why_hold_fails(state: ClusterState, hold: Hold) -> str | None:
    """Why a hold that the state counts does not fit in it."""
    node = state.nodes.find(hold.node)
    if node is None:
        return f"node {hold.node} was deleted"
    for plugin in PLUGINS:
        if cause := plugin.check_hold(state, node, hold):
            return cause
    return None


def _displace(state: ClusterState, suspects: list[Hold]) -> list[Hold]:
    """Take out the suspects that will not run, and return those of them that are not flagged yet."""
    current = (state.holds.by_id.get(hold.id) for hold in suspects)
    holds = [hold for hold in current if hold is not None and hold.phase is not Phase.BOUND]
    _remove(state, [hold for hold in holds if hold.displaced])
    if not (hindered := [hold for hold in holds if not hold.displaced and why_hold_fails(state, hold)]):
        return []
    _remove(state, [hold for hold in state.holds.by_id.values() if hold.displaced])
    taken_out = []
    for hold in hindered:
        if why_hold_fails(state, hold):
            taken_out.append(hold)
            _remove(state, [hold])
    # One that went later may have made room for one that went before it.
    displaced = []
    for hold in reversed(taken_out):
        state.put(keys.hold_key(hold), hold)
        if cause := why_hold_fails(state, hold):
            displaced.append(replace(hold, displaced=cause))
            _remove(state, [hold])
    return displaced


def _remove(state: ClusterState, holds: list[Hold]) -> None:
    for hold in holds:
        state.put(keys.hold_key(hold), None)


def _flag(state: ClusterState, displaced: list[Hold]) -> None:
    for hold in displaced:
        state.put(keys.hold_key(hold), hold)
