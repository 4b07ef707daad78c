"""What every rule offers, once it is prepared for one pod against one state of the cluster.

A rule's module has `prepare(pod, context) -> Rule | None`, which gives None if the rule has nothing to say about the
pod. It may raise Unplaceable or Unjudgeable.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from moorage_server.model.base import KubeObject
from moorage_server.model.budget import Budget
from moorage_server.model.claims import DeviceResult
from moorage_server.model.policy import Policy
from moorage_server.model.reasons import Cause, Reason
from moorage_server.model.storage import PersistentVolumeClaim
from moorage_server.plugins.dra.search.problem import Statistics
from moorage_server.state.columns import Ids, Mask, Scores
from moorage_server.state.node_table import NodeState
from moorage_server.state.records import HeldClaim, VolumeBinding

if TYPE_CHECKING:
    from moorage_server.state.cluster_state import ClusterState


WRONG_KIND = 10
"""The distance of a node that would not do even if it were empty."""


@dataclass(slots=True)
class Context:
    """What the pods of one request share."""

    state: ClusterState
    budget: Budget
    policy: Policy = Policy.SPREAD
    supplied: Mapping[tuple[str, str], KubeObject] = field(default_factory=dict)
    """Claims, templates and volume claims that came with the demand, by kind and key. The cluster's own win."""
    reservation: str = ""
    """The id for new holds. It also makes share IDs unique."""
    chosen: Mapping[tuple[str, str], tuple[DeviceResult, ...]] = field(default_factory=dict)
    """Devices that are fixed beforehand, by pod key and the pod's name for the claim."""
    attempt: int = 0
    """How many races the request has lost. It changes how ties are broken, so that rivals part ways."""
    reads: set[str] = field(default_factory=set)
    """Collects the guards that the placements rely on."""


@dataclass(slots=True)
class Booking:
    """What a pod would take on one node, beyond its requests and ports. Rules fill it in."""

    node: NodeState
    claims: tuple[HeldClaim, ...] = ()
    by_claim: frozenset[str] = frozenset()
    volume_claims: tuple[PersistentVolumeClaim, ...] = ()
    bindings: tuple[VolumeBinding, ...] = ()
    groups: str = ""
    search: Statistics | None = None


class Rule:
    __slots__ = ()

    searches = False
    """False: the masks of `steps` are the whole rule. True: they only rule nodes out, and `book` has the last word."""

    def steps(self) -> Iterable[tuple[Cause, Mask]]:
        """The vector form: each way to fail, with the rows that pass it. Rows without a node may hold anything."""
        return ()

    def narrow(self, mask: Mask) -> None:
        """Clear the rows that fail. This is the hot path, so a rule may override it to skip building causes.

        A rule that searches may also clear rows on which it knows that `book` would fail.
        """
        for _, passes in self.steps():
            mask &= passes

    def book(self, booking: Booking) -> Cause | None:
        """Search the booking's node, and either add what the pod takes there or say why not. Changes no state."""
        return None

    def cause(self, booking: Booking) -> Cause | None:
        """What `book` would say, for a caller that will not use the booking."""
        return self.book(booking)

    def kinds(self) -> Ids | None:
        """A column that is equal for rows on which `book` gives the same verdict, if the rule has one."""
        return None

    def twins(self, row: int) -> Mask | None:
        """The rows on which `book` is sure to fail as it did on this one. None: just this row."""
        kinds = self.kinds()
        return None if kinds is None else kinds == kinds[row]

    def distance(self) -> Scores | None:
        """How far each row is from passing, to order the nearest misses. A failed step counts 1, or WRONG_KIND."""
        return None

    def check(self, node: NodeState) -> list[Reason]:
        """The plain form: every way in which the whole rule fails on one node, in words. Empty if it passes."""
        raise NotImplementedError

    def scores(self, feasible: Mask) -> Iterable[tuple[str, Scores]]:
        """Named parts to add to each node's score: higher is better, and the policy's own part spans 0 to 100.

        A part may depend only on the cluster and on `feasible`, which is what the rules' `steps` leave.
        """
        return ()

    def guards(self, booking: Booking) -> Iterable[str]:
        """What the decision relies on, besides its node, its pod and the cluster's configuration."""
        return ()


def scores_by_kind(kinds: Ids, feasible: Mask, score: Callable[[int], float]) -> Scores:
    """Ask about one feasible row of each kind, and give its score to the others."""
    rows = feasible.nonzero()[0]
    _, first, kind_of = np.unique(kinds[rows], return_index=True, return_inverse=True)
    scores = np.zeros(len(kinds), np.float32)
    scores[rows] = np.array([score(row) for row in rows[first].tolist()], np.float32)[kind_of]
    return scores
