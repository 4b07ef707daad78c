"""The errors that a CEL device selector can raise, and the reading of the CEL engine's own errors."""

from __future__ import annotations

import re
from typing import NamedTuple

_MAX_MESSAGE_LENGTH = 300
# The status code at either end of a message, as in "INVALID_ARGUMENT: ... [INVALID_ARGUMENT]".
_STATUS_CODE = re.compile(r"^[A-Z_]+: | \[[A-Z_]+\]$")
# The line and column, as in "ERROR: <input>:1:14: ".
_POSITION = re.compile(r"ERROR: <input>:(-?\d+):(-?\d+): ")
_MISSING_KEY = re.compile(r'Key not found in map : "?(.*?)"?$')


class SelectorInvalid(Exception):
    """The expression does not compile, so it cannot be used on any device."""


class SelectorFailed(Exception):
    """The expression gave neither true nor false for one device, for example because an attribute is missing."""


class EngineError(NamedTuple):
    message: str
    """One line that is safe to print, even though it may quote the user's expression."""
    too_deep: bool
    too_many_iterations: bool
    missing_key: str | None


def read_engine_error(error: str | RuntimeError | UnicodeDecodeError) -> EngineError:
    """Tidy and classify an error that the CEL engine raised or returned.

    The engine reports its errors only as text, so this is the one place that depends on their wording. The result
    affects only how an error is explained. test_cel_engine_errors.py fails if the wording changes.
    """
    # The engine's message may quote half of a character, and its Python binding then fails to decode the message.
    text = error.object.decode(errors="replace") if isinstance(error, UnicodeDecodeError) else str(error)
    line = _STATUS_CODE.sub("", text.partition("\n")[0])
    message = "".join(char if char.isprintable() else repr(char)[1:-1] for char in line[:_MAX_MESSAGE_LENGTH])
    if len(line) > _MAX_MESSAGE_LENGTH:
        message += "..."
    missing = _MISSING_KEY.match(message)
    return EngineError(
        message=_POSITION.sub(r"line \1, column \2: ", message.replace(" (in container '')", "")),
        too_deep="recursion limit" in text,
        too_many_iterations="Iteration budget" in message,
        missing_key=missing[1] if missing else None,
    )
