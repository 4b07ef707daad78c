"""How much a worker takes on at once. What is over a limit is refused, not queued."""

from __future__ import annotations

import threading

from moorage_server.model.call_errors import Overloaded

LARGE_MESSAGE = 1 << 20


class Places:
    """For calls of one kind, each of which keeps a thread. It needs no lock, as a list's pop and append are atomic."""

    def __init__(self, count: int, kind: str) -> None:
        self.count = count
        self.kind = kind
        self._free = [None] * count

    @property
    def taken(self) -> int:
        return self.count - len(self._free)

    def take(self) -> None:
        try:
            self._free.pop()
        except IndexError:
            raise Overloaded(
                f"this worker is serving its limit of {self.count:,} {self.kind}; nothing was done, so try again"
            ) from None

    def give_back(self) -> None:
        self._free.append(None)


class Room:
    """For the bytes of the large messages being served, which take many times their size once parsed."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._taken = 0
        self._lock = threading.Lock()

    def take(self, size: int) -> None:
        with self._lock:
            if self._taken + size > self._size:
                raise Overloaded(
                    f"this worker is serving its limit of {self._size >> 20} MiB of large requests; "
                    "nothing was done, so try again"
                )
            self._taken += size

    def give_back(self, size: int) -> None:
        with self._lock:
            self._taken -= size
