"""Names the workload that a pod belongs to, such as a Deployment or a JobSet.

Moorage stores hardly any workloads, so it cannot follow ownerReferences upwards. The labels that controllers write on
their pods stand in for that.
"""

from __future__ import annotations

import re

from moorage_server.model.base import Meta

_KIND_BY_LABEL = {
    "jobset.sigs.k8s.io/jobset-name": "JobSet",
    "leaderworkerset.sigs.k8s.io/name": "LeaderWorkerSet",
}
"""The workloads whose pods are controlled by a Job or a StatefulSet in between."""
# A CronJob names each Job after the time for which it was scheduled, in minutes since 1970. These are the years from
# 2019 to 2046, which leaves out names that end in a date.
_JOB_OF_CRON_JOB = re.compile(r"(.+)-(?:2[6-9]|3[0-9])[0-9]{6}")


def workload_of(pod: Meta) -> tuple[str, str]:
    """The kind and name of the outermost workload that the pod shows. Both are empty if it has no controller."""
    owner = next((each for each in pod.owners if each.controller), None)
    if owner is None:
        return "", ""
    for label, kind in _KIND_BY_LABEL.items():
        if name := pod.labels.get(label):
            return kind, name
    if owner.kind == "ReplicaSet" and (template_hash := pod.labels.get("pod-template-hash")):
        name = owner.name.removesuffix(f"-{template_hash}")
        return (owner.kind if name == owner.name else "Deployment"), name
    if owner.kind == "Job" and owner.api_version == "batch/v1":
        if pod.labels.get("training.kubeflow.org/operator-name") == "mpi-operator":
            return "MPIJob", pod.labels.get("training.kubeflow.org/job-name", owner.name)
        if scheduled := _JOB_OF_CRON_JOB.fullmatch(owner.name):
            return "CronJob", scheduled[1]
    return owner.kind, owner.name
