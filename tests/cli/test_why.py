import re

import pytest

from tests.support.objects import a_node, a_pod, manifest


def test_a_pending_pod_gets_the_funnel_and_the_nearest_misses(run):
    text = run("why ml/finetune", code=1).stdout
    assert text.startswith("ml/finetune does not fit on any of 5 nodes.")
    steps = re.findall(r"^ +(\d) +[█░]{16} +(\d)  (.*)", text, re.MULTILINE)
    assert (sum(int(nodes) for nodes, _, _ in steps), steps[-1][1]) == (5, "0")
    assert {("2", "lack label pool=gpu"), ("1", "has too little memory")} <= {(nodes, why) for nodes, _, why in steps}
    assert re.search(r"\(32Gi short\)\s+held by ml/cache", text)
    assert re.search(
        r"4 .* on the node\s+2 .* free\s+1 .* meeting the constraints +1 short\s+held by ml/notebook-0", text
    )


def test_one_node_lists_every_rule_that_fails_there(run):
    text = run("why -f - --node gpu-b1", objects=a_pod("a", cpu="65", nodeSelector={"pool": "x"}), code=1).stdout
    assert text.startswith("default/a does not fit on gpu-b1: 3 rules fail.")
    assert all(word in text for word in ("maintenance", "pool=x", "(1 short)"))


def test_a_pod_that_fits_now_gets_its_node_and_devices(run):
    run("delete pod ml/cache")
    text = run("why finetune -n ml").stdout
    assert text.startswith("ml/finetune fits now, on gpu-a2.")
    assert "gpu.example.com/gpu-a2/gpu-1" in text


def test_a_pod_that_is_not_waiting_is_said_to_be_so(run, data):
    assert "it is bound to gpu-a2" in run("why ml/cache").stdout
    run("apply -f -", objects=[a_pod("done", phase="Succeeded"), a_pod("held")])
    assert "it has finished" in run("why done").stdout
    made = data("reserve -f - --owner me", objects=a_pod("held"))
    assert f"by reservation {made['reservationId']} of me, leased until" in run("why held").stdout


def test_a_cause_that_is_about_the_pod_needs_no_funnel(run):
    text = run("why -f -", objects=a_pod("a", claims=["absent"]), code=1).stdout
    assert "default/absent" in text
    assert "NODES" not in text


def test_without_a_pod_each_pending_one_is_judged_alone(run, data):
    assert run("why", code=1).stdout == run("why ml/finetune", code=1).stdout
    assert run("why -n other").stdout == "No pod is pending in other.\n"
    run("apply -f -", objects=[a_pod(name, cpu="32", nodeSelector={"pool": "general"}) for name in "ab"])
    assert [(each["pod"]["name"], each["node"]) for each in data("why", code=1)["decisions"]] == [
        ("a", "cpu-b3"),
        ("b", "cpu-b3"),
        ("finetune", ""),
    ]
    assert re.search(r"ml/finetune +does not fit +5 nodes: ", run("why", code=1).stdout)


def test_a_member_of_a_pod_group_is_judged_with_the_others(run):
    spec = {"schedulingPolicy": {"gang": {"minCount": 2}}}
    group = manifest("scheduling.k8s.io/v1alpha2", "PodGroup", "g", "default", spec=spec)
    run("apply -f -", objects=[group, *(a_pod(name, schedulingGroup={"podGroupName": "g"}) for name in "ab")])
    assert "The gang default/g fits: 2 pods" in run("why b").stdout


def test_replicas_that_are_refused_alike_are_explained_once(run):
    text = run("why -f -", objects=[a_pod(name, cpu="999") for name in "abc"], code=1).stdout
    assert text.count("Nearest misses") == 1
    assert "The same goes for default/b, default/c." in text


def test_a_long_funnel_is_cut_short_and_still_adds_up(run):
    nodes = [a_node(f"t{index}", taints=[{"key": f"k{index}", "effect": "NoSchedule"}]) for index in range(30)]
    run("apply -f -", objects=nodes)
    steps = re.findall(r"^ +(\d+) +[█░]{16} +\d+  ", run("why ml/finetune", code=1).stdout, re.MULTILINE)
    assert len(steps) <= 12
    assert sum(map(int, steps)) == 35


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("why finetune", "did you mean ml/finetune?"),
        ("why ml/fintune", "did you mean ml/finetune?"),
        ("why ml/finetune --node gpu-a", "did you mean gpu-a"),
        ("why zzz", "lists the pending ones"),
    ],
)
def test_a_wrong_name_gets_a_hint(run, words, hint):
    assert hint in run(words, code=2).stderr
