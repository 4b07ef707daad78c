"""Makes a solution of scale-up's bin packing model cheaper by local search (the model is defined in `bin_packing`).

There are three kinds of step: replace a node by a cheaper one, merge two nodes into one, and move some of a node's pods
to other nodes so that the rest fit a cheaper node. `node_mix` runs this on every solution that it finds.

A *shape* is a group of equivalent pods, and a *node type* is a kind of node that can be added. A *pattern* is one
node's type and the shapes of its pods. A *node group* is the node types that share a limit on how many nodes may be
added.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from moorage_server.model.search_budget import SearchBudget
from moorage_server.planning.scale_up.solver.bin_packing import EPSILON, BinPacking, NodePattern

_MAX_PASSES = 3
# Each pass looks only at this many of the most wasteful nodes.
_MERGE_CANDIDATES = 12
_MOVE_CANDIDATES = 48

_REMOVED = NodePattern(0, ())
"""Takes the place of a removed node, so that the other nodes keep their indexes."""


def improve(problem: BinPacking, nodes: Sequence[NodePattern], budget: SearchBudget) -> list[NodePattern]:
    """Nodes for the same pods, which cost no more and stay within the limits."""
    search = _LocalSearch(problem, nodes)
    for index, node in enumerate(nodes):
        search.replace_nodes([index], node.shapes, accept_same_price=True)
    for _ in range(_MAX_PASSES):
        budget.next_search()
        candidates = search.most_wasteful_first()
        improved = False
        for index in candidates[:_MOVE_CANDIDATES]:
            improved |= search.move_pods_off(index)
        for one, other in combinations(candidates[:_MERGE_CANDIDATES], 2):
            if search.nodes[one].shapes and search.nodes[other].shapes:
                improved |= search.replace_nodes([one, other], search.nodes[one].shapes + search.nodes[other].shapes)
        if not improved:
            break
    return [node for node in search.nodes if node.shapes]


class _LocalSearch:
    """The current solution. Each step returns whether it changed anything."""

    def __init__(self, problem: BinPacking, nodes: Sequence[NodePattern]) -> None:
        self._problem = problem
        self._pod_costs = problem.estimate_pod_costs()
        self._remaining = problem.remaining_limits([node.node_type for node in nodes])
        self.nodes = list(nodes)
        self._node_types = np.zeros(len(nodes), np.int64)
        self._free = np.zeros((len(problem.need), len(nodes)))
        for index, node in enumerate(nodes):
            self._set(index, node)

    def most_wasteful_first(self) -> list[int]:
        """The nodes' indexes, ordered by how far a node's price exceeds the estimated cost of its pods."""
        waste = {
            index: self._problem.price[node.node_type] - self._pod_costs[list(node.shapes)].sum()
            for index, node in enumerate(self.nodes)
            if node.shapes
        }
        return sorted(waste, key=lambda index: -waste[index])

    def replace_nodes(self, indexes: list[int], shapes: Sequence[int], accept_same_price: bool = False) -> bool:
        """Replace some nodes by one cheaper node for these pods. If there are no pods, only remove the nodes."""
        problem, old_types = self._problem, self._node_types[indexes]
        remaining = self._remaining.copy()
        for node_type in old_types.tolist():
            problem.take(remaining, node_type, -1)
        replacement = _REMOVED
        if shapes:
            max_price = problem.price[old_types].sum() + (EPSILON if accept_same_price else -EPSILON)
            cheapest = problem.cheapest_node(shapes, (problem.price < max_price) & problem.below_limit(remaining))
            if cheapest is None:
                return False
            replacement = cheapest
            problem.take(remaining, cheapest.node_type)
        self._remaining = remaining
        self._set(indexes[0], replacement)
        for index in indexes[1:]:
            self._set(index, _REMOVED)
        return True

    def move_pods_off(self, index: int) -> bool:
        """Move as many of a node's pods as possible to other nodes. Undo it unless the rest then fit a cheaper node."""
        originals: dict[int, NodePattern] = {}
        staying: list[int] = []
        for shape in sorted(self.nodes[index].shapes, key=lambda shape: -self._pod_costs[shape]):
            # If one pod of a shape found no other node, the next will not either.
            target = None if shape in staying else self._tightest_fit(shape, other_than=index)
            if target is None:
                staying.append(shape)
                continue
            node = self.nodes[target]
            originals.setdefault(target, node)
            self._set(target, NodePattern(node.node_type, (*node.shapes, shape)))
        if originals and self.replace_nodes([index], staying):
            return True
        for target, node in originals.items():
            self._set(target, node)
        return False

    def _tightest_fit(self, shape: int, other_than: int) -> int | None:
        """The node that has room for one more pod of this shape, and would have the least room left."""
        problem = self._problem
        free_after = self._free - problem.need[:, self._node_types, shape]
        targets = np.flatnonzero((free_after >= -EPSILON).all(axis=0))
        for target in targets[free_after[:, targets].sum(axis=0).argsort(kind="stable")].tolist():
            if target == other_than:
                continue
            node_type, shapes = self.nodes[target]
            if not problem.share_count[node_type, shape] or problem.shares_fit(node_type, (*shapes, shape)):
                return int(target)
        return None

    def _set(self, index: int, node: NodePattern) -> None:
        self.nodes[index] = node
        self._node_types[index] = node.node_type
        if node.shapes:
            self._free[:, index] = 1 - self._problem.need[:, node.node_type, node.shapes].sum(axis=1)
        else:
            self._free[:, index] = -1  # No pod can move to a removed node.
