"""Each plan is carried out on a real worker, and compared with brute force."""

import itertools
import random
from collections import Counter

import pytest

from moorage import FailedPrecondition
from moorage.v1.headroom_pb2 import COUNT_BOUND_EXACT
from tests.support.answers import devices, phases
from tests.support.objects import ZONE
from tests.support.plans import (
    a_budget,
    bind,
    moves,
    random_nodes,
    random_pod,
    remove,
    verdict,
    victims,
)


def populated(cluster, rng, nodes, pods):
    """The client, the pending form of each bound pod, and their nodes."""
    client, documents, homes = cluster(*random_nodes(rng, nodes)), {}, {}
    for index in range(pods):
        document = random_pod(rng, f"p{index}", priority=rng.choice([-5, 0, 0, 10, 10, 200]))
        if node := bind(client, document):
            documents[f"p{index}"], homes[f"p{index}"] = document, node
    return client, documents, homes


def fits_without(client, demand, names, options):
    answer = client.reserve(demand, victims=names, **options)
    client.release(answer.reservation_id)
    return all(decision.node for decision in answer.decisions)


def harm(documents, names):
    """Every pod with app=a is under one budget that allows one disruption."""
    priorities = [documents[name]["spec"]["priority"] + 2**31 for name in names]
    guarded = sum(documents[name]["metadata"]["labels"]["app"] == "a" for name in names)
    return max(guarded - 1, 0), max(priorities, default=-1), sum(priorities), len(names)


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
    subsets.sort(key=lambda names: harm(documents, names))
    best = next((names for names in subsets if fits_without(client, demand, names, options)), None)
    if verdict(plan) != "POSSIBLE":
        needs_company = size > 1 and any("podAffinity" in each["spec"].get("affinity", ()) for each in demand)
        assert (verdict(plan), best) == ("BLOCKED", None) or (verdict(plan) == "UNDECIDED" and needs_company)
        return "blocked"
    chosen = victims(plan)
    assert not plan.least_harm or harm(documents, chosen) == harm(documents, best)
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
    return "victims" if chosen else "none"


def check_drain(cluster, seed):
    rng = random.Random(seed)
    client, documents, homes = populated(cluster, rng, 4, rng.randint(4, 10))
    plan = client.drain(rng.choice([None, ["n0"], ["n1", "n2"]]))
    if verdict(plan) != "POSSIBLE":
        assert any(node.blockers for node in plan.nodes)
        return "blocked"
    going = [node.node for node in plan.nodes if verdict(node) == "POSSIBLE"]
    assert moves(plan).keys() == {name for name, node in homes.items() if node in going}
    remove(client, moves(plan))
    client.delete([f"Node/{name}" for name in going])
    for move in plan.moves:
        assert move.from_node == homes[move.decision.pod.name]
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


def test_preemption_does_least_harm_spares_nobody_and_works(cluster):
    assert {check_preemption(cluster, seed) for seed in range(30)} == {"victims", "none", "blocked"}


def test_a_drain_can_be_carried_out(cluster):
    assert {check_drain(cluster, seed) for seed in range(30)} >= {"moves", "blocked"}


def test_headroom_is_what_reserve_gives_one_after_another(cluster):
    assert {check_headroom(cluster, seed) for seed in range(40)} == {"room", "full"}
