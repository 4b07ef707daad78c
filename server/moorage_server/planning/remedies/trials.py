"""Places a demand (a request's pods) on a fork, under some changes, exactly as Allocate would."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from moorage_server.model.errors import InvalidInput
from moorage_server.model.search_budget import OutOfTime
from moorage_server.model.verdict import Verdict
from moorage_server.planning.remedies.remedy import Steps
from moorage_server.plugins.base import Context
from moorage_server.preemption.whole_demand import verdict_on
from moorage_server.reservations.reserve import context_for
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.placement import Decisions, gangs_of, place_all
from moorage_server.scheduler.what_if.relaxation import Relaxation
from moorage_server.state.transaction import Transaction


class Trials:
    """Its methods raise OutOfTime, unless they say otherwise."""

    def __init__(self, transaction: Transaction, demand: Demand) -> None:
        self.transaction, self.demand = transaction, demand
        self.undecided = 0
        """How many trials have ended without an answer."""

    @property
    def context(self) -> Context:
        return context_for(self.transaction, self.demand)

    @contextmanager
    def assuming(self, steps: Steps) -> Iterator[None]:
        """Within the block, `demand` and the cluster have these changes. Whatever it does to the cluster is undone."""
        original = self.demand
        with self.transaction.state.fork():
            try:
                for relaxation, step in steps.items():
                    self.demand = relaxation.apply(relaxation.value(step), self.demand, self.context)
                yield
            finally:
                self.demand = original

    def fork(self) -> AbstractContextManager[None]:
        """Whatever the block does to the cluster is undone."""
        return self.assuming({})

    def place(self, *, explained: bool = False) -> tuple[Verdict, Decisions]:
        """Leaves the pods placed, so call it within `assuming` or `fork`."""
        context = replace(self.context, describes_refusals=explained)
        context.budget.next_search()
        gangs = gangs_of(self.demand, context)
        decided = place_all(self.demand, context)
        verdict = verdict_on(gangs, decided)
        self.undecided += verdict is Verdict.UNDECIDED
        return verdict, decided

    def fits(self, steps: Steps) -> bool:
        try:
            with self.assuming(steps):
                return self.place()[0] is Verdict.POSSIBLE
        except InvalidInput:  # The API server would not accept the changed pod.
            return False

    def fewest_steps(self, enough: Steps, order: list[Relaxation] | None = None) -> tuple[Steps, bool]:
        """Takes back as much of each change as it can, in `order`, and says whether none can be one step smaller.

        The demand must fit with `enough`, and not without any change. If time runs out, the result is still enough.
        """
        steps, undecided = dict(enough), self.undecided
        try:
            for relaxation in order or list(steps):
                too_few = 0 if len(_without_zeros(steps)) == 1 else -1
                # An amount that was worked out is usually the least already.
                step = steps[relaxation] - 1
                while step > too_few:
                    if self.fits(_without_zeros(steps | {relaxation: step})):
                        steps[relaxation] = step
                    else:
                        too_few = step
                    step = (too_few + steps[relaxation]) // 2
        except OutOfTime:
            self.undecided += 1
        return _without_zeros(steps), self.undecided == undecided


def _without_zeros(steps: Steps) -> Steps:
    return {relaxation: step for relaxation, step in steps.items() if step}
