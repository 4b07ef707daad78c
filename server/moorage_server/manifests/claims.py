"""Device classes, claims, claim templates and allocations, in every API version."""

from __future__ import annotations

from moorage_server.manifests.fields import INT64, Fields, interned, memoised
from moorage_server.manifests.metadata import read_annotations, read_labels
from moorage_server.manifests.names import ATTRIBUTE, DNS_LABEL, DRIVER, FULL_ATTRIBUTE, KEY, POOL, SUBDOMAIN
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
from moorage_server.model.quantity import Quantity

V1BETA1 = "resource.k8s.io/v1beta1"

_MOST_ENTRIES = 32
_MOST_ALTERNATIVES = 8
_MOST_TOLERATIONS = 16
_MOST_CONSUMERS = 256
_LONGEST_TEXT = 10 * 1024
_ASK_FIELDS = frozenset({"deviceClassName", "selectors", "allocationMode", "count", "tolerations", "capacity"})
_EXACT_FIELDS = _ASK_FIELDS | {"adminAccess"}
_SUBREQUEST_FIELDS = _ASK_FIELDS | {"name"}
_FLAT_REQUEST_FIELDS = _EXACT_FIELDS | {"name", "firstAvailable"}
_RESULT_FIELDS = frozenset({
    "request", "driver", "pool", "device", "adminAccess", "tolerations", "bindingConditions",
    "bindingFailureConditions", "shareID", "consumedCapacity",
})  # fmt: skip


def read_device_class(root: Fields, meta: Meta, packed: bytes) -> DeviceClass:
    spec = root.child("spec")
    spec.only({"selectors", "config", "extendedResourceName"})
    config = tuple(map(_opaque, spec.children("config", _MOST_ENTRIES)))
    return DeviceClass(meta, packed, cel_selectors(spec), config, spec.optional_name("extendedResourceName", KEY))


def read_claim(root: Fields, meta: Meta, packed: bytes) -> ResourceClaim:
    spec = _claim_spec(root.child("spec"), root.values["apiVersion"] == V1BETA1)
    if "status" not in root.values:
        return ResourceClaim(meta, packed, spec)
    status = root.child("status")
    status.not_misspelt({"allocation", "reservedFor", "devices"})
    return ResourceClaim(
        meta,
        packed,
        spec,
        status.optional("allocation", _allocation),
        tuple(map(_consumer, status.children("reservedFor", _MOST_CONSUMERS))),
        tuple(map(_device_status, status.children("devices"))),
    )


def read_claim_template(root: Fields, meta: Meta, packed: bytes) -> ResourceClaimTemplate:
    template = root.child("spec")
    template.only({"metadata", "spec"})
    read_labels(template.child("metadata").child("labels"))
    read_annotations(template.child("metadata").child("annotations"))
    return ResourceClaimTemplate(
        meta, packed, _claim_spec(template.child("spec"), root.values["apiVersion"] == V1BETA1)
    )


def read_allocation(document: Json) -> Allocation:
    """Reads an AllocationResult, as found in a claim's status.allocation."""
    return _allocation(document_fields(document, "allocation"))


def cel_selectors(fields: Fields) -> tuple[str, ...]:
    expressions = []
    for selector in fields.children("selectors", _MOST_ENTRIES):
        selector.require("cel")
        selector.only({"cel"})
        cel = selector.child("cel")
        expression = cel.required_text("expression")
        cel.only({"expression"})
        cel.at_most("expression", len(expression.encode()), _LONGEST_TEXT, "bytes")
        expressions.append(expression)
    return tuple(expressions)


@memoised
def _claim_spec(spec: Fields, flat: bool) -> ClaimSpec:
    spec = spec.noting()
    spec.only({"devices"})
    devices = spec.child("devices")
    devices.only({"requests", "constraints", "config"})
    requests = tuple([_request(each, flat) for each in devices.children("requests", _MOST_ENTRIES)])
    devices.distinct("requests", [request.name for request in requests])
    names = {request.name for request in requests} | {
        each.name for request in requests for each in request.alternatives
    }
    constraints = tuple([_constraint(each, names) for each in devices.children("constraints", _MOST_ENTRIES)])
    config = [ClaimConfig(_opaque(each), _targets(each, names)) for each in devices.children("config", _MOST_ENTRIES)]
    return interned(ClaimSpec(requests, constraints, tuple(config), spec.unsupported("spec")))


def _request(fields: Fields, flat: bool) -> DeviceRequest:
    """In v1beta1, which is `flat`, an exact request's fields stand beside its name."""
    name = fields.name("name", DNS_LABEL)
    exact_key = "deviceClassName" if flat else "exactly"
    subrequests = fields.children("firstAvailable", _MOST_ALTERNATIVES)
    if fields.has("deviceClassName" if not flat else "exactly"):
        fix = "v1beta1 has no 'exactly' level; v1 and v1beta2 put deviceClassName and the rest under it"
        fields.refuse(None, "is written for another apiVersion", fix)
    if bool(subrequests) == bool(fields.values.get(exact_key)):
        problem = "asks in two ways" if subrequests else "asks for nothing"
        fields.refuse(None, problem, f"set exactly one of {exact_key}, firstAvailable")
    if not subrequests:
        exact = fields if flat else fields.child("exactly")
        fields.only(_FLAT_REQUEST_FIELDS if flat else {"name", "exactly", "firstAvailable"})
        exact.only(_FLAT_REQUEST_FIELDS if flat else _EXACT_FIELDS)
        return DeviceRequest(name, (_alternative(exact, name, exact.flag("adminAccess")),))
    fields.having({key: value for key, value in fields.values.items() if value}).only({"name", "firstAvailable"})
    alternatives = []
    for each in subrequests:
        each.only(_SUBREQUEST_FIELDS)
        alternatives.append(_alternative(each, f"{name}/{each.name('name', DNS_LABEL)}", admin=False))
    fields.distinct("firstAvailable", [each.name for each in alternatives])
    return DeviceRequest(name, tuple(alternatives), prioritised=True)


def _alternative(fields: Fields, name: str, admin: bool) -> Alternative:
    everything = fields.choice("allocationMode", ("ExactCount", "All"), "ExactCount") == "All"
    # The API server cannot tell a count of zero from none, and defaults both to one.
    count = fields.integer("count", 0, INT64, default=0)
    if everything and count:
        fields.refuse("count", f"is {count} with allocationMode All", "remove it, or use ExactCount")
    return Alternative(
        name,
        fields.name("deviceClassName", SUBDOMAIN),
        None if everything else count or 1,
        cel_selectors(fields),
        fields.optional("capacity", _capacity),
        tuple(map(device_toleration, fields.children("tolerations", _MOST_TOLERATIONS))),
        admin,
    )


def _capacity(fields: Fields) -> tuple[tuple[str, Quantity], ...]:
    fields.only({"requests"})
    requests = fields.child("requests")
    return tuple([(name, requests.quantity(name)) for name in requests.names(ATTRIBUTE)])


def _constraint(fields: Fields, names: set[str]) -> DeviceConstraint:
    fields.only({"requests", "matchAttribute", "distinctAttribute"})
    key = fields.one_of("matchAttribute", "distinctAttribute")
    return DeviceConstraint(fields.name(key, FULL_ATTRIBUTE), key == "distinctAttribute", _targets(fields, names))


def _targets(fields: Fields, names: set[str]) -> tuple[str, ...]:
    targets = fields.texts("requests", _MOST_ENTRIES)
    for target in targets:
        if target not in names:
            fields.refuse(
                "requests", f"{quote(target)} is not a request of this claim", f"use one of {quote(sorted(names))}"
            )
    return targets


def _opaque(fields: Fields) -> bytes:
    fields.require("opaque")
    fields.only({"opaque", "requests"})
    opaque = fields.child("opaque")
    opaque.name("driver", DRIVER)
    text = opaque.json()
    if len(text) > _LONGEST_TEXT:
        opaque.at_most("parameters", len(opaque.child("parameters").json()), _LONGEST_TEXT, "bytes")
    return text


def _allocation(fields: Fields) -> Allocation:
    fields.not_misspelt({"devices", "nodeSelector", "allocationTimestamp"})
    devices = fields.child("devices")
    devices.not_misspelt({"results", "config"})
    results = tuple(map(_result, devices.children("results", _MOST_ENTRIES)))
    return Allocation(results, fields.optional("nodeSelector", node_selector), fields.json())


def _result(fields: Fields) -> DeviceResult:
    fields.not_misspelt(_RESULT_FIELDS)
    consumed = fields.child("consumedCapacity")
    return DeviceResult(
        fields.required_text("request"),
        fields.name("driver", DRIVER),
        fields.name("pool", POOL),
        fields.name("device", DNS_LABEL),
        fields.flag("adminAccess"),
        fields.text("shareID"),
        tuple([(name, consumed.quantity(name).nanos) for name in consumed.names(ATTRIBUTE)]),
        fields.texts("bindingConditions"),
        fields.texts("bindingFailureConditions"),
    )


def _consumer(fields: Fields) -> Consumer:
    return Consumer(
        fields.required_text("resource"), fields.required_text("name"), fields.text("uid"), fields.text("apiGroup")
    )


def _device_status(fields: Fields) -> DeviceStatus:
    true = frozenset(each.text("type") for each in fields.children("conditions") if each.text("status") == "True")
    return DeviceStatus(fields.text("driver"), fields.text("pool"), fields.text("device"), fields.text("shareID"), true)
