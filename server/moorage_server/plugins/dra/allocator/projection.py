"""Devices as a demand sees them: only what its selectors read and its constraints compare."""

from __future__ import annotations

from collections.abc import Hashable
from enum import IntEnum

from moorage_server.model.base import Value
from moorage_server.model.budget import Budget
from moorage_server.model.caching import BoundedCache
from moorage_server.model.features import Feature, Features
from moorage_server.model.selectors import Toleration
from moorage_server.model.slices import Attribute, Device
from moorage_server.model.taints import untolerated
from moorage_server.plugins.dra.allocator.demand import Focus, SubRequest
from moorage_server.plugins.dra.allocator.pools import Section
from moorage_server.plugins.dra.allocator.stock import Frame, bits
from moorage_server.plugins.dra.cel import Selector, SelectorFailed

Values = tuple[tuple[frozenset[int], ...], ...]
"""For each attribute that constraints compare, each device's values."""

_NO_VALUES: frozenset[int] = frozenset()


class Verdict(IntEnum):
    OTHER_CLASS = 0
    UNSELECTED = 1
    SELECTED = 2
    FAILED = 3
    """A selector fails on the device, or it is selected and has fields that cannot be evaluated."""


class Inventory:
    """A frame with its devices' profiles. Interned, and compared by identity."""

    __slots__ = ("by_profile", "frame", "values")

    def __init__(self, frame: Frame, profiles: tuple[int, ...], values: Values) -> None:
        self.frame = frame
        self.values = values
        self.by_profile: dict[int, int] = {}
        for index, profile in enumerate(profiles):
            self.by_profile[profile] = self.by_profile.get(profile, 0) | 1 << index


class Sifted(Value, frozen=True):
    """The devices of an inventory that pass each test, whether they are in use or not."""

    of_class: int
    selected: int
    tolerated: int
    """Selected too."""
    failed: int


class DeviceFilter(BoundedCache[Inventory, Sifted]):
    """Selectors and tolerations, reduced to their effect, so wants that are worded differently share one."""

    __slots__ = ("_tolerations", "_verdicts", "can_fail")
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, verdicts: bytes, tolerations: tuple[Toleration, ...]) -> None:
        super().__init__(4096)
        self._verdicts = verdicts
        self._tolerations = tolerations
        self.can_fail = Verdict.FAILED in verdicts

    def __missing__(self, inventory: Inventory) -> Sifted:
        masks = [0] * len(Verdict)
        for profile, devices in inventory.by_profile.items():
            masks[self._verdicts[profile]] |= devices
        _, unselected, selected, failed = masks
        tolerated, frame = selected, inventory.frame
        for index in bits(selected & frame.tainted):
            if untolerated(frame.forms[index].taints, self._tolerations):
                tolerated ^= 1 << index
        return self.remember(inventory, Sifted(unselected | selected | failed, selected, tolerated, failed))


class Numbering(dict[Attribute | None, frozenset[int]]):
    """Numbers attribute values in the order met. Constraints only ask which are equal."""

    __slots__ = ("_lists", "_numbers")

    def __init__(self, features: Features) -> None:
        super().__init__()
        self._lists = features.on(Feature.LIST_ATTRIBUTES)
        self._numbers: dict[Hashable, int] = {}

    def __missing__(self, attribute: Attribute | None) -> frozenset[int]:
        if attribute is None or (attribute.is_list and not self._lists):
            return _NO_VALUES
        numbers = self._numbers
        found = frozenset([numbers.setdefault((attribute.type, value), len(numbers)) for value in attribute.values])
        self[attribute] = found
        return found


class Projection:
    """A profile is all that selectors can tell of a device. Its tables only grow: the owner drops it when heavy."""

    def __init__(self, focus: Focus, features: Features) -> None:
        self._reads, self._compared = focus
        self._lists = features.on(Feature.LIST_ATTRIBUTES)
        self._binding = features.on(Feature.BINDING_CONDITIONS) and features.on(Feature.DEVICE_STATUS)
        self.examples: list[tuple[str, Device]] = []
        """A driver and a device for each profile."""
        self.weight = 0
        """How many devices its inventories describe."""
        self._profiles: dict[Hashable, int] = {}
        self._inventories: dict[Hashable, Inventory] = {}
        self._verdicts: BoundedCache[Hashable, bytearray] = BoundedCache(512)
        self._sieves: BoundedCache[Hashable, DeviceFilter] = BoundedCache(256)

    def inventory(self, section: Section, numbering: Numbering) -> Inventory:
        driver, devices = section.pool.driver, section.devices
        profiles = tuple([self._profile(driver, device) for device in devices])
        values = tuple([_values(name, driver, devices, numbering) for name in self._compared])
        key = (section.frame, profiles, values)
        if (inventory := self._inventories.get(key)) is None:
            inventory = self._inventories[key] = Inventory(*key)
            self.weight += 1 + len(devices)
        return inventory

    def sieve(self, want: SubRequest, budget: Budget) -> DeviceFilter:
        """Good for the inventories made so far. If time runs out, the next call goes on from there."""
        key = (bytes(self._want_verdicts(want, budget)), want.alternative.tolerations)
        found = self._sieves.get(key)
        return self._sieves.remember(key, DeviceFilter(*key)) if found is None else found

    def _profile(self, driver: str, device: Device) -> int:
        attributes, capacity, reads = device.attributes, device.capacity, self._reads
        if reads is not None:
            # With list attributes off, every list counts: see `_matches`.
            attributes = tuple(
                [
                    pair
                    for pair in attributes
                    if pair[0].rpartition("/")[2] in reads or (not self._lists and pair[1].is_list)
                ]
            )
            capacity = capacity and tuple([pair for pair in capacity if pair[0].rpartition("/")[2] in reads])
        key = (driver, attributes, capacity, device.shareable, not device.binding_conditions, device.unsupported)
        if (profile := self._profiles.get(key)) is None:
            profile = self._profiles[key] = len(self.examples)
            self.examples.append((driver, device))
        return profile

    def _known(self, want: SubRequest, selectors: tuple[str, ...] | None) -> bytearray:
        key = (want.device_class.selectors, selectors)
        known = self._verdicts.get(key)
        return self._verdicts.remember(key, bytearray()) if known is None else known

    def _class_verdicts(self, want: SubRequest, budget: Budget) -> bytearray:
        known = self._known(want, None)
        for driver, device in self.examples[len(known) :]:
            budget.check()
            hidden = device.binding_conditions and not self._binding
            refusal = Verdict.OTHER_CLASS
            known.append(refusal if hidden else self._judge(want.class_selectors, driver, device, refusal))
        return known

    def _want_verdicts(self, want: SubRequest, budget: Budget) -> bytearray:
        known = self._known(want, want.alternative.selectors)
        if len(known) == len(self.examples):
            return known
        by_class = self._class_verdicts(want, budget)
        for driver, device in self.examples[len(known) :]:
            verdict = by_class[len(known)]
            if verdict == Verdict.SELECTED:
                budget.check()
                verdict = self._judge(want.selectors, driver, device, Verdict.UNSELECTED)
            known.append(Verdict.FAILED if device.unsupported and verdict == Verdict.SELECTED else verdict)
        return known

    def _judge(self, selectors: tuple[Selector, ...], driver: str, device: Device, refusal: Verdict) -> Verdict:
        try:
            return Verdict.SELECTED if _matches(selectors, driver, device, self._lists) else refusal
        except SelectorFailed:
            return Verdict.FAILED


def why_failed(want: SubRequest, section: Section, index: int) -> str:
    """Words for the verdict FAILED. The selectors run again, on the very device, so that the text names it."""
    device, request = section.devices[index], f"request {want.alternative.name}"
    owners = [(f"DeviceClass {want.device_class.meta.name}", want.class_selectors), (request, want.selectors)]
    for owner, selectors in owners:
        try:
            _matches(selectors, section.pool.driver, device, section.pool.features.on(Feature.LIST_ATTRIBUTES))
        except SelectorFailed as error:
            return f"a selector of {owner} failed in pool {section.pool.label}: {error}"
    fields = ", ".join(device.unsupported)
    return f"{request} selects device {section.label(index)}, which sets {fields}; Moorage cannot evaluate that"


def _matches(selectors: tuple[Selector, ...], driver: str, device: Device, lists: bool) -> bool:
    # Kubernetes converts the whole device for any selector, so even a list that is not read makes it fail.
    for name, attribute in device.attributes if selectors and not lists else ():
        if attribute.is_list:
            raise SelectorFailed(
                f"attribute {name} of device {device.name} is a list, and the feature {Feature.LIST_ATTRIBUTES} is off"
            )
    return all(selector.matches(driver, device) for selector in selectors)


def _values(name: str, driver: str, devices: list[Device], numbering: Numbering) -> tuple[frozenset[int], ...]:
    domain, _, bare = name.partition("/")
    short = bare if domain == driver else name
    values = []
    for device in devices:
        found = None
        for key, attribute in device.attributes:
            if key == name or (key == short and found is None):
                found = attribute
        values.append(numbering[found])
    return tuple(values)
