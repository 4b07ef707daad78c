"""The levels by which the report groups nodes."""

import pytest

from tests.cli.report.clusters import BLOCK, GPU, RACK, a_topology, facts_of, load_teams
from tests.support.objects import ZONE, a_node, manifest


def domains(facts):
    return {(*rack.parents, rack.name): [host.name for host in rack.hosts] for rack in facts.racks}


def hyper_node(name, tier, kind, *members):
    selected = [{"type": kind, "selector": {"exactMatch": {"name": member}}} for member in members]
    return manifest("topology.volcano.sh/v1alpha1", "HyperNode", name, spec={"tier": tier, "members": selected})


@pytest.mark.parametrize(
    ("labels", "given", "used"),
    [
        ([RACK, ZONE], [], [RACK]),
        (["track", ZONE], [], [ZONE]),
        ([RACK, "row"], ["row", RACK, "row"], ["row", RACK]),
        (["row"], [], []),
    ],
)
def test_without_a_topology_the_levels_are_given_or_guessed(client, labels, given, used):
    client.apply([a_node("n", labels=dict.fromkeys(labels, "x")), a_topology("of-other-nodes", "aisle")])
    assert facts_of(client, levels=given).levels == used


def test_racks_of_one_name_in_two_blocks_stay_apart_and_nodes_outside_the_topology_go_last(client):
    load_teams(client)
    client.apply(
        [a_node("a-stray", resources={GPU: "1"}), a_node("b1-loose", resources={GPU: "1"}, labels={BLOCK: "b1"})]
    )
    assert list(domains(facts_of(client)).items()) == [
        (("b1", "r1"), ["b1-r1-a", "b1-r1-b"]),
        (("b1", "r2"), ["b1-r2-a", "b1-r2-b"]),
        (("b1", ""), ["b1-loose"]),
        (("b2", "r1"), ["b2-r1-a", "b2-r1-b"]),
        (("", ""), ["a-stray"]),
    ]


def test_the_topology_with_the_most_gpu_nodes_is_drawn_unless_another_is_named(client):
    load_teams(client)
    client.apply([a_topology("cpus", "aisle"), *(a_node(f"cpu-{at}", labels={"aisle": "1"}) for at in range(9))])
    assert (facts_of(client).topology, facts_of(client).levels) == ("Topology network", [BLOCK, RACK])
    assert facts_of(client, topology="cpus").levels == ["aisle"]


def test_hypernodes_are_drawn_by_tier_and_a_broken_tree_is_named(client, run):
    leaves = [hyper_node("leaf-1", 1, "Node", "a", "b"), hyper_node("leaf-2", 1, "Node", "c")]
    client.apply([*map(a_node, "abcd"), *leaves, hyper_node("spine", 2, "HyperNode", "leaf-1", "leaf-2")])
    assert domains(facts_of(client)) == {("spine", "leaf-1"): ["a", "b"], ("spine", "leaf-2"): ["c"], ("", ""): ["d"]}
    client.apply([hyper_node("leaf-2", 1, "Node", "a")])
    assert domains(facts := facts_of(client)) == {("",): list("abcd")}
    assert "node a is a member of both" in facts.topology_note
    assert facts.topology_note in run("report", "-o", "-", "--topology", "HyperNodes", code=2).stderr
