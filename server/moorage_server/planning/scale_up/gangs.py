"""Adds nodes to a scale-up plan for a gang: pods that must be placed together, possibly within one topology domain.

Each domain in which nodes can be added (each zone, say) is tried and undone, and the best is kept. Within it, the same
is done for each subgroup that has a required level. Whether the gang fits the chosen nodes is always decided by the
same gang search that Reserve uses.

The *draft* is the plan so far: nodes and pods added to the in-memory cluster state, which can be undone. A *shape* is a
group of equivalent pods, and a *node type* is a kind of node that can be added. An *upcoming* node exists already, but
is still starting.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from moorage_server.model.pods import Pod
from moorage_server.planning.scale_up.draft import DraftPlan, PendingGang
from moorage_server.planning.scale_up.gang_domains import DomainEntry, LevelInDraft
from moorage_server.planning.scale_up.growth import AllowedNodes, add_cheapest_mix, add_one_by_one
from moorage_server.plugins.gangs.groups import Group
from moorage_server.preemption.gang_needs import fewest_new_pods, group_with_level
from moorage_server.state.records import Outcome

_MAX_DOMAINS = 32
_MAX_TRIAL_PLACEMENTS = 2048
"""The subgroups of a large gang are tried in fewer domains."""
_MAX_EXTRA_NODES = 4
"""How many nodes may be added beyond those that the members need when they are placed separately."""

_Cost = tuple[int, float]
"""The ranks and the price, as in `DraftPlan.score`."""
_FREE: _Cost = (0, 0.0)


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
    if gang.group.impossible_because or not gang.waiting:
        return
    shapes = [draft.shape_of(pod).index for pod in gang.waiting]
    usable = draft.node_types.allowed[:, shapes].any(axis=1) & draft.below_limit()
    usable[len(draft.node_types.variants) :] = False  # The remaining types are upcoming nodes, which cannot be added.
    usable[list(gang.unknown_levels)] = False
    group, anywhere = group_with_level(gang.group), AllowedNodes(usable, partial(draft.usable_by_gang, gang))
    entries: list[DomainEntry] = []
    # Members with affinity to each other need one domain too, whether or not the gang asks for it.
    for level in filter(None, (group.preferred, group.required, *gang.affinity_levels)):
        entries += islice(LevelInDraft(level, gang, draft).growing_domains(group, anywhere), _MAX_DOMAINS)
    if group.required is None:
        if narrowest := next((each.topology[-1] for each in group.walk() if each.topology), None):
            in_topology = usable & LevelInDraft(narrowest, gang, draft).types_in_topology
            entries.append(partial(replace, anywhere, node_types=in_topology))
        entries.append(lambda: anywhere)
    yield from (partial(_try_domain, draft, gang, entry) for entry in entries)


def _place_separately(draft: DraftPlan, gang: PendingGang, group: Group, allowed: AllowedNodes) -> None:
    """Place a group's pods as if they were no gang, except that each subgroup keeps to one domain of its level."""
    pods, with_levels = _split_at_levels(group)
    costs = defaultdict[Hashable, _Cost](lambda: _FREE)
    for subgroup in with_levels:
        # Once one of several like slices has been tried in every domain, the others stop at the same price.
        alike = subgroup.required, *(draft.shape_of(pod).index for pod in subgroup.all_pods)
        costs[alike] = max(costs[alike], _place_subgroup(draft, gang, subgroup, allowed, costs[alike]))
    unplaced = draft.place_each(sorted(pods, key=lambda pod: -draft.estimated_cost(pod)), allowed.nodes())
    if unplaced and allowed.node_types.any():
        add_one_by_one(draft, add_cheapest_mix(draft, unplaced, allowed), allowed)


def _split_at_levels(group: Group) -> tuple[list[Pod], list[Group]]:
    """The pods that only the group's own domain limits, and the outermost subgroups that have a required level."""
    pods, with_levels = list(group.pods), []
    for subgroup in group.subgroups:
        if subgroup.impossible_because or not subgroup.all_pods:
            continue
        more_pods, more_groups = ([], [subgroup]) if subgroup.required else _split_at_levels(subgroup)
        pods += more_pods
        with_levels += more_groups
    return pods, with_levels


def _place_subgroup(draft: DraftPlan, gang: PendingGang, group: Group, within: AllowedNodes, good_cost: _Cost) -> _Cost:
    """Use the domain in which the most pods fit, at the lowest price. Changes nothing if too few fit in each.

    It takes the first domain that holds all for at most `good_cost`. Returns the cost if all fit, and else zero.
    """
    assert group.required is not None
    level, start, size = LevelInDraft(group.required, gang, draft), draft.checkpoint(), len(group.all_pods)
    limit = min(max(_MAX_TRIAL_PLACEMENTS // len(gang.waiting), 2), _MAX_DOMAINS)
    entries = list(
        chain(islice(level.existing_domains(group, within), limit), islice(level.growing_domains(group, within), limit))
    )
    best, best_score = None, (1 - max(fewest_new_pods(group), 1), 0, float("-inf"))
    for entry in entries:
        _place_separately(draft, gang, group, entry())
        score = draft.score(start)
        if score[0] == -size and score[1:] <= good_cost:
            return score[1:]
        if score < best_score:
            best, best_score = entry, score
        draft.undo(start)
    if best is not None:
        _place_separately(draft, gang, group, best())
    return best_score[1:] if best_score[0] == -size and best is not None else _FREE


def _try_domain(draft: DraftPlan, gang: PendingGang, entry: DomainEntry) -> None:
    """Find nodes for the members as if they were separate pods, and then place the gang on those nodes."""
    start, problem = draft.checkpoint(), draft.node_types.problem
    allowed = entry()
    _place_separately(draft, gang, group_with_level(gang.group), allowed)
    member_nodes = [decision.node for step in draft.steps[start.steps :] for decision in step.placed]
    added = {node.name: node.node_type for node in draft.nodes[start.nodes :]}
    draft.undo(start)

    # The trial was undone, so the new nodes that got a member are added again.
    names = [draft.add_node(added[name]) if name in added else name for name in dict.fromkeys(member_nodes)]
    extra_type = max(
        (each for each in added.values() if allowed.node_types[each]), key=problem.price.item, default=None
    )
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
