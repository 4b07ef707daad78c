"""Recheck: tells a scheduler from the commits' hints whether it is worth trying a refused pod again.

A refusal counts each node under the first rule that it fails. The pod fits nowhere until one of those failures has been
resolved, so the refusal's reason codes are enough to tell which changes matter.
"""

from __future__ import annotations

from collections.abc import Collection

from moorage_server.model.nodes import Node
from moorage_server.model.reasons import CauseCode
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.scheduler.hints.hint import Event, Hint
from moorage_server.state.cluster_state import ClusterState

MAX_COMMITS, MAX_BYTES = 1000, 16 << 20
"""Beyond these, Recheck says that the pod may fit. Trying it again then costs less than reading the log."""
_ALL = frozenset(CauseCode)
_NOT_CAUSED_BY_PODS = {
    CauseCode.NO_NODES,
    CauseCode.SCHEDULING_GATE,
    CauseCode.NODE_NAME,
    CauseCode.NODE_UNSCHEDULABLE,
    CauseCode.TAINT,
    CauseCode.NODE_SELECTOR,
    CauseCode.NODE_AFFINITY,
    CauseCode.NOT_CONSIDERED,
    CauseCode.MISSING_OBJECT,
}
_RESOLVES: dict[int, Collection[CauseCode]] = {
    Event.ROOM_FREED: _ALL - _NOT_CAUSED_BY_PODS,
    Event.POD_PLACED: {CauseCode.POD_AFFINITY, CauseCode.TOPOLOGY_SPREAD},
    Event.POD_RELABELLED: {
        CauseCode.POD_AFFINITY,
        CauseCode.POD_ANTI_AFFINITY,
        CauseCode.TOPOLOGY_SPREAD,
        CauseCode.QUOTA,
    },
    Event.GANG_CHANGED: (),
    Event.OBJECT_AVAILABLE: {CauseCode.MISSING_OBJECT, CauseCode.CLAIM_UNAVAILABLE},
    Event.CLAIM_ALLOCATED: {CauseCode.DEVICES, CauseCode.CLAIM_UNAVAILABLE, CauseCode.MISSING_OBJECT},
    Event.VOLUMES_CHANGED: {
        CauseCode.MISSING_OBJECT,
        CauseCode.VOLUME_UNAVAILABLE,
        CauseCode.VOLUME_IN_USE,
        CauseCode.VOLUME_LIMIT,
        CauseCode.VOLUME_TOPOLOGY,
        CauseCode.VOLUME_BINDING,
    },
}
"""Any other event, such as one that a later release has added, may resolve every code."""


def may_help(hint: Hint, codes: Collection[CauseCode]) -> bool:
    """Whether the changes could resolve a refusal with these codes. No codes stand for any."""
    # A gang's refusal does not list the reasons of all its members.
    if not codes or CauseCode.GANG in codes:
        return bool(hint.events)
    return any(code in _RESOLVES.get(event, _ALL) for event in hint.events for code in codes)


def nodes_with_more_room(hint: Hint, state: ClusterState) -> list[str]:
    if Event.UNKNOWN in hint.events:
        return sorted(state.objects(Node))
    names = hint.nodes | state.index(DeviceIndex).nodes_reaching(hint.pools)
    return sorted(filter(state.nodes.find, names))
