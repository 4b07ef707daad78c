"""The harm that evicting pods does, and the least harmful set that meets some needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from moorage_server.model.budget import Budget
from moorage_server.state.node_table import PodInfo

OFFSET = 2**31
"""As in kube-scheduler, added to each priority so that a victim never lowers the sum."""
_MOST_STEPS = 1500


class DisruptionCost(NamedTuple):
    """Less is better, in kube-scheduler's order."""

    breaking: int = 0
    """How many victims break a budget."""
    top: int = -1
    total: int = 0
    victims: int = 0


@dataclass(slots=True, eq=False)
class Candidate:
    """A pod that may be evicted."""

    resident: PodInfo
    priority: int
    budgets: tuple[tuple[str, int], ...]
    """Those that it draws on, each with the disruptions that it allows."""

    @property
    def ref(self) -> tuple[str, str]:
        return self.resident.pod.meta.key, self.resident.pod.meta.uid

    @property
    def importance(self) -> tuple[int, tuple[str, str]]:
        return self.priority, self.ref


class Need(NamedTuple):
    """Victims must give at least `amount` between them."""

    amount: int
    gives: Mapping[Candidate, int]


def broken_budgets(victims: Iterable[Candidate]) -> dict[Candidate, list[str]]:
    """As in kube-scheduler, the more important victims use up the allowed disruptions first."""
    spent, broken = Counter[str](), {}
    for prey in sorted((each for each in victims if each.budgets), key=lambda each: each.importance, reverse=True):
        spent.update(key for key, _ in prey.budgets)
        if keys := [key for key, allowed in prey.budgets if spent[key] > allowed]:
            broken[prey] = keys
    return broken


def disruption_cost_of(victims: Collection[Candidate]) -> DisruptionCost:
    priorities = [prey.priority + OFFSET for prey in victims]
    breaking = len(broken_budgets(victims)) if any(prey.budgets for prey in victims) else 0
    return DisruptionCost(breaking, max(priorities, default=-1), sum(priorities), len(priorities))


class Cover:
    """Branch and bound for the least harmful victims that, with those chosen before, meet every need."""

    def __init__(
        self, needs: Sequence[Need], before: Sequence[Candidate], ceiling: DisruptionCost | None, budget: Budget
    ) -> None:
        self.best: list[Candidate] | None = None
        """None: no set does less harm than the ceiling."""
        self.proven = True
        self._needs, self._before, self._ceiling, self._budget = needs, list(before), ceiling, budget
        self._givers = [sorted(need.gives, key=lambda prey: _gentlest_first(prey, need)) for need in needs]
        self._largest = [sorted(need.gives.items(), key=lambda pair: -pair[1]) for need in needs]
        self._steps = 0
        self._extend([], [need.amount for need in needs], set())

    def _extend(self, chosen: list[Candidate], lacking: list[int], closed: set[Candidate]) -> None:
        self._steps += 1
        self._budget.check()
        harm, more, tightest = disruption_cost_of(self._before + chosen), 0, -1
        top, total = harm.top, 0
        for index, amount in enumerate(lacking):
            if amount > 0:
                if (outlook := self._outlook(index, amount, closed)) is None:
                    return
                count, least, level = outlook
                top, total = (
                    max(top, level),
                    max(total, count * least, (count - 1) * least + level * (level > harm.top)),
                )
                if count > more:
                    more, tightest = count, index
        if (
            self._ceiling
            and DisruptionCost(harm.breaking, top, harm.total + total, harm.victims + more) >= self._ceiling
        ):
            return
        if not more:
            self.best, self._ceiling = chosen, harm
            return
        closed, seen = set(closed), set()
        for prey in self._givers[tightest]:
            if prey in closed:
                continue
            if self._steps > _MOST_STEPS and self._ceiling:
                self.proven = False
                return
            closed.add(prey)
            gives = [need.gives.get(prey, 0) for need in self._needs]
            if (likeness := (prey.priority, prey.budgets, *gives)) not in seen:
                seen.add(likeness)
                self._extend([*chosen, prey], [a - b for a, b in zip(lacking, gives, strict=True)], closed)

    def _outlook(self, index: int, amount: int, closed: set[Candidate]) -> tuple[int, int, int] | None:
        """For one need: the fewest further victims, their least priority, and the least that the highest can be."""
        count, left, givers = 0, amount, []
        for prey, gives in self._largest[index]:
            if prey not in closed:
                givers.append((prey.priority + OFFSET, gives))
                if left > 0:
                    count, left = count + 1, left - gives
        givers.sort()
        for level, gives in givers:
            if (amount := amount - gives) <= 0:
                return count, givers[0][0], level
        return None


def _gentlest_first(prey: Candidate, need: Need) -> tuple[object, ...]:
    return any(not allowed for _, allowed in prey.budgets), prey.priority, -need.gives[prey], prey.ref
