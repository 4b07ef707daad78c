"""The storage that comes with a node of a scale-up template: its CSINode, and the capacity of its local disks.

A CSI driver for local disks gives each node its own value of a topology label, like the host name. Such labels are the
node's *own labels*. A new node has its name as their value, so it reaches none of the original's volumes, and it gets a
CSIStorageCapacity of its own.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from hashlib import blake2b

from moorage_server.model.base import KubeObject, Labels
from moorage_server.model.node_selection import selects
from moorage_server.model.nodes import Node
from moorage_server.model.selectors import Expression
from moorage_server.model.storage import CSINode, CSIStorageCapacity, PersistentVolume
from moorage_server.planning.scale_up.nodes.label_aliases import HOSTNAME, LabelAliases, topology_keys
from moorage_server.planning.scale_up.nodes.simulation import parse_manifest
from moorage_server.state.cluster_state import ClusterState

_MACHINE_KEY = re.compile(r"(?:host|instance|machine|node|server)[-_.]?(?:id|name|uu?id)?\Z", re.IGNORECASE)
"""The end of a key such as topology.topolvm.io/node or openebs.io/nodename."""


def own_labels(node: Node, csi_node: CSINode | None, aliases: LabelAliases, state: ClusterState) -> frozenset[str]:
    """The keys of the labels that identify this one machine."""
    labels, of_drivers = node.meta.labels, topology_keys(csi_node)
    drivers = (csi_node.document().get("spec") or {}).get("drivers") if csi_node else None
    names = {node.meta.name, labels.get(HOSTNAME), *(driver.get("nodeID") for driver in drivers or ())} - {None, ""}
    keys = {HOSTNAME}
    for key in of_drivers.union(labels) - keys:
        # Each sign alone can be a coincidence, such as a node that is named after its pool.
        signs = (labels.get(key) in names, _MACHINE_KEY.search(key) is not None)
        if all(signs) or (any(signs) and (key in of_drivers or key in aliases.storage_labels)):
            others = (other for other in state.objects(Node).values() if other.meta.name != node.meta.name)
            if key not in labels or all(other.meta.labels.get(key) != labels[key] for other in others):
                keys.add(key)
    return frozenset(keys)


def is_local_to(capacity: CSIStorageCapacity, labels: Labels, own: Collection[str]) -> bool:
    """Whether the capacity selects the node with these labels by one of its own labels."""
    topology = capacity.topology
    return topology is not None and _names_one_node(topology.expressions, own) and topology.matches(labels)


def unused_capacities(node: Node, own: Collection[str], state: ClusterState) -> list[CSIStorageCapacity]:
    """The node's local capacities as they were before any volume was provisioned from them."""
    all_capacities = state.objects(CSIStorageCapacity)
    local = sorted(key for key, capacity in all_capacities.items() if is_local_to(capacity, node.meta.labels, own))
    used: Counter[str] = Counter()
    for volume in state.objects(PersistentVolume).values() if local else ():
        affinity = volume.affinity if volume.driver else None
        if (
            affinity
            and selects(affinity, node)
            and all(_names_one_node(each.expressions, own) for each in affinity.terms)
        ):
            used[volume.storage_class] += volume.size
    capacities = []
    for capacity in map(all_capacities.__getitem__, local):
        document, free = capacity.document(), capacity.capacity or 0
        if freed := used.pop(capacity.storage_class, 0):
            if capacity.capacity is not None:
                document["capacity"] = str(free + freed)
            # Any other maximum is a limit of the driver or of one disk, which does not grow.
            if capacity.largest_volume is not None and capacity.largest_volume == capacity.capacity:
                document["maximumVolumeSize"] = str(free + freed)
        unused = parse_manifest(document)
        assert isinstance(unused, CSIStorageCapacity)
        capacities.append(unused)
    return capacities


def copy_csi_node(original: CSINode, name: str) -> KubeObject:
    document = original.document()
    # An annotation says which in-tree plugins the node has migrated.
    annotations = {"annotations": dict(original.meta.annotations)} if original.meta.annotations else {}
    document["metadata"] = {"name": name, **annotations}
    for driver in (document.get("spec") or {}).get("drivers") or ():
        driver["nodeID"] = name
    return parse_manifest(document)


def copy_capacities(originals: Sequence[CSIStorageCapacity], name: str, labels: Labels) -> list[KubeObject]:
    """Local capacities for the node with this name and these labels."""
    copies = []
    for original in originals:
        document = original.document()
        keys = {each.key for each in original.topology.expressions} if original.topology else set()
        digest = blake2b(f"{original.meta.key} {name}".encode(), digest_size=10).hexdigest()
        document["metadata"] = {"name": f"csisc-{digest}", "namespace": original.meta.namespace}
        document["nodeTopology"] = {"matchLabels": {key: labels[key] for key in sorted(keys) if key in labels}}
        copies.append(parse_manifest(document))
    return copies


def _names_one_node(expressions: Iterable[Expression], own: Collection[str]) -> bool:
    return any(each.key in own and each.operator == "In" and len(each.values) == 1 for each in expressions)
