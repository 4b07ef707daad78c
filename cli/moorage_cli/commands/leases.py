"""`moorage confirm`, `release`, `renew` and `reservations`: the commands for a reservation that already exists.

A reservation has one hold for each of its pods: the node resources and devices that are kept for it. Holds expire
with the reservation's lease (its time limit, not a Lease object) unless they are confirmed.
"""

from __future__ import annotations

import click

from moorage import Client
from moorage.v1.common_pb2 import ObjectRef
from moorage.v1.hold_pb2 import HOLD_PHASE_LEASED, Hold, HoldPhase, Reservation
from moorage_cli.connection import with_client, with_client_or_dump
from moorage_cli.options import DURATION, NAME, POD, TEXT, output_option
from moorage_cli.output.decisions import device_names
from moorage_cli.output.screen import BAD, Cell, Screen, as_dict, enum_words, format_expiry, namespaced_name, print_json
from moorage_cli.output.text import short_list

HOLD_HEADINGS = ("RESERVATION", "OWNER", "POD", "NODE", "PHASE", "DEVICES", "EXPIRES", "NOTE")

_reservation_argument = click.argument("reservation", type=NAME)
_pods_option = click.option("--pod", "pods", type=POD, multiple=True, help="Only this pod. Repeatable.")


@click.command()
@_reservation_argument
@_pods_option
@output_option
@with_client
def confirm(client: Client, reservation: str, pods: tuple[ObjectRef, ...], as_json: bool) -> None:
    """Mark a reservation's pods as bound, so that what it holds for them no longer expires."""
    answer = client.confirm(reservation, pods or None)
    if as_json:
        print_json(answer)
    else:
        Screen().line(f"Confirmed {_describe_target(reservation, pods)}.")


@click.command()
@_reservation_argument
@_pods_option
@output_option
@with_client
def release(client: Client, reservation: str, pods: tuple[ObjectRef, ...], as_json: bool) -> None:
    """Free what a reservation holds. It is not an error if the reservation has ended or never existed."""
    answer = client.release(reservation, pods or None)
    if as_json:
        print_json(answer)
    else:
        Screen().line(f"Released {_describe_target(reservation, pods)}.")


def _describe_target(reservation: str, pods: tuple[ObjectRef, ...]) -> str:
    return f"{short_list([namespaced_name(pod) for pod in pods])} of {reservation}" if pods else reservation


@click.command()
@_reservation_argument
@click.option("--ttl", type=DURATION, help="How long the lease lasts from now. Default: 5m.")
@output_option
@with_client
def renew(client: Client, reservation: str, ttl: float | None, as_json: bool) -> None:
    """Extend a reservation's lease. A lease is never shortened."""
    answer = client.renew(reservation, ttl=ttl)
    if as_json:
        print_json(answer)
    elif answer.HasField("expire_time"):
        Screen().line(f"Renewed {reservation} until {format_expiry(answer.expire_time)}.")
    else:
        Screen().line(f"{reservation} is confirmed, and does not expire.")


@click.command()
@click.argument("reservation_id", type=NAME, required=False, metavar="[RESERVATION]")
@click.option("--owner", type=TEXT, default="", help="Only the reservations of this owner.")
@click.option("--node", type=TEXT, default="", metavar="NAME", help="Only those with a hold on this node.")
@click.option("--pod", type=POD, help="Only the one that holds this pod.")
@output_option
@with_client_or_dump
def reservations(
    client: Client, reservation_id: str | None, owner: str, node: str, pod: ObjectRef | None, as_json: bool
) -> None:
    """List the active reservations. A reservation that is named is shown even if it has ended."""
    found = list(client.list_reservations(owner=owner, node=node, pod=pod, reservation_id=reservation_id or ""))
    if as_json:
        print_json({"reservations": [as_dict(reservation) for reservation in found]})
        return
    screen = Screen()
    screen.table(HOLD_HEADINGS, [hold_row(hold, reservation) for reservation in found for hold in reservation.holds])
    for reservation in found:
        if reservation.ended:
            screen.line(f"{reservation.id} has ended: {reservation.ended}")
    if not found:
        Screen(stderr=True).line("No reservations.")


def hold_row(hold: Hold, reservation: Reservation) -> list[Cell]:
    """A row under HOLD_HEADINGS.

    The note says that the hold is displaced (the cluster has changed so that it cannot be honoured), is a placeholder,
    or waits for its victims to be evicted. Otherwise it gives the topology domain of a gang, such as its rack.
    """
    note: Cell = f"{reservation.topology_key}={reservation.domain}" if reservation.domain else ""
    if hold.displaced:
        note = (f"displaced: {hold.displaced}", BAD)
    elif hold.placeholder and hold.planned:
        note = f"for the replacement of {namespaced_name(hold.replaces)}" if hold.replaces.name else "held by a plan"
    elif hold.placeholder:
        note = "the pod does not exist yet"
    elif hold.victims:
        note = f"waits for {short_list([namespaced_name(victim) for victim in hold.victims], 3)}"
    return [
        hold.reservation_id,
        reservation.owner,
        namespaced_name(hold.pod),
        hold.node,
        enum_words(HoldPhase.DESCRIPTOR, hold.phase),
        device_names(hold.claims, hold.node),
        format_expiry(reservation.expire_time) if hold.phase == HOLD_PHASE_LEASED else "",
        note,
    ]
