"""Whether a node is in service, for counts of free capacity. Placement looks only at taints, as kube-scheduler does."""

from __future__ import annotations

from moorage_server.model.nodes import Node

_DEAD_NODE_TAINTS = frozenset(
    {
        "node.kubernetes.io/not-ready",
        "node.kubernetes.io/unreachable",
        "node.kubernetes.io/out-of-service",
        "node.cloudprovider.kubernetes.io/shutdown",
    }
)


def is_dead(node: Node) -> bool:
    """Whether the Ready condition is False or Unknown, or a taint says that the node is down."""
    return node.ready is False or any(taint.key in _DEAD_NODE_TAINTS for taint in node.taints)


def takes_new_pods(node: Node) -> bool:
    """Whether the node is neither dead nor cordoned. Other taints do not count, since GPU nodes often all have one."""
    return not (node.unschedulable or is_dead(node))
