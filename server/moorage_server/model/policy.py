"""How to choose among the places that fit."""

from __future__ import annotations

from enum import Enum, auto


class Policy(Enum):
    SPREAD = auto()
    PACK = auto()
    LEAST_FRAGMENTATION = auto()
