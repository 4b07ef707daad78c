"""Reads what `moorage why` is asked about, a pod or a workload, and recognises a workload's pods.

Moorage stores hardly any workloads, so their pods are known by their owners and by the labels that controllers write.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from moorage.v1.common_pb2 import ObjectRef
from moorage_cli.options import ParsedType

Json = dict[str, Any]


@dataclass(frozen=True)
class NamedKind:
    """A kind that can be named on the command line."""

    api_version: str
    kind: str
    short_names: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    """The labels and annotations that have its name, on the pods that it does not own directly."""
    name_suffix: str = ""
    """A pattern for what follows its name in their values."""

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @property
    def plural(self) -> str:
        return f"{self.kind.lower()}s"

    def is_spelled(self, text: str) -> bool:
        """Whether kubectl would take the text for this kind, as in "job", "jobs.batch" or "jobs.v1.batch"."""
        name, _, group = text.lower().partition(".")
        in_group = re.sub(r"^v\d\w*\.", "", group) in ("", self.group) or self is POD_GROUP
        return in_group and name in (self.kind.lower(), self.plural, *self.short_names)

    def is_kind_of(self, obj: Json) -> bool:
        """`obj` is a manifest or an owner reference."""
        return obj.get("kind") == self.kind and str(obj.get("apiVersion")).rpartition("/")[0] == self.group

    def owns(self, name: str, pod: Json) -> bool:
        """Whether the pod belongs to the object of this kind and name in its namespace."""
        metadata = pod["metadata"]
        marks, owners = (metadata.get("annotations") or {}) | (metadata.get("labels") or {}), metadata.get(_OWNERS)
        if any(re.fullmatch(re.escape(name) + self.name_suffix, marks.get(key, "")) for key in self.keys):
            return True
        if self is POD_GROUP:
            return bool((pod["spec"].get("schedulingGroup") or {}).get("podGroupName") == name)
        if self is _DEPLOYMENT:
            return _REPLICA_SET.owns(f"{name}-{marks.get('pod-template-hash')}", pod)
        return any(self.is_kind_of(owner) and owner.get("name") == name for owner in owners or ())


_OWNERS = "ownerReferences"
_JOB_NAME = ("batch.kubernetes.io/job-name",)
_JOB_SET_NAME = ("jobset.sigs.k8s.io/jobset-name",)
_KUBEFLOW_NAME = ("training.kubeflow.org/job-name",)
_DEPLOYMENT = NamedKind("apps/v1", "Deployment", ("deploy",))
_REPLICA_SET = NamedKind("apps/v1", "ReplicaSet", ("rs",))

POD = NamedKind("v1", "Pod", ("po",))
POD_GROUP = NamedKind(
    "",
    "PodGroup",
    ("pg", "gang"),
    (
        "scheduling.x-k8s.io/pod-group",
        "scheduling.k8s.io/group-name",
        "pod-group-name",
        "kueue.x-k8s.io/pod-group-name",
        "yunikorn.apache.org/app-id",
        "moorage/gang",
    ),
)
"""Stands for the PodGroups of all schedulers, and for the gangs that only a label names."""
TRAIN_JOB = NamedKind("trainer.kubeflow.org/v1alpha1", "TrainJob", keys=_JOB_SET_NAME)
RUNTIMES = tuple(NamedKind(TRAIN_JOB.api_version, kind) for kind in ("ClusterTrainingRuntime", "TrainingRuntime"))
"""The kinds that define a TrainJob's pods. The first is the default."""
# Kubernetes' own Job comes before Volcano's, so that "job" means the former.
WORKLOADS = (
    _DEPLOYMENT,
    _REPLICA_SET,
    NamedKind("v1", "ReplicationController", ("rc",)),
    NamedKind("apps/v1", "StatefulSet", ("sts",)),
    NamedKind("batch/v1", "Job", keys=_JOB_NAME),
    NamedKind("batch/v1", "CronJob", ("cj",), _JOB_NAME, "-[0-9]{8,}"),
    NamedKind("batch.volcano.sh/v1alpha1", "Job", ("vcjob", "vj"), ("volcano.sh/job-name",)),
    NamedKind("jobset.x-k8s.io/v1alpha2", "JobSet", ("js",), _JOB_SET_NAME),
    NamedKind("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", ("lws",), ("leaderworkerset.sigs.k8s.io/name",)),
    *(
        NamedKind("kubeflow.org/v1", kind, keys=_KUBEFLOW_NAME)
        for kind in ("PyTorchJob", "TFJob", "XGBoostJob", "PaddleJob", "JAXJob")
    ),
    NamedKind("kubeflow.org/v2beta1", "MPIJob", keys=_KUBEFLOW_NAME),
    TRAIN_JOB,
    NamedKind("ray.io/v1", "RayCluster", keys=("ray.io/cluster",)),
    *(
        NamedKind("ray.io/v1", kind, keys=("ray.io/cluster",), name_suffix="(-raycluster)?-[a-z0-9]{5}")
        for kind in ("RayJob", "RayService")
    ),
)


@dataclass(frozen=True)
class Subject:
    """A pod or a workload, as the command line names it. The namespace is empty if it was not given."""

    kind: NamedKind | None
    """Without one, it is the pod of that name or, if there is none, any workload."""
    namespace: str
    name: str
    kind_as_written: str = ""
    """The first part of KIND/NAME, which could also be the namespace of a pod."""

    def __str__(self) -> str:
        """As the command line takes it."""
        if self.kind is None:
            return f"{self.namespace}/{self.name}"
        name = self.kind.kind.lower()
        return f"{name if _kind_spelled(name) is self.kind else self.kind.short_names[0]}/{self.namespace}/{self.name}"

    def owns(self, pod: Json) -> bool:
        """Whether the pod, which is in its namespace, belongs to this workload."""
        return any(kind.owns(self.name, pod) for kind in ((self.kind,) if self.kind else (*WORKLOADS, POD_GROUP)))

    def uses(self, obj: ObjectRef) -> bool:
        """Whether this object of a dump may be read to judge the workload."""
        kinds, kind = [each.kind for each in ((self.kind,) if self.kind else WORKLOADS)], obj.kind.partition(".")[0]
        is_runtime = self.kind is TRAIN_JOB and any(kind == runtime.kind for runtime in RUNTIMES)
        return is_runtime or (kind in kinds and obj.name == self.name)


def is_workload(document: Json) -> bool:
    return any(kind.is_kind_of(document) for kind in WORKLOADS)


def _kind_spelled(text: str) -> NamedKind | None:
    return next((each for each in (POD, POD_GROUP, *WORKLOADS) if each.is_spelled(text)), None)


def _parse_subject(text: str) -> Subject | None:
    *prefixes, name = parts = text.split("/")
    if not all(parts) or len(parts) > 3:
        return None
    kind = _kind_spelled(prefixes[0]) if prefixes else None
    if len(prefixes) == 2:
        return Subject(kind, prefixes[1], name) if kind else None
    return Subject(kind, "", name, prefixes[0]) if kind else Subject(None, "".join(prefixes), name)


SUBJECT = ParsedType(
    "[kind/][namespace/]name",
    _parse_subject,
    "NAMESPACE/NAME or NAME for a pod, and KIND/NAMESPACE/NAME or KIND/NAME for a workload such as a job or jobset",
)
