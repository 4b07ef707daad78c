"""Scale-up for gangs with levels of a topology."""

import random

import pytest

from tests.server.planning.scale_up.plans import add_nodes, node_counts, node_template, one_of, placements, reasons
from tests.support.objects import HOSTNAME, a_node
from tests.support.plan_gangs import (
    BLOCK,
    KAI_TOPOLOGY,
    KUEUE_TOPOLOGY,
    RACK,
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
from tests.support.plans import running

CLIQUE = "nvidia.com/gpu.clique"


def rack_pool(rack, price=1, max_count=None):
    return {
        "name": rack,
        **node_template(rack, labels={BLOCK: rack[0], RACK: rack[1]}, price=price, max_count=max_count),
    }


def pending(count, cpu=8):
    return members("job", [None] * count, cpu)


def assert_reserve_places(client, plan, demand):
    add_nodes(client, plan)
    assert placements(client.reserve(demand)).keys() == placements(plan).keys()


def test_slices_get_whole_racks_of_one_block(client):
    client.apply([KUEUE_TOPOLOGY, racked("bx1")])
    demand = kueue("job", pending(6), BLOCK, (RACK, 3))
    pools = [rack_pool("ax", 1, 5), rack_pool("bx", 2, 2), rack_pool("by", 1, 2), rack_pool("bz", 3)]
    plan = client.scale_up(demand, templates=pools)
    assert node_counts(plan) == {"bx": 2, "bz": 3}
    assert plan.gangs[0].placed
    assert_reserve_places(client, plan, demand)


def test_slices_on_one_host_each_get_nodes_that_are_large_enough(client):
    demand = composite("job", [members(f"part{each}", [None] * 2, 3) for each in range(6)], part_level=HOSTNAME)
    pools = [
        {"name": "small", **node_template("small", "3", price=1)},
        {"name": "large", **node_template("large", price=5)},
    ]
    plan = client.scale_up(demand, templates=pools)
    assert node_counts(plan) == {"large": 6}
    assert_reserve_places(client, plan, demand)


def test_a_replacement_gets_a_node_in_its_gangs_rack(client):
    group, first, second = kai("job", members("job", ["bx1", None]), level=RACK)
    client.apply([KAI_TOPOLOGY, racked("bx1"), group, first, second])
    assert node_counts(client.scale_up(templates=[rack_pool("ax", 1), rack_pool("bx", 9)])) == {"bx": 1}


def test_a_gang_with_too_few_members_gets_no_node_unless_the_others_are_added_or_markings_ignored(client):
    group, *pods = coscheduling("job", pending(3))
    client.apply([group, *pods])
    for options, want in (
        ({}, {}),
        ({"add_pending_members": True}, {"ax": 3}),
        ({"ignore_gang_markings": True}, {"ax": 1}),
    ):
        assert node_counts(client.scale_up(pods[0], templates=[rack_pool("ax")], **options)) == want


def test_a_pod_whose_gang_cannot_be_read_gets_no_node(client):
    _, *pods = coscheduling("job", pending(2))
    plan = client.scale_up(pods, templates=[rack_pool("ax")])
    assert (node_counts(plan), placements(plan)) == ({}, {})


UNKNOWN = {
    "a label that the template lacks": kubernetes("job", pending(2), level="example.com/row"),
    "a HyperNode that lists its nodes": volcano("job", pending(2), networkTopology={"highestTierAllowed": 1}),
    "a label of the copied machine": kubernetes("job", pending(2), level=CLIQUE),
}


@pytest.mark.parametrize("demand", UNKNOWN.values(), ids=UNKNOWN.keys())
def test_a_level_that_new_nodes_are_not_known_to_have_is_named(client, demand):
    client.apply([a_node("n1", labels={CLIQUE: "c.1"}), hyper_node("leaf", ["n1"])])
    plan = client.scale_up(demand, templates=[{"name": "copy", "copy": "n1"}])
    ((code, message),) = reasons(plan)["copy"]
    assert (node_counts(plan), code) == ({}, "GANG")
    assert "default/job must be within one domain of" in message


def test_a_template_can_vouch_for_a_label_of_the_machine(client):
    client.apply(a_node("n1", labels={CLIQUE: "c.1"}))
    template = {"name": "copy", "copy": "n1", "requirements": [one_of(CLIQUE, "c.1")]}
    assert node_counts(client.scale_up(kubernetes("job", pending(2), level=CLIQUE), templates=[template])) == {
        "copy": 1
    }


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(each, marks=pytest.mark.slow) for each in range(6, 16))])
def test_nodes_are_added_if_and_only_if_the_slices_then_fit(client, seed):
    rng = random.Random(seed)
    racks, size, slices = ["ax", "ay", "bx", "by"], rng.randint(2, 3), rng.randint(1, 3)
    free, limits = ({rack: rng.randint(low, 3) for rack in racks} for low in (0, 1))
    existing = [racked(f"{rack}{host}") for rack in racks for host in range(free[rack] + 1)]
    client.apply([KUEUE_TOPOLOGY, *existing, *(running(rack, f"{rack}0", "8") for rack in racks)])
    demand = kueue("job", pending(size * slices), BLOCK, (RACK, size))
    plan = client.scale_up(demand, templates=[rack_pool(rack, rng.randint(1, 3), limits[rack]) for rack in racks])
    fits = any(sum((free[rack] + limits[rack]) // size for rack in block) >= slices for block in (racks[:2], racks[2:]))
    assert len(placements(plan)) == (size * slices if fits else 0)
    assert all(node.pods for node in plan.nodes)
    assert_reserve_places(client, plan, demand)
