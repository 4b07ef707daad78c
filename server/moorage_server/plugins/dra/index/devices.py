"""The device index: the devices that a cluster publishes, which of them are allocated, and where new claims fit.

The DynamicResources plugin, the gang search and the planners all ask their device questions here. Most methods take a
demand, which is a set of claims to allocate together on one node, and a row, which is a node's position in the node
table. A local pool belongs to one node, and a shared pool may reach several. A section is the part of one resource pool
that a node can reach.

The index keeps the pools up to date and calls the allocator. It caches the results in an AttributeView, where nodes
that look the same to the demand's selectors share one search.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from moorage_server.model.base import Value
from moorage_server.model.caching import BoundedCache
from moorage_server.model.claims import Allocation, ClaimSpec, DeviceClass, DeviceResult
from moorage_server.model.features import Features
from moorage_server.model.placement_policy import Policy
from moorage_server.model.reasons import CannotEvaluate, RequestFunnel
from moorage_server.model.search_budget import SearchBudget
from moorage_server.model.slices import Counters, Device, DeviceTaintRule, ResourceSlice
from moorage_server.model.statistics import Statistics
from moorage_server.plugins.dra.allocator import explanation, validation
from moorage_server.plugins.dra.allocator.build_problem import NodeDevices
from moorage_server.plugins.dra.allocator.choice import (
    ChosenDevices,
    SearchAborted,
    choose,
    packing_order,
    preferred_order,
)
from moorage_server.plugins.dra.allocator.demand import AttributesRead, DeviceDemand, build_demand
from moorage_server.plugins.dra.allocator.pools import PoolSection, ResourcePool
from moorage_server.plugins.dra.allocator.results import write_allocations
from moorage_server.plugins.dra.allocator.taint_rules import TaintRules
from moorage_server.plugins.dra.allocator.unsupported import marks_neighbours
from moorage_server.plugins.dra.allocator.usage import PoolHealth
from moorage_server.plugins.dra.allocator.views import PoolView, view_of, why_result_conflicts
from moorage_server.plugins.dra.conflict_keys import pool_key
from moorage_server.plugins.dra.index.attribute_view import AttributeView, CompiledDemand
from moorage_server.plugins.dra.index.locations import LocalPools, SharedPoolGroups
from moorage_server.state.columns import Ids, Mask
from moorage_server.state.conflict_keys import CONFIGURATION, WriteSet, node_key
from moorage_server.state.index import Index
from moorage_server.state.node_masks import NodeMasks
from moorage_server.state.node_table import NodeTable

PoolKey = tuple[str, str]
"""A driver and the name of one of its pools."""

_MAX_SLICES_FOR_EAGER_REBUILD = 2
_VIEW_SIZE_ALLOWANCE = 500_000
"""An AttributeView keeps old states too, so it is replaced once its size is this far above its expected size."""
_VIEW_SIZE_FACTOR = 16
"""A view's expected size, as a multiple of the number of devices and rows in the cluster."""
_UNLIMITED = SearchBudget()


class DevicesFound(Value, frozen=True):
    """The demand fits on the node. `DeviceIndex.allocations` turns this into AllocationResults."""

    ranks: tuple[int, ...]
    """For each request of each claim in turn, which of its subrequests was chosen."""
    statistics: Statistics
    row: int
    chosen: ChosenDevices
    sections: tuple[PoolSection, ...]


class DevicesNotFound(Value, frozen=True):
    statistics: Statistics
    problem: str = ""
    """What is wrong with the node's invalid pools and, for allocation mode All, its incomplete ones."""


class DeviceIndex(Index):
    """Its answers depend only on the current objects and allocations. A row that is passed in must have a node.

    ClaimIndex tells it about allocations, through `add_allocation` and `remove_allocation`.
    """

    record_types = (DeviceClass, DeviceTaintRule, ResourceSlice)

    def __init__(self, table: NodeTable, masks: NodeMasks) -> None:
        self._table = table
        self._features = Features()
        self._classes: dict[str, DeviceClass] = {}
        self._taint_rules = TaintRules(self._classes)
        self._pools: dict[PoolKey, ResourcePool] = {}
        self._stale: set[ResourcePool] = set()
        """Pools that have changed. They are left out of `_local_pools` and `_groups` until `_sync` rebuilds them."""
        self._device_count = 0
        self._taking_node_resources: set[ResourcePool] = set()
        self._slices_by_node: dict[str, dict[str, ResourceSlice]] = {}
        self._allocations: dict[str, Allocation] = {}
        self._local_pools = LocalPools(table)
        self._groups = SharedPoolGroups(table, masks)
        self._demands: BoundedCache[tuple[ClaimSpec, ...], DeviceDemand] = BoundedCache(1024)
        self._attribute_views: BoundedCache[AttributesRead, AttributeView] = BoundedCache(32)
        self._pool_views: dict[ResourcePool, PoolView] = {}
        self._last_compiled: tuple[DeviceDemand, int, tuple[AttributeView, CompiledDemand]] | None = None
        """The last call of `_compile`: its demand, the node table's cursor and its result. Any change clears it."""

    @property
    def classes(self) -> Mapping[str, DeviceClass]:
        return self._classes

    @property
    def has_shared_pools(self) -> bool:
        """Whether any pool may reach more than one node."""
        self._sync()
        return bool(self._groups.pools)

    @property
    def takes_node_resources(self) -> bool:
        """Whether any device has nodeAllocatableResources."""
        self._sync()
        return bool(self._taking_node_resources)

    def device(self, result: DeviceResult) -> Device | None:
        """The device that an allocation result names, if it is published."""
        self._sync()
        pool = self._pools.get((result.driver, result.pool))
        return None if pool is None else pool.devices.get(result.device)

    def counter_sets(self, driver: str, pool: str) -> dict[str, Counters]:
        """The sharedCounters of a pool that is published, by name. A newer generation's replace an older one's."""
        slices = sorted(self._pools[driver, pool].slices.values(), key=lambda each: (each.generation, each.meta.name))
        return {name: counters for each in slices for name, counters in each.counter_sets}

    def put(self, old: Any, new: Any) -> None:
        """Follow a change to one of `record_types`. `old` is None if it is new, and `new` if it was deleted."""
        match new or old:
            case ResourceSlice():
                self._put_slice(old, new)
            case DeviceClass():
                self._put_class(old, new)
            case DeviceTaintRule():
                self._put_taint_rule(old, new)

    def conflict_keys(self, old: Any, new: Any, write_set: WriteSet) -> None:
        """Add the keys that make concurrent commits notice this change.

        The commit both reads and writes its `checked` keys. It only writes its `announced` ones.
        """
        # A class, a taint rule or a feature gate can affect any placement.
        if not isinstance(new or old, ResourceSlice):
            write_set.announced.add(CONFIGURATION)
            return
        for resource_slice in filter(None, (old, new)):
            write_set.checked.add(pool_key(resource_slice.driver, resource_slice.pool))
            # Allocation mode All depends on every pool that reaches a node, including those it takes nothing from.
            if resource_slice.available_on and resource_slice.available_on.node:
                write_set.checked.add(node_key(resource_slice.available_on.node))
            else:
                write_set.announced.add(CONFIGURATION)

    def set_features(self, features: Features) -> None:
        if features != self._features:
            self._features, self._last_compiled = features, None
            self._demands.clear()
            self._attribute_views.clear()
            for pool in self._pools.values():
                self._invalidate(pool)

    def _put_class(self, old: DeviceClass | None, new: DeviceClass | None) -> None:
        if old is not None:
            del self._classes[old.meta.name]
            self._demands.clear()
        if new is not None:
            self._classes[new.meta.name] = new
        for name in {version.meta.name for version in (old, new) if version is not None}:
            for rule in self._taint_rules.naming_class(name):
                self._invalidate_tainted_by(rule)

    def _put_taint_rule(self, old: DeviceTaintRule | None, new: DeviceTaintRule | None) -> None:
        self._taint_rules.put(old, new)
        for rule in (old, new):
            if rule is not None:
                self._invalidate_tainted_by(rule)

    def _put_slice(self, old: ResourceSlice | None, new: ResourceSlice | None) -> None:
        touched = []
        if old is not None:
            touched.append(pool := self._pools[old.driver, old.pool])
            del pool.slices[old.meta.name]
            if old.available_on is not None and old.available_on.node:
                del self._slices_by_node[old.available_on.node][old.meta.name]
                if not self._slices_by_node[old.available_on.node]:
                    del self._slices_by_node[old.available_on.node]
        if new is not None:
            touched.append(pool := self._get_or_create_pool(new.driver, new.pool))
            pool.slices[new.meta.name] = new
            if new.available_on is not None and new.available_on.node:
                self._slices_by_node.setdefault(new.available_on.node, {})[new.meta.name] = new
        for pool in dict.fromkeys(touched):
            self._invalidate(pool)
            # A larger pool waits until it is needed. Rebuilding it for each slice would take quadratic time.
            if len(pool.slices) <= _MAX_SLICES_FOR_EAGER_REBUILD:
                self._rebuild(pool)

    def add_allocation(self, claim_key: str, allocation: Allocation) -> None:
        """Count a claim's devices as in use. This replaces the claim's earlier allocation, if it has one."""
        if claim_key in self._allocations:
            self.remove_allocation(claim_key)
        self._allocations[claim_key] = allocation
        for result in allocation.results:
            pool = self._get_or_create_pool(result.driver, result.pool)
            pool.claims.add(claim_key)
            if not result.admin:
                pool.holders.setdefault(result.device, []).append((claim_key, result))
                self._update_usage(pool, result)

    def remove_allocation(self, claim_key: str) -> None:
        """Free a claim's devices. Does nothing if the claim has no allocation."""
        if (allocation := self._allocations.pop(claim_key, None)) is None:
            return
        held = [(self._pools[result.driver, result.pool], result) for result in allocation.results]
        for pool, result in held:
            if not result.admin:
                pool.holders[result.device].remove((claim_key, result))
                if not pool.holders[result.device]:
                    del pool.holders[result.device]
                self._update_usage(pool, result)
        for pool in {pool for pool, _ in held}:
            pool.claims.remove(claim_key)
            self._delete_pool_if_unused(pool)

    @contextmanager
    def hiding(self, devices: Iterable[tuple[str, str, str]]) -> Iterator[None]:
        """Until the block ends, no search chooses these devices. Each is given by its driver, pool and name."""
        found = [(self._pools[each[:2]], each[2]) for each in devices if each[:2] in self._pools]
        try:
            for pool, name in found:
                pool.hidden.add(name)
                self._invalidate(pool)
            yield
        finally:
            for pool, _ in found:
                pool.hidden.clear()
                self._invalidate(pool)

    def demand(self, specs: tuple[ClaimSpec, ...]) -> DeviceDemand:
        """The demand for these claims. It is valid until a DeviceClass or a feature gate changes.

        Raises Unschedulable for a missing class, and CannotEvaluate for a claim that cannot be evaluated.
        """
        return self._demands.get(specs) or self._demands.remember(
            specs, build_demand(specs, self._classes, self._features)
        )

    def evaluate_selectors(self, demand: DeviceDemand, budget: SearchBudget) -> None:
        """Run the demand's selectors on every distinct kind of device, within a time budget.

        Methods that take no budget would otherwise do this without a limit. Raises OutOfTime, which can happen in a
        large cluster if a selector reads something unique, such as a UUID.
        """
        self._compile(demand, budget)

    def filter_nodes(self, demand: DeviceDemand, mask: Mask) -> None:
        """Clear the rows on which the demand is known not to fit, by counting devices or from earlier searches.

        The rows that remain may still fail in `search`.
        """
        view, compiled = self._compile(demand)
        view.filter_nodes(demand, compiled, mask)

    def search(
        self, demand: DeviceDemand, row: int, policy: Policy, budget: SearchBudget, prefer: tuple[int, ...] = ()
    ) -> DevicesFound | DevicesNotFound:
        """Find devices for the demand on one node.

        `prefer` overrides the policy. It lists the devices to try first, by their position when counting through all
        of the node's `sections`. Raises CannotEvaluate where Kubernetes would report an error, and OutOfTime.
        """
        view, compiled = self._compile(demand, budget)
        node = view.node_sections(row)
        packs = policy is not Policy.SPREAD
        key = (compiled, node.key, prefer or packs)
        if (outcome := view.outcomes.get(key)) is None:
            node_devices = node.node_devices(demand, compiled)
            order = None
            if prefer:
                order = preferred_order(node_devices, prefer)
            elif packs:
                order = packing_order(node_devices)
            outcome = view.outcomes.remember(key, choose(node_devices, order, budget))
        if isinstance(outcome, ChosenDevices):
            return DevicesFound(outcome.ranks, outcome.statistics, row, outcome, node.sections)
        if isinstance(outcome, SearchAborted):
            raise CannotEvaluate(f"on node {self._table.at(row).name}, {outcome.describe(demand, node.sections)}")
        view.remember_no_fit(compiled, node)
        asks_for_all = any(subrequest.alternative.count is None for subrequest in demand.subrequests)
        blocking = [each for each in node.sections if asks_for_all or each.layout.health is PoolHealth.INVALID]
        return DevicesNotFound(outcome.statistics, "; ".join(each.problem for each in blocking if each.problem))

    def equivalence_classes(self, demand: DeviceDemand) -> Ids:
        """A number for each row. Rows with equal numbers agree on whether the demand fits, and with which subrequests.

        The array is read-only, and valid until the next change. The numbers depend on the order in which this process
        saw changes, so no decision may depend on their values or their order.
        """
        view, compiled = self._compile(demand)
        return view.equivalence_classes(demand, compiled)

    def may_abort(self, demand: DeviceDemand) -> bool:
        """False if `search` is sure not to raise CannotEvaluate for this demand on any node."""
        view, compiled = self._compile(demand)
        return view.may_abort(demand, compiled)

    def node_devices(self, demand: DeviceDemand, row: int) -> NodeDevices:
        """The node's devices without their names. Rows of one equivalence class have the same ones."""
        view, compiled = self._compile(demand)
        return view.node_sections(row).node_devices(demand, compiled)

    def sections(self, demand: DeviceDemand, row: int) -> tuple[PoolSection, ...]:
        """The node's sections, which have the device names, in the same order as in `node_devices`."""
        view, _ = self._compile(demand)
        return view.node_sections(row).sections

    def local_pools(self) -> LocalPools:
        """The pools that belong to a single node. Read-only, and valid until the next change."""
        self._sync()
        return self._local_pools

    def allocations(self, demand: DeviceDemand, row: int, found: DevicesFound, seed: str) -> tuple[Allocation, ...]:
        """One allocation for each claim. `found` must be from a search of this row, not of an equivalent one."""
        if found.row != row:
            raise ValueError(f"the devices were found on row {found.row}, not on row {row}")
        return write_allocations(demand, found.chosen, found.sections, self._table.at(row).name, seed)

    def explain(
        self, demand: DeviceDemand, row: int, claim_keys: Sequence[str], budget: SearchBudget
    ) -> tuple[str, tuple[RequestFunnel, ...]]:
        """Why the demand does not fit on a node, in detail. If the budget runs out, the answer is less specific."""
        view, compiled = self._compile(demand)
        node = view.node_sections(row)
        return explanation.explain(node.node_devices(demand, compiled), node.sections, claim_keys, budget)

    def refusal(self, demand: DeviceDemand, row: int, policy: Policy, budget: SearchBudget) -> tuple[str, Statistics]:
        """A brief reason why the demand does not fit, which completes a sentence such as "3 nodes ...".

        The reason is empty if the demand fits. Raises the same errors as `search`.
        """
        view, _ = self._compile(demand)
        key = (demand, view.node_key(row), policy is Policy.SPREAD)
        if (cached := view.refusals.get(key)) is not None:
            return cached
        found = self.search(demand, row, policy, budget)
        if isinstance(found, DevicesFound):
            return "", found.statistics
        return view.refusals.remember(key, (explanation.short_cause(self.node_devices(demand, row)), found.statistics))

    def coverage(self, demand: DeviceDemand, row: int) -> tuple[float, float]:
        """The fraction of the demand that the node could meet if it were empty, and the fraction it can meet now."""
        view, compiled = self._compile(demand)
        key = (compiled, view.node_key(row))
        return view.coverages.get(key) or view.coverages.remember(
            key, explanation.coverage(self.node_devices(demand, row))
        )

    def validate(
        self, spec: ClaimSpec, allocation: Allocation, row: int, budget: SearchBudget, seed: str = ""
    ) -> Allocation | str:
        """Check devices that the caller chose. Returns the completed allocation, or a message that says what is wrong.

        The allocation must not have been added to the index. Share IDs that the caller gave are kept, and the others
        are derived from `seed`. Raises the same errors as `demand`.
        """
        demand = self.demand((spec,))
        view, compiled = self._compile(demand, budget)
        node = view.node_sections(row)
        node_name = self._table.at(row).name
        return validation.validate(
            node.node_devices(demand, compiled), node.sections, allocation, node_name, seed, budget
        )

    def conflict(self, claim_key: str) -> str | None:
        """Why a claim can no longer have the devices allocated to it. None if it can, or if it has no allocation."""
        self._sync()
        if (allocation := self._allocations.get(claim_key)) is None:
            return None
        for result in allocation.results:
            if (why := why_result_conflicts(self._pools[result.driver, result.pool], claim_key, result)) is not None:
                return why
        return None

    def claims_in_pool(self, driver: str, pool: str) -> Collection[str]:
        """The keys of the claims whose allocation names the pool, sorted."""
        return sorted(found.claims) if (found := self._pools.get((driver, pool))) is not None else ()

    def slices_on(self, node_name: str) -> list[ResourceSlice]:
        """The slices that name the node, of every generation, sorted by name."""
        return [resource_slice for _, resource_slice in sorted(self._slices_by_node.get(node_name, {}).items())]

    def pools_at(self, row: int) -> list[PoolKey]:
        """The pools that reach a node, sorted."""
        self._sync()
        sections = self._local_pools.sections(row)
        if self._groups.pools:
            sections += self._groups.sections(self._groups.group_of_row.item(row))
        return sorted((section.pool.driver, section.pool.name) for section in sections)

    def nodes_reaching(self, pools: Collection[PoolKey]) -> set[str]:
        """The names of the nodes that can use devices of any of these pools."""
        self._sync()
        found = [self._pools[key] for key in pools if key in self._pools]
        names = {pool.node for pool in found if pool.node}
        if shared := {pool for pool in found if pool.shared}:
            rows = self._table.alive.nonzero()[0]
            group_by_row = dict(zip(rows.tolist(), self._groups.group_of_row[rows].tolist(), strict=True))
            sections = {group: self._groups.sections(group) for group in set(group_by_row.values())}
            reaching = {group for group in sections if any(section.pool in shared for section in sections[group])}
            names.update(self._table.at(row).name for row, group in group_by_row.items() if group in reaching)
        return names

    def shared_pools(self) -> list[PoolKey]:
        """The pools that may reach more than one node, sorted."""
        self._sync()
        return sorted({(pool.driver, pool.name) for pools in self._groups.pools.values() for pool in pools})

    def is_shared(self, driver: str, pool: str) -> bool:
        self._sync()
        return (found := self._pools.get((driver, pool))) is not None and found.shared

    def pool_status(self, driver: str, pool: str) -> tuple[str, str]:
        """The node that a published pool belongs to, and why the pool is unusable. Either may be empty."""
        self._sync()
        found = self._pools[driver, pool]
        return found.node, "" if found.health is PoolHealth.USABLE else view_of(found).problem

    def view(self, driver: str, pool: str) -> PoolView | None:
        """A description of the pool, which is cached until the pool changes. None if no slice names the pool."""
        self._sync()
        found = self._pools.get((driver, pool))
        if found is None or not found.slices:
            return None
        if found.node and found.skips_node_operations:
            # This depends on the node as well, so it is not cached.
            return view_of(found, self._local_pools.can_skip(found.node))
        if found not in self._pool_views:
            self._pool_views[found] = view_of(found)
        return self._pool_views[found]

    def _compile(self, demand: DeviceDemand, budget: SearchBudget = _UNLIMITED) -> tuple[AttributeView, CompiledDemand]:
        """The up-to-date view for the attributes that the demand reads, and the demand compiled for that view."""
        cursor = self._table.changes.cursor
        if self._last_compiled is not None:
            last_demand, last_cursor, result = self._last_compiled
            if last_demand is demand and last_cursor == cursor:
                return result
        self._sync()
        view = self._attribute_views.get(demand.attributes_read)
        if view is not None:
            view.refresh()
        expected_size = _VIEW_SIZE_FACTOR * (self._device_count + self._table.size)
        if view is None or view.size > expected_size + _VIEW_SIZE_ALLOWANCE:
            view = AttributeView(demand.attributes_read, self._features, self._local_pools, self._groups)
            self._attribute_views.remember(demand.attributes_read, view)
            view.refresh()
        result = (view, view.compile(demand, budget))
        self._last_compiled = (demand, cursor, result)
        return result

    def _sync(self) -> None:
        """Rebuild the stale pools, and catch up with changes to the nodes."""
        if self._stale:
            for pool in list(self._stale):
                self._rebuild(pool)
        self._local_pools.sync()
        if self._groups.pools:
            self._groups.sync()

    def _get_or_create_pool(self, driver: str, name: str) -> ResourcePool:
        if (pool := self._pools.get((driver, name))) is None:
            pool = self._pools[driver, name] = ResourcePool(driver, name, self._taint_rules)
        return pool

    def _delete_pool_if_unused(self, pool: ResourcePool) -> None:
        if not pool.slices and not pool.claims:
            self._stale.discard(pool)
            del self._pools[pool.driver, pool.name]

    def _invalidate(self, pool: ResourcePool) -> None:
        """Mark a pool as stale, and take it away from its nodes until it is rebuilt."""
        if pool in self._stale:
            return
        self._stale.add(pool)
        self._pool_views.pop(pool, None)
        self._last_compiled = None
        self._device_count -= len(pool.devices)
        self._taking_node_resources.discard(pool)
        if pool.node:
            self._local_pools.remove(pool)
        elif pool.shared:
            self._groups.remove(pool)

    def _rebuild(self, pool: ResourcePool) -> None:
        self._stale.remove(pool)
        pool.rebuild(self._features)
        self._device_count += len(pool.devices)
        if pool.takes_node_resources:
            self._taking_node_resources.add(pool)
        if pool.node:
            self._local_pools.add(pool)
        elif pool.shared:
            self._groups.add(pool)
        self._delete_pool_if_unused(pool)

    def _invalidate_tainted_by(self, rule: DeviceTaintRule) -> None:
        """Invalidate every pool whose devices the rule might taint."""
        if not rule.selects:
            return
        if rule.driver is not None and rule.pool is not None:
            if (pool := self._pools.get((rule.driver, rule.pool))) is not None:
                self._invalidate(pool)
            return
        for pool in self._pools.values():
            if rule.driver in (None, pool.driver) and rule.pool in (None, pool.name):
                self._invalidate(pool)

    def _update_usage(self, pool: ResourcePool, result: DeviceResult) -> None:
        """Pass a change in a device's holders on to the nodes that reach it."""
        if pool in self._stale:
            return
        device = pool.devices.get(result.device)
        if result.unsupported or (device is not None and marks_neighbours(device)):
            self._invalidate(pool)
            return
        self._pool_views.pop(pool, None)
        self._last_compiled = None
        sections = pool.update_usage(result.device)
        if pool.node:
            self._local_pools.mark_changed(pool.node)
            return
        for section in sections:
            for group in section.groups:
                self._groups.log.note(group)
