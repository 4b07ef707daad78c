"""The least that it costs to make room on a node and in a domain, if the movers could simply vanish.

No plan costs less. The same numbers say which nodes and domains are worth searching first.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from moorage_server.planning.make_room import pod_rules
from moorage_server.planning.make_room.goal import Counts
from moorage_server.planning.make_room.kinds import Amounts, DeviceOptions, Kind, Needs
from moorage_server.planning.make_room.movers import Mover, Movers, NodeRoom, Resource
from moorage_server.state.cluster_state import ClusterState

_MAX_STEPS = 300
"""For one node and number of members. Beyond this, the node gets a weaker bound."""
_UNREACHABLE_COST = 2**50
"""Added to the estimate of a node where a member's affinity or spread is not met yet."""


class RoomCost(NamedTuple):
    """What it takes to fit some number of members on one node."""

    bound: int
    estimate: int
    """Also counts the gangs that would break, which several nodes may share."""
    forced: Sequence[Mover]
    """The pods that must go in any case."""


class Bounds:
    def __init__(self, counts: Counts, movers: Movers, state: ClusterState) -> None:
        self._counts, self._movers, self._state = counts, movers, state
        self._costs: dict[tuple[Kind, int], tuple[int, list[RoomCost]]] = {}
        """By kind and row, with the number of movers that the node then had."""

    def on(self, kind: Kind, row: int) -> list[RoomCost]:
        """For one member of a kind, then two, and so on for as many as could fit."""
        if not kind.allowed[row]:
            return []
        room, known = self._movers.on(row), self._costs.get((kind, row))
        if known is None or known[0] != len(room.movers):
            known = self._costs[kind, row] = len(room.movers), self._find(kind, room)
        return known[1]

    def within(self, rows: Sequence[int]) -> tuple[float, float]:
        """The bound and the estimate for all the members on these nodes. Infinite if too few could fit."""
        bound, estimate, fitting = 0.0, 0.0, 0
        for kind, members in self._counts.members.items():
            costs, fewest = [found for row in rows if (found := self.on(kind, row))], self._counts.fewest(kind)
            fitting += min(sum(map(len, costs)), members)
            bound = max(bound, _least_sum([[each.bound for each in node] for node in costs], fewest))
            estimate += _least_sum([[each.estimate for each in node] for node in costs], fewest)
        return (bound, estimate) if fitting >= self._counts.needed else (math.inf, math.inf)

    def _find(self, kind: Kind, room: NodeRoom) -> list[RoomCost]:
        node, most = room.node, self._counts.members[kind]
        in_the_way = [self._movers.of(each) for each in kind.in_the_way.of(node)] if kind.in_the_way else []
        if None in in_the_way or (kind.pod is None and room.blockers):
            return []
        if kind.pod is None:
            most = 1
        elif kind.in_the_way:
            apart = pod_rules.keys_apart(kind.pod, kind.pod, self._state)
            most = 1 if any(pod_rules.domain_of(node, key) is not None for key in apart) else most
        here = {mover for mover in in_the_way if mover and mover.row == node.row}
        extra = sum(mover.cost for mover in set(in_the_way) - here if mover)
        extra += 0 if kind.reachable[node.row] else _UNREACHABLE_COST
        needs, costs = self._counts.kinds.needs(kind, room), list[RoomCost]()
        search = _CheapestMovers(room)
        while len(costs) < most and (found := search.run(needs, len(costs) + 1, here)):
            bound, chosen, forced = found
            estimate = self._movers.cost_of(chosen) if self._movers.gangs else sum(mover.cost for mover in chosen)
            costs.append(RoomCost(bound, estimate + extra, forced))
        return costs


def _least_sum(nodes: Sequence[Sequence[int]], members: int) -> float:
    """The cheapest way to share out the members, given each node's cost for one, two and more."""
    if all(len(costs) == 1 for costs in nodes):
        return sum(sorted(costs[0] for costs in nodes)[:members]) if len(nodes) >= members else math.inf
    least = np.full(members + 1, np.inf)
    least[0] = 0
    for costs in nodes:
        before = least.copy()
        for count, cost in enumerate(costs[:members], 1):
            np.minimum(least[count:], before[:-count] + cost, out=least[count:])
    return float(least[members])


class _CheapestMovers:
    """A branch and bound over which of one node's movers go, and which partitions or shares the members take."""

    def __init__(self, room: NodeRoom) -> None:
        self._room = room
        self._freeing: dict[Resource, list[tuple[Mover, int]]] = {}
        self._picks: list[DeviceOptions] = []
        self._best: frozenset[Mover] | None = None
        self._best_cost, self._steps = math.inf, 0

    def run(self, needs: Needs, members: int, forced: set[Mover]) -> tuple[int, Collection[Mover], list[Mover]] | None:
        """A lower bound, the cheapest movers that were found, and those that must go. None if nothing is enough."""
        room, amounts = self._room, {resource: amount * members for resource, amount in needs.amounts.items()}
        short = {resource: amount for resource, amount in amounts.items() if amount > room.free(resource)}
        for resource, amount in short.items():
            freeing = self._movers_freeing(resource)
            if (spare := room.free(resource) + sum(freed for _, freed in freeing) - amount) < 0:
                return None
            forced = forced | {mover for mover, freed in freeing if freed > spare}
        self._picks = [options for options, count in needs.choices for _ in range(count * members)]
        self._best, self._best_cost, self._steps = None, math.inf, 0
        gone, cost = frozenset(forced), sum(mover.cost for mover in forced)
        self._search(short, gone, frozenset(), cost, 0, 0)
        in_order = [mover for mover in room.movers if mover in forced]
        if self._steps > _MAX_STEPS:
            more = max((self._shortfall(each, short[each], gone, frozenset())[0] for each in short), default=0)
            return cost + int(more), room.movers if self._best is None else self._best, in_order
        return None if self._best is None else (int(self._best_cost), self._best, in_order)

    def _search(
        self, wanted: Amounts, gone: frozenset[Mover], kept: frozenset[Mover], cost: int, pick: int, first: int
    ) -> None:
        """`pick` devices are in `wanted` already. The next is not before option `first`, since order is immaterial."""
        self._steps += 1
        if cost >= self._best_cost or self._steps > _MAX_STEPS:
            return
        for resource, amount in wanted.items():
            least, helpers = self._shortfall(resource, amount, gone, kept)
            if least:
                for index, mover in enumerate(helpers if cost + least < self._best_cost else ()):
                    self._search(wanted, gone | {mover}, kept.union(helpers[:index]), cost + mover.cost, pick, first)
                return
        if pick == len(self._picks):
            self._best, self._best_cost = gone, cost
            return
        options = self._picks[pick]
        is_repeated = pick + 1 < len(self._picks) and self._picks[pick + 1] is options
        for index, option in enumerate(options.each[first:], first):
            more = {resource: wanted.get(resource, 0) + amount for resource, amount in option.items()}
            self._search(wanted | more, gone, kept, cost, pick + 1, index if is_repeated else 0)

    def _shortfall(
        self, resource: Resource, amount: int, gone: frozenset[Mover], kept: frozenset[Mover]
    ) -> tuple[float, list[Mover]]:
        """The least cost of freeing what is lacking, if a part of a pod could go, and the movers that would help."""
        if (lacking := amount - self._room.free(resource)) <= 0:
            return 0, []
        freeing = self._movers_freeing(resource)
        if (lacking := lacking - sum(freed for mover, freed in freeing if mover in gone)) <= 0:
            return 0, []
        helpers, least = [each for each in freeing if each[0] not in gone and each[0] not in kept], 0
        for mover, freed in helpers:
            if freed >= lacking:
                return least - (-mover.cost * lacking // freed), [mover for mover, _ in helpers]
            least, lacking = least + mover.cost, lacking - freed
        return math.inf, []

    def _movers_freeing(self, resource: Resource) -> list[tuple[Mover, int]]:
        """With how much each frees, those that cost the least for it first."""
        if (found := self._freeing.get(resource)) is None:
            found = [(mover, freed) for mover in self._room.movers if (freed := mover.freed(resource))]
            self._freeing[resource] = found
            found.sort(key=lambda each: each[0].cost / each[1])
        return found
