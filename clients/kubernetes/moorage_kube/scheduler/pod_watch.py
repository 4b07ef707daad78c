"""Follows the pods that name this scheduler, and keeps the pending ones in the scheduling queue."""

from __future__ import annotations

import asyncio

from moorage.v1.common_pb2 import ObjectRef
from moorage_kube.api.client import Json, Kubernetes, KubernetesError
from moorage_kube.api.kinds import PODS
from moorage_kube.api.watcher import Event, Watcher
from moorage_kube.binding.steps import STARTING_GANG_ANNOTATION
from moorage_kube.scheduler.queue import SchedulingQueue

_WATCH_SECONDS = 30
_CHECK_SECONDS = 1.0


class PodWatch:
    def __init__(self, kube: Kubernetes, scheduler_name: str, queue: SchedulingQueue) -> None:
        self.starting: dict[str, Json] = {}
        """By UID, the bound pods that are marked as members of a gang that is still being bound."""
        self._kube, self._scheduler_name, self._queue = kube, scheduler_name, queue
        self._selector = f"spec.schedulerName={scheduler_name},status.phase!=Succeeded,status.phase!=Failed"
        self._watcher: Watcher | None = None
        self._list_problem = "they have not been listed yet"

    @property
    def problem(self) -> str:
        problem = self._watcher.problem if self._watcher else self._list_problem
        return problem and f"cannot watch pods: {problem}"

    async def run(self) -> None:
        while True:
            try:
                await self._list_and_watch()
            except KubernetesError as error:
                self._list_problem = str(error)
                await asyncio.sleep(error.retry_after or _CHECK_SECONDS)

    async def fetch(self, ref: ObjectRef) -> Json | None:
        """The pod, if it waits for this scheduler. Asks Kubernetes about one that the watch has not delivered yet."""
        if queued := self._queue.by_uid.get(ref.uid):
            return queued.pod
        pod = await self._kube.find(PODS.path(ref.namespace, ref.name))
        return PODS.manifest(pod) if pod and pod["metadata"]["uid"] == ref.uid and self._is_pending(pod) else None

    async def _list_and_watch(self) -> None:
        """Returns when the pods must be listed again."""
        version, listed = "", dict[str, Json]()
        async for page_version, pods in PODS.pages(self._kube, fieldSelector=self._selector):
            version = page_version
            listed |= {pod["metadata"]["uid"]: pod for pod in pods if self._is_pending(pod) or _is_starting(pod)}
        for uid in self._queue.by_uid.keys() - listed.keys():
            self._queue.remove(uid)
        self.starting.clear()
        # All are queued at once, so that the first batch has the highest priorities of the whole list.
        for pod in listed.values():
            await self._on_event(("ADDED", pod))
        watcher = Watcher(self._kube, PODS, version, _WATCH_SECONDS, self._on_event, fieldSelector=self._selector)
        self._watcher = watcher
        try:
            # After an outage, etcd may have been restored, which a watch does not report.
            while not watcher.expired and not watcher.lost_contact:
                await asyncio.wait([watcher.task], timeout=_CHECK_SECONDS)
        finally:
            watcher.close()
            self._watcher, self._list_problem = None, watcher.problem

    async def _on_event(self, event: Event) -> None:
        change, pod = event
        uid, exists = pod["metadata"]["uid"], change != "DELETED"
        if exists and self._is_pending(pod):
            self._queue.put(pod)
        else:
            self._queue.remove(uid)
        if exists and _is_starting(pod):
            self.starting[uid] = pod
        else:
            self.starting.pop(uid, None)

    def _is_pending(self, pod: Json) -> bool:
        spec = pod["spec"]
        if "deletionTimestamp" in pod["metadata"] or spec.get("schedulingGates"):
            return False
        return "nodeName" not in spec and spec["schedulerName"] == self._scheduler_name


def _is_starting(pod: Json) -> bool:
    metadata = pod["metadata"]
    is_marked = STARTING_GANG_ANNOTATION in metadata.get("annotations", ())
    return is_marked and "nodeName" in pod["spec"] and "deletionTimestamp" not in metadata
