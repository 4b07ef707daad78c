"""Extended resources that nodes offer themselves, as device plugins do."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from moorage_server.model.pods import Amounts
from moorage_server.plugins.packing.fragmentation import Floats, Outlook, Rows, Supply
from moorage_server.plugins.packing.index import PackingIndex
from moorage_server.plugins.packing.pod_mix import Shape
from moorage_server.plugins.packing.unit_catalogue import WHOLE
from moorage_server.state.cluster_state import ClusterState

_LARGEST = 2**63 - 1
_MOST_CAPACITY = 2**30


def fullness(requests: Amounts, rows: Rows, state: ClusterState) -> Floats:
    """From 0 to 1: how much of the resources that the pod requests would be in use on each row."""
    empty = np.zeros(len(rows))
    for resource, amount in requests:
        left = state.resources.free(resource).take(rows) - min(amount, _LARGEST)
        empty += np.maximum(left, 0) / np.maximum(state.index(PackingIndex).data().offered(resource).take(rows), 1)
    return 1 - empty / len(requests)


def outlooks(
    requests: Amounts, shapes: Sequence[Shape[tuple[str, int]]], rows: Rows, state: ClusterState
) -> list[Outlook]:
    """One for each resource, since each has a unit of its own."""
    found, taken = [], dict(requests)
    for resource in sorted({shape.need[0] for shape in shapes}):
        free, state_of = np.unique(state.resources.free(resource).take(rows), return_inverse=True)
        if not free.any():
            continue
        own = [shape for shape in shapes if shape.need[0] == resource]
        amounts = np.array([min(shape.need[1], _LARGEST) for shape in own], np.int64)
        # A request that no row could ever meet says nothing of what the others need beside their devices.
        possible = amounts <= state.index(PackingIndex).data().offered(resource).take(rows).max()
        scale = WHOLE / amounts.min()
        sizes = _scaled(amounts * possible, scale).tolist()
        left = np.maximum(free - min(taken.get(resource, 0), _LARGEST), 0)
        before, after = _supply(free, amounts, scale), _supply(left, amounts, scale)
        found.append(Outlook(own, sizes, [0] * len(own), state_of, before, after))
    return found


def _supply(free: Rows, amounts: Rows, scale: float) -> Supply:
    capacity = _scaled(free, scale)[:, None]
    return Supply(capacity * (free[:, None] >= amounts), capacity)


def _scaled(amounts: Rows, scale: float) -> Rows:
    scaled: Rows = np.minimum(amounts * scale, _MOST_CAPACITY).astype(np.int64)
    return scaled
