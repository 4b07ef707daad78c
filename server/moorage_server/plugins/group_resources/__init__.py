"""Group resources: KubeDevice's annotations, which describe a node's devices as a hierarchy.

They let a pod ask for, say, two GPUs under one switch. docs/concepts/group-resources.md describes the format. This file
exports what the rest of the server uses, and plugin.py connects it to the scheduler.
"""

from moorage_server.plugins.group_resources.annotations import ANNOTATION, node_groups, pod_annotation, pod_groups
from moorage_server.plugins.group_resources.node_fit import fit
from moorage_server.plugins.group_resources.placed_annotation import annotation_with_assignment, assignments, cleared
from moorage_server.plugins.group_resources.usage import charge, overcommitted, take
from moorage_server.plugins.group_resources.values import (
    ContainerAssignment,
    GroupFit,
    GroupRefusal,
    NodeGroups,
    PodGroups,
    Used,
)

__all__ = [
    "ANNOTATION",
    "ContainerAssignment",
    "GroupFit",
    "GroupRefusal",
    "NodeGroups",
    "PodGroups",
    "Used",
    "annotation_with_assignment",
    "assignments",
    "charge",
    "cleared",
    "fit",
    "node_groups",
    "overcommitted",
    "pod_annotation",
    "pod_groups",
    "take",
]
