"""`moorage check` counts a bound pod as the cluster's Kubernetes release does."""

import pytest

from moorage_server.admin.cluster_records import ClusterRecords
from moorage_server.admin.node_use import count_node_use
from moorage_server.admin.placed_pods import pods_on_nodes
from moorage_server.admin.usage import UsageTotals
from moorage_server.manifests import read_object
from moorage_server.state.records import Settings
from tests.support.objects import a_node, a_pod


@pytest.mark.parametrize(("kubelet", "configured", "excesses"), [(38, 0, 0), (37, 0, 1), (38, 37, 1), (37, 38, 0)])
def test_a_resized_pod_counts_as_in_the_release(kubelet, configured, excesses):
    node, pod = a_node("a", "2"), a_pod("resized", cpu="1", nodeName="a", overhead={"cpu": "1"})
    node["status"]["nodeInfo"] = {"kubeletVersion": f"v1.{kubelet}.0"}
    pod["status"] = {"allocatedResources": {"cpu": "2"}, "resources": {"requests": {"cpu": "2"}}}
    records, usage = ClusterRecords(), UsageTotals()
    for record in (read_object(node), read_object(pod), Settings(kubernetes_minor=configured)):
        records.add(record)
    count_node_use(records, list(pods_on_nodes(records)), usage)
    assert len(list(usage.excesses())) == excesses
