"""Bounds on the best placement of a nested gang. A plan that reaches them is proven best.

Each judges a part, a set of members that counting cannot tell apart, as if it had the cluster to itself. A branch is a
group with its parts.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

import numpy as np

from moorage_server.plugins.gangs.groups import Group, Level
from moorage_server.scheduler.gang.nested.parts import Branch, pooled_by_shape
from moorage_server.scheduler.gang.nested.room import CountedRoom
from moorage_server.scheduler.gang.tree import Cost, domain_counts, domain_ids

_ROUNDING = 1 - 1e-9
"""Sums are floats. What is needed is scaled down by this, so that rounding never makes the bound too high."""


def most_members(room: CountedRoom, root: Branch) -> int | None:
    """At most how many members can be placed, judging each part as if it were alone. None if the gang cannot be met."""
    tree, own = room.tree, Counter[Group]()
    for branch in root.walk():
        for part in branch.parts:
            free = room.of(part)
            levels: list[Level | None] = [group.required for group in tree.path[branch.group] if group.required]
            most = min(room.most(part, room.domain_tree(part, free, level)) for level in levels or [None])
            own += tree.counts(member.pod for member in part.members[:most])
    return tree.met(own).get(tree.root)


def least_cost(room: CountedRoom, root: Branch, left_out: int) -> Cost:
    """A cost that no placement with so many pods left out beats."""
    tree = room.tree
    branches = {branch.group: branch for branch in root.walk()}
    spare = left_out - len(tree.pods) + len(room.analysis.members)
    least: dict[tuple[Group, Level | None], int] = {}
    known: dict[Hashable, tuple[int, ...]] = {}
    for group in tree.outermost:
        if (key := _likeness(room, branches[group])) not in known:
            known[key] = _least_domains(room, branches[group], spare)
        counts = known[key]
        least |= {(group, level): count for level, count in zip(group.topology, counts, strict=True)}
    for group in tree.preferring:
        assert group.preferred is not None
        size = sum(len(part.members) for part in branches[group].all_parts)
        least[group, group.preferred] = len(domain_ids(group.preferred, tree.placed_rows[group])) or int(size > spare)
    return Cost(left_out, tuple(sum(least[each] for each in aim) for aim in tree.aims))


def _likeness(room: CountedRoom, branch: Branch) -> Hashable:
    """Equal for branches that have the same bound, such as equal slices."""
    group = branch.group
    parts = tuple((each.shape, len(each.members), each.slices, each.subgroup_size) for each in pooled_by_shape(branch))
    return parts, branch.levels, group.required, room.region_of(group).tobytes(), *room.tree.placed_rows[group]


def _least_domains(room: CountedRoom, branch: Branch, left_out: int) -> tuple[int, ...]:
    placed, parts = room.tree.placed_rows[branch.group], pooled_by_shape(branch)
    least = domain_counts(branch.levels, placed)
    for part in parts[:2]:
        free = room.bound.room(part.shape) * room.region_of(branch.group)
        domains = room.domain_tree(part, free, branch.group.required, placed)
        count = min(part.whole(max(len(part.members) - left_out, 0)), room.most(part, domains))
        rows = [room.rows.item(position) for position, _ in domains.place(count)]
        least = max(least, domain_counts(branch.levels, placed + rows))
    if len(parts) > 1 and not left_out:
        for depth, level in enumerate(branch.levels):
            if (count := _domains_for_resources(room, branch, level)) > least[depth]:
                # With more domains at this level, the narrower ones may need fewer than were counted.
                least = (*least[:depth], count, *(0 for _ in least[depth + 1 :]))
    return least


def _domains_for_resources(room: CountedRoom, branch: Branch, level: Level) -> int:
    """How many domains it takes, at least, to have enough of each resource for all the branch's members."""
    counts, region = [0], room.region_of(branch.group)
    for resource, free in zip(room.analysis.resources.all, room.bound.free, strict=True):
        if needed := sum(resource.needs[part.shape.index] * len(part.members) for part in branch.all_parts):
            roomiest_first = -np.sort(-np.bincount(room.ids(level), np.maximum(free, 0) * region))
            counts.append(int(np.searchsorted(np.cumsum(roomiest_first), needed * _ROUNDING)) + 1)
    return max(counts)
