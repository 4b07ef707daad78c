"""Matches demands to units by maximum flow. It knows of counts and distinct values, but not of counters."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations

from moorage_server.plugins.dra.search.layout import Demand, Layout, bits, lowest, union
from moorage_server.plugins.dra.search.meter import Meter
from moorage_server.plugins.dra.search.state import State


class Network:
    """Edges carry one device each. The first nodes are the units, where paths end: one each, or as many as `seats`."""

    def __init__(self, size: int, seats: dict[int, int], meter: Meter) -> None:
        self.edges = [0] * size
        self.residual = [0] * size
        self.seats = seats.copy()
        self.spare = (1 << size) - 1
        self.meter = meter

    def add(self, edges: int) -> int:
        self.edges.append(edges)
        self.residual.append(edges)
        return len(self.edges) - 1

    def used(self, node: int) -> int:
        """The nodes that `node` sends to."""
        return self.edges[node] & ~self.residual[node]

    def push(self, source: int, count: int) -> bool:
        residual = self.residual
        self.meter.steps += count
        for _ in range(count):
            direct = residual[source] & self.spare
            path = [lowest(direct), source] if direct else self._path(source)
            if not path:
                return False
            head = path[0]
            if self.seats.get(head, 1) > 1:
                self.seats[head] -= 1
            else:
                self.spare ^= 1 << head
            for tail in path[1:]:
                residual[tail] ^= 1 << head
                residual[head] |= 1 << tail
                head = tail
        return True

    def _path(self, source: int) -> list[int]:
        """From a unit with a free seat back to the source, or empty."""
        self.meter.check()
        residual, spare = self.residual, self.spare
        parents: dict[int, int] = {}
        queue, unseen = [source], ~(1 << source)
        for node in queue:
            onward = residual[node] & unseen
            unseen ^= onward
            while onward:
                child = (onward & -onward).bit_length() - 1
                onward &= onward - 1
                parents[child] = node
                if residual[child] & spare:
                    path = [lowest(residual[child] & spare), child]
                    while path[-1] != source:
                        path.append(parents[path[-1]])
                    return path
                queue.append(child)
        return []


def count_seats(state: State, demands: Sequence[Demand]) -> dict[int, int]:
    """For each shareable unit, no fewer than the most of these demands that it can serve at once."""
    layout = state.layout
    kinds = Counter((demand.mask, demand.needs) for demand in demands if demand.mask & layout.shareable)
    seats = {}
    for unit in bits(union(mask for mask, _ in kinds) & layout.shareable):
        layout.meter.check()
        shares = [
            (layout.needs[needs].get(unit, ()), copies) for (mask, needs), copies in kinds.items() if mask >> unit & 1
        ]
        seats[unit] = sum(copies for _, copies in shares)
        for position, stock in enumerate(layout.rooms[unit]):
            left, fitted = max(state.left[stock], 0), 0
            for amount, copies in sorted([(need[position] if position < len(need) else 0, n) for need, n in shares]):
                if amount * copies > left:
                    seats[unit] = min(seats[unit], fitted + left // amount)
                    break
                left -= amount * copies
                fitted += copies
    return seats


def match(layout: Layout, demands: Sequence[Demand], seats: dict[int, int]) -> list[int] | None:
    """Units for each of some demands that exclude one another. None proves that they cannot all be met.

    The answer is only a suggestion if stocks or distinct constraints are involved.
    """
    layers = max(len(demand.distincts) for demand in demands)
    if layers and not _values_suffice(layout, demands):
        return None
    for layer in range(1, layers):
        if _route(layout, demands, seats, layer) is None:
            return None
    return _route(layout, demands, seats, 0)


def _route(layout: Layout, demands: Sequence[Demand], seats: dict[int, int], layer: int) -> list[int] | None:
    """A demand under a distinct constraint reaches units through gates, one for each value."""
    network = Network(layout.size, seats, layout.meter)
    gated = [demand.distincts[layer % len(demand.distincts)] if demand.distincts else None for demand in demands]
    wanted: dict[int, int] = defaultdict(int)
    for demand, number in zip(demands, gated, strict=True):
        if number is not None:
            wanted[number] |= demand.mask
    # A gate is two nodes, so that the one edge between them lets one device through.
    gates = {
        number: [
            (units, network.add(1 << network.add(units & mask)))
            for units in layout.attributes[number].cliques
            if units & mask
        ]
        for number, mask in wanted.items()
    }
    sources = [
        network.add(
            demand.mask if number is None else union(1 << gate for units, gate in gates[number] if units & demand.mask)
        )
        for demand, number in zip(demands, gated, strict=True)
    ]
    for _, source, count in sorted([(d.mask.bit_count(), s, d.count) for d, s in zip(demands, sources, strict=True)]):
        if not network.push(source, count):
            return None
    return [
        network.used(source) if number is None else union(network.used(gate - 1) for gate in bits(network.used(source)))
        for source, number in zip(sources, gated, strict=True)
    ]


def _values_suffice(layout: Layout, demands: Sequence[Demand]) -> bool:
    """What gates miss: a device with a list uses several values, and two constraints need their values in pairs."""
    lists, pairs = defaultdict(list), defaultdict(list)
    for demand in demands:
        for number in demand.distincts:
            if layout.attributes[number].has_lists:
                lists[number].append(demand)
        for pair in combinations(demand.distincts, 2):
            pairs[pair].append(demand)
    return all(_lists_fit(layout, number, bound) for number, bound in lists.items()) and all(
        _pairs_exist(layout, pair, bound) for pair, bound in pairs.items()
    )


def _lists_fit(layout: Layout, number: int, demands: list[Demand]) -> bool:
    values = layout.attributes[number].values
    used = sum(sum(sorted(values[unit].bit_count() for unit in bits(d.mask))[: d.count]) for d in demands)
    return used <= union(values[unit] for unit in bits(union(demand.mask for demand in demands))).bit_count()


def _pairs_exist(layout: Layout, pair: tuple[int, int], demands: list[Demand]) -> bool:
    rows, columns = (layout.attributes[number].cliques for number in pair)
    mask = union(demand.mask for demand in demands)
    network = Network(len(columns), {}, layout.meter)
    nodes = [network.add(union(1 << at for at, column in enumerate(columns) if row & column & mask)) for row in rows]
    return network.push(network.add(union(1 << node for node in nodes)), sum(demand.count for demand in demands))
