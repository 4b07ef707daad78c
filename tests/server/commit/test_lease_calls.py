"""Renew, Confirm and Release wait neither for the replica nor for a worker with priority, and starve nobody."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from moorage_server.commit import follower, loop
from moorage_server.commit.timer import Timer
from moorage_server.model.call_errors import Abandoned, PreconditionFailed
from moorage_server.reservations import leases
from moorage_server.state.records import Phase
from moorage_store import StoreUnavailable
from tests.server.commit import random_objects
from tests.server.commit.helpers import Rivals, applying, deleting, read, reserving, write
from tests.server.commit.random_objects import random_claim, random_node, random_pod, random_slice
from tests.support.objects import a_class, a_node, a_pod, a_request, a_template
from tests.support.processes import wait_until

CALLS = {
    "renew": lambda transaction, reservation: leases.renew(transaction, reservation, leases.MAX_TTL),
    "confirm": lambda transaction, reservation: leases.confirm(transaction, reservation, ()),
    "release": leases.release,
}


def call(cluster, kind, reservation):
    return cluster.change_lease(reservation, lambda transaction: CALLS[kind](transaction, reservation), Timer(30))[0]


def phases(cluster):
    return read(cluster, lambda state: {hold.pod.meta.name: hold.phase for hold in state.holds.by_id.values()})


@pytest.fixture
def rivals(store):
    return Rivals(store, a_node("n", "100"))


@pytest.fixture
def lease(rivals):
    return write(rivals.ours, reserving(a_pod("held"))).reservation.id


def test_lease_calls_are_served_while_the_replica_is_busy(rivals, lease):
    with rivals.ours.queue.exclusively(Timer()):
        deadline = call(rivals.ours, "renew", lease)
        assert read(rivals.theirs, lambda state: state.holds.reservations[lease].deadline) == deadline
        call(rivals.ours, "confirm", lease)
        assert phases(rivals.theirs) == {"held": Phase.CONFIRMED}
        call(rivals.ours, "release", lease)
        for reservation in (lease, "no\nsuch"):
            with pytest.raises(PreconditionFailed):
                call(rivals.ours, "renew", reservation)
    assert phases(rivals.ours) == {}


def test_a_lease_call_does_not_take_in_a_large_commit_first(rivals, lease, monkeypatch):
    monkeypatch.setattr(follower, "_MAX_URGENT_BACKLOG", 5)
    before = rivals.ours.queue.replica.position
    write(rivals.theirs, applying(*(a_pod(f"p{n}", nodeName="n") for n in range(10))))
    call(rivals.ours, "confirm", lease)
    assert rivals.ours.queue.replica.position == before
    assert phases(rivals.ours) == {"held": Phase.CONFIRMED}


def test_a_nominated_hold_is_not_confirmed_without_a_look_at_its_victims(store):
    rivals = Rivals(store, a_node("n", "1"), a_pod("victim", nodeName="n"))
    lease = write(rivals.ours, reserving(a_pod("held"), victims=[("default/victim", "")])).reservation.id
    rivals.ours.queue.replica.discard()
    with pytest.raises(PreconditionFailed, match="its victims remain"):
        call(rivals.ours, "confirm", lease)


@pytest.mark.parametrize("long_wait", [False, True])
def test_a_batch_that_waits_for_priority_holds_up_no_lease_or_read_and_keeps_its_placements(
    rivals, lease, long_wait, monkeypatch
):
    monkeypatch.setattr(loop, "_STALE_SECONDS", 0 if long_wait else 1000)
    starts, operation = [], reserving(a_pod("waiting"))
    rivals.store.take_priority("default", "frozen", 60_000)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(write, rivals.ours, lambda each: (starts.append(each.now), operation(each))[1])
        wait_until(lambda: rivals.ours.queue._paused)
        call(rivals.ours, "confirm", lease)
        assert phases(rivals.ours) == {"held": Phase.CONFIRMED}
        rivals.store.take_priority("default", "frozen", 0)
    # After a long wait the request runs again, but only so that its lease starts afresh.
    assert (len(starts), rivals.counters.placements_kept) == ((2, 1) if long_wait else (1, 0))
    assert waiting.result().reservation.deadline == starts[-1] + leases.DEFAULT_TTL
    assert phases(rivals.ours) == phases(rivals.theirs) == {"held": Phase.CONFIRMED, "waiting": Phase.LEASED}


def test_a_pod_that_takes_over_a_placeholder_gets_its_whole_lease_after_a_long_wait(rivals, monkeypatch):
    groups = '[{"name": "workers", "minMember": 2, "minResource": {"cpu": "1", "memory": "1Gi"}}]'
    annotations = {"yunikorn.apache.org/task-group-name": "workers", "yunikorn.apache.org/task-groups": groups}
    first, second = (a_pod(name, labels={"applicationId": "app"}, annotations=annotations) for name in "ab")
    write(rivals.ours, reserving(first))
    monkeypatch.setattr(loop, "_STALE_SECONDS", 0)
    rivals.store.take_priority("default", "frozen", 60_000)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(write, rivals.ours, reserving(second))
        wait_until(lambda: rivals.ours.queue._paused)
        still_waiting_at = rivals.ours.read(lambda transaction: transaction.now, Timer())[0]
        rivals.store.take_priority("default", "frozen", 0)
    assert waiting.result().decided.removed_placeholders
    assert waiting.result().reservation.deadline >= still_waiting_at + leases.DEFAULT_TTL


def test_a_caller_that_gives_up_while_another_worker_has_priority_gets_nothing(rivals):
    rivals.store.take_priority("default", "frozen", 60_000)
    gone = threading.Event()
    operation = rivals.interrupted(reserving(a_pod("waiting")), lambda _: threading.Timer(0.05, gone.set).start())
    with pytest.raises(Abandoned):
        rivals.ours.write(operation, Timer(wanted=lambda: not gone.is_set()))
    assert phases(rivals.ours) == {}


@pytest.mark.parametrize("operation", [applying(a_pod("held", nodeName="n")), deleting("Pod/default/held")])
def test_renewals_do_not_starve_a_write_that_touches_their_reservation(rivals, lease, operation):
    def always_overtaken(transaction):
        operation(transaction)
        call(rivals.theirs, "renew", lease)

    write(rivals.ours, always_overtaken)
    assert Phase.LEASED not in phases(rivals.ours).values()
    assert read(rivals.ours, lambda state: dict(state.records)) == read(
        rivals.theirs, lambda state: dict(state.records)
    )


def test_a_write_that_rewrites_a_reservation_does_not_undo_a_renewal(rivals):
    lease, deadlines = write(rivals.ours, reserving(a_pod("a"), a_pod("b"))).reservation.id, []

    def extend(transaction):
        leases.renew(transaction, lease, 2 * leases.DEFAULT_TTL)

    write(rivals.ours, rivals.interrupted(extend, lambda _: deadlines.append(call(rivals.theirs, "renew", lease))))
    assert read(rivals.ours, lambda state: [state.holds.reservations[lease].deadline]) == deadlines


def test_confirming_one_pod_does_not_conflict_with_work_on_the_others_of_its_reservation(rivals):
    lease = write(rivals.ours, reserving(a_pod("a"), a_pod("b"), a_pod("c"))).reservation.id

    def confirming(name):
        return lambda transaction: leases.confirm(transaction, lease, [(f"default/{name}", "")])

    rivals.race(confirming("a"), lambda _: confirming("b"))
    rivals.race(applying(a_pod("a", nodeName="n")), lambda _: confirming("c"))
    assert rivals.counters.conflicts == 0


def test_a_lease_call_makes_the_same_commit_without_the_replica_as_with_it(store, monkeypatch):
    rng, compared = random.Random(0), 0
    objects = [a_class(), a_template("t", a_request())]
    for make in (random_node, random_slice, random_claim):
        objects += [make(rng) for _ in range(12)]
    rivals = Rivals(store, *objects)

    def commit_of(kind, lease):
        sent = []

        def refuse(_, commit):
            sent.append((set(commit.writes), commit.reads, commit.write_set, commit.not_after, commit.note))
            raise StoreUnavailable

        with monkeypatch.context() as patch, suppress(StoreUnavailable, PreconditionFailed):
            patch.setattr(store, "commit", refuse)
            call(rivals.ours, kind, lease)
        return sent

    for _ in range(25):
        nominated = a_pod("p0") | {"status": {"nominatedNodeName": rng.choice(random_objects.NODES)}}
        write(rivals.theirs, applying(nominated))
        pods = [random_pod(rng, f"p{number}") for number in range(3)]
        if reservation := write(rivals.theirs, reserving(*pods)).reservation:
            for kind in CALLS:
                read(rivals.ours, lambda _: None)
                # Having seen another worker's commit, it names its conflict keys.
                write(rivals.theirs, applying(a_node("other", str(compared + 1), unschedulable=True)))
                read(rivals.ours, lambda _: None)
                with_replica = commit_of(kind, reservation.id)
                rivals.ours.queue.replica.discard()
                assert commit_of(kind, reservation.id) == with_replica
                compared += len(with_replica)
            call(rivals.theirs, "release", reservation.id)
    assert compared > 50
