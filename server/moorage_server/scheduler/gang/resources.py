"""The countable things that a gang's members use up: node resources, DRA devices, volumes and group resources.

Each becomes an array of what every node has free, and a need for each shape (a set of interchangeable members).
`bounds.py` divides one by the other. What is free may be overstated and needs may be understated, never the reverse, so
that the bound is never too low. A row is a node's index in these arrays.

A gang is a set of pods, its members, that must be placed together. Group resources are a node's resources arranged in
nested groups, which a pod requests in an annotation. A shared pool is a pool of DRA devices that several nodes reach,
and a section is the devices of one pool that a given node reaches.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moorage_server.model.claims import Alternative, ClaimSpec
from moorage_server.model.pods import Pod
from moorage_server.model.resources import PODS
from moorage_server.plugins import group_resources
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.allocator.build_problem import DeviceRef, NodeDevices
from moorage_server.plugins.dra.allocator.demand import SubRequest
from moorage_server.plugins.dra.allocator.pools import PoolSection
from moorage_server.plugins.dra.allocator.usage import capacity_consumed
from moorage_server.plugins.dra.extended_resources import backing_classes
from moorage_server.plugins.dra.index.claims import EXTENDED_ENTRY
from moorage_server.plugins.dra.index.devices import DeviceIndex, DevicesFound
from moorage_server.plugins.group_resources.availability import GroupAvailability
from moorage_server.plugins.group_resources.index import GroupIndex, GroupState
from moorage_server.plugins.group_resources.names import split_resource_name
from moorage_server.plugins.volumes.index import VolumeIndex
from moorage_server.plugins.volumes.plugin import Volumes
from moorage_server.scheduler.gang.members import MemberShape, PreparedMember, errors_attributed_to
from moorage_server.scheduler.gang.relations import Relation, RelationKind
from moorage_server.state.columns import Ids, Mask

Rows = NDArray[np.intp]
Amounts = NDArray[np.int64]
_Layout = tuple[PoolSection | None, ...]
"""The sections of device pools that a node reaches, with None in place of each that is local to the node."""

MAX_AMOUNT = 2**63 - 1
_UNLIMITED = 1 << 20
_PARTS_PER_DEVICE = 720_720
"""Devices are counted in parts, so that each user of a shared claim can need a fraction. 1 to 16 all divide this."""


@dataclass(slots=True, eq=False)
class CountedResource:
    free: Amounts
    """What each node has free. A device that several nodes reach counts on each of them."""
    needs: list[int]
    """The least that one member needs, by shape index."""
    request_types: frozenset[Hashable] = frozenset()
    """For devices, the types of request that they can serve. See `_request_type`."""
    shows_tightness: bool = True
    """Whether it is used to measure how tightly a gang fits. The pod count is not, since it seldom runs out."""


class CountedResources:
    """Builds the counted resources of one gang. Use it only while no member's devices are in the cluster state."""

    def __init__(self, shapes: Sequence[MemberShape], users: Counter[str], context: Context) -> None:
        self._shapes = shapes
        self._users = users
        self._context = context
        self._device_index = context.state.index(DeviceIndex)
        self.usable: Mask = np.logical_or.reduce([shape.allowed for shape in shapes])
        """The nodes that at least one member could go to."""
        specs = dict.fromkeys(use.spec for shape in shapes for uses in shape.first.uses for use in uses)
        self._demand = self._device_index.demand(tuple(specs)) if specs else None
        self._subrequests: dict[Hashable, SubRequest] = {}
        self.device_equivalence: Ids = np.zeros(len(self.usable), np.int32)
        """Equal for rows whose devices look the same to every member."""
        if self._demand is not None:
            self._device_index.evaluate_selectors(self._demand, context.budget)
            self.device_equivalence = self._device_index.equivalence_classes(self._demand).copy()
            self._subrequests = {
                _request_type(subrequest.alternative): subrequest
                for subrequest in self._demand.subrequests
                if not subrequest.alternative.admin
            }
        self._has_shared_pools = self._demand is not None and bool(self._device_index.shared_pools())
        self._sections: dict[int, tuple[PoolSection, ...]] = {}
        self.all = [*self._node_resources(), *self._devices(), *self._volumes(), *self._group_resources()]

    def total_on(self, resource: CountedResource, rows: Rows) -> int | None:
        """What these nodes have in total, counting each shared device once. None if that is simply their sum."""
        if not resource.request_types or not self._has_shared_pools:
            return None
        own, shared = 0, {}
        for layout, alike in self._group_by_devices(rows):
            for (number, index), slots in self._slots_on(alike[0], resource.request_types).items():
                if section := layout[number]:
                    shared[section.label(index)] = slots
                else:
                    own += len(alike) * slots
        return (own + sum(shared.values())) * _PARTS_PER_DEVICE

    def shared_pool_classes(self, rows: Rows) -> Rows:
        """A number for each of these rows, equal for nodes that reach the very same shared devices."""
        numbers: dict[Hashable, int] = {}
        layouts = (self._layout(row) if self._has_shared_pools else () for row in rows.tolist())
        return np.array([numbers.setdefault(layout, len(numbers)) for layout in layouts], np.intp)

    def relations(self) -> Iterator[Relation]:
        """The users of a claim must share a node, or a domain such as an NVLink domain whose devices serve it."""
        sharing: dict[str, list[MemberShape]] = {}
        specs: dict[str, ClaimSpec] = {}
        for shape in self._shapes:
            for use in shape.first.uses_on_every_node:
                if self._users[use.key] > 1:
                    sharing.setdefault(use.key, []).append(shape)
                    specs[use.key] = use.spec
        reach = {spec: self._reach(spec) for spec in dict.fromkeys(specs.values())}
        return (Relation(RelationKind.TOGETHER, shapes, reach[specs[key]]) for key, shapes in sharing.items())

    def _reach(self, spec: ClaimSpec) -> Ids | None:
        """A number for each row, which differs between nodes that cannot share the claim. None if no two can."""
        if not spec.requests:
            return np.ones(len(self.usable), np.int32)
        if not self._has_shared_pools:
            return None
        demand = self._device_index.demand((spec,))
        # Each node starts alone, and is merged with those that reach a shared device that could serve the claim.
        numbers = np.arange(1, len(self.usable) + 1, dtype=np.int32)
        first_rows: dict[Hashable, int] = {}
        for layout, alike in self._group_by_devices(self.usable.nonzero()[0]):
            node_devices = self._device_index.node_devices(demand, alike[0])
            shared = [
                {
                    section.label(index)
                    for subrequest in request.subrequests
                    for number, index in node_devices.usable(subrequest)
                    if (section := layout[number])
                }
                for request in demand.requests
            ]
            if all(shared):
                others = [first_rows.setdefault(device, alike[0]) for device in shared[0]]
                numbers[np.isin(numbers, numbers[alike + others])] = numbers[alike[0]]
        return numbers

    def _node_resources(self) -> Iterator[CountedResource]:
        state = self._context.state
        yield CountedResource(self._free(PODS), [1] * len(self._shapes), shows_tightness=False)
        requests = [dict(shape.pod.requests) for shape in self._shapes]
        backing: dict[str, str] = {}
        for shape in self._shapes:
            backing |= backing_classes(shape.pod, state) if shape.pod.extended else {}
        for resource in sorted({name for each in requests for name in each}):
            free = self._free(resource)
            if resource in backing and any(map(_has_extended_claim, self._shapes)):
                continue
            if resource in backing:
                request_types = frozenset({_request_type(Alternative("", backing[resource]))})
                free = np.where(state.resources.offers(resource), free, self._matching_devices(request_types))
            yield CountedResource(free, [min(each.get(resource, 0), MAX_AMOUNT) for each in requests])

    def _free(self, resource: str) -> Amounts:
        """What each node has free, less what nominated pods keep from every member."""
        nominated = max(self._shapes, key=lambda shape: shape.pod.priority or 0).first.nominated
        return self._context.state.resources.free(resource).copy() if nominated is None else nominated.free(resource)

    def _volumes(self) -> Iterator[CountedResource]:
        """The available volumes of each StorageClass that provisions none. A claim that members share is left out."""
        claims = {member: _volume_claims(member) for shape in self._shapes for member in shape.members}
        users = Counter(key for each in claims.values() for key in each)
        own = {member: [name for key, name in each.items() if users[key] == 1] for member, each in claims.items()}
        for name in sorted({name for names in own.values() for name in names}):
            free = self._context.state.index(VolumeIndex).supply.volume_counts(name).copy()
            needs = [min(own[member].count(name) for member in shape.members) for shape in self._shapes]
            if any(needs):
                yield CountedResource(free, needs, shows_tightness=False)

    def _group_resources(self) -> Iterator[CountedResource]:
        needs_by_shape = [_group_needs(shape.pod) for shape in self._shapes]
        if not any(needs_by_shape):
            return
        state, rows = self._context.state, self.usable.nonzero()[0]
        _, first, class_of_row = np.unique(
            state.index(GroupIndex).equivalence_classes()[rows], return_index=True, return_inverse=True
        )
        offered = [
            _free_group_resources(state.index(GroupIndex).group_state(state.nodes.at(row)))
            for row in rows[first].tolist()
        ]
        for request_type in sorted({request_type for each in needs_by_shape for request_type in each}):
            free = np.zeros(len(self.usable), np.int64)
            free[rows] = np.array([min(each[request_type], MAX_AMOUNT) for each in offered], np.int64)[class_of_row]
            # A bitmask resource is never used up, so it cannot be counted.
            if free.max(initial=0) < MAX_AMOUNT:
                yield CountedResource(free, [min(each[request_type], MAX_AMOUNT) for each in needs_by_shape])

    def _devices(self) -> Iterator[CountedResource]:
        """A resource for the devices of each request, and one for all the requested devices of each DeviceClass."""
        needs_by_shape = [list(self._device_needs(shape)) for shape in self._shapes]
        families = dict.fromkeys(request_types for each in needs_by_shape for request_types, _ in each)
        by_class: dict[str, set[Hashable]] = {}
        for request_type, subrequest in self._subrequests.items():
            by_class.setdefault(subrequest.alternative.device_class, set()).add(request_type)
        families.update(dict.fromkeys(map(frozenset, by_class.values())))
        for family in families:
            needs = [sum(parts for request_types, parts in each if request_types <= family) for each in needs_by_shape]
            if any(needs):
                yield CountedResource(self._matching_devices(family) * _PARTS_PER_DEVICE, needs, family)

    def _device_needs(self, shape: MemberShape) -> Iterator[tuple[frozenset[Hashable], int]]:
        """For each device request of a member, the types of its alternatives and the fewest parts that it takes."""
        for use in shape.first.uses_on_every_node:
            for request in use.spec.requests:
                if not any(each.admin for each in request.alternatives):
                    least = min(each.count or 1 for each in request.alternatives)
                    yield (
                        frozenset(map(_request_type, request.alternatives)),
                        least * _PARTS_PER_DEVICE // self._users[use.key],
                    )

    def _matching_devices(self, request_types: frozenset[Hashable]) -> Amounts:
        """How many requests of these types each node's devices could serve."""
        rows = self.usable.nonzero()[0]
        _, first, class_of_row = np.unique(self.device_equivalence[rows], return_index=True, return_inverse=True)
        counts = [sum(self._slots_on(row, request_types).values()) for row in rows[first].tolist()]
        free = np.zeros(len(self.usable), np.int64)
        free[rows] = np.array(counts, np.int64)[class_of_row]
        return free

    def _slots_on(self, row: int, request_types: frozenset[Hashable]) -> dict[DeviceRef, int]:
        """How many requests of these types each of a node's devices could serve."""
        self._context.budget.check()
        if self._demand is None:
            return {}
        return _slots(
            self._device_index.node_devices(self._demand, row),
            [self._subrequests[request_type] for request_type in request_types & self._subrequests.keys()],
        )

    def _group_by_devices(self, rows: Rows) -> list[tuple[_Layout, list[int]]]:
        """The rows on which some claim can be allocated, grouped by the devices that they have."""
        alike: dict[tuple[int, _Layout], list[int]] = {}
        for row in rows.tolist():
            alike.setdefault((self.device_equivalence.item(row), self._layout(row)), []).append(row)
        return [(layout, group) for (_, layout), group in alike.items() if layout]

    def _layout(self, row: int) -> _Layout:
        """Empty if none of the claims can be allocated on the node."""
        if row not in self._sections:
            self._context.budget.check()
            self._sections[row] = next(self._found_sections(row), ())
        return tuple([section if section.pool.shared else None for section in self._sections[row]])

    def _found_sections(self, row: int) -> Iterator[tuple[PoolSection, ...]]:
        context = self._context
        for shape in self._shapes:
            if not shape.allowed[row]:
                continue
            for use in shape.first.uses_on(row):
                with errors_attributed_to(shape.first.pod):
                    found = self._device_index.search(
                        self._device_index.demand((use.spec,)), row, context.policy, context.budget
                    )
                if isinstance(found, DevicesFound):
                    yield found.sections


def _request_type(alternative: Alternative) -> Hashable:
    """A key that is equal for requests that the same devices can serve."""
    return alternative.device_class, alternative.selectors, alternative.capacity, alternative.tolerations


def _volume_claims(member: PreparedMember) -> dict[str, str]:
    plugins = (each for each in member.cycle.searching if isinstance(each, Volumes))
    return next((each.claims_for_available_volumes() for each in plugins), {})


def _has_extended_claim(shape: MemberShape) -> bool:
    """Whether a ResourceClaim exists for the pod's extended resources.

    If so, the claim says what the pod takes and may be allocated already, so the resource cannot be counted.
    """
    wanted = (claim for variant in shape.first.variants for claim in variant.claims)
    return any(claim.entry == EXTENDED_ENTRY and claim.observed for claim in wanted)


def _group_resource_type(name: str) -> tuple[str, ...]:
    """A group resource's name without the names of its groups, since a request may be mapped to any of them."""
    path, leaf = split_resource_name(name)
    return (*(kind for kind, _ in path), leaf)


def _group_needs(pod: Pod) -> Counter[tuple[str, ...]]:
    needs: Counter[tuple[str, ...]] = Counter()
    wanted = group_resources.pod_groups(pod) if pod.meta.annotations else None
    if not wanted:
        return needs
    for container in wanted.running:
        if container.allocate_from is None:
            for request in container.requests:
                needs[_group_resource_type(request.name)] += max(request.amount, 0)
    # Unary plus drops the amounts that are zero.
    return +needs


def _free_group_resources(found: GroupState | None) -> Counter[tuple[str, ...]]:
    room: Counter[tuple[str, ...]] = Counter()
    if found is not None:
        inventory, _ = found
        free = GroupAvailability(*found).free
        for resource in inventory.resources:
            room[_group_resource_type(resource.name)] += free.get(resource.name, MAX_AMOUNT)
    return room


def _slots(node_devices: NodeDevices, subrequests: Sequence[SubRequest]) -> dict[DeviceRef, int]:
    """How many of these subrequests each device could serve: one, or more if it allows multiple allocations."""
    requesting: dict[DeviceRef, list[SubRequest]] = {}
    for subrequest in subrequests:
        for device_ref in node_devices.usable(subrequest):
            requesting.setdefault(device_ref, []).append(subrequest)
    slots = dict.fromkeys(requesting, 1)
    for (section, index), sharers in requesting.items():
        usage = node_devices.usages[section]
        if (form := usage.layout.limits[index]).shareable:
            needs = [capacity_consumed(form, subrequest.capacity) or () for subrequest in sharers]
            # For each of the device's capacities: what is left, and the least that any of the subrequests takes.
            least = zip(usage.capacity_left[index], map(min, zip(*needs, strict=True)), strict=True)
            slots[section, index] = min([_UNLIMITED, *(room // need for room, need in least if need > 0)])
    return slots
