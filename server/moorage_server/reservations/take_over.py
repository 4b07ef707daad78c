"""TakeOver: moves the holds of a scheduler that has stopped to a new reservation, without freeing their room.

A hold is the room that Reserve keeps for one pod, and a reservation is the set of holds that one Reserve call made. The
old reservation ends in the same commit. That refuses its owner's later calls, and those of any other taker.
"""

from __future__ import annotations

from msgspec.structs import replace

from moorage_server.model.call_errors import PreconditionFailed
from moorage_server.reservations import leases, retries
from moorage_server.scheduler.decision import Decision
from moorage_server.state import keys
from moorage_server.state.records import Outcome, Phase, Reservation
from moorage_server.state.transaction import Transaction


def take_over(
    transaction: Transaction, old_id: str, new_id: str, owner: str, ttl: int
) -> tuple[Reservation, list[Decision]]:
    """Returns the new reservation, and a decision for each hold that is still leased."""
    state = transaction.state
    old, leased = leases.renewable(transaction, old_id)
    if not leased:
        raise PreconditionFailed(f"reservation {old.id} has nothing to take over: all its holds are confirmed")
    gangs, decisions = retries.gangs_by_hold(old), []
    # The confirmed holds move too, since the old owner could otherwise release them.
    holds = state.holds.of_reservation(old)
    for hold in holds:
        meta, moved = hold.pod.meta, replace(hold, reservation=new_id)
        decisions.append(Decision(meta.key, meta.uid, Outcome.PLACED, hold.node, moved, gang=gangs.get(hold.id, "")))
        state.put(keys.hold_key(moved), moved)
    new = Reservation(
        new_id,
        tuple([hold.id for hold in holds]),
        transaction.identity,
        max(old.deadline, transaction.now + ttl),
        owner=owner,
        details=retries.encode_details(decisions),
        gangs=old.gangs,
        decided_at=old.decided_at,
    )
    state.put(keys.reservation_key(new_id), new)
    leases.end_reservation(transaction, old, f"reservation {new_id} took it over")
    return new, [decision for decision in decisions if decision.hold and decision.hold.phase is Phase.LEASED]
