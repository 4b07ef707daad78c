"""Log lines, as JSON or as text. A record's own fields come as `extra={"fields": {...}}`."""

from __future__ import annotations

import json
import logging
import sys
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

_LONGEST_FIELD = 300


@dataclass(frozen=True)
class LogOptions:
    level: str
    format: str


class _Json(logging.Formatter):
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
                entry[name] = value[:_LONGEST_FIELD] if isinstance(value, str) else value
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return entry


class _Text(_Json):
    """Only a line that this class starts can begin in the first column."""

    def format(self, record: logging.LogRecord) -> str:
        entry = self.entry(record)
        start = f"{entry.pop('time')} {entry.pop('level').upper()} {_escaped(entry.pop('message'))}"
        below = [f"    {_escaped(line)}" for line in entry.pop("traceback", "").splitlines()]
        fields = [f"{name}={json.dumps(value, default=str)}" for name, value in entry.items()]
        return "\n".join([" ".join([start, *fields]), *below])


FORMATTERS = {"json": _Json(), "text": _Text()}


def _escaped(text: str) -> str:
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def configure(options: LogOptions) -> None:
    """Sends everything that Python would print on standard error through one formatter."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(FORMATTERS[options.format])
    level = logging.getLevelNamesMapping()[options.level.upper()]
    # The libraries' debug lines may quote what they send, passwords included.
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.getLogger("moorage_server").setLevel(level)
    logging.captureWarnings(True)
    threading.excepthook = lambda failure: logging.error("a thread failed", exc_info=failure.exc_value)
