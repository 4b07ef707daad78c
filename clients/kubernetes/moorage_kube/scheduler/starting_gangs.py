"""Evicts a gang that this scheduler began to bind and that never reached its minimum, so that it can start again.

Kubernetes binds one pod at a time, so an outage can leave a gang half bound, and others may then take the room for the
rest. To tell such a gang from one that has run and lost a member, each member's binding carries an annotation, which is
removed once the whole gang is bound.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from functools import partial

from moorage import AsyncClient, MoorageError
from moorage.v1.decision_pb2 import Decision
from moorage_kube.api.client import Json, KubernetesError
from moorage_kube.api.kinds import key_of
from moorage_kube.api.pods import condition_of, pod_path
from moorage_kube.binding import victims
from moorage_kube.binding.steps import STARTING_GANG_ANNOTATION, BindingSettings
from moorage_kube.scheduler import metrics
from moorage_kube.scheduler.pod_watch import PodWatch
from moorage_kube.scheduler.reports import Reports

_CHECK_SECONDS = 2.0

_log = logging.getLogger("moorage.schedule")


class StartingGangs:
    """`timeout` is for how many seconds a gang may stay half bound."""

    def __init__(
        self, settings: BindingSettings, client: AsyncClient, pods: PodWatch, reports: Reports, timeout: float
    ) -> None:
        self._settings, self._client, self._pods, self._reports = settings, client, pods, reports
        self._timeout = timeout

    async def run(self) -> None:
        while self._settings.may_evict:
            await asyncio.sleep(_CHECK_SECONDS)
            for members in _by_gang(self._pods.starting.values()).values():
                age = (datetime.now(UTC) - max(map(_bound_at, members))).total_seconds()
                try:
                    # A mark that was left by a failed write or a crash must go soon. If it stayed until the timeout,
                    # a gang that had started and lost a member meanwhile would be evicted.
                    if age > _CHECK_SECONDS:
                        await self._settle(members, is_overdue=age > self._timeout)
                except MoorageError as error:
                    _log.warning("could not check the gang of %s: %s", key_of(members[0]), error)

    def note_complete(self, bound: Sequence[tuple[Json, Decision]]) -> None:
        """Takes the annotation off the pods of a unit that is bound, and off the members that were bound before."""
        gangs = {(pod["metadata"]["namespace"], decision.gang) for pod, decision in bound if decision.gang}
        if not gangs or not self._settings.may_evict:
            return
        earlier = _by_gang(self._pods.starting.values())
        members = [pod for pod, _ in bound if len(bound) > 1] + [pod for gang in gangs for pod in earlier.get(gang, ())]
        for pod in {pod["metadata"]["uid"]: pod for pod in members}.values():
            self._reports.later(partial(self._unmark, pod))

    async def _settle(self, members: Sequence[Json], *, is_overdue: bool) -> None:
        # With no node to choose from, this reserves nothing, and says whether the gang has its minimum.
        answer = await self._client.reserve(members[0], nodes=[], add_pending_members=True)
        if any(decision.reservation_id and not decision.placeholder for decision in answer.decisions):
            # Members that are still being bound count toward the minimum, but their binding may yet fail.
            return
        if all(gang.placed for gang in answer.gangs):
            for pod in members:
                await self._unmark(pod)
            return
        if not is_overdue:
            return
        note = f"its gang was still below its minimum {self._timeout:g} s after it was bound"
        for pod in members:
            if await victims.evict(self._settings.kube.send, pod, f"{self._settings.scheduler_name}: {note}"):
                _log.warning("evicted %s, because %s", key_of(pod), note)
                self._reports.event(pod, "Preempting", "GangIncomplete", f"Evicted, because {note}")
                metrics.EVICTIONS.labels("incomplete_gang").inc()

    async def _unmark(self, pod: Json) -> None:
        patch = {"metadata": {"annotations": {STARTING_GANG_ANNOTATION: None}}}
        try:
            await self._settings.kube.send("PATCH", pod_path(pod), patch)
        except KubernetesError as error:
            if error.code != 404:
                raise


def _by_gang(pods: Iterable[Json]) -> dict[tuple[str, str], list[Json]]:
    gangs: dict[tuple[str, str], list[Json]] = {}
    for pod in pods:
        metadata = pod["metadata"]
        gangs.setdefault((metadata["namespace"], metadata["annotations"][STARTING_GANG_ANNOTATION]), []).append(pod)
    return gangs


def _bound_at(pod: Json) -> datetime:
    since = condition_of(pod, "PodScheduled").get("lastTransitionTime") or pod["metadata"]["creationTimestamp"]
    return datetime.fromisoformat(since)
