"""What the report finds out from a real worker."""

import json
import re
import subprocess
import sys

import pytest

from examples import fleet
from moorage_cli.gpus import gpus_of
from moorage_cli.report import pending
from tests.cli.report.clusters import RACK, facts_of, load_every_gpu_state
from tests.support.objects import (
    a_claim,
    a_class,
    a_device,
    a_node,
    a_pod,
    a_slice,
    a_template,
    allocated,
    gpus,
    manifest,
)


def states(facts):
    hosts = [*(host for rack in facts.racks for host in rack.hosts), *facts.pools]
    return {host.name: [(gpu.state, gpu.used) for group in host.groups for gpu in group.gpus] for host in hosts}


def test_every_gpu_has_its_state_and_its_rack(client):
    load_every_gpu_state(client)
    facts = facts_of(client)
    assert [(rack.name, len(rack.hosts), rack.nodes_without_gpus) for rack in facts.racks] == [
        ("rack-2", 2, 1),
        ("rack-10", 1, 0),
        ("", 1, 0),
    ]
    assert states(facts) == {
        "shared": [("shared", 0.75)],
        "whole": [("taken", 1), ("taken", 1), ("free", 0), ("unusable", 0)],
        "split": [("split", 0.5)],
        "plugin": [("taken", 1), ("taken", 1), ("free", 0)],
        "fabric": [("free", 0), ("free", 0)],
    }
    assert facts.kinds == ["gpu.example.com", "nvidia.com/gpu"]


def test_the_map_and_headroom_agree_on_how_much_is_unused(client):
    client.apply(list(fleet.objects(racks=6, nodes=2)))
    facts, rooms = facts_of(client), client.headroom().gpus
    drawn = [gpu for rack in facts.racks for host in rack.hosts for gpu in gpus_of(host.groups, set(facts.kinds))]
    assert len(drawn) == sum(room.total for room in rooms) == 96
    assert sum(1 - gpu.used for gpu in drawn) == pytest.approx(sum(room.free for room in rooms), abs=0.01)
    assert sum(facts.stranded.values()) == pytest.approx(sum(room.stranded for room in rooms), abs=0.01)


UNUSABLE = {
    "a cordoned node": [a_node("n", unschedulable=True), a_slice("n", gpus(1))],
    "an incomplete pool": [a_node("n"), a_slice("n", gpus(1), slices=2)],
    "a node that is gone": [a_slice("n", gpus(1))],
    "a cordoned device plugin": [a_node("n", resources={"amd.com/gpu": "1"}, unschedulable=True)],
}


@pytest.mark.parametrize("objects", UNUSABLE.values(), ids=UNUSABLE)
def test_a_gpu_that_nobody_can_have_is_not_shown_as_free(client, objects):
    client.apply(objects)
    assert states(facts_of(client)) == {"n": [("unusable", 0)]}


def test_a_pool_that_comes_in_pieces_is_one_pool(client):
    pieces = [[a_device(f"d-{piece}-{index}") for index in range(120)] for piece in range(9)]
    client.apply([a_node("n"), *(a_slice(None, each, name=f"s{at}", slices=9) for at, each in enumerate(pieces))])
    assert [len(pool.groups[0].gpus) for pool in facts_of(client).pools] == [1080]


def test_other_devices_are_not_gpus_unless_they_are_named(client):
    client.apply([a_node("n"), a_slice("n", gpus(1)), a_slice("n", gpus(2), driver="nic.example.com")])
    assert facts_of(client).racks[0].hosts[0].other_devices == ["nic.example.com: 2 of 2 free"]
    assert states(facts_of(client, kinds=["nic.example.com"])) == {"n": [("free", 0)] * 2}


def verdicts(facts):
    return [([name.partition("/")[2] for name in each.pods], each.verdict) for each in facts.pending]


def test_replicas_are_asked_about_once_and_each_pod_is_judged_alone(client):
    def replica(index):
        token = {"name": f"token-{index}", "projected": {"sources": []}}
        labels = {"apps.kubernetes.io/pod-index": str(index)}
        return a_pod(f"web-{index}", cpu="6", labels=labels, hostname=f"web-{index}", volumes=[token])

    client.apply([a_node("n"), *map(replica, (2, 10)), a_pod("other", cpu="7"), a_pod("big", cpu="9")])
    assert verdicts(facts_of(client)) == [(["big"], "refused"), (["web-2", "web-10"], "fits"), (["other"], "fits")]


def test_a_few_pending_pods_among_many_running_ones_are_found(client):
    client.apply([a_node("n"), *(a_pod(f"p{at}", "1m", "1Mi", nodeName="n") for at in range(101))])
    client.apply([a_pod("big", cpu="9"), a_pod("small"), a_pod("small", cpu="9", namespace="other")])
    assert [(each.pods, each.verdict) for each in facts_of(client).pending] == [
        (["default/big"], "refused"),
        (["other/small"], "refused"),
        (["default/small"], "fits"),
    ]


def test_a_pod_whose_mount_needs_a_node_feature_gets_its_own_answer(client):
    pods = [a_pod(name, volumes=[{"name": "v", "emptyDir": {}}]) for name in "ab"]
    pods[1]["spec"]["containers"][0]["volumeMounts"] = [
        {"name": "v", "mountPath": "/v", "bindMountOptions": ["noexec"]}
    ]
    client.apply([a_node("n"), *pods])
    assert verdicts(facts_of(client)) == [(["b"], "refused"), (["a"], "fits")]


def test_a_replica_whose_own_claim_is_allocated_gets_its_own_answer(client):
    pods = [a_pod(name, uid=name, resourceClaims=[{"name": "g", "resourceClaimTemplateName": "t"}]) for name in "ab"]
    claims = [a_claim("a-g", status=allocated("n", "gpu-0")), a_claim("b-g")]
    for pod, claim in zip(pods, claims, strict=True):
        name = pod["metadata"]["name"]
        pod["status"] = {"resourceClaimStatuses": [{"name": "g", "resourceClaimName": f"{name}-g"}]}
        owner = {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": name, "controller": True}
        claim["metadata"]["ownerReferences"] = [owner]
    client.apply([a_node("n"), a_class(), a_slice("n", gpus(1)), a_template("t"), *claims, *pods])
    assert verdicts(facts_of(client)) == [(["b"], "refused"), (["a"], "fits")]


@pytest.mark.parametrize(("cpu", "verdict"), [("4", "fits"), ("5", "refused")])
def test_a_gang_is_judged_together(client, cpu, verdict):
    policy = {"schedulingPolicy": {"gang": {"minCount": 2}}}
    group = manifest("scheduling.k8s.io/v1alpha2", "PodGroup", "g", "default", spec=policy)
    client.apply([a_node("n"), group, *(a_pod(name, cpu=cpu, schedulingGroup={"podGroupName": "g"}) for name in "ab")])
    assert verdicts(facts_of(client)) == [(["a", "b"], verdict)]


def test_pods_past_either_limit_are_listed_as_not_judged(client, run, monkeypatch):
    client.apply([a_node("n"), *(a_pod(f"p{index}", cpu=str(index)) for index in (1, 2, 3))])
    assert verdicts(facts_of(client, pending_limit=1)) == [(["p1"], "fits"), (["p2", "p3"], "unasked")]
    assert "past --pending-limit: 2 pods" in run("report", "-o", "-", "--pending-limit", 1).stderr
    monkeypatch.setattr(pending, "TIME_LIMIT_SECONDS", 0)
    assert verdicts(facts_of(client)) == [(["p1", "p2", "p3"], "unasked")]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--rack-label", "example.com/rak"], "did you mean example.com/rack?"),
        (["--level", f"{RACK},row"], "no node has the label 'row'"),
        (["--topology", "network"], "no topology named 'network'; there are: none"),
        (["--topology", "network", "--level", RACK], "not both"),
        (["--colour-by", "mood"], "'namespace', 'queue', 'workload'"),
        (["--gpu-kind", "tpu"], "no driver or extended resource is named 'tpu'"),
        (["-o", "missing/page.html"], "not a file in a folder that exists"),
        (["--cluster", "unheard-of"], "unheard-of"),
    ],
)
def test_bad_options_are_refused_and_nothing_is_written(client, run, options, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    client.apply([a_node("n", labels={RACK: "a"})])
    assert said in run("report", *options, code=2).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_example_fleet_is_reported_from_standard_input(tmp_path):
    dump = subprocess.run([sys.executable, fleet.__file__], capture_output=True, check=True).stdout
    command = [sys.executable, "-m", "moorage", "report", "--cluster-file", "-"]
    subprocess.run(command, input=dump, cwd=tmp_path, check=True)
    page = (tmp_path / "moorage-report.html").read_text("utf-8")
    facts = json.loads(re.search(r'id="facts">(.*?)</script>', page)[1])
    assert (facts["nodes"], len(facts["racks"])) == (48, 6)
    assert facts["pending"][0]["command"] == "moorage why research/llm-70b-0 --cluster-file DUMP"
