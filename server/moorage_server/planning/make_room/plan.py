"""The MakeRoom call: which pods should move, and where to, so that a demand fits or some nodes are empty.

The verdict is BLOCKED only if it is proven that no plan exists, and the lower bound holds for every plan. Both speak
of plans in which each pod moves at most once, is replaced before the next goes unless its gang is evicted whole, and
asks for what it has now, and in which no pod moves to free quota. Holds, DaemonSet pods and terminating pods stay.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from moorage_server.model.placement_policy import Policy
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.model.search_budget import OutOfTime
from moorage_server.model.verdict import Verdict
from moorage_server.planning.drain.destinations import taint_unready
from moorage_server.planning.drain.eviction_rules import Blocker, BlockerCode
from moorage_server.planning.drain.moves import Move
from moorage_server.planning.make_room.goal import Goal, PodsGoal, WholeNodes, WholeNodesGoal
from moorage_server.planning.make_room.movers import GPU_PART_COST, GPU_PARTS, Movers
from moorage_server.planning.make_room.search import RoomSearch
from moorage_server.planning.make_room.totals import lacking_in_total
from moorage_server.plugins.base import Context
from moorage_server.preemption.gang_needs import take_held_places
from moorage_server.preemption.running_gangs import BrokenGang
from moorage_server.reservations.planned_pods import refuse_second_plan
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.placement import Decisions, with_pending_members
from moorage_server.state.records import Outcome

_MAX_BLOCKERS = 10


@dataclass(slots=True)
class RoomPlan:
    verdict: Verdict
    decided: Decisions
    """Where the demand's pods go after the moves or, if there is no plan, why they do not fit now."""
    message: str = ""
    """Why there is no plan."""
    moves: list[Move] = field(default_factory=list)
    empty_nodes: list[str] = field(default_factory=list)
    gpus: float = 0
    """Those of the pods that move, and of the other pods of the gangs that this breaks. `pods` counts the same pods."""
    pods: int = 0
    gpus_lower_bound: float = 0
    proven_least: bool = False
    blockers: list[Blocker] = field(default_factory=list)
    broken_gangs: list[BrokenGang] = field(default_factory=list)
    no_budgets: bool = False


def make_room(
    demand: Demand, whole_nodes: WholeNodes | None, waived: Collection[BlockerCode], context: Context, now: int
) -> RoomPlan:
    """Call it in a fork, since it changes the state. With `whole_nodes`, the demand only limits the nodes.

    Blockers with a `waived` code are ignored. `now` is the transaction's time, since some protections expire.
    """
    context = replace(context, steps=None, preferred_nodes=None)
    taint_unready(context.state)
    demand = with_pending_members(demand, context)
    refuse_second_plan(demand.pods, context.state)
    taken = take_held_places(demand, context)
    goal = WholeNodesGoal(whole_nodes, demand, context) if whole_nodes else PodsGoal(demand, context)
    plan = _plan(goal, waived, now)
    plan.decided.decisions = [taken.get(decision.key, decision) for decision in plan.decided.decisions]
    moved = {move.decision.key for move in plan.moves}
    for decision in plan.decided.decisions:
        if decision.outcome is Outcome.ALREADY_PLACED and decision.key in moved:
            decision.message = f"the plan moves the pod to {decision.node}"
    return plan


def _plan(goal: Goal, waived: Collection[BlockerCode], now: int) -> RoomPlan:
    at_first = goal.check()
    plan = RoomPlan(at_first.verdict, at_first.decided)
    if plan.verdict is Verdict.POSSIBLE:
        return replace(plan, empty_nodes=at_first.empty_nodes, proven_least=True)
    if plan.verdict is Verdict.UNDECIDED or any(each.outcome is Outcome.ERROR for each in plan.decided.decisions):
        return replace(plan, verdict=Verdict.UNDECIDED, message="it is not known whether the pods fit without moves")
    if isinstance(goal, WholeNodesGoal) and (too_few := goal.too_few_nodes()):
        return replace(plan, message=too_few)
    if over_quota := _over_quota(plan.decided):
        return replace(plan, message=f"no pod is moved to free quota: {over_quota}")
    try:
        return _search(goal, plan, waived, now)
    except Unschedulable as error:
        return replace(plan, message=f"no move can help: {error}")
    except CannotEvaluate as error:
        return replace(plan, verdict=Verdict.UNDECIDED, message=str(error))
    except OutOfTime:
        return replace(plan, verdict=Verdict.UNDECIDED, message="the search ran out of time")


def _search(goal: Goal, refusal: RoomPlan, waived: Collection[BlockerCode], now: int) -> RoomPlan:
    state = goal.context.state
    # The moved pods are the cluster's own, so the request's options and objects do not apply to them.
    context = Context(state, goal.context.budget, Policy.PACK, describes_refusals=False)
    movers = Movers(waived, context, now)
    counts, refusal.no_budgets = goal.counts(movers, context), not movers.budgets
    if lacking := lacking_in_total(counts, state):
        return replace(refusal, message=lacking)
    search = RoomSearch(goal, counts, movers, context)
    first_bound = search.bound
    search.run()
    # The search raises its bound for each pod that has nowhere to go, which is no proof if that is not known.
    bound = first_bound if counts.kinds.has_unknown else search.bound
    if best := search.best:
        return RoomPlan(
            Verdict.POSSIBLE,
            best.status.decided,
            moves=best.moves,
            empty_nodes=best.status.empty_nodes,
            gpus=_gpus(best.cost),
            pods=best.cost % GPU_PART_COST,
            gpus_lower_bound=_gpus(bound),
            proven_least=bound >= best.cost,
            broken_gangs=movers.gangs.broken_by(move.origin for move in best.moves),
            no_budgets=refusal.no_budgets,
        )
    refusal.blockers = search.blockers()[:_MAX_BLOCKERS]
    if bound < math.inf:
        message = "the search found no plan, and no proof that there is none"
        return replace(refusal, verdict=Verdict.UNDECIDED, message=message, gpus_lower_bound=_gpus(bound))
    if first_bound == math.inf:
        return replace(refusal, message="there would be too little room even if every movable pod were gone")
    within = "" if refusal.no_budgets else " within their budgets"
    return replace(refusal, message=f"the pods that are in the way cannot all be given other places{within}")


def _over_quota(decided: Decisions) -> str:
    """The refusal of a demand whose pods all lack quota, whatever the node. Empty for any other."""
    refused = [decision for decision in decided.decisions if not decision.node]
    if all(each.lacks_only_quota for each in refused):
        return next((each.message for each in refused), "")
    return ""


def _gpus(cost: float) -> float:
    return round(cost // GPU_PART_COST / GPU_PARTS, 4)
