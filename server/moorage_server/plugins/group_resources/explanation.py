"""Explains why a pod's containers do not fit a node's group resources (KubeDevice's hierarchical devices).

It is called after the search has failed, and reports the simplest cause that it can find. It checks, in order: each
request alone, the totals, each requested group alone, and finally the groups in combination. A *pattern* is a resource
name with its indexes written "*", such as `gpu/*/cards`.

A *group* is one level of a name, such as `gpu/0`, and its *leaves* are the resources directly in it. A resource is
either an amount (the LEFTOVER scorer), which has an entry in `free`, or a bitmask, which has none.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from moorage_server.plugins.group_resources.availability import GroupAvailability, passes_scorers, request_tree
from moorage_server.plugins.group_resources.complete_search import CompleteSearch
from moorage_server.plugins.group_resources.names import GroupNode
from moorage_server.plugins.group_resources.values import (
    GroupContainer,
    GroupRefusal,
    GroupRequest,
    OfferedResource,
    Scorer,
)


def explain(
    availability: GroupAvailability,
    free: Mapping[str, int],
    search: CompleteSearch,
    containers: Sequence[GroupContainer],
) -> GroupRefusal:
    """Why these containers, which run at the same time, do not fit. `search` must have failed to place them."""
    root = availability.tree.root
    groups = [(container, group) for container in containers for group in request_tree(container).walk()]
    for container, group in groups:
        for leaf, request in group.leaves.items():
            node_groups = availability.tree.by_pattern.get(group.pattern, [])
            offers = [node_group.leaves[leaf] for node_group in node_groups if leaf in node_group.leaves]
            if refusal := _explain_request(container, request, group.pattern + leaf, offers, free):
                return refusal
    trees = [request_tree(container) for container in containers]
    if shortage := _find_shortage(trees, [root], free):
        pattern, wanted, available = shortage
        detail = f"{_containers_want(containers)} {wanted} of {pattern} in all, and the node has {available} free"
        return GroupRefusal(pattern, detail, wanted, available)
    for container, group in groups:
        node_groups = availability.tree.by_pattern[group.pattern]
        # The root of a container's tree is skipped, because it stands for the whole node and not for one group.
        if group not in trees and not any(search.fits([group], node_group) for node_group in node_groups):
            return _explain_group(container, group, node_groups, free)
    return _explain_combination(availability, search, containers)


def _explain_request(
    container: GroupContainer,
    request: GroupRequest,
    pattern: str,
    offers: list[OfferedResource],
    free: Mapping[str, int],
) -> GroupRefusal | None:
    """Why none of the node's resources with this pattern can meet the request, or None if one can."""
    amount = request.amount
    if any(passes_scorers(offer, request, {}) and amount <= free.get(offer.name, amount) for offer in offers):
        return None
    wants = _containers_want([container])
    if not offers:
        return GroupRefusal(pattern, f"{wants} {request.name}, and the node has no {pattern}")
    most = max(free.get(offer.name, offer.allocatable) for offer in offers)
    if amount > most and all(Scorer.LEFTOVER in (offer.scorer, request.scorer) for offer in offers):
        return GroupRefusal(
            pattern, f"{wants} {amount} of {request.name}, and the most free in one place is {most}", amount, most
        )
    return GroupRefusal(
        pattern, f"{wants} a bit of {amount:#b} in {request.name}, and no {pattern} that could take it has one"
    )


def _explain_group(
    container: GroupContainer,
    group: GroupNode[GroupRequest],
    node_groups: list[GroupNode[OfferedResource]],
    free: Mapping[str, int],
) -> GroupRefusal:
    """Why one requested group fits in none of the node's groups."""
    name, group_pattern = group.path.removesuffix("/"), group.pattern.removesuffix("/")
    wants = _containers_want([container])
    if shortage := _find_shortage([group], node_groups, free):
        pattern, wanted, most = shortage
        detail = f"{wants} {wanted} of {pattern} within {name}, and the most free in one group is {most}"
        return GroupRefusal(pattern, detail, wanted, most)
    return GroupRefusal(group_pattern, f"{wants} all of {name} in one group, and no {group_pattern} has all of it free")


def _explain_combination(
    availability: GroupAvailability, search: CompleteSearch, containers: Sequence[GroupContainer]
) -> GroupRefusal:
    """Each group fits alone. Groups of different types do not compete, so those of one type must be the cause."""
    root = availability.tree.root
    by_type: dict[str, list[GroupNode[GroupRequest]]] = {}
    for container in containers:
        for group_type, groups in request_tree(container).children.items():
            by_type.setdefault(group_type, []).extend(groups)
    groups = next(
        groups
        for group_type, groups in by_type.items()
        if not search.fits([GroupNode(root.path, root.pattern, children={group_type: groups})], root)
    )
    pattern = groups[0].pattern.removesuffix("/")
    detail = f"{_containers_want(containers)} {len(groups)} groups {pattern}; each fits alone, but not all together"
    return GroupRefusal(pattern, detail)


def _find_shortage(
    wanted: Iterable[GroupNode[GroupRequest]], node_groups: list[GroupNode[OfferedResource]], free: Mapping[str, int]
) -> tuple[str, int, int] | None:
    """A pattern of which none of the node's groups has enough, with the amount requested and the most that one has."""
    totals: Counter[str] = Counter()
    for group in (inner for outer in wanted for inner in outer.walk()):
        totals.update({group.pattern + leaf: request.amount for leaf, request in group.leaves.items()})
    most: Counter[str] = Counter()
    for node_group in node_groups:
        offered: Counter[str] = Counter()
        for part in node_group.walk():
            for leaf, resource in part.leaves.items():
                # A bitmask has no entry in `free`. It is never used up, so it counts as enough.
                offered[part.pattern + leaf] += free.get(resource.name, totals[part.pattern + leaf])
        most |= offered
    for pattern, amount in sorted(totals.items()):
        if amount > most[pattern]:
            return pattern, amount, most[pattern]
    return None


def _containers_want(containers: Sequence[GroupContainer]) -> str:
    names = ", ".join(container.name for container in containers)
    return f"container {names} wants" if len(containers) == 1 else f"containers {names} want"
