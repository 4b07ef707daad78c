"""`moorage watch`, which prints a line for each change to a cluster's objects, holds and reservations.

A reservation has one hold for each of its pods: the node resources and devices kept for it. A commit is one atomic set
of changes. Its position is written REVISION@HISTORY: its number and its random id.
"""

from __future__ import annotations

from itertools import islice

import click

from moorage import Client
from moorage.v1.cluster_pb2 import Event
from moorage.v1.common_pb2 import Position
from moorage.v1.hold_pb2 import HoldPhase
from moorage_cli.connection import with_client
from moorage_cli.options import COUNT, POSITION, output_option
from moorage_cli.output.screen import DIM, Screen, enum_words, format_expiry, namespaced_name, print_json


@click.command()
@click.option("--after", type=POSITION, help="Start after this position. Default: now.")
@click.option("--count", type=COUNT, help="Stop after N commits.")
@output_option
@with_client
def watch(client: Client, after: Position | None, count: int | None, as_json: bool) -> None:
    """Print changes as they are committed, reconnecting if needed. With -o json, each commit is one line."""
    screen, commits = Screen(), client.watch(after)
    if after is None:
        # Without a position, the first response has no events and only says where the watch starts.
        start = next(commits)
        Screen(stderr=True).line((f"Watching after {start.revision}@{start.history}", DIM))
    for commit in islice(commits, count):
        if as_json:
            print_json(commit, one_line=True)
        else:
            screen.table([], [[(str(commit.revision), DIM), _describe_event(event)] for event in commit.events])


def _describe_event(event: Event) -> str:
    match event.WhichOneof("change"):
        case "applied":
            return f"{event.applied.kind} {namespaced_name(event.applied)} applied"
        case "deleted":
            return f"{event.deleted.kind} {namespaced_name(event.deleted)} deleted"
        case "hold":
            hold = event.hold
            state = f"displaced: {hold.displaced}" if hold.displaced else enum_words(HoldPhase.DESCRIPTOR, hold.phase)
            return f"Hold of {namespaced_name(hold.pod)} on {hold.node} {state}"
        case "hold_ended":
            return f"Hold of {namespaced_name(event.hold_ended)} ended"
        case "reservation":
            reservation = event.reservation
            until = f" until {format_expiry(reservation.expire_time)}" if reservation.HasField("expire_time") else ""
            state = f"ended: {reservation.ended}" if reservation.ended else f"stands{until}"
            return f"Reservation {reservation.id} {state}"
    return "A change of a kind that this version does not know"
