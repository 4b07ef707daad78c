"""Prints the server's decisions: for each pod, its node and devices, or why it does not fit.

`allocate`, `reserve`, `why` and the planning commands share these functions.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from google.protobuf import json_format

from moorage.v1.cluster_pb2 import DescribeResponse
from moorage.v1.common_pb2 import Skipped
from moorage.v1.decision_pb2 import (
    OUTCOME_ALREADY_PLACED,
    OUTCOME_PLACED,
    OUTCOME_UNSCHEDULABLE,
    ClaimAllocation,
    Decision,
    Outcome,
)
from moorage.v1.placement_pb2 import AllocateResponse, ReserveResponse
from moorage.v1.verdict_pb2 import VERDICT_BLOCKED, VERDICT_POSSIBLE, Verdict
from moorage_cli.output.gangs import show_gangs, without_refused_gangs
from moorage_cli.output.refusals import show_refusal
from moorage_cli.output.screen import BAD, BOLD, DIM, GOOD, WARNING, Cell, Screen, enum_words, namespaced_name
from moorage_cli.output.text import pluralize, short_list

Answer = AllocateResponse | ReserveResponse

_PLACED_OUTCOMES = (OUTCOME_PLACED, OUTCOME_ALREADY_PLACED)
_MAX_EXPLAINED = 5
_MAX_MEMBERS_SHOWN = 16
_MAX_SKIPPED_SHOWN = 20
"""The most lines about skipped objects, and the most names on each."""


def show_answer(screen: Screen, answer: Answer) -> None:
    """Prints a table of the pods, then the details of placements, gangs and refusals."""
    decisions = without_refused_gangs(answer.decisions, answer.gangs)
    show_decision_table(screen, decisions)
    for decision in _first_members(decisions):
        if decision.candidates or decision.volumes or decision.HasField("groups"):
            screen.line()
            screen.line((namespaced_name(decision.pod), BOLD), f" on {decision.node}")
            show_placement(screen, decision)
    if decisions and answer.gangs:
        screen.line()
    show_gangs(screen, answer.gangs, answer.decisions)
    show_refusals(screen, [decision for decision in decisions if decision.outcome not in _PLACED_OUTCOMES])
    show_skipped(answer.skipped)


def show_decision_table(screen: Screen, decisions: Sequence[Decision], outcome_heading: str = "OUTCOME") -> None:
    """A row for each pod. A large gang has rows only for its first members."""
    rows = [
        [
            namespaced_name(decision.pod),
            outcome_cell(decision),
            decision.node,
            device_names(decision.claims, decision.node),
        ]
        for decision in _first_members(decisions)
    ]
    screen.table(["POD", outcome_heading, "NODE", "DEVICES"], rows)
    if more := len(decisions) - len(rows):
        screen.line((f"And {pluralize(more, 'more gang member')}: see -o json.", DIM))


def _first_members(decisions: Iterable[Decision]) -> Iterator[Decision]:
    """The decisions, without those of each gang beyond its first few."""
    seen: Counter[str] = Counter()
    for decision in decisions:
        seen[decision.gang] += 1
        if not decision.gang or seen[decision.gang] <= _MAX_MEMBERS_SHOWN:
            yield decision


def verdict_cell(verdict: Verdict.ValueType, *, possible: str = "", blocked: str = "") -> Cell:
    """The result of a drain or preemption plan, in colour, in the caller's words for "possible" and "blocked"."""
    if verdict == VERDICT_POSSIBLE:
        return possible, GOOD
    if verdict == VERDICT_BLOCKED:
        return blocked, BAD
    return "undecided", WARNING


def outcome_cell(decision: Decision) -> Cell:
    if decision.outcome == OUTCOME_UNSCHEDULABLE:
        return "does not fit", BAD
    return enum_words(Outcome.DESCRIPTOR, decision.outcome), GOOD if decision.outcome in _PLACED_OUTCOMES else WARNING


def show_refusals(screen: Screen, refused: Sequence[Decision]) -> None:
    """Explains why pods were not placed. Pods with an identical explanation, usually replicas, share one."""
    by_message: dict[tuple[int, str], list[Decision]] = {}
    for decision in refused:
        by_message.setdefault((decision.outcome, decision.message), []).append(decision)
    for first, *others in list(by_message.values())[:_MAX_EXPLAINED]:
        screen.line()
        show_refusal(screen, first)
        if others:
            screen.line()
            screen.line(f"The same goes for {short_list([namespaced_name(other.pod) for other in others])}.")
    if len(by_message) > _MAX_EXPLAINED:
        screen.line()
        screen.line((f"And {pluralize(len(by_message) - _MAX_EXPLAINED, 'more refusal')}: see -o json.", DIM))


def show_placement(screen: Screen, decision: Decision) -> None:
    """Prints the devices, volumes and group resources that a pod gets on its node, and the best-scoring nodes."""
    rows = [
        [
            f"claim {claim.pod_claim_name or claim.name}",
            f"request {result['request']}",
            _device_name(result, decision.node, full=True),
        ]
        for claim in decision.claims
        for result in _device_results(claim)
    ]
    rows += [
        [f"volume claim {volume.claim}", "", volume.volume or f"to be made for {volume.selected_node}"]
        for volume in decision.volumes
    ]
    # Group resources are KubeDevice's hierarchical device requests. Each maps to a resource that the node advertises.
    for container, groups in sorted(decision.groups.containers.items()):
        rows += [
            [f"container {container}", requested, assigned]
            for requested, assigned in sorted(groups.allocate_from.items())
        ]
    screen.table([], rows, indent=2)
    if rows and decision.candidates:
        screen.line()
    scores = [
        [
            candidate.node,
            f"{candidate.score:.2f}",
            ", ".join(f"{name} {part:.2f}" for name, part in sorted(candidate.parts.items())),
        ]
        for candidate in decision.candidates
    ]
    screen.table(["CANDIDATE", "SCORE", "PARTS"], scores, indent=2)


def show_skipped(skipped: Sequence[Skipped], *, in_full: bool = False) -> None:
    """Names on standard error the objects that were not used, with one line for each kind and reason.

    `in_full` is for a command that prints JSON, if that has no field for these objects.
    """
    groups: dict[tuple[str, str], list[str]] = {}
    for entry in skipped:
        groups.setdefault((entry.object.kind, entry.reason), []).append(namespaced_name(entry.object))
    screen = Screen(stderr=True)
    limit = len(skipped) if in_full else _MAX_SKIPPED_SHOWN
    for (kind, reason), names in list(groups.items())[:limit]:
        screen.line((f"Skipped {kind} {short_list(names, limit)}: {reason}", DIM))
    if max([len(groups), *map(len, groups.values())]) > limit:
        screen.line((f"{pluralize(len(skipped), 'object')} were skipped in all: -o json names them.", DIM))


def show_unreadable(described: DescribeResponse) -> None:
    """Warns on standard error of each stored object that the server cannot read, and of what that affects."""
    screen = Screen(stderr=True)
    for each in described.unreadable:
        subject = f"{each.object.kind} {namespaced_name(each.object)}"
        screen.line((f"Warning: cannot read {subject}: {each.problem}. Until it is corrected, {each.effect}.", WARNING))
    if more := described.unreadable_count - len(described.unreadable):
        screen.line((f"Warning: {pluralize(more, 'more object')} cannot be read.", WARNING))


def device_names(claims: Iterable[ClaimAllocation], node: str) -> str:
    return ", ".join(_device_name(result, node) for claim in claims for result in _device_results(claim))


def _device_results(claim: ClaimAllocation) -> Iterator[dict[str, Any]]:
    """The allocation's `devices.results`. The server sends an allocation either as JSON text or as a Struct."""
    text = claim.allocation_json
    allocation = json.loads(text) if text else json_format.MessageToDict(claim.allocation)
    yield from allocation.get("devices", {}).get("results", ())


def _device_name(result: dict[str, Any], node: str, *, full: bool = False) -> str:
    """An allocated device's name. The short form leaves out the driver, and a pool that is named after the node."""
    if full:
        name = f"{result['driver']}/{result['pool']}/{result['device']}"
    elif result["pool"] == node:
        name = result["device"]
    else:
        name = f"{result['pool']}/{result['device']}"
    notes = [f"{capacity} {value}" for capacity, value in sorted(result.get("consumedCapacity", {}).items())]
    if result.get("adminAccess"):
        notes.append("admin access")
    return f"{name} ({', '.join(notes)})" if notes else name
