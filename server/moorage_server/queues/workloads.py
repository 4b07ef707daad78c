"""Makes workloads of a cluster's pending pods. A workload is a gang or a lone pod, and is admitted as a whole."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from moorage_server.model.pods import Pod
from moorage_server.model.queues import PRIORITY_LABEL, QUEUE_LABEL
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.markings.registry import is_marked
from moorage_server.plugins.quota.admission import Request, request_of
from moorage_server.plugins.quota.ledger import DEFAULT_QUEUE, Ledger
from moorage_server.plugins.quota.priority import created_at, priority_of
from moorage_server.preemption.gang_needs import fewest_new_pods, group_priorities, ties_pods_together
from moorage_server.queues.needs import Need, need_of
from moorage_server.scheduler.cycle import admitted
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.demand_gangs import gangs_of
from moorage_server.scheduler.eviction import is_placed
from moorage_server.scheduler.placeholders import placeholders_for
from moorage_server.state.cluster_state import ClusterState


class WaitReason(Enum):
    """queue.proto explains these."""

    HAS_QUOTA = auto()
    CAN_START = auto()
    LACKS_ROOM = auto()
    CAN_PREEMPT = auto()
    LACKS_QUOTA = auto()
    QUOTA_GOES_TO_OTHERS = auto()
    BEHIND_HEAD = auto()
    QUEUE_STOPPED = auto()
    GANG_INCOMPLETE = auto()
    INADMISSIBLE = auto()


@dataclass(slots=True, eq=False)
class Workload:
    name: str
    pods: Sequence[Pod]
    """Its pending pods, in order of name."""
    gang: Group | None
    local_queue: str
    cluster_queue: str
    priority: int
    created: float
    is_partly_placed: bool = False
    """Some of its gang is placed, and cannot run until these pods are. It has had its turn, so it comes first."""
    need: Need | None = None
    """None if no queue can admit it, however much quota is free."""
    reason: WaitReason = WaitReason.INADMISSIBLE
    message: str = ""
    borrows: bool = False

    @property
    def namespace(self) -> str:
        return self.pods[0].meta.namespace

    @property
    def rank(self) -> tuple[bool, int, float, str]:
        """Lower for a workload that comes earlier in the same queue."""
        return not self.is_partly_placed, -self.priority, self.created, self.pods[0].meta.key

    @property
    def members(self) -> Sequence[Pod]:
        """Its pods, with those of its gang that do not exist yet."""
        return self.gang.all_pods if self.gang else self.pods


def waiting_workloads(ledger: Ledger, context: Context, scheduler_name: str = "") -> list[Workload]:
    """In the order that they would have in one queue."""
    state, reader = context.state, _WorkloadReader(ledger, context)
    pods = _pending_pods(state, ledger, scheduler_name)
    gangs = gangs_of(Demand(marked), context) if (marked := list(filter(is_marked, pods))) else []
    alone, workloads, priorities = {pod.meta.key: pod for pod in pods}, [], group_priorities(gangs)
    for gang in (gang for gang in gangs if ties_pods_together(gang) or _is_partly_placed(gang)):
        if own := [alone.pop(key) for key in sorted(pod.meta.key for pod in gang.all_pods) if key in alone]:
            workloads.append(reader.read(gang.name, own, gang, priorities.get(own[0].meta.key)))
    workloads += [reader.read(f"Pod {key}", (pod,), None, priorities.get(key)) for key, pod in alone.items()]
    return sorted(filter(None, workloads), key=lambda workload: workload.rank)


def _is_partly_placed(gang: Group) -> bool:
    return any(each.placed for each in gang.walk()) and fewest_new_pods(gang) > 0


def _pending_pods(state: ClusterState, ledger: Ledger, scheduler_name: str) -> list[Pod]:
    # A worker decodes bound pods and holds only on demand, but pending pods always.
    unbound = [each for each in state.records.decoded.values() if type(each) is Pod and not each.node]
    pods = [
        pod
        for pod in unbound
        if pod.meta.namespace in ledger.local_queues
        and scheduler_name in ("", pod.scheduler)
        and not (pod.finished or pod.meta.deleting or is_placed(state, pod.meta.key, pod.meta.uid))
    ]
    pods.sort(key=lambda pod: pod.meta.key)
    # A pod whose gang has kept a place for it (a placeholder) was admitted with that gang.
    expected = {pod.meta.key for pod, _ in placeholders_for(pods, state)}
    return [pod for pod in pods if pod.meta.key not in expected] if expected else pods


class _WorkloadReader:
    """Thousands of pods may wait, in few shapes, so what they ask of their queues is worked out once for each."""

    def __init__(self, ledger: Ledger, context: Context) -> None:
        self._ledger, self._context = ledger, context
        self._pods_per_kueue_workload: Counter[str] = Counter()
        self._requests: dict[Hashable, Request | None] = {}
        self._needs: dict[int, tuple[Request, Need]] = {}
        """By the `id` of a request, which is kept so that no other gets that `id`."""

    def read(self, name: str, pods: Sequence[Pod], gang: Group | None, of_group: int | None) -> Workload | None:
        """None if quota cannot refuse it, because a running Kueue has admitted it."""
        context, first = self._context, pods[0]
        context.budget.next_search()
        context.budget.check()
        local = self._ledger.local_queue_of(first)
        workload = Workload(
            name,
            pods,
            gang,
            first.meta.labels.get(QUEUE_LABEL) or DEFAULT_QUEUE,
            local.cluster_queue if local else "",
            min([priority_of(pod, context.state, of_group) for pod in pods]),
            min(map(created_at, pods)),
            gang is not None and _is_partly_placed(gang),
        )
        requests, refusals = [], []
        for pod in workload.members:
            try:
                if request := self._request(admitted(pod, context)):
                    requests.append((pod, request))
            except (Unschedulable, CannotEvaluate) as error:
                refusals.append(str(error))
        if not requests and not refusals:
            return None
        needed = max(fewest_new_pods(gang), 1) if gang else 1
        if not requests or len(workload.members) - len(refusals) < min(needed, len(workload.members)):
            queue = self._ledger.queues.get(workload.cluster_queue)
            if any(each and each.stop_policy != "None" for each in (local, queue and queue.spec)):
                workload.reason = WaitReason.QUEUE_STOPPED
            workload.message = refusals[0]
        elif gang and gang.impossible_because:
            if any(each.already_counted + len(each.all_pods) < each.min_pods for each in gang.walk()):
                workload.reason = WaitReason.GANG_INCOMPLETE
            workload.message = gang.impossible_because
        else:
            workload.need = need_of(requests, needed) if gang else self._need_of_one(*requests[0])
            workload.cluster_queue = workload.need.queue.name
        return workload

    def _request(self, pod: Pod) -> Request | None:
        meta = pod.meta
        if pod.claims or meta.namespace in self._ledger.workloads.namespaces:
            return request_of(pod, self._context, self._pods_per_kueue_workload)
        labels = meta.labels.get(QUEUE_LABEL), meta.labels.get(PRIORITY_LABEL)
        shape = meta.namespace, labels, pod.requests, pod.node_constraints
        if (request := self._requests.get(shape)) is None:
            request = self._requests[shape] = request_of(pod, self._context)
        return request

    def _need_of_one(self, pod: Pod, request: Request) -> Need:
        if id(request) not in self._needs:
            self._needs[id(request)] = request, need_of([(pod, request)], 1)
        return self._needs[id(request)][1]
