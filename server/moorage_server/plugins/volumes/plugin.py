"""Every volume rule: exclusive claims and disks, limits per driver, where bound volumes are, and binding the rest."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import Cause, Code, Reason
from moorage_server.model.storage import PersistentVolume
from moorage_server.plugins.base import Assignment, Context, HoldTracker, Plugin
from moorage_server.plugins.volumes import conflict_keys as volume_guards
from moorage_server.plugins.volumes.binding import Binder, Match
from moorage_server.plugins.volumes.columns import reach_mask
from moorage_server.plugins.volumes.hold_check import conflicts
from moorage_server.plugins.volumes.hold_tracker import VolumeTracker
from moorage_server.plugins.volumes.in_tree import (
    PLUGINS,
    Attachment,
    Disk,
    attachment_of,
    inline_attachments,
    inline_disks,
    migrated_reach,
)
from moorage_server.plugins.volumes.index import VolumeIndex
from moorage_server.plugins.volumes.matching import ZONE_LABELS, in_zone, is_exclusive, reach_of, zones_of
from moorage_server.plugins.volumes.pod_claims import find_claims
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeState
from moorage_server.state.records import Hold
from moorage_server.state.transaction import Transaction


class Volumes(Plugin):
    modelled = True

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> Volumes | None:
        return cls(pod, context) if pod.volumes else None

    @staticmethod
    def indexes(state: ClusterState) -> list[Index]:
        return [VolumeIndex(state.nodes, state.masks)]

    @staticmethod
    def check_hold(state: ClusterState, node: NodeState, hold: Hold) -> str | None:
        return next(conflicts(state.index(VolumeIndex), hold), None) if hold.pod.volumes else None

    @staticmethod
    def hold_tracker(transaction: Transaction) -> HoldTracker:
        return VolumeTracker(transaction)

    def __init__(self, pod: Pod, context: Context) -> None:
        self._index, self._table, self._masks = (
            context.state.index(VolumeIndex),
            context.state.nodes,
            context.state.masks,
        )
        self._claims = claims = find_claims(pod, context)
        self._binder = Binder(claims.waiting, context)
        self._copies = tuple(claim for claim in claims.every if claim.meta.key not in self._index.claims)
        self._exclusive = [claim.meta.key for claim in claims.every if is_exclusive(claim)]
        self._disks = inline_disks(pod)
        self._inline = inline_attachments(pod)
        self._by_claim = {claim.meta.key: found for claim in claims.every if (found := self._index.attachment(claim))}
        self._attachments = self._inline.union(self._by_claim.values())
        # kube-scheduler does not read the zone labels of ephemeral volumes.
        self._zones = [(b.volume, *zone) for b in claims.bound if not b.ephemeral for zone in zones_of(b.volume)]
        self.searches = bool(claims.waiting or self._copies)

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        index = self._index
        for key in self._exclusive:
            if index.users(key):
                yield _claim_in_use(key), np.zeros(self._table.size, np.bool_)
        for disk, alone in self._disks.items():
            yield _disk_in_use(disk), ~self._table.named([user.node for user in index.disk_rivals(disk, alone)])
        for driver in _drivers(self._attachments):
            if self._must_be_installed(driver):
                yield _no_driver(driver), index.limits.with_driver(driver)
            handles = [handle for name, handle in self._attachments if name == driver]
            yield _at_limit(driver), index.limits.with_room(driver, handles)
        for bound in self._claims.bound:
            if bound.volume.affinity is not None or bound.volume.source in PLUGINS:
                yield _out_of_reach(bound.volume), self._reached_by(bound.volume)
        yield from self._binder.steps()
        for volume, key, values in self._zones:
            yield _out_of_zone(volume), self._in_zone(key, values)

    def allocate(self, booking: Assignment) -> Cause | None:
        node = booking.node.existing
        match = self._binder.match(node)
        if match.failures:
            return match.failures[0][1]
        if (matched := self._matched_attachments(match)) != self._attachments:
            for reason in self._driver_reasons(node, matched):
                return reason.cause
        booking.bindings, booking.volume_claims = self._binder.bindings(match, node), self._copies
        return None

    def explain(self, node: NodeState) -> list[Reason]:
        existing = node.existing
        match = self._binder.match(existing)
        by_driver = list(self._driver_reasons(existing, self._attachments))
        return [
            *self._sharing_reasons(node.name),
            *(by_driver or self._driver_reasons(existing, self._matched_attachments(match))),
            *self._topology_reasons(existing),
            *(self._binder.explain(waiting, cause, existing) for waiting, cause in match.failures),
        ]

    def conflict_keys(self, booking: Assignment) -> set[str]:
        index, name = self._index, booking.node.name
        match = self._binder.match(booking.node.existing)
        guards = {volume_guards.CLASSES, *map(volume_guards.of_claim_use, self._exclusive), *self._binder.guards(match)}
        claims = {claim.meta.key for claim in self._claims.every}
        volumes = {bound.volume.meta.name for bound in self._claims.bound}
        drivers = _drivers(self._attachments | self._matched_attachments(match))
        if any(index.limits.limit(name, driver) is not None for driver in drivers):
            unsettled_claims, unsettled_volumes = index.unsettled(name)
            claims, volumes = claims | unsettled_claims, volumes | unsettled_volumes
        return guards.union(map(volume_guards.of_claim, claims), map(volume_guards.of_volume, volumes))

    def _matched_attachments(self, match: Match) -> set[Attachment]:
        """An existing volume may be another driver's than its class says, and that driver's limit must hold too."""
        taken = {key: found for key, volume in match.volumes.items() if (found := attachment_of(volume))}
        return self._inline.union((self._by_claim | taken).values())

    def _must_be_installed(self, name: str) -> bool:
        driver = self._index.drivers.get(name)
        return driver is not None and driver.required_on_node

    def _reached_by(self, volume: PersistentVolume) -> Mask:
        mask = reach_mask(reach_of(volume.affinity), self._table, self._masks)
        if volume.source not in PLUGINS:
            return mask
        migrated = reach_mask(migrated_reach(volume), self._table, self._masks)
        return np.where(self._index.limits.migrated(volume.source), migrated, mask)

    def _in_zone(self, key: str, values: frozenset[str]) -> Mask:
        def build() -> Mask:
            own, fallback = self._table.label(key), self._table.label(ZONE_LABELS[key])
            listed = np.where(own.ids != 0, own.where(values.__contains__), fallback.where(values.__contains__))
            zoneless: Mask = np.logical_and.reduce([self._table.label(name).ids == 0 for name in ZONE_LABELS])
            return zoneless | listed

        return self._masks.remember(("volume zone", key, values), build)

    def _sharing_reasons(self, node: str) -> Iterator[Reason]:
        for key in self._exclusive:
            if users := tuple(self._index.users(key)):
                yield Reason(_claim_in_use(key), f"ReadWriteOncePod claim {key} is in use", holders=users)
        clashes: dict[Cause, set[str]] = {}
        for disk, alone in self._disks.items():
            if pods := {user.pod for user in self._index.disk_rivals(disk, alone) if user.node == node}:
                clashes.setdefault(_disk_in_use(disk), set()).update(pods)
        for cause, pods in clashes.items():
            yield Reason(cause, f"disk {cause.subject} is in use and cannot be shared", holders=tuple(sorted(pods)))

    def _driver_reasons(self, node: Node, attachments: Collection[Attachment]) -> Iterator[Reason]:
        limits, name = self._index.limits, node.meta.name
        for driver in _drivers(attachments):
            if self._must_be_installed(driver) and not limits.has_driver(name, driver):
                yield Reason(_no_driver(driver), f"CSI driver {driver} is not installed")
        for excess in limits.excesses(name, attachments):
            detail = f"{excess.driver}: wants {excess.added} more, {excess.count} of {excess.limit} volumes are in use"
            free = max(excess.limit - excess.count, 0)
            yield Reason(_at_limit(excess.driver), detail, excess.added, free, limits.holders(name, excess.driver))

    def _topology_reasons(self, node: Node) -> Iterator[Reason]:
        for bound in self._claims.bound:
            if not self._index.bound_volume_reaches(bound.volume, node):
                detail = f"the node affinity of volume {bound.volume.meta.name} (claim {bound.claim.meta.key}) fails"
                yield Reason(_out_of_reach(bound.volume), detail)
        for volume, key, values in self._zones:
            if not in_zone(node.meta.labels, key, values):
                detail = f"volume {volume.meta.name} needs {key} to be {' or '.join(sorted(values))}"
                yield Reason(_out_of_zone(volume), detail)


def _drivers(attachments: Collection[Attachment]) -> list[str]:
    return sorted({driver for driver, _ in attachments})


def _claim_in_use(key: str) -> Cause:
    return Cause(Code.VOLUME_IN_USE, key, f"cannot have ReadWriteOncePod claim {key}, which another pod uses")


def _disk_in_use(disk: Disk) -> Cause:
    return Cause(Code.VOLUME_IN_USE, disk[-1], f"have {disk[0]} disk {disk[-1]} in use")


def _no_driver(driver: str) -> Cause:
    return Cause(Code.VOLUME_UNAVAILABLE, driver, f"lack CSI driver {driver}")


def _at_limit(driver: str) -> Cause:
    return Cause(Code.VOLUME_LIMIT, driver, f"would exceed their volume limit for {driver}")


def _out_of_reach(volume: PersistentVolume) -> Cause:
    return Cause(Code.VOLUME_TOPOLOGY, volume.meta.name, f"do not match the node affinity of volume {volume.meta.name}")


def _out_of_zone(volume: PersistentVolume) -> Cause:
    return Cause(Code.VOLUME_TOPOLOGY, volume.meta.name, f"are outside the zone of volume {volume.meta.name}")
