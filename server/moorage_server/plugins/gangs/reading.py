"""Reads the gangs that pods are marked with. Reserve, the plans and the explanations all go through here.

A marking is a pod's label, annotation or field that makes it a member of a gang. A pod is held while Reserve keeps
room for it. A placeholder stands for a member that does not exist yet.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from moorage_server.model.errors import InvalidInput
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.index import MemberIndex
from moorage_server.plugins.gangs.markings.base import GangId, MarkedGang
from moorage_server.plugins.gangs.markings.registry import gang_ids, is_marked
from moorage_server.plugins.gangs.members import Member, counted_member, note_shortages
from moorage_server.plugins.gangs.nesting import nest, overlapping
from moorage_server.state.conflict_keys import pod_key

Refusal = CannotEvaluate | Unschedulable


@dataclass(slots=True)
class Gangs:
    """The gangs of a request's pods."""

    roots: list[Group] = field(default_factory=list)
    refused: dict[str, Refusal] = field(default_factory=dict)
    """By pod key, the error for each pod whose gang cannot be read. Its group has the same `impossible_because`."""
    placeholders: dict[str, Pod] = field(default_factory=dict)
    """By key, the pods of the groups that were made from a template."""

    def refuse(self, name: str, pod_group: str, pods: Sequence[Pod], error: Refusal) -> Group:
        """Note the error, and return a group that stands for the pods' gang."""
        self.refused.update({pod.meta.key: error for pod in pods if pod.meta.key not in self.refused})
        return Group(name, list(pods), min_pods=len(pods), pod_group=pod_group, impossible_because=str(error))


def read_gangs(
    pods: Sequence[Pod],
    is_pending: Callable[[Pod], bool],
    context: Context,
    *,
    only_built_in: bool = False,
    requested: Callable[[Gangs], Group] | None = None,
    revisions: Sequence[Callable[[Group], None]] = (),
) -> Gangs:
    """The gangs of these pods. With `only_built_in`, only those that Kubernetes' own API declares.

    `requested` builds the gang that the request itself declares, which then holds all the others. Each of `revisions`
    may change each gang, for a what-if question.
    """
    found = Gangs()
    marked = [pod for pod in pods if is_marked(pod)]
    if not marked and requested is None:
        return found
    pending = {pod.meta.key for pod in marked if is_pending(pod)}
    gangs = _marked_gangs(marked, pending, context, only_built_in)
    groups = _read_all(gangs, found)
    refusals = len(found.refused)
    placeholders = [pod for gang in gangs for pod in _placeholders(gang, groups, found)]
    if placeholders or len(found.refused) > refusals:
        found.placeholders = {pod.meta.key: pod for pod in placeholders}
        gangs = _marked_gangs([*marked, *placeholders], pending | found.placeholders.keys(), context, only_built_in)
        groups = _read_all(gangs, found)
    if requested is None:
        found.roots = [_nested(each, None, found, context) for each in overlapping(groups)]
    else:
        root = requested(found)
        found.roots = [_nested([root, *(group for group in groups if group.all_pods)], root, found, context)]
    for root in found.roots:
        for revise in revisions:
            revise(root)
        note_shortages(root)
    return found


def gang_of_placed(pod: Pod, context: Context) -> Group | None:
    """The gang of a bound or held pod, without its levels. None if it has none, or none that can be read."""
    if not is_marked(pod):
        return None
    groups: list[Group] = []
    for gang in _marked_gangs([pod], (), context, only_built_in=False):
        gang.needs_levels = False
        with suppress(InvalidInput, CannotEvaluate, Unschedulable):
            groups += filter(None, [gang.marking.read(gang)])
    if not groups:
        return None
    first, *others = groups
    for other in others:
        if other.already_counted == first.already_counted:
            first.min_pods = max(first.min_pods, other.min_pods)
    return first


def pending_members(pods: Sequence[Pod], context: Context, *, only_built_in: bool = False) -> list[Pod]:
    """The cluster's other unbound pods of these pods' gangs that wait for the same scheduler, in order of name."""
    index, known = context.state.index(MemberIndex), {pod.meta.key for pod in pods}
    schedulers = {pod.scheduler for pod in pods}
    found: list[Pod] = []
    latest = [pod for pod in pods if is_marked(pod)]
    # A member may be in another gang too, whose members are then needed as well.
    while latest:
        gangs = _marked_gangs(latest, (), context, only_built_in)
        records = (record for gang in gangs for each in gang.ids for record in index.records_of(each))
        unbound = {each.meta.key: each for each in records if isinstance(each, Pod) and _is_waiting(each)}
        latest = [pod for key, pod in unbound.items() if key not in known and pod.scheduler in schedulers]
        known.update(unbound)
        found += latest
    context.reads.update(pod_key(pod.meta.key) for pod in found)
    return sorted(found, key=lambda pod: pod.meta.key)


def _is_waiting(pod: Pod) -> bool:
    return not (pod.node or pod.finished or pod.meta.deleting)


def _marked_gangs(
    pods: Iterable[Pod], pending: Collection[str], context: Context, only_built_in: bool
) -> list[MarkedGang]:
    gangs: dict[GangId, MarkedGang] = {}
    for pod in pods:
        for gang_id in gang_ids(pod):
            if only_built_in and not gang_id.marking.built_in:
                continue
            if (gang := gangs.get(gang_id)) is None:
                ids = gang_id.marking.related(gang_id, context)
                gang = MarkedGang(ids, pod, context, partial(_counted_members, ids, context))
                gangs.update(dict.fromkeys(ids, gang))
            if pod.meta.key in pending:
                gang.pending.append(pod)
    return list(dict.fromkeys(gangs.values()))


def _counted_members(ids: Sequence[GangId], context: Context) -> list[Member]:
    index = context.state.index(MemberIndex)
    members = [member for each in ids for record in index.records_of(each) if (member := counted_member(record))]
    # A pod that was created again under its name may be held while the former one is still there.
    members.sort(key=lambda member: (member.pod.meta.key, not member.succeeded, not member.pod.node, member.node))
    by_key = {member.pod.meta.key: member for member in members}
    context.reads.update(each.conflict_key for each in ids)
    context.reads.update(map(pod_key, by_key))
    return list(by_key.values())


def _placeholders(gang: MarkedGang, groups: Sequence[Group], found: Gangs) -> list[Pod]:
    try:
        return gang.marking.placeholders(gang, groups) if gang.pending else []
    except (InvalidInput, CannotEvaluate, Unschedulable) as error:
        _refuse(gang, found, error)
        return []


def _read_all(gangs: Iterable[MarkedGang], found: Gangs) -> list[Group]:
    return [group for gang in gangs if (group := _read(gang, found)) is not None]


def _read(gang: MarkedGang, found: Gangs) -> Group | None:
    try:
        if earlier := next(filter(None, (found.refused.get(pod.meta.key) for pod in gang.pending)), None):
            raise earlier
        return gang.marking.read(gang)
    except (InvalidInput, CannotEvaluate, Unschedulable) as error:
        return _refuse(gang, found, error) if gang.pending else None


def _refuse(gang: MarkedGang, found: Gangs, error: InvalidInput | Refusal) -> Group:
    refusal = CannotEvaluate(str(error.about(gang.title))) if isinstance(error, InvalidInput) else error
    return found.refuse(gang.title, gang.key, gang.pending, refusal)


def _nested(groups: Sequence[Group], outermost: Group | None, found: Gangs, context: Context) -> Group:
    first = groups[0]
    if len(groups) == 1:
        return first
    try:
        return nest(groups, context.state.nodes, outermost)
    except CannotEvaluate as error:
        pods = {pod.meta.key: pod for group in groups for pod in group.all_pods}
        return found.refuse(first.name, first.pod_group, list(pods.values()), error)
