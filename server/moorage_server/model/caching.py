"""A size-limited cache for code that runs for every pod or object."""

from __future__ import annotations

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(dict[K, V]):
    """A dict that drops its older half when it is full. Unlike in an LRU cache, a read is a plain dict lookup."""

    __slots__ = ("limit",)

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def remember(self, key: K, value: V) -> V:
        """Store the value and return it. Use this to add entries, because plain assignment ignores the limit."""
        if len(self) >= self.limit:
            for old in list(self)[: (self.limit + 1) // 2]:
                self.pop(old, None)
        self[key] = value
        return value
