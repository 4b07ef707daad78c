"""What Reserve does about placeholders: the holds for members of a gang that do not exist yet.

A hold is the room that Reserve keeps for one pod, and a reservation is the set of holds that one Reserve call made.
`scheduler/placeholders.py` matches pods with their placeholders.
"""

from __future__ import annotations

from dataclasses import replace

from moorage_server.reservations.leases import end_holds
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.placement import Decisions
from moorage_server.state.transaction import Transaction

TAKEN_OVER = "its pods took over their placeholders"


def end_taken_over(transaction: Transaction, decided: Decisions) -> None:
    """Remove the placeholders whose pods have come, and end the reservations that had nothing else."""
    end_holds(transaction, decided.taken_over, TAKEN_OVER)


def for_caller(decided: Decisions, demand: Demand) -> Decisions:
    """A caller that expects decisions for its own pods only would try to bind a placeholder, so it is told of none."""
    last = decided.decisions[-1].hold if decided.decisions else None
    if demand.add_pending_members or last is None or not last.placeholder:
        return decided
    return replace(decided, decisions=decided.decisions[: len(demand.pods)])
