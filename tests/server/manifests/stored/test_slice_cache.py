"""A stored ResourceSlice that is loaded through the cache of similar slices equals the same slice read in full."""

import random

import pytest

from moorage_server.manifests import read_object, unpack_object
from moorage_server.manifests.stored.slice_cache import unpack_slice
from tests.support.objects import a_device, a_slice

COUNTERS = {"counters": {"memory": {"value": "1"}}}
IN_DEVICE = [
    {"name": "other"},
    {"attributes": {}},
    {"attributes": {"uuid": {"string": ""}}},
    {"attributes": {"uuid": {"version": "1.0.0"}}},
    {"attributes": {"uuid": {"strings": ["a"]}}},
    {"attributes": {"uuid": {"string": "a", "unknownField": 1}}},
    {"capacity": {"memory": {"value": "2"}}},
    {"capacity": {"memory": {"value": "2", "unknownField": 1}}},
    {"allowMultipleAllocations": True},
    {"allowMultipleAllocations": False},
    {"taints": [{"key": "t", "effect": "NoSchedule"}]},
    {"consumesCounters": [{"counterSet": "set", **COUNTERS}]},
    {"bindsToNode": True},
]
IN_SPEC = [
    {"driver": "other.example.com"},
    {"generation": 2},
    {"slices": 2},
    {"pool": "other"},
    {"sharedCounters": [{"name": "set", **COUNTERS}]},
    {"skipNodeOperations": ["*"]},
    {"unknownField": 1},
]


def random_slice(rng):
    devices = [a_device(f"gpu-{n}", uuid=f"id-{rng.randrange(3)}", model=rng.choice("aab"), numa=n) for n in range(2)]
    if rng.random() < 0.5:
        rng.choice(devices).update(rng.choice(IN_DEVICE))
    document = a_slice(rng.choice(["n1", "n2", "n3", None]), devices, **rng.choice([{}] * 7 + IN_SPEC))
    document["metadata"] |= rng.choice([{}, {"uid": "u", "resourceVersion": "7"}, {"labels": {"a": "b"}}])
    return document


@pytest.mark.parametrize("seed", range(2))
def test_slices_that_differ_in_any_part_are_not_confused(seed):
    rng = random.Random(seed)
    for _ in range(1000):
        read = read_object(random_slice(rng))
        assert unpack_object(read.packed) == read


def test_the_slices_of_nodes_with_the_same_hardware_are_read_in_full_only_once():
    read_in_full = []
    for number in range(5):
        read = read_object(a_slice(f"n{number}", [a_device("same-hardware", uuid=f"id-{number}")]))
        assert unpack_slice(read.packed, lambda _, read=read: read_in_full.append(read) or read) == read
    assert len(read_in_full) == 1
