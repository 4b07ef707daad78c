"""Simulates a new node for scale-up: puts it into the cluster's state, with its ResourceSlices and DaemonSet pods.

The DaemonSet pods are bound and their claims allocated, so the node has only the room that a real one would have left.
Callers do this in a fork (a set of tentative changes to the state), which they undo afterwards. A template describes
nodes that can be added.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from msgspec.structs import replace

from moorage_server.model.base import KubeObject, Labels
from moorage_server.model.node_selection import matches_node_constraints
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.requirements import Requirements
from moorage_server.planning.scale_up.nodes.daemon_sets import daemon_set_of, pod_for_node, start_daemon_sets
from moorage_server.planning.scale_up.nodes.label_aliases import HOSTNAME
from moorage_server.planning.scale_up.nodes.node_storage import copy_capacities, copy_csi_node
from moorage_server.planning.scale_up.nodes.simulation import put_all, start_pod
from moorage_server.planning.scale_up.nodes.templates import ResolvedTemplate
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.node_copy import copy_node
from moorage_server.plugins.dra.pod_claims import observed_claims
from moorage_server.state import keys


@dataclass(slots=True, eq=False)
class TemplateVariant:
    """A node template with values chosen for its open labels (those that have a choice of values, such as the zone)."""

    template: ResolvedTemplate
    choice: Requirements
    """The open labels, narrowed to the chosen values."""
    labels: Labels
    """All the labels of such a node, except for those that identify one machine, such as its host name."""
    without_domains: TemplateVariant | None = None
    """If it is in a new domain: the variant from which it and those for the other new domains were made."""
    max_domains: int | None = None
    """How many new domains are on offer, if the limit on variants made that fewer than the pods could need."""
    daemon_pods: list[Pod] | None = field(default=None, init=False)
    """The DaemonSet pod templates that run on such a node, besides copied pods. None until a first node is built."""

    @property
    def new_domains(self) -> dict[str, str]:
        return {domain.key: self.labels[domain.key] for domain in self.template.spec.new_domains}


def build_node(variant: TemplateVariant, name: str, context: Context) -> list[KubeObject]:
    """Put a new node into the state. Returns all the objects that this added or changed, starting with the Node."""
    template, state = variant.template, context.state
    meta = template.node.meta
    labels = {
        **variant.labels,
        **dict.fromkeys(sorted(template.own_labels), name),
        HOSTNAME: meta.labels.get(HOSTNAME, ""),
    }
    original = replace(template.node, meta=replace(meta, labels=labels))
    original_pods = [pod for pod in template.pods if _runs_on(pod, original, template)]
    copies = copy_node(original, template.slices, original_pods, template.claims, name)
    if template.csi_node is not None:
        copies.append(copy_csi_node(template.csi_node, name))
    copies += copy_capacities(template.capacities, name, copies[0].meta.labels)
    objects = put_all((obj for obj in copies if not isinstance(obj, Pod)), state)
    for pod in (obj for obj in copies if isinstance(obj, Pod)):
        needs_devices = any(claim.allocation is None for claim in observed_claims(state, pod))
        objects += start_pod(pod, context) if needs_devices else put_all([pod], state)
    if variant.daemon_pods is None:
        variant.daemon_pods, started = start_daemon_sets(name, template.daemon_sets, context)
        objects += started
    else:
        # These pods fitted the first such node, so only those that need devices go through the plugins again.
        for pod_template in variant.daemon_pods:
            pod = pod_for_node(pod_template, name)
            objects += start_pod(pod, context) if pod.claims or pod.extended else put_all([pod], state)
    # A claim may have been put twice, before and after its allocation. Keep the last version.
    return list({keys.key_of(obj): obj for obj in objects}.values())


def _runs_on(copied: Pod, node: Node, template: ResolvedTemplate) -> bool:
    """A DaemonSet's controller replaces its pods' node affinity, so the DaemonSet's own is checked too."""
    expected = template.daemon_sets.get(daemon_set_of(copied))
    if expected is not None and not matches_node_constraints(expected.node_constraints, node):
        return False
    return matches_node_constraints(copied.node_constraints, node)
