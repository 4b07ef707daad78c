"""The answer for one pod."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from moorage_server.model.base import Value
from moorage_server.model.reasons import Cause, Reason
from moorage_server.model.statistics import Statistics
from moorage_server.state.records import Hold, Outcome


class ScoredNode(Value, frozen=True):
    node: str
    score: float
    parts: tuple[tuple[str, float], ...]


class NearMiss(Value, frozen=True):
    node: str
    reasons: tuple[Reason, ...]


@dataclass(slots=True)
class Decision:
    key: str
    uid: str
    outcome: Outcome
    node: str = ""
    hold: Hold | None = None
    message: str = ""
    candidates: Sequence[ScoredNode] = ()
    funnel: Sequence[tuple[Cause, int]] = ()
    """Each cause, with how many nodes it ruled out."""
    near_misses: Sequence[NearMiss] = ()
    search: Statistics | None = None
