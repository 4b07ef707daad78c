import math

import pytest

import moorage
from tests.support.objects import a_pod
from tests.support.processes import wait_until


def held_pods(direct):
    return sorted(hold.pod.name for each in direct.list_reservations() for hold in each.holds)


def test_what_is_not_confirmed_is_released(client, direct):
    with client.lease([a_pod("a"), a_pod("b"), a_pod("huge", cpu="99")], ttl=60) as lease:
        assert held_pods(direct) == ["a", "b"]
        lease.confirm("a")
        assert 0 < lease.remaining <= 57
    assert held_pods(direct) == ["a"]


def test_an_error_releases_and_is_not_hidden(client, direct):
    with pytest.raises(ZeroDivisionError), client.lease(a_pod("a")) as lease:
        raise ZeroDivisionError
    assert (held_pods(direct), lease.stands) == ([], False)


def test_a_confirmed_pod_stays_held_after_an_error(client, direct):
    def bind_then_fail():
        with client.lease(a_pod("a")) as lease:
            lease.confirm()
            assert lease.remaining == math.inf
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        bind_then_fail()
    assert held_pods(direct) == ["a"]


def test_a_pod_whose_confirm_got_no_answer_is_not_released(client, proxy, direct):
    proxy.lose_reply("Confirm", times=3)
    with pytest.raises(moorage.Unavailable), client.lease(a_pod("a")) as lease:
        lease.confirm()
    assert held_pods(direct) == ["a"]


def test_a_displaced_hold_is_lost_and_released(client, direct):
    with client.lease(a_pod("a", cpu="8"), nodes="n1") as lease:
        direct.apply(a_pod("intruder", cpu="8", nodeName="n1"))
        with pytest.raises(moorage.FailedPrecondition):
            lease.confirm()
        assert not lease.stands
    assert held_pods(direct) == []


def test_nothing_placed_is_a_lease_that_holds_nothing(client, proxy):
    with client.lease(a_pod("huge", cpu="99")) as lease:
        assert (lease.stands, lease.reservation_id, len(lease.decisions)) == (False, "", 1)
    assert proxy.calls == ["Reserve"]


def test_it_is_renewed_in_the_background_until_it_is_lost(client, direct):
    with client.lease(a_pod("a"), ttl=2) as lease:
        first = lease.response.expire_time.ToNanoseconds()
        wait_until(lambda: next(direct.list_reservations()).expire_time.ToNanoseconds() > first)
        direct.release(lease.reservation_id)
        wait_until(lambda: lease.lost)
        assert (type(lease.lost), lease.remaining) == (moorage.FailedPrecondition, 0)


def test_without_renewals_it_counts_as_expired_before_the_store_would_expire_it(client, proxy, monkeypatch):
    # The client's clock stands still until the test moves it, so the machine's speed cannot decide the result.
    now = [1000.0]
    monkeypatch.setattr("moorage._lease._now", lambda: now[0])
    proxy.refuse("Renew", times=999)
    with client.lease(a_pod("a"), ttl=100) as lease:
        assert (lease.stands, lease.remaining) == (True, pytest.approx(95))
        now[0] += 94
        assert (lease.stands, lease.remaining) == (True, pytest.approx(1))
        now[0] += 2
        assert (lease.stands, lease.remaining, lease.lost) == (False, 0, None)


def test_a_replayed_reservation_is_renewed_before_its_time_is_trusted(client, direct):
    first = direct.reserve(a_pod("a"), request_id="once", ttl=60)
    with client.lease(a_pod("a"), request_id="once", ttl=60) as lease:
        assert lease.reservation_id == first.reservation_id
        assert next(direct.list_reservations()).expire_time.ToNanoseconds() > first.expire_time.ToNanoseconds()


def test_a_failed_release_is_logged_and_left_to_expiry(client, proxy, caplog):
    proxy.refuse("Release", times=3)
    with client.lease(a_pod("a")) as lease:
        pass
    assert f"reservation {lease.reservation_id} was not released" in caplog.text
