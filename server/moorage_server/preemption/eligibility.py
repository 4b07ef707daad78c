"""Marks the refused pods for which Preempt is sure to find no victims, which spares a scheduler that call."""

from __future__ import annotations

from moorage_server.model.pods import Pod
from moorage_server.model.policies import PriorityClass
from moorage_server.model.reasons import CannotEvaluate, CauseCode, Unschedulable
from moorage_server.plugins.base import Context
from moorage_server.preemption.pod_victims import UNRESOLVABLE_CAUSES
from moorage_server.scheduler.cycle import admitted
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.placement import Decisions
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.priorities import PriorityIndex
from moorage_server.state.records import Outcome

_UNRESOLVABLE_FOR_POD = frozenset(
    {CauseCode.NO_NODES, CauseCode.SCHEDULING_GATE, CauseCode.MISSING_OBJECT, CauseCode.QUOTA}
)
_UNRESOLVABLE_FOR_NODE = UNRESOLVABLE_CAUSES | {CauseCode.NOT_CONSIDERED}


def mark_where_preemption_cannot_help(decided: Decisions, demand: Demand, context: Context) -> None:
    refused = [decision for decision in decided.decisions if decision.outcome is Outcome.UNSCHEDULABLE]
    # A pod for which a held plan keeps a place is marked already.
    refused = [decision for decision in refused if not decision.reservation]
    if not refused:
        return
    pods, lowest = {pod.meta.key: pod for pod in demand.pods}, _lowest_priority(context.state)
    for decision in refused:
        pod = pods.get(decision.key) or context.state.observed_pod(decision.key, decision.uid)
        decision.preemption_cannot_help = _is_unresolvable(decision) or (
            pod is not None and _may_evict_no_pod(pod, lowest, context)
        )


def _lowest_priority(state: ClusterState) -> float:
    """No placed pod has a lower priority than this. One without spec.priority may have that of any class."""
    priorities = state.index(PriorityIndex).in_use()
    if None in priorities:
        priorities += [0, *(each.value for each in state.objects(PriorityClass).values())]
    return min((priority for priority in priorities if priority is not None), default=float("inf"))


def _is_unresolvable(decision: Decision) -> bool:
    """Whether every node fails in a way that no eviction fixes. A gang may do without the member that was explained."""
    if decision.gang or not decision.funnel:
        return False
    return all(
        cause.code in (_UNRESOLVABLE_FOR_NODE if nodes else _UNRESOLVABLE_FOR_POD) for cause, nodes in decision.funnel
    )


def _may_evict_no_pod(pod: Pod, lowest: float, context: Context) -> bool:
    try:
        pod = admitted(pod, context)
    except (Unschedulable, CannotEvaluate):
        return False
    return not pod.preempts or (pod.priority or 0) <= lowest
