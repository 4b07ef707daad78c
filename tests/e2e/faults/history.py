"""What a fault run records: every call, every commit that a Redis primary made, and every fault."""

import msgspec

UNKNOWN = frozenset({"UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED"})
"""A call that ends so may or may not have happened."""


class Value(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    pass


class Node(Value, frozen=True, tag=True):
    cordoned: bool = False


class Bound(Value, frozen=True, tag=True):
    """A pod that was observed on a node."""

    node: str


class Hold(Value, frozen=True, tag=True):
    node: str
    reservation: str
    device: str = ""
    phase: str = "LEASED"
    displaced: bool = False


class Lease(Value, frozen=True, tag=True):
    """A reservation that has not ended. Times are microseconds since the epoch."""

    owner: str
    pods: tuple[str, ...]
    deadline: int
    expired: bool = False
    given_up: bool = False


Fact = Node | Bound | Hold | Lease
"""A state maps (type, name) to facts. In a change, None deletes."""


class Position(Value, frozen=True):
    revision: int
    history: str


class Decision(Value, frozen=True):
    pod: str
    outcome: str
    node: str
    device: str


class Call(msgspec.Struct, omit_defaults=True, gc=False, eq=False):
    kind: str
    subject: str = ""
    """A reservation, a node or a pod. For Reserve, the owner, which only the copies of one request share."""
    pods: tuple[str, ...] = ()
    node: str = ""
    cordoned: bool = False
    gang: bool = False
    ttl: int = 0
    repeatable: bool = False
    """It has a request id."""

    short_deadline: bool = False
    """Its deadline is so near that a search may be cut short."""
    invoked: int = 0
    returned: int = 0
    status: str = ""
    details: str = ""
    position: Position | None = None
    judged_at: Position | None = None
    reservation: str = ""
    decisions: tuple[Decision, ...] = ()
    count: int = 0
    """Of the objects written or deleted, or Renew's new deadline."""
    facts: tuple[tuple[str, Fact], ...] = ()
    requested: dict[str, int] = {}


class Commit(Value, frozen=True):
    revision: int
    mark: str
    previous: str
    writes: tuple[tuple[str, str, Fact | None], ...]
    owners: dict[str, str] = {}
    """Of each reservation that it writes, ended ones too."""


class PrimaryTerm(Value, frozen=True):
    """The period during which one Redis server is the primary. Only a failover ends it."""

    ended: int
    commits: list[Commit]


class History(Value, frozen=True):
    seed: int
    calls: list[Call]
    terms: list[PrimaryTerm]
    faults: list[tuple[int, str]]
    audited: list[str]
    """The faults that audits of the store found on the way."""

    def save(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(self))
        return path

    @staticmethod
    def load(path):
        return msgspec.json.decode(path.read_bytes(), type=History)
