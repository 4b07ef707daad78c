"""The guards that keep two commits on different nodes from together breaking affinity, anti-affinity or spread.

A placement of pod B stays valid unless a commit that it did not see takes feasible nodes away from B. These are all
the ways in which another pod A can do so, with the guard that A bumps and B reads:

    A arrives, and its anti-affinity selects B                                     shunned
    A arrives, and B's anti-affinity or spread selects it                          came
    A arrives, and B's affinity selects both, so B is no longer first of its kind  came
    A leaves, and B's affinity or spread selects it                                went

A change to A's labels or deletion mark is the old version leaving and the new one arriving.

Each kind of guard is split by trait. A pod's traits are each of its labels, each of its label keys, its namespace, and
one that all pods have. For a selector we pick a few traits such that every pod it selects has one of them. The side
that is selected names all its traits and the side that selects names its pick, so the two always meet. Pods with no
hard rule read only "shunned" and bump only "came" and "went", so they never conflict with each other.

Nodes matter too: they make domains, and their pods count only while they exist. A pod with a hard rule of its own
reads NODE_SET. One without is hurt only if a node brings anti-affine pods into its domain, so a new node, and a change
to a node's or a namespace's labels, must bump a guard that every placement reads.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import lru_cache

from moorage_server.model.pods import Pod, Topology
from moorage_server.model.selectors import Expression
from moorage_server.plugins.pod_topology.affinity_terms import Peers, affinities
from moorage_server.plugins.pod_topology.spread_constraints import spread_peers

NODE_SET = "topology/nodes"
"""Bumped when a node comes, goes, or changes its labels or taints."""

_CAME, _WENT, _SHUNNED = "came/", "went/", "shunned/"
_ANY_POD = "*"
_MOST_ALTERNATIVES = 16
"""A selector with more values or namespaces than this picks a coarser trait."""
_NARROW_KEYS = (
    "batch.kubernetes.io/job-name",
    "job-name",
    "pod-template-hash",
    "controller-revision-hash",
    "app.kubernetes.io/instance",
    "app.kubernetes.io/name",
    "app",
)
"""Labels that usually single out one workload, best first. Any pick is safe, but component=server is widely shared."""

_Pairs = tuple[tuple[str, str], ...]


def bumped_by_pod(pod: Pod, *, arriving: bool) -> Collection[str]:
    """What a commit bumps when the pod starts, or stops, counting on a node."""
    return _bumped(pod.meta.namespace, tuple(pod.meta.labels.items()), pod.topology if arriving else None, arriving)


def read_by_pod(pod: Pod) -> Collection[str]:
    """What any placement of the pod relies on, even if it has no rule of its own."""
    return _read(pod.meta.namespace, tuple(pod.meta.labels.items()), pod.topology)


@lru_cache(maxsize=4096)
def _bumped(namespace: str, labels: _Pairs, topology: Topology | None, arriving: bool) -> tuple[str, ...]:
    guards = [(_CAME if arriving else _WENT) + trait for trait in _traits(namespace, labels)]
    if topology is not None:
        shunned = [stance.peers for stance in affinities(topology).imposed if stance.weight is None]
        guards += [_SHUNNED + trait for peers in shunned for trait in _pick(peers)]
    return _names(guards)


@lru_cache(maxsize=4096)
def _read(namespace: str, labels: _Pairs, topology: Topology | None) -> tuple[str, ...]:
    guards = [_SHUNNED + trait for trait in _traits(namespace, labels)]
    if topology is not None:
        for kind, peers in _watched(namespace, labels, topology):
            guards += [NODE_SET, *(kind + trait for trait in _pick(peers))]
    return _names(guards)


def _watched(namespace: str, labels: _Pairs, topology: Topology) -> Iterator[tuple[str, Peers]]:
    """The pods whose coming or going can take nodes away from a pod with these rules."""
    own = affinities(topology)
    for stance in own.forbidden:
        yield _CAME, stance.peers
    if own.companions is not None:
        yield _WENT, own.companions
        if own.companions.selector.matches(dict(labels)):
            yield _CAME, own.companions
    for constraint in topology.spread:
        if constraint.required and (peers := spread_peers(constraint, namespace)):
            yield _CAME, peers
            yield _WENT, peers


def _traits(namespace: str, labels: _Pairs) -> list[str]:
    return [_ANY_POD, f"@{namespace}", *(key for key, _ in labels), *(f"{key}={value}" for key, value in labels)]


def _pick(peers: Peers) -> list[str]:
    """Traits such that every one of the peers has at least one."""
    needed = [each for each in peers.selector.expressions if each.operator in ("In", "Exists")]
    if listing := [each for each in needed if each.operator == "In" and len(each.values) <= _MOST_ALTERNATIVES]:
        narrowest = min(listing, key=_breadth)
        return [f"{narrowest.key}={value}" for value in narrowest.values]
    if needed:
        return [needed[0].key]
    namespaces = peers.namespaces
    if namespaces is not None and len(namespaces) <= _MOST_ALTERNATIVES:
        return [f"@{namespace}" for namespace in sorted(namespaces)]
    return [_ANY_POD]


def _breadth(expression: Expression) -> tuple[int, int]:
    rank = _NARROW_KEYS.index(expression.key) if expression.key in _NARROW_KEYS else len(_NARROW_KEYS)
    return rank, len(expression.values)


def _names(guards: list[str]) -> tuple[str, ...]:
    """Two traits that end up with one name only cause a needless conflict."""
    return tuple(dict.fromkeys(guard.replace("\n", " ") for guard in guards))
