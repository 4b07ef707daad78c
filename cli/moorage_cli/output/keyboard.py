"""Reads single keys from the terminal."""

from __future__ import annotations

import os
import re
import select
import signal
import sys
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

_KEY = re.compile(r"\x1b[\[O][0-9;]*[A-Za-z~]|.", re.DOTALL)
_NAMES = {
    "A": "up",
    "B": "down",
    "5~": "page up",
    "6~": "page down",
    "H": "home",
    "1~": "home",
    "F": "end",
    "4~": "end",
}


@contextmanager
def keyboard() -> Iterator[Callable[[float], list[str]]]:
    """Gives a function that waits some seconds for keys. A terminal that hangs up counts as "q"."""
    with ExitStack() as stack:
        # Standard input may have carried a dump, so the keys come from the terminal that is drawn on.
        terminal = sys.stdin.fileno() if sys.stdin and sys.stdin.isatty() else sys.stdout.fileno()
        stack.callback(_restore, terminal, termios.tcgetattr(terminal))
        # Or `kill` would leave the terminal without its echo and cursor.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        tty.setcbreak(terminal)
        yield lambda seconds: _read(terminal, seconds)


def _read(terminal: int, seconds: float) -> list[str]:
    if not select.select([terminal], [], [], seconds)[0]:
        return []
    typed = os.read(terminal, 1024).decode(errors="replace") or "q"
    return [_NAMES.get(key[2:], key) for key in _KEY.findall(typed)]


def _restore(terminal: int, settings: list[int | list[bytes | int]]) -> None:
    with suppress(termios.error):
        termios.tcsetattr(terminal, termios.TCSADRAIN, settings)
