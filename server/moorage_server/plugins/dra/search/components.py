"""Finds which device requests can affect each other, so that the search can solve unrelated groups separately.

Two requests are related if they compete for a device or a counter, share a constraint, or belong to a claim that may
exceed the limit on devices. The groups are the connected components of that relation.

An *option* is one alternative (subrequest) of a request, and its `candidates` are a bitmask of the devices that it may
use.
"""

from __future__ import annotations

from collections.abc import Sequence

from moorage_server.plugins.dra.search.bitmasks import merge_overlapping
from moorage_server.plugins.dra.search.compiled_problem import CompiledProblem, PendingRequest

MAX_BRIDGES = 4
"""The most requests that `find_bridges` returns."""


def dependency_masks(compiled: CompiledProblem, requests: Sequence[PendingRequest]) -> list[int]:
    """A bitmask for each request, such that two requests are related if their masks overlap.

    The lowest bits stand for devices, the next ones for constraints, and the highest for claims.
    """
    first_constraint_bit = compiled.device_count
    first_claim_bit = first_constraint_bit + len(compiled.attributes)
    candidate_sets = {option.candidates for request in requests for option in request}
    contested = {candidates: compiled.with_linked_devices(candidates) for candidates in candidate_sets}
    # A claim's size can still change only while one of its requests has several options.
    limited_claims = compiled.large_claims & {request[0].claim for request in requests if len(request) > 1}
    masks = []
    for request in requests:
        claim = request[0].claim
        mask = 1 << (first_claim_bit + claim) if claim in limited_claims else 0
        for option in request:
            mask |= contested[option.candidates]
            for constraint in option.match_constraints + option.distinct_constraints:
                mask |= 1 << (first_constraint_bit + constraint)
        masks.append(mask)
    return masks


def find_bridges(compiled: CompiledProblem, requests: Sequence[PendingRequest]) -> set[int]:
    """The positions of a few unconstrained requests without which the others form several groups. Empty if none.

    A typical one is a request for any device at all, which relates requests that would otherwise be independent.
    """
    masks = dependency_masks(compiled, requests)
    broadest_first = sorted(range(len(requests)), key=lambda position: -masks[position].bit_count())
    bridges: set[int] = set()
    for position in broadest_first[: min(MAX_BRIDGES, len(requests) // 2)]:
        has_constraint_or_claim_limit = masks[position] >> compiled.device_count
        if has_constraint_or_claim_limit:
            break
        bridges.add(position)
        if len(merge_overlapping(mask for other, mask in enumerate(masks) if other not in bridges)) > 1:
            return bridges
    return set()
