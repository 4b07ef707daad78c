"""The pods that may be moved, node by node, with what moving each one costs and frees.

A section is the devices of one pool that a node reaches. A unit is a gang, or a part of one, whose pods are evicted
together.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate

from moorage_server.model.claims import DeviceResult
from moorage_server.model.resources import PODS
from moorage_server.planning.drain.eviction_rules import Blocker, BlockerCode, eviction_blockers
from moorage_server.planning.drain.node_pods import needs_new_node
from moorage_server.planning.drain.remove_nodes import delete_owned
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.index.claims import ClaimIndex
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.pod_claims import observed_claims
from moorage_server.preemption.budgets import DisruptionBudgets
from moorage_server.preemption.running_gangs import RunningGangs, RunningGroup, lost_groups
from moorage_server.scheduler.eviction import evict_all
from moorage_server.scheduler.pod_gpus import GpuCounter
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import NodeState, PodInfo

Resource = str | int | tuple[str, int, int]
"""Something that is counted on one node. It is one of:

- the name of a resource, such as cpu;
- a set of devices, as a bitmask of their positions on the node;
- ("counter", position of a section, number of a shared counter there);
- ("capacity", position of a device that can be shared, number of one of its capacities).
"""

GPU_PARTS = 25_200
"""GPUs are counted in this many parts each, which makes a whole number of a seventh, an eighth or a hundredth."""
GPU_PART_COST = 1 << 20
"""A cost is one number, in which a part of a GPU counts this much and a pod counts 1. So GPUs are compared first."""


@dataclass(slots=True, eq=False)
class Mover:
    info: PodInfo
    row: int
    gpus: float
    cost: int
    group: RunningGroup | None
    frees: dict[Resource, int]
    """Everything but sets of devices. It may be more than the pod really frees, but never less."""
    devices: int = 0
    """The bitmask of the devices that it frees."""

    def freed(self, resource: Resource) -> int:
        return (self.devices & resource).bit_count() if isinstance(resource, int) else self.frees.get(resource, 0)


@dataclass(slots=True, eq=False)
class NodeRoom:
    """One node as it is before any move."""

    node: NodeState
    offsets: list[int]
    """The position of the first device of each of the node's own sections."""
    movers: list[Mover] = field(default_factory=list)
    blockers: list[Blocker] = field(default_factory=list)
    """Why other pods may not be moved. DaemonSet pods, terminating pods and holds stay without one."""
    free_devices: int = 0
    left: dict[Resource, int] = field(default_factory=dict)
    """What is free of everything but sets of devices."""

    def free(self, resource: Resource) -> int:
        if isinstance(resource, int):
            return (self.free_devices & resource).bit_count()
        return max(self.left.get(resource, 0), 0)

    def most(self, resource: Resource) -> int:
        """What is free once every mover has gone."""
        return self.free(resource) + sum(mover.freed(resource) for mover in self.movers)


class Movers:
    """Reads each node when it is first asked for, so the state must then be as it was at the start."""

    def __init__(self, waived: Collection[BlockerCode], context: Context, now: int) -> None:
        self._state = state = context.state
        self._waived, self._now, self._budget = waived, now, context.budget
        state.undecoded.decode_all(context.budget)
        self.budgets, self._gpus = DisruptionBudgets(state), GpuCounter(state)
        pods = [pod_info for node in state.nodes.by_name.values() for pod_info in node.pods.values()]
        self.gangs = RunningGangs(pods, context)
        self._moving = {hold.replaces for hold in state.holds.planned.values()}
        """The keys and UIDs of the pods that a held plan moves already."""
        for moving in (
            each for each in pods if self._moving and (each.pod.meta.key, each.pod.meta.uid) in self._moving
        ):
            self.budgets.spend(moving)
            for group in inner.upwards() if (inner := self.gangs.group_of(moving)) else ():
                group.spare_pods -= 1
        self._rooms: dict[int, NodeRoom] = {}
        self._by_pod: dict[str, Mover] = {}
        self._units: dict[RunningGroup, tuple[bool, Blocker | None]] = {}

    def on(self, row: int) -> NodeRoom:
        if (room := self._rooms.get(row)) is None:
            self._budget.next_search()
            self._budget.check()
            room = self._rooms[row] = self._read(self._state.nodes.at(row))
        return room

    def of(self, pod_info: PodInfo) -> Mover | None:
        """None if the pod may not be moved."""
        if pod_info.hold is not None or (node := self._state.nodes.find(pod_info.node)) is None:
            return None
        self.on(node.row)
        return self._by_pod.get(pod_info.pod.meta.key)

    def unit_of(self, mover: Mover) -> list[Mover]:
        """The pods that are evicted when this one is, with itself."""
        unit = mover.group and mover.group.unit
        return list(filter(None, map(self.of, unit.members))) if unit else [mover]

    def charges(self, mover: Mover) -> Sequence[tuple[str, int]]:
        """The budgets that its eviction uses, each with the number of disruptions that it allows."""
        return () if BlockerCode.BUDGET in self._waived else self.budgets.charges(mover.info)

    def rule_out(self, unit: Iterable[Mover], blocker: Blocker) -> None:
        """These turn out to have nowhere to go."""
        for mover in unit:
            self._rooms[mover.row].movers.remove(mover)
            self._rooms[mover.row].blockers.append(blocker)
            del self._by_pod[mover.info.pod.meta.key]

    def cost_of(self, moved: Collection[Mover]) -> int:
        """The cost of these moves. A gang that they break counts with all its pods, since those stop working."""
        lost = lost_groups(mover.group for mover in moved if mover.group)
        stopped = {each.pod.meta.key: each for group in lost for each in group.members}
        others = (mover.cost for mover in moved if mover.info.pod.meta.key not in stopped)
        return sum(others) + sum(map(self.cost_of_pod, stopped.values()))

    def cost_of_pod(self, pod_info: PodInfo) -> int:
        return _cost(self._gpus.of(pod_info))

    def _read(self, node: NodeState) -> NodeRoom:
        sections = self._state.index(DeviceIndex).local_pools().sections(node.row)
        room = NodeRoom(node, list(accumulate((len(each.devices) for each in sections), initial=0)))
        room.left = {name: has - node.requested.get(name, 0) for name, has in node.existing.allocatable.items()}
        for number, section in enumerate(sections):
            usage, offset = section.usage(), room.offsets[number]
            room.free_devices |= usage.free << offset
            room.left |= {("counter", number, counter): left for counter, left in enumerate(usage.counters_left)}
            for index, amounts in enumerate(usage.capacity_left) if usage.layout.shareable else ():
                room.left |= {("capacity", offset + index, capacity): left for capacity, left in enumerate(amounts)}
        for _, pod_info in sorted(node.pods.items()):
            group = self.gangs.group_of(pod_info)
            movable, blocker = self._unit_verdict(group.unit) if group and group.unit else self._verdict([pod_info])
            if movable:
                gpus = self._gpus.of(pod_info)
                mover = Mover(pod_info, node.row, gpus, _cost(gpus), group, {PODS: 1, **dict(pod_info.requests)})
                for result in self._own_devices(mover) if sections else ():
                    self._add_device(mover, result, room)
                room.movers.append(mover)
                self._by_pod[pod_info.pod.meta.key] = mover
            elif blocker:
                room.blockers.append(blocker)
        return room

    def _unit_verdict(self, unit: RunningGroup) -> tuple[bool, Blocker | None]:
        if unit not in self._units:
            self._units[unit] = self._verdict(unit.members)
        return self._units[unit]

    def _verdict(self, pods: Sequence[PodInfo]) -> tuple[bool, Blocker | None]:
        """Whether these pods may be evicted together, and the first of Drain's rules that forbids it."""
        disruptions = Counter[str]()
        for each in pods:
            node = self._state.nodes.find(each.node)
            if node is None or each.hold or each.pod.meta.deleting or not needs_new_node(each, self._state):
                return False, None
            if (each.pod.meta.key, each.pod.meta.uid) in self._moving:
                return False, None
            for found in eviction_blockers(node.existing, [each], (), self.budgets, self.gangs, disruptions, self._now):
                if found.code not in self._waived:
                    return False, Blocker(found.code, each.pod, found.subject, found.message)
        return True, None

    def _own_devices(self, mover: Mover) -> Iterable[DeviceResult]:
        """A claim that other pods use too stays allocated, unless they may be evicted with this one."""
        allocations, in_unit = self._state.index(ClaimIndex).allocations, mover.group and mover.group.unit
        for claim in observed_claims(self._state, mover.info.pod):
            if (allocation := allocations.get(claim.meta.key)) and (in_unit or len(claim.reserved_for) <= 1):
                yield from (result for result in allocation.results if not result.admin)

    def _add_device(self, mover: Mover, result: DeviceResult, room: NodeRoom) -> None:
        for number, section in enumerate(self._state.index(DeviceIndex).local_pools().sections(mover.row)):
            pool, index = section.pool, section.index_of.get(result.device)
            if (pool.driver, pool.name) != (result.driver, result.pool):
                continue
            counters = pool.counters_by_device.get(result.device, {}).items()
            freed = [(("counter", number, section.counters[key]), n) for key, n in counters if key in section.counters]
            if index is not None:
                position, limits = room.offsets[number] + index, section.layout.limits[index]
                mover.devices |= 1 << position
                consumed = {limits.rules.key(name): amount for name, amount in result.consumed}
                for capacity, (name, _) in enumerate(limits.capacity if consumed else ()):
                    freed.append((("capacity", position, capacity), consumed.get(limits.rules.key(name), 0)))
            for resource, amount in freed:
                mover.frees[resource] = mover.frees.get(resource, 0) + amount


def evict(movers: Collection[Mover], state: ClusterState) -> None:
    """Delete the pods as Kubernetes would, with the claims that were made for them."""
    pods = [mover.info.pod for mover in movers]
    claims = [observed_claims(state, pod) for pod in pods]
    evict_all(state, [(pod.meta.key, pod.meta.uid) for pod in pods])
    for pod, used in zip(pods, claims, strict=True):
        delete_owned(state, pod, used)


@contextmanager
def evicted(movers: Collection[Mover], state: ClusterState) -> Iterator[None]:
    with state.fork():
        evict(movers, state)
        yield


def _cost(gpus: float) -> int:
    return round(gpus * GPU_PARTS) * GPU_PART_COST + 1
