"""The Drain call: whether nodes can be removed together, and where their pods and ResourceClaims would move.

It either checks the nodes that the caller names, or looks for removable ones, least disruptive first. It works on a
fork (tentative changes to the in-memory cluster state), so nothing is really evicted. A node is BLOCKED if a rule
forbids an eviction or its pods are proven not to fit elsewhere, and UNDECIDED if the search merely found no place for
them.

A blocker is one reason why a node cannot be drained, and the caller may waive blockers by their code. A hold is
Moorage's record that a node and devices are reserved for a pod. A unit is a gang, or a part of one, whose pods are
evicted together.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain

import msgspec
import numpy as np

from moorage_server.manifests import read_object
from moorage_server.model.call_errors import NotFoundError
from moorage_server.model.claims import ClaimSpec, ResourceClaim
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.node_health import is_dead, takes_new_pods
from moorage_server.model.nodes import Node
from moorage_server.model.placement_policy import Policy
from moorage_server.model.pods import Pod
from moorage_server.model.policies import PodDisruptionBudget
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.model.resources import PODS
from moorage_server.model.search_budget import OutOfTime
from moorage_server.model.selectors import LabelSelector
from moorage_server.model.verdict import Verdict
from moorage_server.planning.drain.destinations import EmptyNodes, close, empty_among, taint_unready
from moorage_server.planning.drain.eviction_rules import Blocker, BlockerCode, eviction_blockers
from moorage_server.planning.drain.moves import Move
from moorage_server.planning.drain.moving_out import move_out, needing_empty_node, plan_moves
from moorage_server.planning.drain.node_drain import NodeDrain, least_utilised_first
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra import consumers
from moorage_server.plugins.dra.index.devices import DeviceIndex, DevicesFound
from moorage_server.plugins.dra.pod_claims import observed_claims
from moorage_server.preemption.budgets import DisruptionBudgets
from moorage_server.preemption.running_gangs import BrokenGang, RunningGangs
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeState, PodInfo
from moorage_server.state.records import HeldClaim

DEFAULT_LIMIT = 100
_MAX_PODS_TRIED = 10_000
"""`find_removable` stops after trying to move this many pods, so that its answer does not depend on a clock."""
_NOT_READY = Blocker(BlockerCode.NOT_READY, None, "", "it is not ready, so removing it frees nothing")


@dataclass(slots=True)
class DrainPlan:
    verdict: Verdict
    nodes: list[NodeDrain]
    moves: list[Move]
    no_budgets: bool
    """The cluster has no PodDisruptionBudget at all."""
    untried: int = 0
    """How many nodes were not looked at, because a limit was reached."""
    broken_gangs: list[BrokenGang] = field(default_factory=list)
    filled_nodes: list[str] = field(default_factory=list)
    """The empty nodes that the moves use."""

    def moved_claims(self) -> list[ResourceClaim]:
        """The ResourceClaims as they would be after the move, sorted by key."""
        users: defaultdict[str, list[tuple[HeldClaim, Pod]]] = defaultdict(list)
        for hold in filter(None, (move.decision.hold for move in self.moves)):
            for held in hold.claims:
                if held.reserves_devices:
                    users[held.key].append((held, hold.pod))
        return [_allocated_claim(users[key]) for key in sorted(users)]


def nodes_matching(selector: LabelSelector | None, state: ClusterState) -> list[str]:
    return [
        name for name, node in state.objects(Node).items() if selector is None or selector.matches(node.meta.labels)
    ]


def drain_named(
    names: Collection[str], waived: Collection[BlockerCode], empty_nodes: EmptyNodes, context: Context, now: int
) -> DrainPlan:
    """Plan the removal of all these nodes together. Changes the state.

    Blockers with a `waived` code are ignored. `now` is the transaction's time, since some protections expire.
    """
    state = context.state
    if unknown := sorted(name for name in names if state.nodes.find(name) is None):
        raise NotFoundError(f"there is no node {quote(unknown[0])}; `moorage get nodes` lists them")
    if state.objects(PodDisruptionBudget):
        state.undecoded.decode_all(context.budget)
    taint_unready(state)
    nodes = least_utilised_first([state.nodes.by_name[name] for name in names], context)
    budgets, disruptions, gangs = DisruptionBudgets(state), Counter[str](), _gangs_on(nodes, context)
    evicted = {each.pod.meta.key for node in nodes for each in node.moving}
    for node in nodes:
        existing = state.nodes.by_name[node.name].existing
        elsewhere = [each for each in gangs.evicted_with(node.moving) if each.pod.meta.key not in evicted]
        evicted.update(each.pod.meta.key for each in elsewhere)
        moving = node.moving + elsewhere
        for blocker in eviction_blockers(existing, moving, node.staying, budgets, gangs, disruptions, now):
            if blocker.code not in waived:
                node.block(blocker)
    moves = plan_moves(nodes, waived, empty_nodes, context, exhaustive=True)
    verdicts = {node.verdict for node in nodes}
    worst = next(each for each in (Verdict.BLOCKED, Verdict.UNDECIDED, Verdict.POSSIBLE) if each in verdicts)
    return DrainPlan(worst, nodes, moves, not budgets, 0, _broken_by(nodes, gangs), _filled(moves, state))


def find_removable(
    selector: LabelSelector | None,
    limit: int,
    waived: Collection[BlockerCode],
    empty_nodes: EmptyNodes,
    context: Context,
    now: int,
) -> DrainPlan:
    """Find up to `limit` nodes that can go together. Changes the state.

    Nodes are first removed one by one, packing their pods tightly. Those that break no gang come first, and the least
    utilised first among equals. That can move a pod several times, so the moves are then planned again for all the
    removable nodes at once.
    """
    context.state.undecoded.decode_all(context.budget)
    state, budgets = context.state, DisruptionBudgets(context.state)
    taint_unready(state)
    candidates = least_utilised_first([state.nodes.by_name[name] for name in nodes_matching(selector, state)], context)
    closed = empty_among(state.objects(Node), state) if empty_nodes is EmptyNodes.NEVER else []
    close(closed, state)
    gangs, packing = _gangs_on(candidates, context), replace(context, policy=Policy.PACK)
    if gangs:
        candidates.sort(key=lambda node: sum(gang.members for gang in _broken_by([node], gangs)))
    with state.fork():
        tried, hints = _drain_one_by_one(candidates, limit, waived, budgets, gangs, packing, now)
    moves: list[Move] = []
    # A node whose pods find no place in the joint plan stops being POSSIBLE, and the rest are planned again.
    while removable := [node for node in tried if node.verdict is Verdict.POSSIBLE]:
        moves = plan_moves(removable, waived, empty_nodes, context, hints=hints)
        if all(node.verdict is Verdict.POSSIBLE for node in removable):
            break
    gone = {node.name for node in removable}
    spared = next((name for name in closed if name not in gone and takes_new_pods(state.objects(Node)[name])), "")
    for node in tried:
        first = node.blockers[:1]
        node.blockers = [needing_empty_node(each, spared) if spared else replace(each, refusal=None) for each in first]
    untried, no_budgets = len(candidates) - len(tried), not budgets
    if removable:
        broken = _broken_by(removable, gangs)
        return DrainPlan(Verdict.POSSIBLE, tried, moves, no_budgets, untried, broken, _filled(moves, state))
    proven = not untried and all(node.verdict is Verdict.BLOCKED for node in tried)
    return DrainPlan(Verdict.BLOCKED if proven else Verdict.UNDECIDED, tried, [], no_budgets, untried)


def _filled(moves: Sequence[Move], state: ClusterState) -> list[str]:
    return empty_among((move.decision.node for move in moves), state)


def _gangs_on(nodes: Sequence[NodeDrain], context: Context) -> RunningGangs:
    return RunningGangs((pod_info for node in nodes for pod_info in node.moving), context)


def _broken_by(nodes: Sequence[NodeDrain], gangs: RunningGangs) -> list[BrokenGang]:
    return gangs.broken_by(pod_info for node in nodes for pod_info in node.moving)


def _drain_one_by_one(
    candidates: Sequence[NodeDrain],
    limit: int,
    waived: Collection[BlockerCode],
    budgets: DisruptionBudgets,
    gangs: RunningGangs,
    context: Context,
    now: int,
) -> tuple[list[NodeDrain], dict[str, str]]:
    """Returns the nodes that were tried, and the node that each moved pod ended up on, by pod key."""
    state, disruptions, evicted = context.state, Counter[str](), set[str]()
    tried, hints, pods_tried = [], dict[str, str](), 0
    with suppress(OutOfTime):
        for node in candidates:
            if not limit or pods_tried > _MAX_PODS_TRIED:
                break
            context.budget.next_search()
            context.budget.check()
            node_state = state.nodes.by_name[node.name]
            elsewhere = gangs.evicted_with(node.moving)
            moving = [each for each in node.moving + elsewhere if each.pod.meta.key not in evicted]
            # The budgets are counted in a copy, which is kept only if the node can be removed.
            used = Counter({key: disruptions[key] for each in moving for key in budgets.selecting(each.pod)})
            blockers = eviction_blockers(node_state.existing, moving, node.staying, budgets, gangs, used, now)
            dead = [_NOT_READY] if is_dead(node_state.existing) else []
            blocker = next((each for each in chain(dead, blockers) if each.code not in waived), None)
            # A unit frees room on other nodes, which the quick check does not see.
            if blocker := blocker or _pod_without_room(node_state, [] if elsewhere else moving, context):
                node.block(blocker)
            else:
                pods_tried += len(node_state.pods) + len(elsewhere)
                with state.fork() as fork:
                    moves = move_out([node], waived, context)
                    if node.verdict is Verdict.POSSIBLE:
                        fork.keep()
                        hints.update((move.decision.key, move.decision.node) for move in moves)
                        disruptions |= used
                        evicted.update(each.pod.meta.key for each in moving)
                        limit -= 1
            tried.append(node)
    return tried, hints


def _pod_without_room(node_state: NodeState, moving: Sequence[PodInfo], context: Context) -> Blocker | None:
    """A quick check for a pod that no other node has room for. In a full cluster it saves a fork for each node."""
    state = context.state
    if not moving:
        return None
    # Only the pods least likely to fit are checked: one that uses devices, and the largest by CPU and by memory.
    device_users = [each for each in moving if each.pod.claims or each.pod.extended][:1]
    largest = (max(moving, key=lambda each: dict(each.requests).get(name, 0)) for name in ("cpu", "memory"))
    for pod_info in (*device_users, *largest):
        room = state.resources.free(PODS) > 0
        room[node_state.row] = False
        for resource, amount in pod_info.requests:
            fits = state.resources.free(resource) >= amount
            if "/" in resource and state.index(DeviceIndex).classes:
                # A node that does not offer an extended resource may still provide it through DRA.
                fits |= ~state.resources.offers(resource)
            room &= fits
        owned = [each.spec for each in observed_claims(state, pod_info.pod) if consumers.owned_by(each, pod_info.pod)]
        if not room.any() or (owned and _all_lack_devices(tuple(owned), room, context)):
            return Blocker(BlockerCode.NO_PLACE, pod_info.pod, "", "no other node has room for it")
    return None


def _all_lack_devices(specs: tuple[ClaimSpec, ...], room: Mask, context: Context) -> bool:
    """Whether it is certain that none of the nodes in `room` can allocate these claims."""
    device_index = context.state.index(DeviceIndex)
    if device_index.shared_pools():
        # In a pool that several nodes reach, the pod's own devices would become free.
        return False
    try:
        demand = device_index.demand(specs)
        device_index.filter_nodes(demand, room)
        remaining = room.nonzero()[0]
        _, first_of_class = np.unique(device_index.equivalence_classes(demand)[remaining], return_index=True)
        results = (
            device_index.search(demand, each, Policy.SPREAD, context.budget)
            for each in remaining[first_of_class].tolist()
        )
        return not any(isinstance(result, DevicesFound) for result in results)
    except (Unschedulable, CannotEvaluate):
        return False


def _allocated_claim(users: Sequence[tuple[HeldClaim, Pod]]) -> ResourceClaim:
    """The ResourceClaim that Kubernetes would show once these pods use it."""
    held, _ = users[0]
    namespace, _, name = held.key.partition("/")
    claim = read_object(
        {
            "apiVersion": "resource.k8s.io/v1",
            "kind": ResourceClaim.kind,
            "metadata": {"namespace": namespace, "name": name},
            "spec": {},
            "status": {"allocation": msgspec.json.decode(held.allocation.text)},
        }
    )
    assert isinstance(claim, ResourceClaim)
    # A PodGroup may have more members than reservedFor can list, since Kubernetes lists the group instead of its pods.
    with suppress(InvalidInput):
        for _, pod in users:
            claim = consumers.add_reservation(claim, pod)
    return claim
