"""The stored form of each of Moorage's own records.

The field names, their order and their defaults are the store's format. They are kept apart from the classes that the
server works with, so that renaming or extending one of those cannot change what is stored. A field may be added only
with a default, and only to a form that omits defaults.

records.py explains the fields of holds, reservations and settings, and scheduler/decision.py those of the reasons.
codec.py and reservations/retries.py convert between the two, and show which fields have another name there.
"""

from __future__ import annotations

from msgspec import Raw, Struct


class StoredClaim(Struct, omit_defaults=True, gc=False):
    entry: str
    key: str
    allocation: bytes
    """Kubernetes' AllocationResult, as JSON."""
    keeps: bool = True
    counters: tuple[tuple[tuple[str, str, str], ...] | None, ...] = ()
    """One entry for each allocated device. Amounts are text, because nano-units overflow msgpack's integers."""
    copy: bytes = b""
    generated: bool = False
    told_name: str = ""


class StoredBinding(Struct, gc=False):
    claim: str
    volume: str = ""
    node: str = ""


class StoredVictim(Struct, gc=False):
    key: str
    uid: str
    claims: tuple[str, ...] = ()


class StoredHold(Struct, omit_defaults=True, gc=False):
    pod: Raw
    node: str
    reservation: str
    phase: int = 1
    claims: tuple[StoredClaim, ...] = ()
    volume_claims: tuple[bytes, ...] = ()
    bindings: tuple[StoredBinding, ...] = ()
    groups: str = ""
    by_claim: tuple[str, ...] = ()
    displaced: str = ""
    victims: tuple[StoredVictim, ...] = ()
    device_requests: tuple[tuple[str, int], ...] = ()
    extra_resources: bytes = b""
    placeholder: bool = False
    planned: bool = False
    replaces: tuple[str, str] | None = None


class StoredAnswer(Struct, array_like=True, gc=False):
    position: int
    key: str
    uid: str
    outcome: int
    node: str
    message: str


class StoredGang(Struct, gc=False):
    pod_group: str
    placed: bool
    needed: int
    fitted: int
    domain: str = ""
    topology_key: str = ""


class StoredGangDetails(Struct, omit_defaults=True, gc=False):
    name: str = ""
    message: str = ""
    domains_used: tuple[tuple[str, int], ...] = ()
    proven_best: bool = False
    closest: tuple[tuple[str, int, str], ...] = ()


class StoredReservation(Struct, omit_defaults=True, gc=False):
    id: str
    holds: tuple[str, ...]
    history: str
    deadline: int = 0
    revision: int = 0
    owner: str = ""
    request_id: str = ""
    digest: bytes = b""
    unheld: tuple[StoredAnswer, ...] = ()
    details: bytes = b""
    """A JSON list of `StoredDetails`."""
    gangs: tuple[StoredGang, ...] = ()
    judged_at: tuple[int, str] = (0, "")
    expired: bool = False
    given_up: str = ""
    ending: str = ""
    forget_at: int = 0
    gang_details: tuple[StoredGangDetails, ...] = ()
    """One for each of `gangs`, or none at all."""
    unheld_details: tuple[tuple[int, str, bool], ...] = ()
    """For the entries of `unheld` that have either: the position, reservation id and preemption_cannot_help."""


class StoredWaitingPod(Struct, omit_defaults=True, gc=False):
    key: str
    uid: str
    node: str = ""
    copy: bytes = b""


class StoredHeldRoom(Struct, omit_defaults=True, gc=False):
    name: str
    workload: str
    queue: str
    priority: int
    pods: tuple[StoredWaitingPod, ...]
    quota: tuple[tuple[str, str, str], ...] = ()
    """Amounts are text, because nano-units overflow msgpack's integers."""
    borrows: bool = False
    expected_start: int = 0
    searched_at: int = 0
    deadline: int = 0
    forget_at: int = 0
    turn: int = 0
    free_nodes: int = 0
    staying_pods: int = 0


class StoredTombstone(Struct, omit_defaults=True, gc=False):
    forget_at: int
    last_version: int = 0


class StoredVersion(Struct, omit_defaults=True, gc=False):
    resource_version: int


class StoredUnreadable(Struct, omit_defaults=True, gc=False):
    kind: str
    key: str
    uid: str
    problem: str
    node: str = ""
    pools: tuple[tuple[str, str], ...] = ()
    references: tuple[str, ...] = ()
    domains: tuple[tuple[str, str], ...] = ()


class StoredFeatures(Struct, frozen=True, gc=False):
    disabled: tuple[str, ...] = ()


class StoredSettings(Struct, omit_defaults=True, gc=False):
    features: StoredFeatures | None = None
    mirrored: bool = False
    mirrored_kinds: tuple[str, ...] = ()
    silence_limit: int = 0
    kubernetes_minor: int = 0
    mirror_enforces_queues: bool = False
    fair_sharing: tuple[str, ...] = ()


class StoredPreemptors(Struct, gc=False):
    chain_lengths: tuple[tuple[str, int], ...]


class StoredMirrorStatus(Struct, omit_defaults=True, gc=False):
    synced_kinds: tuple[str, ...] = ()
    heard_at: int = 0
    lag: int = 0


class StoredCause(Struct, gc=False):
    code: str
    subject: str
    phrase: str


class StoredRequestFunnel(Struct, gc=False):
    claim: str
    request: str
    wanted: int
    steps: tuple[tuple[str, int], ...]
    holders: tuple[str, ...] = ()


class StoredReason(Struct, gc=False):
    cause: StoredCause
    detail: str
    wanted: int | None = None
    available: int | None = None
    holders: tuple[str, ...] = ()
    funnels: tuple[StoredRequestFunnel, ...] = ()


class StoredNearMiss(Struct, gc=False):
    node: str
    reasons: tuple[StoredReason, ...]


class StoredStatistics(Struct, gc=False):
    steps: int = 0
    backtracks: int = 0
    pruned: int = 0


class StoredDetails(Struct, array_like=True, gc=False):
    """The typed reasons and search statistics of one decision, which a retry repeats."""

    position: int
    funnel: list[tuple[StoredCause, int]]
    near_misses: list[StoredNearMiss]
    search: StoredStatistics | None


class StoredMemberDetails(StoredDetails):
    """The details of a decision whose gang differs from that of the decision before it."""

    gang: str | None = None
    """It is also the gang of the decisions that follow. None when a plain `StoredDetails` is read as this."""
