"""Asks what would help the pods that do not fit, and where they are in their queue's line.

Neither answer changes the exit code of `moorage why`, so a server that cannot give one only adds a note.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from moorage import Client, MoorageError, PermissionDenied
from moorage.v1.change_pb2 import Change, ChangeKind
from moorage.v1.decision_pb2 import OUTCOME_UNSCHEDULABLE
from moorage.v1.queue_pb2 import WaitingWorkload
from moorage.v1.remedies_pb2 import (
    REMEDY_KIND_MOVES,
    REMEDY_KIND_NODES,
    REMEDY_KIND_VICTIMS,
    FindRemediesResponse,
    Remedy,
    RemedyKind,
    RemedySearch,
)
from moorage.v1.verdict_pb2 import VERDICT_UNDECIDED
from moorage_cli.command_lines import command_line, typed_options
from moorage_cli.output.screen import as_dict, enum_words, namespaced_name
from moorage_cli.why.questions import Question

_PLAN_COMMANDS = {REMEDY_KIND_MOVES: "make-room", REMEDY_KIND_VICTIMS: "preempt", REMEDY_KIND_NODES: "scale-up"}
_LEAST_PART = 1 / 4
"""Among many pods, each may use this part of the time, so that a few get a full answer rather than all get none."""


@dataclass
class PlaceInLine:
    workload: WaitingWorkload
    position: int = 0
    """Among the workloads of its ClusterQueue. The first is 1. Zero if the caller may not see the whole line."""
    length: int = 0

    @property
    def rank(self) -> str:
        return f"{self.position:,} of {self.length:,}" if self.position else "waiting"


@dataclass
class Advice:
    """For the pods of one question."""

    question: Question
    place: PlaceInLine | None
    found: FindRemediesResponse | None = None
    not_tried: str = ""
    """Why remedies were not looked for, although the pods do not fit."""

    @property
    def pod(self) -> str:
        return namespaced_name(self.question.answer.decisions[0].pod)

    def command_for(self, remedy: Remedy) -> str:
        """The command that shows a remedy in full."""
        return self._command(remedy.kind, remedy.changes, sorted(remedy.copies))

    def command_to_finish(self, search: RemedySearch) -> str:
        """The planner's own command, which has more time, for a plan that is undecided. Otherwise empty."""
        is_plan = search.kind in _PLAN_COMMANDS and (search.kind != REMEDY_KIND_NODES or search.copied_nodes)
        if search.verdict != VERDICT_UNDECIDED or not is_plan:
            return ""
        return self._command(search.kind, search.changes, search.copied_nodes)

    def _command(self, kind: RemedyKind.ValueType, changes: Iterable[Change], copies: Iterable[str]) -> str:
        question, name = self.question, _PLAN_COMMANDS.get(kind, "why")
        words = [name, *([question.subject] if question.subject else typed_options({"manifests"}))]
        # `why` does this by itself for the pods in a file, and the planners do it only for a name.
        if name != "why" and not question.subject and question.options["add_pending_members"] and question.answer.gangs:
            words.append("--add-pending-members")
        words += ("--node", node) if (node := question.options["nodes"]) else ()
        words += typed_options({"ignore_gang_markings", "what_if", "policy" if kind != REMEDY_KIND_NODES else ""})
        words += (word for change in changes for word in ("--what-if", _change_text(change)))
        words += (word for copied in copies for word in ("--copy", copied))
        return command_line(*words)


def advise(client: Client, asked: Sequence[Question], seconds: float) -> list[Advice]:
    """Advice for each question whose pods are refused or wait in a queue. All share the time for remedies."""
    waiting = [each for each in asked if each.manifests and each.answer.decisions]
    places = {}
    if waiting and not waiting[0].options["what_if"]:
        with suppress(MoorageError):
            places = _places_in_line(client, {each.answer.decisions[0].pod.namespace for each in waiting})
    advice = [Advice(each, next(filter(None, map(places.get, _pods(each))), None)) for each in waiting]
    refused = [each for each in advice if _is_refused(each.question)]
    deadline, failure = time.monotonic() + seconds, ""
    for each in refused if seconds else ():
        limit = min(deadline - time.monotonic(), seconds * max(1 / len(refused), _LEAST_PART))
        if failure or limit <= 0:
            each.not_tried = failure or "no time was left"
            continue
        try:
            each.found = client.find_remedies(each.question.manifests, time_limit=limit, **each.question.options)
        except MoorageError as error:
            each.not_tried = failure = str(error)
    return [each for each in advice if each.place or each.found or each.not_tried]


def as_json_fields(advice: Sequence[Advice]) -> dict[str, Any]:
    """What `-o json` adds to Allocate's answer."""
    return {"advice": list(map(_as_json, advice))}


def _as_json(advice: Advice) -> dict[str, Any]:
    found = advice.found or FindRemediesResponse()
    fields: dict[str, Any] = as_dict(found) | {"pod": advice.pod, "notTried": advice.not_tried}
    for entry, remedy in zip(fields["remedies"], found.remedies, strict=True):
        entry["command"] = advice.command_for(remedy)
    for entry, search in zip(fields["searches"], found.searches, strict=True):
        entry["command"] = advice.command_to_finish(search)
    if place := advice.place:
        fields["queue"] = as_dict(place.workload) | {"position": place.position, "length": place.length}
    return fields


def _places_in_line(client: Client, namespaces: Iterable[str]) -> dict[str, PlaceInLine]:
    """By pod. A caller that is limited to namespaces sees only the workloads of these."""
    try:
        workloads = [each for each in client.list_queues().workloads if each.cluster_queue]
    except PermissionDenied:
        own = (each for name in namespaces for each in client.list_queues(namespace=name).workloads)
        return {namespaced_name(pod): PlaceInLine(each) for each in own if each.cluster_queue for pod in each.pods}
    lengths, seen, places = Counter(each.cluster_queue for each in workloads), Counter[str](), dict[str, PlaceInLine]()
    for workload in workloads:
        seen[queue := workload.cluster_queue] += 1
        places |= dict.fromkeys(map(namespaced_name, workload.pods), PlaceInLine(workload, seen[queue], lengths[queue]))
    return places


def _pods(question: Question) -> Iterator[str]:
    return (namespaced_name(decision.pod) for decision in question.answer.decisions)


def _is_refused(question: Question) -> bool:
    return any(decision.outcome == OUTCOME_UNSCHEDULABLE for decision in question.answer.decisions)


def _change_text(change: Change) -> str:
    kind = enum_words(ChangeKind.DESCRIPTOR, change.kind).replace(" ", "-")
    return kind + (change.subject and f":{change.subject}") + (change.value and f"={change.value}")
