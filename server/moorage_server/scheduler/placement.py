"""Places all the pods of one request in order, so that each sees the room that those before it have taken.

The members of a gang or PodGroup are placed together, by the gang package.

A demand is the request's pods and options, and a gang is a set of pods that are placed together or not at all. A hold
is the record that keeps a placed pod's room.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from moorage_server.model.pods import Pod
from moorage_server.plugins.base import Context
from moorage_server.scheduler.cycle import place
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.eviction import placed_on
from moorage_server.scheduler.gang.placement import place_gang
from moorage_server.scheduler.gang.spec import GangSpec, groups_among, spec_for_demand, spec_for_group
from moorage_server.state.records import GangOutcome, Outcome, Phase


@dataclass(slots=True)
class Decisions:
    """The answers to one request."""

    decisions: list[Decision]
    """One for each pod, in the demand's order."""
    gangs: list[GangOutcome] = field(default_factory=list)


def place_all(demand: Demand, context: Context, candidates: int = 0) -> Decisions:
    """Decide for every pod, and leave a hold in the state for each one that was placed."""
    considered = None if demand.nodes is None else context.state.nodes.named(demand.nodes)
    decided = Decisions([])
    groups = [] if demand.gang else groups_among(demand.pods, context)
    group_by_first_member = {members[0].meta.key: (group, members) for group, members in groups}
    gang_decisions: dict[str, Decision] = {}

    def place_together(spec: GangSpec) -> None:
        placed = place_gang(spec, context, considered, candidates)
        gang_decisions.update(placed.decisions)
        decided.gangs += placed.outcomes

    if demand.gang:
        place_together(spec_for_demand(demand.gang, demand.pods, context))
    for pod in demand.pods:
        # All of a PodGroup's members are placed when the first of them comes up.
        if found := group_by_first_member.get(pod.meta.key):
            group, members = found
            place_together(spec_for_group(group, members, context))
        context.budget.next_search()
        decision = gang_decisions.get(pod.meta.key) or _already_placed(pod, context)
        decided.decisions.append(decision or place(pod, context, considered, candidates))
    return decided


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
