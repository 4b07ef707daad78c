"""Which pods count as being on a drained node, and which of those need a new node.

A hold is Moorage's record that a node and devices are reserved for a pod. A nominated pod is a pending one whose
status.nominatedNodeName names the node.
"""

from __future__ import annotations

from collections.abc import Iterable

from moorage_server.planning.daemon_pods import is_daemon_pod
from moorage_server.planning.drain.annotations import AUTOSCALER
from moorage_server.plugins.nominated_pods.index import NominationIndex
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import NodeState, PodInfo
from moorage_server.state.records import Phase


def pods_by_node(nodes: Iterable[NodeState], state: ClusterState) -> dict[str, list[PodInfo]]:
    """The pods that are bound to each node or have a hold on it, and those that are nominated to it.

    The Cluster Autoscaler counts a nominated pod in the same way, since it may be bound at any moment.
    """
    by_node = {node.name: [pod_info for _, pod_info in sorted(node.pods.items())] for node in nodes}
    for pod in state.index(NominationIndex).waiting():
        if pod.nominated_node in by_node:
            by_node[pod.nominated_node].append(PodInfo(pod, pod.nominated_node, pod.requests))
    return by_node


def needs_new_node(pod_info: PodInfo, state: ClusterState) -> bool:
    """False for DaemonSet and static pods, most terminating pods, and holds that have stopped fitting their node."""
    meta = pod_info.pod.meta
    if pod_info.hold is not None and pod_info.hold.displaced:
        return False
    controller = owner.kind if (owner := meta.controller) else ""
    if meta.deleting:
        # A StatefulSet creates the replacement only once the old pod is gone. A hold may have been made for it already.
        return controller == "StatefulSet" and all(hold.phase is Phase.BOUND for hold in state.holds.named(meta.key))
    return not (is_daemon_pod(pod_info.pod) or meta.annotations.get(AUTOSCALER + "daemonset-pod") == "true")
