"""Strikes out the units, alternatives and match values that no solution can use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence

from msgspec.structs import replace

from moorage_server.plugins.dra.search.layout import Demand, Job, bits, union
from moorage_server.plugins.dra.search.problem import MAX_DEVICES_PER_CLAIM
from moorage_server.plugins.dra.search.state import State

Outline = tuple[tuple[tuple[int, int, int], ...], ...]
"""(count, mask, needs) for each alternative of some jobs: what is left when their names are taken away."""


def outline(jobs: Sequence[Job]) -> Outline:
    return tuple([tuple([(demand.count, demand.mask, demand.needs) for demand in job]) for job in jobs])


def narrow(state: State, jobs: Sequence[Job]) -> list[Job] | None:
    """None if some job is left with no alternative."""
    narrowed = _keep_allowed(state, jobs)
    if state.layout.large_claims and all(narrowed):
        narrowed = _keep_small_enough(state, narrowed)
    while all(narrowed):
        before, narrowed = narrowed, _narrow_matches(state, narrowed)
        if narrowed == before:
            return narrowed
    return None


def bound_by_match(jobs: Sequence[Job]) -> dict[int, list[int]]:
    """For each match constraint, the positions of the jobs that it binds whichever alternative they use."""
    bound = defaultdict(list)
    for position, job in enumerate(jobs):
        for number in job[0].matches:
            if len(job) == 1 or all(number in demand.matches for demand in job):
                bound[number].append(position)
    return bound


def confine(jobs: Sequence[Job], within: Mapping[int, int], settled: Container[int]) -> list[Job]:
    """Keep the demands under each match constraint `within` some units, and drop the constraints that are `settled`."""

    def confined(demand: Demand) -> Demand:
        mask = demand.mask
        for number in demand.matches:
            mask &= within.get(number, -1)
        matches = tuple([number for number in demand.matches if number not in settled])
        return (
            demand if mask == demand.mask and matches == demand.matches else replace(demand, mask=mask, matches=matches)
        )

    return [tuple([demand for demand in map(confined, job) if demand.mask.bit_count() >= demand.count]) for job in jobs]


def _keep_allowed(state: State, jobs: Sequence[Job]) -> list[Job]:
    attributes = state.layout.attributes
    known: dict[object, int] = {}
    narrowed = []
    for job in jobs:
        kept = []
        for demand in job:
            key: object = demand.mask, demand.needs
            for number in demand.matches + demand.distincts:
                key = key, attributes[number], state.common.get(number), state.barred.get(number)
            if state.holds or (mask := known.get(key, -1)) < 0:
                mask = known[key] = state.allowed(demand, demand.mask)
            if mask.bit_count() >= demand.count:
                kept.append(demand if mask == demand.mask else replace(demand, mask=mask))
        narrowed.append(tuple(kept))
    return narrowed


def _keep_small_enough(state: State, jobs: list[Job]) -> list[Job]:
    least = [min(demand.count for demand in job) for job in jobs]
    sizes = defaultdict(int, state.sizes)
    for job, count in zip(jobs, least, strict=True):
        sizes[job[0].claim] += count
    return [
        tuple(demand for demand in job if sizes[demand.claim] - count + demand.count <= MAX_DEVICES_PER_CLAIM)
        for job, count in zip(jobs, least, strict=True)
    ]


def _narrow_matches(state: State, jobs: list[Job]) -> list[Job]:
    known: dict[object, list[int]] = {}
    within, settled = {}, set()
    for number, positions in bound_by_match(jobs).items():
        shape = outline([jobs[position] for position in positions])
        key = (state.layout.attributes[number], state.values(number), shape)
        if key not in known:
            known[key] = list(viable_values(state, number, shape).values())
        within[number] = union(known[key])
        if len(known[key]) == 1:
            settled.add(number)
    return confine(jobs, within, settled) if within else jobs


def viable_values(state: State, match: int, shape: Outline) -> dict[int, int]:
    """The values that have enough units for all the jobs outlined, each with the units that have it."""
    layout = state.layout
    layout.meter.check()
    holders = layout.attributes[match].holders
    wanted = union(mask for job in shape for _, mask, _ in job)
    exclusive = not layout.has_admin and not wanted & layout.shareable
    total = sum(min(job)[0] for job in shape) if exclusive else 1
    values = [value for value in bits(state.values(match)) if (holders[value] & wanted).bit_count() >= total]
    for job in shape:
        enough = {value for count, mask, _ in job for value in values if (mask & holders[value]).bit_count() >= count}
        values = [value for value in values if value in enough]
    return {value: holders[value] for value in values}
