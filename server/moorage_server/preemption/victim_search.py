"""The search for the cheapest victims among the pods that a preemption may evict (the candidates).

The search knows nothing of scheduling rules. It is given a test that says whether evicting some pods is enough, and
learns from each failure which other pods matter (an implicit hitting set search). `pod_victims.py` and `preempt.py`
supply the tests. Cost is the disruption cost of `disruption_cost.py`.

To reprieve a victim is to keep it after all, as in kube-scheduler. A fork is a set of tentative changes to the
in-memory cluster state, which can be undone. A hold is Moorage's record that a node and devices are reserved for a pod.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from moorage_server.model.pods import Pod
from moorage_server.plugins.base import Context
from moorage_server.plugins.nominated_pods.index import NominationIndex
from moorage_server.preemption.candidates import Candidates
from moorage_server.preemption.disruption_cost import (
    Candidate,
    CheapestCover,
    DisruptionCost,
    VictimRequirement,
    broken_budgets,
    disruption_cost_of,
    with_units,
)
from moorage_server.scheduler.eviction import evict_all, named_claims

VictimTest = Callable[[Sequence[Candidate]], bool]
"""Says whether the pending pods fit once these victims are evicted."""

_MAX_ROUNDS = 48
_ANY_BROKEN_BUDGET = DisruptionCost(1)
"""As a cost limit, it allows exactly the sets of victims that violate no PodDisruptionBudget."""


class Preemptor:
    """The pending pods of one Preempt call, and what the searches for their victims share."""

    def __init__(
        self,
        pods: Sequence[Pod],
        candidates: Candidates,
        keep_budgets: bool,
        context: Context,
        allows: Callable[[Sequence[Candidate]], bool] | None = None,
    ) -> None:
        """`allows` says whether some candidates may be evicted together. None means that any may."""
        self.context = replace(context, ignored_nominations=context.state.index(NominationIndex).keys_among(pods))
        """For the searches, in which the pods keep no nominated room from each other."""
        self.request_context = replace(context, describes_refusals=False)
        """For testing victims by placing the pods as Reserve would."""
        self.candidates, self._allows = candidates, allows
        self.cost_limit = _ANY_BROKEN_BUDGET if keep_budgets else None
        """A set of victims must cost less than this."""
        self.proven = True
        """False once a search was cut short, so that cheaper victims may exist."""
        self.trials = 0
        """How many sets of victims have been tested. It limits work without reading a clock."""
        self._kept_claims = named_claims(pods)

    def evict(self, victims: Iterable[Candidate]) -> dict[tuple[str, str], tuple[str, ...]]:
        """Take the victims and their units out of the state. Returns the claims that each frees, by key and UID."""
        gone = evict_all(self.context.state, [candidate.ref for candidate in with_units(victims)], self._kept_claims)
        return {(victim.key, victim.uid): victim.claims for victim in gone}

    def accepts(self, victims: Sequence[Candidate], cost_limit: DisruptionCost | None) -> bool:
        """Whether these may be evicted together, and cost less than the limit."""
        is_cheaper = cost_limit is None or disruption_cost_of(victims) < cost_limit
        return is_cheaper and (self._allows is None or self._allows(victims))

    def victim_test(self, fits: Callable[[], bool]) -> VictimTest:
        """A test that evicts the victims in a fork of the state, calls `fits`, and undoes the evictions."""

        def is_enough(victims: Sequence[Candidate]) -> bool:
            self.trials += 1
            self.context.budget.next_search()
            self.context.budget.check()
            with self.context.state.fork():
                self.evict(victims)
                return fits()

        return is_enough

    def reprieve_quickly(self, victims: list[Candidate], fits: Callable[[], bool]) -> list[Candidate]:
        """Like `reprieve`, but much quicker when every victim is needed."""
        # Pods that only have a hold must be evicted before bound ones, and splitting in halves ignores that order.
        is_enough = self.victim_test(fits)
        if any(each.pod_info.hold for each in with_units(victims)) or self._can_reprieve_any(victims, is_enough):
            return reprieve(victims, is_enough)
        return victims

    def _can_reprieve_any(self, victims: list[Candidate], is_enough: VictimTest) -> bool:
        """Whether any one victim is unnecessary. Splitting them in halves lets the trials share their evictions."""
        if len(victims) <= 1:
            return bool(victims) and is_enough(())
        left, right = victims[: len(victims) // 2], victims[len(victims) // 2 :]
        for gone, remaining in ((left, right), (right, left)):
            with self.context.state.fork():
                self.evict(gone)
                if self._can_reprieve_any(remaining, is_enough):
                    return True
        return False

    def cheapest_victims(
        self,
        candidates: Sequence[Candidate],
        needs: Sequence[VictimRequirement],
        is_enough: VictimTest,
        cost_limit: DisruptionCost | None,
        earlier_victims: Sequence[Candidate] = (),
    ) -> list[Candidate] | None:
        """The cheapest of the candidates that are enough and, with `earlier_victims`, cost less than `cost_limit`.

        Each round picks the cheapest set that meets the known requirements. If that is not enough, it adds a
        requirement: the victims must include one of the pods that `_essential` finds.
        """
        needs = list(needs)
        for round_number in range(_MAX_ROUNDS):
            cover = CheapestCover(needs, earlier_victims, cost_limit, self.context.budget, self._allows)
            self.proven &= cover.proven
            if cover.best is None or is_enough(cover.best):
                return cover.best
            if not round_number and not is_enough(candidates):
                return None
            others = [candidate for candidate in candidates if candidate not in cover.best]
            _, essential = _essential(cover.best, others, is_enough)
            needs.append(VictimRequirement(1, dict.fromkeys(essential, 1)))
        self.proven = False
        victims = reprieve(candidates, is_enough)
        return victims if self.accepts([*earlier_victims, *victims], cost_limit) else None


def reprieve(victims: Sequence[Candidate], is_enough: VictimTest) -> list[Candidate]:
    """Drop victims that are not needed, until none can be dropped. `victims` must be enough.

    Those that violate a PodDisruptionBudget are tried first, and then the most important. At equal priority, a pod is
    more important if more pods are lost with it.
    """
    while True:
        broken = broken_budgets(victims)
        ranked = sorted(
            victims, key=lambda each: (each in broken, each.priority, each.pods_lost, each.importance), reverse=True
        )
        kept: list[Candidate] = []
        start, stride = 0, 1
        # The stride grows while reprieves succeed, so a few victims among thousands are found in few trials.
        while start < len(ranked):
            if is_enough(kept + ranked[start + stride :]):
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


def _essential(
    base: list[Candidate], others: list[Candidate], is_enough: VictimTest
) -> tuple[list[Candidate], list[Candidate]]:
    """Add as many of `others` to `base` as leave it still not enough. All of them together must be enough.

    Returns the grown set and the remaining pods. Any set of victims that is enough includes one of the remaining pods.
    """
    if len(others) <= 1:
        return base, others
    essential: list[Candidate] = []
    for half in (others[: len(others) // 2], others[len(others) // 2 :]):
        if is_enough(base + half):
            base, found = _essential(base, half, is_enough)
            essential += found
        else:
            base = base + half
    return base, essential
