"""The plugin that decides on which nodes a pod can have its volumes.

It does the work of four kube-scheduler plugins:

- VolumeRestrictions: a ReadWriteOncePod claim, or an inline disk that cannot be shared, is not already in use.
- NodeVolumeLimits: the node has the CSI driver, and stays within its attach limit.
- VolumeZone: the node is in the zones that the labels of a bound volume name.
- VolumeBinding: the node can access the bound volumes, and each unbound claim can be bound or provisioned there.

`checks` tests all nodes at once, as masks with one boolean for each row (a node's index in the NumPy arrays).
`allocate` then chooses the volumes on one node, and `explain` describes one node's failures. An `Attachment` is a pair
of CSI driver and volume handle.

A hold is the place reserved for one pod. A conflict key names something that a decision depends on: a commit to the
store is rejected if another worker (a Moorage server process) has meanwhile written a key that it read.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import Cause, CauseCode, Reason
from moorage_server.model.storage import PersistentVolume
from moorage_server.plugins.base import Assignment, Context, HoldTracker, Plugin
from moorage_server.plugins.volumes import conflict_keys
from moorage_server.plugins.volumes.binding import ClaimMatches, VolumeBinder
from moorage_server.plugins.volumes.columns import accessible_rows
from moorage_server.plugins.volumes.hold_check import volume_problems
from moorage_server.plugins.volumes.hold_tracker import VolumeHoldTracker
from moorage_server.plugins.volumes.in_tree import (
    IN_TREE_PLUGINS,
    Attachment,
    Disk,
    attachment_of,
    describe_disk,
    disk_name,
    inline_attachments,
    inline_disks,
    migrated_topology,
)
from moorage_server.plugins.volumes.index import VolumeIndex
from moorage_server.plugins.volumes.matching import (
    ZONE_LABELS,
    can_provision,
    in_zone,
    is_read_write_once_pod,
    volume_topology,
    zones_of,
)
from moorage_server.plugins.volumes.pod_claims import find_claims
from moorage_server.plugins.volumes.shared_provisioning import expected_topology, is_multi_node
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask
from moorage_server.state.conflict_keys import NODES_CHANGED, departure_key
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeState
from moorage_server.state.records import Hold
from moorage_server.state.transaction import Transaction


class Volumes(Plugin):
    modelled = True  # The shortcuts of the gang search and the planners account for this rule.

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> Volumes | None:
        return cls(pod, context) if pod.volumes else None

    @staticmethod
    def indexes(state: ClusterState) -> list[Index]:
        return [VolumeIndex(state.nodes, state.masks)]

    @staticmethod
    def check_hold(state: ClusterState, node: NodeState, hold: Hold) -> str | None:
        return next(volume_problems(state.index(VolumeIndex), hold), None) if hold.pod.volumes else None

    @staticmethod
    def hold_tracker(transaction: Transaction) -> HoldTracker:
        return VolumeHoldTracker(transaction)

    def __init__(self, pod: Pod, context: Context) -> None:
        self._index = context.state.index(VolumeIndex)
        self._state = context.state
        self._table = context.state.nodes
        self._masks = context.state.masks
        self._claims = claims = find_claims(pod, context)
        self._binder = VolumeBinder(claims.unbound, context)
        self._unobserved_claims = tuple(claim for claim in claims.all if claim.meta.key not in self._index.claims)
        """The claims that do not exist in the cluster yet. The pod's hold, its reserved place, carries copies."""
        self._read_write_once_pod_claims = [claim.meta.key for claim in claims.all if is_read_write_once_pod(claim)]
        self._disks = inline_disks(pod)
        self._inline_attachments = inline_attachments(pod)
        self._attachment_by_claim = {
            claim.meta.key: found for claim in claims.all if (found := self._index.attachment(claim))
        }
        self._attachments = self._inline_attachments.union(self._attachment_by_claim.values())
        # kube-scheduler does not read the zone labels of ephemeral volumes.
        self._zones = [
            (bound.volume, key, values)
            for bound in claims.bound
            if not bound.ephemeral
            for key, values in zones_of(bound.volume)
        ]
        # `allocate` is needed only to choose volumes, or to put copies of claims into the hold.
        self.searches = bool(claims.unbound or self._unobserved_claims)

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        index = self._index
        for key in self._read_write_once_pod_claims:
            if index.users(key):
                yield _claim_in_use(key), np.zeros(self._table.size, np.bool_)
        for disk, exclusive in self._disks.items():
            yield (
                _disk_in_use(disk),
                ~self._table.named([user.node for user in index.conflicting_disk_users(disk, exclusive)]),
            )
        for driver in _drivers(self._attachments):
            if self._must_be_installed(driver):
                yield _no_driver(driver), index.limits.rows_with_driver(driver)
            handles = [handle for name, handle in self._attachments if name == driver]
            yield _at_limit(driver), index.limits.rows_with_room(driver, handles)
        for bound in self._claims.bound:
            if bound.volume.affinity is not None or bound.volume.source in IN_TREE_PLUGINS:
                yield _affinity_mismatch(bound.volume), self._rows_with_access(bound.volume)
        yield from self._binder.checks()
        for volume, key, values in self._zones:
            yield _out_of_zone(volume), self._rows_in_zone(key, values)

    def allocate(self, assignment: Assignment) -> Cause | None:
        node = assignment.node.existing
        match = self._binder.match(node)
        if match.failures:
            _, cause = match.failures[0]
            return cause
        if (matched := self._matched_attachments(match)) != self._attachments:
            for reason in self._driver_reasons(node, matched):
                return reason.cause
        assignment.bindings = self._binder.bindings(match, node)
        assignment.volume_claims = self._unobserved_claims
        return None

    def claims_for_available_volumes(self) -> dict[str, str]:
        """By key, the StorageClass of each claim that must take an available volume, since it provisions none."""
        return {
            each.claim.meta.key: each.storage_class.meta.name
            for each in self._claims.unbound
            if each.volume is None and each.selected_node is None and not can_provision(each.storage_class)
        }

    def guesses_topology(self, node: Node) -> bool:
        """Whether provisioning a shared claim for this node limits its other users to nodes that are sure to reach it.

        The volume may turn out to be accessible from more nodes, so a refusal that follows from this is no proof.
        """
        return any(
            unbound.selected_node is None
            and is_multi_node(unbound.claim)
            and expected_topology(unbound.storage_class, node, self._state) is not None
            for unbound in self._claims.unbound
        )

    def explain(self, node: NodeState) -> list[Reason]:
        node_object = node.existing
        match = self._binder.match(node_object)
        by_driver = list(self._driver_reasons(node_object, self._attachments))
        return [
            *self._sharing_reasons(node.name),
            *(by_driver or self._driver_reasons(node_object, self._matched_attachments(match))),
            *self._topology_reasons(node_object),
            *(self._binder.explain(unbound, cause, node_object) for unbound, cause in match.failures),
        ]

    def conflict_keys(self, assignment: Assignment) -> set[str]:
        index, name = self._index, assignment.node.name
        match = self._binder.match(assignment.node.existing)
        keys = {
            conflict_keys.STORAGE_CLASSES,
            *map(conflict_keys.of_claim_use, self._read_write_once_pod_claims),
            *self._binder.conflict_keys(match),
        }
        if self._claims.unbound:
            # Which nodes share a topology segment, and its storage capacity, depends on the other nodes' labels.
            keys.add(NODES_CHANGED)
        claims = {claim.meta.key for claim in self._claims.all}
        volumes = {bound.volume.meta.name for bound in self._claims.bound}
        drivers = _drivers(self._attachments | self._matched_attachments(match))
        if any(index.limits.limit(name, driver) is not None for driver in drivers):
            # The node's count of volumes could still change with other pods' claims, so the decision reads those too.
            keys.add(departure_key(name))
            pending_claims, pending_volumes = index.pending_objects(name)
            claims, volumes = claims | pending_claims, volumes | pending_volumes
        return keys.union(map(conflict_keys.of_claim, claims), map(conflict_keys.of_volume, volumes))

    def _matched_attachments(self, match: ClaimMatches) -> set[Attachment]:
        """The pod's attachments once its unbound claims have the matched volumes.

        An existing volume's driver may differ from its class's provisioner, and that driver's limit applies too.
        """
        taken = {key: found for key, volume in match.volumes.items() if (found := attachment_of(volume))}
        return self._inline_attachments.union((self._attachment_by_claim | taken).values())

    def _must_be_installed(self, name: str) -> bool:
        driver = self._index.drivers.get(name)
        return driver is not None and driver.required_on_node

    def _rows_with_access(self, volume: PersistentVolume) -> Mask:
        """The nodes that can access a bound volume.

        For an in-tree volume, it depends on whether a node has migrated.
        """
        mask = accessible_rows(volume_topology(volume.affinity), self._table, self._masks)
        if volume.source not in IN_TREE_PLUGINS:
            return mask
        migrated = accessible_rows(migrated_topology(volume), self._table, self._masks)
        return np.where(self._index.limits.migrated_rows(volume.source), migrated, mask)

    def _rows_in_zone(self, key: str, values: frozenset[str]) -> Mask:
        """`in_zone` for all nodes at once."""

        def build() -> Mask:
            own, fallback = self._table.label(key), self._table.label(ZONE_LABELS[key])
            # In a label column, id 0 means that the node lacks the label.
            listed = np.where(own.ids != 0, own.where(values.__contains__), fallback.where(values.__contains__))
            without_zone: Mask = np.logical_and.reduce([self._table.label(name).ids == 0 for name in ZONE_LABELS])
            return without_zone | listed

        return self._masks.cached(("volume zone", key, values), build)

    def _sharing_reasons(self, node: str) -> Iterator[Reason]:
        for key in self._read_write_once_pod_claims:
            if users := tuple(self._index.users(key)):
                yield Reason(_claim_in_use(key), f"ReadWriteOncePod claim {key} is in use", holders=users)
        users_by_cause: dict[Cause, set[str]] = {}
        for disk, exclusive in self._disks.items():
            if pods := {user.pod for user in self._index.conflicting_disk_users(disk, exclusive) if user.node == node}:
                users_by_cause.setdefault(_disk_in_use(disk), set()).update(pods)
        for cause, pods in users_by_cause.items():
            yield Reason(cause, f"disk {cause.subject} is in use and cannot be shared", holders=tuple(sorted(pods)))

    def _driver_reasons(self, node: Node, attachments: Collection[Attachment]) -> Iterator[Reason]:
        limits, name = self._index.limits, node.meta.name
        for driver in _drivers(attachments):
            if self._must_be_installed(driver) and not limits.has_driver(name, driver):
                yield Reason(_no_driver(driver), f"CSI driver {driver} is not installed")
        for excess in limits.exceeded_limits(name, attachments):
            detail = f"{excess.driver}: wants {excess.added} more, {excess.count} of {excess.limit} volumes are in use"
            free = max(excess.limit - excess.count, 0)
            yield Reason(_at_limit(excess.driver), detail, excess.added, free, limits.holders(name, excess.driver))

    def _topology_reasons(self, node: Node) -> Iterator[Reason]:
        for bound in self._claims.bound:
            if not self._index.can_access_bound_volume(bound.volume, node):
                detail = f"the node affinity of volume {bound.volume.meta.name} (claim {bound.claim.meta.key}) fails"
                yield Reason(_affinity_mismatch(bound.volume), detail)
        for volume, key, values in self._zones:
            if not in_zone(node.meta.labels, key, values):
                detail = f"volume {volume.meta.name} needs {key} to be {' or '.join(sorted(values))}"
                yield Reason(_out_of_zone(volume), detail)


def _drivers(attachments: Collection[Attachment]) -> list[str]:
    return sorted({driver for driver, _ in attachments})


def _claim_in_use(key: str) -> Cause:
    return Cause(CauseCode.VOLUME_IN_USE, key, f"cannot have ReadWriteOncePod claim {key}, which another pod uses")


def _disk_in_use(disk: Disk) -> Cause:
    return Cause(CauseCode.VOLUME_IN_USE, disk_name(disk), f"have {describe_disk(disk)} in use")


def _no_driver(driver: str) -> Cause:
    return Cause(CauseCode.VOLUME_UNAVAILABLE, driver, f"lack CSI driver {driver}")


def _at_limit(driver: str) -> Cause:
    return Cause(CauseCode.VOLUME_LIMIT, driver, f"would exceed their volume limit for {driver}")


def _affinity_mismatch(volume: PersistentVolume) -> Cause:
    return Cause(
        CauseCode.VOLUME_TOPOLOGY, volume.meta.name, f"do not match the node affinity of volume {volume.meta.name}"
    )


def _out_of_zone(volume: PersistentVolume) -> Cause:
    return Cause(CauseCode.VOLUME_TOPOLOGY, volume.meta.name, f"are outside the zone of volume {volume.meta.name}")
