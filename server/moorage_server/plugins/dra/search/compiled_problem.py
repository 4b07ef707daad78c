"""A device allocation problem, converted to bitmasks and lookup tables once so that the search can query it quickly.

Devices are numbered, and a set of devices is an integer in which bit N stands for device N. Sets of attribute values
work the same way. Shared counters and the capacities of shareable devices are both amounts that get used up, so they
are numbered together and called *resources*. An *option* is one alternative (subrequest) of a request.

A *shareable* device has allowMultipleAllocations, and a *share* is one allocation of it. An option's `share_id` stands
for how much capacity each of its shares takes, and is unrelated to Kubernetes' shareID.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from msgspec.structs import replace

from moorage_server.model.base import Value
from moorage_server.plugins.dra.search.bitmasks import lowest_bit, merge_overlapping, set_bits, union
from moorage_server.plugins.dra.search.problem import MAX_DEVICES_PER_CLAIM, Option, SearchProblem
from moorage_server.plugins.dra.search.progress import SearchProgress

MAX_CACHED_MASKS = 4096
MAX_BLOCK_SIZE = 40
"""The most devices in one of CompiledProblem.blocks. A GPU has about half as many possible partitions."""
MAX_NARROW_CONSUMERS = 12
"""A counter that more devices consume is one of CompiledProblem.wide_counters."""


class PendingOption(Value, frozen=True):
    """What an option still needs at some point in the search: `count` more devices out of `candidates`."""

    request_index: int
    option_index: int
    count: int
    candidates: int
    """A bitmask of devices."""
    share_id: int
    """An index into CompiledProblem.share_sizes. 0 means that the option uses no capacity."""
    match_constraints: tuple[int, ...]
    distinct_constraints: tuple[int, ...]
    claim: int
    """Claims are numbered in the order of their requests."""
    admin: bool

    def after_taking(self, device: int) -> PendingOption:
        return replace(self, count=self.count - 1, candidates=self.candidates & ~(1 << device))


PendingRequest = tuple[PendingOption, ...]
"""The options that a request still has. One of them must be met."""


class ConstraintAttribute:
    """The device attribute that a constraint compares. Constraints on the same attribute share one instance."""

    def __init__(self, values_by_device: Sequence[frozenset[int]]) -> None:
        bit_of = {value: bit for bit, value in enumerate(sorted(frozenset().union(*values_by_device)))}
        self.values_of = [union(1 << bit_of[value] for value in values) for values in values_by_device]
        """For each device, its values. It has several if the attribute is a list."""
        self.all_values = (1 << len(bit_of)) - 1
        self.devices_with = [0] * len(bit_of)
        """For each value, the devices that have it."""
        for device, values in enumerate(values_by_device):
            for value in values:
                self.devices_with[bit_of[value]] |= 1 << device
        self.all_devices = union(self.devices_with)
        """The devices that have the attribute."""
        self.has_lists = any(len(values) > 1 for values in values_by_device)

    def devices_with_any(self, values: int) -> int:
        if values == self.all_values:
            return self.all_devices
        return union(self.devices_with[value] for value in set_bits(values))

    @cached_property
    def value_groups(self) -> list[int]:
        """Disjoint sets of devices that share a value. A distinct constraint allows at most one device from each."""
        if not self.has_lists:
            return self.devices_with
        groups = []
        ungrouped = self.all_devices
        while ungrouped:
            largest = max((devices & ungrouped for devices in self.devices_with), key=int.bit_count)
            groups.append(largest)
            ungrouped &= ~largest
        return groups


class CompiledProblem:
    """Everything that stays the same during one search."""

    def __init__(self, problem: SearchProblem, progress: SearchProgress) -> None:
        self.progress = progress
        self.device_count = len(problem.devices)
        self.shareable = union(1 << device for device, spec in enumerate(problem.devices) if spec.shareable)
        self._read_counters(problem)
        self._read_resources(problem)
        self._read_constraints(problem)
        self._read_requests(problem)

    def _read_counters(self, problem: SearchProblem) -> None:
        self.consumes = [spec.consumes_counters for spec in problem.devices]
        """For each device, the (counter, amount) pairs that it consumes."""
        self.consumers: list[list[tuple[int, int]]] = [[] for _ in problem.counters]
        """For each counter, the (device, amount) pairs that consume it."""
        for device, consumed in enumerate(self.consumes):
            for counter, amount in consumed:
                self.consumers[counter].append((device, amount))
        self.consumer_masks = [union(1 << device for device, _ in consumers) for consumers in self.consumers]
        self.largest_consumption = [max((amount for _, amount in pairs), default=0) for pairs in self.consumers]
        self._linked_by_counters = merge_overlapping(mask for mask in self.consumer_masks if mask)

    def _read_resources(self, problem: SearchProblem) -> None:
        self.resource_users = self.shareable | union(self.consumer_masks)
        """The devices that are shareable or consume counters."""
        self.resources = list(problem.counters)
        """The amount of each resource at the start. The counters come first, and keep their numbers."""
        self.resource_kinds = self.largest_consumption.copy()
        """Equal for resources that probably measure the same thing, such as the memory of two GPUs.

        Counters are compared by their largest consumption, and capacities by their position on the device. A wrong
        guess only makes a bound weaker.
        """
        self.capacity_resources: list[range] = []
        """For each device, the resource numbers of its capacities."""
        for spec in problem.devices:
            capacities = spec.capacity if spec.shareable else ()
            self.capacity_resources.append(range(len(self.resources), len(self.resources) + len(capacities)))
            self.resources += capacities
            # Negative numbers keep the kinds of capacities apart from those of counters.
            self.resource_kinds += [-1 - position for position in range(len(capacities))]
        self._resources_of: dict[int, list[int]] = {}

    def _read_constraints(self, problem: SearchProblem) -> None:
        known: dict[tuple[frozenset[int], ...], ConstraintAttribute] = {}
        self.attributes: list[ConstraintAttribute] = []
        """For each constraint, the attribute that it compares."""
        for constraint in problem.constraints:
            self.progress.check_budget()
            if constraint.values not in known:
                known[constraint.values] = ConstraintAttribute(constraint.values)
            self.attributes.append(known[constraint.values])

    def _read_requests(self, problem: SearchProblem) -> None:
        self.share_sizes: list[dict[int, tuple[int, ...]]] = [{}]
        """By share id and then by device, how much of each capacity one share takes."""
        self._share_ids: dict[tuple[tuple[int, tuple[int, ...]], ...], int] = {(): 0}
        self.requests: list[PendingRequest] = []
        claims: dict[int, int] = {}
        known: dict[tuple[object, ...], tuple[int, int]] = {}
        for request_index, request in enumerate(problem.requests):
            self.progress.check_budget()
            claim = claims.setdefault(request.claim, len(claims))
            options = []
            for option_index, option in enumerate(request.options):
                if not 0 < option.count <= MAX_DEVICES_PER_CLAIM:
                    continue
                key = (option.candidates, option.needs)
                if key not in known:
                    known[key] = union(1 << device for device in option.candidates), self._read_share_sizes(option)
                candidates, share_id = known[key]
                pending = PendingOption(
                    request_index=request_index,
                    option_index=option_index,
                    count=option.count,
                    candidates=candidates,
                    share_id=share_id,
                    match_constraints=tuple(c for c in option.constraints if not problem.constraints[c].distinct),
                    distinct_constraints=tuple(c for c in option.constraints if problem.constraints[c].distinct),
                    claim=claim,
                    admin=bool(option.admin),
                )
                options.append(pending)
            self.requests.append(tuple(options))
        self.has_admin = any(option.admin for request in self.requests for option in request)
        self.large_claims = _large_claims(self.requests)
        """The claims that would exceed MAX_DEVICES_PER_CLAIM with some choice of options."""

    def _read_share_sizes(self, option: Option) -> int:
        pairs = zip(option.candidates, option.needs, strict=False)
        return self._share_id({device: size for device, size in pairs if size and self.shareable >> device & 1})

    def _share_id(self, sizes: dict[int, tuple[int, ...]]) -> int:
        """Equal share sizes get the same id, so that options can be compared quickly."""
        share_id = self._share_ids.setdefault(tuple(sorted(sizes.items())), len(self.share_sizes))
        if share_id == len(self.share_sizes):
            self.share_sizes.append(sizes)
        return share_id

    def share(self, share_id: int, device: int) -> Iterable[tuple[int, int]]:
        """The (resource, amount) pairs that one share of the device takes."""
        return zip(self.capacity_resources[device], self.share_sizes[share_id].get(device, ()), strict=False)

    def with_linked_devices(self, devices: int) -> int:
        """These devices, and all that compete with them for counters, directly or through other devices."""
        if not devices & self.resource_users:
            return devices
        return devices | union(linked for linked in self._linked_by_counters if linked & devices)

    def resources_of(self, devices: int) -> list[int]:
        """The counters and capacities that any of these devices uses."""
        devices &= self.resource_users
        if not devices:
            return []
        if devices not in self._resources_of:
            if len(self._resources_of) == MAX_CACHED_MASKS:
                self._resources_of.clear()
            resources = [counter for counter, consumers in enumerate(self.consumer_masks) if consumers & devices]
            for device in set_bits(devices & self.shareable):
                resources += self.capacity_resources[device]
            self._resources_of[devices] = resources
        return self._resources_of[devices]

    def relaxed_option(self, request: PendingRequest) -> PendingOption:
        """One option that asks for no more than any of the request's options. If it cannot be met, none of them can."""
        first = request[0]
        if len(request) == 1:
            return first
        candidates = union(option.candidates for option in request)
        share_id = first.share_id
        if any(option.share_id != share_id for option in request):
            smallest = {}
            for device in set_bits(candidates & self.shareable):
                accepting = [option for option in request if option.candidates >> device & 1]
                sizes = [self.share_sizes[option.share_id].get(device, ()) for option in accepting]
                smallest[device] = tuple(map(min, zip(*sizes, strict=False)))
            share_id = self._share_id(smallest)
        matches = [c for c in first.match_constraints if all(c in each.match_constraints for each in request)]
        distinct = [c for c in first.distinct_constraints if all(c in each.distinct_constraints for each in request)]
        return replace(
            first,
            count=min(option.count for option in request),
            candidates=candidates,
            share_id=share_id,
            match_constraints=tuple(matches),
            distinct_constraints=tuple(distinct),
            admin=any(option.admin for option in request),
        )

    def easiest_options(self, request: PendingRequest) -> PendingRequest:
        """Drop each option that is at least as hard as another. This does not change whether a solution exists."""
        kept: list[PendingOption] = []
        for option in request:
            if not any(self._is_no_harder(other, option) for other in kept):
                kept = [other for other in kept if not self._is_no_harder(option, other)]
                kept.append(option)
        return tuple(kept)

    def _is_no_harder(self, one: PendingOption, other: PendingOption) -> bool:
        """Whether `one` can be met wherever `other` can."""
        if one.count > other.count or other.candidates & ~one.candidates or one.admin != other.admin:
            return False
        constraints = {*one.match_constraints, *one.distinct_constraints}
        if not constraints <= {*other.match_constraints, *other.distinct_constraints}:
            return False
        for device in set_bits(other.candidates & self.shareable):
            other_share = dict(self.share(other.share_id, device))
            for resource, amount in self.share(one.share_id, device):
                if resource not in other_share or amount > other_share[resource]:
                    return False
        return True

    @cached_property
    def blocks(self) -> list[int]:
        """Small, disjoint sets of devices that share resources, such as one GPU's partitions or one shareable device.

        Bin packing treats each block as a bin.
        """
        blocks = [1 << device for device in set_bits(self.resource_users)]
        for consumers in sorted(dict.fromkeys(filter(None, self.consumer_masks)), key=int.bit_count):
            self.progress.check_budget()
            merged = union(block for block in blocks if block & consumers)
            if merged.bit_count() <= MAX_BLOCK_SIZE:
                blocks = [block for block in blocks if not block & consumers]
                blocks.append(merged)
        return sorted(blocks)

    @cached_property
    def wide_counters(self) -> list[int]:
        """The counters that bin packing may fail to enforce, because they span blocks or have too many consumers."""
        block_of = {device: block for block in self.blocks for device in set_bits(block)}
        wide = []
        for counter, consumers in enumerate(self.consumer_masks):
            spans_blocks = consumers and consumers & ~block_of[lowest_bit(consumers)]
            if spans_blocks or consumers.bit_count() > MAX_NARROW_CONSUMERS:
                wide.append(counter)
        return wide


def _large_claims(requests: Sequence[PendingRequest]) -> set[int]:
    largest_size: dict[int, int] = defaultdict(int)
    for request in requests:
        if request:
            largest_size[request[0].claim] += max(option.count for option in request)
    return {claim for claim, size in largest_size.items() if size > MAX_DEVICES_PER_CLAIM}
