"""Workers that race for quota, and the ledger of a worker that follows another."""

import random

import pytest

from moorage_server.plugins.quota.index import QuotaIndex
from moorage_server.plugins.quota.ledger import Ledger
from moorage_store import open_store
from tests.server.commit.helpers import Rivals, applying, nodes_of, read, reserving, write
from tests.support.objects import a_claim, a_class, a_device, a_node, a_slice, a_template, allocated, gpus
from tests.support.plans import from_template, made_for
from tests.support.queues import GPU, a_flavor, a_queue, a_workload, group, pod_group, pool, queued

QUEUES = [each for name in ("team", "other") for each in a_queue(name, group(a=2), cohortName="all")]


@pytest.fixture
def rivals():
    return Rivals(open_store("memory"), *pool("a", 3), *QUEUES)


RACES = {
    "one queue": (("team", "2"), ("team", "3"), False),
    "two queues within their quotas": (("team", "2"), ("other", "2"), True),
    "they borrow what we take": (("team", "2"), ("other", "3"), False),
    "we borrow what they take": (("team", "3"), ("other", "2"), False),
}


@pytest.mark.parametrize("as_gang", [False, True])
@pytest.mark.parametrize(("ours", "theirs", "both_fit"), RACES.values(), ids=RACES.keys())
def test_workers_conflict_only_if_they_could_pass_a_quota(rivals, ours, theirs, both_fit, as_gang):
    pods = pod_group("g", ours[1], queue=ours[0]) if as_gang else [queued("p", ours[1], ours[0])]
    reserved = rivals.race(
        reserving(*pods, nodes=["a-0", "none"]), lambda _: reserving(queued("q", theirs[1], theirs[0]), nodes=["a-1"])
    )
    assert list(nodes_of(reserved).values()) == ["a-0" if both_fit else ""]
    assert bool(rivals.counters.conflicts) != both_fit


def test_queues_within_their_quotas_conflict_while_a_third_borrows(rivals):
    borrower = [*a_queue("third", group(a=0), cohortName="all"), queued("b", "1", "third", nodeName="a-2")]
    write(rivals.theirs, applying(*borrower))
    reserved = rivals.race(
        reserving(queued("p", "2"), nodes=["a-0"]), lambda _: reserving(queued("q", "2", "other"), nodes=["a-1"])
    )
    assert nodes_of(reserved) == {"p": ""}


@pytest.mark.parametrize("change", [a_queue("team", group(a=1)), [queued("bound", "3", nodeName="a-1")]])
def test_a_placement_is_decided_again_if_quota_is_taken_meanwhile(rivals, change):
    reserved = rivals.race(reserving(queued("p", "2"), nodes=["a-0"]), lambda _: applying(*change))
    assert nodes_of(reserved) == {"p": ""}


def test_stored_pods_are_charged_undecoded_and_follow_their_nodes_flavor(rivals):
    def use(state):
        used = state.index(QuotaIndex).ledger().queues["team"].used
        return {flavor: amount // 10**9 for (flavor, _), amount in used.items() if amount}, len(list(state.undecoded))

    write(rivals.theirs, applying(*pool("b"), *a_queue("team", group(a=9, b=9))))
    assert read(rivals.ours, use) == ({}, 0)
    write(rivals.theirs, applying(queued("bound", "2", nodeName="a-0")))
    write(rivals.theirs, reserving(queued("held"), nodes=["b-0"]))
    assert read(rivals.ours, use) == ({"a": 2, "b": 1}, 2)
    write(rivals.theirs, applying(a_node("a-0", labels={"pool": "b"})))
    assert read(rivals.ours, use) == ({"b": 3}, 2)


def random_change(rng):
    name, node = f"p{rng.randrange(5)}", f"a-{rng.randrange(3)}"
    claims = rng.choice([{}, {"claims": ["shared"]}, from_template("one"), {"resources": {GPU: 1}}])
    pod = queued(name, "100m", rng.choice(["team", "other"]), uid=f"uid-{name}", **claims)
    status = allocated(node, f"gpu-{rng.randrange(4)}")
    part = {"consumesCounters": [{"counterSet": "gpu", "counters": {"memory": {"value": "2"}}}]}
    counters = [{"name": "gpu", "counters": {"memory": {"value": rng.choice(["8", "16"])}}}]
    parts = [a_device(f"gpu-{n}", fields=part) for n in range(4)]
    workload = a_workload("Pod", rng.choice(["True", "False"]))
    workload["metadata"]["ownerReferences"][0] |= {"name": name, "uid": f"uid-{name}"}
    return rng.choice(
        [
            *[reserving(pod)] * 3,
            *[applying(pod | {"spec": pod["spec"] | {"nodeName": node}})] * 2,
            applying(pod | {"status": {"phase": "Failed"}, "metadata": pod["metadata"] | {"uid": ""}}),
            applying(a_claim("shared", status=rng.choice([status, None]))),
            applying(made_for(name, status)),
            applying(a_node(node, labels={"pool": rng.choice("ab")})),
            applying(a_slice(node, parts, slices=2), a_slice(node, [], name=node, slices=2, sharedCounters=counters)),
            applying(workload),
        ]
    )


@pytest.mark.parametrize("seed", range(6))
def test_a_ledger_that_followed_changes_equals_a_new_one(rivals, seed):
    def use(ledger):
        ledger.settle()
        used = {(name, key): n for name, queue in ledger.queues.items() for key, n in queue.used.items() if n}
        return used, ledger.workload_pods, ledger.queues["team"].root.borrowers

    rng, resources = random.Random(seed), set()
    queues = [a_queue(name, group(a=9, b=9), group(GPU, any=2), cohortName="all") for name in ("team", "other")]
    devices = [a_class(extendedResourceName=GPU), a_template("one"), a_claim("shared"), a_slice("a-0", gpus(4))]
    write(rivals.theirs, applying(*pool("b"), a_flavor("any", nodeLabels={}), *queues[0], *queues[1], *devices))
    for step in range(60):
        write(rng.choice([rivals.ours, rivals.theirs]), random_change(rng))
        followed, new = read(rivals.ours, lambda state: (use(state.index(QuotaIndex).ledger()), use(Ledger(state))))
        assert followed == new, step
        resources.update(resource for _, (_, resource) in new[0])
    assert resources == {"cpu", GPU}
