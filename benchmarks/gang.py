"""The CPU time that Reserve takes for a gang of eight-GPU DRA pods in slices, on a cluster that is 70% full.

python benchmarks/gang.py [--nodes 5000] [--rounds 10]
"""

import argparse
import random
import statistics
import sys
import time
from pathlib import Path

from moorage import Client, Unavailable

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.outside import harness
from tests.support.objects import (
    HOSTNAME,
    a_claim,
    a_class,
    a_node,
    a_pod,
    a_request,
    a_slice,
    a_template,
    allocated,
    gpus,
    manifest,
)
from tests.support.processes import wait_until

BLOCK, RACK = "example.com/block", "example.com/rack"
NODES_PER_BLOCK, NODES_PER_RACK, GPUS = 512, 32, 8
FULL = 0.7
SLICES = {"slice_size": 4, "slice_level": RACK}
GANGS = (
    ("64 pods in one block", 64, {"required_level": BLOCK, **SLICES}),
    ("1,024 pods, fewest blocks and racks", 1024, {"preferred_level": RACK, **SLICES}),
    ("256 pods in one block", 256, {"required_level": BLOCK, **SLICES}),
)


def cluster(nodes):
    levels = [{"nodeLabel": label} for label in (BLOCK, RACK, HOSTNAME)]
    yield manifest("kueue.x-k8s.io/v1beta2", "Topology", "default", spec={"levels": levels})
    yield a_class()
    yield a_template("whole-node", a_request(count=GPUS))
    busy = set(random.Random(1).sample(range(nodes), round(FULL * nodes)))
    for index in range(nodes):
        name = f"node-{index}"
        labels = {BLOCK: f"block-{index // NODES_PER_BLOCK}", RACK: f"rack-{index // NODES_PER_RACK}"}
        yield a_node(name, "128", "1Ti", labels=labels)
        yield a_slice(name, gpus(GPUS, model="h100"))
        if index in busy:
            status = allocated(name, *(f"gpu-{each}" for each in range(GPUS)))
            yield a_claim(f"running-{index}", a_request(count=GPUS), status=status)
            yield a_pod(f"running-{index}", "32", "256Gi", claims=[f"running-{index}"], nodeName=name)


def reserve(client, servers, job, members, options):
    """The gang's outcome, each server's CPU time and the caller's wait, in ms. The gang is then released."""
    claims = [{"name": "gpus", "resourceClaimTemplateName": "whole-node"}]
    pods = [a_pod(f"{job}-{index}", "32", "256Gi", resourceClaims=claims) for index in range(members)]
    before, started = [server.usage().cpu_seconds for server in servers], time.perf_counter()
    response = client.reserve(pods, ttl=3600, **options)
    waited = time.perf_counter() - started
    cpu = [server.usage().cpu_seconds - start for server, start in zip(servers, before, strict=True)]
    if response.reservation_id:
        client.release(response.reservation_id)
    return response.gangs[0], [1000 * seconds for seconds in (*cpu, waited)]


def describe(gang):
    if not gang.placed:
        return f"refused: {gang.fitted} fit"
    blocks, racks, _ = (each.count for each in gang.domains_used)
    return f"{racks} racks in {blocks} block{'s' * (blocks > 1)}{', proven best' * gang.proven_best}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    with harness.redis() as store, harness.worker(store) as worker, Client(worker.address) as client:
        wait_until(client.snapshot, "the worker to start", ignoring=Unavailable)
        client.apply(list(cluster(arguments.nodes)))
        print("| Gang | Result | Worker CPU, ms | Redis CPU, ms | Wall time, ms |\n|---|---|--:|--:|--:|")
        calls = [(f"The first call: {GANGS[0][0]}", *GANGS[0][1:], 1), *((*each, arguments.rounds) for each in GANGS)]
        for label, members, options, rounds in calls:
            results = [reserve(client, (worker, store), f"job-{each}", members, options) for each in range(rounds)]
            # CPU time is counted in ticks of 10 ms, so a mean is more exact than a median.
            means = map(statistics.mean, zip(*(times for _, times in results), strict=True))
            print(f"| {label} | {describe(results[-1][0])} | {' | '.join(f'{mean:.0f}' for mean in means)} |")


if __name__ == "__main__":
    main()
