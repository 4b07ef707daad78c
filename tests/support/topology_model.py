"""A brute-force model of kube-scheduler's inter-pod affinity and topology spread, which reads plain manifests."""

import math
from collections import Counter

from tests.support.objects import HOSTNAME
from tests.support.topology import PREFERRED, REQUIRED


def _labels(document):
    return document["metadata"].get("labels", {})


def _matches(selector, labels):
    if selector is None:
        return False
    results = [labels.get(key) == value for key, value in selector.get("matchLabels", {}).items()]
    for each in selector.get("matchExpressions", []):
        operator, key = each["operator"], each["key"]
        satisfied = labels.get(key) in each["values"] if operator.endswith("In") else key in labels
        results.append(satisfied == (operator in ("In", "Exists")))
    return all(results)


def _terms(pod, field, strength):
    return pod["spec"].get("affinity", {}).get(field, {}).get(strength, [])


def _constraints(pod, when):
    return [each for each in pod["spec"].get("topologySpreadConstraints", []) if each["whenUnsatisfiable"] == when]


class Model:
    def __init__(self, manifests):
        self.nodes = manifests["Node"]
        self.namespaces = manifests["Namespace"]
        self.pods = [pod for pod in manifests["Pod"].values() if pod["spec"]["nodeName"] in self.nodes]

    def feasible(self, pod):
        return {name for name in self.nodes if self._affinity_allows(pod, name) and self._spread_allows(pod, name)}

    def affinity_scores(self, pod, names):
        weighted_terms = []
        for other in self.pods:
            weighted_terms += [
                (1, term, other) for term in _terms(other, "podAffinity", REQUIRED) if self._selects(other, term, pod)
            ]
            for owner, target in ((pod, other), (other, pod)):
                for field, sign in (("podAffinity", 1), ("podAntiAffinity", -1)):
                    for each in _terms(owner, field, PREFERRED):
                        if self._selects(owner, each["podAffinityTerm"], target):
                            weighted_terms.append((sign * each["weight"], each["podAffinityTerm"], other))
        raw = {
            name: sum(weight for weight, term, other in weighted_terms if self._same_domain(term, other, name))
            for name in names
        }
        low, high = min(raw.values(), default=0), max(raw.values(), default=0)
        return {name: 2 * int(100 * ((raw[name] - low) / (high - low))) if high > low else 0 for name in names}

    def spread_scores(self, pod, names):
        soft = _constraints(pod, "ScheduleAnyway")
        raw = {name: 0.0 for name in names if soft and self._has_keys(name, soft)}
        for each in soft:
            key, counts = each["topologyKey"], self._domain_counts(pod, each, soft)
            size = len(raw) if key == HOSTNAME else len({self._value(name, key) for name in raw})
            for name in raw:
                count = self._count(pod, each, name) if key == HOSTNAME else counts[self._value(name, key)]
                raw[name] += count * math.log(size + 2) + (each["maxSkew"] - 1)
        raw = {name: int(value + 0.5) for name, value in raw.items()}
        low, high = min(raw.values(), default=0), max(raw.values(), default=0)
        scores = {name: 2 * (100 * (high + low - value) // high if high else 100) for name, value in raw.items()}
        return {name: scores.get(name, 0) for name in names}

    def _value(self, node, key):
        return _labels(self.nodes[node]).get(key)

    def _has_keys(self, node, terms):
        return all(self._value(node, each["topologyKey"]) is not None for each in terms)

    def _same_domain(self, term, other, node):
        value = self._value(node, term["topologyKey"])
        return value is not None and value == self._value(other["spec"]["nodeName"], term["topologyKey"])

    def _selects(self, owner, term, target):
        name = target["metadata"]["namespace"]
        if term.get("namespaces") or "namespaceSelector" in term:
            labels = _labels(self.namespaces[name]) if name in self.namespaces else {}
            selected = _matches(term.get("namespaceSelector"), {**labels, "kubernetes.io/metadata.name": name})
            selected |= "nodeName" not in owner["spec"] and _matches(term.get("namespaceSelector"), {})
            in_scope = selected or name in term.get("namespaces", [])
        else:
            in_scope = name == owner["metadata"]["namespace"]
        return in_scope and _matches(term.get("labelSelector"), _labels(target))

    def _affinity_allows(self, pod, node):
        for other in self.pods:
            for owner, target in ((pod, other), (other, pod)):
                for term in _terms(owner, "podAntiAffinity", REQUIRED):
                    if self._same_domain(term, other, node) and self._selects(owner, term, target):
                        return False
        terms = _terms(pod, "podAffinity", REQUIRED)
        matching = [other for other in self.pods if all(self._selects(pod, term, other) for term in terms)]
        if all(any(self._same_domain(term, other, node) for other in matching) for term in terms):
            return True
        anywhere = any(self._has_keys(other["spec"]["nodeName"], [term]) for other in matching for term in terms)
        return self._has_keys(node, terms) and not anywhere and all(self._selects(pod, term, pod) for term in terms)

    def _spread_allows(self, pod, node):
        hard = _constraints(pod, "DoNotSchedule")
        for each in hard:
            counts = self._domain_counts(pod, each, hard)
            least = min(counts.values()) if len(counts) >= each.get("minDomains", 1) else 0
            value = self._value(node, each["topologyKey"])
            if (
                value is None
                or counts[value] + _matches(each.get("labelSelector"), _labels(pod)) - least > each["maxSkew"]
            ):
                return False
        return True

    def _domain_counts(self, pod, constraint, same_kind):
        counts = Counter()
        for name, node in self.nodes.items():
            chosen = pod["spec"].get("nodeSelector", {}).items() <= _labels(node).items()
            tolerated = {each["key"] for each in pod["spec"].get("tolerations", [])}
            taints = {each["key"] for each in node["spec"].get("taints", []) if each["effect"] != "PreferNoSchedule"}
            if (
                self._has_keys(name, same_kind)
                and (chosen or constraint.get("nodeAffinityPolicy") == "Ignore")
                and (taints <= tolerated or constraint.get("nodeTaintsPolicy") != "Honor")
            ):
                counts[self._value(name, constraint["topologyKey"])] += self._count(pod, constraint, name)
        return counts

    def _count(self, pod, constraint, node):
        selector = constraint.get("labelSelector") or None
        return sum(
            other["spec"]["nodeName"] == node
            and other["metadata"]["namespace"] == pod["metadata"]["namespace"]
            and "deletionTimestamp" not in other["metadata"]
            and _matches(selector, _labels(other))
            for other in self.pods
        )
