"""Changes to the pods' ResourceClaims: fewer devices, less of their capacity, and no selectors or constraints.

A claim that is allocated already is left as it is. Any other is changed wherever a pod may get it from: in the request,
in the cluster, and in its template. Only the typed spec is changed, which is all that the allocator reads.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from moorage_server.model.base import object_key
from moorage_server.model.changes import ChangeKind
from moorage_server.model.claims import Alternative, ClaimSpec, ResourceClaim, ResourceClaimTemplate
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.quantity import NANO, Quantity, parse_quantity
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.pod_claims import resolve_claims
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.what_if.relaxation import Relaxation, nanos_of, step_of
from moorage_server.state import keys

_Source = tuple[str, str]
"""The kind and key of a claim or a template."""


class _ClaimEdit(Relaxation):
    def __init__(self, kind: ChangeKind, subject: str) -> None:
        super().__init__(kind, subject)
        self.sources: dict[_Source, None] = {}

    def edit(self, spec: ClaimSpec, value: str) -> ClaimSpec:
        raise NotImplementedError

    def apply(self, value: str, demand: Demand, context: Context) -> Demand:
        supplied, state = dict(demand.supplied), context.state
        for source in self.sources:
            key = keys.observed_key(*source)
            if isinstance(stored := state.records.get(key), ResourceClaim | ResourceClaimTemplate):
                state.put(key, structs.replace(stored, spec=self.edit(stored.spec, value)))
            if isinstance(given := supplied.get(source), ResourceClaim | ResourceClaimTemplate):
                supplied[source] = structs.replace(given, spec=self.edit(given.spec, value))
        return replace(demand, supplied=supplied)


class _NoConstraint(_ClaimEdit):
    def edit(self, spec: ClaimSpec, value: str) -> ClaimSpec:
        return structs.replace(spec, constraints=tuple(c for c in spec.constraints if c.attribute != self.subject))

    def describe(self, value: str) -> str:
        return f"remove the device constraint on {self.subject}"


class _RequestEdit(_ClaimEdit):
    def __init__(self, kind: ChangeKind, subject: str) -> None:
        super().__init__(kind, subject)
        entry, self._request, *_ = subject.split("/")
        self._title = f"request {self._request} of claim {entry}"

    def edit_alternative(self, alternative: Alternative, value: str) -> Alternative:
        raise NotImplementedError

    def edit(self, spec: ClaimSpec, value: str) -> ClaimSpec:
        requests = (
            structs.replace(each, alternatives=tuple(self.edit_alternative(one, value) for one in each.alternatives))
            if each.name == self._request
            else each
            for each in spec.requests
        )
        return structs.replace(spec, requests=tuple(requests))


class _NoSelector(_RequestEdit):
    def edit_alternative(self, alternative: Alternative, value: str) -> Alternative:
        return structs.replace(alternative, selectors=())

    def describe(self, value: str) -> str:
        return f"remove the selectors from {self._title}"


class _FewerDevices(_RequestEdit):
    def value(self, step: int) -> str:
        return str(self.steps + 1 - step)

    def check(self, value: str) -> None:
        if not (value.isascii() and value.isdigit() and len(value) < 10 and 0 < int(value) <= self.steps):
            raise InvalidInput("value", f"{quote(value)} is not a lower count", f"use from 1 to {self.steps}")

    def edit_alternative(self, alternative: Alternative, value: str) -> Alternative:
        return structs.replace(alternative, count=alternative.count and min(alternative.count, int(value)))

    def describe(self, value: str) -> str:
        return f"ask for {value} device{'s' * (value != '1')} instead of {self.steps + 1} in {self._title}"


class _LessCapacity(_RequestEdit):
    def __init__(self, request: str, name: str, wanted: Quantity) -> None:
        super().__init__(ChangeKind.CAPACITY, f"{request}/{name}")
        self._name, self._wanted, self._step = name, wanted, step_of(name)
        self.steps = (wanted.nanos - 1) // self._step

    def value(self, step: int) -> str:
        unit = "BinarySI" if self._step > NANO else "DecimalSI"
        return str(Quantity((self.steps + 1 - step) * self._step, unit))

    def check(self, value: str) -> None:
        if not 0 < nanos_of(value) < self._wanted.nanos:
            fix = f"give more than 0 and less than {self._wanted}"
            raise InvalidInput("value", f"{quote(value)} is not a lower amount", fix)

    def edit_alternative(self, alternative: Alternative, value: str) -> Alternative:
        most = parse_quantity(value)
        capacity = alternative.capacity and tuple(
            (name, most if name == self._name and most.nanos < amount.nanos else amount)
            for name, amount in alternative.capacity
        )
        return structs.replace(alternative, capacity=capacity)

    def describe(self, value: str) -> str:
        return f"ask for {value} of a device's {self._name} instead of {self._wanted} in {self._title}"


def claim_edits(demand: Demand, context: Context) -> Iterator[Relaxation]:
    found: dict[tuple[ChangeKind, str], _ClaimEdit] = {}
    for entry, spec, sources in _unallocated_claims(demand, context):
        for edit in _edits_of(entry, spec):
            # Several claims may have a request of one name. The edit of the largest covers them all.
            other = found.get(key := (edit.kind, edit.subject), edit)
            found[key] = largest = max(other, edit, key=lambda each: each.steps)
            largest.sources = other.sources | dict.fromkeys(sources)
    return iter(found.values())


def _edits_of(entry: str, spec: ClaimSpec) -> Iterator[_ClaimEdit]:
    for request in spec.requests:
        if steps := max(each.count or 1 for each in request.alternatives) - 1:
            fewer = _FewerDevices(ChangeKind.DEVICES, f"{entry}/{request.name}")
            fewer.steps = steps
            yield fewer
        for name, wanted in (pair for each in request.alternatives for pair in each.capacity or ()):
            yield _LessCapacity(f"{entry}/{request.name}", name, wanted)
        if any(each.selectors for each in request.alternatives):
            yield _NoSelector(ChangeKind.NO_DEVICE_SELECTOR, f"{entry}/{request.name}")
    for constraint in spec.constraints:
        yield _NoConstraint(ChangeKind.NO_DEVICE_CONSTRAINT, constraint.attribute)


def _unallocated_claims(demand: Demand, context: Context) -> Iterator[tuple[str, ClaimSpec, Sequence[_Source]]]:
    """Each with the pod's name for it, and the objects that it comes from."""
    for pod in demand.pods:
        templates = {each.name: object_key(pod.meta.namespace, each.template) for each in pod.claims if each.template}
        with suppress(Unschedulable, CannotEvaluate):  # Such a pod is refused whatever its claims ask for.
            for each in resolve_claims(pod, context):
                template = [(ResourceClaimTemplate.kind, templates[each.entry])] if each.entry in templates else []
                if each.allocation is None:
                    yield each.entry, each.claim.spec, [(ResourceClaim.kind, each.key), *template]
