"""Node templates: the kinds of node that a scale-up may add, like the node groups of the Cluster Autoscaler.

A template either copies an existing node or describes one with manifests. It may leave labels *open*, which means that
the plan chooses their values, such as one of three zones. `resolve_templates` validates templates, and gathers the
Node, ResourceSlices and DaemonSet pods from which `new_nodes` makes each new node.

An *alias* is another key for a standard label, such as a CSI driver's key for the zone. A node's *own labels* identify
that one machine, as the host name does.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from moorage_server.model import taints
from moorage_server.model.base import KubeObject, Labels
from moorage_server.model.call_errors import PreconditionFailed
from moorage_server.model.claims import ResourceClaim
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.label_names import WELL_KNOWN_LABELS, normalise_label
from moorage_server.model.node_pools import NodePool
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.requirements import Requirements
from moorage_server.model.selectors import Taint
from moorage_server.model.slices import ResourceSlice
from moorage_server.model.storage import CSINode, CSIStorageCapacity
from moorage_server.planning.daemon_pods import is_daemon_pod
from moorage_server.planning.scale_up.nodes.daemon_sets import daemon_set_of, requests_more
from moorage_server.planning.scale_up.nodes.label_aliases import LabelAliases, topology_keys
from moorage_server.planning.scale_up.nodes.machine_state import (
    as_new_node,
    is_startup_taint,
    is_status_taint,
    with_kubelet_settings,
    without_device_faults,
)
from moorage_server.planning.scale_up.nodes.node_storage import is_local_to, own_labels, unused_capacities
from moorage_server.plugins.dra import consumers
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.pod_claims import observed_claims
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.unreadable import explain

TEMPLATE_ANNOTATION = "moorage/template"
"""Set on each planned node to its template's name, so that a later plan recognises the node while it starts."""
MAX_NAME_LENGTH = 56
"""A planned node is named after its template plus a number, and that must still be a valid label value."""

_KUBELET_LABELS = {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}
"""Every real node has these, and DaemonSets select on them, so a description that omits them gets the usual ones."""


class NewDomain(NamedTuple):
    """A topology level at which a template's nodes make domains of their own."""

    key: str
    max_nodes: int


@dataclass(frozen=True, slots=True)
class Template:
    """A kind of node that can be added, as the request gives it."""

    name: str
    copy: str = ""
    """The name of an existing node to copy. If it is empty, `objects` describe the node."""
    objects: Sequence[KubeObject] = ()
    """A Node, with its ResourceSlices, CSINode and CSIStorageCapacity objects."""
    requirements: Requirements = Requirements()  # noqa: RUF009
    """The open labels, and the values that each may take."""
    price: float | None = None
    max_count: int | None = None
    """How many such nodes may be added. None means no limit."""
    taints: Sequence[Taint] = ()
    """Taints to add to the node's own."""
    startup_taints: frozenset[str] = frozenset()
    """The keys of taints that a new node has only while it starts, besides the well-known ones."""
    status_taints: frozenset[str] = frozenset()
    """The keys of taints that report the state of one machine, besides the well-known ones."""
    new_domains: tuple[NewDomain, ...] = ()
    """The widest level is first."""
    pool: NodePool | None = None
    """Set, with the fields below, if `node_pools` made this template of a NodePool and a size."""
    size: int = 0
    """The size's number. The pools that have one size share its `max_count`."""
    labels: Labels = field(default_factory=dict)
    """Labels that replace the node's own."""

    @property
    def weight(self) -> int:
        return self.pool.weight if self.pool else 0


@dataclass(frozen=True, slots=True, eq=False)
class ResolvedTemplate:
    """A validated template, with the objects that are copied to make each new node."""

    spec: Template
    node: Node
    labels: dict[str, str]
    """The labels with fixed values, except for the node's own labels."""
    open: Requirements
    """The template's requirements, with aliases replaced by the standard keys."""
    unmentioned: frozenset[str]
    """Well-known labels, such as the zone, that a described node does not set. Pods may ask for any value of them."""
    slices: Sequence[ResourceSlice]
    csi_node: CSINode | None
    capacities: Sequence[CSIStorageCapacity]
    """The capacities of the node's local storage."""
    own_labels: frozenset[str]
    csi_labels: frozenset[str]
    """The keys of the labels that the node's CSI drivers set."""
    aliases: LabelAliases
    alias_keys: frozenset[str]
    """The keys under which a new node also has the labels that follow from its standard ones."""
    daemon_sets: Mapping[str, Pod]
    """The pod that each of the cluster's DaemonSets would create, by the DaemonSet's key."""
    pods: Sequence[Pod] = ()
    """The DaemonSet pods and static pods of a copied node."""
    claims: Sequence[ResourceClaim] = ()
    """The claims of those pods."""

    @property
    def open_keys(self) -> frozenset[str]:
        """All the labels whose values the plan may choose."""
        return self.unmentioned.union(requirement.key for requirement in self.open)

    def labels_with(self, choice: Requirements, wanted_keys: Iterable[str] = ()) -> dict[str, str]:
        """A new node's labels, apart from its own. `wanted_keys` are the keys that pods ask for."""
        chosen = choice.labels()
        labels = self.labels | chosen
        wanted = [key for key in wanted_keys if _may_have(key, self.spec, self.csi_node)]
        # A copy of a real node gains no aliases for its fixed labels, as the real one would not have them.
        for_pods = self.aliases.derived(wanted, chosen if self.spec.copy else labels)
        return for_pods | self.aliases.derived(self.alias_keys, labels) | labels


def resolve_templates(
    templates: Sequence[Template], daemon_sets: Mapping[str, Pod], state: ClusterState
) -> list[ResolvedTemplate]:
    """Raises InvalidInput if a template is malformed, or copies a node that does not exist.

    Raises PreconditionFailed if it copies a node that Moorage could not read.
    """
    aliases = LabelAliases(state, [obj for template in templates for obj in template.objects])
    return [
        (_from_existing_node if each.copy else _from_manifests)(each, aliases, daemon_sets, state) for each in templates
    ]


def _from_existing_node(
    template: Template, aliases: LabelAliases, daemon_sets: Mapping[str, Pod], state: ClusterState
) -> ResolvedTemplate:
    if (node_state := state.nodes.find(template.copy)) is None:
        problem, fix = f"there is no node {quote(template.copy)}", "name a node of the cluster, or describe one"
        raise InvalidInput("copy", problem, fix, f"template {template.name}")
    for _, record in sorted(state.unreadable.items()):
        if record.node == template.copy and record.kind in (Node.kind, CSINode.kind, ResourceSlice.kind):
            raise PreconditionFailed(f"template {template.name}: {explain(record)}; copy another node")
    bound_pods = (pod_info.pod for _, pod_info in sorted(node_state.pods.items()) if pod_info.hold is None)
    pods = [pod for pod in bound_pods if is_daemon_pod(pod) and not pod.meta.deleting]
    # During a rollout, a new node gets the DaemonSet's newer pod.
    pods = [pod for pod in pods if not requests_more(daemon_sets.get(daemon_set_of(pod), pod), pod)]
    device_index = state.index(DeviceIndex)
    slices = device_index.slices_on(node_state.name)
    local_pools = {(each.driver, each.pool) for each in slices}
    has_more_slices = any(each.slice_count > len(slices) for each in slices)
    if has_more_slices or any(device_index.is_shared(*pool) for pool in local_pools):
        # A pool's counter sets may be published in a slice that does not name the node.
        slices = [each for each in state.objects(ResourceSlice).values() if (each.driver, each.pool) in local_pools]
    original, csi_node = node_state.existing, state.objects(CSINode).get(node_state.name)
    own = own_labels(original, csi_node, aliases, state)
    labels, requirements = _fixed_and_open_labels(original.meta.labels, own, template, aliases)
    return ResolvedTemplate(
        spec=template,
        node=_new_node(original, template),
        labels=labels,
        open=requirements,
        unmentioned=frozenset(),
        slices=without_device_faults(slices, state),
        csi_node=csi_node,
        capacities=unused_capacities(original, own, state),
        own_labels=own,
        csi_labels=frozenset(topology_keys(csi_node)),
        aliases=aliases,
        alias_keys=_alias_keys(original, csi_node, template, aliases),
        daemon_sets=daemon_sets,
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


def _from_manifests(
    template: Template, aliases: LabelAliases, daemon_sets: Mapping[str, Pod], state: ClusterState
) -> ResolvedTemplate:
    subject = f"template {template.name}"
    nodes = [obj for obj in template.objects if isinstance(obj, Node)]
    if len(nodes) != 1:
        raise InvalidInput("manifests", f"they have {len(nodes)} Nodes", "describe exactly one", subject)
    node, name = nodes[0], nodes[0].meta.name
    slices: list[ResourceSlice] = []
    capacities: list[CSIStorageCapacity] = []
    csi_node = next((obj for obj in template.objects if isinstance(obj, CSINode) and obj.meta.name == name), None)
    own = own_labels(node, csi_node, aliases, state)
    all_labels = dict.fromkeys(own, name) | _KUBELET_LABELS | aliases.standardised(node.meta.labels)
    for obj in template.objects:
        if isinstance(obj, ResourceSlice) and obj.available_on is not None and obj.available_on.node == name:
            if any(other.meta.name == obj.meta.name for other in slices):
                raise InvalidInput("manifests", f"ResourceSlice {obj.meta.name} is there twice", "keep one", subject)
            slices.append(obj)
        elif isinstance(obj, CSIStorageCapacity) and is_local_to(obj, all_labels, own):
            capacities.append(obj)
        elif obj is not node and obj is not csi_node:
            fix = "give only the Node, its CSINode, and the slices and storage capacities that name it; Apply the rest"
            raise InvalidInput("manifests", f"{obj.kind} {obj.meta.key} is not part of node {name}", fix, subject)
    labels, requirements = _fixed_and_open_labels(all_labels, own, template, aliases)
    return ResolvedTemplate(
        spec=template,
        node=_new_node(node, template),
        labels=labels,
        open=requirements,
        unmentioned=WELL_KNOWN_LABELS.difference(labels, (each.key for each in (*requirements, *template.new_domains))),
        slices=slices,
        csi_node=csi_node,
        capacities=capacities,
        own_labels=own,
        csi_labels=frozenset(topology_keys(csi_node)),
        aliases=aliases,
        alias_keys=_alias_keys(node, csi_node, template, aliases),
        daemon_sets=daemon_sets,
    )


def _fixed_and_open_labels(
    labels: Labels, own: frozenset[str], template: Template, aliases: LabelAliases
) -> tuple[dict[str, str], Requirements]:
    """Validate the template's requirements. A requirement opens a label even if the node has a value for it."""
    requirements = template.requirements.normalised(aliases.standard)
    for requirement in requirements:
        if requirement.key in own:
            problem = f"{requirement.key} is always the node's name"
        elif requirement.is_empty or not requirement.has_enough_values:
            problem = f"{requirement} leaves fewer than {max(requirement.min_values, 1)} of the label's values"
        else:
            continue
        raise InvalidInput("requirements", problem, "correct or remove the requirement", f"template {template.name}")
    for key, _ in template.new_domains:
        if key in own or requirements.get(key):
            problem = f"{key} is always the node's name" if key in own else f"{key} is also in the requirements"
            raise InvalidInput("new_domains", problem, "remove it from one", f"template {template.name}")
    not_fixed = own.union(each.key for each in (*requirements, *template.new_domains))
    # A label that follows another one, as a CSI driver's follows the zone, is derived again from the new value.
    changed = {key for key, value in template.labels.items() if labels.get(key) != value}
    labels = {
        key: value
        for key, value in {**labels, **template.labels}.items()
        if key in changed or aliases.source(key) not in changed
    }
    fixed = {key: value for key, value in labels.items() if not_fixed.isdisjoint((key, aliases.source(key)))}
    return fixed, requirements


def _alias_keys(node: Node, csi_node: CSINode | None, template: Template, aliases: LabelAliases) -> frozenset[str]:
    keys = topology_keys(csi_node).union(node.meta.labels, (requirement.key for requirement in template.requirements))
    if not template.copy:
        keys.update(key for key in aliases.storage_labels if _may_have(key, template, csi_node))
    return frozenset(key for key in keys if aliases.source(key) != key)


def _may_have(key: str, template: Template, csi_node: CSINode | None) -> bool:
    """Whether a new node may have an alias that the template lacks. A CSI driver's needs that driver on the node."""
    return normalise_label(key) != key or not (template.copy or csi_node)


def _new_node(node: Node, template: Template) -> Node:
    lasting = [
        taint
        for taint in node.taints
        if not (is_startup_taint(taint, template.startup_taints) or is_status_taint(taint, template.status_taints))
    ]
    new_node = as_new_node(node, taints.merge(lasting, template.taints), is_copy=bool(template.copy))
    return with_kubelet_settings(new_node, template.pool.kubelet) if template.pool else new_node
