"""Puts demands on partitions and shareable units as a packing: each block of units is a bin."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from moorage_server.plugins.dra.search.bins import Automaton, Bin, Cost
from moorage_server.plugins.dra.search.layout import Attribute, Demand, bits, union
from moorage_server.plugins.dra.search.packing import pack
from moorage_server.plugins.dra.search.state import State

MAX_SHARES = 1 << 20


class _Family(NamedTuple):
    """Distinct constraints that look alike. Together they use each value at most `size` times."""

    number: int
    attribute: Attribute
    size: int


class _Kind(NamedTuple):
    """Demands that are packed as one heap of items."""

    mask: int
    needs: int
    each: int
    """The count of each demand, if it could take a unit twice unless stopped. Otherwise 1."""
    families: tuple[_Family, ...]


def stocks_suffice(state: State, demands: Sequence[Demand]) -> bool:
    """Whether each wide counter covers the least that must be drawn from it."""
    layout = state.layout
    wanted: Counter[int] = Counter()
    for demand in demands:
        if not demand.mask & layout.shareable:
            wanted[demand.mask] += demand.count
    everything = union(wanted)
    for counter in layout.wide_counters:
        drawers = layout.drawer_masks[counter]
        for heaps in (wanted, {everything: wanted.total()}) if drawers & everything else ():
            least = 0
            for mask, count in heaps.items():
                if (paying := count - (mask & ~drawers).bit_count()) > 0:
                    layout.meter.check()
                    least += sum(sorted([n for unit, n in layout.drawers[counter] if mask >> unit & 1])[:paying])
            if least > state.left[counter]:
                return False
    return True


def pack_demands(state: State, demands: Sequence[Demand], automaton: Automaton) -> list[int] | None:
    """Units for each of some demands that exclude one another. None proves that they cannot all be met.

    The answer is only a suggestion if counters span blocks or distinct constraints are involved.
    """
    layout = state.layout
    heaps = _sort_into_kinds(state, demands)
    live = union(kind.mask for kind in heaps)
    masks = [kind.mask for kind in heaps]
    for attribute in dict.fromkeys(family.attribute for kind in heaps for family in kind.families):
        masks += attribute.holders
    blocks = [block & live for block in layout.blocks if block & live] + _alike(live & ~layout.costly, masks)
    builders = [_builder(state, block, heaps, automaton) for block in blocks]
    counts = [sum(demands[position].count for position in positions) for positions in heaps.values()]
    contents = pack(automaton, [builder.bin for builder in builders], counts)
    if contents is None:
        return None
    units: list[list[int]] = [[] for _ in heaps]
    for builder, content in zip(builders, contents, strict=True):
        taken = 0
        for kind, move in sorted(content):
            unit = next(unit for unit in builder.targets[kind][move] if not taken >> unit & 1)
            taken |= 1 << unit & ~layout.shareable
            units[kind].append(unit)
    chosen = [0] * len(demands)
    for positions, heap in zip(heaps.values(), units, strict=True):
        # Dealt in turn, the shares of one unit go to different demands.
        turns = sorted((turn, at) for at in positions for turn in range(demands[at].count))
        first = {unit: at for at, unit in enumerate(heap)}
        for (_, at), unit in zip(turns, sorted(heap, key=first.__getitem__), strict=True):
            chosen[at] |= 1 << unit
    return chosen


def _sort_into_kinds(state: State, demands: Sequence[Demand]) -> dict[_Kind, list[int]]:
    layout = state.layout
    bound = defaultdict(list)
    for demand in demands:
        for number in demand.distincts:
            bound[number].append((demand.count, demand.mask, demand.needs))
    alike = defaultdict(list)
    for number, shape in bound.items():
        alike[layout.attributes[number], *sorted(shape)].append(number)
    families = {
        n: _Family(at, layout.attributes[n], len(group)) for at, group in enumerate(alike.values()) for n in group
    }
    heaps = defaultdict(list)
    for position, demand in enumerate(demands):
        each = demand.count if demand.mask & layout.shareable else 1
        heaps[_Kind(demand.mask, demand.needs, each, tuple(families[n] for n in demand.distincts))].append(position)
    return heaps


def _alike(units: int, masks: Sequence[int]) -> list[int]:
    """Split the units so that each part is wholly inside or outside each mask."""
    parts = [units] if units else []
    for mask in masks:
        parts = [half for part in parts for half in (part & mask, part & ~mask) if half]
    return parts


def _builder(state: State, block: int, heaps: dict[_Kind, list[int]], automaton: Automaton) -> _BinBuilder:
    own = [(k.mask & block, k.needs, k.families, len(at) if k.each > 1 else 0) for k, at in heaps.items()]
    key = (_BinBuilder, block, state.key(block), *own)
    return automaton.recall(key, lambda: _BinBuilder(state, block, heaps))


class _BinBuilder:
    """Numbers a block's fields in the order they are met, so that blocks that are alike make equal bins."""

    def __init__(self, state: State, block: int, heaps: dict[_Kind, list[int]]) -> None:
        state.layout.meter.check()
        self.state = state
        self.fields: dict[Hashable, int] = {}
        self.left: list[int] = []
        self.labels: list[Hashable] = []
        self.targets: list[list[list[int]]] = [[] for _ in heaps]
        """For each kind and move, the interchangeable units that the move takes one of."""
        moves: list[list[Cost]] = [[] for _ in heaps]
        for twins in self._twins(block, list(heaps)):
            for number, (kind, positions) in enumerate(heaps.items()):
                if kind.mask >> twins[0] & 1:
                    costs = self._costs(kind, len(positions), twins)
                    moves[number] += costs
                    self.targets[number] += [twins] * len(costs)
        self.bin = Bin(tuple(self.left), tuple(self.labels), tuple(map(tuple, moves)))

    def _twins(self, block: int, kinds: list[_Kind]) -> list[list[int]]:
        layout = self.state.layout
        if not block & block - 1:
            return [bits(block)]
        attributes = [family.attribute for kind in kinds for family in kind.families]
        groups = defaultdict(list)
        for at, part in enumerate(_alike(block, [kind.mask for kind in kinds])):
            for unit in bits(part):
                own = unit if layout.shareable >> unit & 1 else -1
                groups[at, own, layout.draws[unit], *[attribute.values[unit] for attribute in attributes]].append(unit)
        return list(groups.values())

    def _field(self, name: Hashable, left: int, label: Hashable = None) -> int:
        if name not in self.fields:
            self.fields[name] = len(self.left)
            self.left.append(left)
            self.labels.append(label)
        return self.fields[name]

    def _stock(self, stock: int) -> int:
        return self._field(stock, self.state.left[stock], self.state.layout.kinds[stock])

    def _costs(self, kind: _Kind, demands: int, twins: list[int]) -> list[Cost]:
        layout, unit = self.state.layout, twins[0]
        cost = [
            (self._field((family.number, value), family.size), 1)
            for family in kind.families
            for value in bits(family.attribute.values[unit])
        ]
        draws = [] if self.state.paid >> unit & 1 else [(self._stock(stock), n) for stock, n in layout.draws[unit]]
        if not layout.shareable >> unit & 1:
            return [(*cost, *draws, (self._field(("units", unit), len(twins), "units"), 1))]
        cost += [(self._stock(stock), amount) for stock, amount in layout.share(kind.needs, unit)]
        if kind.each > 1:
            cost.append((self._field((kind, unit), demands), 1))
        if not draws:
            return [tuple(cost)]
        # The first share pays the counters and issues the tickets that later shares need.
        unopened, tickets = self._field(("unopened", unit), 1), self._field(("tickets", unit), 0)
        return [(*cost, *draws, (unopened, 1), (tickets, -MAX_SHARES)), (*cost, (tickets, 1))]
