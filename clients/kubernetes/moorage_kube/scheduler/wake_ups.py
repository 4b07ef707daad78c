"""Wakes the refused pods that a change in the cluster may help, like kube-scheduler's queueing hints.

While any pod is refused, a Watch of Moorage tells of every change. The Recheck RPC then says, once for all the pods
that were refused for the same reasons, whether the changes could help them, and which nodes have gained room. The
waiting line of Kueue's queues counts as refused for any reason, since any pod that comes or goes can reorder it.
"""

from __future__ import annotations

import asyncio
from contextlib import aclosing, suppress

from moorage import AsyncClient, MoorageError
from moorage.v1.common_pb2 import Position
from moorage_kube.scheduler.queue import ANY_CHANGE, Codes, SchedulingQueue

_RETRY_SECONDS = 1.0


class WakeUps:
    def __init__(self, client: AsyncClient, queue: SchedulingQueue) -> None:
        self.cluster_changed = False
        """The Watch has shown a change since the last `recheck`."""
        self._client, self._queue = client, queue
        self._checked: dict[Codes, Position] = {}
        """For each set of reasons, the commit up to which no change is left to look at."""
        self._watch: asyncio.Task[None] | None = None

    @property
    def has_refusals(self) -> bool:
        return bool(self._checked)

    def note_refusal(self, codes: Codes, judged_at: Position) -> None:
        if judged_at.revision < self._checked.setdefault(codes, judged_at).revision:
            # Another worker has answered the last Recheck, and was ahead of the one that refused this pod.
            self._checked[codes] = judged_at
            self._note_change()
        if self._watch is None:
            self._watch = asyncio.create_task(self._follow_changes())

    async def recheck(self) -> None:
        queue, self.cluster_changed = self._queue, False
        # Pods that wait for a retry have left their sets, and still need to hear of the nodes that gain room.
        if not queue.has_retries:
            for codes in [codes for codes in self._checked if not queue.unschedulable.get(codes)]:
                if codes != ANY_CHANGE or not queue.in_line:
                    del self._checked[codes]
                    queue.unschedulable.pop(codes, None)
        if not self._checked:
            self.close()
        try:
            for codes, position in list(self._checked.items()):
                answer = await self._client.recheck(position, codes)
                self._checked[codes] = Position(revision=answer.revision, history=answer.history)
                if answer.may_fit:
                    queue.line_changed |= codes == ANY_CHANGE
                    queue.wake(queue.unschedulable.get(codes, ()), answer.nodes)
        except MoorageError:
            self.cluster_changed = True
            raise

    def close(self) -> None:
        if self._watch is not None:
            self._watch.cancel()
            self._watch = None

    async def _follow_changes(self) -> None:
        while True:
            with suppress(MoorageError):
                async with aclosing(self._client.watch()) as commits:
                    # The first response has no events. It stands for whatever happened before the watch began.
                    await anext(commits, None)
                    self._note_change()
                    async for commit in commits:
                        # A renewal changes only its reservation. A commit without events may be a mere heartbeat, but
                        # also a change of settings or the deletion of an unreadable object, and Recheck tells which.
                        if not commit.events or any(not event.HasField("reservation") for event in commit.events):
                            self._note_change()
            await asyncio.sleep(_RETRY_SECONDS)

    def _note_change(self) -> None:
        self.cluster_changed = True
        self._queue.has_work.set()
