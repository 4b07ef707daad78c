"""PodDisruptionBudgets: what the Eviction API would say to the eviction of a pod.

Preempt uses this to prefer victims that violate no budget, and Drain to report the budgets that block a node. An
eviction is charged to a budget if it uses up one of the disruptions that the budget allows. A budget that Moorage
could not read may select any pod in its namespace, so it is charged for all of them, and allows none.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from moorage_server.model.base import Json
from moorage_server.model.pods import Pod
from moorage_server.model.policies import PodDisruptionBudget
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import PodInfo

_MAX_DISRUPTED_PODS = 2000
"""The API server refuses evictions while status.disruptedPods has more entries than this."""


class _BudgetStatus(NamedTuple):
    allowed: int
    protects_unready: bool
    """Whether the eviction of a pod that is not ready is charged too."""
    unusable_because: str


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
        self._unreadable: dict[str, str] = {}
        """By namespace, the key of its first unreadable budget."""
        for _, record in sorted(state.unreadable.items()):
            if record.kind == PodDisruptionBudget.kind:
                self._unreadable.setdefault(keys.split_object_key(record.key)[0], record.key)
                self._statuses[record.key] = _BudgetStatus(0, True, f"it cannot be read: {record.problem}")

    def __bool__(self) -> bool:
        return bool(self._budgets or self._unreadable)

    def selecting(self, pod: Pod) -> tuple[str, ...]:
        """The keys of the budgets that select a pod, sorted."""
        namespace, labels = pod.meta.namespace, pod.meta.labels
        if namespace in self._unreadable:
            return (self._unreadable[namespace],)
        if not self._budgets:
            return ()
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
        """The keys of the budgets that the pod's eviction is charged to. If there are several, it is refused.

        A pod that only has a hold (a reserved place) has not started, so it costs nothing.
        """
        pod = pod_info.pod
        if pod_info.hold is not None or pod.meta.deleting or not (selecting := self.selecting(pod)):
            return ()
        if _is_pending(pod):
            return ()
        if len(selecting) == 1 and not self._status(selecting[0]).protects_unready and not _is_ready(pod):
            return ()
        return selecting

    def charges(self, pod_info: PodInfo) -> tuple[tuple[str, int], ...]:
        """Each key of `charged_for`, with the number of disruptions within which this eviction must stay."""
        charged = self.charged_for(pod_info)
        return tuple((key, self.allowed(key) if len(charged) == 1 else 0) for key in charged)

    def allowed(self, key: str) -> int:
        """How many disruptions a budget allows."""
        return self._status(key).allowed

    def spend(self, pod_info: PodInfo) -> None:
        """Count an eviction that is still to come, and that no budget's status shows yet."""
        for key in self.charged_for(pod_info):
            self._statuses[key] = self._status(key)._replace(allowed=max(self.allowed(key) - 1, 0))

    def unusable_because(self, key: str) -> str:
        """Why the budget allows no disruption, whatever its status.disruptionsAllowed says. Usually empty."""
        return self._status(key).unusable_because

    def _status(self, key: str) -> _BudgetStatus:
        """Read from the budget's status or, if it has none, computed as the disruption controller would."""
        if key not in self._statuses:
            budget = self._budgets[key]
            document = budget.document()
            if budget.allowed is None:
                allowed, healthy, desired = _computed_status(budget, self._pods_by_budget[key])
            else:
                allowed = budget.allowed
                healthy, desired = (_count(document, "status", name) for name in ("currentHealthy", "desiredHealthy"))
            always_allow = (document.get("spec") or {}).get("unhealthyPodEvictionPolicy") == "AlwaysAllow"
            # The API server decides about an unready pod first, so even an outdated status can let one go.
            protects_unready = not always_allow and not healthy >= desired > 0
            unusable = _unusable_because(budget, document)
            self._statuses[key] = _BudgetStatus(0 if unusable else allowed, protects_unready, unusable)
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


def _unusable_because(budget: PodDisruptionBudget, document: Json) -> str:
    observed, generation = _count(document, "status", "observedGeneration"), _count(document, "metadata", "generation")
    if observed < generation:
        return f"its status.observedGeneration is {observed}, behind its generation {generation}"
    if len(budget.disrupted) > _MAX_DISRUPTED_PODS:
        return f"its status.disruptedPods has more than {_MAX_DISRUPTED_PODS:,} entries"
    return ""


def _count(document: Json, section: str, name: str) -> int:
    """A number in the manifest. As in Kubernetes, one that is absent is zero."""
    value = (document.get(section) or {}).get(name)
    return value if isinstance(value, int) else 0


def _computed_status(budget: PodDisruptionBudget, pods: Sequence[Pod]) -> tuple[int, int, int]:
    """disruptionsAllowed, currentHealthy and desiredHealthy.

    The selected pods stand in for their controllers' replica counts, which Moorage does not have.
    """

    def scaled(amount: int | str) -> int:
        if isinstance(amount, int):
            return amount
        return math.ceil(int(amount.removesuffix("%")) * len(pods) / 100)

    healthy = sum(map(_is_healthy, pods))
    if budget.max_unavailable is not None:
        desired = max(len(pods) - scaled(budget.max_unavailable), 0)
    elif budget.min_available is not None:
        desired = scaled(budget.min_available)
    else:
        # The controller expects no pods for such a budget, and then allows no disruption.
        return 0, healthy, 0
    return max(healthy - desired, 0), healthy, desired


def _is_healthy(pod: Pod) -> bool:
    return not pod.meta.deleting and not _is_pending(pod) and _is_ready(pod)


def _is_pending(pod: Pod) -> bool:
    """`Pod.phase` defaults to Pending, but a bound pod that someone wrote without a phase counts as running."""
    if not pod.node:
        return True
    # Searching the encoded manifest avoids decoding it for a pod that has no phase.
    return pod.phase == "Pending" and b"Pending" in pod.packed and _pod_status(pod).get("phase") == "Pending"


def _is_ready(pod: Pod) -> bool:
    """A pod without conditions counts as ready if someone wrote it, rather than read it from an API server."""
    conditions = _pod_status(pod).get("conditions") if b"conditions" in pod.packed else None
    if not conditions or not isinstance(conditions, list):
        return not pod.meta.created
    return any(isinstance(c, dict) and (c.get("type"), c.get("status")) == ("Ready", "True") for c in conditions)


def _pod_status(pod: Pod) -> Json:
    return pod.document().get("status") or {}
