"""The main loop of `moorage schedule`, a Kubernetes scheduler that lets Moorage make the decisions.

Each round takes the pending units (a pod, or a gang of pods that are placed together) by priority, and asks Moorage to
reserve nodes and devices for each. A reservation is then bound on a thread of its own, and a refusal is written to the
pod's status. A reservation has a lease: it expires unless it is renewed, or its pods are confirmed as bound. Moorage
knows the cluster through its mirror, `moorage sync`, a process that copies the cluster's objects into it.

Replicas of this scheduler need no leader. Moorage reserves a pod for one of them at a time, and tells the others that
it is already placed.
"""

from __future__ import annotations

import json
import logging
import math
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from moorage import Client, InvalidArgument, Lease, MoorageError, PermissionDenied, Unauthenticated
from moorage.v1.common_pb2 import Position
from moorage.v1.decision_pb2 import OUTCOME_ALREADY_PLACED, OUTCOME_PLACED, OUTCOME_UNSCHEDULABLE, Decision, ReasonCode
from moorage_kube.api.client import Json, Kubernetes, KubernetesError
from moorage_kube.api.kinds import APIResource, discover, key_of
from moorage_kube.scheduler import claims
from moorage_kube.scheduler.binding import BindingCycle
from moorage_kube.scheduler.pending import PodCache, SchedulingUnit
from moorage_kube.scheduler.pod_status import report
from moorage_kube.scheduler.writer import AttemptAborted, LeasedWriter

_MAX_ACTIVE_BINDINGS = 16
"""Bindings that are only waiting, as for a volume, do not count."""
_ROUND_SECONDS = 1.0
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.5, 10.0
_REPORT_SECONDS = 15.0
"""The least time between two updates of a unit's pod conditions."""
_STATUS_LOG_SECONDS = 60.0
_RETRY_SECONDS = 120.0
"""A refused unit is tried again after this long even if it cannot fit, to keep the reported reasons current."""
_SHUTDOWN_GRACE_SECONDS = 10.0
_STABLE_CLAIM_API = APIResource("ResourceClaim", "resource.k8s.io/v1", "resourceclaims")

_log = logging.getLogger("moorage.schedule")


class _NotMirrored(AttemptAborted):
    """No mirror has been set up, as opposed to one that is behind."""


@dataclass
class _RetryState:
    """The retry and backoff state of one pending unit. Times are on the monotonic clock."""

    fingerprint: object
    """The pods' specs and metadata when this state was created, to notice when they change."""
    tried_at: float = -math.inf
    due_at: float = -math.inf
    backoff: float = _INITIAL_BACKOFF_SECONDS
    reported_at: float = -math.inf
    refused_at: Position | None = None
    """The revision of Moorage's copy at which the unit did not fit. None means that the next try is a full one."""
    codes: Sequence[ReasonCode.ValueType] = ()
    """Why it did not fit."""

    def back_off(self) -> None:
        self.due_at, self.backoff = time.monotonic() + self.backoff, min(2 * self.backoff, _MAX_BACKOFF_SECONDS)


class Scheduler:
    """Schedules the pods whose spec.schedulerName is `name`."""

    def __init__(self, kube: Kubernetes, client: Client, name: str, policy: str | None, stop: threading.Event) -> None:
        self._kube, self._client, self._name, self._policy, self._stop = kube, client, name, policy, stop
        self._pods = PodCache(kube, name)
        # A cluster that gains DRA later is new enough to serve its stable version.
        self._claim_api = discover(kube, "ResourceClaim") or _STABLE_CLAIM_API
        self._retries: dict[str, _RetryState] = {}
        self._bindings: dict[str, BindingCycle] = {}
        self._margin = 0.0
        """How many seconds out of date Moorage's copy can be while it still accepts reservations."""
        self._logged_status = ""
        self._logged_category: object = None
        self._logged_at = -math.inf

    def run(self) -> None:
        """Runs until `stop` is set. It raises only if Moorage rejects this caller's credentials or role."""
        while not self._stop.is_set():
            try:
                self._round()
                if problem := self._pods.problem:
                    self._log_status("watch failed", problem)
                else:
                    self._log_status("running", f"scheduling the pods whose schedulerName is {self._name}")
            except (PermissionDenied, Unauthenticated):
                raise
            except MoorageError as error:
                self._log_status(type(error), f"waiting: {error}")
                self._stop.wait(_INITIAL_BACKOFF_SECONDS)
            self._pods.changed.wait(_INITIAL_BACKOFF_SECONDS / 2)
        self._pods.close()
        # Give bindings time to finish. The lease of one that does not is left to expire, as if this process had died.
        deadline = time.monotonic() + _SHUTDOWN_GRACE_SECONDS
        while self._bindings and time.monotonic() < deadline:
            time.sleep(0.02)

    def _log_status(self, category: object, status: str) -> None:
        """Logs a new category at once. Within one, the text may differ each round, so it is logged once a minute."""
        now = time.monotonic()
        is_update_due = status != self._logged_status and now > self._logged_at + _STATUS_LOG_SECONDS
        if category != self._logged_category or is_update_due:
            _log.info("%s", status)
            self._logged_category, self._logged_status, self._logged_at = category, status, now

    def _active_bindings(self) -> int:
        return sum(1 for binding in self._bindings.copy().values() if not binding.writer.waiting)

    def _round(self) -> None:
        """Tries the units that are due. It stops after a second, so that a new high-priority pod need not wait."""
        self._require_mirror()
        units, now = self._pods.units(), time.monotonic()
        self._retries = {unit.key: self._retry_state_of(unit) for unit in units}
        due = [unit for unit in units if unit.key not in self._bindings and self._retries[unit.key].due_at <= now]
        # The highest priority goes first, then the unit that was tried longest ago, and then the oldest.
        for unit in sorted(due, key=lambda each: (-each.priority, self._retries[each.key].tried_at, each.created)):
            while self._active_bindings() >= _MAX_ACTIVE_BINDINGS:
                time.sleep(0.005)
            if self._stop.is_set() or time.monotonic() > now + _ROUND_SECONDS:
                self._pods.changed.set()
                return
            retry = self._retries[unit.key]
            if self._may_fit(retry):
                self._schedule(unit, retry)

    def _require_mirror(self) -> None:
        """Raises AttemptAborted unless Moorage's copy of the cluster is current. Also updates `_margin`."""
        described = self._client.describe()
        if not described.mirror.enabled:
            raise _NotMirrored("the cluster is not mirrored; run `moorage sync`")
        if described.not_ready:
            raise AttemptAborted(described.not_ready)
        # The silence limit is how long Moorage trusts the mirror after a heartbeat. At that heartbeat, the mirror may
        # already have lagged by as much again.
        self._margin = 2 * described.mirror.silence_limit.ToNanoseconds() / 1e9

    def _retry_state_of(self, unit: SchedulingUnit) -> _RetryState:
        """Resets the state if the unit's pods have changed. Status is ignored, since this scheduler writes it."""
        metadata = ("uid", "labels", "annotations")
        fingerprint = [(pod["spec"], *map(pod["metadata"].get, metadata)) for pod in unit.pending]
        retry = self._retries.get(unit.key) or _RetryState(fingerprint)
        return retry if retry.fingerprint == fingerprint else _RetryState(fingerprint, reported_at=retry.reported_at)

    def _may_fit(self, retry: _RetryState) -> bool:
        """For a refused unit, asks Moorage whether any change since could help, which is cheaper than a full try.

        After asking, it moves `retry.refused_at` and `retry.due_at` forward.
        """
        if retry.refused_at is None or time.monotonic() > retry.tried_at + _RETRY_SECONDS:
            return True
        answer = self._client.recheck(retry.refused_at, retry.codes)
        retry.refused_at = Position(revision=answer.revision, history=answer.history)
        retry.due_at = time.monotonic() + _ROUND_SECONDS
        return answer.may_fit

    def _schedule(self, unit: SchedulingUnit, retry: _RetryState) -> None:
        """Reserves a place for the unit and starts to bind it, or reports why its pods stay pending."""
        retry.tried_at, retry.refused_at = time.monotonic(), None
        retry.back_off()
        with ExitStack() as lease_scope:
            try:
                # A gang's bound members count toward its size and fix its domain, so a half-bound one is completed.
                lease = lease_scope.enter_context(
                    self._client.lease(unit.pending + unit.bound, **self._reserve_arguments(unit))
                )
            except InvalidArgument as error:
                return self._report(retry, [(pod, "SchedulerError", str(error)) for pod in unit.pending])
            except AttemptAborted as error:
                return self._report(retry, [(pod, "Unschedulable", str(error)) for pod in unit.pending])
            # The decisions are in the request's order, so this drops those for the bound members.
            decided = list(zip(unit.pending, lease.decisions, strict=False))
            if any(decision.outcome == OUTCOME_ALREADY_PLACED for _, decision in decided):
                # Another replica has reserved some of these pods. It may still release them, so a gang must not rely
                # on them. Leaving the block releases what this call reserved.
                return None
            if placed := [(pod, decision) for pod, decision in decided if decision.outcome == OUTCOME_PLACED]:
                self._start_binding(unit, retry, lease, placed, lease_scope)
            elif all(decision.outcome == OUTCOME_UNSCHEDULABLE for _, decision in decided):
                retry.refused_at = lease.response.judged_at
                retry.codes = sorted({reason.code for each in lease.decisions for reason in each.reasons})
        refused = [(pod, decision) for pod, decision in decided if decision.outcome != OUTCOME_PLACED]
        for pod, _ in refused:
            self._free_stale_claims(pod, retry)
        return self._report(retry, [(pod, _condition_reason(decision), decision.message) for pod, decision in refused])

    def _reserve_arguments(self, unit: SchedulingUnit) -> Json:
        arguments: Json = {
            # Writes must end one margin before the lease does, which leaves another margin in which to make them.
            "ttl": 2 * self._margin,
            "owner": self._name,
            "policy": self._policy,
            "allocation_as_json": True,
        }
        if (gang := unit.gang()) is None:
            return arguments
        size, topology_key = gang
        if len(unit.pending) + len(unit.bound) < size:
            raise AttemptAborted(f"{unit.key} needs {size} pods, and not all of them exist yet")
        return arguments | {"gang": True, "min_count": size, "topology_key": topology_key}

    def _start_binding(
        self,
        unit: SchedulingUnit,
        retry: _RetryState,
        lease: Lease,
        placed: list[tuple[Json, Decision]],
        lease_scope: ExitStack,
    ) -> None:
        writer = LeasedWriter(self._kube, lease, self._margin, self._stop)
        self._bindings[unit.key] = binding = BindingCycle(self._client, writer, self._claim_api, placed)
        threading.Thread(target=self._bind, args=(unit, retry, binding, lease_scope.pop_all()), daemon=True).start()

    def _bind(self, unit: SchedulingUnit, retry: _RetryState, binding: BindingCycle, lease_scope: ExitStack) -> None:
        """Runs on the binding's own thread. Leaving `lease_scope` releases whatever was not confirmed."""
        try:
            with lease_scope:
                try:
                    binding.run()
                except Exception as error:
                    _log.warning("could not bind %s: %s", unit.key, error, exc_info=not isinstance(error, MoorageError))
                    binding.undo()
                    self._report(retry, [(pod, "SchedulerError", str(error)) for pod in unit.pending])
        finally:
            retry.back_off()
            del self._bindings[unit.key]

    def _free_stale_claims(self, pod: Json, retry: _RetryState) -> None:
        """Frees claims that a replica allocated before it died. They tie the pod to a node that may have filled up."""
        namespace, names = pod["metadata"]["namespace"], filter(None, claims.claim_names(pod).values())
        stored = (
            json.loads(each.text).get("status", {})
            for name in names
            for each in self._client.list_objects("ResourceClaim", namespace=namespace, name=name)
        )
        consumers = (consumer for status in stored for consumer in status.get("reservedFor", ()))
        if any(consumer["uid"] == pod["metadata"]["uid"] for consumer in consumers):
            _log.info("freeing the claims of %s, which is not bound", key_of(pod))
            retry.refused_at = None
            claims.release(
                self._kube, self._claim_api, pod, lambda: any(self._client.list_reservations(pod=key_of(pod)))
            )

    def _report(self, retry: _RetryState, refusals: list[tuple[Json, str, str]]) -> None:
        """Writes each (pod, reason, message) to the pod's status, at most once in `_REPORT_SECONDS` for a unit."""
        if time.monotonic() < retry.reported_at + _REPORT_SECONDS:
            # It is too soon to report again. Make the next try a full one, so that it has a fresh reason to report.
            retry.refused_at = None
            return
        for pod, reason, message in refusals:
            try:
                if report(self._kube, self._name, pod, reason, message):
                    retry.reported_at = time.monotonic()
                    _log.info("%s is pending: %s", key_of(pod), message)
            except KubernetesError as error:
                # The pod has changed or gone, or else Kubernetes is failing. Either way, the next try reports again.
                retry.refused_at = None
                _log.log(logging.DEBUG if error.code in (404, 409) else logging.WARNING, "%s", error)


def _condition_reason(decision: Decision) -> str:
    """The reason in the PodScheduled condition. Autoscalers add nodes only for "Unschedulable"."""
    return "Unschedulable" if decision.outcome == OUTCOME_UNSCHEDULABLE else "SchedulerError"
