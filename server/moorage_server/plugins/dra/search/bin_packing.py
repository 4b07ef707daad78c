"""Exact bin packing for a few kinds of item. The device search uses it to fit requests onto GPUs and NUMA nodes.

It is a branch-and-bound search that fills one whole bin at a time (bin completion). It tries only fillings to which no
remaining item could be added, and drops a branch as soon as a bound shows that the later bins cannot hold the rest. If
that does not finish quickly, the linear relaxation supplies a stronger bound and a good first guess.

Items of one *kind* are interchangeable, as are bins of one *type*. A *way* is one of several costs at which an item can
go into a bin, and a *pattern* is a type of bin with the items in it. All bounds are kept in one integer, with a
*sentinel* bit for each that becomes 0 when that bound is exceeded (see CombinedBounds).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from moorage_server.plugins.dra.search.bins import Bin, BinCache, BinState, BinType
from moorage_server.plugins.dra.search.bounds import BinCounts, CombinedBounds, WeightBound, simple_bounds
from moorage_server.plugins.dra.search.fractional import Pattern, pack_fractionally
from moorage_server.plugins.dra.search.progress import SearchProgress

_STEPS_BETWEEN_CHECKS = 16
MAX_DEAD_ENDS = 200_000
QUICK_SEARCH_FACTOR = 8
"""Scales the number of steps that the search may take before solving the linear relaxation is worth its cost."""

ItemCounts = tuple[int, ...]
"""How many items there are of each kind."""


class _QuickSearchGaveUp(Exception):
    """A search with a limit on its steps reached that limit."""


def pack(cache: BinCache, bins: Sequence[Bin], item_counts: Sequence[int]) -> list[list[tuple[int, int]]] | None:
    """For each bin, its items as (kind, index into Bin.ways[kind]). None proves that the items do not fit.

    May raise TooManyArrangements.
    """
    positions = defaultdict(list)
    for position, source in enumerate(bins):
        positions[cache.bin_type(source)].append(position)
    # Rare types go first, so that the search ends with many equal bins, whose order it need not vary.
    order = sorted(positions, key=lambda each: (len(positions[each]), sum(each.capacity_by_label.values())))
    bin_counts = {bin_type: len(positions[bin_type]) for bin_type in order}
    filled = _pack_by_type(bin_counts, tuple(item_counts), cache.progress)
    if filled is None:
        return None
    contents: list[list[tuple[int, int]]] = [[] for _ in bins]
    for bin_type, kinds in filled:
        contents[positions[bin_type].pop(0)] = bin_type.arrange(kinds)
    return contents


def _pack_by_type(bin_counts: BinCounts, item_counts: ItemCounts, progress: SearchProgress) -> list[Pattern] | None:
    bounds = simple_bounds(bin_counts, item_counts, progress)
    max_steps = QUICK_SEARCH_FACTOR * len(item_counts) * (len(item_counts) + sum(bin_counts.values()))
    try:
        return _BinCompletion(bin_counts, item_counts, bounds, progress).run(max_steps)
    except _QuickSearchGaveUp:
        fractional = pack_fractionally(bin_counts, item_counts, progress)
    if fractional is not None:
        bound, whole_bins = fractional
        if bound.is_exceeded(bin_counts, item_counts):
            return None
        bounds.append(bound)
        # Keep the bins that the relaxation fills whole, and try to pack the rest. A failure here proves nothing.
        filled, bins_left, items_left = _use_patterns(whole_bins, bin_counts, item_counts)
        with suppress(_QuickSearchGaveUp):
            rest = _BinCompletion(bins_left, items_left, bounds, progress).run(max_steps)
            if rest is not None:
                return filled + rest
    return _BinCompletion(bin_counts, item_counts, bounds, progress).run(max_steps=None)


def _use_patterns(
    patterns: list[Pattern], bin_counts: BinCounts, item_counts: ItemCounts
) -> tuple[list[Pattern], BinCounts, ItemCounts]:
    """Fill bins as the patterns say, while bins and items last. Returns those bins, and the bins and items left."""
    bins_left, items_left = bin_counts.copy(), list(item_counts)
    filled: list[Pattern] = []
    for bin_type, kinds in patterns:
        if bins_left[bin_type]:
            bins_left[bin_type] -= 1
            packed = []
            for kind in kinds:
                if items_left[kind]:
                    items_left[kind] -= 1
                    packed.append(kind)
            filled.append((bin_type, tuple(packed)))
    return filled, bins_left, tuple(items_left)


class _BinCompletion:
    """One run of the branch-and-bound search. It uses explicit stacks, since there may be very many bins."""

    def __init__(
        self, bin_counts: BinCounts, item_counts: ItemCounts, bounds: list[WeightBound], progress: SearchProgress
    ) -> None:
        self.progress = progress
        self.item_counts = item_counts
        self.bins = [bin_type for bin_type, count in bin_counts.items() for _ in range(count)]
        self.bounds = CombinedBounds(bounds, bin_counts, item_counts)
        self.limit_from = [self.bounds.sentinels]
        """For each position, the combined limits of the bins from there on."""
        for bin_type in reversed(self.bins):
            self.limit_from.append(self.limit_from[-1] + self.bounds.limits[bin_type])
        self.limit_from.reverse()

        self.last_usable_type: dict[int, BinType] = {}
        """For each kind of item, the last type of bin that accepts it."""
        usable_bins = [0] * len(item_counts)
        for bin_type, count in bin_counts.items():
            for kind, ways_id in enumerate(bin_type.ways_ids):
                if count and ways_id is not None:
                    self.last_usable_type[kind] = bin_type
                    usable_bins[kind] += count
        sizes = self.bounds.relative_sizes
        self.kind_order = sorted(range(len(item_counts)), key=lambda kind: (usable_bins[kind], -sizes[kind]))
        """The hardest kinds come first: those that the fewest bins accept, and then the largest."""
        self.last_step: int | None = None

    def run(self, max_steps: int | None) -> list[Pattern] | None:
        """The bins that are used, or None if the items do not fit. Raises _QuickSearchGaveUp."""
        if not any(self.item_counts):
            return []
        if self.bounds.exceeded or not self.bins:
            return None
        self.last_step = None if max_steps is None else self.progress.steps + max_steps
        # For some remaining items, the position from which the bins are known to be too few for them.
        dead_ends: dict[ItemCounts, int] = {}
        stack = [(self.item_counts, self._fillings(0, self.item_counts))]
        chosen: list[tuple[int, ...]] = []
        while stack:
            unpacked, fillings = stack[-1]
            position = len(stack) - 1
            filling = next(fillings, None)
            if filling is None:
                self.progress.backtracks += 1
                if len(dead_ends) < MAX_DEAD_ENDS:
                    dead_ends[unpacked] = position
                stack.pop()
                continue
            kinds, rest = filling
            chosen[position:] = [kinds]
            if not any(rest):
                return list(zip(self.bins, chosen, strict=False))
            # Go on only if more bins are left than were already found to be too few for these items.
            if position + 1 < dead_ends.get(rest, len(self.bins)):
                stack.append((rest, self._fillings(position + 1, rest)))
            else:
                self.progress.pruned += 1
        return None

    def _fillings(self, position: int, unpacked: ItemCounts) -> Iterator[tuple[tuple[int, ...], ItemCounts]]:
        """Each way to fill one bin so that no further item fits, and the later bins might still hold the rest.

        Yields the kind of each item in the bin, and the counts of the remaining items.
        """
        bin_type, weights, sentinels = self.bins[position], self.bounds.weights, self.bounds.sentinels
        ways_ids = bin_type.ways_ids
        usable = [(kind, ways) for kind in self.kind_order if unpacked[kind] and (ways := ways_ids[kind]) is not None]
        # `slack` is the later bins' combined limits, less the weight of every item that is left for them.
        slack = self.limit_from[position + 1]
        slack -= sum(count * weights[kind] for kind, count in enumerate(unpacked) if ways_ids[kind] is None)
        # If an item can go only in bins of this type, they are interchangeable, so it may as well go in this one.
        required = next((kind for kind, _ in usable if self.last_usable_type[kind] is bin_type), None)

        # An entry is a partly filled bin. It may add kinds from usable[start] on, and has `added` items of that kind.
        stack: list[tuple[BinState, int, int, int, tuple[int, ...]]] = [(bin_type.empty, 0, 0, slack, ())]
        while stack:
            state, start, added, slack, kinds = stack.pop()
            self._count_step()
            depth = len(stack)
            for index in range(start, len(usable)):
                kind, ways_id = usable[index]
                if added < unpacked[kind] and (after := state[ways_id]) is not None:
                    stack.insert(depth, (after, index, added + 1, slack, (*kinds, kind)))
                # Moving on to the next kind leaves the rest of this kind to the later bins.
                slack -= (unpacked[kind] - added) * weights[kind]
                if slack & sentinels != sentinels or (kind == required and not added):
                    break
                added = 0
            else:
                has_room = len(stack) > depth
                if has_room or slack & sentinels != sentinels:
                    continue
                rest = list(unpacked)
                for kind in kinds:
                    rest[kind] -= 1
                if any(rest[kind] and state[ways_id] is not None for kind, ways_id in usable[:start]):
                    self.progress.pruned += 1  # An item of an earlier kind would still fit.
                else:
                    yield kinds, tuple(rest)

    def _count_step(self) -> None:
        progress = self.progress
        progress.steps += 1
        if progress.steps % _STEPS_BETWEEN_CHECKS == 0:
            progress.check_budget()
            if self.last_step is not None and progress.steps > self.last_step:
                raise _QuickSearchGaveUp
