"""Plans for members that have a place to go back to: their nominated node, or the rack of their neighbours in rank.

A row is a node's index in the NumPy arrays, and a position is an index into `CountedRoom.rows`.
"""

from __future__ import annotations

from bisect import bisect

import numpy as np

from moorage_server.plugins.gangs.groups import Group
from moorage_server.scheduler.cycle import nominated_node
from moorage_server.scheduler.gang.members import PreparedMember
from moorage_server.scheduler.gang.nested.room import CountedRoom, Steps, places_of
from moorage_server.scheduler.gang.tree import GangTree, domain_ids, has_shared_domains
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeTable


def nominated_plan(room: CountedRoom, considered: Mask) -> Steps:
    """The members on their nominated nodes. Empty if that breaks a required level."""
    tree, state = room.tree, room.analysis.context.state
    steps = [(each, node.row) for each in room.analysis.members if (node := nominated_node(each.pod, state))]
    allowed = all(considered[row] and tree.mask(tree.group_of(member.pod))[row] for member, row in steps)
    return steps if allowed and _keeps_required_levels(tree, steps) else []


def neighbours_plan(room: CountedRoom) -> Steps:
    """Each member in the narrowest domain of the placed pod before or after it in rank. Empty unless all have room."""
    tree, analysis = room.tree, room.analysis
    # Where most of the gang is still to be placed, as after a leader, its ranks are better laid out afresh.
    if len(tree.placed_rows[tree.root]) < len(analysis.members):
        return []
    placed = {group: _placed_ranks(group, analysis.context.state.nodes) for group in tree.groups if group.ranked}
    bound = analysis.bound(room.rows, np.zeros_like(room.rows))
    steps: Steps = []
    for member in analysis.members:
        group, shape = tree.group_of(member.pod), analysis.counted_shapes[member]
        free = bound.room(shape) * room.region_of(group)
        near = next((each for each in _neighbours_domains(room, member, placed) if free[each].any()), None)
        if near is None:
            return []
        positions = (near & (free > 0)).nonzero()[0]
        # A node that the gang is on already comes first, and then the tightest.
        in_use = np.isin(room.rows[positions], [*tree.placed_rows[group], *(row for _, row in steps)])
        position = positions.item(np.lexsort((free[positions], ~in_use))[0])
        bound.record_placement(shape, position, 1)
        steps.append((member, room.rows.item(position)))
    return steps if _keeps_required_levels(tree, steps) else []


def _placed_ranks(pod_set: Group, nodes: NodeTable) -> list[tuple[int, int]]:
    """The rank and row of each placed pod, in order of rank."""
    return sorted(
        (group.ranks[key], node.row)
        for group in pod_set.walk()
        for key, name in group.placed.items()
        if key in group.ranks and (node := nodes.find(name))
    )


def _neighbours_domains(
    room: CountedRoom, member: PreparedMember, placed: dict[Group, list[tuple[int, int]]]
) -> list[Mask]:
    path = room.tree.path[room.tree.group_of(member.pod)]
    rank = path[-1].ranks.get(member.pod.meta.key)
    ranks = next((placed[group] for group in reversed(path) if placed.get(group)), None)
    level = next((each for group in path for each in reversed(group.topology) if has_shared_domains(each)), None)
    if rank is None or ranks is None or level is None:
        return []
    after = bisect(ranks, (rank, 0))
    return [room.ids(level) == level.ids[row] for _, row in ranks[max(after - 1, 0) : after + 1]]


def _keeps_required_levels(tree: GangTree, steps: Steps) -> bool:
    rows = tree.rows_by_group(places_of(steps))
    groups = {group for member, _ in steps for group in tree.path[tree.group_of(member.pod)]}
    return all(len(domain_ids(group.required, rows[group])) <= 1 for group in groups if group.required)
