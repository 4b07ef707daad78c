"""Node templates: the kinds of node that a scale-up may add, like the node groups of the Cluster Autoscaler.

A template either copies an existing node or describes one with manifests. It may leave labels *open*, which means that
the plan chooses their values, such as one of three zones. `resolve_template` validates a template, and gathers the
Node, ResourceSlices and DaemonSet pods from which `new_nodes` makes each new node.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import msgspec

from moorage_server.manifests import read_object
from moorage_server.model import taints
from moorage_server.model.base import Json, KubeObject
from moorage_server.model.claims import ResourceClaim
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.label_names import WELL_KNOWN_LABELS, normalise_label
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.requirements import Requirements
from moorage_server.model.selectors import Taint
from moorage_server.model.slices import ResourceSlice
from moorage_server.model.storage import CSINode
from moorage_server.plugins.dra import consumers
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.scheduler.eviction import observed_claims
from moorage_server.state.cluster_state import ClusterState

HOSTNAME = "kubernetes.io/hostname"
TEMPLATE_ANNOTATION = "moorage/template"
"""Set on each planned node to its template's name, so that a later plan recognises the node while it starts."""

_KUBELET_LABELS = {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}
"""Every real node has these, and DaemonSets select on them, so a description that omits them gets the usual ones."""
_TEMPORARY_TAINTS = frozenset(
    {
        taints.UNSCHEDULABLE.key,
        "DeletionCandidateOfClusterAutoscaler",
        "ToBeDeletedByClusterAutoscaler",
        "karpenter.sh/disrupted",
        "node.cloudprovider.kubernetes.io/shutdown",
        "node.kubernetes.io/disk-pressure",
        "node.kubernetes.io/memory-pressure",
        "node.kubernetes.io/out-of-service",
        "node.kubernetes.io/pid-pressure",
    }
)
"""These taints describe the current condition of one machine, so a copy of it does not get them."""


@dataclass(frozen=True, slots=True)
class Template:
    """A kind of node that can be added, as the request gives it."""

    name: str
    copy: str = ""
    """The name of an existing node to copy. If it is empty, `objects` describe the node."""
    objects: Sequence[KubeObject] = ()
    """A Node, with its ResourceSlices and CSINode."""
    requirements: Requirements = Requirements()  # noqa: RUF009
    """The open labels, and the values that each may take."""
    price: float | None = None
    max_count: int | None = None
    """How many such nodes may be added. None means no limit."""
    taints: Sequence[Taint] = ()
    """Taints to add to the node's own."""


@dataclass(frozen=True, slots=True, eq=False)
class ResolvedTemplate:
    """A validated template, with the objects that are copied to make each new node."""

    spec: Template
    node: Node
    labels: dict[str, str]
    """The labels with fixed values, except for the host name."""
    open: Requirements
    """The template's requirements, with deprecated label names replaced by the current ones."""
    unmentioned: frozenset[str]
    """Well-known labels, such as the zone, that a described node does not set. Pods may ask for any value of them."""
    slices: Sequence[ResourceSlice]
    csi_node: CSINode | None
    pods: Sequence[Pod] = ()
    """The DaemonSet pods and static pods of a copied node."""
    claims: Sequence[ResourceClaim] = ()
    """The claims of those pods."""

    @property
    def open_keys(self) -> frozenset[str]:
        """All the labels whose values the plan may choose."""
        return self.unmentioned.union(requirement.key for requirement in self.open)


def resolve_template(template: Template, state: ClusterState) -> ResolvedTemplate:
    """Raises InvalidInput if the template is malformed, or copies a node that does not exist."""
    return _from_existing_node(template, state) if template.copy else _from_manifests(template)


def is_daemon_pod(pod: Pod) -> bool:
    """Whether the pod comes with its node: it belongs to a DaemonSet, or is a static pod."""
    return any(owner.kind in ("DaemonSet", "Node") for owner in pod.meta.owners)


def parse_manifest(document: Json) -> KubeObject:
    """Turn an edited manifest back into an object. Its kind must be one that Moorage stores."""
    obj = read_object(document)
    assert isinstance(obj, KubeObject)
    return obj


def ready_manifest(node: Node, removed_taints: Iterable[Taint]) -> Json:
    """The node's manifest without some of its taints, and with a Ready condition that is true."""
    document, removed = node.document(), {(taint.key, taint.effect) for taint in removed_taints}
    spec = document["spec"] = document.get("spec") or {}
    kept = [taint for taint in spec.pop("taints", None) or () if (taint["key"], taint["effect"]) not in removed]
    if kept:
        spec["taints"] = kept
    document["status"] = {**(document.get("status") or {}), "conditions": [{"type": "Ready", "status": "True"}]}
    return document


def _from_existing_node(template: Template, state: ClusterState) -> ResolvedTemplate:
    if (node_state := state.nodes.find(template.copy)) is None:
        problem, fix = f"there is no node {quote(template.copy)}", "name a node of the cluster, or describe one"
        raise InvalidInput("copy", problem, fix, f"template {template.name}")
    bound_pods = (pod_info.pod for _, pod_info in sorted(node_state.pods.items()) if pod_info.hold is None)
    pods = [pod for pod in bound_pods if is_daemon_pod(pod) and not pod.meta.deleting]
    device_index = state.index(DeviceIndex)
    slices = device_index.slices_on(node_state.name)
    local_pools = {(each.driver, each.pool) for each in slices}
    has_more_slices = any(each.slice_count > len(slices) for each in slices)
    if has_more_slices or any(device_index.is_shared(*pool) for pool in local_pools):
        # A pool's counter sets may be published in a slice that does not name the node.
        slices = [each for each in state.objects(ResourceSlice).values() if (each.driver, each.pool) in local_pools]
    node = _as_new_node(node_state.existing, template.taints)
    labels, requirements = _fixed_and_open_labels(node.meta.labels.items(), template)
    return ResolvedTemplate(
        spec=template,
        node=node,
        labels=labels,
        open=requirements,
        unmentioned=frozenset(),
        slices=slices,
        csi_node=state.objects(CSINode).get(node_state.name),
        pods=pods,
        claims=_claims_to_copy(pods, local_pools, state),
    )


def _claims_to_copy(pods: Sequence[Pod], local_pools: set[tuple[str, str]], state: ClusterState) -> list[ResourceClaim]:
    claims = {}
    for pod in pods:
        for claim in observed_claims(state, pod):
            results = claim.allocation.results if claim.allocation else ()
            # Devices that are not the node's own cannot be copied, so each new node allocates such a claim again.
            remote = any(not result.admin and (result.driver, result.pool) not in local_pools for result in results)
            claims[claim.meta.key] = consumers.deallocate(claim) if remote and consumers.owned_by(claim, pod) else claim
    return list(claims.values())


def _from_manifests(template: Template) -> ResolvedTemplate:
    subject = f"template {template.name}"
    nodes = [obj for obj in template.objects if isinstance(obj, Node)]
    if len(nodes) != 1:
        raise InvalidInput("manifests", f"they have {len(nodes)} Nodes", "describe exactly one", subject)
    node, name = nodes[0], nodes[0].meta.name
    slices: list[ResourceSlice] = []
    csi_node = None
    for obj in template.objects:
        if isinstance(obj, ResourceSlice) and obj.available_on is not None and obj.available_on.node == name:
            if any(other.meta.name == obj.meta.name for other in slices):
                raise InvalidInput("manifests", f"ResourceSlice {obj.meta.name} is there twice", "keep one", subject)
            slices.append(obj)
        elif isinstance(obj, CSINode) and obj.meta.name == name:
            csi_node = obj
        elif obj is not node:
            fix = "give only the Node, its CSINode, and slices with its nodeName; Apply the rest"
            raise InvalidInput("manifests", f"{obj.kind} {obj.meta.key} is not part of node {name}", fix, subject)
    under_current_names = {normalise_label(key): value for key, value in node.meta.labels.items()}
    all_labels = _KUBELET_LABELS | under_current_names | dict(node.meta.labels)
    labels, requirements = _fixed_and_open_labels(all_labels.items(), template)
    return ResolvedTemplate(
        spec=template,
        node=_as_new_node(node, template.taints),
        labels=labels,
        open=requirements,
        unmentioned=WELL_KNOWN_LABELS.difference(labels, (requirement.key for requirement in requirements)),
        slices=slices,
        csi_node=csi_node,
    )


def _fixed_and_open_labels(
    labels: Iterable[tuple[str, str]], template: Template
) -> tuple[dict[str, str], Requirements]:
    """Validate the template's requirements. A requirement opens a label even if the node has a value for it."""
    requirements = template.requirements.normalised()
    for requirement in requirements:
        if requirement.key == HOSTNAME:
            problem = f"{HOSTNAME} is always the node's name"
        elif requirement.is_empty or not requirement.has_enough_values:
            problem = f"{requirement} leaves fewer than {max(requirement.min_values, 1)} of the label's values"
        else:
            continue
        raise InvalidInput("requirements", problem, "correct or remove the requirement", f"template {template.name}")
    fixed = {key: value for key, value in labels if key != HOSTNAME and not requirements.get(normalise_label(key))}
    return fixed, requirements


def _as_new_node(node: Node, added_taints: Sequence[Taint]) -> Node:
    """The node as a new machine of its kind would be once it has started: ready, uncordoned and with a fresh status."""
    temporary = [taint for taint in node.taints if taints.is_startup_taint(taint) or taint.key in _TEMPORARY_TAINTS]
    document = ready_manifest(node, temporary)
    if added_taints:
        merged = taints.merge((taint for taint in node.taints if taint not in temporary), added_taints)
        document["spec"]["taints"] = [msgspec.structs.asdict(taint) for taint in merged]
    document["spec"].pop("unschedulable", None)
    for field in ("addresses", "images", "nodeInfo", "volumesAttached", "volumesInUse"):
        document["status"].pop(field, None)
    new_node = parse_manifest(document)
    assert isinstance(new_node, Node)
    return new_node
