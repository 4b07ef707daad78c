"""Reads single key presses from the terminal, for `moorage top`."""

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

# A key is an escape sequence or a single character. A sequence is named by what follows its first two characters.
# For example, the up arrow sends ESC [ A, and Page Up sends ESC [ 5 ~.
_KEY = re.compile(r"\x1b[\[O][0-9;]*[A-Za-z~]|.", re.DOTALL)
_ESCAPE_SEQUENCE_NAMES = {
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
    """Puts the terminal into cbreak mode, in which keys arrive at once and without echo, and restores it afterwards.

    Yields a function that waits up to some seconds and returns the keys pressed. A closed terminal counts as "q".
    """
    with ExitStack() as stack:
        # Standard input may be a pipe with a cluster dump. The keys then come from standard output's terminal.
        terminal = sys.stdin.fileno() if sys.stdin and sys.stdin.isatty() else sys.stdout.fileno()
        stack.callback(_restore, terminal, termios.tcgetattr(terminal))
        # SIGTERM is handled like Ctrl-C, since it would otherwise leave the terminal without its echo and cursor.
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        tty.setcbreak(terminal)
        yield lambda seconds: _read(terminal, seconds)


def _read(terminal: int, seconds: float) -> list[str]:
    if not select.select([terminal], [], [], seconds)[0]:
        return []
    typed = os.read(terminal, 1024).decode(errors="replace") or "q"
    return [_ESCAPE_SEQUENCE_NAMES.get(key[2:], key) for key in _KEY.findall(typed)]


def _restore(terminal: int, settings: list[int | list[bytes | int]]) -> None:
    with suppress(termios.error):
        termios.tcsetattr(terminal, termios.TCSADRAIN, settings)
