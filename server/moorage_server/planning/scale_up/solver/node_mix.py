"""Solves scale-up's bin packing model: which nodes to buy, and which pods go on each (see `bin_packing`).

The method is column generation, as for the cutting stock problem. A linear program chooses how many nodes to buy of
each known *pattern*, which is one way to fill a node. Its dual values say what a pod of each shape currently costs, and
a greedy fill uses them to look for better patterns. The fractional answer is then rounded a few nodes at a time
("diving"). First-fit decreasing competes with that, local search improves both, and the cheapest result wins.

A *shape* is a group of equivalent pods, and a *node type* is a kind of node that can be added. A *node group* is the
node types that share a limit on how many nodes may be added. A *bucket* is a group of shapes of similar size, which the
linear program treats as one shape.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from moorage_server.model.search_budget import SearchBudget
from moorage_server.planning.scale_up.solver.bin_packing import (
    EPSILON,
    BinPacking,
    Floats,
    Ints,
    NodePattern,
    bucket_shapes,
    fill_greedily,
    merge_buckets,
)
from moorage_server.planning.scale_up.solver.first_fit import first_fit
from moorage_server.planning.scale_up.solver.linear_program import LinearProgram
from moorage_server.planning.scale_up.solver.local_search import improve

_MAX_BUCKETS = 128
"""Beyond this many shapes, those of similar size are merged for the linear program."""
_INITIAL_ROUNDS = 16
"""A round looks for better patterns with about `_FILLS_PER_ROUND` greedy fills, and solves the program again."""
_ROUNDS_AFTER_ROUNDING = 1
_FILLS_PER_ROUND = 40
_FRACTION_ROUNDED_AT_ONCE = 0.2
"""When the answer has no whole node, one step of rounding buys this fraction of its nodes."""
_REQUIRED_COST_RATIO = 0.999
"""A large answer is rounded only if it costs at most this much of what first-fit's answer costs."""
# Rounding loses the most in small plans, and an integer search is quick there, so they get one as well.
_SMALL_PLAN_NODES = 24
_SMALL_PLAN_BUCKETS = 16
# Prices are scaled so that the most expensive node costs 1.
_MIN_PRICE = 1e-4
"""Even a free node costs this much, so that no more of them are used than needed."""
_UNPLACED_COST = 4.0
"""The cost of leaving out a pod of the lowest priority. It is more than any node."""
_MIN_GAIN = 1e-7
"""A new pattern must save more than this, so that rounding errors do not count as savings."""
_SOLVER_TOLERANCE = 1e-6
"""A number of nodes that is this close to a whole number counts as that number."""


def cheapest_mix(problem: BinPacking, counts: Ints, budget: SearchBudget) -> list[NodePattern]:
    """Nodes for `counts` pods of each shape. Pods are left out only because of the limits, or if no node type fits."""
    can_be_placed = problem.allowed[problem.below_limit(problem.limits)].any(axis=0)
    shapes = ((counts > 0) & can_be_placed).nonzero()[0]
    if not len(shapes):
        return []
    price = np.maximum(problem.price / (problem.price.max() or 1), _MIN_PRICE)
    problem, counts = replace(problem.only_shapes(shapes), price=price), counts[shapes]
    unplaced_costs = _unplaced_costs(problem)

    # Subtracting for the placed pods ranks the mixes just as adding for those left out would.
    def net_cost(nodes: list[NodePattern]) -> float:
        return problem.cost(nodes) - sum(unplaced_costs[list(node.shapes)].sum() for node in nodes)

    best = min(_candidate_mixes(problem, counts, budget), key=net_cost)
    # Go back to the caller's numbers for the shapes.
    return [NodePattern(node.node_type, tuple(shapes[list(node.shapes)].tolist())) for node in best]


def _candidate_mixes(problem: BinPacking, counts: Ints, budget: SearchBudget) -> list[list[NodePattern]]:
    buckets = bucket_shapes(problem, _MAX_BUCKETS)
    bucket_counts = np.bincount(buckets, counts).astype(np.int64)
    merged = merge_buckets(problem, buckets)
    generation = _ColumnGeneration(merged, bucket_counts, budget)
    start = improve(merged, first_fit(merged, bucket_counts, budget), budget)
    answers = [generation.dive(start)]
    if len(start) <= _SMALL_PLAN_NODES and len(bucket_counts) <= _SMALL_PLAN_BUCKETS:
        answers.append(generation.solve_integer())
    mixes = [improve(problem, _unmerge(answer, buckets, counts), budget) for answer in answers if answer]
    if len(bucket_counts) == len(counts):
        mixes.append(_unmerge(start, buckets, counts))
    else:
        # Merging made some pods larger, so first-fit may do better on their real sizes.
        mixes.append(improve(problem, first_fit(problem, counts, budget), budget))
    return mixes


def _unplaced_costs(problem: BinPacking) -> Floats:
    """[shape]: the cost of leaving one pod out. Each of the first four steps up in priority multiplies it by 16."""
    _, priority_level = np.unique(problem.priority, return_inverse=True)
    return _UNPLACED_COST * 16.0 ** np.minimum(priority_level, 4)


def _unmerge(nodes: Sequence[NodePattern], buckets: Ints, counts: Ints) -> list[NodePattern]:
    """Turn patterns of buckets into patterns of real shapes. Places beyond a bucket's number of pods stay empty."""
    waiting: list[list[int]] = [[] for _ in range(buckets.max() + 1)]
    for shape, (bucket, count) in enumerate(zip(buckets.tolist(), counts.tolist(), strict=True)):
        waiting[bucket] += [shape] * count
    unmerged = []
    for node in nodes:
        if shapes := [waiting[bucket].pop() for bucket in node.shapes if waiting[bucket]]:
            unmerged.append(NodePattern(node.node_type, tuple(shapes)))
    return unmerged


class _ColumnGeneration:
    """The linear program, and the patterns found for it so far.

    It has a row for each shape (all its pods are covered), and then one for each limit (which must be kept). It has
    a variable for each shape (how many pods are left out), and then one for each pattern (how many nodes are bought).
    """

    def __init__(self, problem: BinPacking, counts: Ints, budget: SearchBudget) -> None:
        self._problem, self._counts, self._budget = problem, counts, budget
        self._shape_count = len(counts)
        # What the nodes that rounding has bought leave of the pods and of the limits.
        self._pods_left, self._limits_left = counts.copy(), problem.limits.copy()
        self._random = np.random.default_rng(0)
        self._patterns: list[NodePattern] = []
        self._seen: set[NodePattern] = set()
        self._columns = np.zeros((0, len(counts) + len(problem.limits)))
        """[pattern, row]: the pattern's weights in the linear program."""
        self._estimated_costs = self._smoothed_costs = problem.estimate_pod_costs()
        self._program = self._new_program()

    def dive(self, start: list[NodePattern]) -> list[NodePattern]:
        """Solve, buy the answer's whole or nearly whole nodes, and solve again for the pods that are left.

        Returns no nodes if `start` is a large plan that the program cannot beat even with fractions of nodes.
        """
        self._add_patterns(start + self._single_shape_patterns())
        amounts = self._generate_patterns(_INITIAL_ROUNDS)
        if len(start) > _SMALL_PLAN_NODES and sum(len(node.shapes) for node in start) == self._counts.sum():
            fractional_cost = amounts @ self._prices(self._patterns)
            if fractional_cost > _REQUIRED_COST_RATIO * self._problem.cost(start):
                return []
        bought: list[NodePattern] = []
        while nodes := self._buy_rounded(amounts):
            bought += nodes
            if not self._pods_left.any():
                break
            self._program.set_row_bounds(*_row_bounds(self._pods_left, self._limits_left))
            # Rule out the patterns with more pods than are left, and offer trimmed copies of those that were in use.
            too_full = (self._columns[:, : self._shape_count] > self._pods_left).any(axis=1)
            self._program.fix_at_zero(np.flatnonzero(too_full) + self._shape_count)
            in_use = (too_full & (amounts > EPSILON)).nonzero()[0]
            trimmed = [self._trim_to_pods_left(self._patterns[index]) for index in in_use]
            self._add_patterns(trimmed + self._single_shape_patterns())
            amounts = self._generate_patterns(_ROUNDS_AFTER_ROUNDING)
        return bought

    def solve_integer(self) -> list[NodePattern]:
        """Solve the whole problem again in whole nodes, with the patterns that `dive` found."""
        program = self._new_program()
        program.add_variables(self._prices(self._patterns), self._columns)
        amounts = program.solve_integer()[self._shape_count :].tolist()
        return [pattern for pattern, amount in zip(self._patterns, amounts, strict=True) for _ in range(amount)]

    def _new_program(self) -> LinearProgram:
        program = LinearProgram(*_row_bounds(self._counts, self._problem.limits))
        program.add_variables(_unplaced_costs(self._problem), np.eye(self._shape_count, self._columns.shape[1]))
        return program

    def _prices(self, patterns: Sequence[NodePattern]) -> Floats:
        return self._problem.price[[pattern.node_type for pattern in patterns]]

    def _generate_patterns(self, max_rounds: int) -> Floats:
        """Add patterns that lower the cost, and return how many nodes of each known pattern the program then buys."""
        amounts, duals = self._program.solve()
        rounds_without_gain = 0
        for _ in range(max_rounds):
            self._budget.next_search()
            node_types = self._node_types_to_fill()
            if not len(node_types):
                break
            if self._add_patterns(self._find_better_patterns(node_types, duals)):
                amounts, duals = self._program.solve()
            else:
                rounds_without_gain += 1
                if rounds_without_gain == 2:
                    break
        return amounts[self._shape_count :]

    def _find_better_patterns(self, node_types: Ints, duals: Floats) -> list[NodePattern]:
        """Fill a node of each listed type, and keep those that cost less than the program pays for their pods."""
        problem, fills = self._problem, len(node_types)
        pod_costs, limit_costs = duals[: self._shape_count], -duals[self._shape_count :]
        # Dual values swing widely while few patterns are known, so each fill uses a random blend of them and their
        # moving average. The noise makes several fills of one node type differ.
        self._smoothed_costs = (self._smoothed_costs + pod_costs) / 2
        blend = self._random.random((fills, 1))
        noise = self._random.uniform(0.95, 1, (fills, self._shape_count))
        values = (blend * pod_costs + (1 - blend) * self._smoothed_costs) * noise + self._estimated_costs / 100
        size_weights = self._random.uniform(0.4, 1, fills)
        patterns = fill_greedily(problem, node_types, values, self._pods_left, size_weights)
        current_costs = self._columns_of(patterns)[:, : self._shape_count] @ pod_costs
        gains = current_costs - problem.price[node_types] - limit_costs[problem.node_group[node_types]]
        gains -= problem.shared_use[node_types] @ limit_costs[: problem.shared_use.shape[1]]
        return [pattern for pattern, gain in zip(patterns, gains.tolist(), strict=True) if gain > _MIN_GAIN]

    def _node_types_to_fill(self) -> Ints:
        """The node types that are still of use, each repeated so that a round has about `_FILLS_PER_ROUND` fills."""
        problem = self._problem
        below_limit = problem.below_limit(self._limits_left)
        node_types = (below_limit & problem.allowed[:, self._pods_left > 0].any(axis=1)).nonzero()[0]
        return np.repeat(node_types, max(_FILLS_PER_ROUND // max(len(node_types), 1), 1))

    def _single_shape_patterns(self) -> list[NodePattern]:
        """For each shape, a node full of it, of the cheapest type per pod and of the cheapest type without a limit."""
        problem = self._problem
        max_pods = np.minimum(np.floor((1 + EPSILON) / np.maximum(problem.need.max(axis=0), EPSILON)), self._pods_left)
        shares_per_device = np.floor((1 + EPSILON) / np.maximum(problem.share_size, EPSILON))
        max_by_devices = problem.device_count[:, None] // np.maximum(problem.share_count, 1) * shares_per_device
        max_pods = np.where(problem.share_count > 0, np.minimum(max_pods, max_by_devices), max_pods)
        limits_left = problem.max_nodes(self._limits_left)
        patterns = []
        for eligible in (limits_left > 0, np.isinf(limits_left)):
            pods_per_price = np.where(eligible[:, None], max_pods / problem.price[:, None], 0)
            for shape, node_type in enumerate(pods_per_price.argmax(axis=0).tolist()):
                if pods_per_price[node_type, shape]:
                    patterns.append(NodePattern(node_type, (shape,) * int(max_pods[node_type, shape])))
        return patterns

    def _add_patterns(self, patterns: list[NodePattern]) -> bool:
        """Give the program a variable for each pattern that it does not have. Returns whether there was any."""
        new = []
        for pattern in patterns:
            key = NodePattern(pattern.node_type, tuple(sorted(pattern.shapes)))
            if pattern.shapes and key not in self._seen:
                self._seen.add(key)
                new.append(pattern)
        if new:
            columns = self._columns_of(new)
            self._program.add_variables(self._prices(new), columns)
            self._patterns += new
            self._columns = np.concatenate([self._columns, columns])
        return bool(new)

    def _columns_of(self, patterns: list[NodePattern]) -> Floats:
        """[pattern, row]: how many pods of each shape the pattern has, and then what it uses of each limit."""
        row_count, node_group = self._columns.shape[1], self._problem.node_group
        cells = [
            index * row_count + row
            for index, pattern in enumerate(patterns)
            for row in (*pattern.shapes, self._shape_count + node_group.item(pattern.node_type))
        ]
        columns = np.bincount(cells, minlength=len(patterns) * row_count).reshape(-1, row_count).astype(np.float64)
        shared = self._problem.shared_use[[pattern.node_type for pattern in patterns]]
        columns[:, self._shape_count : self._shape_count + shared.shape[1]] = shared
        return columns

    def _buy_rounded(self, amounts: Floats) -> list[NodePattern]:
        """Buy the whole nodes of a fractional answer or, if it has none, the nodes that are nearest to whole."""
        in_use = sorted((amounts > _SOLVER_TOLERANCE).nonzero()[0].tolist(), key=lambda index: -amounts[index])
        whole = [index for index in in_use for _ in range(int(amounts[index] + _SOLVER_TOLERANCE))]
        if whole:
            candidates, max_nodes = whole, len(whole)
        else:
            candidates, max_nodes = in_use, max(int(amounts.sum() * _FRACTION_ROUNDED_AT_ONCE), 1)
        bought: list[NodePattern] = []
        for index in candidates:
            pattern, pods = self._patterns[index], self._columns[index, : self._shape_count].astype(np.int64)
            use = self._columns[index, self._shape_count :]
            if len(bought) < max_nodes and (use <= self._limits_left).all() and (pods <= self._pods_left).all():
                bought.append(pattern)
                self._pods_left -= pods
                self._limits_left -= use
        return bought

    def _trim_to_pods_left(self, pattern: NodePattern) -> NodePattern:
        pods_left, kept = self._pods_left.tolist(), []
        for shape in pattern.shapes:
            if pods_left[shape] > 0:
                pods_left[shape] -= 1
                kept.append(shape)
        return NodePattern(pattern.node_type, tuple(kept))


def _row_bounds(counts: Ints, limits: Floats) -> tuple[Floats, Floats]:
    """The rows' lower and upper bounds: at least `counts` pods of each shape, and at most `limits` nodes."""
    return np.append(counts, np.full(len(limits), -np.inf)), np.append(np.full(len(counts), np.inf), limits)
