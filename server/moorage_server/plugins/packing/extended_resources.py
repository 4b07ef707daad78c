"""The inputs to the packing scores for extended resources that device plugins advertise, such as nvidia.com/gpu.

`fullness` serves both packing policies. `placement_effects` gives LEAST_FRAGMENTATION the free capacity before and
after the pod, for each shape, which is a group of the cluster's pods with the same request. `rows` are the candidate
nodes, by their index in the NumPy arrays. The pod mix is all the shapes together.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from moorage_server.model.pods import Amounts
from moorage_server.plugins.packing.fragmentation import Floats, FreeCapacity, PlacementEffect, Rows
from moorage_server.plugins.packing.index import PackingIndex
from moorage_server.plugins.packing.pod_mix import RequestShape
from moorage_server.plugins.packing.unit_catalogue import UNIT_CAPACITY
from moorage_server.state.cluster_state import ClusterState

_MAX_INT64 = 2**63 - 1
_MAX_CAPACITY = 2**30
"""Scaled amounts are capped at this, so that summing them over all pods cannot overflow."""


def fullness(requests: Amounts, rows: Rows, state: ClusterState) -> Floats:
    """From 0 to 1: the mean fraction of these resources that would be in use on each row once the pod is there."""
    packing_data = state.index(PackingIndex).data()
    empty = np.zeros(len(rows))
    for resource, amount in requests:
        left = state.resources.free(resource).take(rows) - min(amount, _MAX_INT64)
        empty += np.maximum(left, 0) / np.maximum(packing_data.allocatable(resource).take(rows), 1)
    return 1 - empty / len(requests)


def placement_effects(
    requests: Amounts, shapes: Sequence[RequestShape[tuple[str, int]]], rows: Rows, state: ClusterState
) -> list[PlacementEffect]:
    """One for each extended resource in the shapes, since amounts of different resources cannot be compared."""
    by_resource: dict[str, list[tuple[RequestShape[tuple[str, int]], int]]] = {}
    for shape in shapes:
        resource, amount = shape.need
        by_resource.setdefault(resource, []).append((shape, min(amount, _MAX_INT64)))
    effects, requested = [], dict(requests)
    for resource in sorted(by_resource):
        free, state_of_row = np.unique(state.resources.free(resource).take(rows), return_inverse=True)
        if not free.any():
            continue
        own_shapes = [shape for shape, _ in by_resource[resource]]
        amounts = np.array([amount for _, amount in by_resource[resource]], np.int64)
        # A request larger than any node gets size 0, so that it does not distort the mix's ratio of CPU to devices.
        possible = amounts <= state.index(PackingIndex).data().allocatable(resource).take(rows).max()
        # The smallest request is scaled to one unit of capacity.
        scale = UNIT_CAPACITY / amounts.min()
        left = np.maximum(free - min(requested.get(resource, 0), _MAX_INT64), 0)
        effects.append(
            PlacementEffect(
                shapes=own_shapes,
                sizes=_scaled(np.where(possible, amounts, 0), scale).tolist(),
                families=[0] * len(own_shapes),
                state_of_row=state_of_row,
                before=_free_capacity(free, amounts, scale),
                after=_free_capacity(left, amounts, scale),
            )
        )
    return effects


def _free_capacity(free: Rows, amounts: Rows, scale: float) -> FreeCapacity:
    """For each free amount: all of it is usable by a request that fits, and none by a request that does not."""
    capacity = _scaled(free, scale)[:, None]
    return FreeCapacity(capacity * (free[:, None] >= amounts), capacity)


def _scaled(amounts: Rows, scale: float) -> Rows:
    scaled: Rows = np.minimum(amounts * scale, _MAX_CAPACITY).astype(np.int64)
    return scaled
