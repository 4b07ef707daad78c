"""Counts, for `moorage check`, what ResourceClaims use of DRA devices, their capacities and their shared counters.

A claim's allocation is either in its status, or so far only in a *hold*: Moorage's record of what it has reserved for
a pod.

The purpose is to find a device that was given out twice. Each use is added to `UsageTotals`, which reports whatever
exceeds its limit, by default 1. The *user* is the claim or hold that such a report names. Uses with the same
`shared_as` value count once. A *share* is one allocation of a device that allows multiple allocations.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from moorage_server.admin.cluster_records import ClusterRecords
from moorage_server.admin.placed_pods import PodOnNode
from moorage_server.admin.usage import ResourceUser, UsageTotals, UserStatus
from moorage_server.model.claims import Allocation, DeviceResult, ResourceClaim
from moorage_server.model.quantity import Quantity
from moorage_server.model.slices import ResourceSlice


class _PublishedPool:
    """The devices and shared counters in the newest generation of a pool's slices."""

    def __init__(self, slices: Sequence[ResourceSlice]) -> None:
        generation = max((each.generation for each in slices), default=0)
        newest = [each for each in slices if each.generation == generation]
        self.devices = {device.name: device for each in newest for device in each.devices}
        self.counters: dict[tuple[str, str], int] = {}
        for resource_slice in newest:
            for counter_set, totals in resource_slice.counter_sets:
                self.counters.update(((counter_set, name), total) for name, total in totals)


def count_device_use(records: ClusterRecords, pods: Sequence[PodOnNode], usage: UsageTotals) -> None:
    slices_by_pool: defaultdict[tuple[str, str], list[ResourceSlice]] = defaultdict(list)
    for resource_slice in records.objects(ResourceSlice).values():
        slices_by_pool[resource_slice.driver, resource_slice.pool].append(resource_slice)
    pools = {key: _PublishedPool(slices) for key, slices in slices_by_pool.items()}
    # An allocation may name a pool that has no slices any more. Its devices must still not be given out twice.
    empty_pool = _PublishedPool(())
    for claim, allocation, user in _allocations(records, pods):
        # All the holds that share a claim must have the same devices for it. Each different set is one more use.
        devices = frozenset((result.driver, result.pool, result.device) for result in allocation.results)
        usage.add(f"the allocation of claim {claim}", user, shared_as=devices)
        for index, result in enumerate(allocation.results):
            if not result.admin:
                pool = pools.get((result.driver, result.pool), empty_pool)
                _count_device(result, claim, index, pool, user, usage)
                _count_counters(result, f"{claim}/{index}", pool, user, usage)


def _allocations(records: ClusterRecords, pods: Sequence[PodOnNode]) -> Iterator[tuple[str, Allocation, ResourceUser]]:
    """Each claim's key and allocation: the one in its status or, failing that, the one in each of its holds."""
    victims = (victim for hold in records.holds if not hold.displaced for victim in hold.victims)
    claims_of_victims = {key for victim in victims for key in victim.claims}
    observed = {key: claim.allocation for key, claim in records.objects(ResourceClaim).items() if claim.allocation}
    for key, allocation in observed.items():
        status = UserStatus.VICTIM if key in claims_of_victims else UserStatus.OBSERVED
        yield key, allocation, ResourceUser(f"claim {key}", status)
    for placed in pods:
        for held in placed.hold.claims if placed.hold else ():
            if held.reserves_devices and held.key not in observed:
                yield held.key, held.allocation, placed.user


def _count_device(
    result: DeviceResult, claim: str, index: int, pool: _PublishedPool, user: ResourceUser, usage: UsageTotals
) -> None:
    """`result` is at position `index` in the allocation of `claim`."""
    device = pool.devices.get(result.device)
    subject = f"device {result.driver}/{result.pool}/{result.device}"
    is_share = bool(result.share_id) and (device is None or device.shareable)
    # A device can serve either one claim or any number of shares, so all its shares count as one use.
    usage.add(subject, user, shared_as="its shares" if is_share else claim)
    capacities = dict(device.capacity) if device and is_share else {}
    domain = f"{result.driver}/"
    for written, amount in result.consumed:
        # The result and the slice may each leave out the driver's domain.
        bare = written.removeprefix(domain)
        if name := next((each for each in (domain + bare, bare) if each in capacities), None):
            limit = capacities[name].value.nanos
            usage.add(
                f"{name} of {subject}", user, amount, limit=limit, shared_as=(claim, index), format_amount=_as_quantity
            )


def _count_counters(
    result: DeviceResult, share: str, pool: _PublishedPool, user: ResourceUser, usage: UsageTotals
) -> None:
    """`share` identifies the result among those of all claims."""
    consumed = result.counters
    if consumed is None:
        # The allocation does not record what the device consumes, so take it from the slice.
        device = pool.devices.get(result.device)
        by_set = device.consumes if device else ()
        consumed = tuple((counter_set, name, amount) for counter_set, amounts in by_set for name, amount in amounts)
    # A device consumes its fixed counters once, however many shares it has. Each share has its own consumedCounters.
    uses = [(each, result.device) for each in consumed] + [(each, share) for each in result.consumed_counters]
    for (counter_set, name, amount), counted_once_for in uses:
        if (total := pool.counters.get((counter_set, name))) is not None:
            subject = f"counter {counter_set}/{name} of pool {result.driver}/{result.pool}"
            usage.add(subject, user, amount, limit=total, shared_as=counted_once_for, format_amount=_as_quantity)


def _as_quantity(nanos: int) -> str:
    """An amount in billionths, written as a Kubernetes quantity."""
    return str(Quantity(nanos))
