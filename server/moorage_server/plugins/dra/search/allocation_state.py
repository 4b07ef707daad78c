"""The devices that a search has chosen so far, and which devices are still allowed as a result.

Sets of devices and of attribute values are bitmasks. A *resource* is a shared counter, or one capacity of a shareable
device. An *option* is one alternative (subrequest) of a request. The search backtracks by keeping an earlier copy.

A *shareable* device has allowMultipleAllocations, and a *share* is one allocation of it. An option's `share_id` stands
for how much capacity each of its shares takes, and is unrelated to Kubernetes' shareID.
"""

from __future__ import annotations

from moorage_server.plugins.dra.search.bitmasks import set_bits
from moorage_server.plugins.dra.search.compiled_problem import CompiledProblem, PendingOption


class AllocationState:
    __slots__ = (
        "claim_sizes",
        "common_values",
        "compiled",
        "excluded",
        "out_of_counters",
        "remaining",
        "shared",
        "taken",
        "taken_by",
    )

    def __init__(self, compiled: CompiledProblem, source: AllocationState | None = None) -> None:
        """An empty allocation, or a copy of `source`."""
        self.compiled = compiled
        self.remaining: list[int] = (source.remaining if source else compiled.resources).copy()
        """What is left of each resource."""
        self.taken: int = source.taken if source else 0
        """The unshareable devices that have been chosen."""
        self.taken_by: dict[tuple[int, bool], int] = source.taken_by.copy() if source else {}
        """The same devices by (claim, admin access). Filled in only if some request has admin access."""
        self.shared: int = source.shared if source else 0
        """The shareable devices of which a share has been chosen. They have already consumed their counters."""
        self.out_of_counters: int = source.out_of_counters if source else 0
        """The devices that need more of some counter than is left."""
        self.common_values: dict[int, int] = source.common_values.copy() if source else {}
        """For each matchAttribute constraint, the values that are still possible. No entry means all of them."""
        self.excluded: dict[int, int] = source.excluded.copy() if source else {}
        """For each distinctAttribute constraint, the devices that share a value with a chosen device."""
        self.claim_sizes: dict[int, int] = source.claim_sizes.copy() if source else {}
        """How many devices each claim has. Filled in only for claims that could exceed the limit."""
        if source is None:
            # Consuming nothing marks the devices whose counters are too low from the start.
            for counter in range(len(compiled.consumers)):
                self._consume(counter, 0)

    def copy(self) -> AllocationState:
        return AllocationState(self.compiled, self)

    def resource_key(self, devices: int) -> tuple[int, ...]:
        """A cache key that is equal for allocations that leave the same of these devices' resources."""
        return self.shared & devices, *[self.remaining[resource] for resource in self.compiled.resources_of(devices)]

    def possible_values(self, match_constraint: int) -> int:
        return self.common_values.get(match_constraint, self.compiled.attributes[match_constraint].all_values)

    def allowed(self, option: PendingOption, devices: int) -> int:
        """Those of `devices` that the option could take next."""
        compiled = self.compiled
        unavailable = self._taken_from(option) if compiled.has_admin else self.taken
        devices &= ~(unavailable | self.out_of_counters)
        for constraint in option.match_constraints:
            devices &= compiled.attributes[constraint].devices_with_any(self.possible_values(constraint))
        for constraint in option.distinct_constraints:
            devices &= compiled.attributes[constraint].all_devices & ~self.excluded.get(constraint, 0)
        if option.share_id:
            remaining, share_sizes = self.remaining, compiled.share_sizes[option.share_id]
            for device in set_bits(devices & compiled.shareable):
                first_resource = compiled.capacity_resources[device].start
                for resource, amount in enumerate(share_sizes.get(device, ()), first_resource):
                    if amount > remaining[resource]:
                        devices &= ~(1 << device)
        return devices

    def _taken_from(self, option: PendingOption) -> int:
        """The chosen devices that the option may not have. Two claims may have one if the later has admin access."""
        unavailable = 0
        for (claim, admin), devices in self.taken_by.items():
            later_has_admin = admin if claim > option.claim else option.admin
            if claim == option.claim or not later_has_admin:
                unavailable |= devices
        return unavailable

    def take(self, option: PendingOption, device: int) -> None:
        """Give the device, or a share of it, to the option. The device must be one that `allowed` returns."""
        compiled, bit = self.compiled, 1 << device
        compiled.progress.steps += 1
        consumed = () if self.shared & bit else compiled.consumes[device]
        if compiled.shareable & bit:
            self.shared |= bit
            for resource, amount in compiled.share(option.share_id, device):
                self.remaining[resource] -= amount
        else:
            self.taken |= bit
            if compiled.has_admin:
                owner = (option.claim, option.admin)
                self.taken_by[owner] = self.taken_by.get(owner, 0) | bit
        for counter, amount in consumed:
            self._consume(counter, amount)
        for constraint in option.match_constraints:
            values = compiled.attributes[constraint].values_of[device]
            self.common_values[constraint] = self.possible_values(constraint) & values
        for constraint in option.distinct_constraints:
            attribute = compiled.attributes[constraint]
            same_value = attribute.devices_with_any(attribute.values_of[device])
            self.excluded[constraint] = self.excluded.get(constraint, 0) | same_value
        if option.claim in compiled.large_claims:
            self.claim_sizes[option.claim] = self.claim_sizes.get(option.claim, 0) + 1

    def _consume(self, counter: int, amount: int) -> None:
        left = self.remaining[counter] - amount
        self.remaining[counter] = left
        if left < self.compiled.largest_consumption[counter]:
            for device, needed in self.compiled.consumers[counter]:
                if needed > left:
                    self.out_of_counters |= 1 << device
            self.out_of_counters &= ~self.shared
