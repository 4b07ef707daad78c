"""Whether a hold still has what it relied on, now that something else has been observed."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from moorage_server import groups
from moorage_server.cluster import keys
from moorage_server.cluster.node_table import NodeState
from moorage_server.cluster.records import Hold, Phase
from moorage_server.cluster.state import ClusterState
from moorage_server.constraints import ports
from moorage_server.devices import consumers
from moorage_server.model.quantity import format_amount
from moorage_server.placement.eviction import evict


def flag_displaced(state: ClusterState, suspects: Iterable[str]) -> None:
    """Flag as few of these holds as let the others stand: leased before confirmed, and the newest first."""
    holds = [hold for hold_id in suspects if (hold := state.holds.by_id.get(hold_id)) and hold.phase is not Phase.BOUND]
    holds.sort(key=lambda hold: (hold.phase, -state.versions.get(keys.hold_key(hold), 2**63), hold.id))
    displaced = []
    with state.fork():
        for hold in holds:
            _set_aside(state, hold)
        for hold in holds:
            if not hold.displaced and hold.id in state.holds.by_id and (cause := obstacle(state, hold)):
                displaced.append(replace(hold, displaced=cause))
                state.put(keys.hold_key(hold), None)
    for hold in displaced:
        state.put(keys.hold_key(hold), hold)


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


def _set_aside(state: ClusterState, hold: Hold) -> None:
    """Take out what will not run: a hold that is displaced already, and a nominated hold's victims."""
    if hold.displaced:
        state.put(keys.hold_key(hold), None)
        return
    for victim in hold.victims:
        evict(state, victim.key, victim.uid)
        for claim in filter(None, map(state.claims.observed.get, victim.claims)):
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
