"""Group resources."""

from __future__ import annotations

from collections.abc import Iterator

from moorage_server.model.base import KubeObject
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.policy import Policy
from moorage_server.model.reasons import Cause, Code, Reason
from moorage_server.plugins import group_resources as groups
from moorage_server.plugins.base import Assignment, Context, Plugin, scores_by_class
from moorage_server.plugins.group_resources.index import GroupIndex
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Ids, Mask, Scores
from moorage_server.state.holders import name_holders
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeState
from moorage_server.state.records import Hold

_NONE = Cause(Code.GROUP_RESOURCES, "", "have no group resources")
_SCORE_WEIGHTS = {Policy.SPREAD: 10, Policy.PACK: 100, Policy.LEAST_FRAGMENTATION: 1}
"""KubeDevice prefers fuller groups. Under a policy with another aim, that only settles what is otherwise close."""


class GroupResources(Plugin):
    __slots__ = ("_context", "_pod", "_wanted")
    searches = True
    modelled = True

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> GroupResources | None:
        wanted = groups.pod_groups(pod) if pod.meta.annotations else None
        return None if wanted is None else cls(pod, wanted, context)

    @staticmethod
    def indexes(state: ClusterState) -> list[Index]:
        return [GroupIndex(state.nodes, state.holds)]

    @staticmethod
    def check_hold(state: ClusterState, node: NodeState, hold: Hold) -> str | None:
        if not hold.groups:
            return None
        if (found := state.index(GroupIndex).on(node)) is None:
            return f"node {node.name} no longer has group resources"
        offered, used = found
        lost = set(groups.overdrawn(offered, used)) & {name for name, _ in groups.charge(offered, hold.groups)}
        return f"node {node.name} no longer has {min(lost)} for it" if lost else None

    @staticmethod
    def validate(obj: KubeObject) -> None:
        if isinstance(obj, Node):
            groups.node_groups(obj)
        elif isinstance(obj, Pod) and obj.meta.annotations:
            groups.pod_groups(obj)

    def __init__(self, pod: Pod, wanted: groups.PodGroups, context: Context) -> None:
        self._pod, self._wanted, self._context = pod, wanted, context

    def equivalence_classes(self) -> Ids:
        return self._context.state.index(GroupIndex).kinds()

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        yield _NONE, self.equivalence_classes() != 0

    def allocate(self, booking: Assignment) -> Cause | None:
        found = self._fit(booking.node)
        if not isinstance(found, groups.Fit):
            return _cause(found)
        booking.groups = groups.annotation(self._pod, booking.node.name, found.assignment)
        return None

    def explain(self, node: NodeState) -> list[Reason]:
        found = self._fit(node)
        if found is None:
            return [Reason(_NONE, "it has no group resources")]
        if isinstance(found, groups.Fit):
            return []
        book = self._context.state.index(GroupIndex)
        users = {pod.pod.meta.key for pod in node.pods.values() if groups.assignments(book.annotation_of(pod))}
        holders = name_holders([node], lambda pod: pod.meta.key in users)
        return [Reason(_cause(found), found.detail, found.wanted, found.available, holders)]

    def scores(self, feasible: Mask) -> Iterator[tuple[str, Scores]]:
        nodes = self._context.state.nodes
        weight = _SCORE_WEIGHTS[self._context.policy]

        def score(row: int) -> float:
            found = self._fit(nodes.at(row))
            return weight * found.score if isinstance(found, groups.Fit) else 0

        yield "group-resources", scores_by_class(self.equivalence_classes(), feasible, score)

    def _fit(self, node: NodeState) -> groups.Fit | groups.Miss | None:
        context = self._context
        found = context.state.index(GroupIndex).on(node)
        tight = context.policy is not Policy.SPREAD
        return None if found is None else groups.fit(*found, self._wanted, context.budget, tight=tight)


def _cause(miss: groups.Miss | None) -> Cause:
    return _NONE if miss is None else Cause(Code.GROUP_RESOURCES, miss.resource, f"have too little {miss.resource}")
