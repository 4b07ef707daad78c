"""The waiting line: the workloads in order of admission, each with the reason why it waits."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain

from moorage_server.model.queues import QueuePreemption
from moorage_server.model.verdict import Verdict
from moorage_server.plugins.base import Context
from moorage_server.plugins.quota.accounts import QueueAccount
from moorage_server.plugins.quota.ledger import Ledger
from moorage_server.plugins.quota.shortages import describe_all
from moorage_server.preemption.preempt import preempt
from moorage_server.preemption.whole_demand import verdict_on
from moorage_server.queues.needs import Fit, Need
from moorage_server.queues.order import in_order
from moorage_server.queues.workloads import WaitReason, Workload
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.held_room import usable_rooms
from moorage_server.scheduler.placement import Decisions, place_all
from moorage_server.state.records import Outcome

MAX_TRIES = 200
"""How many workloads one call may try to place."""
_MAX_PREEMPTION_TRIES = 10


def waiting_line(
    workloads: Sequence[Workload], ledger: Ledger, context: Context, *, try_placement: bool = False
) -> list[Workload]:
    """Order the workloads, and set their reasons. The state is left as it was."""
    with context.state.fork(), ExitStack() as charges:
        line = list(_Admission(workloads, ledger, context, charges, MAX_TRIES if try_placement else 0).run())
    ledger.settle()
    return line + [workload for workload in workloads if workload.need is None]


def may_preempt(queue: QueueAccount) -> bool:
    return queue.spec.preemption != QueuePreemption()


def try_to_place(workload: Workload, context: Context) -> tuple[Verdict, Decisions]:
    """Place it as Reserve would. Its holds are left in the state."""
    decided = place_all(Demand(workload.pods), context)
    return verdict_on([workload.gang] if workload.gang else [], decided), decided


class _Admission:
    """Admits the workloads in turn, by placing them or else by only charging their queues."""

    def __init__(
        self, workloads: Sequence[Workload], ledger: Ledger, context: Context, charges: ExitStack, tries: int
    ) -> None:
        self._workloads, self._ledger, self._context, self._charges = workloads, ledger, context, charges
        self._tries = tries
        fits = {need: need.fit() for need in {each.need for each in workloads if each.need}}
        self._lacking = {need: describe_all(fit.shortages, ledger) for need, fit in fits.items() if fit.shortages}
        """The message for each need that lacks quota before any workload is admitted."""
        self._heads: dict[QueueAccount, Workload] = {}
        """The workload that blocks each StrictFIFO queue."""
        self._refusals: dict[Hashable, tuple[WaitReason, str]] = {}
        """By `_refusal_key`, so that a long line of like pods costs one try."""
        self._tried_preemption: set[QueueAccount] = set()

    def run(self) -> Iterator[Workload]:
        budget = self._context.budget
        first = ((each, each.need.fit()) for each in self._workloads if each.is_partly_placed and each.need)
        others = (each for each in self._workloads if not each.is_partly_placed)
        for workload, fit in chain(first, in_order(others, bool(self._context.state.settings.fair_sharing))):
            budget.next_search()
            budget.check()
            assert workload.need is not None
            queue, workload.borrows = workload.need.queue, fit.borrows
            if (head := self._heads.get(queue)) and not workload.is_partly_placed:
                message = f"{head.name} is ahead of it in {queue.title}, which is StrictFIFO"
                workload.reason, workload.message = WaitReason.BEHIND_HEAD, message
            else:
                workload.reason, workload.message = self._admit(workload, workload.need, fit)
                if workload.reason in (WaitReason.LACKS_QUOTA, WaitReason.LACKS_ROOM):
                    self._try_preemption(workload, queue)
                if queue.spec.strict_fifo and workload.reason not in (WaitReason.HAS_QUOTA, WaitReason.CAN_START):
                    self._heads.setdefault(queue, workload)
            yield workload

    def _admit(self, workload: Workload, need: Need, fit: Fit) -> tuple[WaitReason, str]:
        if need in self._lacking:
            return WaitReason.LACKS_QUOTA, self._lacking[need]
        if fit.shortages:
            return WaitReason.QUOTA_GOES_TO_OTHERS, f"the free quota of {need.queue.title} goes to those ahead of it"
        if (self._tries or self._refusals) and (known := self._refusals.get(self._refusal_key(workload))):
            return known
        if not self._tries:
            self._charges.enter_context(need.queue.charged(fit.entries))
            return WaitReason.HAS_QUOTA, f"{need.queue.title} has the quota for it"
        self._tries -= 1
        verdict, decided = try_to_place(workload, self._context)
        self._ledger.settle()
        if verdict is Verdict.POSSIBLE:
            return WaitReason.CAN_START, "it has the quota and a place"
        refusal = self._refusals[self._refusal_key(workload)] = _refusal(decided)
        return refusal

    def _refusal_key(self, workload: Workload) -> Hashable:
        """Equal for lone pods that get the same refusal, whichever other pods have been placed in between."""
        pod = workload.pods[0]
        if workload.gang or pod.topology or pod.ports or pod.volumes or pod.meta.annotations or pod.nominated_node:
            return workload
        rooms = usable_rooms(workload.pods, None, self._context)
        return workload.need, pod.priority, tuple(pod.meta.labels.items()), rooms

    def _try_preemption(self, workload: Workload, queue: QueueAccount) -> None:
        tried, context = self._tried_preemption, self._context
        if self._tries and may_preempt(queue) and queue not in tried and len(tried) < _MAX_PREEMPTION_TRIES:
            tried.add(queue)
            context = replace(context, usable_rooms=usable_rooms(workload.pods, workload.gang, context))
            with context.state.fork():
                plan = preempt(Demand(workload.pods), False, context)
            self._ledger.settle()
            if plan.verdict is Verdict.POSSIBLE and (count := len(plan.victims)):
                message = f"it can start once {'1 pod is' if count == 1 else f'{count} pods are'} preempted"
                workload.reason, workload.message = WaitReason.CAN_PREEMPT, f"{message}: {workload.message}"


def _refusal(decided: Decisions) -> tuple[WaitReason, str]:
    refused = next(decision for decision in decided.decisions if not decision.node)
    message = next((gang.message for gang in decided.gangs if gang.message), refused.message)
    if refused.outcome is Outcome.UNDECIDED:
        return WaitReason.HAS_QUOTA, message
    if refused.outcome is Outcome.ERROR:
        return WaitReason.INADMISSIBLE, refused.message
    if refused.lacks_only_quota:
        return WaitReason.LACKS_QUOTA, refused.message
    return WaitReason.LACKS_ROOM, message
