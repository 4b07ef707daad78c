"""`moorage confirm`, `release`, `renew` and `reservations`."""

from __future__ import annotations

import click

from moorage._client import Client
from moorage.v1.common_pb2 import ObjectRef
from moorage.v1.hold_pb2 import HOLD_PHASE_LEASED, Hold, HoldPhase, Reservation
from moorage_cli.connection import with_client, with_client_or_dump
from moorage_cli.options import DURATION, NAME, POD, TEXT, output_option
from moorage_cli.output.decisions import device_names
from moorage_cli.output.screen import BAD, Cell, Screen, as_dict, expiry, key_of, print_json, word_for
from moorage_cli.output.text import some_of

HOLD_HEADINGS = ("RESERVATION", "OWNER", "POD", "NODE", "PHASE", "DEVICES", "EXPIRES", "NOTE")

_reservation = click.argument("reservation", type=NAME)
_pods = click.option("--pod", "pods", type=POD, multiple=True, help="Only this pod. Repeatable.")


@click.command()
@_reservation
@_pods
@output_option
@with_client
def confirm(client: Client, reservation: str, pods: tuple[ObjectRef, ...], as_json: bool) -> None:
    """Say that a reservation's pods are bound, so that their holds no longer expire."""
    answer = client.confirm(reservation, pods or None)
    if as_json:
        print_json(answer)
    else:
        Screen().line(f"Confirmed {_part(reservation, pods)}.")


@click.command()
@_reservation
@_pods
@output_option
@with_client
def release(client: Client, reservation: str, pods: tuple[ObjectRef, ...], as_json: bool) -> None:
    """Give back what a reservation holds. One that has ended, or never was, is no error."""
    answer = client.release(reservation, pods or None)
    if as_json:
        print_json(answer)
    else:
        Screen().line(f"Released {_part(reservation, pods)}.")


def _part(reservation: str, pods: tuple[ObjectRef, ...]) -> str:
    return f"{some_of([key_of(pod) for pod in pods])} of {reservation}" if pods else reservation


@click.command()
@_reservation
@click.option("--ttl", type=DURATION, help="How long the lease lasts from now. Default: 5m.")
@output_option
@with_client
def renew(client: Client, reservation: str, ttl: float | None, as_json: bool) -> None:
    """Start a reservation's lease again. A lease is never shortened."""
    answer = client.renew(reservation, ttl=ttl)
    if as_json:
        print_json(answer)
    elif answer.HasField("expire_time"):
        Screen().line(f"Renewed {reservation} until {expiry(answer.expire_time)}.")
    else:
        Screen().line(f"{reservation} is confirmed, and does not expire.")


@click.command()
@click.argument("reservation", type=NAME, required=False)
@click.option("--owner", type=TEXT, default="", help="Only this owner's.")
@click.option("--node", type=TEXT, default="", metavar="NAME", help="Only those with a hold on this node.")
@click.option("--pod", type=POD, help="Only the one that holds this pod.")
@output_option
@with_client_or_dump
def reservations(
    client: Client, reservation: str | None, owner: str, node: str, pod: ObjectRef | None, as_json: bool
) -> None:
    """List the reservations that stand. One that is named is shown even if it has ended."""
    found = list(client.list_reservations(owner=owner, node=node, pod=pod, reservation_id=reservation or ""))
    if as_json:
        print_json({"reservations": [as_dict(each) for each in found]})
        return
    screen = Screen()
    screen.table(HOLD_HEADINGS, [hold_row(hold, each) for each in found for hold in each.holds])
    for each in found:
        if each.ended:
            screen.line(f"{each.id} has ended: {each.ended}")
    if not found:
        Screen(stderr=True).line("No reservations.")


def hold_row(hold: Hold, reservation: Reservation) -> list[Cell]:
    note: Cell = f"{reservation.topology_key}={reservation.domain}" if reservation.domain else ""
    if hold.displaced:
        note = (f"displaced: {hold.displaced}", BAD)
    elif hold.victims:
        note = f"waits for {some_of([key_of(victim) for victim in hold.victims], 3)}"
    return [
        hold.reservation_id,
        reservation.owner,
        key_of(hold.pod),
        hold.node,
        word_for(HoldPhase.DESCRIPTOR, hold.phase),
        device_names(hold.claims, hold.node),
        expiry(reservation.expire_time) if hold.phase == HOLD_PHASE_LEASED else "",
        note,
    ]
