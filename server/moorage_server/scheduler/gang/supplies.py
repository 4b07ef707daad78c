"""What members use up, as columns that can be counted: resources, matching devices and group resources."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moorage_server.model.claims import Alternative, ClaimSpec
from moorage_server.model.pods import Pod
from moorage_server.model.resources import PODS
from moorage_server.plugins import group_resources as groups
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.allocator.build_problem import DeviceRef, NodeDevices
from moorage_server.plugins.dra.allocator.demand import SubRequest
from moorage_server.plugins.dra.allocator.pools import Section
from moorage_server.plugins.dra.allocator.stock import needs_of
from moorage_server.plugins.dra.extended_resources import backing_classes
from moorage_server.plugins.dra.index.claims import EXTENDED_ENTRY
from moorage_server.plugins.dra.index.devices import DeviceIndex, Found
from moorage_server.plugins.group_resources.index import GroupIndex, GroupState
from moorage_server.plugins.group_resources.names import split
from moorage_server.plugins.group_resources.stock import Stock
from moorage_server.scheduler.gang.members import Shape, judging
from moorage_server.scheduler.gang.relations import Kind, Tie
from moorage_server.state.columns import Ids, Mask

Rows = NDArray[np.intp]
Amounts = NDArray[np.int64]
_Layout = tuple[Section | None, ...]
"""A node's sections, with None for each that is the node's own."""

LARGEST = 2**63 - 1
_ENDLESS = 1 << 20
_PARTS = 720_720
"""Devices are counted in parts, so that the users of a shared claim can each need a fraction of it."""


@dataclass(slots=True, eq=False)
class Supply:
    free: Amounts
    """On each row. A device that several nodes reach counts on each."""
    needs: list[int]
    """At least this much for each member, by shape."""
    sorts: frozenset[Hashable] = frozenset()
    """For devices: the sorts of request that they serve."""
    telling: bool = True
    """Whether it says how tightly a gang fits. Pod slots seldom do."""


class Supplies:
    """Use it only while no member's devices are charged."""

    def __init__(self, shapes: Sequence[Shape], users: Counter[str], context: Context) -> None:
        self._shapes, self._users, self._context, self._book = shapes, users, context, context.state.index(DeviceIndex)
        self.usable: Mask = np.logical_or.reduce([shape.allowed for shape in shapes])
        specs = dict.fromkeys(use.spec for shape in shapes for uses in shape.first.uses for use in uses)
        self._demand = self._book.demand(tuple(specs)) if specs else None
        self._wants: dict[Hashable, SubRequest] = {}
        self.kinds: Ids = np.zeros(len(self.usable), np.int32)
        """Equal for rows whose devices look the same to every member."""
        if self._demand is not None:
            self._book.prepare(self._demand, context.budget)
            self.kinds = self._book.kinds(self._demand).copy()
            self._wants = {
                _sort(want.alternative): want for want in self._demand.subrequests if not want.alternative.admin
            }
        self._pooled = self._demand is not None and bool(self._book.shared_pools())
        self._sections: dict[int, tuple[Section, ...]] = {}
        self.all = [*self._resources(), *self._devices(), *self._group_resources()]

    def in_all(self, supply: Supply, rows: Rows) -> int | None:
        """What these rows have between them, with each device counted once. None: their sum says the same."""
        if not supply.sorts or not self._pooled:
            return None
        own, shared = 0, {}
        for layout, alike in self._alike(rows):
            for (number, index), slots in self._slots_on(alike[0], supply.sorts).items():
                if section := layout[number]:
                    shared[section.label(index)] = slots
                else:
                    own += len(alike) * slots
        return (own + sum(shared.values())) * _PARTS

    def reaches(self, rows: Rows) -> Rows:
        """Equal for those of these rows that reach the very same shared devices."""
        numbers: dict[Hashable, int] = {}
        layouts = (self._layout(row) if self._pooled else () for row in rows.tolist())
        return np.array([numbers.setdefault(layout, len(numbers)) for layout in layouts], np.intp)

    def ties(self) -> Iterator[Tie]:
        """The users of a claim must share a node, unless a device that several nodes reach could serve it."""
        sharing: dict[str, list[Shape]] = {}
        specs: dict[str, ClaimSpec] = {}
        for shape in self._shapes:
            for use in shape.first.uses_everywhere:
                if self._users[use.key] > 1:
                    sharing.setdefault(use.key, []).append(shape)
                    specs[use.key] = use.spec
        local = {spec: self._is_local(spec) for spec in set(specs.values())}
        return (Tie(Kind.TOGETHER, shapes, "") for key, shapes in sharing.items() if local[specs[key]])

    def _is_local(self, spec: ClaimSpec) -> bool:
        if not self._pooled:
            return bool(spec.requests)
        demand = self._book.demand((spec,))
        pooled: set[int] = set()
        for layout, alike in self._alike(self.usable.nonzero()[0]):
            scene = self._book.node_devices(demand, alike[0])
            for number, ask in enumerate(demand.requests):
                if any(layout[section] for want in ask.subrequests for section, _ in scene.usable(want)):
                    pooled.add(number)
        return len(pooled) < len(demand.requests)

    def _resources(self) -> Iterator[Supply]:
        state = self._context.state
        yield Supply(state.resources.free(PODS).copy(), [1] * len(self._shapes), telling=False)
        requests = [dict(shape.pod.requests) for shape in self._shapes]
        backing: dict[str, str] = {}
        for shape in self._shapes:
            backing |= backing_classes(shape.pod, state) if shape.pod.extended else {}
        for resource in sorted({name for each in requests for name in each}):
            free = state.resources.free(resource).copy()
            if resource in backing and any(map(_has_extended_claim, self._shapes)):
                continue
            if resource in backing:
                sorts = frozenset({_sort(Alternative("", backing[resource]))})
                free = np.where(state.resources.offers(resource), free, self._matching(sorts))
            yield Supply(free, [min(each.get(resource, 0), LARGEST) for each in requests])

    def _group_resources(self) -> Iterator[Supply]:
        asked = [_group_needs(shape.pod) for shape in self._shapes]
        if not any(asked):
            return
        state, rows = self._context.state, self.usable.nonzero()[0]
        _, first, kind_of = np.unique(state.index(GroupIndex).kinds()[rows], return_index=True, return_inverse=True)
        offered = [_group_room(state.index(GroupIndex).on(state.nodes.at(row))) for row in rows[first].tolist()]
        for sort in sorted({sort for each in asked for sort in each}):
            free = np.zeros(len(self.usable), np.int64)
            free[rows] = np.array([min(each[sort], LARGEST) for each in offered], np.int64)[kind_of]
            # A mask is never used up, and no count can stand for that.
            if free.max(initial=0) < LARGEST:
                yield Supply(free, [min(each[sort], LARGEST) for each in asked])

    def _devices(self) -> Iterator[Supply]:
        """One supply for the devices of each request, and one for all that are asked for of each class."""
        asked = [list(self._asked(shape)) for shape in self._shapes]
        families = dict.fromkeys(sorts for each in asked for sorts, _ in each)
        by_class: dict[str, set[Hashable]] = {}
        for sort, want in self._wants.items():
            by_class.setdefault(want.alternative.device_class, set()).add(sort)
        families.update(dict.fromkeys(map(frozenset, by_class.values())))
        for family in families:
            needs = [sum(parts for sorts, parts in each if sorts <= family) for each in asked]
            if any(needs):
                yield Supply(self._matching(family) * _PARTS, needs, family)

    def _asked(self, shape: Shape) -> Iterator[tuple[frozenset[Hashable], int]]:
        for use in shape.first.uses_everywhere:
            for request in use.spec.requests:
                if not any(each.admin for each in request.alternatives):
                    least = min(each.count or 1 for each in request.alternatives)
                    yield frozenset(map(_sort, request.alternatives)), least * _PARTS // self._users[use.key]

    def _matching(self, sorts: frozenset[Hashable]) -> Amounts:
        rows = self.usable.nonzero()[0]
        _, first, kind_of = np.unique(self.kinds[rows], return_index=True, return_inverse=True)
        counts = [sum(self._slots_on(row, sorts).values()) for row in rows[first].tolist()]
        free = np.zeros(len(self.usable), np.int64)
        free[rows] = np.array(counts, np.int64)[kind_of]
        return free

    def _slots_on(self, row: int, sorts: frozenset[Hashable]) -> dict[DeviceRef, int]:
        """How many requests of these sorts each of a row's devices could serve."""
        self._context.budget.check()
        if self._demand is None:
            return {}
        return _slots(
            self._book.node_devices(self._demand, row), [self._wants[sort] for sort in sorts & self._wants.keys()]
        )

    def _alike(self, rows: Rows) -> list[tuple[_Layout, list[int]]]:
        """The rows on which some claim can be met, grouped by what they have."""
        alike: dict[tuple[int, _Layout], list[int]] = {}
        for row in rows.tolist():
            alike.setdefault((self.kinds.item(row), self._layout(row)), []).append(row)
        return [(layout, group) for (_, layout), group in alike.items() if layout]

    def _layout(self, row: int) -> _Layout:
        """Empty if none of the claims can be met."""
        if row not in self._sections:
            self._context.budget.check()
            self._sections[row] = next(self._found_sections(row), ())
        return tuple([section if section.pool.shared else None for section in self._sections[row]])

    def _found_sections(self, row: int) -> Iterator[tuple[Section, ...]]:
        context = self._context
        for shape in self._shapes:
            for use in shape.first.uses_on(row) if shape.allowed[row] else ():
                with judging(shape.first.pod):
                    found = self._book.search(self._book.demand((use.spec,)), row, context.policy, context.budget)
                if isinstance(found, Found):
                    yield found.sections


def _sort(alternative: Alternative) -> Hashable:
    """Equal for requests that the same devices can serve."""
    return alternative.device_class, alternative.selectors, alternative.capacity, alternative.tolerations


def _has_extended_claim(shape: Shape) -> bool:
    """Then that claim says what the pod takes, and it may have its devices already."""
    wanted = (claim for variant in shape.first.variants for claim in variant.wanted)
    return any(claim.entry == EXTENDED_ENTRY and claim.observed for claim in wanted)


def _group_sort(name: str) -> tuple[str, ...]:
    path, leaf = split(name)
    return (*(kind for kind, _ in path), leaf)


def _group_needs(pod: Pod) -> Counter[tuple[str, ...]]:
    needs: Counter[tuple[str, ...]] = Counter()
    wanted = groups.pod_groups(pod) if pod.meta.annotations else None
    for container in wanted.running if wanted else ():
        for request in container.requests if container.preset is None else ():
            needs[_group_sort(request.name)] += max(request.amount, 0)
    return +needs


def _group_room(found: GroupState | None) -> Counter[tuple[str, ...]]:
    room: Counter[tuple[str, ...]] = Counter()
    if found is not None:
        free = Stock(*found).free
        for resource in found[0].resources:
            room[_group_sort(resource.name)] += free.get(resource.name, LARGEST)
    return room


def _slots(scene: NodeDevices, wants: Sequence[SubRequest]) -> dict[DeviceRef, int]:
    takers: dict[DeviceRef, list[SubRequest]] = {}
    for want in wants:
        for spot in scene.usable(want):
            takers.setdefault(spot, []).append(want)
    slots = dict.fromkeys(takers, 1)
    for (section, index), sharers in takers.items():
        usage = scene.usages[section]
        if (form := usage.frame.forms[index]).shareable:
            needs = [needs_of(form, want.capacity) or () for want in sharers]
            least = zip(usage.rooms[index], map(min, zip(*needs, strict=True)), strict=True)
            slots[section, index] = min([_ENDLESS, *(room // need for room, need in least if need > 0)])
    return slots
