"""Which pods MakeRoom moves, which it leaves alone, and what it says when there is no plan."""

import pytest

from moorage import InvalidArgument
from moorage.v1.drain_pb2 import BlockerCode
from tests.support.answers import devices, outcomes
from tests.support.objects import ZONE, a_node, a_pod, manifest
from tests.support.plan_gangs import KUEUE_TOPOLOGY, RACK, broken, kai, kubernetes, kueue, members, racked
from tests.support.plans import a_budget, moves, running, verdict
from tests.support.queues import KUEUE, a_queue, group, pool, queued
from tests.support.room_model import Case, Node, Place, Pod
from tests.support.volumes import bound_pair

GPU = "nvidia.com/gpu"
PROTECTED = {"karpenter.sh/do-not-disrupt": "true"}
WHOLE_NODE = a_pod("new", "8")


def gpu_nodes(*names):
    return [a_node(name, "64", resources={GPU: "8"}) for name in names]


def with_gpus(name, node, count, **more):
    return running(name, node, resources={GPU: str(count)}, **more)


def fixed(node, cpu):
    return running(f"fixed-{node}", node, str(cpu), annotations=PROTECTED)


def blocked_by(plan):
    return {each.pod.name: BlockerCode.Name(each.code).removeprefix("BLOCKER_CODE_") for each in plan.blockers}


def test_fewer_gpus_come_before_fewer_pods(cluster):
    small = [with_gpus(f"small-{index}", "n0", 1) for index in range(3)]
    client = cluster(*gpu_nodes("n0", "n1"), *small, with_gpus("large", "n1", 4))
    plan = client.make_room(with_gpus("new", None, 8))
    assert moves(plan) == dict.fromkeys(["small-0", "small-1", "small-2"], "n1")
    assert (plan.disturbed_gpus, plan.gpus_lower_bound, plan.proven_least) == (3, 3, True)
    client.apply(with_gpus("small-3", "n0", 1))
    assert moves(client.make_room(with_gpus("new", None, 8))) == {"large": "n0"}


def test_nothing_moves_if_there_is_room(cluster):
    plan = cluster(a_node("n0"), a_node("n1"), running("a", "n0")).make_room(WHOLE_NODE)
    assert (verdict(plan), moves(plan), plan.proven_least, plan.decisions[0].node) == ("POSSIBLE", {}, True, "n1")


def test_a_pod_first_leaves_the_node_that_another_needs(cluster):
    nodes = [a_node("n0"), a_node("n1"), a_node("n2")]
    pods = [running("large", "n0", "5"), running("small", "n1", "3"), fixed("n1", 3), fixed("n2", 5)]
    plan = cluster(*nodes, *pods).make_room(WHOLE_NODE)
    assert list(moves(plan).items()) == [("small", "n2"), ("large", "n1")]


@pytest.mark.parametrize("length", [3, 4, 6])
def test_a_long_chain_of_moves_is_found(cluster, length):
    """Each pod may run only on its own node and the next, and only the last node is free."""
    nodes = [a_node(f"n{i}", labels={f"for-{i}": "yes", f"for-{i - 1}": "yes"}) for i in range(length + 1)]
    pods = [running(f"p{i}", f"n{i}", "8", nodeSelector={f"for-{i}": "yes"}) for i in range(length)]
    plan = cluster(*nodes, *pods).make_room(WHOLE_NODE, nodes="n0")
    assert list(moves(plan).items()) == [(f"p{i}", f"n{i + 1}") for i in reversed(range(length))]


def test_pods_that_admission_changes_still_go_where_they_were_planned(cluster):
    """Packing them one by one would put a 4 on n1, and leave no room for the last 3."""
    default = manifest("scheduling.k8s.io/v1", "PriorityClass", "default", value=1, globalDefault=True)
    pods = [running(f"p{index}", "n0", cpu) for index, cpu in enumerate("4433")]
    client = cluster(default, a_node("n0", "14"), a_node("n1", "6"), a_node("n2", "8"), *pods)
    assert moves(client.make_room(a_pod("new", "14"))) == {"p0": "n2", "p1": "n2", "p2": "n1", "p3": "n1"}


def test_pods_cannot_swap_places(cluster):
    pods = [running("a", "n0", "5"), fixed("n0", 1), running("b", "n1", "3"), fixed("n1", 3)]
    plan = cluster(a_node("n0"), a_node("n1"), *pods).make_room(a_pod("new", "4"))
    assert verdict(plan) != "POSSIBLE"


def test_a_partition_is_repacked_on_its_own_gpu(cluster):
    node = Node("n0", "x", 8, 1)
    placed = {Pod("a", 1, 1): Place(node, "gpu-0-1g-0"), Pod("b", 1, 1, rule="protected"): Place(node, "gpu-0-1g-2")}
    case = Case([node], placed, 1, [Pod("new", 1, 2)], False)
    plan = cluster(*case.objects()).make_room(**case.question())
    assert [(move.from_node, move.decision.node, devices(move.decision)) for move in plan.moves] == [
        ("n0", "n0", ["gpu-0-1g-3"])
    ]
    assert (devices(plan.decisions[0]), plan.disturbed_gpus) == (["gpu-0-2g-0"], 0.25)


STAYING = {
    "ANNOTATION": [running("a", "n0", annotations=PROTECTED)],
    "NO_CONTROLLER": [running("a", "n0", owner=None)],
    "LOCAL_STORAGE": [running("a", "n0", volumes=[{"name": "scratch", "emptyDir": {}}])],
    "BUDGET": [running("a", "n0", labels={"app": "web"}), a_budget("web", maxUnavailable=0)],
    "GANG": kai("job", [running("a", "n0")], preemptibility="non-preemptible"),
}


@pytest.mark.parametrize("code", STAYING)
def test_a_pod_that_may_not_be_evicted_stays_unless_that_is_waived(cluster, code):
    client = cluster(a_node("n0"), a_node("n1", "4"), *STAYING[code])
    plan = client.make_room(WHOLE_NODE)
    assert (verdict(plan), blocked_by(plan)) == ("BLOCKED", {"a": code})
    assert outcomes(plan) == ["UNSCHEDULABLE"]
    assert moves(client.make_room(WHOLE_NODE, waive=code.lower().replace("_", "-"))) == {"a": "n1"}


def test_a_pod_never_moves_without_its_volume(cluster):
    pod = running("a", "n0", volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}])
    client = cluster(a_node("n0"), a_node("n1", "4"), *bound_pair("data", on="n0"), pod)
    plan = client.make_room(WHOLE_NODE, waive="local-volume")
    assert (verdict(plan), blocked_by(plan)) == ("BLOCKED", {"a": "NO_PLACE"})


def test_a_pod_that_cannot_be_evaluated_stays_and_proves_nothing(cluster):
    client = cluster(*gpu_nodes("n0", "n1"), with_gpus("unknown", "n0", 1, futureField=1), with_gpus("b", "n1", 2))
    plan = client.make_room(new := with_gpus("new", None, 8), nodes="n0")
    assert (verdict(plan), blocked_by(plan)) == ("UNDECIDED", {"unknown": "NO_PLACE"})
    plan = client.make_room(new)
    assert (moves(plan), plan.gpus_lower_bound, plan.proven_least) == ({"b": "n0"}, 1, False)


def test_a_budget_counts_the_moves_from_all_nodes(cluster):
    pods = [running(f"web-{index}", f"n{index}", labels={"app": "web"}) for index in range(2)]
    client = cluster(a_node("n0"), a_node("n1"), a_node("n2", "4"), *pods, a_budget("web", maxUnavailable=1))
    gang = members("new", [None, None])
    plan = client.make_room(gang, gang=True)
    assert (verdict(plan), "within their budgets" in plan.message) == ("BLOCKED", True)
    client.apply(a_budget("web", maxUnavailable=2))
    assert moves(client.make_room(gang, gang=True)) == {"web-0": "n2", "web-1": "n2"}


def test_reserved_room_is_neither_moved_nor_used(cluster):
    client = cluster(a_node("n0"), a_node("n1", "4"), a_node("n2", "2"), running("a", "n0", "3"))
    assert moves(client.make_room(WHOLE_NODE)) == {"a": "n1"}
    client.reserve(running("held", None, "2"), nodes="n1")
    assert verdict(client.make_room(WHOLE_NODE)) == "BLOCKED"


def test_a_pod_does_not_move_to_a_node_that_is_not_ready(cluster):
    dead = a_node("n1", "4")
    dead["status"]["conditions"] = [{"type": "Ready", "status": "Unknown"}]
    assert verdict(cluster(a_node("n0"), dead, running("a", "n0")).make_room(WHOLE_NODE)) == "BLOCKED"


def test_breaking_a_gang_counts_all_its_gpus(cluster):
    gang = kubernetes("job", [with_gpus("job-0", "n0", 1), with_gpus("job-1", "n2", 4)])
    client = cluster(*gpu_nodes("n0", "n1", "n2"), *gang, with_gpus("lone", "n1", 3))
    new = with_gpus("new", None, 8)
    assert moves(client.make_room(new)).keys() == {"lone"}
    plan = client.make_room(new, nodes="n0")
    assert (moves(plan).keys(), broken(plan), plan.disturbed_gpus) == ({"job-0"}, [("job", 1, 2)], 5)


def test_a_gang_that_is_disrupted_as_a_whole_moves_as_a_whole(cluster):
    gang = kubernetes("job", members("job", ["ax1", "ax2"], 4), level=RACK, disruptionMode={"all": {}})
    client = cluster(racked("ax1"), racked("ax2", 4), racked("ay1", 4), racked("az1", 4), *gang)
    assert verdict(client.make_room(WHOLE_NODE)) == "BLOCKED"
    client.apply(racked("ay2", 4))
    plan = client.make_room(WHOLE_NODE)
    assert sorted(moves(plan).values()) == ["ay1", "ay2"]
    assert all(move.decision.gang for move in plan.moves)


def test_a_member_of_a_running_gang_stays_in_its_rack(cluster):
    gang = kueue("job", members("job", ["ax1", "ax2"], 4), RACK)
    client = cluster(KUEUE_TOPOLOGY, racked("ax1"), racked("ax2", 4), racked("ay1", 4), *gang)
    assert verdict(client.make_room(WHOLE_NODE)) == "BLOCKED"
    client.apply(racked("ax3", 4))
    assert moves(client.make_room(WHOLE_NODE)) == {"job-0": "ax3"}


def test_each_slice_of_a_gang_gets_room_in_one_rack(cluster):
    nodes = [racked(name) for name in ("ax1", "ax2", "ay1", "ay2", "az1", "az2")]
    pods = [running("a", "ax1"), running("b", "ay1"), fixed("az1", 1)]
    gang = kueue("new", members("new", [None] * 4), slices=(RACK, 2))
    plan = cluster(KUEUE_TOPOLOGY, *nodes, *pods).make_room(gang)
    assert moves(plan).keys() == {"a", "b"}
    assert sorted(each.node[:2] for each in plan.decisions) == ["ax", "ax", "ay", "ay"]


def test_no_pod_moves_for_a_request_that_lacks_quota(cluster):
    pods = [running(f"p{index}", f"main-{index}", namespace="unqueued") for index in range(2)]
    client = cluster(*pool("main", 2), *pods, *a_queue("team", group(main=4)))
    plan = client.make_room(queued("new", "8"))
    assert (verdict(plan), "quota" in plan.message) == ("BLOCKED", True)
    client.apply(a_queue("team", group(main=8)))
    assert len(client.make_room(queued("new", "8")).moves) == 1


def test_a_pod_moves_only_to_a_flavor_in_which_its_queue_has_quota(cluster):
    pod = running("a", "main-0", "2", memory="0", labels={KUEUE + "queue-name": "team"})
    client = cluster(*pool("main"), *pool("spare", cpu="4"), pod, *a_queue("team", group(main=2, spare=1)))
    new = a_pod("new", "8", namespace="unqueued")
    assert verdict(client.make_room(new)) == "BLOCKED"
    client.apply(a_queue("team", group(main=2, spare=2)))
    assert moves(client.make_room(new)) == {"a": "spare-0"}


def test_whole_nodes_keep_their_daemons_and_share_a_domain(cluster):
    nodes = [a_node(f"n{index}", labels={ZONE: "xxyy"[index]}) for index in range(4)]
    pods = [running("daemon", "n0", owner="DaemonSet"), running("a", "n1"), fixed("n2", 1)]
    client = cluster(*nodes, *pods)
    plan = client.make_room(whole_nodes=2)
    assert (moves(plan), plan.empty_nodes) == ({}, ["n0", "n3"])
    plan = client.make_room(whole_nodes=2, topology_key=ZONE)
    assert (moves(plan), plan.empty_nodes) == ({"a": "n2"}, ["n0", "n1"])
    plan = client.make_room(whole_nodes=2, node_selector=f"{ZONE}=y")
    assert (verdict(plan), blocked_by(plan)) == ("BLOCKED", {"fixed-n2": "ANNOTATION"})
    assert "has more than 2 of the 3" in client.make_room(whole_nodes=3, topology_key=ZONE).message


def test_too_little_in_the_whole_cluster_is_said_with_the_amounts(cluster):
    client = cluster(*gpu_nodes("n0", "n1"), with_gpus("a", "n0", 5), with_gpus("b", "n1", 4))
    plan = client.make_room(with_gpus("new", None, 8))
    assert (verdict(plan), f"{GPU}: 7 of the 8 needed" in plan.message) == ("BLOCKED", True)


@pytest.mark.parametrize(
    ("question", "field"),
    [
        ({"whole_nodes": 0}, "whole_nodes"),
        ({"whole_nodes": 1, "manifests": WHOLE_NODE}, "whole_nodes"),
        ({"whole_nodes": 1, "node_selector": "a in"}, "node_selector"),
        ({"manifests": WHOLE_NODE, "node_selector": "a=b"}, "node_selector"),
        ({}, "manifests"),
    ],
)
def test_a_bad_question_names_its_field(cluster, question, field):
    with pytest.raises(InvalidArgument, match=field):
        cluster(a_node("n0")).make_room(**question)
