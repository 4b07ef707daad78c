"""Makes the copies of a gang that Headroom places, each as if its workload were submitted under another name."""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from dataclasses import replace
from itertools import count
from typing import Any

import msgspec

from moorage_server.model.base import object_key
from moorage_server.model.pods import Pod
from moorage_server.model.policies import PodGroup
from moorage_server.planning.replacement_pods import pending_manifest, pod_from
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group

_MAX_NAME_PREFIX = 40
_LABELS_OF_ONE_JOB = (
    "batch.kubernetes.io/job-name",
    "job-name",
    "jobset.sigs.k8s.io/job-key",
    "jobset.sigs.k8s.io/jobset-name",
    "leaderworkerset.sigs.k8s.io/group-key",
    "leaderworkerset.sigs.k8s.io/subgroup-key",
    "ray.io/cluster",
    "training.kubeflow.org/job-name",
    "volcano.sh/job-name",
)
"""Controllers give these another value for each job, and exclusive topology rests on that."""


class GangCopier:
    def __init__(self, gang: Group, context: Context) -> None:
        self._gang, self._numbers, self._supplied = gang, count(), dict(context.supplied)
        self.context = replace(context, supplied=self._supplied)
        """The context to place the copies in. It has their PodGroups."""
        self._job_labels = {
            (key, pod.meta.labels[key]) for pod in gang.all_pods for key in _LABELS_OF_ONE_JOB if key in pod.meta.labels
        }

    def next_copy(self) -> Group:
        """Raises CannotEvaluate if a pod cannot be created again."""
        return self._copy_group(self._gang, next(self._numbers))

    def _copy_group(self, group: Group, copy: int) -> Group:
        subgroups = [self._copy_group(each, copy) for each in group.subgroups]
        return replace(group, pods=[self._copy_pod(pod, copy) for pod in group.pods], subgroups=subgroups)

    def _copy_pod(self, pod: Pod, copy: int) -> Pod:
        manifest = pending_manifest(pod, placed=False)
        metadata, spec = manifest["metadata"], manifest["spec"]
        for parent, field in ((metadata, "labels"), (spec, "affinity"), (spec, "topologySpreadConstraints")):
            if field in parent:
                parent[field] = _with_new_values(parent[field], self._job_labels, copy)
        if name := self._copy_pod_group(pod, copy):
            spec["schedulingGroup"] = {"podGroupName": name}
        return pod_from(manifest, _name_of_copy(pod.meta.name, next(self._numbers)))

    def _copy_pod_group(self, pod: Pod, copy: int) -> str:
        """The name of the copy's own PodGroup, which it needs only if that has claims. Empty otherwise."""
        key = object_key(pod.meta.namespace, pod.group)
        group = self.context.state.objects(PodGroup).get(key) or self._supplied.get((PodGroup.kind, key))
        if not isinstance(group, PodGroup) or not group.claims:
            return ""
        name = _new_value(pod.group, copy)
        meta = msgspec.structs.replace(group.meta, name=name, key=object_key(pod.meta.namespace, name), uid="")
        self._supplied[PodGroup.kind, meta.key] = msgspec.structs.replace(group, meta=meta)
        return name


def _name_of_copy(name: str, number: int) -> str:
    return f"{name[:_MAX_NAME_PREFIX].rstrip('-.')}-copy-{number}"


def _new_value(value: str, copy: int) -> str:
    return hashlib.blake2b(f"{value}/{copy}".encode(), digest_size=16).hexdigest()


def _with_new_values(part: Any, labels: Collection[tuple[str, str]], copy: int) -> Any:
    """A part of a manifest with other values for these labels, in maps of labels and in matchExpressions."""

    def new(key: str, value: Any) -> Any:
        is_listed = isinstance(value, str) and (key, value) in labels
        return _new_value(value, copy) if is_listed else _with_new_values(value, labels, copy)

    if isinstance(part, list):
        return [_with_new_values(each, labels, copy) for each in part]
    if not isinstance(part, dict):
        return part
    if "key" in part and isinstance(part.get("values"), list):
        return {**part, "values": [new(part["key"], value) for value in part["values"]]}
    return {key: new(key, value) for key, value in part.items()}
