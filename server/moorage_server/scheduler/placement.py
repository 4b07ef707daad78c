"""Places all the pods of one request in order, so that each sees the room that those before it have taken.

The members of a gang are placed together, by the gang package.

A demand is the request's pods and options, and a gang is a set of pods that are placed together or not at all. A hold
is the record that keeps a placed pod's room. A placeholder is a hold for a member that does not exist yet.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from moorage_server.model.pods import Pod
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.scheduler.cycle import failed
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.demand_gangs import (
    gangs_of,
    may_have_gangs,
    read_demand_gangs,
    restricts_placement,
    with_pending_members,
)
from moorage_server.scheduler.eviction import placed_on
from moorage_server.scheduler.placeholders import mark_placeholders, placeholders_for, remove_displaced, take_over
from moorage_server.scheduler.reuse import keep_or_place, keep_or_place_gang
from moorage_server.state.columns import Mask
from moorage_server.state.records import GangOutcome, Hold, Outcome, Phase

__all__ = ["Decisions", "already_placed", "gangs_of", "place_all", "with_pending_members"]


@dataclass(slots=True)
class Decisions:
    """The answers to one request."""

    decisions: list[Decision]
    """One for each pod in the demand's order, then for each member that was added, then for each new placeholder."""
    gangs: list[GangOutcome] = field(default_factory=list)
    removed_placeholders: list[Hold] = field(default_factory=list)
    """Those whose pods have come, and those that no longer fit and were made again."""


def place_all(demand: Demand, context: Context, candidates: int = 0) -> Decisions:
    """Decide for every pod, and leave a hold in the state for each one that was placed."""
    demand = with_pending_members(demand, context)
    considered = demand.considered(context.state.nodes)
    if may_have_gangs(demand):
        return _place_with_gangs(demand, context, considered, candidates)
    return Decisions([_place_alone(pod, context, considered, candidates) for pod in demand.pods])


def _place_alone(pod: Pod, context: Context, considered: Mask | None, candidates: int) -> Decision:
    context.budget.next_search()
    return already_placed(pod, context) or keep_or_place(pod, context, considered, candidates)


def _place_with_gangs(demand: Demand, context: Context, considered: Mask | None, candidates: int) -> Decisions:
    pairs = placeholders_for(demand.pods, context.state, considered)
    # A gang that the request declares is placed as a whole, in the room that the placeholders leave.
    settled = take_over(pairs, context, considered, candidates, only_remove=demand.gang is not None)
    gangs = read_demand_gangs(demand, context)
    removed = [*(hold for _, hold in pairs), *remove_displaced(gangs.placeholders.values(), context.state)]
    if removed:
        # This changed the state outside any step, so after a conflict the whole request is decided again.
        context.steps = None
    decided = Decisions([], removed_placeholders=removed)
    roots = [gang for gang in gangs.roots if demand.gang or restricts_placement(gang)]
    gang_of = {pod.meta.key: gang for gang in roots for pod in gang.all_pods}

    def place_together(gang: Group) -> None:
        placed = keep_or_place_gang(gang, context, considered, candidates)
        decided.gangs += placed.outcomes
        settled.update(placed.decisions)

    for gang in roots:
        if not gang.all_pods:
            place_together(gang)
    for pod in demand.pods:
        key = pod.meta.key
        # All of a gang's members are placed when the first of them comes up.
        if key in gang_of and key not in settled and key not in gangs.refused:
            place_together(gang_of[key])
        decision = failed(pod, gangs.refused[key]) if key in gangs.refused else settled.get(key)
        decided.decisions.append(decision or _place_alone(pod, context, considered, candidates))
    decided.decisions += mark_placeholders(filter(None, map(settled.get, gangs.placeholders)), context.state)
    _name_gangs(decided.decisions, roots)
    return decided


def _name_gangs(decisions: list[Decision], gangs: list[Group]) -> None:
    names = {
        key: gang.name
        for gang in gangs
        for group in gang.walk()
        for key in (*group.placed, *(pod.meta.key for pod in group.pods))
    }
    for decision in decisions:
        decision.gang = names.get(decision.key, "")


def already_placed(pod: Pod, context: Context) -> Decision | None:
    key, uid = pod.meta.key, pod.meta.uid
    if not (node := placed_on(context.state, key, uid)):
        return None
    hold = context.state.holds.of_pod(key, uid)
    message, reservation = f"the pod is bound to {node}", ""
    if hold is not None and hold.phase is not Phase.BOUND:
        message, reservation = f"the pod is held on {node} by reservation {hold.reservation}", hold.reservation
        if hold.displaced:
            message += f", which is displaced: {hold.displaced}"
    return Decision(key, uid, Outcome.ALREADY_PLACED, node, message=message, reservation=reservation)
