"""Says which nodes will be able to use a shared volume that has not been provisioned yet.

A WaitForFirstConsumer claim is provisioned for the node of the first pod that uses it. If the claim is ReadWriteMany or
ReadOnlyMany, that node only starts the provisioning, and pods on other nodes can then use the volume too. The volume's
node affinity is not known until it exists, but a CSI driver must make it accessible in that node's topology segment.
"""

from __future__ import annotations

from moorage_server.model.nodes import Node
from moorage_server.model.selectors import Expression, NodeSelector, NodeSelectorTerm
from moorage_server.model.storage import CSINode, PersistentVolumeClaim, StorageClass
from moorage_server.plugins.volumes.in_tree import driver_of
from moorage_server.plugins.volumes.matching import ZONE_LABELS
from moorage_server.state.cluster_state import ClusterState

_MULTI_NODE_MODES = ("ReadWriteMany", "ReadOnlyMany")


def is_multi_node(claim: PersistentVolumeClaim) -> bool:
    return any(mode in claim.spec.access_modes for mode in _MULTI_NODE_MODES)


def expected_topology(storage_class: StorageClass, first: Node, state: ClusterState) -> NodeSelector | None:
    """The nodes that can access a volume which is provisioned for `first`. None stands for all nodes."""
    labels = first.meta.labels
    keys = sorted(_topology_keys(storage_class, first, state) & labels.keys())
    expressions = tuple(Expression(key, "In", (labels[key],)) for key in keys)
    return NodeSelector((NodeSelectorTerm(expressions),)) if expressions else None


def _topology_keys(storage_class: StorageClass, node: Node, state: ClusterState) -> set[str]:
    """The node labels by which the class's volumes may be limited."""
    keys: set[str] = set()
    if storage_class.allowed_topologies is not None:
        keys.update(each.key for term in storage_class.allowed_topologies.terms for each in term.expressions)
    # Kubernetes' own provisioners make zonal volumes.
    if storage_class.provisioner.startswith("kubernetes.io/"):
        keys.update(ZONE_LABELS)
    if csi_node := state.objects(CSINode).get(node.meta.name):
        for driver in (csi_node.document().get("spec") or {}).get("drivers") or ():
            if driver["name"] == driver_of(storage_class.provisioner):
                keys.update(map(str, driver.get("topologyKeys") or ()))
    return keys
