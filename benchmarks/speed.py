"""CPU a pod beside a real kube-scheduler, and the same when no two requests are alike."""

import copy
import random

from benchmarks.outside import peer, race
from benchmarks.outside.workloads import DRIVER, WORKLOADS, Workload


def beside_kube_scheduler(scale=1.0):
    results = {}
    for name, make in WORKLOADS.items():
        work = make(random.Random(1), scale)
        results[name] = {"64": race.run(work, 64), "1": race.run(work, 1), "kube-scheduler": peer.run(work)}
    return results


def when_pods_differ(scale=1.0):
    results = {}
    for name, make in WORKLOADS.items():
        work = make(random.Random(1), scale)
        results[name] = {
            batch: {"repeated": race.run(work, int(batch)), "distinct": race.run(made_distinct(work), int(batch))}
            for batch in ("64", "1")
        }
    return results


def made_distinct(work):
    """Every pod has its own requests, label and toleration, and every claim its own request name and selector text."""
    jobs = copy.deepcopy(work.jobs)
    for number, (*claims, pod) in enumerate(jobs):
        requests = pod["spec"]["containers"][0]["resources"]["requests"]
        requests["cpu"] = f"{250 + number * 7919 % 1750}m"
        requests["memory"] = f"{2**20 + number * 101}Ki"
        pod["metadata"]["labels"]["instance"] = str(number)
        pod["spec"]["tolerations"] = [{"key": f"example.com/job-{number}", "operator": "Exists"}]
        for claim in claims:
            (request,) = claim["spec"]["devices"]["requests"]
            request["name"] = f"gpu-{number}"
            cel = request["exactly"]["selectors"][0]["cel"]
            if "quantity" in cel["expression"]:
                before, _, after = cel["expression"].partition('Gi")')
                start, _, size = before.rpartition('"')
                cel["expression"] = f'{start}"{int(size) * 2**20 - number}Ki"){after}'
            else:
                cel["expression"] = cel["expression"].replace(' == "', f' in ["other-{number}", "') + "]"
            assert DRIVER in cel["expression"]
    return Workload(work.cluster, jobs, work.gates)
