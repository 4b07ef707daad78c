"""The search for victims that tests a whole demand (a request's pods), and the verdict on a demand.

A candidate is a pod that may be evicted, and a victim is one that is chosen. To reprieve a victim is to keep it after
all, as in kube-scheduler. A unit is a group whose pods are evicted together. An unmodelled plugin is one whose rule the
shortcuts here do not account for (see `Plugin.modelled`).
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, islice

from moorage_server.model.pods import Pod, PodTopologyRules
from moorage_server.model.verdict import Verdict
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.pod_topology.affinity_terms import affinity_rules
from moorage_server.plugins.pod_topology.index import TopologyIndex
from moorage_server.preemption.disruption_cost import Candidate, broken_budgets, disruption_cost_of
from moorage_server.preemption.gang_needs import fewest_new_pods, with_followers
from moorage_server.preemption.gang_victims import GangVictimFinder
from moorage_server.preemption.victim_search import Preemptor, VictimTest, reprieve
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.eviction import is_placed
from moorage_server.scheduler.placement import Decisions, place_all
from moorage_server.state.columns import Mask
from moorage_server.state.records import Outcome

_MAX_CANDIDATES_SEARCHED = 24
"""The very cheapest victims are looked for only if at most this many pods and units may be evicted."""
_MAX_REPRIEVE_PLACEMENTS = 256 * 256
"""Testing whether one victim is needed places the whole demand, so a very large gang would run out of time."""
_MAX_CANDIDATES_ENUMERATED = 8
"""If an unmodelled plugin applies, every subset is tried when at most this many pods and units may be evicted."""


def verdict_on(gangs: Sequence[Group], decided: Decisions) -> Verdict:
    """POSSIBLE if the demand with these gangs counts as placed.

    If the demand brings a gang up to its minimum, the other members need not be placed. A gang that has its minimum
    already needs all the new ones, or a plan could do nothing and still be POSSIBLE.
    """
    placed = {decision.key for decision in decided.decisions if decision.outcome is Outcome.PLACED}
    members = ({pod.meta.key for pod in gang.all_pods} for gang in gangs if fewest_new_pods(gang))
    optional = {key for keys in members if not placed.isdisjoint(keys) for key in keys}
    outcomes = {decision.outcome for decision in decided.decisions if decision.key not in optional}
    if Outcome.UNSCHEDULABLE in outcomes:
        return Verdict.BLOCKED
    return Verdict.UNDECIDED if outcomes & {Outcome.UNDECIDED, Outcome.ERROR} else Verdict.POSSIBLE


def _one_of_each_unit(candidates: Iterable[Candidate]) -> Iterator[Candidate]:
    seen: set[Candidate] = set()
    for candidate in candidates:
        if (first := candidate.unit[0] if candidate.unit else candidate) not in seen:
            seen.add(first)
            yield first


class WholeDemandSearch:
    """Finds victims anywhere in the cluster, and tests them by placing the whole demand as Reserve would.

    It serves several pods, and any pod with a plugin that the per-node search does not model (see `Plugin.modelled`).
    """

    def __init__(
        self, demand: Demand, gangs: Sequence[Group], considered: Mask, preemptor: Preemptor, *, modelled: bool
    ) -> None:
        self._demand, self._considered, self._preemptor = demand, considered, preemptor
        members = {pod.meta.key for gang in gangs for pod in gang.all_pods}
        alone = (pod for pod in demand.pods if pod.meta.key not in members)
        waiting = (pod for pod in alone if not is_placed(preemptor.context.state, pod.meta.key, pod.meta.uid))
        self._gangs, self._pods = gangs, with_followers(demand.pods, gangs)
        self._groups = [*(gang for gang in gangs if gang.all_pods), *(Group("", [pod], min_pods=1) for pod in waiting)]
        """What needs room. A pod that is in no gang counts as a gang of one."""
        self._is_enough: VictimTest = preemptor.victim_test(self._fits)
        self._modelled = modelled
        # If a pod needs another that may be evicted, a failure with every candidate gone proves nothing. An unmodelled
        # plugin may have such a need.
        self._conclusive = modelled and not any(map(self._may_lose_affinity_target, self._pods))

    def victims(self) -> tuple[list[Candidate] | None, bool]:
        """The victims, or None, and whether None is conclusive: that is, proves that no victims would help."""
        preemptor, node_table = self._preemptor, self._preemptor.context.state.nodes
        finder = GangVictimFinder(preemptor, self._considered)
        for gang in self._groups:
            if not finder.domains(gang):
                return None, True
        evictable = (
            each
            for node in node_table.by_name.values()
            for each in node.pods.values()
            if preemptor.candidates.may_evict(each)
        )
        # One more than the limit is enough to tell that there are too many.
        candidates = sorted(
            islice(_one_of_each_unit(map(preemptor.candidates.of, evictable)), _MAX_CANDIDATES_SEARCHED + 1),
            key=lambda candidate: candidate.importance,
        )
        if not self._modelled and len(candidates) <= _MAX_CANDIDATES_ENUMERATED:
            return self._try_every_subset(candidates)
        best = finder.greedy(self._groups)
        if best is not None and not self._is_enough(best):
            best = None
        if best is not None and len(best) * len(self._pods) <= _MAX_REPRIEVE_PLACEMENTS:
            best = preemptor.reprieve_quickly(best, self._fits)
        if len(candidates) <= _MAX_CANDIDATES_SEARCHED:
            preemptor.proven = True
            cost_limit = preemptor.cost_limit if best is None else disruption_cost_of(best)
            better = preemptor.cheapest_victims(candidates, [], self._is_enough, cost_limit)
            best = best if better is None else reprieve(better, self._is_enough)
        else:
            preemptor.proven = False
            best = self._evict_all_then_reprieve(finder) if best is None else best
        preemptor.proven &= self._conclusive
        return best, self._conclusive

    def _try_every_subset(self, candidates: Sequence[Candidate]) -> tuple[list[Candidate] | None, bool]:
        """The cheapest victims, by brute force, which assumes nothing about the plugins."""
        self._conclusive, cost_limit = True, self._preemptor.cost_limit
        subsets = [list(subset) for size in range(len(candidates) + 1) for subset in combinations(candidates, size)]
        allowed = [subset for subset in subsets if self._preemptor.accepts(subset, cost_limit)]
        best = next(filter(self._is_enough, sorted(allowed, key=disruption_cost_of)), None)
        self._preemptor.proven = self._conclusive
        return best, self._conclusive

    def _evict_all_then_reprieve(self, finder: GangVictimFinder) -> list[Candidate] | None:
        """Evict every candidate, then reprieve those not needed. This finds placements that `greedy` misses."""
        preemptor, node_table = self._preemptor, self._preemptor.context.state.nodes
        domains = (
            finder.domains(self._groups[0]) if len(self._groups) == 1 and self._is_node_local() else [node_table.alive]
        )
        for domain in domains:
            candidates = list(
                _one_of_each_unit(preemptor.candidates.on(map(node_table.at, domain.nonzero()[0].tolist())))
            )
            if preemptor.cost_limit is not None:
                candidates = [candidate for candidate in candidates if not broken_budgets([candidate])]
            if self._is_enough(candidates):
                victims = reprieve(candidates, self._is_enough)
                if preemptor.accepts(victims, preemptor.cost_limit):
                    return victims
                self._conclusive = False
        return None

    def _is_node_local(self) -> bool:
        """Whether a pod can be kept off a node only by the pods on that node."""
        state = self._preemptor.context.state
        if not self._modelled or state.index(DeviceIndex).shared_pools():
            return False
        return not any(
            pod.topology
            or pod.volumes
            or any(entry.claim for entry in pod.claims)
            or state.index(TopologyIndex).rules_selecting(pod.meta)
            for pod in self._pods
        )

    def _may_lose_affinity_target(self, pod: Pod) -> bool:
        """Whether a pod that may be evicted matches this pod's required affinity."""
        state, selector = (
            self._preemptor.context.state,
            affinity_rules(pod.topology or PodTopologyRules()).required_pods,
        )
        index = state.index(TopologyIndex)
        return selector is not None and any(
            self._preemptor.candidates.may_evict(each) and selector.matches(each.pod.meta, index.namespace_labels)
            for row in index.pod_counts(selector).rows
            for each in state.nodes.at(row).pods.values()
        )

    def _fits(self) -> bool:
        decided = place_all(self._demand, self._preemptor.request_context)
        if (verdict := verdict_on(self._gangs, decided)) is Verdict.POSSIBLE:
            return True
        # A member that cannot be evaluated makes the rest of its gang unschedulable, which proves nothing.
        self._conclusive &= verdict is Verdict.BLOCKED and all(
            each.outcome is not Outcome.ERROR for each in decided.decisions
        )
        return False
