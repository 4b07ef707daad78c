"""What pods take from a node. A node's use is the plain sum of its pods' charges, whatever their order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache

from moorage_server.plugins.group_resources.placed_annotation import bookings
from moorage_server.plugins.group_resources.stock import inventory_of
from moorage_server.plugins.group_resources.values import NodeGroups, Scorer, Used


@lru_cache(maxsize=4096)
def charge(node: NodeGroups, annotation: str) -> Used:
    """What a bound or held pod takes: of each resource, the most that its containers need at any one time.

    The node's scorers say which resources are used up, so charge its pods again when its inventory changes.
    """
    running: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for is_init, taken in bookings(annotation):
        total: Counter[str] = Counter()
        for source, amount in taken:
            total[source] += amount
        if is_init:
            peak |= total
        else:
            running.update(total)
    resources = inventory_of(node).resources

    def is_used_up(name: str) -> bool:
        return (resources[name].scorer if name in resources else Scorer.default_for(name)) is Scorer.LEFTOVER

    return _used({name: amount for name, amount in (running | peak).items() if is_used_up(name)})


def take(used: Used, charge: Used) -> Used:
    return _used(Counter(dict(used)) + Counter(dict(charge)))


def overdrawn(node: NodeGroups, used: Used) -> list[str]:
    """The resources of which pods take more than there is for them, those that the node no longer has included."""
    room = {resource.name: resource.allocatable - resource.set_aside for resource in node.resources}
    return [name for name, amount in used if amount > room.get(name, 0)]


def _used(amounts: Mapping[str, int]) -> Used:
    return tuple(sorted(amounts.items()))
