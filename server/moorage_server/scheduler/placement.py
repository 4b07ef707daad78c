"""Decide for all the pods of a demand, each seeing the holds of those before it."""

from __future__ import annotations

from dataclasses import dataclass, field

from moorage_server.model.pods import Pod
from moorage_server.plugins.base import Context
from moorage_server.scheduler.cycle import place
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.eviction import placed_on
from moorage_server.scheduler.gang.placement import place_gang
from moorage_server.scheduler.gang.spec import GangSpec, groups_among, of_demand, of_group
from moorage_server.state.records import GangOutcome, Outcome, Phase


@dataclass(slots=True)
class Decided:
    decisions: list[Decision]
    """One for each pod, in the demand's order."""
    gangs: list[GangOutcome] = field(default_factory=list)


def place_all(demand: Demand, context: Context, candidates: int = 0) -> Decided:
    """Leaves the holds of the placed pods in the state."""
    considered = None if demand.nodes is None else context.state.nodes.named(demand.nodes)
    decided = Decided([])
    groups = {} if demand.gang else {each[1][0].meta.key: each for each in groups_among(demand.pods, context)}
    in_gangs: dict[str, Decision] = {}

    def place_together(terms: GangSpec) -> None:
        placed = place_gang(terms, context, considered, candidates)
        in_gangs.update(placed.decisions)
        decided.gangs += placed.outcomes

    if demand.gang:
        place_together(of_demand(demand.gang, demand.pods, context))
    for pod in demand.pods:
        # A PodGroup takes its turn where its first member stands.
        if group := groups.get(pod.meta.key):
            place_together(of_group(*group, context))
        context.budget.next_search()
        decision = in_gangs.get(pod.meta.key) or _already_placed(pod, context)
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
        message += f", which is displaced: {hold.displaced}" * bool(hold.displaced)
    return Decision(key, uid, Outcome.ALREADY_PLACED, node, message=message)
