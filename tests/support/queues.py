"""Kueue's objects, with valid defaults."""

from datetime import UTC, datetime, timedelta

from tests.support.objects import a_node, a_pod, manifest

KUEUE = "kueue.x-k8s.io/"
GPU = "example.com/gpu"


def kueue(kind, name, namespace=None, version="v1beta2", **spec):
    return manifest(KUEUE + version, kind, name, namespace, spec=spec)


def a_flavor(name, **spec):
    return kueue("ResourceFlavor", name, **{"nodeLabels": {"pool": name}, **spec})


def group(resource="cpu", **quotas):
    """Each keyword is a flavor, with its nominalQuota, or a tuple of that, its borrowingLimit and its lendingLimit."""
    return joint_group(**{name: {resource: quota} for name, quota in quotas.items()})


def joint_group(**flavors):
    """A group of several resources. Each keyword is a flavor, with the quota of each resource as for `group`."""

    def limits(quota):
        amounts = quota if isinstance(quota, tuple) else (quota,)
        named = zip(("nominalQuota", "borrowingLimit", "lendingLimit"), amounts, strict=False)
        return {field: amount for field, amount in named if amount is not None}

    listed = [
        {"name": name, "resources": [{"name": resource, **limits(quota)} for resource, quota in quotas.items()]}
        for name, quotas in flavors.items()
    ]
    return {"coveredResources": list(next(iter(flavors.values()), ())), "flavors": listed}


def timestamp(seconds):
    return f"{datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%SZ}"


def a_queue(name, *groups, **spec):
    """A ClusterQueue, and a LocalQueue of the same name in the default namespace."""
    spec = {"namespaceSelector": {}, "resourceGroups": list(groups), **spec}
    return [kueue("ClusterQueue", name, **spec), kueue("LocalQueue", name, "default", clusterQueue=name)]


def pool(flavor, nodes=1, cpu="8"):
    return [a_flavor(flavor), *(a_node(f"{flavor}-{n}", cpu, labels={"pool": flavor}) for n in range(nodes))]


def queued(name, cpu="1", queue="team", labels=None, **fields):
    return a_pod(name, cpu, "0", labels={KUEUE + "queue-name": queue, **(labels or {})}, **fields)


def pod_group(name, *cpus, queue="team", total=None, role=None, **fields):
    annotations = {KUEUE + "pod-group-total-count": str(total or len(cpus))}
    annotations |= {KUEUE + "role-hash": role} if role else {}
    labels = {KUEUE + "pod-group-name": name}
    return [
        queued(f"{name}-{role or ''}{n}", cpu, queue, labels, annotations=annotations, **fields)
        for n, cpu in enumerate(cpus)
    ]


def a_workload(owner_kind, admitted="True"):
    workload = kueue("Workload", "w", podSets=[{"name": "main", "count": 2}])
    workload["metadata"]["ownerReferences"] = [{"apiVersion": "x/v1", "kind": owner_kind, "name": "j", "uid": "u"}]
    admission = {"clusterQueue": "team", "podSetAssignments": [{"name": "main"}]}
    return workload | {"status": {"admission": admission, "conditions": [{"type": "Admitted", "status": admitted}]}}
