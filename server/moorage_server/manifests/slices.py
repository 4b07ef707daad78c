"""Reads ResourceSlices and DeviceTaintRules, in every version of resource.k8s.io.

Each reader of a whole object takes its top-level fields, its metadata and the bytes that will be stored for it.
"""

from __future__ import annotations

from itertools import pairwise

from msgspec.structs import replace

from moorage_server.manifests.claims import (
    V1BETA1,
    cel_selectors,
    expect_fields,
    is_of_unknown_type,
    or_several_slashes,
)
from moorage_server.manifests.fields import Fields, memoised
from moorage_server.manifests.names import ATTRIBUTE, DNS_LABEL, DRIVER, LABEL_KEY, POOL, SEMVER, SUBDOMAIN
from moorage_server.manifests.selectors import DEVICE_EFFECTS, node_selector, taint
from moorage_server.model.base import Meta
from moorage_server.model.label_names import INT64_MAX, INT64_MIN
from moorage_server.model.quantity import Quantity
from moorage_server.model.slices import (
    Attribute,
    Capacity,
    Counters,
    Device,
    DeviceTaintRule,
    NodeAvailability,
    NodeResourceUse,
    RequestPolicy,
    ResourceSlice,
)

# Kubernetes' own limits.
_MAX_DEVICES = 128
_MAX_ENTRIES = 32
_MAX_TAINTS = 16
_MAX_CONDITIONS = 4
_MAX_VALID_VALUES = 10
_MAX_ATTRIBUTE_VALUES = 64
"""Kubernetes allows 48. Its own CEL tests have a device with more, on which `includes` must fail, so that is read too.
"""
_MAX_STRING_BYTES = 64
_NODE_SELECTION_FIELDS = ("nodeName", "nodeSelector", "allNodes")
_SPEC_FIELDS = frozenset({
    "driver", "pool", "devices", "sharedCounters", "perDeviceNodeSelection", "skipNodeOperations",
    "partitionTypeAttribute", *_NODE_SELECTION_FIELDS,
})  # fmt: skip
_DEVICE_FIELDS = frozenset({
    "name", "attributes", "capacity", "consumesCounters", "taints", "bindsToNode", "bindingConditions",
    "bindingFailureConditions", "allowMultipleAllocations", "nodeAllocatableResources", *_NODE_SELECTION_FIELDS,
})  # fmt: skip
_ATTRIBUTE_KEYS = ("int", "bool", "string", "version", "ints", "bools", "strings", "versions")
_ATTRIBUTE_FIELDS = frozenset(_ATTRIBUTE_KEYS)
_QUALIFIED_NAME = or_several_slashes(ATTRIBUTE)


def read_slice(root: Fields, meta: Meta, packed: bytes) -> ResourceSlice:
    spec = root.child("spec").collecting_unsupported()
    spec.allow_only(_SPEC_FIELDS)
    pool = spec.child("pool")
    pool.allow_only({"name", "generation", "resourceSliceCount"})
    available_on = _node_availability(spec, _SPEC_FIELDS, "perDeviceNodeSelection")
    if available_on is not None and available_on.selector is not None:
        spec.child("nodeSelector").check_limit("nodeSelectorTerms", len(available_on.selector.terms), 1)
    counter_sets, unsupported_counters = _counter_sets(spec, "sharedCounters", "name", "spec.")
    v1beta1 = root.values["apiVersion"] == V1BETA1
    devices = tuple([_device(each, v1beta1, available_on is None) for each in spec.children("devices", _MAX_DEVICES)])
    spec.require_unique("devices", [device.name for device in devices])
    # Kubernetes sets a whole counter set aside while the feature gate for valueFrom is off, which Moorage cannot know.
    unsupported_counters += tuple(
        (counter_set, path)
        for device in devices
        for path in device.unsupported_limits
        if path.endswith(".valueFrom")
        for counter_set, _ in device.consumes
    )
    if skipped := spec.texts("skipNodeOperations"):
        devices = tuple(replace(device, skip_node_operations=skipped) for device in devices)
    return ResourceSlice(
        meta,
        packed,
        driver=spec.name("driver", DRIVER),
        pool=pool.name("name", POOL),
        generation=pool.integer("generation", 0, INT64_MAX, default=0),
        slice_count=pool.integer("resourceSliceCount", 1, INT64_MAX),
        available_on=available_on,
        devices=devices,
        counter_sets=counter_sets,
        unsupported=spec.unsupported_paths("spec"),
        unsupported_counters=unsupported_counters,
    )


def read_taint_rule(root: Fields, meta: Meta, packed: bytes) -> DeviceTaintRule:
    spec = root.child("spec").collecting_unsupported()
    expect_fields(spec, {"deviceSelector", "taint"})
    # An unknown field beside the taint might be another way to select devices.
    selects = spec.has("deviceSelector") or bool(spec.collected_paths)
    selector = spec.child("deviceSelector")
    expect_fields(selector, {"all", "driver", "pool", "device", "deviceClassName", "selectors"})
    # Apart from this check, `all` changes nothing: a selector that sets no other field matches every device anyway.
    if selector.boolean("all") and (others := [key for key in ("driver", "pool", "device") if selector.has(key)]):
        selector.refuse("all", f"is true together with {others[0]}", "keep one of them")
    return DeviceTaintRule(
        meta,
        packed,
        taint=taint(spec.child("taint"), DEVICE_EFFECTS),
        selects=selects,
        driver=selector.optional_text("driver"),
        pool=selector.optional_text("pool"),
        device=selector.optional_text("device"),
        device_class=selector.optional_text("deviceClassName"),
        selectors=cel_selectors(selector),
        unsupported=spec.unsupported_paths("spec"),
    )


def _node_availability(fields: Fields, known: frozenset[str], *other_choices: str) -> NodeAvailability | None:
    """Read whichever one of nodeName, nodeSelector and allNodes is set. None if one of `other_choices` is instead."""
    choices = (*_NODE_SELECTION_FIELDS, *other_choices)
    if is_of_unknown_type(fields, frozenset(choices), known):
        # The devices may be on any node. They are never allocated, because of the unsupported field.
        return NodeAvailability(all_nodes=True)
    # A choice that is false, such as `allNodes: false`, counts as unset.
    chosen = {key: value for key in choices if (value := fields.values.get(key)) is not False}
    key = fields.with_values(chosen).one_of(*choices)
    if key == "nodeName":
        return NodeAvailability(node=fields.name(key, SUBDOMAIN))
    if key == "nodeSelector":
        return NodeAvailability(selector=node_selector(fields.child(key)))
    fields.boolean(key)  # Refuses a value that is not a boolean.
    return NodeAvailability(all_nodes=True) if key == "allNodes" else None


@memoised
def _device(outer: Fields, v1beta1: bool, per_device_nodes: bool) -> Device:
    """Read one device of a slice. In v1beta1, all of its fields except the name are under `basic`."""
    fields = outer = outer.collecting_unsupported()
    if v1beta1:
        outer.allow_only({"name", "basic"})
        fields = outer.child("basic")
    fields.allow_only(_DEVICE_FIELDS)
    for key in _NODE_SELECTION_FIELDS:
        if not per_device_nodes and fields.values.get(key):
            fields.refuse(
                key, "is set, but the slice chooses the nodes", "set perDeviceNodeSelection in the slice instead"
            )
    listed = fields.child("attributes")
    attributes = tuple(
        [(name, value) for name in listed.sorted_keys(_QUALIFIED_NAME) if (value := _attribute(listed, name))]
    )
    capacity = _capacities(fields.child("capacity"))
    fields.check_limit(None, len(attributes) + len(capacity), _MAX_ENTRIES, "attributes and capacities")
    if (values := sum([len(attribute.values) for _, attribute in attributes])) > _MAX_ATTRIBUTE_VALUES:
        listed.refuse(None, f"has {values:,} values", "Kubernetes allows 48")
    consumes, unsupported_counters = _counter_sets(fields, "consumesCounters", "counterSet")
    return Device(
        name=outer.name("name", DNS_LABEL),
        attributes=attributes,
        capacity=capacity,
        consumes=consumes,
        taints=tuple([taint(each, DEVICE_EFFECTS) for each in fields.children("taints", _MAX_TAINTS)]),
        shareable=fields.boolean("allowMultipleAllocations") if fields.has("allowMultipleAllocations") else None,
        available_on=_node_availability(fields, _DEVICE_FIELDS) if per_device_nodes else None,
        binds_to_node=fields.boolean("bindsToNode"),
        binding_conditions=fields.texts("bindingConditions", _MAX_CONDITIONS),
        binding_failure_conditions=fields.texts("bindingFailureConditions", _MAX_CONDITIONS),
        node_resources=fields.optional("nodeAllocatableResources", _node_resources) or (),
        unsupported=tuple([path.lstrip(".") for path in outer.unsupported_paths("")]),
        unsupported_limits=tuple([path for _, path in unsupported_counters]),
    )


def _node_resources(fields: Fields) -> tuple[tuple[str, NodeResourceUse], ...]:
    uses = []
    for name in fields.sorted_keys(LABEL_KEY):
        entry = fields.child(name)
        mapping, overhead = entry.child("mapping"), entry.child("overhead")
        entry.allow_only({"mapping", "overhead"})
        mapping.allow_only({"capacityKey", "capacityMultiplier", "deviceMultiplier"})
        overhead.allow_only({"perPod", "perContainer"})
        if capacity_key := mapping.optional_name("capacityKey", _QUALIFIED_NAME):
            mapping.require("capacityMultiplier")
        use = NodeResourceUse(
            mapped=entry.has("mapping"),
            per_device=mapping.quantity("deviceMultiplier").nanos + overhead.quantity("perPod").nanos,
            capacity_key=capacity_key,
            capacity_multiplier=mapping.quantity("capacityMultiplier").nanos,
            per_container=overhead.quantity("perContainer").nanos,
        )
        uses.append((name, use))
    return tuple(uses)


def _attribute(listed: Fields, name: str) -> Attribute | None:
    """None if its value is of a type that Moorage does not know."""
    fields = listed.child(name)
    present = [key for key, value in fields.values.items() if value is not None and key in _ATTRIBUTE_FIELDS]
    if not present and is_of_unknown_type(fields, _ATTRIBUTE_FIELDS):
        return None
    # An empty string is a value here, but `one_of` would treat it as unset, so it is not shown the values.
    key = present[0] if len(present) == 1 else fields.with_values(dict.fromkeys(present, True)).one_of(*_ATTRIBUTE_KEYS)
    fields.allow_only(_ATTRIBUTE_FIELDS)
    if not key.endswith("s"):
        return Attribute(key, (_scalar(fields, key, key),))
    # A list attribute has the plural of its element type as its key, such as "ints".
    fields.require(key)
    values = [_scalar(fields.with_values({key: value}), key, key[:-1]) for value in fields.raw_list(key)]
    return Attribute(key[:-1], tuple(values), is_list=True)


def _scalar(fields: Fields, key: str, kind: str) -> int | bool | str:
    if kind == "int":
        return fields.integer(key, INT64_MIN, INT64_MAX)
    if kind == "bool":
        return fields.boolean(key)
    if kind == "version":
        return fields.name(key, SEMVER)
    text = fields.text(key)
    fields.check_limit(key, len(text.encode()), _MAX_STRING_BYTES, "bytes")
    return text


@memoised
def _capacities(fields: Fields) -> tuple[tuple[str, Capacity], ...]:
    capacities = []
    for name in fields.sorted_keys(_QUALIFIED_NAME):
        capacity = fields.child(name)
        capacity.allow_only({"value", "requestPolicy"})
        value, policy = capacity.quantity("value", signed=True), capacity.optional("requestPolicy", _request_policy)
        if policy is not None:
            _check_policy_within_capacity(capacity.child("requestPolicy"), policy, value)
        capacities.append((name, Capacity(value, policy)))
    return tuple(capacities)


def _check_policy_within_capacity(fields: Fields, policy: RequestPolicy, capacity: Quantity) -> None:
    """Refuse a requestPolicy with amounts above the device's capacity.

    The exception is validRange.max, which then has no effect. Kubernetes' own allocator tests have such a max.
    """
    amounts = [("validValues", each) for each in policy.valid_values]
    for key, amount in (*amounts, ("validRange", policy.minimum), ("default", policy.default)):
        if amount is not None and amount.nanos > capacity.nanos:
            fields.refuse(key, f"{amount} is above the capacity of {capacity}", "lower it")


def _request_policy(fields: Fields) -> RequestPolicy:
    fields.allow_only({"default", "validValues", "validRange"})
    listed = fields.raw_list("validValues", _MAX_VALID_VALUES)
    values = tuple(fields.with_values({"validValues": value}).quantity("validValues", signed=True) for value in listed)
    if any(low.nanos > high.nanos for low, high in pairwise(values)):
        fields.refuse("validValues", f"{', '.join(map(str, values))} are out of order", "list them from low to high")
    bounds = fields.child("validRange")
    bounds.allow_only({"min", "max", "step"})
    if fields.has("validRange"):
        bounds.require("min")
        if values:
            fields.refuse(None, "sets validValues and validRange", "keep one of them")
    if (values or fields.has("validRange")) and not fields.has("default"):
        fields.refuse("default", "is missing", "a policy with validValues or validRange needs one")
    low, high, step = (bounds.quantity(key, signed=True) if bounds.has(key) else None for key in ("min", "max", "step"))
    if low and high and low.nanos > high.nanos:
        bounds.refuse("min", f"{low} is above the max of {high}", "lower it")
    if step and not step.nanos:
        bounds.refuse("step", "is 0", "remove it, or use a positive step")
    default = fields.quantity("default", signed=True) if fields.has("default") else None
    # Older API servers accept negative amounts, with which a share could give capacity back.
    for key, amounts in (("default", [default]), ("validValues", values), ("validRange", [low, high, step])):
        if any(amount is not None and amount.nanos < 0 for amount in amounts):
            fields.report_unsupported(key)
    return RequestPolicy(default, values, low, high, step)


def _counter_sets(
    fields: Fields, key: str, name_key: str, prefix: str = ""
) -> tuple[tuple[tuple[str, Counters], ...], tuple[tuple[str, str], ...]]:
    """Read a slice's sharedCounters or a device's consumesCounters. `name_key` is the field that names each set.

    Also returns each unsupported field, such as consumptionPolicy, as its counter set and its path after `prefix`.
    """
    sets, unsupported = [], []
    for each in fields.children(key, _MAX_ENTRIES):
        each = each.collecting_unsupported()
        # An empty list of groups is the same as none.
        each.allow_only(
            {name_key, "counters", *([] if each.raw_list("compatibilityGroups") else ["compatibilityGroups"])}
        )
        name = each.name(name_key, DNS_LABEL)
        sets.append((name, _counters(each.child("counters"))))
        unsupported += [(name, path) for path in each.unsupported_paths(f"{prefix}{key}[{each.index}]")]
    if len(sets) > 1:
        fields.require_unique(key, [name for name, _ in sets])
    return tuple(sets), tuple(unsupported)


@memoised
def _counters(fields: Fields) -> Counters:
    if not fields.values:
        fields.refuse(None, "is missing or empty", "list at least one counter")
    fields.check_limit(None, len(fields.values), _MAX_ENTRIES)
    counters = []
    for name in fields.sorted_keys(DNS_LABEL):
        counter = fields.child(name)
        counter.allow_only({"value"})
        counters.append((name, counter.quantity("value", signed=True).nanos))
    return tuple(counters)
