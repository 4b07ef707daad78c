"""Says why containers do not fit, by the simplest fact that shows it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from moorage_server.plugins.group_resources.names import Group
from moorage_server.plugins.group_resources.search import Search
from moorage_server.plugins.group_resources.stock import Stock, request_tree, suits
from moorage_server.plugins.group_resources.values import Container, Miss, Request, Resource, Scorer


def explain(stock: Stock, free: Mapping[str, int], search: Search, containers: Sequence[Container]) -> Miss:
    """For containers that run together, and that `search` could not place."""
    root = stock.inventory.root
    groups = [(container, group) for container in containers for group in request_tree(container).walk()]
    for container, group in groups:
        for leaf, request in group.leaves.items():
            hosts = stock.inventory.by_kind.get(group.kind, [])
            offers = [host.leaves[leaf] for host in hosts if leaf in host.leaves]
            if miss := _lone_request(container, request, group.kind + leaf, offers, free):
                return miss
    trees = [request_tree(container) for container in containers]
    if shortage := _shortage(trees, [root], free):
        kind, wanted, available = shortage
        detail = f"{_subject(containers)} {wanted} of {kind} in all, and the node has {available} free"
        return Miss(kind, detail, wanted, available)
    for container, group in groups:
        hosts = stock.inventory.by_kind[group.kind]
        if group not in trees and not any(search.fits([group], host) for host in hosts):
            return _lone_group(container, group, hosts, free)
    return _together(stock, search, containers)


def _lone_request(
    container: Container, request: Request, kind: str, offers: list[Resource], free: Mapping[str, int]
) -> Miss | None:
    amount = request.amount
    if any(suits(offer, request, {}) and amount <= free.get(offer.name, amount) for offer in offers):
        return None
    wants = _subject([container])
    if not offers:
        return Miss(kind, f"{wants} {request.name}, and the node has no {kind}")
    most = max(free.get(offer.name, offer.allocatable) for offer in offers)
    if amount > most and all(Scorer.LEFTOVER in (offer.scorer, request.scorer) for offer in offers):
        return Miss(kind, f"{wants} {amount} of {request.name}, and the most free in one place is {most}", amount, most)
    return Miss(kind, f"{wants} a bit of {amount:#b} in {request.name}, and no {kind} that could take it has one")


def _lone_group(
    container: Container, group: Group[Request], hosts: list[Group[Resource]], free: Mapping[str, int]
) -> Miss:
    name, place = group.path.removesuffix("/"), group.kind.removesuffix("/")
    wants = _subject([container])
    if shortage := _shortage([group], hosts, free):
        kind, wanted, most = shortage
        detail = f"{wants} {wanted} of {kind} within {name}, and the most free in one group is {most}"
        return Miss(kind, detail, wanted, most)
    return Miss(place, f"{wants} all of {name} in one group, and no {place} has all of it free")


def _together(stock: Stock, search: Search, containers: Sequence[Container]) -> Miss:
    """Each group fits alone. Types do not compete with each other, so one type's groups are at fault."""
    root = stock.inventory.root
    by_type: dict[str, list[Group[Request]]] = {}
    for container in containers:
        for group_type, groups in request_tree(container).children.items():
            by_type.setdefault(group_type, []).extend(groups)
    groups = next(
        groups
        for group_type, groups in by_type.items()
        if not search.fits([Group(root.path, root.kind, children={group_type: groups})], root)
    )
    place = groups[0].kind.removesuffix("/")
    return Miss(place, f"{_subject(containers)} {len(groups)} groups {place}; each fits alone, but not all together")


def _shortage(
    wanted: Iterable[Group[Request]], hosts: list[Group[Resource]], free: Mapping[str, int]
) -> tuple[str, int, int] | None:
    """A kind of resource of which no host has enough, with the amount wanted and the most that a host has."""
    totals: Counter[str] = Counter()
    for group in (inner for outer in wanted for inner in outer.walk()):
        totals.update({group.kind + leaf: request.amount for leaf, request in group.leaves.items()})
    most: Counter[str] = Counter()
    for host in hosts:
        offered: Counter[str] = Counter()
        for part in host.walk():
            for leaf, resource in part.leaves.items():
                # A mask is never used up, so it covers whatever is wanted.
                offered[part.kind + leaf] += free.get(resource.name, totals[part.kind + leaf])
        most |= offered
    return next(((kind, amount, most[kind]) for kind, amount in sorted(totals.items()) if amount > most[kind]), None)


def _subject(containers: Sequence[Container]) -> str:
    names = ", ".join(container.name for container in containers)
    return f"container {names} wants" if len(containers) == 1 else f"containers {names} want"
