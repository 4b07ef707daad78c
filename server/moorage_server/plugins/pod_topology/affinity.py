"""The plugin for inter-pod affinity and anti-affinity, like kube-scheduler's InterPodAffinity.

A node is feasible if its topology domain (such as its zone) satisfies the pod's required affinity, the pod's required
anti-affinity, and the required anti-affinity of the existing pods. Preferred terms, the pod's own and those of existing
pods, give a score. A rule whose `weight` is None is required anti-affinity.

The counts of matching pods come from TopologyIndex. `checks` and `filter` test all nodes at once, as masks with one
boolean for each row (a node's index in the NumPy arrays), and `explain` describes one node.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from moorage_server.model.pods import Pod, PodTopologyRules
from moorage_server.model.reasons import Cause, CauseCode, Reason
from moorage_server.plugins.base import Context, Plugin
from moorage_server.plugins.pod_topology.affinity_terms import (
    AffinityRule,
    AffinityRules,
    PodSelector,
    affinity_rules,
    describe,
)
from moorage_server.plugins.pod_topology.conflict_keys import read_by_pod
from moorage_server.plugins.pod_topology.domains import Domains, PodCounts, domains_of
from moorage_server.plugins.pod_topology.index import ExistingRule, TopologyIndex
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask, Scores
from moorage_server.state.holders import name_holders, nodes_by_domain
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeState

_WEIGHT = 2
"""kube-scheduler's default weight for this plugin's score."""
_NO_RULES = affinity_rules(PodTopologyRules())

_WeightedCounts = dict[str, list[tuple[PodCounts, int]]]
"""By topology key, the pod counts of several terms, each with the term's weight."""


class InterPodAffinity(Plugin):
    __slots__ = ("_existing_anti_affinity", "_existing_rules", "_index", "_own_rules", "_pod", "_state")
    modelled = True  # The shortcuts of the gang search and the planners account for this rule.

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> InterPodAffinity | None:
        existing_rules = context.state.index(TopologyIndex).rules_selecting(pod.meta)
        own_rules = _NO_RULES if pod.topology is None else affinity_rules(pod.topology)
        if existing_rules or own_rules.for_later_pods or own_rules.required_keys:
            return cls(pod, own_rules, existing_rules, context.state)
        return None

    @staticmethod
    def indexes(state: ClusterState) -> list[Index]:
        return [TopologyIndex(state.nodes)]

    @staticmethod
    def common_conflict_keys(pod: Pod) -> Iterable[str]:
        """The keys by which a commit to the store detects concurrent changes that could break affinity or spread.

        Every pod needs them, since one without terms of its own can still be excluded by another pod's anti-affinity.
        """
        return read_by_pod(pod)

    def __init__(
        self, pod: Pod, own_rules: AffinityRules, existing_rules: Sequence[ExistingRule], state: ClusterState
    ) -> None:
        self._pod = pod
        self._own_rules = own_rules
        self._existing_rules = existing_rules
        """The terms of existing pods that select this pod."""
        self._state = state
        self._index = state.index(TopologyIndex)
        self._existing_anti_affinity: _WeightedCounts = {}
        """Where the pods are whose required anti-affinity selects this pod."""
        for existing in existing_rules:
            if existing.rule.weight is None:
                self._existing_anti_affinity.setdefault(existing.rule.topology_key, []).append((existing.pod_counts, 1))

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        for key in self._own_rules.required_keys:
            yield _missing_label(key), self._domains(key).labelled
        for key, passes in self._affinity_masks():
            yield _affinity_unmet(key, self._own_rules.required_pods), passes
        # The index changes these masks in place as pods come and go, and a caller may keep the checks.
        for rule in self._own_rules.anti_affinity:
            yield _anti_affinity_violated(rule), self._anti_affinity_mask(rule).copy()
        for key in sorted(self._existing_anti_affinity):
            yield _existing_anti_affinity_violated(key), self._existing_anti_affinity_mask(key).copy()

    def filter(self, mask: Mask) -> None:
        if self._own_rules.required_keys:
            for key in self._own_rules.required_keys:
                mask &= self._domains(key).labelled
            for _, passes in self._affinity_masks():
                mask &= passes
        for rule in self._own_rules.anti_affinity:
            mask &= self._anti_affinity_mask(rule)
        for key in self._existing_anti_affinity:
            mask &= self._existing_anti_affinity_mask(key)

    def explain(self, node: NodeState) -> list[Reason]:
        labels = node.existing.meta.labels
        reasons = list(self._explain_affinity(node))
        for rule in self._own_rules.anti_affinity:
            if (value := labels.get(rule.topology_key)) is not None:
                reasons.extend(self._explain_anti_affinity(rule, value))
        for key in sorted(self._existing_anti_affinity.keys() & labels.keys()):
            reasons.extend(self._explain_existing_anti_affinity(key, labels[key]))
        return reasons

    def scores(self, feasible: Mask) -> Iterable[tuple[str, Scores]]:
        weighted: _WeightedCounts = {}
        for rule in self._own_rules.preferred:
            if rule.weight:
                weighted.setdefault(rule.topology_key, []).append(
                    (self._index.pod_counts(rule.pod_selector), rule.weight)
                )
        for existing in self._existing_rules:
            if existing.rule.weight:
                weighted.setdefault(existing.rule.topology_key, []).append((existing.pod_counts, existing.rule.weight))
        if not weighted:
            return ()
        total = np.zeros(len(feasible), np.float64)
        for key, weighted_counts in weighted.items():
            domains = self._domains(key)
            total += self._index.weighted_sum_by_domain(weighted_counts, domains).take(domains.ids)
        feasible_totals = total[feasible]
        if not len(feasible_totals):
            return ()
        lowest, highest = feasible_totals.min(), feasible_totals.max()
        if lowest == highest:
            return ()
        # As in kube-scheduler, the totals of the feasible nodes are scaled to span 0 to 100.
        points = np.floor(100 * ((total - lowest) / (highest - lowest))) * feasible
        return (("pod-affinity", (_WEIGHT * points).astype(np.float32)),)

    def _domains(self, key: str) -> Domains:
        return domains_of(key, self._state.nodes, self._state.masks)

    def _affinity_masks(self) -> list[tuple[str, Mask]]:
        """For each key of the required affinity, the rows whose domain has a matching pod.

        A row that lacks the key passes here, because a separate check reports it.
        """
        pod_counts = self._required_pod_counts()
        domains_by_key = {key: self._domains(key) for key in self._own_rules.required_keys}
        occupied = {
            key: self._index.by_domain(pod_counts, domains).counts > 0 for key, domains in domains_by_key.items()
        }
        if self._matches_own_affinity() and not any(domains.any() for domains in occupied.values()):
            return []
        return [(key, occupied[key].take(domains.ids) | ~domains.labelled) for key, domains in domains_by_key.items()]

    def _required_pod_counts(self) -> PodCounts:
        return (
            PodCounts()
            if self._own_rules.required_pods is None
            else self._index.pod_counts(self._own_rules.required_pods)
        )

    def _matches_own_affinity(self) -> bool:
        """Whether the pod matches its own required affinity terms.

        Such a pod may go to any domain while no matching pod exists. Otherwise the first of a group could never be
        placed.
        """
        required_pods = self._own_rules.required_pods
        return required_pods is not None and required_pods.matches(self._pod.meta, self._index.namespace_labels)

    def _anti_affinity_mask(self, rule: AffinityRule) -> Mask:
        pod_counts = self._index.pod_counts(rule.pod_selector)
        return self._index.by_domain(pod_counts, self._domains(rule.topology_key)).rows_without_pods()

    def _existing_anti_affinity_mask(self, key: str) -> Mask:
        domains, weighted_counts = self._domains(key), self._existing_anti_affinity[key]
        if len(weighted_counts) == 1:
            [(pod_counts, _)] = weighted_counts
            return self._index.by_domain(pod_counts, domains).rows_without_pods()
        empty_domains: Mask = self._index.weighted_sum_by_domain(weighted_counts, domains) == 0
        return empty_domains.take(domains.ids)

    def _explain_affinity(self, node: NodeState) -> Iterator[Reason]:
        required_pods, rows = self._own_rules.required_pods, self._required_pod_counts().rows
        occupied = {key: nodes_by_domain(rows, key, self._state.nodes) for key in self._own_rules.required_keys}
        is_first = self._matches_own_affinity() and not any(occupied.values())
        for key in self._own_rules.required_keys:
            value = node.existing.meta.labels.get(key)
            if value is None:
                yield Reason(_missing_label(key), f"pod affinity: the node has no label {key}")
            elif value not in occupied[key] and not is_first:
                yield Reason(
                    _affinity_unmet(key, required_pods),
                    f"pod affinity: {key}={value} has no {_describe(required_pods)}",
                )

    def _explain_anti_affinity(self, rule: AffinityRule, value: str) -> Iterator[Reason]:
        key, pod_selector = rule.topology_key, rule.pod_selector
        if nodes := nodes_by_domain(self._index.pod_counts(pod_selector).rows, key, self._state.nodes).get(value):
            holders = name_holders(nodes, lambda pod: pod_selector.matches(pod.meta, self._index.namespace_labels))
            detail = f"pod anti-affinity: {key}={value} already has {_describe(pod_selector)}, such as {holders[0]}"
            yield Reason(_anti_affinity_violated(rule), detail, holders=holders)

    def _explain_existing_anti_affinity(self, key: str, value: str) -> Iterator[Reason]:
        all_rules = (existing.rule for existing in self._existing_rules)
        rules = {rule for rule in all_rules if rule.weight is None and rule.topology_key == key}

        def has_rule(pod: Pod) -> bool:
            return pod.topology is not None and not rules.isdisjoint(affinity_rules(pod.topology).for_later_pods)

        rows = {row for pod_counts, _ in self._existing_anti_affinity[key] for row in pod_counts.rows}
        if nodes := nodes_by_domain(rows, key, self._state.nodes).get(value):
            holders = name_holders(nodes, has_rule)
            detail = f"the anti-affinity of {holders[0]} keeps this pod out of {key}={value}"
            yield Reason(_existing_anti_affinity_violated(key), detail, holders=holders)


def _describe(pod_selector: PodSelector | None) -> str:
    return describe(None if pod_selector is None else pod_selector.selector)


def _missing_label(key: str) -> Cause:
    return Cause(CauseCode.POD_AFFINITY, key, f"lack label {key}, which the pod's affinity needs")


def _affinity_unmet(key: str, required_pods: PodSelector | None) -> Cause:
    return Cause(CauseCode.POD_AFFINITY, key, f"are in a {key} that has no {_describe(required_pods)}")


def _anti_affinity_violated(rule: AffinityRule) -> Cause:
    key = rule.topology_key
    return Cause(CauseCode.POD_ANTI_AFFINITY, key, f"are in a {key} that already has {_describe(rule.pod_selector)}")


def _existing_anti_affinity_violated(key: str) -> Cause:
    return Cause(
        CauseCode.EXISTING_ANTI_AFFINITY, key, f"are in a {key} with a pod whose anti-affinity repels this one"
    )
