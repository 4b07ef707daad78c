"""Counts a nominated pod as being on its node in a scale-up plan, as the Cluster Autoscaler does.

A pod with status.nominatedNodeName only waits for its preemption victims to terminate, so it needs no new node.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from moorage_server.model.pods import Pod
from moorage_server.model.taints import UNSCHEDULABLE, untolerated
from moorage_server.planning.scale_up.daemon_sets import should_run_on
from moorage_server.planning.scale_up.simulation import put_all, start_pod, with_node
from moorage_server.plugins.base import Context
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.eviction import is_placed
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import Outcome


def count_nominated(pods: Sequence[Pod], gang_members: Collection[str], context: Context) -> dict[str, Decision]:
    """The decisions of the nominated pods among these, by pod key. The caller undoes the changes to the state."""
    state, decisions = context.state, {}
    nominated = {pod.meta.key: observed for pod in pods if (observed := _nominated(pod, state))}
    highest = max((pod.priority or 0 for pod in pods if pod.meta.key not in nominated), default=0) if nominated else 0
    for key, pod in nominated.items():
        node = pod.nominated_node
        # A pod of higher priority may take the room, so then the scheduling cycle keeps it from the other pods only.
        if (pod.priority or 0) >= highest or key in gang_members:
            bound = with_node(pod, node)
            if not start_pod(bound, context):
                put_all([bound], state)
        message = f"the pod is nominated to {node}"
        decisions[key] = Decision(key, pod.meta.uid, Outcome.ALREADY_PLACED, node, message=message)
    return decisions


def _nominated(pod: Pod, state: ClusterState) -> Pod | None:
    """The cluster's own version of the pod, if it is nominated to a node that can still take it."""
    observed = state.observed_pod(pod.meta.key, pod.meta.uid)
    if observed is None or not observed.nominated_node or is_placed(state, pod.meta.key, pod.meta.uid):
        return None
    node_state = state.nodes.find(observed.nominated_node)
    if node_state is None or not should_run_on(observed, node_state.existing):
        return None
    cordoned = node_state.existing.unschedulable and untolerated([UNSCHEDULABLE], observed.node_constraints.tolerations)
    return None if cordoned else observed
