"""Measures the free GPUs in device pools, and says why those that a pod cannot use are stranded.

Headroom calls this once no further copy of the pod fits, so a GPU that is still free is *stranded*. Amounts are in
physical devices, so a GPU that is half shared out or half partitioned counts as 0.5 free.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from moorage_server.model.reasons import Cause, CauseCode
from moorage_server.model.selectors import Toleration
from moorage_server.model.taints import untolerated
from moorage_server.plugins.dra.allocator.usage import PoolHealth
from moorage_server.plugins.dra.allocator.views import DeviceView, PoolView
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import NodeState


class StrandedCause(Enum):
    """Why a free GPU cannot be used. The names match those of StrandedCause in the API."""

    CPU = auto()
    MEMORY = auto()
    OTHER_RESOURCE = auto()
    SHARE_REMAINDER = auto()
    BROKEN_PARTITION = auto()
    TAINT = auto()
    CONSTRAINT = auto()
    TOO_FEW = auto()
    POOL_PROBLEM = auto()


@dataclass(slots=True)
class GpuSupply:
    """The devices of one kind: those of one DRA driver, or one extended resource."""

    total: float = 0.0
    free: defaultdict[StrandedCause | None, float] = field(default_factory=lambda: defaultdict(float))
    """The free amount, by what is wrong with the device itself. None is for whole, usable devices."""


SupplyByKind = dict[str, GpuSupply]
"""By the name of the driver or extended resource."""


@dataclass(slots=True)
class GpuRoom:
    """What Headroom reports for one kind of GPU. `causes` splits the stranded part of `free` by cause."""

    total: float = 0.0
    free: float = 0.0
    causes: dict[StrandedCause, float] = field(default_factory=dict)

    @property
    def stranded(self) -> float:
        return sum(self.causes.values())

    def add(self, other: GpuRoom) -> None:
        self.total, self.free = self.total + other.total, self.free + other.free
        for cause, amount in other.causes.items():
            self.causes[cause] = self.causes.get(cause, 0) + amount


_CAUSE_BY_RESOURCE = {"cpu": StrandedCause.CPU, "memory": StrandedCause.MEMORY}
_CAUSE_BY_CODE = {CauseCode.TAINT: StrandedCause.TAINT}


def local_supply(state: ClusterState, node: NodeState, tolerations: Sequence[Toleration]) -> SupplyByKind:
    """The devices of the pools that only this node reaches."""
    device_index = state.index(DeviceIndex)
    return pool_supply(
        (device_index.view(*key) for key in device_index.pools_at(node.row) if not device_index.is_shared(*key)),
        tolerations,
    )


def shared_supply(state: ClusterState, tolerations: Sequence[Toleration]) -> SupplyByKind:
    """The devices of the pools that several nodes reach."""
    device_index = state.index(DeviceIndex)
    return pool_supply((device_index.view(*key) for key in device_index.shared_pools()), tolerations)


def pool_supply(pools: Iterable[PoolView | None], tolerations: Sequence[Toleration]) -> SupplyByKind:
    supplies: SupplyByKind = {}
    for pool in filter(None, pools):
        for free, defect, devices in _physical_devices(pool):
            supply = supplies.setdefault(pool.driver, GpuSupply())
            supply.total += 1
            if pool.health is not PoolHealth.USABLE:
                defect = StrandedCause.POOL_PROBLEM
            elif all(each.taints and untolerated(each.taints, tuple(tolerations)) for each in devices):
                defect = StrandedCause.TAINT
            if free > 0:
                supply.free[defect] += free
    return supplies


def stranded(kind: str, supply: GpuSupply, limit: Cause, wanted: int | None) -> dict[StrandedCause, float]:
    """Split the free amount by why it is stranded, given the `limit` that stopped the next copy of a pod.

    `wanted` is how many devices the pod needs, or None if its selectors match none of these.
    """
    causes: defaultdict[StrandedCause, float] = defaultdict(float)
    for defect, amount in supply.free.items():
        if defect is StrandedCause.POOL_PROBLEM:
            cause: StrandedCause = defect
        elif wanted is None:
            cause = StrandedCause.CONSTRAINT
        elif limit.code is CauseCode.DEVICES:
            cause = defect or (StrandedCause.TOO_FEW if amount < wanted else StrandedCause.CONSTRAINT)
        elif limit.code is CauseCode.INSUFFICIENT_RESOURCE:
            cause = (
                StrandedCause.TOO_FEW
                if limit.subject == kind
                else _CAUSE_BY_RESOURCE.get(limit.subject, StrandedCause.OTHER_RESOURCE)
            )
        else:
            cause = _CAUSE_BY_CODE.get(limit.code, StrandedCause.CONSTRAINT)
        causes[cause] += amount
    return causes


def _physical_devices(pool: PoolView) -> Iterator[tuple[float, StrandedCause | None, list[DeviceView]]]:
    """For each physical device: its free fraction, the cause to report if it is partly used, and its DRA devices.

    The partitions that consume one counter set are taken to be one physical device.
    """
    partitions = defaultdict(list)
    for view in pool.devices:
        for counter_set, _ in view.device.consumes:
            partitions[counter_set].append(view)
        if not view.device.consumes:
            yield _free_share(view), StrandedCause.SHARE_REMAINDER if view.holders else None, [view]
    shares_left = defaultdict(list)
    for counter in pool.counters:
        if counter.total > 0:
            shares_left[counter.counter_set].append(max(counter.left, 0) / counter.total)
    for counter_set, views in partitions.items():
        shares = shares_left[counter_set]
        free = sum(shares) / len(shares) if shares else 0.0
        yield free, StrandedCause.BROKEN_PARTITION if free < 1 else None, views


def _free_share(view: DeviceView) -> float:
    """The free fraction of a device's scarcest capacity."""
    if not view.holders:
        return 1.0
    consumed, wholes = dict(view.consumed), ((name, each.value.nanos) for name, each in view.device.capacity)
    left = (max(1 - consumed.get(name, 0) / whole, 0) for name, whole in wholes if whole > 0)
    return min(left, default=0.0) if consumed else 0.0
