"""Time Moorage on Redis on a workload. It is charged for its worker and for Redis."""

from __future__ import annotations

import statistics
import time

from google.protobuf import json_format

from benchmarks.outside import wire
from benchmarks.outside.wire import Client, device_id, manifests, results
from benchmarks.outside.workloads import Workload


def run(work: Workload, batch: int) -> dict[str, float]:
    with wire.redis() as store, wire.worker(store) as worker:
        client = Client(worker.address)
        client.apply("race", work.cluster)
        client.placed_pods("race")  # the replica is loaded before the clock starts, as kube-scheduler's cache is
        requests = [
            client.message(
                "Reserve",
                cluster="race",
                request_id=f"r{start}",
                ttl="3600s",
                demand={"manifests": manifests([obj for job in work.jobs[start : start + batch] for obj in job])},
            )
            for start in range(0, len(work.jobs), batch)
        ]
        reserve, replies, latencies = client.stub("Reserve"), [], []
        cpu = -(worker.usage()[0] + store.usage()[0])
        for request in requests:
            started = time.perf_counter()
            replies.append(reserve(request, timeout=120))
            latencies.append(time.perf_counter() - started)
        cpu += worker.usage()[0] + store.usage()[0]
        placed = [json_format.MessageToDict(d) for reply in replies for d in reply.decisions if d.node]
        given = [device_id(result) for decision in placed for result in results(decision.get("claims", []))]
        if len(given) != len(set(given)):
            raise SystemExit("a device was given twice")
        with wire.worker(store) as fresh:
            if Client(fresh.address).placed_pods("race") != {d["pod"]["name"]: d["node"] for d in placed}:
                raise SystemExit("the store does not hold what was reserved")
        return {
            "placed": len(placed),
            "cpu_ms": 1000 * cpu / max(len(placed), 1),
            "per_s": len(placed) / sum(latencies),
            "median_ms": 1000 * statistics.median(latencies),
            "p99_ms": 1000 * sorted(latencies)[len(latencies) * 99 // 100],
            "mib": worker.usage()[1],
        }
