"""Volcano's PodGroup, with the minimums of its tasks, its subgroup policies and its network topology."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.selectors import label_selector
from moorage_server.model.base import Json
from moorage_server.model.custom_resources import VolcanoPodGroup
from moorage_server.model.errors import quote
from moorage_server.model.pods import Pod
from moorage_server.model.selectors import LabelSelector
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.markings.base import MarkedGang, Marking
from moorage_server.plugins.gangs.markings.controllers import in_order, workload_name
from moorage_server.plugins.gangs.markings.pod_values import agreeing, count, malformed
from moorage_server.plugins.gangs.members import NO_LEVELS, Member, group_of_groups, group_of_pods, split, with_levels
from moorage_server.plugins.gangs.nesting import nest
from moorage_server.plugins.gangs.topology import GroupLevels, hypernode_levels

_GROUP_ANNOTATIONS = ("scheduling.k8s.io/group-name", "scheduling.volcano.sh/group-name")
_MIN_MEMBER = "scheduling.volcano.sh/group-min-member"
_MODE, _TIER = "volcano.sh/network-topology-mode", "volcano.sh/network-topology-highest-tier"
_TASK = "volcano.sh/task-spec"
_SPEC_FIELDS = frozenset(
    {"minMember", "minTaskMember", "minResources", "queue", "priorityClassName", "networkTopology", "subGroupPolicy"}
)
_POLICY_FIELDS = frozenset(
    {"name", "labelSelector", "matchLabelKeys", "subGroupSize", "minSubGroups", "networkTopology"}
)


class Volcano(Marking):
    noun, key_prefix = "Volcano PodGroup", "volcano/"
    annotations = (*_GROUP_ANNOTATIONS, _MIN_MEMBER, _MODE, _TIER)

    def gang_name(self, pod: Pod) -> str:
        return _group_name(pod) or workload_name(pod, replicas_together=True)

    def read(self, gang: MarkedGang) -> Group:
        spec = gang.spec(VolcanoPodGroup) if _group_name(gang.sample) else _spec_from_annotations(gang.declaring)
        spec.allow_only(_SPEC_FIELDS)
        minimum, by_task = spec.integer("minMember", default=0), spec.child("minTaskMember")
        tasks = {str(task): by_task.integer(task) for task in by_task.values}
        policies = [_read_policy(each, gang) for each in spec.children("subGroupPolicy")]
        spec.require_unique("subGroupPolicy", [policy.name for policy in policies])
        # Volcano disregards the tasks' minimums if they add up to more than the whole.
        root = _divided(gang, policies, tasks if sum(tasks.values()) <= minimum else {}, minimum)
        root.priority = gang.priority_of_class(spec.text("priorityClassName"))
        return gang.declared(with_levels(root, _levels(spec, gang)))


@dataclass(frozen=True, slots=True, eq=False)
class _Policy:
    """An entry of subGroupPolicy. Selected pods with equal values of `keys` are one subgroup."""

    name: str
    selector: LabelSelector | None
    keys: tuple[str, ...]
    size: int
    min_subgroups: int
    levels: GroupLevels

    def selects(self, pod: Pod) -> bool:
        labels = pod.meta.labels
        if self.selector is None:
            return bool(self.keys) and all(map(labels.get, self.keys))
        return self.selector.matches(labels) and all(map(labels.get, self.keys))

    def group(self, members: Sequence[Member]) -> Group:
        name = f"subGroupPolicy {quote(self.name)}"
        parts = split(in_order(members), lambda pod: "-".join(pod.meta.labels[key] for key in self.keys))
        subgroups = [
            group_of_pods(f"subgroup {values} of {name}" if values else name, part, self.size, self.levels)
            for values, part in parts.items()
        ]
        return group_of_groups(name, subgroups, min_subgroups=self.min_subgroups)


def _group_name(pod: Pod) -> str:
    return next(filter(None, map(pod.meta.annotations.get, _GROUP_ANNOTATIONS)), "")


def _spec_from_annotations(pods: Sequence[Pod]) -> Fields:
    """The spec of the PodGroup that Volcano's controller will make for pods that have none yet."""
    pod = agreeing(pods, _MIN_MEMBER, _MODE, _TIER)
    annotations = pod.meta.annotations
    if (mode := annotations.get(_MODE, "hard")) not in ("hard", "soft"):
        raise malformed(pod, _MODE, f"{quote(mode)} is not a mode", "use hard or soft")
    spec: Json = {"minMember": count(pod, _MIN_MEMBER, low=0, default=1)}
    if _MODE in annotations or _TIER in annotations:
        tier = count(pod, _TIER, low=0) if _TIER in annotations else None
        spec["networkTopology"] = {"mode": mode, "highestTierAllowed": tier}
    return Fields(spec)


def _read_policy(policy: Fields, gang: MarkedGang) -> _Policy:
    policy.allow_only(_POLICY_FIELDS)
    return _Policy(
        policy.required_text("name"),
        policy.optional("labelSelector", label_selector),
        policy.texts("matchLabelKeys"),
        policy.integer("subGroupSize", 1, default=1),
        policy.integer("minSubGroups", default=0),
        _levels(policy, gang),
    )


def _levels(parent: Fields, gang: MarkedGang) -> GroupLevels:
    if not parent.has("networkTopology") or not gang.needs_levels:
        return NO_LEVELS
    network = parent.child("networkTopology")
    network.allow_only({"mode", "highestTierAllowed", "highestTierName"})
    tier, tier_name = network.optional_integer("highestTierAllowed"), network.text("highestTierName")
    if tier is not None and tier_name:
        network.refuse(None, "sets highestTierAllowed and highestTierName", "keep one of them")
    hard = network.enum("mode", ("hard", "soft"), "hard") == "hard"
    return hypernode_levels(gang.context, hard=hard, tier=tier, tier_name=tier_name)


def _divided(gang: MarkedGang, policies: Sequence[_Policy], tasks: dict[str, int], minimum: int) -> Group:
    """The gang with a subgroup for each task that has a minimum, and within those for each policy."""
    members = gang.members
    if not any(tasks.values()):
        return _by_policy("", members, policies, minimum)
    by_task = split(members, lambda pod: pod.meta.annotations.get(_TASK) or pod.meta.labels.get(_TASK, ""))
    by_task = {task: [] for task in tasks} | by_task
    used = {task: {_policy_of(each.pod, policies) for each in part} for task, part in by_task.items()}
    each_in_one_task = all(sum(policy in each for each in used.values()) == 1 for policy in policies)
    parts = []
    for task, part in by_task.items():
        own = [policy for policy in policies if each_in_one_task and policy in used[task]]
        parts.append(_by_policy(f"task {quote(task)}", part, own, tasks.get(task, 0)))
    root = group_of_groups(gang.title, parts, minimum)
    if each_in_one_task:
        return root
    by_policy = _by_policy(gang.title, members, policies, minimum)
    return nest([by_policy, root], gang.context.state.nodes) if gang.pending else by_policy


def _by_policy(name: str, members: Sequence[Member], policies: Sequence[_Policy], minimum: int) -> Group:
    if not policies:
        return group_of_pods(name, in_order(members), minimum)
    parts = split(members, lambda pod: _policy_of(pod, policies))
    subgroups = [policy.group(parts.get(policy, [])) for policy in policies]
    if None in parts:
        subgroups.append(group_of_pods("the pods in no subgroup", parts[None], 0))
    return group_of_groups(name, subgroups, minimum)


def _policy_of(pod: Pod, policies: Sequence[_Policy]) -> _Policy | None:
    return next((policy for policy in policies if policy.selects(pod)), None)
