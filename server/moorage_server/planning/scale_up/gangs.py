"""Adds nodes to a scale-up plan for a gang: pods that must be placed together, possibly within one topology domain.

Each domain in which nodes can be added (each zone, say) is tried and undone, and the best is kept. Whether the gang
fits the chosen nodes is always decided by the same gang search that Reserve uses.

The *draft* is the plan so far: nodes and pods added to the in-memory cluster state, which can be undone. A *shape* is a
group of equivalent pods, and a *node type* is a kind of node that can be added. An *upcoming* node exists already, but
is still starting.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from moorage_server.model.pods import Pod
from moorage_server.planning.scale_up.draft import DraftPlan, PendingGang
from moorage_server.planning.scale_up.growth import AllowedNodes, add_cheapest_mix, add_one_by_one
from moorage_server.plugins.base import Context
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.eviction import is_placed
from moorage_server.scheduler.gang.spec import groups_among, spec_for_demand
from moorage_server.state.records import Outcome

_MAX_DOMAINS = 32
_MAX_EXTRA_NODES = 4
"""How many nodes may be added beyond those that the members need when they are placed separately."""


def split_gangs(demand: Demand, context: Context) -> tuple[list[PendingGang], list[Pod]]:
    """Split a request's pods into its gangs, and the pods that are in no gang."""

    def pending_gang(pods: Sequence[Pod], topology_key: str) -> PendingGang:
        waiting = [pod for pod in pods if not is_placed(context.state, pod.meta.key, pod.meta.uid)]
        return PendingGang(replace(demand, pods=pods), topology_key, waiting)

    if demand.gang is not None:
        spec = spec_for_demand(demand.gang, demand.pods, context)
        topology_keys = (part.topology_key for part in (spec, *spec.subgroups) if part.topology_key)
        return [pending_gang(demand.pods, next(topology_keys, ""))], []
    groups = groups_among(demand.pods, context)
    members = {pod.meta.key for _, pods in groups for pod in pods}
    singles = [pod for pod in demand.pods if pod.meta.key not in members]
    return [pending_gang(pods, group.topology_key) for group, pods in groups], singles


def place_whole_gang(draft: DraftPlan, gang: PendingGang, nodes: Iterable[str] | None = None) -> bool:
    """Place every member without adding nodes, or else place none, even if the gang's minimum would allow fewer."""
    checkpoint = draft.checkpoint()
    decisions = draft.place_gang(gang, nodes).decisions
    if all(decision.outcome in (Outcome.PLACED, Outcome.ALREADY_PLACED) for decision in decisions):
        return True
    draft.undo(checkpoint)
    draft.search_errors.update((decision.key, decision) for decision in decisions if decision.outcome is Outcome.ERROR)
    return False


def add_nodes_for_gang(draft: DraftPlan, gang: PendingGang) -> None:
    """Place as many members as possible, at the lowest cost. A gang that cannot reach its minimum adds no node."""
    if draft.nodes and place_whole_gang(draft, gang):
        return
    checkpoint, scores = draft.checkpoint(), []
    attempts: list[Callable[[], object]] = [partial(draft.place_gang, gang), *_attempts_with_new_nodes(draft, gang)]
    for attempt in attempts:
        draft.undo(checkpoint)
        attempt()
        scores.append(draft.score())
    best = scores.index(min(scores))
    # The last attempt is still in the draft. Any other has to be run again.
    if best < len(attempts) - 1:
        draft.undo(checkpoint)
        attempts[best]()


def _attempts_with_new_nodes(draft: DraftPlan, gang: PendingGang) -> Iterator[Callable[[], object]]:
    """A function for each domain that is worth trying, which adds nodes there and places the gang."""
    # Members with affinity to each other need one domain too, whether or not the gang asks for it.
    terms = (term for pod in gang.waiting if pod.topology for term in pod.topology.affinity)
    for key in dict.fromkeys([gang.topology_key, *(term.topology_key for term in terms)]):
        yield from _attempts_by_label(draft, gang, key)


def _attempts_by_label(draft: DraftPlan, gang: PendingGang, key: str) -> Iterator[Callable[[], object]]:
    variants, problem = draft.node_types.variants, draft.node_types.problem
    shapes = [draft.shape_of(pod).index for pod in gang.waiting]
    usable = draft.node_types.allowed[:, shapes].any(axis=1) & draft.below_limit()
    usable[len(variants) :] = False  # The remaining types are upcoming nodes, which cannot be added.
    cheapest_first = sorted(usable.nonzero()[0].tolist(), key=problem.price.item)
    if not key:
        yield partial(_try_domain, draft, gang, AllowedNodes(usable))
    elif any(key in variant.template.own_labels for variant in variants):
        # Needs are fractions of an empty node, and 1.001 allows for rounding. The types with room for all go first.
        holds_all_members = (problem.need[:, :, shapes].sum(axis=2) <= 1.001).all(axis=0)
        for node_type in sorted(cheapest_first, key=lambda node_type: not holds_all_members[node_type])[:_MAX_DOMAINS]:
            yield partial(_try_single_node, draft, gang, node_type)
    else:
        domains = [variant.labels.get(key) for variant in variants] + [None] * len(draft.node_types.upcoming_groups)
        for domain in list(dict.fromkeys(domains[node_type] for node_type in cheapest_first))[:_MAX_DOMAINS]:
            if domain is not None:
                types_in_domain = usable & np.array([other == domain for other in domains])
                nodes_in_domain = partial(draft.context.state.masks.label_equals, key, domain)
                yield partial(_try_domain, draft, gang, AllowedNodes(types_in_domain, nodes_in_domain))


def _try_single_node(draft: DraftPlan, gang: PendingGang, node_type: int) -> None:
    checkpoint = draft.checkpoint()
    draft.place_gang(gang, [draft.add_node(node_type)])
    if len(draft.steps) == checkpoint.steps:
        draft.undo(checkpoint)


def _try_domain(draft: DraftPlan, gang: PendingGang, allowed: AllowedNodes) -> None:
    """Find nodes for the members as if they were separate pods, and then place the gang on those nodes."""
    start, problem = draft.checkpoint(), draft.node_types.problem
    unplaced = draft.place_each(sorted(gang.waiting, key=lambda pod: -draft.estimated_cost(pod)), allowed.nodes())
    unplaced = add_cheapest_mix(draft, unplaced, allowed)
    add_one_by_one(draft, unplaced, allowed)
    member_nodes = [decision.node for step in draft.steps[start.steps :] for decision in step.placed]
    added = {node.name: node.node_type for node in draft.nodes[start.nodes :]}
    draft.undo(start)

    # The trial was undone, so the new nodes that got a member are added again.
    names = [draft.add_node(added[name]) if name in added else name for name in dict.fromkeys(member_nodes)]
    extra_type = max(added.values(), key=problem.price.item, default=None)
    for extra_nodes in range(_MAX_EXTRA_NODES + 1):
        checkpoint = draft.checkpoint()
        decisions = draft.place_gang(gang, names).decisions
        placed = len([decision for decision in decisions if decision.hold is not None])
        below_minimum = not placed and len(member_nodes) < len(gang.waiting)
        if placed >= len(member_nodes) or below_minimum:
            break
        # The gang search did not find so tight a packing. Give it another node of the most expensive type, if allowed.
        if extra_type is None or extra_nodes == _MAX_EXTRA_NODES or not draft.below_limit()[extra_type]:
            break
        draft.undo(checkpoint)
        names.append(draft.add_node(extra_type))
    if not placed:
        draft.undo(start)
