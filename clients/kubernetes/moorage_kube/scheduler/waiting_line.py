"""Admits the pods that wait in Kueue's queues, in the order that Moorage gives.

Every new pod first goes through an ordinary attempt, in which Moorage places it or says that it waits in a queue. So
nothing here runs in a cluster without queues. Otherwise each change that could matter starts a pass: this lists the
line, has room held for the first in each queue, and attempts the batches that `turns` makes of it.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence

from moorage import AsyncClient, MoorageError
from moorage.v1.queue_pb2 import WAIT_REASON_HAS_QUOTA, HeldRoom, ListQueuesResponse
from moorage_kube.scheduler.attempts import Attempts
from moorage_kube.scheduler.queue import Batch
from moorage_kube.scheduler.turns import Turns

_PAUSE_FACTOR, _MAX_PAUSE_SECONDS = 3, 5.0
"""After a pass comes a pause this many times as long, so that a long line on a busy cluster leaves Moorage time."""
_ERROR_PAUSE_SECONDS = 2.0
"""The pods that have no queue are scheduled meanwhile, if only the line is failing."""


class WaitingLine:
    def __init__(self, client: AsyncClient, attempts: Attempts) -> None:
        self._client, self._attempts, self._queue, self._options = client, attempts, attempts.queue, attempts.options
        self._batches: Iterator[Batch] | None = None
        """The rest of the current pass."""
        self._seconds_spent = self._not_before = 0.0
        self._room_expires_at = math.inf

    def seconds_until_due(self) -> float:
        if self._batches is not None:
            return 0.0
        if not self._queue.in_line:
            return math.inf
        due_at = self._not_before if self._queue.line_changed else max(self._not_before, self._room_expires_at)
        return max(0.0, due_at - time.monotonic())

    async def advance(self, margin: float) -> None:
        """Attempts one batch, if any is due. Between two of them, the pods that have no queue get their turn."""
        if self.seconds_until_due():
            return
        started = time.monotonic()
        try:
            if self._batches is None:
                self._seconds_spent, self._batches = 0.0, await self._start_pass()
            if batch := next(self._batches, None):
                await self._attempts.run(batch, margin)
            else:
                self._batches = None
        except MoorageError:
            self._batches, self._queue.line_changed = None, True
            self._not_before = time.monotonic() + _ERROR_PAUSE_SECONDS
            raise
        self._seconds_spent += time.monotonic() - started
        self._not_before = time.monotonic() + min(_PAUSE_FACTOR * self._seconds_spent, _MAX_PAUSE_SECONDS)

    async def _start_pass(self) -> Iterator[Batch]:
        self._queue.line_changed = False
        line = await self._client.list_queues(scheduler_name=self._options.name)
        held = await self._hold_room(line)
        # The line may show room or quota that the Watch has not told of yet, and those refused earlier come first.
        await self._attempts.wake_ups.recheck()
        self._queue.start_pass({pod.uid for workload in line.workloads for pod in workload.pods})
        seconds_left = (room.expire_time.ToNanoseconds() / 1e9 - line.time.ToNanoseconds() / 1e9 for room in held)
        self._room_expires_at = time.monotonic() + min(seconds_left, default=math.inf)
        return Turns(line, held, self._queue, self._attempts.reports, preempt=self._options.preempt).batches()

    async def _hold_room(self, line: ListQueuesResponse) -> Sequence[HeldRoom]:
        """This comes before any Reserve, or the workloads behind a large one that has just come would take its room."""
        # Room that the last pass held must be ended even if its workload is no longer in the line.
        had_room = self._room_expires_at < math.inf
        may_need_room = (each.reason == WAIT_REASON_HAS_QUOTA or each.HasField("held_room") for each in line.workloads)
        if not (had_room or any(may_need_room)):
            return ()
        return (await self._client.hold_room(scheduler_name=self._options.name, max_hold=self._options.max_hold)).held
