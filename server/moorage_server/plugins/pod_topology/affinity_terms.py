"""Turns a pod's affinity and anti-affinity terms into hashable values that are quick to match against other pods.

`affinity_rules` is the entry point. The InterPodAffinity plugin, the topology index, preemption and gang scheduling all
use its result, so that they read the terms in the same way as kube-scheduler.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache

from moorage_server.model.base import Labels, Meta, Value
from moorage_server.model.pods import AffinityTerm, PodTopologyRules
from moorage_server.model.selectors import Expression, LabelSelector

NamespaceLabels = Callable[[str], Labels]
"""Gives the labels of the namespace with this name."""

_REQUIRED_AFFINITY_WEIGHT = 1
"""The score weight of an existing pod's required affinity term: kube-scheduler's default hardPodAffinityWeight."""


class NamespaceScope(Value, frozen=True):
    """The namespaces of one term: those in its `namespaces`, and those that its `namespaceSelector` matches."""

    names: frozenset[str]
    selector: LabelSelector | None = None

    def covers(self, namespace: str, labels_of: NamespaceLabels) -> bool:
        return namespace in self.names or (self.selector is not None and self.selector.matches(labels_of(namespace)))


class PodSelector(Value, frozen=True):
    """Selects the pods that match a label selector and whose namespace is in every one of the scopes."""

    selector: LabelSelector
    scopes: tuple[NamespaceScope, ...]
    includes_terminating: bool = True
    """Whether pods that are being deleted can match."""

    def matches(self, meta: Meta, labels_of: NamespaceLabels) -> bool:
        if meta.deleting and not self.includes_terminating:
            return False
        return self.covers_namespace(meta.namespace, labels_of) and self.selector.matches(meta.labels)

    def covers_namespace(self, namespace: str, labels_of: NamespaceLabels) -> bool:
        for scope in self.scopes:  # noqa: SIM110 - this is a hot path, and all() would double its cost
            if not scope.covers(namespace, labels_of):
                return False
        return True

    @property
    def namespaces(self) -> frozenset[str] | None:
        """Names that include the namespace of every matching pod. None if every scope has a namespace selector."""
        return next((scope.names for scope in self.scopes if scope.selector is None), None)


class AffinityRule(Value, frozen=True):
    """One affinity or anti-affinity term: a pod wants, or does not want, to share a domain with the selected pods."""

    topology_key: str
    pod_selector: PodSelector
    weight: int | None
    """None for required anti-affinity. Otherwise a score weight: positive for affinity, negative for anti-affinity."""


class AffinityRules(Value, frozen=True):
    """All of a pod's affinity and anti-affinity terms, without those that can have no effect."""

    required_keys: tuple[str, ...]
    """The topology keys of its required affinity terms."""
    required_pods: PodSelector | None
    """The pods that satisfy its required affinity, which must match all the terms at once. None if no pod can."""
    anti_affinity: tuple[AffinityRule, ...]
    """Its required anti-affinity terms."""
    preferred: tuple[AffinityRule, ...]
    """Its preferred affinity and anti-affinity terms."""
    for_later_pods: tuple[AffinityRule, ...]
    """The terms as they apply to later pods, once this pod is on a node. Required affinity only adds to their score."""


@lru_cache(maxsize=8192)
def affinity_rules(topology: PodTopologyRules) -> AffinityRules:
    """The rules of a pod, from the part of its spec that holds its inter-pod terms."""
    anti_affinity = _rules(topology.anti_affinity, lambda _: None)
    preferred = [
        *_rules(topology.preferred_affinity, lambda term: term.weight),
        *_rules(topology.preferred_anti_affinity, lambda term: -term.weight),
    ]
    affinity = _rules(topology.affinity, lambda _: _REQUIRED_AFFINITY_WEIGHT)
    required_pods = _matching_all(topology.affinity)
    return AffinityRules(
        required_keys=tuple(dict.fromkeys(term.topology_key for term in topology.affinity)),
        required_pods=None if required_pods is None else _selector_for_incoming_pod(required_pods),
        anti_affinity=tuple(dict.fromkeys(map(_rule_for_incoming_pod, anti_affinity))),
        preferred=tuple(map(_rule_for_incoming_pod, preferred)),
        for_later_pods=(*anti_affinity, *preferred, *affinity),
    )


def describe(selector: LabelSelector | None) -> str:
    """A noun phrase with the selector as kubectl writes it: "pods with app=web,tier in (a,b)"."""
    if selector is None:
        return "pods of a missing labelSelector, which selects none"
    if not selector.expressions:
        return "pods with any labels"
    return "pods with " + ",".join(map(_describe_expression, selector.expressions))


def _describe_expression(expression: Expression) -> str:
    key, values = expression.key, expression.values
    match expression.operator:
        case "In":
            return f"{key}={values[0]}" if len(values) == 1 else f"{key} in ({','.join(values)})"
        case "NotIn":
            return f"{key}!={values[0]}" if len(values) == 1 else f"{key} notin ({','.join(values)})"
        case "Exists":
            return key
    return f"!{key}"


def _rule_for_incoming_pod(rule: AffinityRule) -> AffinityRule:
    pod_selector = _selector_for_incoming_pod(rule.pod_selector)
    return rule if pod_selector is rule.pod_selector else AffinityRule(rule.topology_key, pod_selector, rule.weight)


def _selector_for_incoming_pod(pod_selector: PodSelector) -> PodSelector:
    """The selector as kube-scheduler 1.34 applies it for the pod that is being scheduled.

    It also tries that pod's namespace selectors on an empty set of labels, so one made only of NotIn and DoesNotExist
    covers every namespace. The terms of pods that are already placed are read as written.
    """
    scopes = tuple(scope for scope in pod_selector.scopes if scope.selector is None or not scope.selector.matches({}))
    return pod_selector if scopes == pod_selector.scopes else PodSelector(pod_selector.selector, scopes)


def _rules(terms: Iterable[AffinityTerm], weight_of: Callable[[AffinityTerm], int | None]) -> list[AffinityRule]:
    return [
        AffinityRule(term.topology_key, pod_selector, weight_of(term))
        for term in terms
        if (pod_selector := _matching_all((term,)))
    ]


def _matching_all(terms: tuple[AffinityTerm, ...]) -> PodSelector | None:
    """One selector for the pods that match all the terms. None if there are no terms, or one has no labelSelector."""
    expressions: dict[Expression, None] = {}
    for term in terms:
        if term.selector is None:
            return None
        expressions.update(dict.fromkeys(term.selector.expressions))
    scopes = dict.fromkeys(NamespaceScope(term.namespaces, term.namespace_selector) for term in terms)
    return PodSelector(LabelSelector(tuple(expressions)), tuple(scopes)) if terms else None
