"""The share of GPU capacity that each policy allocates on Alibaba's 2023 GPU trace, by the method of Weng et al.

The tasks are shuffled, then random ones are added or dropped until they ask for 130% of the GPUs. They are offered one
by one; none leaves, and none is retried. Decisions are made in process, without gRPC or a store.
"""

import argparse
import csv
import json
import random
import statistics
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.outside.workloads import DRIVER, gpu_class, gpu_job, gpu_slice, node, pod
from moorage_server.manifests import read_object
from moorage_server.model.placement_policy import Policy
from moorage_server.model.quantity import NANO
from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.base import Context
from moorage_server.plugins.registry import empty_state
from moorage_server.scheduler.cycle import place
from moorage_server.scheduler.demand import demand_of
from moorage_server.state import keys
from moorage_server.state.records import Outcome

# The percentages that Weng et al. report for each pod list. FGD is their Fragmentation Gradient Descent.
PUBLISHED = {
    "default": {"best fit": 93.08, "FGD": 95.39},
    "gpushare100": {"best fit": 85.01, "FGD": 86.90},
    "gpuspec33": {"best fit": 93.09, "FGD": 94.55},
    "multigpu50": {"best fit": 95.74, "FGD": 97.18},
    "cpu250": {"best fit": 91.45, "FGD": 93.41},
}
POLICIES = {policy.name.lower().replace("_", "-"): policy for policy in Policy}
SHARED = Path(__file__).resolve().parents[2] / "shared"
SEEDS = (1, 2, 3)
DEMAND_RATIO = 1.3
MILLI_PER_GPU = 1000


def measure(shared=SHARED, lists=tuple(PUBLISHED), policies=tuple(POLICIES), seeds=SEEDS):
    """The published figures and each policy's, for each pod list. A list is a name in the trace, or a CSV file."""
    machines = read_rows(shared / "traces" / "openb_node_list_gpu_node.csv")
    results = {}
    for name in lists:
        rows = read_rows(Path(name) if name.endswith(".csv") else shared / "traces" / f"openb_pod_list_{name}.csv")
        results[name] = {"published": PUBLISHED.get(name, {})}
        for policy in policies:
            allocated, costs = zip(*[run(machines, rows, POLICIES[policy], seed) for seed in seeds], strict=True)
            results[name][policy] = figures = {
                "allocated_percent": round(statistics.mean(allocated), 2),
                "by_seed": {str(seed): round(each, 2) for seed, each in zip(seeds, allocated, strict=True)},
                "cpu_ms_a_pod": {
                    outcome: round(statistics.mean(each[outcome] for each in costs if outcome in each), 2)
                    for outcome in sorted(set().union(*costs))
                },
            }
            print(name, policy, json.dumps(figures), file=sys.stderr)
    return results


def run(machines, rows, policy, seed):
    """The percentage of GPU capacity allocated, and the milliseconds of CPU that a decision took, by outcome."""
    state = empty_state()
    for each in map(read_object, cluster(machines)):
        state.put(keys.key_of(each), each)
    capacity = MILLI_PER_GPU * sum(int(machine["gpu"]) for machine in machines)
    tasks = sample_tasks(rows, capacity, random.Random(seed))
    taken, spent = Counter(), defaultdict(list)
    for number, task in enumerate(tasks):
        demand = demand_of(map(read_object, job(f"pod-{number}", task)))
        start = time.process_time()
        decision = place(demand.pods[0], Context(state, SearchBudget(), policy, demand.supplied, f"r{number}"))
        spent[decision.outcome.name.lower()].append(1000 * (time.process_time() - start))
        if decision.outcome not in (Outcome.PLACED, Outcome.UNSCHEDULABLE):
            raise SystemExit(f"neither placed nor refused: {decision}")
        for claim in decision.hold.claims if decision.hold else ():
            for result in claim.allocation.results:
                taken[result.pool, result.device] += dict(result.consumed)["share"] // NANO
    if max(taken.values()) > MILLI_PER_GPU:
        raise SystemExit(f"a GPU is over capacity: {taken.most_common(1)}")
    return 100 * taken.total() / capacity, {outcome: statistics.mean(each) for outcome, each in spent.items()}


def read_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def cluster(machines):
    yield gpu_class()
    for index, machine in enumerate(machines):
        gpu = {
            "allowMultipleAllocations": True,
            "capacity": {"share": {"value": str(MILLI_PER_GPU)}},
            "attributes": {"model": {"string": machine["model"]}},
        }
        yield node(machine["sn"], index, machine["cpu_milli"] + "m", machine["memory_mib"] + "Mi")
        yield gpu_slice(machine["sn"], [{"name": f"gpu-{number}", **gpu} for number in range(int(machine["gpu"]))])


def sample_tasks(rows, capacity, rng):
    """The trace's tasks in random order, with some dropped or repeated so that they ask for 130% of the capacity."""
    tasks = rng.sample(rows, len(rows))
    requested = sum(map(gpu_milli, tasks))
    while requested > DEMAND_RATIO * capacity:
        requested -= gpu_milli(tasks.pop())
    while requested + gpu_milli(extra := rng.choice(rows)) <= DEMAND_RATIO * capacity:
        tasks.append(extra)
        requested += gpu_milli(extra)
    return tasks


def gpu_milli(task):
    return int(task["num_gpu"]) * int(task["gpu_milli"])


def job(name, task):
    cpu, memory = task["cpu_milli"] + "m", task["memory_mib"] + "Mi"
    if not gpu_milli(task):
        return [pod(name, cpu, memory)]
    models = task.get("gpu_spec")
    selector = f'device.attributes["{DRIVER}"].model in {models.split("|")}' if models else ""
    request = {"count": int(task["num_gpu"]), "capacity": {"requests": {"share": task["gpu_milli"]}}}
    return gpu_job(name, cpu, memory, request, selector)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lists", nargs="*", default=list(PUBLISHED), metavar="LIST", help="a list's name or CSV file")
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=list(POLICIES))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--shared", type=Path, default=SHARED, help="the folder that has traces/ (default: ../shared)")
    parser.add_argument("--output", type=Path, help="where to write the JSON (default: standard output)")
    arguments = parser.parse_args()
    text = json.dumps(measure(arguments.shared, arguments.lists, arguments.policies, arguments.seeds), indent=2)
    if arguments.output:
        arguments.output.write_text(text + "\n")
    else:
        print(text)


if __name__ == "__main__":
    main()
