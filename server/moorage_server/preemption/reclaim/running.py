"""The workloads that reclaim could evict. A workload is a whole gang, or a pod that is in none.

A pod is held while Reserve keeps room for it, and its hold is nominated while it waits for victims to go.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from moorage_server.model.pods import Pod
from moorage_server.plugins.base import Context
from moorage_server.plugins.quota.accounts import Entry, FlavorResource, QueueAccount
from moorage_server.plugins.quota.ledger import Ledger, record_key_of
from moorage_server.plugins.quota.priority import created_at, priority_of
from moorage_server.preemption.budgets import DisruptionBudgets
from moorage_server.preemption.candidates import Candidates, ListedCandidates, PriorityCandidates
from moorage_server.preemption.disruption_cost import age_of
from moorage_server.preemption.reclaim.chains import SAFE_FROM_BORROWERS, SAFE_FROM_EQUALS, chain_lengths
from moorage_server.preemption.running_gangs import RunningGangs, RunningGroup
from moorage_server.state import keys
from moorage_server.state.node_table import PodInfo, pod_info_of


@dataclass(eq=False)
class RunningWorkload:
    members: Sequence[PodInfo]
    queue: QueueAccount | None
    """None for pods that have no queue. They may be evicted only to make room on nodes."""
    priority: int
    entries: Sequence[Entry]
    """What its queue is charged for it."""
    minimum_entries: Sequence[Entry]
    """The same, without a gang's members beyond its minimum."""
    chain_length: int = 0
    """How many evictions in a row led to its place. See `chains`."""

    @property
    def is_safe_from_borrowers(self) -> bool:
        return self.chain_length >= SAFE_FROM_BORROWERS

    @cached_property
    def keys(self) -> frozenset[FlavorResource]:
        return frozenset([key for _, key, _ in self.entries])

    @cached_property
    def refs(self) -> list[tuple[str, str]]:
        """The key and UID of each member."""
        return [(each.pod.meta.key, each.pod.meta.uid) for each in self.members]

    @cached_property
    def created(self) -> float:
        return min([created_at(each.pod) for each in self.members])

    @cached_property
    def importance(self) -> tuple[int, int, float, tuple[str, str]]:
        """A sort key: the lowest priority first, then the one that started last, then by name."""
        return self.priority, max([age_of(each.pod) for each in self.members]), -self.created, self.refs[0]

    @cached_property
    def policy_key(self) -> Hashable:
        """Equal for workloads that the policies treat alike."""
        return self.queue, self.priority, tuple(self.entries), len(self.minimum_entries), self.is_safe_from_borrowers

    def amount(self, of: Collection[FlavorResource]) -> int:
        return sum([amount for _, key, amount in self.entries if key in of])


class RunningWorkloads:
    """Reads a queue's workloads when they are first asked for, which must be while no trial has changed the state."""

    def __init__(self, ledger: Ledger, spared: Collection[str], context: Context) -> None:
        """`spared` has the keys of the placed members of the pending pods' own gangs."""
        self._ledger, self._spared, self._context, self._state = ledger, spared, context, context.state
        self.gangs = RunningGangs((), context)
        self.budgets = DisruptionBudgets(context.state)
        self._by_queue: dict[QueueAccount, list[RunningWorkload]] = {}

    def of(self, queue: QueueAccount) -> list[RunningWorkload]:
        """Those that the policies of some queue may cover."""
        if queue not in self._by_queue:
            self._context.budget.next_search()
            pods = self._placed(self._ledger.records_of(queue))
            self.gangs.add(pods, self._context, whole=True)
            evictable = (each for each in self._together(pods) if all(self._may_evict(pod, queue) for pod in each))
            self._by_queue[queue] = [self._workload(members, queue) for members in evictable]
            if lengths := chain_lengths(queue.name, self._state):
                _set_chain_lengths(self._by_queue[queue], lengths, queue)
        return self._by_queue[queue]

    def without_queue(self, pending: Sequence[Pod], priority: int) -> list[RunningWorkload]:
        """The pods that have no queue, and that may be evicted at this priority. Their gangs need not go whole."""
        nodes, is_queued = self._state.nodes.by_name.values(), self._ledger.is_queued
        pods = [each for node in nodes for each in node.pods.values() if not is_queued(each)]
        self.gangs.add(pods, self._context)
        candidates = PriorityCandidates(pending, self._spared, priority, self.gangs, self.budgets, self._state)
        evictable = (
            each for each in self._together(pods) if candidates.may_evict(each[0]) and not any(map(is_queued, each))
        )
        return [
            RunningWorkload(members, None, max(map(candidates.priority_of, members)), (), ()) for members in evictable
        ]

    def candidates(self, priorities: Mapping[RunningWorkload, int]) -> Candidates:
        """The members of these workloads, for the searches that work on pods."""
        listed = {ref: (priority, each.policy_key) for each, priority in priorities.items() for ref in each.refs}
        return ListedCandidates(listed, self.gangs, self.budgets)

    def already_evicting(self) -> list[RunningWorkload]:
        """The pods that go anyway, each by itself: those of queues that terminate, and nominated holds' victims."""
        state, records = self._state, set(self._ledger.terminating)
        for key, uid in {(each.key, each.uid) for hold in state.holds.nominated.values() for each in hold.victims}:
            records.update(map(keys.hold_key, state.holds_of(key, uid)))
            records.update([keys.key_of(pod)] if (pod := state.observed_pod(key, uid)) else ())
        return [
            self._workload([each], self._ledger.queue_of(record_key_of(each))) for each in self._placed(sorted(records))
        ]

    def _placed(self, record_keys: Iterable[str]) -> list[PodInfo]:
        records, minor = self._state.records, self._state.features.minor
        return [placed for key in record_keys if (placed := pod_info_of(records.get(key), minor))]

    def _together(self, pods: Iterable[PodInfo]) -> Iterator[Sequence[PodInfo]]:
        """Each set of pods that is evicted together."""
        units = set[RunningGroup]()
        for pod in pods:
            if (group := self.gangs.group_of(pod)) is None or group.unit is None:
                yield [pod]
            elif group.unit not in units:
                units.add(group.unit)
                yield group.unit.members

    def _may_evict(self, pod: PodInfo, queue: QueueAccount) -> bool:
        # The victims of a nominated hold would have gone for nothing, and Kueue evicts what it has admitted itself.
        if pod.hold and (pod.hold.victims or pod.hold.keeps_planned_place):
            return False
        if self._ledger.queue_of(record_key_of(pod)) is not queue or self._ledger.workloads.find(pod.pod):
            return False
        group = self.gangs.group_of(pod)
        return group is None or (group.preemptible and pod.pod.meta.key not in self._spared)

    def _workload(self, members: Sequence[PodInfo], queue: QueueAccount | None) -> RunningWorkload:
        priority = max([priority_of(each.pod, self._state, self.gangs.priority_of(each)) for each in members])
        charges = [self._ledger.charged_for(record_key_of(each)) for each in members]
        if len(charges) == 1 or (group := self.gangs.group_of(members[0])) is None:
            return RunningWorkload(members, queue, priority, charges[0], charges[0])
        minimum = charges[: max(len(charges) - group.root.spare_pods, 1)]
        return RunningWorkload(members, queue, priority, list(chain(*charges)), list(chain(*minimum)))


def _set_chain_lengths(workloads: Sequence[RunningWorkload], lengths: Mapping[str, int], queue: QueueAccount) -> None:
    for workload in workloads:
        workload.chain_length = max([lengths.get(key, 0) for key, _ in workload.refs])
    safest = [each for each in workloads if each.chain_length >= SAFE_FROM_EQUALS]
    # They started without borrowing. If they borrow now, say because a quota was lowered, a lender must get its own.
    if QueueAccount(queue.spec).would_borrow(entry for each in safest for entry in each.minimum_entries):
        for workload in safest:
            workload.chain_length = SAFE_FROM_EQUALS - 1
