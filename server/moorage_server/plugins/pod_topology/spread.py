"""The plugin for topologySpreadConstraints, like kube-scheduler's PodTopologySpread.

DoNotSchedule constraints rule out the nodes on which the pod would exceed maxSkew. ScheduleAnyway constraints give a
higher score to the nodes whose topology domain (such as their zone) has fewer matching pods.

The counts of matching pods come from TopologyIndex. `checks` and `filter` test all nodes at once, as masks with one
boolean for each row (a node's index in the NumPy arrays), and `explain` describes one node.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from moorage_server.model.pods import Pod
from moorage_server.model.reasons import Cause, CauseCode, Reason
from moorage_server.plugins.base import Context, Plugin
from moorage_server.plugins.pod_topology.affinity_terms import describe
from moorage_server.plugins.pod_topology.domains import Counts, Domains, PodCounts, domains_of, included_domains
from moorage_server.plugins.pod_topology.index import TopologyIndex
from moorage_server.plugins.pod_topology.spread_constraints import SpreadRule, spread_rules
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask, Scores
from moorage_server.state.holders import name_holders, nodes_by_domain
from moorage_server.state.node_table import NodeState

_WEIGHT = 2
"""kube-scheduler's default weight for this plugin's score."""
HOSTNAME = "kubernetes.io/hostname"


class PodTopologySpread(Plugin):
    __slots__ = ("_index", "_pod", "_preferred", "_required", "_state")
    modelled = True  # The shortcuts of the gang search and the planners account for this rule.

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> PodTopologySpread | None:
        if pod.topology is None or not pod.topology.spread:
            return None
        required, preferred = spread_rules(pod.topology.spread, pod.meta.namespace, pod.node_constraints)
        return cls(pod, required, preferred, context.state)

    def __init__(
        self, pod: Pod, required: tuple[SpreadRule, ...], preferred: tuple[SpreadRule, ...], state: ClusterState
    ) -> None:
        self._pod = pod
        self._required = required
        self._preferred = preferred
        self._state = state
        self._index = state.index(TopologyIndex)

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        for rule in self._required:
            domains = self._domains(rule)
            yield _missing_label(rule), domains.labelled
            yield _skew_exceeded(rule), self._domains_within_skew(rule, domains).take(domains.ids) | ~domains.labelled

    def filter(self, mask: Mask) -> None:
        for rule in self._required:
            domains = self._domains(rule)
            within_skew = self._domains_within_skew(rule, domains)
            within_skew[0] = False  # Domain 0 has the nodes that lack the label.
            mask &= within_skew.take(domains.ids)

    def explain(self, node: NodeState) -> list[Reason]:
        return [reason for rule in self._required if (reason := self._explain_constraint(rule, node))]

    def scores(self, feasible: Mask) -> Iterable[tuple[str, Scores]]:
        if not self._preferred:
            return ()
        scored = feasible.copy()
        # A node is scored only if it has the topology keys of all these constraints. Each rule lists them all.
        for key in self._preferred[0].inclusion.keys:
            scored &= domains_of(key, self._state.nodes, self._state.masks).labelled
        rows = np.flatnonzero(scored)
        if not len(rows):
            return ()
        raw_scores = np.zeros(len(rows), np.float64)
        for rule in self._preferred:
            key, domains = rule.constraint.topology_key, self._domains(rule)
            counts, domain_count = counts_for_scoring(key, self._pod_counts(rule), domains, rows, self._state)
            # This is kube-scheduler's formula. Many small domains have lower counts than a few large ones, so the
            # logarithm gives them more weight.
            raw_scores += counts * math.log(domain_count + 2) + (rule.constraint.max_skew - 1)
        return (("topology-spread", normalized_scores(raw_scores, rows, len(feasible))),)

    def _domains(self, rule: SpreadRule) -> Domains:
        return included_domains(rule.constraint.topology_key, rule.inclusion, self._state.nodes, self._state.masks)

    def _pod_counts(self, rule: SpreadRule) -> PodCounts:
        return PodCounts() if rule.pod_selector is None else self._index.pod_counts(rule.pod_selector)

    def _domains_within_skew(self, rule: SpreadRule, domains: Domains) -> Mask:
        """For each domain, whether adding the pod keeps it within maxSkew of the global minimum."""
        constraint = rule.constraint
        counts = self._index.by_domain(self._pod_counts(rule), domains).counts
        enough_domains = domains.count >= max(constraint.min_domains, 1)
        minimum = int(counts[domains.present].min()) if enough_domains else 0
        return counts <= minimum + constraint.max_skew - rule.self_match_count(self._pod.meta.labels)

    def _explain_constraint(self, rule: SpreadRule, node: NodeState) -> Reason | None:
        constraint, key, pod_selector = rule.constraint, rule.constraint.topology_key, rule.pod_selector
        if (value := node.existing.meta.labels.get(key)) is None:
            return Reason(_missing_label(rule), f"topology spread: the node has no label {key}")
        if pod_selector is None:
            return None
        index, table = self._index, self._state.nodes
        included, names = self._included_nodes(rule)
        rows = index.pod_counts(pod_selector).rows
        nodes = nodes_by_domain((row for row in rows if included[row]), key, table)
        counts = dict.fromkeys(names, 0)
        counts.update(
            (name, sum(rows[node_state.row] for node_state in node_states)) for name, node_states in nodes.items()
        )
        here, minimum = counts.get(value, 0), rule.global_minimum(counts.values())
        skew = here + rule.self_match_count(self._pod.meta.labels) - minimum
        if skew <= constraint.max_skew:
            return None
        if len(counts) < constraint.min_domains:
            minimum_text = f"the least counts as 0 while there are {len(counts)} of minDomains {constraint.min_domains}"
        else:
            minimum_text = f"{key}={min(name for name, count in counts.items() if count == minimum)} has {minimum}"
        detail = (
            f"topology spread: skew would be {skew}, over maxSkew {constraint.max_skew}: "
            f"of the {describe(constraint.selector)}, {key}={value} has {here} and {minimum_text}"
        )
        holders = name_holders(nodes[value], lambda pod: pod_selector.matches(pod.meta, index.namespace_labels))
        return Reason(_skew_exceeded(rule), detail, wanted=skew, available=constraint.max_skew, holders=holders)

    def _included_nodes(self, rule: SpreadRule) -> tuple[bytes, tuple[str, ...]]:
        """One byte for each row, which is 1 if the constraint counts it, and the names of the counted domains."""
        key, table = rule.constraint.topology_key, self._state.nodes

        def build() -> tuple[bytes, tuple[str, ...]]:
            included = bytes(
                bool(node_state and node_state.node and rule.inclusion.admits(node_state.node))
                for node_state in table.rows
            )
            return included, tuple(nodes_by_domain(compress(range(table.size), included), key, table))

        return self._state.masks.cached(("included nodes", key, rule.inclusion), build)


def counts_for_scoring(
    key: str, pod_counts: PodCounts, domains: Domains, rows: NDArray[np.intp], state: ClusterState
) -> tuple[Counts, int]:
    """The number of matching pods in the domain of each of these rows, and the number of domains among them."""
    if key == HOSTNAME:
        # kube-scheduler scores each node by its own pods here, even if two nodes have one host name.
        counts = np.zeros(state.nodes.size, np.int32)
        occupied, amounts = pod_counts.as_arrays()
        counts[occupied] = amounts
        return counts[rows], len(rows)
    ids = domains.ids[rows]
    domain_count = int(np.count_nonzero(np.bincount(ids)))
    return state.index(TopologyIndex).by_domain(pod_counts, domains).counts[ids], domain_count


def normalized_scores(raw_scores: NDArray[np.float64], rows: NDArray[np.intp], size: int) -> Scores:
    """A score for every row, from the raw ones of `rows`. Fewer matching pods is better, so the scale is reversed."""
    # Round halves up, as Go does. `np.round` would round them to even.
    raw_scores = np.floor(raw_scores + 0.5)
    lowest, highest = raw_scores.min(), raw_scores.max()
    points = np.zeros(size, np.float32)
    points[rows] = _WEIGHT * (np.floor(100 * (highest + lowest - raw_scores) / highest) if highest else 100)
    return points


def _missing_label(rule: SpreadRule) -> Cause:
    key = rule.constraint.topology_key
    return Cause(CauseCode.TOPOLOGY_SPREAD, key, f"lack label {key}, which the pod spreads over")


def _skew_exceeded(rule: SpreadRule) -> Cause:
    constraint = rule.constraint
    key, pods = constraint.topology_key, describe(constraint.selector)
    return Cause(CauseCode.TOPOLOGY_SPREAD, key, f"would skew the {pods} by more than {constraint.max_skew} over {key}")
