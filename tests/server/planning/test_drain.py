import json

import pytest

from moorage import InvalidArgument, NotFound
from moorage_server.plugins import group_resources
from tests.support.answers import devices
from tests.support.objects import HOSTNAME, ZONE, a_claim, a_device, a_node, a_pod, a_slice, allocated, gpus, manifest
from tests.support.plans import (
    DEVICE_SETUP,
    a_budget,
    blockers,
    from_template,
    made_for,
    moves,
    running,
    used_by,
    verdict,
)
from tests.support.topology import having, term
from tests.support.volumes import bound_pair

TWO = [a_node("n1"), a_node("n2")]
WITH_GPUS = [*TWO, a_slice("n1", gpus(1)), a_slice("n2", gpus(1)), *DEVICE_SETUP]
SAFE = "cluster-autoscaler.kubernetes.io/safe-to-evict"
WEB = {"app": "web"}


def on_n1(**more):
    return running("a", "n1", **more)


def scratch(**source):
    return {"volumes": [{"name": "tmp", **source}]}


def unready(document):
    return {**document, "status": {"conditions": [{"type": "Ready", "status": "False"}]}}


WEBS = [on_n1(labels=WEB), running("b", "n2", labels=WEB)]
BLOCKERS = {
    "a replica moves": ([on_n1()], None),
    "a bare pod": ([on_n1(owner=None)], "NO_CONTROLLER"),
    "a bare pod that is safe to evict": ([on_n1(owner=None, annotations={SAFE: "true"})], None),
    "a pod that is not safe to evict": ([on_n1(annotations={SAFE: "false"})], "ANNOTATION"),
    "do-not-disrupt": ([on_n1(annotations={"karpenter.sh/do-not-disrupt": "true"})], "ANNOTATION"),
    "a system pod": ([on_n1(namespace="kube-system")], "SYSTEM_POD"),
    "an emptyDir": ([on_n1(**scratch(emptyDir={}))], "LOCAL_STORAGE"),
    "a hostPath": ([on_n1(**scratch(hostPath={"path": "/x"}))], "LOCAL_STORAGE"),
    "an emptyDir in memory": ([on_n1(**scratch(emptyDir={"medium": "Memory"}))], None),
    "a disposable emptyDir": ([on_n1(annotations={f"{SAFE}-local-volumes": "x,tmp"}, **scratch(emptyDir={}))], None),
    "a local volume": (
        [*bound_pair("data", on="n1"), on_n1(**scratch(persistentVolumeClaim={"claimName": "data"}))],
        "LOCAL_VOLUME",
    ),
    "a budget's status wins": ([*WEBS, a_budget("web", minAvailable=0, status={"disruptionsAllowed": 0})], "BUDGET"),
    "a budget with a spare pod": ([*WEBS, a_budget("web", minAvailable=1)], None),
    "a percentage rounds up": ([*WEBS, a_budget("web", minAvailable="51%")], "BUDGET"),
    "an unready pod uses the budget up": ([WEBS[0], unready(WEBS[1]), a_budget("web", maxUnavailable=1)], "BUDGET"),
    "an unready pod may go while the budget is met": (
        [unready(WEBS[0]), WEBS[1], a_budget("web", minAvailable=1)],
        None,
    ),
    "but not while it is short": ([unready(WEBS[0]), WEBS[1], a_budget("web", minAvailable=2)], "BUDGET"),
    "unless the budget always allows it": (
        [unready(WEBS[0]), WEBS[1], a_budget("web", minAvailable=2, unhealthyPodEvictionPolicy="AlwaysAllow")],
        None,
    ),
    "two budgets": ([*WEBS, a_budget("web", minAvailable=0), a_budget("web", name="too", minAvailable=0)], "BUDGET"),
    "a claim that another consumer ties to the node": (
        [on_n1(claims=["shared"]), a_claim("shared", status=used_by(allocated("n1", "gpu-0"), "a", "other"))],
        "SHARED_CLAIM",
    ),
}


@pytest.mark.parametrize(("objects", "want"), BLOCKERS.values(), ids=BLOCKERS.keys())
def test_what_blocks_and_that_it_can_be_waived(cluster, objects, want):
    api = cluster(*WITH_GPUS, *objects)
    plan = api.drain("n1")
    assert (verdict(plan), blockers(plan)) == (("BLOCKED", [(want, "a")]) if want else ("POSSIBLE", []))
    waived = api.drain("n1", waive=[want.lower().replace("_", "-")] if want else [])
    assert (verdict(waived), moves(waived)) == ("POSSIBLE", {"a": "n2"})


def test_every_blocker_is_named_and_a_budget_covers_all_the_nodes(cluster):
    kept = a_node("n3", annotations={"cluster-autoscaler.kubernetes.io/scale-down-disabled": "true"})
    pods = [*WEBS, running("c", "n2", "7", owner=None)]
    api = cluster(*TWO, kept, a_node("n4", cpu="2"), *pods, a_budget("web", maxUnavailable=1))
    plan = api.drain(["n1", "n2", "n3"])
    assert blockers(plan) == [("ANNOTATION", ""), ("BUDGET", "b"), ("NO_CONTROLLER", "c"), ("NO_PLACE", "c")]
    assert plan.nodes[-1].blockers[-1].refusal.reasons[0].subject == "cpu"


def test_daemon_mirror_and_terminating_pods_stay_and_held_pods_move(cluster):
    mirror = running("mirror", "n1", owner=None, annotations={"kubernetes.io/config.mirror": "x"})
    api = cluster(*TWO, running("daemon", "n1", owner="DaemonSet"), mirror, running("leaving", "n1", deleting=True))
    api.reserve(a_pod("held", "2"), nodes="n1")
    plan = api.drain("n1")
    assert (verdict(plan), moves(plan)) == ("POSSIBLE", {"held": "n2"})
    assert (plan.nodes[0].staying_pods, plan.nodes[0].utilisation) == (3, 0.25)


def test_a_claim_from_a_template_is_made_afresh(cluster):
    api = cluster(*WITH_GPUS, on_n1(**from_template("one")), made_for("a", allocated("n1", "gpu-0")))
    plan = api.drain("n1")
    assert (plan.nodes[0].utilisation, plan.nodes[0].busiest) == (1, "gpu.example.com/n1")
    assert plan.claims[0].claim.name == plan.moves[0].decision.claims[0].name != "a-gpu"
    assert plan.claims[0].devices == ["gpu.example.com/n2/gpu-0"]


def test_a_shared_claim_moves_with_all_its_users_to_a_node_that_takes_them_all(cluster):
    users = [running(name, "n1", "3", claims=["shared"]) for name in "ab"]
    claim = a_claim("shared", status=used_by(allocated("n1", "gpu-0"), "a", "b"))
    small = [a_node("small", cpu="4", memory="900Gi"), a_slice("small", gpus(1))]
    plan = cluster(*WITH_GPUS, *small, *users, claim, running("c", "n2", "2")).drain("n1", policy="pack")
    assert moves(plan) == {"a": "n2", "b": "n2"}
    assert [devices(move.decision) for move in plan.moves] == [["gpu-0"]] * 2
    assert [each.name for each in plan.claims[0].reserved_for] == ["a", "b"]


def test_group_resources_are_assigned_afresh(cluster):
    def node(name, card):
        offer = {"allocatable": {f"resource/group/gpu/{card}/cards": 1}}
        return a_node(name, annotations={group_resources.ANNOTATION: json.dumps(offer)})

    asked = "resource/group/gpu/0/cards"
    container = {"requests": {asked: 1}, "allocatefrom": {asked: "resource/group/gpu/old/cards"}}
    notes = {group_resources.ANNOTATION: json.dumps({"nodename": "n1", "runningcontainer": {"main": container}})}
    plan = cluster(node("n1", "old"), node("n2", "new"), on_n1(annotations=notes)).drain("n1")
    assert plan.moves[0].decision.groups.containers["main"].allocate_from == {asked: "resource/group/gpu/new/cards"}


@pytest.mark.parametrize(
    ("sizes", "rooms", "want"),
    [([3, 3, 2, 2, 2, 2], [7, 7], "POSSIBLE"), ([4, 3, 2], [5, 1, 3], "BLOCKED"), ([2, 2, 2], [3, 3], "BLOCKED")],
)
def test_a_tight_fit_is_searched_for(cluster, sizes, rooms, want):
    pods = [running(f"p{index}", "old", str(size)) for index, size in enumerate(sizes)]
    nodes = [a_node(f"n{index}", str(room)) for index, room in enumerate(rooms)]
    assert verdict(cluster(a_node("old", "20"), *nodes, *pods).drain("old")) == want


def test_a_pod_is_placed_after_its_affinity_target(cluster):
    follower = running("follower", "n1", "2", near=[term(having(app="db"), HOSTNAME)])
    assert verdict(cluster(*TWO, follower, running("db", "n1", labels={"app": "db"})).drain("n1")) == "POSSIBLE"


@pytest.mark.parametrize(("going", "want"), [(["a1"], "BLOCKED"), (["a1", "a2"], "POSSIBLE")])
def test_a_gang_leaves_its_domain_only_as_a_whole(cluster, going, want):
    nodes = [a_node(name, labels={ZONE: name[0]}) for name in ("a1", "a2", "b1", "b2")]
    spec = {"schedulingPolicy": {"gang": {"minCount": 2}}, "schedulingConstraints": {"topology": [{"key": ZONE}]}}
    group = manifest("scheduling.k8s.io/v1alpha2", "PodGroup", "job", "default", spec=spec)
    members = [running(f"on-{node}", node, "8", schedulingGroup={"podGroupName": "job"}) for node in ("a1", "a2")]
    assert verdict(cluster(*nodes, group, *members).drain(going)) == want


def test_a_listing_takes_the_least_utilised_first_and_shares_room_and_budgets(cluster):
    nodes = [a_node(f"n{index}", labels={"pool": "x" if index else "y"}) for index in range(5)]
    pods = [running("a", "n1", labels=WEB), running("b", "n2", "2", labels=WEB), running("c", "n3", "3")]
    api = cluster(*nodes, *pods, running("d", "n4", "7"), a_budget("web", maxUnavailable=1))
    plan = api.drain()
    assert [node.node for node in plan.nodes] == ["n0", "n1", "n2", "n3", "n4"]
    assert [verdict(node) for node in plan.nodes] == ["POSSIBLE", "POSSIBLE", "BLOCKED", "POSSIBLE", "BLOCKED"]
    assert blockers(plan) == [("BUDGET", "b"), ("NO_PLACE", "d")]
    few = api.drain(node_selector="pool=x", limit=1)
    assert ([node.node for node in few.nodes], few.untried) == (["n1"], 3)


def test_a_listing_knows_that_no_other_node_has_devices(cluster):
    users = [running(name, name, **from_template("one")) for name in ("n1", "n2")]
    api = cluster(*WITH_GPUS, *users, *(made_for(name, allocated(name, "gpu-0")) for name in ("n1", "n2")))
    plan = api.drain()
    assert (verdict(plan), blockers(plan)) == ("BLOCKED", [("NO_PLACE", "n1"), ("NO_PLACE", "n2")])
    assert plan.nodes[0].blockers[0].message == "no other node has room for it"


def test_bad_requests_are_refused(cluster):
    api = cluster(*TWO)
    with pytest.raises(NotFound, match=r"no node .n9"):
        api.drain(["n1", "n9"])
    with pytest.raises(InvalidArgument, match="NO_PLACE cannot be waived"):
        api.drain("n1", waive="no-place")
    with pytest.raises(InvalidArgument, match="are for finding nodes"):
        api.drain("n1", limit=1)


def halves(node):
    """One GPU, whole or in two parts. The allocator's own choice is the whole."""

    def counters(names):
        return {name: {"value": "1"} for name in names}

    parts = [
        a_device(name, fields={"consumesCounters": [{"counterSet": "gpu", "counters": counters(name)}]})
        for name in ("ab", "a", "b")
    ]
    sets = [{"name": "gpu", "counters": counters("ab")}]
    return [a_slice(node, parts, slices=2), a_slice(node, [], name="sets", slices=2, sharedCounters=sets)]


@pytest.mark.parametrize(("cpus", "want"), [("11", ["a", "b"]), ("12", ["a", "b"]), ("111", []), ("123", [])])
def test_a_drain_is_blocked_only_if_no_choice_of_devices_helps(cluster, cpus, want):
    pods = [running(f"p{index}", "n1", cpu, **from_template("one")) for index, cpu in enumerate(cpus)]
    plan = cluster(*TWO, *DEVICE_SETUP, *halves("n2"), *pods).drain("n1")
    assert verdict(plan) == ("POSSIBLE" if want else "BLOCKED")
    if want:
        assert sorted(device for move in plan.moves for device in devices(move.decision)) == want
