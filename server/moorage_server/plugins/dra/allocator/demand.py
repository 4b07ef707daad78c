"""Claims that are to be allocated together on one node, checked and joined to their classes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from moorage_server.model.claims import Alternative, ClaimSpec, DeviceClass, DeviceRequest
from moorage_server.model.features import Feature, Features
from moorage_server.model.reasons import Cause, Code, Unjudgeable, Unplaceable
from moorage_server.plugins.dra.allocator.capacity import Requested
from moorage_server.plugins.dra.cel import Selector, SelectorInvalid, compile_selector
from moorage_server.plugins.dra.search import MAX_DEVICES_PER_CLAIM

Focus = tuple[frozenset[str] | None, tuple[str, ...]]
"""The identifiers that selectors read (None: any), and the attributes that constraints compare."""


@dataclass(slots=True, eq=False)
class Want:
    """One way to meet a request."""

    index: int
    """Its place among all the wants of the demand."""
    alternative: Alternative
    device_class: DeviceClass
    class_selectors: tuple[Selector, ...]
    selectors: tuple[Selector, ...]
    capacity: Requested
    constraints: tuple[int, ...]
    """Indexes into DeviceDemand.constraints."""


@dataclass(slots=True, eq=False)
class Ask:
    """A request."""

    claim: int
    name: str
    wants: tuple[Want, ...]


@dataclass(slots=True, eq=False)
class DeviceDemand:
    """Good for as long as the classes and features that it was built from."""

    specs: tuple[ClaimSpec, ...]
    asks: tuple[Ask, ...]
    wants: tuple[Want, ...]
    constraints: tuple[tuple[int, bool], ...]
    """For each, its attribute as an index into `focus[1]`, and whether values must be distinct."""
    focus: Focus
    skeleton: Hashable
    """All that a search depends on, apart from which devices the selectors and tolerations let through."""

    @property
    def prioritised(self) -> bool:
        """Whether any request has more than one alternative."""
        return len(self.wants) > len(self.asks)


def build_demand(specs: tuple[ClaimSpec, ...], classes: Mapping[str, DeviceClass], features: Features) -> DeviceDemand:
    """Raises Unplaceable for a missing class, and Unjudgeable for a claim that cannot be evaluated."""
    attributes = tuple(sorted({constraint.attribute for spec in specs for constraint in spec.constraints}))
    asks: list[Ask] = []
    wants: list[Want] = []
    constraints: list[tuple[int, bool]] = []
    for claim, spec in enumerate(specs):
        _check(spec, features)
        for request in spec.requests:
            first = len(wants)
            for alternative in request.alternatives:
                bound = tuple(
                    number
                    for number, constraint in enumerate(spec.constraints, len(constraints))
                    if not constraint.requests
                    or request.name in constraint.requests
                    or alternative.name in constraint.requests
                )
                wants.append(_want(len(wants), alternative, bound, classes, features))
            asks.append(Ask(claim, request.name, tuple(wants[first:])))
        constraints += [(attributes.index(each.attribute), each.distinct) for each in spec.constraints]
    shapes = [(want.alternative.count, want.alternative.admin, want.capacity, want.constraints) for want in wants]
    skeleton = (*[(ask.claim, len(ask.wants)) for ask in asks], tuple(shapes), tuple(constraints))
    return DeviceDemand(specs, tuple(asks), tuple(wants), tuple(constraints), (_reads(wants), attributes), skeleton)


def too_many(count: int) -> str:
    return f"asks for {count} devices, and a claim may have at most {MAX_DEVICES_PER_CLAIM}"


def _check(spec: ClaimSpec, features: Features) -> None:
    if spec.unsupported:
        raise Unjudgeable(f"a claim sets {', '.join(spec.unsupported)}, which Moorage cannot evaluate")
    least = 0
    for request in spec.requests:
        least += min([alternative.count or 0 for alternative in request.alternatives], default=0)
        if features.disabled:
            _check_features(request, features)
    if not features.on(Feature.CONSUMABLE_CAPACITY) and any(constraint.distinct for constraint in spec.constraints):
        raise Unjudgeable(f"a claim uses distinctAttribute, {_switched_off(Feature.CONSUMABLE_CAPACITY)}")
    if least > MAX_DEVICES_PER_CLAIM:
        raise Unjudgeable(f"a claim {too_many(least)}")


def _check_features(request: DeviceRequest, features: Features) -> None:
    uses = (
        ("firstAvailable", Feature.PRIORITIZED_LIST, request.prioritised),
        ("adminAccess", Feature.ADMIN_ACCESS, any(each.admin for each in request.alternatives)),
        ("capacity", Feature.CONSUMABLE_CAPACITY, any(each.capacity is not None for each in request.alternatives)),
        ("tolerations", Feature.DEVICE_TAINTS, any(each.tolerations for each in request.alternatives)),
    )
    for field, feature, used in uses:
        if used and not features.on(feature):
            raise Unjudgeable(f"request {request.name} uses {field}, {_switched_off(feature)}")


def _switched_off(feature: Feature) -> str:
    return f"but the feature {feature} is switched off in this cluster"


def _want(
    index: int, alternative: Alternative, bound: tuple[int, ...], classes: Mapping[str, DeviceClass], features: Features
) -> Want:
    name = alternative.device_class
    if (device_class := classes.get(name)) is None:
        phrase = f"request {alternative.name} names DeviceClass {name}, which does not exist"
        raise Unplaceable(Cause(Code.MISSING_OBJECT, name, phrase))
    capacity = alternative.capacity or ()
    for capacity_name, amount in capacity:
        if amount.nanos < 0:
            raise Unjudgeable(f"request {alternative.name} asks for {amount} of {capacity_name}, which is negative")
    class_selectors = _compile(device_class.selectors, features, f"DeviceClass {name}")
    selectors = _compile(alternative.selectors, features, f"request {alternative.name}")
    return Want(index, alternative, device_class, class_selectors, selectors, capacity, bound)


def _compile(expressions: tuple[str, ...], features: Features, owner: str) -> tuple[Selector, ...]:
    try:
        return tuple([compile_selector(expression, features) for expression in expressions])
    except SelectorInvalid as error:
        raise Unjudgeable(f"{owner} has an invalid selector: {error}") from error


def _reads(wants: list[Want]) -> frozenset[str] | None:
    reads: frozenset[str] = frozenset()
    for want in wants:
        for selector in want.class_selectors + want.selectors:
            if selector.reads is None:
                return None
            reads |= selector.reads
    return reads
