"""Finds the victims that a nominated pod is still waiting for, like kube-scheduler's PodEligibleToPreemptOthers.

A pod is nominated to a node once it has preempted there. While its victims terminate it still does not fit, and
without this rule it would get new victims on another node.
"""

from __future__ import annotations

from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CauseCode, Unschedulable
from moorage_server.plugins.dra.extended_resources import backing_classes
from moorage_server.preemption.disruption_cost import Candidate
from moorage_server.preemption.pod_victims import UNRESOLVABLE_CAUSES
from moorage_server.preemption.victim_search import Preemptor
from moorage_server.scheduler.cycle import CycleState, nominated_node
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeState


def awaited_victims(pod: Pod, considered: Mask, preemptor: Preemptor) -> list[Candidate]:
    """The terminating pods of lower priority on the pod's nominated node, if it must wait for them. Else empty."""
    node = nominated_node(pod, preemptor.context.state)
    if node is None or not considered[node.row]:
        return []
    terminating = [each for each in preemptor.candidates.on([node]) if each.pod_info.pod.meta.deleting]
    if not any(_was_preempted(each.pod_info.pod) for each in terminating) or _is_ruled_out(pod, node, preemptor):
        return []
    return terminating


def _was_preempted(pod: Pod) -> bool:
    """Whether a scheduler's preemption is the reason why the pod is terminating."""
    status = pod.document().get("status")
    conditions = status.get("conditions") if isinstance(status, dict) else None
    return isinstance(conditions, list) and any(
        (each.get("type"), each.get("status"), each.get("reason"))
        == ("DisruptionTarget", "True", "PreemptionByScheduler")
        for each in conditions
        if isinstance(each, dict)
    )


def _is_ruled_out(pod: Pod, node: NodeState, preemptor: Preemptor) -> bool:
    """Whether no eviction can help on the node. As in kube-scheduler, the first plugin that fails there decides."""
    try:
        cycle = CycleState(pod, preemptor.context)
    except Unschedulable:
        # A claim has too many consumers, and the victims may be among them.
        return False
    for plugin in cycle.plugins:
        if not (codes := {cause.code for cause, passes in plugin.checks() if not passes[node.row]}):
            continue
        if CauseCode.INSUFFICIENT_RESOURCE in codes:
            allocatable, by_dra = node.existing.allocatable, backing_classes(pod, preemptor.context.state)
            return any(
                amount > allocatable.get(resource, 0) and (resource not in by_dra or allocatable.get(resource))
                for resource, amount in pod.requests
            )
        return CauseCode.POD_AFFINITY in codes or not codes.isdisjoint(UNRESOLVABLE_CAUSES)
    return False
