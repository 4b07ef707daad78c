"""A replica's devices: what is published, what claims hold, and where a demand can be met."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from moorage_server.model.base import Value
from moorage_server.model.budget import Budget
from moorage_server.model.caching import BoundedCache
from moorage_server.model.claims import Allocation, ClaimSpec, DeviceClass
from moorage_server.model.features import Features
from moorage_server.model.policy import Policy
from moorage_server.model.reasons import CannotEvaluate, RequestFunnel
from moorage_server.model.slices import DeviceTaintRule, ResourceSlice
from moorage_server.model.statistics import Statistics
from moorage_server.plugins.dra.allocator import explanation, validation
from moorage_server.plugins.dra.allocator.build_problem import NodeDevices
from moorage_server.plugins.dra.allocator.choice import Chosen, Fault, choose, packing_order, preferred_order
from moorage_server.plugins.dra.allocator.demand import DeviceDemand, Focus, build_demand
from moorage_server.plugins.dra.allocator.pools import Pool, Section
from moorage_server.plugins.dra.allocator.results import write_allocations
from moorage_server.plugins.dra.allocator.stock import Health
from moorage_server.plugins.dra.allocator.taint_rules import TaintRules
from moorage_server.plugins.dra.allocator.views import PoolView, conflict_of, view_of
from moorage_server.plugins.dra.conflict_keys import pool_key
from moorage_server.plugins.dra.index.attribute_view import AttributeView, Plan
from moorage_server.plugins.dra.index.sites import RowSites, ZoneSites
from moorage_server.state.columns import Ids, Mask
from moorage_server.state.conflict_keys import CONFIGURATION, WriteSet, node_key
from moorage_server.state.index import Index
from moorage_server.state.node_masks import NodeMasks
from moorage_server.state.node_table import NodeTable
from moorage_server.state.records import Settings

PoolKey = tuple[str, str]
"""A driver and the name of one of its pools."""

_EAGER_SLICES = 2
_SPARE_WEIGHT = 500_000
_UNLIMITED = Budget()


class Found(Value, frozen=True):
    ranks: tuple[int, ...]
    """For each request of each claim in turn, the index of the alternative that was chosen."""
    statistics: Statistics
    row: int
    chosen: Chosen
    sections: tuple[Section, ...]


class NotFound(Value, frozen=True):
    statistics: Statistics
    problem: str = ""
    """Set if an invalid pool reaches the node."""


class DeviceIndex(Index):
    """Answers depend only on the current objects and charges. Rows passed in must have a node."""

    record_types = (DeviceClass, DeviceTaintRule, ResourceSlice, Settings)

    def __init__(self, table: NodeTable, masks: NodeMasks) -> None:
        self._table = table
        self._features = Features()
        self._classes: dict[str, DeviceClass] = {}
        self._rules = TaintRules(self._classes)
        self._pools: dict[PoolKey, Pool] = {}
        self._stale: set[Pool] = set()
        """Pools that are off the sites until they are rebuilt."""
        self._device_count = 0
        self._slices: dict[str, dict[str, ResourceSlice]] = {}
        self._charges: dict[str, Allocation] = {}
        self._rows = RowSites(table)
        self._zones = ZoneSites(table, masks)
        self._demands: BoundedCache[tuple[ClaimSpec, ...], DeviceDemand] = BoundedCache(1024)
        self._lenses: BoundedCache[Focus, AttributeView] = BoundedCache(32)
        self._views: dict[Pool, PoolView] = {}
        self._current: tuple[DeviceDemand, int, tuple[AttributeView, Plan]] | None = None
        """The last demand's lens and plan, until the book or the table changes."""

    @property
    def classes(self) -> Mapping[str, DeviceClass]:
        return self._classes

    @property
    def has_shared_pools(self) -> bool:
        self._sync()
        return bool(self._zones.pools)

    def put(self, old: Any, new: Any) -> None:
        match new or old:
            case ResourceSlice():
                self._put_slice(old, new)
            case DeviceClass():
                self._put_class(old, new)
            case DeviceTaintRule():
                self._put_taint_rule(old, new)
            case Settings():
                self.set_features(new.features if new else Features())

    def conflict_keys(self, old: Any, new: Any, write_set: WriteSet) -> None:
        if not isinstance(new or old, ResourceSlice):
            write_set.announced.add(CONFIGURATION)
            return
        for resource_slice in filter(None, (old, new)):
            write_set.checked.add(pool_key(resource_slice.driver, resource_slice.pool))
            # Allocation mode All depends on every pool that reaches a node, including those it takes nothing from.
            if resource_slice.reach and resource_slice.reach.node:
                write_set.checked.add(node_key(resource_slice.reach.node))
            else:
                write_set.announced.add(CONFIGURATION)

    def set_features(self, features: Features) -> None:
        if features != self._features:
            self._features, self._current = features, None
            self._demands.clear()
            self._lenses.clear()
            for pool in self._pools.values():
                self._withdraw(pool)

    def _put_class(self, old: DeviceClass | None, new: DeviceClass | None) -> None:
        if old is not None:
            del self._classes[old.meta.name]
            self._demands.clear()
        if new is not None:
            self._classes[new.meta.name] = new
        for name in {each.meta.name for each in (old, new) if each is not None}:
            for rule in self._rules.naming_class(name):
                self._withdraw_tainted_by(rule)

    def _put_taint_rule(self, old: DeviceTaintRule | None, new: DeviceTaintRule | None) -> None:
        self._rules.put(old, new)
        for rule in (old, new):
            if rule is not None:
                self._withdraw_tainted_by(rule)

    def _put_slice(self, old: ResourceSlice | None, new: ResourceSlice | None) -> None:
        touched = []
        if old is not None:
            touched.append(pool := self._pools[old.driver, old.pool])
            del pool.slices[old.meta.name]
            if old.reach is not None and old.reach.node:
                del self._slices[old.reach.node][old.meta.name]
                if not self._slices[old.reach.node]:
                    del self._slices[old.reach.node]
        if new is not None:
            touched.append(pool := self._open_pool(new.driver, new.pool))
            pool.slices[new.meta.name] = new
            if new.reach is not None and new.reach.node:
                self._slices.setdefault(new.reach.node, {})[new.meta.name] = new
        for pool in dict.fromkeys(touched):
            self._withdraw(pool)
            # Rebuilding a pool for each of its many slices would make loading it quadratic.
            if len(pool.slices) <= _EAGER_SLICES:
                self._restore(pool)

    def charge(self, claim_key: str, allocation: Allocation) -> None:
        """Replaces what the claim was charged before, if anything."""
        if claim_key in self._charges:
            self.refund(claim_key)
        self._charges[claim_key] = allocation
        for result in allocation.results:
            pool = self._open_pool(result.driver, result.pool)
            pool.claims.add(claim_key)
            if not result.admin:
                pool.holders.setdefault(result.device, []).append((claim_key, result))
                self._recount(pool, result.device)

    def refund(self, claim_key: str) -> None:
        """Does nothing for a claim that is not charged."""
        if (allocation := self._charges.pop(claim_key, None)) is None:
            return
        held = [(self._pools[result.driver, result.pool], result) for result in allocation.results]
        for pool, result in held:
            if not result.admin:
                pool.holders[result.device].remove((claim_key, result))
                if not pool.holders[result.device]:
                    del pool.holders[result.device]
                self._recount(pool, result.device)
        for pool in {pool for pool, _ in held}:
            pool.claims.remove(claim_key)
            self._close_pool_if_unused(pool)

    def demand(self, specs: tuple[ClaimSpec, ...]) -> DeviceDemand:
        """Claims to allocate together on one node. Ask again after a class or the features change.

        Raises Unplaceable for a missing class, and Unjudgeable for a claim that cannot be evaluated.
        """
        return self._demands.get(specs) or self._demands.remember(
            specs, build_demand(specs, self._classes, self._features)
        )

    def prepare(self, demand: DeviceDemand, budget: Budget) -> None:
        """Run the demand's selectors on every distinct device, which the calls without a budget would do unchecked.

        Raises OutOfTime. That takes a selector which reads something unique, such as a UUID, in a large cluster.
        """
        self._focus(demand, budget)

    def narrow(self, demand: DeviceDemand, mask: Mask) -> None:
        """Clear rows on which `search` is known to give NotFound. Which ones are known depends on earlier searches."""
        lens, plan = self._focus(demand)
        lens.narrow(demand, plan, mask)

    def search(
        self, demand: DeviceDemand, row: int, policy: Policy, budget: Budget, prefer: tuple[int, ...] = ()
    ) -> Found | NotFound:
        """Raises Unjudgeable where Kubernetes reports an error, and OutOfTime.

        `prefer` overrides the policy: it lists devices to try first, by position through the sections of `scene`.
        """
        lens, plan = self._focus(demand, budget)
        place = lens.place(row)
        packs = policy is not Policy.SPREAD
        key = (plan, place.key, prefer or packs)
        if (outcome := lens.outcomes.get(key)) is None:
            scene = place.scene(demand, plan)
            order = preferred_order(scene, prefer) if prefer else packing_order(scene) if packs else None
            outcome = lens.outcomes.remember(key, choose(scene, order, budget))
        if isinstance(outcome, Chosen):
            return Found(outcome.ranks, outcome.statistics, row, outcome, place.sections)
        if isinstance(outcome, Fault):
            raise CannotEvaluate(f"on node {self._table.at(row).name}, {outcome.describe(demand, place.sections)}")
        lens.note_refusal(plan, place)
        invalid = [section.problem for section in place.sections if section.frame.health is Health.INVALID]
        return NotFound(outcome.statistics, "; ".join(invalid))

    def kinds(self, demand: DeviceDemand) -> Ids:
        """Rows with equal ids give the same verdict and ranks. Read-only, and good until the next change.

        The numbers themselves, and their order, depend on the replica's past.
        """
        lens, plan = self._focus(demand)
        return lens.kinds(demand, plan)

    def twins(self, demand: DeviceDemand, row: int) -> Mask:
        kinds = self.kinds(demand)
        twins: Mask = kinds == kinds[row]
        return twins

    def may_fail(self, demand: DeviceDemand) -> bool:
        """False: no search for this demand raises Unjudgeable, on any node."""
        lens, plan = self._focus(demand)
        return lens.may_fail(demand, plan)

    def node_devices(self, demand: DeviceDemand, row: int) -> NodeDevices:
        """The node's devices without their names, for a policy to score. Rows of one kind have the same ones."""
        lens, plan = self._focus(demand)
        return lens.place(row).scene(demand, plan)

    def sections(self, demand: DeviceDemand, row: int) -> tuple[Section, ...]:
        """Those of `scene`, with their names."""
        return self._focus(demand)[0].place(row).sections

    def own_sites(self) -> RowSites:
        """The pools that are one node's alone. Read-only, and good until the next change."""
        self._sync()
        return self._rows

    def allocations(self, demand: DeviceDemand, row: int, found: Found, seed: str) -> tuple[Allocation, ...]:
        """One for each spec. `found` must come from a search of this very row, not of a twin."""
        if found.row != row:
            raise ValueError(f"the devices were found on row {found.row}, not on row {row}")
        return write_allocations(demand, found.chosen, found.sections, self._table.at(row).name, seed)

    def explain(
        self, demand: DeviceDemand, row: int, claim_keys: Sequence[str], budget: Budget
    ) -> tuple[str, tuple[RequestFunnel, ...]]:
        """Why a node does not fit. When the budget runs out the sentence is less sharp, and still true."""
        lens, plan = self._focus(demand)
        place = lens.place(row)
        return explanation.explain(place.scene(demand, plan), place.sections, claim_keys, budget)

    def refusal(self, demand: DeviceDemand, row: int, policy: Policy, budget: Budget) -> tuple[str, Statistics]:
        """Why a node does not fit, as a phrase after a plural count; empty if it does. Raises as `search` does."""
        lens, _ = self._focus(demand)
        key = (demand, lens.key(row), policy is Policy.SPREAD)
        if (known := lens.refusals.get(key)) is not None:
            return known
        found = self.search(demand, row, policy, budget)
        if isinstance(found, Found):
            return "", found.statistics
        return lens.refusals.remember(key, (explanation.short_cause(self.node_devices(demand, row)), found.statistics))

    def coverage(self, demand: DeviceDemand, row: int) -> tuple[float, float]:
        """See `explanation.coverage`. The same for rows of one kind."""
        lens, plan = self._focus(demand)
        key = (plan, lens.key(row))
        return lens.coverages.get(key) or lens.coverages.remember(
            key, explanation.coverage(self.node_devices(demand, row))
        )

    def validate(
        self, spec: ClaimSpec, allocation: Allocation, row: int, budget: Budget, seed: str = ""
    ) -> Allocation | str:
        """Complete an allocation that is not charged, or say why it cannot be had. Raises as `demand` does.

        Share IDs that the caller gave are kept, and the others come from the seed.
        """
        demand = self.demand((spec,))
        lens, plan = self._focus(demand, budget)
        place = lens.place(row)
        node = self._table.at(row).name
        return validation.validate(place.scene(demand, plan), place.sections, allocation, node, seed, budget)

    def conflict(self, claim_key: str) -> str | None:
        """Why a charged claim's allocation no longer stands. None if it does, or if the claim is not charged."""
        self._sync()
        allocation = self._charges.get(claim_key)
        for result in allocation.results if allocation is not None else ():
            if (why := conflict_of(self._pools[result.driver, result.pool], claim_key, result)) is not None:
                return why
        return None

    def claims_in_pool(self, driver: str, pool: str) -> Collection[str]:
        """The charged claims that name the pool, sorted."""
        return sorted(found.claims) if (found := self._pools.get((driver, pool))) is not None else ()

    def slices_on(self, node_name: str) -> list[ResourceSlice]:
        """The slices that name the node, of every generation, sorted by name."""
        return [each for _, each in sorted(self._slices.get(node_name, {}).items())]

    def pools_at(self, row: int) -> list[PoolKey]:
        """The pools that reach a node, sorted."""
        self._sync()
        sections = self._rows.sections(row)
        if self._zones.pools:
            sections += self._zones.sections(self._zones.of_row.item(row))
        return sorted((section.pool.driver, section.pool.name) for section in sections)

    def shared_pools(self) -> list[PoolKey]:
        """The pools that are not one named node's alone, sorted."""
        self._sync()
        return sorted({(pool.driver, pool.name) for pools in self._zones.pools.values() for pool in pools})

    def is_shared(self, driver: str, pool: str) -> bool:
        self._sync()
        return (found := self._pools.get((driver, pool))) is not None and found.shared

    def standing(self, driver: str, pool: str) -> tuple[str, str]:
        """The one node that a published pool belongs to, if any, and why the pool is unusable, if it is."""
        self._sync()
        found = self._pools[driver, pool]
        return found.node, "" if found.health is Health.USABLE else view_of(found).problem

    def view(self, driver: str, pool: str) -> PoolView | None:
        """None if no slice names the pool. The view is kept until the pool changes."""
        self._sync()
        found = self._pools.get((driver, pool))
        if found is None or not found.slices:
            return None
        if found not in self._views:
            self._views[found] = view_of(found)
        return self._views[found]

    def _focus(self, demand: DeviceDemand, budget: Budget = _UNLIMITED) -> tuple[AttributeView, Plan]:
        current, cursor = self._current, self._table.changes.cursor
        if current is not None and current[0] is demand and current[1] == cursor:
            return current[2]
        self._sync()
        lens = self._lenses.get(demand.focus)
        if lens is not None:
            lens.refresh()
        if lens is None or lens.weight > _SPARE_WEIGHT + 16 * (self._device_count + self._table.size):
            lens = self._lenses.remember(
                demand.focus, AttributeView(demand.focus, self._features, self._rows, self._zones)
            )
            lens.refresh()
        self._current = (demand, cursor, (lens, lens.plan(demand, budget)))
        return self._current[2]

    def _sync(self) -> None:
        if self._stale:
            for pool in list(self._stale):
                self._restore(pool)
        self._rows.sync()
        if self._zones.pools:
            self._zones.sync()

    def _open_pool(self, driver: str, name: str) -> Pool:
        if (pool := self._pools.get((driver, name))) is None:
            pool = self._pools[driver, name] = Pool(driver, name, self._rules)
        return pool

    def _close_pool_if_unused(self, pool: Pool) -> None:
        if not pool.slices and not pool.claims:
            self._stale.discard(pool)
            del self._pools[pool.driver, pool.name]

    def _withdraw(self, pool: Pool) -> None:
        if pool in self._stale:
            return
        self._stale.add(pool)
        self._views.pop(pool, None)
        self._current = None
        self._device_count -= len(pool.devices)
        if pool.node:
            self._rows.remove(pool)
        elif pool.shared:
            self._zones.remove(pool)

    def _restore(self, pool: Pool) -> None:
        self._stale.remove(pool)
        pool.rebuild(self._features)
        self._device_count += len(pool.devices)
        if pool.node:
            self._rows.add(pool)
        elif pool.shared:
            self._zones.add(pool)
        self._close_pool_if_unused(pool)

    def _withdraw_tainted_by(self, rule: DeviceTaintRule) -> None:
        if rule.driver is not None and rule.pool is not None:
            pools = [pool] if (pool := self._pools.get((rule.driver, rule.pool))) is not None else []
        else:
            pools = [each for each in self._pools.values() if rule.driver in (None, each.driver)]
        for pool in pools if rule.selects else ():
            if rule.pool in (None, pool.name):
                self._withdraw(pool)

    def _recount(self, pool: Pool, device: str) -> None:
        if pool in self._stale:
            return
        self._views.pop(pool, None)
        self._current = None
        sections = pool.recount(device)
        if pool.node:
            self._rows.note(pool.node)
            return
        for section in sections:
            for zone in section.zones:
                self._zones.log.note(zone)
