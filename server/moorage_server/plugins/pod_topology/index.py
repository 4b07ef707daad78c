"""Tracks which pods are on which nodes, for pod affinity, anti-affinity and topology spread.

It answers two questions without a scan of all pods: how many pods that match a selector are on each node
(`pod_counts`), and which existing pods' affinity terms select a new pod (`rules_selecting`). A pod counts once it is
bound to a node or has a place reserved there, and a row is a node's position in the node table.

A selector's counts are computed on first use, and then updated as pods are added and removed. They are only a cache:
dropping them changes no answer.

The index also says which conflict keys a change to a node or a pod writes. A conflict key names something that a
decision depends on: a commit to the store is rejected if another worker (a Moorage server process) has meanwhile
written a key that it read. `write_set.announced` has the keys that a commit writes without reading them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from moorage_server.model.base import Labels, Meta
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.policies import Namespace
from moorage_server.plugins.pod_topology.affinity_terms import AffinityRule, PodSelector, affinity_rules
from moorage_server.plugins.pod_topology.conflict_keys import written_by_pod
from moorage_server.plugins.pod_topology.domains import Counts, DomainCounts, Domains, PodCounts
from moorage_server.plugins.pod_topology.label_indexes import PodsByLabel, SelectorsByLabel
from moorage_server.state.conflict_keys import WriteSet
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeTable, PodInfo
from moorage_server.state.outlines import OutlinedPod

_NAME_LABEL = "kubernetes.io/metadata.name"

# Limits on the two caches: pod counts by selector, and their sums by domain.
_MAX_SELECTORS = 4096
_MAX_SELECTOR_ROWS = 1 << 20
_MAX_DOMAIN_COUNTS = 4096
_MAX_DOMAIN_COUNT_ROWS = 1 << 23

_MAX_TERMS_SUMMED_FROM_CACHE = 4


class ExistingRule:
    """An affinity or anti-affinity term that existing pods have, with the number of those pods on each node."""

    __slots__ = ("pod_counts", "rule")

    def __init__(self, rule: AffinityRule) -> None:
        self.rule = rule
        self.pod_counts = PodCounts()


class TopologyIndex(Index):
    record_types = (Namespace, Node)
    tracks_pods = True

    def __init__(self, table: NodeTable) -> None:
        self._table = table
        self._namespaces: dict[str, Labels] = {}
        self._pods = PodsByLabel()
        self._rules: dict[AffinityRule, ExistingRule] = {}
        self._rules_by_label: SelectorsByLabel[ExistingRule] = SelectorsByLabel()
        self._counts: dict[PodSelector, PodCounts] = {}
        self._counts_by_label: SelectorsByLabel[PodCounts] = SelectorsByLabel()
        self._cached_domain_counts: deque[tuple[PodCounts, Hashable]] = deque()
        """The entries of all the `PodCounts.by_domain` caches, oldest first, so that their total can be limited."""

    def add_pod(self, pod_info: PodInfo, row: int) -> None:
        self._count_pods(pod_info.pod, (row,), 1)

    def remove_pod(self, pod_info: PodInfo, row: int) -> None:
        """The pod's namespace, labels, terminating state and terms must be those that it was added with."""
        self._count_pods(pod_info.pod, (row,), -1)

    def accepts_outline(self, outline: Pod) -> bool:
        return True

    def count_outlines(self, pods: Sequence[OutlinedPod], rows: Sequence[int], step: int) -> None:
        # Pods that share an outline match the same selectors, so those are looked up once for all of them.
        by_outline: dict[int, tuple[Pod, list[int]]] = {}
        for pod, row in zip(pods, rows, strict=True):
            if (alike := by_outline.get(id(pod.outline))) is None:
                by_outline[id(pod.outline)] = (pod.outline, [row])
            else:
                alike[1].append(row)
        for outline, its_rows in by_outline.values():
            self._count_pods(outline, its_rows, step)

    def put(self, old: Any, new: Any) -> None:
        if isinstance(new or old, Namespace):
            self._put_namespace(old, new)

    def conflict_keys(self, old: Any, new: Any, write_set: WriteSet) -> None:
        if not isinstance(new, Node) or (old is not None and old.meta.labels == new.meta.labels):
            return
        # New labels move the node's pods into other topology domains, where their anti-affinity may exclude any pod.
        node_state = self._table.by_name.get(new.meta.name)
        for pod_info in node_state.pods.values() if node_state else ():
            if pod_info.pod.topology is not None:
                self.pod_conflict_keys(pod_info, True, write_set)

    def pod_conflict_keys(self, pod_info: PodInfo, arriving: bool, write_set: WriteSet) -> None:
        write_set.announced.update(written_by_pod(pod_info.pod, arriving=arriving))

    def _put_namespace(self, old: Namespace | None, new: Namespace | None) -> None:
        if old is not None and new is not None and old.meta.labels == new.meta.labels:
            return
        if old is not None:
            self._namespaces.pop(old.meta.name, None)
        if new is not None:
            self._namespaces[new.meta.name] = {**new.meta.labels, _NAME_LABEL: new.meta.name}
        # Namespace selectors may match other pods from here on.
        self._forget(
            [pod_selector for pod_selector in self._counts if any(scope.selector for scope in pod_selector.scopes)]
        )

    def namespace_labels(self, name: str) -> Labels:
        return self._namespaces.get(name) or {_NAME_LABEL: name}

    def rules_selecting(self, meta: Meta) -> Sequence[ExistingRule]:
        """The terms of existing pods that select this pod, in no fixed order."""
        return self._rules_by_label.matching(meta, self.namespace_labels) if self._rules else ()

    def pod_counts(self, pod_selector: PodSelector) -> PodCounts:
        """The number of matching pods on each node. The result is valid until a pod is next added or removed."""
        if (pod_counts := self._counts.get(pod_selector)) is None:
            self._trim_cache()
            pod_counts = self._counts[pod_selector] = PodCounts()
            self._counts_by_label.add(pod_counts, pod_selector)
            rows = pod_counts.rows
            for group in self._pods.matching(pod_selector, self.namespace_labels):
                for row, count in group.rows.items():
                    rows[row] = rows.get(row, 0) + count
        return pod_counts

    def by_domain(self, pod_counts: PodCounts, domains: Domains) -> DomainCounts:
        """The counts summed by topology domain."""
        cached = pod_counts.by_domain.get(domains.name)
        if cached is not None and cached.domains is domains:
            return cached
        # An entry can be as long as the node table, so a larger cluster keeps fewer, but at least 64.
        limit = min(_MAX_DOMAIN_COUNTS, 64 + _MAX_DOMAIN_COUNT_ROWS // (self._table.size + 1))
        while len(self._cached_domain_counts) >= limit:
            oldest, name = self._cached_domain_counts.popleft()
            oldest.by_domain.pop(name, None)
        self._cached_domain_counts.append((pod_counts, domains.name))
        return pod_counts.by_domain.remember(
            domains.name, DomainCounts(domains, domains.sum_by_domain(*pod_counts.as_arrays()))
        )

    def weighted_sum_by_domain(self, weighted: Sequence[tuple[PodCounts, int]], domains: Domains) -> Counts:
        """For each domain, the sum over several sets of pods of their number times their weight."""
        if len(weighted) <= _MAX_TERMS_SUMMED_FROM_CACHE:
            total = np.zeros(len(domains.present), np.int32)
            for pod_counts, weight in weighted:
                total += weight * self.by_domain(pod_counts, domains).counts
            return total
        # If each tenant has anti-affinity to all the others, there are thousands of terms with a few pods each. One
        # pass over those pods is then faster than an array for each term.
        rows = np.fromiter(chain.from_iterable(pod_counts.rows for pod_counts, _ in weighted), np.intp)
        amounts = (count * weight for pod_counts, weight in weighted for count in pod_counts.rows.values())
        return domains.sum_by_domain(rows, np.fromiter(amounts, np.int32, len(rows)))

    def _count_pods(self, pod: Pod, rows: Sequence[int], delta: int) -> None:
        """Add a pod like this one on each of the rows if `delta` is 1, or remove one if it is -1."""
        if delta > 0:
            self._pods.add(pod.meta, rows)
        else:
            self._pods.remove(pod.meta, rows)
        for pod_counts in self._counts_by_label.matching(pod.meta, self.namespace_labels) if self._counts else ():
            pod_counts.change(rows, delta)
        if pod.topology is None:
            return
        for rule in affinity_rules(pod.topology).for_later_pods:
            if (existing := self._rules.get(rule)) is None:
                existing = self._rules[rule] = ExistingRule(rule)
                self._rules_by_label.add(existing, rule.pod_selector)
            existing.pod_counts.change(rows, delta)
            if not existing.pod_counts.rows:
                del self._rules[rule]
                self._rules_by_label.remove(existing)

    def _trim_cache(self) -> None:
        """Drop the counts of the older half of the selectors, if there are too many or they are too large."""
        count = len(self._counts)
        # Adding up the sizes is slow, so it is done only for every 256th selector.
        too_large = count % 256 == 255 and sum(len(each.rows) for each in self._counts.values()) > _MAX_SELECTOR_ROWS
        if count >= _MAX_SELECTORS or too_large:
            self._forget(list(self._counts)[: (count + 1) // 2])

    def _forget(self, stale: list[PodSelector]) -> None:
        for pod_selector in stale:
            self._counts_by_label.remove(self._counts.pop(pod_selector))
