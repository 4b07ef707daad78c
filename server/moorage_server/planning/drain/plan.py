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
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np

from moorage_server.manifests import read_object
from moorage_server.model.call_errors import NotFoundError
from moorage_server.model.claims import ClaimSpec, ResourceClaim
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.placement_policy import Policy
from moorage_server.model.pods import Pod
from moorage_server.model.policies import PodDisruptionBudget
from moorage_server.model.reasons import CannotEvaluate, CauseCode, Unschedulable
from moorage_server.model.resources import PODS
from moorage_server.model.search_budget import OutOfTime
from moorage_server.model.selectors import LabelSelector
from moorage_server.model.verdict import Verdict
from moorage_server.planning.drain.eviction_rules import Blocker, BlockerCode, eviction_blockers
from moorage_server.planning.drain.gang_moves import gang_blockers, gangs_of_replacements, move_pods
from moorage_server.planning.drain.moves import Move
from moorage_server.planning.drain.node_pods import needs_new_node, pods_by_node
from moorage_server.planning.drain.remove_nodes import remove_nodes, still_cordoned
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra import consumers
from moorage_server.plugins.dra.index.claims import ClaimIndex
from moorage_server.plugins.dra.index.devices import DeviceIndex, DevicesFound
from moorage_server.plugins.dra.pod_claims import observed_claims
from moorage_server.plugins.dra.utilisation import most_utilised, node_utilisation
from moorage_server.preemption.budgets import DisruptionBudgets
from moorage_server.preemption.running_gangs import BrokenGang, RunningGangs
from moorage_server.scheduler import explanation
from moorage_server.scheduler.decision import Decision
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeState, PodInfo
from moorage_server.state.records import HeldClaim, Outcome

DEFAULT_LIMIT = 100
_MAX_PODS_TRIED = 10_000
"""`find_removable` stops after trying to move this many pods, so that its answer does not depend on a clock."""


@dataclass(slots=True)
class NodeDrain:
    """The result for one node."""

    name: str
    utilisation: float
    """The used fraction of `busiest`, which is its most used resource or device pool."""
    busiest: str
    moving: list[PodInfo]
    staying: list[PodInfo]
    """The pods that need no new node, such as those of DaemonSets."""
    verdict: Verdict = Verdict.POSSIBLE
    blockers: list[Blocker] = field(default_factory=list)

    def block(self, blocker: Blocker, verdict: Verdict = Verdict.BLOCKED) -> None:
        self.blockers.append(blocker)
        if self.verdict is not Verdict.BLOCKED:
            self.verdict = verdict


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

    def moved_claims(self) -> list[ResourceClaim]:
        """The ResourceClaims as they would be after the move, sorted by key."""
        users: defaultdict[str, list[tuple[HeldClaim, Pod]]] = defaultdict(list)
        for hold in filter(None, (move.decision.hold for move in self.moves)):
            for held in hold.claims:
                if held.reserves_devices:
                    users[held.key].append((held, hold.pod))
        return [_allocated_claim(users[key]) for key in sorted(users)]


def drain_named(names: Collection[str], waived: Collection[BlockerCode], context: Context, now: int) -> DrainPlan:
    """Plan the removal of all these nodes together. Changes the state.

    Blockers with a `waived` code are ignored. `now` is the transaction's time, since some protections expire.
    """
    state = context.state
    if unknown := sorted(name for name in names if state.nodes.find(name) is None):
        raise NotFoundError(f"there is no node {quote(unknown[0])}; `moorage get nodes` lists them")
    if state.objects(PodDisruptionBudget):
        state.undecoded.decode_all(context.budget)
    nodes = _least_utilised_first([state.nodes.by_name[name] for name in names], context)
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
    moves = _move_out(nodes, waived, context, exhaustive=True)
    verdicts = {node.verdict for node in nodes}
    worst = next(each for each in (Verdict.BLOCKED, Verdict.UNDECIDED, Verdict.POSSIBLE) if each in verdicts)
    return DrainPlan(worst, nodes, moves, not budgets, broken_gangs=_broken_by(nodes, gangs))


def find_removable(
    selector: LabelSelector | None, limit: int, waived: Collection[BlockerCode], context: Context, now: int
) -> DrainPlan:
    """Find up to `limit` nodes that can go together.

    Nodes are first removed one by one, packing their pods tightly. Those that break no gang come first, and the least
    utilised first among equals. That can move a pod several times, so the moves are then planned again for all the
    removable nodes at once.
    """
    context.state.undecoded.decode_all(context.budget)
    state, budgets = context.state, DisruptionBudgets(context.state)
    node_states = [each for each in state.nodes.by_name.values() if each.node is not None]
    candidates = _least_utilised_first(
        [
            node_state
            for node_state in node_states
            if selector is None or selector.matches(node_state.existing.meta.labels)
        ],
        context,
    )
    gangs, packing = _gangs_on(candidates, context), replace(context, policy=Policy.PACK)
    if gangs:
        candidates.sort(key=lambda node: sum(gang.members for gang in _broken_by([node], gangs)))
    with state.fork():
        tried, hints = _drain_one_by_one(candidates, limit, waived, budgets, gangs, packing, now)
    moves: list[Move] = []
    # A node whose pods find no place in the joint plan stops being POSSIBLE, and the rest are planned again.
    while removable := [node for node in tried if node.verdict is Verdict.POSSIBLE]:
        with state.fork():
            moves = _move_out(removable, waived, context, hints=hints)
        if all(node.verdict is Verdict.POSSIBLE for node in removable):
            break
    for node in tried:
        node.blockers = [replace(blocker, refusal=None) for blocker in node.blockers[:1]]
    untried, no_budgets = len(candidates) - len(tried), not budgets
    if removable:
        return DrainPlan(Verdict.POSSIBLE, tried, moves, no_budgets, untried, _broken_by(removable, gangs))
    proven = not untried and all(node.verdict is Verdict.BLOCKED for node in tried)
    return DrainPlan(Verdict.BLOCKED if proven else Verdict.UNDECIDED, tried, [], no_budgets, untried)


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
            blocker = next((each for each in blockers if each.code not in waived), None)
            # A unit frees room on other nodes, which the quick check does not see.
            if blocker := blocker or _pod_without_room(node_state, [] if elsewhere else moving, context):
                node.block(blocker)
            else:
                pods_tried += len(node_state.pods) + len(elsewhere)
                with state.fork() as fork:
                    moves = _move_out([node], waived, context)
                    if node.verdict is Verdict.POSSIBLE:
                        fork.keep()
                        hints.update((move.decision.key, move.decision.node) for move in moves)
                        disruptions |= used
                        evicted.update(each.pod.meta.key for each in moving)
                        limit -= 1
            tried.append(node)
    return tried, hints


def _move_out(
    nodes: Sequence[NodeDrain],
    waived: Collection[BlockerCode],
    context: Context,
    *,
    exhaustive: bool = False,
    hints: Mapping[str, str] | None = None,
) -> list[Move]:
    """Remove the nodes from the state and place their pods again. Adds blockers to the nodes, and returns the moves."""
    by_name = {node.name: node for node in nodes}
    removed = remove_nodes([context.state.nodes.by_name[name] for name in by_name], waived, context)
    for name, blocker in removed.blockers:
        by_name[name].block(blocker)
    with still_cordoned(removed, context.state):
        gangs = list(gangs_of_replacements(removed, context))
        for blocker in () if BlockerCode.GANG in waived else gang_blockers(gangs, removed, context):
            assert blocker.pod is not None
            by_name[removed.moved_for[blocker.pod.meta.key]].block(blocker)
        relocation = move_pods(removed, gangs, context, exhaustive=exhaustive, hints=hints or {})
    for pod, decision in relocation.refused:
        if (origin := removed.origins.get(pod.meta.key)) is None:
            continue
        _drop_near_misses(decision, by_name)
        verdict = relocation.verdict if decision.outcome is Outcome.UNSCHEDULABLE else Verdict.UNDECIDED
        blocker = Blocker(BlockerCode.NO_PLACE, origin.pod, "", decision.message, decision)
        by_name[removed.moved_for[pod.meta.key]].block(blocker, verdict)
    placed = (each for each in relocation.placed if each.key in removed.origins)
    return [Move(removed.origins[each.key], each, removed.gpus[each.key]) for each in placed]


def _drop_near_misses(decision: Decision, drained: Collection[str]) -> None:
    """A drained node is in the state only as a topology spread domain, so it is not a near miss."""
    if any(miss.node in drained for miss in decision.near_misses):
        decision.near_misses = [miss for miss in decision.near_misses if miss.node not in drained]
        if all(cause.code is not CauseCode.GANG for cause, _ in decision.funnel):
            node_count = sum(count for _, count in decision.funnel)
            decision.message = explanation.describe(node_count, decision.funnel, decision.near_misses)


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


def _least_utilised_first(node_states: Sequence[NodeState], context: Context) -> list[NodeDrain]:
    nodes, pods = [], pods_by_node(node_states, context.state)
    for node_state in node_states:
        context.budget.next_search()
        moving, staying = list[PodInfo](), list[PodInfo]()
        for pod_info in pods[node_state.name]:
            (moving if needs_new_node(pod_info, context.state) else staying).append(pod_info)
        busiest, utilisation = _utilisation(context.state, node_state, moving)
        nodes.append(NodeDrain(node_state.name, utilisation, busiest, moving, staying))
    return sorted(nodes, key=lambda node: (node.utilisation, node.name))


def _utilisation(state: ClusterState, node_state: NodeState, moving: Sequence[PodInfo]) -> tuple[str, float]:
    """The node's most used resource or device pool, and its used fraction. Only the requests of `moving` count."""
    requested = Counter[str]()
    for pod_info in moving:
        for resource, amount in pod_info.requests:
            requested[resource] += amount
    shares = [
        (resource, min(requested[resource] / total, 1.0))
        for resource, total in sorted(node_state.existing.allocatable.items())
        if total > 0 and (resource in ("cpu", "memory") or "/" in resource)
    ]
    device_index = state.index(DeviceIndex)
    if slices := device_index.slices_on(node_state.name):
        claims = {key for each in slices for key in device_index.claims_in_pool(each.driver, each.pool)}
        results = (result for key in claims for result in state.index(ClaimIndex).allocations[key].results)
        if pool := most_utilised(node_utilisation(slices, results)):
            shares.append((pool.name, pool.utilisation))
    return max(shares, key=lambda share: share[1], default=("", 0.0))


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
