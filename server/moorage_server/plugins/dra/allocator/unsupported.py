"""Marks the devices of a pool that depend on a field which Moorage cannot evaluate.

A request that reaches a marked device is an error that names the field. What a field marks depends on where it is:

- In a slice's spec: every device of that generation of the pool.
- In a counter set, as consumptionPolicy is: the devices that consume from that set. So does a device's valueFrom.
- In a device, as compatibilityGroups is, or in an allocation result: that device. While a claim has it,
  also the other devices on its counter sets.
- In a DeviceTaintRule: the devices that the rest of its selector matches.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from moorage_server.model.claims import DeviceResult
from moorage_server.model.slices import Device, ResourceSlice

Holders = Mapping[str, Sequence[tuple[str, DeviceResult]]]
"""For each allocated device, by name: the key of each claim that has it, and that claim's result."""


def needs_marking(slices: Sequence[ResourceSlice], holders: Holders) -> bool:
    if any(each.unsupported or each.unsupported_counters for each in slices):
        return True
    if any(result.unsupported for held in holders.values() for _, result in held):
        return True
    return bool(holders) and any(marks_neighbours(device) for each in slices for device in each.devices)


def marks_neighbours(device: Device) -> bool:
    """Whether the marks in the pool may change when a claim gets this device or gives it up."""
    return bool(device.consumes and (device.unsupported or device.unsupported_limits))


def marked(
    slices: Sequence[ResourceSlice], holders: Holders, of_taint_rules: Callable[[Device], list[str]]
) -> list[ResourceSlice]:
    """The pool's slices, with the marks added to `Device.unsupported` and `Device.unsupported_limits`."""
    by_generation: defaultdict[int, list[str]] = defaultdict(list)
    for each in slices:
        by_generation[each.generation] += each.unsupported
    newest = [each for each in slices if each.generation == max(by_generation)]
    by_device = {
        name: [f"{path} of ResourceClaim {claim}" for claim, result in held for path in result.unsupported]
        for name, held in holders.items()
    }
    by_counter_set = _by_counter_set(newest, by_device)

    def mark(device: Device, generation: int) -> Device:
        of_counters = [path for counter_set, _ in device.consumes for path in by_counter_set[counter_set]]
        limits = {*device.unsupported_limits, *by_device.get(device.name, ()), *of_counters, *of_taint_rules(device)}
        unsupported = {*device.unsupported, *by_generation[generation]}
        return replace(device, unsupported=tuple(sorted(unsupported)), unsupported_limits=tuple(sorted(limits)))

    return [replace(each, devices=tuple([mark(device, each.generation) for device in each.devices])) for each in slices]


def _by_counter_set(slices: Sequence[ResourceSlice], of_results: Mapping[str, list[str]]) -> Mapping[str, list[str]]:
    """`of_results` has an entry for each allocated device, with the unsupported fields of its results."""
    paths: defaultdict[str, list[str]] = defaultdict(list)
    for each in slices:
        for counter_set, path in each.unsupported_counters:
            paths[counter_set].append(path)
    devices = {device.name: device for each in slices for device in each.devices}
    for name, in_results in of_results.items():
        device = devices.get(name)
        own = () if device is None else (*device.unsupported, *device.unsupported_limits)
        # A device that is no longer published may have drawn on any counter set.
        sets = [entry for each in slices for entry in each.counter_sets] if device is None else device.consumes
        for counter_set, _ in sets:
            paths[counter_set] += [*in_results, *(f"{path} of the allocated device {name}" for path in own)]
    return paths
