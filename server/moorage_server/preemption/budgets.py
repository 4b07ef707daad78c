"""PodDisruptionBudgets: which pods draw on each, and how many disruptions it allows."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property

from moorage_server.model.pods import Pod
from moorage_server.model.policies import PodDisruptionBudget
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import PodInfo


class Budgets:
    """As of the state at construction, whatever is evicted from it later. It lives for one plan."""

    def __init__(self, state: ClusterState) -> None:
        self._budgets = dict(state.objects(PodDisruptionBudget))
        self._pods = list(state.objects(Pod).values()) if self._budgets else []
        self._by_label: defaultdict[tuple[str, ...], list[PodDisruptionBudget]] = defaultdict(list)
        for budget in self._budgets.values():
            for anchor in _anchors(budget):
                self._by_label[anchor].append(budget)
        self._selecting: dict[tuple[object, ...], tuple[str, ...]] = {}
        self._standing: dict[str, tuple[int, bool]] = {}

    def __bool__(self) -> bool:
        return bool(self._budgets)

    def selecting(self, pod: Pod) -> tuple[str, ...]:
        """The keys of the budgets that select a pod, sorted."""
        if not self._budgets:
            return ()
        namespace, labels = pod.meta.namespace, pod.meta.labels
        memo = (namespace, *labels.items())
        if (found := self._selecting.get(memo)) is None:
            anchors = [(namespace,), *((namespace, *label) for label in labels.items())]
            near = (budget for anchor in anchors for budget in self._by_label.get(anchor, ()))
            found = tuple(sorted({each.meta.key for each in near if each.selector and each.selector.matches(labels)}))
            self._selecting[memo] = found
        return found

    def charged(self, resident: PodInfo) -> tuple[str, ...]:
        """The budgets that lose a disruption if the pod goes. A pod that is only held has not started."""
        pod = resident.pod
        if resident.hold is not None or pod.meta.deleting or not (selecting := self.selecting(pod)):
            return ()
        ready = _is_ready(pod)
        return tuple(
            key
            for key in selecting
            if pod.meta.name not in self._budgets[key].disrupted and (ready or self._standing_of(key)[1])
        )

    def allowed(self, key: str) -> int:
        return self._standing_of(key)[0]

    def _standing_of(self, key: str) -> tuple[int, bool]:
        """How many disruptions are allowed, and whether pods that are not ready are guarded too."""
        if key not in self._standing:
            budget = self._budgets[key]
            document = budget.document()
            if budget.allowed is None:
                pods = self._selected[key]
                spare = sum(map(_is_healthy, pods)) - _desired(budget, len(pods))
                allowed, short = max(spare, 0), spare < 0
            else:
                healthy, desired = (document["status"].get(name) for name in ("currentHealthy", "desiredHealthy"))
                met = isinstance(healthy, int) and isinstance(desired, int) and healthy >= desired
                allowed, short = budget.allowed, not met and not budget.allowed
            lenient = (document.get("spec") or {}).get("unhealthyPodEvictionPolicy") == "AlwaysAllow"
            self._standing[key] = allowed, short and not lenient
        return self._standing[key]

    @cached_property
    def _selected(self) -> defaultdict[str, list[Pod]]:
        selected = defaultdict(list)
        for pod in self._pods:
            for key in () if pod.finished else self.selecting(pod):
                selected[key].append(pod)
        return selected


def _anchors(budget: PodDisruptionBudget) -> list[tuple[str, ...]]:
    """Every pod that the budget selects has one of these: a namespace, with a label if the selector demands one."""
    namespace = budget.meta.namespace
    for expression in budget.selector.expressions if budget.selector else ():
        if expression.operator == "In":
            return [(namespace, expression.key, value) for value in expression.values]
    return [(namespace,)]


def _desired(budget: PodDisruptionBudget, expected: int) -> int:
    def scaled(amount: int | str) -> int:
        return amount if isinstance(amount, int) else -(-int(amount[:-1]) * expected // 100)

    if budget.max_unavailable is not None:
        return max(expected - scaled(budget.max_unavailable), 0)
    return scaled(budget.min_available or 0)


def _is_healthy(pod: Pod) -> bool:
    return bool(pod.node) and not pod.meta.deleting and _is_ready(pod)


def _is_ready(pod: Pod) -> bool:
    """A manifest without conditions was written by hand, and its pod counts as ready."""
    if b"conditions" not in pod.packed:
        return True
    conditions = (pod.document().get("status") or {}).get("conditions")
    if not conditions or not isinstance(conditions, list):
        return True
    return any(isinstance(c, dict) and (c.get("type"), c.get("status")) == ("Ready", "True") for c in conditions)
