"""`moorage why`, which explains why a pod is pending.

It fetches the stored pod and sends it to Allocate, a dry run of scheduling, then prints the decision. A pod that is
already bound, finished or reserved is reported as such instead.

A reservation has one hold for each of its pods: the node and devices kept for it. A displaced hold can no longer be
honoured, so its pod is evaluated like any pending one.
"""

from __future__ import annotations

import difflib
import json
import sys
from collections.abc import Iterable
from typing import Any

import click

from moorage import Client, InvalidArgument, NotFound
from moorage._manifests import ManifestText
from moorage.v1.common_pb2 import ObjectRef
from moorage.v1.decision_pb2 import OUTCOME_ALREADY_PLACED, OUTCOME_PLACED, Decision
from moorage.v1.hold_pb2 import HoldPhase
from moorage.v1.placement_pb2 import AllocateResponse
from moorage.v1.snapshot_pb2 import POD_STATUS_PENDING
from moorage_cli.answer_exit_codes import exit_code_for_decisions
from moorage_cli.commands.reserve import policy_option
from moorage_cli.connection import with_client_or_dump
from moorage_cli.options import NAME, POD, files_option, output_option
from moorage_cli.output.decisions import outcome_cell, show_gang, show_placement, show_refusals, show_skipped
from moorage_cli.output.refusals import show_failures, show_refusal
from moorage_cli.output.screen import (
    BAD,
    BOLD,
    DIM,
    GOOD,
    WARNING,
    Screen,
    enum_words,
    format_expiry,
    namespaced_name,
    print_json,
)
from moorage_cli.output.text import pluralize

Json = dict[str, Any]

# How many of the best nodes to list for a pod that fits.
_CANDIDATES = 3
_MAX_PENDING_PODS = 200


@click.command()
@click.argument("pod", type=POD, required=False)
@click.option("-n", "--namespace", type=NAME, help="The pod's namespace. Without a POD, look only here.")
@files_option("-f", "--filename", "manifests", help="Explain these pods instead of a stored one")
@click.option("--node", type=NAME, help="List every check that fails on this node.")
@policy_option
@output_option
@with_client_or_dump
def why(
    client: Client,
    pod: ObjectRef | None,
    namespace: str | None,
    manifests: list[ManifestText],
    node: str | None,
    policy: str | None,
    as_json: bool,
) -> None:
    """Explain why a pod is pending, or say where it would go. Without a POD, go through all pending pods.

    \b
      moorage why ml/trainer-0
      moorage why ml/trainer-0 --node gpu-7
      moorage why --cluster-file dump.yaml
    """
    if manifests and (pod or namespace):
        raise click.UsageError("Give a stored pod or -f, not both.")
    if pod and namespace and pod.namespace not in ("", namespace):
        raise click.UsageError("POD and --namespace name different namespaces.")
    _check_node_exists(client, node)
    options: Json = {"nodes": node, "policy": policy, "candidates": 0 if node else _CANDIDATES}
    screen = Screen()
    if manifests:
        answer = client.allocate(manifests, **options)
    elif pod:
        pod.namespace = pod.namespace or namespace or "default"
        answer = _evaluate_pod(client, _get_stored_pod(client, pod), options)
    else:
        answer = _evaluate_pending_pods(client, namespace or "", options)
    if as_json:
        print_json(answer)
    elif not answer.decisions:
        screen.line(f"No pod is pending in {namespace}." if namespace else "No pod is pending.")
    elif manifests or len(answer.decisions) == 1:
        _explain(screen, answer, node)
    else:
        rows = [
            [namespaced_name(decision.pod), outcome_cell(decision), decision.node, decision.message]
            for decision in answer.decisions
        ]
        screen.table(["PENDING POD", "NOW", "NODE", "WHY"], rows)
        screen.line()
        screen.line(("Each pod was judged alone. For the details: moorage why NAMESPACE/POD", DIM))
    sys.exit(exit_code_for_decisions(answer))


def _check_node_exists(client: Client, node: str | None) -> None:
    if node and not client.snapshot(nodes=node, sections="nodes").nodes:
        known = [other.name for other in client.snapshot(sections="nodes").nodes]
        raise NotFound(f"there is no node {node!r}{_suggestion(node, known)}")


def _get_stored_pod(client: Client, pod: ObjectRef) -> Json:
    """The pod's manifest. If there is none, the error suggests similar names."""
    for found in client.list_objects("Pod", namespace=pod.namespace, name=pod.name):
        document: Json = json.loads(found.text)
        return document
    known = [f"{other.namespace}/{other.name}" for other in client.snapshot(sections="pods").pods]
    if namespaced_name(pod) in known:
        raise InvalidArgument(
            f"{namespaced_name(pod)} is held by a reservation, and not stored as a pod; give it with -f"
        )
    # The user may mean a pod of that name in another namespace, or may have named a workload instead of its pod.
    related = [key for key in known if key.partition("/")[2].startswith(pod.name)]
    hint = _suggestion(namespaced_name(pod), related, 0) or _suggestion(namespaced_name(pod), known)
    raise NotFound(f"there is no pod {namespaced_name(pod)!r}{hint or '; `moorage why` alone lists the pending ones'}")


def _suggestion(name: str, known: Iterable[str], min_similarity: float = 0.7) -> str:
    close = difflib.get_close_matches(name, list(known), n=3, cutoff=min_similarity)
    return f"; did you mean {' or '.join(close)}?" if close else ""


def _evaluate_pending_pods(client: Client, namespace: str, options: Json) -> AllocateResponse:
    """Evaluates each pending pod on its own, as if the others were not there, and merges the answers."""
    snapshot = client.snapshot(namespace=namespace, sections="pods")
    pending = [pod for pod in snapshot.pods if pod.status == POD_STATUS_PENDING]
    if len(pending) > _MAX_PENDING_PODS:
        note = f"{len(pending):,} pods are pending. These are the first {_MAX_PENDING_PODS}; narrow it down with -n."
        Screen(stderr=True).line((note, WARNING))
    answer = AllocateResponse(revision=snapshot.revision, history=snapshot.history)
    for pod in pending[:_MAX_PENDING_PODS]:
        for found in client.list_objects("Pod", namespace=pod.namespace, name=pod.name):
            answer.MergeFrom(_evaluate_pod(client, json.loads(found.text), options))
    return answer


def _evaluate_pod(client: Client, pod: Json, options: Json) -> AllocateResponse:
    """An answer with only this pod's decision, although the rest of its gang (PodGroup) is evaluated with it."""
    ref = ObjectRef(kind="Pod", namespace=pod["metadata"]["namespace"], name=pod["metadata"]["name"])
    if existing := _existing_placement(client, ref, pod):
        return AllocateResponse(decisions=[existing])
    answer = client.allocate([pod, *_other_gang_members(client, pod)], **options)
    del answer.decisions[1:]
    return answer


def _existing_placement(client: Client, ref: ObjectRef, pod: Json) -> Decision | None:
    """A decision for a pod that needs no scheduling, because it is finished, bound or reserved. Otherwise None."""
    node, phase = pod["spec"].get("nodeName"), (pod.get("status") or {}).get("phase")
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
                held = f"it is held on {hold.node} by reservation {reservation.id}{owner}"
                return _already_placed(ref, hold.node, f"{held}, {state}{victims}")
    return None


def _already_placed(ref: ObjectRef, node: str | None, message: str) -> Decision:
    return Decision(pod=ref, outcome=OUTCOME_ALREADY_PLACED, node=node or "", message=message)


def _other_gang_members(client: Client, pod: Json) -> list[Json]:
    """The other unbound pods of the pod's PodGroup. The pod fits only if enough of them do."""
    if not (group := pod["spec"].get("schedulingGroup")):
        return []
    others = [json.loads(stored.text) for stored in client.list_objects("Pod", namespace=pod["metadata"]["namespace"])]
    return [
        other
        for other in others
        if other["spec"].get("schedulingGroup") == group
        and other["metadata"]["name"] != pod["metadata"]["name"]
        and not other["spec"].get("nodeName")
        and (other.get("status") or {}).get("phase") not in ("Succeeded", "Failed")
    ]


def _explain(screen: Screen, answer: AllocateResponse, node: str | None) -> None:
    """Explains one pod in full. Several get a table, and then one explanation for each distinct refusal."""
    if len(answer.decisions) == 1 or node:
        for index, decision in enumerate(answer.decisions):
            if index:
                screen.line()
            _explain_one(screen, decision, node)
    else:
        screen.table(
            ["POD", "NOW", "NODE"],
            [[namespaced_name(decision.pod), outcome_cell(decision), decision.node] for decision in answer.decisions],
        )
        show_refusals(screen, [decision for decision in answer.decisions if decision.outcome != OUTCOME_PLACED])
    for gang in answer.gangs:
        screen.line()
        show_gang(screen, gang, answer.decisions)
    show_skipped(answer.skipped)


def _explain_one(screen: Screen, decision: Decision, node: str | None) -> None:
    pod = (namespaced_name(decision.pod), BOLD)
    failures = [failure for miss in decision.near_misses if miss.node == node for failure in miss.failures]
    if decision.outcome == OUTCOME_ALREADY_PLACED:
        screen.line(pod, " ", ("is not waiting for a place", GOOD), f": {decision.message}.")
    elif decision.outcome == OUTCOME_PLACED:
        screen.line(pod, " ", ("fits now", GOOD), ", on ", (decision.node, BOLD), ".")
        if decision.claims or decision.candidates or decision.volumes:
            screen.line()
        show_placement(screen, decision)
    elif failures:
        rules = "1 rule fails" if len(failures) == 1 else f"{len(failures)} rules fail"
        screen.line(pod, " ", ("does not fit", BAD), f" on {node}: {rules}.")
        screen.line()
        show_failures(screen, failures, indent=2)
    else:
        show_refusal(screen, decision)
