"""KubeDevice's greedy search, choice for choice. It can miss an assignment, but one that it finds is sound."""

from __future__ import annotations

from typing import NamedTuple

from moorage_server.model.budget import Budget
from moorage_server.plugins.group_resources.names import Group
from moorage_server.plugins.group_resources.stock import Placement, Stock, combined, matches, request_tree, suits
from moorage_server.plugins.group_resources.values import Container, Request, Resource, Scorer

_TIE = 1e-9

Held = dict[str, int]
"""What the pod holds of each resource so far. Never edited, so trying a candidate needs no undo."""


class _Trial(NamedTuple):
    group: Group[Resource]
    placement: Placement
    held: Held
    score: float


class Greedy:
    """Places one pod's containers, one after another."""

    def __init__(self, stock: Stock, budget: Budget, tight: bool) -> None:
        self._stock, self._budget, self._tight = stock, budget, tight
        self._marked: set[Group[Resource]] = set()
        self.held: Held = {}

    def propose(self, container: Container, is_init: bool) -> Placement | None:
        trial = self._place(request_tree(container), [self._stock.inventory.root], self.held, is_init)
        return None if trial is None else trial.placement

    def accept(self, placement: Placement, is_init: bool) -> bool:
        """Add a container's placement to what the pod holds, if it fits."""
        held = self._hold(placement, self.held, is_init)
        if held is not None:
            self.held = held
        return held is not None

    def score(self, group: Group[Resource], held: Held) -> float:
        share = self._stock.share
        return sum(share(resource, held.get(resource.name, 0)) for resource in group.contents) / len(group.contents)

    def _place(
        self, wanted: Group[Request], candidates: list[Group[Resource]], held: Held, is_init: bool
    ) -> _Trial | None:
        best, best_rank = None, (False, 0.0)
        for candidate in candidates:
            self._budget.check()
            trial = self._try(wanted, candidate, held, is_init)
            if trial is None:
                continue
            rank = self._rank(candidate, held)
            if best is None or rank > best_rank or (rank == best_rank and trial.score >= best.score - _TIE):
                best, best_rank = trial, rank
        if best is not None:
            self._marked.add(best.group)
        return best

    def _rank(self, candidate: Group[Resource], held: Held) -> tuple[bool, float]:
        """What counts before the score."""
        if not self._tight:
            return candidate in self._marked, 0.0
        is_ours = any(resource.name in held for resource in candidate.contents)
        return is_ours, round(self._stock.fullness(candidate), 9)

    def _try(self, wanted: Group[Request], group: Group[Resource], held: Held, is_init: bool) -> _Trial | None:
        placement: Placement = []
        for leaf, request in wanted.leaves.items():
            resource = group.leaves.get(leaf)
            if resource is not None and suits(resource, request, held if is_init else {}):
                placement.append((request, resource))
        # Carry on after a failure: the groups that later children mark sway later choices.
        so_far = held
        for group_type, children in wanted.children.items():
            for child in children:
                if trial := self._place(child, group.children.get(group_type, []), so_far, is_init):
                    placement += trial.placement
                    so_far = trial.held
        if len(placement) < len(wanted.contents):
            return None
        # Start again from `held`: an init container's requests on one resource add up only here.
        after = self._hold(placement, held, is_init)
        return None if after is None else _Trial(group, placement, after, self.score(group, after))

    def _hold(self, placement: Placement, held: Held, is_init: bool) -> Held | None:
        changes = {}
        for resource, asked in combined(placement).items():
            name, before = resource.name, held.get(resource.name, 0)
            if resource.scorer is Scorer.ENUM:
                changes[name] = resource.allocatable & (before | asked)
                passes = matches(resource, asked)
            else:
                changes[name] = max(before, asked) if is_init else before + asked
                passes = changes[name] <= self._stock.free[name]
            if not passes:
                return None
        return held | changes
