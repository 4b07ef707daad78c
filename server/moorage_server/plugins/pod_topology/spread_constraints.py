"""Topology spread: which pods and nodes count, and how much skew is allowed, as kube-scheduler has it."""

from __future__ import annotations

from collections.abc import Collection
from functools import lru_cache

from moorage_server.model.base import Labels, Value
from moorage_server.model.node_selection import chooses
from moorage_server.model.nodes import Node
from moorage_server.model.pods import NodeChoice, SpreadConstraint
from moorage_server.model.selectors import Toleration
from moorage_server.model.taints import untolerated
from moorage_server.plugins.pod_topology.affinity_terms import Peers, Scope


class Inclusion(Value, frozen=True):
    """The nodes that one constraint counts. Other nodes form no domain, and their pods add to none."""

    keys: tuple[str, ...]
    """A node needs the keys of all the pod's constraints of the same strength."""
    choice: NodeChoice
    tolerations: tuple[Toleration, ...] | None
    """None: taints are ignored."""

    def admits(self, node: Node) -> bool:
        if not all(key in node.meta.labels for key in self.keys) or not chooses(self.choice, node):
            return False
        return self.tolerations is None or not untolerated(node.taints, self.tolerations)


class Spread(Value, frozen=True):
    """A constraint, as it applies to one pod."""

    constraint: SpreadConstraint
    peers: Peers | None
    """None: no placed pod counts. That is so for an empty selector too, though the pod itself matches it."""
    inclusion: Inclusion

    def own_count(self, labels: Labels) -> int:
        """What the pod itself would add to its domain."""
        selector = self.constraint.selector
        return int(selector is not None and selector.matches(labels))

    def floor(self, counts: Collection[int]) -> int:
        """What skew is measured from, given the count in each domain."""
        return min(counts, default=0) if len(counts) >= self.constraint.min_domains else 0


@lru_cache(maxsize=8192)
def spreads(
    constraints: tuple[SpreadConstraint, ...], namespace: str, choice: NodeChoice
) -> tuple[tuple[Spread, ...], tuple[Spread, ...]]:
    """The DoNotSchedule constraints, then the ScheduleAnyway ones."""

    def of_strength(required: bool) -> tuple[Spread, ...]:
        alike = [constraint for constraint in constraints if constraint.required == required]
        keys = tuple(sorted({constraint.topology_key for constraint in alike}))
        return tuple(Spread(each, spread_peers(each, namespace), _inclusion(each, keys, choice)) for each in alike)

    return of_strength(True), of_strength(False)


def spread_peers(constraint: SpreadConstraint, namespace: str) -> Peers | None:
    if constraint.selector is None or not constraint.selector.expressions:
        return None
    return Peers(constraint.selector, (Scope(frozenset((namespace,))),), terminating=False)


def _inclusion(constraint: SpreadConstraint, keys: tuple[str, ...], choice: NodeChoice) -> Inclusion:
    honoured = NodeChoice(choice.selector, choice.required) if constraint.honour_affinity else NodeChoice()
    return Inclusion(keys, honoured, choice.tolerations if constraint.honour_taints else None)
