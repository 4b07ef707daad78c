"""KubeDevice's greedy search for group resources (devices arranged in a hierarchy), making exactly the same choices.

For each requested group it tries every group of the node, keeps the best, and never reconsiders. An assignment that it
finds is valid, but it may miss one that exists. `node_fit` runs it first, and the complete search only if it fails.

In the name `gpu/0/cards`, `gpu/0` is a *group* and `cards` is one of its *leaves*. A resource is either an amount that
is used up, or a bitmask (the ENUM scorer) that requests are only compared with.
"""

from __future__ import annotations

from typing import NamedTuple

from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.group_resources.availability import (
    GroupAvailability,
    Placement,
    amounts_by_resource,
    mask_matches,
    passes_scorers,
    request_tree,
)
from moorage_server.plugins.group_resources.names import GroupNode
from moorage_server.plugins.group_resources.values import GroupContainer, GroupRequest, OfferedResource, Scorer

_SCORE_TOLERANCE = 1e-9

Taken = dict[str, int]
"""How much the pod has taken of each resource. It is copied rather than edited, so an attempt needs no undoing."""


class _Attempt(NamedTuple):
    """The result of putting one requested group into one group of the node."""

    group: GroupNode[OfferedResource]
    placement: Placement
    taken: Taken
    score: float


class GreedySearch:
    """Places one pod's containers, one after another."""

    def __init__(self, availability: GroupAvailability, budget: SearchBudget, prefer_used: bool) -> None:
        """With `prefer_used`, it prefers the groups that other pods use most, which KubeDevice does not."""
        self._availability = availability
        self._budget = budget
        self._prefer_used = prefer_used
        self._chosen_before: set[GroupNode[OfferedResource]] = set()
        """The groups that were the best at any step, even within an attempt that was then dropped."""
        self.taken: Taken = {}

    def propose(self, container: GroupContainer, is_init: bool) -> Placement | None:
        """Choose resources for a container without taking them. None if the greedy search finds none."""
        attempt = self._best_group(request_tree(container), [self._availability.tree.root], self.taken, is_init)
        return None if attempt is None else attempt.placement

    def accept(self, placement: Placement, is_init: bool) -> bool:
        """Take a container's resources for the pod. Returns False, and takes nothing, if they are not free."""
        taken = self._taken_after(placement, self.taken, is_init)
        if taken is not None:
            self.taken = taken
        return taken is not None

    def score(self, group: GroupNode[OfferedResource], taken: Taken) -> float:
        """The mean fullness of the group's resources once the pod has taken these amounts."""
        scores = [self._availability.score(resource, taken.get(resource.name, 0)) for resource in group.all_leaves]
        return sum(scores) / len(scores)

    def _best_group(
        self,
        requested: GroupNode[GroupRequest],
        candidates: list[GroupNode[OfferedResource]],
        taken: Taken,
        is_init: bool,
    ) -> _Attempt | None:
        """The attempt with the highest rank, and then the highest score. As in KubeDevice, a tie goes to the last."""
        best, best_rank = None, (False, 0.0)
        for candidate in candidates:
            self._budget.check()
            attempt = self._try_group(requested, candidate, taken, is_init)
            if attempt is None:
                continue
            rank = self._rank(candidate, taken)
            if (
                best is None
                or rank > best_rank
                or (rank == best_rank and attempt.score >= best.score - _SCORE_TOLERANCE)
            ):
                best, best_rank = attempt, rank
        if best is not None:
            self._chosen_before.add(best.group)
        return best

    def _rank(self, candidate: GroupNode[OfferedResource], taken: Taken) -> tuple[bool, float]:
        """The preference for a group that takes priority over its score. Higher is better."""
        if not self._prefer_used:
            return candidate in self._chosen_before, 0.0
        used_by_this_pod = any(resource.name in taken for resource in candidate.all_leaves)
        # Rounded, so that floating-point error does not decide between equally full groups.
        return used_by_this_pod, round(self._availability.fullness(candidate), 9)

    def _try_group(
        self, requested: GroupNode[GroupRequest], group: GroupNode[OfferedResource], taken: Taken, is_init: bool
    ) -> _Attempt | None:
        placement: Placement = []
        for leaf, request in requested.leaves.items():
            resource = group.leaves.get(leaf)
            if resource is not None and passes_scorers(resource, request, taken if is_init else {}):
                placement.append((request, resource))
        # Like KubeDevice, continue after a child fails, because the groups chosen for the others affect later choices.
        so_far = taken
        for group_type, children in requested.children.items():
            for child in children:
                if attempt := self._best_group(child, group.children.get(group_type, []), so_far, is_init):
                    placement += attempt.placement
                    so_far = attempt.taken
        if len(placement) < len(requested.all_leaves):
            return None
        # Start again from `taken`, because an init container's requests for one resource are added up only here.
        after = self._taken_after(placement, taken, is_init)
        return None if after is None else _Attempt(group, placement, after, self.score(group, after))

    def _taken_after(self, placement: Placement, taken: Taken, is_init: bool) -> Taken | None:
        """What the pod would have with this placement, or None if it does not fit.

        An init container runs alone, so it reuses what the pod's other containers have instead of adding to it.
        """
        changes = {}
        for resource, amount in amounts_by_resource(placement).items():
            name, before = resource.name, taken.get(resource.name, 0)
            if resource.scorer is Scorer.ENUM:
                changes[name] = resource.allocatable & (before | amount)
                passes = mask_matches(resource, amount)
            else:
                changes[name] = max(before, amount) if is_init else before + amount
                passes = changes[name] <= self._availability.free[name]
            if not passes:
                return None
        return taken | changes
