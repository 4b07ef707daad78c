"""The formula of the LEAST_FRAGMENTATION policy: how much useful device capacity each node would lose to a pod.

Future pods are assumed to resemble the pod mix, which is the cluster's pods grouped into shapes by their device
request. To one pod of the mix, a node's value is a weighted sum of two amounts of free device capacity:

1. The capacity of the devices that the pod could use, or 0 if the pod does not fit. The rest is what Weng et al. call
fragmentation ("Beware of Fragmentation", USENIX ATC 2023).
2. The capacity that the node's free CPU and memory can keep busy, at the mix's ratio of those to devices. This matters
because a node may have the CPU for one more pod, but not for as many as its devices could serve.

`value_lost` is the drop in value, averaged over the mix. Arrays have one row for each node. Sums are of integers, and
floats are used only in operations that IEEE 754 rounds exactly, so that every worker (Moorage server process) computes
the same score.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage_server.plugins.packing.pod_mix import RequestShape
from moorage_server.state.cluster_state import ClusterState

Rows = NDArray[np.intp]
Ints = NDArray[np.signedinteger[Any]]
Floats = NDArray[np.float64]

_BUSY_WEIGHT = 2
"""The weight of the second amount, relative to the first."""
_MAX_AMOUNT = 2**100
"""CPU and memory are capped at this, so that converting them to floats cannot overflow."""
_MAX_LOAD = 1e9
"""A load is capped at this, so that its fourth power cannot overflow."""


@dataclass(frozen=True, slots=True)
class FreeCapacity:
    """The free device capacity in each of several device states. Nodes whose devices are alike share one state."""

    usable: Ints
    """By state and shape: the free capacity of the devices that could serve the shape, or 0 if there are too few."""
    free: Ints
    """By state and family: all the free capacity."""


@dataclass(frozen=True, slots=True)
class PlacementEffect:
    """The free capacity of one kind of device on some nodes, before and after placing the pod there."""

    shapes: Sequence[RequestShape[Any]]
    sizes: Sequence[int]
    """The capacity that one pod of each shape takes, or 0 if none of the nodes could ever serve it."""
    families: Sequence[int]
    """The family of each shape. Shapes of one family, such as one DeviceClass, compete for the same capacity."""
    state_of_row: Rows
    """For each node, the position of its device state in `before` and `after`."""
    before: FreeCapacity
    after: FreeCapacity


@dataclass(frozen=True, slots=True)
class _FamilyDemand:
    """The number of pods in one family, and the CPU and memory that they request for each unit of device capacity."""

    pods: int
    cpu_per_capacity: float
    memory_per_capacity: float


def distinct(ids: Ints) -> tuple[Rows, Rows]:
    """`np.unique(ids, return_inverse=True)`, but much faster for small ids because it does not sort."""
    present = np.bincount(ids.ravel()).nonzero()[0]
    positions = np.empty(present[-1] + 1, np.intp)
    positions[present] = np.arange(len(present))
    return present, positions.take(ids)


def representatives(classes: Ints, rows: Rows) -> tuple[Rows, Rows]:
    """One row of each equivalence class among these rows, and the position of each row's class in that list."""
    present, positions = distinct(classes.take(rows))
    chosen = np.empty(len(present), np.intp)
    chosen[positions] = rows
    return chosen, positions


def value_lost(effects: Sequence[PlacementEffect], rows: Rows, cpu: int, memory: int, state: ClusterState) -> Floats:
    """The value that each row would lose to a pod with these requests, in units of the mix's mean device request."""
    free_cpu = state.resources.free("cpu").take(rows).astype(np.float64)
    free_memory = state.resources.free("memory").take(rows).astype(np.float64)
    left_cpu, left_memory = free_cpu - min(cpu, _MAX_AMOUNT), free_memory - min(memory, _MAX_AMOUNT)
    lost, all_pods = np.zeros(len(rows)), 0
    for effect in effects:
        function = _ValueFunction(effect, rows, state)
        if function.pods:
            before = function.value(effect.before, free_cpu, free_memory)
            lost += (before - function.value(effect.after, left_cpu, left_memory)) * (function.pods / function.capacity)
            all_pods += function.pods
    return lost / max(all_pods, 1)


class _ValueFunction:
    """Computes the value of nodes to the pod mix, for one kind of device."""

    def __init__(self, effect: PlacementEffect, rows: Rows, state: ClusterState) -> None:
        shapes = effect.shapes
        weights = [shape.pods if size else 0 for shape, size in zip(shapes, effect.sizes, strict=True)]
        self.pods = sum(weights)
        self.capacity = sum(pods * size for pods, size in zip(weights, effect.sizes, strict=True))
        self._state_of = effect.state_of_row
        self._weights = np.array(weights, np.int64)
        self._cpu = np.array([min(shape.cpu, _MAX_AMOUNT) / shape.pods for shape in shapes])
        self._memory = np.array([min(shape.memory, _MAX_AMOUNT) / shape.pods for shape in shapes])
        self._family_demands = _family_demands(effect)
        self._selected_rows = [
            (column, state.masks.chosen(shape.choice).take(rows))
            for column, shape in enumerate(shapes)
            if shape.choice is not None
        ]
        """For each shape with a node selector or node affinity, its column and the rows that it selects."""

    def value(self, capacity: FreeCapacity, cpu: Floats, memory: Floats) -> Floats:
        """Each row's value with these free devices, CPU and memory, summed over the pods of the mix."""
        # The first amount in the module's docstring.
        fits = cpu[:, None] >= self._cpu
        fits &= memory[:, None] >= self._memory
        for column, selected in self._selected_rows:
            fits[:, column] &= selected
        usable = capacity.usable.take(self._state_of, axis=0)
        usable *= fits
        # For each row (r), the sum over the shapes (s) of the usable capacity times the shape's number of pods.
        value: Floats = np.einsum("rs,s->r", usable, self._weights).astype(np.float64)
        # The second amount. A load above 1 means that CPU or memory runs out before the devices do.
        cpu, memory = np.maximum(cpu, 1), np.maximum(memory, 1)
        for family, demand in self._family_demands.items():
            free = capacity.free[:, family].take(self._state_of).astype(np.float64)
            load = np.maximum(demand.cpu_per_capacity / cpu, demand.memory_per_capacity / memory) * free
            value += _BUSY_WEIGHT * demand.pods * free / _smooth_maximum_with_one(load)
        return value


def _family_demands(effect: PlacementEffect) -> dict[int, _FamilyDemand]:
    by_family: dict[int, list[tuple[RequestShape[Any], int]]] = {}
    for shape, size, family in zip(effect.shapes, effect.sizes, effect.families, strict=True):
        if size:
            by_family.setdefault(family, []).append((shape, size))
    demands = {}
    for family, members in by_family.items():
        pods = capacity = cpu = memory = 0
        for shape, size in members:
            pods += shape.pods
            capacity += shape.pods * size
            cpu += shape.cpu
            memory += shape.memory
        demands[family] = _FamilyDemand(pods, min(cpu, _MAX_AMOUNT) / capacity, min(memory, _MAX_AMOUNT) / capacity)
    return demands


def _smooth_maximum_with_one(load: Floats) -> Floats:
    """A smooth form of max(1, load): their 4-norm.

    Pods vary around their mean, so a node that has only just enough CPU or memory should already lose some value.
    """
    load = np.minimum(load, _MAX_LOAD)
    load *= load
    norm: Floats = np.sqrt(np.sqrt(1 + load * load))
    return norm
