"""Empty and dead nodes in a drain, and draining all the nodes of a selector."""

import random
from itertools import product

import pytest

from moorage import InvalidArgument, NotFound
from tests.support.objects import HOSTNAME, a_node
from tests.support.plans import blockers, moves, running, verdict
from tests.support.topology import constraint, having

OLD = {"pool": "old"}


def can_go(plan):
    return sorted(node.node for node in plan.nodes if verdict(node) == "POSSIBLE")


def dead(name):
    node = a_node(name)
    node["status"]["conditions"] = [{"type": "Ready", "status": "Unknown"}]
    return node


def with_room_in_use(cpus):
    nodes = [a_node("old", labels=OLD), a_node("used"), a_node("empty")]
    pods = [running("a", "old", "2"), running("b", "used", str(8 - cpus)), running("agent", "empty", owner="DaemonSet")]
    return [*nodes, *pods]


@pytest.mark.parametrize("asked", [{"nodes": "old"}, {"node_selector": "pool=old"}])
@pytest.mark.parametrize(
    ("room", "empty_nodes", "want"),
    [(2, None, "used"), (2, "never", "used"), (2, "any", "empty"), (1, None, "empty"), (1, "never", None)],
)
def test_an_empty_node_is_filled_only_as_allowed(cluster, asked, room, empty_nodes, want):
    plan = cluster(*with_room_in_use(room)).drain(empty_nodes=empty_nodes, **asked)
    assert (moves(plan).get("a"), list(plan.filled_nodes)) == (want, ["empty"] if want == "empty" else [])
    assert verdict(plan) == ("POSSIBLE" if want else "BLOCKED")
    assert [each.subject for each in plan.nodes[0].blockers] == ([] if want else ["empty"])


def test_a_refusal_that_empty_nodes_would_not_help_keeps_its_reasons(cluster):
    api = cluster(a_node("old"), a_node("empty", "1"), running("a", "old", "2"))
    (blocker,) = api.drain("old", empty_nodes="never").nodes[0].blockers
    assert (blocker.subject, [reason.subject for reason in blocker.refusal.reasons]) == ("", ["cpu"])


def test_a_spared_node_is_still_a_spread_domain(cluster):
    web = {"labels": {"app": "web"}, "spreads": [constraint(having(app="web"), HOSTNAME, nodeTaintsPolicy="Honor")]}
    api = cluster(*map(a_node, ("old", "used", "empty")), running("a", "old", **web), running("b", "used", **web))
    assert (moves(api.drain("old")), verdict(api.drain("old", empty_nodes="never"))) == ({"a": "empty"}, "BLOCKED")


@pytest.mark.parametrize("seed", range(12))
def test_as_few_empty_nodes_are_filled_as_brute_force_needs(cluster, seed):
    rng = random.Random(seed)
    free = {"u0": rng.randint(0, 5), "u1": rng.randint(0, 5), "e0": 8, "e1": 8, "e2": 8}
    sizes = [rng.choice([1, 2, 4]) for _ in range(4)]
    api = cluster(
        *map(a_node, free),
        a_node("old", "16"),
        *(running(name, name, str(8 - free[name])) for name in ("u0", "u1")),
        *(running(f"p{index}", "old", str(size)) for index, size in enumerate(sizes)),
    )

    def fits(nodes):
        return all(sum(size for size, on in zip(sizes, nodes, strict=True) if on == n) <= free[n] for n in free)

    fewest = min(len(set(nodes) - {"u0", "u1"}) for nodes in product(free, repeat=4) if fits(nodes))
    plan = api.drain("old")
    assert fits([node for _, node in sorted(moves(plan).items())])
    assert len(plan.filled_nodes) == fewest


def test_a_dead_node_is_neither_freed_nor_filled(cluster):
    api = cluster(a_node("old"), dead("down"), running("a", "old"))
    found = api.drain()
    assert (can_go(found), blockers(found)) == ([], [("NOT_READY", ""), ("NO_PLACE", "a")])
    assert verdict(api.drain("old")) == "BLOCKED"
    assert can_go(api.drain("down")) == can_go(api.drain(waive="not-ready")) == ["down"]


def test_the_nodes_of_a_selector_go_together_or_not_at_all(cluster):
    old = [each for name in "xy" for each in (a_node(name, "5", labels=OLD), running(f"on-{name}", name, "5"))]
    api = cluster(*old, a_node("spare"))
    assert can_go(api.drain(node_selector="pool=old")) == ["x"]
    assert verdict(api.drain(node_selector="pool=old", together=True)) == "BLOCKED"
    api.apply(a_node("another"))
    assert api.drain(node_selector="pool=old", together=True) == api.drain(["x", "y"])
    with pytest.raises(NotFound, match="no node matches 'pool=new'"):
        api.drain(node_selector="pool=new", together=True)
    for wrong in ({}, {"node_selector": "pool=old", "limit": 1}):
        with pytest.raises(InvalidArgument, match="give a selector, and no limit"):
            api.drain(together=True, **wrong)
