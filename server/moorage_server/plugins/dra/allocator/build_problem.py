"""Turns a demand and one node's devices into an abstract search."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from moorage_server.plugins.dra.allocator.demand import DeviceDemand, SubRequest
from moorage_server.plugins.dra.allocator.projection import DeviceFilter, Inventory, Sifted
from moorage_server.plugins.dra.allocator.stock import Usage, bits, needs_of
from moorage_server.plugins.dra.search import Constraint, Option, Problem, Request, Unit

DeviceRef = tuple[int, int]
"""A device on a node: which of the node's sections, and which of that section's devices."""


@dataclass(slots=True, eq=False)
class NodeDevices:
    """A demand on one node, without the devices' names. The sections are in Kubernetes' order."""

    demand: DeviceDemand
    sieves: tuple[DeviceFilter, ...]
    """For each want."""
    inventories: tuple[Inventory, ...]
    usages: tuple[Usage, ...]

    def sifted(self, want: SubRequest) -> Iterator[tuple[int, Sifted, Usage]]:
        sieve = self.sieves[want.index]
        for section, inventory in enumerate(self.inventories):
            yield section, sieve[inventory], self.usages[section]

    def usable(self, want: SubRequest) -> list[DeviceRef]:
        """The devices that the want could take, each on its own."""
        spots = []
        for section, sifted, usage in self.sifted(want):
            if mask := sifted.tolerated & (usage.affordable if want.alternative.admin else usage.open):
                spots += [(section, index) for index in bits(usage.with_room(mask, want.capacity))]
        return spots

    def members(self, want: SubRequest) -> list[DeviceRef]:
        """What allocation mode All means here. As in Kubernetes 1.36, devices without the capacity do not count."""
        return [
            (section, index)
            for section, sifted, usage in self.sifted(want)
            for index in bits(usage.with_room(sifted.selected, want.capacity))
        ]

    def candidates(self, want: SubRequest) -> list[DeviceRef]:
        usable = self.usable(want)
        return usable if want.alternative.count is not None or usable == self.members(want) else []

    def traps(self, want: SubRequest) -> list[DeviceRef]:
        """The devices that end a search with an error if it gets as far as looking at them."""
        looks_at_held = want.alternative.admin or want.alternative.count is None
        return [
            (section, index)
            for section, sifted, usage in self.sifted(want)
            for index in bits(sifted.failed if looks_at_held else sifted.failed & usage.free)
        ]

    def values(self, constraint: int, spot: DeviceRef) -> frozenset[int]:
        return self.inventories[spot[0]].values[self.demand.constraints[constraint][0]][spot[1]]

    def first_breach(self, constraint: int, spots: Sequence[DeviceRef]) -> DeviceRef | None:
        """The first of these devices that the constraint keeps from joining those before it."""
        distinct = self.demand.constraints[constraint][1]
        seen: frozenset[int] | None = None
        for spot in spots:
            values = self.values(constraint, spot)
            if not values or (seen is not None and seen.isdisjoint(values) != distinct):
                return spot
            seen = values if seen is None else seen | values if distinct else seen & values
        return None


def build_problem(scene: NodeDevices, candidates: Sequence[Sequence[DeviceRef]], spots: list[DeviceRef]) -> Problem:
    """The problem in which each want has these candidates. Its units are `spots`, which must include them all."""
    demand = scene.demand
    numbers = {spot: number for number, spot in enumerate(spots)}
    counters: list[int] = []
    offsets: dict[int, int] = {}
    units = []
    for section, index in spots:
        usage = scene.usages[section]
        form = usage.frame.forms[index]
        draws = () if usage.paid >> index & 1 else form.draws
        if draws:
            if section not in offsets:
                offsets[section] = len(counters)
                counters += [max(left, 0) for left in usage.left]
            draws = tuple([(counter + offsets[section], amount) for counter, amount in draws])
        units.append(Unit(form.shareable, usage.rooms[index] if form.shareable else (), draws))
    requests = [
        Request(ask.claim, tuple([_option(scene, want, candidates[want.index], numbers) for want in ask.subrequests]))
        for ask in demand.requests
    ]
    constraints = [
        Constraint(distinct, tuple([scene.inventories[section].values[attribute][index] for section, index in spots]))
        for attribute, distinct in demand.constraints
    ]
    return Problem(tuple(units), tuple(requests), tuple(counters), tuple(constraints))


def spots_in(*groups: Sequence[DeviceRef]) -> list[DeviceRef]:
    return sorted({spot for group in groups for spot in group})


def _option(
    scene: NodeDevices, want: SubRequest, candidates: Sequence[DeviceRef], numbers: dict[DeviceRef, int]
) -> Option:
    forms = [scene.usages[section].frame.forms[index] for section, index in candidates]
    needs: tuple[tuple[int, ...], ...] = ()
    if any(form.shareable for form in forms):
        needs = tuple([(needs_of(form, want.capacity) or ()) if form.shareable else () for form in forms])
    count = len(candidates) if want.alternative.count is None else want.alternative.count
    return Option(count, tuple([numbers[spot] for spot in candidates]), needs, want.constraints, want.alternative.admin)
