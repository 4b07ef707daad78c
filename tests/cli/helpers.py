from tests.support.objects import a_node, a_pod, manifest

NODES = [a_node(name) for name in ("n0", "n1")]


def a_job(name, pods, cpu="8", namespace="ml", **spec):
    template = {"spec": {**a_pod("x", cpu=cpu)["spec"], "restartPolicy": "Never"}}
    return manifest("batch/v1", "Job", name, namespace, spec={"parallelism": pods, "template": template, **spec})


def owned_pod(name, api_version, kind, owner, **fields):
    pod = a_pod(name, namespace="ml", **fields)
    reference = {"apiVersion": api_version, "kind": kind, "name": owner, "uid": "u", "controller": True}
    pod["metadata"]["ownerReferences"] = [reference]
    return pod
