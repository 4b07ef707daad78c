"""Kueue's pod groups, and the annotations of its topology-aware scheduling.

A pod set is the pods of one template. Each has its own level and slices, unless it is in a podset group with another.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import pairwise

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.names import LABEL_KEY
from moorage_server.model.custom_resources import KueueTopology
from moorage_server.model.errors import quote
from moorage_server.model.pods import Pod
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.markings import controllers
from moorage_server.plugins.gangs.markings.base import MarkedGang, Marking
from moorage_server.plugins.gangs.markings.pod_values import agreeing, count, json_list, level, malformed, whole_number
from moorage_server.plugins.gangs.markings.slices import SliceRule, positions_by_domain, slices_of
from moorage_server.plugins.gangs.members import NO_LEVELS, Member, group_of_groups, group_of_pods, split, with_levels
from moorage_server.plugins.gangs.topology import GroupLevels, find_levels

_PREFIX = "kueue.x-k8s.io/"
_GROUP, _TOTAL = _PREFIX + "pod-group-name", _PREFIX + "pod-group-total-count"
_REQUIRED, _PREFERRED, _UNCONSTRAINED = (
    f"{_PREFIX}podset-{each}-topology" for each in ("required", "preferred", "unconstrained")
)
_SLICE_LEVEL, _SLICE_SIZE = _PREFIX + "podset-slice-required-topology", _PREFIX + "podset-slice-size"
_NESTED_SLICES = _SLICE_LEVEL + "-constraints"
_SET_GROUP = _PREFIX + "podset-group-name"
_SET_ANNOTATIONS = (_REQUIRED, _PREFERRED, _UNCONSTRAINED, _SLICE_LEVEL, _SLICE_SIZE, _NESTED_SLICES, _SET_GROUP)
_MAX_NESTED_SLICES = 3


class Kueue(Marking):
    noun, key_prefix = "Kueue pod group", "kueue/"
    labels = (_GROUP,)
    annotations = (_GROUP, _TOTAL, _REQUIRED, _PREFERRED, _SLICE_LEVEL, _SLICE_SIZE, _NESTED_SLICES)

    def gang_name(self, pod: Pod) -> str:
        return _group_name(pod) or controllers.workload_name(pod)

    def read(self, gang: MarkedGang) -> Group:
        if pod := next((pod for pod in gang.pending if _TOTAL in pod.meta.annotations and not _group_name(pod)), None):
            raise malformed(pod, _TOTAL, f"is given without the label {_GROUP}", "add it, with the pod group's name")
        for pod in gang.pending:
            _check_known_annotations(pod)
        # The size of a Job or JobSet is not on its pods, so the members that are known count as all of them.
        total = count(agreeing(gang.declaring, _TOTAL), _TOTAL) if _group_name(gang.sample) else None
        members = gang.members
        if not any(key in member.pod.meta.annotations for member in members for key in _SET_ANNOTATIONS):
            return gang.declared(group_of_pods("", members, total))
        complete = total is not None and len(members) >= total
        pod_sets = list(split(members, _pod_set_key).values())
        by_podset_group: dict[Hashable, list[list[Member]]] = {}
        for number, pod_set in enumerate(pod_sets):
            by_podset_group.setdefault(pod_set[0].pod.meta.annotations.get(_SET_GROUP) or number, []).append(pod_set)
        parts = [_pod_sets_with_level(each, gang, complete) for each in by_podset_group.values()]
        root = parts[0] if len(parts) == 1 else group_of_groups("", parts)
        root.min_pods = total or len(members)
        return gang.declared(root)


def _group_name(pod: Pod) -> str:
    return pod.meta.labels.get(_GROUP) or pod.meta.annotations.get(_GROUP, "")


def pod_set_name(pod: Pod) -> str:
    return pod.meta.annotations.get(_PREFIX + "role-hash") or pod.meta.labels.get(_PREFIX + "podset", "")


def _pod_set_key(pod: Pod) -> Hashable:
    """Without a name, pods of the same shape are one set. What admission adds, such as tolerations, is left out."""
    if name := pod_set_name(pod):
        return name
    annotations = tuple(map(pod.meta.annotations.get, _SET_ANNOTATIONS))
    if not _group_name(pod):
        return controllers.role_of(pod), annotations
    nodes = pod.node_constraints
    return pod.requests, nodes.selector, nodes.required, tuple(claim.name for claim in pod.claims), annotations


def _pod_sets_with_level(pod_sets: Sequence[list[Member]], gang: MarkedGang, complete: bool) -> Group:
    """One pod set, or the sets of a podset group, with the level that they share."""
    samples = [agreeing([member.pod for member in pod_set], *_SET_ANNOTATIONS) for pod_set in pod_sets]
    for each in samples:
        _check_one_mode(each)
    pod = agreeing(samples, _REQUIRED, _PREFERRED)
    levels = _levels(gang, pod, level(pod, _REQUIRED), level(pod, _PREFERRED), NO_LEVELS)
    groups = [_pod_set(pod_set, gang, levels, complete) for pod_set in pod_sets]
    if len(groups) == 1:
        return with_levels(groups[0], levels)
    # The leader has the first rank.
    groups.sort(key=lambda group: group.min_pods)
    name = f"podset group {quote(pod.meta.annotations[_SET_GROUP])}"
    return group_of_groups(name, groups, sum(group.min_pods for group in groups), levels)


def _check_known_annotations(pod: Pod) -> None:
    """An unknown one is misspelled, or from a later Kueue. Either way it may be a hard constraint."""
    for key in pod.meta.annotations:
        if key.startswith(_PREFIX + "podset-") and key not in _SET_ANNOTATIONS:
            known = ", ".join(each.removeprefix(_PREFIX) for each in _SET_ANNOTATIONS)
            raise malformed(pod, key, "is not supported", f"use one of {known}")


def _check_one_mode(pod: Pod) -> None:
    annotations = pod.meta.annotations
    first, *others = [key for key in (_REQUIRED, _PREFERRED, _UNCONSTRAINED) if key in annotations] or [""]
    if others:
        raise malformed(pod, others[0], f"is given together with {first}", "keep one of them")
    if annotations.get(_UNCONSTRAINED, "true").lower() not in ("true", "false", "t", "f", "1", "0"):
        raise malformed(pod, _UNCONSTRAINED, f"{quote(annotations[_UNCONSTRAINED])} is not a boolean", 'write "true"')


def _pod_set(members: list[Member], gang: MarkedGang, levels: GroupLevels, complete: bool) -> Group:
    pod = members[0].pod
    name = f"pod set {quote(name)}" if (name := pod_set_name(pod)) else f"the pod set of {pod.meta.name}"
    ranked = controllers.by_rank(members, _ranks(members))
    sizes = _slice_sizes(pod, members, complete)
    if not sizes:
        return group_of_pods(name, list(ranked.values()) if ranked else members)
    rules = []
    for label, size in sizes:
        around, levels = levels.required, _levels(gang, pod, label, "", levels)
        if around and levels.required and around in levels.topology[levels.topology.index(levels.required) + 1 :]:
            key = _NESTED_SLICES if _NESTED_SLICES in pod.meta.annotations else _SLICE_LEVEL
            raise malformed(
                pod, key, f"{label} is wider than {around.name}, the level around its slices", "swap the levels"
            )
        rules.append(SliceRule(size, levels))
    if ranked is None:
        positions = positions_by_domain(members, rules, gang.context.state.nodes)
    else:
        # The indexes of a pod group may run on from one pod set to the next.
        positions = dict(enumerate(ranked.values())) if complete else ranked
    slices = slices_of(name, positions, rules, ranked=bool(ranked))
    return group_of_groups(name, slices, len(members), ranked=bool(ranked))


def _ranks(members: Sequence[Member]) -> list[int | None]:
    pod = members[0].pod
    label = pod.meta.annotations.get(_PREFIX + "pod-group-pod-index-label") or _PREFIX + "pod-group-pod-index"
    if label in pod.meta.labels:
        ranks = [whole_number(member.pod.meta.labels.get(label)) for member in members]
    else:
        ranks = controllers.ranks_of(members)
    offset = count(pod, _PREFIX + "pod-index-offset", low=0, default=0)
    return [None if rank is None or rank < offset else rank - offset for rank in ranks]


def _slice_sizes(pod: Pod, members: Sequence[Member], complete: bool) -> list[tuple[str, int]]:
    """The level and size of the slices, widest first."""
    annotations = pod.meta.annotations
    if _NESTED_SLICES in annotations:
        if other := next((key for key in (_SLICE_LEVEL, _SLICE_SIZE) if key in annotations), None):
            raise malformed(pod, other, f"is given together with {_NESTED_SLICES}", "keep one of them")
        key, sizes = _NESTED_SLICES, json_list(pod, _NESTED_SLICES, _MAX_NESTED_SLICES, _nested_slice)
    elif _SLICE_LEVEL in annotations:
        one_job = controllers.job_size(members) if controllers.JOB_SET + "job-index" in pod.meta.labels else None
        key, sizes = _SLICE_SIZE, [(level(pod, _SLICE_LEVEL), count(pod, _SLICE_SIZE, default=one_job))]
    elif _SLICE_SIZE in annotations:
        raise malformed(pod, _SLICE_LEVEL, f"is missing, although {_SLICE_SIZE} is given", "name the slices' level")
    else:
        return []
    for whole, size in pairwise([len(members)] * complete + [size for _, size in sizes]):
        if whole % size:
            raise malformed(pod, key, f"{size} does not divide {whole} pods equally", f"use a divisor of {whole}")
    return sizes


def _nested_slice(entry: Fields) -> tuple[str, int]:
    entry.allow_only({"topology", "size"})
    return entry.name("topology", LABEL_KEY), entry.integer("size", 1)


def _levels(gang: MarkedGang, pod: Pod, required: str, preferred: str, parent: GroupLevels) -> GroupLevels:
    if not gang.needs_levels:
        return NO_LEVELS
    return find_levels(gang.context, required, preferred, kind=KueueTopology, pod=pod, parent=parent)
