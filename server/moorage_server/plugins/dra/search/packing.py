"""Exact packing of a few kinds of item into bins, one whole bin at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from moorage_server.plugins.dra.search.bins import Automaton, Bin, Load, Shape
from moorage_server.plugins.dra.search.bounds import Bound, Scales, Stock, simple_bounds
from moorage_server.plugins.dra.search.fractional import pack_fractionally
from moorage_server.plugins.dra.search.meter import Meter

MAX_DEAD_ENDS = 200_000
PATIENCE = 8
"""Steps for each pair of a kind and a kind or bin, before the fractional packing is worth its price."""

Filled = list[tuple[Shape, tuple[int, ...]]]
"""Bins, each with the kinds of its items."""


class _OutOfPatience(Exception):
    pass


def pack(automaton: Automaton, bins: Sequence[Bin], counts: Sequence[int]) -> list[list[tuple[int, int]]] | None:
    """For each bin, (kind, move) for its items. None proves that they do not fit. May raise TooIntricate."""
    positions = defaultdict(list)
    for position, source in enumerate(bins):
        positions[automaton.shape(source)].append(position)
    # Odd bins go first, so that the many equal ones come last, where their symmetry can be used.
    order = sorted(positions, key=lambda shape: (len(positions[shape]), sum(shape.holds.values())))
    filled = _pack({shape: len(positions[shape]) for shape in order}, tuple(counts), automaton.meter)
    if filled is None:
        return None
    contents: list[list[tuple[int, int]]] = [[] for _ in bins]
    for shape, kinds in filled:
        contents[positions[shape].pop(0)] = shape.arrange(kinds)
    return contents


def _pack(stock: Stock, counts: tuple[int, ...], meter: Meter) -> Filled | None:
    bounds = simple_bounds(stock, counts, meter)
    patience = PATIENCE * len(counts) * (len(counts) + sum(stock.values()))
    try:
        return _Search(stock, counts, bounds, meter).run(patience)
    except _OutOfPatience:
        fractional = pack_fractionally(stock, counts, meter)
    if fractional is not None:
        bound, whole = fractional
        bounds.append(bound)
        if bound.slack(stock, counts) >= 0 and (filled := _round(stock, counts, bounds, whole, meter, patience)):
            return filled
    return _Search(stock, counts, bounds, meter).run(None)


def _round(
    stock: Stock, counts: Sequence[int], bounds: list[Bound], whole: Filled, meter: Meter, patience: int
) -> Filled | None:
    """Keep the whole bins of a fractional packing, and try to pack the rest. Failure proves nothing."""
    stock, wanted = stock.copy(), list(counts)
    filled: Filled = []
    for shape, kinds in whole:
        if stock[shape]:
            stock[shape] -= 1
            kept = []
            for kind in kinds:
                if wanted[kind]:
                    wanted[kind] -= 1
                    kept.append(kind)
            filled.append((shape, tuple(kept)))
    try:
        rest = _Search(stock, tuple(wanted), bounds, meter).run(patience)
    except _OutOfPatience:
        return None
    return None if rest is None else filled + rest


class _Search:
    def __init__(self, stock: Stock, counts: tuple[int, ...], bounds: list[Bound], meter: Meter) -> None:
        self.meter = meter
        self.counts = counts
        self.bins = [shape for shape, copies in stock.items() for _ in range(copies)]
        self.scales = Scales(bounds, stock, counts)
        self.room = [self.scales.guards]
        """What the bins from each position on can hold, on all scales."""
        for shape in reversed(self.bins):
            self.room.append(self.room[-1] + self.scales.holds[shape])
        self.room.reverse()
        self.last_home = {
            kind: shape for shape in self.bins for kind, moves in enumerate(shape.moves) if moves is not None
        }
        homes = [sum(n for shape, n in stock.items() if shape.moves[kind] is not None) for kind in range(len(counts))]
        self.order = sorted(range(len(counts)), key=lambda kind: (homes[kind], -self.scales.bulk[kind]))
        self.stop_at: int | None = None

    def run(self, patience: int | None) -> Filled | None:
        if not any(self.counts):
            return []
        if not self.scales.possible or not self.bins:
            return None
        self.stop_at = None if patience is None else self.meter.steps + patience
        dead: dict[tuple[int, ...], int] = {}
        """For what is left to pack, the first position from which it is known not to fit."""
        stack = [(self.counts, self._fillings(0, self.counts))]
        chosen: list[tuple[int, ...]] = []
        while stack:
            wanted, fillings = stack[-1]
            position = len(stack) - 1
            filling = next(fillings, None)
            if filling is None:
                self.meter.backtracks += 1
                if len(dead) < MAX_DEAD_ENDS:
                    dead[wanted] = position
                stack.pop()
                continue
            kinds, rest = filling
            chosen[position:] = [kinds]
            if not any(rest):
                return list(zip(self.bins, chosen, strict=False))
            if dead.get(rest, len(self.bins)) > position + 1:
                stack.append((rest, self._fillings(position + 1, rest)))
            else:
                self.meter.pruned += 1
        return None

    def _fillings(self, position: int, wanted: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
        """The ways to fill one bin so that no wanted item would still fit, and the later bins might hold the rest."""
        shape, meter, weights, guards = self.bins[position], self.meter, self.scales.weights, self.scales.guards
        items = [(kind, moves) for kind in self.order if wanted[kind] and (moves := shape.moves[kind]) is not None]
        # `spare` is the later bins' room, less every item that this bin has passed over.
        spare = self.room[position + 1] - sum(n * weights[k] for k, n in enumerate(wanted) if shape.moves[k] is None)
        # An item that only bins like this one can take may as well go in this one.
        forced = next((kind for kind, _ in items if self.last_home[kind] is shape), None)
        stack: list[tuple[Load, int, int, int, tuple[int, ...]]] = [(shape.empty, 0, 0, spare, ())]
        while stack:
            load, start, used, spare, kinds = stack.pop()
            self._count_step()
            depth = len(stack)
            for at in range(start, len(items)):
                kind, moves = items[at]
                if used < wanted[kind] and (after := load[moves]) is not None:
                    stack.insert(depth, (after, at, used + 1, spare, (*kinds, kind)))
                spare -= (wanted[kind] - used) * weights[kind]
                if spare & guards != guards or (kind == forced and not used):
                    break
                used = 0
            else:
                if len(stack) > depth or spare & guards != guards:
                    continue
                rest = list(wanted)
                for kind in kinds:
                    rest[kind] -= 1
                if any(rest[kind] and load[moves] is not None for kind, moves in items[:start]):
                    meter.pruned += 1
                else:
                    yield kinds, tuple(rest)

    def _count_step(self) -> None:
        meter = self.meter
        meter.steps += 1
        if not meter.steps & 15:
            meter.check()
            if self.stop_at is not None and meter.steps > self.stop_at:
                raise _OutOfPatience
