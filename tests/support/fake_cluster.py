"""A scheduler with a real worker, and a stand-in for Kubernetes that has only pods. It starts in milliseconds."""

import asyncio
import copy
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime

from moorage import AsyncClient
from moorage.v1.cluster_pb2 import MirrorSettings
from moorage_kube.api.client import KubernetesError
from moorage_kube.api.kinds import KINDS
from moorage_kube.scheduler.attempts import SchedulerOptions
from moorage_kube.scheduler.scheduler import Scheduler
from tests.support.objects import a_pod
from tests.support.workers import running_worker

MARGIN = 100


def pending(name, cpu="1", *, gang_size=0, **options):
    if gang_size:
        options |= {"labels": {"moorage/gang": "team"}, "annotations": {"moorage/gang-size": str(gang_size)}}
    pod = a_pod(name, cpu, uid=name, schedulerName="moorage", **options)
    pod["metadata"] |= {"creationTimestamp": "2026-01-01T00:00:00Z", "resourceVersion": "1"}
    return pod


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.02)


class FakeKubernetes:
    """Stands in for the class Kubernetes, and for the mirror. `before` sees each request, and may raise or wait."""

    def __init__(self, client):
        self.client, self.pods, self.requests, self.before = client, {}, [], None
        self.notes, self.denied_verbs = [], set()
        """The notes of the events that were posted, and the verbs that an access review denies."""
        self.conditions = {}
        """By pod name, the reason and message of the last condition that was written."""
        self._events, self._version = asyncio.Queue(), 1

    @staticmethod
    def now():
        return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"

    def node_of(self, name):
        return self.pods[name]["spec"].get("nodeName", "")

    async def put(self, *pods):
        for pod in pods:
            self._version += 1
            pod["metadata"]["resourceVersion"] = str(self._version)
            self.pods[pod["metadata"]["name"]] = pod
        events = [{"type": "MODIFIED", "object": copy.deepcopy(pod)} for pod in pods]
        await self.client.apply(list(pods))
        self._events.put_nowait(events)

    async def delete(self, name):
        pod = self.pods.pop(name)
        await self.client.delete(f"Pod/default/{name}")
        self._events.put_nowait([{"type": "DELETED", "object": pod}])

    async def find(self, path):
        return copy.deepcopy(self.pods.get(path.rpartition("/pods/")[2]))

    async def pages(self, path, **query):
        yield {"metadata": {"resourceVersion": "1"}, "items": []}

    async def watch(self, *_, **query):
        while True:
            yield await self._events.get()

    async def send(self, method, path, body=None, seconds=None, **query):
        if path.endswith("/selfsubjectaccessreviews"):
            return {"status": {"allowed": body["spec"]["resourceAttributes"]["verb"] not in self.denied_verbs}}
        if path.endswith("/events"):
            self.notes.append(body["note"])
        if "/pods/" not in path:
            return {}
        name, _, part = path.rpartition("/pods/")[2].partition("/")
        request = f"{method} {name} {part}".strip()
        self.requests.append(request)
        if self.before:
            await self.before(request)
        if (pod := self.pods.get(name)) is None:
            raise KubernetesError(404, "not found")
        if method == "DELETE":
            pod["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
        elif part == "binding":
            pod["spec"]["nodeName"] = body["target"]["name"]
            since = self.now()
            pod["status"] = {"conditions": [{"type": "PodScheduled", "status": "True", "lastTransitionTime": since}]}
        for condition in body.get("status", {}).get("conditions", ()):
            self.conditions[name] = f"{condition['reason']}: {condition['message']}"
        annotations = pod["metadata"].get("annotations", {}) | body.get("metadata", {}).get("annotations", {})
        pod["metadata"]["annotations"] = {key: value for key, value in annotations.items() if value is not None}
        await self.put(pod)
        return pod


@asynccontextmanager
async def fake_cluster(*objects, enforce_queues=False):
    with running_worker() as worker:
        async with AsyncClient(worker.address) as client:
            mirror = MirrorSettings(enabled=True, silence_limit={"seconds": MARGIN // 2}, enforce_queues=enforce_queues)
            mirror.kinds.extend(KINDS if enforce_queues else ())
            await client.configure(mirror=mirror)
            async with client.sync((await client.describe()).mirror.kinds):
                pass
            await client.apply(list(objects))
            yield FakeKubernetes(client)


@asynccontextmanager
async def scheduling(*objects, preempt=False, gang_start_timeout=120, enforce_queues=False, max_hold=None):
    async with fake_cluster(*objects, enforce_queues=enforce_queues) as kube:
        options = SchedulerOptions("moorage", None, preempt, gang_start_timeout, max_hold)
        scheduler = Scheduler(kube, kube.client, options)
        task = asyncio.create_task(scheduler.run())
        try:
            await until(lambda: not scheduler.problem or task.done())
            yield kube
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
