"""Decide for all the pods of a demand, each seeing the holds of those before it."""

from __future__ import annotations

from dataclasses import dataclass, field

from moorage_server.cluster.records import GangOutcome, Outcome, Phase
from moorage_server.model.pods import Pod
from moorage_server.placement.decision import Decision
from moorage_server.placement.eviction import placed_on
from moorage_server.placement.intake import Demand
from moorage_server.placement.placer import place
from moorage_server.placement.rules.rule import Context


@dataclass(slots=True)
class Decided:
    decisions: list[Decision]
    """One for each pod, in the demand's order."""
    gangs: list[GangOutcome] = field(default_factory=list)


def place_all(demand: Demand, context: Context, candidates: int = 0) -> Decided:
    """Leaves the holds of the placed pods in the state."""
    if demand.gang or any(pod.group for pod in demand.pods):
        raise NotImplementedError("gangs")
    considered = None if demand.nodes is None else context.state.nodes.named(demand.nodes)
    decisions = []
    for pod in demand.pods:
        context.budget.next_search()
        decisions.append(_already_placed(pod, context) or place(pod, context, considered, candidates))
    return Decided(decisions)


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
