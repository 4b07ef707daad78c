"""Each plan is carried out on a real worker, and compared with brute force."""

import itertools
import random
from collections import Counter
from functools import partial

import pytest

from moorage import FailedPrecondition
from moorage.v1.headroom_pb2 import COUNT_BOUND_EXACT
from tests.support.answers import devices, phases
from tests.support.objects import ZONE, a_node
from tests.support.plans import (
    a_budget,
    bind,
    blockers,
    moves,
    random_nodes,
    random_pod,
    remove,
    running,
    verdict,
    victims,
)


def populated(cluster, rng, nodes, pods):
    """The client, the pending form of each bound pod, and their nodes."""
    client, documents, node_of = cluster(*random_nodes(rng, nodes)), {}, {}
    for index in range(pods):
        document = random_pod(rng, f"p{index}", priority=rng.choice([-5, 0, 0, 10, 10, 200]))
        if node := bind(client, document):
            documents[f"p{index}"], node_of[f"p{index}"] = document, node
    return client, documents, node_of


def fits_without(client, demand, names, options):
    answer = client.reserve(demand, victims=names, **options)
    client.release(answer.reservation_id)
    return all(decision.node for decision in answer.decisions)


def disruption_cost(documents, names):
    """Every pod with app=a is under one budget that allows one disruption."""
    priorities = [documents[name]["spec"]["priority"] + 2**31 for name in names]
    protected = sum(documents[name]["metadata"]["labels"]["app"] == "a" for name in names)
    return max(protected - 1, 0), max(priorities, default=-1), sum(priorities), len(names)


def check_preemption(cluster, seed):
    rng = random.Random(seed)
    client, documents, _ = populated(cluster, rng, 2, 8)
    client.apply(a_budget("a", status={"disruptionsAllowed": 1}))
    size = rng.choice([1, 1, 2])
    demand = [random_pod(rng, f"new{each}", priority=100, cpu=str(rng.randint(2, 5 - size))) for each in range(size)]
    options = {} if size == 1 else rng.choice([{"gang": True}, {"topology_key": ZONE}])
    before = client.describe().revision
    plan = client.preempt(demand, **options)
    assert client.describe().revision == before

    lower = [name for name, each in documents.items() if each["spec"]["priority"] < 100]
    subsets = [each for count in range(len(lower) + 1) for each in itertools.combinations(lower, count)]
    subsets.sort(key=lambda names: disruption_cost(documents, names))
    best = next((names for names in subsets if fits_without(client, demand, names, options)), None)
    # The search for a gang claims no proof if it could evict a pod that a member has affinity for.
    may_lose_affinity = size > 1 and any("podAffinity" in each["spec"].get("affinity", ()) for each in demand)
    if verdict(plan) != "POSSIBLE":
        assert (verdict(plan), best) == ("BLOCKED", None) or (verdict(plan) == "UNDECIDED" and may_lose_affinity)
        return "blocked"
    chosen = victims(plan)
    assert plan.least_harm or may_lose_affinity, seed
    assert not plan.least_harm or disruption_cost(documents, chosen) == disruption_cost(documents, best), seed
    for count in range(len(chosen)):
        assert not any(fits_without(client, demand, fewer, options) for fewer in itertools.combinations(chosen, count))

    held = client.reserve(demand, victims=[victim.pod for victim in plan.victims], **options)
    assert [(each.node, devices(each)) for each in held.decisions] == [(e.node, devices(e)) for e in plan.decisions]
    for name in chosen:
        with pytest.raises(FailedPrecondition, match="victims remain"):
            client.confirm(held.reservation_id)
        remove(client, [name])
    client.confirm(held.reservation_id)
    assert {phases(client)[each["metadata"]["name"]] for each in demand} == {"CONFIRMED"}
    if not plan.least_harm:
        return "unproven"
    return "victims" if chosen else "none"


def can_place_all(client, documents, nodes):
    """Tries every node for every pod, in every order."""
    dead_ends = set()

    def extend(placed):
        if len(placed) == len(documents):
            return True
        if placed in dead_ends:
            return False
        for name, node in itertools.product(sorted(documents.keys() - dict(placed).keys()), nodes):
            answer = client.reserve(documents[name], nodes=node)
            if answer.decisions[0].node:
                found = extend(placed | {(name, node)})
                client.release(answer.reservation_id)
                if found:
                    return True
        dead_ends.add(placed)
        return False

    return extend(frozenset())


def mixed_case(cluster, seed):
    """As `populated`, with the nodes to drain. None asks Drain to find some."""
    rng = random.Random(seed)
    return *populated(cluster, rng, 4, rng.randint(4, 10)), rng.choice([None, ["n0"], ["n1", "n2"]])


def tight_case(cluster, seed):
    """The other nodes have exactly as much CPU as the pods of n0 request, so that greedy placement often fails."""
    rng = random.Random(seed)
    sizes = [rng.randint(5, 20) for _ in range(5)]
    first, second = sum(sizes[:2]) + rng.randint(0, 1), sizes[2]
    cpus = [sum(sizes), first, second, sum(sizes) - first - second]
    client = cluster(*(a_node(f"n{index}", str(cpu)) for index, cpu in enumerate(cpus)))
    documents = {f"p{index}": running(f"p{index}", None, str(size)) for index, size in enumerate(sizes)}
    return client, documents, {name: bind(client, each, nodes="n0") for name, each in documents.items()}, ["n0"]


def cordon(client, names):
    """The nodes stay in the zones that `random_nodes` gives them, so they are still spread domains."""
    client.apply([a_node(name, labels={ZONE: f"z{int(name[1:]) % 2}"}, unschedulable=True) for name in names])


def can_remove(make_case, seed, nodes):
    """Whether brute force finds places for the pods of these nodes, in a new copy of the seed's cluster."""
    client, documents, node_of, _ = make_case(seed)
    moving = {name: documents[name] for name, node in node_of.items() if node in nodes}
    remove(client, moving)
    cordon(client, nodes)
    return can_place_all(client, moving, sorted({"n0", "n1", "n2", "n3"} - set(nodes)))


def check_blockers(make_case, seed, plan, named, node_of):
    """These pods have controllers and no budgets, so only the lack of a place can block a node."""
    assert {code for code, _ in blockers(plan)} <= {"NO_PLACE"}, seed
    removable = []
    for node in plan.nodes:
        assert bool(node.blockers) == (verdict(node) != "POSSIBLE"), seed
        assert all(node_of[each.pod.name] == node.node for each in node.blockers), seed
        if verdict(node) == "POSSIBLE":
            removable.append(node.node)
        elif named:
            assert (verdict(node), can_remove(make_case, seed, named)) == ("BLOCKED", False), seed
        elif verdict(node) == "BLOCKED":
            assert not can_remove(make_case, seed, [*removable, node.node]), seed
    if verdict(plan) == "BLOCKED":
        assert any(node.blockers for node in plan.nodes), seed
        assert named or {verdict(node) for node in plan.nodes} == {"BLOCKED"}, seed


def check_drain(make_case, seed):
    client, documents, node_of, named = make_case(seed)
    plan = client.drain(named)
    check_blockers(make_case, seed, plan, named, node_of)
    if verdict(plan) != "POSSIBLE":
        return verdict(plan).lower()
    going = [node.node for node in plan.nodes if verdict(node) == "POSSIBLE"]
    assert moves(plan).keys() == {name for name, node in node_of.items() if node in going}
    remove(client, moves(plan))
    cordon(client, going)
    for move in plan.moves:
        assert move.from_node == node_of[move.decision.pod.name]
        assert bind(client, documents[move.decision.pod.name], nodes=move.decision.node) == move.decision.node
    return "moves" if plan.moves else "none"


def check_headroom(cluster, seed):
    rng = random.Random(seed)
    client, _, _ = populated(cluster, rng, 4, 4)
    state, policy = rng.getstate(), rng.choice(["spread", "pack"])

    def copy(name):
        rng.setstate(state)
        document = random_pod(rng, name)
        del document["metadata"]["uid"]
        return document

    found = client.headroom(copy("new"), policy=policy)
    count = found.pods[0].count
    decisions = client.reserve([copy(f"new-copy-{index}") for index in range(count + 1)], policy=policy).decisions
    assert found.pods[0].bound == COUNT_BOUND_EXACT
    assert [bool(each.node) for each in decisions] == [True] * count + [False]
    assert Counter(each.node for each in decisions[:-1]) == {
        each.node: each.count for each in found.nodes if each.count
    }
    assert {each.subject: each.nodes for each in decisions[-1].reasons if each.subject} == {
        each.subject: each.nodes for each in found.pods[0].limits if each.subject
    }
    after = client.headroom(copy("new"), policy=policy)
    assert [each.stranded for each in found.gpus] == pytest.approx([each.free for each in after.gpus])
    return "room" if count else "full"


@pytest.mark.parametrize("seeds", [10, pytest.param(30, marks=pytest.mark.slow)])
def test_preemption_picks_the_cheapest_victims_needs_them_all_and_can_be_carried_out(cluster, seeds):
    results = Counter(check_preemption(cluster, seed) for seed in range(seeds))
    assert results.keys() >= {"victims", "none", "blocked"}
    assert results["unproven"] <= 2


@pytest.mark.parametrize(
    ("case", "seeds"),
    [
        (mixed_case, 8),
        pytest.param(mixed_case, 30, marks=pytest.mark.slow),
        pytest.param(tight_case, 7, marks=pytest.mark.slow),
    ],
)
def test_a_drain_can_be_carried_out_or_brute_force_fails_too(cluster, case, seeds):
    results = Counter(check_drain(partial(case, cluster), seed) for seed in range(seeds))
    assert results.keys() >= {"moves", "blocked"}
    # Only a drain without named nodes may be undecided, since it does not search exhaustively.
    assert results["undecided"] <= 2


def test_headroom_is_what_reserve_gives_one_after_another(cluster):
    assert {check_headroom(cluster, seed) for seed in range(40)} == {"room", "full"}
