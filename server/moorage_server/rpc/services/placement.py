"""PlacementService: the RPCs that decide where pods go, and that manage the resulting reservations.

A demand is the pods to place, with their claims. Allocate says where they would go, and stores nothing. Reserve also
records a reservation, which has one hold for each placed pod: its node and devices are kept for it. Holds expire at the
reservation's deadline (its lease), unless Renew moves the deadline or Confirm stops them from expiring. Release ends
holds at once.

Each response has a position: the commit in the store's log that it reflects, given by its `revision` number and its
random id, which the API calls `history`. Even a full store accepts Confirm, Renew and Release. They need next to no new
space, and refusing them would let holds expire that are still needed.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from moorage.v1 import placement_pb2 as pb
from moorage_server.commit.clusters import Clusters
from moorage_server.model.errors import InvalidInput
from moorage_server.model.nodes import Node
from moorage_server.reservations import leases
from moorage_server.reservations.reserve import allocate, reserve
from moorage_server.reservations.take_over import take_over
from moorage_server.rpc.convert import held_plans, request_limits, requests, reservation_pages, responses
from moorage_server.rpc.middleware.calls import AccessRole, ServerCall, needs
from moorage_server.rpc.middleware.namespace_limit import check_demand, check_namespace, denial, on_own_reservations
from moorage_server.scheduler.assumed_objects import assuming
from moorage_server.scheduler.hints import reading as hints
from moorage_server.scheduler.hints.hint import Event, Hint
from moorage_server.scheduler.placement import Decisions
from moorage_server.state.transaction import Transaction
from moorage_store import HistoryLost, Position, TooLarge

T = TypeVar("T")


class PlacementService:
    def __init__(self, clusters: Clusters) -> None:
        self._clusters = clusters

    @needs(AccessRole.READ, namespaced=True)
    def allocate(self, request: pb.AllocateRequest, call: ServerCall) -> pb.AllocateResponse:
        timer, demand = call.timer(), requests.demand(request.demand)
        check_demand(call.caller, demand)
        cluster, joined = self._clusters.get(request.cluster), request.demand.gang.join_reservation_id

        def decide(transaction: Transaction) -> Decisions:
            request_limits.check_candidates(request.candidates, len(demand.pods), len(transaction.state.objects(Node)))
            return allocate(transaction, demand, request.candidates)

        decided, position = cluster.read(on_own_reservations(call.caller, assuming(demand, decide), joined), timer)
        response = pb.AllocateResponse(revision=position.revision, history=responses.history(position))
        responses.fill_answer(response, decided, demand, request.demand.allocation_as_json)
        return response

    @needs(AccessRole.RESERVE, namespaced=True)
    def reserve(self, request: pb.ReserveRequest, call: ServerCall) -> pb.ReserveResponse:
        timer, options = call.timer(), requests.reserve_options(request)
        if request.HasField("plan"):
            check_namespace(call.caller, "", "a held plan")
            demand, options.plan = held_plans.demand_and_plan(request)
        else:
            demand = requests.demand(request.demand)
        check_demand(call.caller, demand)
        if request.demand.what_if:
            raise InvalidInput("demand.what_if", "a reservation cannot assume changes", "make them, or call Allocate")
        operation = assuming(demand, lambda transaction: reserve(transaction, demand, options))
        if call.caller.namespaces is not None:
            named = options.replaces, request.demand.gang.join_reservation_id
            operation = on_own_reservations(call.caller, operation, *named)
        reserved, position = self._clusters.get(request.cluster).write(operation, timer)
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

    @needs(AccessRole.RESERVE, namespaced=True)
    def confirm(self, request: pb.ConfirmRequest, call: ServerCall) -> pb.ConfirmResponse:
        reservation, pods = _require_reservation_id(request.reservation_id), requests.pod_refs(request.pods, "pods")
        _, position = self._change_lease(
            request.cluster, reservation, lambda transaction: leases.confirm(transaction, reservation, pods), call
        )
        return pb.ConfirmResponse(revision=position.revision, history=responses.history(position))

    @needs(AccessRole.RESERVE, namespaced=True)
    def release(self, request: pb.ReleaseRequest, call: ServerCall) -> pb.ReleaseResponse:
        reservation, pods = request.reservation_id, requests.pod_refs(request.pods, "pods")
        _, position = self._change_lease(
            request.cluster, reservation, lambda transaction: leases.release(transaction, reservation, pods), call
        )
        return pb.ReleaseResponse(revision=position.revision, history=responses.history(position))

    @needs(AccessRole.RESERVE, namespaced=True)
    def renew(self, request: pb.RenewRequest, call: ServerCall) -> pb.RenewResponse:
        reservation = _require_reservation_id(request.reservation_id)
        ttl = requests.ttl(request.ttl) if request.HasField("ttl") else leases.DEFAULT_TTL
        deadline, position = self._change_lease(
            request.cluster, reservation, lambda transaction: leases.renew(transaction, reservation, ttl), call
        )
        response = pb.RenewResponse(revision=position.revision, history=responses.history(position))
        if deadline:
            response.expire_time.FromMicroseconds(deadline)
        return response

    @needs(AccessRole.RESERVE, namespaced=True)
    def take_over(self, request: pb.TakeOverRequest, call: ServerCall) -> pb.TakeOverResponse:
        old_id, new_id = _require_reservation_id(request.reservation_id), leases.new_reservation_id()
        ttl = requests.ttl(request.ttl) if request.HasField("ttl") else leases.DEFAULT_TTL
        owner = requests.printable(request.owner, "owner")
        (reservation, decisions), position = self._change_lease(
            request.cluster, old_id, lambda transaction: take_over(transaction, old_id, new_id, owner, ttl), call
        )
        response = pb.TakeOverResponse(revision=position.revision, history=responses.history(position))
        response.reservation_id = reservation.id
        response.expire_time.FromMicroseconds(reservation.deadline)
        for decision in decisions:
            responses.fill_decision(response.decisions.add(), decision, as_json=True)
        return response

    @needs(AccessRole.READ, namespaced=True)
    def list_reservations(self, request: pb.ListReservationsRequest, call: ServerCall) -> pb.ListReservationsResponse:
        size = requests.page_size(request.page_size, default=100, maximum=1000)
        pod = requests.pod_ref(request.pod, "pod") if request.HasField("pod") else None
        # A scheduler's reservation may have pods of many namespaces, so with `pod` only that pod's hold is shown.
        if call.caller.namespaces is not None and pod is not None:
            request.only_hold_of_pod = True
        elif call.caller.namespaces is not None and not request.reservation_id:
            raise denial(call.caller, "ListReservations is cluster-wide without a reservation_id or a pod")

        def take_page(transaction: Transaction) -> reservation_pages.Page:
            return reservation_pages.take_page(transaction.state, request, pod, size)

        read = take_page if pod else on_own_reservations(call.caller, take_page, request.reservation_id)
        page, position = self._clusters.get(request.cluster).read(read, call.timer())
        response = pb.ListReservationsResponse(revision=position.revision, history=responses.history(position))
        # Callers that ask for one reservation read only one page, so it comes whole, as Reserve's own answer did.
        reservation_pages.fill_page(response, page, may_divide=not request.reservation_id)
        return response

    @needs(AccessRole.READ, namespaced=True)
    def recheck(self, request: pb.RecheckRequest, call: ServerCall) -> pb.RecheckResponse:
        """Says whether anything has changed since a pod was refused that could make it fit, without placing it."""
        since, cluster = requests.position(request.refused_at), self._clusters.get(request.cluster)
        codes = [code for code, number in responses.CODES.items() if number in request.codes]
        timer = call.timer()
        # This also ends the leases that have run out.
        _, position = cluster.read(lambda _: None, timer)
        # If the commits since the refusal are gone from the log, or too many to read, they may have done anything.
        hint = Hint({Event.UNKNOWN})
        if position.revision - since.revision <= hints.MAX_COMMITS:
            with suppress(HistoryLost, TooLarge):
                entries = self._clusters.store.changes(cluster.name, since, hints.MAX_BYTES).entries
                position, hint = entries[-1].position if entries else since, Hint().including(e.note for e in entries)
        response = pb.RecheckResponse(revision=position.revision, history=responses.history(position))
        response.may_fit = hints.may_help(hint, codes)
        if response.may_fit:
            nodes, _ = cluster.read(lambda transaction: hints.nodes_with_more_room(hint, transaction.state), timer)
            response.nodes.extend(nodes)
        return response

    def _change_lease(
        self, cluster: str, reservation_id: str, operation: Callable[[Transaction], T], call: ServerCall
    ) -> tuple[T, Position]:
        operation = on_own_reservations(call.caller, operation, reservation_id)
        return self._clusters.get(cluster).change_lease(reservation_id, operation, call.timer())


def _require_reservation_id(text: str) -> str:
    if not text:
        raise InvalidInput("reservation_id", "it is empty", "give the id from a Reserve that placed something")
    return text
