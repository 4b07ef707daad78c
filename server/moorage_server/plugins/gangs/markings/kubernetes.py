"""Kubernetes' PodGroup, and the CompositePodGroups above it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.policies import read_composite_pod_group
from moorage_server.model.base import KubeObject, object_key
from moorage_server.model.custom_resources import CompositePodGroup
from moorage_server.model.errors import InvalidInput
from moorage_server.model.pods import Pod
from moorage_server.model.policies import PodGroup
from moorage_server.model.reasons import CannotEvaluate, Unschedulable, missing_object
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.lookup import find_object
from moorage_server.plugins.gangs.markings.base import GangId, MarkedGang, Marking
from moorage_server.plugins.gangs.members import Member, group_of_groups, group_of_pods, split
from moorage_server.state.conflict_keys import WriteSet, pod_group_key
from moorage_server.state.index import Index
from moorage_server.state.keys import observed_key

_MAX_DEPTH = 4
_PARENT_FIELD = "parentCompositePodGroupName"


class Kubernetes(Marking):
    noun, key_prefix, built_in = "PodGroup", "", True

    def gang_name(self, pod: Pod) -> str:
        return pod.group

    def related(self, gang: GangId, context: Context) -> list[GangId]:
        names: list[str] = []
        with suppress(InvalidInput, CannotEvaluate, Unschedulable):  # `read` reports it.
            root = _root(context.find(PodGroup, object_key(gang.namespace, gang.name)), context)
            names = [each.meta.name for each in _pod_groups_under(root, context, 1)]
        return [gang, *(gang._replace(name=name) for name in names if name != gang.name)]

    def read(self, gang: MarkedGang) -> Group | None:
        # The scheduling cycle refuses each pod of a PodGroup that is missing or cannot be evaluated.
        try:
            own = gang.context.find(PodGroup, gang.key)
        except Unschedulable:
            return None
        has_priority = own.priority is not None or own.priority_class
        has_effect = own.min_count or own.topology_key or has_priority or own.disrupted_together or not own.preempts
        if not own.parent and (own.unsupported or not has_effect):
            return None
        return _group(_root(own, gang.context), split(gang.members, lambda pod: pod.group), gang, 1)


class ChildIndex(Index):
    """The PodGroups and CompositePodGroups that name each parent."""

    record_types = (PodGroup, CompositePodGroup)

    def __init__(self) -> None:
        self.children: dict[str, dict[tuple[str, str], KubeObject]] = {}
        """By the parent's namespace/name, and then by their kind and namespace/name."""

    def put(self, old: Any, new: Any) -> None:
        if old is not None and (parent := _parent_key(old)):
            del self.children[parent][old.kind, old.meta.key]
            if not self.children[parent]:
                del self.children[parent]
        if new is not None and (parent := _parent_key(new)):
            self.children.setdefault(parent, {})[new.kind, new.meta.key] = new

    def conflict_keys(self, old: Any, new: Any, write_set: WriteSet) -> None:
        if new is not None and (parent := _parent_key(new)) and (old is None or _parent_key(old) != parent):
            write_set.announced.add(_children_key(parent))


def _children_key(parent: str) -> str:
    return pod_group_key(CompositePodGroup.kind, parent)


def _parent_key(obj: KubeObject) -> str:
    name = obj.parent if isinstance(obj, PodGroup) else (obj.document().get("spec") or {}).get(_PARENT_FIELD)
    return object_key(obj.meta.namespace, str(name)) if name else ""


def _root(group: KubeObject, context: Context) -> KubeObject:
    for _ in range(_MAX_DEPTH):
        if not (key := _parent_key(group)):
            return group
        if (parent := find_object(context, CompositePodGroup, key)) is None:
            raise Unschedulable(missing_object(CompositePodGroup.kind, key))
        group = parent
    raise _too_deep(group)


def _too_deep(group: KubeObject) -> CannotEvaluate:
    problem = f"is in a cycle, or in a tree that is more than {_MAX_DEPTH} deep"
    return CannotEvaluate(f"{group.kind} {group.meta.key} {problem}; correct {_PARENT_FIELD}")


def _children(parent: KubeObject, context: Context) -> list[KubeObject]:
    state, key = context.state, parent.meta.key
    supplied = {
        name: obj
        for name, obj in context.supplied.items()
        if isinstance(obj, (PodGroup, CompositePodGroup))
        and obj.meta.key not in state.objects(type(obj))
        and _parent_key(obj) == key
    }
    children = supplied | state.index(ChildIndex).children.get(key, {})
    context.reads.update((_children_key(key), *(observed_key(*name) for name in children)))
    return [children[name] for name in sorted(children)]


def _pod_groups_under(obj: KubeObject, context: Context, depth: int) -> Iterator[KubeObject]:
    if isinstance(obj, PodGroup):
        yield obj
    elif depth < _MAX_DEPTH:
        for child in _children(obj, context):
            yield from _pod_groups_under(child, context, depth + 1)


def _group(obj: KubeObject, members: dict[str, list[Member]], gang: MarkedGang, depth: int) -> Group:
    name = f"{obj.kind} {obj.meta.key}"
    if depth > _MAX_DEPTH:
        raise _too_deep(obj)
    try:
        spec = obj if isinstance(obj, PodGroup) else read_composite_pod_group(Fields(obj.document()), obj.meta)
    except InvalidInput as error:
        raise error.about(name) from None
    if spec.unsupported:
        raise CannotEvaluate(f"Moorage cannot evaluate {', '.join(spec.unsupported)} of {name}")
    levels = gang.label_levels(spec.topology_key)
    # A group without a minimum counts toward its parent's once it has a pod.
    minimum = spec.min_count or int(depth > 1)
    if spec is obj:
        group = group_of_pods(name, members.get(obj.meta.name, []), minimum, levels)
    else:
        children = [_group(child, members, gang, depth + 1) for child in _children(obj, gang.context)]
        group = group_of_groups(name, children, 0, levels, min_subgroups=minimum)
    group.pod_group, group.preempts, group.disrupted_together = obj.meta.key, spec.preempts, spec.disrupted_together
    group.priority = gang.priority_of_class(spec.priority_class) if spec.priority is None else spec.priority
    return group
