"""How sets of preemption victims are compared, and the search for the cheapest set that frees given amounts.

The comparison is kube-scheduler's. The search is branch and bound on a covering problem. It works on numbers alone, and
`victim_search.py` checks its result with the real scheduler.

A candidate is a pod that may be evicted, and a victim is one that is chosen.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from moorage_server.model.pods import Pod
from moorage_server.model.search_budget import SearchBudget
from moorage_server.state.node_table import PodInfo

PRIORITY_OFFSET = 2**31
"""As in kube-scheduler, added to each priority so that a victim never lowers the sum."""
_MAX_STEPS = 1500
_END_OF_TIME = 2**38
"""In seconds since 1970, a time that is later than any that RFC 3339 can express."""


class DisruptionCost(NamedTuple):
    """The cost of evicting a set of pods. Tuples compare field by field, in kube-scheduler's order. Less is better."""

    budget_violations: int = 0
    """How many victims violate a PodDisruptionBudget."""
    highest_priority: int = -1
    """The highest priority of a victim. This and the sum include PRIORITY_OFFSET."""
    priority_sum: int = 0
    victim_count: int = 0
    age: int = 0
    """The greatest `age_of` among the victims of the highest priority. It only breaks ties."""

    @property
    def harm(self) -> tuple[int, ...]:
        """The cost without its tie-break."""
        return self[:4]


def age_of(pod: Pod) -> int:
    """A number that is greater for a pod that started earlier. It is zero for one that has not started."""
    return _seconds_to_end_of_time(pod.start_time) if pod.start_time else 0


@lru_cache(maxsize=1 << 16)
def _seconds_to_end_of_time(start_time: str) -> int:
    try:
        return _END_OF_TIME - int(datetime.fromisoformat(start_time).timestamp())
    except (ValueError, OverflowError):
        # A pod that someone wrote can have any text here, and a tie-break is no reason to refuse a plan.
        return 0


@dataclass(slots=True, eq=False)
class Candidate:
    """A pod that may be evicted."""

    pod_info: PodInfo
    priority: int
    budgets: tuple[tuple[str, int], ...]
    """The key of each PodDisruptionBudget that evicting it counts against, with the disruptions that it allows."""
    age: int
    """See `age_of`."""

    @property
    def ref(self) -> tuple[str, str]:
        """The pod's key and UID."""
        return self.pod_info.pod.meta.key, self.pod_info.pod.meta.uid

    @property
    def importance(self) -> tuple[int, int, tuple[str, str]]:
        """A sort key: by priority and age, like MoreImportantPod, and then by name so that every server agrees."""
        return self.priority, self.age, self.ref


class VictimRequirement(NamedTuple):
    """The victims must free at least `amount` of something in total. `frees` says how much each candidate frees."""

    amount: int
    frees: Mapping[Candidate, int]


def broken_budgets(victims: Iterable[Candidate]) -> dict[Candidate, list[str]]:
    """The victims that violate a budget, each with the keys of those budgets.

    As in kube-scheduler, the more important victims use up the allowed disruptions first.
    """
    spent, broken = Counter[str](), {}
    for candidate in sorted((each for each in victims if each.budgets), key=lambda each: each.importance, reverse=True):
        spent.update(key for key, _ in candidate.budgets)
        if keys := [key for key, allowed in candidate.budgets if spent[key] > allowed]:
            broken[candidate] = keys
    return broken


def disruption_cost_of(victims: Collection[Candidate]) -> DisruptionCost:
    priorities = [candidate.priority + PRIORITY_OFFSET for candidate in victims]
    budget_violations = len(broken_budgets(victims)) if any(candidate.budgets for candidate in victims) else 0
    highest, age = max(((each.priority + PRIORITY_OFFSET, each.age) for each in victims), default=(-1, 0))
    return DisruptionCost(budget_violations, highest, sum(priorities), len(priorities), age)


class CheapestCover:
    """Finds the cheapest victims that meet every requirement. The constructor runs the search.

    Costs include `earlier_victims`, which are already chosen.
    """

    def __init__(
        self,
        needs: Sequence[VictimRequirement],
        earlier_victims: Sequence[Candidate],
        cost_limit: DisruptionCost | None,
        budget: SearchBudget,
    ) -> None:
        self.best: list[Candidate] | None = None
        """None if no set costs less than `cost_limit`."""
        self.proven = True
        """False if the search stopped at its step limit, so that a set that does less harm may exist."""
        self._needs = needs
        self._earlier_victims = list(earlier_victims)
        self._cost_limit = cost_limit
        self._budget = budget
        self._in_trial_order = [
            sorted(need.frees, key=lambda candidate: _cheapest_first(candidate, need)) for need in needs
        ]
        self._largest_first = [sorted(need.frees.items(), key=lambda pair: -pair[1]) for need in needs]
        self._steps = 0
        self._extend([], [need.amount for need in needs], set())

    def _extend(self, chosen: list[Candidate], missing: list[int], excluded: set[Candidate]) -> None:
        """Try each way to add a victim to `chosen`. `missing` is what each requirement still lacks."""
        self._steps += 1
        self._budget.check()
        cost, more_victims, hardest_need = disruption_cost_of(self._earlier_victims + chosen), 0, -1
        (highest_priority, age), added_priority = (cost.highest_priority, cost.age), 0
        for index, amount in enumerate(missing):
            if amount > 0:
                if (bound := self._lower_bound(index, amount, excluded)) is None:
                    return
                count, lowest, highest, its_age = bound
                highest_priority, age = max((highest_priority, age), (highest, its_age))
                # If the victims so far are all below that highest priority, a further victim must have it.
                last = highest if highest > cost.highest_priority else lowest
                added_priority = max(added_priority, (count - 1) * lowest + last)
                if count > more_victims:
                    more_victims, hardest_need = count, index
        at_least = DisruptionCost(
            cost.budget_violations,
            highest_priority,
            cost.priority_sum + added_priority,
            cost.victim_count + more_victims,
            age,
        )
        if self._cost_limit and at_least >= self._cost_limit:
            return
        if not more_victims:
            self.best, self._cost_limit = chosen, cost
            return
        excluded, seen = set(excluded), set()
        for candidate in self._in_trial_order[hardest_need]:
            if candidate in excluded:
                continue
            # The step limit applies only once there is a cost to beat: the caller's, or that of a set that was found.
            if self._steps > _MAX_STEPS and self._cost_limit:
                self.proven &= at_least.harm >= self._cost_limit.harm
                return
            excluded.add(candidate)
            frees = [need.frees.get(candidate, 0) for need in self._needs]
            # Candidates that cost and free the same are interchangeable here, so only the youngest is tried.
            if (signature := (candidate.priority, candidate.budgets, *frees)) not in seen:
                seen.add(signature)
                self._extend([*chosen, candidate], [a - b for a, b in zip(missing, frees, strict=True)], excluded)

    def _lower_bound(self, index: int, amount: int, excluded: set[Candidate]) -> tuple[int, int, int, int] | None:
        """What meeting one requirement takes at least, or None if it cannot be met.

        That is the fewest further victims, their lowest priority, and the least that the priority and the age of the
        most important of them can be.
        """
        count, left, available = 0, amount, []
        for candidate, frees in self._largest_first[index]:
            if candidate not in excluded:
                available.append((candidate.priority + PRIORITY_OFFSET, candidate.age, frees))
                if left > 0:
                    count, left = count + 1, left - frees
        available.sort()
        for highest, age, frees in available:
            if (amount := amount - frees) <= 0:
                return count, available[0][0], highest, age
        return None


def _cheapest_first(candidate: Candidate, need: VictimRequirement) -> tuple[object, ...]:
    """A sort key: pods whose budgets allow a disruption first, then the lowest priority, then what frees the most."""
    return (
        any(not allowed for _, allowed in candidate.budgets),
        candidate.priority,
        -need.frees[candidate],
        candidate.importance,
    )
