"""The gang that a request declares: its levels, subgroups and slices, what the answer says of it, and its retries."""

import pytest

from moorage import InvalidArgument
from moorage.v1.decision_pb2 import Gang, Slices, Subgroup
from moorage_server.reservations import retries
from tests.support.answers import outcomes
from tests.support.markings import leader_worker_set, replica
from tests.support.objects import a_node, a_pod, manifest

BLOCK, RACK = "example.com/block", "example.com/rack"
IN_A_RACK = {"required_level": RACK}


def racks(**sizes):
    """A Topology, and nodes that each take one of `pods`. `b1_r2=3` is three nodes in rack r2 of block b1."""
    levels = [{"nodeLabel": BLOCK}, {"nodeLabel": RACK}]
    nodes = [
        a_node(f"{path.replace('_', '-')}-{index}", labels=dict(zip((BLOCK, RACK), path.split("_"), strict=True)))
        for path, size in sizes.items()
        for index in range(size)
    ]
    return [manifest("kueue.x-k8s.io/v1beta2", "Topology", "dc", spec={"levels": levels}), *nodes]


def pods(count):
    return [a_pod(f"p{index}", cpu="8") for index in range(count)]


def part(name, *indexes, **fields):
    return Subgroup(name=name, pods=[{"name": f"p{index}"} for index in indexes], **fields)


def rack_of(answer):
    return [decision.node.rpartition("-")[0] for decision in answer.decisions]


def nested(depth):
    return part("leaf", 0, 1, 2, 3) if depth == 1 else Subgroup(name="inner", subgroups=[nested(depth - 1)])


def test_a_placed_gang_says_which_domains_it_uses(api):
    api.apply(racks(b1_r1=1, b1_r2=1, b1_r3=2, b2_r1=2, b2_r2=2))
    answer = api.allocate(pods(4), required_level=BLOCK, topology_name="dc")
    (gang,) = answer.gangs
    assert (gang.placed, gang.topology_key, gang.domain, gang.proven_best) == (True, BLOCK, "b2", True)
    assert [(used.level, used.count) for used in gang.domains_used] == [(BLOCK, 1), (RACK, 2)]
    assert gang.name
    assert {decision.gang for decision in answer.decisions} == {gang.name}


def test_a_refused_gang_says_how_many_fit_in_the_best_domains(api):
    api.apply(racks(b1_r1=2, b2_r1=3))
    answer = api.allocate(pods(4), required_level=RACK)
    (gang,) = answer.gangs
    assert outcomes(answer) == ["UNSCHEDULABLE"] * 4
    assert [(fit.domain, fit.fitted) for fit in gang.closest] == [("b2/r1", 3), ("b1/r1", 2)]
    assert "cpu" in gang.closest[0].lacking
    assert RACK in gang.message


def test_each_slice_shares_a_domain(api):
    api.apply(racks(b1_r1=3, b1_r2=1, b1_r3=1))
    assert not api.allocate(pods(4), slice_size=2, slice_level=RACK).gangs[0].placed
    assert rack_of(api.allocate(pods(4), slice_size=2, slice_level=RACK, min_count=1)).count("") == 2
    api.apply(racks(b1_r2=2))
    first, second, third, fourth = rack_of(api.allocate(pods(4), slice_size=2, slice_level=RACK))
    assert first == second != third == fourth


def test_nested_slices_keep_to_both_levels(api):
    api.apply(racks(b1_r1=2, b2_r1=2, b3_r1=2, b3_r2=2, b4_r1=4))
    slices = [Slices(size=4, topology={"required_level": BLOCK}), Slices(size=2, topology=IN_A_RACK)]
    placed = rack_of(api.allocate(pods(8), gang=Gang(slices=slices)))
    assert sorted([sorted(placed[:4]), sorted(placed[4:])]) == [["b3-r1", "b3-r1", "b3-r2", "b3-r2"], ["b4-r1"] * 4]
    assert placed[::2] == placed[1::2]


def test_subgroups_are_placed_where_all_of_them_fit(api):
    api.apply(racks(b1_r1=3, b1_r2=4))
    parts = [
        part("a", 0, 1, topology=IN_A_RACK),
        part("b", 2, 3, 4, topology=IN_A_RACK),
        part("c", 5, 6, topology=IN_A_RACK),
    ]
    assert rack_of(api.allocate(pods(7), gang=Gang(subgroups=parts))) == ["b1-r2"] * 2 + ["b1-r1"] * 3 + ["b1-r2"] * 2


def test_the_minimums_of_the_parts_are_the_minimum_of_the_gang(api):
    api.apply(racks(b1_r1=2))
    some_pods = Gang(subgroups=[part("leader", 0), part("workers", 1, 2, 3, min_count=1)])
    answer = api.allocate(pods(4), gang=some_pods)
    assert (outcomes(answer)[0], outcomes(answer).count("PLACED")) == ("PLACED", 2)
    parts = [part("large", 0, 1, 2), part("small", 3)]
    assert "PLACED" not in outcomes(api.allocate(pods(4), gang=Gang(subgroups=parts)))
    assert rack_of(api.allocate(pods(4), gang=Gang(subgroups=parts, min_subgroups=1))) == ["", "", "", "b1-r1"]


def test_a_retry_repeats_the_answer_and_another_option_is_another_request(api):
    api.apply(racks(b1_r1=2, b1_r2=2))
    request = {"request_id": "once", "required_level": BLOCK, "slice_size": 2}
    first, retry = (api.reserve(pods(4), **request) for _ in range(2))
    assert first.decisions[0].gang
    assert (retry.decisions, retry.gangs) == (first.decisions, first.gangs)
    changes = {
        "slice_size": 4,
        "slice_level": RACK,
        "required_level": RACK,
        "preferred_level": RACK,
        "topology_name": "dc",
        "ignore_gang_markings": True,
        "add_pending_members": True,
    }
    for option, value in changes.items():
        with pytest.raises(InvalidArgument, match="was used for a different demand"):
            api.reserve(pods(4), **{**request, option: value})


def test_markings_can_be_ignored_and_pending_members_added(api):
    marking = {"labels": {"moorage/gang": "train"}, "annotations": {"moorage/gang-size": "2"}}
    members = [a_pod(name, **marking) for name in "ab"]
    api.apply([a_node("n"), *members])
    assert outcomes(api.allocate(members[0])) == ["UNSCHEDULABLE"]
    assert outcomes(api.allocate(members[0], ignore_gang_markings=True)) == ["PLACED"]
    first, retry = (api.reserve(members[1], add_pending_members=True, request_id="once") for _ in range(2))
    assert [(each.pod.name, each.node) for each in first.decisions] == [("b", "n"), ("a", "n")]
    assert retry.decisions == first.decisions


def test_a_decision_says_that_its_pod_is_a_placeholder(api):
    api.apply([*racks(b1_r1=3), leader_worker_set(3, startupPolicy="LeaderReady")])
    first, retry = (api.reserve(replica(3)[0], add_pending_members=True, request_id="once") for _ in range(2))
    assert [each.placeholder for each in first.decisions] == [False, True, True]
    assert retry.decisions == first.decisions


def test_a_retry_keeps_each_pod_s_gang_when_the_reasons_are_too_large_to_store(api, monkeypatch):
    monkeypatch.setattr(retries, "_MAX_DETAILS_BYTES", 200)
    api.apply(a_node("n"))
    marking = {"labels": {"moorage/gang": "g"}, "annotations": {"moorage/gang-size": "2"}}
    demand = [a_pod("a", **marking), a_pod("huge", cpu="100"), a_pod("b", **marking), a_pod("alone")]
    first, retry = (api.reserve(demand, request_id="once") for _ in range(2))
    assert [each.gang for each in retry.decisions] == ["gang default/g", "", "gang default/g", ""]
    assert (len(first.decisions[1].reasons), len(retry.decisions[1].reasons)) == (1, 0)


ALL = part("all", 0, 1, 2, 3)
BAD = {
    "key and level": (Gang(topology_key=RACK, topology=IN_A_RACK), "gang.topology_key", "required_level instead"),
    "level": (Gang(topology={"preferred_level": "a rack"}), "gang.topology.preferred_level", "'a rack'"),
    "name alone": (Gang(topology={"name": "rack"}), "gang.topology.name", "'rack' is given without a level"),
    "no size": (Gang(slices=[Slices(topology=IN_A_RACK)]), "gang.slices[0].size", "0 does not divide 4"),
    "inner size": (Gang(slices=[Slices(size=2), Slices(size=4)]), "gang.slices[1].size", "a divisor of 2"),
    "both divisions": (Gang(slices=[Slices(size=2)], subgroups=[ALL]), "gang.slices", "together with `subgroups`"),
    "left out": (Gang(subgroups=[part("a", 0, 1, 3)]), "gang.subgroups", "default/p2 is in none"),
    "twice": (Gang(subgroups=[ALL, part("b", 1)]), "gang.subgroups[1].pods[0]", "'default/p1' is listed twice"),
    "stranger": (Gang(subgroups=[part("a", 0, 9)]), "gang.subgroups[0].pods[1]", "'default/p9' is not in the demand"),
    "no name": (Gang(subgroups=[part("", 0)]), "gang.subgroups[0].name", "''"),
    "same name": (Gang(subgroups=[part("a", 0), part("a", 1)]), "gang.subgroups[1].name", "rename one"),
    "empty": (Gang(subgroups=[ALL, part("b")]), "gang.subgroups[1]", "neither pods nor subgroups"),
    "mixed": (Gang(subgroups=[part("a", 0, subgroups=[ALL])]), "gang.subgroups[0]", "both pods and subgroups"),
    "min_count": (Gang(subgroups=[part("a", 0, min_count=2)]), "gang.subgroups[0].min_count", "2 is more than"),
    "min_subgroups": (Gang(subgroups=[ALL], min_subgroups=2), "gang.min_subgroups", "2 is more than its 1"),
    "deep subgroups": (Gang(subgroups=[nested(9)]), "subgroups[0].subgroups", "more than 8 deep"),
    "deep slices": (Gang(slices=[Slices(size=1)] * 9), "gang.slices[8]", "more than 8 deep"),
    "many": (Gang(subgroups=[Subgroup()] * 10_001), "gang.subgroups", "more than 10,000"),
}


@pytest.mark.parametrize(("gang", "field", "problem"), BAD.values(), ids=BAD.keys())
def test_a_bad_gang_is_refused_by_field_and_value(planning_client, gang, field, problem):
    with pytest.raises(InvalidArgument) as refusal:
        planning_client.reserve(pods(4), gang=gang)
    assert f"{field}: " in str(refusal.value)
    assert problem in str(refusal.value)


def test_the_deepest_gang_is_placed(cluster):
    assert outcomes(cluster(*racks(b1_r1=4)).allocate(pods(4), gang=Gang(subgroups=[nested(8)]))) == ["PLACED"] * 4


def test_a_gang_message_excludes_the_other_gang_arguments(planning_client):
    with pytest.raises(InvalidArgument, match="set them in the message"):
        planning_client.allocate(pods(2), gang=Gang(min_count=1), required_level=RACK)
