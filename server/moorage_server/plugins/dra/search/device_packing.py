"""Uses bin packing to check whether requests fit within shared counters and the capacity of shareable devices.

Each *block* of devices (such as the partitions of one GPU, or one shareable device) becomes a bin, and each device that
is asked for becomes an item. This is a relaxation of the device search: a failure is a proof, but a success may be only
a suggestion. An *option* is one alternative (subrequest) of a request. Sets of devices are bitmasks.

A *shareable* device has allowMultipleAllocations, and a *share* is one allocation of it. An option's `share_id` stands
for how much capacity each of its shares takes, and is unrelated to Kubernetes' shareID. A bin has a *dimension* for
each limit, and an item has one or more *ways* to go into it, each with its own cost.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from moorage_server.plugins.dra.search.allocation_state import AllocationState
from moorage_server.plugins.dra.search.bin_packing import pack
from moorage_server.plugins.dra.search.bins import Bin, BinCache, Cost
from moorage_server.plugins.dra.search.bitmasks import partition, set_bits, union
from moorage_server.plugins.dra.search.compiled_problem import CompiledProblem, ConstraintAttribute, PendingOption

_UNLIMITED_SHARES = 1 << 20


class _DistinctGroup(NamedTuple):
    """Similar distinctAttribute constraints, such as those of a gang's pods. Together they use a value `size` times."""

    number: int
    attribute: ConstraintAttribute
    size: int


class _ItemKind(NamedTuple):
    """What some options have in common, so that the devices they ask for are interchangeable items."""

    candidates: int
    share_id: int
    shares_per_option: int
    """Each option's count if some candidates are shareable, since it must not get one twice. Otherwise 1."""
    distinct_groups: tuple[_DistinctGroup, ...]


_OptionsByKind = dict[_ItemKind, list[int]]
"""The positions of the options of each kind."""


def wide_counters_suffice(allocation: AllocationState, options: Sequence[PendingOption]) -> bool:
    """Whether the counters that bin packing may miss, such as a node's power budget, cover the cheapest devices."""
    compiled = allocation.compiled
    counts: Counter[int] = Counter()
    for option in options:
        if not option.candidates & compiled.shareable:
            counts[option.candidates] += option.count
    all_candidates = union(counts)
    for counter in compiled.wide_counters:
        if not compiled.consumer_masks[counter] & all_candidates:
            continue
        # Either estimate can be the higher: one for each set of candidates, or one for all of them together.
        separately = sum(_least_consumed(compiled, counter, candidates, count) for candidates, count in counts.items())
        together = _least_consumed(compiled, counter, all_candidates, counts.total())
        if max(separately, together) > allocation.remaining[counter]:
            return False
    return True


def _least_consumed(compiled: CompiledProblem, counter: int, candidates: int, count: int) -> int:
    """The least that any `count` of the candidates consume of the counter."""
    consuming = count - (candidates & ~compiled.consumer_masks[counter]).bit_count()
    if consuming <= 0:
        return 0
    compiled.progress.check_budget()
    amounts = sorted([amount for device, amount in compiled.consumers[counter] if candidates >> device & 1])
    return sum(amounts[:consuming])


def pack_options(allocation: AllocationState, options: Sequence[PendingOption], cache: BinCache) -> list[int] | None:
    """Devices for each option, with no unshareable device used twice. None proves that they cannot all be met.

    The answer may break the rules if counters span blocks, or if distinct constraints are involved.
    """
    compiled = allocation.compiled
    kinds = _group_by_kind(compiled, options)
    block_bins = [_cached_block_bin(allocation, block, kinds, cache) for block in _blocks(compiled, kinds)]
    item_counts = [sum(options[position].count for position in positions) for positions in kinds.values()]
    contents = pack(cache, [block_bin.bin for block_bin in block_bins], item_counts)
    if contents is None:
        return None

    devices_by_kind: list[list[int]] = [[] for _ in kinds]
    for block_bin, items in zip(block_bins, contents, strict=True):
        taken = 0
        for kind, way in sorted(items):
            device = next(device for device in block_bin.devices[kind][way] if not taken >> device & 1)
            # A shareable device stays available to the next item.
            taken |= (1 << device) & ~compiled.shareable
            devices_by_kind[kind].append(device)

    chosen = [0] * len(options)
    for positions, devices in zip(kinds.values(), devices_by_kind, strict=True):
        # Keep the shares of one device together and hand them out round-robin, so that they go to different options.
        last_index = {device: index for index, device in enumerate(devices)}
        devices.sort(key=last_index.__getitem__)
        slots = sorted((round_, position) for position in positions for round_ in range(options[position].count))
        for (_, position), device in zip(slots, devices, strict=True):
            chosen[position] |= 1 << device
    return chosen


def _group_by_kind(compiled: CompiledProblem, options: Sequence[PendingOption]) -> _OptionsByKind:
    needs_under = defaultdict(list)
    for option in options:
        for constraint in option.distinct_constraints:
            needs_under[constraint].append((option.count, option.candidates, option.share_id))
    similar_constraints = defaultdict(list)
    for constraint, needs in needs_under.items():
        similar_constraints[compiled.attributes[constraint], *sorted(needs)].append(constraint)
    group_of = {}
    for number, constraints in enumerate(similar_constraints.values()):
        for constraint in constraints:
            group_of[constraint] = _DistinctGroup(number, compiled.attributes[constraint], len(constraints))

    kinds = defaultdict(list)
    for position, option in enumerate(options):
        shares_per_option = option.count if option.candidates & compiled.shareable else 1
        distinct_groups = tuple(group_of[constraint] for constraint in option.distinct_constraints)
        kinds[_ItemKind(option.candidates, option.share_id, shares_per_option, distinct_groups)].append(position)
    return kinds


def _blocks(compiled: CompiledProblem, kinds: _OptionsByKind) -> list[int]:
    """The devices of each bin. Those with neither counters nor capacity are grouped if they are interchangeable."""
    all_candidates = union(kind.candidates for kind in kinds)
    distinguishing = [kind.candidates for kind in kinds]
    for attribute in dict.fromkeys(group.attribute for kind in kinds for group in kind.distinct_groups):
        distinguishing += attribute.devices_with
    blocks = [block & all_candidates for block in compiled.blocks if block & all_candidates]
    return blocks + partition(all_candidates & ~compiled.resource_users, distinguishing)


def _cached_block_bin(allocation: AllocationState, block: int, kinds: _OptionsByKind, cache: BinCache) -> _BlockBin:
    kind_keys = [
        (
            kind.candidates & block,
            kind.share_id,
            kind.distinct_groups,
            len(options) if kind.shares_per_option > 1 else 0,
        )
        for kind, options in kinds.items()
    ]
    key = (_BlockBin, block, allocation.resource_key(block), *kind_keys)
    return cache.get_or_make(key, lambda: _BlockBin(allocation, block, kinds))


class _BlockBin:
    """Builds the bin for one block. Dimensions are numbered as they are first used, so similar GPUs give equal bins."""

    def __init__(self, allocation: AllocationState, block: int, kinds: _OptionsByKind) -> None:
        allocation.compiled.progress.check_budget()
        self._allocation = allocation
        self._dimensions: dict[Hashable, int] = {}
        self._capacities: list[int] = []
        self._labels: list[Hashable] = []
        self.devices: list[list[list[int]]] = [[] for _ in kinds]
        """By kind of item and by way of adding it to the bin, the interchangeable devices of which it takes one."""
        ways: list[list[Cost]] = [[] for _ in kinds]
        for devices in self._interchangeable_devices(block, list(kinds)):
            for kind_index, (kind, positions) in enumerate(kinds.items()):
                if kind.candidates >> devices[0] & 1:
                    costs = self._costs(kind, len(positions), devices)
                    ways[kind_index] += costs
                    self.devices[kind_index] += [devices] * len(costs)
        self.bin = Bin(tuple(self._capacities), tuple(self._labels), tuple(map(tuple, ways)))

    def _interchangeable_devices(self, block: int, kinds: list[_ItemKind]) -> list[list[int]]:
        compiled = self._allocation.compiled
        if block.bit_count() == 1:
            return [set_bits(block)]
        attributes = [group.attribute for kind in kinds for group in kind.distinct_groups]
        groups = defaultdict(list)
        for part in partition(block, [kind.candidates for kind in kinds]):
            for device in set_bits(part):
                # A shareable device has capacities of its own, so it is never grouped with another.
                identity = device if compiled.shareable >> device & 1 else None
                values = [attribute.values_of[device] for attribute in attributes]
                groups[part, identity, compiled.consumes[device], *values].append(device)
        return list(groups.values())

    def _dimension(self, name: Hashable, capacity: int, label: Hashable = None) -> int:
        """The number of the dimension with this name, which is added if it is new."""
        if name not in self._dimensions:
            self._dimensions[name] = len(self._capacities)
            self._capacities.append(capacity)
            self._labels.append(label)
        return self._dimensions[name]

    def _resource_costs(self, amounts: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
        """Convert (counter or capacity, amount) pairs to (dimension, amount) pairs."""
        remaining, labels = self._allocation.remaining, self._allocation.compiled.resource_kinds
        return [(self._dimension(each, remaining[each], labels[each]), amount) for each, amount in amounts]

    def _costs(self, kind: _ItemKind, option_count: int, devices: list[int]) -> list[Cost]:
        """The cost of each way in which an item of this kind can take one of these interchangeable devices."""
        compiled, device = self._allocation.compiled, devices[0]
        cost = [
            (self._dimension((group.number, value), capacity=group.size), 1)
            for group in kind.distinct_groups
            for value in set_bits(group.attribute.values_of[device])
        ]
        already_shared = self._allocation.shared >> device & 1
        counter_cost = [] if already_shared else self._resource_costs(compiled.consumes[device])
        if not compiled.shareable >> device & 1:
            device_count = self._dimension(("devices", device), capacity=len(devices), label="devices")
            return [(*cost, *counter_cost, (device_count, 1))]
        cost += self._resource_costs(compiled.share(kind.share_id, device))
        if kind.shares_per_option > 1:
            # Each option may have only one share of the device.
            cost.append((self._dimension((kind, device), capacity=option_count), 1))
        if not counter_cost:
            return [tuple(cost)]
        # Only the first share consumes the counters. Later shares use a dimension that starts at zero, and that the
        # first share raises through a negative cost, so they are possible only after it.
        first = self._dimension(("first share", device), capacity=1)
        later = self._dimension(("later shares", device), capacity=0)
        return [(*cost, *counter_cost, (first, 1), (later, -_UNLIMITED_SHARES)), (*cost, (later, 1))]
