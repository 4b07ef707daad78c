"""Formats the server's log, as JSON lines or as text.

To add structured fields to a record, log it with `extra={"fields": {...}}`.
"""

from __future__ import annotations

import json
import logging
import sys
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

_MAX_FIELD_LENGTH = 300


@dataclass(frozen=True)
class LogOptions:
    level: str
    format: str


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(self.entry(record), default=str)

    def entry(self, record: logging.LogRecord) -> dict[str, Any]:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "pid": record.process,
        }
        for name, value in getattr(record, "fields", {}).items():
            if value is not None:
                entry[name] = value[:_MAX_FIELD_LENGTH] if isinstance(value, str) else value
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return entry


class _TextFormatter(_JsonFormatter):
    """Escapes control characters and indents tracebacks, so that a caller's text cannot forge a log line."""

    def format(self, record: logging.LogRecord) -> str:
        entry = self.entry(record)
        start = f"{entry.pop('time')} {entry.pop('level').upper()} {_escape(entry.pop('message'))}"
        traceback_lines = [f"    {_escape(line)}" for line in entry.pop("traceback", "").splitlines()]
        fields = [f"{name}={json.dumps(value, default=str)}" for name, value in entry.items()]
        return "\n".join([" ".join([start, *fields]), *traceback_lines])


FORMATTERS = {"json": _JsonFormatter(), "text": _TextFormatter()}


def _escape(text: str) -> str:
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def configure(options: LogOptions) -> None:
    """Sends log records, warnings and uncaught errors of threads to standard error, all in one format."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(FORMATTERS[options.format])
    level = logging.getLevelNamesMapping()[options.level.upper()]
    # The libraries' debug lines may quote what they send, passwords included.
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.getLogger("moorage_server").setLevel(level)
    logging.captureWarnings(True)
    threading.excepthook = lambda failure: logging.error("a thread failed", exc_info=failure.exc_value)
