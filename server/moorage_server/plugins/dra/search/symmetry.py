"""What is interchangeable. When a choice has failed, the same choice among twins would fail too."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from moorage_server.plugins.dra.search.decisions import Decision
from moorage_server.plugins.dra.search.layout import Demand, Job, Layout, bits, union
from moorage_server.plugins.dra.search.state import State


def twin_units(state: State, demands: Sequence[Demand], unit: int) -> int:
    """The units, itself included, that the demands cannot tell from this one. None may have a match constraint."""
    layout = state.layout
    twins = (1 << layout.size) - 1
    for mask in (layout.shareable, state.paid, *(demand.mask for demand in demands)):
        twins &= mask if mask >> unit & 1 else ~mask
    attributes = {layout.attributes[number] for demand in demands for number in demand.distincts}
    needs = {demand.needs for demand in demands}

    def traits(one: int) -> tuple[object, ...]:
        return (
            layout.draws[one],
            [attribute.values[one] for attribute in attributes],
            [state.left[stock] for stock in layout.rooms[one]],
            [layout.needs[number].get(one) for number in needs],
        )

    own = traits(unit)
    return union(1 << other for other in bits(twins) if traits(other) == own)


def twin_demands(layout: Layout, one: Demand, other: Demand) -> bool:
    """Neither may have a match constraint."""
    if layout.has_admin and (one.claim, one.admin) != (other.claim, other.admin):
        return False
    return (one.count, one.mask, one.needs, one.distincts) == (other.count, other.mask, other.needs, other.distincts)


def twin_decisions(
    state: State, jobs: Sequence[Job], decisions: Sequence[Decision], decision: Decision
) -> list[Decision]:
    """The decisions, itself included, whose jobs could trade all their units with this one's."""
    layout = state.layout
    users = Counter(number for job in jobs for number in {n for demand in job for n in demand.matches})

    def traits(one: Decision) -> object:
        own = [demand for position in one.positions for demand in jobs[position]]
        if one.match is not None and users[one.match] > len(one.positions):
            return one.positions
        return [
            (
                [None if number == one.match else number for number in demand.matches],
                demand.distincts,
                (demand.claim, demand.admin) if layout.has_admin else None,
                demand.claim if demand.claim in layout.large_claims else None,
            )
            for demand in own
        ]

    own = traits(decision)
    return [other for other in decisions if other.variants is decision.variants and traits(other) == own]
