"""What a node's free devices are worth to the pods likely to come, and how much of that a placement costs.

For a pod drawn from the mix, a node is worth the sum of two amounts of capacity:

- what lies on devices that the pod could use, or nothing if the pod does not fit. The rest is what Weng et al. call
  fragmentation ("Beware of Fragmentation", USENIX ATC 2023);
- what the node's free CPU and memory can keep busy, at the mix's own ratio. One pod may fit where eight would not.

Sums are of whole numbers, and floats meet only operations that IEEE 754 rounds exactly, so every worker agrees.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage_server.plugins.packing.pod_mix import Shape
from moorage_server.state.cluster_state import ClusterState

Rows = NDArray[np.intp]
Whole = NDArray[np.signedinteger[Any]]
Floats = NDArray[np.float64]

_BUSY_WEIGHT = 2
_HUGE = 2**100
_MOST_LOAD = 1e9


@dataclass(frozen=True, slots=True)
class Supply:
    """Free capacity in each of some states that a node's devices can be in."""

    usable: Whole
    """By state and shape: what lies on devices that could serve the shape, or 0 if there are too few."""
    free: Whole
    """By state and family."""


@dataclass(frozen=True, slots=True)
class Outlook:
    """One sort of device on some rows, before and after the pod."""

    shapes: Sequence[Shape[Any]]
    sizes: Sequence[int]
    """The capacity that one pod of each shape takes. 0: none of the rows could ever serve it."""
    families: Sequence[int]
    """For each shape. Shapes of a family compete for the same capacity."""
    state_of: Rows
    before: Supply
    after: Supply


@dataclass(frozen=True, slots=True)
class _Appetite:
    """The sums over a family's pods."""

    pods: int
    cpu_per_capacity: float
    memory_per_capacity: float


def distinct(ids: Whole) -> tuple[Rows, Rows]:
    """The ids that occur, and the place of each id among those. For small ids it is much faster than sorting."""
    present = np.bincount(ids.ravel()).nonzero()[0]
    places = np.empty(present[-1] + 1, np.intp)
    places[present] = np.arange(len(present))
    return present, places.take(ids)


def representatives(kinds: Whole, rows: Rows) -> tuple[Rows, Rows]:
    """One of the rows for each kind that they have, and the place of each row's kind among those."""
    present, places = distinct(kinds.take(rows))
    chosen = np.empty(len(present), np.intp)
    chosen[places] = rows
    return chosen, places


def loss(outlooks: Sequence[Outlook], rows: Rows, cpu: int, memory: int, state: ClusterState) -> Floats:
    """The worth that each row loses to the pod, counted in pods of the mix's mean size."""
    free_cpu = state.resources.free("cpu").take(rows).astype(np.float64)
    free_memory = state.resources.free("memory").take(rows).astype(np.float64)
    left_cpu, left_memory = free_cpu - min(cpu, _HUGE), free_memory - min(memory, _HUGE)
    lost, all_pods = np.zeros(len(rows)), 0
    for outlook in outlooks:
        mix = _Mix(outlook, rows, state)
        if mix.pods:
            before = mix.worth(outlook.before, free_cpu, free_memory)
            lost += (before - mix.worth(outlook.after, left_cpu, left_memory)) * (mix.pods / mix.capacity)
            all_pods += mix.pods
    return lost / max(all_pods, 1)


class _Mix:
    def __init__(self, outlook: Outlook, rows: Rows, state: ClusterState) -> None:
        shapes = outlook.shapes
        weights = [shape.pods if size else 0 for shape, size in zip(shapes, outlook.sizes, strict=True)]
        self.pods = sum(weights)
        self.capacity = sum(map(int.__mul__, weights, outlook.sizes))
        self._state_of = outlook.state_of
        self._weights = np.array(weights, np.int64)
        self._cpu = np.array([min(shape.cpu, _HUGE) / shape.pods for shape in shapes])
        self._memory = np.array([min(shape.memory, _HUGE) / shape.pods for shape in shapes])
        self._appetites = _appetites(outlook)
        self._chosen = [
            (column, state.masks.chosen(shape.choice).take(rows))
            for column, shape in enumerate(shapes)
            if shape.choice is not None
        ]

    def worth(self, supply: Supply, cpu: Floats, memory: Floats) -> Floats:
        """Summed over the pods of the mix."""
        fits = cpu[:, None] >= self._cpu
        fits &= memory[:, None] >= self._memory
        for column, chosen in self._chosen:
            fits[:, column] &= chosen
        usable = supply.usable.take(self._state_of, axis=0)
        usable *= fits
        worth: Floats = np.einsum("rs,s->r", usable, self._weights).astype(np.float64)
        cpu, memory = np.maximum(cpu, 1), np.maximum(memory, 1)
        for family, appetite in self._appetites.items():
            free = supply.free[:, family].take(self._state_of).astype(np.float64)
            load = np.maximum(appetite.cpu_per_capacity / cpu, appetite.memory_per_capacity / memory) * free
            worth += _BUSY_WEIGHT * appetite.pods * free / _smooth_maximum_with_one(load)
        return worth


def _appetites(outlook: Outlook) -> dict[int, _Appetite]:
    sums: dict[int, list[int]] = {}
    for shape, size, family in zip(outlook.shapes, outlook.sizes, outlook.families, strict=True):
        if size:
            total = sums.setdefault(family, [0, 0, 0, 0])
            total[0] += shape.pods
            total[1] += shape.pods * size
            total[2] += shape.cpu
            total[3] += shape.memory
    return {
        family: _Appetite(pods, min(cpu, _HUGE) / capacity, min(memory, _HUGE) / capacity)
        for family, (pods, capacity, cpu, memory) in sums.items()
    }


def _smooth_maximum_with_one(load: Floats) -> Floats:
    """The 4-norm of 1 and the load. Pods vary about their mean, so a node that has only just enough is at risk."""
    load = np.minimum(load, _MOST_LOAD)
    load *= load
    norm: Floats = np.sqrt(np.sqrt(1 + load * load))
    return norm
