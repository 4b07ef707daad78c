"""PlacementService: the RPCs that decide where pods go, and that manage the resulting reservations.

A demand is the pods to place, with their claims. Allocate says where they would go, and stores nothing. Reserve also
records a reservation, which has one hold for each placed pod: its node and devices are kept for it. Holds expire at the
reservation's deadline (its lease), unless Renew moves the deadline or Confirm stops them from expiring. Release ends
holds at once.

Each response has a position: the commit in the store's log that it reflects, given by its `revision` number and its
random id, which the API calls `history`. A write with `frees` is accepted even by a full store. Confirm and Renew use
it too, because they only rewrite records, and refusing them would let holds expire that are still needed.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection

from moorage.v1 import placement_pb2 as pb
from moorage_server.commit.clusters import Clusters
from moorage_server.model.errors import InvalidInput
from moorage_server.model.nodes import Node
from moorage_server.plugins.nominated_pods.index import NominationIndex
from moorage_server.plugins.volumes.index import VolumeIndex
from moorage_server.reservations import leases
from moorage_server.reservations.recheck import may_help
from moorage_server.reservations.reserve import allocate, reserve
from moorage_server.rpc.convert import request_limits, requests, responses
from moorage_server.rpc.middleware.calls import AccessRole, ServerCall, needs
from moorage_server.scheduler.assumed_objects import assuming
from moorage_server.scheduler.placement import Decisions
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import Hold, Phase, Reservation
from moorage_server.state.transaction import Transaction
from moorage_store import HistoryLost

_MAX_HOLDS_PER_PAGE = 2000
_ListedReservation = tuple[Reservation, list[tuple[Hold, bool]]]
"""A reservation and its holds, each with whether all of its pod's volume claims are bound."""


class PlacementService:
    def __init__(self, clusters: Clusters) -> None:
        self._clusters = clusters

    @needs(AccessRole.READ)
    def allocate(self, request: pb.AllocateRequest, call: ServerCall) -> pb.AllocateResponse:
        timer, demand = call.timer(), requests.demand(request.demand)
        cluster = self._clusters.get(request.cluster)

        def decide(transaction: Transaction) -> Decisions:
            request_limits.check_candidates(request.candidates, len(demand.pods), len(transaction.state.objects(Node)))
            return allocate(transaction, demand, request.candidates)

        decided, position = cluster.read(assuming(demand, decide), timer)
        response = pb.AllocateResponse(revision=position.revision, history=responses.history(position))
        responses.fill_answer(response, decided, demand, request.demand.allocation_as_json)
        return response

    @needs(AccessRole.RESERVE)
    def reserve(self, request: pb.ReserveRequest, call: ServerCall) -> pb.ReserveResponse:
        timer, options, demand = call.timer(), requests.reserve_options(request), requests.demand(request.demand)
        cluster = self._clusters.get(request.cluster)
        reserved, position = cluster.write(
            assuming(demand, lambda transaction: reserve(transaction, demand, options)), timer
        )
        # The position's third part, a hash of the previous position, is left out. A retry must get the same response,
        # and could not reproduce that part.
        revision, history, _ = reserved.made_at or position
        response = pb.ReserveResponse(revision=revision, history=history)
        response.judged_at.revision, response.judged_at.history, _ = reserved.decided_at
        if (reservation := reserved.reservation) is not None:
            response.reservation_id = reservation.id
            if reservation.deadline:
                response.expire_time.seconds, microseconds = divmod(reservation.deadline, leases.SECOND)
                response.expire_time.nanos = 1000 * microseconds
        responses.fill_answer(response, reserved.decided, demand, request.demand.allocation_as_json)
        return response

    @needs(AccessRole.RESERVE)
    def confirm(self, request: pb.ConfirmRequest, call: ServerCall) -> pb.ConfirmResponse:
        reservation, pods = _require_reservation_id(request.reservation_id), requests.pod_refs(request.pods, "pods")
        cluster = self._clusters.get(request.cluster)
        _, position = cluster.write(
            lambda transaction: leases.confirm(transaction, reservation, pods), call.timer(), frees=True
        )
        return pb.ConfirmResponse(revision=position.revision, history=responses.history(position))

    @needs(AccessRole.RESERVE)
    def release(self, request: pb.ReleaseRequest, call: ServerCall) -> pb.ReleaseResponse:
        pods, cluster = requests.pod_refs(request.pods, "pods"), self._clusters.get(request.cluster)
        _, position = cluster.write(
            lambda transaction: leases.release(transaction, request.reservation_id, pods), call.timer(), frees=True
        )
        return pb.ReleaseResponse(revision=position.revision, history=responses.history(position))

    @needs(AccessRole.RESERVE)
    def renew(self, request: pb.RenewRequest, call: ServerCall) -> pb.RenewResponse:
        reservation = _require_reservation_id(request.reservation_id)
        ttl = requests.ttl(request.ttl) if request.HasField("ttl") else leases.DEFAULT_TTL
        cluster = self._clusters.get(request.cluster)
        deadline, position = cluster.write(
            lambda transaction: leases.renew(transaction, reservation, ttl), call.timer(), frees=True
        )
        response = pb.RenewResponse(revision=position.revision, history=responses.history(position))
        if deadline:
            response.expire_time.FromMicroseconds(deadline)
        return response

    @needs(AccessRole.READ)
    def list_reservations(self, request: pb.ListReservationsRequest, call: ServerCall) -> pb.ListReservationsResponse:
        size = requests.page_size(request.page_size, default=100, maximum=1000)
        pod = requests.pod_ref(request.pod, "pod") if request.HasField("pod") else None

        def page(transaction: Transaction) -> tuple[list[_ListedReservation], bool]:
            """Returns the page, and whether more reservations follow it."""
            state, volume_index = transaction.state, transaction.state.index(VolumeIndex)
            listed: list[_ListedReservation] = []
            hold_count = 0
            found = heapq.nsmallest(size + 1, _matching_reservations(state, request, pod), key=lambda each: each.id)
            for reservation in found[:size]:
                holds = state.holds.of_reservation(reservation)
                listed.append((reservation, [(hold, volume_index.all_bound(hold.pod)) for hold in holds]))
                hold_count += len(holds)
                if hold_count >= _MAX_HOLDS_PER_PAGE:
                    break
            return listed, len(listed) < len(found)

        (listed, more), position = self._clusters.get(request.cluster).read(page, call.timer())
        response = pb.ListReservationsResponse(revision=position.revision, history=responses.history(position))
        for reservation, holds in listed:
            message = response.reservations.add()
            responses.fill_reservation(message, reservation, any(hold.phase is Phase.LEASED for hold, _ in holds))
            for hold, volumes_bound in holds:
                responses.fill_hold(message.holds.add(), hold, volumes_bound)
        if more:
            response.next_page_token = response.reservations[-1].id
        return response

    @needs(AccessRole.READ)
    def recheck(self, request: pb.RecheckRequest, call: ServerCall) -> pb.RecheckResponse:
        """Says whether anything has changed since a pod was refused that could make it fit, without placing it."""
        since, cluster = requests.position(request.refused_at), self._clusters.get(request.cluster)
        codes = [code for code, number in responses.CODES.items() if number in request.codes]
        nominated, position = cluster.read(
            lambda transaction: frozenset(transaction.state.index(NominationIndex).pods), call.timer()
        )
        try:
            may_fit = may_help(self._clusters.store.changes(cluster.name, since).entries, codes, nominated)
        except HistoryLost:
            # The log no longer has the commits since the refusal, so any of them may have made room.
            may_fit = True
        return pb.RecheckResponse(revision=position.revision, history=responses.history(position), may_fit=may_fit)


def _require_reservation_id(text: str) -> str:
    if not text:
        raise InvalidInput("reservation_id", "it is empty", "give the id from a Reserve that placed something")
    return text


def _matching_reservations(
    state: ClusterState, request: pb.ListReservationsRequest, pod: leases.PodRef | None
) -> list[Reservation]:
    """The reservations after the page token that pass the request's filters. An ended one is found only by its id."""
    hold_index = state.holds
    ids: Collection[str] = hold_index.reservations.keys()
    if request.reservation_id:
        ids = {request.reservation_id} & set(ids)
    if pod is not None:
        hold = hold_index.of_pod(*pod)
        ids = [hold.reservation] if hold and hold.reservation in ids else []
    if request.node:
        ids = {hold.reservation for hold in hold_index.by_id.values() if hold.node == request.node}.intersection(ids)
    found = (hold_index.reservations[each] for each in ids if each > request.page_token)
    return [
        each for each in found if request.owner in ("", each.owner) and (request.reservation_id or not each.end_cause)
    ]
