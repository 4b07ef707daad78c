"""TakeOver: a reservation changes hands, and its room is never free on the way."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from moorage import FailedPrecondition
from tests.support.answers import devices, fits, phases
from tests.support.objects import a_claim, a_class, a_node, a_pod, a_slice, gpus, manifest


@pytest.fixture(autouse=True)
def _one_node(api):
    api.apply([a_node("n", cpu="4", labels={"rack": "r1"}), a_class(), a_slice("n", gpus(4))])


def test_the_taker_gets_the_same_decisions_and_the_old_owner_is_fenced(api):
    demand = [a_claim("gpu"), a_pod("a", "2", claims=["gpu"]), a_pod("done", "2")]
    old = api.reserve(demand, ttl=600, request_id="r", allocation_as_json=True)
    api.confirm(old.reservation_id, "done")
    taken = api.take_over(old.reservation_id, owner="second", ttl=5)
    (decision,) = taken.decisions
    assert (decision.pod, decision.node, decision.claims) == (old.decisions[0].pod, "n", old.decisions[0].claims)
    assert devices(decision)
    assert taken.expire_time == old.expire_time
    for call in (api.renew, api.confirm, api.take_over):
        with pytest.raises(FailedPrecondition, match=f"reservation {taken.reservation_id} took it over"):
            call(old.reservation_id)
    with pytest.raises(FailedPrecondition, match="took it over"):
        api.reserve(demand, request_id="r")
    api.release(old.reservation_id)
    assert phases(api) == {"a": "LEASED", "done": "CONFIRMED"}
    assert not fits(api, a_pod("other", "1"))
    assert [(each.id, each.owner) for each in api.list_reservations()] == [(taken.reservation_id, "second")]
    api.confirm(taken.reservation_id)
    with pytest.raises(FailedPrecondition, match="nothing to take over"):
        api.take_over(taken.reservation_id)


def test_one_of_several_takers_wins(api):
    old = api.reserve(a_pod("a"))

    def take(_):
        try:
            return api.take_over(old.reservation_id).reservation_id
        except FailedPrecondition:
            return None

    with ThreadPoolExecutor(6) as threads:
        winners = list(filter(None, threads.map(take, range(6))))
    assert winners == [each.id for each in api.list_reservations()]


@pytest.mark.parametrize("request_id", ["", "r"])
def test_gangs_and_victims_are_kept_through_two_take_overs(api, request_id):
    api.apply(a_pod("old", "4", nodeName="n"))
    group = manifest("scheduling.x-k8s.io/v1alpha1", "PodGroup", "g", "default", spec={"minMember": 2})
    members = [a_pod(name, labels={"scheduling.x-k8s.io/pod-group": "g"}) for name in "ab"]
    old = api.reserve([a_pod("big", "9"), group, *members, a_pod("alone")], victims="old", request_id=request_id)
    taken = api.take_over(api.take_over(old.reservation_id).reservation_id)
    assert [each.gang for each in taken.decisions] == [old.gangs[0].name, old.gangs[0].name, ""]
    (listed,) = api.list_reservations()
    assert [hold.waiting_for for hold in listed.holds] == ["its victims remain: default/old"] * 3


def test_a_displaced_reservation_is_not_taken_over(api):
    old = api.reserve(a_pod("a", "3"))
    api.apply(a_pod("intruder", "3", nodeName="n"))
    with pytest.raises(FailedPrecondition, match="is displaced"):
        api.take_over(old.reservation_id)
