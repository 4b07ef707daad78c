"""What is left of a node's GPUs, and why a pod cannot use it. Amounts are in whole devices."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from moorage_server.model.reasons import Cause, Code
from moorage_server.model.selectors import Toleration
from moorage_server.model.taints import untolerated
from moorage_server.plugins.dra.allocator.stock import Health
from moorage_server.plugins.dra.allocator.views import DeviceView, PoolView
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import NodeState


class Why(Enum):
    """Each has a twin in the API's StrandedCause."""

    CPU = auto()
    MEMORY = auto()
    OTHER_RESOURCE = auto()
    SHARE_REMAINDER = auto()
    BROKEN_PARTITION = auto()
    TAINT = auto()
    CORDON = auto()
    CONSTRAINT = auto()
    TOO_FEW = auto()
    POOL_PROBLEM = auto()


@dataclass(slots=True)
class Stock:
    """The devices of one kind."""

    total: float = 0.0
    free: defaultdict[Why | None, float] = field(default_factory=lambda: defaultdict(float))
    """By what is wrong with the device itself. None: nothing, and it is whole."""


Stocks = dict[str, Stock]
"""By kind: a driver, or an extended resource."""


@dataclass(slots=True)
class GpuRoom:
    total: float = 0.0
    free: float = 0.0
    causes: dict[Why, float] = field(default_factory=dict)

    @property
    def stranded(self) -> float:
        return sum(self.causes.values())

    def add(self, other: GpuRoom) -> None:
        self.total, self.free = self.total + other.total, self.free + other.free
        for why, amount in other.causes.items():
            self.causes[why] = self.causes.get(why, 0) + amount


_BY_RESOURCE = {"cpu": Why.CPU, "memory": Why.MEMORY}
_BY_CODE = {Code.TAINT: Why.TAINT, Code.NODE_UNSCHEDULABLE: Why.CORDON}


def own_stocks(state: ClusterState, node: NodeState, tolerations: Sequence[Toleration]) -> Stocks:
    book = state.index(DeviceIndex)
    return pool_stocks((book.view(*key) for key in book.pools_at(node.row) if not book.is_shared(*key)), tolerations)


def shared_stocks(state: ClusterState, tolerations: Sequence[Toleration]) -> Stocks:
    return pool_stocks(
        (state.index(DeviceIndex).view(*key) for key in state.index(DeviceIndex).shared_pools()), tolerations
    )


def pool_stocks(pools: Iterable[PoolView | None], tolerations: Sequence[Toleration]) -> Stocks:
    stocks: Stocks = {}
    for pool in filter(None, pools):
        for free, flaw, devices in _units(pool):
            stock = stocks.setdefault(pool.driver, Stock())
            stock.total += 1
            if pool.health is not Health.USABLE:
                flaw = Why.POOL_PROBLEM
            elif all(each.taints and untolerated(each.taints, tuple(tolerations)) for each in devices):
                flaw = Why.TAINT
            if free > 0:
                stock.free[flaw] += free
    return stocks


def stranded(kind: str, stock: Stock, limit: Cause, wanted: int | None) -> dict[Why, float]:
    """Why the stock is left over, when `limit` stopped a pod that wants this many devices. None: none of these."""
    causes: defaultdict[Why, float] = defaultdict(float)
    for flaw, amount in stock.free.items():
        if flaw is Why.POOL_PROBLEM:
            why: Why = flaw
        elif wanted is None:
            why = Why.CONSTRAINT
        elif limit.code is Code.DEVICES:
            why = flaw or (Why.TOO_FEW if amount < wanted else Why.CONSTRAINT)
        elif limit.code is Code.INSUFFICIENT_RESOURCE:
            why = Why.TOO_FEW if limit.subject == kind else _BY_RESOURCE.get(limit.subject, Why.OTHER_RESOURCE)
        else:
            why = _BY_CODE.get(limit.code, Why.CONSTRAINT)
        causes[why] += amount
    return causes


def _units(pool: PoolView) -> Iterator[tuple[float, Why | None, list[DeviceView]]]:
    """Each physical device: how much is free, whether it is broken into, and the devices that stand for it."""
    partitions = defaultdict(list)
    for view in pool.devices:
        for counter_set, _ in view.device.consumes:
            partitions[counter_set].append(view)
        if not view.device.consumes:
            yield _free_share(view), Why.SHARE_REMAINDER if view.holders else None, [view]
    for counter_set, views in partitions.items():
        shares = [max(c.left, 0) / c.total for c in pool.counters if c.counter_set == counter_set and c.total > 0]
        free = sum(shares) / len(shares) if shares else 0.0
        yield free, Why.BROKEN_PARTITION if free < 1 else None, views


def _free_share(view: DeviceView) -> float:
    if not view.holders:
        return 1.0
    consumed, wholes = dict(view.consumed), ((name, each.value.nanos) for name, each in view.device.capacity)
    left = (max(1 - consumed.get(name, 0) / whole, 0) for name, whole in wholes if whole > 0)
    return min(left, default=0.0) if consumed else 0.0
