"""Divides the decisions of a reservation into units: single pods and gangs, each of which is bound on its own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from moorage.v1.common_pb2 import ObjectRef
from moorage.v1.decision_pb2 import OUTCOME_ALREADY_PLACED, OUTCOME_PLACED, Decision
from moorage_kube.api.client import Json


@dataclass(eq=False)
class Unit:
    """Pods of which none is bound until all are ready."""

    gang: str
    """The gang's name, or empty for a single pod."""
    pods: list[tuple[Json, Decision]] = field(default_factory=list)
    placeholders: list[ObjectRef] = field(default_factory=list)
    """Members that do not exist yet. Their room stays reserved after the others are bound."""
    awaited: list[Decision] = field(default_factory=list)
    """Members that other reservations hold. Those may still be released, so these must be bound first."""
    missing: list[ObjectRef] = field(default_factory=list)
    """Members that were placed, but that this scheduler may not bind."""
    victims: Sequence[ObjectRef] = ()
    """The pods that must be gone before anything is written for these."""
    unsettled_until: float = 0.0
    """For a reservation that was taken over: until when its first owner may still write, on the monotonic clock."""

    @property
    def held(self) -> list[ObjectRef]:
        return [*(decision.pod for _, decision in self.pods), *self.placeholders, *self.missing]


def units_of(decisions: Iterable[Decision], pods: Mapping[str, Json]) -> list[Unit]:
    """The units that have a new hold. `pods` has the pending pods by UID."""
    units: dict[tuple[str, str], Unit] = {}
    for decision in decisions:
        if decision.outcome not in (OUTCOME_PLACED, OUTCOME_ALREADY_PLACED):
            continue
        unit = units.setdefault((decision.gang, "" if decision.gang else decision.pod.uid), Unit(decision.gang))
        if decision.outcome == OUTCOME_ALREADY_PLACED:
            if decision.reservation_id and not decision.placeholder:
                unit.awaited.append(decision)
        elif decision.placeholder:
            unit.placeholders.append(decision.pod)
        elif pod := pods.get(decision.pod.uid):
            unit.pods.append((pod, decision))
        else:
            unit.missing.append(decision.pod)
    return [unit for unit in units.values() if unit.held]
