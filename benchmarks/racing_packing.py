"""Whether workers that race pack Alibaba's GPU trace as tightly as one worker does. `packing.py` has the method.

Each worker is a thread with its own copy of the cluster and its own commit loop, and takes the next tasks as soon as it
has committed its last ones. They share a store in memory.
"""

import argparse
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

from benchmarks import packing
from moorage_server.commit.clusters import Clusters
from moorage_server.commit.timer import Timer
from moorage_server.ingest.apply import apply
from moorage_server.manifests import read_object
from moorage_server.model.placement_policy import Policy
from moorage_server.reservations.leases import MAX_TTL
from moorage_server.reservations.reserve import ReservationOptions, reserve
from moorage_server.scheduler.demand import demand_of
from moorage_store import open_store


def run(machines, rows, seed, count, pods_per_call):
    """The percentage of GPU capacity that `count` workers allocate, and their conflicts for each commit."""
    capacity = packing.MILLI_PER_GPU * sum(int(machine["gpu"]) for machine in machines)
    tasks = list(enumerate(packing.sample_tasks(rows, capacity, random.Random(seed))))
    calls = iter([tasks[start : start + pods_per_call] for start in range(0, len(tasks), pods_per_call)])

    def work(worker):
        return sum(allocated_by(worker.get(""), call) for call in calls)

    with closing(open_store("memory")) as store, ThreadPoolExecutor(count) as pool:
        workers, objects = [Clusters(store) for _ in range(count)], list(map(read_object, packing.cluster(machines)))
        workers[0].get("").write(lambda transaction: apply(transaction, objects), Timer())
        allocated = sum(pool.map(work, workers))
    conflicts, commits = (sum(getattr(each.counters, name) for each in workers) for name in ("conflicts", "commits"))
    return 100 * allocated / capacity, conflicts / commits


def allocated_by(cluster, call):
    """Reserves for some numbered tasks, and returns the thousandths of a GPU that they got."""
    objects = (read_object(each) for number, task in call for each in packing.job(f"pod-{number}", task))
    demand, options = replace(demand_of(objects), policy=Policy.LEAST_FRAGMENTATION), ReservationOptions(MAX_TTL)
    reserved, _ = cluster.write(lambda transaction: reserve(transaction, demand, options), Timer())
    answers = zip(call, reserved.decided.decisions, strict=True)
    return sum(packing.gpu_milli(task) for (_, task), decision in answers if decision.hold)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lists", nargs="*", default=["default"], metavar="LIST", help=", ".join(packing.PUBLISHED))
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--pods-per-call", type=int, default=1)
    parser.add_argument("--seeds", nargs="+", type=int, default=packing.SEEDS)
    arguments, traces = parser.parse_args(), packing.SHARED / "traces"
    machines = packing.read_rows(traces / "openb_node_list_gpu_node.csv")
    for name in arguments.lists:
        rows = packing.read_rows(traces / f"openb_pod_list_{name}.csv")
        for seed in arguments.seeds:
            for count in arguments.workers:
                share, conflicts = run(machines, rows, seed, count, arguments.pods_per_call)
                print(f"{name}, seed {seed}, {count} workers: {share:.2f}%, {conflicts:.2f} conflicts a commit")


if __name__ == "__main__":
    main()
