"""One pass over the waiting line: which workloads are tried, in which batches, and what the others are told.

It makes no calls. Moorage has ordered the line on the assumption that every workload which has the quota starts. One
may lack room, so what follows a batch depends on how that batch ended.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator

import msgspec

from moorage.v1 import queue_pb2 as pb
from moorage_kube.api.pods import some_of
from moorage_kube.scheduler.queue import BATCH_SIZE, Batch, QueuedPod, SchedulingQueue
from moorage_kube.scheduler.reports import QUEUED, Refusal, Reports

_FRONT = 10
"""So many waiting workloads of each queue are told the details. Those change often, and each change is a write."""
_ADMISSIBLE = (
    pb.WAIT_REASON_HAS_QUOTA,
    pb.WAIT_REASON_QUOTA_GOES_TO_OTHERS,
    pb.WAIT_REASON_LACKS_QUOTA,
    pb.WAIT_REASON_BEHIND_HEAD,
)
"""The reasons of the workloads that wait for their turn. With any other, no amount of free quota would help."""


class Turns:
    """A workload has its turn when it is attempted.

    A tree is the ClusterQueues under one root cohort, which share their quota.
    """

    def __init__(
        self,
        line: pb.ListQueuesResponse,
        held: Iterable[pb.HeldRoom],
        queue: SchedulingQueue,
        reports: Reports,
        *,
        preempt: bool,
    ) -> None:
        self._line, self._queue, self._reports, self._preempt = line, queue, reports, preempt
        self._room_notes = {room.workload: _room_note(room) for room in held}
        self._tree_of = _trees(line.queues)
        self._batch: list[tuple[pb.WaitingWorkload, list[QueuedPod]]] = []
        self._batch_size = 0
        self._in_batch: set[str] = set()
        """The ClusterQueues and trees of the batch's workloads."""
        self._waiting: Counter[str] = Counter()
        """For each ClusterQueue, how many of its workloads have not started."""
        self._heads: dict[str, str] = {}
        """For each StrictFIFO queue, the workload that did not start."""
        self._with_unused_quota: set[str] = set()
        """The trees in which a workload has not taken the quota that the order counted on."""
        self._outdated: set[str] = set()
        """The trees in which another workload has taken that quota. The next pass has their new order."""
        self._without_victims: set[Hashable] = set()
        """The `_preemption_key` of each workload that tried to preempt and did not start."""

    def batches(self) -> Iterator[Batch]:
        """Each batch must have been attempted before the next is taken."""
        for workload in self._line.workloads:
            tree = self._tree_of.get(workload.cluster_queue, "")
            if self._depends_on_batch(workload, tree):
                yield from self._flush()
            pods = [queued for ref in workload.pods if (queued := self._queue.by_uid.get(ref.uid))]
            for queued in pods:
                self._reports.set_note(queued, self._room_notes.get(workload.name, ""))
            if not self._has_turn(workload, tree, pods):
                self._tell_to_wait(workload, pods)
                self._note_not_started(workload, pods)
            elif not (ready := list(filter(self._queue.is_ready, pods))):
                self._note_not_started(workload, pods)
            else:
                # A pod whose binding failed would delay the others.
                is_alone = self._only_preempts(workload) or ready[0].has_failed
                if is_alone:
                    yield from self._flush()
                self._batch.append((workload, ready))
                self._batch_size += len(ready)
                self._in_batch |= {workload.cluster_queue, tree}
                if is_alone or self._batch_size >= BATCH_SIZE:
                    yield from self._flush()
        yield from self._flush()

    def _depends_on_batch(self, workload: pb.WaitingWorkload, tree: str) -> bool:
        if workload.strict_fifo and workload.cluster_queue in self._in_batch:
            return True
        needs_unused_quota = workload.reason == pb.WAIT_REASON_QUOTA_GOES_TO_OTHERS
        return needs_unused_quota and tree in self._in_batch and tree not in self._with_unused_quota

    def _has_turn(self, workload: pb.WaitingWorkload, tree: str, pods: list[QueuedPod]) -> bool:
        name = workload.cluster_queue
        if name in self._heads or tree in self._outdated:
            return False
        if workload.reason == pb.WAIT_REASON_QUOTA_GOES_TO_OTHERS:
            return tree in self._with_unused_quota
        if self._only_preempts(workload):
            # A search for victims is costly, and a long line has many workloads that ask for the same.
            return self._waiting[name] < _FRONT or _preemption_key(workload, pods) not in self._without_victims
        return workload.reason == pb.WAIT_REASON_HAS_QUOTA

    def _only_preempts(self, workload: pb.WaitingWorkload) -> bool:
        return self._preempt and workload.reason == pb.WAIT_REASON_LACKS_QUOTA and workload.may_preempt

    def _flush(self) -> Iterator[Batch]:
        taken, self._batch, self._batch_size, self._in_batch = self._batch, [], 0, set()
        if batch := self._queue.take_in_turn([queued for _, pods in taken for queued in pods]):
            yield batch
        for workload, pods in taken:
            if all(queued.place is not None for queued in pods):
                self._note_not_started(workload, pods)
            elif workload.reason != pb.WAIT_REASON_HAS_QUOTA:
                self._outdated.add(self._tree_of[workload.cluster_queue])

    def _note_not_started(self, workload: pb.WaitingWorkload, pods: list[QueuedPod]) -> None:
        if workload.reason not in _ADMISSIBLE:
            return
        name = workload.cluster_queue
        self._waiting[name] += 1
        if workload.strict_fifo:
            self._heads.setdefault(name, workload.name)
        if workload.reason == pb.WAIT_REASON_HAS_QUOTA:
            self._with_unused_quota.add(self._tree_of[name])
        elif self._only_preempts(workload):
            self._without_victims.add(_preemption_key(workload, pods))

    def _tell_to_wait(self, workload: pb.WaitingWorkload, pods: list[QueuedPod]) -> None:
        name, message = workload.cluster_queue, workload.message
        if workload.reason in _ADMISSIBLE:
            if self._tree_of[name] in self._outdated:
                return
            if self._waiting[name] >= _FRONT:
                what = "its turn" if workload.strict_fifo else "quota"
                message = f"waits for {what} in ClusterQueue {name}, behind others; `moorage queues` shows the line"
            elif name in self._heads:
                message = f"waits behind {self._heads[name]}, because ClusterQueue {name} is StrictFIFO"
        refusal = Refusal(QUEUED, message, clears_nomination=self._preempt)
        for queued in pods:
            if self._queue.keep_in_line(queued):
                self._reports.waits(queued, refusal)


def _trees(queues: Iterable[pb.Queue]) -> dict[str, str]:
    """The tree of each ClusterQueue. Its name has a slash, so that it is no ClusterQueue's."""
    cohorts: dict[str, str] = {}
    trees: dict[str, str] = {}
    for each in queues:
        own = f"{'cohort' if each.is_cohort else 'queue'}/{each.name}"
        (cohorts if each.is_cohort else trees)[each.name] = cohorts.get(each.parent, own)
    return trees


def _preemption_key(workload: pb.WaitingWorkload, pods: list[QueuedPod]) -> Hashable:
    """What mostly decides whether there are victims for a workload."""
    spec = pods[0].pod["spec"] if pods else {}
    asked = [spec.get(field) for field in ("nodeSelector", "affinity", "resourceClaims", "preemptionPolicy")]
    asked += [container.get("resources") for container in spec.get("containers", ())]
    return workload.cluster_queue, workload.priority, len(pods), msgspec.json.encode(asked)


def _room_note(room: pb.HeldRoom) -> str:
    note = f"Room is held for it on {some_of(room.nodes)}"
    if room.HasField("expected_start"):
        note += f", and it is expected to start by {room.expected_start.ToDatetime():%Y-%m-%d %H:%M:%S} UTC"
    return note
