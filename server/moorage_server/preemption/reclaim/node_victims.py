"""Victims that make room on nodes for a pending workload, among those that its queue's policies allow.

The search is that of priority preemption, with other candidates, and with a test of each set against the policies.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.preemption.disruption_cost import Candidate, with_units
from moorage_server.preemption.reclaim.policy import Policy
from moorage_server.preemption.reclaim.running import RunningWorkload, RunningWorkloads
from moorage_server.preemption.room_victims import victims_for_room
from moorage_server.preemption.victim_search import Preemptor
from moorage_server.scheduler.demand import Demand


class NodeVictimFinder:
    def __init__(self, policy: Policy, for_quota: Sequence[RunningWorkload]) -> None:
        """`for_quota` are victims that would free the quota. Those of the pending workload's queue lower its share."""
        self._policy = policy
        self._own_victims = {each for each in for_quota if each.queue is policy.pending.queue}
        self._numbers_by_key: dict[Hashable, int] = {}
        self._numbers: dict[RunningWorkload, int] = {}
        """Workloads that the policies treat alike have the same number."""
        self._answers: dict[tuple[int, ...], bool] = {}
        """Whether a set of victims is allowed, by their sorted numbers."""

    def find(
        self,
        demand: Demand,
        gangs: Sequence[Group],
        without_queue: Sequence[RunningWorkload],
        running: RunningWorkloads,
        keep_budgets: bool,
        context: Context,
    ) -> tuple[list[RunningWorkload] | None, bool]:
        """The victims, or None, and whether None is proven.

        The context's `gang_flavors` must be set, so that a trial keeps to the flavors' nodes and does not check quota.
        """
        policy = self._policy
        for each in (*policy.own, *policy.others):
            self._numbers[each] = self._numbers_by_key.setdefault(each.policy_key, len(self._numbers_by_key))
        workloads = [*policy.own, *(each for each in policy.others if self._allows([each])), *without_queue]
        ranks = {key: rank for rank, key in enumerate(sorted(set(map(self._order, workloads))))}
        by_ref = {ref: each for each in workloads for ref in each.refs}
        candidates = running.candidates({each: ranks[self._order(each)] for each in workloads})

        def workloads_of(victims: Iterable[Candidate]) -> list[RunningWorkload]:
            return list(dict.fromkeys(by_ref[each.ref] for each in with_units(victims)))

        pods = policy.pending.pods
        preemptor = Preemptor(pods, candidates, keep_budgets, context, lambda found: self._allows(workloads_of(found)))
        victims, is_proven = victims_for_room(pods, demand, gangs, preemptor)
        if victims is not None:
            return workloads_of(victims), True
        if all(self._answers.values()):
            return None, is_proven and (preemptor.proven or not keep_budgets)
        # A set that was passed over might have become allowed with more victims from the pending workload's side.
        policy.assume(())
        has_own_side = len({policy.sides[each.queue].ours for each in policy.others}) > 1
        may_improve = policy.own or (policy.strategies and has_own_side)
        return None, is_proven and preemptor.proven and not (may_improve and policy.queue.is_borrowing())

    def _order(self, workload: RunningWorkload) -> tuple[bool, bool, bool, int]:
        """Kueue's order, except that what frees missing quota as well comes before what does not."""
        policy, is_staying = self._policy, not workload.members[0].pod.meta.deleting
        return is_staying, workload.queue is policy.pending.queue, workload not in policy.for_quota, workload.priority

    def _allows(self, victims: Iterable[RunningWorkload]) -> bool:
        """Whether the policies allow these together, whether or not they free the quota."""
        queued = [each for each in self._own_victims.union(victims) if each.queue]
        if (key := tuple(sorted(map(self._numbers.__getitem__, queued)))) not in self._answers:
            self._answers[key] = self._policy.reasons(queued) is not None
        return self._answers[key]
