"""Array types, and the log that lets a derived column follow changes."""

from __future__ import annotations

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Scores = NDArray[np.float32]
Ids = NDArray[np.int32]
Scalar = TypeVar("Scalar", bound=np.generic)

_LOG_LIMIT = 1 << 16


def resized(column: NDArray[Scalar], size: int) -> NDArray[Scalar]:
    """The column with zeros in its new rows."""
    if len(column) == size:
        return column
    larger = np.zeros(size, column.dtype)
    larger[: len(column)] = column
    return larger


class ChangeLog:
    """Which rows changed. Each reader keeps a cursor, so a column that is not read costs nothing to keep."""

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
        self._rows.clear()
        self.cursor += 1

    def since(self, cursor: int) -> set[int] | None:
        """The rows noted after `cursor`. None: too many, so work out every row again."""
        behind = self.cursor - cursor
        if behind > len(self._rows):
            return None
        return set(self._rows[-behind:]) if behind else set()
