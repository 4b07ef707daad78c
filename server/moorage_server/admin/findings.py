"""The results of `moorage check`, which audits the records in a store."""

from __future__ import annotations

from enum import StrEnum

from moorage_server.model.base import Value


class FindingKind(StrEnum):
    UNREADABLE = "unreadable"
    """A record is damaged, or a newer release wrote it."""
    INCONSISTENT = "inconsistent"
    """Records contradict each other."""
    PROMISED_TWICE = "promised-twice"
    """Moorage has reserved something that was already taken."""
    OBSERVED_OVERFILL = "observed-overfill"
    """The objects in the cluster exceed a limit by themselves, without any reservation."""
    DISPLACED = "displaced"
    """What was reserved for a pod is no longer available, and Moorage has marked it so."""
    NOMINATED = "nominated"
    """What is reserved for a pod is still used by the pods that it will preempt."""

    @property
    def is_fault(self) -> bool:
        """Whether something is wrong with the store. The other kinds arise in normal use, and are only notes."""
        return self in (FindingKind.UNREADABLE, FindingKind.INCONSISTENT, FindingKind.PROMISED_TWICE)


class Finding(Value, frozen=True, order=True):
    kind: FindingKind
    subject: str
    """A record's key, or a resource such as "cpu on node n1"."""
    message: str


class Report(Value, frozen=True):
    """The findings for one cluster. The field names are also the JSON output of `moorage check`."""

    cluster: str
    revision: int
    records: int
    """How many records the cluster has."""
    faults: list[Finding]
    notes: list[Finding]
