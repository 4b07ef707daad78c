"""The choices that come before units: a value for each match constraint, and an alternative for each request.

They compete for regions, such as NUMA nodes or GPU models. That is a packing too, with each region as a bin.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import chain, product
from math import prod
from typing import NamedTuple

from moorage_server.plugins.dra.search.bins import Automaton, Bin, Cost
from moorage_server.plugins.dra.search.layout import Demand, Job, Layout, bits, merge_overlapping, union
from moorage_server.plugins.dra.search.narrowing import bound_by_match, confine, outline, viable_values
from moorage_server.plugins.dra.search.packing import pack
from moorage_server.plugins.dra.search.state import State

MAX_COMBINATIONS = 8
"""Of the alternatives under one match constraint, for them to be told apart."""
MAX_LOOSE_KINDS = 6
"""Of the demands with nothing to decide that could use several regions, for them to be packed too."""

Part = tuple[int, int, int]
"""(count, mask, needs)."""


class Variant(NamedTuple):
    value: int | None
    picks: tuple[int, ...]
    """An alternative for each of the decision's jobs, or empty to leave them open."""
    parts: tuple[Part, ...]


class Decision(NamedTuple):
    match: int | None
    positions: list[int]
    """Of the jobs that it settles."""
    variants: list[Variant]
    """Decisions that look alike share this list."""


def open_decisions(state: State, jobs: Sequence[Job]) -> list[Decision]:
    """No job belongs to two of them."""
    groups: list[tuple[int | None, list[int]]] = []
    grouped: set[int] = set()
    for number, positions in sorted(bound_by_match(jobs).items(), key=lambda entry: -len(entry[1])):
        if free := [position for position in positions if position not in grouped]:
            groups.append((number, free))
            grouped.update(free)
    groups += [(None, [position]) for position, job in enumerate(jobs) if len(job) > 1 and position not in grouped]
    known: dict[Hashable, list[Variant]] = {}
    decisions = []
    for match, positions in groups:
        own = [jobs[position] for position in positions]
        key = (
            outline(own),
            _distinct_pattern(state.layout, own),
            None if match is None else (state.layout.attributes[match], state.values(match)),
        )
        if key not in known:
            known[key] = _variants(state, match, own)
        decisions.append(Decision(match, positions, known[key]))
    return decisions


def _distinct_pattern(layout: Layout, jobs: list[Job]) -> Hashable:
    """Which demands share which distinct constraints, whatever their numbers."""
    seen: dict[int, int] = {}
    return tuple(
        [
            (at, layout.attributes[n], seen.setdefault(n, len(seen)))
            for at, demand in enumerate(chain(*jobs))
            for n in demand.distincts
        ]
    )


def _variants(state: State, match: int | None, jobs: list[Job]) -> list[Variant]:
    layout = state.layout
    places: list[tuple[int | None, int]] = [(None, -1)]
    if match is not None:
        places = [*viable_values(state, match, outline(jobs)).items()]
    if match is None or prod(map(len, jobs)) <= MAX_COMBINATIONS:
        every = product(*(range(len(job)) for job in jobs))
        ways = [(picks, [job[pick] for job, pick in zip(jobs, picks, strict=True)]) for picks in every]
    else:
        ways = [((), [layout.loosest(job) for job in jobs])]
    return [
        Variant(value, picks, parts)
        for value, within in places
        for picks, demands in ways
        if (parts := _parts(layout, demands, within))
    ]


def _parts(layout: Layout, demands: list[Demand], within: int) -> tuple[Part, ...]:
    """What the demands take from the units `within`. Empty if those plainly cannot meet them."""
    parts = []
    spread: dict[tuple[int, int, int], int] = defaultdict(int)
    for demand in demands:
        mask = demand.mask & within
        if mask.bit_count() < demand.count:
            return ()
        if demand.distincts:
            spread[demand.distincts[0], mask, demand.needs] += demand.count
        else:
            parts.append((demand.count, mask, demand.needs))
    for (number, mask, needs), count in spread.items():
        cliques = sorted(
            [units & mask for units in layout.attributes[number].cliques if units & mask], key=int.bit_count
        )
        if len(cliques) < count:
            return ()
        # One unit to a value: the second lies outside the largest set, the third outside the largest two, and so on.
        parts += [(1, union(cliques[: len(cliques) - passed]), needs) for passed in range(count)]
    return tuple(parts)


def decide(state: State, jobs: Sequence[Job], made: Sequence[tuple[Decision, Variant]]) -> list[Job]:
    decided, within = list(jobs), {}
    for decision, variant in made:
        for position, pick in zip(decision.positions, variant.picks, strict=False):
            decided[position] = (jobs[position][pick],)
        if decision.match is not None and variant.value is not None:
            within[decision.match] = state.layout.attributes[decision.match].holders[variant.value]
    return confine(decided, within, within)


def pack_decisions(
    state: State, jobs: Sequence[Job], decisions: list[Decision], seats: dict[int, int], automaton: Automaton
) -> list[tuple[Decision, Variant]] | None:
    """A promising variant for each decision. None proves that the jobs, none with admin access, cannot all be met."""
    alike = defaultdict(list)
    for decision in decisions:
        alike[id(decision.variants)].append(decision)
    groups = list(alike.values())
    kinds = [group[0].variants for group in groups]
    counts = [len(group) for group in groups]
    regions = merge_overlapping(state.layout.reach(_footprint(v.parts)) for variants in kinds for v in variants)
    deciding = {position for decision in decisions for position in decision.positions}
    plain: Counter[tuple[int, int]] = Counter()
    for position, job in enumerate(jobs):
        if position not in deciding:
            demand = job[0]
            confined = demand.distincts and any(not demand.mask & ~region for region in regions)
            for count, mask, needs in _parts(state.layout, [demand], -1) if confined else outline([job])[0]:
                plain[mask, needs] += count
    if outside := union(mask for mask, _ in plain) & ~union(regions):
        regions.append(outside)
    fixed = [(n, mask, needs) for (mask, needs), n in plain.items() if any(not mask & ~region for region in regions)]
    if len(plain) - len(fixed) <= MAX_LOOSE_KINDS:
        for (mask, needs), count in plain.items():
            if (count, mask, needs) not in fixed:
                kinds.append([Variant(None, (), ((1, mask & region, needs),)) for region in regions if mask & region])
                counts.append(count)
    local = [[[v for v in variants if v.parts[0][1] & region] for variants in kinds] for region in regions]
    bins = []
    for region, own in zip(regions, local, strict=True):
        inside = [part for part in fixed if part[1] & region]
        shared = tuple([seats.get(unit) for unit in bits(region & state.layout.shareable)])
        key = (_region_bin, region, state.key(region), shared, tuple(inside), *map(tuple, own))
        bins.append(automaton.recall(key, partial(_region_bin, state, own, inside, seats)))
    packable = [source for source in bins if min(source.left, default=0) >= 0]
    contents = pack(automaton, bins, counts) if len(packable) == len(bins) else None
    if contents is None:
        return None
    return [
        (groups[kind].pop(0), own[kind][move])
        for own, content in zip(local, contents, strict=True)
        for kind, move in content
        if kind < len(groups)
    ]


def _footprint(parts: Sequence[Part]) -> int:
    return union(mask for _, mask, _ in parts)


def _region_bin(state: State, kinds: list[list[Variant]], fixed: list[Part], seats: dict[int, int]) -> Bin:
    """A field counts the seats, or one kind of stock, of a set of units. Parts inside that set are charged to it."""
    layout = state.layout
    layout.meter.check()
    bundles = [fixed, *(variant.parts for variants in kinds for variant in variants)]
    whole = union(map(_footprint, bundles))
    least = {part[1:]: _least_stocks(state, *part[1:]) for parts in bundles for part in parts}
    fields: dict[tuple[int, ...], tuple[int, Hashable]] = {}
    """By what each bundle is charged: what the field holds, and its label."""
    for mask in dict.fromkeys([whole, *map(_footprint, bundles), *(mask for mask, _ in least)]):
        holds: dict[int | None, int] = defaultdict(int)
        holds[None] = (mask & ~layout.shareable).bit_count() + sum(seats[u] for u in bits(mask & layout.shareable))
        for stock in layout.stocks_of(mask):
            holds[layout.kinds[stock]] += max(state.left[stock], 0)
        inside = [[part for part in parts if not part[1] & ~mask] for parts in bundles]
        for measure, left in holds.items():
            charges = tuple([sum([part[0] * least[part[1:]].get(measure, 0) for part in parts]) for parts in inside])
            if any(charges) and (charges not in fields or left < fields[charges][0]):
                fields[charges] = left, (measure,) if mask == whole else (measure, charges[1:])
    costs = iter([tuple([(f, row[at]) for f, row in enumerate(fields) if row[at]]) for at in range(1, len(bundles))])
    moves: list[tuple[Cost, ...]] = [tuple([next(costs) for _ in variants]) for variants in kinds]
    lefts = tuple([left - charges[0] for charges, (left, _) in fields.items()])
    return Bin(lefts, tuple([label for _, label in fields.values()]), tuple(moves))


def _least_stocks(state: State, mask: int, needs: int) -> dict[int | None, int]:
    """The least that taking one of the units uses of each kind of stock. None stands for seats."""
    layout = state.layout
    least: dict[int | None, int] = {}
    if not mask & ~layout.costly:
        for at, unit in enumerate(bits(mask)):
            own: dict[int | None, int] = defaultdict(int)
            for stock, amount in layout.share(needs, unit) if layout.shareable >> unit & 1 else layout.draws[unit]:
                own[layout.kinds[stock]] += amount
            least = {kind: min(amount, own[kind]) for kind, amount in least.items()} if at else own
    return {**least, None: 1}
