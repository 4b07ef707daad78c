"""Checks that a plan to make room still works, by carrying it out on a fork, and makes the holds that keep its room.

A hold is the room that Reserve keeps for one pod. A plan gets a placeholder hold for each move's destination, for each
pod of its demand, and for each node that it empties. Each lists as its victims the moved pods that are in its way.
`reservations/planned_places.py` hands the placeholders over. A fork is a block of changes that are undone afterwards.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from moorage_server.model.base import Json, same_uid
from moorage_server.model.call_errors import PreconditionFailed
from moorage_server.model.claims import Allocation, ResourceClaim
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate
from moorage_server.model.resources import PODS
from moorage_server.planning.drain.node_pods import needs_new_node
from moorage_server.planning.replacement_pods import pending_manifest, pod_from
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra import consumers
from moorage_server.reservations.planned_pods import refuse_second_plan
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.eviction import evict_all, named_claims
from moorage_server.scheduler.fixed_places import Place, place_at, why_not_on
from moorage_server.scheduler.placement import Decisions, already_placed, with_pending_members
from moorage_server.state import keys
from moorage_server.state.records import HeldClaim, Hold, Outcome, Victim

_MAX_NAME_PREFIX = 200
_EMPTY_NODE_NAMESPACE = "kube-system"


class PlannedMove(NamedTuple):
    key: str
    uid: str
    from_node: str
    to: Place
    gang: str
    """Consecutive moves with the same gang happen together."""


@dataclass(frozen=True, slots=True)
class HeldPlan:
    moves: Sequence[PlannedMove]
    places: Mapping[str, Place]
    """Those of the demand's pods, by key."""
    empty_nodes: Sequence[str]

    def digest_form(self) -> Json:
        return {
            "moves": [(each.key, each.uid, each.from_node, _place_form(each.to), each.gang) for each in self.moves],
            "places": [(key, _place_form(place)) for key, place in sorted(self.places.items())],
            "empty_nodes": self.empty_nodes,
        }

    def holds(self, demand: Demand, context: Context) -> Decisions:
        """The demand's decisions, and then one for each other placeholder. Changes no state."""
        state, demand = context.state, with_pending_members(demand, context)
        refuse_second_plan(demand.pods, state)
        with state.fork():
            replay = _Replay(context, named_claims(demand.pods))
            destinations = [
                decision
                for _, together in groupby(enumerate(self.moves), lambda each: each[1].gang or each[0])
                for decision in replay.move(dict(together))
            ]
            decided = replay.place(demand, self.places)
            decided.decisions += [*destinations, *map(replay.empty, self.empty_nodes)]
        # A pod of the demand that the plan moves is still on its old node.
        moved = {(each.meta.key, each.meta.uid): pod for pod in demand.pods if (each := replay.stand_in_of(pod))}
        for position, decision in enumerate(decided.decisions):
            if decision.hold is None and (pod := moved.get((decision.key, decision.uid))):
                decided.decisions[position] = already_placed(pod, context) or decision
        for decision in decided.decisions:
            if decision.hold is not None and decision.hold.replaces:
                claims = tuple([_apart_from_observed(claim, context) for claim in decision.hold.claims])
                decision.hold = replace(decision.hold, claims=claims)
        return decided


class _Replay:
    """Takes the plan's steps in order. Each raises PreconditionFailed if it does not work."""

    def __init__(self, context: Context, kept_claims: frozenset[str]) -> None:
        self._context, self._state, self._kept_claims = context, context.state, kept_claims
        self._moving = {hold.replaces: hold.reservation for hold in context.state.holds.planned.values()}
        self._allocated = {key: claim.allocation for key, claim in context.state.objects(ResourceClaim).items()}
        self._in_the_way: dict[object, list[Victim]] = {}
        """The pods that have gone so far, by the name of their node and by each pool that they had devices from."""
        self._stand_ins: dict[str, tuple[str, Pod]] = {}
        """By the key of each pod that has moved: its UID, and the pod that stands for its replacement."""

    def stand_in_of(self, pod: Pod) -> Pod | None:
        uid, stand_in = self._stand_ins.get(pod.meta.key, ("", None))
        return stand_in if same_uid(uid, pod.meta.uid) else None

    def move(self, moves: Mapping[int, PlannedMove]) -> list[Decision]:
        """`moves` happen together, and are by their positions in the plan."""
        stand_ins = {position: self._stand_in(position, move) for position, move in moves.items()}
        victims = self._evict((move.key, move.uid, move.from_node) for move in moves.values())
        places = {pod.meta.key: moves[position].to for position, pod in stand_ins.items()}
        decisions = place_at(Demand(list(stand_ins.values())), places, self._context).decisions[: len(moves)]
        for (position, move), decision in zip(moves.items(), decisions, strict=True):
            if decision.hold is None:
                raise _stale_move(position, move, why_not_on(move.to.node, decision))
            hold = replace(decision.hold, victims=(victims[move.key],), replaces=(move.key, move.uid))
            decision.hold = self._placeholder(hold)
            self._stand_ins[move.key] = move.uid, stand_ins[position]
        return decisions

    def place(self, demand: Demand, places: Mapping[str, Place]) -> Decisions:
        pods = [self.stand_in_of(pod) or pod for pod in demand.pods]
        decided = place_at(dataclasses.replace(demand, pods=pods), places, self._context)
        met = {gang.name for gang in decided.gangs if gang.placed}
        for decision in decided.decisions:
            key, place = decision.key, places.get(decision.key)
            if decision.hold is not None:
                decision.hold = self._placeholder(decision.hold)
            elif decision.outcome is Outcome.ALREADY_PLACED:
                if place is not None:
                    raise _stale(f"{key} needs no room: {decision.message}")
            elif place is not None:
                raise _stale(f"after the moves, {key} does not fit on {place.node}: {why_not_on(place.node, decision)}")
            elif decision.gang not in met:
                raise _stale(f"after the moves, {key} does not fit: {decision.message}")
        return decided

    def empty(self, name: str) -> Decision:
        """The node's placeholder takes all its free pod slots, and its extended resources so that reports show them."""
        state = self._state
        if (node := state.nodes.find(name)) is None:
            raise _stale(f"there is no node {name}")
        ending = []
        for pod_info in node.pods.values():
            meta = pod_info.pod.meta
            # A displaced hold is one that has lost its room, so its pod will not start here.
            if meta.deleting or (pod_info.hold is not None and pod_info.hold.displaced):
                ending.append((meta.key, meta.uid, name))
            elif pod_info.hold is not None or needs_new_node(pod_info, state):
                raise _stale(f"after the moves, node {name} still has {meta.key}")
        self._evict(ending)
        free = {each: amount - node.requested.get(each, 0) for each, amount in node.existing.allocatable.items()}
        free[PODS] = free.get(PODS, 0) - 1
        if free[PODS] < 0:
            raise _stale(f"after the moves, node {name} is at its pod limit")
        taken = sorted((each, amount) for each, amount in free.items() if amount > 0 and (each == PODS or "/" in each))
        metadata = {"namespace": _EMPTY_NODE_NAMESPACE, "uid": f"node-{node.name[-_MAX_NAME_PREFIX:]}"}
        manifest = {"apiVersion": "v1", "kind": Pod.kind, "metadata": metadata, "spec": {"containers": [{"name": "c"}]}}
        pod = pod_from(manifest, _shortened(name) + "-kept-empty")
        hold = self._placeholder(Hold(pod, name, self._context.reservation, device_requests=tuple(taken)))
        return Decision(pod.meta.key, pod.meta.uid, Outcome.PLACED, name, hold)

    def _stand_in(self, position: int, move: PlannedMove) -> Pod:
        """The pod's replacement. Its name differs, because the pod's own is taken until the pod is gone."""
        state = self._state
        pod = state.observed_pod(move.key, move.uid)
        if pod is None or pod.finished:
            raise _stale_move(position, move, "the pod is gone")
        if pod.node != move.from_node:
            raise _stale_move(position, move, f"the pod is on {pod.node}" if pod.node else "the pod is not bound")
        if pod.meta.deleting:
            raise _stale_move(position, move, "the pod is being deleted")
        if other := self._moving.get((move.key, move.uid)):
            raise _stale_move(position, move, f"the plan of reservation {other} moves it already")
        if state.nodes.find(move.to.node) is None:
            raise _stale_move(position, move, f"there is no node {move.to.node}")
        manifest = pending_manifest(pod, placed=True)
        manifest["metadata"]["uid"] = f"replaces-{move.uid[-_MAX_NAME_PREFIX:]}"
        try:
            return pod_from(manifest, _shortened(pod.meta.name) + "-replacement")
        except CannotEvaluate as error:
            raise _stale_move(position, move, str(error)) from None

    def _evict(self, pods: Iterable[tuple[str, str, str]]) -> dict[str, Victim]:
        """`pods` has each one's key, UID and node."""
        nodes = {(key, uid): node for key, uid, node in pods}
        victims = evict_all(self._state, nodes, self._kept_claims)
        for victim in victims:
            pools = _pools(self._allocated.get(key) for key in victim.claims)
            for where in (nodes[victim.key, victim.uid], *pools):
                self._in_the_way.setdefault(where, []).append(victim)
        return {victim.key: victim for victim in victims}

    def _placeholder(self, hold: Hold) -> Hold:
        """The hold, waiting for the pods that have left its node or its device pools so far."""
        pools = _pools(claim.allocation for claim in hold.claims)
        in_the_way = (victim for where in (hold.node, *pools) for victim in self._in_the_way.get(where, ()))
        victims = tuple(dict.fromkeys((*hold.victims, *in_the_way)))
        # A hold that is a placeholder already is for a gang's member that does not exist yet, and stays so.
        return replace(hold, victims=victims, placeholder=True, planned=not hold.placeholder)


def _apart_from_observed(held: HeldClaim, context: Context) -> HeldClaim:
    """A claim that moves with its pod has its old devices until then. Its new ones are held under another name.

    The name has the reservation's id in it, since the allocation of a real claim of that name would count instead.
    """
    observed = context.state.objects(ResourceClaim).get(held.key)
    if not held.reserves_devices or observed is None or observed.allocation is None:
        return held
    namespace, name = keys.split_object_key(held.key)
    key = f"{namespace}/{_shortened(name)}-{context.reservation}"
    return replace(held, key=key, copy=consumers.deallocate(observed))


def _pools(allocations: Iterable[Allocation | None]) -> list[tuple[str, str]]:
    return sorted({(result.driver, result.pool) for each in allocations if each for result in each.results})


def _shortened(name: str) -> str:
    """Leaves room for a suffix. The end is kept, since that is where the names of replicas differ."""
    return name[-_MAX_NAME_PREFIX:].lstrip("-.")


def _place_form(place: Place) -> object:
    devices = sorted(place.devices.items())
    return place.node, [(entry, [(d.request, d.driver, d.pool, d.device) for d in each]) for entry, each in devices]


def _stale_move(position: int, move: PlannedMove, why: str) -> PreconditionFailed:
    return _stale(f"moves[{position}], of {move.key} from {move.from_node} to {move.to.node}, fails: {why}")


def _stale(why: str) -> PreconditionFailed:
    why = why.removesuffix(".")
    return PreconditionFailed(f"the plan no longer works, so nothing was held: {why}; make a new plan")
