"""Turns the devices in a cluster snapshot into physical GPUs, each with a state, for `moorage top` and `report`.

GPUs come from DRA pools, or from extended resources that a device plugin advertises. DRA lists each possible
partition (such as a MIG profile) as a device of its own. Partitions that consume the same counter set are one
physical GPU here.

A kind here is a DRA driver or an extended resource, not a Kubernetes kind. A hold is what a Moorage reservation keeps
for one pod. A device's `counter_share` is the fraction of its counter set, and so of its GPU, that it consumes.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Literal

from msgspec import Struct

from moorage import InvalidArgument
from moorage.v1.hold_pb2 import HOLD_PHASE_BOUND
from moorage.v1.snapshot_pb2 import POD_STATUS_HELD, DeviceState, NodeState, PodState, PoolState, SnapshotResponse

GpuState = Literal["free", "shared", "split", "taken", "unusable"]
"""A "shared" GPU has claims on its capacity, a "split" one has allocated partitions, and a "taken" one is used whole.

An "unusable" one is unallocated, but it is tainted, its pool is not valid, or its node is cordoned, not ready or
missing.
"""

# A node that offers more of an extended resource than this is counting megabytes or percent, not devices.
_MAX_PLUGIN_DEVICES = 256
# Extended resources with these words in their names measure a part of a GPU, as in example.com/gpu-memory.
_NOT_A_COUNT = re.compile(r"mem|core|percent|ratio|milli|monitoring")
# NVIDIA's device plugin offers MIG devices under names such as nvidia.com/mig-1g.10gb.
_GPU_NAME = re.compile(r"gpu|/mig-", re.IGNORECASE)
# A partition that takes this much of its counter set is the whole GPU.
_WHOLE_GPU_SHARE = 0.999
# Where a device plugin's own labels do not name the model, a cloud's or Karpenter's may.
_MODEL_LABELS = (
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "karpenter.azure.com/sku-gpu-name",
    "k8s.amazonaws.com/accelerator",
)
_DIGITS = re.compile(r"([0-9]{1,18})")


class PageStruct(Struct, omit_defaults=True):
    """The base of the data that goes into the report page as JSON. Fields that have their default are left out."""


class Holder(PageStruct):
    """A pod or claim that uses a GPU. `owner` is the owner of the pod's reservation, if it has one."""

    pod: str = ""
    claim: str = ""
    owner: str = ""
    held: bool = False
    """Whether the pod only has a reservation, and has not yet been seen bound to the node."""
    queue: str = ""
    workload: str = ""


class GpuPartition(PageStruct):
    """An allocated partition of a GPU. `share` is its fraction of the whole."""

    name: str
    share: float
    holders: list[Holder]


class Gpu(PageStruct):
    """One physical GPU. `used` is the allocated fraction of it."""

    name: str
    state: GpuState
    used: float = 0
    capacity: str = ""
    holders: list[Holder] = []
    partitions: list[GpuPartition] = []
    free_partitions: list[str] = []
    """The partitions that could still be allocated."""
    taints: list[str] = []
    model: str = ""
    """Set only in a group that has several models."""


class GpuGroup(PageStruct):
    """The devices of one DRA pool, or of one extended resource on one node. `kind` is the driver or the resource."""

    kind: str
    gpus: list[Gpu]
    pool: str = ""
    problem: str = ""
    model: str = ""


def gpu_kinds(snapshot: SnapshotResponse, requested: Sequence[str] = ()) -> set[str]:
    """The DRA drivers and extended resources that count as GPUs.

    These are the ones requested with --gpu-kind, or else those named like GPUs or MIG devices, or else all drivers.
    """
    drivers = {pool.driver for pool in snapshot.pools}
    resources = {name for node in snapshot.nodes for name, count in node.allocatable.items() if "/" in name and count}
    if unknown := sorted(set(requested) - drivers - resources):
        known = ", ".join(sorted(drivers | resources)[:20]) or "none"
        raise InvalidArgument(f"--gpu-kind: no driver or extended resource is named {unknown[0]!r}; there are: {known}")
    countable = {name for name in resources if not _NOT_A_COUNT.search(name.partition("/")[2])}
    return set(requested) or {name for name in drivers | countable if _GPU_NAME.search(name)} or drivers


def node_problems(node: NodeState) -> list[str]:
    """Why nothing on the node counts as free. Taints are no reason, because GPU nodes are often all tainted."""
    return [words for words, applies in (("cordoned", node.unschedulable), ("not ready", node.not_ready)) if applies]


def all_free(gpus: Sequence[Gpu]) -> bool:
    """Whether a node with these GPUs is a whole free node. Pods without GPUs may still run on it."""
    return bool(gpus) and all(gpu.state == "free" for gpu in gpus)


def workload_name(pod: PodState) -> str:
    """Such as "Job ml/train". A pod without a controller is a workload by itself."""
    if pod.HasField("owner"):
        return f"{pod.owner.kind} {pod.namespace}/{pod.owner.name}"
    return f"Pod {pod.namespace}/{pod.name}"


def gpu_groups_by_node(snapshot: SnapshotResponse, kinds: set[str]) -> dict[str, list[GpuGroup]]:
    """Every DRA pool, and the extended resources among `kinds`. Pools that several nodes share have no node name."""
    holders = _HolderLookup(snapshot)
    nodes = {node.name: node for node in snapshot.nodes}
    groups: dict[str, list[GpuGroup]] = defaultdict(list)
    for pool, devices in _whole_pools(snapshot):
        node = nodes.get(pool.node)
        problem = pool.problem
        if not problem and pool.node and node is None:
            problem = "its node does not exist"
        unavailable = bool(problem) or (node is not None and bool(node_problems(node)))
        gpus = [_physical_gpu(name, members, unavailable, holders) for name, members in _group_by_physical_gpu(devices)]
        models = sorted({gpu.model for gpu in gpus} - {""})
        for gpu in gpus if len(models) == 1 else ():
            gpu.model = ""
        groups[pool.node].append(GpuGroup(pool.driver, gpus, pool.name, problem, " or ".join(models[:3])))
    # An extended resource's name has a slash, and a driver's does not.
    for resource in sorted(kind for kind in kinds if "/" in kind):
        for node in snapshot.nodes:
            if 0 < node.allocatable.get(resource, 0) <= _MAX_PLUGIN_DEVICES:
                gpus = _plugin_gpus(node, resource, holders)
                groups[node.name].append(GpuGroup(resource, gpus, model=_plugin_model(node, resource)))
    return dict(groups)


def gpus_of(groups: Iterable[GpuGroup], kinds: set[str]) -> list[Gpu]:
    return [gpu for group in groups if group.kind in kinds for gpu in group.gpus]


@lru_cache(maxsize=1024)
def natural_sort_key(name: str) -> tuple[str | int, ...]:
    """A sort key that compares runs of digits as numbers, so that gpu-2 comes before gpu-10."""
    # Splitting on a group puts the runs of digits at the odd indexes.
    return tuple(int(piece) if index % 2 else piece for index, piece in enumerate(_DIGITS.split(name)))


class _HolderLookup:
    """Finds the pods and claims that use a device, from the claims, holds and pods of a snapshot."""

    def __init__(self, snapshot: SnapshotResponse) -> None:
        owners = {reservation.id: reservation.owner for reservation in snapshot.reservations}
        self._claims = {f"{claim.namespace}/{claim.name}": claim for claim in snapshot.claims}
        holds = {f"{hold.pod.namespace}/{hold.pod.name}": hold for hold in snapshot.holds}
        self._owner_by_pod = {pod: owners.get(hold.reservation_id, "") for pod, hold in holds.items()}
        self._held_pods = {pod for pod, hold in holds.items() if hold.phase != HOLD_PHASE_BOUND}
        self._of_claim = cache(self._find_for_claim)
        self._pods: dict[str, PodState] = {}
        self._pods_by_node: dict[str, list[tuple[str, PodState]]] = defaultdict(list)
        for pod in snapshot.pods:
            self._pods[key := f"{pod.namespace}/{pod.name}"] = pod
            self._pods_by_node[pod.node].append((key, pod))

    def of_device(self, device: DeviceState) -> list[Holder]:
        return [holder for key in device.claims for holder in self._of_claim(key)]

    def of_resource(self, node: str, resource: str) -> list[Holder]:
        """The pods on a node that request an extended resource, each listed once for every device it requests."""
        found = []
        for key, pod in self._pods_by_node.get(node, ()):
            if count := min(pod.requests.get(resource, 0), _MAX_PLUGIN_DEVICES):
                found += [self._holder(key, "", pod, pod.status == POD_STATUS_HELD)] * count
        return found

    def _find_for_claim(self, key: str) -> list[Holder]:
        claim = self._claims.get(key)
        pods = [f"{claim.namespace}/{consumer.name}" for consumer in claim.consumers] if claim else []
        holders = [self._holder(pod, key, self._pods.get(pod), pod in self._held_pods) for pod in pods]
        return holders or [Holder("", key)]

    def _holder(self, key: str, claim: str, pod: PodState | None, held: bool) -> Holder:
        queue, workload = ("", "") if pod is None else (pod.queue, workload_name(pod))
        return Holder(key, claim, self._owner_by_pod.get(key, ""), held, queue, workload)


def _whole_pools(snapshot: SnapshotResponse) -> Iterable[tuple[PoolState, list[DeviceState]]]:
    """Each pool with all its devices. A snapshot lists a large pool several times, with some of them each time."""
    pools: dict[tuple[str, str], tuple[PoolState, list[DeviceState]]] = {}
    for pool in snapshot.pools:
        _, devices = pools.setdefault((pool.driver, pool.name), (pool, []))
        devices.extend(pool.devices)
    return pools.values()


def _group_by_physical_gpu(devices: list[DeviceState]) -> list[tuple[str, list[DeviceState]]]:
    """Each GPU's name and devices. A partitionable GPU is named after its counter set."""
    # The flag keeps a counter set apart from an ordinary device of the same name.
    by_gpu: dict[tuple[str, bool], list[DeviceState]] = defaultdict(list)
    for device in devices:
        by_gpu[device.counter_set or device.name, bool(device.counter_set)].append(device)
    named = [(name, members) for (name, _), members in by_gpu.items()]
    return sorted(named, key=lambda pair: natural_sort_key(pair[0]))


def _physical_gpu(name: str, devices: list[DeviceState], unavailable: bool, holders: _HolderLookup) -> Gpu:
    """Works out the state of one GPU from its devices: a single one, or all of its possible partitions."""
    largest = max(devices, key=lambda device: device.counter_share)
    gpu = Gpu(name, "free", taints=sorted({taint for device in devices for taint in device.taints}))
    gpu.model = largest.model
    if not largest.counter_set or largest.counter_share >= _WHOLE_GPU_SHARE:
        gpu.capacity = _format_capacity(largest.capacity, largest.consumed)
    taken = [device for device in devices if device.claims]
    if not taken:
        gpu.state = "unusable" if unavailable or not any(map(_allocatable, devices)) else "free"
    elif not largest.counter_set or (len(taken) == 1 and taken[0].counter_share >= _WHOLE_GPU_SHARE):
        # The GPU has no partitions, or its one allocated partition is all of it.
        gpu.state = "shared" if taken[0].shareable else "taken"
        gpu.used, gpu.holders = round(taken[0].used, 4), holders.of_device(taken[0])
        return gpu
    else:
        gpu.state, gpu.used = "split", round(min(sum(device.counter_share for device in taken), 1), 4)
        gpu.partitions = [
            GpuPartition(device.name, round(device.counter_share, 4), holders.of_device(device)) for device in taken
        ]
    if largest.counter_set and not unavailable:
        gpu.free_partitions = [device.name for device in devices if _allocatable(device)]
    return gpu


def _allocatable(device: DeviceState) -> bool:
    return device.available and not any(taint.endswith((":NoSchedule", ":NoExecute")) for taint in device.taints)


def _format_capacity(totals: Mapping[str, str], consumed: Mapping[str, str]) -> str:
    return ", ".join(
        f"{name} {consumed[name]} of {totals[name]}" if name in consumed else f"{name} {totals[name]}"
        for name in sorted(totals)
    )


def _plugin_model(node: NodeState, resource: str) -> str:
    """NVIDIA's and AMD's labellers name a label after the resource. A MIG device is not the model of its whole GPU."""
    labels = (f"{resource}.product", f"{resource}.product-name", *(() if "/mig-" in resource else _MODEL_LABELS))
    return next(filter(None, map(node.labels.get, labels)), "")


def _plugin_gpus(node: NodeState, resource: str, holders: _HolderLookup) -> list[Gpu]:
    """The GPUs of a device plugin. Only the kubelet knows which pod has which, so the taken ones are listed first."""
    total = node.allocatable[resource]
    taken = min(node.requested.get(resource, 0), total)
    pods = holders.of_resource(node.name, resource)
    idle: GpuState = "unusable" if node_problems(node) else "free"
    gpus = [Gpu(f"#{index + 1}", "taken", used=1, holders=pods[index : index + 1]) for index in range(taken)]
    return gpus + [Gpu(f"#{index + 1}", idle) for index in range(taken, total)]
