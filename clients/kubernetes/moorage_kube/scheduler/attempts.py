"""One attempt to schedule a batch of pods: a call to Moorage's Reserve, and what follows from each of its decisions.

Reserve chooses each pod's node and devices, and keeps that room, a hold, for a limited time. The `margin` is the most
seconds by which Moorage's copy of the cluster can lag, and sets that time. A unit is a single pod or a gang, whose pods
are bound together. A placeholder is the hold of a gang's member that does not exist yet.

A node that has just gained room is kept for the refused pods at the front of the queue. `kept_nodes` are those that a
batch may not use for that reason. A queued pod's `place` is the part of the queue that it is in, not a node.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import msgspec

from moorage import AsyncClient, InvalidArgument, MoorageError
from moorage.v1.decision_pb2 import (
    OUTCOME_ALREADY_PLACED,
    OUTCOME_PLACED,
    OUTCOME_UNDECIDED,
    OUTCOME_UNSCHEDULABLE,
    REASON_CODE_CLAIM_UNAVAILABLE,
    REASON_CODE_QUOTA,
    Decision,
)
from moorage.v1.placement_pb2 import ReserveResponse
from moorage_kube.api.client import Json
from moorage_kube.binding.claims import claim_names
from moorage_kube.binding.reservation import Reservation, lease_clock, ttl_for
from moorage_kube.binding.units import Unit
from moorage_kube.scheduler import metrics, preemption
from moorage_kube.scheduler.bindings import Bindings
from moorage_kube.scheduler.queue import ANY_CHANGE, LONG_BACKOFF_SECONDS, ONLY_QUOTA, Batch, QueuedPod, SchedulingQueue
from moorage_kube.scheduler.reports import QUEUED, Refusal, Reports
from moorage_kube.scheduler.take_overs import TakeOvers
from moorage_kube.scheduler.wake_ups import WakeUps


@dataclass(frozen=True)
class SchedulerOptions:
    name: str
    """The spec.schedulerName of the pods to schedule."""
    policy: str | None
    preempt: bool
    gang_start_timeout: float
    """For how many seconds a gang may stay half bound, if `preempt` is set."""
    max_hold: float | None = None
    """For how many seconds room is held for the first workload of a queue. None is Moorage's default."""


@dataclass
class Attempts:
    client: AsyncClient
    options: SchedulerOptions
    queue: SchedulingQueue
    wake_ups: WakeUps
    bindings: Bindings
    take_overs: TakeOvers
    reports: Reports

    async def run(self, batch: Batch, margin: float) -> None:
        """If Moorage or Kubernetes fails, the pods whose turn was not finished go back to the queue."""
        started = time.monotonic()
        try:
            await self._reserve(batch, margin)
        finally:
            for queued in list(self.queue.in_flight):
                self.queue.activate(queued)
            if batch.is_retry:
                self.queue.note_retry_time(time.monotonic() - started)

    async def _reserve(self, batch: Batch, margin: float) -> None:
        requested_at, manifests = lease_clock(), msgspec.json.encode([queued.pod for queued in batch.pods])
        try:
            response = await self.client.reserve(
                manifests,
                ttl=ttl_for(margin),
                owner=self.options.name,
                excluded_nodes=batch.kept_nodes,
                defer_queued=not batch.in_turn,
                **self._demand_options(),
            )
        except InvalidArgument as error:
            await self._find_invalid_pod(batch, margin, error)
            return
        preemptors = self._queue_unplaced(batch, response)
        try:
            units = await self.bindings.units_of(response.decisions)
            # A workload that gave back its place in its turn would lose its quota to those behind it. And the end of
            # its own held room counts as room that was just freed, so it would give that back every time.
            if not batch.in_turn:
                units = await self._give_back_kept_nodes(response, units)
        except MoorageError:
            # They have not had their turn to preempt, and no change may ever wake them.
            for queued, _ in preemptors:
                self.queue.back_off(queued)
            raise
        self.bindings.start(Reservation(self.client, response.reservation_id, margin, requested_at), units)
        await self._preempt_for(preemptors, batch, margin)

    def _demand_options(self) -> Json:
        return {
            "policy": self.options.policy,
            "spread_replicas": self.options.policy in (None, "spread"),
            "avoided_devices": self.bindings.failed_devices(),
            "allocation_as_json": True,
            "add_pending_members": True,
        }

    async def _find_invalid_pod(self, batch: Batch, margin: float, error: InvalidArgument) -> None:
        """One pod that cannot be read fails the whole call, so this tries each half of the batch."""
        if middle := len(batch.pods) // 2:
            for half in (batch.pods[:middle], batch.pods[middle:]):
                # A gang's members in the second half may have been decided with the first.
                if pods := [queued for queued in half if queued.place is self.queue.in_flight]:
                    await self._reserve(replace(batch, pods=pods), margin)
            return
        (queued,) = batch.pods
        self._try_much_later(queued, str(error))

    def _try_much_later(self, queued: QueuedPod, message: str) -> None:
        queued.has_failed = True
        self.queue.back_off(queued, LONG_BACKOFF_SECONDS)
        self._report(queued, "SchedulerError", message)

    def _queue_unplaced(self, batch: Batch, response: ReserveResponse) -> list[tuple[QueuedPod, Decision]]:
        """Moves each pod that got no new hold to its place in the queue. Returns those that may preempt."""
        preemptors = []
        for decision in response.decisions:
            queued = self.queue.by_uid.get(decision.pod.uid)
            if queued is None or queued.place is None:
                continue
            if not batch.in_turn:
                if any(reason.code == REASON_CODE_QUOTA for reason in decision.reasons):
                    self._join_line(queued, decision, response)
                    continue
                self.queue.in_line.discard(queued)
            if decision.outcome == OUTCOME_PLACED:
                continue
            if decision.outcome == OUTCOME_ALREADY_PLACED:
                self.reports.placed(queued)
                if decision.reservation_id:
                    self.take_overs.follow(queued, decision.reservation_id)
                else:
                    self.queue.back_off(queued)
            elif decision.outcome == OUTCOME_UNDECIDED:
                self._try_much_later(queued, decision.message)
            else:
                self._wait_for_change(queued, decision, batch, response)
                if decision.outcome != OUTCOME_UNSCHEDULABLE:
                    self._report(queued, "SchedulerError", decision.message)
                elif self.options.preempt and preemption.may_preempt(queued.pod, decision):
                    preemptors.append((queued, decision))
                else:
                    self._report(queued, _reason_of(decision), decision.message)
        return preemptors

    def _join_line(self, queued: QueuedPod, decision: Decision, response: ReserveResponse) -> None:
        if queued in self.queue.in_line:
            # The last pass did not list it, so nothing else says why it waits.
            self.reports.waits(queued, Refusal(QUEUED, decision.message))
        self.wake_ups.note_refusal(ANY_CHANGE, response.judged_at)
        self.queue.join_line(queued)

    def _wait_for_change(self, queued: QueuedPod, decision: Decision, batch: Batch, response: ReserveResponse) -> None:
        codes = frozenset(reason.code for reason in decision.reasons)
        self.wake_ups.note_refusal(codes, response.judged_at)
        if batch.kept_nodes:
            self.queue.wake([queued], batch.kept_nodes)
        else:
            self.queue.park(queued, codes)
        may_be_tied_to_node = REASON_CODE_CLAIM_UNAVAILABLE in codes or decision.gang
        if may_be_tied_to_node and not queued.claims_checked and claim_names(queued.pod):
            self.reports.later(partial(self.bindings.free_stale_claims, queued))

    def _report(self, queued: QueuedPod, reason: str, message: str) -> None:
        metrics.ATTEMPTS.labels("error" if reason == "SchedulerError" else "unschedulable").inc()
        self.reports.refused(queued, Refusal(reason, message, clears_nomination=self.options.preempt))

    async def _give_back_kept_nodes(self, response: ReserveResponse, units: list[Unit]) -> list[Unit]:
        """Releases the units that got room which was freed a moment ago, if pods ahead of them wait for room.

        Returns the others. Asking before the Reserve would not do, since room could be freed between the two calls.
        """
        if not units or not self.wake_ups.has_refusals:
            return units
        with suppress(MoorageError):
            await self.wake_ups.recheck()
        by_uid = self.queue.by_uid
        needed = {gang.name: gang.needed for gang in response.gangs}
        # The rest of a gang that has begun keeps its room, which may have been its placeholders' all along.
        may_wait = [unit for unit in units if len(unit.held) >= needed.get(unit.gang, 0)]
        # Room that a held plan kept for a pod was never free for the others.
        may_wait = [unit for unit in may_wait if not any(decision.planned for _, decision in unit.pods)]
        members = {unit: [by_uid[ref.uid] for ref in unit.held if ref.uid in by_uid] for unit in may_wait}
        firsts = {unit: min(pods, key=lambda each: each.order) for unit, pods in members.items() if pods}
        kept = dict(zip(firsts, self.queue.kept_from(firsts.values()), strict=True))
        too_early = {unit for unit in kept if any(decision.node in kept[unit] for _, decision in unit.pods)}
        if too_early:
            await self.client.release(response.reservation_id, [pod for unit in too_early for pod in unit.held])
        for unit in too_early:
            self.queue.wake(members[unit], kept[unit])
        return [unit for unit in units if unit not in too_early]

    async def _preempt_for(self, refused: Sequence[tuple[QueuedPod, Decision]], batch: Batch, margin: float) -> None:
        """Reports them as unschedulable only if this fails too, because an autoscaler would add nodes for them."""
        preemptors: dict[str, dict[QueuedPod, Decision]] = {}
        for queued, decision in refused:
            preemptors.setdefault(decision.gang or decision.pod.uid, {})[queued] = decision
        for members in preemptors.values():
            pods = [queued.pod for queued in members]
            try:
                why_not = await preemption.preempt(
                    self.client,
                    self.bindings,
                    pods,
                    batch.kept_nodes,
                    margin,
                    self.options.name,
                    self._demand_options(),
                )
            except preemption.PlacedMeanwhile:
                # Their next turn finds that reservation, and follows it.
                for queued in members:
                    self.reports.placed(queued)
                    self.queue.back_off(queued)
            except MoorageError as error:
                for queued in members:
                    self.queue.back_off(queued)
                    self._report(queued, "SchedulerError", f"preemption failed: {error}")
            else:
                if why_not is not None:
                    self._report_not_preempting(members, why_not)

    def _report_not_preempting(self, members: dict[QueuedPod, Decision], why_not: str) -> None:
        # A refusal that is not about nodes, such as that of a gang with too few members, needs no word on eviction.
        explain = why_not and any(reason.nodes for decision in members.values() for reason in decision.reasons)
        for queued, decision in members.items():
            message = f"{decision.message.removesuffix('.')}. Preemption: {why_not}." if explain else decision.message
            reason = _reason_of(decision)
            # Preempt's answer about quota says what is lacking too.
            self._report(queued, reason, why_not if why_not and reason == QUEUED else message)


def _reason_of(refused: Decision) -> str:
    return QUEUED if {reason.code for reason in refused.reasons} == ONLY_QUOTA else "Unschedulable"
