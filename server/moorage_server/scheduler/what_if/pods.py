"""Changes to the pods' own specs: lower requests, more tolerations, and fewer rules.

Each edits the manifests and reads them again, so that a changed pod is judged exactly as one that was written so.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from moorage_server.manifests import read_object
from moorage_server.model import taints
from moorage_server.model.base import Json
from moorage_server.model.changes import ChangeKind
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.policies import RuntimeClass
from moorage_server.model.quantity import Quantity, parse_quantity
from moorage_server.model.queues import ResourceFlavor
from moorage_server.model.selectors import Taint
from moorage_server.plugins.base import Context
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.what_if.relaxation import Relaxation, nanos_of, quantity_text, step_of

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_RULES = {
    ChangeKind.NO_POD_AFFINITY: ("required pod affinity for", ("affinity", "podAffinity", _REQUIRED), "topologyKey"),
    ChangeKind.NO_POD_ANTI_AFFINITY: (
        "required pod anti-affinity for",
        ("affinity", "podAntiAffinity", _REQUIRED),
        "topologyKey",
    ),
    ChangeKind.NO_SPREAD: ("topology spread constraint for", ("topologySpreadConstraints",), "topologyKey"),
    ChangeKind.NO_GATE: ("scheduling gate", ("schedulingGates",), "name"),
}
"""For each rule that can be removed: its name, the path of its list in the spec, and the field with its subject."""


class _SpecEdit(Relaxation):
    def edit(self, spec: Json, value: str) -> None:
        raise NotImplementedError

    def apply(self, value: str, demand: Demand, context: Context) -> Demand:
        return replace(demand, pods=[self._edited(pod, value) for pod in demand.pods])

    def _edited(self, pod: Pod, value: str) -> Pod:
        document = pod.document()
        self.edit(document["spec"], value)
        edited = read_object(document)
        assert isinstance(edited, Pod)
        return edited


class LowerRequest(_SpecEdit):
    def __init__(self, resource: str, largest: int) -> None:
        """`largest` is the most that any container requests, in billionths."""
        super().__init__(ChangeKind.REQUEST, resource)
        self._largest, self._step = largest, step_of(resource)
        self.steps = (largest - 1) // self._step

    def value(self, step: int) -> str:
        return quantity_text(self.subject, (self.steps + 1 - step) * self._step)

    def check(self, value: str) -> None:
        if nanos_of(value) >= self._largest:
            fix = f"give less than {quantity_text(self.subject, self._largest)}"
            raise InvalidInput("value", f"no container requests more than {quote(value)}", fix)

    def edit(self, spec: Json, value: str) -> None:
        whole_pod, *containers = _resources_in(spec)
        total = sum(self._lower(resources, nanos_of(value)) for resources in containers)
        # The API server refuses a pod-level request that is below the containers' own.
        self._lower(whole_pod, max(nanos_of(value), total))

    def _lower(self, resources: Json, most: int) -> int:
        """Returns the request that is left."""
        if (request := _requests(resources).get(self.subject, 0)) > most:
            text = str(Quantity(most))
            resources["requests"] = {**(resources.get("requests") or {}), self.subject: text}
            # Some resources need equal limits and requests, and for the others this keeps the QoS class.
            if self.subject in (resources.get("limits") or ()):
                resources["limits"][self.subject] = text
        return min(request, most)

    def describe(self, value: str) -> str:
        return f"request {value} of {self.subject} instead of {quantity_text(self.subject, self._largest)}"


class Toleration(_SpecEdit):
    def __init__(self, taint: Taint) -> None:
        super().__init__(ChangeKind.TOLERATION, taints.describe(taint))
        self.taint = taint

    def edit(self, spec: Json, value: str) -> None:
        toleration = {"key": self.taint.key, "value": self.taint.value, "effect": self.taint.effect}
        spec["tolerations"] = [*(spec.get("tolerations") or ()), toleration]

    def describe(self, value: str) -> str:
        return f"tolerate the taint {self.subject}"


class _NoSelector(_SpecEdit):
    def edit(self, spec: Json, value: str) -> None:
        (spec.get("nodeSelector") or {}).pop(self.subject, None)
        affinity = _at(spec, ("affinity", "nodeAffinity"))
        for term in _at(affinity, (_REQUIRED,)).get("nodeSelectorTerms") or ():
            expressions = term.get("matchExpressions") or ()
            term["matchExpressions"] = [each for each in expressions if each["key"] != self.subject]
            # An empty term would match no node, although it now stands for every node.
            if expressions and not (term["matchExpressions"] or term.get("matchFields")):
                del affinity[_REQUIRED]
                break

    def describe(self, value: str) -> str:
        return f"stop selecting nodes by the label {self.subject}"


class _NoRule(_SpecEdit):
    def edit(self, spec: Json, value: str) -> None:
        _, (*parents, name), field = _RULES[self.kind]
        if rules := (parent := _at(spec, parents)).get(name):
            parent[name] = [rule for rule in rules if rule[field] != self.subject]

    def describe(self, value: str) -> str:
        return f"remove the {_RULES[self.kind][0]} {self.subject}"


def lower_requests(demand: Demand, context: Context) -> Iterator[Relaxation]:
    largest: dict[str, int] = {}
    for pod in demand.pods:
        for resources in _resources_in(pod.document()["spec"]):
            for resource, nanos in _requests(resources).items():
                largest[resource] = max(largest.get(resource, 0), nanos)
    return (LowerRequest(resource, nanos) for resource, nanos in sorted(largest.items()) if nanos)


def tolerations(demand: Demand, context: Context) -> Iterator[Relaxation]:
    """One for each taint of a flavor or a node that some pod does not tolerate."""
    state = context.state
    of_flavors = (taint for flavor in state.objects(ResourceFlavor).values() for taint in flavor.taints)
    found = {*of_flavors, *(taint for node in state.objects(Node).values() for taint in node.taints)}
    lists = {pod.node_constraints.tolerations for pod in demand.pods}
    untolerated = {taint for each in lists for taint in taints.untolerated(found, each)}
    return map(Toleration, sorted(untolerated, key=taints.describe))


def removed_rules(demand: Demand, context: Context) -> Iterator[Relaxation]:
    found = dict.fromkeys(rule for pod in demand.pods for rule in _rules_of(pod, context))
    return ((_NoRule if kind in _RULES else _NoSelector)(kind, subject) for kind, subject in found)


def _rules_of(pod: Pod, context: Context) -> Iterator[tuple[ChangeKind, str]]:
    nodes, runtime = pod.node_constraints, context.state.objects(RuntimeClass).get(pod.runtime_class)
    labels = [key for key, _ in nodes.selector]
    labels += [each.key for term in nodes.required.terms for each in term.expressions] if nodes.required else ()
    # Admission would put a RuntimeClass's selector back.
    yield from ((ChangeKind.NO_SELECTOR, key) for key in labels if not (runtime and key in dict(runtime.selector)))
    if rules := pod.topology:
        yield from ((ChangeKind.NO_POD_AFFINITY, term.topology_key) for term in rules.affinity)
        yield from ((ChangeKind.NO_POD_ANTI_AFFINITY, term.topology_key) for term in rules.anti_affinity)
        yield from ((ChangeKind.NO_SPREAD, each.topology_key) for each in rules.spread if each.required)
    yield from ((ChangeKind.NO_GATE, gate) for gate in pod.gates)


def _resources_in(spec: Json) -> list[Json]:
    """The `resources` of the whole pod and of each container."""
    owners = (spec, *(spec.get("initContainers") or ()), *spec["containers"])
    return [owner.get("resources") or {} for owner in owners]


def _requests(resources: Json) -> dict[str, int]:
    """In billionths. A limit stands for a request that is missing."""
    given = (resources.get("limits") or {}) | (resources.get("requests") or {})
    return {resource: parse_quantity(amount).nanos for resource, amount in given.items() if amount is not None}


def _at(document: Json, path: list[str] | tuple[str, ...]) -> Json:
    for name in path:
        document = document.get(name) or {}
    return document
