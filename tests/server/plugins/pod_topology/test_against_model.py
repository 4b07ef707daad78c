import random

import pytest

from moorage_server.plugins.pod_topology import index as topology_index
from tests.support.objects import a_node
from tests.support.topology import World, random_namespace, random_node, random_pod
from tests.support.topology_model import Model

NODES = [f"n{index}" for index in range(7)]


def change(rng, world):
    roll = rng.random()
    if roll < 0.55:
        world.put(random_pod(rng, f"p{rng.randrange(12)}", rng.choice(NODES), rules=0.2))
    elif roll < 0.65:
        world.put(random_node(rng, rng.choice(NODES)))
    elif roll < 0.73:
        world.put(random_namespace(rng))
    elif roll < 0.75:
        grow(world)
    else:
        kind = rng.choice(("Pod", "Pod", "Pod", "Pod", "Node", "Namespace"))
        if world.manifests[kind]:
            world.delete(kind, rng.choice(list(world.manifests[kind])))


def grow(world):
    """Enlarge the table, and leave its new rows to be used next."""
    names = [f"spare{index}" for index in range(world.nodes.size)]
    for name in names:
        world.put(a_node(name))
    for name in names:
        world.delete("Node", name)


@pytest.mark.parametrize("caches", ["roomy", "tiny"])
@pytest.mark.parametrize("seed", range(12))
def test_vector_form_plain_form_and_model_agree_through_random_changes(seed, caches, monkeypatch):
    if caches == "tiny":
        for limit in ("_MOST_TALLIES", "_MOST_VIEWS", "_FEW_TALLIES"):
            monkeypatch.setattr(topology_index, limit, 2)
    rng = random.Random(f"{seed} {caches}")
    world = World(*(random_node(rng, name) for name in NODES[:5]))
    regulars = [random_pod(rng, "new") for _ in range(5)]
    for _ in range(50):
        change(rng, world)
        model = Model(world.manifests)
        for pod in (rng.choice(regulars), random_pod(rng, "new")):
            assert world.feasible(pod) == model.feasible(pod)
            names = [name for name in model.nodes if rng.random() < 0.8]
            assert world.scores(pod, names, "pod-affinity") == model.affinity_scores(pod, names)
            assert world.scores(pod, names, "topology-spread") == model.spread_scores(pod, names)


@pytest.mark.parametrize("seed", range(8))
def test_explanations_do_not_depend_on_the_order_of_arrival(seed):
    rng = random.Random(seed)
    world, pods = World(), [random_pod(rng, "new", rules=0.5) for _ in range(10)]
    for _ in range(80):
        change(rng, world)
        for rule in world.rules(rng.choice(pods)):
            rule.filter(world.nodes.alive.copy())
    manifests = [each for kind in world.manifests.values() for each in kind.values()]
    fresh = World(*rng.sample(manifests, len(manifests)))
    for pod in pods:
        for node in world.manifests["Node"]:
            assert world.reasons(pod, node) == fresh.reasons(pod, node)
