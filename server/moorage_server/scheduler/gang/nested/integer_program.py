"""Plans all the parts of a gang at once, as an integer program that HiGHS solves.

A variable says how many members of a part, a set that counting cannot tell apart, go to one node. Others say whether a
group is met, and whether it uses a domain. The aims are taken one at a time, in the order of `Cost`, and each result is
fixed before the next. Effort is limited by a count of branches, so the result does not depend on the clock.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from moorage_server.plugins.gangs.groups import Level
from moorage_server.scheduler.gang.analysis import combine_classes
from moorage_server.scheduler.gang.bounds import Sums
from moorage_server.scheduler.gang.members import MemberShape
from moorage_server.scheduler.gang.nested.fewest import Numbers
from moorage_server.scheduler.gang.nested.parts import Branch, Part
from moorage_server.scheduler.gang.nested.room import CountedRoom, Share, Steps
from moorage_server.scheduler.gang.nested.solver import IntegerSolver, Terms
from moorage_server.scheduler.gang.relations import RelationKind
from moorage_server.scheduler.gang.resources import Rows
from moorage_server.scheduler.gang.tree import domain_ids

_MAX_BRANCHES = 200
"""How many branches HiGHS may spend on each aim, once a placement is known."""


@dataclass(slots=True)
class ProgramResult:
    steps: Steps | None
    """None if no placement was found."""
    proven: bool
    """No counted placement is better. Without steps, that means that there is none."""
    fits_nodes: bool = True
    """False if the members that it gave a pool of nodes could not be shared out among those. It then proves nothing."""


class GangProgram:
    """Call one of `most_members` and `least_cost`. They and the constructor raise OutOfTime."""

    def __init__(self, room: CountedRoom, root: Branch, pool_nodes: bool = False) -> None:
        """With `pool_nodes`, similar nodes count as one large node, which is far quicker but cannot count domains."""
        self._room, self._tree, self._root = room, room.tree, root
        self._pool_of = self._pools() if pool_nodes else np.arange(len(room.rows))
        """For each position, the first of its pool. Only those have variables."""
        self._solver = solver = IntegerSolver(room.analysis.context.budget)
        self._variables: dict[Part, dict[int, int]] = {}
        """For each part, the variable of each position that has room for it."""
        for part in root.all_parts:
            free = np.minimum(self._pooled(room.of(part)), len(part.members)).astype(int)
            self._variables[part] = {each: solver.variable(free.item(each)) for each in free.nonzero()[0].tolist()}
        self._uses: dict[tuple[Branch, Level], dict[int, int]] = {}
        self._limit_nodes()
        self._add_relations()
        solver.constrain({self._add_branch(root): 1}, lower=1)
        solver.constrain(self._count(root.all_parts), lower=1)

    def most_members(self, has_placement: bool) -> ProgramResult:
        """Without a placement from elsewhere, it searches for as long as it takes to find one."""
        aim = self._count(self._variables, -1)
        return self._result(self._solver.minimise(aim, _MAX_BRANCHES, until_found=not has_placement))

    def least_cost(self) -> ProgramResult:
        """The root must have a branch for each group whose domains are counted."""
        aims = [self._count(self._variables, -1), *self._domain_aims()]
        proven = [self._solver.minimise(aim, _MAX_BRANCHES) for aim in aims]
        self._solver.minimise(self._room_used(), max_branches=1)
        return self._result(all(proven))

    def _result(self, proven: bool) -> ProgramResult:
        if (values := self._solver.values) is None:
            return ProgramResult(None, proven)
        bound, largest_first = self._room.bound, self._room.analysis.hardest_first
        wanted = [
            (part, pool, values[variable])
            for part in sorted(self._variables, key=lambda part: largest_first.index(part.shape))
            for pool, variable in self._variables[part].items()
            if values[variable]
        ]
        shares: list[Share] = []
        try:
            for part, pool, count in wanted:
                positions, left = (self._pool_of == pool).nonzero()[0], count
                for position, room in zip(positions.tolist(), bound.room(part.shape)[positions].tolist(), strict=True):
                    if taken := left if len(positions) == 1 else min(room, left):
                        bound.record_placement(part.shape, position, taken)
                        shares.append((part, position, taken))
                        left -= taken
                if left:
                    return ProgramResult(None, proven=False, fits_nodes=False)
        finally:
            for part, position, taken in shares:
                bound.record_placement(part.shape, position, -taken)
        return ProgramResult(self._room.steps(shares), proven)

    def _pools(self) -> Rows:
        """Nodes are pooled if they have the same room for each part, and no rule tells their domains apart."""
        room = self._room
        columns = [room.ids(level) for level in {group.required for group in self._tree.groups}]
        columns += [room.of(part) for part in self._root.all_parts]
        for relation in room.analysis.relations:
            if relation.shapes and relation.kind is not RelationKind.SPREAD:
                columns.append(room.rows if relation.domains is None else relation.domains[room.rows])
        _, first, pools = np.unique(combine_classes(columns), return_index=True, return_inverse=True)
        return first[pools]

    def _pooled(self, amounts: Numbers) -> Sums:
        """The sum for each pool at its first position, and zero elsewhere."""
        return np.bincount(self._pool_of, np.maximum(amounts, 0), len(amounts)).astype(np.float64)

    def _count(self, parts: Iterable[Part], weight: int = 1) -> Terms:
        return {variable: weight for part in parts for variable in self._variables[part].values()}

    def _by_domain(self, parts: Iterable[Part], ids: Numbers) -> dict[int, Terms]:
        """The members of these parts in each domain."""
        domains: dict[int, Terms] = {}
        for part in parts:
            for position, variable in self._variables[part].items():
                domains.setdefault(ids.item(position), {})[variable] = 1
        return domains

    def _limit_nodes(self) -> None:
        """The parts on a node share its room for each shape, and each of its resources."""
        bound, positions = self._room.bound, np.arange(len(self._room.rows))
        by_shape: dict[MemberShape, list[Part]] = {}
        for part in self._variables:
            by_shape.setdefault(part.shape, []).append(part)
        for shape, parts in by_shape.items():
            room = self._pooled(bound.room(shape))
            for position, terms in self._by_domain(parts, positions).items():
                self._solver.constrain(terms, upper=room.item(position))
        for resource, free in zip(self._room.analysis.resources.all, map(self._pooled, bound.free), strict=True):
            needs = {shape: need for shape in by_shape if (need := resource.needs[shape.index])}
            on_node: dict[int, Terms] = {}
            for shape, need in needs.items() if len(needs) > 1 else ():
                for position, terms in self._by_domain(by_shape[shape], positions).items():
                    # Amounts such as bytes are too large for the solver, so they are fractions of what is free.
                    on_node.setdefault(position, {}).update(dict.fromkeys(terms, need / free.item(position)))
            for terms in on_node.values():
                self._solver.constrain(terms, upper=1 + 1e-9)

    def _add_relations(self) -> None:
        rows = self._room.rows
        for relation in self._room.analysis.relations:
            parts = [part for part in self._variables if part.shape in relation.shapes]
            ids = np.arange(1, len(rows) + 1) if relation.domains is None else relation.domains[rows]
            if relation.kind is RelationKind.TOGETHER:
                self._solver.constrain(dict.fromkeys(self._indicators(parts, ids).values(), 1), upper=1)
            elif relation.kind is RelationKind.APART:
                for domain, terms in self._by_domain(parts, ids).items():
                    # Anti-affinity does not apply to the nodes that lack its label.
                    if domain:
                        self._solver.constrain(terms, upper=1)
            elif relation.kind is RelationKind.AWAY:
                repelled = self._indicators([part for part in self._variables if part.shape in relation.repelled], ids)
                for domain, variable in self._indicators(parts, ids).items():
                    if domain and domain in repelled:
                        self._solver.constrain({variable: 1, repelled[domain]: 1}, upper=1)

    def _add_branch(self, branch: Branch) -> int:
        """Add the rules of a group, and return the variable that says whether it is met."""
        solver, group = self._solver, branch.group
        met = solver.variable(0 if group in self._tree.impossible else 1)
        subgroups_met: Terms = {}
        for below in branch.branches:
            subgroups_met[variable := self._add_branch(below)] = 1
            solver.constrain({variable: 1, met: -1}, upper=0)
        for part in branch.parts:
            solver.constrain({**self._count([part]), met: -len(part.members)}, upper=0)
            if part.subgroup_size:
                subgroups_met[self._multiples(self._count([part]), part.subgroup_size, part)] = 1
            for level, size in part.slices:
                for terms in self._by_domain([part], self._room.ids(level)).values():
                    self._multiples(terms, size, part)
        lacking = group.min_pods - self._tree.already_counted[group]
        solver.constrain({**self._count(branch.all_parts), met: -lacking}, lower=0)
        solver.constrain({**subgroups_met, met: -group.min_subgroups}, lower=0)
        if group.required:
            solver.constrain(dict.fromkeys(self._domains_used(branch, group.required).values(), 1), upper=1)
        return met

    def _multiples(self, terms: Terms, size: int, part: Part) -> int:
        """Make a sum a multiple of the size, and return the variable that says which."""
        times = self._solver.variable(min(self._solver.largest(terms), len(part.members)) // size)
        self._solver.constrain({**terms, times: -size}, lower=0, upper=0)
        return times

    def _indicators(self, parts: Sequence[Part], ids: Numbers) -> dict[int, int]:
        """For each domain, a variable that is 1 if any member of these parts is in it."""
        solver, indicators = self._solver, {}
        for part in parts:
            for domain, terms in self._by_domain([part], ids).items():
                if domain not in indicators:
                    indicators[domain] = solver.variable(1)
                most = min(solver.largest(terms), len(part.members))
                solver.constrain({**terms, indicators[domain]: -most}, upper=0)
        return indicators

    def _domains_used(self, branch: Branch, level: Level) -> dict[int, int]:
        if (branch, level) not in self._uses:
            self._uses[branch, level] = self._indicators(branch.all_parts, self._room.ids(level))
        return self._uses[branch, level]

    def _new_domains(self, branch: Branch, level: Level) -> Terms:
        """The domains that the branch uses besides those of its placed members."""
        placed = domain_ids(level, self._tree.placed_rows[branch.group])
        return {variable: 1 for domain, variable in self._domains_used(branch, level).items() if domain not in placed}

    def _domain_aims(self) -> list[Terms]:
        branches = {branch.group: branch for branch in self._root.walk()}
        return [
            {variable: 1 for group, level in aim for variable in self._new_domains(branches[group], level)}
            for aim in self._tree.aims
        ]

    def _room_used(self) -> Terms:
        """The room in the domains that are used, which is lowest for the tightest."""
        terms: Terms = {}
        for (branch, level), indicators in self._uses.items():
            ids = self._room.ids(level)
            totals = sum(np.bincount(ids, self._room.of(part)) / len(part.members) for part in branch.all_parts)
            terms |= {variable: np.take(totals, domain) for domain, variable in indicators.items()}
        return terms
