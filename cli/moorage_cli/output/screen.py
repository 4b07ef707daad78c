"""Prints lines, tables, JSON and progress bars, and formats API values that many commands show.

Names and messages come from users, so all text is escaped and never read as Rich markup. A style is passed next to
its text instead, as a pair.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import EnumDescriptor
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from moorage._arguments import enum_names
from moorage.v1.common_pb2 import ObjectRef
from moorage_cli.output.text import escape_unprintable, format_duration

Cell = str | tuple[str, str]
"""Text, or a pair of text and one of the Rich styles below."""

GOOD, BAD, WARNING, BOLD, DIM = "green", "red", "yellow", "bold", "dim"
_MIN_BYTES_FOR_PROGRESS_BAR = 2**18


class Screen:
    """Standard output or standard error. It uses colour only on a terminal."""

    def __init__(self, *, stderr: bool = False) -> None:
        self._console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
        self._filled_block, self._empty_block = ("█", "░") if self._console.encoding.startswith("utf") else ("#", ".")

    def line(self, *cells: Cell, indent: int = 0) -> None:
        """Prints the cells as one sentence. On a terminal it wraps at words and keeps its indent."""
        parts = [_escaped(cell) for cell in cells]
        if not self._console.is_terminal:
            self.lines([[(" " * indent, ""), *parts]])
            return
        for row in Text.assemble(*parts).wrap(self._console, max(self._console.width - indent, 20)):
            row.rstrip()
            self._console.print(Text(" " * indent) + row, soft_wrap=True)

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[Cell]], *, indent: int = 0) -> None:
        """Prints each row on one line, never truncated, so that grep works. Leaves out columns that are empty."""
        body = [[_escaped(cell) for cell in row] for row in rows]
        columns = [index for index, column in enumerate(zip(*body, strict=True)) if any(text for text, _ in column)]
        if headings and body:
            body.insert(0, [(escape_unprintable(heading), BOLD) for heading in headings])
        widths = [max(cell_len(row[index][0]) for row in body) + 2 for index in columns]
        lines = []
        for row in body:
            line = [(" " * indent, "")]
            for index, width in zip(columns, widths, strict=True):
                line += [row[index], (" " * (width - cell_len(row[index][0])), "")]
            while line and not line[-1][0].strip():
                line.pop()
            lines.append(line)
        self.lines(lines)

    def bar(self, fraction: float, width: int = 20) -> str:
        """A bar for a fraction from 0 to 1. It is empty only for exactly 0, and full only for 1 or more."""
        if fraction <= 0:
            filled = 0
        elif fraction >= 1:
            filled = width
        else:
            filled = min(max(round(fraction * width), 1), width - 1)
        return self._filled_block * filled + self._empty_block * (width - filled)

    def lines(self, lines: list[list[tuple[str, str]]]) -> None:
        """Prints lines that are already laid out and escaped. Each is a list of (text, style) pairs."""
        if self._console.is_terminal:
            for line in lines:
                self._console.print(Text.assemble(*line), soft_wrap=True)
            return
        # Rich takes about a millisecond for each line, which is too slow for a large cluster. A pipe needs no styles.
        text = "".join("".join(text for text, _ in line) + "\n" for line in lines)
        encoding = self._console.encoding
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", file=self._console.file, flush=True)


def _escaped(cell: Cell) -> tuple[str, str]:
    return (escape_unprintable(cell), "") if isinstance(cell, str) else (escape_unprintable(cell[0]), cell[1])


def as_dict(message: Message) -> dict[str, Any]:
    """A message in the proto3 JSON mapping, including fields that are zero or empty."""
    return json_format.MessageToDict(message, always_print_fields_with_no_presence=True)


def print_json(value: Message | dict[str, Any], *, one_line: bool = False) -> None:
    plain = as_dict(value) if isinstance(value, Message) else value
    print(json.dumps(plain, indent=None if one_line else 2, sort_keys=True), flush=True)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None] | None]:
    """Yields a callback for `Client.apply`. The bar shows only on a terminal, and is erased when it is done."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress

    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn(title, markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TimeElapsedColumn(),
    )
    bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(title)

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if total > _MIN_BYTES_FOR_PROGRESS_BAR:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()


def namespaced_name(ref: ObjectRef) -> str:
    return f"{ref.namespace}/{ref.name}" if ref.namespace else ref.name


def enum_words(enum: EnumDescriptor, number: int) -> str:
    """An enum value in words, such as "already placed". A newer server may send one that is unknown here."""
    words = {value: name.replace("-", " ") for name, value in enum_names(enum).items()}
    return words.get(number, f"unknown ({number})")


def format_expiry(moment: Timestamp) -> str:
    """When a lease expires, as a time in UTC and relative to now. Empty if the timestamp is not set."""
    if not moment.seconds:
        return ""
    seconds_left = moment.ToMilliseconds() / 1000 - time.time()
    relative = f"in {format_duration(seconds_left)}" if seconds_left > 0 else "due"
    return f"{moment.ToDatetime():%Y-%m-%d %H:%M:%S} UTC ({relative})"
