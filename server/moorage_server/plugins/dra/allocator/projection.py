"""Evaluates selectors once for each distinct kind of device, instead of once for each device.

A cluster has many devices that differ only in fields that no selector reads, such as a UUID. The Projector reduces each
device to a numbered profile, which covers only what the selectors can read, and runs them on one example of each
profile. A DeviceFilter then turns those results into bitmasks of the matching devices of a section (the part of a pool
that one node can reach).

A demand is a set of claims to allocate together. A subrequest is one way to meet a request: its `exactly` field, or an
entry of `firstAvailable`. A section's layout says what limits the use of its devices, such as taints and counters. To
project a section is to reduce it to a SectionProjection.
"""

from __future__ import annotations

from collections.abc import Hashable
from enum import IntEnum

from moorage_server.model.base import Value
from moorage_server.model.caching import BoundedCache
from moorage_server.model.features import Feature, Features
from moorage_server.model.search_budget import SearchBudget
from moorage_server.model.selectors import Toleration
from moorage_server.model.slices import Attribute, Device
from moorage_server.model.taints import untolerated
from moorage_server.plugins.dra.allocator.capacity import CapacityRules
from moorage_server.plugins.dra.allocator.demand import AttributesRead, SubRequest
from moorage_server.plugins.dra.allocator.pools import PoolSection
from moorage_server.plugins.dra.allocator.usage import SectionLayout, bits
from moorage_server.plugins.dra.cel import Selector, SelectorFailed

AttributeValues = tuple[tuple[frozenset[int], ...], ...]
"""For each attribute that constraints compare, and then for each device, the ids of the attribute's values."""

_NO_VALUES: frozenset[int] = frozenset()


class SelectorResult(IntEnum):
    """What the selectors of a subrequest and of its DeviceClass make of a device."""

    OTHER_CLASS = 0
    UNSELECTED = 1
    """The class's selectors accept the device, but the subrequest's own do not."""
    SELECTED = 2
    FAILED = 3
    """A selector gives an error on the device, or the device is selected and then cannot be evaluated.

    That is so if it depends on fields that Moorage does not know, or if the requested capacity is an error on it.
    """


class SectionProjection:
    """A section's devices, reduced to their layout, their profiles and the values that constraints compare.

    These objects are interned, and compared by identity.
    """

    __slots__ = ("by_profile", "layout", "values")

    def __init__(self, layout: SectionLayout, profiles: tuple[int, ...], values: AttributeValues) -> None:
        self.layout = layout
        self.values = values
        self.by_profile: dict[int, int] = {}
        """The bitmask of the devices that have each profile."""
        for index, profile in enumerate(profiles):
            self.by_profile[profile] = self.by_profile.get(profile, 0) | 1 << index


class MatchingDevices(Value, frozen=True):
    """Bitmasks of the devices of a section that pass each test of a subrequest, whether or not they are in use."""

    of_class: int
    selected: int
    tolerated: int
    """The selected devices whose taints the subrequest tolerates."""
    failed: int
    """The devices whose result is `SelectorResult.FAILED`."""


class DeviceFilter(BoundedCache[SectionProjection, MatchingDevices]):
    """The effect of a subrequest's selectors and tolerations. `device_filter[projection]` gives the matching devices.

    It is built from one SelectorResult for each profile, so subrequests whose selectors differ only in wording share
    it.
    """

    __slots__ = ("_results", "_tolerations", "can_fail")
    # A filter is part of cache keys, so it is compared by identity although it is a dict.
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, results: bytes, tolerations: tuple[Toleration, ...]) -> None:
        super().__init__(4096)
        self._results = results
        self._tolerations = tolerations
        self.can_fail = SelectorResult.FAILED in results

    def __missing__(self, projection: SectionProjection) -> MatchingDevices:
        masks = [0] * len(SelectorResult)
        for profile, devices in projection.by_profile.items():
            masks[self._results[profile]] |= devices
        _, unselected, selected, failed = masks
        tolerated, layout = selected, projection.layout
        for index in bits(selected & layout.tainted):
            if untolerated(layout.limits[index].taints, self._tolerations):
                # Clear this device's bit.
                tolerated ^= 1 << index
        of_class = unselected | selected | failed
        return self.remember(projection, MatchingDevices(of_class, selected, tolerated, failed))


class AttributeValueIds(dict[Attribute | None, frozenset[int]]):
    """Maps an attribute to ids for its values, which are numbered in the order in which they are first seen.

    Constraints only ask whether values are equal, so the ids can stand in for them.
    """

    __slots__ = ("_ignores_build", "_lists_enabled", "_numbers")

    def __init__(self, features: Features) -> None:
        super().__init__()
        self._lists_enabled = features.on(Feature.LIST_ATTRIBUTES)
        self._ignores_build = features.minor >= 38
        self._numbers: dict[Hashable, int] = {}

    def __missing__(self, attribute: Attribute | None) -> frozenset[int]:
        if attribute is None or (attribute.is_list and not self._lists_enabled):
            return _NO_VALUES
        numbers, values = self._numbers, attribute.values
        if attribute.type == "version" and self._ignores_build:
            # Build metadata follows the plus sign.
            values = tuple([str(value).partition("+")[0] for value in values])
        found = frozenset([numbers.setdefault((attribute.type, value), len(numbers)) for value in values])
        self[attribute] = found
        return found


class Projector:
    """Projects sections and builds filters for all demands that read the same attributes.

    Its tables only grow. The owner replaces the whole Projector when `size` gets too large.
    """

    def __init__(self, attributes_read: AttributesRead, features: Features) -> None:
        self._attributes_read = attributes_read
        self._lists_enabled = _selectors_read_lists(features)
        self._minor = features.minor
        self._binding_enabled = features.on(Feature.BINDING_CONDITIONS) and features.on(Feature.DEVICE_STATUS)
        self.examples: list[tuple[str, Device]] = []
        """One example (driver, device) for each profile. A profile is an index into this list."""
        self.size = 0
        """Roughly how many devices its projections describe."""
        self._profiles: dict[Hashable, int] = {}
        self._projections: dict[Hashable, SectionProjection] = {}
        self._results: BoundedCache[Hashable, bytearray] = BoundedCache(512)
        self._filters: BoundedCache[Hashable, DeviceFilter] = BoundedCache(256)

    def project(self, section: PoolSection, value_ids: AttributeValueIds) -> SectionProjection:
        driver, devices, compared = section.pool.driver, section.devices, self._attributes_read.by_constraints
        profiles = tuple([self._profile(driver, device) for device in devices])
        values = tuple([_attribute_values(name, driver, devices, value_ids) for name in compared])
        key = (section.layout, profiles, values)
        if (projection := self._projections.get(key)) is None:
            projection = self._projections[key] = SectionProjection(*key)
            self.size += 1 + len(devices)
        return projection

    def device_filter(self, subrequest: SubRequest, budget: SearchBudget) -> DeviceFilter:
        """A filter that is valid for the sections projected so far.

        Raises OutOfTime if the budget runs out. The next call then continues with the profiles that remain.
        """
        key = (bytes(self._subrequest_results(subrequest, budget)), subrequest.alternative.tolerations)
        found = self._filters.get(key)
        return self._filters.remember(key, DeviceFilter(*key)) if found is None else found

    def _profile(self, driver: str, device: Device) -> int:
        attributes, capacity, reads = device.attributes, device.capacity, self._attributes_read.by_selectors
        if reads is not None:
            # If list attributes are off, even a list that is not read makes a selector fail. See `_matches`.
            attributes = tuple(
                [
                    (name, attribute)
                    for name, attribute in attributes
                    if name.split("/", 1)[-1] in reads or (not self._lists_enabled and attribute.is_list)
                ]
            )
            if capacity:
                capacity = tuple([(name, value) for name, value in capacity if name.split("/", 1)[-1] in reads])
        unsupported = bool(device.unsupported or device.unsupported_limits)
        key = (driver, attributes, capacity, device.shareable, self._is_skipped(device), unsupported)
        if (profile := self._profiles.get(key)) is None:
            profile = self._profiles[key] = len(self.examples)
            self.examples.append((driver, device))
        return profile

    def _is_skipped(self, device: Device) -> bool:
        """Kubernetes skips a device with binding conditions while that feature is off. From 1.38, also bindsToNode."""
        return not self._binding_enabled and bool(
            device.binding_conditions or (device.binds_to_node and self._minor >= 38)
        )

    def _cached_results(self, subrequest: SubRequest, own_tests: Hashable) -> bytearray:
        """The results so far, by profile, which the caller extends. `own_tests` is None for the class alone."""
        key = (subrequest.device_class.selectors, own_tests)
        cached = self._results.get(key)
        return self._results.remember(key, bytearray()) if cached is None else cached

    def _class_results(self, subrequest: SubRequest, budget: SearchBudget) -> bytearray:
        cached = self._cached_results(subrequest, None)
        for driver, device in self.examples[len(cached) :]:
            budget.check()
            if self._is_skipped(device):
                cached.append(SelectorResult.OTHER_CLASS)
            else:
                cached.append(self._evaluate(subrequest.class_selectors, driver, device, SelectorResult.OTHER_CLASS))
        return cached

    def _subrequest_results(self, subrequest: SubRequest, budget: SearchBudget) -> bytearray:
        doubtful = subrequest.doubtful_capacity and (subrequest.doubtful_capacity, subrequest.admin)
        cached = self._cached_results(subrequest, (subrequest.alternative.selectors, doubtful))
        if len(cached) == len(self.examples):
            return cached
        by_class = self._class_results(subrequest, budget)
        for driver, device in self.examples[len(cached) :]:
            result = by_class[len(cached)]
            if result == SelectorResult.SELECTED:
                budget.check()
                result = self._evaluate(subrequest.selectors, driver, device, SelectorResult.UNSELECTED)
            if result == SelectorResult.SELECTED and (
                device.unsupported
                or device.unsupported_limits
                or (doubtful and _capacity_error(subrequest, CapacityRules(driver, self._minor), device))
            ):
                result = SelectorResult.FAILED
            cached.append(result)
        return cached

    def _evaluate(
        self, selectors: tuple[Selector, ...], driver: str, device: Device, mismatch: SelectorResult
    ) -> SelectorResult:
        try:
            return SelectorResult.SELECTED if _matches(selectors, driver, device, self._lists_enabled) else mismatch
        except SelectorFailed:
            return SelectorResult.FAILED


def why_failed(subrequest: SubRequest, section: PoolSection, index: int) -> str:
    """The message for `SelectorResult.FAILED`. It reruns the selectors on this device, so that the error names it."""
    device, request = section.devices[index], f"request {subrequest.alternative.name}"
    owners = [
        (f"DeviceClass {subrequest.device_class.meta.name}", subrequest.class_selectors),
        (request, subrequest.selectors),
    ]
    for owner, selectors in owners:
        try:
            _matches(selectors, section.pool.driver, device, _selectors_read_lists(section.pool.features))
        except SelectorFailed as error:
            return f"a selector of {owner} failed in pool {section.pool.label}: {error}"
    selects = f"{request} selects device {section.label(index)}"
    if device.unsupported:
        return f"{selects}, which sets {', '.join(device.unsupported)}; Moorage cannot evaluate that"
    if device.unsupported_limits:
        return f"{selects}, which depends on {', '.join(device.unsupported_limits)}; Moorage cannot evaluate that"
    return f"{selects}, and {_capacity_error(subrequest, section.pool.capacity_rules, device)}"


def _capacity_error(subrequest: SubRequest, rules: CapacityRules, device: Device) -> str:
    return rules.error(device.capacity, subrequest.doubtful_capacity, subrequest.alternative.admin)


def _selectors_read_lists(features: Features) -> bool:
    return features.minor >= 37 or features.on(Feature.LIST_ATTRIBUTES)


def _matches(selectors: tuple[Selector, ...], driver: str, device: Device, lists_enabled: bool) -> bool:
    # Kubernetes converts the whole device for any selector, so even a list that is not read makes it fail.
    if selectors and not lists_enabled:
        for name, attribute in device.attributes:
            if attribute.is_list:
                feature = Feature.LIST_ATTRIBUTES
                raise SelectorFailed(
                    f"attribute {name} of device {device.name} is a list, and the feature {feature} is off"
                )
    return all(selector.matches(driver, device) for selector in selectors)


def _attribute_values(
    name: str, driver: str, devices: list[Device], value_ids: AttributeValueIds
) -> tuple[frozenset[int], ...]:
    """Each device's value ids for one attribute. A device may omit its driver's domain, but the full name wins."""
    domain, _, bare = name.partition("/")
    short = bare if domain == driver else name
    values = []
    for device in devices:
        found = None
        for key, attribute in device.attributes:
            if key == name or (key == short and found is None):
                found = attribute
        values.append(value_ids[found])
    return tuple(values)
