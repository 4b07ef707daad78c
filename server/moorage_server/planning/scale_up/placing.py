"""The order in which scale-up places pods, and adds nodes for them, in its *draft*: the plan so far.

Pods first take the free room on existing nodes and on *upcoming* ones, which are still starting. Nodes are then added
for gangs, for pods that depend on other pods, and last for all other pods at once, by bin packing. A *gang* is a set of
pods that must be placed together, and a *single* is a pod in no gang.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from moorage_server.model.pods import Pod
from moorage_server.planning.scale_up.draft import DraftPlan, PendingGang
from moorage_server.planning.scale_up.gangs import add_nodes_for_gang, place_whole_gang
from moorage_server.planning.scale_up.growth import add_cheapest_mix, add_one_by_one, anywhere
from moorage_server.planning.scale_up.nodes.upcoming import has_only_daemon_pods
from moorage_server.planning.scale_up.replay import finish_draft
from moorage_server.planning.scale_up.together import incomplete_groups, place_together

_MAX_RESTARTS = 3


def place_pods(
    draft: DraftPlan, gangs: Sequence[PendingGang], singles: Sequence[Pod], earlier: Mapping[str, str]
) -> None:
    """Place all that can be placed. `earlier` has the node that an earlier plan chose, by pod key."""
    start = draft.checkpoint()
    _fill_draft(draft, gangs, singles, earlier, together=())
    together: list[list[Pod]] = []
    # Placing a group together is slow, so it is done only for the groups that need it.
    for _ in range(_MAX_RESTARTS):
        if not (more := [group for group in incomplete_groups(draft, singles) if group not in together]):
            return
        score = draft.score()
        draft.undo(start)
        _fill_draft(draft, gangs, singles, earlier, [*together, *more])
        if draft.score() > score:
            draft.undo(start)
            _fill_draft(draft, gangs, singles, earlier, together)
            return
        together += more


def _fill_draft(
    draft: DraftPlan,
    gangs: Sequence[PendingGang],
    singles: Sequence[Pod],
    earlier: Mapping[str, str],
    together: Sequence[Sequence[Pod]],
) -> None:
    """`together` has groups of singles that get a host or a zone as a whole, before the other singles."""
    start, table = draft.checkpoint(), draft.context.state.nodes
    grouped = {pod.meta.key for group in together for pod in group}
    singles = [pod for pod in singles if pod.meta.key not in grouped]
    gangs, singles = _repeat_earlier_placements(draft, gangs, singles, earlier)

    # Use the free room on existing nodes. Within a priority, it goes first to the pods that fit no new node (their
    # estimated cost is zero), and then to those that would cost the most on one.
    gangs = [gang for gang in gangs if not place_whole_gang(draft, gang)]
    singles += [pod for group in together for pod in place_together(draft, group)]
    singles.sort(key=lambda pod: (-(draft.shape_of(pod).pod.priority or 0), -(draft.estimated_cost(pod) or np.inf)))
    upcoming = [name for names in draft.node_types.upcoming_groups for name in names]
    singles = draft.place_each(singles, ~table.named(upcoming))

    # Add nodes for what the bin packing model cannot describe.
    for gang in gangs:
        add_nodes_for_gang(draft, gang)
    dependent = [pod for pod in singles if draft.shape_of(pod).depends_on_others]
    independent = [pod for pod in singles if not draft.shape_of(pod).depends_on_others]
    dependent = add_one_by_one(draft, dependent, anywhere(draft))

    # The model packs only empty nodes, so first fill up those that have just been given pods.
    partly_filled = [name for name in upcoming if not has_only_daemon_pods(table.by_name[name])]
    partly_filled += [node.name for node in draft.nodes]
    if partly_filled:
        independent = draft.place_each(independent, table.named(partly_filled))
    independent = add_cheapest_mix(draft, independent, anywhere(draft))

    add_one_by_one(draft, independent + dependent, anywhere(draft))
    finish_draft(draft, start)


def _repeat_earlier_placements(
    draft: DraftPlan, gangs: Sequence[PendingGang], singles: Sequence[Pod], earlier: Mapping[str, str]
) -> tuple[list[PendingGang], list[Pod]]:
    """Put pods where an earlier plan did, if they still fit there. Returns the gangs and the pods that still wait."""
    waiting_gangs = []
    for gang in gangs:
        nodes = [earlier.get(pod.meta.key, "") for pod in gang.waiting]
        if gang.waiting and not (all(nodes) and place_whole_gang(draft, gang, nodes)):
            waiting_gangs.append(gang)
    by_key, placed = {pod.meta.key: pod for pod in singles}, set()
    for key, node in earlier.items():
        if key in by_key and draft.place_on(by_key[key], node):
            placed.add(key)
    return waiting_gangs, [pod for pod in singles if pod.meta.key not in placed]
