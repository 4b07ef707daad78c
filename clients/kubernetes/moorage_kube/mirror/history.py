"""Notices when Moorage's store has lost something that it acknowledged."""

from __future__ import annotations

import queue
import threading
from contextlib import closing
from typing import Protocol

from moorage import Client, MoorageError, NotFound, OutOfRange
from moorage.v1.common_pb2 import Position

_AUDIT_SECONDS = 30.0


class Response(Protocol):
    revision: int
    history: str


class HistoryLost(Exception):
    """The store was flushed, restored or failed over. Everything must be listed again."""


class History:
    """Every acknowledged write is checked: one that follows a rollback succeeds, and says nothing of those before."""

    def __init__(self, client: Client, start: Response) -> None:
        self._client = client
        self._checked = Position(revision=start.revision, history=start.history)
        self._unchecked: dict[int, str] = {}

    def note(self, response: Response) -> None:
        last = next(reversed(self._unchecked.items()), (self._checked.revision, self._checked.history))
        if response.revision > last[0]:
            self._unchecked[response.revision] = response.history
        elif (response.revision, response.history) != last:
            raise HistoryLost

    def skip_to(self, response: Response) -> None:
        """For a Sync's finish. The worker has checked all since its beginning, which may be more than the log keeps."""
        self._checked.revision, self._checked.history = response.revision, response.history
        self._unchecked.clear()

    def audit(self) -> None:
        """Raises HistoryLost unless the store's log holds all that was noted."""
        if not self._unchecked:
            return
        # A watch has no deadline, and after a rollback it may wait for a revision that never comes.
        outcome: queue.SimpleQueue[bool | MoorageError] = queue.SimpleQueue()
        threading.Thread(target=self._compare, args=(self._unchecked.copy(), outcome), daemon=True).start()
        try:
            intact = outcome.get(timeout=_AUDIT_SECONDS)
        except queue.Empty:
            intact = False
        if isinstance(intact, MoorageError):
            raise intact
        if not intact:
            raise HistoryLost
        self._checked.revision, self._checked.history = self._unchecked.popitem()
        self._unchecked.clear()

    def _compare(self, noted: dict[int, str], outcome: queue.SimpleQueue[bool | MoorageError]) -> None:
        try:
            with closing(self._client.watch(self._checked)) as commits:
                for commit in commits:
                    if noted.pop(commit.revision, commit.history) != commit.history:
                        return outcome.put(False)
                    if not noted:
                        return outcome.put(True)
        except MoorageError as error:
            outcome.put(False if isinstance(error, OutOfRange | NotFound) else error)
