"""Moorage's own records, which are stored beside the Kubernetes objects. stored.py fixes their stored forms.

An object is called observed when a caller has told Moorage that Kubernetes has it, through Apply or Sync. Times and
durations are in microseconds, on the store's clock.

The store numbers its commits, and that number is the revision. A record's version is the revision that last wrote it.
"""

from __future__ import annotations

from collections import Counter
from enum import IntEnum

from msgspec.structs import replace

from moorage_server.model.base import KubeObject, Value
from moorage_server.model.claims import Allocation, ResourceClaim
from moorage_server.model.features import Features
from moorage_server.model.pods import Amounts, Pod
from moorage_server.model.resources import without
from moorage_server.model.storage import PersistentVolumeClaim


class Phase(IntEnum):
    """How far a hold has come. The numbers are part of the stored format."""

    LEASED = 1
    """It ends at its reservation's deadline, unless it is renewed or confirmed."""
    CONFIRMED = 2
    """The caller has bound the pod, so the hold no longer expires."""
    BOUND = 3
    """The pod was observed as bound, so it takes the room itself. The hold keeps only unobserved allocations."""


class HeldClaim(Value, frozen=True):
    """A ResourceClaim that a held pod uses, with the devices that it was given."""

    entry: str
    """The name of the claim's entry in the pod's spec.resourceClaims."""
    key: str
    """The claim's namespace/name."""
    allocation: Allocation
    """The allocation that the caller was told about."""
    reserves_devices: bool
    """True if the hold reserves these devices itself, false if the observed claim is already allocated to them."""
    copy: ResourceClaim | None = None
    """The claim itself, if it is not observed: it came with the request, or Moorage made it from a template."""
    generated: bool = False
    """Moorage made up the claim's name, so the one that Kubernetes generates is matched to it by pod and entry."""
    told_name: str = ""
    """The made-up name that the caller was told, once `key` has changed to that of the observed claim."""


class VolumeBinding(Value, frozen=True):
    """What was decided for an unbound PersistentVolumeClaim."""

    claim: str
    """The claim's key."""
    volume: str = ""
    """The existing volume that the claim is to be bound to. If empty, one is to be provisioned for `node`."""
    node: str = ""


class Victim(Value, frozen=True):
    """A pod that must be evicted before the hold that preempts it can be confirmed."""

    key: str
    uid: str
    claims: tuple[str, ...] = ()
    """The keys of the claims that must be deallocated with it."""


class Hold(Value, frozen=True):
    """The node, devices and volumes that Reserve keeps for one pod until it is bound."""

    pod: Pod
    node: str
    reservation: str
    phase: Phase = Phase.LEASED
    claims: tuple[HeldClaim, ...] = ()
    volume_claims: tuple[PersistentVolumeClaim, ...] = ()
    """Copies of the volume claims that are not observed: they came with the request, or are for ephemeral volumes."""
    bindings: tuple[VolumeBinding, ...] = ()
    groups: str = ""
    """The pod's KubeDevice annotation, including the group resources that it was assigned."""
    by_claim: frozenset[str] = frozenset()
    """The extended resources that a generated ResourceClaim provides, which are not taken from the node's allocatable.
    """
    displaced: str = ""
    """Why the hold no longer fits, for example because another scheduler's pod took its room. Empty while it fits."""
    victims: tuple[Victim, ...] = ()
    """A hold with victims is called nominated, like a pod with a nominated node."""
    device_requests: Amounts = ()
    """What the nodeAllocatableResources of the pod's devices add to its own requests."""
    extra_resources: bytes = b""
    """The pod's status.extraNodeAllocatableResources as JSON, which keeps that room once it is bound. Empty if none."""
    placeholder: bool = False
    """It is never bound. It was made from a gang's template or for a plan, and the real pod takes over its place."""
    planned: bool = False
    """It is one of a held plan's placeholders, or has taken over from one."""
    replaces: tuple[str, str] | None = None
    """For the destination of a plan's move: the key and UID of the pod that moves."""

    @property
    def keeps_planned_place(self) -> bool:
        return self.planned and self.placeholder

    @property
    def id(self) -> str:
        """Includes the UID, because a pod that is created again under its old name needs a hold of its own."""
        return f"{self.pod.meta.key}/{self.pod.meta.uid}"

    @property
    def requests(self) -> Amounts:
        """What it takes of its node's allocatable resources."""
        requests = without(self.pod.requests, self.by_claim)
        if not self.device_requests:
            return requests
        return tuple(sorted((Counter(dict(requests)) + Counter(dict(self.device_requests))).items()))


class Outcome(IntEnum):
    """The kind of answer that a pod got. The numbers are part of the stored format."""

    PLACED = 1
    UNSCHEDULABLE = 2
    UNDECIDED = 3
    ERROR = 4
    ALREADY_PLACED = 5


class AnswerWithoutHold(Value, frozen=True):
    """The answer for a pod that got no hold, kept so that a retry of the request can repeat it."""

    position: int
    """The pod's index in the request."""
    key: str
    uid: str
    outcome: Outcome
    node: str
    message: str
    reservation: str = ""
    preemption_cannot_help: bool = False


class DomainFit(Value, frozen=True):
    """How many members of a refused gang fit in one topology domain, and what the others lack there."""

    domain: str
    fitted: int
    lacking: str


class GangOutcome(Value, frozen=True):
    """Whether a gang was placed, how many of its members had to fit and how many did, and in which topology domain."""

    pod_group: str
    placed: bool
    needed: int
    fitted: int
    domain: str = ""
    topology_key: str = ""
    name: str = ""
    """What messages call the gang."""
    message: str = ""
    """For a gang that was not placed, why not."""
    domains_used: tuple[tuple[str, int], ...] = ()
    """Each level of its topology, widest first, with the number of domains that the gang uses."""
    proven_best: bool = False
    """No placement has more members, or as many in fewer domains."""
    closest: tuple[DomainFit, ...] = ()
    """For a gang that was not placed, the domains that came closest."""


class Reservation(Value, frozen=True):
    """The holds that one Reserve call made. It outlives them for a while, so that late calls learn what happened."""

    id: str
    holds: tuple[str, ...]
    """The ids of the holds that it made, in the request's order."""
    history: str
    """The random id of the commit that made it, which tells that commit from another with the same revision."""
    deadline: int = 0
    """When its leased holds expire. Zero once none is left."""
    revision: int = 0
    """The revision of the commit that made it. Zero until it is rewritten, as its version says the same."""
    owner: str = ""
    request_id: str = ""
    digest: bytes = b""
    """A hash of the request, to tell a retry from a different request with the same request id."""
    other_answers: tuple[AnswerWithoutHold, ...] = ()
    details: bytes = b""
    """The first answer's typed reasons and search statistics, as JSON, kept for retries."""
    gangs: tuple[GangOutcome, ...] = ()
    decided_at: tuple[int, str] = (0, "")
    """The revision and commit id of the state that its decisions were based on."""
    expired: bool = False
    """Some of its holds expired."""
    given_up: str = ""
    """Why it was released as a whole at a time when only some of its pods were bound. Empty if it was not."""
    end_cause: str = ""
    """Why it ended. Empty while it has any hold."""
    forget_at: int = 0
    """When the record of an ended reservation is deleted."""


class WaitingPod(Value, frozen=True):
    """A pending pod for which room is held."""

    key: str
    uid: str
    node: str = ""
    """Empty if nothing is held for it, as for a member that its gang can do without."""
    copy: Pod | None = None
    """The pod itself, if it does not exist yet and was made from its gang's template."""


class HeldRoom(Value, frozen=True):
    """The room that is kept for the first workload in a queue's line, as the pods that are there end.

    It is no hold: its pods stay pending, and are placed by an ordinary Reserve.
    """

    name: str
    """The key of its first pod."""
    workload: str
    """What messages call the workload."""
    queue: str
    priority: int
    pods: tuple[WaitingPod, ...]
    quota: tuple[tuple[str, str, int], ...] = ()
    """The flavor, resource and amount of each part of what the workload will be charged."""
    borrows: bool = False
    expected_start: int = 0
    """Zero if a pod in its way has no time limit."""
    searched_at: int = 0
    deadline: int = 0
    """When the room is given up. Zero once it has been, or if none was found."""
    forget_at: int = 0
    """When the record is deleted. Until then, the workload gets no new one."""
    turn: int = 0
    """Higher than that of every room that was held before it."""
    free_nodes: int = 0
    """How many nodes had room for one of its pods at the last search. One more is a reason to search again."""
    staying_pods: int = 0
    """How many pods on its nodes were then not sure to end by the expected start. One more is such a reason too."""

    def keeps_as(self, other: HeldRoom | None) -> bool:
        """Whether the two keep the same from other pods."""
        noted = {"searched_at": 0, "free_nodes": 0, "staying_pods": 0}
        return other is not None and replace(self, **noted) == replace(other, **noted)

    @property
    def rank(self) -> tuple[int, int]:
        """A workload may use the rooms that rank after its own, so no two can keep each other waiting."""
        return -self.priority, self.turn

    @property
    def nodes(self) -> frozenset[str]:
        return frozenset(pod.node for pod in self.pods if pod.node)


class Preemptors(Value, frozen=True):
    """The pods of a ClusterQueue that got their places by evicting others."""

    chain_lengths: tuple[tuple[str, int], ...]
    """Each pod's namespace/name, and how many evictions in a row led to its place."""


class Tombstone(Value, frozen=True):
    """Marks a deleted UID for a while, so that a late update does not bring the object back."""

    forget_at: int
    last_version: int = 0
    """If set, an update with a higher resourceVersion is accepted. The deletion was inferred by a Sync."""


class NewestVersion(Value, frozen=True):
    """An object's resourceVersion after an update that changed nothing else, and so was not written."""

    resource_version: int


class Unreadable(Value, frozen=True):
    """An object that Kubernetes has and Moorage could not read, with what it may affect."""

    kind: str
    key: str
    uid: str
    problem: str
    """The field, and what is wrong with it."""
    node: str = ""
    """The node that takes no new pods. For a ResourceSlice, the only node that it reaches, if there is just one."""
    pools: tuple[tuple[str, str], ...] = ()
    """The (driver, pool) pairs from which no device is allocated. An empty part matches any."""
    references: tuple[str, ...] = ()
    """The record keys of objects, besides itself, that a new pod must not refer to."""
    domains: tuple[tuple[str, str], ...] = ()
    """For a pod's unreadable anti-affinity terms: each topology key, and the namespace it applies to, or "" for all."""


class Settings(Value, frozen=True):
    """What Configure has set for the cluster."""

    features: Features = Features()
    """The feature gates. `ClusterState.features` has them together with the release that applies."""
    mirrored: bool = False
    """A mirror (`moorage sync`) copies a live cluster into this one, so Reserve waits until the copy is complete."""
    mirrored_kinds: tuple[str, ...] = ()
    """The kinds that must have synced before Reserve is served."""
    silence_limit: int = 0
    """How long the mirror may be silent before Reserve is refused."""
    kubernetes_minor: int = 0
    """The minor number of the cluster's Kubernetes release. Zero means that of the newest kubelet."""
    mirror_enforces_queues: bool = False
    fair_sharing: tuple[str, ...] = ()
    """The preemption strategies of fair sharing, in the order in which they are tried. Empty if it is off."""

    @property
    def enforces_queues(self) -> bool:
        """The queues of a mirrored cluster usually belong to a Kueue that runs there."""
        return self.mirror_enforces_queues or not self.mirrored


class MirrorStatus(Value, frozen=True):
    """What the cluster's mirror, `moorage sync`, last reported."""

    synced_kinds: frozenset[str] = frozenset()
    heard_at: int = 0
    lag: int = 0
    """How far behind the live cluster the mirror said it was."""


Record = (
    KubeObject
    | Hold
    | Reservation
    | HeldRoom
    | Preemptors
    | Tombstone
    | NewestVersion
    | Unreadable
    | Settings
    | MirrorStatus
)
Change = tuple[str, Record | None, Record | None]
"""A key, its old record and its new record."""
