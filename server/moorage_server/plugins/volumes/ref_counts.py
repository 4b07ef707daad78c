"""Reference counts, with which the volume index records relations such as which pods use each claim."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V", bound=Hashable)


class RefCounts(dict[K, dict[V, int]]):
    """`counts[key][value]` is how often the value was added under the key, less how often it was removed.

    An entry is deleted when it reaches zero, so `key in counts` means that the key has at least one value.
    """

    __slots__ = ()

    def count(self, key: K, value: V, delta: int) -> None:
        """Add `delta`, which may be negative, to the count of this pair."""
        values = self.setdefault(key, {})
        if total := values.get(value, 0) + delta:
            values[value] = total
        else:
            values.pop(value, None)
            if not values:
                del self[key]
