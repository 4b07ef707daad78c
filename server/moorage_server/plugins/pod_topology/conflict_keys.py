"""The conflict keys that stop commits on different nodes from together breaking affinity, anti-affinity or spread.

A conflict key is a string that names something a decision can depend on. The store rejects a commit that read a key
which another worker (a Moorage server process) has written in the meantime. These are all the ways in which another pod
A can make a node infeasible for pod B, with the prefix of the key that A's commit writes and B's commit reads:

    A is added, and its anti-affinity selects B                                   _ANTI_AFFINITY_ADDED
    A is added, and B's anti-affinity or spread selects it                        _POD_ADDED
    A is added, and B's affinity selects both, so B is not the first such pod     _POD_ADDED
    A is removed, and B's affinity or spread selects it                           _POD_REMOVED

A change to A's labels or deletionTimestamp counts as removing the old version and adding the new one.

A key is a prefix followed by a tag. A pod's tags are each of its labels, each of its label keys, its namespace, and one
tag that all pods have. A selector's tags are a few such that every pod it selects has at least one of them. So whenever
a selector matches a pod, the two have a tag in common. Pods without a required rule read only _ANTI_AFFINITY_ADDED keys
and write only the other two kinds, so they never conflict with each other.

Nodes matter too, because their labels define the domains, and their pods count only while they exist. A pod with a
required rule of its own reads NODES_CHANGED. Any other pod is affected only if a node brings pods with anti-affinity
into its domain. So a new node, or a change to a node's labels, writes the keys of such pods as if they were added. A
change to a namespace writes a key that every placement reads.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import lru_cache

from moorage_server.model.pods import Pod, PodTopologyRules
from moorage_server.model.selectors import Expression
from moorage_server.plugins.pod_topology.affinity_terms import PodSelector, affinity_rules
from moorage_server.plugins.pod_topology.spread_constraints import spread_selector
from moorage_server.state.conflict_keys import NODES_CHANGED

# These strings are stored, so they must never change.
_POD_ADDED = "came/"
_POD_REMOVED = "went/"
_ANTI_AFFINITY_ADDED = "shunned/"

_ANY_POD = "*"
"""The tag that every pod has."""
_MAX_TAGS_PER_SELECTOR = 16
"""A selector that lists more values or namespaces than this gets one broader tag instead."""
_WORKLOAD_LABELS = (
    "batch.kubernetes.io/job-name",
    "job-name",
    "pod-template-hash",
    "controller-revision-hash",
    "app.kubernetes.io/instance",
    "app.kubernetes.io/name",
    "app",
)
"""Label keys that usually identify one workload, best first.

Any label of a selector is a correct tag, but a common one such as component=server causes needless conflicts.
"""

_LabelPairs = tuple[tuple[str, str], ...]


def written_by_pod(pod: Pod, *, arriving: bool) -> Collection[str]:
    """The keys that a commit writes when the pod is added to a node or removed from it."""
    topology = pod.topology if arriving else None
    return _written_keys(pod.meta.namespace, tuple(pod.meta.labels.items()), topology, arriving)


def read_by_pod(pod: Pod) -> Collection[str]:
    """The keys that any placement of the pod reads, even if the pod has no rule of its own."""
    return _read_keys(pod.meta.namespace, tuple(pod.meta.labels.items()), pod.topology)


@lru_cache(maxsize=4096)
def _written_keys(
    namespace: str, labels: _LabelPairs, topology: PodTopologyRules | None, arriving: bool
) -> tuple[str, ...]:
    prefix = _POD_ADDED if arriving else _POD_REMOVED
    keys = [prefix + tag for tag in _pod_tags(namespace, labels)]
    if topology is not None:
        # A weight of None marks required anti-affinity.
        excluded = [rule.pod_selector for rule in affinity_rules(topology).for_later_pods if rule.weight is None]
        keys += [_ANTI_AFFINITY_ADDED + tag for pod_selector in excluded for tag in _selector_tags(pod_selector)]
    return _sanitised(keys)


@lru_cache(maxsize=4096)
def _read_keys(namespace: str, labels: _LabelPairs, topology: PodTopologyRules | None) -> tuple[str, ...]:
    keys = [_ANTI_AFFINITY_ADDED + tag for tag in _pod_tags(namespace, labels)]
    if topology is not None:
        for prefix, pod_selector in _relevant_changes(namespace, labels, topology):
            keys += [NODES_CHANGED, *(prefix + tag for tag in _selector_tags(pod_selector))]
    return _sanitised(keys)


def _relevant_changes(
    namespace: str, labels: _LabelPairs, topology: PodTopologyRules
) -> Iterator[tuple[str, PodSelector]]:
    """The pods whose addition or removal can make a node infeasible for this pod, as a key prefix and a selector."""
    rules = affinity_rules(topology)
    for rule in rules.anti_affinity:
        yield _POD_ADDED, rule.pod_selector
    if rules.required_pods is not None:
        yield _POD_REMOVED, rules.required_pods
        if rules.required_pods.selector.matches(dict(labels)):
            yield _POD_ADDED, rules.required_pods
    for constraint in topology.spread:
        if constraint.required and (pod_selector := spread_selector(constraint, namespace)):
            yield _POD_ADDED, pod_selector
            yield _POD_REMOVED, pod_selector


def _pod_tags(namespace: str, labels: _LabelPairs) -> list[str]:
    return [_ANY_POD, f"@{namespace}", *(key for key, _ in labels), *(f"{key}={value}" for key, value in labels)]


def _selector_tags(pod_selector: PodSelector) -> list[str]:
    """A few tags, such that every selected pod has at least one of them."""
    needed = [expression for expression in pod_selector.selector.expressions if expression.operator in ("In", "Exists")]
    if in_expressions := [
        expression
        for expression in needed
        if expression.operator == "In" and len(expression.values) <= _MAX_TAGS_PER_SELECTOR
    ]:
        narrowest = min(in_expressions, key=_breadth)
        return [f"{narrowest.key}={value}" for value in narrowest.values]
    if needed:
        return [needed[0].key]
    namespaces = pod_selector.namespaces
    if namespaces is not None and len(namespaces) <= _MAX_TAGS_PER_SELECTOR:
        return [f"@{namespace}" for namespace in sorted(namespaces)]
    return [_ANY_POD]


def _breadth(expression: Expression) -> tuple[int, int]:
    """A sort key that puts first the expression which probably matches the fewest pods."""
    rank = _WORKLOAD_LABELS.index(expression.key) if expression.key in _WORKLOAD_LABELS else len(_WORKLOAD_LABELS)
    return rank, len(expression.values)


def _sanitised(keys: list[str]) -> tuple[str, ...]:
    """Without duplicates or line breaks. If that makes two keys equal, the cost is only a needless conflict."""
    return tuple(dict.fromkeys(key.replace("\n", " ") for key in keys))
