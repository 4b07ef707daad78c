"""Decides whether a pod's group requests fit on a node, and where."""

from __future__ import annotations

from collections.abc import Sequence

from moorage_server.model.budget import Budget
from moorage_server.model.caching import BoundedCache
from moorage_server.model.errors import quote
from moorage_server.plugins.group_resources.explanation import explain
from moorage_server.plugins.group_resources.greedy import Greedy
from moorage_server.plugins.group_resources.search import Search
from moorage_server.plugins.group_resources.stock import Placement, Stock, combined, matches, request_tree
from moorage_server.plugins.group_resources.values import Container, Fit, Miss, NodeGroups, PodGroups, Scorer, Used

_answers: BoundedCache[tuple[NodeGroups, Used, PodGroups, bool], Fit | Miss] = BoundedCache(4096)


class _DoesNotFit(Exception):
    def __init__(self, miss: Miss) -> None:
        super().__init__(miss.detail)
        self.miss = miss


def fit(node: NodeGroups, used: Used, pod: PodGroups, budget: Budget, *, tight: bool = False) -> Fit | Miss:
    """KubeDevice's assignment where it finds one, and otherwise any that exists. Raises OutOfTime.

    `tight` puts the groups that are already most used before KubeDevice's choice.
    """
    key = (node, used, pod, tight)
    if answer := _answers.get(key):
        return answer
    try:
        return _answers.remember(key, _fit(Stock(node, used), pod, budget, tight))
    except _DoesNotFit as refusal:
        return _answers.remember(key, refusal.miss)


def _fit(stock: Stock, pod: PodGroups, budget: Budget, tight: bool) -> Fit:
    greedy = Greedy(stock, budget, tight)
    running = [container for container in pod.running if container.requests]
    placements = _place_together(stock, greedy, running, budget, is_init=False)
    # KubeDevice's score is that of the last running container, even if that one asks for nothing.
    score = greedy.score(stock.inventory.root, greedy.held) if pod.running and pod.running[-1].requests else 0.0
    # An init container runs alone, so what was chosen for the others cannot keep it from fitting.
    for container in pod.init:
        placements |= _place_together(stock, greedy, [container], budget, is_init=True)
    assignment = tuple(
        (name, tuple(sorted((request.name, resource.name) for request, resource in placements[name])))
        for name in sorted(placements)
    )
    return Fit(score, assignment)


def _place_together(
    stock: Stock, greedy: Greedy, containers: Sequence[Container], budget: Budget, *, is_init: bool
) -> dict[str, Placement]:
    """Place containers that run at the same time, and add them to what `greedy` holds."""
    presets = {container.name: _preset(stock, container) for container in containers if container.preset is not None}
    held_before = greedy.held
    placements = {}
    for container in containers:
        placement = presets.get(container.name) or greedy.propose(container, is_init)
        if placement is None or not greedy.accept(placement, is_init):
            break
        placements[container.name] = placement
    else:
        return placements

    greedy.held = held_before
    free = _free_after(stock, presets)
    unplaced = [container for container in containers if container.name not in presets]
    search = Search(stock, free, budget, reusable=held_before)
    found = search.place([request_tree(container) for container in unplaced])
    if found is None:
        raise _DoesNotFit(explain(stock, free, search, unplaced))
    placements = presets | {container.name: placement for container, placement in zip(unplaced, found, strict=True)}
    for placement in placements.values():
        greedy.accept(placement, is_init)
    return placements


def _preset(stock: Stock, container: Container) -> Placement:
    """The placement that a container's allocatefrom gives, checked for all but what is free."""
    sources, who = dict(container.preset or ()), f"container {container.name}"
    placement = []
    for request in container.requests:
        source = sources.get(request.name)
        if source is None:
            raise _DoesNotFit(Miss(request.name, f"the allocatefrom of {who} leaves out {request.name}"))
        resource = stock.inventory.resources.get(source)
        if resource is None:
            raise _DoesNotFit(Miss(source, f"the allocatefrom of {who} names {quote(source)}, which the node lacks"))
        if request.amount < 0 and resource.scorer is Scorer.LEFTOVER:
            raise _DoesNotFit(Miss(source, f"the allocatefrom of {who} puts a mask on {source}, which is an amount"))
        placement.append((request, resource))
    for resource, mask in combined(placement).items():
        if resource.scorer is Scorer.ENUM and not matches(resource, mask):
            detail = f"{who} wants a bit of {mask:#b} in {resource.name}, which is {resource.allocatable:#b}"
            raise _DoesNotFit(Miss(resource.name, detail))
    return placement


def _free_after(stock: Stock, presets: dict[str, Placement]) -> dict[str, int]:
    free = dict(stock.free)
    for container, placement in presets.items():
        for resource, amount in combined(placement).items():
            name = resource.name
            if resource.scorer is Scorer.ENUM:
                continue
            if amount > free[name]:
                detail = f"the allocatefrom of container {container} takes {amount} of {name}, with {free[name]} free"
                raise _DoesNotFit(Miss(name, detail, amount, free[name]))
            free[name] -= amount
    return free
