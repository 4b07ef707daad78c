"""What each node lacks for a pod, and from that the least harm that making room there can do."""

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
from moorage_server.preemption.disruption_cost import OFFSET, DisruptionCost
from moorage_server.preemption.victim_search import Preemptor
from moorage_server.scheduler.cycle import CycleState
from moorage_server.scheduler.eviction import observed_claims
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeState, PodInfo

DEVICES = "#devices"
"""Counted like a resource: devices that are not usable now, against the devices that a pod holds."""
_HOPELESS = 1 << 40
_ROUNDING = 1 - 1e-6
"""Sums are floats, and must not make a bound too high."""


class Shortfalls:
    """Good until the state changes."""

    def __init__(self, fitting: CycleState) -> None:
        self._state = state = fitting.context.state
        self._requests = ((PODS, 1), *fitting.pod.requests)
        self._backed = backing_classes(fitting.pod, state) if fitting.pod.extended else {}
        rule = next((rule for rule in fitting.plugins if isinstance(rule, DynamicResources)), None)
        self._rule, self._kinds = rule, rule.equivalence_classes() if rule else None
        self._by_kind: dict[int, int] = {}
        self._shared = bool(rule and state.index(DeviceIndex).shared_pools())
        self.shape = (self._requests, *(variant.demand for variant in (rule.variants if rule else ())))
        """Equal for pods that lack the same on every node."""

    def on(self, node: NodeState) -> dict[str, int]:
        """What the node's own pods must give up, at least."""
        allocatable, lacking = node.existing.allocatable, {}
        for resource, amount in self._requests:
            short = node.requested.get(resource, 0) + amount - allocatable.get(resource, 0)
            if short > 0 and (resource not in self._backed or allocatable.get(resource)):
                lacking[resource] = short
        if self._rule is not None and self._kinds is not None:
            if (devices := self._by_kind.get(kind := self._kinds.item(node.row))) is None:
                demand = self._rule.variant_on(node.row).demand
                devices = _devices_short(self._state.index(DeviceIndex).node_devices(demand, node.row)) if demand else 0
                self._by_kind[kind] = devices
            # Pods on other nodes may hold the devices that several nodes reach.
            if devices == _HOPELESS or (devices and not self._shared):
                lacking[DEVICES] = devices
        return lacking

    def most_beside(self, node: NodeState, staying: Sequence[PodInfo]) -> int:
        """At most how many such pods, each with claims of its own, the node takes if only these others stay."""
        allocatable, most = node.existing.allocatable, []
        for resource, amount in self._requests:
            if resource not in self._backed or allocatable.get(resource):
                taken = sum(gives(self._state, each, resource) for each in staying)
                most.append(max(allocatable.get(resource, 0) - taken, 0) // amount)
        if self._rule is not None and (demand := self._rule.variant_on(node.row).demand) is not None:
            most += _most_by_devices(self._state.index(DeviceIndex).node_devices(demand, node.row))
        return min(most)


def gives(state: ClusterState, resident: PodInfo, resource: str) -> int:
    """The most that a pod's going frees."""
    if resource == PODS:
        return 1
    if resource != DEVICES:
        return next((amount for name, amount in resident.requests if name == resource), 0)
    pod = resident.pod
    if not pod.claims and not pod.extended:
        return 0
    claims = {claim.meta.key for claim in observed_claims(state, pod)}
    if hold := state.holds.of_pod(pod.meta.key, pod.meta.uid):
        claims.update(held.key for held in hold.claims)
    return sum(len(found.results) for key in claims if (found := state.index(ClaimIndex).allocations.get(key)))


def least_harm_on(nodes: Sequence[NodeState], shortfalls: Shortfalls, hunt: Preemptor) -> list[DisruptionCost | None]:
    """A lower bound for each node. None: evicting all that may be evicted is not enough."""
    lacking = [shortfalls.on(node) for node in nodes]
    counts = [len(node.pods) if short else 0 for node, short in zip(nodes, lacking, strict=True)]
    residents = [each for node, short in zip(nodes, lacking, strict=True) if short for each in node.pods.values()]
    hunt.context.budget.next_search()
    priority = np.array([hunt.priority_of(each.pod) for each in residents], np.int64)
    lower = priority < hunt.priority
    residents = [residents[index] for index in lower.nonzero()[0].tolist()]
    owner, priority = np.repeat(np.arange(len(nodes)), counts)[lower], priority[lower] + OFFSET
    needs = [
        (np.array([min(short.get(name, 0), 2**63) for short in lacking], float), _column(residents, name, hunt))
        for name in sorted({name for short in lacking for name in short})
    ]
    bounds = _bounds(len(nodes), owner, priority, needs, np.ones(len(residents), np.bool_))
    if not hunt.budgets:
        return bounds
    budgets = hunt.budgets
    spent = {
        key for key in {key for each in residents for key in budgets.selecting(each.pod)} if not budgets.allowed(key)
    }
    if not spent:
        return bounds
    unguarded = np.array([spent.isdisjoint(budgets.charged(each)) for each in residents], np.bool_)
    gentle = _bounds(len(nodes), owner, priority, needs, unguarded)
    return [one or (other and other._replace(breaking=1)) for one, other in zip(gentle, bounds, strict=True)]


def _column(residents: Sequence[PodInfo], resource: str, hunt: Preemptor) -> NDArray[np.float64]:
    hunt.context.budget.next_search()
    state = hunt.context.state
    if resource == DEVICES:
        return np.array([gives(state, each, resource) for each in residents], float)
    # Pods of one workload share their tuple of requests.
    shapes = [id(each.requests) for each in residents]
    amounts = {shape: gives(state, each, resource) for shape, each in dict(zip(shapes, residents, strict=True)).items()}
    return np.array([amounts[shape] for shape in shapes], float)


def _bounds(
    size: int,
    owner: NDArray[np.int64],
    priority: NDArray[np.int64],
    needs: Sequence[tuple[NDArray[np.float64], NDArray[np.float64]]],
    allowed: Mask,
) -> list[DisruptionCost | None]:
    """The highest victim is at least where the sum from the lowest up meets each need; the count follows from that."""
    top, count = np.full(size, -1, np.int64), np.zeros(size, np.int64)
    possible, least = np.ones(size, np.bool_), np.full(size, 2 * OFFSET, np.int64)
    np.minimum.at(least, owner[allowed], priority[allowed])
    rising = np.lexsort((priority, owner))
    for wanted, given in needs:
        taken, last, met = _take(rising[allowed[rising]], owner, given, wanted)
        possible &= met
        top[taken > 0] = np.maximum(top[taken > 0], priority[last[taken > 0]])
    allowed = allowed & (priority <= top[owner])
    for wanted, given in needs:
        largest = np.lexsort((-given, owner))
        count = np.maximum(count, _take(largest[allowed[largest]], owner, given, wanted)[0])
    return [
        None if not ok else DisruptionCost(0, high, high + (number - 1) * low, number) if number else DisruptionCost()
        for ok, high, low, number in zip(possible.tolist(), top.tolist(), least.tolist(), count.tolist(), strict=True)
    ]


def _take(
    order: NDArray[np.intp], owner: NDArray[np.int64], given: NDArray[np.float64], wanted: NDArray[np.float64]
) -> tuple[NDArray[Any], NDArray[Any], Mask]:
    """Take each node's pods in this order until its need is met: how many, the last one, and whether it is met."""
    size = len(wanted)
    if not len(order):
        return np.zeros(size, np.int64), np.zeros(size, np.int64), wanted <= 0
    nodes = owner[order]
    # As shares of the need, so that one running sum over all nodes stays precise.
    shares = np.minimum(given[order] / np.maximum(wanted[nodes], 1), 1)
    earlier = np.cumsum(shares) - shares
    starts = np.searchsorted(nodes, np.arange(size))
    needed = (earlier - earlier[starts[nodes]] < _ROUNDING) & (wanted[nodes] > 0)
    taken = np.bincount(nodes[needed], minlength=size)
    met = (wanted <= 0) | (np.bincount(nodes, shares, size) >= _ROUNDING)
    return taken, order[np.clip(starts + taken - 1, 0, len(order) - 1)], met


def _devices_short(scene: NodeDevices) -> int:
    """How many devices must be freed. Freeing one partition may open many, so then only "some" is certain."""
    worst = 0
    for ask in scene.demand.requests:
        options = []
        for want in ask.subrequests:
            count = want.alternative.count or 1
            # A device on which a selector fails counts, so that the search comes to it and reports the error.
            usable = len(scene.usable(want)) + sum(sifted.failed.bit_count() for _, sifted, _ in scene.sifted(want))
            options.append(_HOPELESS if _suitable(scene, want) < count else max(count - usable, 0))
        worst = max(worst, min(options, default=0))
    partitioned = any(usage.frame.drawing for usage in scene.usages)
    return min(worst, 1) if partitioned and worst != _HOPELESS else worst


def _most_by_devices(scene: NodeDevices) -> Iterator[int]:
    """A bound for each request that takes its devices whole."""
    if any(usage.frame.shareable for usage in scene.usages):
        return
    for ask in scene.demand.requests:
        if not any(want.alternative.admin for want in ask.subrequests):
            yield sum(_suitable(scene, want) // (want.alternative.count or 1) for want in ask.subrequests)


def _suitable(scene: NodeDevices, want: SubRequest) -> int:
    return sum((sifted.tolerated | sifted.failed).bit_count() for _, sifted, _ in scene.sifted(want))
