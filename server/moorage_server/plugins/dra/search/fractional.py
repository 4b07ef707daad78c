"""Packing in which bins may be cut into fractions: a linear programme, solved by generating its columns.

Floating point only proposes weights. What a bin can hold is then worked out in integers, so the bound is exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import mul

from moorage_server.plugins.dra.search.bins import Load, Shape
from moorage_server.plugins.dra.search.bounds import Bound, Stock
from moorage_server.plugins.dra.search.meter import Meter

MAX_LOADS = 3000
MAX_ROUNDS = 80
PRECISION = 1 << 24
TOLERANCE = 1e-9

Pattern = tuple[Shape, tuple[int, ...]]
Column = list[tuple[int, float]]


def pack_fractionally(stock: Stock, counts: Sequence[int], meter: Meter) -> tuple[Bound, list[Pattern]] | None:
    """A strong bound, and the whole bins of a good fractional packing. None if the bins are too varied inside."""
    programme = _Programme(stock, counts)
    bound = None
    for _ in range(MAX_ROUNDS):
        prices = programme.prices()[: len(counts)]
        weights = [max(0, round(price / max(*prices, TOLERANCE) * PRECISION)) for price in prices]
        holds = []
        for shape in stock:
            heaviest = _heaviest(shape, weights, counts, meter)
            if heaviest is None:
                return None
            holds.append(heaviest[0])
            programme.offer((shape, heaviest[1]))
        bound = Bound(weights, holds)
        if bound.slack(stock, counts) < 0 or not programme.improve(meter):
            break
    return None if bound is None else (bound, programme.whole_bins())


def _heaviest(
    shape: Shape, weights: list[int], counts: Sequence[int], meter: Meter
) -> tuple[int, tuple[int, ...]] | None:
    """The greatest weight that the bin can hold, and the kinds that make it up."""
    best: dict[frozenset[int], tuple[int, tuple[int, ...], Load]] = {shape.empty.arrangements: (0, (), shape.empty)}
    for kind, moves in enumerate(shape.moves):
        if moves is None or not weights[kind]:
            continue
        meter.check()
        meter.steps += 1
        for weight, kinds, load in list(best.values()):
            for _ in range(counts[kind]):
                after = load[moves]
                if after is None:
                    break
                weight, kinds, load = weight + weights[kind], (*kinds, kind), after
                known = best.get(load.arrangements)
                if known is None or known[0] < weight:
                    best[load.arrangements] = weight, kinds, load
        if len(best) > MAX_LOADS:
            return None
    return max(entry[:2] for entry in best.values())


class _Programme:
    """The revised simplex method, maximising how many times over the items can be packed.

    There is a row for each kind, then one for each shape.
    """

    def __init__(self, stock: Stock, counts: Sequence[int]) -> None:
        size = len(counts) + len(stock)
        self.rows = {shape: row for row, shape in enumerate(stock, len(counts))}
        self.inverse = [[float(row == column) for column in range(size)] for row in range(size)]
        # Unequal specks in place of zeros keep the method from cycling.
        self.values = [1e-7 * (1 + row / size) for row in range(len(counts))] + [float(n) for n in stock.values()]
        self.basis: list[Pattern | None] = [None] * size
        self.columns: dict[Pattern, Column] = {}
        self.goal = self._enter([(row, float(count)) for row, count in enumerate(counts)], None, None)

    def prices(self) -> list[float]:
        return self.inverse[self.goal]

    def offer(self, pattern: Pattern) -> None:
        shape, kinds = pattern
        self.columns[pattern] = [(self.rows[shape], 1.0), *((k, -float(kinds.count(k))) for k in dict.fromkeys(kinds))]

    def improve(self, meter: Meter) -> bool:
        """Do the best with the patterns offered so far. False if none of them helps."""
        for pivots in range(4 * len(self.values)):
            meter.check()
            meter.steps += 1
            prices = self.prices()
            offers: list[tuple[float, Column, Pattern | None]] = [
                (sum([prices[row] * amount for row, amount in column]), column, pattern)
                for pattern, column in self.columns.items()
            ]
            offers.append((min(prices), [(prices.index(min(prices)), 1.0)], None))
            loss, column, pattern = min(offers, key=lambda offer: offer[0])
            if loss > -TOLERANCE or self._enter(column, pattern, self.goal) < 0:
                return pivots > 0
        return True

    def _enter(self, column: Column, pattern: Pattern | None, keep: int | None) -> int:
        """Bring the column into the basis, in any row but `keep`. Returns the row, or -1 if there is none."""
        rows, amounts = zip(*column, strict=True)
        direction = [sum(map(mul, map(line.__getitem__, rows), amounts)) for line in self.inverse]
        ratios = [
            (self.values[row] / rate, row) for row, rate in enumerate(direction) if rate > TOLERANCE and row != keep
        ]
        if not ratios:
            return -1
        step, leaving = min(ratios)
        pivot = [entry / direction[leaving] for entry in self.inverse[leaving]]
        for row, rate in enumerate(direction):
            if abs(rate) > TOLERANCE:
                self.inverse[row] = [entry - rate * own for entry, own in zip(self.inverse[row], pivot, strict=True)]
                self.values[row] -= rate * step
        self.inverse[leaving], self.values[leaving], self.basis[leaving] = pivot, step, pattern
        return leaving

    def whole_bins(self) -> list[Pattern]:
        pairs = zip(self.basis, self.values, strict=True)
        return [pattern for pattern, value in pairs if pattern for _ in range(int(value + 1e-4))]
