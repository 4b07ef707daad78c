"""A disposable copy of one cluster, fed from the store."""

from __future__ import annotations

import time

from moorage_server.plugins.registry import empty_state
from moorage_server.state import codec
from moorage_server.state.records import Record
from moorage_store import ORIGIN, Changes, Committed, HistoryLost, Position, Store, Writes


class Replica:
    """Not safe for threads: its lane lets one in at a time."""

    def __init__(self, store: Store, cluster: str) -> None:
        self.store = store
        self.cluster = cluster
        self.state = empty_state()
        self.position = ORIGIN
        self.loaded = False
        self.synced_at = float("-inf")
        """When, on the monotonic clock, the latest look at the store began."""
        self._clock_offset = 0
        self._durable = ORIGIN

    def now(self) -> int:
        """The store's time, carried forward from its latest reply. It errs early, and commits check it."""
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
        self._set_clock(changes.now)
        if not changes.entries:
            return
        state, self.loaded = self.state, False
        for entry in changes.entries:
            for key, value in entry.writes.items():
                if value is None:
                    state.put(key, None)
                    state.versions.pop(key, None)
                else:
                    state.put(key, codec.decode(key, value))
                    state.versions[key] = entry.position.revision
            self.position = entry.position
        # Only now: a record that could not be read leaves the state half changed, to be loaded again.
        self.loaded = True

    def adopt(self, committed: Committed, writes: Writes, began: float) -> None:
        """Take on a commit of our own, whose changes are in the state already.

        The missed commits wrote other records, or this one would have conflicted, so the order does not matter.
        """
        self.follow(committed.missed)
        versions, revision = self.state.versions, committed.position.revision
        for key, value in writes.items():
            if value is None:
                versions.pop(key, None)
            else:
                versions[key] = revision
        self.position, self.synced_at = committed.position, began
        self._durable = committed.position

    def await_durable(self) -> None:
        """A retry may find its work done by a commit whose own wait for replicas or fsync never ended."""
        if self._durable is not self.position:
            self.store.await_durable(self.cluster, self.position)
            self._durable = self.position

    def discard(self) -> None:
        """Forget everything, so that the next catch-up loads afresh."""
        self.loaded, self.synced_at = False, float("-inf")
        self.state, self.position = empty_state(), ORIGIN

    def copy(self) -> ReplicaCopy:
        """What another replica needs to start from here without reading the store. Quick, as records are shared."""
        return dict(self.state.records), dict(self.state.versions), self.position

    def start_from(self, copy: ReplicaCopy) -> None:
        records, versions, position = copy
        self.discard()
        for key, record in records.items():
            self.state.put(key, record)
        self.state.versions, self.position, self.loaded = versions, position, True

    def _load(self) -> None:
        self.discard()
        image = self.store.load(self.cluster)
        self._set_clock(image.now)
        state, decode = self.state, codec.decode
        while image.records:
            key, (version, value) = image.records.popitem()
            state.put(key, decode(key, value))
            state.versions[key] = version
        self.position, self.loaded = image.position, True

    def _set_clock(self, now: int) -> None:
        self._clock_offset = now - time.monotonic_ns() // 1000


ReplicaCopy = tuple[dict[str, Record], dict[str, int], Position]
