"""The two ways in which a selector goes wrong."""

from __future__ import annotations

import re

_LONGEST_MESSAGE = 300
_STATUS = re.compile(r"^[A-Z_]+: | \[[A-Z_]+\]$")


class SelectorInvalid(Exception):
    """The expression cannot be used on any device."""


class SelectorFailed(Exception):
    """The expression gave neither true nor false for one device."""


def engine_message(text: str) -> str:
    """The engine's first line, without its status code, and safe to print although it may quote the caller."""
    line = _STATUS.sub("", text.partition("\n")[0])
    shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in line[:_LONGEST_MESSAGE])
    return shown + "..." if len(line) > _LONGEST_MESSAGE else shown
