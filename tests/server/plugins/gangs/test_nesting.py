"""Pods that are in several gangs at once get a placement that meets them all."""

import itertools
import random

import pytest

from tests.server.scheduler.gang.builders import RACK
from tests.support.markings import answer, bound, hypernodes, kueue, marked, own, pods, racks, volcano, where

RACKS = {"a": 2, "b": 3}


def test_two_trees_are_both_kept_if_every_pod_is_needed():
    members = kueue(pods(4, index="kueue.x-k8s.io/pod-group-pod-index"), slice_required_topology=RACK, slice_size="2")
    marked(members[:1], annotations={"volcano.sh/task-spec": "master"})
    demand = volcano(members, minMember=4, minTaskMember={"master": 1})
    assert where(racks(a=3, b=1), demand) == "----"
    assert where(racks(a=3, b=2), demand) in ("aabb", "bbaa")


def test_gangs_that_cut_across_each_other_are_an_error():
    members = pods(3)
    own(members[:2])
    kueue(members[1:])
    decided = answer(racks(a=3), members)
    assert {(each.outcome.name, "partly overlaps" in each.message) for each in decided.decisions} == {("ERROR", True)}


def is_valid(gangs, running, new):
    """Each gang that gets a pod has its minimum, in one rack if it asks for that."""
    for members, minimum, in_one_rack in gangs:
        used = [rack for name, rack in (running | new).items() if name in members]
        if members & new.keys() and (len(used) < minimum or (in_one_rack and len(set(used)) > 1)):
            return False
    return all(list((running | new).values()).count(rack) <= size for rack, size in RACKS.items())


@pytest.mark.parametrize("seed", range(150))
def test_nested_gangs_place_as_many_pods_as_brute_force(seed):
    rng = random.Random(seed)
    members = {pod["metadata"]["name"]: pod for pod in pods(6)}
    pending, others = list(members)[:4], list(members)[4:]
    nodes = dict(zip(others, rng.sample(["a0", "a1", "b0", "b1"], 2), strict=True))
    gangs, objects = [], []
    for mark in rng.sample([own, volcano], 2):
        names = pending[: rng.randint(1, 4)] + rng.sample(others, rng.randint(0, 2))
        minimum, in_one_rack = rng.randint(1, len(names)), rng.random() < 0.6
        gangs.append((set(names), minimum, in_one_rack))
        if mark is own:
            own([members[name] for name in names], minimum, RACK if in_one_rack else None)
        else:
            level = {"networkTopology": {"highestTierAllowed": 1}} if in_one_rack else {}
            objects = volcano([members[name] for name in names], minMember=minimum, **level)[:1]
    cluster = [*racks(**RACKS), *hypernodes(*RACKS), *objects, *(bound(members[name], nodes[name]) for name in others)]
    running = {name: node[0] for name, node in nodes.items()}
    in_gangs = [name for name in pending if any(name in gang[0] for gang in gangs)]

    def placed(letters):
        return {name: rack for name, rack in zip(in_gangs, letters, strict=True) if rack != "-"}

    found = placed(where(cluster, [members[name] for name in in_gangs]))
    every = map(placed, itertools.product("ab-", repeat=len(in_gangs)))
    assert is_valid(gangs, running, found)
    assert len(found) == max(len(each) for each in every if is_valid(gangs, running, each))
