"""The interface that both back ends, SQLite and Redis, implement.

For each Kubernetes cluster, a store holds records (string keys with byte values) and a log of the commits that wrote
them, numbered by consecutive revisions. A worker (a Moorage server process) loads the records once, and then follows
the log.

Writes use optimistic concurrency. A conflict key is a string that names something a decision depends on, such as one
node. A commit lists the conflict keys that it relied on and those that it changes, its write set. It is rejected if a
commit that its writer had not seen changed a key that it relied on.

Times are microseconds since the Unix epoch, on the store's clock.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum, auto
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

T = TypeVar("T")

Writes = Mapping[str, bytes | None]
"""The new value of each record, by key. None deletes the record."""
Convert = Callable[[list[str], list[bytes]], Sequence[T]]
"""Takes the keys and the values of some records, and gives something for each record."""

MAX_COMMIT_RECORDS = 200_000
MAX_COMMIT_BYTES = 256 * 2**20
"""The limit for a commit's keys, values and conflict keys together."""


class Position(NamedTuple):
    """A point in a cluster's history: just after one commit.

    The revision alone is not enough, because revisions are used again after a rollback, such as a Redis failover that
    loses the newest commits. So a position also has the commit's random identity.
    """

    revision: int
    identity: str
    lineage: str = ""
    """A hash of the previous position. The store sets it only if other commits came between this one and its base.

    If such a commit is sent again after a rollback, it can get the same revision after different commits. Only the
    lineage then tells the two histories apart.
    """


ORIGIN = Position(0, "")
"""The position of a cluster before its first commit."""


class LogEntry(Struct, frozen=True):
    """One commit in the log."""

    position: Position
    writes: Writes
    note: str = ""
    """The commit's `note`."""


class StoreSnapshot(Struct, frozen=True):
    """A cluster's records, as they were at one position."""

    position: Position
    now: int
    """The store's clock when they were read."""
    records: dict[str, tuple[int, bytes]]
    """For each key, the revision of the commit that last wrote the record, and its value."""


class ConvertedSnapshot(Struct, Generic[T], frozen=True):
    """A StoreSnapshot whose values have been through the caller's function."""

    position: Position
    now: int
    versions: dict[str, int]
    values: dict[str, T]


class Changes(Struct, frozen=True):
    """The commits after a position, oldest first, up to one that was the newest at some moment during the call."""

    entries: Sequence[LogEntry]
    now: int
    """The store's clock when they were read."""


class Commit(Struct):
    """A conditional write. It succeeds if no commit after `base` has one of the keys in `reads` in its write set."""

    base: Position
    """The newest position that the writer has seen."""
    identity: str
    """A random string that is unique to this commit. The store uses it to recognise a commit that is sent twice."""
    writes: Writes
    reads: Collection[str] = ()
    """The conflict keys that the writer's decision relied on."""
    write_set: Collection[str] = ()
    """The conflict keys that this commit changes."""
    exclusive: bool = False
    """Conflict with every commit after `base`, whatever its write set."""
    tolerates_urgent: bool = False
    """Although the commit is exclusive, an urgent one conflicts with it only through `reads`."""
    urgent: bool = False
    """The commit is accepted while another writer has priority, and does not end that priority."""
    renewal: bool = False
    """The commit only extends leases. It counts as urgent."""
    ignores_renewals: bool = False
    """The write sets of renewals do not conflict with `reads`. A stream of them could otherwise starve this commit."""
    not_before: int | None = None
    """Conflict if the store's clock is earlier than this."""
    not_after: int | None = None
    """Conflict if the store's clock has reached this."""
    frees: bool = False
    """The commit only releases things, so a store that is out of memory still accepts it."""
    priority_ticket: str = ""
    """A random string that identifies a writer which keeps conflicting, and asks for priority.

    If this commit conflicts, and no other writer has priority, the store rejects other commits, unless they are urgent,
    until the writer commits or `priority_ms` have passed. This prevents starvation. Correctness never depends on it.
    """
    priority_ms: int = 0
    """The longest time for which the writer keeps its priority."""
    note: str = ""
    """Text for the readers of the log, without a newline or a NUL. It has no effect on the store."""


class ConflictReason(Enum):
    """Why a commit was rejected."""

    CONFLICT_KEY = auto()
    """A commit after the base changed a conflict key that this one relied on.

    It is also the reason when this commit is exclusive and missed any commit, or missed too many to check.
    """
    CLOCK = auto()
    """The store's clock is outside `not_before` and `not_after`."""
    PRIORITY = auto()
    """Another writer has priority. The commit's conditions were not checked, and no missed commits are returned."""


class Committed(Struct, frozen=True):
    """The result of a commit that was written."""

    position: Position
    missed: Changes
    """The commits between the base and this one."""


class Conflict(Struct, frozen=True):
    """The result of a commit that was rejected. Nothing was written."""

    reason: ConflictReason
    missed: Changes
    """The commits after the base, which the writer should apply before it decides again."""
    keys: frozenset[str] | None = None
    """Those of the commit's `reads` that the missed commits changed. None if the store did not find them all out."""


class StoreError(Exception):
    """The base of the store's errors. The text never contains a password, so it can be logged and sent to callers."""


class BadStoreUrl(StoreError):
    pass


class StoreUnavailable(StoreError):
    """The store cannot be reached, or cannot serve now. Nothing was written."""


class OutcomeUnknown(StoreUnavailable):
    """The commit may or may not have been written, or it is less durable than the options ask for."""


class Damaged(StoreUnavailable):
    """Some of a cluster's data is gone, as after an eviction in Redis.

    The store refuses to serve that cluster until an operator restores or removes it.
    """


class StoreFull(StoreError):
    """The store has no room. Nothing was written."""


class TooLarge(StoreError):
    """A commit, or a part of the log, is over the stated maximum. Nothing was written."""


class HistoryLost(StoreError):
    """The log does not have the given position, because it was trimmed, rolled back or flushed.

    Load the cluster again.
    """


class UnknownFormat(StoreError):
    """A newer release wrote this store."""


class Store(ABC):
    """Safe to call from many threads. A cluster that was never written is at ORIGIN and has no records."""

    @abstractmethod
    def load(self, cluster: str) -> StoreSnapshot:
        """Read all of a cluster's records, consistently."""

    def load_converted(self, cluster: str, convert: Convert[T]) -> ConvertedSnapshot[T]:
        """Like `load`, but each value is replaced by what `convert` makes of it.

        A back end that reads in pages converts each page as it arrives, so the stored bytes are never all in memory.
        `convert` may then also see values that are outdated by the end of the load, and are left out.
        """
        image = self.load(cluster)
        versions = {key: version for key, (version, _) in image.records.items()}
        converted = convert(list(versions), [value for _, value in image.records.values()])
        return ConvertedSnapshot(image.position, image.now, versions, dict(zip(versions, converted, strict=True)))

    @abstractmethod
    def read(self, cluster: str, keys: Sequence[str]) -> StoreSnapshot:
        """Read those of these records that exist, consistently."""

    @abstractmethod
    def changes(self, cluster: str, after: Position, max_bytes: int | None = None) -> Changes:
        """Read the commits after a position. Raises HistoryLost if the log does not have that position.

        Raises TooLarge, without fetching them, if their writes and write sets take more than `max_bytes`. With that
        limit, it may also refuse over 1,000 commits or 4 MiB.
        """

    @abstractmethod
    def commit(self, cluster: str, commit: Commit) -> Committed | Conflict:
        """Check the conditions, write the records and append to the log, all or nothing.

        Sending the same commit again never applies it twice: the result is Committed, with its original position.

        Raises HistoryLost if `base` is not in the log, and ValueError if a key, a conflict key or the identity contains
        a newline or a NUL.
        """

    @abstractmethod
    def take_priority(self, cluster: str, ticket: str, ms: int) -> bool:
        """Give a ticket priority for this long from now, as `Commit.priority_ticket` describes. Zero ends its priority.

        Returns False, and changes nothing, if another ticket has priority.
        """

    @abstractmethod
    def await_durable(self, cluster: str, position: Position) -> None:
        """Wait until a position that was read from the store is as durable as the options require of a commit.

        A commit can be read before it is durable, while its own writer is still waiting. Raises StoreUnavailable if it
        does not become durable in time, or has been rolled back.
        """

    @abstractmethod
    def clusters(self) -> list[str]:
        """The names of the clusters that have a commit, sorted."""

    @abstractmethod
    def ping(self) -> None:
        """Raise StoreUnavailable if the store cannot serve requests."""

    @abstractmethod
    def warnings(self) -> list[str]:
        """Messages for the operator about settings of the store that could lose records."""

    @abstractmethod
    def close(self) -> None: ...
