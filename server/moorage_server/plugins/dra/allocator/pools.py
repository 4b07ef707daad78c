"""Resource pools: what their slices publish, and what claims hold of it."""

from __future__ import annotations

from moorage_server.model.claims import DeviceResult
from moorage_server.model.features import Feature, Features
from moorage_server.model.selectors import Taint
from moorage_server.model.slices import Device, Reach, ResourceSlice
from moorage_server.plugins.dra.allocator.stock import LARGE_FRAME, Form, Health, Usage, form_of, frame_of, usage_of
from moorage_server.plugins.dra.allocator.taint_rules import TaintRules

CounterKey = tuple[str, str]
"""A counter set and one of its counters."""
Listing = list[tuple[int, Device, Reach]]
"""Devices, each with its place in the pool's order and the nodes that it reaches."""


class Pool:
    """`rebuild` must follow a change to `slices`, the features or the taint rules before anything else is read."""

    def __init__(self, driver: str, name: str, rules: TaintRules) -> None:
        self.driver = driver
        self.name = name
        self.slices: dict[str, ResourceSlice] = {}
        """Of every generation, by name."""
        self.claims: set[str] = set()
        """The keys of the charged claims that name this pool, with admin access or without."""
        self.holders: dict[str, list[tuple[str, DeviceResult]]] = {}
        """By device, published or not. Admin access holds nothing."""
        self.features = Features()
        self.generation = 0
        self.health = Health.USABLE
        self.problem = ""
        """Why it is not usable."""
        self.devices: dict[str, Device] = {}
        """Those of the newest generation, and of any older one that a node may still use."""
        self.totals: dict[CounterKey, int] = {}
        self.drawn: dict[CounterKey, int] = {}
        self.drawn_by: dict[str, dict[CounterKey, int]] = {}
        self.overdrawn: set[CounterKey] = set()
        self.by_reach: dict[Reach, Listing] = {}
        self.node = ""
        """Set if the pool reaches one node alone, by name."""
        self.sections: dict[frozenset[Reach], Section] = {}
        self._rules = rules
        self._lingering: list[ResourceSlice] = []
        """Slices of all generations, if an older one may still count somewhere: see `_older_listing`."""

    @property
    def label(self) -> str:
        return f"{self.driver}/{self.name}"

    @property
    def shared(self) -> bool:
        """Whether it may reach several nodes."""
        return bool(self.by_reach) and not self.node

    def rebuild(self, features: Features) -> None:
        self.features = features
        self.generation = max([each.generation for each in self.slices.values()], default=0)
        newest = [each for _, each in sorted(self.slices.items()) if each.generation == self.generation]
        seen = newest
        if not features.on(Feature.PARTITIONABLE_DEVICES):
            seen = [each for each in newest if each.reach is not None and not each.counter_sets]
        flaw = self._index(seen)
        self.health, self.problem = Health.USABLE, ""
        if counts := [each.slice_count for each in newest if each.slice_count != len(newest)]:
            self.health = Health.INCOMPLETE
            self.problem = f"pool {self.label} is incomplete: it has {len(newest)} of {counts[0]} slices"
        elif flaw:
            self.health, self.problem = Health.INVALID, f"pool {self.label} is invalid: {flaw}"
        # A sound pool reaches only as far as its devices, whatever the slices with its counters say.
        if self.problem or not self.by_reach:
            for each in seen:
                if each.reach is not None:
                    self.by_reach.setdefault(each.reach, [])
        self._find_lingering(newest)
        self.node = next(iter(self.by_reach)).node if len(self.by_reach) == 1 else ""
        self.sections, self.drawn, self.drawn_by, self.overdrawn = {}, {}, {}, set()
        for name in self.holders:
            self._redraw(name)

    def section(self, reaches: frozenset[Reach]) -> Section:
        """What a node sees if it meets just these of the pool's reaches."""
        if (section := self.sections.get(reaches)) is None:
            listed = [entry for reach in reaches for entry in self.by_reach[reach]]
            if len(reaches) > 1:
                listed.sort(key=lambda entry: entry[0])
            older = self._older_listing(reaches)
            section = Section(self, listed, self.health, self.problem) if older is None else Section(self, older)
            self.sections[reaches] = section
        return section

    def taints(self, device: Device) -> tuple[Taint, ...]:
        if self.features.disabled and not self.features.on(Feature.DEVICE_TAINTS):
            return ()
        return device.taints + self._rules.added(self.driver, self.name, device, self.features)

    def is_exclusive(self, result: DeviceResult) -> bool:
        return not result.share_id or not self.features.on(Feature.CONSUMABLE_CAPACITY)

    def consumed(self, name: str) -> dict[str, int]:
        """What shares have taken of a device's capacities."""
        amounts: dict[str, int] = {}
        for _, result in self.holders.get(name, ()):
            for capacity, amount in result.consumed:
                amounts[capacity] = amounts.get(capacity, 0) + max(amount, 0)
        return amounts

    def recount(self, name: str) -> list[Section]:
        """Follow a change to a device's holders. Returns the sections whose usage changed."""
        was_overdrawn = bool(self.overdrawn)
        counters = self._redraw(name) if self.totals else []
        changed = []
        for section in self.sections.values():
            if name in section.index:
                section.recount(name)
            elif was_overdrawn == bool(self.overdrawn) and section.counters.keys().isdisjoint(counters):
                continue
            section.forget_usage()
            changed.append(section)
        return changed

    def _index(self, slices: list[ResourceSlice]) -> str:
        """List the devices and counters. Returns what makes the pool invalid for every node, if anything."""
        self.devices, self.totals, self.by_reach = {}, {}, {}
        flaws, sets, position = [], set(), 0
        for each in slices:
            for set_name, counters in each.counter_sets:
                if set_name in sets:
                    flaws.append(f"counter set {set_name} is published twice")
                sets.add(set_name)
                self.totals.update({(set_name, counter): total for counter, total in counters})
        partitionable = self.features.on(Feature.PARTITIONABLE_DEVICES)
        for each in slices:
            for device in each.devices:
                # Without counters, a repeated name spoils only the nodes that see both: see Section.
                if device.name not in self.devices:
                    self.devices[device.name] = device
                elif sets:
                    flaws.append(f"device {device.name} is published twice")
                if device.consumes and partitionable and (flaw := self._unknown_counter(device, sets)):
                    flaws.append(flaw)
                if (reach := each.reach or device.reach) is not None:
                    self.by_reach.setdefault(reach, []).append((position, device, reach))
                    position += 1
        return flaws[0] if flaws else ""

    def _find_lingering(self, newest: list[ResourceSlice]) -> None:
        self._lingering = []
        if len(newest) == len(self.slices):
            return
        slices = [each for _, each in sorted(self.slices.items())]
        if any(each.counter_sets or each.reach is None for each in slices):
            return
        current = {each.reach for each in newest}
        if all(each.reach in current for each in slices):
            return
        self._lingering = slices
        for each in slices:
            assert each.reach is not None
            self.by_reach.setdefault(each.reach, [])
            for device in each.devices:
                self.devices.setdefault(device.name, device)

    def _older_listing(self, reaches: frozenset[Reach]) -> Listing | None:
        """As in Kubernetes, a node that sees all of an older generation, and nothing newer, still uses the older one.

        None if the newest generation is the one that counts.
        """
        seen = [each for each in self._lingering if each.reach in reaches]
        generation = max([each.generation for each in seen], default=self.generation)
        if generation == self.generation:
            return None
        seen = [each for each in seen if each.generation == generation]
        devices = [(device, each.reach) for each in seen for device in each.devices if each.reach is not None]
        if any(each.slice_count != len(seen) for each in seen) or any(device.consumes for device, _ in devices):
            return []
        return [(position, device, reach) for position, (device, reach) in enumerate(devices)]

    def _unknown_counter(self, device: Device, sets: set[str]) -> str:
        for set_name, counters in device.consumes:
            if set_name not in sets:
                return f"device {device.name} consumes counter set {set_name}, which is not published"
            for counter, _ in counters:
                if (set_name, counter) not in self.totals:
                    return f"device {device.name} consumes counter {counter}, which counter set {set_name} lacks"
        return ""

    def _redraw(self, name: str) -> list[CounterKey]:
        """Charge a device's counters once, at the most that its slice or any holder says. Returns those touched."""
        before = self.drawn_by.pop(name, {})
        after: dict[CounterKey, int] = {}
        if holders := self.holders.get(name):
            if (device := self.devices.get(name)) is not None:
                after = {(owner, counter): n for owner, counters in device.consumes for counter, n in counters}
            for _, result in holders:
                for owner, counter, amount in result.counters or ():
                    if amount > after.get((owner, counter), 0):
                        after[owner, counter] = amount
            self.drawn_by[name] = after
        touched = [key for key in before | after if key in self.totals]
        for key in touched:
            drawn = self.drawn[key] = self.drawn.get(key, 0) + after.get(key, 0) - before.get(key, 0)
            if drawn > max(self.totals[key], 0):
                self.overdrawn.add(key)
            else:
                self.overdrawn.discard(key)
        return touched


class Section:
    """The devices of one pool that reach some node, with their names."""

    __slots__ = (
        "_consumed",
        "_shared",
        "_taken",
        "_usage",
        "counters",
        "devices",
        "frame",
        "index",
        "order",
        "pool",
        "problem",
        "reaches",
        "zones",
    )

    def __init__(self, pool: Pool, listed: Listing, health: Health = Health.USABLE, problem: str = "") -> None:
        self.pool = pool
        self.problem = problem
        self.index = {device.name: index for index, (_, device, _) in enumerate(listed)}
        if not self.problem and len(self.index) < len(listed):
            name = next(each.name for index, (_, each, _) in enumerate(listed) if self.index[each.name] != index)
            health, self.problem = Health.INVALID, f"pool {pool.label} is invalid: device {name} is published twice"
        if self.problem:
            listed, self.index = [], {}
        self.devices = [device for _, device, _ in listed]
        self.reaches = [reach for _, _, reach in listed]
        self.zones: set[int] = set()
        """Who to tell when the usage of a shared pool's section changes."""

        sets: dict[str, int] = {}
        for device in self.devices if pool.totals else ():
            for set_name, _ in device.consumes:
                sets.setdefault(set_name, len(sets))
        self.counters = {key: number for number, key in enumerate(key for key in pool.totals if key[0] in sets)}
        totals = tuple([(sets[key[0]], pool.totals[key]) for key in self.counters])
        late = any(device.binding_conditions for device in self.devices)
        self.frame = frame_of(pool.driver, health, late, self._forms(), totals)
        self.order = (late, pool.driver, pool.name)

        self._taken = self._shared = 0
        self._consumed: dict[int, tuple[int, ...]] = {}
        self._usage: Usage | None = None
        for name in pool.holders.keys() & self.index.keys():
            self.recount(name)

    def label(self, index: int) -> str:
        return f"{self.pool.label}/{self.devices[index].name}"

    def usage(self) -> Usage:
        if self._usage is None:
            pool = self.pool
            left = tuple([pool.totals[key] - pool.drawn.get(key, 0) for key in self.counters]) if self.counters else ()
            consumed = tuple(sorted(self._consumed.items())) if self._consumed else ()
            # Large usages seldom repeat, and would make the cache heavy.
            build = Usage if len(self.devices) > LARGE_FRAME else usage_of
            self._usage = build(self.frame, self._taken, self._shared, consumed, left, bool(pool.overdrawn))
        return self._usage

    def forget_usage(self) -> None:
        self._usage = None

    def recount(self, name: str) -> None:
        index = self.index[name]
        bit = 1 << index
        self._taken &= ~bit
        self._shared &= ~bit
        self._consumed.pop(index, None)
        for _, result in self.pool.holders.get(name, ()):
            if self.pool.is_exclusive(result):
                self._taken |= bit
            else:
                self._shared |= bit
        if self._shared & self.frame.shareable & bit:
            amounts = self.pool.consumed(name)
            self._consumed[index] = tuple([amounts.get(key, 0) for key, _ in self.frame.forms[index].capacity])

    def _forms(self) -> tuple[Form, ...]:
        pool, numbers = self.pool, self.counters
        consumable = pool.features.on(Feature.CONSUMABLE_CAPACITY)
        partitionable = pool.features.on(Feature.PARTITIONABLE_DEVICES)
        forms = []
        for device in self.devices:
            consumes = device.consumes if partitionable else ()
            draws = tuple([(numbers[owner, name], n) for owner, counters in consumes for name, n in counters if n > 0])
            shareable, capacity = (bool(device.shareable), device.capacity) if consumable else (False, ())
            barred = not partitionable and bool(device.consumes)
            forms.append(form_of(shareable, capacity, draws, pool.taints(device), barred))
        return tuple(forms)
