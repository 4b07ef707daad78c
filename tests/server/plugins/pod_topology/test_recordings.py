"""The recorded decisions that depend only on pod affinity, topology spread, node selection and taints."""

import pytest

from moorage_server.manifests import read_object
from moorage_server.model.node_selection import matches_node_constraints
from moorage_server.model.taints import untolerated
from tests.support.shared import shared_cases
from tests.support.topology import TopologyCluster


def is_counted(document):
    if document["kind"] == "Pod":
        return document["spec"].get("nodeName") and not read_object(document).finished
    return document["kind"] in ("Node", "Namespace")


def admits(cluster, name, pod):
    node = cluster.nodes.by_name[name].existing
    return (
        matches_node_constraints(pod.node_constraints, node)
        and not node.unschedulable
        and not untolerated(node.taints, pod.node_constraints.tolerations)
    )


@pytest.mark.shared
@pytest.mark.parametrize("family", ["affinity", "spread"])
def test_feasible_nodes_are_those_of_kube_scheduler(family):
    for case in shared_cases("scheduler", f"{family}.jsonl.gz"):
        cluster = TopologyCluster(*filter(is_counted, case["objects"]))
        for index, step in enumerate(case["steps"]):
            if "delete" in step:
                if (key := "{namespace}/{name}".format(**step["delete"])) in cluster.manifests["Pod"]:
                    cluster.delete("Pod", key)
                continue
            pod = read_object(step["pod"])
            feasible = sorted(name for name in cluster.feasible(step["pod"]) if admits(cluster, name, pod))
            assert feasible == step["feasible"], f"{case['name']}, step {index}"
            if step["node"]:
                cluster.put({**step["pod"], "spec": {**step["pod"]["spec"], "nodeName": step["node"]}})
