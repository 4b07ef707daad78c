"""The overall answer of a capacity plan, such as a drain."""

from enum import Enum, auto


class Verdict(Enum):
    """Whether what the caller asked for can be done. Each member has the same name in the API's Verdict."""

    POSSIBLE = auto()
    BLOCKED = auto()
    UNDECIDED = auto()
    """The search found neither a plan nor a proof that there is none."""
