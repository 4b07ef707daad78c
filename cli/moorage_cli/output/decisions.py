"""Shows where pods go, and gives the exit code that says so."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from google.protobuf import json_format

from moorage.v1.common_pb2 import Skipped
from moorage.v1.decision_pb2 import (
    OUTCOME_ALREADY_PLACED,
    OUTCOME_PLACED,
    OUTCOME_UNSCHEDULABLE,
    ClaimAllocation,
    Decision,
    GangOutcome,
    Outcome,
)
from moorage.v1.placement_pb2 import AllocateResponse, ReserveResponse
from moorage.v1.scale_up_pb2 import ScaleUpResponse
from moorage_cli.exits import Exit
from moorage_cli.output.refusals import show_refusal
from moorage_cli.output.screen import BAD, DOUBTFUL, FAINT, GOOD, STRONG, Cell, Screen, key_of, word_for
from moorage_cli.output.text import counted, some_of

Answer = AllocateResponse | ReserveResponse

_HAVE_A_NODE = (OUTCOME_PLACED, OUTCOME_ALREADY_PLACED)
_MOST_EXPLAINED = 5


def exit_code(answer: Answer | ScaleUpResponse) -> Exit:
    """A gang that reached its minimum count is placed, though some of its pods are not."""
    outcomes = {decision.outcome for decision in answer.decisions}.difference(_HAVE_A_NODE)
    if any(gang.placed and not gang.pod_group for gang in answer.gangs):
        return Exit.DONE
    if outcomes - {OUTCOME_UNSCHEDULABLE}:
        return Exit.UNDECIDED
    return Exit.DOES_NOT_FIT if outcomes else Exit.DONE


def show_answer(screen: Screen, answer: Answer) -> None:
    rows = [
        [key_of(each.pod), outcome_cell(each), each.node, device_names(each.claims, each.node)]
        for each in answer.decisions
    ]
    screen.table(["POD", "OUTCOME", "NODE", "DEVICES"], rows)
    for decision in answer.decisions:
        if decision.candidates or decision.volumes or decision.HasField("groups"):
            screen.line()
            screen.line((key_of(decision.pod), STRONG), f" on {decision.node}")
            show_placement(screen, decision)
    for gang in answer.gangs:
        screen.line()
        show_gang(screen, gang)
    show_refusals(screen, [each for each in answer.decisions if each.outcome not in _HAVE_A_NODE])
    show_skipped(answer.skipped)


def outcome_cell(decision: Decision) -> Cell:
    if decision.outcome == OUTCOME_UNSCHEDULABLE:
        return "does not fit", BAD
    return word_for(Outcome.DESCRIPTOR, decision.outcome), GOOD if decision.outcome in _HAVE_A_NODE else DOUBTFUL


def show_refusals(screen: Screen, refused: Sequence[Decision]) -> None:
    """Replicas tend to be refused alike, and are explained once."""
    alike: dict[tuple[int, str], list[Decision]] = {}
    for decision in refused:
        alike.setdefault((decision.outcome, decision.message), []).append(decision)
    for first, *others in list(alike.values())[:_MOST_EXPLAINED]:
        screen.line()
        show_refusal(screen, first)
        if others:
            screen.line()
            screen.line(f"The same goes for {some_of([key_of(each.pod) for each in others])}.")
    if len(alike) > _MOST_EXPLAINED:
        screen.line()
        screen.line((f"And {counted(len(alike) - _MOST_EXPLAINED, 'more refusal')}: see -o json.", FAINT))


def show_placement(screen: Screen, decision: Decision) -> None:
    """What a pod gets on its node, and the other nodes that would do."""
    rows = [
        [
            f"claim {claim.pod_claim_name or claim.name}",
            f"request {each['request']}",
            _device(each, decision.node, full=True),
        ]
        for claim in decision.claims
        for each in _results(claim)
    ]
    rows += [
        [f"volume claim {each.claim}", "", each.volume or f"to be made for {each.selected_node}"]
        for each in decision.volumes
    ]
    for container, groups in sorted(decision.groups.containers.items()):
        rows += [[f"container {container}", asked, given] for asked, given in sorted(groups.allocate_from.items())]
    screen.table([], rows, indent=2)
    if rows and decision.candidates:
        screen.line()
    scores = [
        [each.node, f"{each.score:.2f}", ", ".join(f"{name} {part:.2f}" for name, part in sorted(each.parts.items()))]
        for each in decision.candidates
    ]
    screen.table(["CANDIDATE", "SCORE", "PARTS"], scores, indent=2)


def show_gang(screen: Screen, gang: GangOutcome) -> None:
    name = f"The gang {gang.pod_group}" if gang.pod_group else "The gang"
    where = f" in {gang.domain}" if gang.domain else ""
    if gang.placed:
        screen.line(f"{name} ", ("fits", GOOD), f": {counted(gang.fitted, 'pod')}{where}.")
    else:
        needs = f"it needs {counted(gang.needed, 'pod')}, and the most that fit is {gang.fitted:,}{where}"
        screen.line(f"{name} ", ("does not fit", BAD), f": {needs}.")


def show_skipped(skipped: Sequence[Skipped]) -> None:
    names: dict[tuple[str, str], list[str]] = {}
    for each in skipped:
        names.setdefault((each.object.kind, each.reason), []).append(key_of(each.object))
    screen = Screen(stderr=True)
    for (kind, reason), own in list(names.items())[:20]:
        screen.line((f"Skipped {kind} {some_of(own, 3)}: {reason}", FAINT))
    if len(names) > 20:
        screen.line((f"{counted(len(skipped), 'object')} were skipped in all: see -o json.", FAINT))


def device_names(claims: Iterable[ClaimAllocation], node: str) -> str:
    return ", ".join(_device(each, node) for claim in claims for each in _results(claim))


def _results(claim: ClaimAllocation) -> Iterator[dict[str, Any]]:
    text = claim.allocation_json
    allocation = json.loads(text) if text else json_format.MessageToDict(claim.allocation)
    yield from allocation.get("devices", {}).get("results", ())


def _device(result: dict[str, Any], node: str, *, full: bool = False) -> str:
    """A pool that is named after the node goes without saying."""
    parts = ["driver", "pool", "device"] if full else ["device"] if result["pool"] == node else ["pool", "device"]
    notes = [f"{name} {value}" for name, value in sorted(result.get("consumedCapacity", {}).items())]
    notes += ["admin access"] if result.get("adminAccess") else []
    return "/".join(result[part] for part in parts) + (f" ({', '.join(notes)})" if notes else "")
