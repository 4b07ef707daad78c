"""Hierarchical group resources, as KubeDevice defines them."""

from moorage_server.groups.fitting import fit
from moorage_server.groups.placed import annotation, assignments, cleared
from moorage_server.groups.reading import ANNOTATION, node_groups, pod_annotation, pod_groups
from moorage_server.groups.usage import charge, overdrawn, take
from moorage_server.groups.values import Assignment, Fit, Miss, NodeGroups, PodGroups, Used

__all__ = [
    "ANNOTATION",
    "Assignment",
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
