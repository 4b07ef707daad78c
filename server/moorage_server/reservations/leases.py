"""What happens to a reservation after Reserve: Confirm, Renew, Release and expiry.

A reservation has one hold for each pod that was placed. The holds are leased: they expire at the reservation's deadline
unless it is renewed, or they are confirmed because their pods are bound.

A hold is the room that Reserve keeps for one pod until it is bound. It is displaced if something else has taken that
room, and nominated while it waits for the victims of a preemption to go. A lease here is only that deadline, and has
nothing to do with Kubernetes' Lease objects.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from msgspec.structs import replace

from moorage_server.model.base import same_uid
from moorage_server.model.call_errors import PreconditionFailed
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.reservations.displacement import why_holds_wait
from moorage_server.state import keys
from moorage_server.state.conflict_keys import confirmation_key
from moorage_server.state.records import GangOutcome, HeldRoom, Hold, Phase, Reservation
from moorage_server.state.transaction import NeedsWholeCluster, Transaction

SECOND = 1_000_000
"""Times are in microseconds, on the store's clock."""
DEFAULT_TTL = 300 * SECOND
MAX_TTL = 24 * 3600 * SECOND
PLACEHOLDER_TTL = 900 * SECOND
"""How long the holds for a gang's pods that do not exist yet last after Confirm. YuniKorn waits as long."""
RETENTION = 3600 * SECOND
"""How long an ended reservation, and so its request id, is remembered. One without an id may be forgotten sooner."""
MAX_EXPIRIES_PER_COMMIT = 10_000

EXPIRED = "its lease expired"
RELEASED = "it was released"

PodRef = tuple[str, str]
"""A pod's namespace/name and its UID. An empty UID matches any."""


def new_reservation_id() -> str:
    return secrets.token_hex(16)


def confirm(transaction: Transaction, reservation_id: str, pods: Sequence[PodRef]) -> None:
    """Stop the holds of these pods, or of all the reservation's pods, from expiring."""
    reservation = active_reservation(transaction, reservation_id)
    holds = transaction.state.holds.of_reservation(reservation)
    if pods:
        holds = _holds_of_pods(reservation, holds, pods, must_exist=True)
    elif cause := _why_partly_ended(reservation):
        raise PreconditionFailed(f"part of reservation {reservation.id} has ended: {cause}; name the pods to confirm")
    for hold in holds:
        _refuse_if_displaced(hold)
        if hold.phase is Phase.LEASED and not hold.placeholder:
            _refuse_if_victims_remain(transaction, hold)
            transaction.require_before(reservation.deadline)
            transaction.state.put(keys.hold_key(hold), replace(hold, phase=Phase.CONFIRMED, victims=()))
    _keep_placeholders(transaction, reservation)


def renew(transaction: Transaction, reservation_id: str, ttl: int) -> int:
    """Extend the lease. Returns the new deadline, or 0 if every hold is confirmed already."""
    reservation, leased = renewable(transaction, reservation_id)
    if not leased:
        return 0
    deadline = max(reservation.deadline, transaction.now + ttl)
    _rewrite(transaction, reservation, deadline=deadline)
    return deadline


def renewable(transaction: Transaction, reservation_id: str) -> tuple[Reservation, list[Hold]]:
    """A reservation with its leased holds. Raises PreconditionFailed if any hold has expired or is displaced."""
    reservation = active_reservation(transaction, reservation_id)
    if cause := _why_partly_ended(reservation):
        raise PreconditionFailed(f"part of reservation {reservation.id} has ended: {cause}")
    transaction.reads.add(confirmation_key(reservation.id))
    leased = [hold for hold in transaction.state.holds.of_reservation(reservation) if hold.phase is Phase.LEASED]
    for hold in leased:
        _refuse_if_displaced(hold)
    if leased:
        transaction.require_before(reservation.deadline)
    return reservation, leased


def release(transaction: Transaction, reservation_id: str, pods: Sequence[PodRef] = (), cause: str = RELEASED) -> None:
    """End the holds of these pods, or of all the reservation's pods. Pods that Kubernetes has as bound keep theirs."""
    reservation = transaction.state.holds.reservations.get(reservation_id)
    if reservation is not None:
        holds = transaction.state.holds.of_reservation(reservation)
        if pods:
            holds = _holds_of_pods(reservation, holds, pods, must_exist=False)
        unbound = [hold for hold in holds if hold.phase is not Phase.BOUND]
        if not pods and 0 < len(unbound) < len(holds):
            _rewrite(transaction, reservation, given_up=cause)
        end_holds(transaction, unbound, cause)


def expire_due(transaction: Transaction) -> bool:
    """End the expired leases, and delete the records that have been kept long enough.

    Returns False if more is due than one commit should take, as after an outage. Any worker may do this, because the
    commit checks the store's clock, and conflicts with a Confirm or Renew of the same reservation.
    """
    state, budget = transaction.state, MAX_EXPIRIES_PER_COMMIT
    for surplus in list(islice(state.timers.surplus(), budget)):
        state.put(surplus, None)
    while (key := state.timers.first_expired(transaction.now)) is not None:
        if budget <= 0:
            return False
        transaction.require_reached(transaction.now)
        record = state.records[key]
        budget -= 1
        if isinstance(record, HeldRoom) and record.deadline:
            state.put(key, replace(record, deadline=0))
            continue
        # An ended reservation, or the marker of a deleted UID, has been kept long enough.
        if not isinstance(record, Reservation) or record.forget_at:
            state.put(key, None)
            continue
        leased = [hold for hold in state.holds.of_reservation(record) if hold.phase is Phase.LEASED]
        _rewrite(transaction, record, deadline=0, expired=bool(leased))
        end_holds(transaction, leased, EXPIRED)
        budget -= len(leased)
    return True


def end_holds(transaction: Transaction, holds: Iterable[Hold], cause: str) -> None:
    """Delete holds. A reservation that has none left ends, with this cause."""
    state = transaction.state
    for hold in holds:
        state.put(keys.hold_key(hold), None)
        if not state.holds.count_in(hold.reservation):
            end_reservation(transaction, state.holds.reservations[hold.reservation], cause)


def end_reservation(transaction: Transaction, reservation: Reservation, cause: str) -> None:
    """End a reservation that has no hold left."""
    transaction.state.put(keys.reservation_key(reservation.id), _ended(reservation, cause, transaction.now + RETENTION))


def active_reservation(transaction: Transaction, reservation_id: str) -> Reservation:
    """The reservation with this id. Raises PreconditionFailed if it is unknown or has ended."""
    reservation = transaction.state.holds.reservations.get(reservation_id)
    if reservation is None:
        raise PreconditionFailed(
            f"there is no reservation {quote(reservation_id)}: it ended and has been forgotten, "
            "the store lost it in a rollback, or the id or cluster is wrong"
        )
    if reservation.end_cause:
        raise PreconditionFailed(f"reservation {reservation.id} has ended: {reservation.end_cause}")
    transaction.reads.add(keys.reservation_key(reservation.id))
    return reservation


def _keep_placeholders(transaction: Transaction, reservation: Reservation) -> None:
    """Once the pods that exist are confirmed, give the others time to be created. They may never be, so it ends."""
    holds = transaction.state.holds
    if reservation.gangs and reservation.deadline < transaction.now + PLACEHOLDER_TTL:
        leased = [hold for hold in holds.of_reservation(reservation) if hold.phase is Phase.LEASED]
        if any(hold.placeholder for hold in leased):
            transaction.reads.add(confirmation_key(reservation.id))
        if leased and all(hold.placeholder for hold in leased):
            transaction.require_before(reservation.deadline)
            _rewrite(transaction, reservation, deadline=transaction.now + PLACEHOLDER_TTL)


def _ended(reservation: Reservation, cause: str, forget_at: int) -> Reservation:
    """What is kept of a reservation: enough to refuse a retry, and for the request that replaces it to join it."""
    domains: dict[tuple[str, str], GangOutcome] = {}
    for gang in reservation.gangs:
        if gang.placed:
            domain = GangOutcome(gang.pod_group, True, gang.needed, gang.fitted, gang.domain, gang.topology_key)
            domains.setdefault((gang.topology_key, gang.domain), domain)
    return Reservation(
        reservation.id,
        holds=(),
        history="",
        owner=reservation.owner,
        request_id=reservation.request_id,
        digest=reservation.digest,
        gangs=tuple(domains.values()),
        end_cause=cause,
        forget_at=forget_at,
    )


def _why_partly_ended(reservation: Reservation) -> str:
    return reservation.given_up or (EXPIRED if reservation.expired else "")


def _rewrite(transaction: Transaction, reservation: Reservation, **changes: Any) -> None:
    """Change a reservation, and save in it the commit number that created it, as the store keeps only the latest."""
    key = keys.reservation_key(reservation.id)
    revision = reservation.revision or transaction.state.versions.get(key, 0)
    transaction.state.put(key, replace(reservation, revision=revision, **changes))


def _holds_of_pods(
    reservation: Reservation, holds: list[Hold], pods: Sequence[PodRef], *, must_exist: bool
) -> list[Hold]:
    if reservation.end_cause:
        return []
    remaining = {hold.pod.meta.key: hold for hold in holds}
    reserved_uids = {f"{namespace}/{name}": uid for namespace, name, uid in map(keys.split_hold_id, reservation.holds)}
    for key, uid in pods:
        if key not in reserved_uids or not same_uid(reserved_uids[key], uid):
            problem = f"reservation {reservation.id} never held {quote(key)}"
            if uid:
                problem += f" with UID {quote(uid)}"
            raise InvalidInput("pods", problem, "name a pod that Reserve placed")
        if must_exist and key not in remaining:
            cause = EXPIRED if reservation.expired else f"{RELEASED}, or its pod was deleted or finished"
            raise PreconditionFailed(f"the hold of {key} has ended: {cause}")
    return [remaining[key] for key in dict(pods) if key in remaining]


def _refuse_if_displaced(hold: Hold) -> None:
    if hold.displaced:
        raise PreconditionFailed(
            f"the hold of {hold.pod.meta.key} is displaced: {hold.displaced}; release it and reserve again"
        )


def _refuse_if_victims_remain(transaction: Transaction, hold: Hold) -> None:
    if not hold.victims:
        return
    if not transaction.whole_cluster:
        raise NeedsWholeCluster
    if cause := why_holds_wait(transaction.state, [hold]).get(hold.id):
        raise PreconditionFailed(f"the hold of {hold.pod.meta.key} is nominated, and {cause}")
