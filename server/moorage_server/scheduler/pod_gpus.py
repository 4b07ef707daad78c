"""Counts the GPUs that a placed pod uses, so that a plan can say how much it disturbs.

The rules are those of `moorage top`. A partition or a share counts as its part of the physical GPU. A claim that
several pods use is divided evenly among them, so the GPUs of any set of pods can be added up.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cached_property, lru_cache

from moorage_server.model.claims import DeviceResult
from moorage_server.model.slices import ResourceSlice
from moorage_server.plugins.dra.index.claims import ClaimIndex
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.pod_claims import observed_claims
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import PodInfo

# `moorage_cli.gpus` has the same three rules, since the command line does not import the server.
_GPU_NAME = re.compile(r"gpu|/mig-", re.IGNORECASE)
_PART_OF_A_GPU = re.compile(r"mem|core|percent|ratio|milli|monitoring")
_MAX_PLUGIN_DEVICES = 256


@lru_cache(maxsize=256)
def is_gpu_resource(name: str) -> bool:
    """Whether this is an extended resource that counts GPUs, and not for example their memory."""
    _, slash, local_name = name.partition("/")
    return bool(slash and _GPU_NAME.search(name) and not _PART_OF_A_GPU.search(local_name))


class GpuCounter:
    """Reads the pods' claims from the state, so ask about a pod before it is evicted."""

    def __init__(self, state: ClusterState, kinds: Collection[str] = ()) -> None:
        """`kinds` are the DRA drivers and extended resources to count, if not those that are named like GPUs."""
        self._kinds = kinds
        self._state, self._claims, self._devices = state, state.index(ClaimIndex), state.index(DeviceIndex)
        self._counter_totals: dict[tuple[str, str], dict[str, dict[str, int]]] = {}

    def of(self, pod_info: PodInfo) -> float:
        gpus, pod = 0.0, pod_info.pod
        for name, count in pod_info.requests if pod.extended else ():
            counts = name in self._kinds if self._kinds else is_gpu_resource(name)
            if counts and self._offered(pod_info.node, name) <= _MAX_PLUGIN_DEVICES:
                gpus += count
        if pod_info.hold is not None:
            claims = {held.key for held in pod_info.hold.claims}
        elif pod.claims or pod.extended_claim:
            claims = {claim.meta.key for claim in observed_claims(self._state, pod)}
        else:
            return gpus
        return gpus + sum(self._of_claim(key) / self._users(key) for key in sorted(claims))

    def _offered(self, node_name: str, resource: str) -> int:
        node = self._state.nodes.by_name.get(node_name)
        return node.node.allocatable.get(resource, 0) if node and node.node else 0

    def _users(self, key: str) -> int:
        claim, holds = self._claims.observed.get(key), self._state.holds.by_id
        users = {consumer.name for consumer in claim.reserved_for} if claim else set()
        users.update(holds[hold_id].pod.meta.name for hold_id in self._claims.holders(key))
        return max(len(users), self._claims.bound_references.get(key, 0), 1)

    def _of_claim(self, key: str) -> float:
        allocation = self._claims.allocations.get(key)
        results = allocation.results if allocation else ()
        return sum(self._part_of_gpu(each) for each in results if not each.admin and self._is_gpu_driver(each.driver))

    def _is_gpu_driver(self, driver: str) -> bool:
        if self._kinds:
            return driver in self._kinds
        return bool(_GPU_NAME.search(driver)) or self._nothing_is_named_gpu

    @cached_property
    def _nothing_is_named_gpu(self) -> bool:
        """In such a cluster, for example one of TPUs, the devices of every driver count."""
        nodes = filter(None, (each.node for each in self._state.nodes.by_name.values()))
        return not (
            any(_GPU_NAME.search(each.driver) for each in self._state.objects(ResourceSlice).values())
            or any(count and is_gpu_resource(name) for node in nodes for name, count in node.allocatable.items())
        )

    def _part_of_gpu(self, result: DeviceResult) -> float:
        """A device that is not published any more counts as a whole one."""
        if (device := self._devices.device(result)) is None:
            return 1
        part = 1.0
        if device.consumes:
            counter_set, used = device.consumes[0]
            if totals := self._totals(result.driver, result.pool).get(counter_set):
                part = sum(amount / totals[name] for name, amount in used if name in totals) / len(totals)
        if result.consumed:
            # A capacity's name may be written with or without the driver's domain.
            domain = f"{result.driver}/"
            whole = {name.removeprefix(domain): capacity.value.nanos for name, capacity in device.capacity}
            consumed = ((amount, whole.get(name.removeprefix(domain))) for name, amount in result.consumed)
            part *= max((min(amount / total, 1) for amount, total in consumed if total), default=1)
        return part

    def _totals(self, driver: str, pool: str) -> dict[str, dict[str, int]]:
        """The pool's shared counters that are not zero, by counter set."""
        if (driver, pool) not in self._counter_totals:
            self._counter_totals[driver, pool] = {
                counter_set: {name: total for name, total in counters if total}
                for counter_set, counters in self._devices.counter_sets(driver, pool).items()
            }
        return self._counter_totals[driver, pool]
