"""All that commands print. Text is always escaped and never read as markup; a style travels beside it."""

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
from moorage_cli.output.text import safe, span

Cell = str | tuple[str, str]
"""Text, or text and its style."""

GOOD, BAD, DOUBTFUL, STRONG, FAINT = "green", "red", "yellow", "bold", "dim"


class Screen:
    def __init__(self, *, stderr: bool = False) -> None:
        self._console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
        self._blocks = "█░" if self._console.encoding.startswith("utf") else "#."

    def line(self, *cells: Cell, indent: int = 0) -> None:
        """A sentence. On a terminal it wraps at words, under its own start."""
        parts = [_escaped(cell) for cell in cells]
        if not self._console.is_terminal:
            self.lines([[(" " * indent, ""), *parts]])
            return
        for row in Text.assemble(*parts).wrap(self._console, max(self._console.width - indent, 20)):
            row.rstrip()
            self._console.print(Text(" " * indent) + row, soft_wrap=True)

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[Cell]], *, indent: int = 0) -> None:
        """One line a row, never cut short, so that grep works. A column with nothing in it is left out."""
        body = [[_escaped(cell) for cell in row] for row in rows]
        used = [index for index, column in enumerate(zip(*body, strict=True)) if any(text for text, _ in column)]
        body[:0] = [[(safe(heading), STRONG) for heading in headings]] if headings and body else []
        widths = [max(cell_len(row[index][0]) for row in body) + 2 for index in used]
        lines = []
        for row in body:
            line = [(" " * indent, "")]
            for index, width in zip(used, widths, strict=True):
                line += [row[index], (" " * (width - cell_len(row[index][0])), "")]
            while line and not line[-1][0].strip():
                line.pop()
            lines.append(line)
        self.lines(lines)

    def bar(self, share: float, width: int = 20) -> str:
        """Only none is drawn empty, and only all is drawn full."""
        filled = 0 if share <= 0 else width if share >= 1 else min(max(round(share * width), 1), width - 1)
        return self._blocks[0] * filled + self._blocks[1] * (width - filled)

    def lines(self, lines: list[list[tuple[str, str]]]) -> None:
        """Lines that are laid out and escaped already, as pieces of text with their styles."""
        if self._console.is_terminal:
            for line in lines:
                self._console.print(Text.assemble(*line), soft_wrap=True)
            return
        # Rich takes about a millisecond a line, which a large cluster would feel.
        text = "".join("".join(text for text, _ in line) + "\n" for line in lines)
        encoding = self._console.encoding
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", file=self._console.file, flush=True)


def _escaped(cell: Cell) -> tuple[str, str]:
    return (safe(cell), "") if isinstance(cell, str) else (safe(cell[0]), cell[1])


def as_dict(message: Message) -> dict[str, Any]:
    """Proto3 JSON, with its zeros and empty lists."""
    return json_format.MessageToDict(message, always_print_fields_with_no_presence=True)


def print_json(value: Message | dict[str, Any], *, one_line: bool = False) -> None:
    plain = as_dict(value) if isinstance(value, Message) else value
    print(json.dumps(plain, indent=None if one_line else 2, sort_keys=True), flush=True)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None] | None]:
    """Gives what `Client.apply` takes as `progress`. The bar shows on a terminal only, and leaves no trace."""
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
        if total > 2**18:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()


def key_of(ref: ObjectRef) -> str:
    return f"{ref.namespace}/{ref.name}" if ref.namespace else ref.name


def word_for(enum: EnumDescriptor, number: int) -> str:
    """A newer server may send a value that this client does not know."""
    words = {value: name.replace("-", " ") for name, value in enum_names(enum).items()}
    return words.get(number, f"unknown ({number})")


def expiry(moment: Timestamp) -> str:
    if not moment.seconds:
        return ""
    left = moment.ToMilliseconds() / 1000 - time.time()
    return f"{moment.ToDatetime():%Y-%m-%d %H:%M:%S} UTC ({f'in {span(left)}' if left > 0 else 'due'})"
