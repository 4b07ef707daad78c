"""Conflicts and Redis time a commit, as more workers write to one cluster."""

import contextlib
import random
import re
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import redis

from benchmarks.outside import wire, workloads
from tests.support.processes import free_port

WORKERS = (1, 2, 4, 8)


def measure(scale=1.0):
    work = workloads.plain(random.Random(1), scale)
    return {str(batch): {str(count): run(work, count, batch) for count in WORKERS} for batch in (1, 64)}


def run(work, count, batch):
    """Each worker has one caller, which sends its share of the pods as fast as it is answered."""
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(wire.redis())
        ports = [free_port() for _ in range(count)]
        workers = [stack.enter_context(wire.worker(store, "--metrics-listen", f"127.0.0.1:{port}")) for port in ports]
        clients = [wire.Client(worker.address) for worker in workers]
        clients[0].apply("default", work.cluster)
        for client in clients:
            client.placed_pods("default")
        batches = [work.jobs[start : start + batch] for start in range(0, len(work.jobs), batch)]
        demands = [{"manifests": wire.manifests([obj for job in jobs for obj in job])} for jobs in batches]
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
        redis_cpu, started = store.usage()[0], time.perf_counter()
        with ThreadPoolExecutor(count) as pool:
            placed = sum(pool.map(send, range(count)))
        seconds, redis_cpu = time.perf_counter() - started, store.usage()[0] - redis_cpu
        assert placed == len(work.jobs), placed
        return {
            "pods_per_s": placed / seconds,
            "conflicts_per_commit": sum(counter(port, "moorage_conflicts_total") for port in ports) / len(requests),
            "script_us_per_commit": connection.info("commandstats")["cmdstat_evalsha"]["usec"] / len(requests),
            "redis_us_per_commit": 1e6 * redis_cpu / len(requests),
        }


def counter(port, name):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=30) as page:
        return float(re.search(rf"^{name}\S* (\S+)$", page.read().decode(), re.MULTILINE)[1])
