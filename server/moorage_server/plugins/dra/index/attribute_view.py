"""The device index's caches for all demands that read the same device attributes.

A demand is a set of claims to allocate together. If everything that it does not read is ignored, such as device names
and UUIDs, most nodes look alike. An AttributeView gives each node a LocationState for its local pools, and another
for the shared pools that its group of nodes reaches. Nodes with the same states need only one search between them,
and NumPy columns of the states rule out most nodes without any search.

A row is a node's position in those columns. A section is the part of one pool that a node can reach. A search aborts
where Kubernetes would report an error, for example because a selector fails on a device.

A local pool belongs to one node, and a shared pool may reach several. A section's projection is what the demand can see
of its devices, and its usage is what claims have left of them. A cursor marks how much of a change log has been read.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

import numpy as np

from moorage_server.model.caching import BoundedCache
from moorage_server.model.features import Features
from moorage_server.model.search_budget import SearchBudget
from moorage_server.model.statistics import Statistics
from moorage_server.plugins.dra.allocator.build_problem import NodeDevices
from moorage_server.plugins.dra.allocator.choice import Outcome
from moorage_server.plugins.dra.allocator.demand import AttributesRead, DeviceDemand, ResolvedRequest, SubRequest
from moorage_server.plugins.dra.allocator.pools import PoolSection
from moorage_server.plugins.dra.allocator.projection import (
    AttributeValueIds,
    DeviceFilter,
    Projector,
    SectionProjection,
)
from moorage_server.plugins.dra.allocator.usage import PoolHealth
from moorage_server.plugins.dra.index.columns import NO_DEVICES, CapacityColumn, LocationState, StateColumn, as_float
from moorage_server.plugins.dra.index.locations import LocalPools, SharedPoolGroups
from moorage_server.plugins.dra.search import MAX_DEVICES_PER_CLAIM
from moorage_server.state.columns import Ids, Mask, resized


class CompiledDemand:
    """A demand whose selectors have been evaluated, and what searches for it have found.

    Demands that differ only in names, or in the wording of their selectors, share one.
    """

    __slots__ = ("always_completes", "filters", "may_abort", "may_abort_as_of", "no_fit")

    def __init__(self, demand: DeviceDemand, filters: tuple[DeviceFilter, ...]) -> None:
        self.filters = filters
        """One for each subrequest."""
        self.always_completes = not any(
            filters[subrequest.index].can_fail or subrequest.alternative.count is None
            for subrequest in demand.subrequests
        )
        """True if no selector fails and no request has allocation mode All. Only those can abort a search."""
        self.may_abort = False
        """The last result of `AttributeView.may_abort`."""
        self.may_abort_as_of: tuple[int, int] | None = None
        """The cursors of the two change logs when that result was computed."""
        self.no_fit: BoundedCache[LocationState, Mask] = BoundedCache(8)
        """For each state of the shared pools, marks the ids of the local states for which a search found no fit."""


class NodeSections:
    """One node's local and shared sections, merged into the order in which Kubernetes tries pools."""

    __slots__ = ("key", "local", "projections", "sections", "shared", "usages")

    def __init__(self, local: LocationState, shared: LocationState, sections: tuple[PoolSection, ...]) -> None:
        """`sections` has the local sections, followed by the shared ones."""
        self.local, self.shared, self.sections = local, shared, sections
        self.projections, self.usages = local.projections, local.usages
        self.key: Hashable = local
        """Equal for nodes on which every search has the same outcome."""
        if shared is not NO_DEVICES:
            order = tuple(sorted(range(len(sections)), key=lambda index: sections[index].sort_key))
            projections, usages = local.projections + shared.projections, local.usages + shared.usages
            self.sections = tuple([sections[index] for index in order])
            self.projections = tuple([projections[index] for index in order])
            self.usages = tuple([usages[index] for index in order])
            self.key = (local, shared, order)

    def node_devices(self, demand: DeviceDemand, compiled: CompiledDemand) -> NodeDevices:
        return NodeDevices(demand, compiled.filters, self.projections, self.usages)


class AttributeView:
    """The cluster's devices, reduced to one set of attributes. Call `refresh` after any change."""

    def __init__(
        self, attributes_read: AttributesRead, features: Features, local_pools: LocalPools, groups: SharedPoolGroups
    ) -> None:
        # DeviceIndex keeps its results here. Their keys include the node's state, so they never become wrong.
        self.outcomes: BoundedCache[Hashable, Outcome] = BoundedCache(16384)
        self.refusals: BoundedCache[Hashable, tuple[str, Statistics]] = BoundedCache(65536)
        self.coverages: BoundedCache[Hashable, tuple[float, float]] = BoundedCache(65536)

        self._features = features
        self._projector = Projector(attributes_read, features)
        self._local_pools, self._groups = local_pools, groups
        self._local, self._shared = StateColumn(local_pools), StateColumn(groups)
        self._cluster_value_ids = AttributeValueIds(features)
        """Stays empty unless a shared pool has an attribute that constraints compare. See `_project_local`."""
        self._shared_projections: BoundedCache[PoolSection, SectionProjection] = BoundedCache(256)
        self._compiled_by_demand: BoundedCache[DeviceDemand, CompiledDemand] = BoundedCache(1024)
        self._compiled_by_effect: BoundedCache[Hashable, CompiledDemand] = BoundedCache(1024)
        self._capacity_columns: BoundedCache[Hashable, CapacityColumn] = BoundedCache(256)
        self._profile_count = 0

    @property
    def size(self) -> int:
        """Roughly how many devices its tables describe, including entries that are out of date."""
        return self._local.size + self._shared.size + 4 * self._projector.size

    def refresh(self) -> None:
        """Follow the changes to the local pools and the groups, which must have been synced first."""
        if self._groups.pools and self._shared.cursor != self._groups.log.cursor:
            was_empty = not self._cluster_value_ids
            self._shared.refresh(self._project_shared)
            if was_empty and self._cluster_value_ids:
                self._local.forget_projections()
        if self._local.cursor != self._local_pools.log.cursor:
            self._local.refresh(self._project_local)
        if self._profile_count != len(self._projector.examples):
            # A new kind of device has appeared, on which the selectors have not been evaluated.
            self._profile_count = len(self._projector.examples)
            self._compiled_by_demand.clear()

    def compile(self, demand: DeviceDemand, budget: SearchBudget) -> CompiledDemand:
        """Evaluate the demand's selectors on each distinct kind of device. Raises OutOfTime."""
        if (compiled := self._compiled_by_demand.get(demand)) is None:
            filters = tuple([self._projector.device_filter(subrequest, budget) for subrequest in demand.subrequests])
            effect = (demand.search_key, filters)
            if (compiled := self._compiled_by_effect.get(effect)) is None:
                compiled = self._compiled_by_effect.remember(effect, CompiledDemand(demand, filters))
            self._compiled_by_demand.remember(demand, compiled)
        return compiled

    def node_sections(self, row: int) -> NodeSections:
        sections = self._local_pools.sections(row)
        if not self._groups.pools:
            return NodeSections(self._local.at(row), NO_DEVICES, sections)
        group = self._groups.group_of_row.item(row)
        return NodeSections(self._local.at(row), self._shared.at(group), sections + self._groups.sections(group))

    def node_key(self, row: int) -> Hashable:
        """The same as `node_sections(row).key`, but faster if the cluster has no shared pools."""
        return self.node_sections(row).key if self._groups.pools else self._local.at(row)

    def remember_no_fit(self, compiled: CompiledDemand, node: NodeSections) -> None:
        """Record that the demand does not fit, so that `filter_nodes` rules out every node in the same state."""
        if not compiled.always_completes and node.shared is not NO_DEVICES:
            # On a node whose local and shared pools sort in another order, the search might abort instead.
            return
        no_fit = compiled.no_fit.get(node.shared)
        # Grow before the last entry is needed, because `filter_nodes` relies on it staying False.
        if no_fit is None or node.local.id >= len(no_fit) - 1:
            no_fit = resized(np.zeros(0, np.bool_) if no_fit is None else no_fit, 2 * len(self._local.states))
            compiled.no_fit.remember(node.shared, no_fit)
        no_fit[node.local.id] = True

    def filter_nodes(self, demand: DeviceDemand, compiled: CompiledDemand, mask: Mask) -> None:
        """Clear the rows that have too few devices, or whose state an earlier search found not to fit."""
        # If a search may abort, a node with too few devices must still be searched, to report the error.
        if compiled.always_completes or not self.may_abort(demand, compiled):
            for request in demand.requests:
                self._filter_by_count(request, compiled, mask)
        for shared, no_fit in compiled.no_fit.items():
            # Newer states have ids beyond the end. They are clipped to the last entry, which is always False.
            ruled_out = no_fit.take(self._local.ids, mode="clip")
            if self._groups.pools:
                ruled_out &= self._shared_ids_by_row() == shared.id
            elif shared is not NO_DEVICES:
                continue
            mask &= ~ruled_out

    def equivalence_classes(self, demand: DeviceDemand, compiled: CompiledDemand) -> Ids:
        """A number for each row, which is equal for rows that have the same local and shared states."""
        local = self._local.ids
        if not self._groups.pools:
            return local
        shared = self._shared_ids_by_row()
        classes = local.astype(np.int64) * len(self._shared.states) + shared
        order_matters = not compiled.always_completes or demand.prioritised
        if order_matters and not self._local_pools.drivers.keys().isdisjoint(self._groups.drivers):
            # One driver's local and shared pools are sorted together by name, so their order can differ from node
            # to node. Each node that has both therefore gets a class of its own.
            # State 0 is NO_DEVICES.
            rows_with_both = np.flatnonzero((local != 0) & (shared != 0))
            classes[rows_with_both] = len(self._local.states) * len(self._shared.states) + rows_with_both
        # Renumber the classes if they would not fit in an int32.
        if classes.max(initial=0) >= 2**31:
            _, classes = np.unique(classes, return_inverse=True)
        return classes.astype(np.int32)

    def may_abort(self, demand: DeviceDemand, compiled: CompiledDemand) -> bool:
        """False if the search is sure not to abort on any node. True does not mean that it will."""
        if compiled.always_completes:
            return False
        cursors = (self._local_pools.log.cursor, self._groups.log.cursor)
        if compiled.may_abort_as_of != cursors:
            compiled.may_abort = self._may_abort_in_any_state(demand, compiled)
            compiled.may_abort_as_of = cursors
        return compiled.may_abort

    def _may_abort_in_any_state(self, demand: DeviceDemand, compiled: CompiledDemand) -> bool:
        local_states = _distinct_states(self._local, self._local.ids)
        shared_states = _distinct_states(self._shared, self._shared_ids_by_row()) if self._groups.pools else []
        claim_sizes: Counter[int] = Counter()
        for request in demand.requests:
            counts = []
            for subrequest in request.subrequests:
                device_filter = compiled.filters[subrequest.index]
                if any(_may_abort_in(state, subrequest, device_filter) for state in local_states + shared_states):
                    return True
                counts.append(
                    subrequest.alternative.count
                    or _max_selected(local_states, device_filter) + _max_selected(shared_states, device_filter)
                )
            claim_sizes[request.claim] += min(counts, default=0)
        return max(claim_sizes.values()) > MAX_DEVICES_PER_CLAIM

    def _filter_by_count(self, request: ResolvedRequest, compiled: CompiledDemand, mask: Mask) -> None:
        """Clear the rows that have too few available devices for every subrequest of the request."""
        possible: Mask | None = None
        for subrequest in request.subrequests:
            if subrequest.alternative.admin:
                return  # Admin access can use devices that are not available.
            device_filter, count = compiled.filters[subrequest.index], subrequest.alternative.count or 1
            if not subrequest.capacity:
                enough = self._may_have_enough(device_filter, count, None, 0.0)
            else:
                enough, *others = [
                    self._may_have_enough(device_filter, count, name, as_float(amount.nanos))
                    for name, amount in subrequest.capacity
                ]
                for other in others:
                    enough &= other
            possible = enough if possible is None else possible | enough
        if possible is not None:
            mask &= possible

    def _may_have_enough(self, device_filter: DeviceFilter, count: int, capacity: str | None, amount: float) -> Mask:
        """The rows that may have `count` matching devices, each with `amount` of the capacity left."""

        def has_at_least(column: StateColumn, devices: int) -> Mask:
            key = (column, device_filter, devices, capacity)
            if (capacities := self._capacity_columns.get(key)) is None:
                capacities = self._capacity_columns.remember(key, CapacityColumn(*key))
            return capacities.values() >= amount

        enough = has_at_least(self._local, count)
        if self._groups.pools and (some_shared := has_at_least(self._shared, 1)).any():
            groups = self._groups.group_of_row
            enough |= has_at_least(self._shared, count).take(groups)
            if count > 1:
                # Local and shared devices might add up to enough. The search will tell.
                enough |= some_shared.take(groups) & has_at_least(self._local, 1)
        return enough

    def _shared_ids_by_row(self) -> Ids:
        return self._shared.ids.take(self._groups.group_of_row)

    def _project_local(self, sections: tuple[PoolSection, ...]) -> tuple[SectionProjection, ...]:
        # Each node numbers its attribute values from 0, so that unique values, such as a parent GPU's UUID, do not
        # make nodes look different. If they may be compared with a shared pool's values, one numbering must serve all.
        value_ids = self._cluster_value_ids or AttributeValueIds(self._features)
        return tuple([self._projector.project(section, value_ids) for section in sections])

    def _project_shared(self, sections: tuple[PoolSection, ...]) -> tuple[SectionProjection, ...]:
        cache, value_ids = self._shared_projections, self._cluster_value_ids
        return tuple(
            cache.get(section) or cache.remember(section, self._projector.project(section, value_ids))
            for section in sections
        )


def _distinct_states(column: StateColumn, ids: Ids) -> list[LocationState]:
    return [column.states[state_id] for state_id in np.unique(ids).tolist()]


def _may_abort_in(state: LocationState, subrequest: SubRequest, device_filter: DeviceFilter) -> bool:
    all_mode = subrequest.alternative.count is None
    for projection, usage in zip(state.projections, state.usages, strict=True):
        matching = device_filter[projection]
        evaluated = usage.layout.all_devices if all_mode or subrequest.alternative.admin else usage.free
        if matching.failed & evaluated:
            return True
        if all_mode and (
            usage.layout.health is not PoolHealth.USABLE or (subrequest.constraints and matching.selected)
        ):
            return True
    return False


def _max_selected(states: list[LocationState], device_filter: DeviceFilter) -> int:
    """The largest number of devices that the filter selects in any one of these states."""
    counts = (
        sum(device_filter[projection].selected.bit_count() for projection in state.projections) for state in states
    )
    return max(counts, default=0)
