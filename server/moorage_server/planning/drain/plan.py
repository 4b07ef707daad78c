"""Drain: whether nodes can go together, and where their pods and claims would move."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np

from moorage_server.manifests import read_object
from moorage_server.model.budget import OutOfTime
from moorage_server.model.call_errors import NotFound
from moorage_server.model.claims import ClaimSpec, ResourceClaim
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.pods import Pod
from moorage_server.model.policy import Policy
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.model.resources import PODS
from moorage_server.model.selectors import LabelSelector
from moorage_server.model.verdict import Verdict
from moorage_server.planning.drain.eviction_rules import Block, Blocker, eviction_blockers, movers
from moorage_server.planning.drain.relocation import relocate
from moorage_server.planning.drain.remove_nodes import vacate
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra import consumers
from moorage_server.plugins.dra.index.claims import ClaimIndex
from moorage_server.plugins.dra.index.devices import DeviceIndex, Found
from moorage_server.plugins.dra.utilisation import highest, node_utilisation
from moorage_server.preemption.budgets import Budgets
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.eviction import observed_claims
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeState, PodInfo
from moorage_server.state.records import HeldClaim, Outcome

DEFAULT_LIMIT = 100
_MOST_PODS_TRIED = 10_000
"""A listing stops after trying to move this many, so that its answer does not depend on a clock."""


@dataclass(slots=True)
class NodeDrain:
    name: str
    utilisation: float
    busiest: str
    moving: list[PodInfo]
    staying: int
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
    moves: list[tuple[str, Decision]]
    """Each with the node that the pod leaves."""
    untried: int = 0

    def moved_claims(self) -> list[ResourceClaim]:
        """As they would be observed after the move, by key."""
        users: defaultdict[str, list[tuple[HeldClaim, Pod]]] = defaultdict(list)
        for hold in filter(None, (decision.hold for _, decision in self.moves)):
            for held in hold.claims:
                if held.keeps:
                    users[held.key].append((held, hold.pod))
        return [_as_observed(users[key]) for key in sorted(users)]


def drain_named(names: Collection[str], waived: Collection[Block], context: Context) -> DrainPlan:
    state = context.state
    if unknown := sorted(name for name in names if state.nodes.find(name) is None):
        raise NotFound(f"there is no node {quote(unknown[0])}; `moorage get nodes` lists them")
    nodes = _least_utilised_first([state.nodes.by_name[name] for name in names], context)
    budgets, spent = Budgets(state), Counter[str]()
    for node in nodes:
        for blocker in eviction_blockers(state.nodes.by_name[node.name], node.moving, budgets, spent):
            if blocker.code not in waived:
                node.block(blocker)
    moves = _move_out(nodes, waived, context, exhaustive=True)
    verdicts = {node.verdict for node in nodes}
    worst = next(each for each in (Verdict.BLOCKED, Verdict.UNDECIDED, Verdict.POSSIBLE) if each in verdicts)
    return DrainPlan(worst, nodes, moves)


def find_removable(
    selector: LabelSelector | None, limit: int, waived: Collection[Block], context: Context
) -> DrainPlan:
    """Nodes are taken out one by one, packing their pods away. Those that went are then planned for together."""
    state = context.state
    rows = [row for row in state.nodes.by_name.values() if row.node is not None]
    candidates = _least_utilised_first(
        [row for row in rows if selector is None or selector.matches(row.existing.meta.labels)], context
    )
    with state.fork():
        tried, hints = _one_by_one(candidates, limit, waived, replace(context, policy=Policy.PACK))
    moves: list[tuple[str, Decision]] = []
    while going := [node for node in tried if node.verdict is Verdict.POSSIBLE]:
        with state.fork():
            moves = _move_out(going, waived, context, hints=hints)
        if all(node.verdict is Verdict.POSSIBLE for node in going):
            break
    for node in tried:
        node.blockers = [replace(blocker, refusal=None) for blocker in node.blockers[:1]]
    untried = len(candidates) - len(tried)
    if going:
        return DrainPlan(Verdict.POSSIBLE, tried, moves, untried)
    proven = not untried and all(node.verdict is Verdict.BLOCKED for node in tried)
    return DrainPlan(Verdict.BLOCKED if proven else Verdict.UNDECIDED, tried, [], untried)


def _one_by_one(
    candidates: Sequence[NodeDrain], limit: int, waived: Collection[Block], context: Context
) -> tuple[list[NodeDrain], dict[str, str]]:
    """The nodes that were tried, and where each pod ended up."""
    state, budgets, spent = context.state, Budgets(context.state), Counter[str]()
    tried, hints, work = [], dict[str, str](), 0
    with suppress(OutOfTime):
        for node in candidates:
            if not limit or work > _MOST_PODS_TRIED:
                break
            context.budget.next_search()
            context.budget.check()
            row = state.nodes.by_name[node.name]
            used = Counter({key: spent[key] for each in node.moving for key in budgets.selecting(each.pod)})
            found = (each for each in eviction_blockers(row, node.moving, budgets, used) if each.code not in waived)
            if blocker := next(found, None) or _plainly_stuck(row, node.moving, context):
                node.block(blocker)
            else:
                work += len(row.pods)
                with state.fork() as fork:
                    moves = _move_out([node], waived, context)
                    if node.verdict is Verdict.POSSIBLE:
                        fork.keep()
                        hints.update((decision.key, decision.node) for _, decision in moves)
                        spent |= used
                        limit -= 1
            tried.append(node)
    return tried, hints


def _move_out(
    nodes: Sequence[NodeDrain],
    waived: Collection[Block],
    context: Context,
    *,
    exhaustive: bool = False,
    hints: Mapping[str, str] | None = None,
) -> list[tuple[str, Decision]]:
    """Changes the state, and notes on each node what blocks it."""
    by_name = {node.name: node for node in nodes}
    vacated = vacate([context.state.nodes.by_name[name] for name in by_name], waived, context)
    for name, blocker in vacated.blockers:
        by_name[name].block(blocker)
    relocation = relocate(vacated.pods, context, exhaustive=exhaustive, hints=hints)
    for pod, decision in relocation.refused:
        origin = vacated.origins[pod.meta.key]
        verdict = relocation.verdict if decision.outcome is Outcome.UNSCHEDULABLE else Verdict.UNDECIDED
        by_name[origin.node].block(Blocker(Block.NO_PLACE, origin.pod, "", decision.message, decision), verdict)
    return [(vacated.origins[decision.key].node, decision) for decision in relocation.placed]


def _plainly_stuck(row: NodeState, moving: Sequence[PodInfo], context: Context) -> Blocker | None:
    """A pod for which the columns show no room elsewhere. In a full cluster this spares a fork for each node."""
    state = context.state
    if not moving:
        return None
    device_users = [each for each in moving if each.pod.claims or each.pod.extended][:1]
    largest = (max(moving, key=lambda each: dict(each.requests).get(name, 0)) for name in ("cpu", "memory"))
    for resident in (*device_users, *largest):
        room = state.resources.free(PODS) > 0
        room[row.row] = False
        for resource, amount in resident.requests:
            fits = state.resources.free(resource) >= amount
            room &= (
                fits | ~state.resources.offers(resource)
                if "/" in resource and state.index(DeviceIndex).classes
                else fits
            )
        owned = [each.spec for each in observed_claims(state, resident.pod) if consumers.owned_by(each, resident.pod)]
        if not room.any() or (owned and _lack_devices(tuple(owned), room, context)):
            return Blocker(Block.NO_PLACE, resident.pod, "", "no other node has room for it")
    return None


def _lack_devices(specs: tuple[ClaimSpec, ...], room: Mask, context: Context) -> bool:
    """Whether all these nodes surely do. In a pool that several nodes reach, the pod's own devices would come free."""
    book = context.state.index(DeviceIndex)
    if book.shared_pools():
        return False
    try:
        book.narrow(demand := book.demand(specs), room)
        rows = room.nonzero()[0]
        one_of_each = rows[np.unique(book.kinds(demand)[rows], return_index=True)[1]].tolist()
        return not any(
            isinstance(book.search(demand, row, Policy.SPREAD, context.budget), Found) for row in one_of_each
        )
    except (Unschedulable, CannotEvaluate):
        return False


def _least_utilised_first(rows: Sequence[NodeState], context: Context) -> list[NodeDrain]:
    nodes = []
    for row in rows:
        context.budget.next_search()
        moving = movers(row)
        busiest, utilisation = _utilisation(context.state, row, moving)
        nodes.append(NodeDrain(row.name, utilisation, busiest, moving, len(row.pods) - len(moving)))
    return sorted(nodes, key=lambda node: (node.utilisation, node.name))


def _utilisation(state: ClusterState, row: NodeState, moving: Sequence[PodInfo]) -> tuple[str, float]:
    requested, moves = dict(row.requested), set(map(id, moving))
    for resident in row.pods.values():
        for resource, amount in () if id(resident) in moves else resident.requests:
            requested[resource] -= amount
    shares = [
        (resource, min(requested.get(resource, 0) / total, 1.0))
        for resource, total in sorted(row.existing.allocatable.items())
        if total > 0 and (resource in ("cpu", "memory") or "/" in resource)
    ]
    if slices := state.index(DeviceIndex).slices_on(row.name):
        claims = {key for each in slices for key in state.index(DeviceIndex).claims_in_pool(each.driver, each.pool)}
        results = (result for key in claims for result in state.index(ClaimIndex).allocations[key].results)
        if pool := highest(node_utilisation(slices, results)):
            shares.append((pool.name, pool.utilisation))
    return max(shares, key=lambda share: share[1], default=("", 0.0))


def _as_observed(users: Sequence[tuple[HeldClaim, Pod]]) -> ResourceClaim:
    held = users[0][0]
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
    # The members of a PodGroup may outnumber the entries, since Kubernetes lists the group instead.
    with suppress(InvalidInput):
        for _, pod in users:
            claim = consumers.add_reservation(claim, pod)
    return claim
