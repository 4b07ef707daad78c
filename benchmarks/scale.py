"""Memory, cold start, Apply rate, Snapshot time and latency, at several sizes of cluster."""

import itertools
import json
import random
import statistics
import time
import uuid

import redis

from benchmarks.outside import wire, workloads
from benchmarks.outside.workloads import DRIVER

# Nodes, whether each has eight GPUs, and bound pods.
SIZES = {"base": (5_000, True, 50_000), "ten times": (50_000, True, 500_000), "many pods": (5_000, False, 150_000)}
CALLS = 1000


def measure(scale=1.0):
    return {name: run(int(nodes * scale), gpus, int(pods * scale)) for name, (nodes, gpus, pods) in SIZES.items()}


def run(nodes, gpus, pods):
    figures = {"nodes": nodes, "devices": 8 * nodes * gpus, "pods": pods}
    with wire.redis() as store:
        with wire.worker(store) as loader:
            figures["applied_per_s"] = load(wire.Client(loader.address), cluster(nodes, gpus, pods))
        with redis.Redis.from_url(store.address) as connection:
            figures["redis_mib"] = connection.info("memory")["used_memory"] / 2**20
        started = time.perf_counter()
        with wire.worker(store) as worker:
            client = wire.Client(worker.address)
            client.stub("Allocate")(client.message("Allocate", demand=demand([job("first", False)])), timeout=600)
            figures["cold_start_s"] = time.perf_counter() - started
            for kind, with_gpus in {"plain": False, **({"gpu": True} if gpus else {})}.items():
                figures[kind] = latencies(client, kind, with_gpus)
            figures["worker_mib"] = worker.usage()[1]
            started = time.perf_counter()
            shown = sum(len(part.pods) for part in client.stub("Snapshot")(client.message("Snapshot"), timeout=600))
            figures["snapshot_s"] = time.perf_counter() - started
            assert shown == pods + CALLS * (1 + gpus), shown
    return figures


def load(client, objects):
    """Objects a second, counting only the time spent in calls."""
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
    return {"manifests": wire.manifests([obj for each in jobs for obj in each])}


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
    """One of a ReplicaSet of 100, with the metadata, defaults and status that an API server returns."""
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
    patient = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}
    tolerations = [{"key": f"node.kubernetes.io/{key}", **patient} for key in ("not-ready", "unreachable")]
    pod["spec"] |= {
        "tolerations": tolerations,
        "restartPolicy": "Always",
        "schedulerName": "default-scheduler",
        "priority": 0,
    }
    conditions = [{"type": kind, "status": "True", "lastTransitionTime": when} for kind in ("PodScheduled", "Ready")]
    address = f"10.{index >> 16}.{index >> 8 & 255}.{index & 255}"
    return pod | {"status": {"phase": "Running", "podIP": address, "startTime": when, "conditions": conditions}}
