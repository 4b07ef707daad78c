"""Hierarchical group resources, as KubeDevice defines them."""

from moorage_server.plugins.group_resources.annotations import ANNOTATION, node_groups, pod_annotation, pod_groups
from moorage_server.plugins.group_resources.node_fit import fit
from moorage_server.plugins.group_resources.placed_annotation import annotation, assignments, cleared
from moorage_server.plugins.group_resources.usage import charge, overdrawn, take
from moorage_server.plugins.group_resources.values import ContainerAssignment, Fit, Miss, NodeGroups, PodGroups, Used

__all__ = [
    "ANNOTATION",
    "ContainerAssignment",
    "Fit",
    "Miss",
    "NodeGroups",
    "PodGroups",
    "Used",
    "annotation",
    "assignments",
    "charge",
    "cleared",
    "fit",
    "node_groups",
    "overdrawn",
    "pod_annotation",
    "pod_groups",
    "take",
]
