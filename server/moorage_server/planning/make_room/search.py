"""Looks for the cheapest plan, domain by domain, and raises each domain's lower bound as it goes.

It starts with the quick stages of the integer program on a few nodes, and goes on to the slow ones and to more nodes
while some domain's bound is below the best plan. A domain is a part of the topology, such as a rack.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass

from moorage_server.model.reasons import CannotEvaluate
from moorage_server.model.search_budget import OutOfTime
from moorage_server.planning.drain.eviction_rules import Blocker
from moorage_server.planning.make_room.bounds import Bounds
from moorage_server.planning.make_room.goal import Counts, Goal
from moorage_server.planning.make_room.kinds import Kind
from moorage_server.planning.make_room.movers import Movers
from moorage_server.planning.make_room.neighbourhood import Neighbourhoods
from moorage_server.planning.make_room.program import RoomProgram, Stage
from moorage_server.planning.make_room.proposal import Conflict, Restrictions
from moorage_server.planning.make_room.trial import CheckedPlan, Trial
from moorage_server.plugins.base import Context

_SIZES = (1, 4, 16)
"""How large each neighbourhood is, as a multiple of the first."""
_MAX_PROPOSALS = 12
"""For one domain, size and stage."""
# Effort is counted in the variables of all the programs together.
_MAX_EFFORT = 300_000
_MAX_EFFORT_WITH_PLAN = 6_000
"""Once there is a plan, a cluster that is too large to be searched whole gets only this much more."""
_MAX_VARIABLES = 40_000
_EFFORT_OF_A_PROGRAM = 200


@dataclass(slots=True)
class Domain:
    rows: list[int]
    bound: float
    """No plan that puts the members in this domain costs less."""
    estimate: float
    """What a plan is likely to cost. The domains are searched in this order."""
    nearby_bound: float = 0
    """A bound on the plans within the nodes that were last searched in any order."""


class RoomSearch:
    """The constructor raises OutOfTime. `context` is that of the moved pods."""

    def __init__(self, goal: Goal, counts: Counts, movers: Movers, context: Context) -> None:
        self._goal, self._counts, self._movers, self._context = goal, counts, movers, context
        self._bounds = Bounds(counts, movers, context.state)
        self._near = Neighbourhoods(counts, movers, self._bounds, context.state)
        all_rows = (self._near.rows[domain[self._near.rows]].tolist() for domain in counts.domains)
        self.domains = [Domain(rows, *self._bounds.within(rows)) for rows in all_rows]
        self.domains.sort(key=lambda domain: domain.estimate)
        self._conflicts: list[Conflict] = []
        """Those that are proven, and so hold for every program."""
        self._effort = self._effort_with_plan = 0
        self.best: CheckedPlan | None = None

    @property
    def bound(self) -> float:
        """No plan costs less. Infinite if there is none."""
        return max(min([self._cost, *(domain.bound for domain in self.domains)]), 1)

    @property
    def _cost(self) -> float:
        return self.best.cost if self.best else math.inf

    def run(self) -> None:
        for size in _SIZES:
            is_whole = self._near.covers_cluster(size)
            quick = (Stage.DIRECT,) if is_whole else (Stage.NO_DESTINATIONS, Stage.DIRECT)
            for stages in (quick, (Stage.ANY_ORDER,), (Stage.CHAINS,)):
                for domain, stage in ((domain, stage) for domain in self.domains for stage in stages):
                    if self._effort > _MAX_EFFORT or self._effort_with_plan > _MAX_EFFORT_WITH_PLAN:
                        return
                    # Chains are the slowest stage, and find nothing that could not be done in any order.
                    nearby_bound = domain.nearby_bound if stage is Stage.CHAINS else 0
                    if max(domain.bound, nearby_bound, 1) < self._cost:
                        with suppress(OutOfTime, CannotEvaluate):
                            self._search(domain, size, stage)
            if is_whole:
                return

    def blockers(self) -> list[Blocker]:
        """Why pods may not move off the nodes that members could use. Nodes with the fewest such pods come first."""
        rows = (row for domain in self.domains for row in domain.rows)
        rooms = [
            self._movers.on(row) for row in rows if any(self._is_limited(kind, row) for kind in self._counts.members)
        ]
        rooms.sort(key=lambda room: (len(room.blockers), room.node.name))
        return list({id(each.pod): each for room in rooms for each in room.blockers}.values())

    def _is_limited(self, kind: Kind, row: int) -> bool:
        return kind.reachable.item(row) and not self._bounds.on(kind, row)

    def _search(self, domain: Domain, size: int, stage: Stage) -> None:
        context, restrictions = self._context, Restrictions(self._conflicts.copy())
        near = self._near.around(domain.rows, size, with_chains=stage in (Stage.ANY_ORDER, Stage.CHAINS))
        # Some pods may have turned out to have nowhere to go.
        domain.bound = max(domain.bound, self._bounds.within(domain.rows)[0])
        for _ in range(_MAX_PROPOSALS):
            if domain.bound >= self._cost:
                break
            context.budget.next_search()
            program = RoomProgram(self._counts, self._movers, self._bounds, near, stage, restrictions, context)
            self._spend(program.solver.size + _EFFORT_OF_A_PROGRAM, near.is_whole_cluster)
            if program.solver.size > _MAX_VARIABLES:
                break
            proposal, bound = program.solve(self._cost)
            if stage is Stage.ANY_ORDER and restrictions.proven:
                domain.nearby_bound = bound
                if near.is_whole_cluster:
                    domain.bound = max(domain.bound, bound)
            if proposal is None:
                break
            ruled_out = restrictions.count
            plan = Trial(proposal, self._goal, self._counts, self._movers, context).run(restrictions)
            self._conflicts = [conflict for conflict in restrictions.conflicts if conflict.proven]
            if plan and plan.cost < self._cost:
                self.best = plan
            # Without a new restriction, the program would propose the same again.
            if plan or restrictions.count == ruled_out:
                break

    def _spend(self, effort: int, is_whole_cluster: bool) -> None:
        self._effort += effort
        if self.best and not is_whole_cluster:
            self._effort_with_plan += effort
