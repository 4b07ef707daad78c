"""Counts a nominated pod as being on its node in a scale-up plan, as the Cluster Autoscaler does.

A pod with status.nominatedNodeName only waits for its preemption victims to terminate, so it needs no new node.
The field can be out of date, so a nomination counts only if the pod will fit on that node.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from moorage_server.model.pods import Pod
from moorage_server.model.taints import UNSCHEDULABLE, untolerated
from moorage_server.planning.scale_up.nodes.daemon_sets import should_run_on
from moorage_server.planning.scale_up.nodes.simulation import put_all, start_pod, with_node
from moorage_server.plugins.base import Context
from moorage_server.plugins.nominated_pods.index import NominationIndex
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.eviction import evict_all, is_placed
from moorage_server.state.records import Outcome


def count_nominated(pods: Sequence[Pod], context: Context) -> dict[str, Decision]:
    """The decisions of those of these pods whose nominations count, by pod key. The caller undoes the state changes."""
    state, index = context.state, context.state.index(NominationIndex)
    asked = {key for key in index.keys_among(pods) if not is_placed(state, key, index.pods[key].meta.uid)}
    nodes = {index.pods[key].nominated_node for key in asked}
    waiting = [pod for pod in index.waiting() if pod.nominated_node in nodes]
    # Otherwise two pods that are nominated to the same room would keep each other out of it.
    context = replace(context, ignored_nominations=frozenset(index.pods))
    counted: dict[str, list[Pod]] = defaultdict(list)
    for pod in sorted(waiting, key=lambda pod: (-(pod.priority or 0), pod.meta.created)):
        if _will_fit(pod, counted[pod.nominated_node], context):
            counted[pod.nominated_node].append(pod)
    decisions = {}
    for node, on_node in counted.items():
        for pod in on_node:
            if (key := pod.meta.key) in asked:
                # Binding it keeps its room from pods of higher priority too, which would leave it without a node.
                _bind(pod, context)
                message = f"the pod is nominated to {node}"
                decisions[key] = Decision(key, pod.meta.uid, Outcome.ALREADY_PLACED, node, message=message)
    return decisions


def _will_fit(pod: Pod, earlier: Sequence[Pod], context: Context) -> bool:
    """Whether the pod fits beside the `earlier` nominated pods, without terminating pods and those it can preempt."""
    state = context.state
    node_state = state.nodes.by_name[pod.nominated_node]
    cordoned = node_state.existing.unschedulable and untolerated([UNSCHEDULABLE], pod.node_constraints.tolerations)
    if cordoned or not should_run_on(pod, node_state.existing):
        return False
    leaving = [
        (other.meta.key, other.meta.uid)
        for other in (pod_info.pod for pod_info in node_state.pods.values())
        if other.meta.deleting or (pod.preempts and (other.priority or 0) < (pod.priority or 0))
    ]
    with state.fork():
        evict_all(state, leaving)
        for other in earlier:
            _bind(other, context)
        return bool(start_pod(with_node(pod, pod.nominated_node), context))


def _bind(pod: Pod, context: Context) -> None:
    """Put the pod on its nominated node, even if its victims are still there."""
    bound = with_node(pod, pod.nominated_node)
    if not start_pod(bound, context):
        put_all([bound], context.state)
