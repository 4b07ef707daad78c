"""Records a scale-up plan's placements in an annotation on its new nodes, and reads them back for the next plan.

An autoscaler asks again while the new nodes are starting and the pods are still pending. The next plan might not find
so tight a packing a second time, and would then ask for more nodes. So it tries the recorded placements first.

The annotation is a comma-separated list of `ORDER:NAMESPACE/NAME` for the node's own pods, and of
`ORDER:NAMESPACE/NAME@NODE` for pods that go on an existing node. ORDER is the pod's position in the whole plan.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from moorage_server.model.nodes import Node
from moorage_server.scheduler.decision import Decision
from moorage_server.state.cluster_state import ClusterState

PODS_ANNOTATION = "moorage/planned-pods"
_MAX_ENTRIES_PER_NODE = 256
"""Keeps the annotation well within Kubernetes' size limit."""
_ENTRY = re.compile(r"(?:^|,)([0-9]{1,9}):([^,@]+)(?:@([^,]+))?")
"""One entry, as its order, pod key and optional node: `3:default/web` or `4:default/db@node-1`."""


def placement_annotations(placed: Sequence[Decision], new_nodes: Sequence[str]) -> dict[str, str]:
    """The annotation's value for each new node. The pods that go on existing nodes are divided among them."""
    if not new_nodes:
        return {}
    own: dict[str, list[str]] = {name: [] for name in new_nodes}
    elsewhere: dict[str, list[str]] = {name: [] for name in new_nodes}
    for order, decision in enumerate(placed):
        if decision.node in own:
            own[decision.node].append(f"{order}:{decision.key}")
        else:
            elsewhere[new_nodes[order % len(new_nodes)]].append(f"{order}:{decision.key}@{decision.node}")
    return {name: ",".join((own[name] + elsewhere[name])[:_MAX_ENTRIES_PER_NODE]) for name in new_nodes}


def earlier_placements(
    state: ClusterState, pod_keys: Collection[str], considered: Collection[str] | None
) -> dict[str, str]:
    """The node that an earlier plan chose for each of these pods, in that plan's order.

    Nodes outside `considered` are left out, unless that is None.
    """
    entries = []
    for name, node in state.objects(Node).items():
        if annotation := node.meta.annotations.get(PODS_ANNOTATION):
            entries += [(int(order), key, other_node or name) for order, key, other_node in _ENTRY.findall(annotation)]
    return {
        key: node_name
        for _, key, node_name in sorted(entries)
        if key in pod_keys and (considered is None or node_name in considered)
    }
