"""Asks why each pending pod waits. Pods that placement cannot tell apart are asked about once."""

# ruff: noqa: RUF012  # msgspec copies an empty default.
from __future__ import annotations

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

from moorage._client import Client
from moorage._errors import DeadlineExceeded, InvalidArgument, ResourceExhausted
from moorage.v1 import decision_pb2 as pb
from moorage.v1.snapshot_pb2 import POD_STATUS_HELD, POD_STATUS_PENDING, SnapshotResponse
from moorage_cli.report.gpus import Record, natural

Json = dict[str, Any]
Verdict = Literal["fits", "refused", "undecided", "error", "unasked"]

ASKING_SECONDS = 30
_VERDICTS: dict[int, Verdict] = {
    pb.OUTCOME_PLACED: "fits",
    pb.OUTCOME_ALREADY_PLACED: "fits",
    pb.OUTCOME_UNSCHEDULABLE: "refused",
    pb.OUTCOME_UNDECIDED: "undecided",
}
# What controllers and admission vary from one replica to the next.
_REPLICA_KEYS = {
    "apps.kubernetes.io/pod-index",
    "batch.kubernetes.io/job-completion-index",
    "statefulset.kubernetes.io/pod-name",
}
_IDLE_CONTAINER_FIELDS = {"args", "command", "env", "envFrom", "volumeMounts"}
_IDLE_VOLUMES = {"configMap", "downwardAPI", "emptyDir", "projected", "secret"}


class Waiting(Record):
    """Pods that have one answer: that of the first."""

    pods: list[str]
    verdict: Verdict
    gang: bool = False
    message: str = ""
    node: str = ""
    steps: list[tuple[int, str]] = []
    """How many nodes each rule ruled out."""
    misses: list[tuple[str, list[str]]] = []
    """The nearest nodes, with all that fails there."""


def survey(client: Client, state: SnapshotResponse, most: int) -> list[Waiting]:
    """The largest groups first. After `most` questions, or when time is up, the rest are one group, unasked."""
    found: list[Waiting] = []
    unasked: list[str] = []
    groups = sorted(_groups(client, state), key=lambda group: (-len(group[0]), natural(group[0][0])))
    deadline = time.monotonic() + ASKING_SECONDS
    for names, pods in groups:
        if len(found) < most and time.monotonic() < deadline:
            found.append(_ask(client, names, pods))
        else:
            unasked += names
    found.sort(key=lambda each: each.verdict == "fits")
    return [*found, Waiting(unasked, "unasked")] if unasked else found


def _groups(client: Client, state: SnapshotResponse) -> Iterator[tuple[list[str], list[Json]]]:
    """The pending pods of each group, and the manifests to ask with: one of them, or a gang's unbound members."""
    pending = {(pod.namespace, pod.name) for pod in state.pods if pod.status == POD_STATUS_PENDING}
    unbound = pending | {(pod.namespace, pod.name) for pod in state.pods if pod.status == POD_STATUS_HELD}
    allocated = {(claim.namespace, claim.name) for claim in state.claims if claim.allocation_json}
    for namespace in sorted({namespace for namespace, _ in pending}):
        alike: dict[str, list[Json]] = defaultdict(list)
        for stored in client.list_objects("Pod", namespace=namespace):
            pod = json.loads(stored.text)
            if (namespace, _name(pod)) in unbound:
                alike[json.dumps(_likeness(pod, namespace, allocated), sort_keys=True)].append(pod)
        for pods in alike.values():
            pods.sort(key=lambda pod: natural(_name(pod)))
            if waiting := [pod for pod in pods if (namespace, _name(pod)) in pending]:
                yield [f"{namespace}/{_name(pod)}" for pod in waiting], pods if _gang(pods[0]) else waiting[:1]


def _likeness(pod: Json, namespace: str, allocated: set[tuple[str, str]]) -> object:
    if gang := _gang(pod):
        return gang
    spec, status = _without(pod["spec"], {"hostname"}), pod.get("status") or {}
    for field in ("containers", "initContainers"):
        spec[field] = [_without(each, _IDLE_CONTAINER_FIELDS) for each in spec.get(field) or ()]
    spec["volumes"] = [each for each in spec.get("volumes") or () if not _IDLE_VOLUMES.intersection(each)]
    made = [*(status.get("resourceClaimStatuses") or ()), status.get("extendedResourceClaimStatus") or {}]
    has_its_own = any((namespace, each.get("resourceClaimName")) in allocated for each in made) or any(
        "ephemeral" in volume for volume in spec["volumes"]
    )
    marks = [_without(pod["metadata"].get(field) or {}, _REPLICA_KEYS) for field in ("labels", "annotations")]
    return [spec, marks, len(made), "deletionTimestamp" in pod["metadata"], _name(pod) if has_its_own else ""]


def _ask(client: Client, names: list[str], pods: list[Json]) -> Waiting:
    gang = bool(_gang(pods[0]))
    try:
        decisions = client.allocate(pods).decisions
    except (InvalidArgument, ResourceExhausted) as error:
        return Waiting(names, "error", gang, str(error))
    except DeadlineExceeded as error:
        return Waiting(names, "undecided", gang, str(error))
    decision = next((each for each in decisions if _VERDICTS.get(each.outcome) != "fits"), decisions[0])
    steps = [(reason.nodes, reason.message) for reason in decision.reasons if reason.nodes]
    about_the_pod = "; ".join(reason.message for reason in decision.reasons if not reason.nodes)
    misses = [(miss.node, [failure.message for failure in miss.failures]) for miss in decision.near_misses]
    message = about_the_pod if decision.reasons else decision.message
    return Waiting(names, _VERDICTS.get(decision.outcome, "error"), gang, message, decision.node, steps, misses)


def _name(pod: Json) -> str:
    return str(pod["metadata"]["name"])


def _gang(pod: Json) -> object:
    return pod["spec"].get("schedulingGroup")


def _without(fields: Json, names: set[str]) -> Json:
    return {name: value for name, value in fields.items() if name not in names}
