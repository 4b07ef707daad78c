"""The results of a search for remedies. remedies.proto says what each field means."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from moorage_server.model.pods import Pod
from moorage_server.model.verdict import Verdict
from moorage_server.scheduler.what_if.relaxation import Relaxation

Steps = Mapping[Relaxation, int]
"""Changes, as how far each relaxation goes, in the order in which they are made."""


class RemedyKind(Enum):
    """Each member has the same name in the API's RemedyKind."""

    QUOTA = auto()
    REQUEST = auto()
    MOVES = auto()
    VICTIMS = auto()
    NODES = auto()


@dataclass(slots=True)
class Remedy:
    kind: RemedyKind
    steps: Steps = field(default_factory=dict)
    proven_least: bool = False
    plan: str = ""
    """For moves, victims or nodes, what to do, as a clause that starts with a verb."""
    pods: Sequence[Pod] = ()
    gpus: float = 0.0
    copies: Mapping[str, int] = field(default_factory=dict)

    @property
    def message(self) -> str:
        clauses = [each.describe(each.value(step)) for each, step in self.steps.items()]
        text = ", and ".join(filter(None, (*clauses, self.plan)))
        return text[0].upper() + text[1:]


@dataclass(slots=True)
class Search:
    """Why there is no remedy of one kind, or may be more."""

    kind: RemedyKind
    verdict: Verdict
    message: str
    tried: bool = True
    copied_nodes: Sequence[str] = ()
    steps: Steps = field(default_factory=dict)


@dataclass(slots=True)
class Remedies:
    verdict: Verdict
    has_queue: bool = False
    lacks_quota: bool = False
    lacks_room: bool = False
    remedies: list[Remedy] = field(default_factory=list)
    searches: list[Search] = field(default_factory=list)
