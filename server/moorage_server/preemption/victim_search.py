"""Who may be evicted for a demand, and the search for the least harmful of them under a test that says "enough"."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from moorage_server.manifests import admit
from moorage_server.model.pods import Pod
from moorage_server.model.policies import PriorityClass
from moorage_server.plugins.base import Context
from moorage_server.preemption.budgets import Budgets
from moorage_server.preemption.disruption_cost import (
    Candidate,
    Cover,
    DisruptionCost,
    Need,
    broken_budgets,
    disruption_cost_of,
)
from moorage_server.scheduler.eviction import evict_all, named_claims
from moorage_server.state.node_table import NodeState, PodInfo

Enough = Callable[[Sequence[Candidate]], bool]

_MOST_ROUNDS = 48
_ANY_BROKEN_BUDGET = DisruptionCost(1)


class Preemptor:
    """What the searches of one Preempt share."""

    def __init__(self, pods: Sequence[Pod], priority: int, keep_budgets: bool, context: Context) -> None:
        self.context = context
        self.priority = priority
        """Victims have less."""
        self.budgets = Budgets(context.state)
        self.ceiling = _ANY_BROKEN_BUDGET if keep_budgets else None
        """Every plan must do less harm."""
        self.proven = True
        """No search was cut short."""
        self.trials = 0
        self._kept = named_claims(pods)
        self._own = {pod.meta.key: pod.meta.uid for pod in pods}
        self._classes = context.state.objects(PriorityClass)
        self._by_class: dict[str, int] = {}
        self._prey: dict[tuple[str, str], Candidate] = {}

    def priority_of(self, pod: Pod) -> int:
        if pod.priority is not None:
            return pod.priority
        if (priority := self._by_class.get(name := pod.priority_class)) is None:
            defaults = (each for each in self._classes.values() if each.global_default)
            named = self._classes.get(name) if name else min(defaults, key=lambda each: each.value, default=None)
            # A pod whose class is unknown may be the most important of all.
            unknown = self.priority if name else 0
            resolved = admit(pod, None, named).priority
            priority = self._by_class[name] = unknown if resolved is None else resolved
        return priority

    def may_evict(self, pod: Pod) -> bool:
        return self.priority_of(pod) < self.priority and not self.is_own(pod)

    def is_own(self, pod: Pod) -> bool:
        return self._own.get(pod.meta.key) == pod.meta.uid

    def prey(self, resident: PodInfo) -> Candidate:
        meta = resident.pod.meta
        if (prey := self._prey.get((meta.key, meta.uid))) is None:
            budgets = tuple((key, self.budgets.allowed(key)) for key in self.budgets.charged(resident))
            prey = self._prey[meta.key, meta.uid] = Candidate(resident, self.priority_of(resident.pod), budgets)
        return prey

    def candidates_on(self, nodes: Iterable[NodeState]) -> list[Candidate]:
        found = (self.prey(each) for node in nodes for each in node.pods.values() if self.may_evict(each.pod))
        return sorted(found, key=lambda prey: prey.importance)

    def evict(self, victims: Iterable[Candidate]) -> dict[tuple[str, str], tuple[str, ...]]:
        """As Reserve does. Gives the claims that go with each."""
        gone = evict_all(self.context.state, [prey.ref for prey in victims], self._kept)
        return {(victim.key, victim.uid): victim.claims for victim in gone}

    def trying(self, fits: Callable[[], bool]) -> Enough:
        """A test of victims that leaves the state as it was."""

        def enough(victims: Sequence[Candidate]) -> bool:
            self.trials += 1
            self.context.budget.next_search()
            self.context.budget.check()
            with self.context.state.fork():
                self.evict(victims)
                return fits()

        return enough

    def minimal(self, victims: list[Candidate], fits: Callable[[], bool]) -> list[Candidate]:
        """As `spare`, and much quicker where none can be spared."""
        # Held pods must be evicted before the others, which halving does not do.
        if any(prey.resident.hold for prey in victims) or self._any_to_spare(victims, self.trying(fits)):
            return spare(victims, self.trying(fits))
        return victims

    def _any_to_spare(self, victims: list[Candidate], enough: Enough) -> bool:
        """Halving lets the trials share their evictions."""
        if len(victims) <= 1:
            return bool(victims) and enough(())
        left, right = victims[: len(victims) // 2], victims[len(victims) // 2 :]
        for gone, doubtful in ((left, right), (right, left)):
            with self.context.state.fork():
                self.evict(gone)
                if self._any_to_spare(doubtful, enough):
                    return True
        return False

    def least_harmful(
        self,
        pool: Sequence[Candidate],
        needs: Sequence[Need],
        enough: Enough,
        ceiling: DisruptionCost | None,
        before: Sequence[Candidate] = (),
    ) -> list[Candidate] | None:
        """The best of `pool` below the ceiling, counting the harm of those evicted `before`.

        It picks the best set that meets the known needs. If that is not enough, it learns a further need: one of the
        pods without which nothing is enough.
        """
        needs = list(needs)
        for attempt in range(_MOST_ROUNDS):
            cover = Cover(needs, before, ceiling, self.context.budget)
            self.proven &= cover.proven
            if cover.best is None or enough(cover.best):
                return cover.best
            if not attempt and not enough(pool):
                return None
            others = [prey for prey in pool if prey not in cover.best]
            needs.append(Need(1, dict.fromkeys(_vital(cover.best, others, enough)[1], 1)))
        self.proven = False
        victims = spare(pool, enough)
        return victims if ceiling is None or disruption_cost_of([*before, *victims]) < ceiling else None


def spare(victims: Sequence[Candidate], enough: Enough) -> list[Candidate]:
    """Reprieve the most valuable first, until not one more can be. `victims` must be enough."""
    while True:
        broken = broken_budgets(victims)
        ranked = sorted(victims, key=lambda prey: (prey in broken, prey.importance), reverse=True)
        kept: list[Candidate] = []
        start, stride = 0, 1
        # The stride grows while reprieves succeed, so a few victims among thousands are found in few trials.
        while start < len(ranked):
            if enough(kept + ranked[start + stride :]):
                start, stride = start + stride, stride * 2
            elif stride > 1:
                stride //= 2
            else:
                kept.append(ranked[start])
                start += 1
        # Affinity and spread can make one reprieve allow another that failed before.
        if len(kept) == len(victims):
            return kept
        victims = kept


def _vital(base: list[Candidate], others: list[Candidate], enough: Enough) -> tuple[list[Candidate], list[Candidate]]:
    """Grow `base` by as many others as leave it not enough. Gives that, and the rest. All together are enough."""
    if len(others) <= 1:
        return base, others
    vital: list[Candidate] = []
    for half in (others[: len(others) // 2], others[len(others) // 2 :]):
        if enough(base + half):
            base, found = _vital(base, half, enough)
            vital += found
        else:
            base = base + half
    return base, vital
