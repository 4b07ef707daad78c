"""What the integer program proposes, and what it is told when the real scheduler cannot follow a proposal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from moorage_server.planning.make_room.kinds import Kind
from moorage_server.planning.make_room.movers import Mover
from moorage_server.state.columns import Mask


@dataclass(slots=True)
class Proposal:
    moves: dict[Mover, int | None]
    """The row that each pod goes to, in order of rounds. None leaves it to the scheduler."""
    members: Counter[tuple[Kind, int]]
    """By kind and row."""


@dataclass(slots=True)
class Conflict:
    """These pods cannot all arrive on a node while those stay there."""

    row: int
    arriving: Counter[Kind]
    staying: Sequence[Mover]
    proven: bool
    """False for a guess, which helps to find a plan but must not count towards a bound."""


@dataclass(slots=True)
class Restrictions:
    """What the trials of earlier proposals have ruled out."""

    conflicts: list[Conflict] = field(default_factory=list)
    nodes: dict[Kind, Mask] = field(default_factory=dict)
    """The nodes that a kind is kept to. This is a guess, since they depend on where other pods go."""
    count: int = 0
    """How often something has been ruled out."""

    def add_conflicts(self, conflicts: Sequence[Conflict]) -> None:
        self.conflicts += conflicts
        self.count += len(conflicts)

    def keep_to(self, kind: Kind, nodes: Mask) -> None:
        self.nodes[kind] = nodes
        self.count += 1

    @property
    def proven(self) -> bool:
        return not self.nodes and all(conflict.proven for conflict in self.conflicts)
