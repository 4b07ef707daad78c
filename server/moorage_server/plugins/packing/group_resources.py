"""Group resources. Only the greedy search judges them here, so no other pod's requests can make a decision slow."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from moorage_server.model.budget import Budget
from moorage_server.model.caching import BoundedCache
from moorage_server.plugins import group_resources as groups
from moorage_server.plugins.base import Context
from moorage_server.plugins.group_resources.greedy import Greedy
from moorage_server.plugins.group_resources.index import GroupIndex, GroupState
from moorage_server.plugins.group_resources.stock import Stock
from moorage_server.plugins.packing.fragmentation import Outlook, Rows, Supply, representatives
from moorage_server.plugins.packing.index import free_in_groups
from moorage_server.plugins.packing.pod_mix import Running, Shape

_free = lru_cache(maxsize=8192)(free_in_groups)
_afters: BoundedCache[tuple[GroupState, Running], tuple[GroupState | None]] = BoundedCache(16384)


def outlook(wanted: Running, shapes: Sequence[Shape[Running]], rows: Rows, context: Context) -> Outlook:
    """`wanted` is empty for a pod without group requests."""
    state, budget = context.state, context.budget
    chosen, state_of = representatives(state.index(GroupIndex).kinds(), rows)
    before = [state.index(GroupIndex).on(state.nodes.at(row)) for row in chosen.tolist()]
    # Where the greedy search finds no place, the node is taken to lose everything.
    after = [each and _after(each, wanted, budget) for each in before] if wanted else before
    inventories = {each[0] for each in before if each is not None}
    sizes = [min(_sizes(inventories, shape.need, budget), default=0) for shape in shapes]
    supplies = (_supply(states, shapes, budget) for states in (before, after))
    return Outlook(shapes, sizes, [0] * len(shapes), state_of, *supplies)


def _sizes(inventories: set[groups.NodeGroups], wanted: Running, budget: Budget) -> list[int]:
    afters = (_after((offered, ()), wanted, budget) for offered in inventories)
    return [_free(after[0], ()) - _free(*after) for after in afters if after is not None]


def _supply(states: Sequence[GroupState | None], shapes: Sequence[Shape[Running]], budget: Budget) -> Supply:
    free = np.array([[_free(*each) if each else 0] for each in states], np.int64)
    fits = [[bool(each and _after(each, shape.need, budget)) for shape in shapes] for each in states]
    return Supply(free * np.array(fits, np.bool_), free)


def _after(state: GroupState, wanted: Running, budget: Budget) -> GroupState | None:
    key = (state, wanted)
    return (_afters.get(key) or _afters.remember(key, (_place(state, wanted, budget),)))[0]


def _place(state: GroupState, wanted: Running, budget: Budget) -> GroupState | None:
    stock = Stock(*state)
    greedy = Greedy(stock, budget, tight=True)
    for container in wanted:
        placement = greedy.propose(container, is_init=False)
        if placement is None or not greedy.accept(placement, is_init=False):
            return None
    taken = tuple([(name, amount) for name, amount in greedy.held.items() if name in stock.free])
    return state[0], groups.take(state[1], taken)
