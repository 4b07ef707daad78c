"""The input to the LEAST_FRAGMENTATION score for KubeDevice's group resources, such as GPUs grouped by switch.

It computes each node's free capacity before and after the pod, and whether each shape (a group of the cluster's pods
with the same request) would still fit. A GroupState is what one node offers and what is in use. Only the greedy search
is used, and never the exhaustive one, so that another pod's difficult request cannot slow down this decision.

`rows` are the candidate nodes, by their index in the NumPy arrays.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from moorage_server.model.caching import BoundedCache
from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins import group_resources
from moorage_server.plugins.base import Context
from moorage_server.plugins.group_resources.availability import GroupAvailability
from moorage_server.plugins.group_resources.greedy import GreedySearch
from moorage_server.plugins.group_resources.index import GroupIndex, GroupState
from moorage_server.plugins.packing.fragmentation import FreeCapacity, PlacementEffect, Rows, representatives
from moorage_server.plugins.packing.index import free_group_capacity
from moorage_server.plugins.packing.pod_mix import GroupRequests, RequestShape

_cached_free_capacity = lru_cache(maxsize=8192)(free_group_capacity)
_placement_cache: BoundedCache[tuple[GroupState, GroupRequests], tuple[GroupState | None]] = BoundedCache(16384)
"""Each result is wrapped in a tuple, so that None can be cached too."""


def placement_effect(
    requests: GroupRequests, shapes: Sequence[RequestShape[GroupRequests]], rows: Rows, context: Context
) -> PlacementEffect:
    """The free capacity of these nodes before and after the pod. `requests` is empty if it has no group requests."""
    state, budget = context.state, context.budget
    index = state.index(GroupIndex)
    chosen, state_of_row = representatives(index.equivalence_classes(), rows)
    before = [index.group_state(state.nodes.at(row)) for row in chosen.tolist()]
    # A node on which the greedy search fails gets None, and so counts as losing all of its capacity.
    after = [_state_after(each, requests, budget) if each else None for each in before] if requests else before
    distinct_offers = {offered for offered, _used in filter(None, before)}
    return PlacementEffect(
        shapes=shapes,
        sizes=[min(_request_sizes(distinct_offers, shape.need, budget), default=0) for shape in shapes],
        families=[0] * len(shapes),
        state_of_row=state_of_row,
        before=_free_capacity(before, shapes, budget),
        after=_free_capacity(after, shapes, budget),
    )


def _request_sizes(
    distinct_offers: set[group_resources.NodeGroups], requests: GroupRequests, budget: SearchBudget
) -> list[int]:
    """The capacity that the requests take on an empty node, for each kind of node on which they fit."""
    sizes = []
    for offered in distinct_offers:
        if after := _state_after((offered, ()), requests, budget):
            sizes.append(_cached_free_capacity(offered, ()) - _cached_free_capacity(*after))
    return sizes


def _free_capacity(
    states: Sequence[GroupState | None], shapes: Sequence[RequestShape[GroupRequests]], budget: SearchBudget
) -> FreeCapacity:
    free = np.array([[_cached_free_capacity(*each) if each else 0] for each in states], np.int64)
    fits = [[bool(each and _state_after(each, shape.need, budget)) for shape in shapes] for each in states]
    return FreeCapacity(free * np.array(fits, np.bool_), free)


def _state_after(state: GroupState, requests: GroupRequests, budget: SearchBudget) -> GroupState | None:
    """The node's group resources after placing the requests, or None if the greedy search finds no place."""
    key = (state, requests)
    (after,) = _placement_cache.get(key) or _placement_cache.remember(key, (_place_greedily(state, requests, budget),))
    return after


def _place_greedily(state: GroupState, requests: GroupRequests, budget: SearchBudget) -> GroupState | None:
    offered, used = state
    availability = GroupAvailability(offered, used)
    greedy = GreedySearch(availability, budget, prefer_used=True)
    for container in requests:
        placement = greedy.propose(container, is_init=False)
        if placement is None or not greedy.accept(placement, is_init=False):
            return None
    # Bitmask resources have no entry in `free`. They are left out because they are never used up.
    taken = tuple([(name, amount) for name, amount in greedy.taken.items() if name in availability.free])
    return offered, group_resources.add_usage(used, taken)
