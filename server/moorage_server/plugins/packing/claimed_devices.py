"""Estimates which DRA devices a pod's claims would get on each node, and what that leaves free, for the packing scores.

- A unit is one physical device with all its partitions. It is a row of numbers: its pattern (its model and available
  partitions), and then what is left of each capacity. See unit_catalogue.
- Nodes whose units are in the same states form an equivalence class, and NumPy works on all classes at once.
- A shape is a group of the cluster's pods with the same request. Together the shapes are the pod mix.

For each of the pod's requests in turn, the estimate greedily takes the units of lowest cost. It ignores a claim's
constraints and the pools that several nodes share, so the real allocator may choose differently or fail.

`rows` are the candidate nodes, by their index in the NumPy arrays. A `demand` is the pod's device requests, prepared
for the DRA allocator. An offer says how many devices a pattern can give to a request, and a unit's successor is what it
becomes after giving one. A share is a part of a device that allows multiple allocations, and a section is the devices
of one pool that a node can use. Column 0 of a unit is its pattern, and UNIT_CAPACITY stands for a whole unit.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

import numpy as np

from moorage_server.model.claims import Alternative
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.allocator.demand import DeviceDemand
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.packing.fragmentation import (
    Floats,
    FreeCapacity,
    Ints,
    PlacementEffect,
    Rows,
    distinct,
    representatives,
)
from moorage_server.plugins.packing.index import PackingIndex
from moorage_server.plugins.packing.pod_mix import RequestShape
from moorage_server.plugins.packing.unit_catalogue import (
    NUM_CAPACITIES,
    OFFER_COUNT,
    OFFER_NEEDS,
    OFFER_SIZE,
    TRAIT_PARTITIONED,
    TRAIT_UNUSED_SETS,
    UNIT_CAPACITY,
    PackingRequest,
    Table,
)
from moorage_server.state.columns import Mask

_INFINITE_COST = np.iinfo(np.int64).max
"""The cost of a unit that cannot serve the request."""
# The widths of the two lower sort keys that `_successors` packs into one cost.
_FREE_BITS = UNIT_CAPACITY.bit_length()
_LOSS_BITS = 44


class ClaimedDevices:
    """The estimate for one pod on the nodes in `rows`. The constructor computes it, and the public methods read it.

    `demand` is None for a pod that claims no devices. If there are no `shapes`, the fullest device is preferred.
    """

    def __init__(
        self, demand: DeviceDemand | None, shapes: Sequence[RequestShape[Alternative]], rows: Rows, context: Context
    ) -> None:
        self._demand, self._context, self._rows = demand, context, rows
        self._table = context.state.index(PackingIndex).data().units()
        requests = self._compile(shapes)
        self._catalogue = self._table.catalogue

        chosen, self._class_of_row = representatives(self._table.row_classes, rows)
        ids, self._before = distinct(self._table.grid.take(chosen, axis=0))
        self._after = self._before.copy()
        """Like `_before`, by equivalence class and column: the position in `_units` of the unit in that place."""
        self._units: Table = self._catalogue.units.take(ids, axis=0)
        """The distinct units, to which `_successors` adds those that result from taking devices."""
        self._free, self._device_counts, self._sizes = self._measure(self._units)

        self._satisfied = np.ones(len(chosen), np.bool_)
        self._costs: list[Ints] = []
        """For each alternative that was given devices, the cost of taking from each unit, laid out like `_after`."""
        for alternatives in requests:
            self._satisfy(alternatives)

    def satisfied_rows(self) -> Mask:
        """The rows whose own devices appear to satisfy the pod's requests."""
        return self._satisfied.take(self._class_of_row)

    def newly_split(self, *, shares: bool) -> Ints:
        """For each row, how many unused devices the pod would leave partly used.

        Partitioned devices always count. Devices of which the pod takes a share count only if `shares` is set.
        """
        traits = self._catalogue.traits.take(self._units[:, 0], axis=0)
        unused = traits[:, TRAIT_UNUSED_SETS]
        if shares:
            unused = unused + ((self._free == UNIT_CAPACITY) & (traits[:, TRAIT_PARTITIONED] == 0))
        # A unit that the pod uses up entirely is not split.
        lost = (unused.take(self._before) - unused.take(self._after)) * (self._free.take(self._after) > 0)
        return _row_sums(lost).take(self._class_of_row)

    def fullness(self) -> Floats:
        """From 0 to 1: the mean of the fullness of the units that the pod takes, and of all relevant units.

        A unit is relevant if it is in a DeviceClass that the pod mix requests or, without a mix, that the pod requests.
        """
        free = self._free.take(self._after)
        of_class = self._device_counts[:, len(self._shapes) :].any(axis=1).take(self._after)
        fullness: Floats = 1 - (_mean(free, self._after != self._before) + _mean(free, of_class)) / (2 * UNIT_CAPACITY)
        return fullness.take(self._class_of_row)

    def placement_effect(self, row_mask: Mask) -> PlacementEffect:
        """The free capacity before and after the pod, for those of the rows that are in the mask."""
        classes, state_of_row = distinct(self._class_of_row[row_mask])
        usable = (self._device_counts > 0) * self._free[:, None]
        before = self._free_capacity(self._before.take(classes, axis=0), usable)
        after = self._free_capacity(self._after.take(classes, axis=0), usable) if self._costs else before
        # A shape's size is the least that any pattern would give it, or 0 if none can serve it.
        smallest = self._sizes.min(axis=0, where=self._sizes > 0, initial=UNIT_CAPACITY) * self._sizes.any(axis=0)
        sizes = [size * (shape.need.count or 1) for shape, size in zip(self._shapes, smallest.tolist(), strict=False)]
        families = [self._device_classes.index(shape.need.device_class) for shape in self._shapes]
        return PlacementEffect(self._shapes, sizes, families, state_of_row, before=before, after=after)

    def preferred(self, row: int) -> tuple[int, ...]:
        """The order in which the allocator should try a node's devices, so that it takes those that were scored."""
        assert self._demand is not None
        position = self._rows.searchsorted(row)
        if position == len(self._rows) or self._rows[position] != row:
            return ()
        node_class = self._class_of_row[position]
        # The allocator numbers a node's devices consecutively through all of its sections.
        starts, start = {}, 0
        for section in self._context.state.index(DeviceIndex).sections(self._demand, row):
            starts[section], start = start, start + len(section.devices)
        locations, order = self._table.locations(row), dict[int, None]()
        for costs in self._costs:
            ranked = sorted(
                (cost, column) for column, cost in enumerate(costs[node_class].tolist()) if cost != _INFINITE_COST
            )
            order.update(dict.fromkeys(column for _, column in ranked))
        preferred: list[int] = []
        for column in order:
            section, location = locations[column]
            devices = (
                sorted(location.devices, key=section.usage().packing_key) if location.counters else location.devices
            )
            preferred += [starts[section] + index for index in devices]
        return tuple(preferred)

    def _compile(self, shapes: Sequence[RequestShape[Alternative]]) -> list[list[PackingRequest]]:
        """Compile the shapes, the device classes and the pod's requests, leaving out any that cannot be evaluated.

        The first two are stored. The result has the alternatives of each of the pod's requests.
        """
        own_requests = [
            [subrequest.alternative for subrequest in request.subrequests if not subrequest.alternative.admin]
            for request in (self._demand.requests if self._demand else ())
        ]
        own_needs = list(chain.from_iterable(own_requests))
        mix_needs = [shape.need for shape in shapes]
        class_names = sorted({need.device_class for need in mix_needs or own_needs})
        # The results come in the order of the arguments, so each `zip` below consumes the next part of them.
        compiled = iter(self._table.refresh([*mix_needs, *class_names, *own_needs]))

        known = [(shape, each) for shape, each in zip(shapes, compiled, strict=False) if each is not None]
        by_class = {name: each for name, each in zip(class_names, compiled, strict=False) if each is not None}
        self._shapes = [shape for shape, _ in known]
        self._device_classes = list(by_class)
        self._mix_requests = (*[each for _, each in known], *by_class.values())
        """The columns of `_device_counts`: one for each shape, and then one for each device class."""
        self._weights = np.array([shape.pods for shape in self._shapes] + [0] * len(by_class), np.int64)

        requests = []
        for alternatives in own_requests:
            if evaluable := [each for _, each in zip(alternatives, compiled, strict=False) if each is not None]:
                requests.append(evaluable)
        return requests

    def _measure(self, units: Table) -> tuple[Table, Table, Table]:
        """Each unit's free capacity, how many devices it can give each mix request, and their sizes by pattern."""
        patterns, pattern_of = distinct(units[:, 0])
        offers = self._catalogue.offers(patterns.tolist(), self._mix_requests, self._context.budget)
        return self._catalogue.free(units), _device_counts(offers, pattern_of, units), offers[:, :, OFFER_SIZE]

    def _satisfy(self, alternatives: list[PackingRequest]) -> None:
        """In each equivalence class, take devices for the first of a request's alternatives that has enough."""
        unsatisfied = self._satisfied.copy()
        for request in alternatives:
            unsatisfied &= ~self._take(request, unsatisfied)
        # If no node can meet the request with its own devices, a pool that nodes share may, so none is ruled out.
        none_satisfied = (unsatisfied == self._satisfied).all()
        if not (none_satisfied and self._context.state.index(DeviceIndex).has_shared_pools):
            self._satisfied &= ~unsatisfied

    def _take(self, request: PackingRequest, unsatisfied: Mask) -> Mask:
        """Take the request's devices in each unsatisfied equivalence class that has enough, and return those."""
        device_counts, needs = self._offer(request)
        enough: Mask = unsatisfied & (_row_sums(device_counts.take(self._after)) >= (request.count or 1))
        if not enough.any():
            return enough
        # A count of None is allocationMode All, which takes from every unit of the node.
        count = request.count or self._after.shape[1]
        # A partitioned unit may give several devices, and each changes what the next one costs.
        partitioned = self._catalogue.traits[self._units[device_counts > 0, 0], TRAIT_PARTITIONED].any()
        rounds, per_round = (count, 1) if partitioned and request.count else (1, count)
        classes = enough.nonzero()[0]
        for round_number in range(rounds):
            grid = self._after.take(classes, axis=0)
            if round_number:
                device_counts, needs = self._offer(request)
            cost, successor = self._successors(request, grid, device_counts, needs)
            costs = cost.take(grid)
            # In each equivalence class, the cheapest units are replaced by their successors.
            cells = (classes[:, None], costs.argsort(axis=1, kind="stable")[:, :per_round])
            self._after[cells] = successor.take(self._after[cells])
            if not round_number:
                self._costs.append(np.full(self._after.shape, _INFINITE_COST))
                self._costs[-1][classes] = costs
        return enough

    def _offer(self, request: PackingRequest) -> tuple[Table, Table]:
        """For each unit, how many devices it can give the request, and what one device needs of each capacity."""
        patterns, pattern_of = distinct(self._units[:, 0])
        offers = self._catalogue.offers(patterns.tolist(), (request,), self._context.budget)
        return _device_counts(offers, pattern_of, self._units)[:, 0], offers[pattern_of, 0, OFFER_NEEDS:]

    def _successors(self, request: PackingRequest, grid: Rows, device_counts: Table, needs: Table) -> tuple[Ints, Rows]:
        """Work out what each unit in the grid becomes after giving one device, and add those units to `_units`.

        Returns, for each unit that was there before, the cost of taking from it and the position of its successor.
        """
        catalogue, budget, known = self._catalogue, self._context.budget, len(self._units)
        present = np.zeros(known, np.bool_)
        present[grid] = True
        usable_units = (present & (device_counts > 0)).nonzero()[0]
        cost, successor = np.full(known, _INFINITE_COST), np.arange(known)
        if not len(usable_units):
            return cost, successor
        old = self._units.take(usable_units, axis=0)
        new = old.copy()
        new[:, 1:] -= needs.take(usable_units, axis=0)
        if catalogue.traits[old[:, 0], TRAIT_PARTITIONED].any():
            new[:, 0] = [catalogue.pattern_after(pattern, request, budget) for pattern in old[:, 0].tolist()]
        free, new_counts, _ = self._measure(new)
        old_free = self._free.take(usable_units)
        lost = self._value(old_free, self._device_counts.take(usable_units, axis=0)) - self._value(free, new_counts)
        unused_sets = catalogue.traits[:, TRAIT_UNUSED_SETS]
        splits = (unused_sets[old[:, 0]] > unused_sets[new[:, 0]]).astype(np.int64)
        # One integer holds three sort keys: avoid splitting an unused device, then lose the least value to the pod
        # mix, then take from the fullest unit.
        cost[usable_units] = (((splits << _LOSS_BITS) + lost) << _FREE_BITS) + old_free
        successor[usable_units] = np.arange(known, known + len(usable_units))
        self._units = np.concatenate((self._units, new))
        self._free = np.concatenate((self._free, free))
        self._device_counts = np.concatenate((self._device_counts, new_counts))
        return cost, successor

    def _value(self, free: Table, device_counts: Table) -> Ints:
        """Each unit's free capacity, times the number of pods in the mix that could use it."""
        value: Ints = ((device_counts > 0) @ self._weights) * free
        return value

    def _free_capacity(self, grid: Rows, usable: Table) -> FreeCapacity:
        sums = usable.take(grid.T, axis=0).sum(axis=0, dtype=np.int32)
        if multi_device := [column for column, shape in enumerate(self._shapes) if (shape.need.count or 1) > 1]:
            device_counts = self._device_counts.take(multi_device, axis=1).take(grid.T, axis=0).sum(axis=0)
            # A shape that needs several devices can use none of the capacity if there are too few of them.
            sums[:, multi_device] *= device_counts >= [self._shapes[column].need.count for column in multi_device]
        return FreeCapacity(np.ascontiguousarray(sums[:, : len(self._shapes)]), sums[:, len(self._shapes) :])


def _device_counts(offers: Table, pattern_of: Rows, units: Table) -> Table:
    """By unit and request: the devices that its pattern offers, or 0 if too little is left of some capacity."""
    device_counts = offers[:, :, OFFER_COUNT].take(pattern_of, axis=0)
    for capacity in range(NUM_CAPACITIES):
        needs = offers[:, :, OFFER_NEEDS + capacity]
        # The first capacity is always compared, because it is negative for a unit that is unavailable.
        if capacity == 0 or needs.max(initial=0) > 0:
            device_counts *= units[:, 1 + capacity, None] >= needs.take(pattern_of, axis=0)
    return device_counts


def _mean(values: Table, counted: Mask) -> Floats:
    mean: Floats = _row_sums(values * counted) / np.maximum(_row_sums(counted.astype(np.int32)), 1)
    return mean


def _row_sums(values: Ints) -> Ints:
    """`values.sum(axis=1)`, but several times faster on short rows."""
    sums: Ints = np.einsum("ij->i", values)
    return sums
