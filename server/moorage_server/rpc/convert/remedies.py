"""Converts the request and the result of the FindRemedies RPC, for PlanningService."""

from __future__ import annotations

from moorage.v1 import remedies_pb2 as pb
from moorage.v1 import verdict_pb2
from moorage.v1.change_pb2 import Change
from moorage_server.model.pods import Pod
from moorage_server.model.verdict import Verdict
from moorage_server.planning.remedies.find import DEFAULT_SECONDS
from moorage_server.planning.remedies.remedy import Remedies, RemedyKind, Steps
from moorage_server.reservations.leases import SECOND
from moorage_server.rpc.convert import requests, responses

_KINDS = {each: pb.RemedyKind.Value(f"REMEDY_KIND_{each.name}") for each in RemedyKind}


def seconds(request: pb.FindRemediesRequest) -> float:
    return (
        requests.ttl(request.time_limit, "time_limit") / SECOND if request.HasField("time_limit") else DEFAULT_SECONDS
    )


def fill_remedies(response: pb.FindRemediesResponse, found: Remedies) -> None:
    response.verdict, response.has_queue = _verdict(found.verdict), found.has_queue
    response.lacks_quota, response.lacks_room = found.lacks_quota, found.lacks_room
    for remedy in found.remedies:
        message = response.remedies.add(kind=_KINDS[remedy.kind], message=remedy.message, copies=remedy.copies)
        message.gpus, message.proven_least = round(remedy.gpus, 6), remedy.proven_least
        message.changes.extend(_changes(remedy.steps))
        for pod in remedy.pods:
            responses.fill_ref(message.pods.add(), Pod.kind, pod.meta.key, pod.meta.uid)
    for search in found.searches:
        entry = response.searches.add(kind=_KINDS[search.kind], verdict=_verdict(search.verdict), tried=search.tried)
        entry.message = search.message
        entry.copied_nodes.extend(search.copied_nodes)
        entry.changes.extend(_changes(search.steps))


def _changes(steps: Steps) -> list[Change]:
    return [
        Change(kind=requests.CHANGE_KINDS[each.kind], subject=each.subject, value=each.value(step))
        for each, step in steps.items()
    ]


def _verdict(verdict: Verdict) -> verdict_pb2.Verdict.ValueType:
    return verdict_pb2.Verdict.Value(f"VERDICT_{verdict.name}")
