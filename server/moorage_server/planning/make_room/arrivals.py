"""The integer program's variables for the pods that leave and arrive, and the sums of them that rules are about."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from moorage_server.planning.make_room import pod_rules
from moorage_server.planning.make_room.kinds import Kind
from moorage_server.planning.make_room.movers import Mover
from moorage_server.scheduler.gang.nested.solver import IntegerSolver, Terms
from moorage_server.state.cluster_state import ClusterState

D = TypeVar("D", bound=Hashable)


class Arrivals:
    def __init__(self, solver: IntegerSolver, goes: Mapping[Mover, Terms]) -> None:
        """`goes` has, for each pod that may move, a sum that is 1 if it does."""
        self.solver, self._goes = solver, goes
        self._variables: dict[Kind, dict[int, Terms]] = {}

    def add(self, kind: Kind, row: int, most: int) -> int:
        variable = self.solver.variable(most)
        self._variables.setdefault(kind, {}).setdefault(row, {})[variable] = 1
        return variable

    def kinds(self) -> list[Kind]:
        return list(self._variables)

    def moved(self, movers: Iterable[Mover | None], weight: float = 1) -> Terms:
        """How many of these pods move."""
        terms = defaultdict[int, float](float)
        for mover in filter(None, movers):
            for variable in self._goes.get(mover, ()):
                terms[variable] += weight
        return dict(terms)

    def by_row(self, kind: Kind) -> Mapping[int, Terms]:
        """How many pods of a kind arrive on each node."""
        return self._variables.get(kind, {})

    def by_domain(self, kinds: Iterable[Kind], domain_of: Callable[[int], D]) -> dict[D, Terms]:
        domains: dict[D, Terms] = {}
        for kind in kinds:
            for row, terms in self.by_row(kind).items():
                domains.setdefault(domain_of(row), {}).update(terms)
        return domains

    def by_label(self, kinds: Iterable[Kind], key: str, state: ClusterState) -> dict[str | None, Terms]:
        return self.by_domain(kinds, lambda row: pod_rules.domain_of(state.nodes.at(row), key))

    def reaches(self, terms: Terms, count: int) -> int:
        """A variable that must be 1 if the sum is at least `count`."""
        variable = self.solver.variable(1)
        self.solver.constrain(terms | {variable: -max(self.solver.largest(terms), 1)}, upper=count - 1)
        return variable

    def keep_in_one(self, domains: Mapping[D, Terms]) -> None:
        if len(domains) > 1:
            self.solver.constrain({self.reaches(terms, 1): 1 for terms in domains.values()}, upper=1)
