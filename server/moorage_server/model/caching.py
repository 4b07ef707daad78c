"""A bounded cache for the hot paths."""

from __future__ import annotations

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(dict[K, V]):
    """A dict that forgets its older half when it is full. Reading costs no more than a dict's, unlike an LRU."""

    __slots__ = ("limit",)

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def remember(self, key: K, value: V) -> V:
        if len(self) >= self.limit:
            for old in list(self)[: (self.limit + 1) // 2]:
                self.pop(old, None)
        self[key] = value
        return value
