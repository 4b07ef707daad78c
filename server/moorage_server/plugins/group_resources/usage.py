"""Works out how much pods use of a node's group resources (KubeDevice's hierarchical devices), from their annotations.

A node's usage is simply the sum of its pods' usage, so it does not depend on the order in which they arrived.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache

from moorage_server.plugins.group_resources.availability import resource_tree
from moorage_server.plugins.group_resources.placed_annotation import container_usage
from moorage_server.plugins.group_resources.values import GroupUsage, NodeGroups, Scorer


@lru_cache(maxsize=4096)
def pod_usage(node: NodeGroups, annotation: str) -> GroupUsage:
    """What a placed pod uses of each resource: the most that its containers need at any one time.

    Bitmask resources are left out, because they are never used up. The node says which those are, so the result must be
    worked out again when the node's resources change.
    """
    running: Counter[str] = Counter()
    largest_init: Counter[str] = Counter()
    for is_init, taken in container_usage(annotation):
        total: Counter[str] = Counter()
        for source, amount in taken:
            total[source] += amount
        if is_init:
            largest_init |= total
        else:
            running.update(total)
    resources = resource_tree(node).resources

    def is_amount(name: str) -> bool:
        return (resources[name].scorer if name in resources else Scorer.default_for(name)) is Scorer.LEFTOVER

    # On Counters, `|` keeps the larger amount of each resource.
    return _sorted_usage({name: amount for name, amount in (running | largest_init).items() if is_amount(name)})


def add_usage(used: GroupUsage, more: GroupUsage) -> GroupUsage:
    return _sorted_usage(Counter(dict(used)) + Counter(dict(more)))


def overcommitted(node: NodeGroups, used: GroupUsage) -> list[str]:
    """The resources of which pods use more than is available to them, including any that the node no longer lists."""
    available = {resource.name: resource.allocatable - resource.used_externally for resource in node.resources}
    return [name for name, amount in used if amount > available.get(name, 0)]


def _sorted_usage(amounts: Mapping[str, int]) -> GroupUsage:
    return tuple(sorted(amounts.items()))
