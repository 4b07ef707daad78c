"""What an audit reports."""

from __future__ import annotations

from enum import StrEnum

from moorage_server.model.base import Value


class Kind(StrEnum):
    UNREADABLE = "unreadable"
    INCONSISTENT = "inconsistent"
    PROMISED_TWICE = "promised-twice"
    OBSERVED_OVERFILL = "observed-overfill"
    DISPLACED = "displaced"
    NOMINATED = "nominated"

    @property
    def is_fault(self) -> bool:
        """The other kinds can arise in a sound store."""
        return self in (Kind.UNREADABLE, Kind.INCONSISTENT, Kind.PROMISED_TWICE)


class Finding(Value, frozen=True, order=True):
    kind: Kind
    subject: str
    message: str


class Report(Value, frozen=True):
    cluster: str
    revision: int
    records: int
    faults: list[Finding]
    notes: list[Finding]
