"""What ties jobs together. Those with no tie between them are solved apart."""

from __future__ import annotations

from collections.abc import Sequence

from moorage_server.plugins.dra.search.layout import Job, Layout, merge_overlapping

MAX_BRIDGES = 4


def tie_masks(layout: Layout, jobs: Sequence[Job]) -> list[int]:
    """For each job, bits for the units it competes for, then for its constraints, then for its claim's limit."""
    first_claim = layout.size + len(layout.attributes)
    reach = {mask: layout.reach(mask) for mask in {demand.mask for job in jobs for demand in job}}
    limited = layout.large_claims & {job[0].claim for job in jobs if len(job) > 1}
    ties = []
    for job in jobs:
        tie = 1 << first_claim + job[0].claim if job[0].claim in limited else 0
        for demand in job:
            tie |= reach[demand.mask]
            for number in demand.matches + demand.distincts:
                tie |= 1 << layout.size + number
        ties.append(tie)
    return ties


def find_bridges(layout: Layout, jobs: Sequence[Job]) -> set[int]:
    """The positions of a few jobs that accept much and are unconstrained, without which the rest fall apart."""
    ties = tie_masks(layout, jobs)
    bridges: set[int] = set()
    for at in sorted(range(len(jobs)), key=lambda at: -ties[at].bit_count())[: min(MAX_BRIDGES, len(jobs) // 2)]:
        if ties[at] >> layout.size:
            break
        bridges.add(at)
        if len(merge_overlapping(tie for other, tie in enumerate(ties) if other not in bridges)) > 1:
            return bridges
    return set()
