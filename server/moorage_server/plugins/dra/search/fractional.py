"""The linear relaxation of bin packing, in which a fraction of a bin may be used. Hard device searches need it.

It is solved by column generation (the Gilmore-Gomory method). A *pattern* is a set of items that fit in one bin. HiGHS
finds the best mix of the patterns known so far, and its dual values give each kind of item a weight. The heaviest
pattern for each type of bin is then added, until none improves the mix.

Floating point only proposes the weights. They are rounded to integers, and the most that a bin can hold is worked out
exactly, so the resulting bound is a proof whatever the solver returns.

Items of one *kind* are interchangeable. A bin's *state* stands for the room that is left in it, and `state[ways_id]` is
the state after one more item of a kind, or None if that does not fit.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from moorage_server.plugins.dra.search.bins import BinState, BinType
from moorage_server.plugins.dra.search.bounds import BinCounts, WeightBound
from moorage_server.plugins.dra.search.progress import SearchProgress

MAX_BIN_STATES = 3000
MAX_ROUNDS = 80
MAX_ITERATIONS_PER_ROW = 20
"""HiGHS cannot be cancelled when the search's time runs out, so each of its runs is kept short."""
MAX_WEIGHT = 1 << 24
TOLERANCE = 1e-7

Pattern = tuple[BinType, tuple[int, ...]]
"""A type of bin, and the kind of each item in it."""


def pack_fractionally(
    bin_counts: BinCounts, item_counts: Sequence[int], progress: SearchProgress
) -> tuple[WeightBound, list[Pattern]] | None:
    """A strong bound, and the bins that the fractional packing uses whole. None if a bin has too many states."""
    program = _PatternProgram(bin_counts, item_counts)
    bound = None
    for _ in range(MAX_ROUNDS):
        weights = program.item_weights()
        limits, patterns = [], []
        for bin_type in bin_counts:
            heaviest = _heaviest_pattern(bin_type, weights, item_counts, progress)
            if heaviest is None:
                return None
            weight, kinds = heaviest
            limits.append(weight)
            patterns.append((bin_type, kinds))
        bound = WeightBound(weights, limits)
        if bound.is_exceeded(bin_counts, item_counts):
            break
        progress.check_budget()
        progress.steps += 1
        if not program.improve(patterns):
            break
    return None if bound is None else (bound, program.whole_bins())


def _heaviest_pattern(
    bin_type: BinType, weights: list[int], item_counts: Sequence[int], progress: SearchProgress
) -> tuple[int, tuple[int, ...]] | None:
    """The greatest weight that the bin can hold, and the kinds of those items. None if there are too many states.

    This is the knapsack problem, solved by dynamic programming: it keeps the heaviest way to reach each state.
    """
    empty = bin_type.empty
    heaviest: dict[frozenset[int], tuple[int, tuple[int, ...], BinState]] = {empty.arrangements: (0, (), empty)}
    for kind, ways_id in enumerate(bin_type.ways_ids):
        if ways_id is None or not weights[kind]:
            continue
        progress.check_budget()
        progress.steps += 1
        for weight, kinds, state in list(heaviest.values()):
            for _ in range(item_counts[kind]):
                after = state[ways_id]
                if after is None:
                    break
                weight, kinds, state = weight + weights[kind], (*kinds, kind), after
                known_weight, _, _ = heaviest.get(state.arrangements, (-1, (), state))
                if weight > known_weight:
                    heaviest[state.arrangements] = weight, kinds, state
        if len(heaviest) > MAX_BIN_STATES:
            return None
    return max((weight, kinds) for weight, kinds, _ in heaviest.values())


class _PatternProgram:
    """The linear program: maximise how many times over the items can be packed with the known patterns.

    The first variable is that multiple, and each further one is the number of bins filled with one pattern. A row for
    each kind of item requires that enough are packed, and then a row for each type of bin limits how many are used.
    """

    def __init__(self, bin_counts: BinCounts, item_counts: Sequence[int]) -> None:
        import highspy  # Loaded here because few searches get this far.

        self._kind_count = len(item_counts)
        self._row_of = {bin_type: row for row, bin_type in enumerate(bin_counts, self._kind_count)}
        self._patterns: list[Pattern] = []
        self._bins_used: list[float] = []
        """For each pattern, in the last solution."""
        self._prices = [1.0] * len(item_counts) + [0.0] * len(bin_counts)
        """The dual value of each row. Until the first solution, all items count the same."""

        self._optimal = highspy.HighsModelStatus.kOptimal
        self._highs = highs = highspy.Highs()  # type: ignore[no-untyped-call]
        highs.setOptionValue("output_flag", False)
        highs.setOptionValue("threads", 1)
        highs.setOptionValue("presolve", "off")
        # The primal method can continue from the last solution after columns are added.
        highs.setOptionValue("simplex_strategy", highspy.simplex_constants.kSimplexStrategyPrimal)
        highs.setOptionValue("simplex_iteration_limit", MAX_ITERATIONS_PER_ROW * len(self._prices))
        for upper_bound in [0] * len(item_counts) + list(bin_counts.values()):
            highs.addRow(-np.inf, upper_bound, 0, np.zeros(0, np.int32), np.zeros(0))
        self._add_column(dict(enumerate(item_counts)), cost=-1.0)  # HiGHS minimises.

    def item_weights(self) -> list[int]:
        """The prices of the kinds of item, scaled to integers from 0 to MAX_WEIGHT."""
        prices = self._prices[: self._kind_count]
        highest = max(*prices, TOLERANCE)
        return [max(0, round(price / highest * MAX_WEIGHT)) for price in prices]

    def improve(self, patterns: list[Pattern]) -> bool:
        """Add the patterns whose items are worth more than their bin, and solve again. False if that does not help."""
        known = len(self._patterns)
        for pattern in patterns:
            bin_type, kinds = pattern
            row = self._row_of[bin_type]
            gain = sum(self._prices[kind] for kind in kinds) - self._prices[row]
            if gain > TOLERANCE and pattern not in self._patterns:
                self._patterns.append(pattern)
                self._add_column({row: 1, **{kind: -count for kind, count in Counter(kinds).items()}}, cost=0.0)
        if len(self._patterns) == known:
            return False
        self._highs.run()
        if self._highs.getModelStatus() != self._optimal:
            return False
        solution = self._highs.getSolution()
        self._prices = [-dual for dual in solution.row_dual]
        self._bins_used = list(solution.col_value)[1:]
        return True

    def whole_bins(self) -> list[Pattern]:
        """Each pattern, once for every whole bin that the last solution fills with it."""
        whole = []
        for pattern, bins_used in zip(self._patterns, self._bins_used, strict=False):
            whole += [pattern] * int(bins_used + 1e-4)  # The solver may give 1.99999 for 2.
        return whole

    def _add_column(self, entries: dict[int, int], cost: float) -> None:
        rows, values = np.array(list(entries), np.int32), np.array(list(entries.values()), np.float64)
        self._highs.addCol(cost, 0.0, np.inf, len(entries), rows, values)
