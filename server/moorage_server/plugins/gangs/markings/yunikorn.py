"""YuniKorn's task groups. One pod of an application lists them all, so the others need not exist yet."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from hashlib import blake2b
from typing import NamedTuple

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.metadata import read_annotations, read_labels
from moorage_server.manifests.resources import read_resource_list
from moorage_server.model.base import Json
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.pods import Pod
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.markings.base import MarkedGang, Marking
from moorage_server.plugins.gangs.markings.placeholders import check_placeholder_count, placeholder
from moorage_server.plugins.gangs.markings.pod_values import agreeing, json_list, malformed
from moorage_server.plugins.gangs.members import group_of_groups, group_of_pods, split

_PREFIX = "yunikorn.apache.org/"
_APPLICATION, _TASK_GROUP, _TASK_GROUPS = _PREFIX + "app-id", _PREFIX + "task-group-name", _PREFIX + "task-groups"
_POD_FIELDS = ("nodeSelector", "tolerations", "affinity", "topologySpreadConstraints")
_MAX_TASK_GROUPS = 1000


class _TaskGroup(NamedTuple):
    name: str
    minimum: int
    template: Json


class YuniKorn(Marking):
    noun, key_prefix = "YuniKorn application", "yunikorn/"
    annotations = (_TASK_GROUP, _TASK_GROUPS)

    def gang_name(self, pod: Pod) -> str:
        labels = pod.meta.labels
        named = labels.get(_APPLICATION) or pod.meta.annotations.get(_APPLICATION) or labels.get("applicationId")
        return named or labels.get("spark-app-selector") or f"yunikorn-{pod.meta.namespace}-autogen"

    def read(self, gang: MarkedGang) -> Group | None:
        task_groups = _task_groups(gang)
        if not task_groups:
            return None
        parts = split(gang.members, _task_group_name)
        # As in YuniKorn, the minimums apply only until the application has started.
        running = bool(gang.pending) and _has_started(gang)
        subgroups = [
            group_of_pods(f"task group {quote(each.name)}", parts.pop(each.name, []), 0 if running else each.minimum)
            for each in task_groups
        ]
        for name, members in parts.items():
            if name and members[0].is_pending:
                raise malformed(
                    members[0].pod, _TASK_GROUP, f"{quote(name)} is not in {_TASK_GROUPS}", "name one that is"
                )
            subgroups.append(group_of_pods("the pods in no task group", members, 0 if running else None))
        minimum = sum(each.min_pods for each in subgroups)
        return gang.declared(subgroups[0] if len(subgroups) == 1 else group_of_groups("", subgroups, minimum))

    def placeholders(self, gang: MarkedGang, groups: Sequence[Group]) -> list[Pod]:
        if _has_started(gang):
            return []
        parts = split(gang.members, _task_group_name)
        missing = [(each, max(each.minimum - len(parts.get(each.name, ())), 0)) for each in _task_groups(gang)]
        check_placeholder_count(sum(count for _, count in missing), gang.title)
        return [pod for each, count in missing for pod in _placeholders(each, count, gang)]

    def slot(self, pod: Pod) -> Hashable:
        return _task_group_name(pod)


def _task_group_name(pod: Pod) -> str:
    return pod.meta.annotations.get(_TASK_GROUP, "")


def _has_started(gang: MarkedGang) -> bool:
    return any(member.node and not member.succeeded for member in gang.members)


def _task_groups(gang: MarkedGang) -> list[_TaskGroup]:
    """As the pending members list them, or else as the first other member does."""
    pods = [pod for pod in gang.pending if _TASK_GROUPS in pod.meta.annotations]
    pods = pods or [member.pod for member in gang.members if _TASK_GROUPS in member.pod.meta.annotations][:1]
    if not pods:
        return []
    task_groups = json_list(agreeing(pods, _TASK_GROUPS), _TASK_GROUPS, _MAX_TASK_GROUPS, _read_task_group)
    if len({each.name for each in task_groups}) < len(task_groups):
        raise malformed(pods[0], _TASK_GROUPS, "has two task groups of one name", "rename one")
    return task_groups


def _read_task_group(entry: Fields) -> _TaskGroup:
    entry.allow_only({"name", "minMember", "minResource", "labels", "annotations", *_POD_FIELDS})
    entry.require("minResource")
    read_resource_list(entry.child("minResource"))  # This only validates it.
    amounts = entry.child("minResource").values
    container = {"name": "placeholder", "resources": {"requests": amounts, "limits": amounts}}
    metadata = {
        "labels": read_labels(entry.child("labels")),
        "annotations": read_annotations(entry.child("annotations")),
    }
    template = {"metadata": metadata, "spec": {"containers": [container], **entry.subset(_POD_FIELDS).values}}
    return _TaskGroup(entry.required_text("name"), entry.integer("minMember", 1), template)


def _placeholders(task_group: _TaskGroup, count: int, gang: MarkedGang) -> list[Pod]:
    application, metadata = gang.ids[0].name, task_group.template["metadata"]
    annotations = {**metadata["annotations"], _APPLICATION: application, _TASK_GROUP: task_group.name}
    template = {**task_group.template, "metadata": {"labels": dict(metadata["labels"]), "annotations": annotations}}
    # The application's and the task group's names need not be valid in a pod's name.
    prefix = (
        f"{gang.pending[0].meta.name[:200].rstrip('.')}-{blake2b(task_group.name.encode(), digest_size=3).hexdigest()}"
    )
    try:
        return [placeholder(f"{prefix}-{number}", template, gang.pending[0]) for number in range(count)]
    except InvalidInput as error:
        raise InvalidInput(f"task group {quote(task_group.name)}: {error.field}", error.problem, error.fix) from None
