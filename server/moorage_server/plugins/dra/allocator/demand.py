"""Claims that are to be allocated together on one node, checked and joined to their classes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from moorage_server.model.claims import Alternative, ClaimSpec, DeviceClass, DeviceRequest
from moorage_server.model.features import Feature, Features
from moorage_server.model.reasons import CannotEvaluate, Cause, Code, Unschedulable
from moorage_server.plugins.dra.allocator.capacity import Requested
from moorage_server.plugins.dra.cel import Selector, SelectorInvalid, compile_selector
from moorage_server.plugins.dra.search import MAX_DEVICES_PER_CLAIM

Focus = tuple[frozenset[str] | None, tuple[str, ...]]
"""The identifiers that selectors read (None: any), and the attributes that constraints compare."""


@dataclass(slots=True, eq=False)
class SubRequest:
    """One way to meet a request."""

    index: int
    """Its place among all the subrequests of the demand."""
    alternative: Alternative
    device_class: DeviceClass
    class_selectors: tuple[Selector, ...]
    selectors: tuple[Selector, ...]
    capacity: Requested
    constraints: tuple[int, ...]
    """Indexes into DeviceDemand.constraints."""


@dataclass(slots=True, eq=False)
class ResolvedRequest:
    """A request."""

    claim: int
    name: str
    subrequests: tuple[SubRequest, ...]


@dataclass(slots=True, eq=False)
class DeviceDemand:
    """Good for as long as the classes and features that it was built from."""

    specs: tuple[ClaimSpec, ...]
    requests: tuple[ResolvedRequest, ...]
    subrequests: tuple[SubRequest, ...]
    constraints: tuple[tuple[int, bool], ...]
    """For each, its attribute as an index into `focus[1]`, and whether values must be distinct."""
    focus: Focus
    skeleton: Hashable
    """All that a search depends on, apart from which devices the selectors and tolerations let through."""

    @property
    def prioritised(self) -> bool:
        """Whether any request has more than one alternative."""
        return len(self.subrequests) > len(self.requests)


def build_demand(specs: tuple[ClaimSpec, ...], classes: Mapping[str, DeviceClass], features: Features) -> DeviceDemand:
    """Raises Unschedulable for a missing class, and CannotEvaluate for a claim that cannot be evaluated."""
    attributes = tuple(sorted({constraint.attribute for spec in specs for constraint in spec.constraints}))
    requests: list[ResolvedRequest] = []
    subrequests: list[SubRequest] = []
    constraints: list[tuple[int, bool]] = []
    for claim, spec in enumerate(specs):
        _check(spec, features)
        for request in spec.requests:
            first = len(subrequests)
            for alternative in request.alternatives:
                bound = tuple(
                    number
                    for number, constraint in enumerate(spec.constraints, len(constraints))
                    if not constraint.requests
                    or request.name in constraint.requests
                    or alternative.name in constraint.requests
                )
                subrequests.append(_want(len(subrequests), alternative, bound, classes, features))
            requests.append(ResolvedRequest(claim, request.name, tuple(subrequests[first:])))
        constraints += [(attributes.index(each.attribute), each.distinct) for each in spec.constraints]
    shapes = [(want.alternative.count, want.alternative.admin, want.capacity, want.constraints) for want in subrequests]
    skeleton = (*[(ask.claim, len(ask.subrequests)) for ask in requests], tuple(shapes), tuple(constraints))
    return DeviceDemand(
        specs, tuple(requests), tuple(subrequests), tuple(constraints), (_reads(subrequests), attributes), skeleton
    )


def too_many(count: int) -> str:
    return f"requests for {count} devices, and a claim may have at most {MAX_DEVICES_PER_CLAIM}"


def _check(spec: ClaimSpec, features: Features) -> None:
    if spec.unsupported:
        raise CannotEvaluate(f"a claim sets {', '.join(spec.unsupported)}, which Moorage cannot evaluate")
    least = 0
    for request in spec.requests:
        least += min([alternative.count or 0 for alternative in request.alternatives], default=0)
        if features.disabled:
            _check_features(request, features)
    if not features.on(Feature.CONSUMABLE_CAPACITY) and any(constraint.distinct for constraint in spec.constraints):
        raise CannotEvaluate(f"a claim uses distinctAttribute, {_switched_off(Feature.CONSUMABLE_CAPACITY)}")
    if least > MAX_DEVICES_PER_CLAIM:
        raise CannotEvaluate(f"a claim {too_many(least)}")


def _check_features(request: DeviceRequest, features: Features) -> None:
    uses = (
        ("firstAvailable", Feature.PRIORITIZED_LIST, request.prioritised),
        ("adminAccess", Feature.ADMIN_ACCESS, any(each.admin for each in request.alternatives)),
        ("capacity", Feature.CONSUMABLE_CAPACITY, any(each.capacity is not None for each in request.alternatives)),
        ("tolerations", Feature.DEVICE_TAINTS, any(each.tolerations for each in request.alternatives)),
    )
    for field, feature, used in uses:
        if used and not features.on(feature):
            raise CannotEvaluate(f"request {request.name} uses {field}, {_switched_off(feature)}")


def _switched_off(feature: Feature) -> str:
    return f"but the feature {feature} is switched off in this cluster"


def _want(
    index: int, alternative: Alternative, bound: tuple[int, ...], classes: Mapping[str, DeviceClass], features: Features
) -> SubRequest:
    name = alternative.device_class
    if (device_class := classes.get(name)) is None:
        phrase = f"request {alternative.name} names DeviceClass {name}, which does not exist"
        raise Unschedulable(Cause(Code.MISSING_OBJECT, name, phrase))
    capacity = alternative.capacity or ()
    for capacity_name, amount in capacity:
        if amount.nanos < 0:
            raise CannotEvaluate(
                f"request {alternative.name} requests for {amount} of {capacity_name}, which is negative"
            )
    class_selectors = _compile(device_class.selectors, features, f"DeviceClass {name}")
    selectors = _compile(alternative.selectors, features, f"request {alternative.name}")
    return SubRequest(index, alternative, device_class, class_selectors, selectors, capacity, bound)


def _compile(expressions: tuple[str, ...], features: Features, owner: str) -> tuple[Selector, ...]:
    try:
        return tuple([compile_selector(expression, features) for expression in expressions])
    except SelectorInvalid as error:
        raise CannotEvaluate(f"{owner} has an invalid selector: {error}") from error


def _reads(subrequests: list[SubRequest]) -> frozenset[str] | None:
    reads: frozenset[str] = frozenset()
    for want in subrequests:
        for selector in want.class_selectors + want.selectors:
            if selector.reads is None:
                return None
            reads |= selector.reads
    return reads
