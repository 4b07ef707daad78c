"""Drain, Headroom and the refusals of ScaleUp, with gangs."""

import itertools
import random
from collections import Counter

import pytest

from moorage import InvalidArgument
from moorage.v1.headroom_pb2 import COUNT_BOUND_EXACT, COUNT_BOUND_LIMIT
from tests.support.objects import a_node, a_slice, gpus
from tests.support.plan_gangs import (
    BLOCK,
    KAI_TOPOLOGY,
    KUEUE_TOPOLOGY,
    RACK,
    broken,
    composite,
    coscheduling,
    hyper_node,
    kai,
    kubernetes,
    kueue,
    members,
    racked,
    volcano,
)
from tests.support.plans import DEVICE_SETUP, a_budget, blockers, from_template, moves, remove, running, verdict
from tests.support.topology import expression, having, term

ALL = {"disruptionMode": {"all": {}}}
IN_ONE_RACK = {
    "Kueue": lambda pods: [KUEUE_TOPOLOGY, *kueue("job", pods, RACK)],
    "a slice": lambda pods: [KUEUE_TOPOLOGY, *kueue("job", pods, slices=(RACK, 2))],
    "KAI": lambda pods: [KAI_TOPOLOGY, *kai("job", pods, level=RACK)],
    "Volcano": lambda pods: [
        *(hyper_node(rack, [f"{rack}{host}" for host in "123"]) for rack in ("ax", "bx")),
        *volcano("job", pods, networkTopology={"mode": "hard", "highestTierAllowed": 1}),
    ],
}


def nodes(*names):
    return map(racked, names)


@pytest.mark.parametrize("convention", IN_ONE_RACK.values(), ids=IN_ONE_RACK.keys())
def test_a_member_moves_only_within_its_rack_unless_all_move(cluster, convention):
    api = cluster(*nodes("ax1", "ax2", "bx1", "bx2"), *convention(members("job", ["ax1", "ax2"])))
    plan = api.drain("ax1")
    assert (verdict(plan), blockers(plan)) == ("BLOCKED", [("NO_PLACE", "job-0")])
    assert "job" in plan.nodes[0].blockers[0].message
    assert sorted(moves(api.drain(["ax1", "ax2"])).values()) == ["bx1", "bx2"]
    api.apply(racked("ax3"))
    plan = api.drain("ax1")
    assert (moves(plan), broken(plan)) == ({"job-0": "ax3"}, [("job", 1, 2)])


def test_a_broken_slice_is_named_with_its_gang(cluster):
    pods = kueue("job", members("job", ["ax1", "ax2", "bx1", None]), slices=(RACK, 2))
    plan = cluster(*nodes("ax1", "ax2", "ax3", "bx1"), KUEUE_TOPOLOGY, *pods).drain("ax1")
    assert [gang.name for gang in plan.broken_gangs] == ["slice 0 of pod set 'workers' in Kueue pod group default/job"]


def test_scale_up_says_why_no_node_helps_a_gang_that_cannot_be_met(cluster):
    _, *without_group = volcano("lost", members("lost", [None] * 2))
    short = kubernetes("short", members("short", [None] * 2), minimum=3)
    plan = cluster(racked("ax1"), *without_group, *short).scale_up(templates={"copy": "ax1"})
    lost, few = sorted(plan.refusals, key=lambda refusal: refusal.pods[0].name)
    assert "default/lost does not exist" in str(lost.templates)
    assert "has too few members" in str(few.templates)


def test_a_unit_moves_whole_within_its_budget(cluster):
    pods = members("job", ["ax1", "ax2"], labels={"app": "job"})
    api = cluster(*nodes("ax1", "ax2", "ay1", "ay2"), *kubernetes("job", pods, level=RACK, **ALL))
    plan = api.drain("ax1")
    assert sorted((move.from_node, move.decision.node[:2]) for move in plan.moves) == [("ax1", "ay"), ("ax2", "ay")]
    assert broken(plan) == [("job", 2, 2)]
    api.apply(a_budget("job", maxUnavailable=1))
    assert blockers(api.drain("ax1")) == [("BUDGET", "job-1")]
    api.apply(a_budget("job", maxUnavailable=2))
    listed = api.drain(node_selector=f"{RACK}=x")
    assert [verdict(node) for node in listed.nodes] == ["POSSIBLE", "POSSIBLE"]


def test_the_room_that_a_unit_frees_elsewhere_counts(cluster):
    pods = [running("large", "ax1", "8"), running("small", "ax2", "2")]
    api = cluster(*nodes("ax1", "ax2"), racked("ax3", 2), *kubernetes("job", pods, **ALL))
    for plan in (api.drain("ax1"), api.drain(node_selector="kubernetes.io/hostname=ax1")):
        assert moves(plan) == {"large": "ax2", "small": "ax3"}


def test_a_listing_takes_nodes_that_break_no_gang_first(cluster):
    gang = coscheduling("job", members("job", ["ax1", "ax2"], 1))
    plan = cluster(*nodes("ax1", "ax2", "ax3"), *gang, running("web", "ax3", "4")).drain(limit=1)
    assert ([node.node for node in plan.nodes], broken(plan)) == (["ax3"], [])


def test_a_gang_that_is_not_preemptible_blocks_until_waived(cluster):
    api = cluster(*nodes("ax1", "ax2"), *kai("job", members("job", ["ax1"]), preemptibility="non-preemptible"))
    assert blockers(api.drain("ax1")) == [("GANG", "job-0")]
    assert moves(api.drain("ax1", waive="gang")) == {"job-0": "ax2"}


def test_a_replacement_that_would_wait_for_other_members_blocks_until_waived(cluster):
    api = cluster(*nodes("ax1", "ax2", "ax3", "ay1"), *kubernetes("job", members("job", ["ax1", "ax2"]), 3, RACK))
    assert blockers(api.drain("ax1")) == [("GANG", "job-0")]
    assert moves(api.drain("ax1", waive="gang")) == {"job-0": "ax3"}


@pytest.mark.parametrize("options", [{"topology_key": BLOCK}, {"required_level": RACK}], ids=["label", "level"])
def test_a_reserved_gang_keeps_to_the_domain_that_its_request_asked_for(cluster, options):
    api = cluster(*nodes("ax1", "ax2", "bx1"), KUEUE_TOPOLOGY)
    api.reserve(members("job", [None] * 2), **options)
    assert verdict(api.drain("ax1")) == "BLOCKED"
    api.apply(racked("ax3"))
    assert list(moves(api.drain("ax1")).values()) == ["ax3"]


def test_a_pod_whose_gang_cannot_be_read_is_not_moved_as_a_lone_pod(cluster):
    group, pod = kai("job", members("job", ["ax1"]), level=RACK)
    api = cluster(*nodes("ax1", "bx1"))
    for added, missing in ((pod, "default/job"), (group, "fabric")):
        api.apply(added)
        plan = api.drain("ax1")
        assert blockers(plan) == [("GANG", "job-0")]
        assert missing in plan.nodes[0].blockers[0].message


@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(each, marks=pytest.mark.slow) for each in range(10, 40))])
def test_drain_agrees_with_brute_force_and_reserve_accepts_the_moves(cluster, seed):
    rng = random.Random(seed)
    names = ["ax1", "ax2", "ay1", "ay2", "bx1", "bx2"]
    first, second = rng.sample(["ax", "ay"], 2)
    sliced = [f"{rack}{rng.choice('12')}" for rack in (first, first, second, second)]
    lone, rack = rng.sample(names, 2), rng.choice(["ax", "ay", "bx"])
    paired, is_unit = [f"{rack}{rng.choice('12')}" for _ in range(2)], rng.random() < 0.5
    sizes = {"s": rng.randint(1, 2), "p": rng.randint(1, 3), "l": rng.randint(1, 3)}
    where = {
        f"{name}-{at}": node
        for name, on in zip("spl", (sliced, paired, lone), strict=True)
        for at, node in enumerate(on)
    }
    room = {name: sum(sizes[pod[0]] for pod in where if where[pod] == name) + rng.randint(1, 4) for name in names}
    in_slices = members("s", sliced, sizes["s"])
    objects = [
        *kueue("s", in_slices, BLOCK, (RACK, 2)),
        *kubernetes("p", members("p", paired, sizes["p"]), level=BLOCK, **(ALL if is_unit else {})),
        *members("l", lone, sizes["l"]),
    ]
    going = rng.sample(sorted(set(where.values())), rng.randint(1, 2))
    moving = [pod for pod in where if where[pod] in going]
    if is_unit and {"p-0", "p-1"} & set(moving):
        moving = sorted({*moving, "p-0", "p-1"})

    def is_valid(at):
        used = Counter()
        for pod, node in at.items():
            used[node] += sizes[pod[0]]
        in_racks = at["s-0"][:2] == at["s-1"][:2] and at["s-2"][:2] == at["s-3"][:2]
        in_blocks = at["s-0"][0] == at["s-2"][0] and at["p-0"][0] == at["p-1"][0]
        return in_racks and in_blocks and all(used[node] <= room[node] and node not in going for node in used)

    choices = itertools.product([name for name in names if name not in going], repeat=len(moving))
    possible = any(is_valid(where | dict(zip(moving, choice, strict=True))) for choice in choices)
    api = cluster(KUEUE_TOPOLOGY, *(racked(name, room[name]) for name in names), *objects)
    plan = api.drain(going)
    assert verdict(plan) == ("POSSIBLE" if possible else "BLOCKED")
    if possible:
        assert sorted(moves(plan)) == sorted(moving)
        assert is_valid(where | moves(plan))
        remove(api, moving)
        replacements = [pod for pod in objects if pod["metadata"]["name"] in moving]
        for pod in replacements:
            del pod["spec"]["nodeName"]
            pod["spec"]["nodeSelector"] = {"kubernetes.io/hostname": moves(plan)[pod["metadata"]["name"]]}
        assert {each.pod.name: each.node for each in api.reserve(replacements).decisions} == moves(plan)


@pytest.mark.parametrize("convention", IN_ONE_RACK.values(), ids=IN_ONE_RACK.keys())
def test_headroom_counts_whole_gangs_within_their_level(cluster, convention):
    objects = convention(members("job", [None] * 2))
    api = cluster(
        *nodes("ax1", "ax2", "ax3", "bx1", "bx2", "bx3"), *(each for each in objects if each["kind"] != "Pod")
    )
    demand = [each for each in objects if each["kind"] == "Pod"]
    (found,) = api.headroom(demand).pods
    assert (found.count, found.gang_size, found.bound) == (2, 2, COUNT_BOUND_EXACT)
    assert "job" in found.gang
    (found,) = api.headroom(demand, limit=1).pods
    assert (found.count, found.bound) == (1, COUNT_BOUND_LIMIT)
    assert api.headroom(demand, ignore_gang_markings=True).pods[0].count == 6


def test_headroom_counts_a_gang_of_several_shapes_and_what_it_strands(cluster):
    gpu = "nvidia.com/gpu"
    api = cluster(*(a_node(name, resources={gpu: "4"}) for name in ("n1", "n2", "n3")))
    demand = composite("job", [members("leader", [None], 1), members("job", [None] * 2, 1, resources={gpu: "4"})])
    found = api.headroom(demand)
    assert (found.pods[0].count, found.pods[0].gang_size) == (1, 3)
    assert [(each.kind, each.free, each.stranded) for each in found.gpus] == [(gpu, 12, 4)]


def test_headroom_copies_a_running_gang_from_one_of_its_pods(cluster):
    group, *pods = kubernetes("job", members("job", ["ax1", "ax2"]), level=RACK)
    (found,) = cluster(*nodes("ax1", "ax2", "ay1", "ay2", "az1"), group, *pods).headroom(pods[0]).pods
    assert (found.count, found.gang_size) == (1, 2)


def test_headroom_takes_the_missing_members_to_be_like_the_one_given(cluster):
    api = cluster(*nodes("ax1", "ax2", "ax3", "ay1", "ay2"))
    (found,) = api.headroom(kubernetes("job", members("job", [None]), 3, RACK)).pods
    assert (found.count, found.gang_size) == (1, 3)


def test_headroom_keeps_one_member_to_the_nodes_of_its_topology(cluster):
    (pod,) = kueue("job", members("job", [None]))
    pod["metadata"]["annotations"]["kueue.x-k8s.io/podset-preferred-topology"] = RACK
    assert cluster(KUEUE_TOPOLOGY, racked("ax1"), a_node("outside", "8")).headroom(pod).pods[0].count == 1


def test_headroom_gives_each_copy_its_own_exclusive_domain(cluster):
    key = "jobset.sigs.k8s.io/job-key"
    others = {
        "matchExpressions": [{"key": key, "operator": "Exists"}, *expression(key, "NotIn", "k")["matchExpressions"]]
    }
    pods = members(
        "job", [None] * 2, 1, labels={key: "k"}, near=[term(having(**{key: "k"}), RACK)], apart=[term(others, RACK)]
    )
    (found,) = cluster(*nodes("ax1", "ay1", "az1")).headroom(pods, gang=True).pods
    assert (found.count, found.bound) == (3, COUNT_BOUND_EXACT)


def test_headroom_gives_each_copy_its_own_podgroup_claims(cluster):
    demand = kubernetes("job", members("job", [None] * 2, 1, **from_template("one")), **from_template("one"))
    (found,) = cluster(*DEVICE_SETUP, racked("ax1"), a_slice("ax1", gpus(3))).headroom(demand).pods
    assert (found.count, found.bound) == (3, COUNT_BOUND_EXACT)


def test_headroom_counts_no_copy_of_a_gang_that_cannot_be_read(cluster):
    group, *pods = kai("job", members("job", [None] * 2), level=RACK)
    for demand, missing in (([group, *pods], "fabric"), (pods, "default/job"), (pods[0], "default/job")):
        (found,) = cluster(*nodes("ax1", "ax2")).headroom(demand).pods
        assert found.count == 0
        assert missing in found.message


REFUSED = {
    "not known": kubernetes("job", [running("leader", None, "1"), running("worker", None, "2")], 4, RACK),
    "other pods": [*kubernetes("job", members("job", [None] * 2)), running("lone", None)],
}


@pytest.mark.parametrize("problem", REFUSED)
def test_headroom_refuses_by_name_what_it_cannot_count(cluster, problem):
    with pytest.raises(InvalidArgument, match=f"copies of PodGroup default/job cannot be counted: .*{problem}"):
        cluster(racked("ax1")).headroom(REFUSED[problem])
