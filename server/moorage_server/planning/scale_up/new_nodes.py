"""Simulates a new node for scale-up: puts it into the cluster's state, with its ResourceSlices and DaemonSet pods.

The DaemonSet pods are bound and their claims allocated, so the node has only the room that a real one would have left.
Callers do this in a fork (a set of tentative changes to the state), which they undo afterwards. A template describes
nodes that can be added. A hold is Moorage's record that a node and devices are reserved for a pod.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np
from msgspec.structs import replace

from moorage_server.model.base import KubeObject, Labels, object_key
from moorage_server.model.claims import ResourceClaim
from moorage_server.model.node_selection import matches_node_constraints
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.policies import DaemonSet
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.model.requirements import Requirements
from moorage_server.model.taints import untolerated
from moorage_server.planning.scale_up.templates import HOSTNAME, ResolvedTemplate, parse_manifest
from moorage_server.plugins.base import Assignment, Context
from moorage_server.plugins.dra import consumers
from moorage_server.plugins.dra.extended_resources import request_mappings
from moorage_server.plugins.dra.index.claims import EXTENDED_ENTRY
from moorage_server.plugins.dra.node_copy import copy_node
from moorage_server.plugins.dra.pod_claims import generated_name
from moorage_server.scheduler.cycle import CycleState
from moorage_server.scheduler.eviction import observed_claims
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask
from moorage_server.state.records import Hold


@dataclass(slots=True, eq=False)
class TemplateVariant:
    """A node template with values chosen for its open labels (those that have a choice of values, such as the zone)."""

    template: ResolvedTemplate
    choice: Requirements
    """The open labels, narrowed to the chosen values."""
    labels: Labels
    """All the labels of such a node, except for its host name."""
    daemon_pods: list[Pod] | None = field(default=None, init=False)
    """The DaemonSet pod templates that run on such a node, besides copied pods. None until a first node is built."""


def build_node(variant: TemplateVariant, name: str, context: Context) -> list[KubeObject]:
    """Put a new node into the state. Returns all the objects that this added or changed, starting with the Node."""
    template, state = variant.template, context.state
    meta = template.node.meta
    labels = {**variant.labels, HOSTNAME: meta.labels.get(HOSTNAME, "")}
    original = replace(template.node, meta=replace(meta, labels=labels))
    original_pods = [pod for pod in template.pods if matches_node_constraints(pod.node_constraints, original)]
    copies = copy_node(original, template.slices, original_pods, template.claims, name)
    if template.csi_node is not None:
        copies.append(parse_manifest({**template.csi_node.document(), "metadata": {"name": name}}))
    objects = put_all((obj for obj in copies if not isinstance(obj, Pod)), state)
    for pod in (obj for obj in copies if isinstance(obj, Pod)):
        needs_devices = any(claim.allocation is None for claim in observed_claims(state, pod))
        objects += _start_pod(pod, context) if needs_devices else put_all([pod], state)
    if variant.daemon_pods is None:
        variant.daemon_pods, started = start_daemon_sets(name, context)
        objects += started
    else:
        # These pods fitted the first such node, so only those that need devices go through the plugins again.
        for pod_template in variant.daemon_pods:
            pod = _pod_for_node(pod_template, name)
            objects += _start_pod(pod, context) if pod.claims or pod.extended else put_all([pod], state)
    # A claim may have been put twice, before and after its allocation. Keep the last version.
    return list({keys.key_of(obj): obj for obj in objects}.values())


def start_daemon_sets(node_name: str, context: Context) -> tuple[list[Pod], list[KubeObject]]:
    """Start a pod of each DaemonSet that a node lacks and can run. Returns their pod templates, and the new objects."""
    node_state = context.state.nodes.by_name[node_name]
    present: set[str] = set()
    for pod_info in node_state.pods.values():
        meta = pod_info.pod.meta
        present.update(object_key(meta.namespace, owner.name) for owner in meta.owners if owner.kind == DaemonSet.kind)
    pod_templates: list[Pod] = []
    objects: list[KubeObject] = []
    for key, daemon_set in sorted(context.state.objects(DaemonSet).items()):
        if key in present or daemon_set.meta.deleting or not _should_run_on(daemon_set.pod, node_state.existing):
            continue
        if started := _start_pod(_pod_for_node(daemon_set.pod, node_name), context):
            pod_templates.append(daemon_set.pod)
            objects += started
    return pod_templates, objects


def put_all(objects: Iterable[KubeObject], state: ClusterState) -> list[KubeObject]:
    """Put objects into the state, and return them as a list."""
    listed = list(objects)
    for obj in listed:
        state.put(keys.key_of(obj), obj)
    return listed


def best_assignment(cycle: CycleState, among: Mask | None = None) -> Assignment | None:
    """The node and devices that Reserve would choose. Scoring is most of that work, so a lone candidate skips it."""
    mask = cycle.feasible(among)
    for plugin in cycle.searching:
        plugin.filter(mask)
    candidates = np.count_nonzero(mask)
    if candidates == 0:
        return None
    if candidates > 1:
        return next(cycle.assignments(among), None)
    assignment = Assignment(cycle.context.state.nodes.at(int(mask.argmax())))
    return assignment if all(plugin.allocate(assignment) is None for plugin in cycle.searching) else None


def _should_run_on(pod_template: Pod, node: Node) -> bool:
    """The DaemonSet controller's test: node name, node selector, node affinity and taints."""
    return (
        pod_template.node in ("", node.meta.name)
        and matches_node_constraints(pod_template.node_constraints, node)
        and not untolerated(node.taints, pod_template.node_constraints.tolerations)
    )


def _pod_for_node(pod_template: Pod, node_name: str) -> Pod:
    document = pod_template.document()
    document["metadata"]["name"] = generated_name(pod_template.meta.name, "", node_name)
    document["spec"]["nodeName"] = node_name
    pod = parse_manifest(document)
    assert isinstance(pod, Pod)
    return pod


def _start_pod(pod: Pod, context: Context) -> list[KubeObject]:
    """Bind a pod to the node that it names, and allocate its claims. Returns no objects if it does not fit there."""
    context.budget.next_search()
    try:
        # Its pod affinity and spread are ignored, because the state has other nodes that are only being tried out.
        cycle = CycleState(replace(pod, topology=None), context)
        assignment = best_assignment(cycle)
    except (Unschedulable, CannotEvaluate):
        # Most likely Moorage was not given an object that the real cluster has, so the pod still takes its room.
        return put_all([pod], context.state)
    if assignment is None:
        return []
    return put_all(_bound_objects(cycle.hold(assignment), context.state), context.state)


def _bound_objects(hold: Hold, state: ClusterState) -> Sequence[KubeObject]:
    """The claims and the Pod as the API server would have them once the placement in `hold` was carried out."""
    pod, document = hold.pod, hold.pod.document()
    claims: list[KubeObject] = []
    for held in hold.claims:
        claim = held.copy or state.objects(ResourceClaim)[held.key]
        if held.reserves_devices:
            reserved = [consumers.reserved_for_entry(pod.meta.name, pod.meta.uid)]
            status = {"allocation": msgspec.json.decode(held.allocation.text), "reservedFor": reserved}
            claims.append(parse_manifest({**claim.document(), "status": status}))
        if held.entry == EXTENDED_ENTRY:
            document.setdefault("status", {})["extendedResourceClaimStatus"] = {
                "resourceClaimName": claim.meta.name,
                "requestMappings": request_mappings(pod, hold.by_claim),
            }
        elif held.generated:
            entry = {"name": held.entry, "resourceClaimName": claim.meta.name}
            document.setdefault("status", {}).setdefault("resourceClaimStatuses", []).append(entry)
    return [*claims, parse_manifest(document)]
