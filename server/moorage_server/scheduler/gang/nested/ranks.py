"""Swaps the nodes of members that counting cannot tell apart, so that consecutive ranks fill a domain before the next.

A part is a set of such members. Its pods in a domain are whole slices, so any order that keeps each domain's pods next
to each other also keeps the slices whole.
"""

from __future__ import annotations

from moorage_server.plugins.gangs.groups import Level
from moorage_server.scheduler.gang.nested.parts import Branch
from moorage_server.scheduler.gang.nested.room import Steps
from moorage_server.scheduler.gang.tree import GangTree, domains_of


def in_rank_order(steps: Steps, root: Branch, tree: GangTree) -> Steps:
    """The same nodes in the same order, each with the member that the ranks give it."""
    index_of = {member: index for index, (member, _) in enumerate(steps)}
    rank_of = {pod.meta.key: rank for rank, pod in enumerate(tree.pods)}
    ordered = steps.copy()
    for branch in root.walk():
        ranked = next((group for group in tree.path[branch.group] if group.ranked), None)
        ranks = [
            (rank_of[member.pod.meta.key], row)
            for member, row in (steps if ranked else ())
            if ranked in tree.path[tree.group_of(member.pod)]
        ]
        for part in branch.parts:
            indexes = [index_of[member] for member in part.members if member in index_of]
            first, last = (rank_of[part.members[end].pod.meta.key] for end in (0, -1))
            earlier, later = [row for rank, row in ranks if rank < first], [row for rank, row in ranks if rank > last]
            rows = [steps[index][1] for index in indexes]
            keys = [_domain_order(level, rows, earlier, later) for level in part.levels]
            by_domain = sorted(zip(*keys, range(len(rows)), strict=True))
            for member, key in zip(part.members, by_domain, strict=False):
                ordered[indexes[key[-1]]] = (member, rows[key[-1]])
    return ordered


def _domain_order(level: Level, rows: list[int], earlier: list[int], later: list[int]) -> list[tuple[int, int]]:
    """A sort key for each row. Domains that have earlier ranks of other parts go first, and those with later ones last.

    Other domains keep the order in which they first appear.
    """
    before, after, ids = domains_of(level, earlier), domains_of(level, later), level.ids.take(rows).tolist()
    appearance = {domain: index for index, domain in enumerate(dict.fromkeys(ids))}
    return [((domain in after) - (domain in before), appearance[domain]) for domain in ids]
