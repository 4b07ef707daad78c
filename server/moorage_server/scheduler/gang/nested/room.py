"""The room that the nodes have for a gang's parts, as counted while a placement is being planned.

A part is a set of members that counting cannot tell apart. A position is an index into `CountedRoom.rows`, the nodes
that some member could use. A region is a boolean for each position.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from moorage_server.model.pods import Pod
from moorage_server.plugins.gangs.groups import Group, Level
from moorage_server.scheduler.gang.analysis import GangAnalysis, combine_classes
from moorage_server.scheduler.gang.members import PreparedMember
from moorage_server.scheduler.gang.nested.fewest import DomainTree, Numbers, Tier
from moorage_server.scheduler.gang.nested.parts import Part
from moorage_server.scheduler.gang.relations import RelationKind
from moorage_server.scheduler.gang.tree import GangTree, domain_ids
from moorage_server.state.columns import Mask

Steps = list[tuple[PreparedMember, int]]
"""Members, each with the row of its node."""
Share = tuple[Part, int, int]
"""A part, a position, and how many of the part's members go there."""


def places_of(steps: Steps) -> list[tuple[Pod, int]]:
    return [(member.pod, row) for member, row in steps]


class CountedRoom:
    def __init__(self, tree: GangTree, analysis: GangAnalysis, considered: Mask) -> None:
        self.tree, self.analysis = tree, analysis
        self.rows = analysis.rows(considered)
        self.bound = analysis.bound(self.rows, np.zeros_like(self.rows))
        """Knows each position's room. Whoever records placements in it removes them again."""

    def ids(self, level: Level | None) -> Numbers:
        """The domain of each position. Without a level, all are in one."""
        return level.ids[self.rows] if level else np.ones(len(self.rows), np.int32)

    def region_of(self, group: Group) -> Mask:
        return self.tree.mask(group)[self.rows]

    def of(self, part: Part) -> Numbers:
        """How many of the part's members each position has room for."""
        return self.bound.room(part.shape) * self.region_of(self.tree.group_of(part.members[0].pod))

    def kept_apart(self, part: Part, room: Numbers) -> Numbers:
        """Leaves room on only one node of each domain that the part's anti-affinity allows one member in."""
        for relation in self.analysis.relations:
            if relation.kind is RelationKind.APART and relation.domains is not None and part.shape in relation.shapes:
                ids = np.where(room > 0, relation.domains[self.rows], 0)
                kept = ids == 0
                kept[np.unique(ids, return_index=True)[1]] = True
                room = room * kept
        return room

    def domain_tree(self, part: Part, room: Numbers, within: Level | None, used_rows: Sequence[int] = ()) -> DomainTree:
        """For placing the part in one domain of a level. The domains of `used_rows` cost nothing."""
        choices = [self.ids(within)]
        for relation in self.analysis.relations:
            if relation.kind is RelationKind.TOGETHER and part.shape in relation.shapes:
                choices.append(np.arange(len(self.rows)) if relation.domains is None else relation.domains[self.rows])
        one_of = choices[0] if len(choices) == 1 else combine_classes(choices)
        return DomainTree(room, self._tiers(part, one_of, used_rows), self.analysis.context.budget)

    def capacities(self, part: Part, level: Level) -> dict[int, int]:
        """How many of the part's members each domain of a level has room for, by its number."""
        return DomainTree(self.of(part), self._tiers(part, self.ids(level)), self.analysis.context.budget).capacities()

    def _tiers(self, part: Part, one_of: Numbers, used_rows: Sequence[int] = ()) -> list[Tier]:
        tiers = [Tier(one_of)]
        for level in part.levels:
            multiple = max((size for each, size in part.slices if each is level), default=1)
            tiers.append(Tier(self.ids(level), multiple, frozenset(domain_ids(level, used_rows))))
        return tiers

    def most(self, part: Part, domains: DomainTree) -> int:
        """How many of the part's members fit."""
        return part.whole(max(domains.capacities().values(), default=0))

    def steps(self, shares: Sequence[Share]) -> Steps:
        """Gives each part's first members its positions, in an order that keeps the members of a slice together."""
        rows: dict[Part, list[int]] = {}
        for part, position, count in shares:
            rows.setdefault(part, []).extend([self.rows.item(position)] * count)
        steps: Steps = []
        for part, own in rows.items():
            paths = zip(*(level.ids.take(own).tolist() for level in part.levels), range(len(own)), strict=True)
            steps += zip(part.members, (own[path[-1]] for path in sorted(paths)), strict=False)
        return steps
