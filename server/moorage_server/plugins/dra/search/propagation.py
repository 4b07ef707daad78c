"""Constraint propagation for the device search: removes the candidates and options that no solution can use.

The feasibility search runs this before each step. An *option* is one alternative (subrequest) of a request, and a
*match constraint* is a claim's matchAttribute. Sets of devices and of attribute values are bitmasks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence

from msgspec.structs import replace

from moorage_server.plugins.dra.search.allocation_state import AllocationState
from moorage_server.plugins.dra.search.bitmasks import EVERYTHING, set_bits, union
from moorage_server.plugins.dra.search.compiled_problem import PendingOption, PendingRequest
from moorage_server.plugins.dra.search.problem import MAX_DEVICES_PER_CLAIM

DeviceNeed = tuple[int, int, int]
"""(count, candidates, share id): so many devices out of a set, each with a share of the size that the id stands for."""

RequestNeeds = tuple[tuple[DeviceNeed, ...], ...]
"""What each option of some requests needs. It does not say which requests they are, so similar ones compare equal."""


def needs_of(requests: Sequence[PendingRequest]) -> RequestNeeds:
    return tuple([tuple([(each.count, each.candidates, each.share_id) for each in request]) for request in requests])


def propagate(allocation: AllocationState, requests: Sequence[PendingRequest]) -> list[PendingRequest] | None:
    """The requests, with only what is still possible after `allocation`. None if one is left without an option."""
    narrowed = _keep_allowed_devices(allocation, requests)
    if allocation.compiled.large_claims and all(narrowed):
        narrowed = _drop_oversized_options(allocation, narrowed)
    while all(narrowed):
        before = narrowed
        narrowed = _keep_viable_match_values(allocation, narrowed)
        if narrowed == before:
            return narrowed
    return None


def requests_by_match_constraint(requests: Sequence[PendingRequest]) -> dict[int, list[int]]:
    """For each match constraint, the positions of the requests to which it applies whichever option they use."""
    positions = defaultdict(list)
    for position, request in enumerate(requests):
        for constraint in request[0].match_constraints:
            if len(request) == 1 or all(constraint in option.match_constraints for option in request):
                positions[constraint].append(position)
    return positions


def restrict(
    requests: Sequence[PendingRequest], devices_by_constraint: Mapping[int, int], settled: Container[int]
) -> list[PendingRequest]:
    """Limit the options under each match constraint to the given devices, and drop those left with too few.

    The constraints in `settled` are removed from the options, because all their remaining devices share a value.
    """

    def restricted(option: PendingOption) -> PendingOption:
        candidates = option.candidates
        for constraint in option.match_constraints:
            candidates &= devices_by_constraint.get(constraint, EVERYTHING)
        unsettled = tuple([constraint for constraint in option.match_constraints if constraint not in settled])
        if candidates == option.candidates and unsettled == option.match_constraints:
            return option
        return replace(option, candidates=candidates, match_constraints=unsettled)

    return [
        tuple([option for option in map(restricted, request) if option.candidates.bit_count() >= option.count])
        for request in requests
    ]


def _keep_allowed_devices(allocation: AllocationState, requests: Sequence[PendingRequest]) -> list[PendingRequest]:
    attributes = allocation.compiled.attributes
    common_values, excluded = allocation.common_values, allocation.excluded
    # Similar options share one answer, except with admin access, where the answer depends on the option's claim too.
    depends_on_claim = bool(allocation.taken_by)
    cache: dict[object, int] = {}
    narrowed = []
    for request in requests:
        kept = []
        for option in request:
            key: object = option.candidates, option.share_id
            for constraint in option.match_constraints + option.distinct_constraints:
                key = key, attributes[constraint], common_values.get(constraint), excluded.get(constraint)
            allowed = None if depends_on_claim else cache.get(key)
            if allowed is None:
                allowed = cache[key] = allocation.allowed(option, option.candidates)
            if allowed.bit_count() >= option.count:
                kept.append(option if allowed == option.candidates else replace(option, candidates=allowed))
        narrowed.append(tuple(kept))
    return narrowed


def _drop_oversized_options(allocation: AllocationState, requests: list[PendingRequest]) -> list[PendingRequest]:
    """Drop the options that would exceed their claim's limit even if its other requests used their smallest options."""
    smallest_counts = [min(option.count for option in request) for request in requests]
    smallest_claim_sizes = defaultdict(int, allocation.claim_sizes)
    for request, count in zip(requests, smallest_counts, strict=True):
        smallest_claim_sizes[request[0].claim] += count
    narrowed = []
    for request, count in zip(requests, smallest_counts, strict=True):
        used_by_others = smallest_claim_sizes[request[0].claim] - count
        narrowed.append(tuple(option for option in request if used_by_others + option.count <= MAX_DEVICES_PER_CLAIM))
    return narrowed


def _keep_viable_match_values(allocation: AllocationState, requests: list[PendingRequest]) -> list[PendingRequest]:
    """Keep only the devices that have a value with which their match constraint could still be met."""
    cache: dict[object, dict[int, int]] = {}
    devices_by_constraint = {}
    settled = set()
    for constraint, positions in requests_by_match_constraint(requests).items():
        needs = needs_of([requests[position] for position in positions])
        key = (allocation.compiled.attributes[constraint], allocation.possible_values(constraint), needs)
        if key not in cache:
            cache[key] = viable_values(allocation, constraint, needs)
        devices_by_value = cache[key]
        devices_by_constraint[constraint] = union(devices_by_value.values())
        if len(devices_by_value) == 1:
            settled.add(constraint)
    return restrict(requests, devices_by_constraint, settled) if devices_by_constraint else requests


def viable_values(allocation: AllocationState, match_constraint: int, needs: RequestNeeds) -> dict[int, int]:
    """The constraint's values that enough candidates have to meet the needs, each with all the devices that have it."""
    compiled = allocation.compiled
    compiled.progress.check_budget()
    devices_with = compiled.attributes[match_constraint].devices_with
    all_candidates = union(candidates for request in needs for _, candidates, _ in request)
    if compiled.has_admin or all_candidates & compiled.shareable:
        min_devices = 1  # One device may serve several of the requests.
    else:
        min_devices = sum([min([count for count, _, _ in request]) for request in needs])
    values = [
        value
        for value in set_bits(allocation.possible_values(match_constraint))
        if (devices_with[value] & all_candidates).bit_count() >= min_devices
    ]
    for request in needs:
        enough_for_an_option = {
            value
            for count, candidates, _ in request
            for value in values
            if (candidates & devices_with[value]).bit_count() >= count
        }
        values = [value for value in values if value in enough_for_an_option]
    return {value: devices_with[value] for value in values}
