"""Bipartite matching with capacities: can every item be given a place in a bin that accepts its kind?

The complete search for group resources uses it to see early that the requested groups (the items) outnumber the places
for them in a node's groups (the bins). Items are added one at a time along augmenting paths.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from moorage_server.model.search_budget import SearchBudget

_Bin = frozenset[int]
"""A bin is identified by the kinds of item that it accepts."""


def can_match_all(item_counts: Sequence[int], capacities: Mapping[_Bin, int], budget: SearchBudget) -> bool:
    """`item_counts` is the number of items of each kind, and `capacities` the number that each bin can take."""
    if sum(item_counts) > sum(capacities.values()):
        return False
    contents: dict[_Bin, Counter[int]] = {accepted: Counter() for accepted in capacities}
    for kind, count in enumerate(item_counts):
        for _ in range(count):
            if not _add_item(kind, capacities, contents, budget):
                return False
    return True


def _add_item(
    new_kind: int, capacities: Mapping[_Bin, int], contents: dict[_Bin, Counter[int]], budget: SearchBudget
) -> bool:
    """Add one item, moving others along the shortest chain of bins that ends in a bin with room."""
    # A breadth-first search over kinds. It records the bin that each kind would leave, and which kind enters each bin.
    moved_from: dict[int, _Bin | None] = {new_kind: None}
    entered_by: dict[_Bin, int] = {}
    queue = [new_kind]
    for kind in queue:
        budget.check()
        for target in capacities:
            if kind not in target or target in entered_by:
                continue
            entered_by[target] = kind
            if contents[target].total() < capacities[target]:
                _apply_moves(target, entered_by, moved_from, contents)
                return True
            for other, count in contents[target].items():
                if count and other not in moved_from:
                    moved_from[other] = target
                    queue.append(other)
    return False


def _apply_moves(
    last: _Bin, entered_by: dict[_Bin, int], moved_from: dict[int, _Bin | None], contents: dict[_Bin, Counter[int]]
) -> None:
    """Follow the chain backwards, from the bin that has room to the new item."""
    target: _Bin | None = last
    while target is not None:
        kind = entered_by[target]
        contents[target][kind] += 1
        target = moved_from[kind]
        if target is not None:
            contents[target][kind] -= 1
