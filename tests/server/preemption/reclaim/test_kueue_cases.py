"""The cases of Kueue's preemption tests, through Preempt. They have no nodes, so each flavor gets a large one."""

from itertools import product

import pytest

from moorage.v1.cluster_pb2 import FairSharing
from moorage_server.model.quantity import parse_quantity
from tests.server.preemption.reclaim.kueue_model import Job, Tree
from tests.support.objects import a_node, a_pod
from tests.support.plans import verdict
from tests.support.queues import KUEUE, a_flavor, joint_group, kueue, timestamp
from tests.support.shared import shared_cases

LABELS = {"default": "pool", "premium": "pool", "cheap": "pool", "alpha": "memory", "beta": "memory"}
"""The node label of each flavor. Those of one resource group have the same."""
NODES = ["-".join(each) for each in product(("default", "premium", "cheap"), ("alpha", "beta"))]
NO_QUOTA = joint_group(default={"cpu": 0, "memory": 0})


def pod_of(workload, usage):
    amounts = {each["resource"]: each["quantity"] for each in usage}
    selector = {LABELS[each["flavor"]]: each["flavor"] for each in usage}
    name, labels = workload["name"].replace("_", "-").lower(), {KUEUE + "queue-name": workload["queue"]}
    pod = a_pod(name, amounts.pop("cpu", "0"), amounts.pop("memory", "0"), resources=amounts, labels=labels)
    pod["spec"] |= {"nodeSelector": selector, "priority": workload["priority"]}
    pod["metadata"]["creationTimestamp"] = timestamp(workload.get("created", 0))
    return pod


def running_pod(workload):
    pod = pod_of(workload, workload["usage"])
    pod["spec"]["nodeName"] = next(n for n in NODES if all(each["flavor"] in n for each in workload["usage"]))
    pod["status"] = {"phase": "Running", "startTime": timestamp(workload.get("admitted", 0))}
    if workload.get("evicting"):
        pod["metadata"]["deletionTimestamp"] = timestamp(1)
    return pod


def incoming_pods(workload):
    """A resource that is listed in two flavors is asked for by two pod sets."""
    usage = workload["usage"]
    if len({each["resource"] for each in usage}) == len(usage):
        return [pod_of(workload, usage)]
    return [pod_of(workload | {"name": each["flavor"]}, [each]) for each in usage]


def valid_objects(case):
    """Kueue's tests use names that no API server takes, and leave out a queue's quotas of zero."""
    for each in case["objects"]:
        spec = {
            key: value.replace("_", "-").lower() if key in ("cohortName", "parentName") else value
            for key, value in each["spec"].items()
        }
        name = each["metadata"]["name"].replace("_", "-").lower()
        spec["resourceGroups"] = [group for group in spec.get("resourceGroups", ()) if group["coveredResources"]]
        if each["kind"] == "ClusterQueue":
            spec |= {"namespaceSelector": {}, "resourceGroups": spec["resourceGroups"] or [NO_QUOTA]}
            yield kueue("LocalQueue", name, "default", clusterQueue=name)
        yield kueue(each["kind"], name, **spec)


def job_of(workload):
    usage = {(each["flavor"], each["resource"]): parse_quantity(each["quantity"]).nanos for each in workload["usage"]}
    return Job(workload["name"], workload["queue"], workload["priority"], usage, workload.get("created", 0))


@pytest.mark.shared
@pytest.mark.parametrize(("kind", "count"), [("classic", 36), ("hierarchical", 15), ("fair", 35)])
def test_kueues_cases(cluster, kind, count):
    cases = [case for case in shared_cases("upstream", "quota.jsonl.gz") if case["kind"] == f"{kind}-preemption"]
    assert len(cases) == count
    flavors = [a_flavor(name, nodeLabels={label: name}) for name, label in LABELS.items()]
    nodes = [a_node(n, "999", "999Gi", labels={LABELS[each]: each for each in n.split("-")}) for n in NODES]
    for case in cases:
        for workload in (*case["admitted"], case["incoming"]):
            workload["queue"] = workload["queue"].replace("_", "-").lower()
        objects, strategies = list(valid_objects(case)), case.get("strategies", ())
        client = cluster(*flavors, *nodes, *objects, *map(running_pod, case["admitted"]))
        client.configure(fair_sharing=FairSharing(enabled=bool(strategies), preemption_strategies=strategies))
        plan = client.preempt(incoming_pods(case["incoming"]))
        jobs = {running_pod(each)["metadata"]["name"]: job_of(each) for each in case["admitted"]}
        found, wanted = {jobs[each.pod.name].name: each.reason for each in plan.victims}, case["wantVictims"]
        tree, new, running = Tree(objects, strategies), job_of(case["incoming"]), list(jobs.values())
        assert verdict(plan) == ("POSSIBLE" if wanted or tree.has_quota(new, running) else "BLOCKED"), case["id"]
        assert found == wanted, (case["id"], plan.message)
        # This shows that the model, by which the seeded histories are judged, allows what Kueue does.
        assert not wanted or tree.allows(new, [job for job in running if job.name in wanted], running), case["id"]
