"""Decides whether a pod's requests for group resources (KubeDevice's hierarchical devices) fit on a node, and where.

It runs KubeDevice's greedy search first, so that the assignment is KubeDevice's wherever that finds one, and otherwise
a complete search. A *preset* is an `allocatefrom` (a map from a container's requests to the node's resources) that the
pod's annotation already has. It is checked and kept.

A resource's scorer is LEFTOVER if it is an amount that is used up, and ENUM if it is a bitmask.
"""

from __future__ import annotations

from collections.abc import Sequence

from moorage_server.model.caching import BoundedCache
from moorage_server.model.errors import quote
from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.group_resources.availability import (
    GroupAvailability,
    Placement,
    amounts_by_resource,
    mask_matches,
    request_tree,
)
from moorage_server.plugins.group_resources.complete_search import CompleteSearch
from moorage_server.plugins.group_resources.explanation import explain
from moorage_server.plugins.group_resources.greedy import GreedySearch
from moorage_server.plugins.group_resources.values import (
    GroupContainer,
    GroupFit,
    GroupRefusal,
    GroupUsage,
    NodeGroups,
    PodGroups,
    Scorer,
)

_answers: BoundedCache[tuple[NodeGroups, GroupUsage, PodGroups, bool], GroupFit | GroupRefusal] = BoundedCache(4096)


class _DoesNotFit(Exception):
    def __init__(self, refusal: GroupRefusal) -> None:
        super().__init__(refusal.detail)
        self.refusal = refusal


def fit(
    node: NodeGroups, used: GroupUsage, pod: PodGroups, budget: SearchBudget, *, prefer_used: bool = False
) -> GroupFit | GroupRefusal:
    """An assignment if any exists, and otherwise the reason. Raises OutOfTime if the time budget runs out.

    `prefer_used` departs from KubeDevice's choice, in favour of the groups that other pods already use most.
    """
    key = (node, used, pod, prefer_used)
    if answer := _answers.get(key):
        return answer
    try:
        return _answers.remember(key, _fit(GroupAvailability(node, used), pod, budget, prefer_used))
    except _DoesNotFit as error:
        return _answers.remember(key, error.refusal)


def _fit(availability: GroupAvailability, pod: PodGroups, budget: SearchBudget, prefer_used: bool) -> GroupFit:
    greedy = GreedySearch(availability, budget, prefer_used)
    running = [container for container in pod.running if container.requests]
    placements = _place_together(availability, greedy, running, budget, is_init=False)
    # KubeDevice reports the score of the last running container, which is 0 if that container requests nothing.
    score = greedy.score(availability.tree.root, greedy.taken) if pod.running and pod.running[-1].requests else 0.0
    # An init container runs alone, so what was chosen for the others cannot keep it from fitting.
    for container in pod.init:
        placements |= _place_together(availability, greedy, [container], budget, is_init=True)
    assignment = tuple(
        (name, tuple(sorted((request.name, resource.name) for request, resource in placements[name])))
        for name in sorted(placements)
    )
    return GroupFit(score, assignment)


def _place_together(
    availability: GroupAvailability,
    greedy: GreedySearch,
    containers: Sequence[GroupContainer],
    budget: SearchBudget,
    *,
    is_init: bool,
) -> dict[str, Placement]:
    """Place containers that run at the same time, and add their resources to `greedy`. Raises _DoesNotFit."""
    presets = {
        container.name: _preset_placement(availability, container)
        for container in containers
        if container.allocate_from is not None
    }
    taken_before = greedy.taken
    placements = {}
    for container in containers:
        placement = presets.get(container.name) or greedy.propose(container, is_init)
        if placement is None or not greedy.accept(placement, is_init):
            break
        placements[container.name] = placement
    else:
        return placements

    # The greedy search failed. Undo its choices, and search completely for the containers without a preset.
    greedy.taken = taken_before
    free = _free_after(availability, presets)
    unplaced = [container for container in containers if container.name not in presets]
    search = CompleteSearch(availability, free, budget, reusable=taken_before)
    found = search.place([request_tree(container) for container in unplaced])
    if found is None:
        raise _DoesNotFit(explain(availability, free, search, unplaced))
    placements = presets | {container.name: placement for container, placement in zip(unplaced, found, strict=True)}
    for placement in placements.values():
        greedy.accept(placement, is_init)
    return placements


def _preset_placement(availability: GroupAvailability, container: GroupContainer) -> Placement:
    """The placement that a container's `allocatefrom` describes. Whether the amounts are free is checked later."""
    sources, subject = dict(container.allocate_from or ()), f"container {container.name}"
    placement = []
    for request in container.requests:
        source = sources.get(request.name)
        if source is None:
            raise _DoesNotFit(GroupRefusal(request.name, f"the allocatefrom of {subject} leaves out {request.name}"))
        resource = availability.tree.resources.get(source)
        if resource is None:
            raise _DoesNotFit(
                GroupRefusal(source, f"the allocatefrom of {subject} names {quote(source)}, which the node lacks")
            )
        if request.amount < 0 and resource.scorer is Scorer.LEFTOVER:
            raise _DoesNotFit(
                GroupRefusal(source, f"the allocatefrom of {subject} puts a mask on {source}, which is an amount")
            )
        placement.append((request, resource))
    for resource, mask in amounts_by_resource(placement).items():
        if resource.scorer is Scorer.ENUM and not mask_matches(resource, mask):
            detail = f"{subject} wants a bit of {mask:#b} in {resource.name}, which is {resource.allocatable:#b}"
            raise _DoesNotFit(GroupRefusal(resource.name, detail))
    return placement


def _free_after(availability: GroupAvailability, presets: dict[str, Placement]) -> dict[str, int]:
    """What is free once the presets have taken their amounts. Raises _DoesNotFit if one takes too much."""
    free = dict(availability.free)
    for container, placement in presets.items():
        for resource, amount in amounts_by_resource(placement).items():
            name = resource.name
            if resource.scorer is Scorer.ENUM:
                continue
            if amount > free[name]:
                detail = f"the allocatefrom of container {container} takes {amount} of {name}, with {free[name]} free"
                raise _DoesNotFit(GroupRefusal(name, detail, amount, free[name]))
            free[name] -= amount
    return free
