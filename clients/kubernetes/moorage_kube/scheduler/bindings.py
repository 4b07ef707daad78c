"""Runs the binding of each reservation in a task of its own, and tells the queue and the cluster how it ended."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Sequence

from moorage import AsyncClient, MoorageError
from moorage.v1.decision_pb2 import OUTCOME_PLACED, Decision, DeviceName
from moorage_kube.api.client import Json
from moorage_kube.api.kinds import key_of
from moorage_kube.binding import claims
from moorage_kube.binding.cycle import BindingCycle
from moorage_kube.binding.reservation import Reservation
from moorage_kube.binding.steps import BindingSettings, UnitBinding
from moorage_kube.binding.units import Unit, units_of
from moorage_kube.scheduler import metrics
from moorage_kube.scheduler.pod_watch import PodWatch
from moorage_kube.scheduler.queue import LONG_BACKOFF_SECONDS, QueuedPod, SchedulingQueue
from moorage_kube.scheduler.reports import Refusal, Reports
from moorage_kube.scheduler.starting_gangs import StartingGangs

_AVOID_DEVICE_SECONDS = 300.0

_log = logging.getLogger("moorage.schedule")


class Bindings:
    def __init__(
        self,
        settings: BindingSettings,
        client: AsyncClient,
        queue: SchedulingQueue,
        pods: PodWatch,
        reports: Reports,
        gangs: StartingGangs,
    ) -> None:
        self.tasks: dict[str, asyncio.Task[None]] = {}
        """By reservation id."""
        self._client = client
        self._settings, self._queue, self._pods, self._reports, self._gangs = settings, queue, pods, reports, gangs
        self._failed_devices: dict[tuple[str, str, str], float] = {}
        self._first_seen: dict[str, float] = {}
        """By UID, for the pods that are being bound. The queue may drop a bound pod before its binding has ended."""

    def failed_devices(self) -> list[DeviceName]:
        """The devices whose binding has failed lately."""
        since = time.monotonic() - _AVOID_DEVICE_SECONDS
        self._failed_devices = {device: at for device, at in self._failed_devices.items() if at > since}
        return [DeviceName(driver=driver, pool=pool, device=name) for driver, pool, name in self._failed_devices]

    async def wait_for_capacity(self) -> None:
        """Waits in line with the writes, so that room is not reserved faster than Kubernetes takes bindings."""
        async with self._settings.write_slots:
            pass

    async def units_of(self, decisions: Sequence[Decision]) -> list[Unit]:
        placed = [each.pod for each in decisions if each.outcome == OUTCOME_PLACED and not each.placeholder]
        pods: dict[str, Json] = {}
        for ref in placed:
            if pod := await self._pods.fetch(ref):
                pods[ref.uid] = pod
        return units_of(decisions, pods)

    def start(self, reservation: Reservation, units: Sequence[Unit]) -> None:
        if not units:
            return
        for unit in units:
            for pod, decision in unit.pods:
                if queued := self._queue.by_uid.get(pod["metadata"]["uid"]):
                    self._queue.move(queued, None)
                    self._reports.placed(queued)
                    self._first_seen[decision.pod.uid] = queued.first_seen
        task = asyncio.create_task(self._run(reservation, units))
        self.tasks[reservation.id] = task
        task.add_done_callback(lambda _: self.tasks.pop(reservation.id))

    async def free_stale_claims(self, queued: QueuedPod) -> None:
        """Frees claims that a copy allocated before it died. They tie the pod to a node that may have filled up."""

        async def is_reserved() -> bool:
            return bool([each async for each in self._client.list_reservations(pod=key_of(queued.pod))])

        if not queued.claims_checked:
            try:
                await claims.release(self._settings.kube, self._settings.claim_api, queued.pod, is_reserved)
            except MoorageError:
                # Nothing else may ever wake the pod. Its next refusal leads here again.
                if queued.place is not None and queued.place is not self._queue.in_flight:
                    self._queue.back_off(queued, LONG_BACKOFF_SECONDS)
                raise
            queued.claims_checked = True

    async def _run(self, reservation: Reservation, units: Sequence[Unit]) -> None:
        unfinished = set(units)

        def on_finished(binding: UnitBinding, error: Exception | None) -> None:
            self._on_finished(binding, error)
            unfinished.remove(binding.unit)

        try:
            await BindingCycle(self._settings, reservation, on_finished).run(units)
        except Exception:
            # The holds stay. The next attempt finds them, and takes them over like those of a copy that has stopped.
            _log.exception("the binding of reservation %s failed", reservation.id)
            for uid in (decision.pod.uid for unit in unfinished for _, decision in unit.pods):
                self._first_seen.pop(uid, None)
                if queued := self._queue.by_uid.get(uid):
                    self._queue.back_off(queued)

    def _on_finished(self, binding: UnitBinding, error: Exception | None) -> None:
        now = time.monotonic()
        for pod, decision in binding.bound:
            _log.info("bound %s to %s", key_of(pod), decision.node)
            self._reports.event(pod, "Binding", "Scheduled", f"Successfully assigned {key_of(pod)} to {decision.node}")
            metrics.TIME_TO_BIND.observe(now - self._first_seen.pop(decision.pod.uid, now))
        metrics.ATTEMPTS.labels("scheduled").inc(len(binding.bound))
        if error is None:
            self._gangs.note_complete(binding.bound)
            return
        if isinstance(error, claims.DeviceFailed):
            self._failed_devices[error.device.driver, error.device.pool, error.device.device] = now
        failed = []
        for pod, decision in binding.unbound:
            traceback = None if isinstance(error, MoorageError) else error
            _log.warning("could not bind %s: %s", key_of(pod), error, exc_info=traceback)
            metrics.ATTEMPTS.labels("error").inc()
            self._first_seen.pop(decision.pod.uid, None)
            if queued := self._queue.by_uid.get(decision.pod.uid):
                queued.has_failed, queued.claims_checked = True, False
                self._reports.refused(queued, Refusal("SchedulerError", f"could not bind to {decision.node}: {error}"))
                failed.append(queued)
        if binding.bound:
            # The gang is half bound, and others would take the room for the rest of it during a backoff.
            self._queue.put_first(failed, {decision.node for _, decision in binding.unbound})
        else:
            for queued in failed:
                self._queue.back_off(queued)
