"""A quick proof that there is no plan: moves only rearrange what is free, so the whole cluster must have enough."""

from __future__ import annotations

from collections import Counter

from moorage_server.model.claims import ResourceClaim
from moorage_server.model.quantity import format_comparable
from moorage_server.planning.make_room.goal import Counts
from moorage_server.plugins.dra.allocator.demand import DeviceDemand
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.state.cluster_state import ClusterState

_DEVICES = "devices"


def lacking_in_total(counts: Counts, state: ClusterState) -> str:
    """What the members need more of than all the nodes have free, in words. Empty if there is no such thing."""
    index, wanted = state.index(DeviceIndex), Counter[str]()
    # A pod that gets an extended resource through DRA on one node may get it from a device plugin on another.
    either_way = {each.extended_resource for each in index.classes.values() if each.extended_resource}
    is_mixed = any(state.resources.offers(name).any() for name in either_way)
    for kind in counts.members:
        if kind.pod is not None:
            by_claim = {name for _, claims in kind.variants for name in claims.by_claim} | either_way
            needs = {name: amount for name, amount in kind.pod.requests if name not in by_claim}
            needs[_DEVICES] = min((_device_count(claims.demand) for _, claims in kind.variants), default=0)
            wanted.update({name: amount * counts.fewest(kind) for name, amount in needs.items()})
    for name, amount in sorted(wanted.items()):
        if name != _DEVICES:
            free: int | None = sum(state.resources.free(name).tolist())
        else:
            free = _free_devices(state) if amount and not is_mixed else None
        if free is not None and free < amount:
            needed, has = format_comparable(name, amount, free)
            return f"the whole cluster has too little free ({name}: {has} of the {needed} needed)"
    return ""


def _device_count(demand: DeviceDemand | None) -> int:
    alternatives = (
        [each.alternative for each in request.subrequests] for request in (demand.requests if demand else ())
    )
    return sum(min(0 if each.admin else each.count or 1 for each in request) for request in alternatives)


def _free_devices(state: ClusterState) -> int | None:
    """None if a pod may use more or fewer devices after a move, or a device may serve several pods."""
    index, total = state.index(DeviceIndex), 0
    requests = (request for claim in state.objects(ResourceClaim).values() for request in claim.spec.requests)
    if index.has_shared_pools or any(len(each.alternatives) > 1 or not each.alternatives[0].count for each in requests):
        return None
    for row in state.nodes.alive.nonzero()[0].tolist():
        for section in index.local_pools().sections(row):
            if section.layout.shareable:
                return None
            total += section.usage().free.bit_count()
    return total
