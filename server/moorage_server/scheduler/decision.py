"""The scheduler's answer for one pod: where it goes, or why it fits nowhere."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from moorage_server.model.base import Value
from moorage_server.model.reasons import Cause, CauseCode, Reason
from moorage_server.model.statistics import Statistics
from moorage_server.state.records import Hold, Outcome


class ScoredNode(Value, frozen=True):
    """A node on which the pod fits, with its score and the named parts that add up to it."""

    node: str
    score: float
    parts: tuple[tuple[str, float], ...]


class NearMiss(Value, frozen=True):
    """One of the nodes that came closest to fitting a refused pod, with every way in which it fails."""

    node: str
    reasons: tuple[Reason, ...]


@dataclass(slots=True)
class Decision:
    key: str
    """The pod's namespace/name."""
    uid: str
    outcome: Outcome
    node: str = ""
    hold: Hold | None = None
    """For a placed pod, the record that keeps its node, devices and volumes."""
    message: str = ""
    candidates: Sequence[ScoredNode] = ()
    """The best nodes, if the caller asked for them."""
    funnel: Sequence[tuple[Cause, int]] = ()
    """For a refused pod, each cause with how many nodes it ruled out. A node counts only under its first cause."""
    near_misses: Sequence[NearMiss] = ()
    search: Statistics | None = None
    """How much work the device search did, if there was one."""
    gang: str = ""
    """The name of the outermost gang that the pod was decided with, as its GangOutcome has it."""
    reservation: str = ""
    """For a pod that is already placed, the reservation that holds it. Empty if it is bound."""
    preemption_cannot_help: bool = False

    @property
    def lacks_only_quota(self) -> bool:
        """Whether quota refused the pod before any node was looked at."""
        return [(cause.code, nodes) for cause, nodes in self.funnel] == [(CauseCode.QUOTA, 0)]
