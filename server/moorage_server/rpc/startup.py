"""The error for a setting that keeps a worker from starting, and reading the files that settings name.

The command line imports this through `worker.options`, so it must stay quick to import.
"""

from __future__ import annotations

from pathlib import Path


class CannotStart(Exception):
    """A worker's settings cannot work. The message is one line for the operator, and never contains a secret."""


def read_file(path: Path, what: str) -> bytes:
    """Raises CannotStart if the file cannot be read. `what` names it in the message, as in "the access file"."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise CannotStart(f"cannot read {what} {str(path)!r}: {error.strerror}") from None
