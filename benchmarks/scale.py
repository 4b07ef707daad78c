"""Measures one Moorage worker (a server process) on Redis, at several sizes of cluster.

It reports memory, the time from start to the first answer, and the speed of three RPCs: Apply, which loads objects,
Snapshot, which lists the cluster, and Reserve, which places a pod.
"""

import compileall
import itertools
import json
import random
import statistics
import time
import uuid
from pathlib import Path

import redis

from benchmarks.outside import harness, workloads
from benchmarks.outside.workloads import DRIVER

# For each size: the number of nodes, whether each has eight GPUs, and the number of bound pods.
SIZES = {"base": (5_000, True, 50_000), "ten times": (50_000, True, 500_000), "many pods": (5_000, False, 150_000)}
CALLS = 1000


def measure(scale=1.0):
    # An installed worker starts from bytecode, which a checkout may lack.
    for package in ("cli", "clients/python", "server", "store"):
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    return {name: run(int(nodes * scale), gpus, int(pods * scale)) for name, (nodes, gpus, pods) in SIZES.items()}


def run(nodes, gpus, pods):
    figures = {"nodes": nodes, "devices": 8 * nodes if gpus else 0, "pods": pods}
    with harness.redis() as store:
        with harness.worker(store) as loader:
            figures["applied_per_s"] = load(harness.ReflectionClient(loader.address), cluster(nodes, gpus, pods))
        with redis.Redis.from_url(store.address) as connection:
            figures["redis_mib"] = connection.info("memory")["used_memory"] / 2**20
        started = time.perf_counter()
        with harness.worker(store) as worker:
            client = harness.ReflectionClient(worker.address)
            client.stub("Allocate")(client.message("Allocate", demand=demand([job("first", False)])), timeout=600)
            figures["cold_start_s"] = time.perf_counter() - started
            figures["start_cpu_s"] = worker.usage().cpu_seconds
            kinds = ["plain", "gpu"] if gpus else ["plain"]
            for kind in kinds:
                figures[kind] = latencies(client, kind, with_gpus=kind == "gpu")
            figures["worker_mib"] = worker.usage().resident_mib
            started = time.perf_counter()
            shown = sum(len(part.pods) for part in client.stub("Snapshot")(client.message("Snapshot"), timeout=600))
            figures["snapshot_s"] = time.perf_counter() - started
            figures["after_snapshot_mib"] = worker.usage().resident_mib
            assert shown == pods + CALLS * len(kinds), shown
    return figures


def load(client, objects):
    """Apply the objects, and return how many were written per second. Only the time spent in calls counts."""
    apply, count, spent = client.stub("Apply"), 0, 0.0
    while page := list(itertools.islice(objects, 1000)):
        request = client.message("Apply", manifests=[{"text": json.dumps(page)}])
        started = time.perf_counter()
        count += apply(request, timeout=600).written
        spent += time.perf_counter() - started
    return count / spent


def latencies(client, kind, with_gpus):
    reserve, times = client.stub("Reserve"), []
    for number in range(CALLS):
        request = client.message("Reserve", demand=demand([job(f"{kind}-{number}", with_gpus)]), ttl="3600s")
        started = time.perf_counter()
        reserve(request, timeout=600)
        times.append(1000 * (time.perf_counter() - started))
    return {"first_ms": times[0], "median_ms": statistics.median(times), "p99_ms": sorted(times)[CALLS * 99 // 100]}


def demand(jobs):
    return {"manifests": harness.manifests([obj for each in jobs for obj in each])}


def job(name, with_gpus):
    if not with_gpus:
        return [workloads.pod(name, "500m", "1Gi")]
    selector = f'device.capacity["{DRIVER}"].memory.compareTo(quantity("40Gi")) >= 0'
    return workloads.gpu_job(name, "2", "8Gi", {"count": 2}, selector, "numa")


def cluster(nodes, gpus, pods):
    rng = random.Random(1)
    yield workloads.gpu_class()
    for index in range(nodes):
        name = f"node-{index}"
        yield workloads.node(name, index)
        if gpus:
            memory = {"memory": {"value": "80Gi" if index % 2 else "40Gi"}}
            attributes = ({"uuid": {"string": f"GPU-{index}-{g}"}, "numa": {"int": g // 4}} for g in range(8))
            devices = [
                {"name": f"gpu-{g}", "capacity": memory, "attributes": each} for g, each in enumerate(attributes)
            ]
            yield workloads.gpu_slice(name, devices)
    for index in range(pods):
        yield running_pod(index, f"node-{index % nodes}", rng)


def running_pod(index, node, rng):
    """One pod of a ReplicaSet of 100, with the metadata, defaults and status that an API server returns."""
    app, when = f"app-{index // 100}", "2026-01-01T00:00:00Z"
    pod = workloads.pod(f"{app}-{index}", f"{250 * (1 + index // 100 % 4)}m", "2Gi", app, nodeName=node)
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": app, "uid": app, "controller": True}
    uid = str(uuid.UUID(int=rng.getrandbits(128)))
    pod["metadata"] |= {
        "uid": uid,
        "resourceVersion": str(index),
        "creationTimestamp": when,
        "ownerReferences": [owner],
    }
    for_five_minutes = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}
    tolerations = [{"key": f"node.kubernetes.io/{key}", **for_five_minutes} for key in ("not-ready", "unreachable")]
    pod["spec"] |= {
        "tolerations": tolerations,
        "restartPolicy": "Always",
        "schedulerName": "default-scheduler",
        "priority": 0,
    }
    conditions = [{"type": kind, "status": "True", "lastTransitionTime": when} for kind in ("PodScheduled", "Ready")]
    address = f"10.{index >> 16}.{index >> 8 & 255}.{index & 255}"
    return pod | {"status": {"phase": "Running", "podIP": address, "startTime": when, "conditions": conditions}}
