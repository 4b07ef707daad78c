"""Bounds for packing. Each gives items a weight, and says how much weight a bin can hold at most."""

from __future__ import annotations

from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

from moorage_server.plugins.dra.search.bins import Shape
from moorage_server.plugins.dra.search.meter import Meter

Stock = dict[Shape, int]
"""How many bins there are of each shape."""


class Bound(NamedTuple):
    weights: list[int]
    """By kind of item."""
    holds: list[int]
    """By shape, in the order of the stock."""

    def slack(self, stock: Stock, counts: Sequence[int]) -> int:
        room: int = sum(map(mul, self.holds, stock.values()))
        weight: int = sum(map(mul, self.weights, counts))
        return room - weight


def simple_bounds(stock: Stock, counts: Sequence[int], meter: Meter) -> list[Bound]:
    """By each kind alone, by total size, by size in whole multiples of one item, and by size within a kind's bins."""
    kinds = range(len(counts))
    most = [[shape.most(kind, counts[kind]) for shape in stock] for kind in kinds]
    bounds = [Bound([int(other == kind) for other in kinds], most[kind]) for kind in kinds]
    homes = [sum(1 << at for at, count in enumerate(most[kind]) if count) for kind in kinds]
    shapes = list(enumerate(stock))
    known = set()
    for label in dict.fromkeys(label for shape in stock for label in shape.holds):
        sizes = [
            min([s.sizes[kind].get(label, 0) for at, s in shapes if homes[kind] >> at & 1], default=0) for kind in kinds
        ]
        holds = [shape.holds.get(label, 0) for shape in stock]
        if (key := (*sizes, *holds)) in known:
            continue
        known.add(key)
        meter.check()
        for step in sorted({1, *sizes} - {0}):
            bounds.append(Bound([size // step for size in sizes], [room // step for room in holds]))
        for within in dict.fromkeys(homes):
            if within.bit_count() < len(stock):
                weights = [0 if own & ~within else size for own, size in zip(homes, sizes, strict=True)]
                bounds.append(Bound(weights, [room * (within >> at & 1) for at, room in enumerate(holds)]))
    return bounds


class Scales:
    """Many bounds side by side in one integer, so that one subtraction and one look at the guard bits checks all."""

    def __init__(self, bounds: Sequence[Bound], stock: Stock, counts: Sequence[int]) -> None:
        self.possible = True
        self.guards = 0
        self.weights = [0] * len(counts)
        self.bulk = [0.0] * len(counts)
        """How much of the room one item takes, summed over the scales that several kinds share."""
        holds = [0] * len(stock)
        for bound in bounds:
            room = sum(map(mul, bound.holds, stock.values()))
            if sum(map(mul, bound.weights, counts)) > room:
                self.possible = False
                break
            shift = self.guards.bit_length()
            self.guards |= 1 << shift + room.bit_length()
            self.weights = [total + (own << shift) for total, own in zip(self.weights, bound.weights, strict=True)]
            holds = [total + (own << shift) for total, own in zip(holds, bound.holds, strict=True)]
            if room and bound.weights.count(0) < len(counts) - 1:
                self.bulk = [total + own / room for total, own in zip(self.bulk, bound.weights, strict=True)]
        self.holds = dict(zip(stock, holds, strict=True))
