"""Limits on how much work a worker accepts at once. A call over a limit is refused with Overloaded, not queued.

A worker is a Moorage server process.
"""

from __future__ import annotations

import threading

from moorage_server.model.call_errors import Overloaded


class ConcurrencyLimit:
    """Limits how many calls of one kind, such as "requests" or "streams", run at once. Each occupies a thread.

    It is a semaphore that never blocks. It needs no lock, because only gRPC's polling thread takes slots.
    """

    def __init__(self, limit: int, kind: str) -> None:
        self.limit = limit
        self.kind = kind
        self._free_slots = [None] * limit

    @property
    def in_progress(self) -> int:
        return self.limit - len(self._free_slots)

    def check_free(self) -> None:
        """Raises Overloaded if every slot is in use."""
        if not self._free_slots:
            raise Overloaded(
                f"this worker is serving its limit of {self.limit:,} {self.kind}; nothing was done, so try again"
            )

    def acquire(self) -> None:
        self.check_free()
        self._free_slots.pop()

    def release(self) -> None:
        self._free_slots.append(None)


class MemoryLimit:
    """Limits the total size of the large messages being served, which take many times their size once parsed."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._used_bytes = 0
        self._lock = threading.Lock()

    def acquire(self, size: int) -> None:
        with self._lock:
            if self._used_bytes + size > self._limit_bytes:
                raise Overloaded(
                    f"this worker is serving its limit of {self._limit_bytes >> 20} MiB of large requests; "
                    "nothing was done, so try again"
                )
            self._used_bytes += size

    def release(self, size: int) -> None:
        with self._lock:
            self._used_bytes -= size
