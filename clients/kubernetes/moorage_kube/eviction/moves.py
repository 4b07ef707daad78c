"""Evicts the pods of a held plan in its order, and waits for each replacement before the next eviction.

A step is one move, or the moves of a gang that goes together. The reservation has a placeholder for each move's
destination, and for each pod that the plan makes room for. A placeholder ends when its pod takes it over.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

from moorage import Client, DeadlineExceeded, FailedPrecondition, MoorageError, Unavailable
from moorage.v1.common_pb2 import ObjectRef
from moorage.v1.drain_pb2 import Move
from moorage.v1.hold_pb2 import Hold
from moorage_kube.api.client import Json, Kubernetes, KubernetesError
from moorage_kube.api.kinds import NODES, PODS, key_of
from moorage_kube.api.pods import controller_of
from moorage_kube.binding.reservation import name_of
from moorage_kube.eviction.eviction_api import evict, find_pod

_MAX_TTL_SECONDS = 24 * 3600
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.1, 2.0
_ANNOUNCE_AFTER_SECONDS = 5.0


@dataclass
class Evictor:
    """The client's calls block the event loop, on which nothing else runs."""

    kube: Kubernetes
    client: Client
    reservation_id: str
    ttl: float
    """How many seconds a step may take, beyond its pods' grace period. The plan is held for at least that long."""
    report: Callable[[str], None]
    has_evicted: bool = False
    """An eviction has been accepted, or may have been."""
    _deadline: float = field(default=0.0, init=False)

    async def run(self, moves: Sequence[Move], pending: Sequence[ObjectRef]) -> None:
        """Returns once the moves are made and the `pending` pods are bound. Raises MoorageError if it has to stop."""
        for _, step in groupby(moves, lambda move: move.decision.gang or move.pod.uid):
            await self._take_step(list(step))
        self._deadline = time.monotonic() + self.ttl
        # The reservation ends when the last of its places is taken over.
        with suppress(FailedPrecondition):
            self.client.renew(self.reservation_id, ttl=self.ttl)
        for ref in pending:
            await self._wait_until(partial(self._why_pending, ref))

    async def _take_step(self, moves: list[Move]) -> None:
        found = [(move, await find_pod(self.kube, move.pod)) for move in moves]
        pods = {move.pod.uid: pod for move, pod in found if pod and not _has_finished(pod)}
        for move in moves:
            if move.pod.uid not in pods:
                self.report(f"{name_of(move.pod)} has ended already.")
        if not (moves := [move for move in moves if move.pod.uid in pods]):
            return
        grace = max(pod["spec"].get("terminationGracePeriodSeconds", 0) for pod in pods.values())
        ttl = min(self.ttl + grace, _MAX_TTL_SECONDS)
        known = {pod["metadata"]["uid"] for each in {m.pod.namespace for m in moves} for pod in await self._bound(each)}
        self._deadline = time.monotonic() + ttl
        await self._wait_until(partial(self._why_not_begun, moves, ttl))
        # The rest of a gang follows whatever happens, since it cannot run without its first pod.
        for move in moves[1:]:
            await self._wait_until(partial(self._why_not_evicted, move))
        for move in moves:
            await self._wait_until(partial(self._why_not_gone, move.pod))
        # Nothing replaces a pod without a controller. Its destination stays held, for a pod of the same name.
        for move in (move for move in moves if controller_of(pods[move.pod.uid])):
            await self._wait_until(partial(self._why_not_replaced, move, pods[move.pod.uid], known))

    async def _why_not_begun(self, moves: Sequence[Move], ttl: float) -> str:
        """Evicts a step's first pod. A budget can delay that for minutes, so each attempt checks the plan again."""
        # This also fails if a place has been lost to a pod that bypassed Moorage.
        self.client.renew(self.reservation_id, ttl=ttl)
        # An attempt that got no answer may have been applied, and its destination taken over since.
        pod = await find_pod(self.kube, moves[0].pod)
        if pod and "deletionTimestamp" not in pod["metadata"]:
            await self._require_plan_stands(moves)
        return await self._why_not_evicted(moves[0])

    async def _require_plan_stands(self, moves: Sequence[Move]) -> None:
        holds = self._placeholders()
        if all(hold.replaces.name for hold in holds):
            raise FailedPrecondition("the pods that the room was for have been deleted, released or placed")
        destinations = {hold.replaces.uid for hold in holds}
        for move in moves:
            about = f"the destination of {name_of(move.pod)}, {move.decision.node},"
            if move.pod.uid not in destinations:
                raise FailedPrecondition(f"{about} is no longer held")
            node = await self.kube.find(NODES.path(name=move.decision.node))
            if node is None or node["spec"].get("unschedulable"):
                raise FailedPrecondition(f"{about} has been {'cordoned' if node else 'deleted'}")
            conditions = node.get("status", {}).get("conditions") or ()
            if any(each["type"] == "Ready" and each["status"] != "True" for each in conditions):
                raise FailedPrecondition(f"{about} is not ready")

    async def _why_not_evicted(self, move: Move) -> str:
        try:
            await evict(self.kube, move.pod)
        except KubernetesError as error:
            self.has_evicted |= error.may_have_applied
            if not error.is_temporary and error.code not in (404, 409):
                raise
            if error.is_temporary or await find_pod(self.kube, move.pod):
                return f"{name_of(move.pod)} cannot be evicted yet. {error}"
        self.has_evicted = True
        self.report(f"Evicted {name_of(move.pod)} from {move.from_node}.")
        return ""

    async def _why_not_gone(self, ref: ObjectRef) -> str:
        pod = await find_pod(self.kube, ref)
        return f"{name_of(ref)} is still terminating" if pod and not _has_finished(pod) else ""

    async def _why_not_replaced(self, move: Move, old: Json, known: set[str]) -> str:
        """`known` has the UIDs of the pods that cannot be the replacement, and gains that of the replacement."""
        if any(hold.replaces.uid == move.pod.uid for hold in self._placeholders()):
            return f"no replacement of {name_of(move.pod)} has taken its place on {move.decision.node}"
        new = [
            pod
            for pod in await self._bound(move.pod.namespace)
            # A controller that restarts a whole gang may create the pods' owner again, with another UID.
            if pod["metadata"]["uid"] not in known and controller_of(pod).get("name") == controller_of(old)["name"]
        ]
        if not new:
            return f"the replacement of {name_of(move.pod)} is not bound"
        pod = min(new, key=lambda each: each["spec"]["nodeName"] != move.decision.node)
        known.add(pod["metadata"]["uid"])
        self.report(f"{key_of(pod)} replaces it on {pod['spec']['nodeName']}.")
        return ""

    async def _why_pending(self, ref: ObjectRef) -> str:
        if (pod := await find_pod(self.kube, ref)) is None:
            self.report(f"{name_of(ref)} has been deleted.")
        elif "nodeName" in pod["spec"]:
            self.report(f"{name_of(ref)} is bound to {pod['spec']['nodeName']}.")
        else:
            return f"{name_of(ref)} is not bound"
        return ""

    async def _wait_until(self, why_not: Callable[[], Awaitable[str]]) -> None:
        """Polls until `why_not` returns nothing. It waits through an outage too, for as long as the plan is held."""
        pause, announce_at, announced = _FIRST_PAUSE_SECONDS, time.monotonic() + _ANNOUNCE_AFTER_SECONDS, ""
        while True:
            try:
                cause = await why_not()
            except MoorageError as error:
                if not _is_temporary(error):
                    raise
                cause = str(error)
            if not cause:
                return
            if time.monotonic() + pause > self._deadline:
                raise FailedPrecondition(f"the time is up, and {cause}")
            if cause != announced and time.monotonic() > announce_at:
                self.report(f"Waiting: {(announced := cause).removesuffix('.')}.")
            await asyncio.sleep(pause)
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)

    def _placeholders(self) -> list[Hold]:
        found = self.client.list_reservations(reservation_id=self.reservation_id)
        return [hold for reservation in found for hold in reservation.holds if hold.placeholder]

    async def _bound(self, namespace: str) -> list[Json]:
        pages = self.kube.pages(PODS.path(namespace), fieldSelector="spec.nodeName!=")
        return [pod async for page in pages for pod in page.get("items") or ()]


def _has_finished(pod: Json) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def _is_temporary(error: MoorageError) -> bool:
    if isinstance(error, KubernetesError):
        return error.is_temporary
    return isinstance(error, (Unavailable, DeadlineExceeded))
