"""Kueue's pod groups, pod sets, ranks and slices."""

import json

import pytest

from tests.server.scheduler.gang.builders import RACK, nodes_of
from tests.support.markings import KUEUE, answer, bound, kueue, marked, pods, racks, where
from tests.support.objects import HOSTNAME, a_node, manifest

RANK = KUEUE + "pod-group-pod-index"
TOPOLOGY = manifest(KUEUE + "v1beta2", "Topology", "t", spec={"levels": [{"nodeLabel": RACK}, {"nodeLabel": HOSTNAME}]})
SLICES = {"slice_required_topology": RACK, "slice_size": "2"}


def pod_set(name, count, total, **podset):
    return kueue(pods(count, annotations={KUEUE + "role-hash": name}, name=name), total, **podset)


def test_pod_sets_choose_their_domains_separately_unless_they_are_in_a_podset_group():
    def sets(**more):
        return [pod for name, count in (("l", 1), ("w", 3)) for pod in pod_set(name, count, 4, **more)]

    assert where(racks(a=1, b=3), sets(required_topology=RACK)) == "abbb"
    assert where(racks(a=1, b=3), sets(required_topology=RACK, group_name="g")) == "----"


def test_pods_without_a_role_hash_are_one_set_if_they_have_the_same_shape():
    members = kueue(pods(2) + pods(2, name="q", nodeSelector={RACK: "b"}), required_topology=RACK)
    assert where(racks(a=2, b=2), members) == "aabb"
    assert where(racks(a=2, b=2), kueue(pods(4), required_topology=RACK)) == "----"


def test_slices_follow_the_ranks_and_not_the_order_of_the_request():
    members = kueue(pods(4, index=RANK), **SLICES)
    assert where(racks(a=2, b=2), [members[at] for at in (0, 2, 1, 3)]) in ("abab", "baba")


@pytest.mark.parametrize("index", [RANK, None], ids=["with ranks", "without"])
def test_a_replacement_joins_its_own_slice(index):
    members = kueue(pods(4, index=index), **SLICES)
    running = [bound(members[0], "a0"), bound(members[1], "a1"), bound(members[3], "b0")]
    assert where([*racks(a=3, b=4, c=1), *running], [members[2]]) == "b"
    assert where([*racks(a=3, b=1, c=1), *running], [members[2]]) == "-"


def test_replacements_without_ranks_complete_nested_slices():
    nested = json.dumps([{"topology": RACK, "size": 4}, {"topology": HOSTNAME, "size": 2}])
    members = kueue(pods(8), slice_required_topology_constraints=nested)
    nodes = [a_node(name, "4", labels={RACK: name[0]}) for name in ("a0", "a1", "b0", "b1", "c0")]
    running = map(bound, members, ("b0", "a1", "b1", "a0", "b0", "a0"))
    assert sorted(nodes_of(answer([*nodes, TOPOLOGY, *running], members[6:]))) == ["a1", "b1"]


def test_the_pods_of_a_job_set_keep_to_their_level_and_slice_by_job_without_a_pod_group():
    def job(number):
        labels = {"jobset.sigs.k8s.io/jobset-name": "s", "jobset.sigs.k8s.io/job-index": str(number)}
        wish = {KUEUE + "podset-slice-required-topology": RACK}
        return pods(2, labels, wish, name=f"j{number}-", index="batch.kubernetes.io/job-completion-index")

    assert where(racks(a=3, b=1), job(0) + job(1)) == "----"
    assert where(racks(a=3, b=2), job(0) + job(1)) in ("aabb", "bbaa")


MALFORMED = {
    "pod-group-total-count: 'many' is not a number": marked(
        kueue(pods(2)), {}, {KUEUE + "pod-group-total-count": "many"}
    ),
    "pod-group-total-count: is missing": pods(2, {KUEUE + "pod-group-name": "job"}),
    "is '3', but on default/p0 it is '2'": kueue(pods(1), 2) + kueue(pods(1, name="q"), 3),
    "podset-preferred-topology: is given together": kueue(pods(2), required_topology=RACK, preferred_topology=RACK),
    "podset-required-topology: 'a rack' is not": kueue(pods(2), required_topology="a rack"),
    "'maybe' is not a boolean": kueue(pods(2), unconstrained_topology="maybe"),
    "podset-requried-topology: is not supported": kueue(pods(2), requried_topology=RACK),
    "3 does not divide 2 pods": kueue(pods(2), slice_required_topology=RACK, slice_size="3"),
    "podset-slice-size: is missing": kueue(pods(2), slice_required_topology=RACK),
    "podset-slice-required-topology: is missing": kueue(pods(2), slice_size="2"),
    "constraints: cannot be read": kueue(pods(2), slice_required_topology_constraints="[" * 100_000),
    "constraints[0].size: 0 is out of range": kueue(
        pods(2), slice_required_topology_constraints='[{"topology": "a", "size": 0}]'
    ),
}


def test_slices_may_not_have_a_wider_level_than_what_they_are_in():
    nested = json.dumps([{"topology": HOSTNAME, "size": 2}, {"topology": RACK, "size": 1}])
    for podset in ({"required_topology": HOSTNAME, **SLICES}, {"slice_required_topology_constraints": nested}):
        decision, _ = answer([TOPOLOGY, *racks(a=2)], kueue(pods(2), **podset)).decisions
        assert (decision.outcome.name, f"{RACK} is wider than {HOSTNAME}" in decision.message) == ("ERROR", True)
    assert where([TOPOLOGY, *racks(a=2)], kueue(pods(2), required_topology=RACK, **SLICES)) == "aa"


@pytest.mark.parametrize(("message", "members"), MALFORMED.items(), ids=MALFORMED)
def test_a_malformed_annotation_is_named_for_its_own_gang_only(message, members):
    *refused, other = answer(racks(a=4), [*members, *pods(1, name="other")]).decisions
    assert [(each.outcome.name, message in each.message) for each in refused] == [("ERROR", True)] * 2
    assert other.node
