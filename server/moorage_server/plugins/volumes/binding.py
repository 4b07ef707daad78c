"""Gives each of a pod's unbound claims an available volume, or the node to be provisioned for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import nsmallest

import numpy as np

from moorage_server.model.nodes import Node
from moorage_server.model.reasons import Cause, Code, Reason
from moorage_server.model.storage import CSIStorageCapacity, PersistentVolume, PersistentVolumeClaim
from moorage_server.plugins.base import Context
from moorage_server.plugins.volumes import conflict_keys as volume_guards
from moorage_server.plugins.volumes.columns import reach_mask
from moorage_server.plugins.volumes.index import VolumeIndex
from moorage_server.plugins.volumes.matching import Reach, Shape, can_provision, largest_new_volume, reach_of, reaches
from moorage_server.plugins.volumes.pod_claims import Waiting
from moorage_server.state.columns import Mask
from moorage_server.state.records import VolumeBinding


@dataclass(slots=True)
class Match:
    """What the claims would get on one node."""

    volumes: dict[str, PersistentVolume] = field(default_factory=dict)
    """By claim. The other claims are to be provisioned."""
    capacities: list[CSIStorageCapacity] = field(default_factory=list)
    failures: list[tuple[Waiting, Cause]] = field(default_factory=list)


class Binder:
    """kube-scheduler's order: the smallest claim chooses first, and takes the smallest volume that suits it."""

    def __init__(self, waiting: list[Waiting], context: Context) -> None:
        self._waiting = sorted(waiting, key=lambda one: one.claim.spec.size)
        self._index, self._table, self._masks = (
            context.state.index(VolumeIndex),
            context.state.nodes,
            context.state.masks,
        )
        self._budget = context.budget
        self._best: dict[tuple[str, Reach], list[tuple[int, str]]] = {}
        self._promised: dict[str, int] = {}

    def steps(self) -> Iterator[tuple[Cause, Mask]]:
        """The nth largest claim of a shape needs n volumes of its size, wherever it cannot be provisioned."""
        counts: Counter[tuple[str, Shape]] = Counter()
        for waiting in reversed(self._waiting):
            name, spec = waiting.storage_class.meta.name, waiting.claim.spec
            if waiting.pinned is not None:
                yield _pinned(waiting), self._table.named([waiting.pinned])
                continue
            if waiting.volume is not None:
                existing = reach_mask(reach_of(waiting.volume.affinity), self._table, self._masks)
            else:
                shape = Shape.of(spec)
                counts[name, shape] += 1
                existing = self._index.supply.with_volumes(name, shape, counts[name, shape], spec.size)
            yield _no_volume(waiting), existing | self._provisionable(waiting)
            if self._tracks_capacity(waiting):
                yield _no_capacity(waiting), existing | self._index.supply.with_capacity(name, spec.size)

    def match(self, node: Node) -> Match:
        self._budget.check()
        match = Match()
        for waiting in self._waiting:
            if waiting.pinned not in (None, node.meta.name):
                match.failures.append((waiting, _pinned(waiting)))
            elif waiting.pinned is None and (volume := self._existing(waiting, node, match)):
                match.volumes[waiting.claim.meta.key] = volume
            elif not (_may_provision(waiting) and reaches(waiting.storage_class.allowed_topologies, node)):
                match.failures.append((waiting, _no_volume(waiting)))
            elif self._tracks_capacity(waiting):
                roomy = (c for c, room in self._rooms(waiting, node) if room >= waiting.claim.spec.size)
                if capacity := next(roomy, None):
                    match.capacities.append(capacity)
                else:
                    match.failures.append((waiting, _no_capacity(waiting)))
        return match

    def bindings(self, match: Match, node: Node) -> tuple[VolumeBinding, ...]:
        keys = sorted(waiting.claim.meta.key for waiting in self._waiting)
        return tuple(
            VolumeBinding(key, match.volumes[key].meta.name)
            if key in match.volumes
            else VolumeBinding(key, node=node.meta.name)
            for key in keys
        )

    def guards(self, match: Match) -> Iterator[str]:
        yield from (volume_guards.of_volume(volume.meta.name) for volume in match.volumes.values())
        for capacity in match.capacities:
            yield volume_guards.of_capacity(capacity.meta.key)
            # The node's own guard covers capacity that is the node's alone.
            if len(self._index.supply.rows_of(capacity)) > 1:
                yield volume_guards.PROVISIONING

    def explain(self, waiting: Waiting, cause: Cause, node: Node) -> Reason:
        claim, name = waiting.claim, waiting.storage_class.meta.name
        subject = f"claim {claim.meta.key}"
        holders = self._index.binders(waiting.held) if waiting.held else ()
        if cause == _pinned(waiting):
            return Reason(cause, f"{subject} is being provisioned for node {waiting.pinned}", holders=holders)
        if cause == _no_capacity(waiting):
            room = max([0, *(room for _, room in self._rooms(waiting, node))])
            detail = f"{subject} wants {claim.spec.size:,} bytes, and class {name} can provision {room:,} here"
            return Reason(cause, detail, claim.spec.size, room, self._provisioning_near(name, node))
        if waiting.volume is not None:
            detail = f"{subject} is to have volume {waiting.volume.meta.name}, which this node cannot reach"
            return Reason(cause, detail, holders=holders)
        why = "may not provision here" if can_provision(waiting.storage_class) else "provisions none"
        if waiting.pinned is not None:
            return Reason(cause, f"{subject} is to be provisioned for this node, but class {name} {why}")
        detail = f"no available volume here suits {subject} ({claim.spec.size:,} bytes), and class {name} {why}"
        return Reason(cause, detail, holders=self._taking_near(claim, name, node))

    def _existing(self, waiting: Waiting, node: Node, match: Match) -> PersistentVolume | None:
        if waiting.volume is not None:
            return waiting.volume if reaches(reach_of(waiting.volume.affinity), node) else None
        chosen = {volume.meta.name for volume in match.volumes.values()}
        groups = self._index.supply.volumes_near(waiting.storage_class.meta.name, node)
        offers = (offer for reach, group in groups for offer in self._smallest(waiting.claim, reach, group))
        best = min((offer for offer in offers if offer[1] not in chosen), default=None)
        return self._index.volumes[best[1]] if best else None

    def _smallest(
        self, claim: PersistentVolumeClaim, reach: Reach, group: dict[str, PersistentVolume]
    ) -> list[tuple[int, str]]:
        """The sizes and names of a group's best volumes: enough that the pod's other claims cannot take them all."""
        if (best := self._best.get((claim.meta.key, reach))) is None:
            shape, size = Shape.of(claim.spec), claim.spec.size
            suitable = [(v.size, name) for name, v in group.items() if v.size >= size and shape.suits(v)]
            best = self._best[claim.meta.key, reach] = nsmallest(len(self._waiting), suitable)
        return best

    def _provisionable(self, waiting: Waiting) -> Mask:
        if not _may_provision(waiting):
            return np.zeros(self._table.size, np.bool_)
        return reach_mask(waiting.storage_class.allowed_topologies, self._table, self._masks)

    def _tracks_capacity(self, waiting: Waiting) -> bool:
        driver = self._index.drivers.get(waiting.storage_class.provisioner)
        return driver is not None and driver.tracks_capacity

    def _rooms(self, waiting: Waiting, node: Node) -> Iterator[tuple[CSIStorageCapacity, int]]:
        supply = self._index.supply
        for capacity in supply.capacities_near(waiting.storage_class.meta.name, node):
            if (key := capacity.meta.key) not in self._promised:
                self._promised[key] = supply.promised(capacity)
            # A claim that a hold has pinned has its share already.
            yield capacity, largest_new_volume(capacity, 0 if waiting.held else self._promised[key])

    def _taking_near(self, claim: PersistentVolumeClaim, storage_class: str, node: Node) -> tuple[str, ...]:
        """The pods whose holds take a volume that would have suited."""
        shape, pods = Shape.of(claim.spec), set[str]()
        for volume, binders in self._index.held_volumes():
            suits = volume.storage_class == storage_class and volume.size >= claim.spec.size and shape.suits(volume)
            if suits and reaches(reach_of(volume.affinity), node):
                pods.update(binders)
        return tuple(sorted(pods))

    def _provisioning_near(self, storage_class: str, node: Node) -> tuple[str, ...]:
        """The pods whose holds draw on the capacity that this node would use."""
        supply = self._index.supply
        rows = {row for capacity in supply.capacities_near(storage_class, node) for row in supply.rows_of(capacity)}
        return self._index.provisioning(storage_class, {self._table.at(row).name for row in rows})


def _may_provision(waiting: Waiting) -> bool:
    """kube-scheduler provisions where a pre-bound volume is out of reach. A held volume leaves no such choice."""
    return can_provision(waiting.storage_class) and not (waiting.held and waiting.held.volume)


def _pinned(waiting: Waiting) -> Cause:
    key = waiting.claim.meta.key
    return Cause(Code.VOLUME_BINDING, key, f"are not the node that claim {key} is being provisioned for")


def _no_volume(waiting: Waiting) -> Cause:
    key = waiting.claim.meta.key
    return Cause(Code.VOLUME_BINDING, key, f"have no volume to bind or provision for claim {key}")


def _no_capacity(waiting: Waiting) -> Cause:
    key = waiting.claim.meta.key
    return Cause(Code.VOLUME_BINDING, key, f"have too little storage capacity for claim {key}")
