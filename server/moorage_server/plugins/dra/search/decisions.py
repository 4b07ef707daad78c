"""The choices that the device search makes before it chooses devices, and the possible outcomes of each.

A *decision* chooses either the value of a matchAttribute constraint (such as which NUMA node), or which *option*
(subrequest) a request uses. The feasibility search lists them with `open_decisions`, and tries outcomes with
`apply_outcomes`. Sets of devices are bitmasks.

A *need* is (count, candidates, share id): so many devices out of a set. For devices with allowMultipleAllocations, the
share id stands for how much capacity is taken of each.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import chain, product
from math import prod
from typing import NamedTuple

from moorage_server.plugins.dra.search.allocation_state import AllocationState
from moorage_server.plugins.dra.search.bitmasks import EVERYTHING, union
from moorage_server.plugins.dra.search.compiled_problem import CompiledProblem, PendingOption, PendingRequest
from moorage_server.plugins.dra.search.propagation import (
    DeviceNeed,
    needs_of,
    requests_by_match_constraint,
    restrict,
    viable_values,
)

MAX_OPTION_COMBINATIONS = 8
"""If the requests under a match constraint have more combinations of options, its outcomes choose only the value."""


class DecisionOutcome(NamedTuple):
    """One way to make a decision."""

    value: int | None
    """The match constraint's value, or None if the decision has no constraint."""
    option_positions: tuple[int, ...]
    """For each of the decision's requests, the position of the chosen option. Empty if the options are left open."""
    needs: tuple[DeviceNeed, ...]
    """The least that the requests then need."""
    devices: int
    """All the candidates in `needs`."""


class OpenDecision(NamedTuple):
    match_constraint: int | None
    """None if the decision only chooses the option of one request."""
    request_positions: list[int]
    outcomes: list[DecisionOutcome]
    """Similar decisions share one list object, which is how other modules recognise them."""


def open_decisions(allocation: AllocationState, requests: Sequence[PendingRequest]) -> list[OpenDecision]:
    """The decisions that remain to be made for these requests. No request belongs to two of them."""
    compiled = allocation.compiled
    cache: dict[Hashable, list[DecisionOutcome]] = {}
    decisions = []
    for constraint, positions in _group_requests(requests):
        group = [requests[position] for position in positions]
        match_key = None
        if constraint is not None:
            match_key = (compiled.attributes[constraint], allocation.possible_values(constraint))
        key = (needs_of(group), _distinct_key(compiled, group), match_key)
        if key not in cache:
            cache[key] = _outcomes(allocation, constraint, group)
        decisions.append(OpenDecision(constraint, positions, cache[key]))
    return decisions


def _group_requests(requests: Sequence[PendingRequest]) -> list[tuple[int | None, list[int]]]:
    """The match constraint and the request positions of each decision. Constraints on more requests come first."""
    groups: list[tuple[int | None, list[int]]] = []
    grouped: set[int] = set()
    positions_under = requests_by_match_constraint(requests)
    for constraint in sorted(positions_under, key=lambda constraint: -len(positions_under[constraint])):
        if ungrouped := [position for position in positions_under[constraint] if position not in grouped]:
            groups.append((constraint, ungrouped))
            grouped.update(ungrouped)
    for position, request in enumerate(requests):
        if len(request) > 1 and position not in grouped:
            groups.append((None, [position]))
    return groups


def _distinct_key(compiled: CompiledProblem, requests: list[PendingRequest]) -> Hashable:
    """Which options share which distinct constraints. These are renumbered, so that similar claims get equal keys."""
    renumbered: dict[int, int] = {}
    key = []
    for position, option in enumerate(chain(*requests)):
        for constraint in option.distinct_constraints:
            key.append((position, compiled.attributes[constraint], renumbered.setdefault(constraint, len(renumbered))))
    return tuple(key)


def _outcomes(
    allocation: AllocationState, match_constraint: int | None, requests: list[PendingRequest]
) -> list[DecisionOutcome]:
    """Each pairing of a value with a choice of options, except those that clearly have too few devices."""
    compiled = allocation.compiled
    values: list[tuple[int | None, int]] = [(None, EVERYTHING)]
    if match_constraint is not None:
        values = [*viable_values(allocation, match_constraint, needs_of(requests)).items()]
    option_choices: dict[tuple[int, ...], list[PendingOption]] = {}
    if match_constraint is None or prod(map(len, requests)) <= MAX_OPTION_COMBINATIONS:
        for positions in product(*(range(len(request)) for request in requests)):
            option_choices[positions] = [request[at] for request, at in zip(requests, positions, strict=True)]
    else:
        option_choices[()] = [compiled.relaxed_option(request) for request in requests]
    outcomes = []
    for value, devices in values:
        for positions, options in option_choices.items():
            if needs := needs_within(compiled, options, devices):
                outcomes.append(DecisionOutcome(value, positions, needs, candidates_of(needs)))
    return outcomes


def needs_within(compiled: CompiledProblem, options: list[PendingOption], devices: int) -> tuple[DeviceNeed, ...]:
    """What the options need if they may use only these devices. Empty if there are clearly too few."""
    needs = []
    distinct_counts: dict[tuple[int, int, int], int] = defaultdict(int)
    for option in options:
        candidates = option.candidates & devices
        if candidates.bit_count() < option.count:
            return ()
        if option.distinct_constraints:
            distinct_counts[option.distinct_constraints[0], candidates, option.share_id] += option.count
        else:
            needs.append((option.count, candidates, option.share_id))
    for (constraint, candidates, share_id), count in distinct_counts.items():
        value_groups = [
            group & candidates for group in compiled.attributes[constraint].value_groups if group & candidates
        ]
        if len(value_groups) < count:
            return ()
        # Each device must come from a different group. So one can be anywhere, a second lies outside the largest group,
        # a third outside the largest two, and so on.
        value_groups.sort(key=int.bit_count)
        for left_out in range(count):
            needs.append((1, union(value_groups[: len(value_groups) - left_out]), share_id))
    return tuple(needs)


def candidates_of(needs: Sequence[DeviceNeed]) -> int:
    return union([candidates for _, candidates, _ in needs])


def apply_outcomes(
    allocation: AllocationState,
    requests: Sequence[PendingRequest],
    chosen: Sequence[tuple[OpenDecision, DecisionOutcome]],
) -> list[PendingRequest]:
    """The requests, limited to the chosen options and to devices with the chosen values."""
    decided = list(requests)
    devices_by_constraint = {}
    for decision, outcome in chosen:
        for position, option_position in zip(decision.request_positions, outcome.option_positions, strict=False):
            decided[position] = (requests[position][option_position],)
        constraint = decision.match_constraint
        if constraint is not None and outcome.value is not None:
            devices_by_constraint[constraint] = allocation.compiled.attributes[constraint].devices_with[outcome.value]
    return restrict(decided, devices_by_constraint, settled=devices_by_constraint)
