"""The spreading that kube-scheduler gives by default to replicas that have no topologySpreadConstraints.

It is a preference, as if the pod had ScheduleAnyway constraints over host names and zones. Unlike with constraints of
its own, a node that lacks one of the two labels is still scored by the other. A row is a node's index in the NumPy
arrays.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from moorage_server.model.pods import NodeConstraints, Pod
from moorage_server.model.reasons import Reason
from moorage_server.model.selectors import Expression, LabelSelector
from moorage_server.plugins.base import Context, Plugin
from moorage_server.plugins.pod_topology.affinity_terms import NamespaceScope, PodSelector
from moorage_server.plugins.pod_topology.domains import included_domains
from moorage_server.plugins.pod_topology.index import TopologyIndex
from moorage_server.plugins.pod_topology.spread import HOSTNAME, counts_for_scoring, normalized_scores
from moorage_server.plugins.pod_topology.spread_constraints import NodeInclusion
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask, Scores
from moorage_server.state.node_table import NodeState

_MAX_SKEWS = {HOSTNAME: 3, "topology.kubernetes.io/zone": 5}
_CONTROLLERS = frozenset(
    {("apps/v1", "ReplicaSet"), ("apps/v1", "StatefulSet"), ("v1", "ReplicationController"), ("apps/v1", "Deployment")}
)
"""A Deployment owns the pods that Moorage makes from it in a request."""
_TEMPLATE_HASH = "pod-template-hash"
_PER_POD_LABELS = frozenset(
    {"statefulset.kubernetes.io/pod-name", "apps.kubernetes.io/pod-index", "controller-revision-hash"}
)


class DefaultSpread(Plugin):
    __slots__ = ("_inclusion", "_replicas", "_state")
    modelled = True  # It rules out no node.

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> DefaultSpread | None:
        if not context.spread_replicas or (pod.topology and pod.topology.spread):
            return None
        replicas = _replicas_of(pod)
        return None if replicas is None else cls(replicas, pod.node_constraints, context.state)

    def __init__(self, replicas: PodSelector, constraints: NodeConstraints, state: ClusterState) -> None:
        self._replicas, self._state = replicas, state
        self._inclusion = NodeInclusion((), NodeConstraints(constraints.selector, constraints.required), None)

    def explain(self, node: NodeState) -> list[Reason]:
        return []

    def scores(self, feasible: Mask) -> Iterable[tuple[str, Scores]]:
        state, rows = self._state, np.flatnonzero(feasible)
        if not len(rows):
            return ()
        pod_counts = state.index(TopologyIndex).pod_counts(self._replicas)
        raw_scores = np.zeros(len(rows), np.float64)
        for key, max_skew in _MAX_SKEWS.items():
            domains = included_domains(key, self._inclusion, state.nodes, state.masks)
            counts, domain_count = counts_for_scoring(key, pod_counts, domains, rows, state)
            raw_scores += (counts * math.log(domain_count + 2) + (max_skew - 1)) * domains.labelled[rows]
        return (("topology-spread", normalized_scores(raw_scores, rows, len(feasible))),)


def _replicas_of(pod: Pod) -> PodSelector | None:
    """Stands in for the selector of the pod's controller, which Moorage does not store."""
    meta = pod.meta
    if not any(owner.controller and (owner.api_version, owner.kind) in _CONTROLLERS for owner in meta.owners):
        return None
    # The hash alone tells a Deployment's ReplicaSet, whatever labels have been added to its pods since.
    keys = [_TEMPLATE_HASH] if _TEMPLATE_HASH in meta.labels else sorted(meta.labels.keys() - _PER_POD_LABELS)
    if not keys:
        return None
    selector = LabelSelector(tuple([Expression(key, "In", (meta.labels[key],)) for key in keys]))
    return PodSelector(selector, (NamespaceScope(frozenset((meta.namespace,))),), includes_terminating=False)
