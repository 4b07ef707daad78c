"""Predicts the labels that a node which is still starting will get, from the scale-up template that it was made from.

The kubelet registers a node with its pool's labels. *Late* labels are added afterwards, by the cloud provider, by CSI
drivers, and by agents that discover hardware. A node that lacks any other label of a template is probably of another
pool, so it is not expected to get that label.
"""

from __future__ import annotations

from moorage_server.model.label_names import normalise_label
from moorage_server.model.nodes import Node
from moorage_server.planning.scale_up.nodes.label_aliases import HOSTNAME
from moorage_server.planning.scale_up.nodes.templates import TEMPLATE_ANNOTATION, ResolvedTemplate

_LATE_PREFIXES = (
    "amd.com/",
    "beta.amd.com/",
    "feature.node.kubernetes.io/",
    "gpu.intel.com/",
    "intel.feature.node.kubernetes.io/",
    "karpenter.sh/initialized",
    "karpenter.sh/registered",
    "node.kubernetes.io/instance-type",
    "nvidia.com/",
    "topology.",
)
_POOL_LABELS = (
    "cloud.google.com/gke-nodepool",
    "eks.amazonaws.com/nodegroup",
    "karpenter.sh/nodepool",
    "kubernetes.azure.com/agentpool",
)


def is_late_label(key: str, template: ResolvedTemplate) -> bool:
    return key.startswith(_LATE_PREFIXES) or key in template.alias_keys or key in template.csi_labels


def labels_to_come(node: Node, template: ResolvedTemplate) -> dict[str, str]:
    """The labels of the template that a new node lacks and will get, with their values."""
    labels, aliases = node.meta.labels, template.aliases
    same_pool = node.meta.annotations.get(TEMPLATE_ANNOTATION) == template.spec.name or any(
        key in labels and labels[key] == template.labels.get(key) for key in _POOL_LABELS
    )
    expected = {
        key: value
        for key, value in template.labels.items()
        if key not in template.alias_keys and (same_pool or is_late_label(key, template))
    }
    # The node's own zone decides its aliases, since it need not be the template's.
    known = expected | aliases.standardised(labels)
    expected = {key: known[key] for key in expected} | aliases.derived(template.alias_keys, known)
    expected |= dict.fromkeys(
        (template.own_labels & template.csi_labels) - {HOSTNAME}, labels.get(HOSTNAME, node.meta.name)
    )
    # A deprecated label is set together with the current one, or never.
    return {
        key: value for key, value in sorted(expected.items()) if labels.keys().isdisjoint((key, normalise_label(key)))
    }
