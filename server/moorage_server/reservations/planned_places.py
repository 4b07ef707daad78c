"""Lets pods take over the places that held plans keep for them.

A hold is the room that Reserve keeps for one pod, and those of a held plan are placeholders. A hold may overlap its
victims, the pods that have yet to move out of its way, and it waits while it does. A pod that takes one over must fit
twice: now, beside the victims but not the holds that wait, and later, beside those holds but not their victims.

A demand is the pods and options of a request. Changes inside `state.fork()` are undone unless the fork is kept.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from moorage_server.plugins.base import Context
from moorage_server.reservations.displacement import why_hold_fails, why_holds_fail_later
from moorage_server.reservations.planned_pods import places_for, predecessor_runs, takes_the_same
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.eviction import is_placed
from moorage_server.scheduler.fixed_places import place_at, place_of, why_not_on
from moorage_server.scheduler.placement import Decisions, already_placed, gangs_of, place_all, with_pending_members
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import Hold, Outcome, Phase
from moorage_server.state.transaction import Transaction

_MAX_VICTIMS_NAMED = 3


def place_all_with_plans(
    transaction: Transaction, demand: Demand, context: Context, candidates: int, replaced: Sequence[Hold]
) -> Decisions:
    """Like `place_all`, and the pods for which a plan keeps places are decided first.

    `replaced` are the holds that this request has just ended. One that had taken over a place hands it on.
    """
    state, demand = context.state, with_pending_members(demand, context)
    asked = {(pod.meta.key, pod.meta.uid) for pod in demand.pods}
    placed_before = {hold.pod.meta.key for hold in replaced if not hold.placeholder}
    places = places_for([pod for pod in demand.pods if pod.meta.key not in placed_before], state) | {
        hold.pod.meta.key: hold
        for hold in replaced
        if hold.planned and not hold.placeholder and hold.phase is not Phase.BOUND
        if (hold.pod.meta.key, hold.pod.meta.uid) in asked and _allows(demand, hold.node)
    }
    if not places:
        return place_all(demand, context, candidates)
    # The new holds' conflict keys do not cover the victims and the other holds that they were checked against.
    transaction.exclusive, context.steps = True, None
    decided = Decisions([])
    for pod_keys in _placed_together(demand, places, context):
        part = replace(demand, pods=[pod for pod in demand.pods if pod.meta.key in pod_keys])
        own = {key: hold for key, hold in places.items() if key in pod_keys}
        if own:
            answers = _TakeOver(part, own, _waiting_members(pod_keys - own.keys(), state), context, candidates).run()
        else:
            answers = place_all(part, context, candidates)
        decided.decisions += answers.decisions
        decided.gangs += answers.gangs
        decided.removed_placeholders += answers.removed_placeholders
    positions = {pod.meta.key: position for position, pod in enumerate(demand.pods)}
    decided.decisions.sort(key=lambda decision: positions.get(decision.key, len(positions)))
    return decided


def _placed_together(demand: Demand, places: Mapping[str, Hold], context: Context) -> Iterator[set[str]]:
    """The keys of all the members of each gang that has places, of each such single pod, and of the other pods."""
    with context.state.fork():
        _remove(context.state, places.values())
        gangs = gangs_of(demand, context)
    rest = set(asked := {pod.meta.key for pod in demand.pods})
    parts = [
        {*(pod.meta.key for pod in gang.all_pods), *(key for group in gang.walk() for key in group.placed)}
        for gang in gangs
    ]
    for part in [rest.union(*parts)] if demand.gang else [*parts, *({key} for key in places)]:
        if not (part & rest).isdisjoint(places):
            yield part - (asked - rest)
            rest -= part
    if rest:
        yield rest


def _waiting_members(pod_keys: Iterable[str], state: ClusterState) -> list[Hold]:
    """A gang must not start on the strength of these placeholders, since their room is not free yet."""
    holds = (hold for key in sorted(pod_keys) for hold in state.holds.named(key))
    return [hold for hold in holds if hold.keeps_planned_place and _waits(hold, state)]


class _TakeOver:
    """Places one pod or gang. `places` has the holds that are kept for its pods, by pod key."""

    def __init__(
        self, demand: Demand, places: Mapping[str, Hold], waiting: Sequence[Hold], context: Context, candidates: int
    ) -> None:
        self._waiting_members = waiting
        self._demand, self._places, self._candidates, self._state = demand, places, candidates, context.state
        self._context = replace(context, defer_queued=False)
        """A pod that has a place need not wait for its turn in its queue."""

    def run(self) -> Decisions:
        state, holds = self._state, [hold for hold in self._places.values() if not hold.displaced]
        if running := next((hold.replaces for hold in holds if predecessor_runs(hold, state)), None):
            return self._refusal(f"the mirror has yet to report whether it replaces {running[0]}")
        if left_out := next((hold for hold in holds if not _allows(self._demand, hold.node)), None):
            return self._refusal(f"the request leaves out node {left_out.node}")
        cause = ""
        if len(holds) == len(self._places):
            decided, cause = self._attempt(self._place_where_held)
            if not cause:
                return decided
        placeholders = [hold for hold in holds if hold.placeholder]
        if waiting := [*(hold for hold in placeholders if _waits(hold, state)), *self._waiting_members]:
            victims = sorted({key for hold in waiting for key in _remaining_victims(hold, state)})
            names = ", ".join(victims[:_MAX_VICTIMS_NAMED]) + (" and others" if victims[_MAX_VICTIMS_NAMED:] else "")
            return self._refusal(f"it waits for {names} to go" if victims else f"it is not free yet: {cause}")
        # The place has become useless, as when its node was cordoned. The plan's other holds still count.
        decided, cause = self._attempt(lambda: place_all(self._demand, self._context, self._candidates))
        return self._refusal(cause) if any(decision.hold for decision in decided.decisions) and cause else decided

    def _place_where_held(self) -> Decisions:
        state, context = self._state, self._context
        if self._fills_the_places():
            nominated = state.holds.nominated.values()
            _remove(state, [hold for hold in nominated if not hold.displaced and _waits(hold, state)])
            context = replace(context, has_held_place=True)
        places = {key: place_of(hold) for key, hold in self._places.items()}
        return place_at(self._demand, places, context, self._candidates)

    def _fills_the_places(self) -> bool:
        """Whether the pods need nothing but what was held for them. Any others count every hold, and need quota."""
        state = self._state
        return all(
            is_placed(state, pod.meta.key, pod.meta.uid)
            if (hold := self._places.get(pod.meta.key)) is None
            else takes_the_same(pod, hold.pod) and pod.topology == hold.pod.topology
            for pod in self._demand.pods
        )

    def _attempt(self, place: Callable[[], Decisions]) -> tuple[Decisions, str]:
        """Swap the placeholders for the holds that `place` makes without them. If it cannot, also returns why."""
        state, places = self._state, self._places
        with state.fork():
            _remove(state, [*places.values(), *self._waiting_members])
            decided = place()
        placed = [decision for decision in decided.decisions if decision.hold is not None]
        refused = [each for each in decided.decisions if each.key in places and each.hold is None]
        if not placed:
            decided.removed_placeholders = []
            return decided, why_not_on(places[refused[0].key].node, refused[0])
        with state.fork() as fork:
            taken = [places[decision.key] for decision in placed if decision.key in places]
            decided.removed_placeholders += [hold for hold in taken if hold.placeholder]
            _remove(state, decided.removed_placeholders)
            holds = [self._mark(decision) for decision in placed]
            if cause := why_holds_fail_later(state, holds):
                return decided, cause
            fork.keep()
        for decision in refused:
            decision.reservation, decision.preemption_cannot_help = places[decision.key].reservation, True
        return decided, ""

    def _mark(self, decision: Decision) -> Hold:
        """Put the decision's hold in the state, with a note of the place that it has taken over."""
        assert decision.hold is not None
        if place := self._places.get(decision.key):
            decision.hold = structs.replace(decision.hold, planned=True, replaces=place.replaces)
        self._state.put(keys.hold_key(decision.hold), decision.hold)
        return decision.hold

    def _refusal(self, why: str) -> Decisions:
        """It has no reasons by node, so a scheduler tries again after any change."""
        decisions, first = [], next(iter(self._places.values()))
        for pod in self._demand.pods:
            hold = self._places.get(pod.meta.key)
            place = f"its place on {hold.node}" if hold else "the places of its gang"
            reservation = (hold or first).reservation
            message = f"reservation {reservation} holds {place} for a plan, but {why}"
            decision = Decision(pod.meta.key, pod.meta.uid, Outcome.UNSCHEDULABLE, message=message)
            decision.reservation, decision.preemption_cannot_help = reservation, True
            decisions.append(decision if hold else already_placed(pod, self._context) or decision)
        return Decisions(decisions)


def _allows(demand: Demand, node: str) -> bool:
    return node not in demand.excluded_nodes and (demand.nodes is None or node in demand.nodes)


def _waits(hold: Hold, state: ClusterState) -> bool:
    """A victim's claims can outlast it. A preemptor's pod may be bound at any moment once its victims are gone."""
    if _remaining_victims(hold, state):
        return True
    return hold.planned and bool(hold.victims) and why_hold_fails(state, hold) is not None


def _remaining_victims(hold: Hold, state: ClusterState) -> list[str]:
    return [victim.key for victim in hold.victims if is_placed(state, victim.key, victim.uid)]


def _remove(state: ClusterState, holds: Iterable[Hold]) -> None:
    for hold in holds:
        state.put(keys.hold_key(hold), None)
