"""The interface between the scheduler and its plugins. docs/internals/adding-a-plugin.md has a whole example.

A hold is the place reserved for one pod until it is bound, and a reservation is the holds that one request made. An
object is observed once it is reported, through Apply or Sync, as existing in Kubernetes. A row is a node's index in the
NumPy arrays, and a mask has one boolean for each row. A conflict key names something that a decision depends on: a
commit to the store is rejected if another worker (a Moorage server process) has meanwhile written a key that it read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

import numpy as np

from moorage_server.model.base import KubeObject
from moorage_server.model.claims import DeviceResult
from moorage_server.model.placement_policy import Policy
from moorage_server.model.pods import Amounts, Pod
from moorage_server.model.reasons import Cause, Reason, Unschedulable, missing_object
from moorage_server.model.search_budget import SearchBudget
from moorage_server.model.statistics import Statistics
from moorage_server.model.storage import PersistentVolumeClaim
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Ids, Mask, Scores
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeState
from moorage_server.state.records import HeldClaim, Hold, VolumeBinding
from moorage_server.state.steps import Steps
from moorage_server.state.transaction import Transaction

K = TypeVar("K", bound=KubeObject)

UNRESOLVABLE = 10
"""The distance of a node that would fail a check even if it were empty. See `Plugin.distance`."""


@dataclass(slots=True)
class Context:
    """What all the pods of one request share."""

    state: ClusterState
    budget: SearchBudget
    policy: Policy = Policy.SPREAD
    supplied: Mapping[tuple[str, str], KubeObject] = field(default_factory=dict)
    """Objects such as claims that came with the request, by kind and key. The cluster's own take precedence."""
    reservation: str = ""
    """The id of the reservation that new holds belong to. It also makes the IDs of device shares unique."""
    chosen: Mapping[tuple[str, str], tuple[DeviceResult, ...]] = field(default_factory=dict)
    """Devices that the caller chose itself, by pod key and the pod's name for the claim."""
    attempt: int = 0
    """Commit conflicts so far. Seeds the tie-break, so that competing workers retry on different nodes."""
    reads: set[str] = field(default_factory=set)
    """Collects the conflict keys that the placements rely on."""
    ignored_nominations: frozenset[str] = frozenset()
    """The keys of pods whose nominated nodes keep no room, because they are being placed together with this one."""
    usable_rooms: frozenset[str] = frozenset()
    """The names of the held rooms that the pods may use, although they are kept for others."""
    now: int | None = None
    """When the pods would start, on the store's clock. None if that is not known, so that they cannot backfill."""
    preferred_nodes: Mask | None = None
    """The nodes to choose among those with nearly equal scores, because other workers are unlikely to."""
    steps: Steps | None = None
    """Lets placements be kept after a commit conflict."""
    avoided_devices: frozenset[tuple[str, str, str]] = frozenset()
    """The driver, pool and name of each device that a pod or gang gets only if it fits nowhere without them."""
    spread_replicas: bool = False
    """Whether to apply kube-scheduler's default topology spreading."""
    defer_queued: bool = False
    """Whether the pods that wait in a queue are refused without being tried."""
    describes_refusals: bool = True
    """False in a trial that needs only the outcome, so that a refused gang's closest domains are not worked out."""
    gang_flavors: Mapping[str, Plugin | None] | None = None
    """By pod key, what stands in for the quota plugin while a gang that is charged as a whole is being placed."""
    replaces: str = ""
    """The id of the reservation that this request has just ended, to take its place."""
    has_held_place: bool = False
    """The pods take over places that a plan holds, with their quota, and that no later nomination can take away."""

    def find(self, kind: type[K], key: str) -> K:
        """An object that a pod refers to, from the cluster or else from the request. Raises Unschedulable if absent."""
        self.reads.add(keys.observed_key(kind.kind, key))
        found = self.state.objects(kind).get(key) or self.supplied.get((kind.kind, key))
        if not isinstance(found, kind):
            raise Unschedulable(missing_object(kind.kind, key))
        return found


@dataclass(slots=True)
class Assignment:
    """The devices, volumes and group resources that a pod would get on one node. `Plugin.allocate` fills it in."""

    node: NodeState
    claims: tuple[HeldClaim, ...] = ()
    by_claim: frozenset[str] = frozenset()
    """The extended resources that a DRA claim provides, so that they are not taken from the node's allocatable."""
    volume_claims: tuple[PersistentVolumeClaim, ...] = ()
    bindings: tuple[VolumeBinding, ...] = ()
    groups: str = ""
    """The pod's KubeDevice annotation with the chosen group resources, or empty if it requests none."""
    search: Statistics | None = None
    device_requests: Amounts = ()
    """What the nodeAllocatableResources of the pod's devices add to its own requests."""
    extra_resources: bytes = b""
    """The value for the pod's status.extraNodeAllocatableResources, as JSON. Empty if its devices take nothing."""


class HoldTracker:
    """Follows the objects of one Apply, Delete or Sync page, to keep a plugin's part of the holds up to date."""

    def before_change(self, old: KubeObject | None, new: KubeObject | None) -> None:
        """An observed object is about to be created, replaced or deleted."""

    def after_change(self, old: KubeObject | None, new: KubeObject | None) -> None:
        """That change has just been made to the state."""

    def pod_observed(self, hold: Hold, pod: Pod, just_bound: bool) -> None:
        """The pod of a hold was observed, and the hold remains."""

    def finish(self) -> Iterable[str]:
        """The ids of the holds that may no longer fit. `Plugin.check_hold` is asked about each of them."""
        return ()


class Plugin:
    """One scheduling rule, like a kube-scheduler plugin. An instance is the rule prepared for one pod.

    Nodes are the rows of NumPy arrays, so `checks`, `filter` and `scores` deal with all nodes at once. A plugin
    overrides `prepare`, `checks` and `explain`, and whichever other methods it needs.
    """

    __slots__ = ()

    searches = False
    """Whether a node that passes `filter` can still fail in `allocate`."""
    modelled: ClassVar[bool] = False
    """Whether the shortcuts of the gang search and of the planners account for this rule.

    They treat similar pods and nodes as interchangeable, and count room by division. For a pod to which any other
    plugin applies, they try each pod on each node instead, which is slower but needs no knowledge of the rule.
    """

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> Plugin | None:
        """The rule for this pod, or None if it does not apply. May raise Unschedulable or CannotEvaluate.

        The instance is valid only until the state next changes.
        """
        raise NotImplementedError

    @staticmethod
    def indexes(state: ClusterState) -> list[Index]:
        """New, empty indexes for a cluster. `state.index(cls)` gives them back later."""
        return []

    @staticmethod
    def validate(obj: KubeObject) -> None:
        """Raise InvalidInput if a part of the object that this plugin reads is malformed."""

    @staticmethod
    def check_hold(state: ClusterState, node: NodeState, hold: Hold) -> str | None:
        """Why a hold, which the state already counts, no longer fits after something was observed. None if it does."""
        return None

    @staticmethod
    def hold_tracker(transaction: Transaction) -> HoldTracker | None:
        """Needed only if a change to something other than a hold's node, or to the pods on it, can affect the hold."""
        return None

    @staticmethod
    def common_conflict_keys(pod: Pod) -> Iterable[str]:
        """The conflict keys that every placement of the pod relies on, even when `prepare` gives None."""
        return ()

    def checks(self) -> Iterable[tuple[Cause, Mask]]:
        """Each way to fail the rule, with the rows that pass it. The value for a row without a node is ignored."""
        return ()

    def filter(self, mask: Mask) -> None:
        """Clear the rows that fail. This runs for every pod, so a plugin may override it to avoid building causes.

        A plugin that searches may also clear rows on which it knows that `allocate` would fail.
        """
        for _, passes in self.checks():
            mask &= passes

    def allocate(self, assignment: Assignment) -> Cause | None:
        """Search one node, and add what the pod gets there to the assignment, or say why not. Changes no state."""
        return None

    def why_not_allocated(self, assignment: Assignment) -> Cause | None:
        """What `allocate` would return, for a caller that does not need the assignment."""
        return self.allocate(assignment)

    def equivalence_classes(self) -> Ids | None:
        """A number for each row, equal for rows on which `allocate` has the same result. None if unknown."""
        return None

    def equivalent_rows(self, row: int) -> Mask | None:
        """The rows on which `allocate` is sure to fail as it did on this one. None means only this row."""
        classes = self.equivalence_classes()
        return None if classes is None else classes == classes[row]

    def distance(self) -> Scores | None:
        """How far each row is from passing, which ranks the nodes that nearly fit when the pod is refused.

        It is added to the distance of the failed checks, each of which counts 1, or UNRESOLVABLE.
        """
        return None

    def explain(self, node: NodeState) -> list[Reason]:
        """Every way in which the pod fails the rule on one node, in words. Empty if it passes."""
        raise NotImplementedError

    def scores(self, feasible: Mask) -> Iterable[tuple[str, Scores]]:
        """Named parts to add to each node's score. Higher is better, and the policy's own part spans 0 to 100.

        A part may depend only on the cluster and on `feasible`, the rows that pass every plugin that does not search.
        """
        return ()

    def conflict_keys(self, assignment: Assignment) -> Iterable[str]:
        """What the placement relies on, besides its node, its pod and the cluster's configuration."""
        return ()


def scores_by_class(classes: Ids, feasible: Mask, score: Callable[[int], float]) -> Scores:
    """Score one feasible row of each equivalence class, and give that score to the others."""
    rows = feasible.nonzero()[0]
    _, first, class_of_row = np.unique(classes[rows], return_index=True, return_inverse=True)
    scores = np.zeros(len(classes), np.float32)
    scores[rows] = np.array([score(row) for row in rows[first].tolist()], np.float32)[class_of_row]
    return scores
