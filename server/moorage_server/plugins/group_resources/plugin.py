"""The scheduler plugin for group resources: KubeDevice's annotations, which describe a node's devices as a hierarchy.

Its filter only removes nodes that have no group resources. Whether a pod really fits on a node takes a search, which
runs in `allocate`. Nodes that offer and use the same resources form an equivalence class, and share one result.

A hold is the place reserved for one pod, and `hold.groups` is that pod's annotation with the chosen resources. A row is
a node's index in the NumPy arrays.
"""

from __future__ import annotations

from collections.abc import Iterator

from moorage_server.model.base import KubeObject
from moorage_server.model.nodes import Node
from moorage_server.model.placement_policy import Policy
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import Cause, CauseCode, Reason
from moorage_server.plugins import group_resources
from moorage_server.plugins.base import Assignment, Context, Plugin, scores_by_class
from moorage_server.plugins.group_resources.index import GroupIndex
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Ids, Mask, Scores
from moorage_server.state.holders import name_holders
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeState
from moorage_server.state.records import Hold

_NO_GROUP_RESOURCES = Cause(CauseCode.GROUP_RESOURCES, "", "have no group resources")
_SCORE_WEIGHTS = {Policy.SPREAD: 10, Policy.PACK: 100, Policy.LEAST_FRAGMENTATION: 1}
"""KubeDevice's score prefers fuller nodes. Under policies with another aim, its low weight only settles close cases."""


class GroupResources(Plugin):
    __slots__ = ("_context", "_pod", "_requests")
    searches = True
    modelled = True  # The shortcuts of the gang search and the planners account for this rule.

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> GroupResources | None:
        requests = group_resources.pod_groups(pod) if pod.meta.annotations else None
        return None if requests is None else cls(pod, requests, context)

    @staticmethod
    def indexes(state: ClusterState) -> list[Index]:
        return [GroupIndex(state.nodes, state.holds)]

    @staticmethod
    def check_hold(state: ClusterState, node: NodeState, hold: Hold) -> str | None:
        """Why the hold's group resources are missing or overcommitted on its node, or None if they are not."""
        if not hold.groups:
            return None
        if (group_state := state.index(GroupIndex).group_state(node)) is None:
            return f"node {node.name} no longer has group resources"
        offered, used = group_state
        used_by_hold = {name for name, _ in group_resources.pod_usage(offered, hold.groups)}
        lost = used_by_hold.intersection(group_resources.overcommitted(offered, used))
        return f"node {node.name} no longer has {min(lost)} for it" if lost else None

    @staticmethod
    def validate(obj: KubeObject) -> None:
        if isinstance(obj, Node):
            group_resources.node_groups(obj)
        elif isinstance(obj, Pod) and obj.meta.annotations:
            group_resources.pod_groups(obj)

    def __init__(self, pod: Pod, requests: group_resources.PodGroups, context: Context) -> None:
        self._pod, self._requests, self._context = pod, requests, context

    def equivalence_classes(self) -> Ids:
        return self._context.state.index(GroupIndex).equivalence_classes()

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        # Class 0 is the nodes that have no group resources.
        yield _NO_GROUP_RESOURCES, self.equivalence_classes() != 0

    def allocate(self, assignment: Assignment) -> Cause | None:
        found = self._fit(assignment.node)
        if not isinstance(found, group_resources.GroupFit):
            return _cause(found)
        assignment.groups = group_resources.annotation_with_assignment(
            self._pod, assignment.node.name, found.assignment
        )
        return None

    def explain(self, node: NodeState) -> list[Reason]:
        found = self._fit(node)
        if found is None:
            return [Reason(_NO_GROUP_RESOURCES, "it has no group resources")]
        if isinstance(found, group_resources.GroupFit):
            return []
        group_index = self._context.state.index(GroupIndex)
        using_groups = {
            pod_info.pod.meta.key
            for pod_info in node.pods.values()
            if group_resources.assignments(group_index.annotation_of(pod_info))
        }
        holders = name_holders([node], lambda pod: pod.meta.key in using_groups)
        return [Reason(_cause(found), found.detail, found.wanted, found.available, holders)]

    def scores(self, feasible: Mask) -> Iterator[tuple[str, Scores]]:
        nodes = self._context.state.nodes
        weight = _SCORE_WEIGHTS[self._context.policy]

        def score(row: int) -> float:
            found = self._fit(nodes.at(row))
            return weight * found.score if isinstance(found, group_resources.GroupFit) else 0

        yield "group-resources", scores_by_class(self.equivalence_classes(), feasible, score)

    def _fit(self, node_state: NodeState) -> group_resources.GroupFit | group_resources.GroupRefusal | None:
        """None if the node has no group resources."""
        context = self._context
        group_state = context.state.index(GroupIndex).group_state(node_state)
        if group_state is None:
            return None
        offered, used = group_state
        prefer_used = context.policy is not Policy.SPREAD
        return group_resources.fit(offered, used, self._requests, context.budget, prefer_used=prefer_used)


def _cause(refusal: group_resources.GroupRefusal | None) -> Cause:
    if refusal is None:
        return _NO_GROUP_RESOURCES
    return Cause(CauseCode.GROUP_RESOURCES, refusal.resource, f"have too little {refusal.resource}")
