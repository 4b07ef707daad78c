"""Says what became of a pod where `kubectl describe` and autoscalers look: in its condition and in events.

These writes have a few tasks of their own, so that they never delay a binding.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakKeyDictionary

from moorage import MoorageError
from moorage_kube.api.client import Json, Kubernetes, KubernetesError
from moorage_kube.api.kinds import key_of
from moorage_kube.api.pods import condition_of, events_path, new_condition, new_event, pod_path
from moorage_kube.binding.writer import conditional_patch
from moorage_kube.scheduler.queue import QueuedPod, SchedulingQueue

QUEUED = "Queued"
"""The reason of a pod that waits for quota or for its turn. A further node would not help it."""

_WRITERS = 4
_MAX_BACKLOG = 100_000
_FIRST_REPORT_SECONDS = 1.0
"""A pod is often refused only because its claim, or the rest of its gang, arrives a moment later."""
_REPORT_SECONDS = 15.0
"""The least time between two updates of a pod's condition."""

_log = logging.getLogger("moorage.schedule")

Job = Callable[[], Awaitable[object]]


@dataclass(frozen=True)
class Refusal:
    reason: str
    """Unschedulable, for which autoscalers add nodes, Queued or SchedulerError."""
    message: str
    clears_nomination: bool = False


@dataclass
class _PodReports:
    latest: Refusal | None = None
    unsent: Refusal | None = None
    note: str = ""
    """A sentence to follow each refusal's message."""
    nominated_node: str = ""
    """The pod's, when it was refused. A different one means that another copy has made room for it since."""
    is_planned: bool = False
    sent_at: float = -math.inf


class Reports:
    def __init__(self, kube: Kubernetes, scheduler_name: str, queue: SchedulingQueue) -> None:
        self._kube, self._name, self._queue = kube, scheduler_name, queue
        self._jobs: asyncio.Queue[Job] = asyncio.Queue()
        self._pods: WeakKeyDictionary[QueuedPod, _PodReports] = WeakKeyDictionary()

    async def run(self) -> None:
        await asyncio.gather(*(self._work() for _ in range(_WRITERS)))

    async def finished(self) -> None:
        await self._jobs.join()

    def later(self, job: Job) -> None:
        """Runs a write that nothing waits for. It is dropped if the backlog is full, as client-go drops events."""
        if self._jobs.qsize() < _MAX_BACKLOG:
            self._jobs.put_nowait(job)

    def event(self, pod: Json, action: str, reason: str, note: str) -> None:
        event = new_event(pod, self._name, "Normal", action, reason, note)
        self.later(partial(self._kube.send, "POST", events_path(pod), event))

    def refused(self, queued: QueuedPod, refusal: Refusal) -> None:
        """Reports the pod's latest refusal soon, unless it is placed first."""
        state = self._pods.setdefault(queued, _PodReports())
        state.latest, state.unsent, state.nominated_node = refusal, refusal, _nominated_node(queued.pod)
        self._plan(queued, state)

    def waits(self, queued: QueuedPod, refusal: Refusal) -> None:
        """Like `refused`, but costs next to nothing if the pod has been told this before."""
        if (state := self._pods.get(queued)) is None or state.latest != refusal:
            self.refused(queued, refusal)

    def set_note(self, queued: QueuedPod, note: str) -> None:
        state = self._pods.setdefault(queued, _PodReports()) if note else self._pods.get(queued)
        if state is not None and state.note != note:
            state.note = note
            if state.latest:
                self.refused(queued, state.latest)

    def _plan(self, queued: QueuedPod, state: _PodReports) -> None:
        if not state.is_planned:
            state.is_planned = True
            delay = max(_FIRST_REPORT_SECONDS, state.sent_at + _REPORT_SECONDS - time.monotonic())
            # The backlog's limit does not apply, since a pod has at most one of these in it.
            asyncio.get_running_loop().call_later(delay, self._jobs.put_nowait, partial(self._report, queued, state))

    def placed(self, queued: QueuedPod) -> None:
        if state := self._pods.get(queued):
            state.latest = state.unsent = None

    async def _work(self) -> None:
        while True:
            job = await self._jobs.get()
            try:
                await job()
            except MoorageError as error:
                _log.warning("%s", error)
                if isinstance(error, KubernetesError):
                    await asyncio.sleep(error.retry_after)
            except Exception:
                _log.exception("a report failed")
            finally:
                self._jobs.task_done()

    async def _report(self, queued: QueuedPod, state: _PodReports) -> None:
        refusal, state.unsent, state.is_planned = state.unsent, None, False
        if refusal is None or queued.pod["metadata"]["uid"] not in self._queue.by_uid:
            return
        if _nominated_node(queued.pod) not in ("", state.nominated_node):
            return
        message = f"{refusal.message.removesuffix('.')}. {state.note}." if state.note else refusal.message
        try:
            if await self._write_refusal(queued.pod, replace(refusal, message=message)):
                state.sent_at = time.monotonic()
        except KubernetesError as error:
            # 404 and 409 mean that the pod has gone or changed. After anything else, wait longer.
            if error.code not in (404, 409):
                state.sent_at = time.monotonic()
                _log.warning("%s", error)
            if queued.place is not None:
                state.unsent = state.unsent or refusal
                self._plan(queued, state)

    async def _write_refusal(self, pod: Json, refusal: Refusal) -> bool:
        """Sets the PodScheduled condition and posts an event, unless nothing would change. Returns True if it wrote.

        The write is conditional on the pod's resourceVersion. So only one of several copies posts the event, and none
        marks a pod that has just been bound.
        """
        condition = new_condition(pod, "PodScheduled", "False", refusal.reason, refusal.message)
        status: Json = {"conditions": [condition]}
        if refusal.clears_nomination and _nominated_node(pod):
            status["nominatedNodeName"] = None
        elif condition.items() <= condition_of(pod, "PodScheduled").items():
            return False
        await self._kube.send("PATCH", f"{pod_path(pod)}/status", conditional_patch(pod, status=status))
        _log.info("%s is pending: %s", key_of(pod), refusal.message)
        event = new_event(pod, self._name, "Warning", "Scheduling", "FailedScheduling", refusal.message)
        await self._kube.send("POST", events_path(pod), event)
        return True


def _nominated_node(pod: Json) -> str:
    return str(pod.get("status", {}).get("nominatedNodeName", ""))
