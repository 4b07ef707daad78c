"""Decides, for each of a pod's unbound claims, which existing volume it binds or that a new one is provisioned.

This is kube-scheduler's volume binder for WaitForFirstConsumer claims. The volume plugin calls `checks` to rule out
most nodes at once, and then `match` on single nodes. Nothing is changed here: the result goes into the pod's hold,
which is the place reserved for it, and other pods' holds count as having taken their volumes and capacity.

A row is a node's index in the NumPy arrays. A topology is the node selector that says where a volume is accessible.
Capacity is promised when a hold plans to provision a volume from it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import nsmallest

import numpy as np

from moorage_server.model.nodes import Node
from moorage_server.model.reasons import Cause, CauseCode, Reason
from moorage_server.model.storage import CSIStorageCapacity, PersistentVolume, PersistentVolumeClaim
from moorage_server.plugins.base import Context
from moorage_server.plugins.volumes import conflict_keys
from moorage_server.plugins.volumes.columns import accessible_rows
from moorage_server.plugins.volumes.index import VolumeIndex
from moorage_server.plugins.volumes.matching import (
    AccessibleTopology,
    ClaimRequirements,
    can_provision,
    is_accessible,
    largest_new_volume,
    volume_topology,
)
from moorage_server.plugins.volumes.pod_claims import UnboundClaim
from moorage_server.state.columns import Mask
from moorage_server.state.records import VolumeBinding


@dataclass(slots=True)
class ClaimMatches:
    """What the pod's unbound claims would get on one node."""

    volumes: dict[str, PersistentVolume] = field(default_factory=dict)
    """The existing volumes, by claim key. The other claims are to be provisioned."""
    capacities: list[CSIStorageCapacity] = field(default_factory=list)
    """The storage capacity that provisioning would use."""
    failures: list[tuple[UnboundClaim, Cause]] = field(default_factory=list)


class VolumeBinder:
    """As in kube-scheduler, the smallest claim chooses first, and takes the smallest volume that meets its needs."""

    def __init__(self, unbound_claims: list[UnboundClaim], context: Context) -> None:
        self._unbound_claims = sorted(unbound_claims, key=lambda unbound: unbound.claim.spec.size)
        self._index = context.state.index(VolumeIndex)
        self._table = context.state.nodes
        self._masks = context.state.masks
        self._budget = context.budget
        self._smallest_cache: dict[tuple[str, AccessibleTopology], list[tuple[int, str]]] = {}
        self._promised: dict[str, int] = {}
        """By CSIStorageCapacity key, a cache of the bytes that holds are going to provision from it."""

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        """Each way to fail, with a mask of the nodes that pass. A node that passes them all may still fail `match`."""
        # Largest first: the nth largest of the claims with equal requirements needs n volumes of at least its size.
        counts: Counter[tuple[str, ClaimRequirements]] = Counter()
        for unbound in reversed(self._unbound_claims):
            name, spec = unbound.storage_class.meta.name, unbound.claim.spec
            if unbound.shared:
                yield _outside_topology(unbound), accessible_rows(unbound.shared_topology, self._table, self._masks)
                continue
            if unbound.selected_node is not None:
                yield _not_selected_node(unbound), self._table.named([unbound.selected_node])
                continue
            if unbound.volume is not None:
                existing = accessible_rows(volume_topology(unbound.volume.affinity), self._table, self._masks)
            else:
                requirements = ClaimRequirements.of(spec)
                counts[name, requirements] += 1
                existing = self._index.supply.rows_with_volumes(
                    name, requirements, counts[name, requirements], spec.size
                )
            yield _no_volume(unbound), existing | self._provisionable_rows(unbound)
            if self._tracks_capacity(unbound):
                yield _no_capacity(unbound), existing | self._index.supply.rows_with_capacity(name, spec.size)

    def match(self, node: Node) -> ClaimMatches:
        """Choose a volume or provisioning for each claim on one node. The claims that get neither are in `failures`."""
        self._budget.check()
        match = ClaimMatches()
        for unbound in self._unbound_claims:
            if unbound.shared:
                if not is_accessible(unbound.shared_topology, node):
                    match.failures.append((unbound, _outside_topology(unbound)))
            elif unbound.selected_node not in (None, node.meta.name):
                match.failures.append((unbound, _not_selected_node(unbound)))
            elif unbound.selected_node is None and (volume := self._existing_volume(unbound, node, match)):
                match.volumes[unbound.claim.meta.key] = volume
            elif not (_may_provision(unbound) and is_accessible(unbound.storage_class.allowed_topologies, node)):
                match.failures.append((unbound, _no_volume(unbound)))
            elif self._tracks_capacity(unbound):
                large_enough = (
                    c for c, room in self._capacities_with_room(unbound, node) if room >= unbound.claim.spec.size
                )
                if capacity := next(large_enough, None):
                    match.capacities.append(capacity)
                else:
                    match.failures.append((unbound, _no_capacity(unbound)))
        return match

    def bindings(self, match: ClaimMatches, node: Node) -> tuple[VolumeBinding, ...]:
        """The matches as a hold stores them: for each claim, its volume or else the node to provision for."""
        bindings = []
        for unbound in sorted(self._unbound_claims, key=lambda unbound: unbound.claim.meta.key):
            key = unbound.claim.meta.key
            if key in match.volumes:
                bindings.append(VolumeBinding(key, match.volumes[key].meta.name))
            else:
                bindings.append(VolumeBinding(key, node=unbound.selected_node or node.meta.name))
        return tuple(bindings)

    def conflict_keys(self, match: ClaimMatches) -> Iterator[str]:
        """The keys by which a commit to the store detects that a concurrent one took the same volumes or capacity."""
        yield from (conflict_keys.of_volume(volume.meta.name) for volume in match.volumes.values())
        for capacity in match.capacities:
            yield conflict_keys.of_capacity(capacity.meta.key)
            # If only one node uses the capacity, that node's own conflict key already protects it.
            if len(self._index.supply.rows_of(capacity)) > 1:
                yield conflict_keys.PROVISIONING

    def explain(self, unbound: UnboundClaim, cause: Cause, node: Node) -> Reason:
        """Describe one of the failures that `match` found, and name the pods whose holds are in the way."""
        claim, name = unbound.claim, unbound.storage_class.meta.name
        subject = f"claim {claim.meta.key}"
        holders = self._index.pods_with_binding(unbound.held_binding) if unbound.held_binding else ()
        if unbound.shared:
            detail = f"{subject} is being provisioned for node {unbound.selected_node}, in another topology segment"
            return Reason(cause, detail, holders=holders)
        if cause == _not_selected_node(unbound):
            return Reason(cause, f"{subject} is being provisioned for node {unbound.selected_node}", holders=holders)
        if cause == _no_capacity(unbound):
            room = max([0, *(room for _, room in self._capacities_with_room(unbound, node))])
            detail = f"{subject} wants {claim.spec.size:,} bytes, and class {name} can provision {room:,} here"
            return Reason(cause, detail, claim.spec.size, room, self._pods_holding_capacity(name, node))
        if unbound.volume is not None:
            detail = f"{subject} is to have volume {unbound.volume.meta.name}, which this node cannot reach"
            return Reason(cause, detail, holders=holders)
        why = "may not provision here" if can_provision(unbound.storage_class) else "provisions none"
        if unbound.selected_node is not None:
            return Reason(cause, f"{subject} is to be provisioned for this node, but class {name} {why}")
        detail = f"no available volume here suits {subject} ({claim.spec.size:,} bytes), and class {name} {why}"
        return Reason(cause, detail, holders=self._pods_holding_volumes(claim, name, node))

    def _existing_volume(self, unbound: UnboundClaim, node: Node, match: ClaimMatches) -> PersistentVolume | None:
        if unbound.volume is not None:
            return unbound.volume if is_accessible(volume_topology(unbound.volume.affinity), node) else None
        chosen = {volume.meta.name for volume in match.volumes.values()}
        groups = self._index.supply.volumes_on(unbound.storage_class.meta.name, node)
        candidates = [
            (size, name)
            for topology, group in groups
            for size, name in self._smallest_volumes(unbound.claim, topology, group)
            if name not in chosen
        ]
        if not candidates:
            return None
        _, name = min(candidates)
        return self._index.volumes[name]

    def _smallest_volumes(
        self, claim: PersistentVolumeClaim, topology: AccessibleTopology, group: dict[str, PersistentVolume]
    ) -> list[tuple[int, str]]:
        """The size and name of the smallest suitable volumes among those with one topology.

        It keeps as many as the pod has unbound claims, so that one is left whichever the other claims take.
        """
        if (best := self._smallest_cache.get((claim.meta.key, topology))) is None:
            requirements, size = ClaimRequirements.of(claim.spec), claim.spec.size
            suitable = [(v.size, name) for name, v in group.items() if v.size >= size and requirements.met_by(v)]
            best = self._smallest_cache[claim.meta.key, topology] = nsmallest(len(self._unbound_claims), suitable)
        return best

    def _provisionable_rows(self, unbound: UnboundClaim) -> Mask:
        if not _may_provision(unbound):
            return np.zeros(self._table.size, np.bool_)
        return accessible_rows(unbound.storage_class.allowed_topologies, self._table, self._masks)

    def _tracks_capacity(self, unbound: UnboundClaim) -> bool:
        driver = self._index.drivers.get(unbound.storage_class.provisioner)
        return driver is not None and driver.tracks_capacity

    def _capacities_with_room(self, unbound: UnboundClaim, node: Node) -> Iterator[tuple[CSIStorageCapacity, int]]:
        """Each CSIStorageCapacity that the node can use, with the largest volume that it could still provision."""
        supply = self._index.supply
        for capacity in supply.capacities_on(unbound.storage_class.meta.name, node):
            if (key := capacity.meta.key) not in self._promised:
                self._promised[key] = supply.promised(capacity)
            # If a hold has already chosen a node for the claim, its size is part of what is promised.
            yield capacity, largest_new_volume(capacity, 0 if unbound.held_binding else self._promised[key])

    def _pods_holding_volumes(self, claim: PersistentVolumeClaim, storage_class: str, node: Node) -> tuple[str, ...]:
        """The pods whose holds took a volume that the claim could have bound on this node."""
        requirements, pods = ClaimRequirements.of(claim.spec), set[str]()
        for volume, holders in self._index.held_volumes():
            suits = (
                volume.storage_class == storage_class and volume.size >= claim.spec.size and requirements.met_by(volume)
            )
            if suits and is_accessible(volume_topology(volume.affinity), node):
                pods.update(holders)
        return tuple(sorted(pods))

    def _pods_holding_capacity(self, storage_class: str, node: Node) -> tuple[str, ...]:
        """The pods whose holds are going to provision from the capacity that this node would use."""
        supply = self._index.supply
        rows = {row for capacity in supply.capacities_on(storage_class, node) for row in supply.rows_of(capacity)}
        return self._index.pods_provisioning(storage_class, {self._table.at(row).name for row in rows})


def _may_provision(unbound: UnboundClaim) -> bool:
    """Whether the claim may get a new volume.

    kube-scheduler provisions one even if a pre-bound volume exists that the node cannot access. That is not allowed
    once a hold has chosen a volume for the claim.
    """
    return can_provision(unbound.storage_class) and not (unbound.held_binding and unbound.held_binding.volume)


def _not_selected_node(unbound: UnboundClaim) -> Cause:
    key = unbound.claim.meta.key
    return Cause(CauseCode.VOLUME_BINDING, key, f"are not the node that claim {key} is being provisioned for")


def _outside_topology(unbound: UnboundClaim) -> Cause:
    key = unbound.claim.meta.key
    return Cause(CauseCode.VOLUME_BINDING, key, f"are outside the topology that claim {key} is being provisioned in")


def _no_volume(unbound: UnboundClaim) -> Cause:
    key = unbound.claim.meta.key
    return Cause(CauseCode.VOLUME_BINDING, key, f"have no volume to bind or provision for claim {key}")


def _no_capacity(unbound: UnboundClaim) -> Cause:
    key = unbound.claim.meta.key
    return Cause(CauseCode.VOLUME_BINDING, key, f"have too little storage capacity for claim {key}")
