"""Whether a hold still has what it relied on, now that something else has been observed."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from moorage_server.model.quantity import format_amount
from moorage_server.plugins import group_resources as groups
from moorage_server.plugins.dra import consumers
from moorage_server.plugins.node_ports import ports
from moorage_server.scheduler.eviction import evict_all, named_claims
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import NodeState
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
        _evict_victims(state, [hold for hold in nominated if not hold.displaced])
        displaced = _displace(state, holds)
    _flag(state, displaced)


def obstacle_to_nominated(state: ClusterState, hold: Hold) -> str | None:
    """Why a nominated hold cannot start now. Others that are still nominated have not started, and do not count."""
    with state.fork():
        _remove(state, [other for other in state.holds.nominated.values() if other.id != hold.id])
        return obstacle(state, hold)


def obstacle(state: ClusterState, hold: Hold) -> str | None:
    """Why a hold that the state counts does not fit in it."""
    node = state.nodes.find(hold.node)
    if node is None:
        return f"node {hold.node} was deleted"
    return (
        _overfull(node, hold)
        or _port_taken(node, hold)
        or _devices_taken(state, hold)
        or _groups_taken(state, node, hold)
        or (state.volumes.conflict(hold) if hold.pod.volumes else None)
    )


def _displace(state: ClusterState, suspects: list[Hold]) -> list[Hold]:
    """Take out the suspects that will not run, and return those of them that are not flagged yet."""
    current = (state.holds.by_id.get(hold.id) for hold in suspects)
    holds = [hold for hold in current if hold is not None and hold.phase is not Phase.BOUND]
    _remove(state, [hold for hold in holds if hold.displaced])
    if not (hindered := [hold for hold in holds if not hold.displaced and obstacle(state, hold)]):
        return []
    _remove(state, [hold for hold in state.holds.by_id.values() if hold.displaced])
    taken_out = []
    for hold in hindered:
        if obstacle(state, hold):
            taken_out.append(hold)
            _remove(state, [hold])
    # One that went later may have made room for one that went before it.
    displaced = []
    for hold in reversed(taken_out):
        state.put(keys.hold_key(hold), hold)
        if cause := obstacle(state, hold):
            displaced.append(replace(hold, displaced=cause))
            _remove(state, [hold])
    return displaced


def _remove(state: ClusterState, holds: list[Hold]) -> None:
    for hold in holds:
        state.put(keys.hold_key(hold), None)


def _flag(state: ClusterState, displaced: list[Hold]) -> None:
    for hold in displaced:
        state.put(keys.hold_key(hold), hold)


def _evict_victims(state: ClusterState, nominated: list[Hold]) -> None:
    """A victim's claims may outlast it for a while."""
    victims = dict.fromkeys(victim for hold in nominated for victim in hold.victims)
    evict_all(state, [(victim.key, victim.uid) for victim in victims], named_claims(hold.pod for hold in nominated))
    for key in {key for victim in victims for key in victim.claims}:
        if (claim := state.claims.observed.get(key)) is not None and key not in state.claims.named_by:
            state.put(keys.key_of(claim), consumers.deallocate(claim))


def _overfull(node: NodeState, hold: Hold) -> str | None:
    for resource, _ in (("pods", 1), *node.pods[keys.hold_key(hold)].requests):
        requested, allocatable = node.requested[resource], node.existing.allocatable.get(resource, 0)
        if requested > allocatable:
            amounts = f"{format_amount(resource, requested)} requested of {format_amount(resource, allocatable)}"
            return f"node {node.name} no longer has room for it ({resource}: {amounts})"
    return None


def _port_taken(node: NodeState, hold: Hold) -> str | None:
    rivals = [
        (resident.pod.meta.key, ports.describe(port))
        for port in hold.pod.ports
        for resident in node.pods.values()
        if resident.hold is not hold and any(ports.clash(port, used) for used in resident.pod.ports)
    ]
    return "pod {} took host port {}".format(*min(rivals)) if rivals else None


def _devices_taken(state: ClusterState, hold: Hold) -> str | None:
    for claim in hold.claims:
        observed = state.claims.observed.get(claim.key)
        if claim.keeps and not (observed and observed.allocation) and (cause := state.devices.conflict(claim.key)):
            return f"claim {claim.key}: {cause}"
    return None


def _groups_taken(state: ClusterState, node: NodeState, hold: Hold) -> str | None:
    if not hold.groups:
        return None
    if (found := state.groups.on(node)) is None:
        return f"node {node.name} no longer has group resources"
    offered, used = found
    lost = set(groups.overdrawn(offered, used)) & {name for name, _ in groups.charge(offered, hold.groups)}
    return f"node {node.name} no longer has {min(lost)} for it" if lost else None
