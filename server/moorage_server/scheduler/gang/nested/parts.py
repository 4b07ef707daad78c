"""A gang's tree in the form in which it is counted: members that counting cannot tell apart are one part.

A shape is a set of interchangeable members. Shapes that differ only in what is not counted, such as the names of their
volumes, are counted as one. A slice is a subgroup whose pods must all be in one domain, and equal slices are one part.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from moorage_server.plugins.gangs.groups import Group, Level
from moorage_server.scheduler.gang.analysis import GangAnalysis
from moorage_server.scheduler.gang.members import MemberShape, PreparedMember
from moorage_server.scheduler.gang.tree import GangTree

Slices = tuple[tuple[Level, int], ...]
"""Levels, each with a size. A part's pods in any domain of the level must be a multiple of the size."""


@dataclass(slots=True, eq=False)
class Part:
    """A group's own members of one shape, or the members of its equal subgroups."""

    shape: MemberShape
    members: list[PreparedMember]
    """In order of rank."""
    levels: tuple[Level, ...]
    """The topology of which it should take the fewest domains."""
    slices: Slices = ()
    subgroup_size: int = 0
    """The size of each of the subgroups that it stands for, which are placed whole. Zero for a group's own members."""

    def whole(self, count: int) -> int:
        """The most members, up to `count`, that can be placed without the rest."""
        count = min(count, len(self.members))
        return count - count % (self.subgroup_size or 1)

    def without_slices_of(self, levels: Collection[Level | None]) -> Part:
        """The same members, if only their slices of other levels had to be placed whole."""
        slices = tuple(each for each in self.slices if each[0] not in levels)
        return replace(self, slices=slices, subgroup_size=max((size for _, size in slices), default=0))


@dataclass(slots=True, eq=False)
class Branch:
    """A group, with its members as parts and with the subgroups that are not within those."""

    group: Group
    levels: tuple[Level, ...]
    parts: list[Part] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)

    def walk(self) -> Iterator[Branch]:
        yield self
        for branch in self.branches:
            yield from branch.walk()

    @property
    def all_parts(self) -> list[Part]:
        return [part for branch in self.walk() for part in branch.parts]


class PartBuilder:
    """With `keep_costs`, a group whose own domains add to a placement's cost stays a branch."""

    def __init__(self, tree: GangTree, analysis: GangAnalysis, keep_costs: bool) -> None:
        self._tree, self._shape_of = tree, analysis.counted_shapes
        self._members = {member.pod.meta.key: member for member in analysis.members}
        self._kept = {*tree.outermost, *tree.preferring} if keep_costs else set()
        self._size = len(tree.pods)

    def branch(self, group: Group, levels: tuple[Level, ...] = ()) -> Branch:
        levels = group.topology if group in self._kept or not levels else levels
        branch = Branch(group, levels, self._own_parts(group, levels))
        equal: dict[Hashable, Part] = {}
        for subgroup in group.subgroups:
            if (part := self._as_part(subgroup, levels)) is None:
                branch.branches.append(self.branch(subgroup, levels))
            elif (first := equal.setdefault(_likeness(part), part)) is not part:
                first.members += part.members
        branch.parts += equal.values()
        return branch

    def _own_parts(self, group: Group, levels: tuple[Level, ...]) -> list[Part]:
        by_shape: dict[MemberShape, list[PreparedMember]] = {}
        for pod in group.pods:
            if member := self._members.get(pod.meta.key):
                by_shape.setdefault(self._shape_of[member], []).append(member)
        return [Part(shape, members, levels) for shape, members in by_shape.items()]

    def _as_part(self, group: Group, levels: tuple[Level, ...]) -> Part | None:
        """The group as one part, if it needs all its pods, has no others, and they are alike throughout."""
        tree, levels = self._tree, levels or group.topology
        size = tree.size[group]
        if group in self._kept or group in tree.impossible or group in tree.domain or tree.already_counted[group]:
            return None
        # A group with all the gang's pods has no equals, and a refusal may have to describe it.
        if size == self._size or tree.needed[group] != size or group.min_subgroups > len(group.subgroups):
            return None
        if group.topology not in ((), levels):
            return None
        below = [self._as_part(subgroup, levels) for subgroup in group.subgroups]
        parts = [*self._own_parts(group, levels), *filter(None, below)]
        members = [member for part in parts for member in part.members]
        if None in below or len(members) != size or len(set(map(_likeness, parts))) != 1:
            return None
        own_slice = ((group.required, size),) if group.required else ()
        return Part(parts[0].shape, members, parts[0].levels, own_slice + parts[0].slices, size)


def _likeness(part: Part) -> Hashable:
    return part.shape, part.levels, part.slices, part.subgroup_size


def pooled_by_shape(branch: Branch) -> Sequence[Part]:
    """One part for all the branch's members of each shape, the largest first. It keeps the slices that all share."""
    alike: dict[MemberShape, list[Part]] = {}
    for part in branch.all_parts:
        alike.setdefault(part.shape, []).append(part)
    pooled = []
    for shape, parts in alike.items():
        members = [member for part in parts for member in part.members]
        same_slices = len({(part.levels, part.slices, part.subgroup_size) for part in parts}) == 1
        if same_slices and parts[0].levels == branch.levels:
            pooled.append(replace(parts[0], members=members))
        else:
            pooled.append(Part(shape, members, branch.levels))
    return sorted(pooled, key=lambda part: -len(part.members))
