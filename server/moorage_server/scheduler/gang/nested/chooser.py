"""Finds the best placement of a nested gang, trying ever slower methods until one reaches the bound on its cost.

The methods are: the parts one after another, all parts at once as an integer program, and the backtracking search. The
first two only count room, so the plugins then check their plans. The search is needed only if the plugins refuse one.
"""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np

from moorage_server.model.pods import Pod
from moorage_server.model.search_budget import OutOfTime
from moorage_server.scheduler.cycle import nominated_node
from moorage_server.scheduler.gang.analysis import GangAnalysis
from moorage_server.scheduler.gang.attempts import GangAttempt, GangChoice
from moorage_server.scheduler.gang.nested.carry_out import PlanRunner
from moorage_server.scheduler.gang.nested.closest import ClosestDomains
from moorage_server.scheduler.gang.nested.integer_program import GangProgram
from moorage_server.scheduler.gang.nested.parts import PartBuilder
from moorage_server.scheduler.gang.nested.ranks import in_rank_order
from moorage_server.scheduler.gang.nested.room import CountedRoom, Steps
from moorage_server.scheduler.gang.nested.sequential import SequentialPlanner, least_cost, most_members
from moorage_server.scheduler.gang.search import OPTIONAL_STEPS, GangSearch, StepLimit
from moorage_server.scheduler.gang.tree import Cost, GangTree, domains_of
from moorage_server.state.columns import Mask

_MAX_VARIABLES_TO_IMPROVE = 1500
"""The largest integer program that is solved to improve on a placement. Each part has a variable for each node."""
_MAX_VARIABLES = 50_000


class NestedChooser:
    def __init__(self, tree: GangTree, analysis: GangAnalysis, considered: Mask, candidates: int) -> None:
        self._tree, self._analysis, self._considered, self._candidates = tree, analysis, considered, candidates
        self._state = analysis.context.state
        analysis.tighten_limits()
        self._room = CountedRoom(tree, analysis, considered)
        self._root = PartBuilder(tree, analysis, keep_costs=True).branch(tree.root)
        self._merged = PartBuilder(tree, analysis, keep_costs=False).branch(tree.root)
        """The tree in the fewest parts, which serves wherever the number of domains does not matter."""
        self._nothing = Cost(len(tree.pods))
        self._best, self._cost = GangAttempt(), self._nothing
        self._tried: list[Steps] = []
        self._bound = Cost(0)
        """No placement costs less. It rises as more is proven, and equals `_cost` once the best is known."""

    def choose(self) -> GangChoice:
        """The best placement that is found in the time allowed, with its holds in the state. Raises MemberError."""
        timed_out = True
        with self._state.fork() as self._fork:
            with suppress(OutOfTime):
                self._explore()
                timed_out = False
            choice = GangChoice(self._best, self._cost.left_out <= self._bound.left_out, timed_out)
            choice.fewest_domains = self._cost <= self._bound
            if self._best.in_state and not self._cost.left_out:
                # Putting the holds of a large gang in the state a second time would be a large part of the work.
                self._fork.keep()
                return choice
            self._undo()
        with suppress(OutOfTime):
            ClosestDomains(self._room, self._merged, self._considered).describe(choice)
        return choice

    def _explore(self) -> None:
        room = self._room
        plan = SequentialPlanner(room).plan(self._root) or None
        most = len(plan) if plan and len(plan) == len(self._analysis.members) else self._most_members()
        if not most:
            self._bound = self._nothing
            return
        self._bound = least_cost(room, self._root, len(self._tree.pods) - most)
        if (nominated := self._nominated_plan()) and self._cost_of(nominated) <= self._bound:
            self._try(nominated)
        if plan:
            self._try(plan)
        if self._cost > self._bound and (plan := self._plan_all_at_once(plan)):
            self._try(plan)
        if self._cost > self._bound and (not plan or self._cost > self._cost_of(plan)):
            self._search(plan)

    def _most_members(self) -> int:
        room, analysis = self._room, self._analysis
        by_domain = analysis.bound(room.rows, room.ids(self._tree.root.required).astype(np.intp)).max_members()
        most = min(most_members(room, self._merged) or 0, int(by_domain.max()), analysis.max_members)
        return most if most >= self._tree.needed[self._tree.root] else 0

    def _nominated_plan(self) -> Steps:
        """The members on their nominated nodes, if that is a placement."""
        tree, nodes = self._tree, ((each, nominated_node(each.pod, self._state)) for each in self._analysis.members)
        steps = [(member, node.row) for member, node in nodes if node is not None]
        if not steps or not all(self._considered[row] and tree.mask(tree.group_of(m.pod))[row] for m, row in steps):
            return []
        rows = tree.rows_by_group(_places(steps))
        together = all(len(domains_of(group.required, rows[group])) <= 1 for group in tree.groups if group.required)
        return steps if together else []

    def _plan_all_at_once(self, known: Steps | None) -> Steps | None:
        """The better of the known plan and the integer program's. Raises the bound by what the program proves."""
        limit = _MAX_VARIABLES_TO_IMPROVE if known and len(known) == len(self._analysis.members) else _MAX_VARIABLES
        if sum(np.count_nonzero(self._room.of(part)) for part in self._root.all_parts) > limit:
            return known
        result = GangProgram(self._room, self._root).solve(has_placement=known is not None)
        cost = self._cost_of(result.steps) if result.steps else self._nothing
        if result.most_proven:
            self._bound = max(self._bound, cost if result.best_proven else Cost(cost.left_out))
        return known if known and self._cost_of(known) <= cost else result.steps

    def _search(self, plan: Steps | None) -> None:
        """Search the domains of the plan that the plugins refused, and then everywhere."""
        self._undo()
        tree, context = self._tree, self._analysis.context
        analysis = GangAnalysis(self._analysis.members, self._considered, context, tree)
        analysis.tighten_limits()
        optional_steps = OPTIONAL_STEPS + 2 * len(analysis.members)
        if plan and tree.outermost:
            self._improve(analysis, self._domains_of(plan), StepLimit(optional_steps))
        step_limit = StepLimit(optional_steps if self._best.placed else math.inf)
        if self._improve(analysis, self._considered, step_limit):
            self._bound = self._cost

    def _improve(self, analysis: GangAnalysis, mask: Mask, step_limit: StepLimit) -> bool:
        """Search these nodes for ever better placements. Returns whether it is proven that no better one is left."""
        tree = self._tree
        while self._cost > self._bound:
            self._undo()
            # More members come first, and once no more can fit, as many in fewer domains.
            fitted = len(self._best.placed)
            wants_more = self._cost.left_out > self._bound.left_out
            target = max(fitted + wants_more, tree.needed[tree.root])
            search = GangSearch(analysis, analysis.rows(mask), target, step_limit, to_beat=self._cost)
            if (found := search.find()) is not None:
                step_limit.steps = min(step_limit.steps, OPTIONAL_STEPS)
                if not self._try(found.steps):
                    return False
            elif wants_more and search.proven and mask is self._considered:
                self._bound = Cost(self._cost.left_out)
            else:
                return search.proven
        return True

    def _domains_of(self, plan: Steps) -> Mask:
        """The nodes that share a domain with the plan's, at the narrowest level that has several nodes in one."""
        rows = self._tree.rows_by_group(_places(plan))
        mask = np.zeros_like(self._considered)
        mask[rows[self._tree.root]] = True
        for group in self._tree.outermost:
            wide = [level for level in group.topology if len(level.domains) <= np.count_nonzero(level.ids)]
            for level in wide[-1:]:
                mask |= np.isin(level.ids, level.ids[rows[group]])
        return mask & self._considered

    def _try(self, plan: Steps) -> bool:
        """Carry out a plan, and keep the result if it is the best so far. Returns whether it is."""
        cost, before = self._cost_of(plan), self._cost
        orders = [in_rank_order(plan, root, self._tree) for root in dict.fromkeys((self._merged, self._root))]
        for steps in [*(order for order in orders if self._cost_of(order) <= cost), plan]:
            if self._cost <= cost or steps in self._tried:
                continue
            self._tried.append(steps)
            self._undo()
            attempt = PlanRunner(self._tree, self._analysis, self._considered, steps, self._candidates).run()
            places = attempt.places(self._state.nodes)
            if places and self._tree.allows([pod for pod, _ in places]) and self._tree.cost(places) < self._cost:
                self._best, self._cost, attempt.in_state = attempt, self._tree.cost(places), True
        return self._cost < before

    def _undo(self) -> None:
        """Take the holds of the last attempt out of the state."""
        self._fork.undo()
        self._best.in_state = False

    def _cost_of(self, steps: Steps) -> Cost:
        return self._tree.cost(_places(steps))


def _places(steps: Steps) -> list[tuple[Pod, int]]:
    return [(member.pod, row) for member, row in steps]
