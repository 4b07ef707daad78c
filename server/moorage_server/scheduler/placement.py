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
from moorage_server.scheduler.demand_gangs import gangs_of, read_demand_gangs, restricts_placement, with_pending_members
from moorage_server.scheduler.eviction import placed_on
from moorage_server.scheduler.placeholders import mark_placeholders, placeholders_for, take_over
from moorage_server.scheduler.reuse import keep_or_place, keep_or_place_gang
from moorage_server.state.records import GangOutcome, Hold, Outcome, Phase

__all__ = ["Decisions", "gangs_of", "place_all", "with_pending_members"]


@dataclass(slots=True)
class Decisions:
    """The answers to one request."""

    decisions: list[Decision]
    """One for each pod in the demand's order, then for each member that was added, then for each new placeholder."""
    gangs: list[GangOutcome] = field(default_factory=list)
    taken_over: list[Hold] = field(default_factory=list)
    """The placeholders that were removed because their pods have come."""


def place_all(demand: Demand, context: Context, candidates: int = 0) -> Decisions:
    """Decide for every pod, and leave a hold in the state for each one that was placed."""
    demand = with_pending_members(demand, context)
    considered = None if demand.nodes is None else context.state.nodes.named(demand.nodes)
    decided = Decisions([])
    together: dict[str, Decision] = {}
    if pairs := placeholders_for(demand.pods, context.state, considered):
        # Taking over changes the state outside any step, so after a conflict the whole request is decided again.
        context.steps = None
        decided.taken_over = [hold for _, hold in pairs]
        # A gang that the request declares is placed as a whole, in the room that the placeholders leave.
        together = take_over(pairs, context, considered, candidates, only_remove=demand.gang is not None)
    gangs = read_demand_gangs(demand, context)
    roots = [gang for gang in gangs.roots if demand.gang or restricts_placement(gang)]
    gang_of = {pod.meta.key: gang for gang in roots for pod in gang.all_pods}

    def place_together(gang: Group) -> None:
        placed = keep_or_place_gang(gang, context, considered, candidates)
        decided.gangs += placed.outcomes
        together.update(placed.decisions)

    for gang in roots:
        if not gang.all_pods:
            place_together(gang)
    for pod in demand.pods:
        key = pod.meta.key
        # All of a gang's members are placed when the first of them comes up.
        if key in gang_of and key not in together:
            place_together(gang_of[key])
        context.budget.next_search()
        decision = failed(pod, gangs.refused[key]) if key in gangs.refused else together.get(key)
        decided.decisions.append(
            decision or _already_placed(pod, context) or keep_or_place(pod, context, considered, candidates)
        )
    if roots:
        decided.decisions += mark_placeholders(
            (together[key] for key in gangs.placeholders if key in together), context.state
        )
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


def _already_placed(pod: Pod, context: Context) -> Decision | None:
    key, uid = pod.meta.key, pod.meta.uid
    if not (node := placed_on(context.state, key, uid)):
        return None
    hold = context.state.holds.of_pod(key, uid)
    message = f"the pod is bound to {node}"
    if hold is not None and hold.phase is not Phase.BOUND:
        message = f"the pod is held on {node} by reservation {hold.reservation}"
        if hold.displaced:
            message += f", which is displaced: {hold.displaced}"
    return Decision(key, uid, Outcome.ALREADY_PLACED, node, message=message)
