"""Runs jobs through the server's own order, Reserve, Preempt and HoldRoom, in process and on a simulated clock.

A pass does what `moorage schedule` does: it holds room, and then tries the waiting line in order. Binding and eviction
take no time. A job that is evicted waits again, and restarts from zero.
"""

import heapq
from collections import deque
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from itertools import count
from math import inf

from msgspec.structs import replace

from moorage_server.manifests import read_object
from moorage_server.model.placement_policy import Policy
from moorage_server.model.verdict import Verdict
from moorage_server.plugins.nominated_pods.index import NominationIndex
from moorage_server.plugins.quota.index import QuotaIndex
from moorage_server.plugins.registry import empty_state
from moorage_server.preemption.preempt import preempt
from moorage_server.queues.hold_room import hold_room
from moorage_server.queues.line import may_preempt, waiting_line
from moorage_server.queues.workloads import WaitReason, waiting_workloads
from moorage_server.reservations.leases import SECOND, expire_due
from moorage_server.reservations.reserve import ReservationOptions, context_for, reserve
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.time_limits import LIMIT_LABEL
from moorage_server.state import keys
from moorage_server.state.transaction import Transaction
from moorage_store import Position
from tests.support.objects import a_node, manifest
from tests.support.queues import GPU, KUEUE, a_flavor, a_queue, group

GPUS_PER_NODE = 8
EPOCH = 1_600_000_000


@dataclass(eq=False)
class Job:
    """Times are in seconds."""

    name: str
    queue: str
    gpus: int
    submit: int
    duration: int
    limit: int = 0
    priority: int = 0
    runs: list = field(default_factory=list)
    """The start and end of each run. All but the last ended in an eviction."""
    pods: list = field(default_factory=list)

    @property
    def wait(self):
        """The time that it was pending."""
        return self.runs[-1][1] - self.submit - sum(end - start for start, end in self.runs)


def gpu_cluster(nodes, quotas, **spec):
    """The manifests of eight-GPU nodes, and of a queue for each name in `quotas` with that many GPUs."""
    machines = [a_node(f"node-{n:03}", resources={GPU: GPUS_PER_NODE}) for n in range(nodes)]
    queues = [each for name, gpus in quotas.items() for each in a_queue(name, group(GPU, gpu=gpus), **spec)]
    return [*machines, a_flavor("gpu", nodeLabels={}), *queues]


class Simulation:
    policy = Policy.PACK

    def __init__(self, manifests, *, max_hold=0, interval=1):
        """Room is held for up to `max_hold` seconds. A pass follows each change, at a multiple of `interval`."""
        self.state, self.now, self.held = empty_state(), 0, []
        self._max_hold, self._interval = max_hold, interval
        self._job_of, self._ends, self._numbers = {}, [], count()
        self._put(map(read_object, manifests))

    def run(self, jobs, after_pass=lambda: None):
        """Until no job is running or still to come. One that never starts is left without a run."""
        arrivals = deque(sorted(jobs, key=lambda job: job.submit))
        while arrivals or self._ends:
            due = (self.state.timers.earliest() or inf) / SECOND - EPOCH
            change = min(arrivals[0].submit if arrivals else inf, self._ends[0][0] if self._ends else inf, due)
            self.now = max(int(change + -change % self._interval), self.now)
            expire_due(self._transaction())
            while self._ends and self._ends[0][0] <= self.now:
                end, _, job = heapq.heappop(self._ends)
                if job.runs[-1][1] == end:
                    self._remove(job)
            while arrivals and arrivals[0].submit <= self.now:
                self._submit(arrivals.popleft())
            while self._pass():
                pass
            after_pass()

    def _pass(self):
        """Returns whether jobs were evicted, which then wait in a new line."""
        context = context_for(self._transaction(), Demand(()))
        ledger = self.state.index(QuotaIndex).ledger()
        line = waiting_line(waiting_workloads(ledger, context), ledger, context)
        if self._max_hold and (line or self.held):
            self.held = hold_room(self._transaction(), max_hold=self._max_hold * SECOND)
        rooms, refused, blocked = self.state.index(NominationIndex).rooms, {}, set()
        for workload in line:
            job, queue = self._job_of[workload.pods[0].meta.key], workload.need.queue
            shape, limit = (queue, job.gpus, job.priority), job.limit or inf
            # A job is refused like an equal one before it, unless it may backfill or has room held.
            if queue in blocked or (shape in refused and refused[shape] <= limit and not rooms.of_pods(job.pods)):
                continue
            if workload.reason is not WaitReason.LACKS_QUOTA and self._has_free_gpus(job) and self._reserve(job):
                continue
            if shape not in refused and may_preempt(queue) and self._preempt(job):
                return True
            refused[shape] = (
                limit if any(room.expected_start > (EPOCH + self.now) * SECOND for room in self.held) else 0
            )
            if queue.spec.strict_fifo:
                blocked.add(queue)
        return False

    def _has_free_gpus(self, job):
        """Spares calls that are sure to be refused, as Recheck does for a real scheduler."""
        free = self.state.resources.free(GPU)
        return (free >= min(job.gpus, GPUS_PER_NODE)).sum() >= max(job.gpus // GPUS_PER_NODE, 1)

    def _reserve(self, job):
        with self.state.fork():
            decided = reserve(self._transaction(), Demand(job.pods, policy=self.policy), ReservationOptions()).decided
        if not all(decision.hold for decision in decided.decisions):
            return False
        started = _timestamp(self.now)
        placed = zip(job.pods, decided.decisions, strict=True)
        self._put(replace(pod, node=each.node, phase="Running", start_time=started) for pod, each in placed)
        job.runs.append((self.now, self.now + job.duration))
        heapq.heappush(self._ends, (self.now + job.duration, next(self._numbers), job))
        return True

    def _preempt(self, job):
        demand = Demand(job.pods, policy=self.policy)
        with self.state.fork():
            plan = preempt(demand, False, context_for(self._transaction(), demand))
        if plan.verdict is not Verdict.POSSIBLE:
            return False
        for victim in {self._job_of[each.candidate.ref[0]] for each in plan.victims}:
            victim.runs[-1] = (victim.runs[-1][0], self.now)
            self._put(victim.pods)
        assert self._reserve(job), f"{job.name} does not start although its victims are gone"
        return True

    def _submit(self, job):
        whole, rest = divmod(job.gpus, GPUS_PER_NODE)
        sizes = [GPUS_PER_NODE] * whole + [rest] * bool(rest)
        labels, annotations = {KUEUE + "queue-name": job.queue}, {}
        if job.limit:
            labels[LIMIT_LABEL] = str(job.limit)
        if len(sizes) > 1:
            labels[KUEUE + "pod-group-name"], annotations[KUEUE + "pod-group-total-count"] = job.name, str(len(sizes))
        for number, gpus in enumerate(sizes):
            like, name = _pod_with(gpus), f"{job.name}-{number}"
            meta = replace(like.meta, name=name, key=f"default/{name}", uid=name, created=_timestamp(job.submit))
            meta = replace(meta, labels=labels, annotations=annotations)
            job.pods.append(replace(like, meta=meta, priority=job.priority))
            self._job_of[meta.key] = job
        self._put(job.pods)

    def _put(self, objects):
        for obj in objects:
            self.state.put(keys.key_of(obj), obj)

    def _remove(self, job):
        for pod in job.pods:
            self.state.put(keys.key_of(pod), None)

    def _transaction(self):
        return Transaction(self.state, (EPOCH + self.now) * SECOND, Position(0, "", ""), "")


@cache
def _pod_with(gpus):
    container = {"name": "main", "image": "job", "resources": {"limits": {GPU: gpus}}}
    return read_object(manifest("v1", "Pod", "job", "default", spec={"containers": [container]}))


def _timestamp(second):
    return datetime.fromtimestamp(EPOCH + second, UTC).isoformat()
