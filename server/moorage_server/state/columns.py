"""Columns: NumPy arrays with one value for each node, at an index that is called the node's row."""

from __future__ import annotations

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
"""True for the rows that pass some test."""
Scores = NDArray[np.float32]
Ids = NDArray[np.int32]
"""A small number for each row, equal for rows that have the same value of some property."""
Scalar = TypeVar("Scalar", bound=np.generic)

_LOG_LIMIT = 1 << 16


def resized(column: NDArray[Scalar], size: int) -> NDArray[Scalar]:
    """The column, extended with zeros to this many rows."""
    if len(column) == size:
        return column
    larger = np.zeros(size, column.dtype)
    larger[: len(column)] = column
    return larger


class ChangeLog:
    """A log of the rows that changed, so that a derived column can update only those when it is next read.

    Each reader remembers the cursor that it last saw. A column that nobody reads therefore costs nothing to keep.
    """

    __slots__ = ("_rows", "cursor")

    def __init__(self) -> None:
        self._rows: list[int] = []
        self.cursor = 0

    def note(self, row: int) -> None:
        if len(self._rows) >= _LOG_LIMIT:
            del self._rows[: _LOG_LIMIT // 2]
        self._rows.append(row)
        self.cursor += 1

    def note_all(self) -> None:
        """Record that any row may have changed."""
        self._rows.clear()
        self.cursor += 1

    def since(self, cursor: int) -> set[int] | None:
        """The rows that changed after `cursor`. None if the log no longer goes back that far, so any row may have."""
        behind = self.cursor - cursor
        if behind > len(self._rows):
            return None
        return set(self._rows[-behind:]) if behind else set()
