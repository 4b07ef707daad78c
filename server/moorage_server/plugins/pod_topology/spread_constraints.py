"""Prepares a pod's topologySpreadConstraints: which pods and which nodes each one counts, as in kube-scheduler.

`spread_rules` is the entry point, for the PodTopologySpread plugin, preemption and gang scheduling.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import lru_cache

from moorage_server.model.base import Labels, Value
from moorage_server.model.node_selection import matches_node_constraints
from moorage_server.model.nodes import Node
from moorage_server.model.pods import NodeConstraints, SpreadConstraint
from moorage_server.model.selectors import Toleration
from moorage_server.model.taints import untolerated
from moorage_server.plugins.pod_topology.affinity_terms import NamespaceScope, PodSelector


class NodeInclusion(Value, frozen=True):
    """Says which nodes a constraint counts. Any other node is left out of the domains, and so are its pods."""

    keys: tuple[str, ...]
    """The topology keys of all the pod's constraints with the same whenUnsatisfiable. A node must have them all."""
    choice: NodeConstraints
    """The pod's node selector and required node affinity. It is empty if nodeAffinityPolicy is Ignore."""
    tolerations: tuple[Toleration, ...] | None
    """The pod's tolerations, or None if nodeTaintsPolicy is Ignore."""

    def admits(self, node: Node) -> bool:
        if not all(key in node.meta.labels for key in self.keys) or not matches_node_constraints(self.choice, node):
            return False
        return self.tolerations is None or not untolerated(node.taints, self.tolerations)


class SpreadRule(Value, frozen=True):
    """One topology spread constraint, as it applies to one pod."""

    constraint: SpreadConstraint
    pod_selector: PodSelector | None
    """The existing pods that count. None if the labelSelector is missing or empty, in which case none do."""
    inclusion: NodeInclusion

    def self_match_count(self, labels: Labels) -> int:
        """What the pod itself adds to its domain: 1 if it matches the selector, even an empty one, and otherwise 0."""
        selector = self.constraint.selector
        return int(selector is not None and selector.matches(labels))

    def global_minimum(self, counts: Collection[int]) -> int:
        """What skew is measured from: the lowest count of any domain, or 0 if there are fewer than minDomains."""
        return min(counts, default=0) if len(counts) >= self.constraint.min_domains else 0


@lru_cache(maxsize=8192)
def spread_rules(
    constraints: tuple[SpreadConstraint, ...], namespace: str, choice: NodeConstraints
) -> tuple[tuple[SpreadRule, ...], tuple[SpreadRule, ...]]:
    """The DoNotSchedule constraints, then the ScheduleAnyway ones."""

    def rules_for(required: bool) -> tuple[SpreadRule, ...]:
        same_kind = [constraint for constraint in constraints if constraint.required == required]
        keys = tuple(sorted({constraint.topology_key for constraint in same_kind}))
        return tuple(
            SpreadRule(constraint, spread_selector(constraint, namespace), _inclusion(constraint, keys, choice))
            for constraint in same_kind
        )

    return rules_for(True), rules_for(False)


def spread_selector(constraint: SpreadConstraint, namespace: str) -> PodSelector | None:
    if constraint.selector is None or not constraint.selector.expressions:
        return None
    return PodSelector(constraint.selector, (NamespaceScope(frozenset((namespace,))),), includes_terminating=False)


def _inclusion(constraint: SpreadConstraint, keys: tuple[str, ...], choice: NodeConstraints) -> NodeInclusion:
    honoured = NodeConstraints(choice.selector, choice.required) if constraint.honour_affinity else NodeConstraints()
    return NodeInclusion(keys, honoured, choice.tolerations if constraint.honour_taints else None)
