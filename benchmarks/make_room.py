"""The CPU time that MakeRoom takes to free 64 whole nodes, on a fragmented cluster whose GPUs are 80% used.

Usage: python -m benchmarks.make_room [--nodes 5000] [--gang 64] [--devices plugin|dra]
"""

import argparse
import random

from benchmarks.outside.harness import cpu_seconds
from moorage import Client
from moorage.v1.verdict_pb2 import VERDICT_POSSIBLE
from tests.support.objects import a_class, a_node, a_request, a_slice, a_template, allocated, gpus
from tests.support.plans import from_template, made_for, running
from tests.support.workers import WorkerProcess

BLOCK, RACK, GPU = "example.com/block", "example.com/rack", "nvidia.com/gpu"
NODES_PER_BLOCK, NODES_PER_RACK, GPUS, CPUS = 512, 32, 8, 96
SIZES = (1, 1, 1, 1, 2, 2, 2, 4, 4, 8)
USED, PROTECTED, KEPT_IN_RACK = 0.8, 0.05, 0.1


def gpu_pod(name, node, size, cpus, dra, **more):
    asks = from_template(f"gpus-{size}") if dra else {"resources": {GPU: str(size)}}
    return running(name, node, str(cpus), **asks, **more)


def cluster(nodes, dra):
    """Every node is filled with pods of random sizes, and a fifth of the pods then end."""
    rng = random.Random(1)
    if dra:
        yield from (a_class(), *(a_template(f"gpus-{size}", a_request(count=size)) for size in set(SIZES)))
    for index in range(nodes):
        node, rack, taken = f"node-{index}", f"rack-{index // NODES_PER_RACK}", 0
        labels = {BLOCK: f"block-{index // NODES_PER_BLOCK}", RACK: rack}
        yield a_node(node, str(CPUS), "1Ti", labels=labels, resources=None if dra else {GPU: str(GPUS)})
        if dra:
            yield a_slice(node, gpus(GPUS))
        while taken < GPUS:
            size = rng.choice([each for each in SIZES if taken + each <= GPUS])
            name, devices = f"{node}-{taken}", [f"gpu-{taken + each}" for each in range(size)]
            taken += size
            if rng.random() >= USED:
                continue
            more = {"nodeSelector": {RACK: rack}} if rng.random() < KEPT_IN_RACK else {}
            if rng.random() < PROTECTED:
                more["annotations"] = {"karpenter.sh/do-not-disrupt": "true"}
            yield gpu_pod(name, node, size, size * rng.choice([4, 8, 12]), dra, **more)
            if dra:
                yield made_for(name, allocated(node, *devices), a_request(count=size))


def measure(nodes, members, dra):
    gang = [gpu_pod(f"job-{rank}", None, GPUS, CPUS // 2, dra) for rank in range(members)]
    questions = (
        ("A gang in one block, as the worker's first call", {"manifests": gang, "topology_key": BLOCK}),
        ("A gang in one block", {"manifests": gang, "topology_key": BLOCK}),
        ("Empty nodes in one block", {"whole_nodes": members, "topology_key": BLOCK}),
    )
    with WorkerProcess("memory") as worker, Client(worker.address, timeout=600) as client:
        client.apply(list(cluster(nodes, dra)))
        for label, question in questions:
            before = cpu_seconds(worker.popen.pid)
            plan = client.make_room(**question)
            cpu = cpu_seconds(worker.popen.pid) - before
            assert plan.verdict == VERDICT_POSSIBLE, plan.message
            figures = f"{len(plan.moves)} | {plan.disturbed_gpus:g} | {plan.gpus_lower_bound:g} | {cpu:.1f}"
            print(f"| {'DRA' if dra else 'Device plugin'} | {label} | {figures} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--gang", type=int, default=64, help="how many whole nodes to free")
    parser.add_argument("--devices", choices=["plugin", "dra"], help="how the nodes offer GPUs; default: both")
    given = parser.parse_args()
    print("| GPUs from | Room for | Moves | GPUs moved | Lower bound | Worker CPU, s |\n|---|---|--:|--:|--:|--:|")
    for devices in [given.devices] if given.devices else ["plugin", "dra"]:
        measure(given.nodes, given.gang, devices == "dra")


if __name__ == "__main__":
    main()
