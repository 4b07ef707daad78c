"""A replica: a worker's in-memory copy of one cluster, which follows the store's log of commits.

The store has the only true state, so a replica can be thrown away and loaded again at any time.

A worker is a Moorage server process. A position is a commit in the store's log, given by its revision number and its
random id.
"""

from __future__ import annotations

import time

from moorage_server.model.memory import no_garbage_collection
from moorage_server.plugins.registry import empty_state
from moorage_server.state.outlines import StoredRecord
from moorage_store import ORIGIN, Changes, Committed, HistoryLost, Position, Store, Writes


class Replica:
    """Not thread-safe: its request queue lets one thread in at a time."""

    def __init__(self, store: Store, cluster: str) -> None:
        self.store = store
        self.cluster = cluster
        self.state = empty_state()
        self.position = ORIGIN
        """The newest commit that the state includes."""
        self.loaded = False
        self.synced_at = float("-inf")
        """When the latest call to the store began, on the monotonic clock."""
        self._clock_offset = 0
        self._durable = ORIGIN

    def now(self) -> int:
        """The store's time, estimated from its latest reply. It is never ahead, and commits check the real time."""
        return self._clock_offset + time.monotonic_ns() // 1000

    def catch_up(self) -> bool:
        """Follow the store to its newest commit. True if anything changed."""
        began = time.monotonic()
        try:
            changes = self.store.changes(self.cluster, self.position) if self.loaded else None
        except HistoryLost:
            changes = None
        if changes is None:
            self._load()
        else:
            self.follow(changes)
        self.synced_at = began
        return changes is None or bool(changes.entries)

    def follow(self, changes: Changes) -> None:
        """Apply other workers' commits to the state."""
        self._set_clock(changes.now)
        if not changes.entries:
            return
        # The replica counts as not loaded until every commit has been applied.
        state, self.loaded = self.state, False
        # Only the last value of each record matters, since the indexes do not depend on the order of changes.
        writes: dict[str, bytes | None] = {}
        for entry in changes.entries:
            writes.update(entry.writes)
            state.versions.update(dict.fromkeys(entry.writes, entry.position.revision))
        self._drop_deleted_versions(writes)
        read = state.reader.read
        state.put_stored({key: None if value is None else read(key, value) for key, value in writes.items()})
        self.position = changes.entries[-1].position
        # Set last, because an unreadable record leaves the state half changed, and it must then be loaded again.
        self.loaded = True

    def adopt(self, committed: Committed, writes: Writes, began: float) -> None:
        """Record a commit of our own, whose changes are in the state already.

        Any commits that came before it wrote other records, or it would have conflicted, so they can be applied after
        it.
        """
        self.follow(committed.missed)
        self.state.versions.update(dict.fromkeys(writes, committed.position.revision))
        self._drop_deleted_versions(writes)
        self.position, self.synced_at = committed.position, began
        self._durable = committed.position

    def await_durable(self) -> None:
        """Wait until the store has the current position on disk or on its Redis replicas, if it is set up to.

        A retry needs this too: it may find its work done by a commit whose own wait never finished.
        """
        if self._durable is not self.position:
            self.store.await_durable(self.cluster, self.position)
            self._durable = self.position

    def discard(self) -> None:
        """Forget everything, so that the next catch-up loads afresh."""
        self.loaded, self.synced_at = False, float("-inf")
        self.state, self.position = empty_state(), ORIGIN

    def copy(self) -> ReplicaCopy:
        """What a second replica needs to start from here without reading the store. The records are shared."""
        return self.state.stored_records(), dict(self.state.versions), self.position

    def start_from(self, copy: ReplicaCopy) -> None:
        self.discard()
        self._fill(*copy)

    def _load(self) -> None:
        self.discard()
        with no_garbage_collection():
            image = self.store.load_converted(self.cluster, self.state.reader.read_page)
            self._set_clock(image.now)
            self._fill(image.values, image.versions, image.position)

    def _fill(self, records: dict[str, StoredRecord], versions: dict[str, int], position: Position) -> None:
        self.state.put_stored(records)
        self.state.versions, self.position, self.loaded = versions, position, True

    def _drop_deleted_versions(self, writes: Writes) -> None:
        # Most commits delete nothing, and this finds that out without a loop in Python.
        if None in writes.values():
            for key, value in writes.items():
                if value is None:
                    del self.state.versions[key]

    def _set_clock(self, now: int) -> None:
        self._clock_offset = now - time.monotonic_ns() // 1000


ReplicaCopy = tuple[dict[str, StoredRecord], dict[str, int], Position]
