"""Physical devices as the packing policies see them, and what a request could take of each.

A unit is a device that draws on no counters, or all the partitions that counters tie together. It is a pattern, which
says what the unit is and which partitions are left, and rooms, which say what shares have left of a plain device.
Patterns are few, so they are judged in Python and remembered. Rooms are many, so they are judged in vectors.

Everything here is an estimate, good for ordering. Numbers of patterns and units depend on a replica's past.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from moorage_server.model.budget import Budget
from moorage_server.model.caching import BoundedCache
from moorage_server.model.selectors import Toleration
from moorage_server.model.slices import Device
from moorage_server.model.taints import untolerated
from moorage_server.plugins.dra.allocator.capacity import Requested
from moorage_server.plugins.dra.allocator.pools import Section
from moorage_server.plugins.dra.allocator.stock import Consumed, Frame, Health, Usage, bits, form_of, frame_of, needs_of
from moorage_server.plugins.dra.cel import Selector, SelectorFailed

WHOLE = 1 << 16
"""The capacity of one unit. Amounts are whole numbers, so that sums do not depend on their order."""
ROOMS = 3
"""A device with more capacities has some folded together."""
PIECES, SIZE, NEEDS = 0, 1, 2
"""The columns of an offer: how many devices the unit can give, what one takes of it, and of each room."""
SPARE, UNTOUCHED, PARTITIONED = 0, 1, 2
"""The columns of a pattern's traits: its free capacity, how many counter sets nothing draws on, and if it has any."""

Rooms = tuple[int, ...]
Table = NDArray[np.int32]

_FULL: Rooms = (WHOLE,) * ROOMS
_CLOSED: Rooms = (-1,) * ROOMS
_NOTHING: Rooms = (0,) * ROOMS
_NO_OFFER = (0, 0, *_NOTHING)


@dataclass(frozen=True, slots=True, eq=False)
class Wish:
    """One alternative of a request, joined to its class."""

    selectors: tuple[Selector, ...]
    tolerations: tuple[Toleration, ...]
    capacity: Requested | None
    """None: it takes nothing, and only asks which units are of its class."""
    count: int | None


@dataclass(frozen=True, slots=True, eq=False)
class Make:
    """What a unit is, apart from its use."""

    frame: Frame
    profiles: tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Pattern:
    make: Make
    usage: Usage
    consumed: Consumed


@dataclass(frozen=True, slots=True)
class Part:
    """Where a unit lies in a section."""

    devices: tuple[int, ...]
    counters: tuple[int, ...]
    make: Make


class Catalogue:
    """Its tables only grow: the owner drops it when heavy. Unit 0 and pattern 0 are padding, and offer nothing."""

    def __init__(self, telling: frozenset[str], ignored: frozenset[str]) -> None:
        self.telling = telling
        """The attributes and capacities that set makes apart."""
        self.ignored = ignored
        """Selectors that read any of these pass every device."""
        self.weight = 0
        self.units: Table = np.zeros((1, 1 + ROOMS), np.int32)
        """Each unit's pattern, and then its rooms."""
        self.left = [0]
        """Each unit's free capacity."""
        self.traits: Table = np.zeros((1, 3), np.int32)
        self._patterns: list[Pattern | None] = [None]
        self._examples: list[tuple[str, Device]] = []
        self._profiles: dict[Hashable, int] = {}
        self._makes: dict[Hashable, Make] = {}
        self._pattern_ids: dict[Hashable, int] = {}
        self._unit_ids: dict[Rooms, int] = {}
        self._verdicts: dict[tuple[Selector, int], bool] = {}
        self._selected: BoundedCache[tuple[Make, Wish], int] = BoundedCache(16384)
        self._offers: BoundedCache[tuple[int, Wish], Rooms] = BoundedCache(65536)
        self._afters: BoundedCache[tuple[int, Wish], int] = BoundedCache(65536)
        self._tables: BoundedCache[tuple[Wish, ...], dict[int, Table]] = BoundedCache(4)

    def parts(self, section: Section) -> list[Part]:
        parts = []
        for devices, counters, frame in _split(section.frame):
            profiles = tuple([self._profile(frame.driver, section.devices[index]) for index in devices])
            if (make := self._makes.get((frame, profiles))) is None:
                make = self._makes[frame, profiles] = Make(frame, profiles)
                self.weight += len(devices)
            parts.append(Part(devices, counters, make))
        return parts

    def unit(self, part: Part, usage: Usage) -> int:
        """The number of the unit that a part is now."""
        if part.counters:
            row = (self._partitioned(part, usage), *_FULL)
        else:
            index = part.devices[0]
            rooms = _folded(usage.rooms[index], usage.frame.rooms[index], needs=False)
            row = (self._pattern(part.make, 1, 0, (), ()), *(rooms if usage.open >> index & 1 else _CLOSED))
        if (number := self._unit_ids.get(row)) is None:
            number = self._unit_ids[row] = len(self.left)
            self.left.append(max(min(self.traits.item(row[0], SPARE), *row[1:]), 0))
            self.units = _with_row(self.units, number, row)
            self.weight += 1
        return number

    def free(self, units: Table) -> Table:
        """The capacity that is left of each of some rows like those of `units`."""
        least = np.minimum(np.minimum.reduce(units[:, 1:], axis=1), self.traits[units[:, 0], SPARE])
        free: Table = np.maximum(least, 0)
        return free

    def offers(self, patterns: Sequence[int], wishes: tuple[Wish, ...], budget: Budget) -> Table:
        """By pattern, wish and column. Raises OutOfTime."""
        if len(wishes) == 1:
            return np.array([[self._offer(pattern, wishes[0], budget)] for pattern in patterns], np.int32)
        if (known := self._tables.get(wishes)) is None:
            known = self._tables.remember(wishes, {})
        for pattern in patterns:
            if pattern not in known:
                offers = [self._offer(pattern, wish, budget) for wish in wishes]
                known[pattern] = np.array(offers, np.int32).reshape(len(wishes), len(_NO_OFFER))
        return np.array([known[pattern] for pattern in patterns], np.int32)

    def after(self, number: int, wish: Wish, budget: Budget) -> int:
        """The pattern that is left once the partition which packs tightest is given. The same, if none is."""
        if (known := self._afters.get((number, wish))) is not None:
            return known
        pattern, after = self._patterns[number], number
        if pattern is not None and pattern.make.frame.counters and wish.capacity is not None:
            usage = pattern.usage
            if usable := usage.with_room(self._select(pattern.make, wish, budget) & usage.open, wish.capacity):
                after = self._without(pattern, min(bits(usable), key=usage.packing_key), wish.capacity)
        return self._afters.remember((number, wish), after)

    def _offer(self, number: int, wish: Wish, budget: Budget) -> Rooms:
        key = (number, wish)
        return self._offers.get(key) or self._offers.remember(key, self._judge(number, wish, budget))

    def _judge(self, number: int, wish: Wish, budget: Budget) -> Rooms:
        pattern = self._patterns[number]
        if pattern is None or not (selected := self._select(pattern.make, wish, budget)):
            return _NO_OFFER
        if wish.capacity is None:
            return (1, 0, *_CLOSED)
        frame = pattern.make.frame
        serving = [index for index in bits(selected) if frame.could_serve(index, wish.capacity)]
        if not serving:
            return _NO_OFFER
        if not frame.counters:
            needs = _needs(frame, 0, wish.capacity)
            return (1, max(*needs, 1), *needs)
        size = min(_extent(frame, index) * max(_needs(frame, index, wish.capacity)) // WHOLE for index in serving)
        pieces = 0
        while pieces < (wish.count or 1) and (after := self.after(number, wish, budget)) != number:
            pieces, number = pieces + 1, after
        return (pieces, max(size, 1), *_NOTHING)

    def _select(self, make: Make, wish: Wish, budget: Budget) -> int:
        if (selected := self._selected.get((make, wish))) is None:
            selected = 0
            for index, (form, profile) in enumerate(zip(make.frame.forms, make.profiles, strict=True)):
                passes = all(self._passes(selector, profile, budget) for selector in wish.selectors)
                selected |= (passes and not untolerated(form.taints, wish.tolerations)) << index
            self._selected.remember((make, wish), selected)
        return selected

    def _passes(self, selector: Selector, profile: int, budget: Budget) -> bool:
        if selector.reads is None or not self.ignored.isdisjoint(selector.reads):
            return True
        if (verdict := self._verdicts.get((selector, profile))) is None:
            budget.check()
            try:
                verdict = selector.matches(*self._examples[profile])
            except SelectorFailed:
                verdict = False
            self._verdicts[selector, profile] = verdict
            self.weight += 1
        return verdict

    def _profile(self, driver: str, device: Device) -> int:
        pairs = (*device.attributes, *device.capacity) if self.telling else ()
        key = (driver, device.shareable, *[pair for pair in pairs if pair[0].rpartition("/")[2] in self.telling])
        if (profile := self._profiles.get(key)) is None:
            profile = self._profiles[key] = len(self._examples)
            self._examples.append((driver, device))
        return profile

    def _partitioned(self, part: Part, usage: Usage) -> int:
        opened = paid = 0
        consumed = []
        for own, index in enumerate(part.devices):
            opened |= (usage.open >> index & 1) << own
            if usage.paid >> index & 1:
                paid |= 1 << own
                consumed.append((own, tuple(map(int.__sub__, usage.frame.rooms[index], usage.rooms[index]))))
        left = tuple([usage.left[counter] for counter in part.counters])
        return self._pattern(part.make, opened, paid, tuple(consumed), left)

    def _without(self, pattern: Pattern, index: int, capacity: Requested) -> int:
        usage, form = pattern.usage, pattern.make.frame.forms[index]
        opened, paid, consumed, left = usage.open, usage.paid, dict(pattern.consumed), list(usage.left)
        for counter, amount in () if paid >> index & 1 else form.draws:
            left[counter] -= amount
        if form.shareable:
            needs = needs_of(form, capacity) or ()
            consumed[index] = tuple(map(int.__add__, needs, consumed[index])) if index in consumed else needs
            paid |= 1 << index
        else:
            opened ^= 1 << index
        for counter, amount in enumerate(left):
            opened &= paid | ~usage.frame.beyond(counter, amount)
        return self._pattern(pattern.make, opened, paid, tuple(sorted(consumed.items())), tuple(left))

    def _pattern(self, make: Make, opened: int, paid: int, consumed: Consumed, left: tuple[int, ...]) -> int:
        key = (make, opened, paid, consumed, left)
        if (number := self._pattern_ids.get(key)) is None:
            usage = Usage(make.frame, make.frame.everything & ~opened, paid, consumed, left, False)
            number = self._pattern_ids[key] = len(self._patterns)
            self._patterns.append(Pattern(make, usage, consumed))
            self.traits = _with_row(self.traits, number, _traits(usage))
            self.weight += 4 + len(make.profiles)
        return number


@lru_cache(maxsize=4096)
def _split(frame: Frame) -> list[tuple[tuple[int, ...], tuple[int, ...], Frame]]:
    """Each unit's devices and counters, and a frame of just those."""
    pieces: list[tuple[set[int], list[int]]] = []
    tied: list[tuple[set[int], list[int]]] = []
    for index, form in enumerate(frame.forms):
        sets, devices = {frame.counters[counter][0] for counter, _ in form.draws}, [index]
        for other in [other for other in tied if not sets.isdisjoint(other[0])] if sets else ():
            tied.remove(other)
            sets, devices = sets | other[0], other[1] + devices
        (tied if sets else pieces).append((sets, devices))
    units = []
    for sets, devices in sorted(pieces + tied, key=lambda piece: min(piece[1])):
        counters = [counter for counter, (owner, _) in enumerate(frame.counters) if owner in sets]
        units.append((tuple(sorted(devices)), tuple(counters), _subframe(frame, sorted(devices), counters)))
    return units


def _subframe(frame: Frame, devices: list[int], counters: list[int]) -> Frame:
    numbers, owners = {counter: number for number, counter in enumerate(counters)}, dict[int, int]()
    totals = [(owners.setdefault(frame.counters[each][0], len(owners)), frame.counters[each][1]) for each in counters]
    forms = []
    for form in [frame.forms[index] for index in devices]:
        draws = tuple([(numbers[counter], amount) for counter, amount in form.draws])
        forms.append(form_of(form.shareable, form.capacity, draws, form.taints, form.barred))
    return frame_of(frame.driver, Health.USABLE, False, tuple(forms), tuple(totals))


def _traits(usage: Usage) -> tuple[int, int, int]:
    frame = usage.frame
    if not frame.counters:
        return WHOLE, 0, 0
    spare = sum(_fraction(left, total) for left, (_, total) in zip(usage.left, frame.counters, strict=True))
    spare = spare // len(frame.counters) if usage.open & ~usage.paid else 0
    for index in bits(usage.paid & usage.open):
        spare += _extent(frame, index) * min(_folded(usage.rooms[index], frame.rooms[index], needs=False)) // WHOLE
    touched = {owner for left, (owner, total) in zip(usage.left, frame.counters, strict=True) if left < total}
    return min(spare, WHOLE), len({owner for owner, _ in frame.counters} - touched), 1


def _extent(frame: Frame, index: int) -> int:
    """How much of its unit a partition is."""
    drawn = sum(_fraction(amount, frame.counters[counter][1]) for counter, amount in frame.forms[index].draws)
    return drawn // len(frame.counters)


def _needs(frame: Frame, index: int, capacity: Requested) -> Rooms:
    form = frame.forms[index]
    if not form.shareable:
        return (WHOLE, *_NOTHING[1:])
    return _folded(needs_of(form, capacity) or (), form.room, needs=True)


def _folded(amounts: Sequence[int], totals: Sequence[int], *, needs: bool) -> Rooms:
    """Amounts of a device's capacities as fractions. Where several share a room, the tightest counts."""
    rooms, tightest = (list(_NOTHING), max) if needs else (list(_FULL), min)
    for index, (amount, total) in enumerate(zip(amounts, totals, strict=True)):
        if total > 0:
            rooms[index % ROOMS] = tightest(rooms[index % ROOMS], _fraction(amount, total))
    return tuple(rooms)


def _fraction(part: int, total: int) -> int:
    return min(max(part, 0), total) * WHOLE // total if total > 0 else 0


def _with_row(table: Table, number: int, row: Sequence[int]) -> Table:
    if number >= len(table):
        table = np.concatenate((table, np.zeros_like(table)))
    table[number] = row
    return table
