"""Runs of devices with their names and attributes taken out, and how much of them is in use.

These objects are interned and compared by identity, so a node's state is cheap to hash. Two equal ones may still be
different objects, which costs a repeated search and nothing else. Sets of devices are bit masks.
"""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum, auto
from functools import cached_property, lru_cache

from moorage_server.model.selectors import Taint
from moorage_server.plugins.dra.allocator.capacity import Capacities, Requested, consumption

Draws = tuple[tuple[int, int], ...]
"""(counter, amount), with counters numbered within the frame."""
Consumed = tuple[tuple[int, tuple[int, ...]], ...]
"""(device, what shares have taken of each of its capacities), sorted."""

LARGE_FRAME = 256


def bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


class Health(Enum):
    USABLE = auto()
    INCOMPLETE = auto()
    INVALID = auto()


class Form:
    """What limits the use of one device."""

    __slots__ = ("barred", "capacity", "draws", "room", "shareable", "taints")

    def __init__(
        self, shareable: bool, capacity: Capacities, draws: Draws, taints: tuple[Taint, ...], barred: bool
    ) -> None:
        self.shareable = shareable
        self.capacity = capacity
        self.room = tuple(each.value.nanos for _, each in capacity)
        self.draws = draws
        self.taints = taints
        self.barred = barred
        """It consumes counters in a cluster that has that feature off."""


form_of = lru_cache(maxsize=16384)(Form)


@lru_cache(maxsize=16384)
def needs_of(form: Form, requested: Requested) -> tuple[int, ...] | None:
    """What a request takes of each capacity. None: this device cannot serve it, however empty."""
    amounts = consumption(form.capacity, requested)
    return None if amounts is None else tuple(amount.nanos for amount in amounts)


class Frame:
    """The devices of one pool that reach a node, in Kubernetes' order. It has none unless the pool is usable."""

    def __init__(
        self, driver: str, health: Health, late: bool, forms: tuple[Form, ...], counters: tuple[tuple[int, int], ...]
    ) -> None:
        self.driver = driver
        self.health = health
        self.late = late
        """Pools with binding conditions are tried last."""
        self.forms = forms
        self.counters = counters
        """(counter set, total) for each counter."""
        self.everything = (1 << len(forms)) - 1
        self.rooms = [form.room for form in forms]
        self.shareable = self.drawing = self.barred = self.tainted = 0
        self.drawers: list[dict[int, int]] = [{} for _ in counters]
        """For each counter, the devices that draw each amount."""
        for index, form in enumerate(forms):
            self.shareable |= form.shareable << index
            self.drawing |= bool(form.draws) << index
            self.barred |= form.barred << index
            self.tainted |= bool(form.taints) << index
            for counter, amount in form.draws:
                self.drawers[counter][amount] = self.drawers[counter].get(amount, 0) | 1 << index

    def beyond(self, counter: int, left: int) -> int:
        """The devices that draw more of a counter than this."""
        mask = 0
        for amount, devices in self.drawers[counter].items():
            if amount > left:
                mask |= devices
        return mask

    def could_serve(self, index: int, requested: Requested) -> bool:
        """Whether a device would have the capacity for a request if nobody used it."""
        needs = needs_of(self.forms[index], requested)
        return needs is not None and not any(map(int.__gt__, needs, self.rooms[index]))

    @cached_property
    def rivals(self) -> list[int]:
        """For each device, those that can never be held together with it."""
        rivals = []
        for form in self.forms:
            mask = 0
            for counter, amount in form.draws:
                mask |= self.beyond(counter, self.counters[counter][1] - amount)
            rivals.append(mask)
        return rivals


frame_of = lru_cache(maxsize=4096)(Frame)


class Usage:
    """What claims have left of a frame."""

    __slots__ = ("_packing", "_ranked", "affordable", "frame", "free", "left", "open", "paid", "rooms")

    def __init__(
        self, frame: Frame, taken: int, shared: int, consumed: Consumed, left: tuple[int, ...], overdrawn: bool
    ) -> None:
        self.frame = frame
        self.left = left
        self.paid = shared & frame.shareable
        """The devices whose counters an earlier share has paid."""
        self.free = frame.everything & ~(taken | shared & ~frame.shareable)
        short = frame.drawing if overdrawn else 0
        for counter, amount in enumerate(left):
            short |= frame.beyond(counter, amount)
        self.affordable = frame.everything & ~(short & ~self.paid | frame.barred)
        self.open = self.free & self.affordable
        self.rooms = frame.rooms.copy() if consumed else frame.rooms
        for index, amounts in consumed:
            self.rooms[index] = tuple(map(int.__sub__, frame.rooms[index], amounts))
        self._ranked: dict[str, list[tuple[int, int]]] = {}
        self._packing: dict[int, tuple[float, float, int]] = {}

    def with_room(self, mask: int, requested: Requested) -> int:
        """Those of these devices that have the capacity for a request."""
        forms, rooms = self.frame.forms, self.rooms
        for index in bits(mask):
            needs = needs_of(forms[index], requested)
            if needs is None or any(map(int.__gt__, needs, rooms[index])):
                mask ^= 1 << index
        return mask

    def ranked(self, capacity: str) -> list[tuple[int, int]]:
        """(room, device) for the open devices that have this capacity, roomiest first."""
        if (ranked := self._ranked.get(capacity)) is None:
            ranked = [
                (room, index)
                for index in bits(self.open)
                for (name, _), room in zip(self.frame.forms[index].capacity, self.rooms[index], strict=True)
                if name == capacity
            ]
            ranked.sort(reverse=True)
            if ranked:  # Requests may name any capacity, but devices have few.
                self._ranked[capacity] = ranked
        return ranked

    def packing_key(self, index: int) -> tuple[float, float, int]:
        """Lower packs tighter: the fullest device, then the fullest counter sets, then the fewest devices shut out."""
        if (key := self._packing.get(index)) is None:
            frame = self.frame
            room = _mean_fraction(list(zip(self.rooms[index], frame.rooms[index], strict=True)))
            key = (room, 1.0, 0)
            if draws := frame.forms[index].draws:
                sets = {frame.counters[counter][0] for counter, _ in draws}
                counters = zip(self.left, frame.counters, strict=True)
                spare = _mean_fraction([(left, total) for left, (owner, total) in counters if owner in sets])
                key = (room, spare, (frame.rivals[index] & self.open & ~(1 << index)).bit_count())
            self._packing[index] = key
        return key


usage_of = lru_cache(maxsize=16384)(Usage)


def _mean_fraction(parts: list[tuple[int, int]]) -> float:
    fractions = [max(part, 0) / whole for part, whole in parts if whole > 0]
    return sum(fractions) / len(fractions) if fractions else 1.0
