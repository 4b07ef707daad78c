"""The integer program that chooses which pods move, where they go, and where the members go.

Its variables say whether a mover goes, and how many pods of a kind arrive on a node. Moves happen in rounds. What a pod
frees can be used from the next round on, and the members come last. `turn` is the number of a round. Effort is limited
by a count of branches, so the result does not depend on the clock.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from enum import Enum, auto
from itertools import combinations_with_replacement

from moorage_server.planning.make_room import pod_rules
from moorage_server.planning.make_room.arrivals import Arrivals
from moorage_server.planning.make_room.bounds import Bounds
from moorage_server.planning.make_room.goal import Counts
from moorage_server.planning.make_room.kinds import Amounts, DeviceOptions, Kind
from moorage_server.planning.make_room.member_rules import MemberRules
from moorage_server.planning.make_room.movers import GPU_PART_COST, Mover, Movers, NodeRoom, Resource
from moorage_server.planning.make_room.neighbourhood import Neighbourhood
from moorage_server.planning.make_room.proposal import Conflict, Proposal, Restrictions
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Level
from moorage_server.preemption.running_gangs import RunningGroup
from moorage_server.scheduler.gang.nested.solver import IntegerSolver, Terms

_MAX_BRANCHES = 300
_LARGEST_WEIGHT = 10_000
"""Amounts such as bytes are too large for the solver, so they are scaled down to this."""


class Stage(Enum):
    """How the program treats the moved pods."""

    NO_DESTINATIONS = auto()
    """They vanish, and the scheduler is left to find places for them."""
    DIRECT = auto()
    """They go to room that is free now."""
    ANY_ORDER = auto()
    """They need only fit in the end. That includes every plan, so this stage gives bounds, but also swaps."""
    CHAINS = auto()
    """They go to room that is free now, or that pods of an earlier round have left."""


_ROUNDS = {Stage.CHAINS: 3}


class RoomProgram:
    """The constructor and `solve` raise OutOfTime."""

    def __init__(
        self,
        counts: Counts,
        movers: Movers,
        bounds: Bounds,
        near: Neighbourhood,
        stage: Stage,
        restrictions: Restrictions,
        context: Context,
    ) -> None:
        self._counts, self._movers, self._bounds, self._restrictions = counts, movers, bounds, restrictions
        self._stage, self._state, self._rounds = stage, context.state, _ROUNDS.get(stage, 1)
        self.solver = solver = IntegerSolver(context.budget)
        self._goes: dict[Mover, list[int]] = {}
        """Each mover's variable for each round. The pods of a unit share theirs."""
        for mover in near.movers:
            if mover not in self._goes:
                variables = [solver.variable(1) for _ in range(self._rounds)]
                self._goes |= dict.fromkeys(movers.unit_of(mover), variables)
                solver.constrain(dict.fromkeys(variables, 1), upper=1)
        self._arrivals = Arrivals(solver, {mover: dict.fromkeys(each, 1) for mover, each in self._goes.items()})
        self._uses: defaultdict[tuple[int, int], list[tuple[Kind, int]]] = defaultdict(list)
        """By row and round, the kind and the variable of what arrives."""
        member_rules = MemberRules(counts, self._arrivals, movers, self._state)
        member_rules.add(near.targets, self._add_member)
        self._require_least_moves(near.targets)
        self._destinations: list[tuple[int, Kind, int, int]] = []
        if stage is not Stage.NO_DESTINATIONS:
            self._add_destinations(near.destinations)
        member_rules.add_affinity_and_spread()
        for row in dict.fromkeys(row for row, _ in self._uses):
            self._limit_node(movers.on(row))
        self._keep_apart()
        self._limit_budgets()
        for conflict in restrictions.conflicts:
            self._avoid(conflict)
        self._costs = self._cost_terms()

    def solve(self, cheaper_than: float) -> tuple[Proposal | None, float]:
        """The cheapest proposal that was found, and a cost that no solution is below."""
        solver, pods = self.solver, {variable: cost % GPU_PART_COST for variable, cost in self._costs.items()}
        # A cost is too large for the solver, so it minimises the GPUs, in their largest common step, and then the pods.
        step = math.gcd(*(cost // GPU_PART_COST for cost in self._costs.values())) or 1
        gpus = {
            variable: cost // GPU_PART_COST // step for variable, cost in self._costs.items() if cost >= GPU_PART_COST
        }
        if not pods:
            return None, cheaper_than
        # The room is not there yet, so something has to move.
        solver.constrain(self._arrivals.moved(self._goes), lower=1)
        if cheaper_than < math.inf:
            # All the pods together weigh less than one step of GPUs, so one constraint compares GPUs and then pods.
            (parts, fewer_pods), weight = divmod(int(cheaper_than) - 1, GPU_PART_COST), sum(pods.values()) + 1
            limit = parts // step + (min(fewer_pods, weight - 1) if parts % step == 0 else weight - 1) / weight
            solver.constrain({each: gpus.get(each, 0) + pods[each] / weight for each in pods}, upper=limit + 1e-7)
        proven = solver.minimise(dict(gpus), _MAX_BRANCHES)
        if solver.values is None and proven:
            return None, cheaper_than
        bound = math.ceil(max(solver.bound, 0) - 1e-4) * step * GPU_PART_COST if gpus else 0
        if solver.values is None:
            return None, bound
        if solver.minimise(dict(pods), _MAX_BRANCHES) and proven:
            bound = sum(cost * solver.values[variable] for variable, cost in self._costs.items())
        return self._proposal(solver.values), bound

    def _proposal(self, values: Sequence[int]) -> Proposal:
        places = defaultdict[tuple[int, Kind], list[int]](list)
        for turn, kind, row, variable in self._destinations:
            places[turn, kind] += [row] * values[variable]
        moves: dict[Mover, int | None] = {}
        for turn in range(self._rounds):
            for mover in (mover for mover, variables in self._goes.items() if values[variables[turn]]):
                rows = places[turn, self._counts.kinds.of_mover[mover]]
                moves[mover] = rows.pop(rows.index(mover.row) if mover.row in rows else 0) if rows else None
        members = Counter[tuple[Kind, int]]()
        for kind in self._counts.members:
            for row, terms in self._arrivals.by_row(kind).items():
                members[kind, row] = sum(values[variable] for variable in terms)
        return Proposal(moves, +members)

    def _add_member(self, kind: Kind, row: int, most: int) -> int | None:
        return self._add_arrival(kind, row, min(most, len(self._bounds.on(kind, row))), self._rounds)

    def _add_arrival(self, kind: Kind, row: int, most: int, turn: int) -> int | None:
        """A variable for how many pods of a kind arrive on a node in one round. None if none can."""
        if not most or not kind.allowed[row] or not self._restrictions.nodes.get(kind, kind.allowed)[row]:
            return None
        room = self._movers.on(row)
        needs = self._counts.kinds.needs(kind, room)
        most = min(most, self._copies(needs.amounts, room, turn))
        for options, count in needs.choices if most else ():
            most = min(most, sum(min(self._copies(each, room, turn), most * count) for each in options.each) // count)
        in_the_way = [self._movers.of(each) for each in kind.in_the_way.of(room.node)] if kind.in_the_way else []
        if not most or not all(mover in self._goes for mover in in_the_way):
            return None
        variable = self._arrivals.add(kind, row, most)
        self._uses[row, turn].append((kind, variable))
        for mover in filter(None, in_the_way):
            self.solver.constrain({variable: 1, **self._arrivals.moved([mover], -most)}, upper=0)
        return variable

    def _copies(self, amounts: Amounts, room: NodeRoom, turn: int) -> int:
        """How many times these amounts could fit on the node in a round."""
        available = room.most if turn else room.free
        return min((available(resource) // amount for resource, amount in amounts.items()), default=1 << 20)

    def _require_least_moves(self, targets: Iterable[int]) -> None:
        """What `Bounds` knows follows from the other constraints, but saves the solver most of its search."""
        solver = self.solver
        for kind, row in ((kind, row) for kind in self._counts.members for row in targets):
            if not (members := self._arrivals.by_row(kind).get(row)):
                continue
            costs = self._bounds.on(kind, row)
            steps = [solver.variable(1) for _ in costs] if solver.largest(members) > 1 else None
            moved, before = Counter[int](), 0
            for mover in filter(self._goes.__contains__, self._movers.on(row).movers):
                moved.update(dict.fromkeys(self._goes[mover], mover.cost // GPU_PART_COST))
            for index, cost in enumerate(costs if steps else costs[:1]):
                # The sum of these is 1 if more than `index` members arrive.
                arrives = {steps[index]: 1.0} if steps else members
                if steps and index:
                    solver.constrain({steps[index]: 1, steps[index - 1]: -1}, upper=0)
                for mover in cost.forced:
                    solver.constrain(arrives | self._arrivals.moved([mover], -1), upper=0)
                moved.update(dict.fromkeys(arrives, before - cost.bound // GPU_PART_COST))
                before = cost.bound // GPU_PART_COST
            if steps:
                solver.constrain(members | dict.fromkeys(steps, -1), lower=0, upper=0)
            self._at_most({variable: -weight for variable, weight in moved.items()}, 0)

    def _add_destinations(self, rows: Sequence[int]) -> None:
        """In each round, as many pods of a kind arrive on these nodes as leave theirs."""
        by_kind = defaultdict[Kind, list[Mover]](list)
        together = defaultdict[tuple[Hashable, Level], list[Kind]](list)
        for mover in self._goes:
            by_kind[self._counts.kinds.of_mover[mover]].append(mover)
        for kind, movers in by_kind.items():
            for turn in range(self._rounds):
                balance = Counter(self._goes[mover][turn] for mover in movers)
                for row in rows:
                    arrives = self._rounds if self._stage is Stage.ANY_ORDER else turn
                    if (variable := self._add_arrival(kind, row, len(movers), arrives)) is not None:
                        balance[variable] = -1
                        self._destinations.append((turn, kind, row, variable))
                self.solver.constrain(dict(balance), lower=0, upper=0)
            for group_and_level in kind.together:
                together[group_and_level].append(kind)
        for (_, level), kinds in together.items():
            self._arrivals.keep_in_one(self._arrivals.by_domain(kinds, level.ids.item))

    def _limit_node(self, room: NodeRoom) -> None:
        """What has arrived by each round fits in what was free, and what the pods of earlier rounds have freed."""
        used = defaultdict[Resource, Counter[int]](Counter)
        leaving = [mover for mover in room.movers if mover in self._goes]
        for turn in range(self._rounds + 1):
            arriving, taken = list[tuple[int, Amounts]](), defaultdict[DeviceOptions, Terms](dict)
            for kind, variable in self._uses.get((room.node.row, turn), ()):
                needs = self._counts.kinds.needs(kind, room)
                arriving.append((variable, needs.amounts))
                for options, count in needs.choices:
                    taken[options][variable] = count
            for options, terms in taken.items():
                most = sum(int(count) * self.solver.largest({variable: 1}) for variable, count in terms.items())
                for option in options.each:
                    if copies := min(self._copies(option, room, turn), most):
                        arriving.append((variable := self.solver.variable(copies), option))
                        terms[variable] = -1
                self.solver.constrain(terms, lower=0, upper=0)
            for variable, amounts in arriving:
                for resource, amount in amounts.items():
                    used[resource][variable] = amount
            for resource in dict.fromkeys(resource for _, amounts in arriving for resource in amounts):
                weights = used[resource].copy()
                for mover in leaving:
                    weights.subtract(dict.fromkeys(self._goes[mover][:turn], mover.freed(resource)))
                self._at_most(weights, room.free(resource))

    def _at_most(self, weights: dict[int, int], limit: int) -> None:
        """Limits a weighted sum, scaled down for the solver. A limit that cannot be exceeded is left out."""
        if sum(weight * self.solver.largest({each: 1}) for each, weight in weights.items() if weight > 0) > limit:
            divisor = math.gcd(*weights.values())
            scale = max(max(map(abs, weights.values())) // divisor / _LARGEST_WEIGHT, 1)
            terms = {variable: weight // divisor / scale for variable, weight in weights.items() if weight}
            self.solver.constrain(terms, upper=limit // divisor / scale)

    def _keep_apart(self) -> None:
        """Host ports and anti-affinity among the arriving pods, where they apply whichever comes first."""
        state, arrivals = self._state, self._arrivals
        pods = {kind: kind.pod for kind in arrivals.kinds() if kind.pod}
        for one, other in combinations_with_replacement(pods, 2):
            if not (one.in_the_way or other.in_the_way):
                continue
            keys = pod_rules.keys_apart(pods[one], pods[other], state)
            for key in sorted(keys and keys & pod_rules.keys_apart(pods[other], pods[one], state)):
                ones, others = (arrivals.by_label([kind], key, state) for kind in (one, other))
                for domain in (domain for domain in ones if domain is not None and domain in others):
                    if one is other:
                        self.solver.constrain(ones[domain], upper=1)
                    else:
                        either = (arrivals.reaches(each[domain], 1) for each in (ones, others))
                        self.solver.constrain(dict.fromkeys(either, 1), upper=1)

    def _limit_budgets(self) -> None:
        charged = defaultdict[tuple[str, int], list[Mover]](list)
        for mover in self._goes:
            for charge in self._movers.charges(mover):
                charged[charge].append(mover)
        for (_, allowed), movers in charged.items():
            self.solver.constrain(self._arrivals.moved(movers), upper=allowed)

    def _avoid(self, conflict: Conflict) -> None:
        arriving = {kind: self._arrivals.by_row(kind).get(conflict.row, {}) for kind in conflict.arriving}
        if all(arriving.values()):
            reached = [self._arrivals.reaches(terms, conflict.arriving[kind]) for kind, terms in arriving.items()]
            terms = dict.fromkeys(reached, 1) | self._arrivals.moved(conflict.staying, -1)
            self.solver.constrain(terms, upper=len(reached) - 1)

    def _cost_terms(self) -> dict[int, int]:
        """A pod costs if it moves, or if a gang that it is in falls below its minimum, as in `lost_groups`."""
        solver, moving = self.solver, defaultdict[RunningGroup, list[Mover]](list)
        for mover in self._goes:
            for group in mover.group.upwards() if mover.group else ():
                moving[group].append(mover)
        lost = {group: solver.variable(1) for group in moving if group.is_met or group.unit is group}
        causes = defaultdict[str, list[Terms]](list)
        costs = {mover.info.pod.meta.key: mover.cost for mover in self._goes}
        for mover in self._goes:
            causes[mover.info.pod.meta.key].append(self._arrivals.moved([mover]))
        for group, variable in lost.items():
            spare = 0 if group.unit is group else group.spare_pods
            solver.constrain(self._arrivals.moved(moving[group]) | {variable: -len(moving[group])}, upper=spare)
            below = {lost[each]: 1.0 for each in lost if each.parent is group and each.is_met}
            if below and group.is_met:
                solver.constrain(below | {variable: -len(below)}, upper=group.spare_subgroups)
            for mover in moving[group] if not spare else ():
                solver.constrain(self._arrivals.moved([mover]) | {variable: -1}, upper=0)
            for member in group.members:
                causes[member.pod.meta.key].append({variable: 1})
                costs[member.pod.meta.key] = self._movers.cost_of_pod(member)
        terms = Counter[int]()
        for key, (first, *others) in causes.items():
            disturbed: Terms = {solver.variable(1): 1} if others else first
            for cause in (first, *others) if others else ():
                solver.constrain(cause | dict.fromkeys(disturbed, -1), upper=0)
            terms.update(dict.fromkeys(disturbed, costs[key]))
        return terms
