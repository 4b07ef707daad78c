"""Gangs on the command line: one answer for a gang, whether it or one of its members is named."""

import copy
import json
import re

import pytest

from tests.cli.helpers import a_job, owned_pod
from tests.support.objects import a_node, a_pod, manifest

RACKS = "--cluster-file examples/racks.yaml"
BLOCK, RACK = "example.com/block", "example.com/rack"


def pod_group(api_version, **spec):
    return [manifest(api_version, "PodGroup", "train", "default", spec=spec)]


# Each way to write a gang of three: its objects, and what its pods carry.
CONVENTIONS = {
    "kubernetes": (
        pod_group("scheduling.k8s.io/v1beta1", schedulingPolicy={"gang": {"minCount": 3}}),
        {"schedulingGroup": {"podGroupName": "train"}},
    ),
    "coscheduling": (
        pod_group("scheduling.x-k8s.io/v1alpha1", minMember=3),
        {"labels": {"scheduling.x-k8s.io/pod-group": "train"}},
    ),
    "volcano": (
        pod_group("scheduling.volcano.sh/v1beta1", minMember=3),
        {"annotations": {"scheduling.k8s.io/group-name": "train"}},
    ),
    "kai": (pod_group("scheduling.run.ai/v2alpha2", minMember=3), {"annotations": {"pod-group-name": "train"}}),
    "kueue": (
        [],
        {
            "labels": {"kueue.x-k8s.io/pod-group-name": "train"},
            "annotations": {"kueue.x-k8s.io/pod-group-total-count": "3"},
        },
    ),
    "moorage": ([], {"labels": {"moorage/gang": "train"}, "annotations": {"moorage/gang-size": "3"}}),
}


def pending_gang(convention="moorage"):
    objects, marking = CONVENTIONS[convention]
    return [*objects, *(a_pod(f"train-{index}", cpu="8", **marking) for index in range(3))]


@pytest.mark.slow
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_one_member_is_judged_with_its_whole_gang(two_nodes, convention):
    gang = pending_gang(convention)
    two_nodes("apply -f -", objects=gang)
    text = two_nodes("why train-1", code=1).stdout
    assert text.startswith(
        "default/train-1 waits for its gang.\nThe gang default/train does not fit.\n  2 of 3 members"
    )
    for name in ("train", "podgroup/train", "pg/default/train"):
        assert two_nodes("why", name, code=1).stdout.splitlines()[:2] == text.splitlines()[1:3]
    assert "fits now" not in two_nodes("why train-1 --node n0", code=1).stdout
    assert "fits now" not in two_nodes("why -f -", objects=gang[-1], code=1).stdout
    two_nodes("apply -f -", objects=a_node("n2"))
    assert re.match(
        r"default/train-1 fits now.*The gang default/train fits: 3 pods", two_nodes("why train-1").stdout, re.S
    )


def test_a_member_can_be_judged_by_itself(two_nodes):
    two_nodes("apply -f -", objects=[*pending_gang(), a_node("n2"), a_node("small", cpu="1")])
    assert "does not fit on small: 1 rule fails" in two_nodes("why train-0 --node small", code=1).stdout
    assert "fits on n1 by itself" in two_nodes("why train-0 --node n1").stdout
    two_nodes("delete node n2")
    assert "gang" not in two_nodes("why train-0 --ignore-gang-markings").stdout


def test_the_row_of_a_gang_that_fits_does_not_put_it_all_on_one_node(two_nodes):
    pair = copy.deepcopy(pending_gang()[:2])
    for pod in pair:
        pod["metadata"]["annotations"]["moorage/gang-size"] = "2"
    two_nodes("apply -f -", objects=[*pair, a_pod("web")])
    assert re.search(r"train-0 and 1 more +placed +n\d, \.\.\.", two_nodes("why").stdout)


def test_the_list_of_pending_pods_has_one_row_for_a_gang(two_nodes):
    two_nodes("apply -f -", objects=[*pending_gang(), a_pod("web")])
    rows = two_nodes("why", code=1).stdout.split("\n\n")[0].splitlines()[1:]
    assert [re.split("  +", row)[:2] for row in rows] == [
        ["default/train-0 and 2 more", "does not fit"],
        ["default/web", "placed"],
    ]
    answer = json.loads(two_nodes("why -o json", code=1).stdout)
    assert (len(answer["decisions"]), len(answer["gangs"])) == (4, 1)


def test_the_report_judges_a_gang_together(two_nodes, tmp_path):
    two_nodes("apply -f -", objects=pending_gang("kueue"))
    page = tmp_path / "report.html"
    two_nodes("report -o", page)
    assert re.findall(r'"verdict":"(\w+)"', page.read_text()) == ["refused"]


def test_a_refused_gang_has_one_refusal_and_no_rows(run):
    job = a_job("wide", 4, cpu="60")
    text = run(f"allocate {RACKS} -f - --required-level {RACK}", objects=job, code=1).stdout
    assert (text.count("does not fit"), text.count("held by")) == (1, 1)
    assert "OUTCOME" not in text
    assert re.search(r"block-1/rack-2 +2 +.*too little cpu", text)
    assert "to consider" not in text


def test_a_large_placed_gang_is_summarised(run):
    job = a_job("wide", 1024, cpu="100m")
    job["spec"]["template"]["spec"]["containers"][0]["resources"]["requests"].pop("memory")
    nodes = [a_node(f"n{index}", cpu="64", labels={RACK: f"r{index // 5}"}) for index in range(15)]
    run("apply -f -", objects=nodes)
    text = run(f"allocate -f - --preferred-level {RACK}", objects=job).stdout
    assert text.splitlines()[17:] == [
        "And 1,008 more gang members: see -o json.",
        "",
        "The gang fits: 1,024 pods.",
        f"  Domains used: 2 of {RACK}. This is proven best.",
    ]


def test_the_options_for_levels_and_slices_reach_the_server(run):
    options = f"--topology datacenter --required-level {BLOCK} --slice-size 2 --slice-level {RACK} -o json"
    answer = json.loads(run(f"allocate {RACKS} -f - {options}", objects=a_job("j", 4, cpu="96")).stdout)
    nodes = [decision["node"] for decision in answer["decisions"]]
    assert sorted([sorted(nodes[:2]), sorted(nodes[2:])]) in (
        [["gpu-1", "gpu-2"], ["gpu-3", "gpu-4"]],
        [["gpu-5", "gpu-6"], ["gpu-7", "gpu-8"]],
    )
    assert "use a divisor of 4" in run(f"allocate {RACKS} -f examples/sliced-jobset.yaml --slice-size 3", code=2).stderr


@pytest.mark.parametrize(("workload", "code"), [("sliced-jobset", 0), ("big-job", 1)])
def test_every_command_gives_a_workload_the_same_answer(two_nodes, workload, code):
    two_nodes("apply -f examples/racks.yaml")

    def ask(command, code=code):
        return json.loads(two_nodes(f"{command} -f examples/{workload}.yaml -o json", code=code).stdout)

    assert ask("headroom")["pods"][0]["count"] == 1 - code
    why, *others = (ask(command) for command in ("why", "allocate", "preempt", "reserve"))
    assert all(each["gangs"] == why["gangs"] for each in others)


def test_the_plans_name_the_gang_that_they_break(two_nodes):
    _, marking = CONVENTIONS["moorage"]
    members = [
        owned_pod(f"train-{n}", "batch/v1", "Job", "train", cpu="8", nodeName=f"n{n}", **marking) for n in range(3)
    ]
    two_nodes("apply -f -", objects=[a_node("n2"), *members])
    text = two_nodes("preempt -f -", objects=a_pod("urgent", cpu="8", priority=10)).stdout
    assert re.search(r"^ml/train-\d +job/train +n\d +0 +gang ml/train", text, re.MULTILINE)
    broken = "It breaks gang ml/train, by evicting 1 of its 3 pods."
    assert broken in text
    two_nodes("apply -f -", objects=a_node("n3"))
    assert broken in two_nodes("drain n0").stdout
