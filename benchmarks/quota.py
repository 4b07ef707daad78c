"""What quota adds to the CPU cost of a placed pod, on one worker and on eight that serve different queues.

The same pods go to two clusters, of which one has 1,000 ClusterQueues. Blocks of calls alternate between the two, so a
machine whose speed drifts treats them alike.

python -m benchmarks.quota [--workers 1 8] [--workload plain]
"""

import argparse
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from benchmarks.outside import harness, workloads
from tests.support.queues import KUEUE, a_flavor, kueue

QUEUES, QUEUES_PER_COHORT = 1000, 10
RESOURCES = ("cpu", "memory", "deviceclass.resource.kubernetes.io/gpu")
BLOCKS = 8
CALLS_PER_BLOCK = {1: 200, 64: 8}
"""By the number of pods in a call."""


def queues():
    """One tree of cohorts. Every team has a namespace and a queue, and stays within its own quota."""
    quotas = [{"name": name, "nominalQuota": "1Ti" if name == "memory" else 1000} for name in RESOURCES]
    groups = [{"coveredResources": RESOURCES, "flavors": [{"name": "any", "resources": quotas}]}]
    yield a_flavor("any", nodeLabels={})
    for number in range(QUEUES // QUEUES_PER_COHORT):
        yield kueue("Cohort", f"department-{number}", parentName="company")
    for number in range(QUEUES):
        team, cohort = f"team-{number}", f"department-{number // QUEUES_PER_COHORT}"
        yield kueue("ClusterQueue", team, namespaceSelector={}, cohortName=cohort, resourceGroups=groups)
        yield kueue("LocalQueue", "jobs", team, clusterQueue=team)


def demand(jobs, team, suffix):
    """The jobs as one team's, under names that no other block has."""
    objects = []
    for *claims, pod in jobs:
        metadata = {"namespace": f"team-{team}", "name": pod["metadata"]["name"] + suffix}
        uses = {"resourceClaims": [{"name": "gpu", "resourceClaimName": metadata["name"]}]} if claims else {}
        labels = pod["metadata"]["labels"] | {KUEUE + "queue-name": "jobs"}
        objects += [claim | {"metadata": metadata} for claim in claims]
        objects.append(pod | {"metadata": metadata | {"labels": labels}, "spec": pod["spec"] | uses})
    return {"manifests": harness.manifests(objects)}


def run_block(servers, clients, cluster, demands):
    """Each worker has one caller. Returns the CPU seconds of the workers and Redis, and then frees the room."""
    requests = [clients[0].message("Reserve", cluster=cluster, demand=each) for each in demands]

    def send(index):
        reserve = clients[index].stub("Reserve")
        return [reserve(request, timeout=120) for request in requests[index :: len(clients)]]

    def cpu_seconds():
        # Following the other workers' commits is part of the cost.
        for client in clients:
            client.call("Describe", cluster=cluster)
        return sum(server.usage().cpu_seconds for server in servers)

    before = cpu_seconds()
    with ThreadPoolExecutor(len(clients)) as pool:
        decisions = [each for replies in pool.map(send, range(len(clients))) for r in replies for each in r.decisions]
    spent = cpu_seconds() - before
    assert all(each.node for each in decisions), next(each.message for each in decisions if not each.node)
    pods = [{"kind": "Pod", "namespace": each.pod.namespace, "name": each.pod.name} for each in decisions]
    clients[0].call("Delete", cluster=cluster, objects=pods)
    return spent


def measure(workload, workers):
    with ExitStack() as stack:
        store = stack.enter_context(harness.redis())
        servers = [stack.enter_context(harness.worker(store)) for _ in range(workers)]
        clients = [harness.ReflectionClient(server.address) for server in servers]
        clients[0].apply("without", workload.cluster)
        clients[0].apply("with", [*workload.cluster, *queues()])
        rng = random.Random(1)
        for size, calls in CALLS_PER_BLOCK.items():
            spent = Counter()
            # The first block only warms the workers up.
            for block in range(BLOCKS + 1):
                teams = [rng.randrange(QUEUES // workers) * workers + call % workers for call in range(calls)]
                jobs = rng.sample(workload.jobs, size * calls)
                demands = [demand(jobs[at::calls], team, f"-{size}-{block}") for at, team in enumerate(teams)]
                for cluster in ("without", "with") if block % 2 else ("with", "without"):
                    seconds = run_block([store, *servers], clients, cluster, demands)
                    spent[cluster] += seconds if block else 0
            without, with_queues = (1000 * spent[name] / (BLOCKS * calls * size) for name in ("without", "with"))
            print(
                f"| {size} | {workers} | {without:.2f} | {with_queues:.2f} | {with_queues / without:.2f} |", flush=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--workload", choices=["plain", "devices"], default="plain")
    options = parser.parse_args()
    workload = workloads.WORKLOADS[options.workload](random.Random(1), 1)
    print("| Pods per call | Workers | No queues, ms | 1,000 queues, ms | Ratio |")
    for workers in options.workers:
        measure(workload, workers)


if __name__ == "__main__":
    main()
