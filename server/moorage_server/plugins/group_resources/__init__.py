"""Group resources: KubeDevice's annotations, which describe a node's devices as a hierarchy.

They let a pod ask for, say, two GPUs under one switch. docs/concepts/group-resources.md describes the format. This file
exports what the rest of the server uses, and plugin.py connects it to the scheduler.
"""

from moorage_server.plugins.group_resources.annotations import ANNOTATION, node_groups, pod_annotation, pod_groups
from moorage_server.plugins.group_resources.node_fit import fit
from moorage_server.plugins.group_resources.placed_annotation import (
    annotation_with_assignment,
    assignments,
    without_assignment,
)
from moorage_server.plugins.group_resources.usage import add_usage, overcommitted, pod_usage
from moorage_server.plugins.group_resources.values import (
    ContainerAssignment,
    GroupFit,
    GroupRefusal,
    GroupUsage,
    NodeGroups,
    PodGroups,
)

__all__ = [
    "ANNOTATION",
    "ContainerAssignment",
    "GroupFit",
    "GroupRefusal",
    "GroupUsage",
    "NodeGroups",
    "PodGroups",
    "add_usage",
    "annotation_with_assignment",
    "assignments",
    "fit",
    "node_groups",
    "overcommitted",
    "pod_annotation",
    "pod_groups",
    "pod_usage",
    "without_assignment",
]
