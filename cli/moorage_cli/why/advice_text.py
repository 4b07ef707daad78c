"""Prints the end of `moorage why`: the place in the queue's line, whether quota or room lacks, and what would help."""

from __future__ import annotations

import time
from collections.abc import Sequence

from google.protobuf.timestamp_pb2 import Timestamp

from moorage.v1.queue_pb2 import WAIT_REASON_LACKS_QUOTA
from moorage.v1.remedies_pb2 import (
    REMEDY_KIND_MOVES,
    REMEDY_KIND_NODES,
    REMEDY_KIND_QUOTA,
    REMEDY_KIND_REQUEST,
    REMEDY_KIND_VICTIMS,
    FindRemediesResponse,
    RemedySearch,
)
from moorage.v1.verdict_pb2 import VERDICT_BLOCKED, VERDICT_POSSIBLE, VERDICT_UNDECIDED
from moorage_cli.command_lines import reads_standard_input
from moorage_cli.output.screen import BOLD, DIM, WARNING, Cell, Screen, format_expiry
from moorage_cli.output.text import pluralize, short_list
from moorage_cli.why.advice import Advice, PlaceInLine

_NOUNS = {
    REMEDY_KIND_QUOTA: "quota to raise",
    REMEDY_KIND_REQUEST: "changes to the request",
    REMEDY_KIND_MOVES: "moves",
    REMEDY_KIND_VICTIMS: "victims",
    REMEDY_KIND_NODES: "new nodes",
}


def show_advice(screen: Screen, advice: Advice) -> None:
    found = advice.found or FindRemediesResponse()
    if (lack := _lack(found)) or advice.place:
        screen.line()
    if lack:
        screen.line(f"It lacks {lack}.")
    if advice.place:
        _show_place(screen, advice.place)
    if not (advice.found or advice.not_tried):
        return
    screen.line()
    screen.line(("What would help", BOLD))
    screen.line()
    if found.verdict != VERDICT_BLOCKED:
        text = f"Not tried: {advice.not_tried}" if advice.not_tried else _without_remedies(advice)
        screen.line((f"{text}.", WARNING), indent=2)
    for remedy in found.remedies:
        screen.line(f"{remedy.message}.", indent=2)
        _show_command(screen, advice.command_for(remedy))
    if found.remedies and found.searches:
        screen.line()
    for search in found.searches:
        screen.line(_search_line(search), indent=2)
        _show_command(screen, advice.command_to_finish(search))
    if found.remedies and advice.place and advice.place.position > 1:
        screen.line()
        screen.line("The workloads ahead of it in the line may take the new quota or room first.", indent=2)
    if found.remedies and reads_standard_input():
        screen.line()
        screen.line(("Give these commands the same standard input.", DIM), indent=2)


def list_advice(screen: Screen, advice: Sequence[Advice]) -> None:
    """A row for each pod or gang, with its first remedy. Those that were not tried are only counted."""
    rows: list[list[Cell]] = []
    for each in advice:
        found, place = each.found or FindRemediesResponse(), each.place
        in_line = f"{place.rank} in {place.workload.cluster_queue}" if place else ""
        start = _start(place.workload.held_room.expected_start) if place else ""
        first, *others = [remedy.message for remedy in found.remedies] or [_without_remedies(each)]
        rows.append([each.pod, _lack(found), in_line, start, first + (f", or {len(others)} more" if others else "")])
    if rows := [row for row, each in zip(rows, advice, strict=True) if each.found or each.place]:
        screen.line()
        screen.table(["PENDING POD", "LACKS", "IN LINE", "EXPECTED START", "WHAT WOULD HELP"], rows)
    if untried := [each for each in advice if each.not_tried]:
        screen.line()
        count = pluralize(len(untried), "more pod" if len(untried) < len(advice) else "pod")
        screen.line((f"Remedies were not tried for {count}: {untried[0].not_tried}.", WARNING))


def _lack(found: FindRemediesResponse) -> str:
    """Empty where there is no quota to tell room from, or the search for it did not finish."""
    if not found.has_queue or not (found.lacks_quota or found.lacks_room):
        return ""
    if found.lacks_quota and found.lacks_room:
        return "both quota and room"
    if any(each.kind == REMEDY_KIND_QUOTA and each.verdict == VERDICT_UNDECIDED for each in found.searches):
        return "quota" if found.lacks_quota else "room"
    return "quota, not room" if found.lacks_quota else "room, not quota"


def _without_remedies(advice: Advice) -> str:
    if advice.found is None:
        return "Not tried" if advice.not_tried else ""
    if advice.found.verdict == VERDICT_POSSIBLE:
        return "Nothing is needed: enough of its pods fit"
    is_undecided = VERDICT_UNDECIDED in (advice.found.verdict, *(each.verdict for each in advice.found.searches))
    return "Undecided, which more --remedy-time may change" if is_undecided else "Nothing that was tried"


def _show_place(screen: Screen, place: PlaceInLine) -> None:
    workload, room = place.workload, place.workload.held_room
    # The refusal above has given the figures of a quota that is used up.
    why = "it waits for quota" if workload.reason == WAIT_REASON_LACKS_QUOTA else workload.message
    screen.line(f"It is {place.rank} in the line of ClusterQueue {workload.cluster_queue}: {why}.")
    if workload.HasField("held_room"):
        start = _start(room.expected_start)
        when = (
            f"It is expected to start {start}" if start else "A pod in its way has no time limit to tell its start by"
        )
        screen.line(f"Room is held for it on {short_list(room.nodes)}. {when}.")


def _start(moment: Timestamp) -> str:
    if not moment.seconds:
        return ""
    return f"by {format_expiry(moment)}" if moment.seconds > time.time() else "now"


def _search_line(search: RemedySearch) -> Cell:
    noun = _NOUNS.get(search.kind, "remedies of another kind")
    if not search.tried:
        return f"Not tried: {noun}, since {search.message}.", DIM if search.verdict == VERDICT_BLOCKED else WARNING
    if search.verdict == VERDICT_BLOCKED:
        return f"No {noun}: {search.message}.", DIM
    return f"Undecided: {noun}, since {search.message}.", WARNING


def _show_command(screen: Screen, command: str) -> None:
    # A table's row is never wrapped, so it can be copied.
    screen.table([], [[(command, DIM)]] if command else [], indent=4)
