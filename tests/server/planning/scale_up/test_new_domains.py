"""Scale-up that adds new racks and blocks."""

import random
import re
from collections import Counter

import pytest

from moorage import InvalidArgument
from moorage_server.planning.scale_up import draft, new_domains
from tests.server.planning.scale_up.plans import (
    add_nodes,
    carry_out,
    node_template,
    one_of,
    placements,
    pod_affinity,
    reasons,
    requirements_of,
    some_pods,
)
from tests.server.planning.scale_up.test_node_pools import SIZES, a_pool, seeds
from tests.support.objects import HOSTNAME, ZONE, a_node, a_pod
from tests.support.plan_gangs import BLOCK, KUEUE_TOPOLOGY, RACK, kubernetes, kueue, members, racked
from tests.support.plans import running

CLIQUE = "nvidia.com/gpu.clique"


def growing(template, *levels):
    return {**template, "newDomains": [{"key": key, "maxNodes": nodes} for key, nodes in levels]}


def nodes_by(plan, *keys):
    return dict(Counter("/".join(node.labels[key] for key in keys) for node in plan.nodes))


def pending(count, name="job", cpu=8):
    return members(name, [None] * count, cpu)


def test_a_new_rack_is_in_the_block_of_the_copy_and_has_an_unused_name(client):
    client.apply([KUEUE_TOPOLOGY, racked("ax1"), a_node("other", labels={BLOCK: "b", RACK: "new-rack-1"})])
    demand = kueue("job", pending(3), RACK)
    plan = client.scale_up(demand, templates=growing({"copy": "ax1"}, (RACK, 4)))
    assert nodes_by(plan, BLOCK, RACK) == {"a/new-rack-2": 3}
    assert plan.nodes[0].new_domains == {RACK: "new-rack-2"}
    add_nodes(client, plan)
    assert placements(client.reserve(demand)).keys() == placements(plan).keys()


def test_each_gang_gets_a_clique_with_room_for_it(client):
    client.apply(a_node("n1", labels={CLIQUE: "c.1"}))
    demand = [each for name in "abc" for each in kubernetes(name, pending(3 if name < "c" else 2, name), level=CLIQUE)]
    plan = client.scale_up(demand, templates=growing({"copy": "n1"}, (CLIQUE, 5)))
    assert nodes_by(plan, CLIQUE) == {"new-clique-1": 5, "new-clique-2": 3}
    carry_out(client, plan, demand)


def test_a_gang_that_is_larger_than_a_new_rack_is_told_its_size(client):
    plan = client.scale_up(kubernetes("job", pending(3), level=RACK), templates=growing(node_template("t"), (RACK, 2)))
    message = f"the pod would fit, but its gang would not within the node limit of 2 in a new {RACK}"
    assert (list(plan.nodes), reasons(plan)) == ([], {"t": [("GANG", message)]})


def test_an_existing_rack_grows_if_that_is_cheaper(client):
    client.apply(racked("ax1"))
    templates = [growing({"name": "new", "copy": "ax1"}, (RACK, 4)), {"copy": "ax1", "maxCount": 1}]
    for size, want in ((2, {"x": 1}), (3, {"new-rack-1": 3})):
        assert (
            nodes_by(client.scale_up(kubernetes("job", pending(size), level=RACK), templates=templates), RACK) == want
        )


def test_templates_share_a_new_rack_only_within_one_zone(client):
    demand = kubernetes("job", [a_pod(kind, nodeSelector={"kind": kind}) for kind in ("head", "worker")], level=RACK)
    for zones, want in (("aa", {"new-rack-1": 2}), ("ab", {})):
        templates = [
            growing(node_template(kind, labels={"kind": kind, ZONE: zone}), (RACK, 2))
            for kind, zone in zip(("head", "worker"), zones, strict=True)
        ]
        assert nodes_by(client.scale_up(demand, templates=templates), RACK) == want


def test_single_pods_fill_one_rack_after_another_unless_they_must_be_apart(client):
    apart = {"labels": {"app": "a"}, "affinity": pod_affinity("podAntiAffinity", "a", RACK)}
    for pods, want in ((some_pods(7, "8"), [3, 3, 1]), (some_pods(4, **apart), [1, 1, 1, 1])):
        plan = client.scale_up(pods, templates=growing(node_template("t"), (RACK, 3)))
        assert list(nodes_by(plan, RACK).values()) == want


def test_a_node_pool_can_add_a_rack_unless_it_lists_its_racks(client):
    pools = [a_pool("listed", (RACK, "In", "x"), weight=9), a_pool("any", (RACK, "Exists"), (ZONE, "In", "a", "b"))]
    demand = kubernetes("job", pending(2, cpu=2), level=RACK)
    plan = client.scale_up(demand, templates=[*pools, growing(SIZES[0], (RACK, 2))])
    assert nodes_by(plan, "karpenter.sh/nodepool", RACK) == {"any/new-rack-1": 2}
    assert requirements_of(plan.nodes[0]) == {(RACK, "In", "new-rack-1"), (ZONE, "In", "a")}
    assert "rules out a new domain" in plan.skipped[0].reason


def test_a_refusal_says_if_it_is_for_lack_of_new_domains_to_try(client, monkeypatch):
    monkeypatch.setattr(new_domains, "MAX_DOMAIN_VARIANTS", 2)
    templates = [growing(node_template(name, cpu), (RACK, 1)) for name, cpu in (("t", "8"), ("too-small", "1"))]
    plan = client.scale_up(some_pods(3, "8"), templates=templates)
    assert len(plan.nodes) == 2
    assert reasons(plan)["t"][0][1].endswith("of which one plan can add only 2 with this many templates")


def test_slices_are_tried_in_one_of_the_new_blocks_and_racks_that_are_alike(client, monkeypatch):
    built, build = [], draft.build_node
    monkeypatch.setattr(
        draft, "build_node", lambda variant, *more: built.append(variant.labels) or build(variant, *more)
    )
    client.apply(KUEUE_TOPOLOGY)
    template = growing(node_template("t"), (BLOCK, 8), (RACK, 2))
    client.scale_up(kueue("job", pending(4), BLOCK, (RACK, 2)), templates=template)
    assert {labels[RACK] for labels in built} == {"new-rack-1", "new-rack-2"}


BAD = {
    "no size": ([(RACK, 0)], "new_domains[0].max_nodes: is missing or 0"),
    "twice": ([(RACK, 1), (RACK, 2)], "is there twice"),
    "not a label": ([("a b", 1)], "'a b' is not a label's key"),
    "the host name": ([(HOSTNAME, 1)], "is always the node's name"),
    "an open label": ([(BLOCK, 1)], "is also in the requirements"),
    "too many": ([(key, 1) for key in "abcde"], "give up to 4"),
}


@pytest.mark.parametrize(("levels", "said"), BAD.values(), ids=BAD.keys())
def test_bad_levels_are_refused(client, levels, said):
    with pytest.raises(InvalidArgument, match=re.escape(said)):
        client.scale_up(a_pod("p"), templates=growing(node_template("t", open=[one_of(BLOCK, "a")]), *levels))


@pytest.mark.parametrize("seed", seeds(6, 30))
def test_a_new_block_is_added_if_and_only_if_its_racks_hold_the_slices(client, seed):
    rng = random.Random(seed)
    rack, racks, size, slices = rng.randint(2, 5), rng.randint(1, 4), rng.randint(2, 4), rng.randint(1, 4)
    cpu = rng.choice([3, 5, 8])
    client.apply([KUEUE_TOPOLOGY, racked("ax1"), running("busy", "ax1", "8")])
    demand = kueue("job", pending(size * slices, cpu=cpu), BLOCK, (RACK, size))
    levels = [(BLOCK, rack * racks), (RACK, rack)][:: -1 if racks > 1 else 1]
    plan = client.scale_up(demand, templates=growing({"copy": "ax1"}, *levels))
    fits = racks * (rack * (8 // cpu) // size) >= slices
    assert len(placements(plan)) == (size * slices if fits else 0)
    assert len(nodes_by(plan, BLOCK)) == fits
    assert all(count <= rack for count in nodes_by(plan, RACK).values())
    assert all(node.pods for node in plan.nodes)
    add_nodes(client, plan)
    assert placements(client.reserve(demand)).keys() == placements(plan).keys()
