"""Plans a gang by placing its parts one after another, each on the fewest domains.

For a gang of one part the plan is the best that counting allows. For several parts it is quick and often best, but
may miss a placement. A part is a set of members that counting cannot tell apart, and a branch is a group
with its parts. A region is a boolean for each node that some member could use.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from moorage_server.plugins.gangs.groups import Group, Level
from moorage_server.scheduler.gang.nested.parts import Branch, Part, pooled_by_shape
from moorage_server.scheduler.gang.nested.room import CountedRoom, Share, Steps
from moorage_server.state.columns import Mask


class SequentialPlanner:
    def __init__(self, room: CountedRoom) -> None:
        self._room, self._tree = room, room.tree
        self._with_costs = {*room.tree.outermost, *room.tree.preferring}
        self._shares: list[Share] = []
        self._groups: list[Group] = []
        """The group of the branch that each of `_shares` is in."""

    def plan(self, root: Branch) -> Steps | None:
        """Places for members that meet the gang, or None if none were found."""
        met = self._place(root, np.ones(len(self._room.rows), bool))
        steps = self._room.steps(self._undo(0)[0])
        return steps if met else None

    def fill(self, branch: Branch, mask: Mask) -> Steps:
        """Places on these nodes for as many of the branch's members as were found, whatever its own minimum."""
        self._fill(branch, mask[self._room.rows], self._tree.levels_around(branch.group.required))
        return self._room.steps(self._undo(0)[0])

    def _place(self, branch: Branch, region: Mask) -> bool:
        """Place as much of the branch as fits and say that it is met, or place none of it."""
        start, size = len(self._shares), sum(len(part.members) for part in branch.all_parts)
        if branch.group in self._tree.impossible:
            return False
        best: tuple[int, list[Share], list[Group]] | None = None
        for choice in self._regions(branch, region & self._room.region_of(branch.group)):
            met = self._fill(branch, choice)
            count = sum(count for _, _, count in self._shares[start:])
            if met and count == size:
                return True
            undone = self._undo(start)
            if met and (best is None or count > best[0]):
                best = (count, *undone)
        for share, group in zip(*best[1:], strict=True) if best else ():
            self._take(share, group)
        return best is not None

    def _fill(self, branch: Branch, region: Mask, partial: Collection[Level | None] = ()) -> bool:
        """Place what fits of the branch's parts and subgroups, and say whether that meets it.

        A subgroup whose required level is one of `partial` keeps its members even if it is not met.
        """
        group, start, met = branch.group, len(self._shares), 0
        contents: list[Part | Branch] = [*branch.parts, *branch.branches]
        for each in sorted(contents, key=self._order):
            if isinstance(each, Branch):
                keeps_all = each.group.required in partial
                met += self._fill(each, region, partial) if keeps_all else self._place(each, region)
                continue
            part = each.without_slices_of(partial) if partial else each
            free = self._room.kept_apart(part, self._room.of(part) * region)
            domains = self._room.domain_tree(part, free, group.required, self._used(group))
            count = self._room.most(part, domains)
            for position, amount in domains.place(count):
                self._take((part, position, amount), group)
            met += count // each.subgroup_size if each.subgroup_size else 0
        count = sum(count for _, _, count in self._shares[start:]) + self._tree.already_counted[group]
        return count >= group.min_pods and met >= group.min_subgroups

    def _order(self, each: Part | Branch) -> tuple[bool, bool, int]:
        """What needs all its pods goes first. Then come those with a required level, and the largest."""
        if isinstance(each, Part):
            return not each.subgroup_size, not each.slices, -len(each.members)
        size = self._tree.size[each.group]
        constrained = any(branch.group.required for branch in each.walk())
        return self._tree.needed[each.group] < size, not constrained, -size

    def _regions(self, branch: Branch, region: Mask) -> Iterator[Mask]:
        """Where to try the branch, best first. Each region is within one domain of its required level."""
        room, group, parts = self._room, branch.group, branch.all_parts
        if not parts or not (group.required or group.preferred) or (len(parts) == 1 and branch.parts):
            yield region
            return
        # The members of the commonest shape show where the branch should go. The others may or may not need more room.
        main = pooled_by_shape(branch)[0]
        free = room.kept_apart(main, room.bound.room(main.shape) * region)
        domains = room.domain_tree(main, free, group.required, self._used(group))
        most, multiple = max(domains.capacities().values(), default=0), main.subgroup_size or 1
        everyone = -(-sum(len(part.members) for part in parts) // multiple) * multiple
        counts = dict.fromkeys(min(count, most - most % multiple) for count in (len(main.members), everyone))
        taken = [[position for position, _ in domains.place(count)] for count in counts if count]
        required = room.ids(group.required)
        levels = [room.ids(level) for level in branch.levels]
        around = (
            region & np.isin(ids, ids[positions]) & (required == required[positions[0]])
            for ids in (*levels, required)
            for positions in taken
        )
        distinct = {each.tobytes(): each for each in around}.values()
        yield from sorted(distinct, key=lambda each: [len(np.unique(ids[each])) for ids in levels])
        totals = np.bincount(required, free)
        tried = {int(required[positions[0]]) for positions in taken}
        spare = {each: totals[each] - len(main.members) for each in set(required[region].tolist()) - tried}
        needs_all = self._tree.needed[group] >= self._tree.size[group]
        for domain in sorted(spare, key=lambda each: (spare[each] < 0, abs(spare[each]), each)):
            if spare[domain] >= 0 or not needs_all:
                yield region & (required == domain)
        if not self._tree.needed[group]:
            yield np.zeros_like(region)

    def _used(self, group: Group) -> list[int]:
        """The rows that the nearest group whose domains are counted has so far."""
        tree = self._tree
        counted = next((each for each in reversed(tree.path[group]) if each in self._with_costs), None)
        if counted is None:
            return []
        shares = zip(self._shares, self._groups, strict=True)
        positions = [position for (_, position, _), owner in shares if counted in tree.path[owner]]
        return [*tree.placed_rows[counted], *self._room.rows[positions].tolist()]

    def _take(self, share: Share, group: Group) -> None:
        part, position, count = share
        self._room.bound.record_placement(part.shape, position, count)
        self._shares.append(share)
        self._groups.append(group)

    def _undo(self, start: int) -> tuple[list[Share], list[Group]]:
        undone = self._shares[start:], self._groups[start:]
        for part, position, count in undone[0]:
            self._room.bound.record_placement(part.shape, position, -count)
        del self._shares[start:], self._groups[start:]
        return undone
