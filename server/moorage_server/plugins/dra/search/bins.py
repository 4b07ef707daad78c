"""Bins for packing, and an automaton that says which items one bin can hold together."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from moorage_server.model.base import Value
from moorage_server.plugins.dra.search.meter import Meter

MAX_ARRANGEMENTS = 1500
"""Of one set of items in one bin."""
MAX_REMEMBERED = 100_000
"""Arrangements, with each bin counted as BIN_WEIGHT of them."""
BIN_WEIGHT = 30

T = TypeVar("T")

Cost = tuple[tuple[int, int], ...]
"""(field, amount)."""


class Bin(Value, frozen=True):
    """Equal bins are interchangeable."""

    left: tuple[int, ...]
    """What each field holds."""
    labels: tuple[Hashable, ...]
    """Fields with one label are added up across bins to make a bound. None keeps a field out of bounds."""
    moves: tuple[tuple[Cost, ...], ...]
    """For each kind of item, the ways to put one in."""


class TooIntricate(Exception):
    """A bin has too many arrangements to list."""


class Load(dict[int, "Load | None"]):
    """All that a bin may have left after taking some items. Maps a set of moves to the load after one more item.

    An arrangement is one integer, in which each field has a guard bit that an overdraft clears.
    """

    __slots__ = ("arrangements", "automaton", "guards")

    def __init__(self, automaton: Automaton, guards: int, arrangements: frozenset[int]) -> None:
        self.automaton = automaton
        self.guards = guards
        self.arrangements = arrangements

    def __missing__(self, moves: int) -> Load | None:
        automaton, guards = self.automaton, self.guards
        after: set[int] = set()
        for cost in automaton.costs[moves]:
            after.update([rest for left in self.arrangements if (rest := left - cost) & guards == guards])
            if len(after) > MAX_ARRANGEMENTS:
                raise TooIntricate
        if len(self.arrangements) > 16:
            automaton.meter.check()
        load = automaton.load(guards, frozenset(after)) if after else None
        if automaton.remembered < MAX_REMEMBERED:
            self[moves] = load
        return load


class Shape:
    """A bin, ready to be filled."""

    def __init__(self, automaton: Automaton, source: Bin) -> None:
        largest = max([*source.left, *(abs(n) for moves in source.moves for cost in moves for _, n in cost)], default=0)
        width = (largest.bit_length() // 32 + 1) * 32 + 1
        guards = sum(1 << (field + 1) * width - 1 for field in range(len(source.left)))

        def packed(amounts: Iterable[tuple[int, int]]) -> int:
            return sum(amount << field * width for field, amount in amounts)

        self.empty = automaton.load(guards, frozenset([guards + packed(enumerate(source.left))]))
        self.moves = [automaton.number(tuple(map(packed, moves))) if moves else None for moves in source.moves]
        self.holds: dict[Hashable, int] = {}
        """By label."""
        self.sizes: list[dict[Hashable, int]] = [_least_by_label(source, moves) for moves in source.moves]
        for field in sorted({field for moves in source.moves for cost in moves for field, _ in cost}):
            if (label := source.labels[field]) is not None:
                self.holds[label] = self.holds.get(label, 0) + source.left[field]

    def most(self, kind: int, limit: int) -> int:
        """How many items of one kind fit, up to `limit`."""
        moves, load, count = self.moves[kind], self.empty, 0
        while moves is not None and count < limit and (after := load[moves]) is not None:
            load, count = after, count + 1
        return count

    def arrange(self, kinds: Sequence[int]) -> list[tuple[int, int]]:
        """(kind, move) for items that are known to fit together."""
        load, trail = self.empty, []
        for kind in kinds:
            moves = self.moves[kind]
            assert moves is not None
            trail.append((kind, load.automaton.costs[moves], load.arrangements))
            after = load[moves]
            assert after is not None
            load = after
        left, found = min(load.arrangements), []
        for kind, costs, before in reversed(trail):
            move = next(move for move, cost in enumerate(costs) if left + cost in before)
            left += costs[move]
            found.append((kind, move))
        return found


def _least_by_label(source: Bin, moves: Sequence[Cost]) -> dict[Hashable, int]:
    least: dict[Hashable, int] | None = None
    for cost in moves:
        sums: dict[Hashable, int] = {}
        for field, amount in cost:
            sums[source.labels[field]] = sums.get(source.labels[field], 0) + amount
        least = sums if least is None else {label: min(n, sums.get(label, 0)) for label, n in least.items()}
    return least or {}


class Automaton:
    """Loads are built as they are needed, and shared by all the bins and packings of one search."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.costs: list[tuple[int, ...]] = []
        self.remembered = 0
        self._numbers: dict[tuple[int, ...], int] = {}
        self._loads: dict[tuple[int, frozenset[int]], Load] = {}
        self._made: dict[Hashable, Any] = {}

    def recall(self, key: Hashable, make: Callable[[], T]) -> T:
        """Most bins are the same from one packing to the next, so what goes into making them is kept."""
        made: T | None = self._made.get(key)
        if made is None:
            self.meter.check()
            self.remembered += BIN_WEIGHT
            made = self._made[key] = make()
        return made

    def shape(self, source: Bin) -> Shape:
        return self.recall(source, lambda: Shape(self, source))

    def number(self, costs: tuple[int, ...]) -> int:
        number = self._numbers.setdefault(costs, len(self.costs))
        if number == len(self.costs):
            self.costs.append(costs)
        return number

    def load(self, guards: int, arrangements: frozenset[int]) -> Load:
        load = self._loads.get((guards, arrangements))
        if load is None:
            load = Load(self, guards, arrangements)
            if self.remembered < MAX_REMEMBERED:
                self.remembered += len(arrangements)
                self._loads[guards, arrangements] = load
        return load
