"""The bins of the device search's bin packing, and the test of which items fit in one bin together.

A bin has several dimensions, such as a GPU's memory slices. An item may have several *ways* to go into it, such as the
positions of a partition, each with its own cost. Rather than choose a way, a BinState keeps every *arrangement*: every
vector of remaining capacity that some choice of ways leads to. The states and the steps between them are cached, which
makes them a lazily built finite automaton, so testing one more item is usually a single dictionary lookup.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from moorage_server.model.base import Value
from moorage_server.plugins.dra.search.progress import SearchProgress

MAX_ARRANGEMENTS = 1500
"""The limit for one set of items in one bin."""
MAX_CACHE_SIZE = 100_000
"""Counted in arrangements."""
CACHED_OBJECT_SIZE = 30
"""How many arrangements each other cached object counts as."""

T = TypeVar("T")

Cost = tuple[tuple[int, int], ...]
"""What an item uses of a bin, as (dimension, amount) pairs."""


class Bin(Value, frozen=True):
    """Describes a bin. Bins that compare equal are interchangeable."""

    capacities: tuple[int, ...]
    """For each dimension."""
    labels: tuple[Hashable, ...]
    """For each dimension. Those with one label are added up over all bins to give a bound. None leaves one out."""
    ways: tuple[tuple[Cost, ...], ...]
    """For each kind of item, the cost of each way to put one in. Empty if that kind cannot go in this bin."""


class TooManyArrangements(Exception):
    """A bin can be filled in too many ways to list, so bin packing gives up."""


class BinState(dict[int, "BinState | None"]):
    """A bin with some items in it. `state[ways_id]` is the state after one more item, or None if that does not fit.

    An arrangement is stored as one integer, with a bit field for each dimension, so one subtraction applies a whole
    cost. The top bit of each field is a *sentinel* that starts as 1. It becomes 0 if the field would go negative.
    """

    __slots__ = ("arrangements", "cache", "sentinels")

    def __init__(self, cache: BinCache, sentinels: int, arrangements: frozenset[int]) -> None:
        self.cache = cache
        self.sentinels = sentinels
        self.arrangements = arrangements

    def __missing__(self, ways_id: int) -> BinState | None:
        cache, sentinels = self.cache, self.sentinels
        after: set[int] = set()
        for cost in cache.encoded_ways[ways_id]:
            # Keep the arrangements in which every sentinel is still set, which means that the item fits.
            after.update([left for before in self.arrangements if (left := before - cost) & sentinels == sentinels])
            if len(after) > MAX_ARRANGEMENTS:
                raise TooManyArrangements
        if len(self.arrangements) > 16:  # Smaller steps are too quick to be worth reading the clock.
            cache.progress.check_budget()
        state = cache.state(sentinels, frozenset(after)) if after else None
        if not cache.is_full():
            self[ways_id] = state
        return state


class BinType:
    """A Bin in the encoded form that the packing works on. Equal bins share one instance."""

    def __init__(self, cache: BinCache, source: Bin) -> None:
        all_costs = [pair for ways in source.ways for cost in ways for pair in cost]
        largest = max([*source.capacities, *(abs(amount) for _, amount in all_costs)], default=0)
        # Rounding the width up lets bins of similar size share states. The extra bit is the sentinel.
        width = (largest.bit_length() // 32 + 1) * 32 + 1
        sentinels = sum(1 << ((dimension + 1) * width - 1) for dimension in range(len(source.capacities)))

        def encode(amounts: Iterable[tuple[int, int]]) -> int:
            return sum(amount << (dimension * width) for dimension, amount in amounts)

        self.empty = cache.state(sentinels, frozenset([sentinels + encode(enumerate(source.capacities))]))
        self.ways_ids = [cache.ways_id(tuple(map(encode, ways))) if ways else None for ways in source.ways]
        """For each kind of item, the key with which to add one to a BinState. None if it cannot go in this bin."""
        self.item_sizes = [_least_cost_by_label(source, ways) for ways in source.ways]
        """For each kind of item, the least that it uses of the dimensions with each label."""
        self.capacity_by_label: dict[Hashable, int] = {}
        for dimension in sorted({dimension for dimension, _ in all_costs}):
            if (label := source.labels[dimension]) is not None:
                self.capacity_by_label[label] = self.capacity_by_label.get(label, 0) + source.capacities[dimension]

    def max_items(self, kind: int, limit: int) -> int:
        """How many items of one kind fit in the empty bin, up to `limit`."""
        ways_id = self.ways_ids[kind]
        if ways_id is None:
            return 0
        state, count = self.empty, 0
        while count < limit and (after := state[ways_id]) is not None:
            state = after
            count += 1
        return count

    def arrange(self, kinds: Sequence[int]) -> list[tuple[int, int]]:
        """Choose a way for each of some items that are known to fit together. Returns (kind, way) pairs."""
        state, history = self.empty, []
        for kind in kinds:
            ways_id = self.ways_ids[kind]
            assert ways_id is not None
            history.append((kind, state.cache.encoded_ways[ways_id], state.arrangements))
            after = state[ways_id]
            assert after is not None
            state = after
        # Walk back from one final arrangement, each time by a way that leads to an arrangement of the previous state.
        arrangement, chosen = min(state.arrangements), []
        for kind, costs, previous in reversed(history):
            way = next(way for way, cost in enumerate(costs) if arrangement + cost in previous)
            arrangement += costs[way]
            chosen.append((kind, way))
        return chosen


def _least_cost_by_label(source: Bin, ways: Sequence[Cost]) -> dict[Hashable, int]:
    least: dict[Hashable, int] | None = None
    for cost in ways:
        totals: dict[Hashable, int] = {}
        for dimension, amount in cost:
            label = source.labels[dimension]
            totals[label] = totals.get(label, 0) + amount
        least = totals if least is None else {label: min(size, totals.get(label, 0)) for label, size in least.items()}
    return least or {}


class BinCache:
    """Keeps bins and their states for all the packings of one search, most of which differ in only a few bins."""

    def __init__(self, progress: SearchProgress) -> None:
        self.progress = progress
        self.encoded_ways: list[tuple[int, ...]] = []
        """By ways id, the encoded cost of each way to add an item."""
        self._size = 0
        self._ways_ids: dict[tuple[int, ...], int] = {}
        self._states: dict[tuple[int, frozenset[int]], BinState] = {}
        self._objects: dict[Hashable, Any] = {}

    def is_full(self) -> bool:
        """A full cache still gives right answers, but stores no more states."""
        return self._size >= MAX_CACHE_SIZE

    def get_or_make(self, key: Hashable, make: Callable[[], T]) -> T:
        found: T | None = self._objects.get(key)
        if found is None:
            self.progress.check_budget()
            self._size += CACHED_OBJECT_SIZE
            found = self._objects[key] = make()
        return found

    def bin_type(self, source: Bin) -> BinType:
        return self.get_or_make(source, lambda: BinType(self, source))

    def ways_id(self, encoded_costs: tuple[int, ...]) -> int:
        ways_id = self._ways_ids.setdefault(encoded_costs, len(self.encoded_ways))
        if ways_id == len(self.encoded_ways):
            self.encoded_ways.append(encoded_costs)
        return ways_id

    def state(self, sentinels: int, arrangements: frozenset[int]) -> BinState:
        state = self._states.get((sentinels, arrangements))
        if state is None:
            state = BinState(self, sentinels, arrangements)
            if not self.is_full():
                self._size += len(arrangements)
                self._states[sentinels, arrangements] = state
        return state
