"""Moorage's own records, which stand in the store beside the observed objects."""

from __future__ import annotations

from enum import IntEnum

from moorage_server.model.base import KubeObject, Value
from moorage_server.model.claims import Allocation, ResourceClaim
from moorage_server.model.features import Features
from moorage_server.model.pods import Pod
from moorage_server.model.storage import PersistentVolumeClaim


class Phase(IntEnum):
    """The numbers are part of the stored format."""

    LEASED = 1
    CONFIRMED = 2
    BOUND = 3
    """The observed pod counts instead. The hold keeps only the allocations and bindings not observed yet."""


class HeldClaim(Value, frozen=True):
    """A claim that a held pod uses."""

    entry: str
    """The pod's name for the claim."""
    key: str
    allocation: Allocation
    """What the caller was told."""
    keeps: bool
    """True if the hold keeps these devices, false if it relies on the claim's observed allocation."""
    copy: ResourceClaim | None = None
    """Set if the claim came with the demand or was made from a template."""
    generated: bool = False
    """Moorage named the claim, so an observed one is matched to it by pod and entry."""
    told_name: str = ""
    """The generated name, once `key` has moved to the observed claim."""


class VolumeBinding(Value, frozen=True):
    """What was decided for an unbound volume claim."""

    claim: str
    """The claim's key."""
    volume: str = ""
    """The existing volume that the hold takes. Empty: one is to be provisioned, and the claim is pinned to `node`."""
    node: str = ""


class Victim(Value, frozen=True):
    """A pod that must be gone before a nominated hold can be confirmed."""

    key: str
    uid: str
    claims: tuple[str, ...] = ()
    """The keys of the claims that must be deallocated with it."""


class Hold(Value, frozen=True):
    """What Reserve promised for one pod."""

    pod: Pod
    node: str
    reservation: str
    phase: Phase = Phase.LEASED
    claims: tuple[HeldClaim, ...] = ()
    volume_claims: tuple[PersistentVolumeClaim, ...] = ()
    """Copies of the volume claims that came with the demand or stand for ephemeral volumes."""
    bindings: tuple[VolumeBinding, ...] = ()
    groups: str = ""
    """The pod's KubeDevice annotation, with its assignment."""
    by_claim: frozenset[str] = frozenset()
    """The extended resources that a generated claim provides, so the node's allocatable does not."""
    displaced: str = ""
    """What observation took from the hold. Empty: nothing."""
    victims: tuple[Victim, ...] = ()

    @property
    def id(self) -> str:
        """A pod that is created again under its old name is another pod, and has a hold of its own."""
        return f"{self.pod.meta.key}/{self.pod.meta.uid}"


class Outcome(IntEnum):
    """The numbers are part of the stored format."""

    PLACED = 1
    UNSCHEDULABLE = 2
    UNDECIDED = 3
    ERROR = 4
    ALREADY_PLACED = 5


class Unheld(Value, frozen=True):
    """The first answer for a pod that its reservation does not hold, kept for retries."""

    position: int
    key: str
    uid: str
    outcome: Outcome
    node: str
    message: str


class GangOutcome(Value, frozen=True):
    pod_group: str
    placed: bool
    needed: int
    fitted: int
    domain: str = ""
    topology_key: str = ""


class Reservation(Value, frozen=True):
    """The holds that one Reserve made. It outlives them for a while, so that late calls learn what happened."""

    id: str
    holds: tuple[str, ...]
    """The ids of the holds that it made, in the request's order."""
    history: str
    """The identity of the commit that made it."""
    deadline: int = 0
    """When its leased holds expire. Zero once none is left."""
    revision: int = 0
    """The revision of the commit that made it. Zero until the record is rewritten, as its version says the same."""
    owner: str = ""
    request_id: str = ""
    digest: bytes = b""
    """Of the demand, to tell a retry from a request id that is used again."""
    unheld: tuple[Unheld, ...] = ()
    details: bytes = b""
    """The first answer's typed reasons and search statistics, as JSON, kept for retries."""
    gangs: tuple[GangOutcome, ...] = ()
    judged_at: tuple[int, str] = (0, "")
    """The revision and identity that its decisions were based on."""
    expired: bool = False
    """Some of its holds ran out."""
    given_up: str = ""
    """Why it was given up as a whole while some of its pods were bound, and others were not."""
    ending: str = ""
    """Why it ended. Empty while any hold stands."""
    forget_at: int = 0


class Tombstone(Value, frozen=True):
    """Marks a deleted UID for a while, so that a late update does not bring the object back."""

    forget_at: int


class Settings(Value, frozen=True):
    features: Features = Features()
    mirrored: bool = False
    mirrored_kinds: tuple[str, ...] = ()
    """The kinds that must have synced before Reserve is served."""
    silence_limit: int = 0
    """How long the mirror may be silent, in microseconds."""


class MirrorStatus(Value, frozen=True):
    synced_kinds: frozenset[str] = frozenset()
    heard_at: int = 0
    lag: int = 0
    """How far behind the mirror said it was, in microseconds."""


Record = KubeObject | Hold | Reservation | Tombstone | Settings | MirrorStatus
Change = tuple[str, Record | None, Record | None]
"""A key, its old record and its new record."""
