"""The cluster's devices as seen by all the demands that read the same attributes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

import numpy as np

from moorage_server.model.budget import Budget
from moorage_server.model.caching import BoundedCache
from moorage_server.model.features import Features
from moorage_server.model.statistics import Statistics
from moorage_server.plugins.dra.allocator.build_problem import NodeDevices
from moorage_server.plugins.dra.allocator.choice import Outcome
from moorage_server.plugins.dra.allocator.demand import DeviceDemand, Focus, SubRequest
from moorage_server.plugins.dra.allocator.pools import Section
from moorage_server.plugins.dra.allocator.projection import DeviceFilter, Inventory, Numbering, Projection
from moorage_server.plugins.dra.allocator.stock import Health
from moorage_server.plugins.dra.index.columns import NOTHING, SiteState, StateColumn, Tally, as_float
from moorage_server.plugins.dra.index.sites import RowSites, ZoneSites
from moorage_server.plugins.dra.search import MAX_DEVICES_PER_CLAIM
from moorage_server.state.columns import Ids, Mask, resized


class Plan:
    """A demand reduced to its effect, so demands that differ only in wording share what is learnt."""

    __slots__ = ("failing", "refused", "risky", "sieves")

    def __init__(self, demand: DeviceDemand, sieves: tuple[DeviceFilter, ...]) -> None:
        self.sieves = sieves
        self.risky = any(sieves[want.index].can_fail or want.alternative.count is None for want in demand.subrequests)
        """False: no search can end in a fault."""
        self.failing: tuple[Hashable, bool] = (None, False)
        """What `may_fail` said, and when."""
        self.refused: BoundedCache[SiteState, Mask] = BoundedCache(8)
        """For a zone's state, the row states that were searched with it in vain."""


class Place:
    """One node's sections in Kubernetes' order, with their state."""

    __slots__ = ("inventories", "key", "own", "sections", "usages", "zone")

    def __init__(self, own: SiteState, zone: SiteState, sections: tuple[Section, ...]) -> None:
        self.own, self.zone, self.sections = own, zone, sections
        self.inventories, self.usages = own.inventories, own.usages
        self.key: Hashable = own
        """Equal for nodes on which a search goes the same way."""
        if zone is not NOTHING:
            order = tuple(sorted(range(len(sections)), key=lambda index: sections[index].order))
            inventories, usages = own.inventories + zone.inventories, own.usages + zone.usages
            self.sections = tuple([sections[index] for index in order])
            self.inventories = tuple([inventories[index] for index in order])
            self.usages = tuple([usages[index] for index in order])
            self.key = (own, zone, order)

    def scene(self, demand: DeviceDemand, plan: Plan) -> NodeDevices:
        return NodeDevices(demand, plan.sieves, self.inventories, self.usages)


class AttributeView:
    def __init__(self, focus: Focus, features: Features, rows: RowSites, zones: ZoneSites) -> None:
        self.outcomes: BoundedCache[Hashable, Outcome] = BoundedCache(16384)
        self.refusals: BoundedCache[Hashable, tuple[str, Statistics]] = BoundedCache(65536)
        self.coverages: BoundedCache[Hashable, tuple[float, float]] = BoundedCache(65536)
        self._features = features
        self._projection = Projection(focus, features)
        self._rows, self._zones = rows, zones
        self._own, self._zoned = StateColumn(rows), StateColumn(zones)
        self._numbering = Numbering(features)
        """Stays empty unless a shared pool has an attribute that constraints compare."""
        self._shared: BoundedCache[Section, Inventory] = BoundedCache(256)
        self._bound: BoundedCache[DeviceDemand, Plan] = BoundedCache(1024)
        self._plans: BoundedCache[Hashable, Plan] = BoundedCache(1024)
        self._tallies: BoundedCache[Hashable, Tally] = BoundedCache(256)
        self._profiles = 0

    @property
    def weight(self) -> int:
        """Roughly how many devices its tables describe, counting those that are out of date."""
        return self._own.weight + self._zoned.weight + 4 * self._projection.weight

    def refresh(self) -> None:
        """The sites must be in sync."""
        if self._zones.pools and self._zoned.cursor != self._zones.log.cursor:
            was_empty = not self._numbering
            self._zoned.refresh(self._zone_inventories)
            if was_empty and self._numbering:
                self._own.forget_inventories()
        if self._own.cursor != self._rows.log.cursor:
            self._own.refresh(self._row_inventories)
        if self._profiles != len(self._projection.examples):
            self._profiles = len(self._projection.examples)
            self._bound.clear()

    def plan(self, demand: DeviceDemand, budget: Budget) -> Plan:
        if (plan := self._bound.get(demand)) is None:
            sieves = tuple([self._projection.sieve(want, budget) for want in demand.subrequests])
            key = (demand.skeleton, sieves)
            plan = self._bound.remember(demand, self._plans.get(key) or self._plans.remember(key, Plan(demand, sieves)))
        return plan

    def place(self, row: int) -> Place:
        sections = self._rows.sections(row)
        if not self._zones.pools:
            return Place(self._own.at(row), NOTHING, sections)
        zone = self._zones.of_row.item(row)
        return Place(self._own.at(row), self._zoned.at(zone), sections + self._zones.sections(zone))

    def key(self, row: int) -> Hashable:
        """`place(row).key`, without making the place where that can be helped."""
        return self.place(row).key if self._zones.pools else self._own.at(row)

    def note_refusal(self, plan: Plan, place: Place) -> None:
        if plan.risky and place.zone is not NOTHING:
            return  # With the same pools in another order, the search might end in a fault instead.
        refused = plan.refused.get(place.zone)
        if refused is None or place.own.id >= len(refused) - 1:
            refused = resized(np.zeros(0, np.bool_) if refused is None else refused, 2 * len(self._own.states))
            plan.refused.remember(place.zone, refused)
        refused[place.own.id] = True

    def narrow(self, demand: DeviceDemand, plan: Plan, mask: Mask) -> None:
        if not (plan.risky and self.may_fail(demand, plan)):
            for ask in demand.requests:
                self._narrow_by_count(ask.subrequests, plan, mask)
        for zone, refused in plan.refused.items():
            # The last entry is never set: `note_refusal` leaves room, and ids beyond the end are clipped to it.
            hits = refused.take(self._own.ids, mode="clip")
            if self._zones.pools:
                hits &= self._zone_ids() == zone.id
            elif zone is not NOTHING:
                continue
            mask &= ~hits

    def kinds(self, demand: DeviceDemand, plan: Plan) -> Ids:
        own = self._own.ids
        if not self._zones.pools:
            return own
        zone = self._zone_ids()
        pairs = own.astype(np.int64) * len(self._zoned.states) + zone
        if (plan.risky or demand.prioritised) and not self._rows.drivers.keys().isdisjoint(self._zones.drivers):
            # How one driver's own and shared pools interleave depends on their names, and can change the outcome.
            both = np.flatnonzero((own != 0) & (zone != 0))
            pairs[both] = len(self._own.states) * len(self._zoned.states) + both
        if pairs.max(initial=0) >= 2**31:
            pairs = np.unique(pairs, return_inverse=True)[1]
        return pairs.astype(np.int32)

    def may_fail(self, demand: DeviceDemand, plan: Plan) -> bool:
        if not plan.risky:
            return False
        when = (self._rows.log.cursor, self._zones.log.cursor)
        if plan.failing[0] != when:
            plan.failing = (when, self._could_fault(demand, plan))
        return plan.failing[1]

    def _could_fault(self, demand: DeviceDemand, plan: Plan) -> bool:
        tiers = [[self._own.states[number] for number in np.unique(self._own.ids).tolist()]]
        if self._zones.pools:
            tiers.append([self._zoned.states[number] for number in np.unique(self._zone_ids()).tolist()])
        sizes: Counter[int] = Counter()
        for ask in demand.requests:
            counts = []
            for want in ask.subrequests:
                sieve = plan.sieves[want.index]
                if any(_endangers(state, want, sieve) for states in tiers for state in states):
                    return True
                most = (max((_selected(state, sieve) for state in states), default=0) for states in tiers)
                counts.append(want.alternative.count or sum(most))
            sizes[ask.claim] += min(counts, default=0)
        return max(sizes.values()) > MAX_DEVICES_PER_CLAIM

    def _narrow_by_count(self, wants: tuple[SubRequest, ...], plan: Plan, mask: Mask) -> None:
        possible: Mask | None = None
        for want in wants:
            if want.alternative.admin:
                return
            sieve, count = plan.sieves[want.index], want.alternative.count or 1
            if not want.capacity:
                enough = self._enough(sieve, count, None, 0.0)
            else:
                enough, *more = [
                    self._enough(sieve, count, name, as_float(asked.nanos)) for name, asked in want.capacity
                ]
                for other in more:
                    enough &= other
            possible = enough if possible is None else possible | enough
        if possible is not None:
            mask &= possible

    def _enough(self, sieve: DeviceFilter, count: int, capacity: str | None, amount: float) -> Mask:
        enough = self._tally(self._own, sieve, count, capacity) >= amount
        if self._zones.pools and (some := self._tally(self._zoned, sieve, 1, capacity) >= amount).any():
            zones = self._zones.of_row
            enough |= (self._tally(self._zoned, sieve, count, capacity) >= amount).take(zones)
            if count > 1:
                enough |= some.take(zones) & (self._tally(self._own, sieve, 1, capacity) >= amount)
        return enough

    def _tally(
        self, column: StateColumn, sieve: DeviceFilter, count: int, capacity: str | None
    ) -> np.typing.NDArray[np.float64]:
        key = (column, sieve, count, capacity)
        return (self._tallies.get(key) or self._tallies.remember(key, Tally(*key))).values()

    def _zone_ids(self) -> Ids:
        return self._zoned.ids.take(self._zones.of_row)

    def _row_inventories(self, sections: tuple[Section, ...]) -> tuple[Inventory, ...]:
        # Numbered afresh on each node, values such as a parent GPU's UUID do not set nodes apart.
        numbering = self._numbering or Numbering(self._features)
        return tuple([self._projection.inventory(section, numbering) for section in sections])

    def _zone_inventories(self, sections: tuple[Section, ...]) -> tuple[Inventory, ...]:
        return tuple(
            self._shared.get(each) or self._shared.remember(each, self._projection.inventory(each, self._numbering))
            for each in sections
        )


def _endangers(state: SiteState, want: SubRequest, sieve: DeviceFilter) -> bool:
    everything = want.alternative.count is None
    for inventory, usage in zip(state.inventories, state.usages, strict=True):
        sifted = sieve[inventory]
        if sifted.failed & (usage.frame.everything if everything or want.alternative.admin else usage.free):
            return True
        if everything and (usage.frame.health is not Health.USABLE or (want.constraints and sifted.selected)):
            return True
    return False


def _selected(state: SiteState, sieve: DeviceFilter) -> int:
    return sum(sieve[inventory].selected.bit_count() for inventory in state.inventories)
