"""What Reserve does about placeholders: the holds for members of a gang that do not exist yet.

A hold is the room that Reserve keeps for one pod, and a reservation is the set of holds that one Reserve call made.
`scheduler/placeholders.py` matches pods with their placeholders.
"""

from __future__ import annotations

from dataclasses import replace

from moorage_server.reservations.leases import end_holds
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.placement import Decisions
from moorage_server.state import keys
from moorage_server.state.transaction import Transaction

_REMOVED = "its placeholders were taken over or replaced"


def end_removed(transaction: Transaction, decided: Decisions) -> None:
    """Delete the placeholders that the placement removed, and end the reservations that had nothing else."""
    state = transaction.state
    for hold in decided.removed_placeholders:
        current = state.holds.by_id.get(hold.id)
        end_holds(transaction, [hold], _REMOVED)
        # A new placeholder has the key of the one that it replaces.
        if current is not None and current.reservation != hold.reservation:
            state.put(keys.hold_key(current), current)


def for_caller(decided: Decisions, demand: Demand) -> Decisions:
    """A caller that expects decisions for its own pods only would try to bind a placeholder, so it is told of none."""
    last = decided.decisions[-1].hold if decided.decisions else None
    if demand.add_pending_members or last is None or not last.placeholder:
        return decided
    return replace(decided, decisions=decided.decisions[: len(demand.pods)])
