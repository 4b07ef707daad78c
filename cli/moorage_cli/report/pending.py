"""Finds out why each pending pod does not fit, for the report page.

It asks the server with Allocate, a dry run of scheduling. Pods that scheduling cannot tell apart, such as the
replicas of a Deployment, form a group that needs only one call. If the pod that is sent belongs to a gang (pods that
are placed all or none), the server decides its other pending members too, and they are shown together.
"""

# ruff: noqa: RUF012  # msgspec copies an empty default.
from __future__ import annotations

import json
import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import Any, Literal

from moorage import Client, DeadlineExceeded, InvalidArgument, ResourceExhausted
from moorage.v1 import decision_pb2 as pb
from moorage.v1.snapshot_pb2 import POD_STATUS_PENDING, PodState, SnapshotResponse
from moorage_cli.gpus import PageStruct, natural_sort_key, workload_name
from moorage_cli.output.screen import namespaced_name
from moorage_cli.output.text import reason_for_node_count

Json = dict[str, Any]
PendingVerdict = Literal["fits", "refused", "undecided", "error", "unasked"]
"""The page's scripts read these. "unasked" is for pods that were not sent to the server, because of a limit."""

TIME_LIMIT_SECONDS = 30
_PODS_LISTED_PER_CALL = 50
"""About this many pods can be listed in the time that it takes to fetch one by name."""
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
    workload: str = ""
    """The name of their controller, or else of their gang. Empty if they have neither in common."""
    wants_devices: bool = False
    command: str = ""
    """What to run next, for pods that do not fit."""


def explain_pending_pods(
    client: Client, snapshot: SnapshotResponse, limit: int, source: Sequence[str]
) -> list[PendingGroup]:
    """Asks about the largest groups first. After `limit` calls or the time limit, the rest form one "unasked" group.

    `source` has the options with which a command reads this cluster.
    """

    def largest_first(pods: dict[str, Json]) -> tuple[int, tuple[str | int, ...]]:
        return -len(pods), natural_sort_key(next(iter(pods)))

    groups = sorted(_equivalent_pods(client, snapshot), key=largest_first)
    manifests = {name: pod for group in groups for name, pod in group.items()}
    unexplained = {name: group for group in groups for name in group}
    explained: list[PendingGroup] = []
    deadline, calls = time.monotonic() + TIME_LIMIT_SECONDS, 0
    while unexplained and calls < limit and time.monotonic() < deadline:
        calls += 1
        name, group = next(iter(unexplained.items()))
        for answered in _explain(client, group[name], [each for each in group if each in unexplained], unexplained):
            explained.append(answered)
            for each in answered.pods:
                del unexplained[each]
    states = {f"{pod.namespace}/{pod.name}": pod for pod in snapshot.pods if pod.status == POD_STATUS_PENDING}
    rest = [PendingGroup(list(unexplained), "unasked")] if unexplained else []
    for answered in (*explained, *rest):
        _describe(answered, [states[name] for name in answered.pods], manifests, source)
    # What does not fit is shown first, beginning with the gangs that wait for GPUs.
    explained.sort(key=lambda group: (group.verdict == "fits", not group.wants_devices, not group.gang))
    return explained + rest


def _describe(group: PendingGroup, pods: list[PodState], manifests: dict[str, Json], source: Sequence[str]) -> None:
    """Fills in the fields that do not come from the server's answer."""
    has_claims = any(manifests[name]["spec"].get("resourceClaims") for name in group.pods)
    group.wants_devices = has_claims or any("/" in resource for pod in pods for resource in pod.requests)
    if len(workloads := set(map(workload_name, pods))) == 1 and pods[0].HasField("owner"):
        group.workload = workloads.pop()
    if group.verdict not in ("fits", "unasked"):
        group.command = shlex.join(["moorage", "why", group.pods[0], *source])


def _equivalent_pods(client: Client, snapshot: SnapshotResponse) -> Iterator[dict[str, Json]]:
    """Each group of pending pods, as their manifests by namespace/name."""
    pending, totals = defaultdict[str, set[str]](set), Counter[str]()
    for state in snapshot.pods:
        totals[state.namespace] += 1
        if state.status == POD_STATUS_PENDING:
            pending[state.namespace].add(state.name)
    allocated = {(claim.namespace, claim.name) for claim in snapshot.claims if claim.allocation_json}
    for namespace, names in sorted(pending.items()):
        by_key: dict[str, list[Json]] = defaultdict(list)
        # An empty name lists the whole namespace.
        wanted = names if len(names) * _PODS_LISTED_PER_CALL < totals[namespace] else {""}
        for stored in (each for name in wanted for each in client.list_objects("Pod", namespace=namespace, name=name)):
            pod = json.loads(stored.text)
            if _name(pod) in names:
                by_key[json.dumps(_equivalence_key(pod, namespace, allocated), sort_keys=True)].append(pod)
        for pods in by_key.values():
            pods.sort(key=lambda pod: natural_sort_key(_name(pod)))
            yield {f"{namespace}/{_name(pod)}": pod for pod in pods}


def _equivalence_key(pod: Json, namespace: str, allocated_claims: set[tuple[str, str]]) -> object:
    """The parts of a pod that can affect where it fits. Pods with equal keys get the same answer."""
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


def _explain(client: Client, pod: Json, alike: list[str], unexplained: Container[str]) -> list[PendingGroup]:
    """The answer for the pod and those like it or, if it has a gang, for the unexplained members of that."""
    try:
        answer = client.allocate(pod, add_pending_members=True)
    except (InvalidArgument, ResourceExhausted) as error:
        return [PendingGroup(alike, "error", message=str(error))]
    except DeadlineExceeded as error:
        return [PendingGroup(alike, "undecided", message=str(error))]
    if not answer.decisions[0].gang:
        return [_group_for(alike, answer.decisions[0])]
    # A gang may reach its minimum without some members, which then get another verdict.
    by_verdict: dict[tuple[str, int], dict[str, pb.Decision]] = defaultdict(dict)
    for decision in answer.decisions:
        if (name := namespaced_name(decision.pod)) in unexplained:
            by_verdict[decision.gang, decision.outcome][name] = decision
    gangs, groups = {gang.name: gang for gang in answer.gangs}, []
    for (gang_name, _), members in by_verdict.items():
        names = sorted(members, key=natural_sort_key)
        groups.append(group := _group_for(names, members[names[0]]))
        group.workload = gang_name
        closest = gangs[gang_name].closest if gang_name in gangs else ()
        domains = [(fit.domain, [f"{fit.fitted:,} fit; {fit.lacking}"]) for fit in closest if fit.domain]
        group.misses = domains + group.misses
    return groups


def _group_for(names: list[str], decision: pb.Decision) -> PendingGroup:
    # A gang's reasons are about its nearest domain, and the nodes outside that would dwarf them.
    steps = [
        (reason.nodes, reason_for_node_count(reason.nodes, reason.message))
        for reason in decision.reasons
        if reason.nodes and reason.code != pb.REASON_CODE_NOT_CONSIDERED
    ]
    pod_message = "; ".join(reason.message for reason in decision.reasons if not reason.nodes)
    misses = [(miss.node, [failure.message for failure in miss.failures]) for miss in decision.near_misses]
    message = pod_message if decision.reasons else decision.message
    verdict = _VERDICTS.get(decision.outcome, "error")
    return PendingGroup(names, verdict, bool(decision.gang), message, decision.node, steps, misses)


def _name(pod: Json) -> str:
    return str(pod["metadata"]["name"])


def _without(fields: Json, names: set[str]) -> Json:
    return {name: value for name, value in fields.items() if name not in names}
