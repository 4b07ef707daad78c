"""A reservation's life: request ids, Confirm, Renew, Release, expiry, swaps and listing."""

import time

import pytest

from moorage import FailedPrecondition, InvalidArgument
from moorage.v1.decision_pb2 import ChosenDevice, DeviceChoice
from moorage_server.reservations import leases
from tests.support.answers import devices, fits, free, outcomes, phases
from tests.support.objects import DRIVER, a_claim, a_class, a_node, a_pod, a_request, a_slice, gpus

BRIEF = 0.5


@pytest.fixture(autouse=True)
def _one_node(api):
    api.apply([a_node("n", cpu="4"), a_class(), a_slice("n", gpus(4))])


def outlast(reserved):
    time.sleep(max(reserved.expire_time.ToMicroseconds() / 1e6 - time.time(), 0) + 0.02)


def test_the_pods_that_fit_are_held_even_if_others_fail(api):
    reserved = api.reserve([a_pod("a", "3"), a_pod("b", "3"), a_pod("c", "1")])
    assert outcomes(reserved) == ["PLACED", "UNSCHEDULABLE", "PLACED"]
    assert phases(api) == {"a": "LEASED", "c": "LEASED"}


def test_allocate_changes_nothing_and_each_pod_sees_those_before_it(api):
    before = api.snapshot()
    assert outcomes(api.allocate([a_pod("a", "3"), a_pod("b", "3")])) == ["PLACED", "UNSCHEDULABLE"]
    assert api.snapshot() == before


def test_allocate_judges_a_placed_pod_as_if_it_were_not(api):
    api.reserve([a_claim("all", a_request(count=4)), a_pod("held", "2", claims=["all"])])
    api.apply(a_pod("bound", "2", nodeName="n"))
    assert fits(api, a_claim("all", a_request(count=4)), a_pod("held", "2", claims=["all"]))
    assert fits(api, a_pod("bound", "2"))
    assert not fits(api, a_pod("other", "1"))


def test_a_placed_pod_takes_nothing_more(api):
    api.reserve(a_pod("held"))
    api.apply(a_pod("bound", nodeName="n"))
    again = api.reserve([a_pod("held"), a_pod("bound")])
    assert (outcomes(again), again.reservation_id) == (["ALREADY_PLACED"] * 2, "")
    assert [decision.node for decision in again.decisions] == ["n", "n"]
    assert free(api, "n") == 2000


def test_a_retry_gets_the_first_answer_from_any_worker(api):
    demand = [a_claim("gpu"), a_pod("a", claims=["gpu"]), a_pod("big", "9"), a_pod("b")]
    first = api.reserve(demand, request_id="r")
    api.reserve(a_pod("later"))
    api.confirm(first.reservation_id, "a")
    assert first.decisions[0].HasField("search")
    assert first.decisions[1].near_misses
    assert api.reserve(demand, request_id="r") == api.reserve(demand, request_id="r") == first
    assert free(api, "n") == 1000


def test_a_retry_keeps_only_the_messages_of_very_many_refusals(api):
    demand = [a_pod("a"), *(a_pod(f"big-{index}", "9") for index in range(1500))]
    first, again = (api.reserve(demand, request_id="r") for _ in range(2))
    assert [each.message for each in again.decisions] == [each.message for each in first.decisions]
    assert first.decisions[1].reasons
    assert not again.decisions[1].reasons


def test_a_request_id_belongs_to_one_demand_and_one_owner(api):
    api.reserve(a_pod("a"), request_id="r", owner="one")
    with pytest.raises(InvalidArgument, match="request_id: 'r' was used for a different demand"):
        api.reserve(a_pod("b"), request_id="r", owner="one")
    assert outcomes(api.reserve(a_pod("b"), request_id="r", owner="two")) == ["PLACED"]


def test_a_refusal_is_not_recorded_under_its_request_id(api):
    assert outcomes(api.reserve(a_pod("a", "8"), request_id="r")) == ["UNSCHEDULABLE"]
    api.apply(a_node("large", cpu="8"))
    assert outcomes(api.reserve(a_pod("a", "8"), request_id="r")) == ["PLACED"]


ENDINGS = {
    "released": (lambda api, reserved: api.release(reserved.reservation_id), "it was released"),
    "expired": (lambda api, reserved: outlast(reserved), "its lease expired"),
    "deleted": (lambda api, reserved: api.delete("Pod/a"), "its pod was deleted"),
    "finished": (lambda api, reserved: api.apply(a_pod("a", nodeName="n", phase="Failed")), "its pod finished"),
}


@pytest.mark.parametrize(("end", "cause"), ENDINGS.values(), ids=ENDINGS.keys())
def test_an_ended_hold_frees_everything_and_cannot_be_revived(api, end, cause):
    demand = [a_claim("all", a_request(count=4)), a_pod("a", "4", claims=["all"], ports=[80])]
    ttl = BRIEF if "expired" in cause else 60
    reserved = api.reserve(demand, request_id="r", ttl=ttl)
    end(api, reserved)
    for revive in (api.confirm, api.renew, lambda _: api.reserve(demand, request_id="r", ttl=ttl)):
        with pytest.raises(FailedPrecondition, match=cause):
            revive(reserved.reservation_id)
    api.release(reserved.reservation_id)
    assert fits(api, a_claim("other", a_request(count=4)), a_pod("b", "4", claims=["other"], ports=[80]))
    assert [each.ended for each in api.list_reservations(reservation_id=reserved.reservation_id)] == [cause]


def test_confirming_part_leaves_the_rest_to_expire(api):
    reserved = api.reserve([a_pod("kept"), a_pod("lapsing")], ttl=2 * BRIEF)
    api.confirm(reserved.reservation_id, "kept")
    outlast(reserved)
    assert phases(api) == {"kept": "CONFIRMED"}
    api.confirm(reserved.reservation_id, "kept")
    for pods in (None, "lapsing"):
        with pytest.raises(FailedPrecondition, match="its lease expired"):
            api.confirm(reserved.reservation_id, pods)
    with pytest.raises(InvalidArgument, match="never held 'default/stranger'"):
        api.confirm(reserved.reservation_id, "stranger")


def test_releasing_part_leaves_the_rest_to_be_confirmed(api):
    reservation = api.reserve([a_pod("a"), a_pod("b")]).reservation_id
    api.release(reservation, "a")
    newer = api.reserve(a_pod("a")).reservation_id
    api.release(reservation, "a")
    api.confirm(reservation)
    api.confirm(reservation)
    assert phases(api) == {"a": "LEASED", "b": "CONFIRMED"}
    api.release(reservation)
    assert [each.id for each in api.list_reservations()] == [newer]


def test_renew_extends_a_lease_and_never_shortens_it(api):
    reserved = api.reserve(a_pod("a"), ttl=2 * BRIEF)
    renewed = api.renew(reserved.reservation_id, ttl=60)
    assert api.renew(reserved.reservation_id, ttl=0.001).expire_time == renewed.expire_time
    outlast(reserved)
    assert phases(api) == {"a": "LEASED"}
    api.confirm(reserved.reservation_id)
    assert not api.renew(reserved.reservation_id).HasField("expire_time")


def test_an_unknown_reservation_can_be_released_but_not_confirmed(api):
    api.release("nothing")
    with pytest.raises(FailedPrecondition, match="there is no reservation 'nothing'"):
        api.confirm("nothing")


def test_a_reserve_can_require_that_nothing_has_changed(api):
    seen = api.allocate(a_pod("a"))
    assert outcomes(api.reserve(a_pod("a"), if_position=seen)) == ["PLACED"]
    with pytest.raises(FailedPrecondition, match=f"no longer at revision {seen.revision}"):
        api.reserve(a_pod("b"), if_position=seen)


def test_a_swap_reuses_the_old_room_or_changes_nothing(api):
    old = api.reserve(a_pod("a", "3")).reservation_id
    failed = api.reserve([a_pod("a", "4"), a_pod("b", "1")], replace=old)
    assert (failed.reservation_id, free(api, "n")) == ("", 1000)
    new = api.reserve(a_pod("a", "4"), replace=old).reservation_id
    assert ([each.id for each in api.list_reservations()], free(api, "n")) == ([new], 0)
    with pytest.raises(FailedPrecondition, match=f"reservation {new} replaced it"):
        api.reserve(a_pod("c"), replace=old)


def choosing(api, pod, *names, count=None):
    chosen = [ChosenDevice(request="gpu", driver=DRIVER, pool="n", device=name) for name in names]
    choice = DeviceChoice(pod={"name": pod}, claim=pod, devices=chosen)
    demand = [a_claim(pod, a_request(count=count or len(names))), a_pod(pod, claims=[pod])]
    return api.reserve(demand, devices=[choice]).decisions[0]


def test_chosen_devices_are_given_only_if_they_pass_every_rule(api):
    assert devices(choosing(api, "a", "gpu-3", "gpu-1")) == ["gpu-3", "gpu-1"]
    for names, count in [(["gpu-1"], 1), (["gpu-9"], 1), (["gpu-0"], 2), (["gpu-0", "gpu-0"], 2)]:
        refused = choosing(api, "b", *names, count=count)
        assert (refused.node, "claim default/b" in refused.message) == ("", True)


def test_reservations_are_listed_by_owner_node_and_pod_in_pages(api):
    api.apply(a_node("m"))
    places = [("a", "one", "n"), ("b", "two", "n"), ("c", "one", "m")]
    a, b, c = (api.reserve(a_pod(pod), owner=owner, nodes=node).reservation_id for pod, owner, node in places)

    def listed(**filters):
        return [each.id for each in api.list_reservations(page_size=1, **filters)]

    assert listed() == sorted([a, b, c])
    assert listed(owner="one") == sorted([a, c])
    assert listed(node="n") == sorted([a, b])
    assert listed(pod="b") == [b]
    assert listed(owner="two", node="m") == []


def test_a_backlog_of_expiries_is_cleared_in_several_commits_before_any_answer(api, monkeypatch):
    monkeypatch.setattr(leases, "MAX_EXPIRIES_PER_COMMIT", 1)
    *_, last = (api.reserve(a_pod(name), ttl=BRIEF) for name in "abcd")
    outlast(last)
    reserved = api.reserve(a_pod("all", "4"))
    assert (outcomes(reserved), reserved.revision >= last.revision + 4) == (["PLACED"], True)
