"""The main loop of `moorage schedule`, a Kubernetes scheduler that lets Moorage make the decisions.

It takes a batch of pods from the queue, and asks Moorage to reserve nodes and devices for them in one call. Moorage
reads the markings that make gangs, and adds a gang's other pending members. The pods that were placed are bound in the
background, and those that were refused wait for a change that could help. Moorage knows the cluster through its mirror,
`moorage sync`. Pods that wait in Kueue's queues are reserved in the order that Moorage gives for those.

Copies of this scheduler need no leader. Moorage reserves a pod for one of them, and tells the others that it is placed.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from contextlib import suppress
from functools import partial

from moorage import AsyncClient, FailedPrecondition, InvalidArgument, MoorageError, PermissionDenied, Unauthenticated
from moorage_kube.api.client import Json, Kubernetes, KubernetesError
from moorage_kube.api.kinds import STABLE_CLAIM_API, claim_api, key_of
from moorage_kube.binding import victims
from moorage_kube.binding.reservation import mirror_margin
from moorage_kube.binding.steps import BindingSettings
from moorage_kube.monitoring import problem_of
from moorage_kube.scheduler import metrics
from moorage_kube.scheduler.attempts import Attempts, SchedulerOptions
from moorage_kube.scheduler.bindings import Bindings
from moorage_kube.scheduler.pod_watch import PodWatch
from moorage_kube.scheduler.queue import SchedulingQueue
from moorage_kube.scheduler.reports import Reports
from moorage_kube.scheduler.starting_gangs import StartingGangs
from moorage_kube.scheduler.take_overs import TakeOvers
from moorage_kube.scheduler.waiting_line import WaitingLine
from moorage_kube.scheduler.wake_ups import WakeUps

_BATCH_SECONDS = 0.1
"""The pause after the queue has run empty, so that pods which come in a stream share their calls."""
_CHECK_MIRROR_SECONDS = 5.0
_OUTAGE_PAUSE_SECONDS = 0.5
_STATUS_LOG_SECONDS = 60.0
_SHUTDOWN_GRACE_SECONDS = 5.0

_log = logging.getLogger("moorage.schedule")


class Scheduler:
    def __init__(self, kube: Kubernetes, client: AsyncClient, options: SchedulerOptions) -> None:
        self._client, self._options = client, options
        self._settings = BindingSettings(kube, STABLE_CLAIM_API, options.name, options.preempt, self._on_eviction)
        self._queue = queue = SchedulingQueue()
        self._pods = PodWatch(kube, options.name, queue)
        self._reports = Reports(kube, options.name, queue)
        self._wake_ups = WakeUps(client, queue)
        self._gangs = StartingGangs(self._settings, client, self._pods, self._reports, options.gang_start_timeout)
        self._bindings = Bindings(self._settings, client, queue, self._pods, self._reports, self._gangs)
        self._take_overs = TakeOvers(client, options.name, queue, self._bindings)
        self._attempts = Attempts(
            client, options, queue, self._wake_ups, self._bindings, self._take_overs, self._reports
        )
        self._line = WaitingLine(client, self._attempts)
        self._margin, self._margin_checked_at = 0.0, -math.inf
        self._last_error = "it is starting"
        self._logged_status, self._logged_at = "", -math.inf
        for state in queue.counts():
            metrics.PENDING.labels(state).set_function(partial(lambda state: queue.counts()[state], state))

    @property
    def problem(self) -> str:
        """Why no pods are being scheduled. Empty if they are."""
        return self._last_error or self._pods.problem

    async def run(self) -> None:
        """Runs until it is cancelled. It raises only if Moorage or Kubernetes rejects this caller."""
        await self._check_kubernetes()
        reporting = asyncio.create_task(self._reports.run())
        loops = (self._schedule_forever(), self._pods.run(), self._take_overs.run(), self._gangs.run())
        tasks = [asyncio.create_task(loop) for loop in loops]
        try:
            await asyncio.gather(asyncio.shield(reporting), *tasks)
        finally:
            self._wake_ups.close()
            for task in tasks:
                task.cancel()
            # A binding that does not finish in time is left for another copy to take over.
            with suppress(TimeoutError):
                async with asyncio.timeout(_SHUTDOWN_GRACE_SECONDS):
                    await asyncio.gather(*self._bindings.tasks.values())
                    await self._reports.finished()
            reporting.cancel()

    async def _check_kubernetes(self) -> None:
        while True:
            try:
                self._settings.claim_api = await claim_api(self._settings.kube)
                if self._options.preempt:
                    await victims.require_permission(self._settings.kube)
                return
            except KubernetesError as error:
                if not error.is_temporary:
                    raise
                self._last_error = str(error)
                self._log_status()
                await asyncio.sleep(error.retry_after or _OUTAGE_PAUSE_SECONDS)

    async def _schedule_forever(self) -> None:
        while True:
            self._queue.has_work.clear()
            try:
                await self._check_mirror()
                if self._wake_ups.cluster_changed:
                    await self._wake_ups.recheck()
                await self._bindings.wait_for_capacity()
                await self._line.advance(self._margin)
                if batch := self._queue.next_batch():
                    await self._attempts.run(batch, self._margin)
                self._last_error = ""
            except (PermissionDenied, Unauthenticated):
                raise
            except MoorageError as error:
                self._last_error, self._margin_checked_at = problem_of(error), -math.inf
                self._log_status()
                await asyncio.sleep(_OUTAGE_PAUSE_SECONDS)
                continue
            self._log_status()
            if not self._queue.has_batch and self._line.seconds_until_due():
                await asyncio.sleep(_BATCH_SECONDS)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._queue.has_work.wait(), self._idle_seconds())

    def _idle_seconds(self) -> float:
        until_round = self._queue.seconds_until_next_round()
        return min(
            math.inf if until_round is None else until_round, self._line.seconds_until_due(), _CHECK_MIRROR_SECONDS
        )

    def _log_status(self) -> None:
        """Logs at once when scheduling stops or resumes. The cause's text may keep changing, so once a minute."""
        status = f"waiting: {self.problem}" if self.problem else ""
        is_update_due = status != self._logged_status and time.monotonic() > self._logged_at + _STATUS_LOG_SECONDS
        if bool(status) != bool(self._logged_status) or is_update_due or self._logged_at == -math.inf:
            _log.info("%s", status or f"scheduling the pods whose schedulerName is {self._options.name}")
            self._logged_status, self._logged_at = status, time.monotonic()

    async def _check_mirror(self) -> None:
        if time.monotonic() < self._margin_checked_at + _CHECK_MIRROR_SECONDS:
            return
        if self._margin_checked_at == -math.inf:
            try:
                await anext(self._client.list_objects("CompositePodGroup", page_size=1), None)
            except InvalidArgument:
                # Such a server would ignore the markings of a gang, and place each member alone.
                raise FailedPrecondition("the server is from a release that does not read gangs; upgrade it") from None
        self._margin, self._margin_checked_at = await mirror_margin(self._client), time.monotonic()

    def _on_eviction(self, victim: Json, preemptor: Json) -> None:
        _log.info("preempted %s for %s", key_of(victim), key_of(preemptor))
        # These are kube-scheduler's words. The UID tells the victim's owner nothing about another namespace.
        note = f"Preempted by pod {preemptor['metadata']['uid']} on node {victim['spec']['nodeName']}"
        self._reports.event(victim, "Preempting", "Preempted", note)
        metrics.EVICTIONS.labels("preemption").inc()
