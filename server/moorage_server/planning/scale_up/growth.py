"""The two ways in which scale-up adds nodes to its draft plan, for pods that do not fit the nodes it has.

`add_cheapest_mix` solves the bin packing model for many pods at once, which usually costs less. `add_one_by_one`
asks the scheduler's plugins about each pod in turn, so it also works for constraints that the model leaves out, such as
topology spread. A *shape* is a group of equivalent pods, and a *node type* is a kind of node that can be added.

The *draft* is the plan so far: nodes and pods added to the in-memory cluster state, which can be undone. A *pattern* is
one node's type and the shapes of its pods. An *upcoming* node exists already, but is still starting.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from moorage_server.model.pods import Pod
from moorage_server.planning.scale_up.draft import DraftPlan
from moorage_server.planning.scale_up.nodes.upcoming import has_only_daemon_pods
from moorage_server.planning.scale_up.shapes import PendingShape
from moorage_server.planning.scale_up.solver.bin_packing import (
    EPSILON,
    BinPacking,
    Ints,
    NodePattern,
    fill_greedily,
)
from moorage_server.planning.scale_up.solver.node_mix import cheapest_mix
from moorage_server.state.columns import Mask

_FIRST_POD_WEIGHT = 1e6
"""Makes one shape so valuable that a greedy fill starts with it."""


@dataclass(frozen=True, slots=True)
class AllowedNodes:
    """Where some pods may go, such as one zone for a gang."""

    node_types: Mask
    """The types of node that may be added."""
    nodes: Callable[[], Mask | None] = lambda: None
    """Returns the nodes that may be used, or None for all. It is a function because the draft's nodes change."""


def anywhere(draft: DraftPlan) -> AllowedNodes:
    return AllowedNodes(np.ones(len(draft.node_types.allowed), np.bool_))


def add_cheapest_mix(draft: DraftPlan, pods: Sequence[Pod], allowed: AllowedNodes) -> list[Pod]:
    """Add the nodes that the model chooses, and place the pods. Returns those it left out or the plugins refused."""
    rank, ranks = draft.node_types.rank, sorted(set(draft.node_types.rank[allowed.node_types].tolist()))
    # Like Karpenter, use the NodePools of a lower weight only for what those of a higher one cannot take.
    for each in ranks[:-1]:
        of_rank = replace(allowed, node_types=allowed.node_types & (rank == each))
        has_fallback = draft.node_types.allowed[allowed.node_types & (rank > each) & draft.below_limit()].any(axis=0)
        pods = add_one_by_one(draft, _add_mix(draft, pods, of_rank, goes_first=~has_fallback), of_rank)
    return _add_mix(draft, pods, allowed)


def _add_mix(
    draft: DraftPlan, pods: Sequence[Pod], allowed: AllowedNodes, goes_first: Mask | bool = False
) -> list[Pod]:
    """`goes_first` has the shapes that get nodes before others of their priority, if the limits leave too few."""
    node_types, table = draft.node_types, draft.context.state.nodes
    waiting: dict[int, list[Pod]] = defaultdict(list)
    for pod in reversed(pods):
        if pod.meta.key not in draft.search_errors:
            waiting[draft.shape_of(pod).index].append(pod)
    # The model packs only empty nodes, so an upcoming node is on offer only until it gets a pod.
    empty_upcoming = [
        [name for name in names if has_only_daemon_pods(table.by_name[name])] for names in node_types.upcoming_groups
    ]
    limits = draft.remaining_limits()
    # The last limits are those of the groups of upcoming nodes.
    limits[len(limits) - len(empty_upcoming) :] = [len(names) for names in empty_upcoming]
    counts = draft.count_by_shape(pod for same_shape in waiting.values() for pod in same_shape)
    useful = (allowed.node_types & node_types.allowed[:, counts > 0].any(axis=1)).nonzero()[0]
    priority = 2 * node_types.problem.priority + goes_first
    problem = replace(node_types.problem, limits=limits, priority=priority).only_node_types(useful)
    mix = _within_limits(cheapest_mix(problem, counts, draft.context.budget), problem, node_types.first_alike[useful])
    patterns = [NodePattern(useful.item(node_type), shapes) for node_type, shapes in mix]
    patterns.sort(key=lambda pattern: pattern.node_type)

    # Add all the nodes before any pod, because each new node makes the plugins compute their cached masks again.
    names = []
    for pattern in patterns:
        if pattern.node_type < len(node_types.variants):
            names.append(draft.add_node(pattern.node_type))
        else:
            names.append(empty_upcoming[pattern.node_type - len(node_types.variants)].pop(0))
    placed = set()
    for name, pattern in zip(names, patterns, strict=True):
        node_mask = table.named((name,))
        for shape in pattern.shapes:
            pod = waiting[shape].pop()
            if draft.place(pod, node_mask):
                placed.add(pod.meta.key)
    return [pod for pod in pods if pod.meta.key not in placed]


def _within_limits(patterns: Sequence[NodePattern], problem: BinPacking, first_alike: Ints) -> list[NodePattern]:
    """Moves each node to the first new domain with room, and drops one that the solver's tolerance let past a limit."""
    if not problem.shared_use.size:
        return list(patterns)
    remaining, allowed, kept = problem.limits.copy(), problem.allowed, []
    for node_type, shapes in patterns:
        usable = (
            (first_alike == first_alike[node_type]) & allowed[:, shapes].all(axis=1) & problem.below_limit(remaining)
        )
        if usable.any():
            kept.append(NodePattern(int(usable.argmax()), shapes))
            problem.take(remaining, kept[-1].node_type)
    return kept


def add_one_by_one(draft: DraftPlan, pods: Sequence[Pod], allowed: AllowedNodes) -> list[Pod]:
    """Place each pod, and add a node for it if it fits none so far. Returns the pods that no new node helps."""
    while True:
        unplaced: list[Pod] = []
        skipped: set[PendingShape] = set()
        counts = draft.count_by_shape(pods)
        for pod in pods:
            shape = draft.shape_of(pod)
            if shape in skipped or not _place_or_add_node(draft, pod, counts, allowed):
                unplaced.append(pod)
                if pod.meta.key not in draft.search_errors:
                    skipped.add(shape)
            counts[shape.index] -= 1
        # Repeat while there is progress, since a pod may have affinity to one that came after it.
        if len(unplaced) in (0, len(pods)):
            return unplaced
        pods = unplaced


def _place_or_add_node(draft: DraftPlan, pod: Pod, counts: Ints, allowed: AllowedNodes) -> bool:
    """`counts` is how many pods of each shape are still to be placed, including this one."""
    unplaced = draft.place_each([pod], allowed.nodes())
    if not unplaced:
        return True
    for node_type in _best_value_first(draft, draft.shape_of(pod).index, counts, allowed):
        if pod.meta.key in draft.search_errors:
            break
        checkpoint = draft.checkpoint()
        if draft.place_on(pod, draft.add_node(node_type)):
            return True
        draft.undo(checkpoint)
    return False


def _best_value_first(draft: DraftPlan, shape: int, counts: Ints, allowed: AllowedNodes) -> list[int]:
    """The node types that a shape fits, by weight and then by price relative to the waiting pods that they hold."""
    node_types = draft.node_types
    problem, pod_costs = node_types.problem, node_types.pod_costs
    usable = allowed.node_types & node_types.allowed[:, shape] & draft.below_limit()
    candidates = usable[: len(node_types.variants)].nonzero()[0]
    values = np.tile(pod_costs, (len(candidates), 1))
    values[:, shape] = _FIRST_POD_WEIGHT * pod_costs.max()
    patterns = fill_greedily(problem, candidates, values, counts, size_weights=np.ones(len(candidates)))

    def relative_price(pattern: NodePattern) -> float:
        return float(problem.price[pattern.node_type] / (pod_costs[list(pattern.shapes)].sum() + EPSILON))

    patterns.sort(key=lambda pattern: (node_types.rank[pattern.node_type], relative_price(pattern)))
    return [pattern.node_type for pattern in patterns]
