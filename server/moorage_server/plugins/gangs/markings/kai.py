"""KAI's PodGroup with its tree of subgroups, and the annotations from which KAI would write one."""

from __future__ import annotations

from collections.abc import Sequence

from moorage_server.manifests.fields import Fields
from moorage_server.model.custom_resources import KaiPodGroup, KaiTopology
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.pods import Pod
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.markings import controllers
from moorage_server.plugins.gangs.markings.base import MarkedGang, Marking
from moorage_server.plugins.gangs.markings.pod_values import agreeing, count, malformed
from moorage_server.plugins.gangs.markings.slices import SliceRule, slices_of
from moorage_server.plugins.gangs.members import NO_LEVELS, Member, group_of_groups, group_of_pods, split
from moorage_server.plugins.gangs.topology import GroupLevels, find_levels

_PREFIX = "kai.scheduler/"
_GROUP, _SUBGROUP = "pod-group-name", _PREFIX + "subgroup-name"
_TOPOLOGY, _SEGMENT_SIZE = _PREFIX + "topology", _PREFIX + "segment-size"
_PLACEMENTS, _SEGMENT_PLACEMENTS = (
    (f"{prefix}topology-required-placement", f"{prefix}topology-preferred-placement")
    for prefix in (_PREFIX, _PREFIX + "segment-")
)
_CONSTRAINT_FIELDS = ("topology", "requiredTopologyLevel", "preferredTopologyLevel")
_GROUP_FIELDS = frozenset({"minMember", "minSubGroup", "topologyConstraint"})
_SPEC_FIELDS = _GROUP_FIELDS | {
    "subGroups", "queue", "priorityClassName", "preemptibility", "preemptionDelay", "markUnschedulable",
    "schedulingBackoff", "stalenessGracePeriod", "parallelism", "completions", "backoffLimit",
}  # fmt: skip
_MAX_DEPTH = 8


class Kai(Marking):
    noun, key_prefix = "KAI PodGroup", "kai/"
    annotations = (_GROUP, _SEGMENT_SIZE, *_PLACEMENTS)

    def gang_name(self, pod: Pod) -> str:
        return pod.meta.annotations.get(_GROUP) or controllers.workload_name(pod)

    def read(self, gang: MarkedGang) -> Group:
        if gang.sample.meta.annotations.get(_GROUP):
            spec = gang.spec(KaiPodGroup)
        else:
            constraint = _constraint(agreeing(gang.declaring, *_PLACEMENTS), _PLACEMENTS)
            spec = Fields({"minMember": len(gang.members), "topologyConstraint": constraint.values})
        spec.allow_only(_SPEC_FIELDS)
        root = _Subgroups(spec, gang).root() if spec.children("subGroups") else _segmented(spec, gang)
        root.priority = gang.priority_of_class(spec.text("priorityClassName"))
        root.preemptible = spec.text("preemptibility") != "non-preemptible"
        return gang.declared(root)


class _Subgroups:
    """Builds the tree from the list in spec.subGroups, each of whose entries may name a parent."""

    def __init__(self, spec: Fields, gang: MarkedGang) -> None:
        self._spec, self._gang = spec, gang
        self._members = split(gang.members, lambda pod: pod.meta.labels.get(_SUBGROUP, ""))
        self._children: dict[str, list[Fields]] = {}
        entries = spec.children("subGroups")
        spec.require_unique("subGroups", [entry.required_text("name") for entry in entries])
        for entry in entries:
            entry.allow_only(_GROUP_FIELDS | {"name", "parent"})
            self._children.setdefault(entry.text("parent"), []).append(entry)

    def root(self) -> Group:
        root = self._group("", self._spec, NO_LEVELS, 0)
        if unreached := next(iter(self._children.values()), None):
            problem = f"{quote(unreached[0].text('parent'))} is no subgroup, or leads in a circle"
            unreached[0].refuse("parent", problem, "name another entry of subGroups")
        for name, members in self._members.items():
            if members[0].is_pending:
                problem = f"{quote(name)} is not an innermost subgroup of {self._gang.title}" if name else "is missing"
                subject = f"Pod {members[0].pod.meta.key}"
                raise InvalidInput(f"label {_SUBGROUP}", problem, "name one of spec.subGroups", subject)
        return root

    def _group(self, name: str, entry: Fields, above: GroupLevels, depth: int) -> Group:
        if depth > _MAX_DEPTH:
            entry.refuse("parent", f"nests subgroups more than {_MAX_DEPTH} deep", "flatten them")
        title, minimum = f"subgroup {quote(name)}", entry.integer("minMember", default=0)
        levels = _levels(entry.child("topologyConstraint"), self._gang, above)
        children = self._children.pop(name, [])
        min_subgroups = entry.optional_integer("minSubGroup", high=len(children))
        if not children:
            return group_of_pods(title, controllers.in_order(self._members.pop(name, [])), minimum, levels)
        inner = levels if levels.topology else above
        subgroups = [self._group(each.text("name"), each, inner, depth + 1) for each in children]
        return group_of_groups(title, subgroups, minimum, levels, min_subgroups=min_subgroups)


def _segmented(spec: Fields, gang: MarkedGang) -> Group:
    """A gang without subGroups. Its pods may still ask for segments."""
    minimum, levels = max(spec.integer("minMember", default=0), 1), _levels(spec.child("topologyConstraint"), gang)
    if spec.integer("minSubGroup", default=0):
        spec.refuse("minSubGroup", "is given without subGroups", "add them, or use minMember")
    parts = split(
        gang.members, lambda pod: _SEGMENT_SIZE in pod.meta.annotations and (controllers.role_of(pod) or "pods")
    )
    if not any(parts):
        return group_of_pods("", controllers.in_order(gang.members), minimum, levels)
    subgroups = [group_of_pods("the pods in no segment", parts.pop(False), 0)] if False in parts else []
    for role, members in parts.items():
        subgroups += _segments(f"the {role}", members, gang, levels)
    return group_of_groups("", subgroups, minimum, levels, min_subgroups=0, ranked=True)


def _segments(name: str, members: Sequence[Member], gang: MarkedGang, above: GroupLevels) -> list[Group]:
    pod = agreeing([member.pod for member in members], _SEGMENT_SIZE, *_SEGMENT_PLACEMENTS)
    ranked = controllers.by_rank(members, controllers.ranks_of(members))
    if ranked is None:
        fix = "give each pod a distinct index, such as the label training.kubeflow.org/replica-index"
        raise malformed(pod, _SEGMENT_SIZE, "needs the pods' indexes, and some are missing or repeated", fix)
    rule = SliceRule(count(pod, _SEGMENT_SIZE), _levels(_constraint(pod, _SEGMENT_PLACEMENTS), gang, above))
    return slices_of(name, ranked, [rule], ranked=True, noun="segment")


def _constraint(pod: Pod, placements: Sequence[str]) -> Fields:
    """The topologyConstraint that a pod's annotations stand for."""
    return Fields(dict(zip(_CONSTRAINT_FIELDS, map(pod.meta.annotations.get, (_TOPOLOGY, *placements)), strict=True)))


def _levels(constraint: Fields, gang: MarkedGang, above: GroupLevels = NO_LEVELS) -> GroupLevels:
    if not gang.needs_levels:
        return NO_LEVELS
    constraint.allow_only(set(_CONSTRAINT_FIELDS))
    name, required, preferred = map(constraint.text, _CONSTRAINT_FIELDS)
    return find_levels(gang.context, required, preferred, name=name, kind=KaiTopology, parent=above)
