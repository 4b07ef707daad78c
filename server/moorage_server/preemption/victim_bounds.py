"""What each node lacks for a pod, and from that a lower bound on the disruption cost of making room there.

`pod_victims.py` searches nodes in order of this bound, and skips those that cannot beat its best result. Only resources
and device counts are considered, so the true cost may be higher but is never lower. The bounds of all nodes are
computed together with NumPy.

Disruption cost is kube-scheduler's ranking of sets of victims: by violated PodDisruptionBudgets, highest priority, sum
of priorities, number and start time. A shortfall is how much of a resource a node lacks for the pod.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage_server.model.resources import PODS
from moorage_server.plugins.dra.allocator.build_problem import NodeDevices
from moorage_server.plugins.dra.allocator.demand import SubRequest
from moorage_server.plugins.dra.extended_resources import backing_classes
from moorage_server.plugins.dra.index.claims import ClaimIndex
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.plugin import DynamicResources
from moorage_server.plugins.dra.pod_claims import observed_claims
from moorage_server.plugins.nominated_pods.plugin import nominated_in
from moorage_server.preemption.candidates import Candidates
from moorage_server.preemption.disruption_cost import PRIORITY_OFFSET, DisruptionCost, age_of
from moorage_server.preemption.running_gangs import RunningGroup, lost_groups
from moorage_server.preemption.victim_search import Preemptor
from moorage_server.scheduler.cycle import CycleState
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeState, PodInfo

DEVICES = "#devices"
"""The name under which DRA devices are counted like a resource."""
_IMPOSSIBLE = 1 << 40
"""The device shortfall of a node that has too few matching devices even when they are all free."""
_ROUNDING = 1 - 1e-6
"""Sums are floats, and must not make a bound too high."""


class Shortfalls:
    """What one pod lacks on each node. Valid until the state changes."""

    def __init__(self, cycle: CycleState) -> None:
        self._state = state = cycle.context.state
        self._requests = ((PODS, 1), *cycle.pod.requests)
        self._backed_by_dra = backing_classes(cycle.pod, state) if cycle.pod.extended else {}
        plugin = next((plugin for plugin in cycle.plugins if isinstance(plugin, DynamicResources)), None)
        self._dra_plugin, self._equivalence_classes = plugin, plugin.equivalence_classes() if plugin else None
        self._devices_short_by_class: dict[int, int] = {}
        self._has_shared_pools = bool(plugin and state.index(DeviceIndex).shared_pools())
        self._nominated = nominated_in(cycle.plugins)
        nominations = self._nominated and self._nominated.nominations.keys
        self.shape = (self._requests, nominations, *(variant.demand for variant in (plugin.variants if plugin else ())))
        """A key that is equal for pods that lack the same on every node."""

    def on(self, node: NodeState) -> dict[str, int]:
        """The least amount of each resource that evicting the node's own pods must free."""
        allocatable, missing = node.existing.allocatable, {}
        for resource, amount in self._requests:
            short = node.requested.get(resource, 0) + self._kept(node, resource) + amount - allocatable.get(resource, 0)
            if short > 0 and (resource not in self._backed_by_dra or allocatable.get(resource)):
                missing[resource] = short
        if self._dra_plugin is not None and self._equivalence_classes is not None:
            # Nodes whose devices look the same to the pod are in one class, and lack the same number.
            equivalence_class = self._equivalence_classes.item(node.row)
            if (devices := self._devices_short_by_class.get(equivalence_class)) is None:
                demand = self._dra_plugin.variant_on(node.row).demand
                devices = _devices_short(self._state.index(DeviceIndex).node_devices(demand, node.row)) if demand else 0
                self._devices_short_by_class[equivalence_class] = devices
            # Pods on other nodes may hold the devices that several nodes reach.
            if devices == _IMPOSSIBLE or (devices and not self._has_shared_pools):
                missing[DEVICES] = devices
        return missing

    def max_pods_beside(self, node: NodeState, staying: Sequence[PodInfo]) -> int:
        """At most how many such pods, each with claims of its own, fit on the node if only `staying` remain there."""
        allocatable, limits = node.existing.allocatable, []
        for resource, amount in self._requests:
            if resource not in self._backed_by_dra or allocatable.get(resource):
                taken = self._kept(node, resource) + sum(amount_freed(self._state, each, resource) for each in staying)
                limits.append(max(allocatable.get(resource, 0) - taken, 0) // amount)
        if self._dra_plugin is not None and (demand := self._dra_plugin.variant_on(node.row).demand) is not None:
            limits += _max_pods_by_devices(self._state.index(DeviceIndex).node_devices(demand, node.row))
        return min(limits)

    def _kept(self, node: NodeState, resource: str) -> int:
        """What nominated pods keep from the pod, which no eviction frees."""
        return 0 if self._nominated is None else self._nominated.kept_on(node.row, resource)


def amount_freed(state: ClusterState, pod_info: PodInfo, resource: str) -> int:
    """The most of a resource that evicting a pod frees."""
    if resource == PODS:
        return 1
    if resource != DEVICES:
        return next((amount for name, amount in pod_info.requests if name == resource), 0)
    pod = pod_info.pod
    if not pod.claims and not pod.extended:
        return 0
    claims = {claim.meta.key for claim in observed_claims(state, pod)}
    if hold := state.holds.of_pod(pod.meta.key, pod.meta.uid):
        claims.update(held.key for held in hold.claims)
    return sum(len(found.results) for key in claims if (found := state.index(ClaimIndex).allocations.get(key)))


def cost_lower_bounds(
    nodes: Sequence[NodeState], shortfalls: Shortfalls, preemptor: Preemptor
) -> list[DisruptionCost | None]:
    """A lower bound for each node, or None if evicting all its lower-priority pods is not enough."""
    missing = [shortfalls.on(node) for node in nodes]
    counts = [len(node.pods) if short else 0 for node, short in zip(nodes, missing, strict=True)]
    pod_infos = [each for node, short in zip(nodes, missing, strict=True) if short for each in node.pods.values()]
    preemptor.context.budget.next_search()
    candidates = preemptor.candidates
    priority = np.array([candidates.priority_of(each) for each in pod_infos], np.int64)
    lower = priority < candidates.priority
    if candidates.gangs:
        lower &= np.array([candidates.may_evict(each) for each in pod_infos], np.bool_)
    pod_infos = [pod_infos[index] for index in lower.nonzero()[0].tolist()]
    node_of_pod, priority = np.repeat(np.arange(len(nodes)), counts)[lower], priority[lower] + PRIORITY_OFFSET
    age = np.array([age_of(each.pod) for each in pod_infos], np.int64)
    needs = [
        (
            np.array([min(short.get(name, 0), 2**63) for short in missing], float),
            _freed_by_each(pod_infos, name, preemptor),
        )
        for name in sorted({name for short in missing for name in short})
    ]
    alone = _costs_alone(pod_infos, priority, candidates) if candidates.gangs else None
    bounds = _bounds(len(nodes), node_of_pod, priority, age, alone, needs, np.ones(len(pod_infos), np.bool_))
    if not preemptor.candidates.budgets:
        return bounds
    budgets = preemptor.candidates.budgets
    covering = {key for each in pod_infos for key in budgets.selecting(each.pod)}
    exhausted = {key for key in covering if not budgets.allowed(key)}
    if not exhausted:
        return bounds
    unprotected = np.array([exhausted.isdisjoint(budgets.charged_for(each)) for each in pod_infos], np.bool_)
    within_budgets = _bounds(len(nodes), node_of_pod, priority, age, alone, needs, unprotected)
    for index, (within, bound) in enumerate(zip(within_budgets, bounds, strict=True)):
        if within is not None:
            bounds[index] = within
        elif bound is not None:
            # The node can be used only by evicting a pod whose budget allows no disruption.
            bounds[index] = bound._replace(budget_violations=1)
    return bounds


def _costs_alone(
    pod_infos: Sequence[PodInfo], priority: NDArray[np.int64], candidates: Candidates
) -> NDArray[np.int64]:
    """For each pod, the sum of the priorities of the pods that are lost if it is the only victim."""
    sums, by_group = priority.copy(), dict[RunningGroup, int]()
    for index, group in enumerate(map(candidates.gangs.group_of, pod_infos)):
        if group is not None:
            if group not in by_group:
                by_group[group] = sum(
                    candidates.priority_of(member) + PRIORITY_OFFSET
                    for lost in lost_groups([group])
                    for member in lost.members
                )
            sums[index] = by_group[group] or sums[index]
    return sums


def _freed_by_each(pod_infos: Sequence[PodInfo], resource: str, preemptor: Preemptor) -> NDArray[np.float64]:
    preemptor.context.budget.next_search()
    state = preemptor.context.state
    if resource == DEVICES:
        return np.array([amount_freed(state, each, resource) for each in pod_infos], float)
    # Pods of one workload share one tuple of requests, so the amount is looked up once for each tuple.
    shapes = [id(each.requests) for each in pod_infos]
    amounts = {
        shape: amount_freed(state, each, resource) for shape, each in dict(zip(shapes, pod_infos, strict=True)).items()
    }
    return np.array([amounts[shape] for shape in shapes], float)


def _bounds(
    size: int,
    node_of_pod: NDArray[np.int64],
    priority: NDArray[np.int64],
    age: NDArray[np.int64],
    alone: NDArray[np.int64] | None,
    needs: Sequence[tuple[NDArray[np.float64], NDArray[np.float64]]],
    allowed: Mask,
) -> list[DisruptionCost | None]:
    """The bound for each of `size` nodes, if only the `allowed` pods may be evicted.

    `node_of_pod`, `priority`, `age` and `allowed` have an entry for each pod. A need is the amount that each node
    requires, and the amount that each pod frees. Taking pods from the least important up gives the least that the
    priority and age of the most important victim can be. Taking the largest pods up to that priority first gives the
    fewest victims. `alone` comes from `_costs_alone`, and taking pods in its order gives the least that the costliest
    victim can cost.
    """
    highest, count = np.full(size, -1, np.int64), np.zeros(size, np.int64)
    possible, lowest = np.ones(size, np.bool_), np.full(size, 2 * PRIORITY_OFFSET, np.int64)
    np.minimum.at(lowest, node_of_pod[allowed], priority[allowed])
    by_importance, oldest = np.lexsort((age, priority, node_of_pod)), np.zeros(size, np.int64)
    for required, freed in needs:
        taken, last, met = _take_until_met(by_importance[allowed[by_importance]], node_of_pod, freed, required)
        possible &= met
        nodes, pods = (taken > 0).nonzero()[0], last[taken > 0]
        above = (priority[pods] > highest[nodes]) | ((priority[pods] == highest[nodes]) & (age[pods] > oldest[nodes]))
        highest[nodes[above]], oldest[nodes[above]] = priority[pods[above]], age[pods[above]]
    allowed, least_sum = allowed & (priority <= highest[node_of_pod]), np.zeros(size, np.int64)
    for required, freed in needs:
        largest = np.lexsort((-freed, node_of_pod))
        taken, _, _ = _take_until_met(largest[allowed[largest]], node_of_pod, freed, required)
        count = np.maximum(count, taken)
        if alone is not None:
            cheapest = np.lexsort((alone, node_of_pod))
            taken, last, _ = _take_until_met(cheapest[allowed[cheapest]], node_of_pod, freed, required)
            least_sum[taken > 0] = np.maximum(least_sum[taken > 0], alone[last[taken > 0]])
    least_sum = np.maximum(least_sum, highest + (count - 1) * lowest)
    # No lost pod adds more than the highest priority to the sum, so the sum bounds their number too.
    count = np.where(count > 0, np.maximum(count, -(-least_sum // np.maximum(highest, 1))), 0)
    bounds: list[DisruptionCost | None] = []
    for ok, high, total, victims, its_age in zip(
        possible.tolist(), highest.tolist(), least_sum.tolist(), count.tolist(), oldest.tolist(), strict=True
    ):
        if not ok:
            bounds.append(None)
        elif victims:
            bounds.append(DisruptionCost(0, high, total, victims, its_age))
        else:
            bounds.append(DisruptionCost())
    return bounds


def _take_until_met(
    order: NDArray[np.intp], node_of_pod: NDArray[np.int64], freed: NDArray[np.float64], required: NDArray[np.float64]
) -> tuple[NDArray[Any], NDArray[Any], Mask]:
    """Take each node's pods in this order until its need is met.

    For each node, returns how many were taken, the last one taken, and whether the need was met.
    """
    size = len(required)
    if not len(order):
        return np.zeros(size, np.int64), np.zeros(size, np.int64), required <= 0
    nodes = node_of_pod[order]
    # Amounts become fractions of the need, so that one running sum over all nodes stays precise.
    shares = np.minimum(freed[order] / np.maximum(required[nodes], 1), 1)
    earlier = np.cumsum(shares) - shares
    starts = np.searchsorted(nodes, np.arange(size))
    # A pod is needed if the pods before it on the same node free less than the whole need.
    needed = (earlier - earlier[starts[nodes]] < _ROUNDING) & (required[nodes] > 0)
    taken = np.bincount(nodes[needed], minlength=size)
    met = (required <= 0) | (np.bincount(nodes, shares, size) >= _ROUNDING)
    return taken, order[np.clip(starts + taken - 1, 0, len(order) - 1)], met


def _devices_short(node_devices: NodeDevices) -> int:
    """How many devices must be freed. With partitions it is at most 1, as freeing one may make many available."""
    worst = 0
    for request in node_devices.demand.requests:
        options = []
        for subrequest in request.subrequests:
            count = subrequest.alternative.count or 1
            # A device on which a selector fails counts, so that the search comes to it and reports the error.
            usable = len(node_devices.usable(subrequest)) + sum(
                sifted.failed.bit_count() for _, sifted, _ in node_devices.matching(subrequest)
            )
            options.append(
                _IMPOSSIBLE if _matching_devices(node_devices, subrequest) < count else max(count - usable, 0)
            )
        worst = max(worst, min(options, default=0))
    partitioned = any(usage.layout.counter_consumers for usage in node_devices.usages)
    return min(worst, 1) if partitioned and worst != _IMPOSSIBLE else worst


def _max_pods_by_devices(node_devices: NodeDevices) -> Iterator[int]:
    """For each request, at most how many pods the node's devices could serve. Nothing if devices can be shared."""
    if any(usage.layout.shareable for usage in node_devices.usages):
        return
    for request in node_devices.demand.requests:
        if not any(subrequest.alternative.admin for subrequest in request.subrequests):
            yield sum(
                _matching_devices(node_devices, subrequest) // (subrequest.alternative.count or 1)
                for subrequest in request.subrequests
            )


def _matching_devices(node_devices: NodeDevices, subrequest: SubRequest) -> int:
    """How many devices could match, free or not. Both fields are bit sets, and `failed` marks selector errors."""
    return sum((sifted.tolerated | sifted.failed).bit_count() for _, sifted, _ in node_devices.matching(subrequest))
