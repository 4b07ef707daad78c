"""`moorage scale-up`, on the example dump with no server."""

import json

import pytest
from click.testing import CliRunner

from moorage_cli import main
from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"
TEMPLATES = ["-t", EXAMPLES / "templates.yaml"]
TOO_BIG = ["-f", EXAMPLES / "too-big.yaml"]


def run(*arguments, text=None):
    words = ["scale-up", "--cluster-file", EXAMPLES / "cluster.yaml", *arguments]
    return CliRunner().invoke(main, list(map(str, words)), input=text)


def test_the_table_has_the_nodes_the_cost_and_the_pods():
    result = run(*TEMPLATES, *TOO_BIG)
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.exit_code == 0
    assert lines[:2] == ["Add 1 node: 1 of gpu-8.", "The cost is 26, and the lower bound is 26."]
    assert lines[4].startswith("gpu-8-1 gpu-8 26 1 example.com/rack In (rack-b, rack-c)")
    assert lines[7].startswith("ml/pretrain placed gpu-8-1")


def test_json_has_the_manifests_for_the_clusters_pending_pod():
    (node,) = json.loads(run("--copy", "gpu-a1=3.5", "-o", "json").stdout)["nodes"]
    assert (node["name"], node["price"], node["pods"][0]["name"]) == ("gpu-a1-1", 3.5, "finetune")
    assert [json.loads(each["text"])["kind"] for each in node["manifests"]] == ["Node", "ResourceSlice"]


def test_a_pod_that_no_template_takes_is_explained_and_exits_with_one():
    result = run("-t", "-", *TOO_BIG, text="[{copy: gpu-a1}, {copy: cpu-b3}]")
    assert result.exit_code == 1
    assert result.stdout.startswith("Add no nodes.\nThat leaves 1 pod without a place.\n")
    assert "No new node helps ml/pretrain:\n  gpu-a1\n" in result.stdout
    assert "\n  cpu-b3\n" in result.stdout


BAD = {
    "no template": ([], None, "Give at least one template"),
    "a price": (["--copy", "gpu-a1=cheap"], None, "write NODE or NODE=PRICE"),
    "not a mapping": (["-t", "-"], "- gpu-a1", "standard input: document 1 is a bare str, not an object"),
    "a Node in place of a template": (["-t", "-"], "kind: Node", "put a Node and its slices under `manifests`"),
    "a new domain without its size": (["--new-domain", "rack"], None, "write LABEL=NODES"),
    "a misspelt level": (["--copy", "gpu-a1", "--new-domain", "rack=4"], None, "did you mean example.com/rack?"),
    "a misspelt field": (["-t", "-"], "{name: a, capcity: {}}", "no field 'capcity'; did you mean `capacity`?"),
    "a misspelt pool": (["-t", "-"], "{apiVersion: karpenter.sh/v1, kind: Nodepool}", "write `kind: NodePool`"),
    "a pool without a kind": (["-t", "-"], "apiVersion: karpenter.sh/v1", "write `kind: NodePool`"),
    "an empty file beside others": (["-t", "-", *TEMPLATES], "", "standard input: there is no template"),
    "a gang without pods": (["--gang", *TEMPLATES], None, "give the pods"),
}


@pytest.mark.parametrize(("arguments", "text", "expected"), BAD.values(), ids=BAD.keys())
def test_bad_input(arguments, text, expected):
    result = run(*arguments, text=text)
    assert result.exit_code == 2
    assert expected in result.stderr


def test_a_named_pod_gets_a_new_rack():
    result = run("ml/finetune", "--copy", "gpu-a1", "--new-domain", "example.com/rack=4")
    assert "This makes 1 new domain of example.com/rack: new-rack-1." in result.stdout


def test_a_node_pool_in_the_dump_is_said_to_belong_among_the_templates():
    pool = "{apiVersion: karpenter.sh/v1, kind: NodePool, metadata: {name: gpu}}"
    result = run("--cluster-file", "-", *TEMPLATES, text=pool)
    assert "Skipped NodePool gpu: only scale-up reads its kind, and only among the templates" in result.stderr
