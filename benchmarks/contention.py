"""Measures what happens as more workers (Moorage server processes) place pods in one cluster at the same time.

Workers commit optimistically to one Redis, and retry on a conflict. This reports the conflicts and the Redis time per
commit.
"""

import contextlib
import random
import re
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import redis

from benchmarks.outside import harness, workloads
from tests.support.processes import free_port

WORKERS = (1, 2, 4, 8)


def measure(scale=1.0):
    workload = workloads.plain(random.Random(1), scale)
    return {str(batch): {str(count): run(workload, count, batch) for count in WORKERS} for batch in (1, 64)}


def run(workload, count, batch):
    """`count` workers each have one caller, which sends its part of the pods in calls of `batch`, without pausing."""
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(harness.redis())
        ports = [free_port() for _ in range(count)]
        workers = [
            stack.enter_context(harness.worker(store, "--metrics-listen", f"127.0.0.1:{port}")) for port in ports
        ]
        clients = [harness.ReflectionClient(worker.address) for worker in workers]
        clients[0].apply("default", workload.cluster)
        for client in clients:
            client.placed_pods("default")
        batches = [workload.jobs[start : start + batch] for start in range(0, len(workload.jobs), batch)]
        demands = [{"manifests": harness.manifests([obj for job in jobs for obj in job])} for jobs in batches]
        requests = [clients[0].message("Reserve", ttl="3600s", demand=demand) for demand in demands]

        def send(index):
            reserve = clients[index].stub("Reserve")
            return sum(
                bool(each.node)
                for request in requests[index::count]
                for each in reserve(request, timeout=120).decisions
            )

        connection = stack.enter_context(redis.Redis.from_url(store.address))
        connection.config_resetstat()
        redis_cpu, started = store.usage().cpu_seconds, time.perf_counter()
        with ThreadPoolExecutor(count) as pool:
            placed = sum(pool.map(send, range(count)))
        seconds, redis_cpu = time.perf_counter() - started, store.usage().cpu_seconds - redis_cpu
        assert placed == len(workload.jobs), placed
        return {
            "pods_per_s": placed / seconds,
            "conflicts_per_commit": sum(counter(port, "moorage_conflicts_total") for port in ports) / len(requests),
            "script_us_per_commit": connection.info("commandstats")["cmdstat_evalsha"]["usec"] / len(requests),
            "redis_us_per_commit": 1e6 * redis_cpu / len(requests),
        }


def counter(port, name):
    """The value of one of a worker's Prometheus counters."""
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=30) as page:
        return float(re.search(rf"^{name}\S* (\S+)$", page.read().decode(), re.MULTILINE)[1])
