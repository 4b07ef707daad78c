"""Which guards a set of changes reads and bumps.

A decision must still be valid when it commits. The store refuses a commit if another has bumped a guard that it read.
Guards are worked out here from the changes themselves, so that no operation can forget one:

- What a change *takes* (a record, a node's room, a pool, a claim, a volume) is both read and bumped.
- What it only *announces* (room given back, new configuration, a pod that others may select) is bumped.

An operation adds only what it read without changing. A record's key serves as its guard; a hold shares its pod's.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

from moorage_server.model.base import KubeObject, object_key
from moorage_server.model.claims import Allocation, DeviceClass, ResourceClaim
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.policies import Namespace, PriorityClass, RuntimeClass
from moorage_server.model.slices import DeviceTaintRule, ResourceSlice
from moorage_server.model.storage import CSINode, VolumeAttachment
from moorage_server.plugins.dra.index.claims import made_for
from moorage_server.plugins.pod_topology import conflict_keys as topology_guards
from moorage_server.plugins.volumes import conflict_keys as volume_guards
from moorage_server.state import keys
from moorage_server.state.cluster_state import STORAGE_KINDS, Change, resident_of
from moorage_server.state.node_table import Resident
from moorage_server.state.records import Hold, Reservation, Settings, Tombstone

CONFIGURATION = "configuration"
"""Read by every placement."""

_CONFIGURING = (DeviceClass, DeviceTaintRule, Namespace, PriorityClass, RuntimeClass, Settings)


def node_guard(name: str) -> str:
    return keys.observed_key(Node.kind, name)


def pod_guard(key: str) -> str:
    return keys.observed_key(Pod.kind, key)


def claim_guard(key: str) -> str:
    return keys.observed_key(ResourceClaim.kind, key)


def pool_guard(driver: str, pool: str) -> str:
    return f"pool/{driver}/{pool}"


def group_guard(namespace: str, name: str) -> str:
    """Bumped when a member of a PodGroup is placed, since the first one settles the group's domain."""
    return f"members/{namespace}/{name}"


def request_guard(owner: str, request_id: str) -> str:
    # repr keeps a caller's text on one line, and keeps the two parts apart.
    return f"request/{(owner, request_id)!r}"


class Guards:
    __slots__ = ("announced", "taken")

    def __init__(self, changes: Iterable[Change]) -> None:
        self.taken: set[str] = set()
        self.announced: set[str] = set()
        for key, old, new in changes:
            either = old if new is None else new
            if isinstance(either, Hold):
                self._hold(old if isinstance(old, Hold) else None, new if isinstance(new, Hold) else None)
                continue
            self.taken.add(key)
            if isinstance(either, Reservation):
                if either.request_id:
                    self.taken.add(request_guard(either.owner, either.request_id))
            elif isinstance(either, Tombstone):
                self.taken.add(keys.buried_key(key))
            elif isinstance(either, _CONFIGURING):
                self.announced.add(CONFIGURATION)
            elif isinstance(either, KubeObject):
                self._object(either, cast("KubeObject | None", old), cast("KubeObject | None", new))

    def _hold(self, old: Hold | None, new: Hold | None) -> None:
        self._resident(resident_of(old), resident_of(new))
        unchanged = old and new and (old.claims, old.bindings) == (new.claims, new.bindings)
        for hold in (old, new):
            if hold is None:
                continue
            self.taken.add(pod_guard(hold.pod.meta.key))
            self.taken.add(keys.reservation_key(hold.reservation))
            if unchanged:
                continue
            for claim in hold.claims:
                self.taken.add(claim_guard(claim.key))
                self._allocation(claim.allocation)
            if hold.bindings or hold.volume_claims:
                self.announced.update(volume_guards.bumped_by_hold(hold))

    def _resident(self, old: Resident | None, new: Resident | None) -> None:
        if old and new and footprint(old) == footprint(new):
            return
        if old:
            self.announced.add(node_guard(old.node))
            self.announced.update(topology_guards.bumped_by_pod(old.pod, arriving=False))
            if old.pod.volumes:
                self.announced.update(volume_guards.bumped_by_pod(old.pod))
        if new:
            self.taken.add(node_guard(new.node))
            self.announced.update(topology_guards.bumped_by_pod(new.pod, arriving=True))
            if new.pod.group:
                self.announced.add(group_guard(new.pod.meta.namespace, new.pod.group))
            if new.pod.volumes:
                # The volume rule says what a hold reads. An observed pod must see the holds that it displaces.
                (self.announced if new.hold else self.taken).update(volume_guards.bumped_by_pod(new.pod))

    def _object(self, either: KubeObject, old: KubeObject | None, new: KubeObject | None) -> None:
        if isinstance(either, Pod):
            self._resident(resident_of(old), resident_of(new))
        elif isinstance(either, Node):
            self._node(old if isinstance(old, Node) else None, new if isinstance(new, Node) else None)
        elif isinstance(either, STORAGE_KINDS):
            self.taken.update(volume_guards.bumped_by_object(old, new))
        for version in (old, new):
            if isinstance(version, ResourceSlice):
                self._slice(version)
            elif isinstance(version, ResourceClaim):
                self._claim(version)
            elif isinstance(version, CSINode):
                self.taken.add(node_guard(version.meta.name))
            elif isinstance(version, VolumeAttachment):
                self.taken.add(node_guard(version.node))

    def _node(self, old: Node | None, new: Node | None) -> None:
        # New labels move the node's pods into other topology domains, where they may repel any pod.
        if new and (old is None or old.meta.labels != new.meta.labels):
            self.announced.add(CONFIGURATION)
        if old is None or new is None or (old.meta.labels, old.taints) != (new.meta.labels, new.taints):
            self.announced.add(topology_guards.NODE_SET)

    def _slice(self, piece: ResourceSlice) -> None:
        self.taken.add(pool_guard(piece.driver, piece.pool))
        # Mode All depends on every pool that reaches a node, including those that it takes nothing from.
        if piece.reach and piece.reach.node:
            self.taken.add(node_guard(piece.reach.node))
        else:
            self.announced.add(CONFIGURATION)

    def _claim(self, claim: ResourceClaim) -> None:
        if claim.allocation:
            self._allocation(claim.allocation)
        if made := made_for(claim):
            self.taken.add(keys.observed_key(made[0].kind, object_key(claim.meta.namespace, made[0].name)))

    def _allocation(self, allocation: Allocation) -> None:
        for result in allocation.results:
            self.taken.add(pool_guard(result.driver, result.pool))


def footprint(resident: Resident) -> tuple[object, ...]:
    """What other decisions can see of a placed pod. A change of status alone conflicts with nothing."""
    pod = resident.pod
    meta = pod.meta
    return (
        (resident.node, resident.requests, resident.hold.groups if resident.hold else None),
        (meta.labels, meta.annotations, meta.deleting, pod.ports, pod.topology, pod.volumes),
    )
