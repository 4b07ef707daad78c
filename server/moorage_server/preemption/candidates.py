"""Which pods a preemption may evict: the candidates.

A pod's priority is its gang's, if that has one. A unit is a group whose pods are evicted together, so it is as
important as its most important pod.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

from moorage_server.manifests import admit
from moorage_server.model.pods import Pod
from moorage_server.model.policies import PriorityClass
from moorage_server.plugins.quota.index import QuotaIndex
from moorage_server.preemption.budgets import DisruptionBudgets
from moorage_server.preemption.disruption_cost import (
    Candidate,
    DisruptionCost,
    age_of,
    cost_of_pods,
)
from moorage_server.preemption.running_gangs import RunningGangs, RunningGroup, lost_groups
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import NodeState, PodInfo
from moorage_server.state.priorities import PriorityIndex

_HIGHEST_PRIORITY = 2**31 - 1
_SYSTEM_CRITICAL = 2_000_000_000


class Candidates:
    """The bound and held pods as they were at construction, whatever is evicted from the state later."""

    def __init__(self, priority: int, gangs: RunningGangs, budgets: DisruptionBudgets) -> None:
        self.priority = priority
        """Only pods of lower priority than this may be evicted."""
        self.gangs, self.budgets = gangs, budgets
        self._evictable_units: dict[RunningGroup, bool] = {}
        self._candidates: dict[tuple[str, str], Candidate] = {}

    def priority_of(self, pod_info: PodInfo) -> int:
        raise NotImplementedError

    def may_evict(self, pod_info: PodInfo) -> bool:
        group = self.gangs.group_of(pod_info)
        if group is None or group.unit is None:
            return self._may_evict_alone(pod_info)
        if group.unit not in self._evictable_units:
            self._evictable_units[group.unit] = all(map(self._may_evict_alone, group.unit.members))
        return self._evictable_units[group.unit]

    def of(self, pod_info: PodInfo) -> Candidate:
        """The same object on every call, since candidates are compared by identity."""
        ref = pod_info.pod.meta.key, pod_info.pod.meta.uid
        if ref not in self._candidates:
            if group := self.gangs.group_of(pod_info):
                self._add_gang(group.root)
            else:
                self._add(pod_info)
        return self._candidates[ref]

    def on(self, nodes: Iterable[NodeState]) -> list[Candidate]:
        """The pods on these nodes that may be evicted, least important first."""
        found = (self.of(each) for node in nodes for each in node.pods.values() if self.may_evict(each))
        return sorted(found, key=lambda candidate: candidate.importance)

    def _may_evict_alone(self, pod_info: PodInfo) -> bool:
        return self.priority_of(pod_info) < self.priority

    def _add(self, pod_info: PodInfo) -> Candidate:
        candidate = Candidate(
            pod_info, self.priority_of(pod_info), self.budgets.charges(pod_info), age_of(pod_info.pod)
        )
        self._candidates[candidate.ref] = candidate
        return candidate

    def _add_gang(self, root: RunningGroup) -> None:
        """Make a candidate of every member, even of one that may not be evicted, since it can still be lost."""
        members: dict[RunningGroup, list[Candidate]] = {}
        own_members: dict[RunningGroup, list[Candidate]] = {}
        for candidate in map(self._add, root.members):
            candidate.group = self.gangs.group_of(candidate.pod_info)
            assert candidate.group is not None
            own_members.setdefault(candidate.group, []).append(candidate)
            for group in candidate.group.upwards():
                members.setdefault(group, []).append(candidate)
        losses: dict[RunningGroup, DisruptionCost] = {group: cost_of_pods(pods) for group, pods in members.items()}
        for group, candidates in own_members.items():
            pods_lost = sum(len(lost.members) for lost in lost_groups([group])) or 1
            for candidate in candidates:
                candidate.losses, candidate.pods_lost = losses, pods_lost
                candidate.unit = members[group.unit] if group.unit else ()


class PriorityCandidates(Candidates):
    """The pods of lower priority that have no queue. At a system-critical priority, those of queues too."""

    def __init__(
        self,
        pods: Sequence[Pod],
        fellow_members: Collection[str],
        priority: int,
        gangs: RunningGangs,
        budgets: DisruptionBudgets,
        state: ClusterState,
    ) -> None:
        """Room is wanted for `pods`. `fellow_members` has the keys of the placed members of their gangs."""
        super().__init__(priority, gangs, budgets)
        self._own_uids, self._fellow_members = {pod.meta.key: pod.meta.uid for pod in pods}, fellow_members
        self._priority_classes = state.objects(PriorityClass)
        self._priority_by_class: dict[str, int] = {}
        self._ledger = state.index(QuotaIndex).ledger() if priority < _SYSTEM_CRITICAL else None

    @property
    def spares_queued_pods(self) -> bool:
        return self._ledger is not None

    def priority_of(self, pod_info: PodInfo) -> int:
        """The priority of the pod's gang, or else its own, from its PriorityClass if admission has not set it."""
        if self._ledger and self._ledger.is_queued(pod_info):
            return _HIGHEST_PRIORITY
        if self.gangs and (priority := self.gangs.priority_of(pod_info)) is not None:
            return priority
        if (pod := pod_info.pod).priority is not None:
            return pod.priority
        if (priority := self._priority_by_class.get(name := pod.priority_class)) is None:
            defaults = (each for each in self._priority_classes.values() if each.global_default)
            named = (
                self._priority_classes.get(name) if name else min(defaults, key=lambda each: each.value, default=None)
            )
            # A pod whose class is unknown may be the most important of all.
            unknown = self.priority if name else 0
            resolved = admit(pod, None, named).priority
            priority = self._priority_by_class[name] = unknown if resolved is None else resolved
        return priority

    def _may_evict_alone(self, pod_info: PodInfo) -> bool:
        meta = pod_info.pod.meta
        if pod_info.hold is not None and pod_info.hold.keeps_planned_place:
            return False
        if self.priority_of(pod_info) >= self.priority or self._own_uids.get(meta.key) == meta.uid:
            return False
        group = self.gangs.group_of(pod_info)
        return group is None or (group.preemptible and meta.key not in self._fellow_members)


class ListedCandidates(Candidates):
    def __init__(
        self, listed: Mapping[tuple[str, str], tuple[int, Hashable]], gangs: RunningGangs, budgets: DisruptionBudgets
    ) -> None:
        """`listed` has the priority and the `Candidate.likeness` of each pod that may be evicted, by key and UID."""
        super().__init__(_HIGHEST_PRIORITY, gangs, budgets)
        self._listed = listed

    def priority_of(self, pod_info: PodInfo) -> int:
        meta = pod_info.pod.meta
        return self._listed.get((meta.key, meta.uid), (_HIGHEST_PRIORITY,))[0]

    def _add(self, pod_info: PodInfo) -> Candidate:
        candidate = super()._add(pod_info)
        _, candidate.likeness = self._listed.get(candidate.ref, (0, None))
        return candidate


def lowest_priority(state: ClusterState) -> float:
    """No placed pod has a lower priority than this. One without spec.priority may have that of any class."""
    priorities = state.index(PriorityIndex).in_use()
    if None in priorities:
        priorities += [0, *(each.value for each in state.objects(PriorityClass).values())]
    return min((priority for priority in priorities if priority is not None), default=float("inf"))
