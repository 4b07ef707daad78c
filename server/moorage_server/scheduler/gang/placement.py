"""The entry point of gang scheduling: places enough members of a gang or none, and gives each a decision.

`flat.py` or the `nested` package finds the placement. This module puts its holds in the cluster state.

A gang is a set of pods, its members, that must be placed together. A hold is Moorage's record that a node and devices
are reserved for a pod.
"""

from __future__ import annotations

from dataclasses import replace

from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.model.search_budget import OutOfTime
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.nominated_pods.index import NominationIndex
from moorage_server.scheduler.cycle import CycleState, decide, failed, nominated_node
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.explanation import describe
from moorage_server.scheduler.gang.analysis import GangAnalysis
from moorage_server.scheduler.gang.attempts import GangAttempt, GangChoice, Shortfall
from moorage_server.scheduler.gang.flat import DomainChooser
from moorage_server.scheduler.gang.members import MemberError, PreparedMember
from moorage_server.scheduler.gang.nested.chooser import NestedChooser
from moorage_server.scheduler.gang.quota import place_within_quota
from moorage_server.scheduler.gang.report import GangPlacement, GangReport
from moorage_server.scheduler.gang.tree import GangTree
from moorage_server.state import keys
from moorage_server.state.columns import Mask


def place_gang(gang: Group, context: Context, considered: Mask | None, candidates: int) -> GangPlacement:
    """Place a gang on the `considered` nodes (None: all). Leaves the holds in the state if enough members fit.

    `candidates` is how many scored nodes each decision lists.
    """
    context.budget.next_search()
    tree = GangTree(gang, context.state.nodes)

    def search(context: Context, refused: dict[str, Decision]) -> GangPlacement:
        return _GangPlacer(tree, context, considered, candidates, refused).place()

    return place_within_quota(tree, context, search)


def _flat_group(tree: GangTree) -> Group | None:
    """If the tree comes down to one minimum and at most one level, the group that has the level, or else the root."""
    size = len(tree.pods)
    with_levels = [group for group in tree.groups if group.topology]
    if len(with_levels) > 1 or any(
        group.topology != (group.required,) or tree.size[group] < size for group in with_levels
    ):
        return None
    nested_once = all(len(group.subgroups) == group.min_subgroups <= 1 for group in tree.groups)
    if tree.needed[tree.root] < size and not (nested_once and all(each == size for each in tree.size.values())):
        return None
    return with_levels[0] if with_levels else tree.root


class _GangPlacer:
    def __init__(
        self, tree: GangTree, context: Context, considered: Mask | None, candidates: int, refused: dict[str, Decision]
    ) -> None:
        self._tree, self._context, self._candidates = tree, context, candidates
        self._flat = _flat_group(tree)
        mask = tree.mask(self._flat or tree.root)
        self._considered = mask.copy() if considered is None else mask & considered
        self._unplaceable = refused
        """The decisions of members that fit nowhere, or cannot be evaluated, wherever the others go."""
        self._left_out: dict[PreparedMember, Decision | None] = {}
        """The nominated members without which the gang reached its minimum, with their refusals."""

    def place(self) -> GangPlacement:
        tree, state = self._tree, self._context.state
        try:
            choice = self._choose() if tree.pods and tree.root in tree.met(tree.counts(tree.pods)) else None
        except OutOfTime:
            choice = GangChoice(GangAttempt(), proven=False, timed_out=True)
        choice = choice or GangChoice(GangAttempt(), proven=True)
        choice.short_group = choice.short_group or self._flat
        best = choice.best
        fits = self._meets_gang(best) or (tree.allows([]) and tree.already_counted[tree.root] > 0)
        if not fits and choice.closest and self._context.describes_refusals:
            self._show_other_pods_nodes(choice.closest[0])
        report = GangReport(tree, choice, fits, self._unplaceable, bool(self._left_out), self._considered, state.nodes)
        result = GangPlacement(self._unplaceable | report.refusals(), report.outcomes())
        if fits:
            self._context.reads.update(best.reads)
            for decision in best.placed.values():
                assert decision.hold is not None
                if not best.in_state:
                    state.put(keys.hold_key(decision.hold), decision.hold)
                result.decisions[decision.key] = decision
        return result

    def _show_other_pods_nodes(self, shortfall: Shortfall) -> None:
        """Take the near misses from the nodes that the gang did not get, since the user can free those."""
        shortfall = shortfall.subgroup[1] if shortfall.subgroup else shortfall
        if (refusal := shortfall.refusal) is None or not shortfall.fitted:
            return
        pod = next(pod for pod in self._tree.pods if pod.meta.key == refusal.key)
        if near_misses := decide(pod, replace(self._context, reads=set()), shortfall.unused).near_misses:
            refusal.near_misses = near_misses
            refusal.message = describe(self._context.state.nodes.count, refusal.funnel, near_misses)

    def _meets_gang(self, attempt: GangAttempt) -> bool:
        return bool(attempt.placed) and self._tree.allows([member.pod for member in attempt.placed])

    def _choose(self) -> GangChoice | None:
        """The best placement, or None if too few members can be placed at all.

        Members keep no nominated room from each other. If enough fit without some of the nominated ones, those do keep
        theirs, so the others are placed again.
        """
        nominated = self._context.state.index(NominationIndex).keys_among(self._tree.pods)
        while True:
            context = replace(self._context, ignored_nominations=self._context.ignored_nominations | nominated)
            members = self._members(context)
            if (choice := self._choose_among(members, context)) is None:
                return None
            best = choice.best
            left_out = nominated.difference(member.pod.meta.key for member in best.placed)
            if not left_out or not self._meets_gang(best):
                # A member that was left out although it has a feasible node might have been part of a better placement.
                cycles = (CycleState(member.pod, member.cycle.context) for member in self._left_out)
                choice.proven &= not any(cycle.feasible(self._considered).any() for cycle in cycles)
                best.refused |= {member: refusal for member, refusal in self._left_out.items() if refusal}
                return choice
            nominated -= left_out
            self._left_out |= {each: best.refused.get(each) for each in members if each.pod.meta.key in left_out}

    def _choose_among(self, members: list[PreparedMember], context: Context) -> GangChoice | None:
        tree, considered = self._tree, self._considered
        while members and tree.met(tree.counts(member.pod for member in members)).get(tree.root):
            try:
                analysis = GangAnalysis(members, considered, context)
                if self._flat is None:
                    return NestedChooser(tree, analysis, considered, self._candidates).choose()
                level = None if self._flat in tree.domain else self._flat.required
                needed = max(tree.needed[tree.root], 1)
                return DomainChooser(analysis, considered, level, needed, self._candidates).choose()
            except MemberError as error:
                self._unplaceable[error.pod.meta.key] = failed(error.pod, CannotEvaluate(str(error)))
                members = [member for member in members if member.pod is not error.pod]
        return None

    def _members(self, context: Context) -> list[PreparedMember]:
        """The members that may still be placed. Nominated ones come first, so that they get their own nodes."""
        members, excluded = [], {*self._unplaceable, *(member.pod.meta.key for member in self._left_out)}
        for pod in sorted(self._tree.pods, key=lambda pod: nominated_node(pod, context.state) is None):
            if pod.meta.key in excluded:
                continue
            context.budget.check()
            try:
                members.append(PreparedMember(pod, context))
            except (Unschedulable, CannotEvaluate) as error:
                self._unplaceable[pod.meta.key] = failed(pod, error)
        return members
