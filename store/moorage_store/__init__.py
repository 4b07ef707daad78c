"""Versioned records and a change log, on SQLite or Redis. It knows nothing of Kubernetes.

Call `open_store` with a URL to get a Store. `contract` describes what a Store does.
"""

from moorage_store.contract import (
    MAX_COMMIT_BYTES,
    MAX_COMMIT_RECORDS,
    ORIGIN,
    BadStoreUrl,
    Changes,
    Commit,
    Committed,
    Conflict,
    ConflictReason,
    Damaged,
    HistoryLost,
    LogEntry,
    OutcomeUnknown,
    Position,
    Store,
    StoreError,
    StoreFull,
    StoreSnapshot,
    StoreUnavailable,
    TooLarge,
    UnknownFormat,
    Writes,
)
from moorage_store.factory import open_store
from moorage_store.options import StoreOptions
from moorage_store.urls import redact

__all__ = [
    "MAX_COMMIT_BYTES",
    "MAX_COMMIT_RECORDS",
    "ORIGIN",
    "BadStoreUrl",
    "Changes",
    "Commit",
    "Committed",
    "Conflict",
    "ConflictReason",
    "Damaged",
    "HistoryLost",
    "LogEntry",
    "OutcomeUnknown",
    "Position",
    "Store",
    "StoreError",
    "StoreFull",
    "StoreOptions",
    "StoreSnapshot",
    "StoreUnavailable",
    "TooLarge",
    "UnknownFormat",
    "Writes",
    "open_store",
    "redact",
]
