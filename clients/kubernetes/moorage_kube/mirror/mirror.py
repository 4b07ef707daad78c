"""The main loop of `moorage sync`, the mirror: a process that keeps Moorage's copy of a live cluster current.

One Reflector for each kind lists and watches it. The loop forwards their changes to Moorage, and sends heartbeats for
as long as the copy is complete and fresh. Moorage refuses new reservations once it has had no heartbeat for
`silence_limit` seconds, so that it does not give out resources from a stale copy.

Moorage's store (its database) can lose acknowledged writes, as in a Redis failover. So every response is noted with a
WriteAuditor, which checks before each heartbeat that the store still has those writes. If it does not, the mirror
starts again and lists every kind.

Kubernetes can lose writes too, when etcd is restored from a backup. A watch does not report that: it waits in silence
for the resourceVersions to catch up. So before each heartbeat, the mirror also checks that they have not gone back.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta

from prometheus_client import Gauge

from moorage import AsyncClient, InvalidArgument, MoorageError, NotFound, PermissionDenied, Unauthenticated
from moorage.v1.cluster_pb2 import ConfigureResponse, MirrorSettings
from moorage_kube.api.client import Kubernetes, KubernetesError
from moorage_kube.api.kinds import KINDS, NAMESPACES, OPTIONAL_KINDS
from moorage_kube.api.version import kubernetes_version
from moorage_kube.mirror.history import StoreLostWrites, WriteAuditor
from moorage_kube.mirror.reflector import Reflector

_BATCH_SECONDS = 0.25
"""The least time between two batches, so that changes which come in a stream share their calls."""
_REPORT_SECONDS = 60.0
_OUTAGE_PAUSE_SECONDS = 0.5
_MAX_PROBLEMS_LOGGED = 3
# How often these happen within one silence limit. There are several of each, so that one failure does not stop
# reservations. The copy is known to be fresh only up to the end of the last watch request, so those are kept short.
_HEARTBEATS_PER_LIMIT = 6
_WATCHES_PER_LIMIT = 3
_LIST_ATTEMPTS_PER_LIMIT = 3

_LEFT_OUT = (
    "%s is not mirrored, so the pods that need it are refused: %s. "
    "To allow list and watch on it, apply the ClusterRole in deploy/kubernetes/sync.yaml"
)

_LAG = Gauge("moorage_mirror_lag_seconds", "The most by which Moorage's copy of the cluster may be behind.")
_REJECTED = Gauge("moorage_mirror_rejected_objects", "Objects that Moorage would not store.")
_log = logging.getLogger("moorage.sync")


class ClusterMirror:
    """Turns on Moorage's mirror setting for a cluster, and then keeps every kind in `KINDS` copied into it."""

    def __init__(
        self, kube: Kubernetes, client: AsyncClient, silence_limit: float, enforce_queues: bool = False
    ) -> None:
        self._kube, self._client, self._silence_limit = kube, client, silence_limit
        self._enforce_queues = enforce_queues
        self.problem = "it has not listed the cluster yet"
        """Why the copy cannot be trusted. Empty if it can."""
        self._changed = asyncio.Event()
        self._started_at = time.monotonic()
        _LAG.set_function(self._lag)
        _REJECTED.set_function(lambda: sum(len(each.rejected) for each in self._reflectors))
        self._configured_kinds: list[str] = []
        """The kinds that Moorage was last told are mirrored."""
        self._heartbeat_seconds = silence_limit / _HEARTBEATS_PER_LIMIT
        self._reflectors: list[Reflector] = []
        self._list_errors: dict[str, str] = {}
        self._next_run: dict[str, float] = {}
        self._logged_state = ""
        self._kubernetes_version: str | None = None
        """The release that Moorage was last told the cluster has."""
        self._etcd_revision = 0
        """The resourceVersion of the latest consistent list of namespaces."""

    async def run(self) -> None:
        """Runs until it is cancelled. It raises only if Moorage rejects this caller or its settings."""
        while True:
            try:
                await self._tolerate_outage(self._mirror_from_scratch)
            except (StoreLostWrites, NotFound):
                _log.warning("Moorage's store has lost history; listing everything again")
            finally:
                for reflector in self._reflectors:
                    reflector.close()

    async def _mirror_from_scratch(self) -> None:
        try:
            configured = await self._configure(list(KINDS))
        except InvalidArgument:
            configured = await self._configure([kind for kind in KINDS if kind not in OPTIONAL_KINDS])
            _log.warning("the server is from a release that does not store other schedulers' gangs; upgrade it")
        auditor = WriteAuditor(self._client, configured)
        watch_seconds = max(1, int(self._silence_limit / _WATCHES_PER_LIMIT))
        self._reflectors = [
            Reflector(self._kube, self._client, auditor, kind, watch_seconds, self._changed)
            for kind in self._configured_kinds
        ]
        self._list_errors, self._next_run, self._kubernetes_version = {}, {}, None
        while True:
            await self._tolerate_outage(lambda: self._step(auditor))

    async def _configure(self, kinds: list[str]) -> ConfigureResponse:
        settings = MirrorSettings(enabled=True, kinds=kinds, enforce_queues=self._enforce_queues)
        settings.silence_limit.FromTimedelta(timedelta(seconds=self._silence_limit))
        response = await self._client.configure(mirror=settings)
        self._configured_kinds = kinds
        return response

    async def _update_configured_kinds(self, auditor: WriteAuditor) -> None:
        """Tells Moorage which kinds are left out, so that it refuses the pods that need them."""
        kinds = [each.kind for each in self._reflectors if not each.left_out_because]
        if kinds == self._configured_kinds:
            return
        before = self._configured_kinds
        auditor.note(await self._configure(kinds))
        for each in self._reflectors:
            if each.left_out_because and each.kind in before:
                _log.warning(_LEFT_OUT, each.kind, each.left_out_because)
            elif not each.left_out_because and each.kind not in before:
                _log.info("%s is mirrored from here on", each.kind)

    async def _tolerate_outage(self, step: Callable[[], Awaitable[None]]) -> None:
        """Runs the step. If Moorage fails in a way that may be temporary, logs that and pauses instead of raising."""
        try:
            await step()
        except (InvalidArgument, NotFound, PermissionDenied, Unauthenticated):
            raise
        except MoorageError as error:
            self._log_state(logging.WARNING, f"Moorage is failing: {error}")
            await asyncio.sleep(_OUTAGE_PAUSE_SECONDS)

    async def _step(self, auditor: WriteAuditor) -> None:
        if any(each.needs_list for each in self._reflectors) and self._schedule_if_due(
            "check", self._heartbeat_seconds
        ):
            # A restore during the lists shows only against an earlier resourceVersion.
            await self._check_api_server(auditor)
        for reflector in self._reflectors:
            await self._relist_if_needed(reflector, auditor)
        await self._update_configured_kinds(auditor)
        self._changed.clear()
        backlogs = [await reflector.forward() for reflector in self._reflectors]
        if self._schedule_if_due("heartbeat", self._heartbeat_seconds):
            await self._heartbeat_if_healthy(auditor)
        if not any(backlogs):
            await asyncio.sleep(_BATCH_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), self._heartbeat_seconds / 4)

    async def _relist_if_needed(self, reflector: Reflector, auditor: WriteAuditor) -> None:
        """Lists the kind if it needs that. Otherwise, now and then, repeats discovery and retries rejected objects."""
        kind = reflector.kind
        try:
            if reflector.needs_list and self._schedule_if_due(
                f"list {kind}", self._silence_limit / _LIST_ATTEMPTS_PER_LIMIT
            ):
                # Moorage counts a finished list (its Sync RPC) as a heartbeat, although other kinds may still be stale.
                # Reporting a lag over the limit first keeps it from trusting the copy too early.
                auditor.note(await self._client.heartbeat(lag=2 * self._silence_limit))
                await reflector.relist()
                self._list_errors.pop(kind, None)
                if reflector.resource is None and kind not in OPTIONAL_KINDS:
                    _log.info("the cluster does not serve %s; it is mirrored as empty until it does", kind)
                elif reflector.resource is None and self._enforce_queues and kind == "LocalQueue.kueue.x-k8s.io":
                    _log.warning("no queue is enforced until Kueue or deploy/queue-kinds.yaml is installed")
            elif reflector.listed and self._schedule_if_due(f"recheck {kind}", 2 * self._silence_limit):
                await reflector.recheck()
        except (KubernetesError, InvalidArgument) as error:
            self._list_errors[kind] = str(error)
            if isinstance(error, KubernetesError):
                await asyncio.sleep(error.retry_after)

    async def _check_api_server(self, auditor: WriteAuditor) -> list[str]:
        """Follows an upgrade, and marks the kinds to list again after a restore. Returns any problem."""
        try:
            listed = await self._kube.send("GET", NAMESPACES.path(), None, self._silence_limit, limit=1)
            version = await kubernetes_version(self._kube)
        except KubernetesError as error:
            await asyncio.sleep(error.retry_after)
            return [f"cannot check the API server: {error}"]
        revision = listed["metadata"]["resourceVersion"]
        previous, self._etcd_revision = self._etcd_revision, int(revision) if revision.isdecimal() else 0
        if restored := self._etcd_revision < previous:
            _log.warning(
                "the cluster's resourceVersion went back from %d to %s, as after a restore of etcd; "
                "listing everything again",
                previous,
                revision,
            )
        for each in self._reflectors:
            # A restore means an outage, and by its end the resourceVersions may have passed the old ones again.
            if restored or (each.watcher and each.watcher.lost_contact):
                each.close()
        if version and version != self._kubernetes_version:
            # A server from an earlier release ignores this field.
            auditor.note(await self._client.configure(kubernetes_version=version))
            self._kubernetes_version = version
        return []

    async def _heartbeat_if_healthy(self, auditor: WriteAuditor) -> None:
        api_server_problems = await self._check_api_server(auditor)
        described = await self._client.describe()
        auditor.note(described)
        await auditor.audit()
        if not described.mirror.enabled:
            # This process enabled mirroring when it started, so that setting has been lost.
            raise StoreLostWrites
        lag = self._lag()
        problems = self._problems() + api_server_problems
        if not problems and lag > self._silence_limit:
            problems = [f"it is over {self._silence_limit:g} s behind"]
        if problems:
            shown, omitted = problems[:_MAX_PROBLEMS_LOGGED], problems[_MAX_PROBLEMS_LOGGED:]
            more = f" (and {len(omitted)} more)" if omitted else ""
            self._log_state(
                logging.ERROR, f"the mirror cannot be trusted, so heartbeats stop: {'; '.join(shown)}{more}"
            )
            return
        auditor.note(await self._client.heartbeat(lag=lag))
        refused = sum(len(each.rejected) for each in self._reflectors)
        left_out = f", without {refused:,} that Moorage refuses" if refused else ""
        fenced = f", of which {described.unreadable_count:,} cannot be read" if described.unreadable_count else ""
        self._log_state(logging.INFO, f"mirroring every object{fenced}{left_out}", f", at most {lag:.1f} s behind")

    def _lag(self) -> float:
        """The most seconds by which the copy may be behind."""
        # A kind that the cluster does not serve has no watch, and so cannot lag.
        times = [each.synced_until for each in self._reflectors if each.resource or not each.listed]
        return time.monotonic() - (min(times, default=0.0) or self._started_at)

    def _problems(self) -> list[str]:
        """The reasons why the copy may be missing something. While there are any, no heartbeat is sent."""
        problems = []
        for each in self._reflectors:
            if each.needs_list:
                error = self._list_errors.get(each.kind)
                problems.append(f"cannot list {each.kind}: {error}" if error else f"{each.kind} must be listed again")
            elif each.watcher and each.watcher.problem:
                problems.append(f"cannot watch {each.kind}: {each.watcher.problem}")
            # A rejected object is critical if it uses resources or forbids placements, as a running pod does.
            problems += [f"cannot store {rejected.reason}" for rejected in each.rejected.values() if rejected.critical]
        return problems

    def _log_state(self, level: int, state: str, detail: str = "") -> None:
        """Logs at once when the state changes, and otherwise once a minute."""
        if self._schedule_if_due("report", _REPORT_SECONDS) or state != self._logged_state:
            _log.log(level, "%s%s", state, detail)
        self._logged_state = state
        self.problem = "" if level == logging.INFO else state

    def _schedule_if_due(self, task: str, period: float) -> bool:
        """Returns whether the task should run now. If so, it also sets the task's next run, `period` seconds later."""
        now = time.monotonic()
        if now < self._next_run.get(task, -math.inf):
            return False
        self._next_run[task] = now + period
        return True
