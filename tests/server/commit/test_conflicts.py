"""A conflict costs only the placements that it touched, and those that are kept are still right."""

import random

import pytest

from moorage_server.admin.audit import audit
from moorage_server.commit.batch import QueuedRequest
from moorage_server.commit.replica import Replica
from moorage_server.commit.timer import Timer
from moorage_server.model.call_errors import Abandoned
from moorage_server.model.reasons import Unschedulable
from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.base import Context
from moorage_server.scheduler import cycle
from moorage_server.scheduler.demand import Gang
from moorage_server.state import keys
from moorage_server.state.records import Outcome
from tests.server.commit import random_objects
from tests.server.commit.helpers import Rivals, applying, deleting, nodes_of, read, reserving, write
from tests.server.commit.random_objects import random_claim, random_node, random_pod, random_slice
from tests.support.objects import a_class, a_node, a_pod, a_request, a_template

NODES = [a_node(f"n{index}", "1") for index in range(40)]
PODS = [a_pod(f"p{index}") for index in range(5)]


@pytest.fixture
def decided(monkeypatch):
    """The names of the pods for which a scheduling cycle has run."""
    names, decide = [], cycle.decide
    monkeypatch.setattr(cycle, "decide", lambda pod, *rest: (names.append(pod.meta.name), decide(pod, *rest))[1])
    return names


def taking(node):
    return reserving(a_pod("rival"), nodes=(node,))


def run_batch(cluster, *operations):
    requests = [QueuedRequest(operation, Timer()) for operation in operations]
    cluster.queue._run_batch(requests)
    return requests


def test_only_the_pod_whose_node_was_taken_is_decided_again(store, decided):
    rivals, first = Rivals(store, *NODES), {}
    placed = rivals.race(reserving(*PODS), lambda ours: (first.update(nodes_of(ours)), taking(first["p2"]))[1])
    assert [name for name, node in nodes_of(placed).items() if node != first[name]] == ["p2"]
    assert decided == ["p0", "p1", "p2", "p3", "p4", "rival", "p2"]
    assert (rivals.counters.placements_kept, rivals.counters.placements_lost) == (4, 1)


def test_a_pod_that_is_decided_again_does_not_push_the_later_ones_along(store, decided):
    uneven = [a_node(f"n{index}", str(200 - index)) for index in range(100)]
    rivals = Rivals(store, *uneven)
    rivals.race(reserving(*PODS), lambda ours: taking(nodes_of(ours)["p0"]))
    assert decided[5:] == ["rival", "p0"]


@pytest.mark.parametrize(
    "change", [a_node("new"), a_node("n0", "1", labels={"rack": "r1"})], ids=["a new node", "a changed label"]
)
def test_a_change_to_another_node_is_no_conflict(store, change):
    rivals = Rivals(store, *NODES)
    rivals.race(reserving(*PODS, nodes=[f"n{index}" for index in range(1, 9)]), lambda _: applying(change))
    assert rivals.counters.conflicts == 0


def test_a_gang_is_decided_again_whole_or_kept_whole(store):
    rivals = Rivals(store, *NODES[:5])
    refused = rivals.race(reserving(*PODS, gang=Gang()), lambda ours: taking(nodes_of(ours)["p2"]))
    assert {decision.outcome for decision in refused.decided.decisions} == {Outcome.UNSCHEDULABLE}
    assert (rivals.counters.placements_kept, rivals.counters.placements_lost) == (0, 5)

    write(rivals.theirs, applying(*NODES[5:]))
    single = rivals.interrupted(
        reserving(a_pod("single")),
        lambda ours: write(rivals.theirs, applying(a_pod("bound", nodeName=nodes_of(ours)["single"]))),
    )
    gang, _ = run_batch(rivals.ours, reserving(*PODS, gang=Gang()), single)
    assert len(set(nodes_of(gang.result).values())) == 5
    assert (rivals.counters.placements_kept, rivals.counters.placements_lost) == (5, 6)


@pytest.mark.parametrize("together", [True, False], ids=["in one request", "in one batch"])
def test_a_pod_follows_the_one_that_it_has_affinity_to_when_that_one_moves(store, together):
    nodes = [a_node(f"n{index}", "1", labels={"rack": f"r{index // 2}"}) for index in range(6)]
    term = {"topologyKey": "rack", "labelSelector": {"matchLabels": {"app": "db"}}}
    db = a_pod("db", "1", "2Gi", labels={"app": "db"})
    web = a_pod("web", affinity={"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}})
    rivals = Rivals(store, *nodes)
    # The first attempt must use n0, and the second cannot use its rack.
    cordoned = [a_node(f"n{index}", "1", labels={"rack": f"r{index // 2}"}, unschedulable=True) for index in range(6)]
    write(rivals.theirs, applying(*cordoned[2:]))
    write(rivals.theirs, applying(a_node("n1", "1", "1Gi", labels={"rack": "r0"})))
    operations = [reserving(db, web)] if together else [reserving(db), reserving(web)]
    operations[-1] = rivals.interrupted(
        operations[-1], lambda _: write(rivals.theirs, applying(cordoned[0], *nodes[2:4]))
    )
    placed = {
        name: node for each in run_batch(rivals.ours, *operations) for name, node in nodes_of(each.result).items()
    }
    assert sorted(placed.values()) == ["n2", "n3"]


def test_a_placement_is_not_kept_if_it_relied_on_a_request_that_has_since_failed(store):
    rivals, runs = Rivals(store, *NODES[:2], a_pod("old", nodeName="n0")), []

    def delete_only_once(transaction):
        runs.append(deleting("Pod/default/old")(transaction))
        if len(runs) > 1:
            raise Abandoned("the call was cancelled")

    other = rivals.interrupted(reserving(a_pod("other"), nodes=("n1",)), lambda _: write(rivals.theirs, taking("n1")))
    _, relying, _ = run_batch(rivals.ours, delete_only_once, reserving(a_pod("new"), nodes=("n0",)), other)
    assert nodes_of(relying.result) == {"new": ""}


@pytest.mark.parametrize("error", [ZeroDivisionError, BaseException])
def test_an_unexpected_error_fails_only_its_own_request(store, error):
    rivals = Rivals(store, *NODES)

    def broken(transaction):
        reserving(a_pod("half-done"))(transaction)
        raise error

    def unstorable(transaction):
        transaction.state.put("Settings/\n", transaction.state.settings)

    requests = run_batch(rivals.ours, reserving(PODS[0]), broken, reserving(PODS[1]), unstorable, reserving(PODS[2]))
    assert [type(request.error) for request in requests[1::2]] == [error, ValueError]
    assert [request.error for request in requests[::2]] == [None] * 3
    assert read(rivals.theirs, lambda state: sorted(state.holds.by_id)) == [f"default/p{n}/" for n in range(3)]


def random_change(rng):
    pod = random_pod(rng, f"theirs-{rng.randrange(6)}")
    bound = random_pod(rng, f"old-{rng.randrange(6)}", nodeName=rng.choice(random_objects.NODES))
    changes = [reserving(pod), applying(bound), deleting(f"Pod/default/old-{rng.randrange(6)}")] * 2
    changes += [applying(random_node(rng)), applying(random_slice(rng))]
    return rng.choice(changes)


def problems_of(hold, state):
    try:
        return cycle.CycleState(hold.pod, Context(state, SearchBudget())).explain(state.nodes.find(hold.node))
    except Unschedulable as error:
        return [error]


def test_after_a_random_race_every_pod_fits_where_it_was_placed(store):
    rng = random.Random(0)
    objects = [a_class(), a_template("t", a_request(count=2)), *map(random_claim, [rng] * 9)]
    rivals, witness = Rivals(store, *objects), Replica(store, "default")
    for _ in range(80):
        write(rivals.theirs, applying(*(random_node(rng) for _ in range(3))))
        write(rivals.theirs, random_change(rng))
        pods = [random_pod(rng, f"ours-{number}") for number in range(6)]
        cut = rng.randrange(1, 6)

        def interrupt(_):
            write(rivals.theirs, random_change(rng))
            witness.catch_up()

        # It would otherwise come to take turns, and the other worker could not interrupt.
        rivals.ours.queue._loop._turns._left = 0
        requests = run_batch(rivals.ours, reserving(*pods[:cut]), rivals.interrupted(reserving(*pods[cut:]), interrupt))
        with witness.state.fork():
            for hold in (each.hold for request in requests for each in request.result.decided.decisions if each.hold):
                assert problems_of(hold, witness.state) == []
                witness.state.put(keys.hold_key(hold), hold)
        assert audit(store, "default").faults == []
        names = [*(f"ours-{number}" for number in range(6)), f"theirs-{rng.randrange(6)}"]
        write(rivals.theirs, deleting(*(f"Pod/default/{name}" for name in names)))
    assert min(rivals.counters.placements_kept, rivals.counters.placements_lost) > 15
