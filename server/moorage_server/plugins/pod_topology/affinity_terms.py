"""Which pods an affinity term means, and how the terms shape a score, as kube-scheduler has it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache

from moorage_server.model.base import Labels, Meta, Value
from moorage_server.model.pods import AffinityTerm, Topology
from moorage_server.model.selectors import Expression, LabelSelector

NamespaceLabels = Callable[[str], Labels]

_REQUIRED_AFFINITY_WEIGHT = 1
"""How strongly a placed pod's required affinity draws the pods that it selects."""


class Scope(Value, frozen=True):
    """The namespaces that are listed, together with those that are selected."""

    names: frozenset[str]
    selector: LabelSelector | None = None

    def covers(self, namespace: str, labels_of: NamespaceLabels) -> bool:
        return namespace in self.names or (self.selector is not None and self.selector.matches(labels_of(namespace)))


class Peers(Value, frozen=True):
    """The pods that a rule counts: they match the selector and lie in every scope."""

    selector: LabelSelector
    scopes: tuple[Scope, ...]
    terminating: bool = True
    """Whether pods that are being deleted count."""

    def include(self, meta: Meta, labels_of: NamespaceLabels) -> bool:
        if meta.deleting and not self.terminating:
            return False
        return self.reach(meta.namespace, labels_of) and self.selector.matches(meta.labels)

    def reach(self, namespace: str, labels_of: NamespaceLabels) -> bool:
        for scope in self.scopes:  # noqa: SIM110 - a generator would double the cost of a hot path
            if not scope.covers(namespace, labels_of):
                return False
        return True

    @property
    def namespaces(self) -> frozenset[str] | None:
        """Names that cover every peer, whatever labels the namespaces have. None if there is no such list."""
        return next((scope.names for scope in self.scopes if scope.selector is None), None)


class Stance(Value, frozen=True):
    """How a pod stands towards its peers within one domain."""

    topology_key: str
    peers: Peers
    weight: int | None
    """Above zero it attracts, below zero it repels. None forbids."""


class Affinities(Value, frozen=True):
    """A pod's terms, without those that can have no effect."""

    required_keys: tuple[str, ...]
    companions: Peers | None
    """Only a pod that matches all the required affinity terms satisfies any of them. None: no pod can."""
    forbidden: tuple[Stance, ...]
    preferred: tuple[Stance, ...]
    imposed: tuple[Stance, ...]
    """What the pod, once placed, means for later pods."""


@lru_cache(maxsize=8192)
def affinities(topology: Topology) -> Affinities:
    forbidden = _stances(topology.anti_affinity, lambda _: None)
    preferred = [
        *_stances(topology.preferred_affinity, lambda term: term.weight),
        *_stances(topology.preferred_anti_affinity, lambda term: -term.weight),
    ]
    drawing = _stances(topology.affinity, lambda _: _REQUIRED_AFFINITY_WEIGHT)
    companions = _matching_all(topology.affinity)
    return Affinities(
        required_keys=tuple(dict.fromkeys(term.topology_key for term in topology.affinity)),
        companions=companions and _while_placing(companions),
        forbidden=tuple(dict.fromkeys(map(_own_stance, forbidden))),
        preferred=tuple(map(_own_stance, preferred)),
        imposed=(*forbidden, *preferred, *drawing),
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


def _own_stance(stance: Stance) -> Stance:
    peers = _while_placing(stance.peers)
    return stance if peers is stance.peers else Stance(stance.topology_key, peers, stance.weight)


def _while_placing(peers: Peers) -> Peers:
    """The peers as kube-scheduler 1.34 sees them for the pod that it is placing.

    It also tries that pod's namespace selectors on an empty set of labels, so one made only of NotIn and DoesNotExist
    covers every namespace. The terms of pods that are already placed are read as written.
    """
    scopes = tuple(scope for scope in peers.scopes if scope.selector is None or not scope.selector.matches({}))
    return peers if scopes == peers.scopes else Peers(peers.selector, scopes)


def _stances(terms: Iterable[AffinityTerm], weigh: Callable[[AffinityTerm], int | None]) -> list[Stance]:
    return [Stance(term.topology_key, peers, weigh(term)) for term in terms if (peers := _matching_all((term,)))]


def _matching_all(terms: tuple[AffinityTerm, ...]) -> Peers | None:
    expressions: dict[Expression, None] = {}
    for term in terms:
        if term.selector is None:
            return None
        expressions.update(dict.fromkeys(term.selector.expressions))
    scopes = dict.fromkeys(Scope(term.namespaces, term.namespace_selector) for term in terms)
    return Peers(LabelSelector(tuple(expressions)), tuple(scopes)) if terms else None
