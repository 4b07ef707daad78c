"""Makes a mix cheaper by small steps: moving pods into spare room, joining nodes, and taking smaller ones."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from moorage_server.model.budget import Budget
from moorage_server.planning.scale_up.problem import SLACK, Load, Problem

_PASSES = 3
_JOINED_AMONG = 12
_EMPTIED_AMONG = 48


def improve(problem: Problem, loads: Sequence[Load], budget: Budget) -> list[Load]:
    """The same pods, for no more money and within the limits."""
    mix = _Mix(problem, loads)
    for index, load in enumerate(loads):
        mix.exchange([index], load.shapes, or_equal=True)
    for _ in range(_PASSES):
        budget.next_search()
        emptiest = mix.emptiest()
        gains = [mix.lighten(index) for index in emptiest[:_EMPTIED_AMONG]]
        for one, other in combinations(emptiest[:_JOINED_AMONG], 2):
            if mix.loads[one].shapes and mix.loads[other].shapes:
                gains.append(mix.exchange([one, other], mix.loads[one].shapes + mix.loads[other].shapes))
        if not any(gains):
            break
    return [load for load in mix.loads if load.shapes]


class _Mix:
    """A node that is given up stays in the list, without pods."""

    def __init__(self, problem: Problem, loads: Sequence[Load]) -> None:
        self._problem, self._worth = problem, problem.worth()
        self._spare = problem.spare(loads)
        self.loads = list(loads)
        self._offers = np.zeros(len(loads), np.int64)
        self._room = np.zeros((len(problem.need), len(loads)))
        for index, load in enumerate(loads):
            self._set(index, load)

    def emptiest(self) -> list[int]:
        """The nodes, those that waste the most money first."""
        waste = {
            index: self._problem.price[load.offer] - self._worth[list(load.shapes)].sum()
            for index, load in enumerate(self.loads)
            if load.shapes
        }
        return sorted(waste, key=lambda index: -waste[index])

    def exchange(self, indexes: list[int], shapes: Sequence[int], or_equal: bool = False) -> bool:
        """Replaces some nodes by one for these pods, or by none for none, if that is cheaper."""
        problem, spare = self._problem, self._spare.copy()
        np.add.at(spare, problem.family[self._offers[indexes]], 1)
        ceiling = problem.price[self._offers[indexes]].sum() + (SLACK if or_equal else -SLACK)
        load: Load | None = Load(0, ())
        if shapes:
            load = problem.cheapest(shapes, (problem.price < ceiling) & (spare[problem.family] > 0))
        if load is None:
            return False
        spare[problem.family[load.offer]] -= bool(shapes)
        self._spare = spare
        for index in indexes:
            self._set(index, load if index == indexes[0] else Load(0, ()))
        return True

    def lighten(self, index: int) -> bool:
        """Moves what it can of a node's pods to the others, provided that the rest then need a cheaper node."""
        before, kept = dict[int, Load](), list[int]()
        for shape in sorted(self.loads[index].shapes, key=lambda shape: -self._worth[shape]):
            if (host := None if shape in kept else self._host(shape, index)) is None:
                kept.append(shape)
                continue
            before.setdefault(host, load := self.loads[host])
            self._set(host, Load(load.offer, (*load.shapes, shape)))
        if before and self.exchange([index], kept):
            return True
        for host, load in before.items():
            self._set(host, load)
        return False

    def _host(self, shape: int, other_than: int) -> int | None:
        problem = self._problem
        left = self._room - problem.need[:, self._offers, shape]
        hosts = np.flatnonzero((left >= -SLACK).all(axis=0))
        for host in hosts[left[:, hosts].sum(axis=0).argsort(kind="stable")].tolist():
            offer, shapes = self.loads[host]
            if host != other_than and (
                not problem.takes[offer, shape]
                or problem.shared_out(offer, (*shapes, shape), problem.empty_devices(offer)) is not None
            ):
                return int(host)
        return None

    def _set(self, index: int, load: Load) -> None:
        self.loads[index], self._offers[index] = load, load.offer
        self._room[:, index] = 1 - self._problem.need[:, load.offer, load.shapes].sum(axis=1) if load.shapes else -1
