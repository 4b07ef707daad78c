"""Greedy preemption for several pods: makes room for one member after another, in the cheapest topology domain.

A domain is the nodes that share a value of the gang's topology label. The result need not be the cheapest set of
victims. `preempt.py` checks it against the real gang scheduler, and tries to improve on it.

A gang is a set of pods, its members, that must be placed together. A candidate is a pod that may be evicted, and a
victim is one that is chosen. Cost is the disruption cost, which is kube-scheduler's ranking of sets of victims. A fork
is a set of tentative changes to the in-memory cluster state, which can be undone.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from moorage_server.model.pods import Pod
from moorage_server.model.reasons import Unschedulable
from moorage_server.plugins.base import Context
from moorage_server.preemption.disruption_cost import Candidate, DisruptionCost, disruption_cost_of
from moorage_server.preemption.pod_victims import PodVictimFinder
from moorage_server.preemption.victim_bounds import Shortfalls
from moorage_server.preemption.victim_search import Preemptor
from moorage_server.scheduler.cycle import CycleState, place
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.eviction import is_placed
from moorage_server.scheduler.gang.spec import GangSpec, group_of, groups_among, spec_for_demand, spec_for_group
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeTable

_EXTRA_NODES_PER_MEMBER = 4
"""How many more nodes are searched for cheaper victims, once one node works for a member."""
_MAX_TRIALS = 600
"""Once one domain is known to work, others are tried until this many trial placements have been made."""


def gangs_of(demand: Demand, context: Context) -> list[GangSpec]:
    """The gangs of a demand (the pods of one request). A pod that is in no gang counts as a gang of one."""
    if demand.gang:
        return [spec_for_demand(demand.gang, demand.pods, context)]
    gangs = [spec_for_group(*each, context) for each in groups_among(demand.pods, context)]
    alone = (pod for pod in demand.pods if group_of(pod, context) is None)
    waiting = (pod for pod in alone if not is_placed(context.state, pod.meta.key, pod.meta.uid))
    return gangs + [GangSpec("", [pod], 1, 0, "") for pod in waiting]


def _domains_of(gang: GangSpec, considered: Mask, node_table: NodeTable) -> Iterator[Mask]:
    """The nodes of each domain that the gang may go to, in order of the label's value."""
    with_key = next((each for each in (gang, *gang.subgroups) if each.topology_key and each.pods == gang.pods), None)
    if with_key is None:
        yield considered
        return
    label = node_table.label(with_key.topology_key)
    values = (label.values[number] for number in np.unique(label.ids[considered]).tolist())
    for value in sorted(value for value in values if value is not None and with_key.domain in (None, value)):
        yield considered & (label.ids == label.id_of[value])


class GangVictimFinder:
    def __init__(self, preemptor: Preemptor, considered: Mask) -> None:
        self._preemptor, self._state, self._considered = preemptor, preemptor.context.state, considered
        self._finder = PodVictimFinder(preemptor)
        self._domains: dict[GangSpec, list[Mask]] = {}

    def greedy(self, gangs: Sequence[GangSpec]) -> list[Candidate] | None:
        """Victims that make room for all these gangs, or None if it finds none. Leaves the state as it was."""
        victims: list[Candidate] = []
        with self._state.fork():
            for gang in gangs:
                domains = self.domains(gang)
                best = domains[0] if len(domains) == 1 else self._best_domain(gang, domains, victims)
                if best is None or (found := self._make_room(gang, best, victims)) is None:
                    return None
                victims = found
        return victims

    def domains(self, gang: GangSpec) -> list[Mask]:
        """The domains that counting does not rule out. The answer is cached at the first call."""
        if gang not in self._domains:
            domains = [] if gang.impossible_because else list(_domains_of(gang, self._considered, self._state.nodes))
            shapes = list(self._shapes(gang))
            self._domains[gang] = [
                domain
                for domain in domains
                if sum(self._max_members(domain, *each) for each in shapes) >= gang.still_needed
            ]
        return self._domains[gang]

    def _shapes(self, gang: GangSpec) -> Iterator[tuple[Shortfalls, Mask, int]]:
        """For each set of alike members: what one lacks on each node, where evicting may help, and their number."""
        alike: dict[Hashable, list[CycleState]] = {}
        for pod in gang.pods:
            with suppress(Unschedulable):
                cycle = CycleState(pod, self._preemptor.context)
                # Members that share a claim need its devices only once, so each is counted by itself.
                identity = pod.meta.key if pod.volumes or _shares_claims(pod, self._preemptor.context) else ""
                alike.setdefault((Shortfalls(cycle).shape, cycle.pod.node_constraints, pod.node, identity), []).append(
                    cycle
                )
        for first, *others in alike.values():
            reachable = np.zeros(self._state.nodes.size, np.bool_)
            reachable[[node.row for _, node in self._finder.ranked(first, self._considered, alone=False)]] = True
            yield Shortfalls(first), reachable, 1 + len(others)

    def _max_members(self, domain: Mask, shortfalls: Shortfalls, reachable: Mask, members: int) -> int:
        """At most how many of these members fit in the domain if every pod that may be evicted is."""
        total = 0
        for node in map(self._state.nodes.at, (domain & reachable).nonzero()[0].tolist()):
            staying = [each for each in node.pods.values() if not self._preemptor.may_evict(each.pod)]
            if (total := total + shortfalls.max_pods_beside(node, staying)) >= members:
                return members
        return total

    def _best_domain(self, gang: GangSpec, domains: list[Mask], earlier_victims: list[Candidate]) -> Mask | None:
        preemptor, best, best_cost = self._preemptor, None, None
        node_table, start = self._state.nodes, preemptor.trials
        for domain in self._most_promising_first(gang, domains):
            if best is not None and preemptor.trials - start > _MAX_TRIALS:
                break
            preemptor.trials += len(gang.pods)
            with self._state.fork():
                victims = self._make_room(gang, domain, earlier_victims)
            self._finder.forget(map(node_table.at, domain.nonzero()[0].tolist()))
            if victims is not None and (best_cost is None or disruption_cost_of(victims) < best_cost):
                best, best_cost = domain, disruption_cost_of(victims)
        return best

    def _most_promising_first(self, gang: GangSpec, domains: list[Mask]) -> list[Mask]:
        """Sort domains by the cost bounds of their best nodes for the first member, as if each member took one node."""
        try:
            cycle = CycleState(gang.pods[0], self._preemptor.context)
        except Unschedulable:
            return domains
        ranked = self._finder.ranked(cycle, np.any(domains, axis=0), alone=False) if domains else []
        rows = np.array([node.row for _, node in ranked], np.intp)

        def sort_key(domain: Mask) -> tuple[int, ...]:
            bounds = [ranked[index].bound for index in domain[rows].nonzero()[0][: len(gang.pods)].tolist()]
            worst = max(bounds, default=DisruptionCost())
            # Domains with a usable node for the most members come first, and then the cheapest.
            return (
                -len(bounds),
                worst.budget_violations,
                worst.highest_priority,
                sum(bound.priority_sum for bound in bounds),
            )

        return sorted(domains, key=sort_key)

    def _make_room(self, gang: GangSpec, domain: Mask, earlier_victims: list[Candidate]) -> list[Candidate] | None:
        """Evict and place until enough members fit. Returns all victims so far, or None if too few fit.

        It leaves the victims out of the state and the members in it.
        """
        preemptor, node_table = self._preemptor, self._state.nodes
        victims, still_needed = list(earlier_victims), gang.still_needed if gang.needed else len(gang.pods)
        for index, pod in enumerate(gang.pods):
            if still_needed <= 0 or still_needed > len(gang.pods) - index:
                break
            preemptor.context.budget.next_search()
            decision = place(pod, preemptor.context, domain)
            # No hold means that the pod was refused. Eviction is tried only if some node is reported as a near miss.
            if decision.hold is None and decision.near_misses:
                if (node_victims := self._finder.find(pod, domain, _EXTRA_NODES_PER_MEMBER, victims)) is None:
                    continue
                victims += node_victims.victims
                preemptor.evict(node_victims.victims)
                self._finder.forget(
                    filter(None, (node_table.find(candidate.pod_info.node) for candidate in node_victims.victims))
                )
                decision = place(pod, preemptor.context, domain)
            if decision.hold is not None:
                self._finder.forget([node_table.by_name[decision.node]])
                still_needed -= 1
        return victims if still_needed <= 0 else None


def _shares_claims(pod: Pod, context: Context) -> bool:
    group = group_of(pod, context)
    return any(entry.claim for entry in pod.claims) or (bool(pod.group) and (group is None or bool(group.claims)))
