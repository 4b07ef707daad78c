"""How sets of preemption victims are compared, and the search for the cheapest set that frees given amounts.

The comparison is kube-scheduler's, except that every pod of a lost gang counts as a victim (see `running_gangs.py`).
The search is branch and bound on a covering problem. It works on numbers alone, and `victim_search.py` checks its
result with the real scheduler.

A candidate is a pod that may be evicted, and a victim is one that is chosen. A set of victims stands for the whole of
each unit, a group that is evicted together, of which it has a pod.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from moorage_server.model.pods import Pod
from moorage_server.model.search_budget import SearchBudget
from moorage_server.preemption.running_gangs import RunningGroup, lost_groups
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
    group: RunningGroup | None = None
    """The innermost group of its gang."""
    losses: Mapping[RunningGroup, DisruptionCost] = field(default_factory=dict)
    """What it costs to lose each group of its gang, apart from budgets."""
    unit: Sequence[Candidate] = ()
    """If its group is evicted together, all the pods of that unit."""
    pods_lost: int = 1
    """How many pods are lost if it is the only victim."""
    likeness: Hashable = None
    """Candidates that differ in this are not interchangeable, even if they cost and free the same."""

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


def with_units(victims: Iterable[Candidate]) -> list[Candidate]:
    """The victims, and the pods that are evicted together with them."""
    evicted: dict[Candidate, None] = {}
    for victim in victims:
        if victim not in evicted:
            evicted.update(dict.fromkeys(victim.unit or (victim,)))
    return list(evicted)


def broken_budgets(victims: Iterable[Candidate]) -> dict[Candidate, list[str]]:
    """The victims that violate a budget, each with the keys of those budgets.

    As in kube-scheduler, the more important victims use up the allowed disruptions first.
    """
    spent, broken = Counter[str](), {}
    charged = (each for each in with_units(victims) if each.budgets)
    for candidate in sorted(charged, key=lambda each: each.importance, reverse=True):
        spent.update(key for key, _ in candidate.budgets)
        if keys := [key for key, allowed in candidate.budgets if spent[key] > allowed]:
            broken[candidate] = keys
    return broken


def disruption_cost_of(victims: Collection[Candidate]) -> DisruptionCost:
    members = [victim for victim in victims if victim.group]
    budget_violations = len(broken_budgets(victims)) if any(each.budgets or each.unit for each in victims) else 0
    lost = lost_by(members) if members else {}
    cost = cost_of_pods([each for each in victims if not is_among(each, lost)] if lost else victims)
    for loss in lost.values():
        cost = add_costs(cost, loss)
    return cost._replace(budget_violations=budget_violations) if budget_violations else cost


def cost_of_pods(pods: Collection[Candidate]) -> DisruptionCost:
    """The cost of losing exactly these pods, apart from budgets."""
    highest, age = max(((each.priority + PRIORITY_OFFSET, each.age) for each in pods), default=(-1, 0))
    return DisruptionCost(0, highest, sum(each.priority + PRIORITY_OFFSET for each in pods), len(pods), age)


def add_costs(one: DisruptionCost, other: DisruptionCost) -> DisruptionCost:
    highest, age = max((one.highest_priority, one.age), (other.highest_priority, other.age))
    return DisruptionCost(
        one.budget_violations + other.budget_violations,
        highest,
        one.priority_sum + other.priority_sum,
        one.victim_count + other.victim_count,
        age,
    )


def lost_by(victims: Iterable[Candidate]) -> dict[RunningGroup, DisruptionCost]:
    """The outermost groups that are lost with these victims, each with its cost."""
    members = [(victim.group, victim.losses) for victim in victims if victim.group]
    losses = {group.root: its_losses for group, its_losses in members}
    return {group: losses[group.root][group] for group in lost_groups(group for group, _ in members)}


def is_among(candidate: Candidate, groups: Collection[RunningGroup]) -> bool:
    return candidate.group is not None and any(group in groups for group in candidate.group.upwards())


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
        allows: Callable[[Sequence[Candidate]], bool] | None = None,
    ) -> None:
        """If `allows` rejects a set of victims, no set that contains it is tried."""
        self.best: list[Candidate] | None = None
        """None if no set costs less than `cost_limit`."""
        self.proven = True
        """False if the search stopped at its step limit, so that a set that does less harm may exist."""
        self._needs = needs
        self._earlier_victims = list(earlier_victims)
        self._cost_limit = cost_limit
        self._budget, self._allows = budget, allows
        self._in_trial_order = [
            sorted(need.frees, key=lambda candidate: _cheapest_first(candidate, need)) for need in needs
        ]
        self._largest_first = [sorted(need.frees.items(), key=lambda pair: -pair[1]) for need in needs]
        self._has_gangs = any(candidate.group for need in needs for candidate in need.frees)
        self._steps = 0
        self._extend([], [need.amount for need in needs], set())

    def _extend(self, chosen: list[Candidate], missing: list[int], excluded: set[Candidate]) -> None:
        """Try each way to add a victim to `chosen`. `missing` is what each requirement still lacks."""
        self._steps += 1
        self._budget.check()
        cost, more_victims, hardest_need = disruption_cost_of(self._earlier_victims + chosen), 0, -1
        (highest_priority, age), added_priority = (cost.highest_priority, cost.age), 0
        paid_for = self._paid_for(chosen) - excluded if self._has_gangs else set()
        for index, lacking in enumerate(missing):
            if lacking > 0 and hardest_need < 0:
                hardest_need = index
            if (amount := lacking - sum(self._needs[index].frees.get(each, 0) for each in paid_for)) > 0:
                if (bound := self._lower_bound(index, amount, excluded | paid_for if paid_for else excluded)) is None:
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
        if self._allows and not self._allows(self._earlier_victims + chosen):
            return
        if hardest_need < 0:
            self.best, self._cost_limit = chosen, cost
            return
        excluded, seen = set(excluded), set()
        in_order = self._in_trial_order[hardest_need]
        for candidate in sorted(in_order, key=lambda each: each not in paid_for) if paid_for else in_order:
            if candidate in excluded:
                continue
            # The step limit applies only once there is a cost to beat: the caller's, or that of a set that was found.
            # Under `allows` there may never be one.
            if self._steps > _MAX_STEPS and (self._cost_limit or self._allows):
                self.proven &= self._cost_limit is not None and at_least.harm >= self._cost_limit.harm
                return
            excluded.add(candidate)
            frees = [need.frees.get(candidate, 0) for need in self._needs]
            # Candidates that cost and free the same are interchangeable here, so only the youngest is tried.
            if (
                signature := (candidate.priority, candidate.budgets, candidate.group, candidate.likeness, *frees)
            ) not in seen:
                seen.add(signature)
                self._extend([*chosen, candidate], [a - b for a, b in zip(missing, frees, strict=True)], excluded)

    def _paid_for(self, chosen: list[Candidate]) -> set[Candidate]:
        """The candidates whose groups are lost already, so that evicting them costs nothing more."""
        lost = lost_by(self._earlier_victims + chosen)
        return {each for need in self._needs for each in need.frees if is_among(each, lost)} if lost else set()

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
    """A sort key: pods whose budgets allow a disruption first, then the least harm, then what frees the most."""
    return (
        any(not allowed for _, allowed in candidate.budgets),
        candidate.priority,
        candidate.pods_lost,
        -need.frees[candidate],
        candidate.importance,
    )
