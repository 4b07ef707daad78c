"""Which markings apply to a demand, who counts as a member, and what racing workers make of one gang."""

import pytest

from moorage import Client
from moorage_server.model.pods import Pod
from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.reading import gang_of_placed
from moorage_server.state import keys
from moorage_server.state.records import Settings
from tests.server.scheduler.gang.builders import RACK, a_group, in_group, state_of
from tests.support.answers import outcomes
from tests.support.markings import answer, bound, kai, kueue, own, pods, racks, volcano, where
from tests.support.objects import manifest
from tests.support.workers import running_worker


def test_one_pod_for_one_node_is_exempt_from_all_but_kubernetes_own_markings():
    member, cluster = own(pods(1), 2), racks(a=2)
    assert where(cluster, member, nodes=frozenset({"a0"})) == "a"
    assert where(cluster, member, nodes=frozenset({"a0", "a1"})) == "-"
    assert where(cluster, [a_group(min_count=2), *pods(1, **in_group())], nodes=frozenset({"a0"})) == "-"


def test_markings_can_be_switched_off():
    assert where(racks(a=1), own(pods(2, {"grove.io/podgang": "g"})), ignore_gang_markings=True) == "a-"


@pytest.mark.parametrize(("phase", "expected"), [("Succeeded", "b"), ("Failed", "-")])
def test_a_member_that_has_succeeded_counts_but_does_not_fix_the_domain(phase, expected):
    first, second, third = own(pods(3), level=RACK)
    assert where([*racks(a=1, b=2), bound(first, "a0", phase), bound(second, "b0")], [third]) == expected


def test_a_pod_that_is_created_again_does_not_count_twice():
    first, _ = own(pods(2))
    assert where([*racks(a=2), bound(first, "a0", "Succeeded")], [first]) == "-"


def test_a_gang_of_the_same_name_in_another_namespace_is_another_gang():
    assert where([*racks(a=2), bound(own(pods(1, namespace="other"), 2)[0], "a0")], own(pods(1), 2)) == "-"


def test_pending_members_of_the_same_scheduler_are_added_on_request():
    members = kueue(pods(3))
    cluster = [*racks(a=4), *members, *kueue(pods(1, name="foreign", schedulerName="other"), 3)]
    decided = answer(cluster, members[1:2], add_pending_members=True)
    expected = [(f"default/p{number}", "PLACED", "Kueue pod group default/job") for number in (1, 0, 2)]
    assert [(each.key, each.outcome.name, each.gang) for each in decided.decisions] == expected


def test_only_the_pods_that_need_a_kind_which_is_not_mirrored_are_refused():
    state = state_of(racks(a=4))
    state.put(keys.SETTINGS, Settings(mirrored=True, mirrored_kinds=("Pod", "Node")))
    refused, *others = answer(state, [volcano(pods(1))[1], *own(pods(2, name="q"))]).decisions
    assert "PodGroup.scheduling.volcano.sh is not mirrored" in refused.message
    assert [each.outcome.name for each in others] == ["PLACED"] * 2


def test_a_running_gang_keeps_its_minimum_and_priority_when_its_topology_is_gone():
    constraint = {"topology": "gone", "requiredTopologyLevel": RACK}
    spec = {"topologyConstraint": constraint, "priorityClassName": "high", "preemptibility": "non-preemptible"}
    group, first, second = kai(pods(2), minMember=2, **spec)
    high = manifest("scheduling.k8s.io/v1", "PriorityClass", "high", value=7)
    state = state_of([*racks(a=2), high, group, bound(first, "a0"), bound(second, "a1")])
    gang = gang_of_placed(state.objects(Pod)["default/p0"], Context(state, SearchBudget()))
    assert (gang.min_pods, gang.priority, gang.preemptible) == (2, 7, False)
    assert gang.placed == {"default/p0": "a0", "default/p1": "a1"}


def test_bound_members_count_on_a_worker_that_loaded_them_from_the_store(api):
    group, first, second = volcano(pods(2), minMember=2)
    api.apply([*racks(a=2), group, bound(first, "a0")])
    assert [outcomes(api.allocate([second])) for _ in range(2)] == [["PLACED"]] * 2


def test_a_worker_that_is_overtaken_keeps_to_the_domain_that_the_other_chose(redis_url, cluster_name):
    first, second = own(pods(2), 1, RACK)
    with (
        running_worker(redis_url) as slow,
        running_worker(redis_url) as fast,
        Client([slow.address], cluster=cluster_name) as one,
        Client([fast.address], cluster=cluster_name) as other,
    ):
        one.apply(racks(a=1, b=3, c=8))
        # A worker relies on its conflict keys only once it has seen another writer.
        for client, pod in zip((other, one) * 2, pods(4, name="q", nodeSelector={RACK: "c"}), strict=True):
            client.reserve([pod])
        store = slow.clusters.store
        commit = store.commit

        def overtaken(*arguments, **keywords):
            store.commit = commit
            other.reserve([second], nodes=["b0", "b1"])
            return commit(*arguments, **keywords)

        store.commit = overtaken
        assert one.reserve([first]).decisions[0].node[0] == "b"
