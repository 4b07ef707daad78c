"""Priority: while a worker has it, the store rejects the commits of other workers, except their lease calls.

A worker is a Moorage server process, and a batch is the requests that share one of its commits. Without priority, a
large batch could conflict with a stream of small commits for ever. Correctness never depends on it, and it
has nothing to do with the priority of pods.
"""

from __future__ import annotations

import random
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from moorage_server.commit.batch import Batch, ConflictEffect
from moorage_server.model.call_errors import Abandoned, Contended
from moorage_store import Commit, Committed, Conflict, ConflictReason, Store, StoreError

_PRIORITY_MS = 1000
"""It ends after this long unless it is renewed, so a worker that has frozen or died delays the others only briefly."""
_RENEWAL_SECONDS = 0.25
_MAX_RENEWED_SECONDS = 60.0
_MAX_WAIT_SECONDS = 120.0
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 0.25
_LARGE_COMMIT = 8
"""A commit of more records asks for priority at its first conflict. A smaller one does so at its second."""
_TURNS = 16
"""For how many batches a worker takes turns before it finds out whether it still has to."""


class Priority:
    """One batch's request for priority. Once the store has granted it, a thread renews it for a while."""

    def __init__(self, store: Store, cluster: str) -> None:
        self.waited_seconds = 0.0
        """How long the batch has waited for other workers since it last had a commit checked."""
        self._store, self._cluster = store, cluster
        self._renewer: tuple[threading.Thread, threading.Event] | None = None
        self._renew_until = 0.0
        self._waits = 0
        self._renewed = self._committed = False

    @cached_property
    def _ticket(self) -> str:
        return secrets.token_hex(8)

    @property
    def held(self) -> bool:
        return self._renewer is not None

    def commit(self, commit: Commit, conflicts: int, deciding_seconds: float) -> Committed | Conflict:
        """Send a commit. If it conflicts, the store grants priority, unless trying again without costs little."""
        is_costly = bool(commit.reads) and len(commit.writes) > _LARGE_COMMIT
        if not commit.urgent and (self.held or conflicts or is_costly):
            commit.priority_ticket, commit.priority_ms = self._ticket, _PRIORITY_MS
        outcome = self._store.commit(self._cluster, commit)
        self._committed = isinstance(outcome, Committed)
        if isinstance(outcome, Conflict) and outcome.reason is not ConflictReason.PRIORITY:
            self.waited_seconds = 0.0
            # It must last while the batch is decided again, also on a busy machine.
            if commit.priority_ticket:
                self._keep_renewed(1 + 4 * deciding_seconds)
        return outcome

    def wait(self, batch: Batch, pause: Callable[[float], None], usual_seconds: float, *, take: bool = False) -> None:
        """Wait until no other worker has priority. A batch that has had to wait before takes it then.

        `usual_seconds` is how long a batch takes. Asking the store much more often than that would only cost CPU.
        """
        take, began = take or self.held or self._waits > 0, time.monotonic() - self.waited_seconds
        self._waits += 1
        while not self._store.take_priority(self._cluster, self._ticket, _PRIORITY_MS if take else 0):
            if batch.count_abandoned() == len(batch.requests):
                raise Abandoned("the call ended while another worker had priority; nothing was written")
            if self.waited_seconds > _MAX_WAIT_SECONDS:
                raise Contended("other workers kept priority for too long; nothing was written, so try again")
            pause(_pause_seconds(max(usual_seconds / 2, self.waited_seconds / 4)))
            self.waited_seconds = time.monotonic() - began
        if take:
            self._keep_renewed(1)

    def take_turn(self, batch: Batch, pause: Callable[[float], None], usual_seconds: float) -> None:
        """Get priority before deciding."""
        self.wait(batch, pause, usual_seconds, take=True)
        self.waited_seconds = 0.0

    def end(self) -> None:
        if self._renewer is None:
            return
        thread, ended = self._renewer
        ended.set()
        thread.join()
        # A commit ends its writer's priority by itself, unless a renewal arrives after it.
        if self._renewed or not self._committed:
            with suppress(StoreError):
                self._store.take_priority(self._cluster, self._ticket, 0)

    def _keep_renewed(self, seconds: float) -> None:
        self._renew_until = time.monotonic() + min(seconds, _MAX_RENEWED_SECONDS)
        if self._renewer is None:
            ended = threading.Event()
            self._renewer = threading.Thread(target=self._renew, args=(ended,), daemon=True), ended
            self._renewer[0].start()

    def _renew(self, ended: threading.Event) -> None:
        while not ended.wait(_RENEWAL_SECONDS):
            if time.monotonic() < self._renew_until:
                self._renewed = True
                with suppress(StoreError):
                    self._store.take_priority(self._cluster, self._ticket, _PRIORITY_MS)


class Turns:
    """Says when a worker should take priority before it decides, because deciding at the same time as others is wasted.

    That is so when their pods depend on each other, as with one topology spread constraint, or all want the same node.
    """

    def __init__(self) -> None:
        self._left = 0
        self._ended_at = float("-inf")

    def note_conflict(self, effect: ConflictEffect) -> None:
        if effect.lost > max(_LARGE_COMMIT, len(effect.kept_on)):
            self._left = _TURNS

    def note_priority_ended(self) -> None:
        self._ended_at = time.monotonic()

    def is_due(self, pause: Callable[[float], None], usual_seconds: float) -> bool:
        """Whether the next batch takes a turn. A worker that has just had one first gives the others a chance."""
        if not self._left:
            return False
        self._left -= 1
        if (remaining := self._ended_at + _pause_seconds(usual_seconds / 2) - time.monotonic()) > 0:
            pause(remaining)
        return True


def pause_after(conflicts: int) -> float:
    """How many seconds a lease call waits before it tries again."""
    return _pause_seconds(2**conflicts / 4000)


def _pause_seconds(about: float) -> float:
    """The length varies, so that workers which wait together do not come back together."""
    return random.uniform(0.5, 1.5) * min(max(about, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
