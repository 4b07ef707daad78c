"""Marks the refused pods for which Preempt is sure to find no victims, which spares a scheduler that call."""

from __future__ import annotations

from collections.abc import Set

from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, CauseCode, Unschedulable
from moorage_server.plugins.base import Context
from moorage_server.plugins.quota.index import QuotaIndex
from moorage_server.plugins.quota.ledger import Ledger
from moorage_server.preemption.candidates import lowest_priority
from moorage_server.preemption.pod_victims import UNRESOLVABLE_CAUSES
from moorage_server.scheduler.cycle import admitted
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.placement import Decisions
from moorage_server.state.records import Outcome

_UNRESOLVABLE_FOR_POD = frozenset({CauseCode.NO_NODES, CauseCode.SCHEDULING_GATE, CauseCode.MISSING_OBJECT})
_UNRESOLVABLE_FOR_NODE = UNRESOLVABLE_CAUSES | {CauseCode.NOT_CONSIDERED}


def mark_where_preemption_cannot_help(decided: Decisions, demand: Demand, context: Context) -> None:
    refused = [decision for decision in decided.decisions if decision.outcome is Outcome.UNSCHEDULABLE]
    # A pod for which a held plan keeps a place is marked already.
    refused = [decision for decision in refused if not decision.reservation]
    if not refused:
        return
    pods, lowest = {pod.meta.key: pod for pod in demand.pods}, lowest_priority(context.state)
    ledger = context.state.index(QuotaIndex).ledger()
    for decision in refused:
        pod = pods.get(decision.key) or context.state.observed_pod(decision.key, decision.uid)
        if pod is not None and ledger is not None and _may_reclaim(pod, ledger):
            decision.preemption_cannot_help = not pod.preempts or _is_unresolvable(decision, _UNRESOLVABLE_FOR_POD)
        else:
            decision.preemption_cannot_help = _is_unresolvable(decision, _UNRESOLVABLE_FOR_POD | {CauseCode.QUOTA}) or (
                pod is not None and _may_evict_no_pod(pod, lowest, context)
            )


def _may_reclaim(pod: Pod, ledger: Ledger) -> bool:
    """False if the policies of the pod's queue give it no victims, or it has no queue."""
    local = ledger.local_queue_of(pod) if pod.meta.namespace in ledger.local_queues else None
    if local is None or (queue := ledger.queues.get(local.cluster_queue)) is None:
        return False
    policies = queue.spec.preemption
    has_borrowers = any(name != queue.name for name, _ in queue.root.borrowers)
    return policies.within_cluster_queue != "Never" or (policies.evicts and (has_borrowers or bool(ledger.terminating)))


def _is_unresolvable(decision: Decision, for_pod: Set[CauseCode]) -> bool:
    """Whether every node fails in a way that no eviction fixes. A gang may do without the member that was explained."""
    if decision.gang or not decision.funnel:
        return False
    return all(cause.code in (_UNRESOLVABLE_FOR_NODE if nodes else for_pod) for cause, nodes in decision.funnel)


def _may_evict_no_pod(pod: Pod, lowest: float, context: Context) -> bool:
    try:
        pod = admitted(pod, context)
    except (Unschedulable, CannotEvaluate):
        return False
    return not pod.preempts or (pod.priority or 0) <= lowest
