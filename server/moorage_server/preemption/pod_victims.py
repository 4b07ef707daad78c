"""The least harmful victims for one pod: bound every node, then search the promising ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from moorage_server.model.pods import Pod, Topology
from moorage_server.model.reasons import Code, Unschedulable
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.pod_topology.affinity_terms import Peers, Stance, affinities
from moorage_server.plugins.pod_topology.index import TopologyIndex
from moorage_server.plugins.pod_topology.spread_constraints import spreads
from moorage_server.plugins.volumes.index import VolumeIndex
from moorage_server.plugins.volumes.matching import claim_keys
from moorage_server.preemption.disruption_cost import Candidate, DisruptionCost, Need, disruption_cost_of
from moorage_server.preemption.victim_bounds import Shortfalls, gives, least_harm_on
from moorage_server.preemption.victim_search import Preemptor
from moorage_server.scheduler.cycle import CycleState
from moorage_server.scheduler.eviction import observed_claims
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeState

_BEYOND_EVICTION = frozenset(
    {
        Code.NODE_NAME,
        Code.NODE_UNSCHEDULABLE,
        Code.TAINT,
        Code.NODE_SELECTOR,
        Code.NODE_AFFINITY,
        Code.VOLUME_TOPOLOGY,
        Code.VOLUME_UNAVAILABLE,
        Code.CLAIM_UNAVAILABLE,
    }
)


@dataclass(slots=True)
class Room:
    node: NodeState
    victims: list[Candidate]


class RoomFinder:
    """Remembers the nodes' bounds from one pod of a gang to the next."""

    def __init__(self, hunt: Preemptor) -> None:
        self._hunt = hunt
        self._bounds: defaultdict[Hashable, dict[int, DisruptionCost | None]] = defaultdict(dict)

    def forget(self, nodes: Iterable[NodeState]) -> None:
        """Call it when pods have come to these nodes, or left them."""
        for node in nodes:
            for bounds in self._bounds.values():
                bounds.pop(node.row, None)

    def ranked(
        self, fitting: CycleState, considered: Mask, *, alone: bool
    ) -> list[tuple[DisruptionCost, str, NodeState]]:
        """The nodes on which evictions may help, with the least harm that they can take, best first.

        Unless the pod comes `alone`, another pod of its demand may yet satisfy its affinity.
        """
        table, mask = self._hunt.context.state.nodes, considered.copy()
        for rule in fitting.plugins:
            for cause, passes in rule.checks():
                if cause.code in _BEYOND_EVICTION or (alone and cause.code is Code.POD_AFFINITY):
                    mask &= passes
        rows = (mask & table.alive).nonzero()[0].tolist()
        shortfalls = Shortfalls(fitting)
        bounds = self._bounds[shortfalls.shape]
        if fresh := [row for row in rows if row not in bounds]:
            found = least_harm_on([table.at(row) for row in fresh], shortfalls, self._hunt)
            bounds.update(zip(fresh, found, strict=True))
        return sorted((bound, node.name, node) for row in rows if (bound := bounds[row]) and (node := table.at(row)))

    def find(self, pod: Pod, considered: Mask, patience: int, before: Sequence[Candidate] = ()) -> Room | None:
        """After finding one room, it searches at most `patience` more nodes for a better one."""
        hunt, best, ceiling = self._hunt, None, self._hunt.ceiling
        fitting, spent = CycleState(pod, hunt.context), disruption_cost_of(before)
        afar = _Afar(fitting.pod, hunt)
        for bound, _, node in self.ranked(fitting, considered, alone=True):
            if ceiling is not None and _added(spent, bound) >= ceiling:
                if not before:
                    break
                continue
            if best is not None and (patience := patience - 1) < 0:
                hunt.proven = False
                break
            if afar.allows(node) and (victims := self._on(node, pod, afar, ceiling, before)) is not None:
                best, ceiling = Room(node, victims), disruption_cost_of([*before, *victims])
        return best

    def _on(
        self, node: NodeState, pod: Pod, afar: _Afar, ceiling: DisruptionCost | None, before: Sequence[Candidate]
    ) -> list[Candidate] | None:
        hunt, state = self._hunt, self._hunt.context.state
        local, lacking = hunt.candidates_on([node]), Shortfalls(CycleState(pod, hunt.context)).on(node)
        pool = list(dict.fromkeys([*local, *afar.affecting(node)]))
        enough = hunt.trying(partial(fits, pod, hunt.context, state.nodes.named((node.name,))))
        best = None
        for spared in afar.companions_to_spare(pool):
            needs = [
                Need(amount, {p: n for p in local if p is not spared and (n := gives(state, p.resident, resource))})
                for resource, amount in lacking.items()
            ]
            needs += [Need(1, {} if prey is spared else {prey: 1}) for prey in afar.in_the_way(node)]
            found = hunt.least_harmful([prey for prey in pool if prey is not spared], needs, enough, ceiling, before)
            if found is not None:
                best, ceiling = found, disruption_cost_of([*before, *found])
        return best


def fits(pod: Pod, context: Context, considered: Mask | None) -> bool:
    try:
        return next(CycleState(pod, context).assignments(considered), None) is not None
    except Unschedulable:
        return False


def _added(one: DisruptionCost, other: DisruptionCost) -> DisruptionCost:
    return DisruptionCost(
        one.breaking + other.breaking, max(one.top, other.top), one.total + other.total, one.victims + other.victims
    )


class _Afar:
    """The pods that can keep a pod off a node other than their own."""

    def __init__(self, pod: Pod, hunt: Preemptor) -> None:
        self._pod, self._hunt, self._state = pod, hunt, hunt.context.state
        topology, index = pod.topology or Topology(), self._state.index(TopologyIndex)
        self._companions = affinities(topology).companions
        self._repelling: defaultdict[tuple[str, str], list[Candidate]] = defaultdict(list)
        self._crowding: defaultdict[tuple[str, str], list[Candidate]] = defaultdict(list)
        self._barred: set[tuple[str, str]] = set()
        self._keys: set[str] = set()
        for stance in affinities(topology).forbidden:
            self._note(stance.topology_key, index.tally(stance.peers).rows, partial(self._among, stance.peers), True)
        for imposed in index.imposed_on(pod.meta):
            if (stance := imposed.stance).weight is None:
                self._note(stance.topology_key, imposed.tally.rows, partial(_takes, stance), True)
        for spread in spreads(topology.spread, pod.meta.namespace, pod.choice)[0]:
            if (peers := spread.peers) is not None:
                self._note(spread.constraint.topology_key, index.tally(peers).rows, partial(self._among, peers), False)
        self._volume_users = list(self._sharing_volumes())
        self._pool_users = self._sharing_pools() if pod.claims or pod.extended else {}

    def allows(self, node: NodeState) -> bool:
        return self._barred.isdisjoint(self._domains(node))

    def in_the_way(self, node: NodeState) -> list[Candidate]:
        """Every one of these must go."""
        return _ranked(prey for domain in self._domains(node) for prey in self._repelling.get(domain, ()))

    def affecting(self, node: NodeState) -> list[Candidate]:
        crowding = [prey for domain in self._domains(node) for prey in self._crowding.get(domain, ())]
        pools = self._state.index(DeviceIndex).pools_at(node.row) if self._pool_users else ()
        holding = [prey for pool in pools for prey in self._pool_users.get(pool, ())]
        return _ranked([*self.in_the_way(node), *crowding, *self._volume_users, *holding])

    def companions_to_spare(self, pool: Sequence[Candidate]) -> list[Candidate | None]:
        """The pod's affinity may rest on a pod that could be evicted. Each such is spared in turn, after none."""
        peers = self._companions
        return [None, *(prey for prey in pool if peers is not None and self._among(peers, prey.resident.pod))]

    def _domains(self, node: NodeState) -> list[tuple[str, str]]:
        labels = node.existing.meta.labels
        return [(key, labels[key]) for key in self._keys if key in labels]

    def _among(self, peers: Peers, pod: Pod) -> bool:
        return peers.include(pod.meta, self._state.index(TopologyIndex).namespace_labels)

    def _note(self, key: str, rows: Iterable[int], matches: Callable[[Pod], bool], repels: bool) -> None:
        self._keys.add(key)
        for node in map(self._state.nodes.at, rows):
            if node.node is None or (value := node.node.meta.labels.get(key)) is None:
                continue
            for resident in (each for each in node.pods.values() if matches(each.pod)):
                if self._hunt.may_evict(resident.pod):
                    (self._repelling if repels else self._crowding)[key, value].append(self._hunt.prey(resident))
                elif repels:
                    self._barred.add((key, value))

    def _sharing_volumes(self) -> Iterator[Candidate]:
        """Those that use the pod's volume claims, and holds, which may have taken the volume that it needs."""
        if not self._pod.volumes:
            return
        state, own = self._state, set(claim_keys(self._pod))
        names = {user.node for key in own for user in state.index(VolumeIndex).claim_users(key)}
        names.update(hold.node for hold in state.holds.by_id.values() if hold.bindings)
        for prey in self._hunt.candidates_on(filter(None, map(state.nodes.by_name.get, names))):
            hold = prey.resident.hold
            if (hold is not None and hold.bindings) or own.intersection(claim_keys(prey.resident.pod)):
                yield prey

    def _sharing_pools(self) -> dict[tuple[str, str], list[Candidate]]:
        state, users = self._state, defaultdict(list)
        if not (shared := set(state.index(DeviceIndex).shared_pools())):
            return {}
        for resident in (each for node in state.nodes.by_name.values() for each in node.pods.values()):
            pod = resident.pod
            if (pod.claims or pod.extended) and self._hunt.may_evict(pod):
                hold = state.holds.of_pod(pod.meta.key, pod.meta.uid)
                allocations = [claim.allocation for claim in observed_claims(state, pod) if claim.allocation]
                allocations += [held.allocation for held in hold.claims] if hold else []
                for pool in shared.intersection((r.driver, r.pool) for each in allocations for r in each.results):
                    users[pool].append(self._hunt.prey(resident))
        return users


def _takes(stance: Stance, pod: Pod) -> bool:
    return pod.topology is not None and stance in affinities(pod.topology).imposed


def _ranked(prey: Iterable[Candidate]) -> list[Candidate]:
    return sorted(set(prey), key=lambda each: each.importance)
