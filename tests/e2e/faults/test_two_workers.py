"""Races and faults, staged step by step between two workers on one Redis."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from moorage_server.commit.batch import MAX_ATTEMPTS
from moorage_server.commit.clusters import Cluster
from moorage_server.state.conflict_keys import node_key
from moorage_store import Conflict, ConflictReason, OutcomeUnknown, StoreOptions, open_store
from tests.e2e.faults import manifests
from tests.e2e.faults.caller import Caller, now
from tests.e2e.faults.history import Call, Hold
from tests.support.commits import a_commit, put
from tests.support.servers import DURABLE, RedisCluster, RedisServer, ReplicaPair, SentinelSet
from tests.support.workers import running_worker

LONG, SHORT = 600_000_000, 1_500_000


class Scheduler(Caller):
    """A caller with a worker of its own."""

    def __init__(self, worker):
        super().__init__(worker.address)
        self.store = worker.clusters.store

    def reserve(self, pod, ttl=LONG):
        return self.make(Call("reserve", pod, (pod,), ttl=ttl, repeatable=True))

    def do(self, kind, subject):
        return self.make(Call(kind, subject, ttl=LONG))

    def holds(self):
        snapshot = self.do("snapshot", "")
        assert snapshot.status == "OK"
        return {name: fact.phase for name, fact in snapshot.facts if isinstance(fact, Hold)}

    def around_commits(self, wrapper):
        """`wrapper(send)` runs in place of each commit."""
        commit = self.store.commit
        self.store.commit = lambda *arguments: wrapper(lambda: commit(*arguments))


@pytest.fixture
def two(monkeypatch):
    """Starts two workers on a store, with one node, whose one host port the "web" pods all want."""
    # A replica then moves only when a test asks its worker something.
    monkeypatch.setattr(Cluster, "refresh", lambda _: None)
    with ExitStack() as stack:

        def start(servers=None, **options):
            servers = stack.enter_context(servers or RedisServer())
            workers = [running_worker(servers.url, store_options=StoreOptions(**options)) for _ in range(2)]
            one, other = (stack.enter_context(closing(Scheduler(stack.enter_context(each)))) for each in workers)
            one.apply([manifests.node("n0"), *manifests.configuration()], 60)
            return one, other, servers

        yield start


def outcome(call):
    return call.decisions[0].outcome if call.decisions else call.status


def sleep_past(call):
    time.sleep(max(0, call.returned + call.ttl - now()) / 1e6)


@pytest.mark.parametrize("kind", ["confirm", "renew"])
@pytest.mark.parametrize("given_away", [False, True], ids=["nobody else looks", "the room is given away"])
def test_a_call_that_is_decided_in_time_but_commits_after_the_deadline_fails(two, kind, given_away):
    one, other, _ = two()
    lease, rivals = one.reserve("web-1", SHORT), []

    def late(send):
        sleep_past(lease)
        if given_away and not rivals:
            rivals.append(other.reserve("web-2"))
        return send()

    one.around_commits(late)
    refused = one.do(kind, lease.reservation)
    assert (refused.status, "expired" in refused.details) == ("FAILED_PRECONDITION", True)
    assert other.holds() == ({"web-2": "LEASED"} if given_away else {})


def test_a_worker_that_missed_a_confirm_cannot_expire_the_hold(two):
    one, other, _ = two()
    lease = other.reserve("web-1", SHORT)
    assert one.do("confirm", lease.reservation).status == "OK"
    sleep_past(lease)
    assert outcome(other.reserve("web-2")) == "UNSCHEDULABLE"
    assert other.holds() == {"web-1": "CONFIRMED"}


def test_a_worker_whose_clock_lags_does_not_refuse_a_pod_for_a_lease_that_ran_out(two):
    one, _, _ = two()
    delays = [1.0]

    def slow_reply(send):
        reply = send()
        time.sleep(delays.pop() if delays else 0)
        return reply

    one.around_commits(slow_reply)
    lease = one.reserve("web-1", SHORT)
    time.sleep(max(0, lease.returned - 900_000 + SHORT - now()) / 1e6)
    both = one.make(Call("reserve", "both", ("small-1", "web-2"), ttl=LONG))
    assert [decision.outcome for decision in both.decisions] == ["PLACED", "PLACED"]


def test_a_reply_lost_after_the_commit_and_retried_through_another_worker_holds_one_place(two):
    one, other, _ = two()

    def lose_reply(send):
        send()
        raise OutcomeUnknown("the reply was lost")

    one.around_commits(lose_reply)
    assert one.reserve("gpu-1").status == "UNAVAILABLE"
    del one.store.commit
    retry, again = other.reserve("gpu-1"), one.reserve("gpu-1")
    assert outcome(retry) == "PLACED"
    assert (again.reservation, again.decisions, again.position) == (retry.reservation, retry.decisions, retry.position)
    assert [outcome(other.reserve(pod)) for pod in ("gpu-2", "gpu-3")] == ["PLACED", "UNSCHEDULABLE"]


def test_a_call_that_conflicts_every_time_is_aborted_with_nothing_held(two):
    one, other, _ = two()
    rivals = []

    def lose(send):
        head = other.store.load("default").position
        rivals.append(put(other.store, "default", head, {}, write_set=[node_key("n0")], urgent=True))
        return send()

    one.around_commits(lose)
    assert one.make(Call("reserve", "loser", ("web-1",), ttl=LONG), 120).status == "ABORTED"
    assert MAX_ATTEMPTS <= len(rivals) <= MAX_ATTEMPTS + 1
    assert one.holds() == other.holds() == {}


def test_a_worker_that_keeps_losing_a_node_gets_priority(two):
    one, _, servers = two()
    rival, outcomes = open_store(servers.url), []

    def always_second(send):
        touch = a_commit(rival.load("default").position, {}, write_set=[node_key("n0")])
        outcomes.append(rival.commit("default", touch))
        return send()

    one.around_commits(always_second)
    with closing(rival):
        assert outcome(one.reserve("web-1")) == "PLACED"
    assert isinstance(outcomes[-1], Conflict)
    assert outcomes[-1].reason is ConflictReason.PRIORITY


def test_workers_that_all_want_one_node_are_all_served(two):
    one, other, _ = two()

    def churn(number):
        scheduler = (one, other)[number % 2]
        lease = scheduler.reserve(f"small-{number}")
        return outcome(lease), scheduler.do("release", lease.reservation).status

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(churn, range(200))) == {("PLACED", "OK")}


QUESTIONS = {
    "snapshot": (lambda one, _: one.holds(), {"web-2": "LEASED"}),
    "reserve": (lambda one, _: outcome(one.reserve("web-3")), "UNSCHEDULABLE"),
    "retry": (lambda one, _: outcome(one.reserve("web-1")), "UNSCHEDULABLE"),
    "confirm": (lambda one, lost: one.do("confirm", lost.reservation).status, "FAILED_PRECONDITION"),
    "renew": (lambda one, lost: one.do("renew", lost.reservation).status, "FAILED_PRECONDITION"),
}


@pytest.mark.parametrize(("ask", "answer"), QUESTIONS.values(), ids=QUESTIONS)
def test_no_replica_serves_from_a_history_that_the_store_no_longer_has(two, ask, answer):
    one, other, server = two()
    server.call("SAVE")
    lost = one.reserve("web-1")
    server.restart()
    assert other.reserve("web-2").position.revision == lost.position.revision
    assert ask(one, lost) == answer


def test_a_flushed_store_does_not_read_as_free_room(two):
    one, _, server = two()
    server.flush()
    assert outcome(one.reserve("small-1")) == "UNSCHEDULABLE"


@pytest.mark.parametrize("fsync", [False, True], ids=["WAIT", "WAITAOF"])
@pytest.mark.parametrize("kind", ["reserve", "confirm", "release", "apply node", "delete node"])
@pytest.mark.slow
def test_a_retry_that_finds_its_work_done_waits_until_that_is_durable(two, kind, fsync):
    one, other, pair = two(ReplicaPair(**DURABLE), wait_replicas=1, wait_fsync=fsync, wait_timeout=1.5)
    subjects = {"apply node": "n1", "delete node": "n0"}
    subject = subjects.get(kind) or one.reserve("small-1").reservation

    def attempt(scheduler):
        return (scheduler.reserve("web-1") if kind == "reserve" else scheduler.do(kind, subject)).status

    pair.replica.call("CLIENT", "PAUSE", 60_000, "WRITE")
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(attempt, (one, other))) == ["UNAVAILABLE", "UNAVAILABLE"]
    pair.replica.call("CLIENT", "UNPAUSE")
    assert attempt(other) == "OK"


SET_UPS = {
    "Sentinel": (SentinelSet, lambda servers: (servers.primary.sync(), servers.primary.kill(), servers.fail_over())),
    "Redis Cluster": (
        RedisCluster,
        lambda servers: list(servers.migrate(servers.nodes[0].call("CLUSTER", "KEYSLOT", "{=default}"))),
    ),
    "Valkey": (lambda: RedisServer("valkey-server", **DURABLE), RedisServer.restart),
}


@pytest.mark.parametrize(("servers", "disturb"), SET_UPS.values(), ids=SET_UPS)
@pytest.mark.slow
def test_a_lease_lives_through_a_failover_a_slot_move_or_a_restart(two, servers, disturb):
    one, other, servers = two(servers(), retry_seconds=30)
    lease = one.reserve("web-1")
    disturb(servers)
    assert outcome(other.reserve("web-2")) == "UNSCHEDULABLE"
    assert other.do("confirm", lease.reservation).status == "OK"
    assert one.holds() == {"web-1": "CONFIRMED"}
    assert one.do("release", lease.reservation).status == "OK"
    assert outcome(other.reserve("web-2")) == "PLACED"
