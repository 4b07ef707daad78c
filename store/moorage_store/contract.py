"""What every back end promises.

A cluster is a set of records and a log of commits with consecutive revisions. Times are microseconds since the Unix
epoch, on the store's clock.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

Writes = Mapping[str, bytes | None]
"""Whole values by key. None deletes."""

MAX_COMMIT_RECORDS = 200_000
MAX_COMMIT_BYTES = 256 * 2**20
"""Counts keys, values and guard names."""


class Position(NamedTuple):
    """A place in a cluster's history. A rollback reuses revisions, so the commit's random identity goes with it."""

    revision: int
    identity: str
    lineage: str = ""
    """Set by the store if the commit landed past its base. Sent again after a rollback, such a commit can reach the
    same revision behind different commits, and only this tells the two histories apart."""


ORIGIN = Position(0, "")
"""Where a cluster stands before its first commit."""


@dataclass(frozen=True, slots=True)
class Entry:
    """One commit in the log."""

    position: Position
    writes: Writes


@dataclass(frozen=True, slots=True)
class Image:
    """Every record as of one position. A record's version is the revision of the commit that wrote it."""

    position: Position
    now: int
    records: dict[str, tuple[int, bytes]]


@dataclass(frozen=True, slots=True)
class Changes:
    """The commits after a position, oldest first, up to one that was the newest at some moment during the call."""

    entries: Sequence[Entry]
    now: int


@dataclass(slots=True)
class Commit:
    """A conditional write: it succeeds if no commit after `base` bumped a guard in `reads`."""

    base: Position
    identity: str
    writes: Writes
    reads: Collection[str] = ()
    bumps: Collection[str] = ()
    exclusive: bool = False
    """Conflict with every commit after `base`, whatever it bumped."""
    not_before: int | None = None
    """Conflict if the store's clock is below this."""
    not_after: int | None = None
    """Conflict if the store's clock is at or above this."""
    frees: bool = False
    """The commit only gives things back, so a store that is out of memory still takes it."""
    turn: str = ""
    """Names a writer that keeps losing. On a conflict it gets the next turn, unless another writer has it."""
    turn_ms: int = 0
    """How long other writers wait for that turn. A turn ends early when its writer commits. Safety never needs it."""


class Obstacle(Enum):
    GUARD = auto()
    CLOCK = auto()
    TURN = auto()
    """Another writer has the turn: pause briefly and try again."""


@dataclass(frozen=True, slots=True)
class Committed:
    position: Position
    missed: Changes
    """The commits between the base and this one."""


@dataclass(frozen=True, slots=True)
class Conflict:
    """Nothing was written."""

    obstacle: Obstacle
    missed: Changes


class StoreError(Exception):
    """Its text is fit for callers and logs: it never holds a password."""


class BadStoreUrl(StoreError):
    pass


class Unavailable(StoreError):
    """The store cannot be reached, or cannot serve now. Nothing was written."""


class OutcomeUnknown(Unavailable):
    """The commit may or may not stand, or is less durable than was asked for."""


class Damaged(Unavailable):
    """Part of a cluster is gone, as after an eviction. It is refused until an operator restores or removes it."""


class StoreFull(StoreError):
    """The store has no room. Nothing was written."""


class TooLarge(StoreError):
    """The commit is over the stated maximum. Nothing was written."""


class HistoryLost(StoreError):
    """The log does not hold that position, because it was trimmed, rolled back or flushed: load again."""


class UnknownFormat(StoreError):
    """A newer release wrote this store."""


class Store(ABC):
    """Safe to call from many threads. A cluster that was never written stands at ORIGIN and has no records."""

    @abstractmethod
    def load(self, cluster: str) -> Image: ...

    @abstractmethod
    def changes(self, cluster: str, after: Position) -> Changes:
        """Raises HistoryLost."""

    @abstractmethod
    def commit(self, cluster: str, commit: Commit) -> Committed | Conflict:
        """Check, write and append to the log, all or nothing. Raises HistoryLost if `base` is not in the log.

        Sending the same commit again never applies it twice: the answer is Committed, at its first position.
        Raises ValueError if a key, a guard or the identity holds a newline or a NUL.
        """

    @abstractmethod
    def await_durable(self, cluster: str, position: Position) -> None:
        """Wait, as a commit does, for one that was only read: its writer may not have been answered.

        Raises Unavailable if it is not that durable in time, or is no longer in the history.
        """

    @abstractmethod
    def clusters(self) -> list[str]:
        """The names of the clusters that have a commit, sorted."""

    @abstractmethod
    def ping(self) -> None:
        """Raises Unavailable."""

    @abstractmethod
    def warnings(self) -> list[str]:
        """What about the store's set-up could lose records, for the operator."""

    @abstractmethod
    def close(self) -> None: ...
