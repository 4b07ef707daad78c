"""A change to a request or to its quota, which a what-if question assumes. change.proto says what each kind means."""

from __future__ import annotations

from enum import Enum, auto

from moorage_server.model.base import Value

MAX_CHANGES = 64


class ChangeKind(Enum):
    """Each member has the same name in the API's ChangeKind."""

    PODS = auto()
    REQUEST = auto()
    DEVICES = auto()
    LEVEL = auto()
    TOLERATION = auto()
    NO_SELECTOR = auto()
    NO_POD_AFFINITY = auto()
    NO_POD_ANTI_AFFINITY = auto()
    NO_SPREAD = auto()
    NO_DEVICE_CONSTRAINT = auto()
    NO_DEVICE_SELECTOR = auto()
    NO_GATE = auto()
    QUOTA = auto()
    CAPACITY = auto()


class Change(Value, frozen=True):
    kind: ChangeKind
    subject: str = ""
    value: str = ""

    def __str__(self) -> str:
        """As the command line writes it, such as "request:memory=96Gi"."""
        kind = self.kind.name.lower().replace("_", "-")
        return kind + (self.subject and f":{self.subject}") + (self.value and f"={self.value}")
