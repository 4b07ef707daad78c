"""Keeps pages, the parts of streams and other lists within the 4 MiB that a gRPC client accepts by default."""

from __future__ import annotations

from typing import Any

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from google.protobuf.message import Message

PART_BYTES = 1 << 20
PAGE_BYTES = 2 << 20
FULL_BYTES = 4_000_000
"""The most for a response's lists, which leaves room for its other fields."""
_FRAMING_BYTES = 6
"""What protobuf adds to an item of a list, at most."""


class SizeBudget:
    """Counts the items of one response."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._used = 0

    def takes(self, item: Message) -> bool:
        """Counts the item, and says whether it fits. The first always does, so that a listing makes progress."""
        is_first = not self._used
        self._used += item.ByteSize() + _FRAMING_BYTES
        return is_first or self._used <= self._limit

    def restart_with(self, item: Message) -> None:
        """The item that did not fit begins the next response."""
        self._used = item.ByteSize() + _FRAMING_BYTES


def truncate(items: RepeatedCompositeFieldContainer[Any], limit: int) -> None:
    """Drops the items at the end of a list that are over the limit."""
    del items[sum(map(SizeBudget(limit).takes, items)) :]
