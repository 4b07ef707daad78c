"""The PodGroups of Volcano and KAI, and markings that cannot be read."""

import pytest

from tests.server.scheduler.gang.builders import RACK
from tests.support.markings import LWS, answer, bound, hypernodes, kai, marked, pods, racks, volcano, where
from tests.support.objects import manifest

ONE_TIER = {"highestTierAllowed": 1}
IN_A_RACK = {"requiredTopologyLevel": RACK}
SUBGROUP = "kai.scheduler/subgroup-name"


def task(name, count, parts=0, **spec):
    members = pods(count, {"task": name}, {"volcano.sh/task-spec": name}, name=name, **spec)
    for number, pod in enumerate(members if parts else ()):
        marked([pod], {"part": str(number * parts // count)})
    return members


def policy(**fields):
    return [{"name": "parts", "matchLabelKeys": ["part"], "subGroupSize": 2, "networkTopology": ONE_TIER, **fields}]


def test_volcanos_task_minimums_apply_unless_they_exceed_the_whole():
    members = task("w", 3) + task("m", 1, nodeSelector={RACK: "none"})
    assert where(racks(a=3), volcano(members, minMember=3, minTaskMember={"m": 1, "w": 2})) == "----"
    assert where(racks(a=3), volcano(members, minMember=3, minTaskMember={"m": 1, "w": 3})) == "aaa-"


@pytest.mark.parametrize(("least", "expected"), [(1, "--aab"), (2, "-----")])
def test_volcanos_subgroups_are_placed_whole_within_their_task(least, expected):
    spec = {"minMember": 3, "minTaskMember": {"m": 1, "w": 2}, "subGroupPolicy": policy(minSubGroups=least)}
    demand = volcano(task("m", 1, nodeSelector={RACK: "b"}) + task("w", 4, parts=2), **spec)
    assert "".join(sorted(where([*racks(a=3, b=2), *hypernodes("a", "b")], demand))) == expected


def test_a_volcano_policy_may_span_tasks_if_every_pod_is_needed():
    members = task("x", 2, parts=2) + task("y", 2, parts=2)
    demand = volcano(members, minMember=4, minTaskMember={"x": 2, "y": 2}, subGroupPolicy=policy())
    assert where([*racks(a=2, b=2), *hypernodes("a", "b")], demand) in ("abab", "baba")


def test_annotations_stand_for_the_pod_group_that_a_controller_has_yet_to_write():
    def job(annotations):
        members = pods(3, annotations=annotations)
        for pod in members:
            pod["metadata"]["ownerReferences"] = [{"kind": "Job", "name": "j", "controller": True}]
        return members

    cluster = [*racks(a=2, b=2), *hypernodes("a", "b")]
    wishes = {"scheduling.volcano.sh/group-min-member": "3", "volcano.sh/network-topology-highest-tier": "1"}
    assert where(cluster, job(wishes)) == "---"
    assert where(cluster, job({"kai.scheduler/topology-required-placement": RACK})) == "---"


def test_kais_subgroups_form_a_tree_in_which_some_may_be_left_out():
    members = [pod for name in "xyz" for pod in pods(2, {SUBGROUP: name}, name=name)]
    leaves = [{"name": name, "parent": "decode", "minMember": 2} for name in "xyz"]
    demand = kai(members, subGroups=[{"name": "decode", "minSubGroup": 2, "topologyConstraint": IN_A_RACK}, *leaves])
    assert sorted(where(racks(a=3, b=5), demand)) == list("--bbbb")
    assert where(racks(a=3, b=3), demand) == "------"


def test_kais_last_segment_may_be_short():
    wishes = {"kai.scheduler/segment-size": "3", "kai.scheduler/segment-topology-required-placement": RACK}
    demand = kai(pods(5, annotations=wishes, index="training.kubeflow.org/replica-index"), minMember=5)
    assert where(racks(a=2, b=3), demand) == "bbbaa"
    assert where(racks(a=2, b=2, c=2), demand) == "-----"


@pytest.mark.parametrize("min_member", [0, 2])
def test_coscheduling_waits_until_the_cluster_has_its_min_resources_free(min_member):
    spec = {"minMember": min_member, "minResources": {"cpu": "3", "pods": 2}}
    group = manifest("scheduling.x-k8s.io/v1alpha1", "PodGroup", "g", "default", spec=spec)
    first, second = pods(2, {"scheduling.x-k8s.io/pod-group": "g"})
    for decision in answer([*racks(a=2), group], [first, second]).decisions:
        assert "needs 3 of cpu by its minResources, and the cluster has 2 free" in decision.message
    assert where([*racks(a=3), group], [first, second]) == "aa"
    assert where([*racks(a=3), group, bound(first, "a0")], [second]) == "a"


def test_a_leader_worker_set_replica_may_be_named_by_its_group_key_alone():
    members = pods(3, {LWS + "group-key": "k"}, {LWS + "size": "3"})
    assert (where(racks(a=2), members), where(racks(a=3), members)) == ("---", "aaa")


ERRORS = {
    "size: belongs to no replica": pods(2, {LWS + "name": "serve"}, {LWS + "size": "2"}),
    "Volcano PodGroup default/job: spec.minMember: '2' is not an integer": volcano(pods(2), minMember="2"),
    "spec.networkTopolgy: is not a field that Moorage knows": volcano(pods(2), networkTopolgy={}),
    "spec.networkTopology.mode: 'firm' is not allowed": volcano(pods(2), networkTopology={"mode": "firm"}),
    "spec.subGroups[0].parent: 'x' is no subgroup": kai(pods(2), subGroups=[{"name": "x", "parent": "x"}]),
    f"Pod default/p0: label {SUBGROUP}: is missing": kai(pods(2), subGroups=[{"name": "x"}]),
    "segment-size: needs the pods' indexes": kai(pods(2, annotations={"kai.scheduler/segment-size": "2"})),
    "grove.io/podgang marks a gang of Grove": pods(2, {"grove.io/podgang": "g"}),
    "annotation moorage/gang-size: is missing": pods(2, {"moorage/gang": "g"}),
    "gang-size: is given without the label moorage/gang": pods(2, {}, {"moorage/gang": "g", "moorage/gang-size": "2"}),
    "gang-topology: is given without the label moorage/gang": pods(2, {}, {"moorage/gang-topology": RACK}),
    "total-count: is given without the label": pods(2, {}, {"kueue.x-k8s.io/pod-group-total-count": "2"}),
    "task-groups[0].minResource: is missing": pods(2, {}, {"yunikorn.apache.org/task-groups": '[{"name": "a"}]'}),
    "coscheduling PodGroup default/g: spec.minMember: -1 is out of range": [
        manifest("scheduling.x-k8s.io/v1alpha1", "PodGroup", "g", spec={"minMember": -1}),
        *pods(2, {"scheduling.x-k8s.io/pod-group": "g"}),
    ],
}


@pytest.mark.parametrize(("message", "demand"), ERRORS.items(), ids=ERRORS)
def test_a_marking_that_cannot_be_read_is_named_for_its_own_pods_only(message, demand):
    decided = answer(racks(a=4), [*demand, *pods(1, name="other")])
    *refused, other = decided.decisions
    assert not decided.gangs
    assert [(each.outcome.name, message in each.message) for each in refused] == [("ERROR", True)] * 2
    assert other.node
