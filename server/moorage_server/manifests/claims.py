"""Reads DeviceClasses, ResourceClaims, ResourceClaimTemplates and allocations, in every version of resource.k8s.io.

Each reader of a whole object takes its top-level fields, its metadata and the bytes that will be stored for it.
"""

from __future__ import annotations

from collections.abc import Set

from moorage_server.manifests.fields import Fields, interned, memoised
from moorage_server.manifests.metadata import read_annotations, read_labels
from moorage_server.manifests.names import DNS_LABEL, DRIVER, FULL_ATTRIBUTE, LABEL_KEY, POOL, SUBDOMAIN, NameFormat
from moorage_server.manifests.selectors import device_toleration, document_fields, node_selector
from moorage_server.model.base import Json, Meta
from moorage_server.model.claims import (
    Allocation,
    Alternative,
    ClaimConfig,
    ClaimSpec,
    Consumer,
    DeviceClass,
    DeviceConstraint,
    DeviceRequest,
    DeviceResult,
    DeviceStatus,
    ResourceClaim,
    ResourceClaimTemplate,
)
from moorage_server.model.errors import quote
from moorage_server.model.label_names import INT64_MAX
from moorage_server.model.quantity import Quantity

V1BETA1 = "resource.k8s.io/v1beta1"
_CAPACITY_NAME = NameFormat("capacity name", lambda name: True, "put it in quotes")
"""The API server accepts any text as the name of a capacity in a request or a result."""

# Kubernetes' own limits.
_MAX_ENTRIES = 32
_MAX_ALTERNATIVES = 8
_MAX_TOLERATIONS = 16
_MAX_CONSUMERS = 256
_MAX_TEXT_BYTES = 10 * 1024
_ALTERNATIVE_FIELDS = frozenset({"deviceClassName", "selectors", "allocationMode", "count", "tolerations", "capacity"})
_EXACT_FIELDS = _ALTERNATIVE_FIELDS | {"adminAccess"}
_SUBREQUEST_FIELDS = _ALTERNATIVE_FIELDS | {"name"}
_V1BETA1_REQUEST_FIELDS = _EXACT_FIELDS | {"name", "firstAvailable"}
_RESULT_FIELDS = frozenset({
    "request", "driver", "pool", "device", "adminAccess", "tolerations", "bindingConditions",
    "bindingFailureConditions", "shareID", "consumedCapacity", "skipNodeOperations", "consumedCounters",
})  # fmt: skip


def read_device_class(root: Fields, meta: Meta, packed: bytes) -> DeviceClass:
    spec = root.child("spec").collecting_unsupported()
    expect_fields(spec, {"selectors", "config", "extendedResourceName", "extendedResourceRequest"})
    extended_request = spec.child("extendedResourceRequest")
    extended_request.allow_only({"capacity"})
    return DeviceClass(
        meta,
        packed,
        selectors=cel_selectors(spec),
        config=tuple(map(_opaque_config, spec.children("config", _MAX_ENTRIES))),
        extended_resource=spec.optional_name("extendedResourceName", LABEL_KEY),
        extended_capacity=extended_request.optional("capacity", _capacity),
        unsupported=spec.unsupported_paths("spec"),
    )


def read_claim(root: Fields, meta: Meta, packed: bytes) -> ResourceClaim:
    spec = _claim_spec(root.child("spec"), root.values["apiVersion"] == V1BETA1)
    if "status" not in root.values:
        return ResourceClaim(meta, packed, spec)
    status = root.child("status").collecting_unsupported()
    expect_fields(status, {"allocation", "reservedFor", "devices"})
    return ResourceClaim(
        meta,
        packed,
        spec,
        status.optional("allocation", _allocation),
        tuple(map(_consumer, status.children("reservedFor", _MAX_CONSUMERS))),
        tuple(map(_device_status, status.children("devices"))),
        status.unsupported_paths("status"),
    )


def read_claim_template(root: Fields, meta: Meta, packed: bytes) -> ResourceClaimTemplate:
    template = root.child("spec")
    template.allow_only({"metadata", "spec"})
    # These are only validated here. They are copied from the stored manifest when a claim is generated.
    read_labels(template.child("metadata").child("labels"))
    read_annotations(template.child("metadata").child("annotations"))
    return ResourceClaimTemplate(
        meta, packed, _claim_spec(template.child("spec"), root.values["apiVersion"] == V1BETA1)
    )


def read_allocation(document: Json) -> Allocation:
    """Reads an AllocationResult, as found in a claim's status.allocation."""
    return _allocation(document_fields(document, "allocation"))


def or_several_slashes(name_format: NameFormat) -> NameFormat:
    """The API server does not check the name of an attribute or a capacity that has more than one slash."""
    return name_format._replace(matches=lambda name: name_format.matches(name) or name.count("/") > 1)


def expect_fields(fields: Fields, known: Set[str]) -> None:
    """Refuse a misspelling of a known field, and report any other unknown field as unsupported."""
    if not fields.values.keys() <= known:
        fields.refuse_typos(known)
        fields.allow_only(known)


def is_of_unknown_type(fields: Fields, choices: Set[str], others: Set[str] = frozenset()) -> bool:
    """Whether a mapping that needs one of `choices` has an unknown field instead, which is reported as unsupported.

    That is how a newer release adds a type of selector, request or attribute. `others` are its other known fields.
    """
    known = choices | others
    if fields.values.keys() <= known or any(map(fields.has, choices)):
        return False
    expect_fields(fields, known)
    return any(fields.has(key) for key in fields.values if key not in known)


def cel_selectors(fields: Fields) -> tuple[str, ...]:
    """The CEL expressions in the `selectors` field. They are not compiled here."""
    expressions = []
    for selector in fields.children("selectors", _MAX_ENTRIES):
        if is_of_unknown_type(selector, {"cel"}):
            continue
        selector.require("cel")
        selector.allow_only({"cel"})
        cel = selector.child("cel")
        expression = cel.required_text("expression")
        cel.allow_only({"expression"})
        cel.check_limit("expression", len(expression.encode()), _MAX_TEXT_BYTES, "bytes")
        expressions.append(expression)
    return tuple(expressions)


@memoised
def _claim_spec(spec: Fields, v1beta1: bool) -> ClaimSpec:
    spec = spec.collecting_unsupported()
    spec.allow_only({"devices"})
    devices = spec.child("devices")
    devices.allow_only({"requests", "constraints", "config"})
    requests = tuple([_request(each, v1beta1) for each in devices.children("requests", _MAX_ENTRIES)])
    devices.require_unique("requests", [request.name for request in requests])
    names = {request.name for request in requests}
    for request in requests:
        names.update(alternative.name for alternative in request.alternatives)
    constraints = tuple([_constraint(each, names) for each in devices.children("constraints", _MAX_ENTRIES)])
    config = [
        ClaimConfig(_opaque_config(each), _request_names(each, names))
        for each in devices.children("config", _MAX_ENTRIES)
    ]
    return interned(ClaimSpec(requests, constraints, tuple(config), spec.unsupported_paths("spec")))


def _request(fields: Fields, v1beta1: bool) -> DeviceRequest:
    """Read an entry of spec.devices.requests. In v1beta1 the fields of `exactly` are directly in the request."""
    name = fields.name("name", DNS_LABEL)
    if is_of_unknown_type(fields, {"exactly", "firstAvailable", "deviceClassName"}, _V1BETA1_REQUEST_FIELDS):
        return DeviceRequest(name, ())
    exact_key = "deviceClassName" if v1beta1 else "exactly"
    subrequests = fields.children("firstAvailable", _MAX_ALTERNATIVES)
    if fields.has("exactly" if v1beta1 else "deviceClassName"):
        fix = "v1beta1 has no 'exactly' level; v1 and v1beta2 put deviceClassName and the rest under it"
        fields.refuse(None, "is written for another apiVersion", fix)
    if bool(subrequests) == bool(fields.values.get(exact_key)):
        problem = "asks in two ways" if subrequests else "asks for nothing"
        fields.refuse(None, problem, f"set exactly one of {exact_key}, firstAvailable")
    if not subrequests:
        exact = fields if v1beta1 else fields.child("exactly")
        fields.allow_only(_V1BETA1_REQUEST_FIELDS if v1beta1 else {"name", "exactly", "firstAvailable"})
        exact.allow_only(_V1BETA1_REQUEST_FIELDS if v1beta1 else _EXACT_FIELDS)
        return DeviceRequest(name, (_alternative(exact, name, exact.boolean("adminAccess")),))
    # The fields of an exact request may be present beside firstAvailable, as long as they are empty.
    fields.with_values({key: value for key, value in fields.values.items() if value}).allow_only(
        {"name", "firstAvailable"}
    )
    alternatives = []
    for each in subrequests:
        each.allow_only(_SUBREQUEST_FIELDS)
        alternatives.append(_alternative(each, f"{name}/{each.name('name', DNS_LABEL)}", admin=False))
    fields.require_unique("firstAvailable", [each.name for each in alternatives])
    return DeviceRequest(name, tuple(alternatives), prioritised=True)


def _alternative(fields: Fields, name: str, admin: bool) -> Alternative:
    """Read a request's `exactly`, or one subrequest of its `firstAvailable`."""
    all_devices = fields.enum("allocationMode", ("ExactCount", "All"), "ExactCount") == "All"
    # The API server cannot tell a count of zero from an absent one, and defaults both to one.
    count = fields.integer("count", 0, INT64_MAX, default=0)
    if all_devices and count:
        fields.refuse("count", f"is {count} with allocationMode All", "remove it, or use ExactCount")
    return Alternative(
        name=name,
        device_class=fields.name("deviceClassName", SUBDOMAIN),
        count=None if all_devices else (count or 1),
        selectors=cel_selectors(fields),
        capacity=fields.optional("capacity", _capacity),
        tolerations=tuple(map(device_toleration, fields.children("tolerations", _MAX_TOLERATIONS))),
        admin=admin,
    )


def _capacity(fields: Fields) -> tuple[tuple[str, Quantity], ...]:
    fields.allow_only({"requests"})
    requests = fields.child("requests")
    return tuple([(name, requests.quantity(name, signed=True)) for name in requests.sorted_keys(_CAPACITY_NAME)])


def _constraint(fields: Fields, names: set[str]) -> DeviceConstraint:
    if is_of_unknown_type(fields, {"matchAttribute", "distinctAttribute"}, {"requests"}):
        return DeviceConstraint("")
    fields.allow_only({"requests", "matchAttribute", "distinctAttribute"})
    key = fields.one_of("matchAttribute", "distinctAttribute")
    return DeviceConstraint(
        fields.name(key, or_several_slashes(FULL_ATTRIBUTE)), key == "distinctAttribute", _request_names(fields, names)
    )


def _request_names(fields: Fields, names: set[str]) -> tuple[str, ...]:
    """The requests that a constraint or config entry applies to. Each must be one of the claim's `names`."""
    targets = fields.texts("requests", _MAX_ENTRIES)
    for target in targets:
        if target not in names:
            fields.refuse(
                "requests", f"{quote(target)} is not a request of this claim", f"use one of {quote(sorted(names))}"
            )
    return targets


def _opaque_config(fields: Fields) -> bytes:
    """Validate a config entry, and return its `opaque` field as JSON."""
    if is_of_unknown_type(fields, {"opaque"}, {"requests"}):
        return b"{}"
    fields.require("opaque")
    fields.allow_only({"opaque", "requests"})
    opaque = fields.child("opaque")
    expect_fields(opaque, {"driver", "parameters"})
    opaque.name("driver", DRIVER)
    text = opaque.json()
    # The limit is on `parameters` alone, which can exceed it only if the whole field does.
    if len(text) > _MAX_TEXT_BYTES:
        opaque.check_limit("parameters", len(opaque.child("parameters").json()), _MAX_TEXT_BYTES, "bytes")
    return text


def _allocation(fields: Fields) -> Allocation:
    fields = fields.collecting_unsupported()
    expect_fields(fields, {"devices", "nodeSelector", "allocationTimestamp"})
    devices = fields.child("devices")
    expect_fields(devices, {"results", "config"})
    for config in devices.children("config"):
        config.allow_only({"source", "requests", "opaque"})
        config.child("opaque").allow_only({"driver", "parameters"})
    results = tuple(map(_result, devices.children("results", _MAX_ENTRIES)))
    selector = fields.optional("nodeSelector", node_selector)
    of_results = [path for result in results for path in result.unsupported]
    return Allocation(results, selector, fields.json(), (*fields.unsupported_paths("status.allocation"), *of_results))


def _result(fields: Fields) -> DeviceResult:
    fields = fields.collecting_unsupported()
    expect_fields(fields, _RESULT_FIELDS)
    for toleration in fields.children("tolerations"):
        toleration.allow_only({"key", "operator", "value", "effect", "tolerationSeconds"})
    consumed = fields.child("consumedCapacity")
    return DeviceResult(
        request=fields.required_text("request"),
        driver=fields.name("driver", DRIVER),
        pool=fields.name("pool", POOL),
        device=fields.name("device", DNS_LABEL),
        admin=fields.boolean("adminAccess"),
        share_id=fields.text("shareID"),
        consumed=tuple(
            [(name, consumed.quantity(name, signed=True).nanos) for name in consumed.sorted_keys(_CAPACITY_NAME)]
        ),
        binding_conditions=fields.texts("bindingConditions"),
        binding_failure_conditions=fields.texts("bindingFailureConditions"),
        consumed_counters=_consumed_counters(fields),
        skip_node_operations=fields.texts("skipNodeOperations"),
        unsupported=fields.unsupported_paths("status.allocation.devices.results[]"),
    )


def _consumed_counters(result: Fields) -> tuple[tuple[str, str, int], ...]:
    consumed = []
    for each in result.children("consumedCounters"):
        each.allow_only({"counterSet", "counters"})
        counter_set, counters = each.name("counterSet", DNS_LABEL), each.child("counters")
        consumed += [(counter_set, name, counters.quantity(name).nanos) for name in counters.sorted_keys(DNS_LABEL)]
    return tuple(consumed)


def _consumer(fields: Fields) -> Consumer:
    fields.allow_only({"resource", "name", "uid", "apiGroup"})
    return Consumer(
        fields.required_text("resource"), fields.required_text("name"), fields.text("uid"), fields.text("apiGroup")
    )


def _device_status(fields: Fields) -> DeviceStatus:
    true_conditions = frozenset(
        each.text("type") for each in fields.children("conditions") if each.text("status") == "True"
    )
    return DeviceStatus(
        fields.text("driver"), fields.text("pool"), fields.text("device"), fields.text("shareID"), true_conditions
    )
