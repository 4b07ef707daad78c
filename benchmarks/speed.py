"""Two benchmarks of the CPU time that placing a pod takes.

`race` compares Moorage with a real kube-scheduler. `distinct` measures Moorage again with pods that all differ, so that
its caches do not help. Both send 64 pods per call, and then 1.
"""

import copy
import random

from benchmarks.outside import kube_scheduler, moorage_worker
from benchmarks.outside.workloads import DRIVER, WORKLOADS, Workload


def beside_kube_scheduler(scale=1.0):
    results = {}
    for name, make in WORKLOADS.items():
        workload = make(random.Random(1), scale)
        results[name] = {
            "64": moorage_worker.run(workload, 64),
            "1": moorage_worker.run(workload, 1),
            "kube-scheduler": kube_scheduler.run(workload),
        }
    return results


def when_pods_differ(scale=1.0):
    results = {}
    for name, make in WORKLOADS.items():
        workload = make(random.Random(1), scale)
        results[name] = {
            batch: {
                "repeated": moorage_worker.run(workload, int(batch)),
                "distinct": moorage_worker.run(made_distinct(workload), int(batch)),
            }
            for batch in ("64", "1")
        }
    return results


def made_distinct(workload):
    """Every pod has its own requests, label and toleration, and every claim its own request name and selector text."""
    jobs = copy.deepcopy(workload.jobs)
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
            # Change the selector's text without changing which devices it matches.
            if "quantity" in cel["expression"]:
                before, _, after = cel["expression"].partition('Gi")')
                start, _, size = before.rpartition('"')
                cel["expression"] = f'{start}"{int(size) * 2**20 - number}Ki"){after}'
            else:
                cel["expression"] = cel["expression"].replace(' == "', f' in ["other-{number}", "') + "]"
            assert DRIVER in cel["expression"]
    return Workload(workload.cluster, jobs, workload.feature_gates)
