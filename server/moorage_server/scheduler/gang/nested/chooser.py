"""Finds the best placement of a nested gang, trying ever slower methods until one reaches the bound on its cost.

The methods are: the parts one after another, all parts at once as an integer program, and the backtracking search. The
first two only count room, so the plugins then check their plans. The search is needed only if the plugins refuse one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import numpy as np

from moorage_server.model.search_budget import OutOfTime
from moorage_server.scheduler.gang.analysis import GangAnalysis
from moorage_server.scheduler.gang.attempts import GangAttempt, GangChoice
from moorage_server.scheduler.gang.nested.carry_out import PlanRunner
from moorage_server.scheduler.gang.nested.closest import ClosestDomains
from moorage_server.scheduler.gang.nested.integer_program import GangProgram
from moorage_server.scheduler.gang.nested.known_places import neighbours_plan, nominated_plan
from moorage_server.scheduler.gang.nested.least_cost import least_cost, most_members
from moorage_server.scheduler.gang.nested.parts import Branch, PartBuilder
from moorage_server.scheduler.gang.nested.ranks import in_rank_order
from moorage_server.scheduler.gang.nested.room import CountedRoom, Steps, places_of
from moorage_server.scheduler.gang.nested.sequential import SequentialPlanner
from moorage_server.scheduler.gang.search import OPTIONAL_STEPS, GangSearch, StepLimit
from moorage_server.scheduler.gang.tree import Cost, GangTree, has_shared_domains
from moorage_server.state.columns import Mask

_MAX_VARIABLES_TO_IMPROVE = 1500
"""The largest integer program that is solved for fewer domains. Each part has a variable for each node."""
_MAX_VARIABLES = 50_000
"""The largest that is solved for more members."""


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
        if self._analysis.context.describes_refusals:
            with suppress(OutOfTime):
                ClosestDomains(self._room, self._root, self._considered).describe(choice)
        return choice

    def _explore(self) -> None:
        room = self._room
        if not (most := self._most_members()):
            self._bound = self._nothing
            return
        self._bound = least_cost(room, self._root, len(self._tree.pods) - most)
        plan = self._plan_one_by_one()
        nominated = nominated_plan(room, self._considered)
        if nominated and self._cost_of(nominated) <= self._cost_of(plan or []):
            self._try(nominated, reorder=False)
        # A replacement stays with its neighbours, even if another rack would save the gang a node.
        if (beside := neighbours_plan(room)) and self._try(beside, reorder=False) and len(self._best.placed) == most:
            return
        self._try(plan)
        if len(plan or []) < most and self._variables(self._merged) <= _MAX_VARIABLES:
            plan = self._plan_most_members(plan)
            self._try(plan)
        if plan and self._cost > self._bound and self._variables(self._root) <= _MAX_VARIABLES_TO_IMPROVE:
            plan = self._plan_least_cost(plan)
            self._try(plan)
        if self._cost > self._bound and (not plan or self._cost > self._cost_of(plan)):
            self._search(plan)

    def _plan_one_by_one(self) -> Steps | None:
        """The best plan for any of the tree's forms. The first to reach the bound is taken."""
        best = None
        for room, root in self._forms():
            best = min(filter(None, (best, SequentialPlanner(room).plan(root))), key=self._cost_of, default=None)
            if best and self._cost_of(best) <= self._bound:
                break
        return best

    def _forms(self) -> Iterator[tuple[CountedRoom, Branch]]:
        tree = self._tree
        if any(each.ranked for group in tree.outermost for each in tree.path[group][-2:-1]):
            # The slices of a pod set are planned as one, which keeps them close even if it asks for no level itself.
            yield self._room, self._merged
        yield self._room, self._root
        if tree.preferring:
            # The planner chooses a group's domains before it looks at its subgroups' preferred levels.
            strict = tree.with_preferred_as_required()
            root = PartBuilder(strict, self._analysis, keep_costs=True).branch(strict.root)
            yield CountedRoom(strict, self._analysis, self._considered), root

    def _most_members(self) -> int:
        room, analysis = self._room, self._analysis
        by_domain = analysis.bound(room.rows, room.ids(self._tree.root.required).astype(np.intp)).max_members()
        most = min(most_members(room, self._merged) or 0, int(by_domain.max()), analysis.max_members)
        return most if most >= self._tree.needed[self._tree.root] else 0

    def _plan_most_members(self, known: Steps | None) -> Steps | None:
        """The better of the known plan and the integer program's. Raises the bound by what the program proves."""
        has_placement = known is not None
        result = GangProgram(self._room, self._merged, pool_nodes=True).most_members(has_placement)
        if not result.fits_nodes:
            result = GangProgram(self._room, self._merged).most_members(has_placement)
        if result.proven:
            left_out = len(self._tree.pods) - len(result.steps or [])
            least = least_cost(self._room, self._root, left_out) if result.steps else self._nothing
            self._bound = max(self._bound, least)
        return min(filter(None, (known, result.steps)), key=self._cost_of, default=None)

    def _plan_least_cost(self, known: Steps) -> Steps:
        """The same for the number of domains."""
        result = GangProgram(self._room, self._root).least_cost()
        if result.steps and result.proven:
            self._bound = max(self._bound, self._cost_of(result.steps))
        return min(known, result.steps or known, key=self._cost_of)

    def _variables(self, root: Branch) -> int:
        return sum(int(np.count_nonzero(self._room.of(part))) for part in root.all_parts)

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
        rows = self._tree.rows_by_group(places_of(plan))
        mask = np.zeros_like(self._considered)
        mask[rows[self._tree.root]] = True
        for group in self._tree.outermost:
            wide = [level for level in group.topology if has_shared_domains(level)]
            for level in wide[-1:]:
                mask |= np.isin(level.ids, level.ids[rows[group]])
        return mask & self._considered

    def _try(self, plan: Steps | None, reorder: bool = True) -> bool:
        """Carry out a plan, and keep the result if it is the best so far. Returns whether it is."""
        before = self._cost
        if not plan or before <= (cost := self._cost_of(plan)):
            return False
        orders = (in_rank_order(plan, root, self._tree) for root in (self._merged, self._root) if reorder)
        for steps in chain((order for order in orders if self._cost_of(order) <= cost), [plan]):
            if steps in self._tried:
                continue
            self._tried.append(steps)
            self._undo()
            attempt = PlanRunner(self._tree, self._analysis, self._considered, steps, self._candidates).run()
            places = attempt.places(self._state.nodes)
            if places and self._tree.allows([pod for pod, _ in places]) and self._tree.cost(places) < self._cost:
                self._best, self._cost, attempt.in_state = attempt, self._tree.cost(places), True
            if self._cost <= cost:
                break
        return self._cost < before

    def _undo(self) -> None:
        """Take the holds of the last attempt out of the state."""
        self._fork.undo()
        self._best.in_state = False

    def _cost_of(self, steps: Steps) -> Cost:
        return self._tree.cost(places_of(steps))
