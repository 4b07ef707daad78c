"""The columns are the same whether their rows were refreshed one by one or many at once."""

import random

import pytest

from moorage_server.manifests import read_object
from moorage_server.plugins.registry import empty_state
from moorage_server.state import keys
from tests.support.objects import a_node, a_pod

RESOURCES = ("cpu", "memory", "pods", "example.com/x")


def random_object(rng):
    node, cpu, memory = f"n{rng.randrange(60)}", f"{rng.randrange(9000)}m", str(rng.choice([0, 3, 10**9 + 7, 2**62]))
    resources = {"example.com/x": str(rng.randrange(3))}
    if rng.random() < 0.5:
        return read_object(a_node(node, cpu, memory, resources={**resources, "pods": str(rng.randrange(4))}))
    return read_object(a_pod(f"p{rng.randrange(90)}", cpu, memory, resources=resources, nodeName=node))


def columns(state):
    free = [state.resources.free(resource).tolist() for resource in RESOURCES]
    return free, state.resources.emptiness(100, 1000)[state.nodes.alive].tolist()


@pytest.mark.parametrize("seed", range(3))
def test_both_ways_to_refresh_agree(seed):
    rng, one_by_one, at_once = random.Random(seed), empty_state(), empty_state()
    for _ in range(5):
        for _ in range(100):
            record, deleted = random_object(rng), rng.random() < 0.2
            for state in (one_by_one, at_once):
                state.put(keys.key_of(record), None if deleted else record)
            columns(one_by_one)
        assert columns(at_once) == columns(one_by_one)
        for resource in RESOURCES:
            least = at_once.resources.free(resource)[at_once.nodes.alive].min()
            assert not at_once.resources.fits_everywhere(resource, least + 1)
