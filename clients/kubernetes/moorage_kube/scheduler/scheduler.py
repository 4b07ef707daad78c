"""`moorage schedule`: reserves for pending pods, by priority, and binds each reservation on a thread of its own.

Copies need no leader. Moorage holds a pod for one of them at a time, and tells the others that it is placed already.
"""

from __future__ import annotations

import json
import logging
import math
import re
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from moorage import Client, InvalidArgument, Lease, MoorageError, PermissionDenied, Unauthenticated
from moorage.v1.common_pb2 import Position
from moorage.v1.decision_pb2 import OUTCOME_ALREADY_PLACED, OUTCOME_PLACED, OUTCOME_UNSCHEDULABLE, Decision, ReasonCode
from moorage_kube.api.client import Json, Kubernetes, KubernetesError
from moorage_kube.api.kinds import Resource, discover, key_of
from moorage_kube.scheduler import claims
from moorage_kube.scheduler.binding import Binding
from moorage_kube.scheduler.pending import Pods, Unit
from moorage_kube.scheduler.pod_status import report
from moorage_kube.scheduler.writer import GiveUp, Writer

_MOST_WRITING = 16
_ROUND_SECONDS = 1.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 10.0
_REPORT_SECONDS = 15.0
_RETRY_SECONDS = 120.0
"""Even if nothing could help, since the reasons may have changed."""
_GRACE_SECONDS = 10.0
_STABLE_CLAIMS = Resource("ResourceClaim", "resource.k8s.io/v1", "resourceclaims")

_log = logging.getLogger("moorage.schedule")


@dataclass
class _Record:
    """How a unit has fared."""

    shape: object
    tried_at: float = -math.inf
    due_at: float = -math.inf
    pause: float = _FIRST_PAUSE
    reported_at: float = -math.inf
    refused_at: Position | None = None
    codes: Sequence[ReasonCode.ValueType] = ()

    def back_off(self) -> None:
        self.due_at, self.pause = time.monotonic() + self.pause, min(2 * self.pause, _LONGEST_PAUSE)


class Scheduler:
    def __init__(self, kube: Kubernetes, client: Client, name: str, policy: str | None, stop: threading.Event) -> None:
        self._kube, self._client, self._name, self._policy, self._stop = kube, client, name, policy, stop
        self._pods = Pods(kube, name)
        # A cluster that gains DRA later is new enough to serve its stable version.
        self._claim_api = discover(kube, "ResourceClaim") or _STABLE_CLAIMS
        self._records: dict[str, _Record] = {}
        self._bindings: dict[str, Binding] = {}
        self._margin = 0.0

    def run(self) -> None:
        """Returns once stopped. Only Moorage's refusal of the caller ends it sooner."""
        said = None
        while not self._stop.is_set():
            try:
                self._round()
                state = self._pods.problem or f"scheduling the pods whose schedulerName is {self._name}"
            except (PermissionDenied, Unauthenticated):
                raise
            except MoorageError as error:
                state = f"waiting: {error}"
                self._stop.wait(_FIRST_PAUSE)
            # A silence that grows longer is no news.
            if (gist := re.sub(r"[0-9.]+", "", state)) != said:
                _log.info("%s", state)
            said = gist
            self._pods.changed.wait(_FIRST_PAUSE / 2)
        self._pods.close()
        # A binding that is still unfinished then is left to expire, as if this copy had been killed.
        deadline = time.monotonic() + _GRACE_SECONDS
        while self._bindings and time.monotonic() < deadline:
            time.sleep(0.02)

    def _round(self) -> None:
        """Short, so that a pod of higher priority does not wait behind a long queue."""
        self._require_mirror()
        units, now = self._pods.units(), time.monotonic()
        self._records = {unit.key: self._record_of(unit) for unit in units}
        due = [unit for unit in units if unit.key not in self._bindings and self._records[unit.key].due_at <= now]
        for unit in sorted(due, key=lambda each: (-each.priority, self._records[each.key].tried_at, each.created)):
            while sum(not each.writer.waiting for each in self._bindings.copy().values()) >= _MOST_WRITING:
                time.sleep(0.005)
            if self._stop.is_set() or time.monotonic() > now + _ROUND_SECONDS:
                self._pods.changed.set()
                return
            if self._may_fit(record := self._records[unit.key]):
                self._try(unit, record)

    def _require_mirror(self) -> None:
        described = self._client.describe()
        if not described.mirror.enabled:
            raise GiveUp("the cluster is not mirrored; run `moorage sync`")
        if described.not_ready:
            raise GiveUp(described.not_ready)
        # A mirror may be one limit behind at its last heartbeat, and is trusted for one more.
        self._margin = 2 * described.mirror.silence_limit.ToNanoseconds() / 1e9

    def _record_of(self, unit: Unit) -> _Record:
        """A unit whose pods have changed starts afresh. Their conditions do not count, being this scheduler's own."""
        metadata = ("uid", "labels", "annotations")
        shape = [(pod["spec"], *map(pod["metadata"].get, metadata)) for pod in unit.pending]
        record = self._records.get(unit.key) or _Record(shape)
        return record if record.shape == shape else _Record(shape, reported_at=record.reported_at)

    def _may_fit(self, record: _Record) -> bool:
        if record.refused_at is None or time.monotonic() > record.tried_at + _RETRY_SECONDS:
            return True
        answer = self._client.recheck(record.refused_at, record.codes)
        record.refused_at = Position(revision=answer.revision, history=answer.history)
        record.due_at = time.monotonic() + _ROUND_SECONDS
        return answer.may_fit

    def _try(self, unit: Unit, record: _Record) -> None:
        record.tried_at, record.refused_at = time.monotonic(), None
        record.back_off()
        with ExitStack() as held:
            try:
                # A gang's bound members count toward its size and fix its domain, so a half-bound one is completed.
                lease = held.enter_context(self._client.lease(unit.pending + unit.bound, **self._terms(unit)))
            except InvalidArgument as error:
                return self._report(record, [(pod, "SchedulerError", str(error)) for pod in unit.pending])
            except GiveUp as error:
                return self._report(record, [(pod, "Unschedulable", str(error)) for pod in unit.pending])
            decided = list(zip(unit.pending, lease.decisions, strict=False))
            if any(decision.outcome == OUTCOME_ALREADY_PLACED for _, decision in decided):
                # Another copy is at work here, and a gang must not count on holds that may yet be released.
                return None
            if placed := [(pod, decision) for pod, decision in decided if decision.outcome == OUTCOME_PLACED]:
                self._start_binding(unit, record, lease, placed, held)
            elif all(decision.outcome == OUTCOME_UNSCHEDULABLE for _, decision in decided):
                record.refused_at = lease.response.judged_at
                record.codes = sorted({reason.code for each in lease.decisions for reason in each.reasons})
        refused = [(pod, decision) for pod, decision in decided if decision.outcome != OUTCOME_PLACED]
        for pod, _ in refused:
            self._heal(pod, record)
        return self._report(record, [(pod, _reason(decision), decision.message) for pod, decision in refused])

    def _terms(self, unit: Unit) -> Json:
        terms: Json = {"ttl": 2 * self._margin, "owner": self._name, "policy": self._policy, "allocation_as_json": True}
        if (gang := unit.gang()) is None:
            return terms
        size, topology_key = gang
        if len(unit.pending) + len(unit.bound) < size:
            raise GiveUp(f"{unit.key} needs {size} pods, and not all of them exist yet")
        return terms | {"gang": True, "min_count": size, "topology_key": topology_key}

    def _start_binding(
        self, unit: Unit, record: _Record, lease: Lease, placed: list[tuple[Json, Decision]], held: ExitStack
    ) -> None:
        writer = Writer(self._kube, lease, self._margin, self._stop)
        self._bindings[unit.key] = binding = Binding(self._client, writer, self._claim_api, placed)
        threading.Thread(target=self._bind, args=(unit, record, binding, held.pop_all()), daemon=True).start()

    def _bind(self, unit: Unit, record: _Record, binding: Binding, held: ExitStack) -> None:
        """Leaving `held` releases whatever was not confirmed."""
        try:
            with held:
                try:
                    binding.run()
                except Exception as error:
                    _log.warning("could not bind %s: %s", unit.key, error, exc_info=not isinstance(error, MoorageError))
                    binding.undo()
                    self._report(record, [(pod, "SchedulerError", str(error)) for pod in unit.pending])
        finally:
            record.back_off()
            del self._bindings[unit.key]

    def _heal(self, pod: Json, record: _Record) -> None:
        """Claims that a killed copy allocated tie the pod to a node that may have filled up since."""
        namespace, names = pod["metadata"]["namespace"], filter(None, claims.claim_names(pod).values())
        stored = (
            json.loads(each.text).get("status", {})
            for name in names
            for each in self._client.list_objects("ResourceClaim", namespace=namespace, name=name)
        )
        if any(user["uid"] == pod["metadata"]["uid"] for status in stored for user in status.get("reservedFor", ())):
            _log.info("freeing the claims of %s, which is not bound", key_of(pod))
            record.refused_at = None
            claims.release(
                self._kube, self._claim_api, pod, lambda: any(self._client.list_reservations(pod=key_of(pod)))
            )

    def _report(self, record: _Record, refusals: list[tuple[Json, str, str]]) -> None:
        if time.monotonic() < record.reported_at + _REPORT_SECONDS:
            # Asking again, rather than rechecking, gets the newest reason told once it may be.
            record.refused_at = None
            return
        for pod, reason, message in refusals:
            try:
                if report(self._kube, self._name, pod, reason, message):
                    record.reported_at = time.monotonic()
                    _log.info("%s is pending: %s", key_of(pod), message)
            except KubernetesError as error:
                # The pod has changed or gone, or else Kubernetes is failing. Either way the next try tells it again.
                record.refused_at = None
                _log.log(logging.DEBUG if error.code in (404, 409) else logging.WARNING, "%s", error)


def _reason(decision: Decision) -> str:
    """Autoscalers add nodes for the first, and not for the second."""
    return "Unschedulable" if decision.outcome == OUTCOME_UNSCHEDULABLE else "SchedulerError"
