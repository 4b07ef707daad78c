"""Works out what to say about the members of a nested gang that got no place.

If the gang is not met, that is the group that falls short, the domains in which it came closest, and why its next
member does not fit there. A branch is a group with its parts, the sets of members that counting cannot tell apart.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.plugins.gangs.groups import Group
from moorage_server.scheduler.cycle import CycleState, decide
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.gang.attempts import CLOSEST_DOMAINS, GangAttempt, GangChoice, Shortfall, place_member
from moorage_server.scheduler.gang.members import MemberShape, PreparedMember
from moorage_server.scheduler.gang.nested.carry_out import PlanRunner
from moorage_server.scheduler.gang.nested.parts import Branch
from moorage_server.scheduler.gang.nested.room import CountedRoom
from moorage_server.scheduler.gang.nested.sequential import SequentialPlanner
from moorage_server.state import keys
from moorage_server.state.columns import Mask
from moorage_server.state.records import Outcome


class ClosestDomains:
    def __init__(self, room: CountedRoom, root: Branch, considered: Mask) -> None:
        self._room, self._tree, self._analysis = room, room.tree, room.analysis
        self._root, self._considered = root, considered
        self._state = room.analysis.context.state

    def describe(self, choice: GangChoice) -> None:
        """Add the refusals of members to the choice and, if it places nothing, the closest domains.

        Raises MemberError and OutOfTime, and leaves the state as it was.
        """
        if choice.best.placed:
            with self._state.fork():
                for decision in choice.best.placed.values():
                    assert decision.hold is not None
                    self._state.put(keys.hold_key(decision.hold), decision.hold)
                choice.best.refused = self._refusals(self._root, self._considered, choice.best)
            return
        branch = self._short_branch(self._root)
        choice.short_group, level = branch.group, branch.group.required
        for number in self._roomiest(branch) or [0]:
            mask = self._considered & (level.ids == number) if level and number else self._considered
            steps = SequentialPlanner(self._room).fill(branch, mask) if number or not level else []
            name = level.domains[number] if level and number else None
            with self._state.fork():
                attempt = PlanRunner(self._tree, self._analysis, mask, steps, 0).run()
                refusal = next(iter(self._refusals(branch, mask, attempt).values()), None)
                shortfall = Shortfall(name, len(attempt.placed), refusal, attempt.unused(mask, self._state.nodes))
                if refusal is None and (subgroup := self._try_next_subgroup(branch, mask, attempt)):
                    shortfall = replace(shortfall, refusal=subgroup[1].refusal, subgroup=subgroup)
            choice.closest.append(shortfall)
            choice.closest.sort(key=lambda each: -each.fitted)

    def _short_branch(self, branch: Branch) -> Branch:
        """The outermost group with a required level that cannot be met even alone, or else the innermost without.

        Of groups that all have the same pods, it is the one with the narrowest level.
        """
        group, tree = branch.group, self._tree
        if group.required:
            for each in branch.walk():
                same_pods = tree.size[each.group] == tree.size[group]
                if same_pods and each.group.required not in tree.levels_around(branch.group.required):
                    branch = each
            return branch
        if group.min_subgroups < len(group.subgroups):
            return branch
        short = (each for each in branch.branches if SequentialPlanner(self._room).plan(each) is None)
        below = next(short, None)
        if below is None and not branch.parts and len(branch.branches) == 1:
            below = branch.branches[0]
        return branch if below is None else self._short_branch(below)

    def _roomiest(self, branch: Branch) -> list[int]:
        """The numbers of the domains, of the branch's required level, that have room for the most members."""
        room, level = self._room, branch.group.required
        if level is None:
            return []
        fitted, around = np.zeros(len(level.domains), np.int64), self._tree.levels_around(level)
        for part in branch.all_parts:
            divisible = part.without_slices_of(around)
            for number, count in room.capacities(divisible, level).items():
                fitted[number] += divisible.whole(count)
        ids = room.ids(level)
        usable = sorted(set(ids[room.region_of(branch.group)].tolist()), key=lambda number: (-fitted[number], number))
        return usable[:CLOSEST_DOMAINS]

    def _try_next_subgroup(self, branch: Branch, mask: Mask, attempt: GangAttempt) -> tuple[Group, Shortfall] | None:
        """Add left-out members to the attempt until one is refused, and say how far its innermost subgroup got.

        A subgroup that has no domain yet takes the one in which most nodes have room for its first member.
        """
        tree, nodes, context = self._tree, self._state.nodes, replace(self._analysis.context, reads=set())
        rows = tree.rows_by_group(attempt.places(nodes))
        for member in [member for part in branch.all_parts for member in part.members if member not in attempt.placed]:
            path = tree.path[tree.group_of(member.pod)]
            own, innermost = mask & tree.mask(path[-1]), None
            try:
                feasible = CycleState(member.pod, context).feasible(own)
            except (Unschedulable, CannotEvaluate):
                return None
            for group in path[len(tree.path[branch.group]) :]:
                if (level := group.required) and (rows[group] or (own & feasible).any()):
                    number = (
                        level.ids[rows[group][0]] if rows[group] else np.bincount(level.ids[own & feasible]).argmax()
                    )
                    own, innermost = own & (level.ids == number), (group, level.domains[int(number)])
            if innermost is None:
                continue
            if refusal := place_member(member, own, context, 0, attempt):
                group, domain = innermost
                fitted = len(rows[group]) - len(tree.placed_rows[group])
                return group, Shortfall(domain, fitted, refusal, attempt.unused(own, nodes))
            for group in path:
                rows[group].append(nodes.by_name[attempt.placed[member].node].row)
        return None

    def _refusals(self, branch: Branch, mask: Mask, attempt: GangAttempt) -> dict[PreparedMember, Decision]:
        """Why each member that is left out does not fit beside those of the attempt, if its own rules are the cause."""
        tree, context = self._tree, replace(self._analysis.context, reads=set())
        rows = tree.rows_by_group(attempt.places(self._state.nodes))
        decisions: dict[tuple[MemberShape, bytes], Decision] = {}
        refusals = {}
        for member in (member for part in branch.all_parts for member in part.members if member not in attempt.placed):
            own = mask & tree.mask(group := tree.group_of(member.pod))
            for each in tree.path[group]:
                if each.required and rows[each]:
                    own &= each.required.ids == each.required.ids[rows[each][0]]
            if (key := (self._analysis.shape_of[member], own.tobytes())) not in decisions:
                context.budget.check()
                decisions[key] = decide(member.pod, context, own)
            if decisions[key].outcome is Outcome.UNSCHEDULABLE:
                refusals[member] = decisions[key]
        return refusals
