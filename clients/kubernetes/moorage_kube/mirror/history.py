"""Lets `moorage sync` detect that Moorage's store has lost a write that it acknowledged.

That can happen when Redis is flushed, restored or fails over. Every response from Moorage names a commit (one atomic
write to the store) by its `revision` number and its random id, `history`. The id tells commits apart if a revision is
used again after a rollback. The auditor notes these pairs, and checks them against the store's log of commits through
Moorage's Watch RPC.
"""

from __future__ import annotations

import asyncio
from contextlib import aclosing
from typing import Protocol

from moorage import AsyncClient, NotFound, OutOfRange
from moorage.v1.common_pb2 import Position

_AUDIT_TIMEOUT_SECONDS = 30.0


class Response(Protocol):
    """Any response from Moorage."""

    revision: int
    history: str


class StoreLostWrites(Exception):
    """The store was flushed, restored or failed over. Everything must be listed again."""


class WriteAuditor:
    """Checks every acknowledged write.

    Checking only the latest would not do, because a write that follows a rollback succeeds even though earlier ones are
    gone.
    """

    def __init__(self, client: AsyncClient, start: Response) -> None:
        self._client = client
        self._checked = Position(revision=start.revision, history=start.history)
        self._unchecked: dict[int, str] = {}
        """The history of each revision that was noted since the last audit, oldest first."""

    def note(self, response: Response) -> None:
        """Remembers a response for the next audit. Raises StoreLostWrites at once if the store has gone backwards."""
        checked = (self._checked.revision, self._checked.history)
        last_revision, last_history = next(reversed(self._unchecked.items()), checked)
        if response.revision > last_revision:
            self._unchecked[response.revision] = response.history
        elif (response.revision, response.history) != (last_revision, last_history):
            raise StoreLostWrites

    def skip_to(self, response: Response) -> None:
        """Accepts everything up to the response that finishes a Sync, the RPC that replaces all objects of a kind.

        The server has already checked all commits since the Sync began, and the log may not reach back that far.
        """
        self._checked.revision, self._checked.history = response.revision, response.history
        self._unchecked.clear()

    async def audit(self) -> None:
        """Raises StoreLostWrites unless the store's log has every commit that was noted."""
        if not self._unchecked:
            return
        noted = self._unchecked.copy()
        try:
            # After a rollback, the watch may wait for a revision that never comes.
            async with asyncio.timeout(_AUDIT_TIMEOUT_SECONDS), aclosing(self._client.watch(self._checked)) as commits:
                async for commit in commits:
                    # A commit that was not noted is compared with its own id, and so passes.
                    if noted.pop(commit.revision, commit.history) != commit.history:
                        raise StoreLostWrites
                    if not noted:
                        break
        except (TimeoutError, OutOfRange, NotFound):
            # The last two mean that the log lacks the last checked commit, or that the whole cluster is gone.
            raise StoreLostWrites from None
        self._checked.revision, self._checked.history = self._unchecked.popitem()
        self._unchecked.clear()
