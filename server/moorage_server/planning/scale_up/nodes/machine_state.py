"""Separates what is true of one machine at one time from what is true of every node of its kind.

A *start-up taint* is on a new node until some component has started there. A *status taint* reports a fault of one
machine, or that it is about to be removed. Scale-up predicts new nodes from existing ones, so it drops both kinds,
together with the rest of the machine's own state.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Sequence

import msgspec

from moorage_server.manifests.resources import is_extended
from moorage_server.model import taints
from moorage_server.model.base import Json
from moorage_server.model.node_pools import KubeletSettings
from moorage_server.model.nodes import Node
from moorage_server.model.resources import PODS
from moorage_server.model.selectors import Taint
from moorage_server.model.slices import ResourceSlice
from moorage_server.planning.scale_up.nodes.simulation import parse_manifest
from moorage_server.plugins.group_resources.annotations import ANNOTATION, OLD_NODE_ANNOTATION
from moorage_server.state.cluster_state import ClusterState

UNREACHABLE = "node.kubernetes.io/unreachable"

_STARTUP_PREFIXES = (
    "ignore-taint.cluster-autoscaler.kubernetes.io/",
    "node.kubernetes.io/network-unavailable",
    "readiness.k8s.io/",
    "startup-taint.cluster-autoscaler.kubernetes.io/",
)
_STARTUP_NAME = re.compile(r"(?:not-?ready|start-?up|uninitialized|unregistered)\Z", re.IGNORECASE)
"""How components end their start-up taints, as in node.cilium.io/agent-not-ready and karpenter.sh/unregistered."""
_STATUS_PREFIXES = ("aws-node-termination-handler/", "status-taint.cluster-autoscaler.kubernetes.io/")
_STATUS_KEYS = frozenset(
    {
        taints.UNSCHEDULABLE.key,
        UNREACHABLE,
        "DeletionCandidateOfClusterAutoscaler",
        "NodeWithImpairedVolumes",
        "ToBeDeletedByClusterAutoscaler",
        "cloud.google.com/impending-node-termination",
        "karpenter.sh/disrupted",
        "karpenter.sh/disruption",
        "node.cloudprovider.kubernetes.io/shutdown",
        "node.cluster.x-k8s.io/outdated-revision",
        "node.kubernetes.io/disk-pressure",
        "node.kubernetes.io/memory-pressure",
        "node.kubernetes.io/out-of-service",
        "node.kubernetes.io/pid-pressure",
    }
)


def is_startup_taint(taint: Taint, declared: Collection[str] = ()) -> bool:
    """`declared` has the keys of further start-up taints."""
    key = taint.key
    if key in declared or key.startswith(_STARTUP_PREFIXES):
        return True
    return _STARTUP_NAME.search(key) is not None and not is_status_taint(taint)


def is_status_taint(taint: Taint, declared: Collection[str] = ()) -> bool:
    """`declared` has the keys of further status taints."""
    return taint.key in declared or taint.key in _STATUS_KEYS or taint.key.startswith(_STATUS_PREFIXES)


def ready_manifest(node: Node, new_taints: Iterable[Taint]) -> Json:
    """The node's manifest with these taints, and with Ready as its only condition."""
    document = node.document()
    spec = document["spec"] = document.get("spec") or {}
    spec.pop("taints", None)
    if listed := [{field: text for field, text in msgspec.structs.asdict(each).items() if text} for each in new_taints]:
        spec["taints"] = listed
    document["status"] = {**(document.get("status") or {}), "conditions": [{"type": "Ready", "status": "True"}]}
    return document


def as_new_node(node: Node, new_taints: Iterable[Taint], is_copy: bool) -> Node:
    """The node as a new machine of its kind would be once it has started: ready, uncordoned and with a fresh status."""
    document = ready_manifest(node, new_taints)
    metadata, status = document["metadata"], document["status"]
    document["spec"].pop("unschedulable", None)
    for field in ("addresses", "images", "nodeInfo", "volumesAttached", "volumesInUse"):
        status.pop(field, None)
    if is_copy:
        for field in ("annotations", "finalizers", "ownerReferences"):
            metadata.pop(field, None)
        # Only the annotations that list group resources describe the hardware.
        if kept := {
            key: text for key, text in node.meta.annotations.items() if key in (ANNOTATION, OLD_NODE_ANNOTATION)
        }:
            metadata["annotations"] = kept
        # The kubelet counts a device plugin's unhealthy devices in the capacity, but not as allocatable.
        for name, amount in node.capacity.items():
            if is_extended(name) and node.allocatable.get(name, 0) < amount:
                status["allocatable"][name] = str(amount)
    new_node = parse_manifest(document)
    assert isinstance(new_node, Node)
    return new_node


def with_kubelet_settings(node: Node, settings: KubeletSettings) -> Node:
    """The node with no more allocatable than the settings leave of its capacity. `maxPods` replaces its own number."""
    if settings == KubeletSettings():
        return node
    capacity, allocatable = {**node.allocatable, **node.capacity}, dict(node.allocatable)
    for name, amount in node.allocatable.items():
        threshold = math.ceil(capacity[name] * settings.reserved_percent.get(name, 0) / 100)
        allocatable[name] = max(min(amount, capacity[name] - settings.reserved.get(name, 0) - threshold), 0)
    if settings.max_pods is not None:
        capacity[PODS] = allocatable[PODS] = settings.max_pods
    if settings.pods_per_core:
        allocatable[PODS] = min(allocatable.get(PODS, 0), settings.pods_per_core * (capacity.get("cpu", 0) // 1000))
    document = node.document()
    for field, amounts in (("capacity", capacity), ("allocatable", allocatable)):
        document["status"][field] = {name: f"{each}m" if name == "cpu" else str(each) for name, each in amounts.items()}
    changed = parse_manifest(document)
    assert isinstance(changed, Node)
    return changed


def without_device_faults(slices: Sequence[ResourceSlice], state: ClusterState) -> list[ResourceSlice]:
    """A node's slices without device taints, except those that every device of the driver has, in other pools too."""
    healthy = []
    for resource_slice in slices:
        if any(device.taints for device in resource_slice.devices):
            of_driver = [each for each in state.objects(ResourceSlice).values() if each.driver == resource_slice.driver]
            keys = [{taint.key for taint in device.taints} for each in of_driver for device in each.devices]
            common = set.intersection(*keys) if len({each.pool for each in of_driver}) > 1 else set()
            document = resource_slice.document()
            for device in document["spec"]["devices"]:
                # In v1beta1, a device's fields are under `basic`.
                fields = device.get("basic") or device
                if kept := [taint for taint in fields.pop("taints", None) or () if taint.get("key") in common]:
                    fields["taints"] = kept
            copy = parse_manifest(document)
            assert isinstance(copy, ResourceSlice)
            healthy.append(copy)
        else:
            healthy.append(resource_slice)
    return healthy
