"""Finds scale-up's *upcoming* nodes, and changes them in the in-memory state as if they had finished starting.

An upcoming node is a new one that exists, but is not ready or has not published its devices. Pods do not fit such a
node yet, so a plan that ignored it would ask for another one on every call. As in the Cluster Autoscaler, each is
therefore treated as the node that it is about to become, going by its *template*: the request's description of that
kind of node. It is made ready, and gets the template's devices, labels and CSI drivers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from moorage_server.manifests.resources import is_extended
from moorage_server.model import taints
from moorage_server.model.base import Labels
from moorage_server.model.label_names import WELL_KNOWN_LABELS, normalise_label
from moorage_server.model.nodes import Node
from moorage_server.model.selectors import Taint
from moorage_server.model.storage import CSINode, CSIStorageCapacity
from moorage_server.planning.daemon_pods import is_daemon_pod
from moorage_server.planning.scale_up.nodes.late_labels import is_late_label, labels_to_come
from moorage_server.planning.scale_up.nodes.machine_state import UNREACHABLE, is_startup_taint, ready_manifest
from moorage_server.planning.scale_up.nodes.node_storage import copy_capacities, copy_csi_node, is_local_to
from moorage_server.planning.scale_up.nodes.simulation import parse_manifest, put_all
from moorage_server.planning.scale_up.nodes.templates import (
    TEMPLATE_ANNOTATION,
    ResolvedTemplate,
)
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.node_copy import copy_node
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import NodeState

_INSTANCE_TYPE = "node.kubernetes.io/instance-type"
_UNINITIALIZED = "node.cloudprovider.kubernetes.io/uninitialized"


@dataclass(frozen=True, slots=True)
class UpcomingNode:
    name: str
    template: str
    """The name of the template that it seems to come from. Empty if none matches."""
    waits_for: list[str]
    """What it still lacks, in words, such as "slices of gpu.example.com"."""


def simulate_upcoming_nodes(
    templates: Sequence[ResolvedTemplate], created_after: str, context: Context
) -> list[UpcomingNode]:
    """Change each upcoming node in the state to what it will be, and list them. The caller undoes the changes.

    A node created before `created_after`, a time in RFC 3339, has taken too long to start and does not count.
    """
    state, matcher = context.state, _TemplateMatcher(templates)
    declared = {key for template in templates for key in template.spec.startup_taints}
    upcoming = []
    for node in list(state.objects(Node).values()):
        meta = node.meta
        if (meta.created and meta.created < created_after) or meta.deleting or node.unschedulable:
            continue
        starting = node.ready is False or any(is_startup_taint(taint, declared) for taint in node.taints)
        certainly_new = starting or bool(meta.created)
        if (certainly_new or matcher.may_lack_devices(node, state)) and _may_be_new(
            node, state.nodes.by_name[meta.name]
        ):
            context.budget.next_search()
            template = matcher.template_of(node, certainly_new)
            if waits_for := _simulate_startup(node, template, certainly_new, state):
                upcoming.append(UpcomingNode(meta.name, template.spec.name if template else "", waits_for))
    return sorted(upcoming, key=lambda node: node.name)


def has_only_daemon_pods(node_state: NodeState) -> bool:
    return all(is_daemon_pod(pod_info.pod) for pod_info in node_state.pods.values())


def _may_be_new(node: Node, node_state: NodeState) -> bool:
    """Whether the node could be starting. An old node that has failed looks much the same, but will take no pods."""
    if any(taint.key == UNREACHABLE for taint in node.taints):
        return False
    if node.meta.created:
        return True  # The caller has checked its age.
    # Without a creation time, it is new only if no ordinary pod is bound to it. A hold only reserves a place.
    return all(pod_info.hold or is_daemon_pod(pod_info.pod) for pod_info in node_state.pods.values())


class _TemplateMatcher:
    """Tells which template a node was made from: by annotation, else instance type, else CPU, memory and labels."""

    def __init__(self, templates: Sequence[ResolvedTemplate]) -> None:
        self._drivers = {template: {each.driver for each in template.slices} for template in templates}
        self._resources = {template: _extended_resources(template) for template in templates}
        self._by_name: dict[str | None, ResolvedTemplate] = {template.spec.name: template for template in templates}
        self._by_instance_type: dict[str | None, list[ResolvedTemplate]] = defaultdict(list)
        self._by_cpu_and_memory: dict[Hashable, list[ResolvedTemplate]] = defaultdict(list)
        # Of several templates that match, the one that promises the least is the safe guess. So the fewest
        # ResourceSlices come first, and then the fewest extended resources.
        for template in sorted(templates, key=lambda template: (len(template.slices), len(self._resources[template]))):
            self._by_cpu_and_memory[_cpu_and_memory(template.node)].append(template)
            if instance_type := _instance_type(template.labels):
                self._by_instance_type[instance_type].append(template)

    def may_lack_devices(self, node: Node, state: ClusterState) -> bool:
        """Whether a template that could be the node's has devices that the node lacks. This runs for every node."""
        if not (candidates := self._candidates(node)):
            return False
        slices = state.index(DeviceIndex).slices_on(node.meta.name)
        complete_drivers = {each.driver for each in slices if each.slice_count <= len(slices)}
        for template in candidates:
            has_resources = all(node.allocatable.get(name) for name in self._resources[template])
            if not (has_resources and self._drivers[template] <= complete_drivers):
                return True
        return False

    def template_of(self, node: Node, certainly_new: bool) -> ResolvedTemplate | None:
        """The node's template, if any. `certainly_new` says that it is visibly starting, or was created recently."""
        if annotated := self._annotated(node):
            return annotated
        labels = {normalise_label(key): value for key, value in node.meta.labels.items()}
        # The cloud provider sets the instance type when it initializes the node.
        type_is_known = _instance_type(labels) or all(taint.key != _UNINITIALIZED for taint in node.taints)
        # Templates for several zones or pools may share an instance type.
        for template in sorted(self._candidates(node), key=lambda template: _differing_labels(template, labels)):
            if type_is_known and (instance_type := _instance_type(template.labels)):
                if instance_type == _instance_type(labels):
                    return template
            elif template.open.admits(labels):
                custom = {
                    (key, value)
                    for key, value in template.labels.items()
                    if normalise_label(key) not in WELL_KNOWN_LABELS
                    and (key in labels or not is_late_label(key, template))
                }
                # CPU and memory alone would also match an old, idle machine that will never have devices. So the
                # template's own labels must match too or, if it has none, the node must be known to be new.
                if custom <= node.meta.labels.items() and (custom or certainly_new):
                    return template
        return None

    def _annotated(self, node: Node) -> ResolvedTemplate | None:
        return self._by_name.get(node.meta.annotations.get(TEMPLATE_ANNOTATION))

    def _candidates(self, node: Node) -> list[ResolvedTemplate]:
        if annotated := self._annotated(node):
            return [annotated]
        same_instance_type = self._by_instance_type.get(_instance_type(node.meta.labels))
        return same_instance_type or self._by_cpu_and_memory.get(_cpu_and_memory(node), [])


def _differing_labels(template: ResolvedTemplate, labels: Labels) -> int:
    """How many of the template's labels a node with these labels contradicts, or lacks and will not get."""
    return len(template.open.unmet(labels)) + sum(
        labels[key] != value if key in labels else not is_late_label(key, template)
        for key, value in template.labels.items()
        if normalise_label(key) == key
    )


def _cpu_and_memory(node: Node) -> Hashable:
    return node.allocatable.get("cpu"), node.allocatable.get("memory")


def _instance_type(labels: Labels) -> str | None:
    return labels.get(_INSTANCE_TYPE) or labels.get("beta.kubernetes.io/instance-type")


def _extended_resources(template: ResolvedTemplate) -> list[str]:
    return sorted(name for name, amount in template.node.allocatable.items() if amount and is_extended(name))


def _simulate_startup(
    node: Node, template: ResolvedTemplate | None, certainly_new: bool, state: ClusterState
) -> list[str]:
    """Make the node ready, with what its template has and it lacks. Returns what it was waiting for."""
    name, startup_taints = node.meta.name, _startup_taints(node, template)
    waits_for = [f"taint {taints.describe(taint)}" for taint in startup_taints]
    if not waits_for and node.ready is False:
        waits_for.append("readiness")
    document = ready_manifest(node, (taint for taint in node.taints if taint not in startup_taints))
    if template is not None:
        missing = {
            resource: str(template.node.allocatable[resource])
            for resource in _extended_resources(template)
            if not node.allocatable.get(resource)
        }
        status = document["status"]
        status["allocatable"] = {**(status.get("allocatable") or status.get("capacity") or {}), **missing}
        waits_for += [f"resource {resource}" for resource in missing]
        waits_for += [f"slices of {driver}" for driver in _add_missing_slices(name, template, state)]
    # An old, idle node may simply not run the components that would add these.
    if template is not None and certainly_new:
        late = labels_to_come(node, template)
        labels = document["metadata"]["labels"] = {**node.meta.labels, **late}
        waits_for += [f"label {key}" for key in late]
        waits_for += [f"CSI driver {driver}" for driver in _add_missing_drivers(name, template, state)]
        waits_for += [f"storage capacity of {each}" for each in _add_missing_capacities(name, labels, template, state)]
    if waits_for:
        put_all([parse_manifest(document)], state)
    return waits_for


def _startup_taints(node: Node, template: ResolvedTemplate | None) -> list[Taint]:
    if template is None:
        return [taint for taint in node.taints if is_startup_taint(taint)]
    declared, lasting = template.spec.startup_taints, template.node.taints
    return [taint for taint in node.taints if is_startup_taint(taint, declared) and taint not in lasting]


def _add_missing_drivers(node_name: str, template: ResolvedTemplate, state: ClusterState) -> list[str]:
    """Give the node's CSINode the template's drivers that have not registered yet. Returns those drivers."""
    own = state.objects(CSINode).get(node_name)
    if template.csi_node is None:
        return []
    missing = sorted(template.csi_node.limits.keys() - (own.limits if own else ()))
    if missing:
        document = copy_csi_node(template.csi_node, node_name).document()
        registered = (own.document().get("spec") or {}).get("drivers") if own else None
        added = [driver for driver in document["spec"]["drivers"] if driver["name"] in missing]
        document["spec"]["drivers"] = [*(registered or ()), *added]
        put_all([parse_manifest(document)], state)
    return missing


def _add_missing_capacities(
    node_name: str, labels: Labels, template: ResolvedTemplate, state: ClusterState
) -> list[str]:
    """Use the template's local capacity for each storage class that has published none. Returns those classes."""
    if not template.capacities:
        return []
    capacities = state.objects(CSIStorageCapacity).values()
    published = {each.storage_class for each in capacities if is_local_to(each, labels, template.own_labels)}
    missing = [each for each in template.capacities if each.storage_class not in published]
    put_all(copy_capacities(missing, node_name, labels), state)
    return sorted({each.storage_class for each in missing})


def _add_missing_slices(node_name: str, template: ResolvedTemplate, state: ClusterState) -> list[str]:
    """Use the template's ResourceSlices for each driver that has not published all its own. Returns those drivers."""
    devices = state.index(DeviceIndex)
    published = devices.slices_on(node_name)
    complete_drivers = set()
    for resource_slice in published:
        _, problem = devices.pool_status(resource_slice.driver, resource_slice.pool)
        if not problem:
            complete_drivers.add(resource_slice.driver)
    missing = sorted({resource_slice.driver for resource_slice in template.slices} - complete_drivers)
    if missing:
        for resource_slice in published:
            if resource_slice.driver in missing:
                state.put(keys.key_of(resource_slice), None)
        slices = [resource_slice for resource_slice in template.slices if resource_slice.driver in missing]
        _node, *copies = copy_node(template.node, slices, pods=(), claims=(), new_name=node_name)
        put_all(copies, state)
    return missing
