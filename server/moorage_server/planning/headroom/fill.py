"""Fills a fork of the cluster with copies of one pod, and reports what each node takes and what it has left.

Where nodes do not affect each other, copies are counted by dividing free resources by requests, and devices are
allocated on just one node of each equivalence class (nodes whose devices look the same to the pod). Otherwise the
scheduler places the copies one by one. A row is a node's index in the NumPy arrays. A fork is a set of tentative
changes to the in-memory cluster state, which can be undone. A hold is Moorage's record that a node and devices are
reserved for a pod. The searching plugins are those that must allocate something on a node, such as devices, to know
that the pod fits.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count

import numpy as np

from moorage_server.model.base import Json
from moorage_server.model.placement_policy import Policy
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, Cause, CauseCode, Unschedulable
from moorage_server.model.resources import PODS
from moorage_server.model.search_budget import OutOfTime
from moorage_server.model.selectors import Toleration
from moorage_server.planning.headroom.leftovers import (
    StrandedCause,
    SupplyByKind,
    local_supply,
    pool_supply,
    shared_supply,
)
from moorage_server.planning.headroom.single_devices import take_copies, takes_single_devices, view_after
from moorage_server.planning.replacement_pods import pod_from
from moorage_server.plugins.base import Assignment, Context
from moorage_server.plugins.dra.allocator.explanation import short_cause
from moorage_server.plugins.dra.extended_resources import backing_classes
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.plugin import DynamicResources
from moorage_server.plugins.nominated_pods.plugin import nominated_in
from moorage_server.scheduler.cycle import CycleState
from moorage_server.state import keys
from moorage_server.state.columns import Mask

MAX_COUNTED = 1_000_000
"""The most copies that are counted by division."""
MAX_PLACED = 5_000
"""The default limit on copies that are placed one by one, which is much slower."""
_MAX_INT64 = 2**63 - 1
_MAX_NAME_PREFIX = 40
"""How much of the pod's name starts each copy's name, which leaves room for a suffix."""

UntouchedSupply = Callable[[tuple[Toleration, ...]], dict[str, SupplyByKind]]
"""`supply_by_node` before any copy is placed. The shapes of one request share its results."""


class CountBound(Enum):
    """Whether a count is exact, or else why counting stopped. The names match those of CountBound in the API."""

    EXACT = auto()
    LIMIT = auto()
    UNDECIDED = auto()
    ERROR = auto()


@dataclass(slots=True)
class FillResult:
    counts: Counter[str] = field(default_factory=Counter)
    """How many copies each node takes, by node name."""
    limits: dict[str, Cause] = field(default_factory=dict)
    """What stops the next copy, on each node where that is known."""
    remaining: dict[str, SupplyByKind] = field(default_factory=dict)
    """What each node's own device pools have left once it is full."""
    shared_remaining: SupplyByKind = field(default_factory=dict)
    """What the pools that several nodes reach have left."""
    taken: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By node name and resource, what the copies take, and what nominated pods keep from them."""
    drivers: set[str] = field(default_factory=set)
    """The DRA drivers that have devices of a class that the pod requests."""
    without_matching_devices: set[str] = field(default_factory=set)
    """The nodes on which the pod's selectors match no device at all."""
    devices_wanted: int = 0
    """The fewest devices that one copy needs."""
    bound: CountBound = CountBound.EXACT
    global_limit: Cause | None = None
    """Set if what stops the next copy is not about any node."""
    error: str = ""


def fill(manifest: Json, considered: Mask, limit: int, context: Context, untouched: UntouchedSupply) -> FillResult:
    """Count up to `limit` copies on the considered nodes. Zero means the default. Leaves the state as it was."""
    filler = _Filler(manifest, considered, context, untouched)
    try:
        with context.state.fork():
            filler.run(limit)
    except Unschedulable as error:
        filler.result.global_limit = error.cause
    except CannotEvaluate as error:
        filler.result.bound, filler.result.error = CountBound.ERROR, str(error)
    except OutOfTime:
        filler.result.bound = CountBound.UNDECIDED
    filler.record_taken()
    return filler.result


class _Filler:
    def __init__(self, manifest: Json, considered: Mask, context: Context, untouched: UntouchedSupply) -> None:
        self.result, self._untouched = FillResult(), untouched
        self._manifest, self._considered, self._context, self._state = manifest, considered, context, context.state
        self._copies: list[Pod] = []
        self._names = self._unused_names(manifest["metadata"]["name"][:_MAX_NAME_PREFIX].rstrip("-."))
        self._tolerations: tuple[Toleration, ...] = ()

    def run(self, limit: int) -> None:
        cycle = self._cycle_for_copy(0)
        plugin = next((plugin for plugin in cycle.plugins if isinstance(plugin, DynamicResources)), None)
        if plugin is not None:
            self._record_device_requests(plugin)
        if (nominated := nominated_in(cycle.plugins)) is not None:
            for resource, (rows, amounts) in nominated.nominations.kept.items():
                for row, amount in zip(rows.tolist(), amounts.tolist(), strict=True):
                    self.result.taken[self._name(row), resource] = amount
        if self._needs_one_by_one(cycle, plugin):
            self._place_one_by_one(limit or MAX_PLACED)
        else:
            self._count_by_class(cycle, plugin, limit or MAX_COUNTED)

    def record_taken(self) -> None:
        for resource, amount in self._copies[0].requests if self._copies else ():
            self.result.taken.update({(name, resource): amount * copies for name, copies in self.result.counts.items()})

    def _needs_one_by_one(self, cycle: CycleState, dra: DynamicResources | None) -> bool:
        """Whether counting each node separately could give another answer than placing the copies would."""
        pod, topology = cycle.pod, cycle.pod.topology
        if pod.volumes or not all(plugin.modelled for plugin in cycle.plugins):
            return True
        if topology and (topology.affinity or topology.anti_affinity or any(s.required for s in topology.spread)):
            return True
        if dra is None:
            return False
        uses_shared_pool = any(
            driver in self.result.drivers for driver, _ in self._state.index(DeviceIndex).shared_pools()
        )
        shares = pod.group or any(entry.claim for entry in pod.claims) or uses_shared_pool
        # The least-fragmentation policy chooses devices by more than the state of the devices.
        return bool(shares) or self._context.policy is Policy.LEAST_FRAGMENTATION

    def _place_one_by_one(self, limit: int) -> None:
        result, placed = self.result, 0
        try:
            while True:
                cycle = self._cycle_for_copy(placed)
                assignment = next(cycle.assignments(self._considered), None)
                if assignment is None:
                    break
                if placed == limit:
                    result.bound = CountBound.LIMIT
                    break
                self._add_hold(cycle, assignment)
                result.counts[assignment.node.name] += 1
                placed += 1
            self._record_failed_allocations(cycle, self._record_failed_checks(cycle))
        except Unschedulable as error:
            result.global_limit = error.cause
            result.limits = dict.fromkeys(map(self._name, self._considered.nonzero()[0].tolist()), error.cause)
        result.remaining.update(supply_by_node(self._considered, self._tolerations, self._context))
        result.shared_remaining = shared_supply(self._state, self._tolerations)

    def _count_by_class(self, cycle: CycleState, dra: DynamicResources | None, limit: int) -> None:
        """Count by division, and allocate devices on only one node of each equivalence class."""
        result, feasible = self.result, self._record_failed_checks(cycle)
        # Counting one past the limit tells an exact count from one that was cut off.
        copies = self._copies_by_resources(cycle, feasible, limit + 1)
        result.remaining.update(self._untouched(self._tolerations))
        result.shared_remaining = shared_supply(self._state, self._tolerations)
        if cycle.searching:
            most = min(limit + 1, MAX_PLACED)
            first_fit = dra if cycle.searching == [dra] and self._context.policy is Policy.SPREAD else None
            for rows in self._equivalent_rows(cycle, feasible):
                if not (first_fit and self._count_class(first_fit, rows, copies, most)):
                    self._fill_class(rows, copies, most)
        else:
            result.counts.update({self._name(row): room for row, room in copies.items()})
        if result.counts.total() > limit:
            result.bound = CountBound.LIMIT
            for name in sorted(result.counts):
                result.counts[name] = min(result.counts[name], limit)
                limit -= result.counts[name]

    def _copies_by_resources(self, cycle: CycleState, feasible: Mask, max_copies: int) -> dict[int, int]:
        """How many copies each node's resources and host ports allow, by row. Records which of them runs out first."""
        pod, resources = cycle.pod, self._state.resources
        backed = backing_classes(pod, self._state) if pod.extended else {}
        nominated = nominated_in(cycle.plugins)
        causes = [cause for plugin in cycle.plugins if plugin is not nominated for cause, _ in plugin.checks()]
        ports = [cause for cause in causes if cause.code is CauseCode.HOST_PORT][:1]
        short = {cause.subject: cause for cause in causes if cause.code is CauseCode.INSUFFICIENT_RESOURCE}
        # Each column has the copies that one cause allows on each node. A host port allows one.
        columns, limits = [np.ones(len(feasible), np.int64) for _ in ports], list(ports)
        supplies = [(each, resources.free(each[0]), short[each[0]]) for each in ((PODS, 1), *pod.requests)]
        if nominated is not None:
            supplies += [(each, nominated.free(each[0]), nominated.kept_cause(each[0])) for each, _, _ in supplies]
        for (resource, amount), free, cause in supplies:
            column = free // min(amount, _MAX_INT64)
            # Where DRA provides an extended resource, the allocation of devices sets the limit instead.
            columns.append(np.where(resources.offers(resource), column, _MAX_INT64) if resource in backed else column)
            limits.append(cause)
        rows = feasible.nonzero()[0]
        table = np.array(columns)[:, rows]
        for row, first in zip(rows.tolist(), table.argmin(axis=0).tolist(), strict=True):
            self.result.limits[self._name(row)] = limits[first]
        return dict(zip(rows.tolist(), np.minimum(table.min(axis=0), max_copies).tolist(), strict=True))

    def _fill_class(self, rows: list[int], copies: dict[int, int], max_copies: int) -> None:
        """Allocate copies on the node with the most room. The others of its class take as many, up to their room."""
        state = self._state
        node = state.nodes.at(max(rows, key=lambda row: (copies[row], self._name(row))))
        counts_needed, supplies = {copies[row] for row in rows}, {}
        placed, cause = 0, None
        with state.fork():
            while placed < min(copies[node.row], max_copies):
                cycle, assignment = self._cycle_for_copy(placed), Assignment(node)
                if cause := next(filter(None, (plugin.allocate(assignment) for plugin in cycle.searching)), None):
                    break
                self._add_hold(cycle, assignment)
                placed += 1
                if placed in counts_needed:
                    supplies[placed] = local_supply(state, node, self._tolerations)
            last = supplies.get(placed) or local_supply(state, node, self._tolerations)
        for row in rows:
            self._record_node(row, copies[row], min(copies[row], placed), supplies.get(copies[row], last), cause)

    def _count_class(self, dra: DynamicResources, rows: list[int], copies: dict[int, int], max_copies: int) -> bool:
        """A faster `_fill_class` for a pod that takes a single device. Returns False for any other."""
        index, variant = self._state.index(DeviceIndex), dra.variant_on(rows[0])
        if variant.demand is None or variant.preselected:
            return False
        devices, sections = index.node_devices(variant.demand, rows[0]), index.sections(variant.demand, rows[0])
        if not takes_single_devices(devices):
            return False
        self._context.budget.next_search()
        self._context.budget.check()
        outcomes = {}
        for room in {copies[row] for row in rows}:
            placed, after = take_copies(devices, sections, min(room, max_copies))
            views = (
                view_after(view, section, usage)
                for section, usage in zip(sections, after.usages, strict=True)
                if not section.pool.shared and (view := index.view(section.pool.driver, section.pool.name))
            )
            cause = Cause(CauseCode.DEVICES, "", short_cause(after)) if placed < min(room, max_copies) else None
            outcomes[room] = placed, pool_supply(views, self._tolerations), cause
        for row in rows:
            self._record_node(row, copies[row], *outcomes[copies[row]])
        return True

    def _record_node(self, row: int, room: int, placed: int, remaining: SupplyByKind, cause: Cause | None) -> None:
        """`room` is how many copies the node's resources allow, and `cause` is why fewer got devices, if known."""
        result, name = self.result, self._name(row)
        result.counts[name], result.remaining[name] = placed, remaining
        if room > placed and cause is not None:
            result.limits[name] = cause
        elif room > placed:
            del result.limits[name]
            result.bound = CountBound.LIMIT

    def _record_failed_checks(self, cycle: CycleState) -> Mask:
        """Record the first check that each node fails, and return the nodes that pass them all."""
        passing = self._considered.copy()
        for plugin in cycle.plugins:
            for cause, passes in plugin.checks():
                self.result.limits.update(
                    dict.fromkeys(map(self._name, (passing & ~passes).nonzero()[0].tolist()), cause)
                )
                passing &= passes
        return passing

    def _record_failed_allocations(self, cycle: CycleState, passing: Mask) -> None:
        for rows in self._equivalent_rows(cycle, passing):
            self._context.budget.check()
            assignment = Assignment(self._state.nodes.at(rows[0]))
            if cause := next(filter(None, (plugin.why_not_allocated(assignment) for plugin in cycle.searching)), None):
                self.result.limits.update(dict.fromkeys(map(self._name, rows), cause))

    def _record_device_requests(self, plugin: DynamicResources) -> None:
        """Record the pod's drivers, tolerations and device count, and the nodes where its selectors match nothing."""
        device_index, result = self._state.index(DeviceIndex), self.result
        for variant in plugin.variants:
            if (demand := variant.demand) is None:
                continue
            self._tolerations += tuple(
                each for subrequest in demand.subrequests for each in subrequest.alternative.tolerations
            )
            wanted = sum(
                min(subrequest.alternative.count or 1 for subrequest in request.subrequests)
                for request in demand.requests
            )
            result.devices_wanted = max(result.devices_wanted, wanted)
            rows = (self._state.nodes.alive if variant.rows is None else variant.rows).nonzero()[0]
            classes, unmatched = device_index.equivalence_classes(demand)[rows], []
            for index in np.unique(classes, return_index=True)[1].tolist():
                self._context.budget.check()
                node_devices = device_index.node_devices(demand, rows.item(index))
                sifted = [each for subrequest in demand.subrequests for each in node_devices.matching(subrequest)]
                result.drivers.update(usage.layout.driver for _, found, usage in sifted if found.of_class)
                if not any(found.selected for _, found, _ in sifted):
                    unmatched.append(classes[index])
            result.without_matching_devices.update(map(self._name, rows[np.isin(classes, unmatched)].tolist()))

    def _equivalent_rows(self, cycle: CycleState, mask: Mask) -> list[list[int]]:
        """Group the rows on which every plugin's `allocate` has the same result, in order of node name."""
        rows = np.array(sorted(mask.nonzero()[0].tolist(), key=self._name), np.intp)
        columns = [
            (rows if (classes := plugin.equivalence_classes()) is None else classes[rows]).tolist()
            for plugin in cycle.searching
        ]
        alike = defaultdict(list)
        for row, *class_ids in zip(rows.tolist(), *columns, strict=True):
            alike[tuple(class_ids)].append(row)
        return list(alike.values())

    def _cycle_for_copy(self, index: int) -> CycleState:
        self._context.budget.next_search()
        self._context.budget.check()
        if index == len(self._copies):
            self._copies.append(pod_from(self._manifest, next(self._names)))
        return CycleState(self._copies[index], self._context)

    def _add_hold(self, cycle: CycleState, assignment: Assignment) -> None:
        hold = cycle.hold(assignment)
        self._state.put(keys.hold_key(hold), hold)

    def _name(self, row: int) -> str:
        return self._state.nodes.at(row).name

    def _unused_names(self, prefix: str) -> Iterator[str]:
        namespace = self._manifest["metadata"].get("namespace") or "default"
        for name in (f"{prefix}-copy-{number}" for number in count()):
            if not self._state.holds.named(key := f"{namespace}/{name}") and key not in self._state.objects(Pod):
                yield name


def supply_by_node(mask: Mask, tolerations: tuple[Toleration, ...], context: Context) -> dict[str, SupplyByKind]:
    """What each node's own device pools have free. Nodes whose devices are in the same state are measured once."""
    state, found = context.state, {}
    device_index = state.index(DeviceIndex)
    classes, known = device_index.equivalence_classes(device_index.demand(())), dict[int, SupplyByKind]()
    for row in mask.nonzero()[0].tolist():
        node = state.nodes.at(row)
        if (supplies := known.get(classes.item(row))) is None:
            context.budget.next_search()
            supplies = local_supply(state, node, tolerations)
            # Nodes of one class may have unusable pools of different sizes, so those results are not reused.
            if not any(StrandedCause.POOL_PROBLEM in supply.free for supply in supplies.values()):
                known[classes.item(row)] = supplies
        found[node.name] = supplies
    return found
