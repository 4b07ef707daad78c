"""Chooses the devices for a demand on one node. Outcomes hold no names, so nodes in the same state share them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum, auto
from itertools import accumulate
from typing import Any

from moorage_server.model.base import Value
from moorage_server.model.budget import Budget
from moorage_server.model.statistics import Statistics
from moorage_server.plugins.dra.allocator.build_problem import DeviceRef, NodeDevices, build_problem, spots_in
from moorage_server.plugins.dra.allocator.demand import DeviceDemand, too_many
from moorage_server.plugins.dra.allocator.pools import Section
from moorage_server.plugins.dra.allocator.projection import why_failed
from moorage_server.plugins.dra.allocator.selector_errors import first_trap
from moorage_server.plugins.dra.allocator.stock import Health, bits
from moorage_server.plugins.dra.search import MAX_DEVICES_PER_CLAIM, solve

Order = Callable[[DeviceRef], Any]
"""A sort key for candidates. Ties keep Kubernetes' order."""


class Chosen(Value, frozen=True):
    ranks: tuple[int, ...]
    """For each request, the index of its alternative."""
    spots: tuple[tuple[DeviceRef, ...], ...]
    statistics: Statistics


class Refused(Value, frozen=True):
    statistics: Statistics


class FaultKind(Enum):
    DEVICE = auto()
    POOL = auto()
    TOO_MANY = auto()
    CONSTRAINT = auto()


class Fault(Value, frozen=True):
    """What Kubernetes reports as an error, not as a lack of room."""

    kind: FaultKind
    want: int
    spot: DeviceRef = (0, 0)
    number: int = 0
    """The count of devices, or the constraint."""

    def describe(self, demand: DeviceDemand, sections: Sequence[Section]) -> str:
        want = demand.subrequests[self.want]
        asks_for_all = f"request {want.alternative.name} asks for all devices"
        match self.kind:
            case FaultKind.DEVICE:
                return why_failed(want, sections[self.spot[0]], self.spot[1])
            case FaultKind.POOL:
                return f"{asks_for_all}, but {sections[self.spot[0]].problem}"
            case FaultKind.TOO_MANY:
                return f"{asks_for_all}, so its claim {too_many(self.number)}"
            case FaultKind.CONSTRAINT:
                device = sections[self.spot[0]].label(self.spot[1])
                return f"{asks_for_all}, but device {device} breaks {constraint_name(demand, self.number)}"


Outcome = Chosen | Refused | Fault


def constraint_name(demand: DeviceDemand, number: int) -> str:
    attribute, distinct = demand.constraints[number]
    return f"{'distinctAttribute' if distinct else 'matchAttribute'} {demand.focus[1][attribute]}"


def packing_order(scene: NodeDevices) -> Order:
    return lambda spot: scene.usages[spot[0]].packing_key(spot[1])


def preferred_order(scene: NodeDevices, prefer: Sequence[int]) -> Order:
    """First the devices at these positions, counting through the node's sections, and then the rest."""
    starts = [0, *accumulate(len(usage.frame.forms) for usage in scene.usages)]
    ranks = {position: rank for rank, position in enumerate(prefer)}
    return lambda spot: ranks.get(starts[spot[0]] + spot[1], len(prefer))


def choose(scene: NodeDevices, order: Order | None, budget: Budget) -> Outcome:
    """The first solution, in Kubernetes' order unless another is given. Faults do not depend on that order."""
    demand = scene.demand
    if len(demand.subrequests) == 1 and (outcome := _choose_without_search(scene, order)) is not None:
        return outcome
    if (fault := fault_of_mode_all(scene)) is not None:
        return fault
    candidates = [scene.candidates(want) for want in demand.subrequests]
    if any(sieve.can_fail for sieve in scene.sieves) and (fault := _fault_on_the_way(scene, candidates, budget)):
        return fault
    spots = spots_in(*candidates)
    ordered = candidates if order is None else [sorted(group, key=order) for group in candidates]
    result = solve(build_problem(scene, ordered, spots), budget)
    if result.choices is None:
        return _broken_by_mode_all(scene, candidates) or Refused(result.statistics)
    ranks = tuple([choice.option for choice in result.choices])
    picks = tuple([tuple([spots[unit] for unit in choice.units]) for choice in result.choices])
    return Chosen(ranks, picks, result.statistics)


def fault_of_mode_all(scene: NodeDevices) -> Fault | None:
    """Kubernetes works out what All means before it searches, so these faults come whatever else would fit."""
    sizes: Counter[int] = Counter()
    culprits: dict[int, int] = {}
    for ask in scene.demand.requests:
        counts = []
        for want in ask.subrequests:
            if want.alternative.count is not None:
                counts.append(want.alternative.count)
                continue
            for section, sifted, usage in scene.sifted(want):
                if usage.frame.health is not Health.USABLE:
                    return Fault(FaultKind.POOL, want.index, (section, 0))
                if sifted.failed:
                    return Fault(FaultKind.DEVICE, want.index, (section, next(bits(sifted.failed))))
            counts.append(len(scene.members(want)))
            culprits[ask.claim] = want.index
        sizes[ask.claim] += min(counts, default=0)
    for claim, culprit in culprits.items():
        if sizes[claim] > MAX_DEVICES_PER_CLAIM:
            return Fault(FaultKind.TOO_MANY, culprit, number=sizes[claim])
    return None


def _choose_without_search(scene: NodeDevices, order: Order | None) -> Outcome | None:
    """A lone request whose devices cannot get in each other's way takes the first ones. None: it is not so simple."""
    want, sieve = scene.demand.subrequests[0], scene.sieves[0]
    count = want.alternative.count
    if not count or want.constraints or want.alternative.admin:
        return None
    spots: list[DeviceRef] = []
    for section, usage in enumerate(scene.usages):
        sifted = sieve[scene.inventories[section]]
        mask = sifted.tolerated & usage.open
        if sifted.failed or (count > 1 and mask & usage.frame.drawing):
            return None
        if order is not None:
            spots += [(section, index) for index in bits(usage.with_room(mask, want.capacity))]
            continue
        for index in bits(mask):
            if usage.with_room(1 << index, want.capacity):
                spots.append((section, index))
                if len(spots) == count:
                    return Chosen((0,), (tuple(spots),), Statistics(count))
    if order is None or len(spots) < count:
        return Refused(Statistics(pruned=1))
    return Chosen((0,), (tuple(sorted(spots, key=order)[:count]),), Statistics(count))


def _fault_on_the_way(scene: NodeDevices, candidates: list[list[DeviceRef]], budget: Budget) -> Fault | None:
    asks = scene.demand.requests
    traps = [scene.traps(want) for want in scene.demand.subrequests]
    if not any(traps):
        return None
    spots = spots_in(*candidates, *traps)
    numbers = {spot: number for number, spot in enumerate(spots)}
    units = [[[numbers[spot] for spot in traps[want.index]] for want in ask.subrequests] for ask in asks]
    trap = first_trap(build_problem(scene, candidates, spots), units, budget)
    if trap is None:
        return None
    return Fault(FaultKind.DEVICE, asks[trap.request].subrequests[trap.option].index, spots[trap.unit])


def _broken_by_mode_all(scene: NodeDevices, candidates: list[list[DeviceRef]]) -> Fault | None:
    for want in scene.demand.subrequests:
        for number in want.constraints if want.alternative.count is None else ():
            if (spot := scene.first_breach(number, candidates[want.index])) is not None:
                return Fault(FaultKind.CONSTRAINT, want.index, spot, number)
    return None
