"""Allocate, which says where pods would go and stores nothing, and Reserve, which also keeps the room for them.

Both take a demand: the pods of a request, with the claims and options that came with them.

A hold is the room that Reserve keeps for one pod, and a reservation is the set of holds that one Reserve call made. Its
lease is the time until they expire. A position is a commit in the store's log, given by its revision number and its
random id, which the API calls history. Changes inside `state.fork()` are undone unless the fork is kept.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import msgspec

from moorage_server.model.base import Json
from moorage_server.model.call_errors import PreconditionFailed
from moorage_server.model.errors import quote
from moorage_server.plugins.base import Context
from moorage_server.preemption.eligibility import mark_where_preemption_cannot_help
from moorage_server.preemption.reclaim.chains import extend_chains
from moorage_server.reservations import leases, placeholders, retries
from moorage_server.reservations.planned_places import place_all_with_plans
from moorage_server.reservations.planned_pods import own_placeholder
from moorage_server.reservations.settings import why_not_ready
from moorage_server.scheduler.demand import Demand, Gang
from moorage_server.scheduler.eviction import evict, evict_all, is_placed, named_claims
from moorage_server.scheduler.held_room import has_held_room, usable_rooms
from moorage_server.scheduler.placement import Decisions, place_all, with_pending_members
from moorage_server.state import keys
from moorage_server.state.records import AnswerWithoutHold, Hold, Reservation
from moorage_server.state.transaction import Transaction
from moorage_store import Position


class Plan(Protocol):
    """A plan to make room, as `planning/held_plan.py` has it."""

    def digest_form(self) -> Json:
        """What tells a retry from a request with another plan."""

    def holds(self, demand: Demand, context: Context) -> Decisions:
        """The plan's holds, which are not in the state yet. Raises PreconditionFailed if it no longer works."""


@dataclass(slots=True)
class ReservationOptions:
    """What Reserve takes beyond the demand."""

    ttl: int = leases.DEFAULT_TTL
    """The length of the lease, in microseconds."""
    owner: str = ""
    request_id: str = ""
    """Makes the call safe to retry: the same owner and id get the first answer again."""
    if_position: Position | None = None
    """Reserve only if this is still the cluster's newest commit."""
    replaces: str = ""
    """A reservation to release in the same commit, if all the new pods fit."""
    victims: Sequence[leases.PodRef] = ()
    """Pods that the caller will evict. The demand is placed as if they were gone."""
    reservation: str = field(default_factory=leases.new_reservation_id)
    """The id for the new reservation."""
    plan: Plan | None = None


@dataclass(slots=True)
class Reserved:
    decided: Decisions
    decided_at: Position
    """The commit that the decisions were based on."""
    reservation: Reservation | None = None
    """None if no pod was placed."""
    made_at: Position | None = None
    """For a retry: the commit that made the holds."""


def allocate(transaction: Transaction, demand: Demand, candidates: int = 0) -> Decisions:
    """Decide without reserving. A pod that is placed already is treated as if it were not.

    The caller must undo what this leaves in the state.
    """
    state = transaction.state
    for pod in demand.pods:
        if is_placed(state, pod.meta.key, pod.meta.uid) and not own_placeholder(state, pod):
            evict(state, pod.meta.key, pod.meta.uid)
    context = context_for(transaction, demand)
    return placeholders.for_caller(_decide(transaction, demand, context, candidates), demand)


def reserve(transaction: Transaction, demand: Demand, options: ReservationOptions) -> Reserved:
    """Place the pods, and put their holds and reservation in the state. A retry gets the first answer again."""
    state = transaction.state
    digest = b""
    if options.request_id:
        plan = options.plan.digest_form() if options.plan else None
        digest = retries.request_digest(demand, options.replaces, options.victims, plan)
    if options.request_id and (first := state.holds.by_request.get((options.owner, options.request_id))):
        decided = retries.first_answer(transaction, first, digest)
        revision = first.revision or state.versions.get(keys.reservation_key(first.id))
        made_at = Position(revision, first.history) if revision else None
        return Reserved(placeholders.for_caller(decided, demand), Position(*first.decided_at), first, made_at)
    if cause := why_not_ready(state, transaction.now):
        raise PreconditionFailed(f"the cluster is mirrored, and {cause}; until then it may look emptier than it is")
    if options.if_position is not None:
        _require_position(transaction, options.if_position)
    with state.fork() as fork:
        replaced: Sequence[Hold] = ()
        if options.replaces:
            replaced = state.holds.of_reservation(leases.active_reservation(transaction, options.replaces))
            leases.release(transaction, options.replaces, cause=f"reservation {options.reservation} replaced it")
            # As a gang, the pods fit together or not at all. If they do not, the release is undone with the fork.
            if options.plan is None:
                demand = replace(demand, gang=demand.gang or Gang())
        decided = _place(transaction, demand, options, replaced)
        transaction.refused |= not all(decision.node for decision in decided.decisions)
        if not any(decision.hold for decision in decided.decisions):
            return Reserved(decided, transaction.base)
        placeholders.end_removed(transaction, decided)
        reservation = _reservation(transaction, decided, options, digest)
        state.put(keys.reservation_key(reservation.id), reservation)
        fork.keep()
    return Reserved(placeholders.for_caller(decided, demand), transaction.base, reservation)


def context_for(transaction: Transaction, demand: Demand, reservation: str = "") -> Context:
    context = Context(
        transaction.state,
        transaction.budget,
        demand.policy,
        demand.supplied,
        reservation,
        demand.chosen,
        transaction.attempt,
        transaction.reads,
        preferred_nodes=transaction.preferred_nodes(),
        steps=transaction.steps,
        avoided_devices=demand.avoided_devices,
        spread_replicas=demand.spread_replicas,
        defer_queued=demand.defer_queued,
        now=transaction.now,
    )
    if has_held_room(transaction.state):
        # A placement works this out for each pod and gang. The searches of plans use what the whole demand may.
        context.usable_rooms = usable_rooms(with_pending_members(demand, context).pods, None, context)
    return context


def _decide(
    transaction: Transaction, demand: Demand, context: Context, candidates: int = 0, replaced: Sequence[Hold] = ()
) -> Decisions:
    if context.state.holds.planned or replaced:
        decided = place_all_with_plans(transaction, demand, context, candidates, replaced)
    else:
        decided = place_all(demand, context, candidates)
    mark_where_preemption_cannot_help(decided, demand, context)
    return decided


def _place(
    transaction: Transaction, demand: Demand, options: ReservationOptions, replaced: Sequence[Hold]
) -> Decisions:
    state, context = transaction.state, context_for(transaction, demand, options.reservation)
    context.replaces = options.replaces
    if not options.victims and options.plan is None:
        return _decide(transaction, demand, context, replaced=replaced)
    # The new holds' conflict keys do not cover what evicting the victims frees, so any missed commit must conflict.
    transaction.exclusive, context.steps = True, None
    decided = options.plan.holds(demand, context) if options.plan else _nominate(demand, options.victims, context)
    for decision in decided.decisions:
        if decision.hold is not None:
            state.put(keys.hold_key(decision.hold), decision.hold)
    if options.plan is None:
        extend_chains([decision.hold for decision in decided.decisions if decision.hold], state)
    return decided


def _nominate(demand: Demand, pods: Sequence[leases.PodRef], context: Context) -> Decisions:
    """Decide as if these pods were gone. Changes no state."""
    state = context.state
    for key, uid in pods:
        if (hold := state.holds.of_pod(key, uid)) and hold.keeps_planned_place:
            raise PreconditionFailed(f"{key} cannot be a victim: reservation {hold.reservation} holds it for a plan")
    with state.fork():
        victims = evict_all(state, pods, named_claims(demand.pods))
        decided = place_all(demand, context)
    for decision in decided.decisions:
        if decision.hold is not None:
            decision.hold = msgspec.structs.replace(decision.hold, victims=victims)
    return decided


def _reservation(
    transaction: Transaction, decided: Decisions, options: ReservationOptions, digest: bytes
) -> Reservation:
    unheld = [
        AnswerWithoutHold(
            position,
            decision.key,
            decision.uid,
            decision.outcome,
            decision.node,
            decision.message,
            decision.reservation,
            decision.preemption_cannot_help,
        )
        for position, decision in enumerate(decided.decisions)
        if decision.hold is None and options.request_id
    ]
    details = b""
    if options.request_id:
        details = retries.encode_details(decided.decisions)
    elif decided.gangs:
        details = retries.encode_gangs(decided.decisions)
    return Reservation(
        options.reservation,
        tuple([decision.hold.id for decision in decided.decisions if decision.hold]),
        transaction.identity,
        transaction.now + options.ttl,
        owner=options.owner,
        request_id=options.request_id,
        digest=digest,
        other_answers=tuple(unheld),
        details=details,
        gangs=tuple(decided.gangs),
        decided_at=transaction.base[:2],
    )


def _require_position(transaction: Transaction, position: Position) -> None:
    base = transaction.base
    # Compare the revision and the commit id. An earlier request in the same commit also counts as a change.
    if position[:2] != base[:2] or transaction.dirty:
        raise PreconditionFailed(
            f"the cluster is no longer at revision {position.revision} of history {quote(position.identity)}; "
            "look again, and decide again"
        )
    transaction.only_at_base = True
