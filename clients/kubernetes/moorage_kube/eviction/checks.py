"""Finds out whether a held plan can be carried out. It changes nothing: its writes are dry runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from moorage.v1.drain_pb2 import Move
from moorage_kube.api.client import Json, Kubernetes, KubernetesError
from moorage_kube.api.kinds import APIResource
from moorage_kube.api.pods import controller_of, pod_path
from moorage_kube.binding.reservation import name_of
from moorage_kube.eviction.eviction_api import evict, find_pod
from moorage_kube.webhook.writes import PROBE_ANNOTATION, PROBE_STATUS

_DEFAULT_SCHEDULER = "default-scheduler"
_INDEX_FAILURES = "batch.kubernetes.io/job-index-failure-count"
_CONTROLLERS = {
    (each.api_version, each.kind): each
    for each in (
        APIResource("ReplicaSet", "apps/v1", "replicasets"),
        APIResource("StatefulSet", "apps/v1", "statefulsets"),
        APIResource("Job", "batch/v1", "jobs"),
        APIResource("ReplicationController", "v1", "replicationcontrollers"),
    )
}
"""Those whose pod template is known to be at spec.template."""


@dataclass(frozen=True)
class Checks:
    kube: Kubernetes
    reservation_id: str
    scheduler_name: str
    """That of `moorage schedule`."""

    async def obstacles(self, moves: Sequence[Move]) -> list[str]:
        """A sentence for each pod that must not, or cannot, be evicted."""
        evictions = Counter[str]()
        return [f"{name_of(move.pod)}: {why}" for move in moves if (why := await self._why_not(move, evictions))]

    async def _why_not(self, move: Move, evictions: Counter[str]) -> str:
        """`evictions` counts the plan's pods so far, by the path of their controller."""
        pod = await find_pod(self.kube, move.pod)
        if pod is None:
            return "it is gone, or the kubeconfig is for another cluster than the one that Moorage mirrors"
        if why := await self._why_no_replacement_moves(pod, evictions):
            return why
        try:
            await evict(self.kube, move.pod, dry_run=True)
        except KubernetesError as error:
            if error.code in (0, 401, 403):
                raise
            return f"a dry run of its eviction failed. {error}"
        return ""

    async def _why_no_replacement_moves(self, pod: Json, evictions: Counter[str]) -> str:
        """Why the pod would get no replacement, or one that does not go through Moorage."""
        schedulers, owner = {pod["spec"]["schedulerName"]}, controller_of(pod)
        if resource := _CONTROLLERS.get((owner.get("apiVersion", ""), owner.get("kind", ""))):
            about = f"{owner['kind']} {owner['name']}"
            controller = await self.kube.find(path := resource.path(pod["metadata"]["namespace"], owner["name"]))
            if controller is None or "deletionTimestamp" in controller["metadata"]:
                return f"{about} was deleted, so nothing would replace it"
            evictions[path] += 1
            if owner["kind"] == "Job" and (why := _why_job_gives_up(controller, pod, evictions[path])):
                return f"{about} would not replace it, because {why}"
            template = controller["spec"]["template"]["spec"]
            if "nodeName" in template:
                return f"{about} sets spec.nodeName, so its replacement would go through no scheduler"
            # Where the template has the default, admission may have given the pod its scheduler.
            schedulers |= {template["schedulerName"]} - {_DEFAULT_SCHEDULER}
        others = sorted(schedulers - {self.scheduler_name})
        if others and (why := await self._why_no_webhook(pod)):
            fix = f"; if that scheduler is `moorage schedule`, give --scheduler-name {others[0]}"
            return f"{others[0]} may put its replacement straight back, because {why}" + (
                fix if others[0] != _DEFAULT_SCHEDULER else ""
            )
        return ""

    async def _why_no_webhook(self, pod: Json) -> str:
        """Only a write shows whether the webhook is configured for this pod, is up, and does more than audit."""
        metadata = {"name": pod["metadata"]["name"], "annotations": {PROBE_ANNOTATION: self.reservation_id}}
        binding = {"metadata": metadata, "target": {"name": pod["spec"]["nodeName"]}}
        try:
            await self.kube.send("POST", f"{pod_path(pod)}/binding", binding, dryRun="All")
        except KubernetesError as error:
            if error.code == PROBE_STATUS:
                return ""
            # Without the webhook, the API server answers 409: the pod is bound already.
            if error.code != 409:
                return f"a dry run of a binding, to look for `moorage webhook`, failed. {error}"
        return "`moorage webhook` does not guard its binding"


def _why_job_gives_up(job: Json, pod: Json, evictions: int) -> str:
    """A Job counts an evicted pod as failed, unless its podFailurePolicy says otherwise."""
    # A JobSet's Jobs usually have no retries, because the JobSet restarts them all together.
    if controller_of(job).get("kind") == "JobSet":
        return ""
    spec, action = job["spec"], _action_on_eviction(job)
    if action != "Count":
        return "" if action == "Ignore" else f"its podFailurePolicy answers an eviction with {action}"
    if job.get("status", {}).get("failed", 0) + evictions > spec["backoffLimit"]:
        return f"the eviction would exceed its backoffLimit of {spec['backoffLimit']}; raise that first"
    failures_of_index = int(pod["metadata"].get("annotations", {}).get(_INDEX_FAILURES, 0))
    if (limit := spec.get("backoffLimitPerIndex")) is not None and failures_of_index >= limit:
        return f"the eviction would exceed its backoffLimitPerIndex of {limit}"
    return ""


def _action_on_eviction(job: Json) -> str:
    for rule in job["spec"].get("podFailurePolicy", {}).get("rules", ()):
        conditions = rule.get("onPodConditions") or ()
        if any((each["type"], each["status"]) == ("DisruptionTarget", "True") for each in conditions):
            return str(rule["action"])
    return "Count"
