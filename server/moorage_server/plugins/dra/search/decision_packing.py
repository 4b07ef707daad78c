"""Uses bin packing to suggest matchAttribute values and subrequests for many device requests at once.

A *decision* chooses such a value or subrequest, and each of its *outcomes* needs devices from one *region*: a set of
devices such as a NUMA node or a GPU model. With regions as bins and decisions as items, bin packing can show that, for
example, seven pods that each need most of a NUMA node do not fit on six. This is a relaxation of the device search: a
failure is a proof, but a success is only a suggestion. Sets of devices are bitmasks.

A *need* is (count, candidates, share id): so many devices out of a set. A *share* is one allocation of a device with
allowMultipleAllocations, and the share id stands for its size. A *resource* is a shared counter or a capacity.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import chain, islice

from moorage_server.plugins.dra.search.allocation_state import AllocationState
from moorage_server.plugins.dra.search.bin_packing import pack
from moorage_server.plugins.dra.search.bins import Bin, BinCache, Cost
from moorage_server.plugins.dra.search.bitmasks import EVERYTHING, merge_overlapping, set_bits, union
from moorage_server.plugins.dra.search.compiled_problem import CompiledProblem, PendingRequest
from moorage_server.plugins.dra.search.decisions import DecisionOutcome, OpenDecision, candidates_of, needs_within
from moorage_server.plugins.dra.search.propagation import DeviceNeed

MAX_FLEXIBLE_KINDS = 6
"""Requests that have nothing to decide but could use several regions are left out if they have more kinds than this."""

_DEVICE_COUNT = None
"""Stands in for a kind of resource where the number of devices or shares is what is measured."""


def pack_decisions(
    allocation: AllocationState,
    requests: Sequence[PendingRequest],
    decisions: list[OpenDecision],
    max_shares: dict[int, int],
    cache: BinCache,
) -> list[tuple[OpenDecision, DecisionOutcome]] | None:
    """A promising outcome for each decision. None proves that the requests cannot all be met.

    No request may have admin access. `max_shares` is the most shares that each shareable device can give out.
    """
    compiled = allocation.compiled
    # Similar decisions share their list of outcomes, and count as one kind of item.
    similar = defaultdict(list)
    for decision in decisions:
        similar[id(decision.outcomes)].append(decision)
    decisions_by_kind = list(similar.values())
    outcomes_by_kind = [group[0].outcomes for group in decisions_by_kind]
    item_counts = [len(group) for group in decisions_by_kind]
    regions = merge_overlapping(compiled.with_linked_devices(each.devices) for each in chain(*outcomes_by_kind))

    # Of the other requests, those that lie in one region reduce its capacity, and the rest become items too.
    other_needs = _needs_without_decision(compiled, requests, decisions, regions)
    if other_devices := candidates_of(other_needs) & ~union(regions):
        regions.append(other_devices)
    fixed: list[DeviceNeed] = []
    flexible: list[DeviceNeed] = []
    for count, candidates, share_id in other_needs:
        (fixed if _in_one_region(candidates, regions) else flexible).append((count, candidates, share_id))
    if len(flexible) <= MAX_FLEXIBLE_KINDS:
        for count, candidates, share_id in flexible:
            parts = [candidates & region for region in regions if candidates & region]
            outcomes_by_kind.append([DecisionOutcome(None, (), ((1, part, share_id),), part) for part in parts])
            item_counts.append(count)

    bins = []
    outcomes_by_region = []
    for region in regions:
        local_outcomes = [[each for each in outcomes if each.devices & region] for outcomes in outcomes_by_kind]
        local_fixed = [(count, candidates, share_id) for count, candidates, share_id in fixed if candidates & region]
        shares = tuple([max_shares.get(device) for device in set_bits(region & compiled.shareable)])
        key = (
            _region_bin,
            region,
            allocation.resource_key(region),
            shares,
            tuple(local_fixed),
            *map(tuple, local_outcomes),
        )
        bins.append(cache.get_or_make(key, partial(_region_bin, allocation, local_outcomes, local_fixed, max_shares)))
        outcomes_by_region.append(local_outcomes)
    if any(min(region_bin.capacities, default=0) < 0 for region_bin in bins):
        return None
    contents = pack(cache, bins, item_counts)
    if contents is None:
        return None
    return [
        (decisions_by_kind[kind].pop(0), local_outcomes[kind][way])
        for local_outcomes, items in zip(outcomes_by_region, contents, strict=True)
        for kind, way in items
        if kind < len(decisions_by_kind)
    ]


def _in_one_region(devices: int, regions: list[int]) -> bool:
    return any(not devices & ~region for region in regions)


def _needs_without_decision(
    compiled: CompiledProblem, requests: Sequence[PendingRequest], decisions: list[OpenDecision], regions: list[int]
) -> list[DeviceNeed]:
    """What the requests with nothing to decide need, added up where candidates and share sizes are the same."""
    in_decisions = {position for decision in decisions for position in decision.request_positions}
    counts: Counter[tuple[int, int]] = Counter()
    for position, request in enumerate(requests):
        if position in in_decisions:
            continue
        (option,) = request
        if option.distinct_constraints and _in_one_region(option.candidates, regions):
            for count, candidates, share_id in needs_within(compiled, [option], EVERYTHING):
                counts[candidates, share_id] += count
        else:
            counts[option.candidates, option.share_id] += option.count
    return [(count, candidates, share_id) for (candidates, share_id), count in counts.items()]


def _region_bin(
    allocation: AllocationState,
    outcomes_by_kind: list[list[DecisionOutcome]],
    fixed: list[DeviceNeed],
    max_shares: dict[int, int],
) -> Bin:
    """The bin for one region, with what the `fixed` needs use already subtracted.

    Each dimension measures one subset of the region's devices, by their number or by one kind of counter or capacity.
    A need is charged to the dimension if all its candidates lie in that subset.
    """
    allocation.compiled.progress.check_budget()
    # A user of the bin is either the fixed needs together, which come first, or one outcome.
    users = [fixed, *(outcome.needs for outcome in chain(*outcomes_by_kind))]
    least_use = {
        (candidates, share_id): _least_use(allocation.compiled, candidates, share_id)
        for _, candidates, share_id in chain(*users)
    }
    user_devices = [candidates_of(needs) for needs in users]
    all_devices = union(user_devices)

    # A dimension is identified by what it charges each user. Of those with equal charges, only the smallest matters.
    capacities: dict[tuple[int, ...], int] = {}
    labels: dict[tuple[int, ...], Hashable] = {}
    for subset in dict.fromkeys([all_devices, *user_devices, *(candidates for candidates, _ in least_use)]):
        uses_inside = [
            [(count, least_use[devices, share_id]) for count, devices, share_id in needs if not devices & ~subset]
            for needs in users
        ]
        for measure, available in _available(allocation, subset, max_shares).items():
            charges = tuple([sum([count * use.get(measure, 0) for count, use in uses]) for uses in uses_inside])
            if any(charges) and (charges not in capacities or available < capacities[charges]):
                capacities[charges] = available
                labels[charges] = (measure,) if subset == all_devices else (measure, charges[1:])

    def cost_for(user: int) -> Cost:
        return tuple([(dimension, charges[user]) for dimension, charges in enumerate(capacities) if charges[user]])

    outcome_costs = map(cost_for, range(1, len(users)))
    return Bin(
        capacities=tuple([available - charges[0] for charges, available in capacities.items()]),
        labels=tuple(labels.values()),
        ways=tuple([tuple(islice(outcome_costs, len(outcomes))) for outcomes in outcomes_by_kind]),
    )


def _available(allocation: AllocationState, devices: int, max_shares: dict[int, int]) -> dict[int | None, int]:
    """How many times these devices can be allocated, and how much they have left of each kind of resource."""
    compiled = allocation.compiled
    available: dict[int | None, int] = defaultdict(int)
    shares = sum(max_shares[device] for device in set_bits(devices & compiled.shareable))
    available[_DEVICE_COUNT] = (devices & ~compiled.shareable).bit_count() + shares
    for resource in compiled.resources_of(devices):
        available[compiled.resource_kinds[resource]] += max(allocation.remaining[resource], 0)
    return available


def _least_use(compiled: CompiledProblem, candidates: int, share_id: int) -> dict[int | None, int]:
    """How much of each kind of resource is used at least, whichever one of the candidates is taken."""
    if candidates & ~compiled.resource_users:
        return {_DEVICE_COUNT: 1}
    least: dict[int | None, int] | None = None
    for device in set_bits(candidates):
        used = compiled.share(share_id, device) if compiled.shareable >> device & 1 else compiled.consumes[device]
        by_kind: dict[int | None, int] = defaultdict(int)
        for resource, amount in used:
            by_kind[compiled.resource_kinds[resource]] += amount
        least = by_kind if least is None else {kind: min(amount, by_kind[kind]) for kind, amount in least.items()}
    return {**(least or {}), _DEVICE_COUNT: 1}
