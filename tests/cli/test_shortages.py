"""A refusal names every resource that the nodes lack, in amounts that compare at a glance."""

import json

from tests.support.objects import a_claim, a_class, a_node, a_pod, a_request, a_slice, gpus

GPU = "nvidia.com/gpu"


def summary(run, *objects):
    answer = json.loads(run("why --cluster-file - -o json", objects=objects, code=1).stdout)
    return [(each["subject"], each["nodes"], each["message"]) for each in answer["decisions"][0]["reasons"]]


def test_the_summary_names_each_resource_and_counts_each_node_once(run):
    nodes = [a_node("a"), a_node("b", memory="64Gi"), a_node("c", cpu="64", memory="64Gi")]
    assert summary(run, *nodes, a_pod("p", "16", "48Gi", resources={GPU: "1"})) == [
        ("cpu", 2, f"have too little cpu (also too little memory on 1, too little {GPU})"),
        (GPU, 1, f"have too little {GPU}"),
    ]


def test_the_summary_names_resources_beside_the_pod_limit(run):
    assert summary(run, a_node("a", resources={"pods": "0"}), a_pod("p", "16")) == [
        ("pods", 1, "are at their pod limit (also too little cpu)")
    ]


def test_the_summary_names_devices_that_are_lacking_too(run):
    cluster = [a_class(), a_node("a"), a_slice("a", gpus(1)), a_node("b"), a_slice("b", gpus(2))]
    assert summary(run, *cluster, a_claim("c", a_request("gpu", 2)), a_pod("p", "16", claims=["c"])) == [
        ("cpu", 2, "have too little cpu (also too few suitable devices on 1)")
    ]


def test_a_shortfall_is_in_the_unit_of_the_request(run):
    objects = [a_node("a", "95690m", "1048570000Ki"), a_pod("p", "100", "2500Gi")]
    text = run("why --cluster-file -", objects=objects, code=1).stdout
    assert "cpu: wants 100, 95.69 of 95.69 is free (4.31 short)" in text
    assert "memory: wants 2500Gi, 999.99Gi of 999.99Gi is free (1500.01Gi short)" in text
