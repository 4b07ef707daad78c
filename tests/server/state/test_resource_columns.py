"""The columns are the same whether pods arrive one by one, or many at once from the store."""

import random

import pytest

from moorage_server.manifests import read_object
from moorage_server.plugins.registry import empty_state
from moorage_server.state import codec, keys
from tests.support.objects import a_node, a_pod

RESOURCES = ("cpu", "memory", "pods", "example.com/x")


def random_amounts(rng, largest):
    memory = str(rng.choice([0, 3, 10**9 + 7, largest]))
    return {"cpu": f"{rng.randrange(9000)}m", "memory": memory, "resources": {"example.com/x": str(rng.randrange(3))}}


def random_node(rng):
    node = a_node(f"n{rng.randrange(40)}", **random_amounts(rng, 2**62))
    node["status"]["allocatable"]["pods"] = str(rng.randrange(6))
    return read_object(node)


def random_pod(rng, largest):
    return read_object(
        a_pod(f"p{rng.randrange(150)}", nodeName=f"n{rng.randrange(45)}", **random_amounts(rng, largest))
    )


def columns(state):
    """By node name, since the rows depend on the order of changes."""
    arrays = [*map(state.resources.free, RESOURCES), state.resources.emptiness(100, 1000)]
    return {name: [each[node.row] for each in arrays] for name, node in state.nodes.by_name.items() if node.node}


@pytest.mark.parametrize("seed", range(3))
def test_both_ways_agree(seed):
    rng, one_by_one, at_once = random.Random(seed), empty_state(), empty_state()
    for round_number in range(20):
        nodes = [random_node(rng) for _ in range(rng.choice([0, 0, 3]) if round_number else 60)]
        largest = rng.choice([2**40, 2**40, 2**62])
        records = {keys.key_of(each): each for each in (*nodes, *(random_pod(rng, largest) for _ in range(50)))}
        stored = {}
        for key, record in records.items():
            deleted = rng.random() < 0.2
            one_by_one.put(key, None if deleted else record)
            stored[key] = None if deleted else at_once.reader.read(key, codec.encode(record))
        at_once.put_stored(stored)
        assert columns(at_once) == columns(one_by_one)
        for resource in RESOURCES:
            least = at_once.resources.free(resource)[at_once.nodes.alive].min()
            assert not at_once.resources.fits_everywhere(resource, least + 1)


def test_many_nodes_change_at_once():
    state = empty_state()
    for number in range(40):
        state.put(f"Node/n{number}", read_object(a_node(f"n{number}", cpu="8")))
    assert state.resources.fits_everywhere("cpu", 8000)
    for number in range(40):
        state.put(f"Node/n{number}", read_object(a_node(f"n{number}", cpu="2")) if number % 2 else None)
    assert not state.resources.fits_everywhere("cpu", 2001)
    assert state.resources.free("cpu").tolist() == [2000 * alive for alive in state.nodes.alive.tolist()]
