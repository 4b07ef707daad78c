"""Times one Moorage worker (a server process) on a workload. The CPU time includes that of its Redis."""

from __future__ import annotations

import statistics
import time

from google.protobuf import json_format

from benchmarks.outside import harness
from benchmarks.outside.harness import ReflectionClient, device_id, device_results, manifests
from benchmarks.outside.workloads import Workload


def run(workload: Workload, batch: int) -> dict[str, float]:
    """Reserve the pods, `batch` in each call. Then check that no device was given twice, and that all was stored."""
    with harness.redis() as store, harness.worker(store) as worker:
        client = ReflectionClient(worker.address)
        client.apply("race", workload.cluster)
        # Have the worker load the cluster before the clock starts, as kube-scheduler fills its cache first.
        client.placed_pods("race")
        requests = [
            client.message(
                "Reserve",
                cluster="race",
                request_id=f"r{start}",
                ttl="3600s",
                demand={"manifests": manifests([obj for job in workload.jobs[start : start + batch] for obj in job])},
            )
            for start in range(0, len(workload.jobs), batch)
        ]
        reserve, replies, latencies = client.stub("Reserve"), [], []
        cpu_before = worker.usage().cpu_seconds + store.usage().cpu_seconds
        for request in requests:
            started = time.perf_counter()
            replies.append(reserve(request, timeout=120))
            latencies.append(time.perf_counter() - started)
        cpu = worker.usage().cpu_seconds + store.usage().cpu_seconds - cpu_before
        placed = [json_format.MessageToDict(d) for reply in replies for d in reply.decisions if d.node]
        given = [device_id(result) for decision in placed for result in device_results(decision.get("claims", []))]
        if len(given) != len(set(given)):
            raise SystemExit("a device was given twice")
        with harness.worker(store) as fresh:
            if ReflectionClient(fresh.address).placed_pods("race") != {d["pod"]["name"]: d["node"] for d in placed}:
                raise SystemExit("the store does not hold what was reserved")
        return {
            "placed": len(placed),
            "cpu_ms": 1000 * cpu / max(len(placed), 1),
            "per_s": len(placed) / sum(latencies),
            "median_ms": 1000 * statistics.median(latencies),
            "p99_ms": 1000 * sorted(latencies)[len(latencies) * 99 // 100],
            "mib": worker.usage().resident_mib,
        }
