"""Adds the members to the integer program, with the rules of their gangs, required affinity and spread constraints.

The members are placed after all the moves, so their rules can be stated about the final state. Those of the moved pods
depend on the order of the moves, and are left to the scheduler.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from moorage_server.model.pods import Pod
from moorage_server.planning.make_room import pod_rules
from moorage_server.planning.make_room.arrivals import Arrivals
from moorage_server.planning.make_room.goal import Counts, GangPart
from moorage_server.planning.make_room.kinds import Kind
from moorage_server.planning.make_room.movers import Movers
from moorage_server.plugins.pod_topology.affinity_terms import PodSelector
from moorage_server.plugins.pod_topology.domains import Domains, domains_of, included_domains
from moorage_server.plugins.pod_topology.spread_constraints import SpreadRule
from moorage_server.scheduler.gang.nested.solver import Terms
from moorage_server.state.cluster_state import ClusterState

AddMember = Callable[[Kind, int, int], int | None]
"""Gives the variable for at most so many members of a kind on a row, or None if none can go there."""


class MemberRules:
    def __init__(self, counts: Counts, arrivals: Arrivals, movers: Movers, state: ClusterState) -> None:
        self._counts, self._arrivals, self._solver = counts, arrivals, arrivals.solver
        self._movers, self._state = movers, state

    def add(self, targets: Sequence[int], add_member: AddMember) -> None:
        for part in self._counts.parts:
            met, _ = self._add_part(part, targets, add_member)
            self._solver.constrain(met, lower=1)

    def add_affinity_and_spread(self) -> None:
        """Call it once every pod that may arrive has its variables."""
        for kind in self._counts.members:
            if kind.pod is not None:
                for key in pod_rules.affinities(kind.pod).required_keys:
                    self._add_affinity(kind, kind.pod, domains_of(key, self._state.nodes, self._state.masks))
                for rule in pod_rules.required_spreads(kind.pod):
                    self._add_spread(kind, rule)

    def _add_part(self, part: GangPart, targets: Sequence[int], add_member: AddMember) -> tuple[Terms, dict[int, int]]:
        """How many of the part's copies are met, and the row of each variable of its members and those below it."""
        solver, level = self._solver, part.level
        rows = [row for row in targets if part.nodes[row]]
        places: dict[int, int] = {}
        met = {solver.variable(part.copies): 1.0}
        # The slices that a part stands for may each be in another domain, so they are counted in each.
        domains = defaultdict[int, list[int]](list)
        for row in rows:
            domains[level.ids.item(row) if level and part.copies > 1 else 0].append(row)
        slices = {domain: solver.variable(part.copies) for domain in domains}
        if domains:
            solver.constrain(dict.fromkeys(slices.values(), -1) | met, lower=0, upper=0)
        for kind, count in part.counts.items():
            for domain, its_rows in domains.items():
                variables = {add_member(kind, row, count * part.copies): row for row in its_rows}
                found = {variable: row for variable, row in variables.items() if variable is not None}
                solver.constrain(dict.fromkeys(found, 1) | {slices[domain]: -count}, upper=0)
                places |= found
        parts_met: Terms = {}
        for below in part.parts:
            below_met, below_places = self._add_part(below, rows, add_member)
            solver.constrain(below_met | dict.fromkeys(met, -below.copies), upper=0)
            parts_met |= below_met
            places |= below_places
        solver.constrain(parts_met | dict.fromkeys(met, -part.min_parts), lower=0)
        solver.constrain(dict.fromkeys(places, 1) | dict.fromkeys(met, -part.min_pods), lower=0)
        if level and part.copies == 1:
            by_domain = defaultdict[int, Terms](dict)
            for variable, row in places.items():
                by_domain[level.ids.item(row)][variable] = 1
            self._arrivals.keep_in_one(by_domain)
        return met, places

    def _add_affinity(self, kind: Kind, pod: Pod, domains: Domains) -> None:
        """A domain gets members only if it ends up with another pod that they select."""
        selector, state = pod_rules.affinities(pod).required_pods, self._state
        members = self._arrivals.by_domain([kind], domains.ids.item)
        self._solver.constrain(members.pop(0, {}), upper=0)
        others = [each for each in self._selected_kinds(selector) if each is not kind]
        now, changes = self._selected_by_domain(selector, others, domains)
        # A pod that selects itself may go anywhere while no node with the label has a selected pod.
        if pod_rules.selects(selector, pod, state) and (not now or (state.nodes.alive & ~domains.labelled).any()):
            if not now and not others:
                self._arrivals.keep_in_one(members)
            return
        for domain, terms in members.items():
            self._solver.constrain(changes[domain] | {self._arrivals.reaches(terms, 1): -1}, lower=-now[domain])

    def _add_spread(self, kind: Kind, rule: SpreadRule) -> None:
        """A domain that gets members ends within maxSkew of the lowest. Other members may come later, and exceed it."""
        constraint, state, solver = rule.constraint, self._state, self._solver
        domains = included_domains(constraint.topology_key, rule.inclusion, state.nodes, state.masks)
        members = self._arrivals.by_domain([kind], domains.ids.item)
        solver.constrain(members.pop(0, {}), upper=0)
        selected = self._selected_kinds(rule.pod_selector)
        now, changes = self._selected_by_domain(rule.pod_selector, selected, domains)
        most = sum(now.values()) + sum(map(solver.largest, changes.values()))
        present = domains.present.nonzero()[0].tolist() if domains.count >= constraint.min_domains else []
        lowest = solver.variable(min([most if present else 0, *(now[each] for each in present if each not in changes)]))
        for domain in (each for each in present if each in changes):
            solver.constrain(changes[domain] | {lowest: -1}, lower=-now[domain])
        earlier = [each for each in selected if each is kind or each not in self._counts.members]
        _, changes = self._selected_by_domain(rule.pod_selector, earlier, domains)
        for domain, terms in members.items():
            used = {self._arrivals.reaches(terms, 1): most, lowest: -1}
            solver.constrain(changes[domain] | used, upper=constraint.max_skew + most - now[domain])

    def _selected_kinds(self, selector: PodSelector | None) -> list[Kind]:
        return [
            each for each in self._arrivals.kinds() if each.pod and pod_rules.selects(selector, each.pod, self._state)
        ]

    def _selected_by_domain(
        self, selector: PodSelector | None, arriving: Sequence[Kind], domains: Domains
    ) -> tuple[defaultdict[int, int], defaultdict[int, Terms]]:
        """How many selected pods each domain has now, and how the moves and these kinds change that."""
        now, changes = defaultdict[int, int](int), defaultdict[int, Terms](dict)
        for pod_info in pod_rules.selected_pods(selector, self._state):
            if domains.counted[row := self._state.nodes.by_name[pod_info.node].row]:
                now[domain := domains.ids.item(row)] += 1
                for variable in self._arrivals.moved([self._movers.of(pod_info)]):
                    changes[domain][variable] = changes[domain].get(variable, 0) - 1
        counted = self._arrivals.by_domain(arriving, lambda row: domains.ids.item(row) * domains.counted.item(row))
        for domain, terms in counted.items():
            if domain:
                changes[domain] |= terms
        return now, changes
