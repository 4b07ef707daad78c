"""Asks the server about the pods and workloads that a cluster already has, for `moorage why`.

A pending pod is sent to Allocate, a dry run of scheduling. The server adds the other pending members of its gang (pods
that are placed together or not at all). A pod that is bound, finished or reserved is reported as such instead.

A reservation has one hold for each of its pods: the node and devices kept for it. A displaced hold can no longer be
honoured, so its pod is evaluated like any pending one. `options` are the keyword arguments of a demand.
"""

from __future__ import annotations

import difflib
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import click

from moorage import Client, InvalidArgument, MoorageError, NotFound
from moorage._manifests import Manifests
from moorage.v1.common_pb2 import ObjectRef
from moorage.v1.decision_pb2 import OUTCOME_ALREADY_PLACED, OUTCOME_PLACED, Decision
from moorage.v1.hold_pb2 import HoldPhase
from moorage.v1.placement_pb2 import AllocateResponse
from moorage.v1.snapshot_pb2 import POD_STATUS_PENDING
from moorage_cli.gpus import natural_sort_key
from moorage_cli.output.screen import WARNING, Screen, enum_words, format_expiry, namespaced_name
from moorage_cli.output.text import pluralize
from moorage_cli.why.subjects import POD, POD_GROUP, Subject
from moorage_cli.why.workload_manifests import WorkloadManifests

Json = dict[str, Any]

HELD = "it is held on"
"""How the message starts for a pod that is reserved and not yet bound."""

_MAX_QUESTIONS = 200
_CANDIDATES = 3
"""How many of the best nodes to list for a pod that fits."""


def check_nodes_exist(client: Client, names: Collection[str]) -> None:
    found = {node.name for node in client.snapshot(nodes=names, sections="nodes").nodes} if names else set()
    if missing := [name for name in names if name not in found]:
        known = [other.name for other in client.snapshot(sections="nodes").nodes]
        raise NotFound(f"there is no node {missing[0]!r}{_suggestion(missing[0], known)}")


def resolve(client: Client, subject: Subject, namespace: str | None) -> Subject:
    """Fills in the namespace. In a namespace that is named like a kind, such as "jobs", a pod that exists wins."""
    prefix = subject.kind_as_written
    if prefix and namespace in (None, prefix) and any(client.list_objects("Pod", namespace=prefix, name=subject.name)):
        return Subject(POD, prefix, subject.name)
    if namespace and subject.namespace not in ("", namespace):
        raise click.UsageError("POD and --namespace name different namespaces.")
    return replace(subject, namespace=subject.namespace or namespace or "default")


@dataclass
class SubjectPods:
    """What a pod or workload that was named stands for."""

    pending: list[Json]
    """The pods that wait for a place or, if the workload has not created its pods, its manifests."""
    placed: list[Decision] = field(default_factory=list)
    """The pods that are bound, finished or reserved."""
    are_pods: bool = True
    """False for a workload's manifests, which already stand for all the members of its gang."""
    is_one_pod: bool = False


@dataclass
class Question:
    """Some pods that were judged together."""

    subject: str
    """What names them on a command line. Empty if they come from files."""
    manifests: Manifests
    options: Json
    answer: AllocateResponse


def ask(client: Client, subject: str, manifests: Manifests, options: Json, *, with_members: bool) -> Question:
    options = {**options, "add_pending_members": with_members}
    candidates = 0 if options["nodes"] else _CANDIDATES
    return Question(subject, manifests, options, client.allocate(manifests, candidates=candidates, **options))


def evaluate_subject(client: Client, subject: Subject, manifests: WorkloadManifests, options: Json) -> Question:
    """The decision for a pod, without those of the rest of its gang, or the decisions for a workload's pods."""
    found = find_subject(client, subject, manifests)
    if not found.pending:
        return Question(str(subject), [], options, AllocateResponse(decisions=found.placed))
    if not found.is_one_pod:
        return ask(client, str(subject), found.pending, options, with_members=found.are_pods)
    question = _evaluate_pending_pod(client, found.pending[0], options)
    del question.answer.decisions[1:]
    return question


def find_subject(client: Client, subject: Subject, manifests: WorkloadManifests) -> SubjectPods:
    """Raises NotFound, with advice, if there is no such pod or workload."""
    if subject.kind in (None, POD):
        for found in client.list_objects("Pod", namespace=subject.namespace, name=subject.name):
            existing = _existing_placement(client, pod := json.loads(found.text))
            return SubjectPods([], [existing]) if existing else SubjectPods([pod], is_one_pod=True)
    if subject.kind is not POD and (of_workload := _workload_pods(client, subject, manifests)):
        return of_workload
    key, kind = f"{subject.namespace}/{subject.name}", subject.kind
    if kind is None or kind is POD:
        raise _no_such_pod(client, key)
    if elsewhere := _in_other_namespace(client, subject):
        raise NotFound(f"{kind.kind} {key!r} has no pods; did you mean {elsewhere}?")
    if kind is POD_GROUP:
        raise NotFound(f"no pod belongs to a gang {key!r}; `moorage why` alone lists the pending ones")
    if manifests.has_all_kinds:
        raise NotFound(f"there is no {kind.kind} {key!r}, nor any pod of one; check its name and namespace")
    asking = f"moorage {click.get_current_context().info_name}"
    command = f"kubectl get {kind.plural}{kind.group and '.'}{kind.group} {subject.name} -n {subject.namespace} -o yaml"
    raise NotFound(f"{kind.kind} {key!r} has no pods; check its name and namespace, or use: {command} | {asking} -f -")


def _in_other_namespace(client: Client, workload: Subject) -> Subject | None:
    """The workload of this kind and name in another namespace. Controllers name their pods after it."""
    pods = client.snapshot(sections="pods").pods
    for namespace, name in {pod.namespace: pod.name for pod in pods if pod.name.startswith(workload.name)}.items():
        if any(
            workload.owns(json.loads(each.text)) for each in client.list_objects("Pod", namespace=namespace, name=name)
        ):
            return replace(workload, namespace=namespace)
    return None


def _no_such_pod(client: Client, key: str) -> MoorageError:
    """An error that suggests similar names."""
    known = [f"{other.namespace}/{other.name}" for other in client.snapshot(sections="pods").pods]
    if key in known:
        return InvalidArgument(f"{key} is held by a reservation, and not stored as a pod; give it with -f")
    # The user may mean a pod or a workload of that name in another namespace.
    related = [other for other in known if other.partition("/")[2].startswith(key.partition("/")[2])]
    hint = _suggestion(key, related, 0) or _suggestion(key, known)
    return NotFound(f"there is no pod {key!r}{hint or '; `moorage why` alone lists the pending ones'}")


def _suggestion(name: str, known: Iterable[str], min_similarity: float = 0.7) -> str:
    close = difflib.get_close_matches(name, list(known), n=3, cutoff=min_similarity)
    return f"; did you mean {' or '.join(close)}?" if close else ""


def evaluate_pending_pods(client: Client, namespace: str, options: Json) -> tuple[AllocateResponse, list[Question]]:
    """Evaluates each pending pod or gang on its own, as if the others were not there, and merges the answers."""
    snapshot = client.snapshot(namespace=namespace, sections="pods")
    pending = [f"{pod.namespace}/{pod.name}" for pod in snapshot.pods if pod.status == POD_STATUS_PENDING]
    unanswered = dict.fromkeys(pending)
    merged = AllocateResponse(revision=snapshot.revision, history=snapshot.history)
    asked = []
    for _ in range(_MAX_QUESTIONS):
        if not unanswered:
            break
        key = next(iter(unanswered))
        pod_namespace, _, name = key.partition("/")
        for found in client.list_objects("Pod", namespace=pod_namespace, name=name):
            asked.append(_evaluate_pod(client, json.loads(found.text), options))
            answer = asked[-1].answer
            decisions = [each for each in answer.decisions if namespaced_name(each.pod) in unanswered]
            merged.MergeFrom(AllocateResponse(decisions=decisions, gangs=answer.gangs, skipped=answer.skipped))
            for decision in decisions:
                del unanswered[namespaced_name(decision.pod)]
        unanswered.pop(key, None)
    if unanswered:
        shown = len(merged.decisions)
        note = f"{len(pending):,} pods are pending. These are the first {shown:,}; narrow it down with -n."
        Screen(stderr=True).line((note, WARNING))
    return merged, asked


def _evaluate_pod(client: Client, pod: Json, options: Json) -> Question:
    """The pod's decision, followed by those of the other pending members of its gang."""
    if existing := _existing_placement(client, pod):
        return Question("", [], options, AllocateResponse(decisions=[existing]))
    return _evaluate_pending_pod(client, pod, options)


def _evaluate_pending_pod(client: Client, pod: Json, options: Json) -> Question:
    evaluate = partial(ask, client, f"{pod['metadata']['namespace']}/{pod['metadata']['name']}", pod)
    if options["nodes"] is None:
        return evaluate(options, with_members=True)
    # The rest of a gang is not meant to share the one node, so the pod is tried there without its markings.
    on_node = evaluate(options, with_members=True)
    first = on_node.answer.decisions[0]
    if first.gang or first.outcome != OUTCOME_PLACED:
        return on_node
    anywhere = evaluate({**options, "nodes": None}, with_members=True)
    if anywhere.answer.decisions[0].outcome != OUTCOME_PLACED:
        return anywhere
    on_node.answer.gangs.extend(anywhere.answer.gangs)
    return on_node


def _workload_pods(client: Client, workload: Subject, manifests: WorkloadManifests) -> SubjectPods | None:
    stored = (json.loads(found.text) for found in client.list_objects("Pod", namespace=workload.namespace))
    pods = sorted(filter(workload.owns, stored), key=lambda pod: natural_sort_key(pod["metadata"]["name"]))
    # Pods that failed or are being deleted say nothing about whether the workload can run.
    current = [pod for pod in pods if _phase(pod) != "Failed" and "deletionTimestamp" not in pod["metadata"]]
    if not current and (found := manifests.of(workload)):
        return SubjectPods(found, are_pods=False)
    if not pods:
        return None
    snapshot = client.snapshot(namespace=workload.namespace, sections="pods")
    # This saves asking for the reservations of each pending pod.
    unreserved = {pod.name for pod in snapshot.pods if pod.status == POD_STATUS_PENDING}
    placements = [
        (pod, None if pod["metadata"]["name"] in unreserved else _existing_placement(client, pod))
        for pod in current or pods
    ]
    pending = [pod for pod, existing in placements if existing is None]
    return SubjectPods(pending, [existing for _, existing in placements if existing])


def _phase(pod: Json) -> object:
    return (pod.get("status") or {}).get("phase")


def _existing_placement(client: Client, pod: Json) -> Decision | None:
    """A decision for a pod that needs no scheduling, because it is finished, bound or reserved. Otherwise None."""
    ref = ObjectRef(kind="Pod", namespace=pod["metadata"]["namespace"], name=pod["metadata"]["name"])
    node, phase = pod["spec"].get("nodeName"), _phase(pod)
    if phase in ("Succeeded", "Failed"):
        return _already_placed(ref, node, f"it has finished, as {phase}")
    if node:
        starting = ". If it has not started, the cause is on the node" if phase == "Pending" else ""
        return _already_placed(ref, node, f"it is bound to {node}{starting}")
    for reservation in client.list_reservations(pod=ref):
        for hold in reservation.holds:
            if namespaced_name(hold.pod) == namespaced_name(ref) and not hold.displaced:
                owner = f" of {reservation.owner}" if reservation.owner else ""
                until = (
                    f" until {format_expiry(reservation.expire_time)}" if reservation.HasField("expire_time") else ""
                )
                state = enum_words(HoldPhase.DESCRIPTOR, hold.phase) + until
                victims = f", and waits for {pluralize(len(hold.victims), 'pod')} to go" if hold.victims else ""
                held = f"{HELD} {hold.node} by reservation {reservation.id}{owner}"
                return _already_placed(ref, hold.node, f"{held}, {state}{victims}")
    return None


def _already_placed(ref: ObjectRef, node: str | None, message: str) -> Decision:
    return Decision(pod=ref, outcome=OUTCOME_ALREADY_PLACED, node=node or "", message=message)
