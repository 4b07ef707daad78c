"""Seeded benchmark workloads, as plain Kubernetes objects that any scheduler can be given."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]
DRA = "resource.k8s.io/v1"
DRIVER = "gpu.example.com"


@dataclass
class Workload:
    cluster: list[Json] = field(default_factory=list)
    """The objects that exist before any pod is scheduled."""
    jobs: list[list[Json]] = field(default_factory=list)
    """For each pod to schedule: its ResourceClaims, and then the Pod."""
    feature_gates: str = ""
    """Only those that the workload needs, because alpha features slow down kube-scheduler's device allocator."""


def node(name: str, index: int, cpu: str = "64", memory: str = "512Gi") -> Json:
    labels = {
        "kubernetes.io/hostname": name,
        "topology.kubernetes.io/zone": f"zone-{index % 5}",
        "pool": f"p{index % 4}",
    }
    resources = {"cpu": cpu, "memory": memory, "pods": "1000"}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "status": {"capacity": resources, "allocatable": resources},
    }


def pod(name: str, cpu: str, memory: str, app: str = "bench", **spec: Any) -> Json:
    container = {
        "name": "main",
        "image": "example.com/app:1",
        "resources": {"requests": {"cpu": cpu, "memory": memory}},
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "default", "labels": {"app": app}},
        "spec": {"containers": [container], **spec},
    }


def gpu_class() -> Json:
    return {
        "apiVersion": DRA,
        "kind": "DeviceClass",
        "metadata": {"name": "gpu"},
        "spec": {"selectors": [{"cel": {"expression": f'device.driver == "{DRIVER}"'}}]},
    }


def gpu_slice(node_name: str, devices: list[Json], pool: str = "", **spec: Any) -> Json:
    pool = pool or node_name
    return {
        "apiVersion": DRA,
        "kind": "ResourceSlice",
        "metadata": {"name": pool},
        "spec": {
            "driver": DRIVER,
            "nodeName": node_name,
            "devices": devices,
            "pool": {"name": pool, "generation": 1, "resourceSliceCount": 1},
            **spec,
        },
    }


def gpu_job(
    name: str, cpu: str, memory: str, request: Json, selector: str = "", match_attribute: str = ""
) -> list[Json]:
    """A ResourceClaim for GPUs and the Pod that uses it. `request` has extra fields for the device request."""
    exactly = {"deviceClassName": "gpu", "allocationMode": "ExactCount", **request}
    if selector:
        exactly["selectors"] = [{"cel": {"expression": selector}}]
    devices: Json = {"requests": [{"name": "gpu", "exactly": exactly}]}
    if match_attribute:
        devices["constraints"] = [{"matchAttribute": f"{DRIVER}/{match_attribute}"}]
    claim = {
        "apiVersion": DRA,
        "kind": "ResourceClaim",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"devices": devices},
    }
    return [claim, pod(name, cpu, memory, resourceClaims=[{"name": "gpu", "resourceClaimName": name}])]


def plain(rng: random.Random, scale: float) -> Workload:
    """5,000 nodes; 10,000 pods of 200 shapes, a third with a node selector."""
    workload = Workload([node(f"node-{i}", i) for i in range(int(5000 * scale))])
    for i in range(int(10000 * scale)):
        spec = {"nodeSelector": {"pool": f"p{rng.randrange(4)}"}} if rng.random() < 1 / 3 else {}
        workload.jobs.append([pod(f"pod-{i}", f"{rng.randint(1, 8) * 250}m", f"{2 ** rng.randrange(5)}Gi", **spec)])
    return workload


def spread(rng: random.Random, scale: float) -> Workload:
    """5,000 nodes; 5,000 pods of 50 apps, each app spread over zones with one pod per node."""
    workload = Workload([node(f"node-{i}", i) for i in range(int(5000 * scale))])
    for i in range(int(5000 * scale)):
        app = f"app-{rng.randrange(50)}"
        same_app = {"matchLabels": {"app": app}}
        zones = {
            "maxSkew": 1,
            "topologyKey": "topology.kubernetes.io/zone",
            "whenUnsatisfiable": "DoNotSchedule",
            "labelSelector": same_app,
        }
        one_per_node = {
            "requiredDuringSchedulingIgnoredDuringExecution": [
                {"topologyKey": "kubernetes.io/hostname", "labelSelector": same_app}
            ]
        }
        workload.jobs.append(
            [
                pod(
                    f"pod-{i}",
                    "500m",
                    "1Gi",
                    app,
                    topologySpreadConstraints=[zones],
                    affinity={"podAntiAffinity": one_per_node},
                )
            ]
        )
    return workload


def devices(rng: random.Random, scale: float) -> Workload:
    """1,000 nodes of 8 GPUs; 3,000 pods claim 1, 2 or 4 on one NUMA node through CEL selectors."""
    workload = Workload([gpu_class()])
    for i in range(int(1000 * scale)):
        name = f"node-{i}"
        gpus = [
            {
                "name": f"gpu-{g}",
                "capacity": {"memory": {"value": "80Gi" if i % 2 else "40Gi"}},
                "attributes": {"uuid": {"string": f"GPU-{i}-{g}"}, "numa": {"int": g // 4}},
            }
            for g in range(8)
        ]
        workload.cluster += [node(name, i), gpu_slice(name, gpus)]
    for i in range(int(3000 * scale)):
        selector = (
            f'device.capacity["{DRIVER}"].memory.compareTo(quantity("{rng.choice([20, 40, 40, 40, 80])}Gi")) >= 0'
        )
        workload.jobs.append(
            gpu_job(f"pod-{i}", "2", "8Gi", {"count": rng.choice([1, 1, 1, 1, 1, 2, 2, 4])}, selector, "numa")
        )
    return workload


def partitions(rng: random.Random, scale: float) -> Workload:
    """200 nodes of 8 GPUs, each offered as 13 overlapping partitions; 2,000 pods claim one."""
    profiles = {"1g": (1, range(7)), "2g": (2, (0, 2, 4)), "3g": (4, (0, 4)), "7g": (8, (0,))}
    workload = Workload([gpu_class()], feature_gates="DRAPartitionableDevices=true")
    for i in range(int(200 * scale)):
        name = f"node-{i}"
        workload.cluster.append(node(name, i))
        for g in range(8):
            parts = [
                {
                    "name": f"gpu-{g}-{profile}-{start}",
                    "attributes": {"profile": {"string": profile}},
                    "consumesCounters": [
                        {
                            "counterSet": f"gpu-{g}",
                            "counters": {f"slice-{s}": {"value": "1"} for s in range(start, start + size)},
                        }
                    ],
                }
                for profile, (size, starts) in profiles.items()
                for start in starts
            ]
            counters = [{"name": f"gpu-{g}", "counters": {f"slice-{s}": {"value": "1"} for s in range(8)}}]
            workload.cluster.append(gpu_slice(name, parts, f"{name}-gpu-{g}", sharedCounters=counters))
    for i in range(int(2000 * scale)):
        profile = rng.choices(list(profiles), [5, 3, 2, 1])[0]
        workload.jobs.append(
            gpu_job(f"pod-{i}", "1", "4Gi", {"count": 1}, f'device.attributes["{DRIVER}"].profile == "{profile}"')
        )
    return workload


WORKLOADS: dict[str, Callable[[random.Random, float], Workload]] = {
    f.__name__: f for f in (plain, spread, devices, partitions)
}
