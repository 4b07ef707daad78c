"""Bounds that let the device search's bin packing prove early that the items do not fit.

Each bound gives every kind of item a weight, and every type of bin a limit that no set of items in it can exceed. If
the items weigh more than all the bins' limits together, no packing exists.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from operator import mul
from typing import NamedTuple

from moorage_server.plugins.dra.search.bins import BinType
from moorage_server.plugins.dra.search.bitmasks import set_bits
from moorage_server.plugins.dra.search.progress import SearchProgress

BinCounts = dict[BinType, int]
"""How many bins there are of each type."""


class WeightBound(NamedTuple):
    weights: list[int]
    """For each kind of item."""
    limits: list[int]
    """For each type of bin, in the order of the BinCounts."""

    def total_limit(self, bin_counts: BinCounts) -> int:
        total: int = sum(map(mul, self.limits, bin_counts.values()))
        return total

    def total_weight(self, item_counts: Sequence[int]) -> int:
        total: int = sum(map(mul, self.weights, item_counts))
        return total

    def is_exceeded(self, bin_counts: BinCounts, item_counts: Sequence[int]) -> bool:
        return self.total_weight(item_counts) > self.total_limit(bin_counts)


def simple_bounds(bin_counts: BinCounts, item_counts: Sequence[int], progress: SearchProgress) -> list[WeightBound]:
    """The bounds that are cheap to work out, from the number of items and from their sizes."""
    kinds = range(len(item_counts))
    bounds = []
    usable_bins = []  # For each kind of item, a bitmask of the bin types that can hold one.
    for kind in kinds:
        # Count the items of this kind alone.
        max_items = [bin_type.max_items(kind, item_counts[kind]) for bin_type in bin_counts]
        bounds.append(WeightBound([1 if other == kind else 0 for other in kinds], max_items))
        usable_bins.append(sum(1 << position for position, count in enumerate(max_items) if count))
    bin_types = list(bin_counts)
    usable_sizes = [[bin_types[at].item_sizes[kind] for at in set_bits(usable_bins[kind])] for kind in kinds]

    seen = set()
    for label in dict.fromkeys(label for bin_type in bin_types for label in bin_type.capacity_by_label):
        sizes = [min([by_label.get(label, 0) for by_label in usable_sizes[kind]], default=0) for kind in kinds]
        capacities = [bin_type.capacity_by_label.get(label, 0) for bin_type in bin_types]
        if (key := (*sizes, *capacities)) not in seen:
            seen.add(key)
            progress.check_budget()
            bounds += _size_bounds(sizes, capacities, usable_bins)
    return bounds


def _size_bounds(sizes: list[int], capacities: list[int], usable_bins: list[int]) -> Iterator[WeightBound]:
    """The bounds from one measure, such as memory, given each kind's size and each bin type's capacity."""
    # Measure in whole multiples of each item's size. A bin of 80 holds two units of 30, and the remainder is no use.
    for unit in sorted({1, *sizes} - {0}):
        yield WeightBound([size // unit for size in sizes], [capacity // unit for capacity in capacities])
    # Items that can go only in some of the bins must fit in those bins.
    for subset in dict.fromkeys(usable_bins):
        if subset.bit_count() < len(capacities):
            # `subset` is a bitmask of bin types. An item that can also go elsewhere weighs nothing here.
            weights = [0 if usable & ~subset else size for usable, size in zip(usable_bins, sizes, strict=True)]
            limits = [capacity if subset >> position & 1 else 0 for position, capacity in enumerate(capacities)]
            yield WeightBound(weights, limits)


class CombinedBounds:
    """Many bounds in one integer, with a bit field for each, so that one subtraction updates all of them.

    Above each field is a *sentinel* bit. Start from `sentinels`, add the limits of some bins, and subtract the weights
    of some items: a sentinel that has become 0 shows that its bound is exceeded.
    """

    def __init__(self, bounds: Sequence[WeightBound], bin_counts: BinCounts, item_counts: Sequence[int]) -> None:
        self.exceeded = False
        """Whether some bound already proves that the items do not fit. If so, the other fields are incomplete."""
        self.sentinels = 0
        self.weights = [0] * len(item_counts)
        self.relative_sizes = [0.0] * len(item_counts)
        """The fraction of the total limit that one item of each kind takes, summed over the bounds on several kinds."""
        limits = [0] * len(bin_counts)
        for bound in bounds:
            total_limit = bound.total_limit(bin_counts)
            if bound.total_weight(item_counts) > total_limit:
                self.exceeded = True
                break
            shift = self.sentinels.bit_length()
            self.sentinels |= 1 << (shift + total_limit.bit_length())
            self.weights = [fields + (new << shift) for fields, new in zip(self.weights, bound.weights, strict=True)]
            limits = [fields + (new << shift) for fields, new in zip(limits, bound.limits, strict=True)]
            weighted_kinds = len(item_counts) - bound.weights.count(0)
            if total_limit and weighted_kinds > 1:
                pairs = zip(self.relative_sizes, bound.weights, strict=True)
                self.relative_sizes = [size + weight / total_limit for size, weight in pairs]
        self.limits = dict(zip(bin_counts, limits, strict=True))
