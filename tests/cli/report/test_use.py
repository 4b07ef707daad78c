"""GPU use by namespace, queue, workload and model, as `top` prints it and the report draws it."""

import json
from collections import Counter

import msgspec
import pytest

from examples import fleet
from tests.cli.report.clusters import facts_of, gpu_pod, load_teams
from tests.cli.report.test_top import rows
from tests.support.objects import a_claim, a_class, a_node, a_slice, allocated, gpus

COLUMNS = "GPUS OF ALL RESERVED PODS NODES PENDING PODS"
TABLES = {
    "namespace": [f"NAMESPACE {COLUMNS}", "ml 4 17% 2 2 2", "web 2 8% 1 2 2"],
    "queue": [f"QUEUE {COLUMNS}", "research 4 17% 2 2 2", "(no queue) 2 8% 1 2 2"],
    "workload -n web": [
        "WORKLOAD GPUS OF ALL RESERVED PODS NODES",
        "Job web/search 1 4% 1 1 1",
        "Pod web/chat 1 4% 1 1",
    ],
    "model": ["MODEL GPUS GPU USE USED FREE WHOLE FREE NODES", "H100 16 31% 5 11 2", "L4 8 12% 1 3 0"],
    "queue -n system": ["No GPU is in use."],
    "namespace --node b1-r2-a": ["NAMESPACE GPUS OF ALL PODS NODES", "ml 2 50% 1 1"],
}


@pytest.mark.parametrize(("options", "table"), TABLES.items(), ids=TABLES)
def test_top_adds_up_use(client, run, options, table):
    load_teams(client)
    client.reserve([gpu_pod("search-0", 1, "search", namespace="web")], nodes="b2-r1-a")
    assert [*rows(run("top", "--by", *options.split()).stdout)[3:], ""][: len(table) + 1] == [*table, ""]


def test_shares_and_partitions_count_as_their_part_of_a_gpu_in_top_and_in_the_report(client, run):
    objects, expected = list(fleet.objects(racks=6, nodes=2)), Counter()
    for each in objects:
        namespace = each["metadata"].get("namespace")
        if each["kind"] == "ResourceClaim":
            asked = each["spec"]["devices"]["requests"][0]["exactly"]
            memory = asked.get("capacity", {}).get("requests", {}).get("memory")
            whole = {"share": 48, "mig": 80}.get(asked["deviceClassName"])
            expected[namespace] += int(memory.removesuffix("Gi")) / whole if memory else asked["count"]
        elif each["kind"] == "Pod":
            expected[namespace] += int(each["spec"]["containers"][0]["resources"]["limits"].get("nvidia.com/gpu", 0))
    client.apply(objects)
    shown, facts = json.loads(run("top", "-o", "json").stdout), facts_of(client)
    assert {row["name"]: row["gpus"] for row in shown["use"]["namespace"]} == pytest.approx(expected, abs=0.01)
    assert shown["use"] == msgspec.to_builtins({**facts.use, "model": facts.models})
    for table in shown["use"].values():
        assert sum(row["gpus"] for row in table) == pytest.approx(shown["gpus"]["used"], abs=0.01)


def test_a_claim_without_a_pod_has_a_row_so_that_the_rows_add_up(client):
    client.apply([a_node("n"), a_class(), a_slice("n", gpus(2)), a_claim("left", status=allocated("n", "gpu-0"))])
    assert [(row.name, row.gpus) for row in facts_of(client).use["workload"]] == [("(no pod)", 1)]
