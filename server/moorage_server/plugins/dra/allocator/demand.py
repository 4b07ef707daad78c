"""Builds the allocator's input, a DeviceDemand: the claims that must be allocated together on one node.

Building it checks the claims against the feature gates, looks up their DeviceClasses and compiles their selectors. None
of that depends on the node, so pods with the same claim specs share one DeviceDemand.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from moorage_server.model.claims import Alternative, ClaimSpec, DeviceClass, DeviceRequest
from moorage_server.model.features import Feature, Features
from moorage_server.model.reasons import CannotEvaluate, Cause, CauseCode, Unschedulable
from moorage_server.plugins.dra.allocator.capacity import RequestedCapacity, may_be_an_error
from moorage_server.plugins.dra.cel import Selector, SelectorInvalid, compile_selector
from moorage_server.plugins.dra.search import MAX_DEVICES_PER_CLAIM, AdminAccess


class AttributesRead(NamedTuple):
    """The parts of a device that a demand looks at. Devices that agree on these are alike to the demand."""

    by_selectors: frozenset[str] | None
    """Attribute and capacity names, without their domain. None if a selector might read any of them."""
    by_constraints: tuple[str, ...]
    """Fully qualified attribute names, sorted."""


class AttributeConstraint(NamedTuple):
    """A matchAttribute or distinctAttribute constraint."""

    attribute: int
    """An index into `AttributesRead.by_constraints`."""
    distinct: bool


@dataclass(slots=True, eq=False)
class SubRequest:
    """One way to meet a request: its `exactly` field, or one entry of its `firstAvailable` list."""

    index: int
    """Its position in `DeviceDemand.subrequests`."""
    alternative: Alternative
    """The subrequest as the claim states it. Its count is None for allocation mode All."""
    device_class: DeviceClass
    class_selectors: tuple[Selector, ...]
    selectors: tuple[Selector, ...]
    capacity: RequestedCapacity
    constraints: tuple[int, ...]
    """The constraints that apply to it, as indexes into `DeviceDemand.constraints`."""
    admin: AdminAccess
    doubtful_capacity: RequestedCapacity
    """Its capacity if that may be an error on some devices, and otherwise empty."""


@dataclass(slots=True, eq=False)
class ResolvedRequest:
    """One request of a claim. Exactly one of its subrequests must be met, and an earlier one is preferred."""

    claim: int
    """An index into `DeviceDemand.specs`."""
    name: str
    subrequests: tuple[SubRequest, ...]


@dataclass(slots=True, eq=False)
class DeviceDemand:
    """Claims to allocate together on one node. It is valid until a DeviceClass or a feature gate changes."""

    specs: tuple[ClaimSpec, ...]
    requests: tuple[ResolvedRequest, ...]
    subrequests: tuple[SubRequest, ...]
    """Those of all requests, in order."""
    constraints: tuple[AttributeConstraint, ...]
    attributes_read: AttributesRead
    search_key: Hashable
    """Everything that a search depends on, except which devices the selectors and tolerations accept."""
    minor: int
    """The Kubernetes release whose allocator is followed."""

    @property
    def prioritised(self) -> bool:
        """Whether any request has more than one subrequest."""
        return len(self.subrequests) > len(self.requests)


def build_demand(specs: tuple[ClaimSpec, ...], classes: Mapping[str, DeviceClass], features: Features) -> DeviceDemand:
    """Raises Unschedulable for a missing class, and CannotEvaluate for a claim that cannot be evaluated."""
    attributes = tuple(sorted({constraint.attribute for spec in specs for constraint in spec.constraints}))
    requests: list[ResolvedRequest] = []
    subrequests: list[SubRequest] = []
    constraints: list[AttributeConstraint] = []
    for claim, spec in enumerate(specs):
        _check_spec(spec, features)
        for request in spec.requests:
            first = len(subrequests)
            for alternative in request.alternatives:
                applicable = tuple(
                    number
                    for number, constraint in enumerate(spec.constraints, start=len(constraints))
                    if not constraint.requests
                    or request.name in constraint.requests
                    or alternative.name in constraint.requests
                )
                subrequests.append(_subrequest(len(subrequests), alternative, applicable, classes, features))
            requests.append(ResolvedRequest(claim, request.name, tuple(subrequests[first:])))
        for constraint in spec.constraints:
            constraints.append(AttributeConstraint(attributes.index(constraint.attribute), constraint.distinct))
    search_key = (
        tuple([(request.claim, len(request.subrequests)) for request in requests]),
        tuple([(sub.alternative.count, sub.alternative.admin, sub.capacity, sub.constraints) for sub in subrequests]),
        tuple(constraints),
    )
    return DeviceDemand(
        specs=specs,
        requests=tuple(requests),
        subrequests=tuple(subrequests),
        constraints=tuple(constraints),
        attributes_read=AttributesRead(_read_by_selectors(subrequests), attributes),
        search_key=search_key,
        minor=features.minor,
    )


def too_many(count: int) -> str:
    """The end of an error message about a claim that exceeds Kubernetes' limit on devices."""
    return f"asks for {count} devices, and a claim may have at most {MAX_DEVICES_PER_CLAIM}"


def _check_spec(spec: ClaimSpec, features: Features) -> None:
    if spec.unsupported:
        raise CannotEvaluate(f"a claim sets {', '.join(spec.unsupported)}, which Moorage cannot evaluate")
    min_devices = 0
    for request in spec.requests:
        min_devices += min([alternative.count or 0 for alternative in request.alternatives], default=0)
        if features.disabled:
            _check_features(request, features)
    if not features.on(Feature.CONSUMABLE_CAPACITY) and any(constraint.distinct for constraint in spec.constraints):
        raise CannotEvaluate(f"a claim uses distinctAttribute, {_switched_off(Feature.CONSUMABLE_CAPACITY)}")
    if min_devices > MAX_DEVICES_PER_CLAIM:
        raise CannotEvaluate(f"a claim {too_many(min_devices)}")


def _check_features(request: DeviceRequest, features: Features) -> None:
    uses = (
        ("firstAvailable", Feature.PRIORITIZED_LIST, request.prioritised),
        ("adminAccess", Feature.ADMIN_ACCESS, any(sub.admin for sub in request.alternatives)),
        ("capacity", Feature.CONSUMABLE_CAPACITY, any(sub.capacity is not None for sub in request.alternatives)),
        ("tolerations", Feature.DEVICE_TAINTS, any(sub.tolerations for sub in request.alternatives)),
    )
    for field, feature, used in uses:
        if used and not features.on(feature):
            raise CannotEvaluate(f"request {request.name} uses {field}, {_switched_off(feature)}")


def _switched_off(feature: Feature) -> str:
    return f"but the feature {feature} is switched off in this cluster"


def _subrequest(
    index: int,
    alternative: Alternative,
    constraints: tuple[int, ...],
    classes: Mapping[str, DeviceClass],
    features: Features,
) -> SubRequest:
    name = alternative.device_class
    if (device_class := classes.get(name)) is None:
        phrase = f"request {alternative.name} names DeviceClass {name}, which does not exist"
        raise Unschedulable(Cause(CauseCode.MISSING_OBJECT, name, phrase))
    if device_class.unsupported:
        raise CannotEvaluate(
            f"DeviceClass {name} sets {', '.join(device_class.unsupported)}, which Moorage cannot evaluate"
        )
    capacity = alternative.capacity or ()
    for capacity_name, amount in capacity:
        if amount.nanos < 0:
            raise CannotEvaluate(f"request {alternative.name} asks for {amount} of {capacity_name}, which is negative")
    class_selectors = _compile(device_class.selectors, features, f"DeviceClass {name}")
    selectors = _compile(alternative.selectors, features, f"request {alternative.name}")
    admin = AdminAccess.NONE
    if alternative.admin:
        admin = AdminAccess.INDEPENDENT if features.minor >= 38 else AdminAccess.COMPETING
    doubtful = capacity if features.minor >= 38 and may_be_an_error(capacity) else ()
    return SubRequest(
        index, alternative, device_class, class_selectors, selectors, capacity, constraints, admin, doubtful
    )


def _compile(expressions: tuple[str, ...], features: Features, owner: str) -> tuple[Selector, ...]:
    try:
        return tuple([compile_selector(expression, features) for expression in expressions])
    except SelectorInvalid as error:
        raise CannotEvaluate(f"{owner} has an invalid selector: {error}") from error


def _read_by_selectors(subrequests: list[SubRequest]) -> frozenset[str] | None:
    reads: frozenset[str] = frozenset()
    for subrequest in subrequests:
        reads |= {name.split("/", 1)[-1] for name, _ in subrequest.doubtful_capacity}
        for selector in subrequest.class_selectors + subrequest.selectors:
            if selector.reads is None:
                return None
            reads |= selector.reads
    return reads
