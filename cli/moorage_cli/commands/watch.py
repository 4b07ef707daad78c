"""`moorage watch`."""

from __future__ import annotations

from itertools import islice

import click

from moorage._client import Client
from moorage.v1.cluster_pb2 import Event
from moorage.v1.common_pb2 import Position
from moorage.v1.hold_pb2 import HoldPhase
from moorage_cli.connection import with_client
from moorage_cli.options import COUNT, POSITION, output_option
from moorage_cli.output.screen import FAINT, Screen, expiry, key_of, print_json, word_for


@click.command()
@click.option("--after", type=POSITION, help="Start after this position. Default: now.")
@click.option("--count", type=COUNT, help="Stop after N commits.")
@output_option
@with_client
def watch(client: Client, after: Position | None, count: int | None, as_json: bool) -> None:
    """Print changes as they are committed, across lost connections. With -o json, one line a commit."""
    screen, commits = Screen(), client.watch(after)
    if after is None:
        start = next(commits)
        Screen(stderr=True).line((f"Watching after {start.revision}@{start.history}", FAINT))
    for commit in islice(commits, count):
        if as_json:
            print_json(commit, one_line=True)
        else:
            screen.table([], [[(str(commit.revision), FAINT), _sentence(event)] for event in commit.events])


def _sentence(event: Event) -> str:
    match event.WhichOneof("change"):
        case "applied":
            return f"{event.applied.kind} {key_of(event.applied)} applied"
        case "deleted":
            return f"{event.deleted.kind} {key_of(event.deleted)} deleted"
        case "hold":
            hold = event.hold
            state = f"displaced: {hold.displaced}" if hold.displaced else word_for(HoldPhase.DESCRIPTOR, hold.phase)
            return f"Hold of {key_of(hold.pod)} on {hold.node} {state}"
        case "hold_ended":
            return f"Hold of {key_of(event.hold_ended)} ended"
        case "reservation":
            reservation = event.reservation
            until = f" until {expiry(reservation.expire_time)}" if reservation.HasField("expire_time") else ""
            state = f"ended: {reservation.ended}" if reservation.ended else f"stands{until}"
            return f"Reservation {reservation.id} {state}"
    return "A change of a kind that this version does not know"
