"""Plans for random clusters with partitions, affinity, volumes and budgets are carried out, and are the cheapest."""

import json
import random
from collections import Counter

import pytest

from tests.support.answers import devices, outcomes
from tests.support.plans import remove, verdict
from tests.support.room_model import Place, bound_manifests, cost_of, pod_manifest, random_case


def carry_out(case, client, plan):
    """Makes each move in the model and on the worker, both of which must allow it. Gives the moved pods."""
    placed, moved = dict(case.placed), []
    pods, nodes = {pod.name: pod for pod in placed}, {node.name: node for node in case.nodes}
    for move in plan.moves:
        pod, place = pods.pop(move.decision.pod.name), Place(nodes[move.decision.node], *devices(move.decision))
        assert placed.pop(pod).node.name == move.from_node
        assert case.fits(pod, place, placed)
        remove(client, [pod.name])
        assert outcomes(client.allocate(pod_manifest(pod), nodes=place.node.name)) == ["PLACED"]
        # The replacement needs a UID of its own, since the worker skips an object whose UID was deleted.
        replacement = json.dumps(bound_manifests(pod, place)).replace(f'"uid-{pod.name}"', f'"new-uid-{pod.name}"')
        assert not client.apply(json.loads(replacement)).skipped
        placed[pod] = place
        moved.append(pod)
    assert case.may_evict(moved)
    assert case.has_room(placed)
    if isinstance(case.wanted, int):
        assert len(set(plan.empty_nodes) - {place.node.name for place in placed.values()}) == case.wanted
    else:
        answer = client.reserve(**case.question())
        assert outcomes(answer) == ["PLACED"] * len(case.wanted)
        assert [(e.node, devices(e)) for e in answer.decisions] == [(e.node, devices(e)) for e in plan.decisions]
    return moved


def check(cluster, seed):
    """Gives what the case has shown."""
    case = random_case(random.Random(seed))
    client, cheapest = cluster(*case.objects()), case.cheapest()
    before = client.describe().revision
    plan = client.make_room(**case.question())
    assert client.describe().revision == before
    if cheapest is None:
        assert (verdict(plan), list(plan.moves)) in (("BLOCKED", []), ("UNDECIDED", []))
        return {verdict(plan).lower()}
    assert verdict(plan) == "POSSIBLE", plan.message
    moved = carry_out(case, client, plan)
    assert (plan.disturbed_gpus, plan.disturbed_pods) == cost_of(moved) == cheapest
    assert plan.gpus_lower_bound <= plan.disturbed_gpus
    shown = {"proven" if plan.proven_least else "unproven", *(pod.rule for pod in moved)}
    return shown | {"repacked" for move in plan.moves if move.from_node == move.decision.node}


# The last two move a pod with anti-affinity, and repack a partition.
MORE_SEEDS = pytest.param([*range(30, 150), 154, 259], marks=pytest.mark.slow)


@pytest.mark.parametrize("seeds", [range(30), MORE_SEEDS], ids=["few", "many"])
def test_a_plan_is_found_if_there_is_one_and_works_and_is_the_cheapest(cluster, seeds):
    shown = Counter()
    for seed in seeds:
        print("seed", seed)
        shown.update(check(cluster, seed))
    assert shown.keys() >= {
        "proven",
        "blocked",
        "repacked",
        "volume",
        *(["apart", "spread"] if len(seeds) > 30 else []),
    }
    assert shown["undecided"] + shown["unproven"] <= len(seeds) / 15
