"""Finds out why each pending pod does not fit, for the report page.

It asks the server with Allocate, a dry run of scheduling. Pods that scheduling cannot tell apart, such as the
replicas of a Deployment, form a group that needs only one call. A gang's pods (those of one PodGroup, which are
placed all or none) are one group, and are sent together.
"""

# ruff: noqa: RUF012  # msgspec copies an empty default.
from __future__ import annotations

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

from moorage import Client, DeadlineExceeded, InvalidArgument, ResourceExhausted
from moorage.v1 import decision_pb2 as pb
from moorage.v1.snapshot_pb2 import POD_STATUS_HELD, POD_STATUS_PENDING, SnapshotResponse
from moorage_cli.gpus import PageStruct, natural_sort_key
from moorage_cli.output.text import reason_for_node_count

Json = dict[str, Any]
PendingVerdict = Literal["fits", "refused", "undecided", "error", "unasked"]
"""The page's scripts read these. "unasked" is for pods that were not sent to the server, because of a limit."""

TIME_LIMIT_SECONDS = 30
_VERDICTS: dict[int, PendingVerdict] = {
    pb.OUTCOME_PLACED: "fits",
    pb.OUTCOME_ALREADY_PLACED: "fits",
    pb.OUTCOME_UNSCHEDULABLE: "refused",
    pb.OUTCOME_UNDECIDED: "undecided",
}
# Labels and annotations that controllers set differently on each replica.
_PER_REPLICA_KEYS = {
    "apps.kubernetes.io/pod-index",
    "batch.kubernetes.io/job-completion-index",
    "statefulset.kubernetes.io/pod-name",
}
# These often differ between replicas too. Only what `_mount_features` takes from them affects scheduling.
_IRRELEVANT_CONTAINER_FIELDS = {"args", "command", "env", "envFrom", "volumeMounts"}
_IRRELEVANT_VOLUME_TYPES = {"configMap", "downwardAPI", "emptyDir", "projected", "secret"}


class PendingGroup(PageStruct):
    """Equivalent pending pods, with the server's answer for them."""

    pods: list[str]
    verdict: PendingVerdict
    gang: bool = False
    message: str = ""
    node: str = ""
    """The node that they would get, if they fit."""
    steps: list[tuple[int, str]] = []
    """The reasons why they do not fit, each with the number of nodes that it rules out."""
    misses: list[tuple[str, list[str]]] = []
    """The nodes on which they come closest to fitting, each with all that fails there."""


def explain_pending_pods(client: Client, snapshot: SnapshotResponse, limit: int) -> list[PendingGroup]:
    """Asks about the largest groups first. After `limit` calls or the time limit, the rest form one "unasked" group."""

    def largest_first(group: tuple[list[str], list[Json]]) -> tuple[int, list[str | int]]:
        names, _ = group
        return -len(names), natural_sort_key(names[0])

    explained: list[PendingGroup] = []
    unexplained: list[str] = []
    groups = sorted(_equivalent_pods(client, snapshot), key=largest_first)
    deadline = time.monotonic() + TIME_LIMIT_SECONDS
    for names, pods in groups:
        if len(explained) < limit and time.monotonic() < deadline:
            explained.append(_explain_group(client, names, pods))
        else:
            unexplained += names
    # The groups that do not fit are shown first.
    explained.sort(key=lambda group: group.verdict == "fits")
    return [*explained, PendingGroup(unexplained, "unasked")] if unexplained else explained


def _equivalent_pods(client: Client, snapshot: SnapshotResponse) -> Iterator[tuple[list[str], list[Json]]]:
    """For each group: the names of its pending pods, and the manifests to send (one, or a gang's unbound members)."""
    pending = {(pod.namespace, pod.name) for pod in snapshot.pods if pod.status == POD_STATUS_PENDING}
    # A held pod has a Moorage reservation, but is not bound yet.
    unbound = pending | {(pod.namespace, pod.name) for pod in snapshot.pods if pod.status == POD_STATUS_HELD}
    allocated = {(claim.namespace, claim.name) for claim in snapshot.claims if claim.allocation_json}
    for namespace in sorted({namespace for namespace, _ in pending}):
        by_key: dict[str, list[Json]] = defaultdict(list)
        for stored in client.list_objects("Pod", namespace=namespace):
            pod = json.loads(stored.text)
            if (namespace, _name(pod)) in unbound:
                by_key[json.dumps(_equivalence_key(pod, namespace, allocated), sort_keys=True)].append(pod)
        for pods in by_key.values():
            pods.sort(key=lambda pod: natural_sort_key(_name(pod)))
            if waiting := [pod for pod in pods if (namespace, _name(pod)) in pending]:
                yield (
                    [f"{namespace}/{_name(pod)}" for pod in waiting],
                    pods if _scheduling_group(pods[0]) else waiting[:1],
                )


def _equivalence_key(pod: Json, namespace: str, allocated_claims: set[tuple[str, str]]) -> object:
    """The parts of a pod that can affect where it fits. Pods with equal keys get the same answer."""
    if gang := _scheduling_group(pod):
        return gang
    spec, status = _without(pod["spec"], {"hostname"}), pod.get("status") or {}
    for field in ("containers", "initContainers"):
        spec[field] = [_without(container, _IRRELEVANT_CONTAINER_FIELDS) for container in spec.get(field) or ()]
    spec["volumes"] = [volume for volume in spec.get("volumes") or () if _IRRELEVANT_VOLUME_TYPES.isdisjoint(volume)]
    metadata = [_without(pod["metadata"].get(field) or {}, _PER_REPLICA_KEYS) for field in ("labels", "annotations")]
    generated_claims = [*(status.get("resourceClaimStatuses") or ()), status.get("extendedResourceClaimStatus") or {}]
    # An allocated claim or an ephemeral volume of its own can tie a pod to nodes that its replicas are not tied to.
    has_own_claim = any((namespace, claim.get("resourceClaimName")) in allocated_claims for claim in generated_claims)
    has_own_volume = any("ephemeral" in volume for volume in spec["volumes"])
    own_name = _name(pod) if has_own_claim or has_own_volume else ""
    progress = [len(generated_claims), "deletionTimestamp" in pod["metadata"], status.get("nominatedNodeName")]
    return [spec, metadata, progress, own_name, _mount_features(pod["spec"])]


def _mount_features(spec: Json) -> object:
    """The parts of volume mounts and projected volumes that need a feature which a node must declare."""
    containers = [*(spec.get("initContainers") or ()), *(spec.get("containers") or ())]
    mounts = [mount for container in containers for mount in container.get("volumeMounts") or ()]
    projected = [volume.get("projected") or {} for volume in spec.get("volumes") or ()]
    certificates = [source.get("podCertificate") for each in projected for source in each.get("sources") or ()]
    key_types = sorted(str(each.get("keyType")) for each in certificates if each)
    return [any(mount.get("bindMountOptions") for mount in mounts), key_types]


def _explain_group(client: Client, names: list[str], pods: list[Json]) -> PendingGroup:
    gang = bool(_scheduling_group(pods[0]))
    try:
        decisions = client.allocate(pods).decisions
    except (InvalidArgument, ResourceExhausted) as error:
        return PendingGroup(names, "error", gang=gang, message=str(error))
    except DeadlineExceeded as error:
        return PendingGroup(names, "undecided", gang=gang, message=str(error))
    not_placed = [decision for decision in decisions if _VERDICTS.get(decision.outcome) != "fits"]
    decision = not_placed[0] if not_placed else decisions[0]
    steps = [
        (reason.nodes, reason_for_node_count(reason.nodes, reason.message))
        for reason in decision.reasons
        if reason.nodes
    ]
    pod_message = "; ".join(reason.message for reason in decision.reasons if not reason.nodes)
    misses = [(miss.node, [failure.message for failure in miss.failures]) for miss in decision.near_misses]
    message = pod_message if decision.reasons else decision.message
    verdict = _VERDICTS.get(decision.outcome, "error")
    return PendingGroup(names, verdict, gang=gang, message=message, node=decision.node, steps=steps, misses=misses)


def _name(pod: Json) -> str:
    return str(pod["metadata"]["name"])


def _scheduling_group(pod: Json) -> object:
    return pod["spec"].get("schedulingGroup")


def _without(fields: Json, names: set[str]) -> Json:
    return {name: value for name, value in fields.items() if name not in names}
