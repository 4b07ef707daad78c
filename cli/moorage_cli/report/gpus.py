"""Turns a snapshot's devices into physical GPUs. The partitions of a counter set are one GPU."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from moorage._errors import InvalidArgument
from moorage.v1.hold_pb2 import HOLD_PHASE_BOUND
from moorage.v1.snapshot_pb2 import POD_STATUS_HELD, DeviceState, NodeState, PodState, PoolState, SnapshotResponse

State = Literal["free", "shared", "split", "taken", "unusable"]

# A node that offers more of an extended resource than this is counting megabytes or percent, not devices.
MOST_PLUGIN_DEVICES = 256
_NOT_A_COUNT = re.compile(r"mem|core|percent|ratio|milli|monitoring")
_WHOLE = 0.999


class Record(Struct, omit_defaults=True):
    """Goes into the page as JSON, without the fields that have their default."""


class Holder(Record):
    pod: str = ""
    claim: str = ""
    owner: str = ""
    held: bool = False
    """Reserved, and not seen as bound yet."""


class Part(Record):
    """An allocated partition."""

    name: str
    share: float
    holders: list[Holder]


class Gpu(Record):
    name: str
    state: State
    used: float = 0
    capacity: str = ""
    holders: list[Holder] = []
    parts: list[Part] = []
    offers: list[str] = []
    """The partitions that could still be allocated."""
    taints: list[str] = []


class Bank(Record):
    """The devices of one pool, or of one extended resource on a node."""

    kind: str
    gpus: list[Gpu]
    pool: str = ""
    problem: str = ""
    model: str = ""


def gpu_kinds(state: SnapshotResponse, wanted: Sequence[str] = ()) -> set[str]:
    """The drivers and extended resources that stand for GPUs: those wanted, else those named so, else every driver."""
    drivers = {pool.driver for pool in state.pools}
    resources = {name for node in state.nodes for name, count in node.allocatable.items() if "/" in name and count}
    if unknown := sorted(set(wanted) - drivers - resources):
        known = ", ".join(sorted(drivers | resources)[:20]) or "none"
        raise InvalidArgument(f"--gpu-kind: no driver or extended resource is named {unknown[0]!r}; there are: {known}")
    counts = {name for name in resources if not _NOT_A_COUNT.search(name.partition("/")[2])}
    return set(wanted) or {name for name in drivers | counts if "gpu" in name.lower()} or drivers


def banks_by_node(state: SnapshotResponse, kinds: set[str]) -> dict[str, list[Bank]]:
    """Every pool, and the extended resources among `kinds`. Pools that several nodes reach are under ""."""
    holders = _Holders(state)
    nodes = {node.name: node for node in state.nodes}
    devices: dict[tuple[str, str], tuple[PoolState, list[DeviceState]]] = {}
    for pool in state.pools:  # A large pool comes in several pieces.
        devices.setdefault((pool.driver, pool.name), (pool, []))[1].extend(pool.devices)
    banks: dict[str, list[Bank]] = defaultdict(list)
    for pool, listed in devices.values():
        absent = bool(pool.node) and pool.node not in nodes
        problem = pool.problem or ("its node does not exist" if absent else "")
        closed = bool(problem or (pool.node and nodes[pool.node].unschedulable))
        gpus = [_gpu(name, unit, closed, holders) for name, unit in _units(listed)]
        banks[pool.node].append(Bank(pool.driver, gpus, pool.name, problem))
    for kind in sorted(kind for kind in kinds if "/" in kind):
        for node in state.nodes:
            if 0 < node.allocatable.get(kind, 0) <= MOST_PLUGIN_DEVICES:
                banks[node.name].append(Bank(kind, _plugin_gpus(node, kind, holders)))
    return dict(banks)


def gpus_of(banks: Iterable[Bank], kinds: set[str]) -> list[Gpu]:
    return [gpu for bank in banks if bank.kind in kinds for gpu in bank.gpus]


def natural(name: str) -> list[str | int]:
    """Sorts gpu-2 before gpu-10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]{1,18})", name))]


class _Holders:
    def __init__(self, state: SnapshotResponse) -> None:
        owners = {each.id: each.owner for each in state.reservations}
        self._claims = {f"{claim.namespace}/{claim.name}": claim for claim in state.claims}
        self._holds = {
            f"{hold.pod.namespace}/{hold.pod.name}": (
                owners.get(hold.reservation_id, ""),
                hold.phase != HOLD_PHASE_BOUND,
            )
            for hold in state.holds
        }
        self._pods: dict[str, list[PodState]] = defaultdict(list)
        for pod in state.pods:
            self._pods[pod.node].append(pod)

    def of_device(self, device: DeviceState) -> list[Holder]:
        found = []
        for key in device.claims:
            claim = self._claims.get(key)
            pods = [f"{claim.namespace}/{each.name}" for each in claim.consumers] if claim else []
            found += [Holder(pod, key, *self._holds.get(pod, ("", False))) for pod in pods or [""]]
        return found

    def of_resource(self, node: str, resource: str) -> list[Holder]:
        """One for each device."""
        found = []
        for pod in self._pods.get(node, ()):
            key = f"{pod.namespace}/{pod.name}"
            holder = Holder(key, owner=self._holds.get(key, ("",))[0], held=pod.status == POD_STATUS_HELD)
            found += [holder] * min(pod.requests.get(resource, 0), MOST_PLUGIN_DEVICES)
        return found


def _units(devices: list[DeviceState]) -> list[tuple[str, list[DeviceState]]]:
    units: dict[tuple[str, bool], list[DeviceState]] = defaultdict(list)
    for device in devices:
        units[device.counter_set or device.name, bool(device.counter_set)].append(device)
    return sorted(((name, unit) for (name, _), unit in units.items()), key=lambda pair: natural(pair[0]))


def _gpu(name: str, unit: list[DeviceState], closed: bool, holders: _Holders) -> Gpu:
    whole = max(unit, key=lambda device: device.counter_share)
    gpu = Gpu(name, "free", taints=sorted({taint for device in unit for taint in device.taints}))
    if not whole.counter_set or whole.counter_share >= _WHOLE:
        gpu.capacity = _capacity(whole.capacity, whole.consumed)
    taken = [device for device in unit if device.claims]
    if not taken:
        gpu.state = "unusable" if closed or not any(map(_allocatable, unit)) else "free"
    elif not whole.counter_set or (len(taken) == 1 and taken[0].counter_share >= _WHOLE):
        gpu.state = "shared" if taken[0].shareable else "taken"
        gpu.used, gpu.holders = round(taken[0].used, 4), holders.of_device(taken[0])
        return gpu
    else:
        gpu.state, gpu.used = "split", round(min(sum(device.counter_share for device in taken), 1), 4)
        gpu.parts = [Part(each.name, round(each.counter_share, 4), holders.of_device(each)) for each in taken]
    if whole.counter_set and not closed:
        gpu.offers = [device.name for device in unit if _allocatable(device)]
    return gpu


def _allocatable(device: DeviceState) -> bool:
    return device.available and not any(taint.endswith((":NoSchedule", ":NoExecute")) for taint in device.taints)


def _capacity(totals: Mapping[str, str], consumed: Mapping[str, str]) -> str:
    return ", ".join(
        f"{name} {consumed[name]} of {totals[name]}" if name in consumed else f"{name} {totals[name]}"
        for name in sorted(totals)
    )


def _plugin_gpus(node: NodeState, resource: str, holders: _Holders) -> list[Gpu]:
    """Only the kubelet knows which pod has which, so the taken ones come first."""
    total = node.allocatable[resource]
    taken, users = min(node.requested.get(resource, 0), total), holders.of_resource(node.name, resource)
    idle: State = "unusable" if node.unschedulable else "free"
    return [
        Gpu(f"#{index + 1}", "taken", 1, holders=users[index : index + 1])
        if index < taken
        else Gpu(f"#{index + 1}", idle)
        for index in range(total)
    ]
