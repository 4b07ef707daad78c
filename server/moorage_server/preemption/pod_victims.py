"""The cheapest preemption victims for one pod, by disruption cost (kube-scheduler's ranking of sets of victims).

Every node gets a lower bound on its cost from `victim_bounds.py`. Nodes are then searched in order of that bound, until
no remaining one can beat the best so far. Unlike in kube-scheduler, victims may be on other nodes than the pod's, as
when its anti-affinity covers a zone.

A candidate is a pod that may be evicted, and a victim is one that is chosen. A hold is Moorage's record that a node and
devices are reserved for a pod. A row is a node's index in the NumPy arrays.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from moorage_server.model.pods import Pod, PodTopologyRules
from moorage_server.model.reasons import CauseCode, Unschedulable
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.pod_claims import observed_claims
from moorage_server.plugins.pod_topology.affinity_terms import AffinityRule, PodSelector, affinity_rules
from moorage_server.plugins.pod_topology.index import TopologyIndex
from moorage_server.plugins.pod_topology.spread_constraints import spread_rules
from moorage_server.plugins.volumes.index import VolumeIndex
from moorage_server.plugins.volumes.matching import claim_keys
from moorage_server.preemption.disruption_cost import (
    Candidate,
    DisruptionCost,
    VictimRequirement,
    add_costs,
    disruption_cost_of,
    lost_by,
    with_units,
)
from moorage_server.preemption.victim_bounds import Shortfalls, amount_freed, cost_lower_bounds
from moorage_server.preemption.victim_search import Preemptor
from moorage_server.scheduler.cycle import CycleState
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeState

UNRESOLVABLE_CAUSES = frozenset(
    {
        CauseCode.NODE_NAME,
        CauseCode.NODE_UNSCHEDULABLE,
        CauseCode.TAINT,
        CauseCode.NODE_SELECTOR,
        CauseCode.NODE_AFFINITY,
        CauseCode.VOLUME_TOPOLOGY,
        CauseCode.VOLUME_UNAVAILABLE,
        CauseCode.CLAIM_UNAVAILABLE,
        CauseCode.NODE_FEATURES,
        CauseCode.UNREADABLE_OBJECT,
    }
)
"""The failures that no eviction can fix."""


@dataclass(slots=True)
class NodeVictims:
    node: NodeState
    victims: list[Candidate]


class RankedNode(NamedTuple):
    bound: DisruptionCost
    """A lower bound on the cost of making room there."""
    node: NodeState


class PodVictimFinder:
    """Caches the nodes' cost bounds from one pod of a gang to the next."""

    def __init__(self, preemptor: Preemptor) -> None:
        self._preemptor = preemptor
        self._bounds: defaultdict[Hashable, dict[int, DisruptionCost | None]] = defaultdict(dict)

    def forget(self, nodes: Iterable[NodeState]) -> None:
        """Drop the cached bounds of these nodes. Call it when pods have been added to them or removed."""
        for node in nodes:
            for bounds in self._bounds.values():
                bounds.pop(node.row, None)

    def ranked(
        self, cycle: CycleState, considered: Mask, earlier_victims: Sequence[Candidate] = (), *, alone: bool
    ) -> list[RankedNode]:
        """The nodes on which evictions may help, lowest bound first.

        `alone` says that no other pod will be placed first, so that a node that fails the pod's affinity is ruled out.
        """
        node_table, mask = self._preemptor.context.state.nodes, considered.copy()
        for plugin in cycle.plugins:
            # Nothing is known about such a plugin's rule, so an eviction might fix any of its failures.
            if not plugin.modelled:
                continue
            for cause, passes in plugin.checks():
                if cause.code in UNRESOLVABLE_CAUSES or (alone and cause.code is CauseCode.POD_AFFINITY):
                    mask &= passes
        rows = (mask & node_table.alive).nonzero()[0].tolist()
        shortfalls = Shortfalls(cycle)
        bounds = self._bounds[shortfalls.shape]
        if uncached := [row for row in rows if row not in bounds]:
            found = cost_lower_bounds([node_table.at(row) for row in uncached], shortfalls, self._preemptor)
            bounds.update(zip(uncached, found, strict=True))
        ranked = [RankedNode(bound, node_table.at(row)) for row in rows if (bound := bounds[row]) is not None]
        # A node's bound does not hold if it has pods of a gang that is lost already, since those cost nothing more.
        if paid_for := {member.node for group in lost_by(earlier_victims) for member in group.members}:
            ranked = [
                RankedNode(DisruptionCost(), each.node) if each.node.name in paid_for else each for each in ranked
            ]
        return sorted(ranked, key=lambda each: (each.bound, each.node.name))

    def find(
        self, pod: Pod, considered: Mask, extra_nodes: int, earlier_victims: Sequence[Candidate] = ()
    ) -> NodeVictims | None:
        """The best node with its victims. Once one works, at most `extra_nodes` more are searched for a cheaper one."""
        preemptor, best, cost_limit = self._preemptor, None, self._preemptor.cost_limit
        cycle, earlier_cost = CycleState(pod, preemptor.context), disruption_cost_of(earlier_victims)
        remote = _RemotePods(cycle.pod, preemptor)
        for bound, node in self.ranked(cycle, considered, earlier_victims, alone=True):
            if cost_limit is not None and add_costs(earlier_cost, bound) >= cost_limit:
                if not earlier_victims:
                    break
                continue
            if best is not None:
                if not extra_nodes:
                    assert cost_limit is not None
                    preemptor.proven &= not earlier_victims and bound.harm >= cost_limit.harm
                    break
                extra_nodes -= 1
            if (
                remote.allows(node)
                and (victims := self._victims_on(node, pod, remote, cost_limit, earlier_victims)) is not None
            ):
                best, cost_limit = NodeVictims(node, victims), disruption_cost_of([*earlier_victims, *victims])
        return best

    def _victims_on(
        self,
        node: NodeState,
        pod: Pod,
        remote: _RemotePods,
        cost_limit: DisruptionCost | None,
        earlier_victims: Sequence[Candidate],
    ) -> list[Candidate] | None:
        """The cheapest victims that let the pod onto one node, if any cost less than `cost_limit`."""
        preemptor, state = self._preemptor, self._preemptor.context.state
        local, missing = preemptor.candidates.on([node]), Shortfalls(CycleState(pod, preemptor.context)).on(node)
        candidates = list(dict.fromkeys([*local, *remote.may_help(node)]))
        is_enough = preemptor.victim_test(partial(fits, pod, preemptor.context, state.nodes.named((node.name,))))
        best = None
        for target in remote.affinity_targets(with_units(candidates)):
            kept, needs = set(with_units([target] if target else [])), []
            for resource, amount in missing.items():
                freed = {each: amount_freed(state, each.pod_info, resource) for each in local if each not in kept}
                needs.append(VictimRequirement(amount, {candidate: each for candidate, each in freed.items() if each}))
            needs += [VictimRequirement(1, {} if each in kept else {each: 1}) for each in remote.must_evict(node)]
            others = [each for each in candidates if each not in kept]
            found = preemptor.cheapest_victims(others, needs, is_enough, cost_limit, earlier_victims)
            if found is not None:
                best, cost_limit = found, disruption_cost_of([*earlier_victims, *found])
        return best


def fits(pod: Pod, context: Context, considered: Mask | None) -> bool:
    """Whether the pod fits on one of the considered nodes, as the state is now."""
    try:
        return next(CycleState(pod, context).assignments(considered), None) is not None
    except Unschedulable:
        return False


class _RemotePods:
    """The pods that can keep a pod off a node other than their own.

    They do so through anti-affinity, topology spread, a volume, or devices that several nodes reach. A domain here is a
    topology label with one of its values.
    """

    def __init__(self, pod: Pod, preemptor: Preemptor) -> None:
        self._pod, self._preemptor, self._state = pod, preemptor, preemptor.context.state
        topology, index = pod.topology or PodTopologyRules(), self._state.index(TopologyIndex)
        self._affinity_selector = affinity_rules(topology).required_pods
        self._anti_affine: defaultdict[tuple[str, str], list[Candidate]] = defaultdict(list)
        self._counted_by_spread: defaultdict[tuple[str, str], list[Candidate]] = defaultdict(list)
        self._blocked_domains: set[tuple[str, str]] = set()
        self._topology_keys: set[str] = set()
        for term in affinity_rules(topology).anti_affinity:
            self._record(
                term.topology_key,
                index.pod_counts(term.pod_selector).rows,
                partial(self._matches, term.pod_selector),
                anti_affinity=True,
            )
        for imposed in index.rules_selecting(pod.meta):
            # A placed pod's term without a weight is required anti-affinity.
            if (term := imposed.rule).weight is None:
                self._record(term.topology_key, imposed.pod_counts.rows, partial(_has_term, term), anti_affinity=True)
        # The first of the two results is the DoNotSchedule constraints.
        for spread in spread_rules(topology.spread, pod.meta.namespace, pod.node_constraints)[0]:
            if (selector := spread.pod_selector) is not None:
                self._record(
                    spread.constraint.topology_key,
                    index.pod_counts(selector).rows,
                    partial(self._matches, selector),
                    anti_affinity=False,
                )
        self._volume_users = list(self._sharing_volumes())
        self._pool_users = self._sharing_pools() if pod.claims or pod.extended else {}

    def allows(self, node: NodeState) -> bool:
        """False if anti-affinity with a pod that may not be evicted rules the node out."""
        return self._blocked_domains.isdisjoint(self._domains(node))

    def must_evict(self, node: NodeState) -> list[Candidate]:
        """The candidates whose anti-affinity with the pod rules the node out."""
        return _by_importance(
            candidate for domain in self._domains(node) for candidate in self._anti_affine.get(domain, ())
        )

    def may_help(self, node: NodeState) -> list[Candidate]:
        """The candidates, on any node, whose eviction may help the pod onto this one."""
        counted = [candidate for domain in self._domains(node) for candidate in self._counted_by_spread.get(domain, ())]
        pools = self._state.index(DeviceIndex).pools_at(node.row) if self._pool_users else ()
        holding = [candidate for pool_key in pools for candidate in self._pool_users.get(pool_key, ())]
        return _by_importance([*self.must_evict(node), *counted, *self._volume_users, *holding])

    def affinity_targets(self, candidates: Sequence[Candidate]) -> list[Candidate | None]:
        """None, and then each candidate that matches the pod's required affinity.

        Evicting all of those would break the affinity, so the search is repeated with each of them kept.
        """
        selector = self._affinity_selector
        return [
            None,
            *(
                candidate
                for candidate in candidates
                if selector is not None and self._matches(selector, candidate.pod_info.pod)
            ),
        ]

    def _domains(self, node: NodeState) -> list[tuple[str, str]]:
        labels = node.existing.meta.labels
        return [(key, labels[key]) for key in self._topology_keys if key in labels]

    def _matches(self, selector: PodSelector, pod: Pod) -> bool:
        return selector.matches(pod.meta, self._state.index(TopologyIndex).namespace_labels)

    def _record(self, key: str, rows: Iterable[int], matches: Callable[[Pod], bool], *, anti_affinity: bool) -> None:
        """Index the matching pods on these nodes by their domain under a topology key."""
        self._topology_keys.add(key)
        for node in map(self._state.nodes.at, rows):
            if node.node is None or (value := node.node.meta.labels.get(key)) is None:
                continue
            for pod_info in (each for each in node.pods.values() if matches(each.pod)):
                if self._preemptor.candidates.may_evict(pod_info):
                    by_domain = self._anti_affine if anti_affinity else self._counted_by_spread
                    by_domain[key, value].append(self._preemptor.candidates.of(pod_info))
                elif anti_affinity:
                    self._blocked_domains.add((key, value))

    def _sharing_volumes(self) -> Iterator[Candidate]:
        """The users of the pod's volume claims, and pods with reserved volumes, since it may need one of those."""
        if not self._pod.volumes:
            return
        state, own = self._state, set(claim_keys(self._pod))
        names = {user.node for key in own for user in state.index(VolumeIndex).claim_users(key)}
        names.update(hold.node for hold in state.holds.by_id.values() if hold.bindings)
        for candidate in self._preemptor.candidates.on(filter(None, map(state.nodes.by_name.get, names))):
            hold = candidate.pod_info.hold
            if (hold is not None and hold.bindings) or own.intersection(claim_keys(candidate.pod_info.pod)):
                yield candidate

    def _sharing_pools(self) -> dict[tuple[str, str], list[Candidate]]:
        """The candidates that have devices in each pool that several nodes reach."""
        state, users = self._state, defaultdict(list)
        if not (shared := set(state.index(DeviceIndex).shared_pools())):
            return {}
        for pod_info in (each for node in state.nodes.by_name.values() for each in node.pods.values()):
            pod = pod_info.pod
            if (pod.claims or pod.extended) and self._preemptor.candidates.may_evict(pod_info):
                hold = state.holds.of_pod(pod.meta.key, pod.meta.uid)
                allocations = [claim.allocation for claim in observed_claims(state, pod) if claim.allocation]
                allocations += [held.allocation for held in hold.claims] if hold else []
                for pool_key in shared.intersection(
                    (result.driver, result.pool) for each in allocations for result in each.results
                ):
                    users[pool_key].append(self._preemptor.candidates.of(pod_info))
        return users


def _has_term(term: AffinityRule, pod: Pod) -> bool:
    return pod.topology is not None and term in affinity_rules(pod.topology).for_later_pods


def _by_importance(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(set(candidates), key=lambda each: each.importance)
