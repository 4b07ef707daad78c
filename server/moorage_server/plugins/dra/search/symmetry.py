"""Symmetry breaking for the device search: finds devices, options and decisions that are interchangeable.

When a choice has failed, the same choice with an interchangeable device or request would fail too, so the search rules
them all out at once. An *option* is one alternative (subrequest) of a request. A *decision* chooses a request's option
or a matchAttribute constraint's value. Sets of devices are bitmasks.

A *shareable* device has allowMultipleAllocations, and a *share* is one allocation of it. An option's `share_id` stands
for how much capacity each of its shares takes, and is unrelated to Kubernetes' shareID.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from moorage_server.plugins.dra.search.allocation_state import AllocationState
from moorage_server.plugins.dra.search.bitmasks import set_bits, union
from moorage_server.plugins.dra.search.compiled_problem import CompiledProblem, PendingOption, PendingRequest
from moorage_server.plugins.dra.search.decisions import OpenDecision


def equivalent_devices(allocation: AllocationState, options: Sequence[PendingOption], device: int) -> int:
    """This device, and those that none of the options can tell from it. No option may have a match constraint."""
    compiled = allocation.compiled
    in_same_sets = (1 << compiled.device_count) - 1
    # Keep the devices that are inside each of these sets if this device is, and outside it otherwise.
    for mask in (compiled.shareable, allocation.shared, *(option.candidates for option in options)):
        in_same_sets &= mask if mask >> device & 1 else ~mask
    attributes = {compiled.attributes[constraint] for option in options for constraint in option.distinct_constraints}
    share_ids = {option.share_id for option in options}

    def properties(of_device: int) -> tuple[object, ...]:
        return (
            compiled.consumes[of_device],
            [attribute.values_of[of_device] for attribute in attributes],
            [allocation.remaining[resource] for resource in compiled.capacity_resources[of_device]],
            [compiled.share_sizes[share_id].get(of_device) for share_id in share_ids],
        )

    expected = properties(device)
    return union(1 << other for other in set_bits(in_same_sets) if properties(other) == expected)


def options_are_equivalent(compiled: CompiledProblem, one: PendingOption, other: PendingOption) -> bool:
    """Whether the two could swap all their devices. Neither may have a match constraint."""
    if compiled.has_admin and (one.claim, one.admin) != (other.claim, other.admin):
        return False
    return (
        one.count == other.count
        and one.candidates == other.candidates
        and one.share_id == other.share_id
        and one.distinct_constraints == other.distinct_constraints
    )


def equivalent_decisions(
    allocation: AllocationState,
    requests: Sequence[PendingRequest],
    decisions: Sequence[OpenDecision],
    decision: OpenDecision,
) -> list[OpenDecision]:
    """This decision, and those whose requests could swap all their devices with its requests."""
    compiled = allocation.compiled
    requests_using: Counter[int] = Counter()
    for request in requests:
        requests_using.update({constraint for option in request for constraint in option.match_constraints})

    def properties(of_decision: OpenDecision) -> object:
        own_constraint, positions = of_decision.match_constraint, of_decision.request_positions
        if own_constraint is not None and requests_using[own_constraint] > len(positions):
            # The constraint affects requests outside the decision too, so the decision equals only itself.
            return positions
        return [
            (
                [None if constraint == own_constraint else constraint for constraint in option.match_constraints],
                option.distinct_constraints,
                (option.claim, option.admin) if compiled.has_admin else None,
                option.claim if option.claim in compiled.large_claims else None,
            )
            for position in positions
            for option in requests[position]
        ]

    # Decisions share one list of outcomes only if their counts, candidates and share sizes are the same.
    expected = properties(decision)
    return [other for other in decisions if other.outcomes is decision.outcomes and properties(other) == expected]
