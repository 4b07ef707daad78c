"""Swaps the nodes of members that counting cannot tell apart, so that consecutive ranks fill a domain before the next.

A part is a set of such members. Its pods in a domain are whole slices, so any order that keeps each domain's pods next
to each other also keeps the slices whole.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from moorage_server.plugins.gangs.groups import Group, Level
from moorage_server.scheduler.gang.nested.parts import Branch
from moorage_server.scheduler.gang.nested.room import Steps
from moorage_server.scheduler.gang.tree import GangTree

_Spans = dict[int, tuple[int, int]]
"""The first and last rank in each domain, by its number."""


def in_rank_order(steps: Steps, root: Branch, tree: GangTree) -> Steps:
    """The same nodes in the same order, each with the member that the ranks give it."""
    index_of = {member: index for index, (member, _) in enumerate(steps)}
    rank_of = {pod.meta.key: rank for rank, pod in enumerate(tree.pods)}
    row_of = {member.pod.meta.key: row for member, row in steps}

    @cache
    def spans(ranked: Group | None, level: Level) -> _Spans:
        keys = (pod.meta.key for pod in (ranked.all_pods if ranked else ()))
        return _spans((rank_of[key], level.ids.item(row_of[key])) for key in keys if key in row_of)

    ordered = steps.copy()
    for branch in root.walk():
        ranked = next((group for group in tree.path[branch.group] if group.ranked), None)
        for part in branch.parts:
            indexes = [index_of[member] for member in part.members if member in index_of]
            first, last = (rank_of[part.members[end].pod.meta.key] for end in (0, -1))
            rows = [steps[index][1] for index in indexes]
            keys = [
                _domain_order(level.ids.take(rows).tolist(), spans(ranked, level), first, last) for level in part.levels
            ]
            by_domain = sorted(zip(*keys, range(len(rows)), strict=True))
            for member, key in zip(part.members, by_domain, strict=False):
                ordered[indexes[key[-1]]] = (member, rows[key[-1]])
    return ordered


def _spans(ranks_and_domains: Iterable[tuple[int, int]]) -> _Spans:
    """The ranks must be in ascending order."""
    spans: _Spans = {}
    for rank, domain in ranks_and_domains:
        spans[domain] = (spans.get(domain, (rank, rank))[0], rank)
    return spans


def _domain_order(domains: list[int], spans: _Spans, first: int, last: int) -> list[tuple[int, int]]:
    """A sort key for each domain of a part that has the ranks from `first` to `last`.

    Domains with earlier ranks go first, and those with later ones last. The others keep their order of appearance.
    """
    keys = {}
    for index, domain in enumerate(dict.fromkeys(domains)):
        earliest, latest = spans.get(domain, (first, last))
        keys[domain] = ((latest > last) - (earliest < first), index)
    return [keys[domain] for domain in domains]
