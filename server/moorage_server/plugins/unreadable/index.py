"""Finds the nodes that reach the device pools which an unreadable object may affect."""

from __future__ import annotations

from typing import Any

import numpy as np

from moorage_server.model.slices import NodeAvailability, ResourceSlice
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask
from moorage_server.state.index import Index
from moorage_server.state.records import Unreadable

_ALL_NODES = NodeAvailability(all_nodes=True)


def covers_pool(record: Unreadable, driver: str, pool: str) -> bool:
    return any(its_driver in ("", driver) and its_pool in ("", pool) for its_driver, its_pool in record.pools)


class FencedPoolIndex(Index):
    """Only a cache, which is filled on demand, so that a cluster without unreadable objects pays nothing for it."""

    record_types = (ResourceSlice, Unreadable)

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._availability: dict[Unreadable, set[NodeAvailability]] = {}

    def put(self, old: Any, new: Any) -> None:
        self._availability.clear()

    def nodes_reaching(self, record: Unreadable) -> Mask:
        """A mask with one boolean for each row of the node table."""
        if record not in self._availability:
            self._availability[record] = self._find_availability(record)
        state, availability = self._state, self._availability[record]
        if _ALL_NODES in availability:
            return np.ones(state.nodes.size, np.bool_)
        mask = state.nodes.named([each.node for each in availability if each.node])
        for each in availability:
            if each.selector is not None:
                mask |= state.masks.selector(each.selector)
        return mask

    def _find_availability(self, record: Unreadable) -> set[NodeAvailability]:
        found = set()
        if record.kind == ResourceSlice.kind:
            found.add(NodeAvailability(record.node) if record.node else _ALL_NODES)
        for each in self._state.objects(ResourceSlice).values():
            if covers_pool(record, each.driver, each.pool):
                found.update(filter(None, (each.available_on, *(device.available_on for device in each.devices))))
        return found
