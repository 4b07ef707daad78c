"""PodDisruptionBudgets: which of them cover a pod, and how many disruptions each allows.

Preempt uses this to prefer victims that violate no budget, and Drain to report the budgets that block a node.
"""

from __future__ import annotations

import math
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from moorage_server.model.pods import Pod
from moorage_server.model.policies import PodDisruptionBudget
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import PodInfo


class _BudgetStatus(NamedTuple):
    allowed: int
    protects_unready: bool
    """Whether evicting a pod that is not ready also counts. See unhealthyPodEvictionPolicy."""


class DisruptionBudgets:
    """The budgets as they were at construction, whatever is evicted from the state later. Make one for each plan."""

    def __init__(self, state: ClusterState) -> None:
        self._budgets = dict(state.objects(PodDisruptionBudget))
        self._pods = list(state.objects(Pod).values()) if self._budgets else []
        self._by_label: defaultdict[tuple[str, ...], list[PodDisruptionBudget]] = defaultdict(list)
        for budget in self._budgets.values():
            for index_key in _index_keys(budget):
                self._by_label[index_key].append(budget)
        self._selecting_cache: dict[tuple[object, ...], tuple[str, ...]] = {}
        self._statuses: dict[str, _BudgetStatus] = {}

    def __bool__(self) -> bool:
        return bool(self._budgets)

    def selecting(self, pod: Pod) -> tuple[str, ...]:
        """The keys of the budgets that select a pod, sorted."""
        if not self._budgets:
            return ()
        namespace, labels = pod.meta.namespace, pod.meta.labels
        cache_key = (namespace, *labels.items())
        if (found := self._selecting_cache.get(cache_key)) is None:
            index_keys = [(namespace,), *((namespace, *label) for label in labels.items())]
            possible = (budget for index_key in index_keys for budget in self._by_label.get(index_key, ()))
            found = tuple(
                sorted({each.meta.key for each in possible if each.selector and each.selector.matches(labels)})
            )
            self._selecting_cache[cache_key] = found
        return found

    def charged_for(self, pod_info: PodInfo) -> tuple[str, ...]:
        """The budgets that lose a disruption if the pod is evicted.

        A pod that only has a hold (a reserved place) has not started, so it costs nothing.
        """
        pod = pod_info.pod
        if pod_info.hold is not None or pod.meta.deleting or not (selecting := self.selecting(pod)):
            return ()
        ready = _is_ready(pod)
        return tuple(
            key
            for key in selecting
            if pod.meta.name not in self._budgets[key].disrupted and (ready or self._status(key).protects_unready)
        )

    def allowed(self, key: str) -> int:
        """How many disruptions a budget allows."""
        return self._status(key).allowed

    def _status(self, key: str) -> _BudgetStatus:
        """Read from the budget's status or, if it has none, computed as the disruption controller would."""
        if key not in self._statuses:
            budget = self._budgets[key]
            document = budget.document()
            if budget.allowed is None:
                pods = self._pods_by_budget[key]
                surplus = sum(map(_is_healthy, pods)) - _desired_healthy(budget, len(pods))
                allowed, below_minimum = max(surplus, 0), surplus < 0
            else:
                healthy, desired = (document["status"].get(name) for name in ("currentHealthy", "desiredHealthy"))
                meets_minimum = isinstance(healthy, int) and isinstance(desired, int) and healthy >= desired
                allowed, below_minimum = budget.allowed, not meets_minimum and not budget.allowed
            always_allow = (document.get("spec") or {}).get("unhealthyPodEvictionPolicy") == "AlwaysAllow"
            self._statuses[key] = _BudgetStatus(allowed, below_minimum and not always_allow)
        return self._statuses[key]

    @cached_property
    def _pods_by_budget(self) -> defaultdict[str, list[Pod]]:
        selected = defaultdict(list)
        for pod in self._pods:
            if not pod.finished:
                for key in self.selecting(pod):
                    selected[key].append(pod)
        return selected


def _index_keys(budget: PodDisruptionBudget) -> list[tuple[str, ...]]:
    """The keys to index a budget under: its namespace, with a label if its selector requires one.

    Every pod that the budget selects matches one of them, so a pod need not be compared with every budget.
    """
    namespace = budget.meta.namespace
    for expression in budget.selector.expressions if budget.selector else ():
        if expression.operator == "In":
            return [(namespace, expression.key, value) for value in expression.values]
    return [(namespace,)]


def _desired_healthy(budget: PodDisruptionBudget, expected: int) -> int:
    def scaled(amount: int | str) -> int:
        if isinstance(amount, int):
            return amount
        return math.ceil(int(amount.removesuffix("%")) * expected / 100)

    if budget.max_unavailable is not None:
        return max(expected - scaled(budget.max_unavailable), 0)
    return scaled(budget.min_available or 0)


def _is_healthy(pod: Pod) -> bool:
    return bool(pod.node) and not pod.meta.deleting and _is_ready(pod)


def _is_ready(pod: Pod) -> bool:
    """A pod without conditions, as in a manifest that someone wrote, counts as ready."""
    # Searching the encoded manifest avoids decoding it for a pod that has none.
    if b"conditions" not in pod.packed:
        return True
    conditions = (pod.document().get("status") or {}).get("conditions")
    if not conditions or not isinstance(conditions, list):
        return True
    return any(isinstance(c, dict) and (c.get("type"), c.get("status")) == ("Ready", "True") for c in conditions)
