"""Victims for several pods: make room for one member after another, in the domain where that does least harm."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from moorage_server.model.pods import Pod
from moorage_server.model.reasons import Unschedulable
from moorage_server.plugins.base import Context
from moorage_server.preemption.disruption_cost import Candidate, disruption_cost_of
from moorage_server.preemption.pod_victims import RoomFinder
from moorage_server.preemption.victim_bounds import Shortfalls
from moorage_server.preemption.victim_search import Preemptor
from moorage_server.scheduler.cycle import CycleState, place
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.eviction import is_placed
from moorage_server.scheduler.gang.spec import GangSpec, group_of, groups_among, of_demand, of_group
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeTable

_NODES_A_MEMBER = 4
_MOST_TRIALS = 600
"""Once one domain is known to do, others are tried until this many trials are spent."""


def units_of(demand: Demand, context: Context) -> list[GangSpec]:
    """The gangs of a demand, and each pod that is in none as a gang of one."""
    if demand.gang:
        return [of_demand(demand.gang, demand.pods, context)]
    units = [of_group(*each, context) for each in groups_among(demand.pods, context)]
    alone = (pod for pod in demand.pods if group_of(pod, context) is None)
    waiting = (pod for pod in alone if not is_placed(context.state, pod.meta.key, pod.meta.uid))
    return units + [GangSpec("", [pod], 1, 0, "") for pod in waiting]


def _domains_of(unit: GangSpec, considered: Mask, table: NodeTable) -> Iterator[Mask]:
    """Where the unit may go, by the label's value."""
    keyed = next((each for each in (unit, *unit.parts) if each.topology_key and each.pods == unit.pods), None)
    if keyed is None:
        yield considered
        return
    label = table.label(keyed.topology_key)
    values = (label.values[number] for number in np.unique(label.ids[considered]).tolist())
    for value in sorted(value for value in values if value is not None and keyed.domain in (None, value)):
        yield considered & (label.ids == label.id_of[value])


class GangHunt:
    def __init__(self, hunt: Preemptor, considered: Mask) -> None:
        self._hunt, self._state, self._considered = hunt, hunt.context.state, considered
        self._finder = RoomFinder(hunt)
        self._domains: dict[GangSpec, list[Mask]] = {}

    def greedy(self, units: Sequence[GangSpec]) -> list[Candidate] | None:
        victims: list[Candidate] = []
        with self._state.fork():
            for unit in units:
                domains = self.domains(unit)
                best = domains[0] if len(domains) == 1 else self._best_domain(unit, domains, victims)
                if best is None or (found := self._fill(unit, best, victims)) is None:
                    return None
                victims = found
        return victims

    def domains(self, unit: GangSpec) -> list[Mask]:
        """Those that counting does not rule out, as of the first time that it is asked."""
        if unit not in self._domains:
            domains = [] if unit.obstacle else list(_domains_of(unit, self._considered, self._state.nodes))
            shapes = list(self._shapes(unit))
            self._domains[unit] = [
                domain for domain in domains if sum(self._most(domain, *each) for each in shapes) >= unit.lacking
            ]
        return self._domains[unit]

    def _shapes(self, unit: GangSpec) -> Iterator[tuple[Shortfalls, Mask, int]]:
        """For each shape of member: what it lacks, the nodes that evictions may open to it, and how many there are."""
        alike: dict[Hashable, list[CycleState]] = {}
        for pod in unit.pods:
            with suppress(Unschedulable):
                fitting = CycleState(pod, self._hunt.context)
                # Members that share a claim need its devices only once, so each is counted by itself.
                tie = pod.meta.key if pod.volumes or _shares_claims(pod, self._hunt.context) else ""
                alike.setdefault((Shortfalls(fitting).shape, fitting.pod.choice, pod.node, tie), []).append(fitting)
        for first, *others in alike.values():
            hopeful = np.zeros(self._state.nodes.size, np.bool_)
            hopeful[[node.row for _, _, node in self._finder.ranked(first, self._considered, alone=False)]] = True
            yield Shortfalls(first), hopeful, 1 + len(others)

    def _most(self, domain: Mask, shortfalls: Shortfalls, hopeful: Mask, members: int) -> int:
        total = 0
        for node in map(self._state.nodes.at, (domain & hopeful).nonzero()[0].tolist()):
            staying = [each for each in node.pods.values() if not self._hunt.may_evict(each.pod)]
            if (total := total + shortfalls.most_beside(node, staying)) >= members:
                return members
        return total

    def _best_domain(self, unit: GangSpec, domains: list[Mask], before: list[Candidate]) -> Mask | None:
        hunt, best, least = self._hunt, None, None
        table, start = self._state.nodes, hunt.trials
        for domain in self._most_promising_first(unit, domains):
            if best is not None and hunt.trials - start > _MOST_TRIALS:
                break
            hunt.trials += len(unit.pods)
            with self._state.fork():
                victims = self._fill(unit, domain, before)
            self._finder.forget(map(table.at, domain.nonzero()[0].tolist()))
            if victims is not None and (least is None or disruption_cost_of(victims) < least):
                best, least = domain, disruption_cost_of(victims)
        return best

    def _most_promising_first(self, unit: GangSpec, domains: list[Mask]) -> list[Mask]:
        """By the bounds of the best nodes for the first member, as if each took one."""
        try:
            fitting = CycleState(unit.pods[0], self._hunt.context)
        except Unschedulable:
            return domains
        ranked = self._finder.ranked(fitting, np.any(domains, axis=0), alone=False) if domains else []
        rows = np.array([node.row for _, _, node in ranked], np.intp)

        def promise(domain: Mask) -> tuple[int, ...]:
            bounds = [ranked[index][0] for index in domain[rows].nonzero()[0][: len(unit.pods)].tolist()]
            worst = max(bounds, default=(0, 0))
            return -len(bounds), *worst[:2], sum(bound.total for bound in bounds)

        return sorted(domains, key=promise)

    def _fill(self, unit: GangSpec, domain: Mask, before: list[Candidate]) -> list[Candidate] | None:
        """All the victims so far. Leaves them out of the state, and the members in it."""
        hunt, table = self._hunt, self._state.nodes
        victims, lacking = list(before), unit.lacking if unit.needed else len(unit.pods)
        for index, pod in enumerate(unit.pods):
            if lacking <= 0 or lacking > len(unit.pods) - index:
                break
            hunt.context.budget.next_search()
            decision = place(pod, hunt.context, domain)
            if decision.hold is None and decision.near_misses:
                if (room := self._finder.find(pod, domain, _NODES_A_MEMBER, victims)) is None:
                    continue
                victims += room.victims
                hunt.evict(room.victims)
                self._finder.forget(filter(None, (table.find(prey.resident.node) for prey in room.victims)))
                decision = place(pod, hunt.context, domain)
            if decision.hold is not None:
                self._finder.forget([table.by_name[decision.node]])
                lacking -= 1
        return victims if lacking <= 0 else None


def _shares_claims(pod: Pod, context: Context) -> bool:
    group = group_of(pod, context)
    return any(entry.claim for entry in pod.claims) or (bool(pod.group) and (group is None or bool(group.claims)))
