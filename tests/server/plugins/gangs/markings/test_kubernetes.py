"""PodGroups within CompositePodGroups, and the Workload of Kubernetes 1.35."""

import pytest

from tests.server.scheduler.gang.builders import RACK, a_group, in_group
from tests.support.markings import answer, bound, pods, racks, where
from tests.support.objects import manifest


def composite(name, minimum, key=None, **spec):
    spec["schedulingPolicy"] = {"gang": {"minGroupCount": minimum}}
    if key:
        spec["schedulingConstraints"] = {"topology": [{"key": key}]}
    return manifest("scheduling.k8s.io/v1alpha3", "CompositePodGroup", name, "default", spec=spec)


def part(name, size=2, key=None, parent="all"):
    return [a_group(name, size, key, parentCompositePodGroupName=parent), *pods(size, name=name, **in_group(name))]


def test_a_composite_needs_only_its_minimum_of_groups_and_splits_none():
    parts = [*part("x", key=RACK), *part("y", key=RACK), *part("z", key=RACK)]
    assert sorted(where(racks(a=3, b=2), [composite("all", 2), *parts])) == list("--aabb")
    assert where(racks(a=3, b=2), [composite("all", 3), *parts]) == "------"


def test_a_running_group_fixes_the_domain_of_its_siblings_at_any_depth():
    group, first, second = part("x", parent="inner")
    objects = [composite("all", 2, RACK), composite("inner", 1, parentCompositePodGroupName="all"), group]
    assert where([*racks(a=2, b=5), *objects, bound(first, "b0"), bound(second, "b1")], part("y")) == "bb"


def test_a_composite_waits_for_a_sibling_whose_pods_are_not_in_the_demand():
    decided = answer([*racks(a=4), composite("all", 2), *part("x")], part("y"))
    assert decided.decisions[0].message.startswith("PodGroup default/x has too few members: it needs 2")


BROKEN = {
    "CompositePodGroup default/all does not exist": ("UNSCHEDULABLE", []),
    "is in a cycle": ("ERROR", [composite("all", 1, parentCompositePodGroupName="all")]),
    "cannot evaluate spec.later of CompositePodGroup default/all": ("ERROR", [composite("all", 1, later=1)]),
    "CompositePodGroup default/all: spec.schedulingPolicy.gang.minGroupCount": ("ERROR", [composite("all", 0)]),
}


@pytest.mark.parametrize(("message", "case"), BROKEN.items(), ids=BROKEN)
def test_a_composite_that_cannot_be_read_is_named(message, case):
    decision = answer([*racks(a=4), *case[1]], part("x")).decisions[0]
    assert (decision.outcome.name, message in decision.message) == (case[0], True)


def test_a_composite_applies_whatever_the_caller_switches_off():
    assert where(racks(a=3), [composite("all", 2), *part("x"), *part("y")], ignore_gang_markings=True) == "----"


def test_each_replica_of_a_workloads_pod_group_is_a_gang():
    groups = [{"name": "train", "policy": {"gang": {"minCount": 2}}}, {"name": "web", "policy": {"basic": {}}}]
    cluster = [*racks(a=3), manifest("scheduling.k8s.io/v1alpha1", "Workload", "w", spec={"podGroups": groups})]

    def members(group, replica):
        return pods(2, name=replica, workloadRef={"name": "w", "podGroup": group, "podGroupReplicaKey": replica})

    assert where(cluster, members("train", "x") + members("train", "y")) == "aa--"
    assert where(cluster, members("web", "x") + members("web", "y")) == "aaa-"
    assert "spec.podGroups: has no 'other'" in answer(cluster, members("other", "x")).decisions[0].message
