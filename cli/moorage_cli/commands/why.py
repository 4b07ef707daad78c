"""`moorage why`."""

from __future__ import annotations

import difflib
import json
import sys
from collections.abc import Iterable
from typing import Any

import click

from moorage._client import Client
from moorage._errors import InvalidArgument, NotFound
from moorage._manifests import Source
from moorage.v1.common_pb2 import ObjectRef
from moorage.v1.decision_pb2 import OUTCOME_ALREADY_PLACED, OUTCOME_PLACED, Decision
from moorage.v1.hold_pb2 import HoldPhase
from moorage.v1.placement_pb2 import AllocateResponse
from moorage.v1.snapshot_pb2 import POD_STATUS_PENDING
from moorage_cli.commands.reserve import policy_option
from moorage_cli.connection import with_client_or_dump
from moorage_cli.options import NAME, POD, files_option, output_option
from moorage_cli.output.decisions import exit_code, outcome_cell, show_gang, show_placement, show_refusals
from moorage_cli.output.refusals import show_failures, show_refusal
from moorage_cli.output.screen import BAD, DOUBTFUL, FAINT, GOOD, STRONG, Screen, expiry, key_of, print_json, word_for
from moorage_cli.output.text import counted

Json = dict[str, Any]

_CANDIDATES = 3
_MOST_SURVEYED = 200


@click.command()
@click.argument("pod", type=POD, required=False)
@click.option("-n", "--namespace", type=NAME, help="The pod's namespace. Without a POD, look only here.")
@files_option("-f", "--filename", "manifests", help="Explain these pods instead of a stored one")
@click.option("--node", type=NAME, help="List every rule that fails on this node.")
@policy_option
@output_option
@with_client_or_dump
def why(
    client: Client,
    pod: ObjectRef | None,
    namespace: str | None,
    manifests: list[Source],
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
    _check_node(client, node)
    options: Json = {"nodes": node, "policy": policy, "candidates": 0 if node else _CANDIDATES}
    screen = Screen()
    if manifests:
        answer = client.allocate(manifests, **options)
    elif pod:
        pod.namespace = pod.namespace or namespace or "default"
        answer = _judge(client, _stored(client, pod), options)
    else:
        answer = _survey(client, namespace or "", options)
    if as_json:
        print_json(answer)
    elif not answer.decisions:
        screen.line(f"No pod is pending{f' in {namespace}' if namespace else ''}.")
    elif manifests or len(answer.decisions) == 1:
        _explain(screen, answer, node)
    else:
        rows = [[key_of(each.pod), outcome_cell(each), each.node, each.message] for each in answer.decisions]
        screen.table(["PENDING POD", "NOW", "NODE", "WHY"], rows)
        screen.line()
        screen.line(("Each pod was judged alone. For the details: moorage why NAMESPACE/POD", FAINT))
    sys.exit(exit_code(answer))


def _check_node(client: Client, node: str | None) -> None:
    if node and not client.snapshot(nodes=node, sections="nodes").nodes:
        known = [each.name for each in client.snapshot(sections="nodes").nodes]
        raise NotFound(f"there is no node {node!r}{_suggestion(node, known)}")


def _stored(client: Client, pod: ObjectRef) -> Json:
    for found in client.list_objects("Pod", namespace=pod.namespace, name=pod.name):
        document: Json = json.loads(found.text)
        return document
    known = [f"{each.namespace}/{each.name}" for each in client.snapshot(sections="pods").pods]
    if key_of(pod) in known:
        raise InvalidArgument(f"{key_of(pod)} is held by a reservation, and not stored as a pod; give it with -f")
    # A namesake in another namespace, or a replica of the workload that was named.
    related = [key for key in known if key.partition("/")[2].startswith(pod.name)]
    hint = _suggestion(key_of(pod), related, 0) or _suggestion(key_of(pod), known)
    raise NotFound(f"there is no pod {key_of(pod)!r}{hint or '; `moorage why` alone lists the pending ones'}")


def _suggestion(name: str, known: Iterable[str], likeness: float = 0.7) -> str:
    close = difflib.get_close_matches(name, list(known), n=3, cutoff=likeness)
    return f"; did you mean {' or '.join(close)}?" if close else ""


def _survey(client: Client, namespace: str, options: Json) -> AllocateResponse:
    snapshot = client.snapshot(namespace=namespace, sections="pods")
    pending = [each for each in snapshot.pods if each.status == POD_STATUS_PENDING]
    if len(pending) > _MOST_SURVEYED:
        note = f"{len(pending):,} pods are pending. These are the first {_MOST_SURVEYED}; narrow it down with -n."
        Screen(stderr=True).line((note, DOUBTFUL))
    answer = AllocateResponse(revision=snapshot.revision, history=snapshot.history)
    for each in pending[:_MOST_SURVEYED]:
        for found in client.list_objects("Pod", namespace=each.namespace, name=each.name):
            answer.MergeFrom(_judge(client, json.loads(found.text), options))
    return answer


def _judge(client: Client, pod: Json, options: Json) -> AllocateResponse:
    """An answer with the one pod's decision."""
    ref = ObjectRef(kind="Pod", namespace=pod["metadata"]["namespace"], name=pod["metadata"]["name"])
    if settled := _settled(client, ref, pod):
        return AllocateResponse(decisions=[settled])
    answer = client.allocate([pod, *_gang_mates(client, pod)], **options)
    del answer.decisions[1:]
    return answer


def _settled(client: Client, ref: ObjectRef, pod: Json) -> Decision | None:
    """The decision for a pod that is not waiting for a place."""
    node, phase = pod["spec"].get("nodeName"), (pod.get("status") or {}).get("phase")
    if phase in ("Succeeded", "Failed"):
        return _placed(ref, node, f"it has finished, as {phase}")
    if node:
        starting = ". If it has not started, the cause is on the node" if phase == "Pending" else ""
        return _placed(ref, node, f"it is bound to {node}{starting}")
    for reservation in client.list_reservations(pod=ref):
        for hold in reservation.holds:
            if key_of(hold.pod) == key_of(ref) and not hold.displaced:
                owner = f" of {reservation.owner}" if reservation.owner else ""
                until = f" until {expiry(reservation.expire_time)}" if reservation.HasField("expire_time") else ""
                state = word_for(HoldPhase.DESCRIPTOR, hold.phase) + until
                victims = f", and waits for {counted(len(hold.victims), 'pod')} to go" if hold.victims else ""
                held = f"it is held on {hold.node} by reservation {reservation.id}{owner}"
                return _placed(ref, hold.node, f"{held}, {state}{victims}")
    return None


def _placed(ref: ObjectRef, node: str | None, message: str) -> Decision:
    return Decision(pod=ref, outcome=OUTCOME_ALREADY_PLACED, node=node or "", message=message)


def _gang_mates(client: Client, pod: Json) -> list[Json]:
    """A member of a PodGroup fits only if enough of the others do."""
    if not (group := pod["spec"].get("schedulingGroup")):
        return []
    others = [json.loads(each.text) for each in client.list_objects("Pod", namespace=pod["metadata"]["namespace"])]
    return [
        other
        for other in others
        if other["spec"].get("schedulingGroup") == group
        and other["metadata"]["name"] != pod["metadata"]["name"]
        and not other["spec"].get("nodeName")
        and (other.get("status") or {}).get("phase") not in ("Succeeded", "Failed")
    ]


def _explain(screen: Screen, answer: AllocateResponse, node: str | None) -> None:
    """Of several pods, those that fit get a line each, and those that are refused alike one explanation."""
    if len(answer.decisions) == 1 or node:
        for index, decision in enumerate(answer.decisions):
            if index:
                screen.line()
            _explain_one(screen, decision, node)
    else:
        screen.table(
            ["POD", "NOW", "NODE"], [[key_of(each.pod), outcome_cell(each), each.node] for each in answer.decisions]
        )
        show_refusals(screen, [each for each in answer.decisions if each.outcome != OUTCOME_PLACED])
    for gang in answer.gangs:
        screen.line()
        show_gang(screen, gang)


def _explain_one(screen: Screen, decision: Decision, node: str | None) -> None:
    pod = (key_of(decision.pod), STRONG)
    failures = [failure for miss in decision.near_misses if miss.node == node for failure in miss.failures]
    if decision.outcome == OUTCOME_ALREADY_PLACED:
        screen.line(pod, " ", ("is not waiting for a place", GOOD), f": {decision.message}.")
    elif decision.outcome == OUTCOME_PLACED:
        screen.line(pod, " ", ("fits now", GOOD), ", on ", (decision.node, STRONG), ".")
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
