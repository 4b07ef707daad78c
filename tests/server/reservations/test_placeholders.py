"""Room is held for the members of a gang that are created only after their leader is placed."""

import time

import pytest

from tests.server.scheduler.gang.builders import RACK, state_of
from tests.support.answers import outcomes, phases
from tests.support.markings import (
    LWS,
    answer,
    bound,
    leader_worker_set,
    marked,
    own,
    pods,
    racks,
    replica,
    task_group,
    volcano,
    where,
)
from tests.support.volumes import a_storage_class, a_volume, a_volume_claim, claim_spec, node_affinity

EXCLUSIVE = {LWS + "exclusive-topology": RACK}
LEADER_READY = leader_worker_set(3, startupPolicy="LeaderReady")


def test_followers_take_over_the_places_that_were_held_with_their_leader(api):
    leader, *followers = replica(3, EXCLUSIVE)
    api.apply([*racks(a=2, b=3), leader_worker_set(3, EXCLUSIVE), leader])
    first = api.reserve([leader], request_id="one")
    assert [each.node[0] for each in first.decisions] == ["b"]
    assert api.reserve([leader], request_id="one").decisions == first.decisions
    held = {hold.pod.name: hold.node for hold in api.snapshot(sections="holds").holds if hold.placeholder}
    assert outcomes(api.allocate(pods(1, name="other", nodeSelector={RACK: "b"}))) == ["UNSCHEDULABLE"]

    api.confirm(first.reservation_id)
    api.apply([bound(leader, first.decisions[0].node), *followers])
    nodes = [api.reserve([follower]).decisions[0].node for follower in reversed(followers)]
    assert nodes == [held["serve-0-2-placeholder"], held["serve-0-1-placeholder"]]
    assert not [name for name in phases(api) if name.endswith("placeholder")]


def test_confirm_gives_placeholders_more_time_but_does_not_keep_them_for_ever(api):
    api.apply([*racks(a=3), LEADER_READY])
    reserved = api.reserve(replica(3)[:1], ttl=5)
    api.confirm(reserved.reservation_id)
    assert sorted(phases(api).values()) == ["CONFIRMED", "LEASED", "LEASED"]
    (reservation,) = api.list_reservations()
    assert reservation.expire_time.seconds - time.time() == pytest.approx(900, abs=60)


def test_a_reservation_ends_when_its_last_placeholder_is_taken_over(api):
    api.apply(racks(a=2))
    reserved = api.reserve(task_group(1, "driver", driver=1, executor=1))
    api.release(reserved.reservation_id, pods="driver0")
    later = api.reserve(task_group(1, "executor"))
    assert [each.id for each in api.list_reservations()] == [later.reservation_id]


def test_a_displaced_placeholder_is_replaced_when_its_leader_is_reserved_again(api):
    leader = replica(2)[:1]
    api.apply([*racks(a=3), leader_worker_set(2, startupPolicy="LeaderReady")])
    first = api.reserve(leader)
    api.release(first.reservation_id, pods="p0")
    (placeholder,) = api.snapshot(sections="holds").holds
    api.apply([bound(pods(1, name="intruder")[0], placeholder.node)])
    second = api.reserve(leader)
    assert [(each.id, len(each.holds)) for each in api.list_reservations()] == [(second.reservation_id, 2)]


def test_a_leader_is_refused_if_its_followers_would_not_fit():
    assert where([*racks(a=2), LEADER_READY], replica(3)[:1]) == "-"


def test_a_leader_waits_for_followers_that_are_created_with_it():
    decided = answer([*racks(a=3), leader_worker_set(3)], replica(3)[:1])
    assert "has too few members: it needs 3, and has 1 pending" in decided.decisions[0].message


def test_placeholders_count_in_the_leaders_other_gangs():
    assert where([*racks(a=3), LEADER_READY], volcano(replica(3)[:1], minMember=3)) == "aaa"
    assert where([*racks(a=2, b=3), LEADER_READY], replica(3)[:1], gang=True, key=RACK) == "bbb"


def test_a_follower_that_outgrows_its_place_gets_another():
    state = state_of([*racks(a=3), LEADER_READY])
    leader, follower, _ = replica(3)
    answer(state, [leader])
    for key, node in state_of(racks(b=1)).records.items():
        state.put(key, node)
    follower["spec"]["nodeSelector"] = {RACK: "b"}
    assert where(state, [follower]) == "b"
    assert sorted(hold.placeholder for hold in state.holds.by_id.values()) == [False, False, True]


def test_yunikorn_holds_every_task_group_and_then_takes_further_pods_singly():
    driver = task_group(1, "driver", driver=1, executor=2)
    assert where(racks(a=2), driver) == "-"
    state = state_of(racks(a=4))
    assert where(state, driver) == "aaa"
    assert where(state, task_group(4, "executor")) == "aaa-"


def test_the_number_of_placeholders_is_limited():
    decided = answer(racks(a=1), task_group(1, "driver", driver=1, executor=10**9))
    assert "holds room for at most 10,000" in decided.decisions[0].message


def test_the_leaders_of_an_exclusive_job_set_stand_for_the_rest_of_their_gang():
    def job(number):
        labels = {"jobset-name": "s", "job-index": str(number), "replicatedjob-replicas": "2"}
        labels = {f"jobset.sigs.k8s.io/{key}": value for key, value in labels.items()}
        exclusive = {"alpha.jobset.sigs.k8s.io/exclusive-topology": RACK}
        return own(pods(2, labels, exclusive, name=f"j{number}-", index="batch.kubernetes.io/job-completion-index"), 4)

    state = state_of(racks(a=4))
    assert where(racks(a=3, b=1), job(0) + job(1)) == "----"
    assert where(racks(a=3), [job(0)[0], job(1)[0]]) == "--"
    assert where(state, [job(0)[0]]) == "-"
    assert where(state, [job(0)[0], job(1)[0]]) == "aaaa"
    assert where(state, [job(1)[1]]) == "a"


@pytest.mark.parametrize(
    ("mark", "expected"),
    [
        (lambda members: own(members, level=RACK), "--"),
        (lambda members: marked(members, {"grove.io/podgang": "g"}), "!!"),
    ],
    ids=["a required level", "an unsupported marking"],
)
def test_followers_keep_to_markings_that_their_placeholders_lacked(mark, expected):
    state = state_of(racks(a=1, b=1, c=1))
    answer(state, task_group(1, "driver", driver=1, executor=2))
    assert where(state, mark(task_group(2, "executor"))) == expected


def test_placeholders_go_where_the_followers_volumes_can_be():
    owner, leader = leader_worker_set(2, EXCLUSIVE), replica(2, EXCLUSIVE)[:1]
    owner["spec"]["leaderWorkerTemplate"]["volumeClaimTemplates"] = [
        {"metadata": {"name": "data"}, "spec": claim_spec()}
    ]
    cluster, in_b = [*racks(a=2, b=3), owner], {"nodeAffinity": node_affinity(RACK, "b")}
    assert where([*cluster, a_storage_class()], leader) == "-"
    assert where([*cluster, a_storage_class(), a_volume("free", **in_b)], leader) == "bb"
    immediate = a_storage_class(volumeBindingMode="Immediate")
    assert where([*cluster, immediate], leader) == "aa"
    kept = [a_volume_claim("data-serve-0-1", volume="kept"), a_volume("kept", claim="data-serve-0-1", **in_b)]
    assert where([*cluster, immediate, *kept], leader) == "bb"


def test_a_follower_gets_the_volume_that_its_placeholder_held(api):
    owner, (leader, follower) = leader_worker_set(2, startupPolicy="LeaderReady"), replica(2)
    owner["spec"]["leaderWorkerTemplate"]["volumeClaimTemplates"] = [
        {"metadata": {"name": "data"}, "spec": claim_spec()}
    ]
    api.apply([*racks(a=2, b=2), owner, a_storage_class(), a_volume("free", nodeAffinity=node_affinity(RACK, "b"))])
    api.reserve([leader])
    follower["spec"]["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": "data-serve-0-1"}}]
    api.apply([a_volume_claim("data-serve-0-1")])
    assert api.reserve([follower]).decisions[0].node[:1] == "b"
