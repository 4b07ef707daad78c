"""Allocate and Reserve."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b

import msgspec

from moorage_server.cluster import keys
from moorage_server.cluster.records import Outcome, Phase, Reservation, Unheld
from moorage_server.devices.search.problem import Statistics
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.reasons import Cause
from moorage_server.placement import leases
from moorage_server.placement.deciding import Decided, place_all
from moorage_server.placement.decision import Decision, NearMiss
from moorage_server.placement.errors import PreconditionFailed
from moorage_server.placement.eviction import evict, evict_all, is_placed, named_claims
from moorage_server.placement.intake import Demand, Gang
from moorage_server.placement.rules.rule import Context
from moorage_server.placement.settings import why_not_ready
from moorage_server.placement.transaction import Transaction
from moorage_store import Position

_DETAILS = msgspec.json.Decoder(list[tuple[int, list[tuple[Cause, int]], list[NearMiss], Statistics | None]])
_MOST_DETAILS = 256 << 10
"""In bytes. Every Renew writes them again."""


@dataclass(slots=True)
class Terms:
    """What Reserve takes beyond the demand."""

    ttl: int = leases.DEFAULT_TTL
    owner: str = ""
    request_id: str = ""
    if_position: Position | None = None
    replaces: str = ""
    victims: Sequence[leases.PodRef] = ()
    reservation: str = field(default_factory=lambda: secrets.token_hex(16))


@dataclass(slots=True)
class Reserved:
    decided: Decided
    judged_at: Position
    reservation: Reservation | None = None
    made_at: Position | None = None
    """For a retry: the commit that made the holds."""


def allocate(transaction: Transaction, demand: Demand, candidates: int = 0) -> Decided:
    """The caller undoes what this leaves in the state."""
    state = transaction.state
    for pod in demand.pods:
        if is_placed(state, pod.meta.key, pod.meta.uid):
            evict(state, pod.meta.key, pod.meta.uid)
    return place_all(demand, context_for(transaction, demand), candidates)


def reserve(transaction: Transaction, demand: Demand, terms: Terms) -> Reserved:
    state = transaction.state
    digest = _digest(demand, terms) if terms.request_id else b""
    if terms.request_id and (first := state.holds.by_request.get((terms.owner, terms.request_id))):
        return _replay(transaction, first, digest)
    if cause := why_not_ready(state, transaction.now):
        raise PreconditionFailed(f"the cluster is mirrored, and {cause}; until then it may look emptier than it is")
    if terms.if_position is not None:
        _require_position(transaction, terms.if_position)
    with state.fork() as fork:
        if terms.replaces:
            leases.standing_reservation(transaction, terms.replaces)
            leases.release(transaction, terms.replaces, cause=f"reservation {terms.reservation} replaced it")
            demand = replace(demand, gang=demand.gang or Gang())
        decided = _place(transaction, demand, terms)
        if not any(decision.hold for decision in decided.decisions):
            return Reserved(decided, transaction.base)
        reservation = _reservation(transaction, decided, terms, digest)
        state.put(keys.reservation_key(reservation.id), reservation)
        fork.keep()
    return Reserved(decided, transaction.base, reservation)


def context_for(transaction: Transaction, demand: Demand, reservation: str = "") -> Context:
    return Context(
        transaction.state,
        transaction.budget,
        demand.policy,
        demand.supplied,
        reservation,
        demand.chosen,
        transaction.attempt,
        transaction.reads,
    )


def _place(transaction: Transaction, demand: Demand, terms: Terms) -> Decided:
    state, context = transaction.state, context_for(transaction, demand, terms.reservation)
    if not terms.victims:
        return place_all(demand, context)
    # What the victims' absence allows cannot be told from the holds alone, so nothing at all may have been missed.
    transaction.exclusive = True
    with state.fork():
        victims = evict_all(state, terms.victims, named_claims(demand.pods))
        decided = place_all(demand, context)
    for decision in decided.decisions:
        if decision.hold is not None:
            decision.hold = msgspec.structs.replace(decision.hold, victims=victims)
            state.put(keys.hold_key(decision.hold), decision.hold)
    return decided


def _reservation(transaction: Transaction, decided: Decided, terms: Terms, digest: bytes) -> Reservation:
    unheld = [
        Unheld(position, decision.key, decision.uid, decision.outcome, decision.node, decision.message)
        for position, decision in enumerate(decided.decisions)
        if decision.hold is None and terms.request_id
    ]
    return Reservation(
        terms.reservation,
        tuple([decision.hold.id for decision in decided.decisions if decision.hold]),
        transaction.identity,
        transaction.now + terms.ttl,
        owner=terms.owner,
        request_id=terms.request_id,
        digest=digest,
        unheld=tuple(unheld),
        details=_details(decided.decisions) if terms.request_id else b"",
        gangs=tuple(decided.gangs),
        judged_at=transaction.base[:2],
    )


def _details(decisions: Sequence[Decision]) -> bytes:
    found = [(at, d.funnel, d.near_misses, d.search) for at, d in enumerate(decisions) if d.funnel or d.search]
    details = msgspec.json.encode(found) if found else b""
    return details if len(details) <= _MOST_DETAILS else b""


def _require_position(transaction: Transaction, position: Position) -> None:
    base = transaction.base
    if position[:2] != base[:2] or transaction.dirty:
        raise PreconditionFailed(
            f"the cluster is no longer at revision {position.revision} of history {quote(position.identity)}; "
            "look again, and decide again"
        )
    transaction.exclusive = True


def _replay(transaction: Transaction, first: Reservation, digest: bytes) -> Reserved:
    """Saying "placed" for a hold that is gone would give its devices twice, so all of them must stand."""
    state, key = transaction.state, keys.reservation_key(first.id)
    if digest != first.digest:
        problem = f"{quote(first.request_id)} was used for a different demand, by reservation {first.id}"
        raise InvalidInput("request_id", problem, "give each demand an id of its own, and retry it unchanged")
    transaction.reads.add(key)
    holds = state.holds.of_reservation(first)
    cause = first.ending or (leases.EXPIRED * first.expired)
    if not cause and len(holds) < len(first.holds):
        cause = "some of its holds have ended"
    for hold in holds:
        bound = state.observed_pod(hold.pod.meta.key, hold.pod.meta.uid) if hold.phase is Phase.BOUND else None
        if bound is not None and bound.node != hold.node:
            cause = cause or f"{hold.pod.meta.key} was bound to {bound.node} instead"
        cause = cause or (hold.displaced and f"the hold of {hold.pod.meta.key} is displaced: {hold.displaced}")
    if cause:
        raise PreconditionFailed(
            f"request {quote(first.request_id)} made reservation {first.id}, which no longer stands: {cause}; "
            "reserve again with a new request_id"
        )
    decisions = [Decision(h.pod.meta.key, h.pod.meta.uid, Outcome.PLACED, h.node, h) for h in holds]
    for other in first.unheld:
        decisions.insert(other.position, Decision(other.key, other.uid, other.outcome, other.node, None, other.message))
    for position, funnel, near_misses, search in _DETAILS.decode(first.details or b"[]"):
        decision = decisions[position]
        decision.funnel, decision.near_misses, decision.search = funnel, near_misses, search
    revision = first.revision or state.versions.get(key)
    made_at = Position(revision, first.history) if revision else None
    return Reserved(Decided(decisions, list(first.gangs)), Position(*first.judged_at), first, made_at)


def _digest(demand: Demand, terms: Terms) -> bytes:
    nodes = None if demand.nodes is None else sorted(demand.nodes)
    options = (nodes, demand.policy.name, demand.gang, sorted(demand.chosen.items()), terms.replaces, terms.victims)
    parts = [obj.packed for obj in (*demand.pods, *demand.supplied.values())]
    return blake2b(b"".join(parts) + msgspec.json.encode(options), digest_size=16).digest()
