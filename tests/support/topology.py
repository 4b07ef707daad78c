"""A cluster of just nodes, pods and namespaces, and manifest builders, for tests of pod affinity and spread."""

import numpy as np

from moorage_server.manifests import read_object
from moorage_server.plugins.base import Context
from moorage_server.plugins.pod_topology.affinity import InterPodAffinity
from moorage_server.plugins.pod_topology.index import TopologyIndex
from moorage_server.plugins.pod_topology.spread import PodTopologySpread
from moorage_server.plugins.registry import empty_state
from moorage_server.state import keys
from tests.support.objects import HOSTNAME, ZONE, a_node, a_pod, manifest

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
NAMESPACES = ("default", "blue", "green")
_KEYS = (ZONE, ZONE, HOSTNAME, "rack")
_LABELS = {"app": ("web", "db", "cache"), "tier": ("a", "b")}


class TopologyCluster:
    """A cluster's state, with its manifests kept for a model to read."""

    def __init__(self, *manifests):
        self.state = empty_state()
        self.nodes, self.masks, self.topology = self.state.nodes, self.state.masks, self.state.index(TopologyIndex)
        self.manifests = {"Node": {}, "Pod": {}, "Namespace": {}}
        for each in manifests:
            self.put(each)

    def put(self, document):
        new = read_object(document)
        self.state.put(keys.key_of(new), new)
        self.manifests[new.kind][new.meta.key] = document

    def delete(self, kind, key):
        del self.manifests[kind][key]
        self.state.put(keys.observed_key(kind, key), None)

    def plugins(self, document):
        pod, context = read_object(document), Context(self.state, budget=None)
        return [plugin for cls in (PodTopologySpread, InterPodAffinity) if (plugin := cls.prepare(pod, context))]

    def feasible(self, document):
        """The names of the nodes that pass. Asserts that `filter`, `checks` and `explain` agree on them."""
        filtered, checked = self.nodes.alive.copy(), self.nodes.alive.copy()
        for plugin in self.plugins(document):
            plugin.filter(filtered)
            checks = list(plugin.checks())
            for _, passes in checks:
                checked &= passes
            for row in np.flatnonzero(self.nodes.alive):
                failed = [cause for cause, passes in checks if not passes[row]]
                assert sorted(map(repr, failed)) == sorted(
                    repr(each.cause) for each in plugin.explain(self.nodes.at(row))
                )
        assert np.array_equal(filtered, checked)
        return {self.nodes.at(row).name for row in np.flatnonzero(filtered)}

    def reasons(self, document, node):
        return [reason for plugin in self.plugins(document) for reason in plugin.explain(self.nodes.by_name[node])]

    def scores(self, document, names, part):
        """One part of the score of these nodes, when they are the feasible ones. A missing part is all zeros."""
        feasible = self.nodes.named(list(names))
        parts = {name: points for plugin in self.plugins(document) for name, points in plugin.scores(feasible)}
        return {name: parts[part][self.nodes.by_name[name].row] if part in parts else 0 for name in names}


def a_namespace(name, **labels):
    return manifest("v1", "Namespace", name, labels=labels)


def having(**labels):
    return {"matchLabels": labels}


def expression(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, **({"values": list(values)} if values else {})}]}


def term(selector, key=ZONE, **fields):
    return {"topologyKey": key, **({} if selector is None else {"labelSelector": selector}), **fields}


def constraint(selector, key=ZONE, skew=1, when="DoNotSchedule", **fields):
    return term(selector, key, maxSkew=skew, whenUnsatisfiable=when, **fields)


def pod(name="new", node=None, labels=None, *, near=(), apart=(), likes=(), spreads=(), deleting=False, **spec):
    """A pod manifest. `near` is its required affinity terms, and `apart` its required anti-affinity terms.

    `likes` is its preferred terms, as pairs of weight and term, where a negative weight means anti-affinity.
    """
    for field, required, sign in (("podAffinity", near, 1), ("podAntiAffinity", apart, -1)):
        preferred = [{"weight": abs(weight), "podAffinityTerm": each} for weight, each in likes if weight * sign > 0]
        if required or preferred:
            spec.setdefault("affinity", {})[field] = {REQUIRED: list(required), PREFERRED: preferred}
    if spreads:
        spec["topologySpreadConstraints"] = list(spreads)
    if node:
        spec["nodeName"] = node
    document = a_pod(name, labels=labels or {}, **spec)
    if deleting:
        document["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    return document


def random_node(rng, name):
    choices = {ZONE: "xyz", "rack": ("r1", "r2", ""), "pool": "pq"}
    labels = {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.85}
    if rng.random() < 0.1:
        labels[HOSTNAME] = "duplicate"
    effect = rng.choice(("NoSchedule", "NoExecute", "PreferNoSchedule"))
    taints = [{"key": "special", "effect": effect}] if rng.random() < 0.3 else []
    return a_node(name, labels=labels, taints=taints)


def random_namespace(rng):
    return a_namespace(rng.choice(NAMESPACES), **({"env": rng.choice(("prod", "test"))} if rng.random() < 0.8 else {}))


def random_pod(rng, name, node=None, rules=0.35):
    """`rules` is the chance of each kind of rule."""

    def some(make):
        return [make() for _ in range(rng.choice((1, 1, 2)))] if rng.random() < rules else []

    spreads = {(each["topologyKey"], each["whenUnsatisfiable"]): each for each in some(lambda: _constraint(rng))}
    spreads |= {(each["topologyKey"], each["whenUnsatisfiable"]): each for each in some(lambda: _constraint(rng))}
    pairs = [(key, rng.choice(values)) for key, values in _LABELS.items() if rng.random() < 0.8]
    return pod(
        name,
        node,
        dict(rng.sample(pairs, len(pairs))),
        namespace=rng.choice(("default", "default", *NAMESPACES)),
        near=some(lambda: _term(rng)),
        apart=some(lambda: _term(rng)),
        likes=some(lambda: (rng.choice((-100, -7, 1, 30)), _term(rng))),
        spreads=spreads.values(),
        deleting=bool(node) and rng.random() < 0.15,
        nodeSelector={"pool": "p"} if rng.random() < 0.3 else {},
        tolerations=[{"key": "special", "operator": "Exists"}] if rng.random() < 0.3 else [],
    )


def _selector(rng):
    if rng.random() < 0.12:
        return rng.choice((None, {}))
    expressions = []
    for key in rng.choices(list(_LABELS), k=rng.choice((1, 1, 1, 2))):
        operator = rng.choice(("In", "In", "In", "NotIn", "Exists", "DoesNotExist"))
        values = rng.choices(_LABELS[key], k=rng.choice((1, 2))) if operator.endswith("In") else ()
        expressions += expression(key, operator, *values)["matchExpressions"]
    return {"matchExpressions": expressions}


def _term(rng):
    fields = {}
    if rng.random() < 0.25:
        fields["namespaces"] = rng.sample(NAMESPACES, rng.choice((1, 2)))
    if rng.random() < 0.3:
        by_name = having(**{"kubernetes.io/metadata.name": "blue"})
        fields["namespaceSelector"] = rng.choice(({}, having(env="prod"), expression("env", "DoesNotExist"), by_name))
    return term(_selector(rng), rng.choice(_KEYS), **fields)


def _constraint(rng):
    when = rng.choice(("DoNotSchedule", "DoNotSchedule", "ScheduleAnyway"))
    policies = ("nodeAffinityPolicy", "nodeTaintsPolicy")
    fields = {policy: rng.choice(("Honor", "Ignore")) for policy in policies if rng.random() < 0.5}
    if when == "DoNotSchedule" and rng.random() < 0.3:
        fields["minDomains"] = rng.randint(1, 4)
    return constraint(_selector(rng), rng.choice(_KEYS), rng.choice((1, 1, 2)), when, **fields)
