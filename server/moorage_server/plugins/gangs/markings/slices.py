"""Divides members into slices: equal parts that each keep to one domain, such as a rack. Slices may be nested."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby, islice
from typing import NamedTuple

from moorage_server.plugins.gangs.groups import Group, Level
from moorage_server.plugins.gangs.members import Member, group_of_groups, group_of_pods
from moorage_server.plugins.gangs.topology import GroupLevels
from moorage_server.state.node_table import NodeTable


class SliceRule(NamedTuple):
    size: int
    levels: GroupLevels


def slices_of(
    parent: str, members: Mapping[int, Member], rules: Sequence[SliceRule], *, ranked: bool, noun: str = "slice"
) -> list[Group]:
    """The slices of members that are given in order of position. `rules` has the widest slices first."""
    (size, levels), *inner = rules
    slices = []
    for number, entries in groupby(members.items(), lambda entry: entry[0] // size):
        name, own = f"{noun} {number} of {parent}", {position % size: member for position, member in entries}
        if inner:
            parts = slices_of(name, own, inner, ranked=ranked)
            slices.append(group_of_groups(name, parts, len(own), levels, ranked=ranked))
        else:
            slices.append(group_of_pods(name, list(own.values()), None, levels))
    return slices


def positions_by_domain(members: Sequence[Member], rules: Sequence[SliceRule], nodes: NodeTable) -> dict[int, Member]:
    """Positions for members without ranks. Those that share a domain share a slice, and pending ones fill the gaps."""
    parts, size = [{0: member} for member in members], 1
    for rule in reversed(rules):
        by_domain: dict[int, list[dict[int, Member]]] = {}
        for part in parts:
            by_domain.setdefault(_domain(part, rule.levels.required, nodes), []).append(part)
        free, count = iter(by_domain.pop(0, [])), rule.size // size
        slices = [each[at : at + count] for each in by_domain.values() for at in range(0, len(each), count)]
        for started in slices:
            started += islice(free, count - len(started))
        while unstarted := list(islice(free, count)):
            slices.append(unstarted)
        parts, size = [_joined(each, size) for each in slices], rule.size
    return _joined(parts, size)


def _joined(parts: Sequence[Mapping[int, Member]], size: int) -> dict[int, Member]:
    return {number * size + position: member for number, part in enumerate(parts) for position, member in part.items()}


def _domain(part: Mapping[int, Member], level: Level | None, nodes: NodeTable) -> int:
    """The number of the domain in which some of these members are placed. Zero if none is."""
    placed = (nodes.find(member.node) for member in part.values() if member.node and not member.succeeded)
    node = next(filter(None, placed), None)
    return int(level.ids[node.row]) if level and node else 0
