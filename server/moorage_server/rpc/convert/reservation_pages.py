"""The pages of ListReservations. A hold is the room that a reservation keeps for one pod.

A page ends between reservations, unless one is too large for a page by itself. The next page then repeats that
reservation with further holds, and the page token is its id, a slash and the index of the next hold.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection
from typing import NamedTuple

from moorage.v1 import hold_pb2
from moorage.v1 import placement_pb2 as pb
from moorage_server.plugins.volumes.index import VolumeIndex
from moorage_server.reservations.displacement import why_holds_wait
from moorage_server.reservations.leases import PodRef
from moorage_server.rpc.convert import responses
from moorage_server.rpc.convert.message_size import FULL_BYTES, SizeBudget
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import Hold, Phase, Reservation

_MAX_HOLDS_PER_PAGE = 2000


class _Listed(NamedTuple):
    reservation: Reservation
    leased: bool
    holds: list[tuple[Hold, bool]]
    """Each with whether its pod's volumes are bound."""


class Page(NamedTuple):
    listed: list[_Listed]
    has_more: bool
    waiting_for: dict[str, str]
    """By id, what keeps each nominated hold from being confirmed."""


def take_page(state: ClusterState, request: pb.ListReservationsRequest, pod: PodRef | None, size: int) -> Page:
    """The most that the page can list. `fill_page` may leave some of it for the next."""
    last_id, _, next_hold = request.page_token.partition("/")
    matching = (
        each for each in _matching(state, request, pod) if each.id > last_id or (next_hold and each.id == last_id)
    )
    found = heapq.nsmallest(size + 1, matching, key=lambda each: each.id)
    volumes, listed, hold_count = state.index(VolumeIndex), [], 0
    for reservation in found[:size]:
        holds = state.holds.of_reservation(reservation)
        leased = any(hold.phase is Phase.LEASED for hold in holds)
        if pod is not None and request.only_hold_of_pod:
            holds = list(filter(None, [state.holds.of_pod(*pod)]))
        if reservation.id == last_id and next_hold.isdecimal():
            sent = set(reservation.holds[: int(next_hold[:9])])
            holds = [hold for hold in holds if hold.id not in sent]
        listed.append(_Listed(reservation, leased, [(hold, volumes.all_bound(hold.pod)) for hold in holds]))
        hold_count += len(holds)
        if hold_count >= _MAX_HOLDS_PER_PAGE:
            break
    waiting_for = why_holds_wait(state, [hold for each in listed for hold, _ in each.holds])
    return Page(listed, len(listed) < len(found), waiting_for)


def fill_page(response: pb.ListReservationsResponse, page: Page, *, may_divide: bool) -> None:
    budget, has_more = SizeBudget(FULL_BYTES), page.has_more
    for reservation, leased, holds in page.listed:
        message = hold_pb2.Reservation()
        responses.fill_reservation(message, reservation, leased)
        hold_budget, left_out = SizeBudget(FULL_BYTES), None
        for hold, volumes_bound in holds:
            responses.fill_hold(added := message.holds.add(), hold, volumes_bound)
            added.waiting_for = page.waiting_for.get(hold.id, "")
            if may_divide and not hold_budget.takes(added):
                del message.holds[-1]
                left_out = hold
                break
        if not budget.takes(message) or (left_out and response.reservations):
            has_more = True
            break
        response.reservations.append(message)
        if left_out:
            response.next_page_token = f"{reservation.id}/{reservation.holds.index(left_out.id)}"
            return
    if has_more:
        response.next_page_token = response.reservations[-1].id


def _matching(state: ClusterState, request: pb.ListReservationsRequest, pod: PodRef | None) -> list[Reservation]:
    """The reservations that pass the request's filters. An ended one is found only by its id."""
    index = state.holds
    ids: Collection[str] = index.reservations.keys()
    if request.reservation_id:
        ids = [request.reservation_id] if request.reservation_id in ids else []
    if pod is not None:
        hold = index.of_pod(*pod)
        ids = [hold.reservation] if hold and hold.reservation in ids else []
    if request.node:
        ids = {hold.reservation for hold in index.by_id.values() if hold.node == request.node}.intersection(ids)
    found = map(index.reservations.__getitem__, ids)
    return [
        each for each in found if request.owner in ("", each.owner) and (request.reservation_id or not each.end_cause)
    ]
