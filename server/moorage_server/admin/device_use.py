"""What claims take of devices, of their capacities and of their pools' counters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from moorage_server.admin.contents import Contents
from moorage_server.admin.ledger import Ledger, Standing, Taker
from moorage_server.admin.placed_pods import Tenant
from moorage_server.model.claims import Allocation, DeviceResult, ResourceClaim
from moorage_server.model.quantity import Quantity
from moorage_server.model.slices import ResourceSlice


class _Pool:
    """Its newest generation."""

    def __init__(self, slices: Sequence[ResourceSlice]) -> None:
        generation = max((piece.generation for piece in slices), default=0)
        newest = [piece for piece in slices if piece.generation == generation]
        self.devices = {device.name: device for piece in newest for device in piece.devices}
        self.counters = {
            (group, name): total for piece in newest for group, totals in piece.counter_sets for name, total in totals
        }


def count_devices(contents: Contents, tenants: Sequence[Tenant], ledger: Ledger) -> None:
    slices: defaultdict[tuple[str, str], list[ResourceSlice]] = defaultdict(list)
    for piece in contents.objects(ResourceSlice).values():
        slices[piece.driver, piece.pool].append(piece)
    pools, unpublished = {key: _Pool(pieces) for key, pieces in slices.items()}, _Pool(())
    for claim, allocation, taker in _allocations(contents, tenants):
        devices = frozenset((result.driver, result.pool, result.device) for result in allocation.results)
        ledger.take(f"the allocation of claim {claim}", taker, use=devices)
        for index, result in enumerate(allocation.results):
            if not result.admin:
                _count(result, (claim, index), pools.get((result.driver, result.pool), unpublished), taker, ledger)


def _allocations(contents: Contents, tenants: Sequence[Tenant]) -> Iterator[tuple[str, Allocation, Taker]]:
    """A claim has its observed allocation, else the one that its holds keep."""
    freed = {key for hold in contents.holds if not hold.displaced for victim in hold.victims for key in victim.claims}
    observed = {key: claim.allocation for key, claim in contents.objects(ResourceClaim).items() if claim.allocation}
    for key, allocation in observed.items():
        yield key, allocation, Taker(f"claim {key}", Standing.VICTIM if key in freed else Standing.OBSERVED)
    for tenant in tenants:
        for held in tenant.hold.claims if tenant.hold else ():
            if held.keeps and held.key not in observed:
                yield held.key, held.allocation, tenant.taker


def _count(result: DeviceResult, use: tuple[str, int], pool: _Pool, taker: Taker, ledger: Ledger) -> None:
    label, device = f"{result.driver}/{result.pool}", pool.devices.get(result.device)
    subject = f"device {label}/{result.device}"
    is_share = bool(result.share_id) and (device is None or device.shareable)
    ledger.take(subject, taker, use="its shares" if is_share else use[0])
    capacities = dict(device.capacity) if device and is_share else {}
    for name, amount in result.consumed:
        if name in capacities:
            ledger.take(f"{name} of {subject}", taker, amount, limit=capacities[name].value.nanos, use=use, show=_shown)
    drawn = result.counters
    if drawn is None:
        drawn = tuple((group, name, n) for group, draws in (device.consumes if device else ()) for name, n in draws)
    for group, name, amount in drawn:
        if (total := pool.counters.get((group, name))) is not None:
            counter = f"counter {group}/{name} of pool {label}"
            ledger.take(counter, taker, amount, limit=total, use=result.device, show=_shown)


def _shown(nanos: int) -> str:
    return str(Quantity(nanos))
