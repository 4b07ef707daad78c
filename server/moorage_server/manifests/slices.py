"""Resource slices and device taint rules, in every API version."""

from __future__ import annotations

from itertools import pairwise

from msgspec.structs import replace

from moorage_server.manifests.claims import V1BETA1, cel_selectors
from moorage_server.manifests.fields import INT64, Fields, memoised
from moorage_server.manifests.names import ATTRIBUTE, DNS_LABEL, DRIVER, POOL, SEMVER, SUBDOMAIN
from moorage_server.manifests.selectors import DEVICE_EFFECTS, node_selector, taint
from moorage_server.model.base import Meta
from moorage_server.model.quantity import Quantity
from moorage_server.model.slices import (
    Attribute,
    Capacity,
    Counters,
    Device,
    DeviceTaintRule,
    Reach,
    RequestPolicy,
    ResourceSlice,
)

_MOST_DEVICES = 128
_MOST_ENTRIES = 32
_MOST_TAINTS = 16
_MOST_CONDITIONS = 4
_MOST_VALID_VALUES = 10
_MOST_ATTRIBUTE_VALUES = 64
"""Kubernetes allows 48, but its own selector cases have a device with more, on which `includes` must fail."""
_LONGEST_STRING = 64
_REACHES = ("nodeName", "nodeSelector", "allNodes")
_SPEC_FIELDS = frozenset({"driver", "pool", "devices", "sharedCounters", "perDeviceNodeSelection", *_REACHES})
_DEVICE_FIELDS = frozenset({
    "name", "attributes", "capacity", "consumesCounters", "taints", "bindsToNode", "bindingConditions",
    "bindingFailureConditions", "allowMultipleAllocations", *_REACHES,
})  # fmt: skip
_ATTRIBUTE_KEYS = ("int", "bool", "string", "version", "ints", "bools", "strings", "versions")
_ATTRIBUTE_FIELDS = frozenset(_ATTRIBUTE_KEYS)


def read_slice(root: Fields, meta: Meta, packed: bytes) -> ResourceSlice:
    spec = root.child("spec").noting()
    spec.only(_SPEC_FIELDS)
    pool = spec.child("pool")
    pool.only({"name", "generation", "resourceSliceCount"})
    reach = _reach(spec, "perDeviceNodeSelection")
    counter_sets = _counter_sets(spec, "sharedCounters", "name")
    nested = root.values["apiVersion"] == V1BETA1
    devices = tuple([_device(each, nested, reach is None) for each in spec.children("devices", _MOST_DEVICES)])
    spec.distinct("devices", [device.name for device in devices])
    if unknown := spec.unsupported("spec"):
        devices = tuple(replace(device, unsupported=device.unsupported + unknown) for device in devices)
    return ResourceSlice(
        meta,
        packed,
        spec.name("driver", DRIVER),
        pool.name("name", POOL),
        pool.integer("generation", 0, INT64, default=0),
        pool.integer("resourceSliceCount", 1, INT64),
        reach,
        devices,
        counter_sets,
    )


def read_taint_rule(root: Fields, meta: Meta, packed: bytes) -> DeviceTaintRule:
    spec = root.child("spec")
    spec.only({"deviceSelector", "taint"})
    selector = spec.child("deviceSelector")
    selector.only({"driver", "pool", "device", "deviceClassName", "selectors"})
    return DeviceTaintRule(
        meta,
        packed,
        taint(spec.child("taint"), DEVICE_EFFECTS),
        spec.has("deviceSelector"),
        selector.optional_text("driver"),
        selector.optional_text("pool"),
        selector.optional_text("device"),
        selector.optional_text("deviceClassName"),
        cel_selectors(selector),
    )


def _reach(fields: Fields, *other_choices: str) -> Reach | None:
    """None if one of the other choices is set."""
    choices = (*_REACHES, *other_choices)
    chosen = {key: value for key in choices if (value := fields.values.get(key)) is not False}
    key = fields.having(chosen).one_of(*choices)
    if key == "nodeName":
        return Reach(node=fields.name(key, SUBDOMAIN))
    if key == "nodeSelector":
        selector = node_selector(fields.child(key))
        fields.child(key).at_most("nodeSelectorTerms", len(selector.terms), 1)
        return Reach(selector=selector)
    fields.flag(key)
    return Reach(all_nodes=True) if key == "allNodes" else None


@memoised
def _device(outer: Fields, nested: bool, own_reach: bool) -> Device:
    """In v1beta1, everything but the name is `nested` under "basic"."""
    fields = outer = outer.noting()
    if nested:
        outer.only({"name", "basic"})
        fields = outer.child("basic")
    fields.only(_DEVICE_FIELDS)
    for key in () if own_reach else _REACHES:
        if fields.values.get(key):
            fields.refuse(
                key, "is set, but the slice chooses the nodes", "set perDeviceNodeSelection in the slice instead"
            )
    listed = fields.child("attributes")
    attributes = tuple([(name, _attribute(listed, name)) for name in listed.names(ATTRIBUTE)])
    capacity = _capacities(fields.child("capacity"))
    fields.at_most(None, len(attributes) + len(capacity), _MOST_ENTRIES, "attributes and capacities")
    if (values := sum([len(attribute.values) for _, attribute in attributes])) > _MOST_ATTRIBUTE_VALUES:
        listed.refuse(None, f"has {values:,} values", "Kubernetes allows 48")
    return Device(
        outer.name("name", DNS_LABEL),
        attributes,
        capacity,
        _counter_sets(fields, "consumesCounters", "counterSet"),
        tuple([taint(each, DEVICE_EFFECTS) for each in fields.children("taints", _MOST_TAINTS)]),
        fields.flag("allowMultipleAllocations") if fields.has("allowMultipleAllocations") else None,
        _reach(fields) if own_reach else None,
        fields.flag("bindsToNode"),
        fields.texts("bindingConditions", _MOST_CONDITIONS),
        fields.texts("bindingFailureConditions", _MOST_CONDITIONS),
        tuple([path.lstrip(".") for path in outer.unsupported("")]),
    )


def _attribute(listed: Fields, name: str) -> Attribute:
    fields = listed.child(name)
    present = [key for key, value in fields.values.items() if value is not None and key in _ATTRIBUTE_FIELDS]
    # An empty string is a value here, although one_of takes it for an unset field.
    key = present[0] if len(present) == 1 else fields.having(dict.fromkeys(present, True)).one_of(*_ATTRIBUTE_KEYS)
    fields.only(_ATTRIBUTE_FIELDS)
    if not key.endswith("s"):
        return Attribute(key, (_scalar(fields, key, key),))
    fields.require(key)
    values = [_scalar(fields.having({key: value}), key, key[:-1]) for value in fields.items(key)]
    return Attribute(key[:-1], tuple(values), is_list=True)


def _scalar(fields: Fields, key: str, kind: str) -> int | bool | str:
    if kind == "int":
        return fields.integer(key, -INT64 - 1, INT64)
    if kind == "bool":
        return fields.flag(key)
    if kind == "version":
        return fields.name(key, SEMVER)
    text = fields.text(key)
    fields.at_most(key, len(text.encode()), _LONGEST_STRING, "bytes")
    return text


@memoised
def _capacities(fields: Fields) -> tuple[tuple[str, Capacity], ...]:
    capacities = []
    for name in fields.names(ATTRIBUTE):
        capacity = fields.child(name)
        capacity.only({"value", "requestPolicy"})
        value, policy = capacity.quantity("value", signed=True), capacity.optional("requestPolicy", _policy)
        if policy is not None:
            _check_within(capacity.child("requestPolicy"), policy, value)
        capacities.append((name, Capacity(value, policy)))
    return tuple(capacities)


def _check_within(fields: Fields, policy: RequestPolicy, capacity: Quantity) -> None:
    """A max above the capacity is let through, as in Kubernetes' own allocator cases: it never binds."""
    amounts = [("validValues", each) for each in policy.valid_values]
    for key, amount in (*amounts, ("validRange", policy.minimum), ("default", policy.default)):
        if amount is not None and amount.nanos > capacity.nanos:
            fields.refuse(key, f"{amount} is above the capacity of {capacity}", "lower it")


def _policy(fields: Fields) -> RequestPolicy:
    fields.only({"default", "validValues", "validRange"})
    listed = fields.items("validValues", _MOST_VALID_VALUES)
    values = tuple(fields.having({"validValues": value}).quantity("validValues") for value in listed)
    if any(low.nanos > high.nanos for low, high in pairwise(values)):
        fields.refuse("validValues", f"{', '.join(map(str, values))} are out of order", "list them from low to high")
    bounds = fields.child("validRange")
    bounds.only({"min", "max", "step"})
    if fields.has("validRange"):
        bounds.require("min")
        if values:
            fields.refuse(None, "sets validValues and validRange", "keep one of them")
    if (values or fields.has("validRange")) and not fields.has("default"):
        fields.refuse("default", "is missing", "a policy with validValues or validRange needs one")
    low, high, step = (bounds.optional_quantity(key) for key in ("min", "max", "step"))
    if low and high and low.nanos > high.nanos:
        bounds.refuse("min", f"{low} is above the max of {high}", "lower it")
    if step and not step.nanos:
        bounds.refuse("step", "is 0", "remove it, or use a positive step")
    return RequestPolicy(fields.optional_quantity("default"), values, low, high, step)


def _counter_sets(fields: Fields, key: str, name_key: str) -> tuple[tuple[str, Counters], ...]:
    sets = []
    for each in fields.children(key, _MOST_ENTRIES):
        each.only({name_key, "counters"})
        sets.append((each.name(name_key, DNS_LABEL), _counters(each.child("counters"))))
    if len(sets) > 1:
        fields.distinct(key, [name for name, _ in sets])
    return tuple(sets)


@memoised
def _counters(fields: Fields) -> Counters:
    if not fields.values:
        fields.refuse(None, "is missing or empty", "list at least one counter")
    fields.at_most(None, len(fields.values), _MOST_ENTRIES)
    counters = []
    for name in fields.names(DNS_LABEL):
        counter = fields.child(name)
        counter.only({"value"})
        counters.append((name, counter.quantity("value").nanos))
    return tuple(counters)
