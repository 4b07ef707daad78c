"""How long a gang of eight-GPU pods takes to place inside one rack, through a real worker.

python benchmarks/gang.py [--nodes 5000] [--members 64] [--store redis://127.0.0.1:6379]
"""

import argparse
import statistics
import sys
import time
import uuid
from pathlib import Path

from moorage import Client

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.objects import a_class, a_node, a_pod, a_request, a_slice, a_template, gpus
from tests.support.workers import WorkerProcess

RACK = "example.com/rack"
GPUS = 8
ROUNDS = 5


def cluster(nodes, rack_size):
    yield a_class()
    yield a_template("whole-node", a_request(count=GPUS))
    for index in range(nodes):
        name = f"node-{index}"
        yield a_node(name, "128", "1Ti", labels={RACK: f"rack-{index // rack_size}"})
        yield a_slice(name, gpus(GPUS, model="h100"))


def reserve(client, members, fits):
    """Milliseconds, as the caller sees them."""
    claims = [{"name": "gpus", "resourceClaimTemplateName": "whole-node"}]
    job = uuid.uuid4().hex[:8]
    pods = [a_pod(f"job-{job}-{index}", "32", "256Gi", resourceClaims=claims) for index in range(members)]
    started = time.perf_counter()
    response = client.reserve(pods, topology_key=RACK, ttl=3600)
    elapsed = 1000 * (time.perf_counter() - started)
    if response.gangs[0].placed != fits:
        raise SystemExit(f"unexpected answer: {response.gangs[0]} {response.decisions[0].message}")
    return elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--members", type=int, default=64)
    parser.add_argument("--store", default="memory")
    options = parser.parse_args()
    rack_size = options.members + options.members // 8
    gangs = options.nodes // rack_size + (options.nodes % rack_size >= options.members)
    if gangs < 2:
        parser.error("the cluster needs room for two gangs; raise --nodes or lower --members")
    with WorkerProcess(options.store) as worker, Client(worker.address, cluster=f"gang-{uuid.uuid4().hex}") as client:
        client.apply(list(cluster(options.nodes, rack_size)))
        placed = [reserve(client, options.members, fits=True) for _ in range(gangs)]
        refused = [reserve(client, options.members, fits=False) for _ in range(ROUNDS)]
    print(f"Gangs of {options.members} pods with {GPUS} GPUs each, on {options.nodes:,} nodes in racks of {rack_size}")
    print(f"first call       {placed[0]:6.0f} ms")
    for label, times in ((f"next {gangs - 1}", placed[1:]), ("refused, full", refused)):
        print(f"{label:16} {statistics.median(times):6.0f} ms median, {max(times):.0f} ms at most")


if __name__ == "__main__":
    main()
