"""Greedy preemption for several pods: makes room for one member after another, in the cheapest topology domain.

A gang is a tree of groups (see `Group`), and each group with a required level gets its domain within its parent's. The
result need not be the cheapest set of victims. `whole_demand.py` checks it against the real gang scheduler, and tries
to improve on it.

A candidate is a pod that may be evicted, and a victim is one that is chosen. Cost is the disruption cost, which is
kube-scheduler's ranking of sets of victims. A fork is a set of tentative changes to the in-memory cluster state, which
can be undone.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from moorage_server.model.base import object_key
from moorage_server.model.pods import Pod
from moorage_server.model.policies import PodGroup
from moorage_server.model.reasons import Unschedulable
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.preemption.disruption_cost import Candidate, DisruptionCost, disruption_cost_of, with_units
from moorage_server.preemption.gang_needs import domain_masks, fewest_new_pods, group_with_level
from moorage_server.preemption.pod_victims import PodVictimFinder
from moorage_server.preemption.victim_bounds import Shortfalls
from moorage_server.preemption.victim_search import Preemptor
from moorage_server.scheduler.cycle import CycleState, place
from moorage_server.state.columns import Mask

_EXTRA_NODES_PER_MEMBER = 4
"""How many more nodes are searched for cheaper victims, once one node works for a member."""
_MAX_TRIALS = 600
"""Once one domain is known to work for a gang, others are tried until this many trial placements have been made."""
_MAX_TRIALS_PER_SUBGROUP = 24


class _Room(NamedTuple):
    """The result of making room for a group."""

    victims: list[Candidate]
    """All victims so far."""
    placed: int
    """How many of the group's pods were placed."""


class GangVictimFinder:
    def __init__(self, preemptor: Preemptor, considered: Mask) -> None:
        self._preemptor, self._state, self._considered = preemptor, preemptor.context.state, considered
        self._finder = PodVictimFinder(preemptor)
        self._domains: dict[Group, list[Mask]] = {}
        self._changed_nodes: list[str] = []

    def greedy(self, gangs: Sequence[Group]) -> list[Candidate] | None:
        """Victims that make room for all these gangs, or None if it finds none. Leaves the state as it was."""
        victims: list[Candidate] = []
        with self._state.fork():
            for gang in gangs:
                wanted = 0 if fewest_new_pods(gang) else len(gang.all_pods)
                if (room := self._in_best_domain(gang, self.domains(gang), wanted, victims, _MAX_TRIALS)) is None:
                    return None
                victims = room.victims
        return victims

    def domains(self, gang: Group) -> list[Mask]:
        """The domains that counting does not rule out. The answer is cached at the first call."""
        if gang not in self._domains:
            domains = domain_masks(group_with_level(gang), self._considered, self._state.nodes)
            shapes, needed = list(self._shapes(gang)), fewest_new_pods(gang)
            self._domains[gang] = [
                domain
                for domain in ([] if gang.impossible_because else domains)
                if sum(self._max_members(domain, *each) for each in shapes) >= needed
            ]
        return self._domains[gang]

    def _shapes(self, gang: Group) -> Iterator[tuple[Shortfalls, Mask, int]]:
        """For each set of alike members: what one lacks on each node, where evicting may help, and their number."""
        alike: dict[Hashable, list[CycleState]] = {}
        for pod in gang.all_pods:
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
            staying = [each for each in node.pods.values() if not self._preemptor.candidates.may_evict(each)]
            if (total := total + shortfalls.max_pods_beside(node, staying)) >= members:
                return members
        return total

    def _in_best_domain(
        self, group: Group, domains: list[Mask], wanted: int, earlier_victims: list[Candidate], max_trials: int
    ) -> _Room | None:
        """Like `_make_room`, in the domain where that places the most pods, and then costs the least."""
        if len(domains) == 1 or (domains and not group.all_pods):
            return self._make_room(group, domains[0], wanted, earlier_victims)
        preemptor, best, best_rank = self._preemptor, None, None
        start, ideal = preemptor.trials, (0, disruption_cost_of(earlier_victims))
        for domain in self._most_promising_first(group.all_pods, domains, earlier_victims) if domains else ():
            preemptor.trials += len(group.all_pods)
            changes = len(self._changed_nodes)
            with self._state.fork() as fork:
                room = self._make_room(group, domain, wanted, earlier_victims)
                is_last = preemptor.trials - start > max_trials
                if room is not None:
                    rank = (max(wanted - room.placed, 0), disruption_cost_of(room.victims))
                    if best_rank is None or rank < best_rank:
                        best, best_rank = domain, rank
                        if rank == ideal or is_last:
                            fork.keep()
                            return room
            self._forget(self._changed_nodes[changes:])
            if is_last and best is not None:
                break
        return None if best is None else self._make_room(group, best, wanted, earlier_victims)

    def _most_promising_first(
        self, pods: Sequence[Pod], domains: list[Mask], earlier_victims: Sequence[Candidate]
    ) -> list[Mask]:
        """Sort domains by the cost bounds of their best nodes for the first member, as if each member took one node."""
        try:
            cycle = CycleState(pods[0], self._preemptor.context)
        except Unschedulable:
            return domains
        ranked = self._finder.ranked(cycle, np.any(domains, axis=0), earlier_victims, alone=False)
        rows = np.array([node.row for _, node in ranked], np.intp)

        def sort_key(domain: Mask) -> tuple[int, ...]:
            bounds = [ranked[index].bound for index in domain[rows].nonzero()[0][: len(pods)].tolist()]
            worst = max(bounds, default=DisruptionCost())
            # Domains with a usable node for the most members come first, and then the cheapest.
            return (
                -len(bounds),
                worst.budget_violations,
                worst.highest_priority,
                sum(bound.priority_sum for bound in bounds),
            )

        return sorted(domains, key=sort_key)

    def _make_room(self, group: Group, domain: Mask, wanted: int, earlier_victims: list[Candidate]) -> _Room | None:
        """Evict and place until the group is met and, if possible, has `wanted` new pods.

        It leaves the victims out of the state and the members in it. If the group cannot be met, it changes nothing.
        """
        needed, changes = max(group.min_pods - group.already_counted, 0), len(self._changed_nodes)
        wanted = max(wanted, needed)
        with self._state.fork() as fork:
            room = self._room_for_subgroups(group, domain, wanted - len(group.pods), earlier_victims)
            for index, pod in enumerate(group.pods):
                if room is None or room.placed >= wanted or needed - room.placed > len(group.pods) - index:
                    break
                room = self._room_for_pod(pod, domain, room)
            if room is not None and room.placed >= needed:
                fork.keep()
                return room
        self._forget(self._changed_nodes[changes:])
        return None

    def _room_for_subgroups(self, group: Group, domain: Mask, wanted: int, victims: list[Candidate]) -> _Room | None:
        """Meet enough subgroups, those that need the fewest pods first, and as many more as give `wanted` pods."""
        subgroups = sorted((each for each in group.subgroups if not each.impossible_because), key=fewest_new_pods)
        needs = list(map(fewest_new_pods, subgroups))
        placed, to_meet = 0, group.min_subgroups
        for index, subgroup in enumerate(subgroups):
            if (to_meet <= 0 and placed >= wanted) or to_meet > len(subgroups) - index:
                break
            from_later_ones = sum(needs[index + 1 : index + max(to_meet, 0)])
            its_share = min(wanted - placed - from_later_ones, len(subgroup.all_pods))
            if needs[index] or its_share > 0:
                domains = domain_masks(subgroup, domain, self._state.nodes)
                if room := self._in_best_domain(subgroup, domains, its_share, victims, _MAX_TRIALS_PER_SUBGROUP):
                    victims, placed = room.victims, placed + room.placed
                elif needs[index]:
                    continue
            to_meet -= 1
        return _Room(victims, placed) if to_meet <= 0 else None

    def _room_for_pod(self, pod: Pod, domain: Mask, room: _Room) -> _Room:
        """Place one more pod, with victims if it needs them. Returns `room` if that fails."""
        preemptor, victims = self._preemptor, room.victims
        preemptor.context.budget.next_search()
        decision = place(pod, preemptor.context, domain)
        # No hold means that the pod was refused. Eviction is tried only if some node is reported as a near miss.
        if decision.hold is None and decision.near_misses:
            if (found := self._finder.find(pod, domain, _EXTRA_NODES_PER_MEMBER, victims)) is None:
                return room
            victims = victims + found.victims
            preemptor.evict(found.victims)
            self._record_change([each.pod_info.node for each in with_units(found.victims)])
            decision = place(pod, preemptor.context, domain)
        if decision.hold is None:
            return _Room(victims, room.placed)
        self._record_change([decision.node])
        return _Room(victims, room.placed + 1)

    def _record_change(self, nodes: list[str]) -> None:
        """Note the nodes too, since their cached bounds must be dropped again if the change is undone."""
        self._changed_nodes += nodes
        self._forget(nodes)

    def _forget(self, nodes: list[str]) -> None:
        self._finder.forget(filter(None, map(self._state.nodes.find, set(nodes))))


def _shares_claims(pod: Pod, context: Context) -> bool:
    if any(entry.claim for entry in pod.claims):
        return True
    return bool(pod.group) and bool(context.find(PodGroup, object_key(pod.meta.namespace, pod.group)).claims)
