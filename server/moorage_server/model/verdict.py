"""Whether what a plan was asked for can be done."""

from enum import Enum, auto


class Verdict(Enum):
    """Each has a twin in the API."""

    POSSIBLE = auto()
    BLOCKED = auto()
    UNDECIDED = auto()
