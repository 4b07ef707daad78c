"""PlacementService."""

from __future__ import annotations

import heapq
from collections.abc import Collection

from moorage.v1 import placement_pb2 as pb
from moorage_server.commit.clusters import Clusters
from moorage_server.model.errors import InvalidInput
from moorage_server.model.nodes import Node
from moorage_server.plugins.volumes.index import VolumeIndex
from moorage_server.reservations import leases
from moorage_server.reservations.recheck import may_help
from moorage_server.reservations.reserve import allocate, reserve
from moorage_server.rpc.convert import request_limits as totals
from moorage_server.rpc.convert import requests, responses
from moorage_server.rpc.middleware.calls import Call, Role, needs
from moorage_server.scheduler.placement import Decided
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import Hold, Phase, Reservation
from moorage_server.state.transaction import Transaction
from moorage_store import HistoryLost

_HOLDS_A_PAGE = 2000
_Listed = tuple[Reservation, list[tuple[Hold, bool]]]


class PlacementService:
    def __init__(self, clusters: Clusters) -> None:
        self._clusters = clusters

    @needs(Role.READ)
    def allocate(self, request: pb.AllocateRequest, call: Call) -> pb.AllocateResponse:
        timer, demand = call.timer(), requests.demand(request.demand)
        cluster = self._clusters.get(request.cluster)

        def decide(transaction: Transaction) -> Decided:
            totals.check_candidates(request.candidates, len(demand.pods), len(transaction.state.objects(Node)))
            return allocate(transaction, demand, request.candidates)

        decided, position = cluster.read(decide, timer)
        response = pb.AllocateResponse(revision=position.revision, history=responses.history(position))
        responses.fill_answer(response, decided, demand, request.demand.allocation_as_json)
        return response

    @needs(Role.RESERVE)
    def reserve(self, request: pb.ReserveRequest, call: Call) -> pb.ReserveResponse:
        timer, terms, demand = call.timer(), requests.terms(request), requests.demand(request.demand)
        reserved, position = self._clusters.get(request.cluster).write(lambda txn: reserve(txn, demand, terms), timer)
        # Without the lineage, which a retry could not repeat.
        revision, history, _ = reserved.made_at or position
        response = pb.ReserveResponse(revision=revision, history=history)
        response.judged_at.revision, response.judged_at.history, _ = reserved.judged_at
        if (reservation := reserved.reservation) is not None:
            response.reservation_id = reservation.id
            if reservation.deadline:
                response.expire_time.seconds, microseconds = divmod(reservation.deadline, leases.SECOND)
                response.expire_time.nanos = 1000 * microseconds
        responses.fill_answer(response, reserved.decided, demand, request.demand.allocation_as_json)
        return response

    @needs(Role.RESERVE)
    def confirm(self, request: pb.ConfirmRequest, call: Call) -> pb.ConfirmResponse:
        reservation, pods = _reservation_id(request.reservation_id), requests.pod_refs(request.pods, "pods")
        cluster = self._clusters.get(request.cluster)
        _, position = cluster.write(lambda txn: leases.confirm(txn, reservation, pods), call.timer(), frees=True)
        return pb.ConfirmResponse(revision=position.revision, history=responses.history(position))

    @needs(Role.RESERVE)
    def release(self, request: pb.ReleaseRequest, call: Call) -> pb.ReleaseResponse:
        pods, cluster = requests.pod_refs(request.pods, "pods"), self._clusters.get(request.cluster)
        _, position = cluster.write(
            lambda txn: leases.release(txn, request.reservation_id, pods), call.timer(), frees=True
        )
        return pb.ReleaseResponse(revision=position.revision, history=responses.history(position))

    @needs(Role.RESERVE)
    def renew(self, request: pb.RenewRequest, call: Call) -> pb.RenewResponse:
        reservation = _reservation_id(request.reservation_id)
        ttl = requests.ttl(request.ttl) if request.HasField("ttl") else leases.DEFAULT_TTL
        cluster = self._clusters.get(request.cluster)
        deadline, position = cluster.write(lambda txn: leases.renew(txn, reservation, ttl), call.timer(), frees=True)
        response = pb.RenewResponse(revision=position.revision, history=responses.history(position))
        if deadline:
            response.expire_time.FromMicroseconds(deadline)
        return response

    @needs(Role.READ)
    def list_reservations(self, request: pb.ListReservationsRequest, call: Call) -> pb.ListReservationsResponse:
        size = requests.page_size(request.page_size, 100, 1000)
        pod = requests.pod_ref(request.pod, "pod") if request.HasField("pod") else None

        def page(transaction: Transaction) -> tuple[list[_Listed], bool]:
            state, listed, holds = transaction.state, list[_Listed](), 0
            found = heapq.nsmallest(size + 1, _matching(state, request, pod), key=lambda each: each.id)
            for reservation in found[:size]:
                standing = state.holds.of_reservation(reservation)
                listed.append(
                    (reservation, [(hold, state.index(VolumeIndex).all_bound(hold.pod)) for hold in standing])
                )
                if (holds := holds + len(standing)) >= _HOLDS_A_PAGE:
                    break
            return listed, len(listed) < len(found)

        (listed, more), position = self._clusters.get(request.cluster).read(page, call.timer())
        response = pb.ListReservationsResponse(revision=position.revision, history=responses.history(position))
        for reservation, holds in listed:
            message = response.reservations.add()
            responses.fill_reservation(message, reservation, any(hold.phase is Phase.LEASED for hold, _ in holds))
            for hold, volumes_bound in holds:
                responses.fill_hold(message.holds.add(), hold, volumes_bound)
        response.next_page_token = listed[-1][0].id if more else ""
        return response

    @needs(Role.READ)
    def recheck(self, request: pb.RecheckRequest, call: Call) -> pb.RecheckResponse:
        since, cluster = requests.position(request.refused_at), self._clusters.get(request.cluster)
        codes = [code for code, number in responses.CODES.items() if number in request.codes]
        _, position = cluster.read(lambda _: None, call.timer())
        try:
            may_fit = may_help(self._clusters.store.changes(cluster.name, since).entries, codes)
        except HistoryLost:
            may_fit = True
        return pb.RecheckResponse(revision=position.revision, history=responses.history(position), may_fit=may_fit)


def _reservation_id(text: str) -> str:
    if not text:
        raise InvalidInput("reservation_id", "it is empty", "give the id from a Reserve that placed something")
    return text


def _matching(state: ClusterState, request: pb.ListReservationsRequest, pod: leases.PodRef | None) -> list[Reservation]:
    book = state.holds
    ids: Collection[str] = book.reservations.keys()
    if request.reservation_id:
        ids = {request.reservation_id} & set(ids)
    if pod is not None:
        hold = book.of_pod(*pod)
        ids = [hold.reservation] if hold and hold.reservation in ids else []
    if request.node:
        ids = {hold.reservation for hold in book.by_id.values() if hold.node == request.node}.intersection(ids)
    found = (book.reservations[each] for each in ids if each > request.page_token)
    return [each for each in found if request.owner in ("", each.owner) and (request.reservation_id or not each.ending)]
